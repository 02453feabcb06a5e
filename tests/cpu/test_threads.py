import concurrent.futures
import ctypes
import multiprocessing
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

import wholestep as ws
from wholestep import nn
from wholestep._backends.cpu import pool
from wholestep._base import settings


@ws.jit(device="cpu")
def gradients(images, filters, table, rows):
    def loss(filters, table):
        features = nn.max_pool2d(ws.tanh(nn.conv2d(images, filters)), 2).mean(axis=(2, 3))
        return (features.T @ nn.embedding_bag(rows, table)).std()

    return ws.value_and_grad(loss, argnums=(0, 1))(filters, table)


def bits(seed=0):
    random = np.random.default_rng(seed)
    floats = [random.standard_normal(shape, np.float32) for shape in ((96, 3, 16, 16), (24, 3, 3, 3), (50, 200))]
    return [np.asarray(x).tobytes() for x in ws.tree.leaves(gradients(*floats, random.integers(0, 50, (96, 40))))]


@pytest.fixture(autouse=True)
def _three_threads(monkeypatch):
    monkeypatch.setattr(settings, "_threads", 3)


def test_the_bits_are_the_same_on_any_number_of_threads():
    results = []
    for threads in (1, 2, 3, 7, 64):
        ws.set_num_threads(threads)
        results += [bits(), bits()]
    assert all(result == results[0] for result in results)


@pytest.mark.parametrize("rows, is_shared", [(128, False), (8192, True)])
def test_a_brief_program_starts_no_threads(rows, is_shared, monkeypatch):
    monkeypatch.setattr(pool, "_pools", {})
    ws.jit(lambda x, w: ws.tanh(x @ w), device="cpu")(np.ones((rows, 64), np.float32), np.ones((64, 64), np.float32))
    assert bool(pool._pools) == is_shared


def test_python_threads_may_call_one_function_at_once():
    expected = [bits(seed) for seed in range(4)]
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        assert list(threads.map(bits, [*range(4)] * 10)) == expected * 10


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_gets_the_same_result_on_threads_of_its_own():
    expected, context = bits(), multiprocessing.get_context("fork")
    queue = context.Queue()
    child = context.Process(target=lambda: queue.put((bits(), psutil.Process().num_threads())))
    child.start()
    assert queue.get(timeout=120) == (expected, 3)
    child.join()


def test_every_task_runs_once_and_sleeping_workers_wake_to_take_a_share():
    pointer, integer = ctypes.c_void_p, ctypes.c_int64
    task = ctypes.CFUNCTYPE(None, pointer, pointer, integer, integer, integer, integer)
    run = ctypes.CFUNCTYPE(None, pointer, task, pointer, pointer, integer, pointer, integer)(pool._library()["run"])
    address, done = pool.pool_address(3), []

    @task
    def work(_addresses, _slots, begin, end, _block, thread):
        done.extend((number, thread) for number in range(begin, end))
        deadline = time.monotonic() + 60
        while len({thread for _, thread in list(done)}) < 3 and time.monotonic() < deadline:
            time.sleep(0.001)

    for _ in range(2):
        while integer.from_address(address + pool._SLEEPERS).value < 2:
            time.sleep(0.01)
        done.clear()
        run(address, work, None, None, 101, None, 1)
        assert sorted(number for number, _ in done) == list(range(101))
        assert {thread for _, thread in done} == {0, 1, 2}


def test_a_small_program_starts_no_thread_and_a_large_one_lets_python_exit():
    script = """
import numpy as np, psutil, wholestep as ws
ws.set_num_threads(4)
for size in (8, 256):
    before = psutil.Process().num_threads()
    ws.jit(ws.matmul, device="cpu")(*np.ones((2, size, size), np.float32))
    print(psutil.Process().num_threads() - before)
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout.split() == [
        b"0",
        b"3",
    ]
