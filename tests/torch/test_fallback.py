"""What cannot be compiled runs in PyTorch, with one warning, or under `strict` is an error."""

import collections
import concurrent.futures
import csv
import dataclasses
import datetime
import functools
import io
import json
import logging
import math
import multiprocessing.dummy
import os
import queue
import random
import statistics
import subprocess
import sys
import time
import types
import warnings

import numpy as np
import pytest
import safetensors
import torch
import torch.nn.functional as F

import wholestep as ws
import wholestep.torch
from tests.torch.test_jit import batch, run, training
from tests.torch.twins import Twins

LIBRARY = os.path.join("site-packages", "layers.py")


@dataclasses.dataclass
class Record:
    x: float


def branching():
    return (lambda x: x if x.sum() > 0 else -x,)


def branching_on_a_number():
    return (lambda x: x * max(x.sum().item(), 0),)


def unknown():
    return (lambda x: torch.special.zeta(x.abs() + 2, x.abs() + 1),)


def shape_from_values():
    return (lambda x: x[x > 0].sum(),)


def through_numpy():
    return (lambda x: torch.as_tensor(np.asarray(x) * 2),)


def listing():
    return (lambda x: torch.tensor(x.tolist()),)


def appending():
    log = []
    return lambda x: log.append((x.sum().item(),)), log


def counting():
    totals = {"calls": 0}

    def step(x):
        totals["calls"] += 1

    return step, totals


def summing():
    meter = types.SimpleNamespace(total=0.0)

    def step(x):
        meter.total += x.sum().item()

    return step, vars(meter)


def drawing():
    generator = random.Random(0)
    return (lambda x: x * generator.random(),)


def iterating():
    numbers = iter(range(99))
    return (lambda x: x * next(numbers),)


def seeding():
    return (lambda x: torch.manual_seed(0) and x + torch.randn(3),)


def scheduling_first():
    weight = torch.nn.Parameter(torch.ones(3))
    optimizer = torch.optim.SGD([weight], 0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 5)

    def step(x):
        weight.grad = x
        optimizer.step(), scheduler.step(), optimizer.step()

    return step, weight


def saving_the_scheduler():
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(3))], 0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 5)
    return (lambda x: (optimizer.step(), scheduler.step(), scheduler.state_dict()["last_epoch"])[2],)


def rewinding_the_scheduler():
    scheduler = torch.optim.lr_scheduler.StepLR(torch.optim.SGD([torch.nn.Parameter(torch.ones(3))], 0.1), 5)
    return (lambda x: setattr(scheduler, "last_epoch", 0),)


def complex_numbers():
    return (lambda x: torch.fft.rfft(x).abs(),)


def timing():
    return (lambda x: x * (time.perf_counter() > 0),)


def dating():
    return (lambda x: x * (datetime.datetime.now().year > 0),)


def saving():
    return (lambda x: torch.save(x, io.BytesIO()),)


def opening():
    return (lambda x: open(__file__).close(),)


def queueing():
    waiting = queue.SimpleQueue()
    return (lambda x: waiting.put(x),)


def threading():
    def step(x):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            return pool.submit(torch.tanh, x).result() * 2

    return (step,)


def using_a_float():
    return (lambda x: (-float(x.sum()), float(x.max())),)


def using_math():
    return (lambda x: math.exp(x[0]),)


def choosing_among_floats():
    return (lambda x: max(map(float, [x[0].abs(), -x[1].abs()][::-1])),)


def listing_for_the_old_constructor():
    return (lambda x: torch.Tensor([x[0], x[1]]),)


def comparing():
    return (lambda x: x * torch.allclose(x, x.abs()),)


def using_the_next_rate():
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(3))], 0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    return (lambda x: (optimizer.step(), scheduler.step(), x * optimizer.param_groups[0]["lr"])[2],)


def rewinding():
    state = torch.Generator().manual_seed(5).get_state()

    def step(x):
        with torch.random.fork_rng():
            torch.set_rng_state(state)
            return x + torch.randn(3)

    return (step,)


def printing_through_a_partial():
    say = functools.partial(print, file=io.StringIO(), flush=True)
    return (lambda x: say("seen"),)


def iterating_through_a_partial():
    take = functools.partial(next, iter(range(99)))
    return (lambda x: x * take(),)


