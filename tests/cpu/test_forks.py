"""A child that is forked at an awkward moment for another thread. Each case runs in a process of its own."""

import subprocess
import sys

import pytest

PRELUDE = """
import faulthandler, os, sys, threading, time, warnings
import numpy as np
import wholestep as ws

warnings.simplefilter("ignore", DeprecationWarning)
reached, forked = threading.Event(), threading.Event()
x = np.ones((64, 64), np.float32)

def pause_in(function, file, seconds):
    "Hold this thread as it enters a function, until the fork or for that long."
    def watch(frame, event, _):
        code = frame.f_code
        if event == "call" and code.co_name == function and file in code.co_filename and not reached.is_set():
            reached.set()
            forked.wait(seconds)
    sys.settrace(watch)

def fork_during(work, *where):
    thread = threading.Thread(target=lambda: (pause_in(*where), work()))
    thread.start()
    while not reached.wait(0.01):
        assert thread.is_alive()
    if (child := os.fork()) == 0:
        faulthandler.dump_traceback_later(60, exit=True)
        print(work(), flush=True)
        os._exit(0)
    forked.set()
    thread.join()
    sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


def run(script, tmp_path, monkeypatch):
    monkeypatch.setenv("WHOLESTEP_CACHE", str(tmp_path))
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=180, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.strip()


@pytest.mark.parametrize(
    "where",
    [
        ("product", "<string>", 60),
        ("make_plan", "pipeline.py", 60),
        ("expressions", "plan.py", 60),
        ("_start", "pool.py", 60),
        ("<module>", "wholestep/_compiler/plan.py", 0.5),
        ("<module>", "llvmlite/binding/targets.py", 0.5),
    ],
    ids=["tracing", "planning", "in a cached property", "starting threads", "importing us", "importing llvmlite"],
)
def test_a_child_can_run_the_function_that_another_thread_was_compiling(where, tmp_path, monkeypatch):
    script = f"""{PRELUDE}
ws.set_num_threads(2)
@ws.jit(device="cpu")
def product(x):
    return (ws.tile(x, (16, 4)) @ ws.tile(x, (4, 16))).max()  # enough work to start threads
fork_during(lambda: product(x).item(), *{where})
"""
    assert run(script, tmp_path, monkeypatch) == "256.0"


def test_a_fork_waits_for_a_lazy_import(tmp_path, monkeypatch):
    script = f"{PRELUDE}\nfork_during(lambda: ws.nn.Linear(2, 3).weight.shape, '<module>', 'wholestep/_graph/', 0.5)"
    assert run(script, tmp_path, monkeypatch) == "(3, 2)"


def test_a_fork_waits_for_a_thread_that_is_inside_llvm(tmp_path, monkeypatch):
    script = f"""{PRELUDE}
import llvmlite.binding as llvm
ws.jit(ws.negative, device="cpu")(x)
def inside():
    pass
llvm.ffi.register_lock_callback(inside, lambda: None)
fork_during(lambda: ws.jit(lambda x: (x @ x).max(), device="cpu")(x).item(), "inside", "<string>", 0.5)
"""
    assert run(script, tmp_path, monkeypatch) == "64.0"


def test_a_trainer_reads_a_torch_loader_whose_workers_compile(torch, tmp_path, monkeypatch):
    script = f"""{PRELUDE}
import torch
from wholestep import nn, optim
warnings.simplefilter("ignore", UserWarning)  # about the number of cores
scale = ws.jit(lambda x: x / 64, device="cpu")
def collate(rows):
    return np.array(scale(np.stack(rows))), np.zeros(len(rows), np.int32)
loader = torch.utils.data.DataLoader(list(x), batch_size=16, num_workers=2, collate_fn=collate, timeout=60)
state = ws.TrainState.create(nn.Linear(64, 2), optim.sgd(0.1))
trainer = ws.Trainer(lambda model, x, y: nn.cross_entropy(model(x), y), device="cpu", progress=False)
print(int(trainer.fit(state, loader, epochs=3)[0].step))
"""
    assert run(script, tmp_path, monkeypatch) == "12"