def signalling():
    done = multiprocessing.dummy.Event()
    return (lambda x: done.set(),)


def looking_for_a_file():
    return (lambda x: x * os.path.exists(__file__),)


def tabulating():
    table = csv.writer(io.StringIO())
    return (lambda x: table.writerow(["seen"]),)


def calling_native_code():
    return (lambda x: len(safetensors.serialize({})),)


def describing():
    return (lambda x: len(str(x.sum())) > 0,)


def averaging_with_numpy():
    return (lambda x: float(np.mean([x[0].item(), x[1].item()])),)


def averaging_with_statistics():
    return (lambda x: statistics.median([x[0].item(), x[1].item()]),)


def sharing_an_array():
    array = np.zeros(3)
    return (lambda x: torch.from_numpy(array),)


def warning():
    def step(x):
        with warnings.catch_warnings(action="ignore"):
            warnings.warn("seen", stacklevel=1)

    return (step,)


def seeding_python():
    return (lambda x: random.seed(0),)


def seeding_numpy():
    return (lambda x: np.random.seed(0),)


def setting_a_flag():
    return (lambda x: setattr(torch.backends.cudnn, "benchmark", False),)


def setting_a_nested_flag():
    return (lambda x: setattr(torch.backends.cuda.matmul, "allow_tf32", False),)


def setting_through_python():
    return (lambda x: torch.use_deterministic_algorithms(False),)


def setting_through_c():
    return (lambda x: torch.set_flush_denormal(False),)


def setting_what_only_python_holds():
    return (lambda x: torch.backends.mha.set_fastpath_enabled(True),)


def training_complex_weights():
    weight = torch.ones(3, dtype=torch.complex64, requires_grad=True)
    return (lambda x: (weight.detach().mul_(2), None)[1], weight)


def moving_to_another_device():
    return (lambda x: x * len(x.to("meta").relu_()),)


CAUSES = {
    moving_to_another_device: "on meta",
    setting_a_flag: "PyTorch's settings",
    setting_a_nested_flag: "PyTorch's settings",
    setting_through_python: "PyTorch's settings",
    setting_through_c: "PyTorch's settings",
    setting_what_only_python_holds: "PyTorch's settings",
    training_complex_weights: "complex64",
    warning: "gives a warning",
    seeding_python: "seeds a random",
    seeding_numpy: "seeds a random",
    printing_through_a_partial: "prints",
    iterating_through_a_partial: "takes from an iterator",
    signalling: "sets an event",
    looking_for_a_file: "os.stat",
    tabulating: "writerow",
    calling_native_code: "native code of",
    describing: "into text",
    averaging_with_numpy: "hands it to Python",
    averaging_with_statistics: "hands it to Python",
    sharing_an_array: "NumPy array's memory",
    timing: "reads the clock",
    dating: "reads the clock",
    saving: "torch.save",
    opening: "opens a file",
    queueing: "SimpleQueue.put",
    threading: "another thread",
    using_math: "hands it to Python",
    choosing_among_floats: "hands it to Python",
    using_a_float: "hands it to Python",
    listing_for_the_old_constructor: "hands it to Python",
    comparing: "branches on a tensor's value",
    using_the_next_rate: "after its scheduler has stepped",
    rewinding: "sets the state of a random number generator",
    branching: "branches on a tensor's value",
    branching_on_a_number: "branches on a tensor's value",
    unknown: "special_zeta",
    shape_from_values: "mask",
    through_numpy: r"numpy\(\)",
    listing: r"tolist\(\)",
    appending: "changes log",
    counting: "changes totals",
    summing: "changes meter.total",
    drawing: "draws random numbers from generator",
    iterating: "changes numbers",
    seeding: "seeds",
    scheduling_first: "after its scheduler has stepped",
    saving_the_scheduler: "reads a scheduler's",
    rewinding_the_scheduler: "changes a scheduler's last_epoch",
    complex_numbers: "complex|fft",
}


@pytest.mark.parametrize("make", CAUSES)
def test_it_runs_in_pytorch_with_one_warning_that_names_the_cause_and_the_line(make):
    twins = Twins(make, strict=False)
    with pytest.warns(UserWarning, match=CAUSES[make]) as caught:
        for _ in range(12):
            twins(torch.randn(3))
    (warning,) = caught
    assert "test_fallback.py:" in str(warning.message)


@pytest.mark.parametrize("make", CAUSES)
def test_strict_raises_instead(make):
    step = wholestep.torch.jit(make()[0], strict=True, device="interpreter")
    with pytest.raises(ws.TraceError, match=CAUSES[make]):
        for _ in range(2):
            step(torch.randn(3))


@pytest.mark.parametrize("record", [lambda x: (x,), collections.namedtuple("Record", "x"), Record])
@pytest.mark.parametrize("is_returned", [False, True])
def test_numbers_that_the_recorded_call_stores_are_plain(record, is_returned):
    log = []

    def step(x):
        made = types.SimpleNamespace(inner=record(x.sum().item()))
        return made if is_returned else log.append(made)

    compiled = wholestep.torch.jit(step)
    with pytest.warns(UserWarning):
        results = [compiled(torch.ones(3)) for _ in range(4)]
    assert json.dumps(results if is_returned else log, default=vars).count("3.0") == 4


@pytest.mark.parametrize("source", [iter, collections.deque, list])
def test_a_step_that_fails_on_a_stand_in_skips_no_batch(source):
    batches = source(torch.arange(6.0).unbind()[:: -1 if source is list else 1])
    takers = {iter: lambda: next(batches), collections.deque: lambda: batches.popleft(), list: lambda: batches.pop()}
    take = takers[source]
    compiled = wholestep.torch.jit(lambda: float.hex(take().item()))
    with pytest.warns(UserWarning):
        assert [compiled() for _ in range(6)] == [float.hex(float(number)) for number in range(6)]


@pytest.mark.parametrize("report", [print, logging.getLogger("step").error])
def test_no_message_is_lost(report, capsys, caplog):
    compiled = wholestep.torch.jit(lambda x: report("seen") or x + 1)
    with pytest.warns(UserWarning, match="prints|logs"):
        for _ in range(9):
            compiled(torch.ones(3))
    assert (capsys.readouterr().out + caplog.text).count("seen") == 9


def test_a_logger_that_is_turned_on_later_loses_no_message(caplog):
    logger = logging.getLogger("quiet step")
    compiled = wholestep.torch.jit(lambda x: logger.debug("seen") or x + 1, device="interpreter")
    for _ in range(5):
        compiled(torch.ones(3))
    assert compiled._economy.compiled_calls == 2
    with caplog.at_level(logging.DEBUG, logger.name), warnings.catch_warnings(action="ignore"):
        for _ in range(5):
            compiled(torch.ones(3))
    assert caplog.text.count("seen") == 5


def test_a_progress_bar_misses_no_update(optional_import):
    bar = optional_import("tqdm").tqdm(file=io.StringIO())
    compiled = wholestep.torch.jit(lambda x: (bar.update(), x)[1])
    with pytest.warns(UserWarning, match="reports through tqdm"):
        for _ in range(6):
            compiled(torch.ones(3))
    assert bar.n == 6


def test_a_tracked_run_misses_no_value():
    with ws.track.start("steps", monitor=False) as run:
        compiled = wholestep.torch.jit(lambda x: run.log({"seen": 1}))
        with pytest.warns(UserWarning, match="wholestep.track"):
            for _ in range(6):
                compiled(torch.ones(3))
    assert compiled._economy.compiled_calls == 0


def test_a_caught_error_is_not_taken_to_come_again():
    def root(x):
        try:
            return torch.linalg.cholesky(x)
        except torch.linalg.LinAlgError:
            return x * 0

    twins = Twins(lambda: (root,), strict=False)
    with pytest.warns(UserWarning, match="catches an error"):
        results = [twins(torch.tensor([[value]])).item() for value in 8 * [-1.0] + [4.0]]
    assert results[-1] == 2


def test_a_librarys_branch_on_a_random_number_keeps_its_odds():
    library = {}
    exec(compile("def drop(x): return x * 0 if x.new_empty(()).uniform_() < 0.5 else x", LIBRARY, "exec"), library)
    compiled = wholestep.torch.jit(library["drop"], device="interpreter")
    with pytest.warns(UserWarning, match="branches on a random number"):
        kept = sum(compiled(torch.ones(())).item() for _ in range(1000))
    assert 450 < kept < 550


def test_a_step_that_leaves_gradients_on_does_so_on_every_call():
    compiled = wholestep.torch.jit(lambda x: (torch.set_grad_enabled(True), x + 1)[1])
    with pytest.warns(UserWarning, match="grad mode"):
        for _ in range(5):
            with torch.no_grad():
                compiled(torch.ones(3))
                assert torch.is_grad_enabled()


@pytest.mark.parametrize("change", [lambda batch: batch.update(seen=True), lambda batch: batch["log"].append(1)])
def test_a_change_to_a_container_in_the_arguments_is_not_lost(change):
    compiled = wholestep.torch.jit(lambda batch: change(batch) or batch["x"] + 1)
    with pytest.warns(UserWarning, match="changes a container"):
        for _ in range(5):
            compiled(batch := {"x": torch.ones(3), "log": []})
            assert "seen" in batch or batch["log"]


def test_a_change_to_a_slot_of_an_argument_is_not_lost():
    Batch = dataclasses.make_dataclass("Batch", ["x", "seen"], slots=True)
    compiled = wholestep.torch.jit(lambda batch: setattr(batch, "seen", True))
    with pytest.warns(UserWarning, match="changes a container"):
        for _ in range(5):
            compiled(batch := Batch(torch.ones(3), False))
            assert batch.seen


def test_a_backward_pass_into_an_earlier_call_is_left_to_pytorch():
    def make():
        weight, kept = torch.full((3,), 0.5, requires_grad=True), types.SimpleNamespace(state=torch.ones(3))

        def step(x):
            kept.state = (kept.state * weight + x).tanh()
            kept.state.sum().backward(retain_graph=True)

        return step, weight

    twins = Twins(make, strict=False)
    with pytest.warns(UserWarning, match="through an earlier call"):
        for _ in range(6):
            twins(torch.randn(3))


def test_a_batch_with_new_names_in_it_is_reported_and_not_kept():
    compiled = wholestep.torch.jit(lambda batch: batch["x"] + 1)
    with pytest.warns(UserWarning, match="a new str on each call"):
        for number in range(60):
            compiled({"x": torch.ones(3), "file": f"{number}.png"})
    assert len(compiled._signatures) < 20


def test_a_fault_in_translation_loses_no_step(monkeypatch):
    monkeypatch.setattr("wholestep.torch._jit.graph_text", lambda graph: 1 / 0)
    with pytest.warns(UserWarning, match="ZeroDivisionError"):
        run(Twins(training(), strict=False), 5)


@pytest.mark.parametrize("x, cause", [(torch.ones(3, device="meta"), "on meta"), (np.ones(3), "NumPy array")])
def test_an_argument_that_cannot_be_compiled_for_is_named(x, cause):
    compiled = wholestep.torch.jit(lambda x: x + 1)
    with pytest.warns(UserWarning, match=cause):
        assert all(compiled(x).shape == (3,) for _ in range(4))


@pytest.mark.parametrize("good_calls", [1, 4])
def test_an_error_is_pytorchs_own_and_leaves_what_eager_leaves(good_calls):
    twins = run(Twins(training()), good_calls)
    x, y = batch()
    for step in (twins.eager, twins.compiled):
        with pytest.raises(IndexError, match="out of bounds"):
            step(x, y + 7)
    assert run(twins).compiled_calls >= 2


def test_a_librarys_check_of_values_still_raises():
    compiled = wholestep.torch.jit(
        lambda x: torch.distributions.Normal(0.0, x, validate_args=True).entropy(), strict=True
    )
    for _ in range(3):
        compiled(torch.ones(3))
    assert compiled._economy.compiled_calls == 1
    with pytest.raises(ValueError, match="scale"):
        compiled(-torch.ones(3))


def test_a_step_that_cannot_be_recorded_is_taken_once():
    def make():
        model = torch.nn.Linear(4, 3)
        optimizer = torch.optim.Adam(model.parameters())

        def step(x, y):
            optimizer.zero_grad()
            (loss := F.cross_entropy(model(x), y)).backward()
            optimizer.step()
            return len(float.hex(loss.item())) > 0

        return step, model, optimizer

    with pytest.warns(UserWarning, match="while it was being recorded"):
        run(Twins(make, strict=False), 6)


def test_the_core_does_not_import_pytorch():
    script = "import sys, wholestep as ws; ws.jit(ws.sin)(1.0); [getattr(ws, n) for n in ws.__all__]"
    script += "; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
