import concurrent.futures
import gc
import threading

import numpy as np
import pytest

import wholestep as ws
from wholestep._backends.cpu import arenas


@pytest.fixture(autouse=True)
def _no_arenas():
    arenas.idle.clear()


def spread(x):
    """It needs one square of scratch memory, since two products read it."""
    square = ws.exp(x @ x.T / 64)
    return (square @ x).sum() + (x.T @ square).sum()


def rows(count):
    return np.ones((count, 4), np.float32)


def expected(count):
    return pytest.approx(8 * count**2 * np.exp(4 / 64), rel=1e-4)


def held():
    return sum(arena.memory.size for arena in arenas.idle.values())


def need(count):
    arenas.idle.clear()
    (function := ws.jit(spread, device="cpu"))(rows(count))
    size = held()
    del function
    arenas.idle.clear()
    return size


@pytest.mark.parametrize("order", [1, -1], ids=["growing", "shrinking"])
def test_many_shapes_hold_the_memory_of_the_largest(order):
    largest, function = need(600), ws.jit(spread, device="cpu")
    assert largest >= 4 * 600**2
    for count in [300, 400, 500, 600][::order] * 2:
        assert function(rows(count)).item() == expected(count)
    assert held() == largest


def test_the_memory_goes_with_the_function_that_needed_it():
    small, large = ws.jit(spread, device="cpu"), ws.jit(spread, device="cpu")
    small(rows(20)), large(rows(600)), small(rows(20))
    del large
    gc.collect()
    assert small(rows(20)).item() == expected(20)
    assert held() < 4 * 600**2


def test_threads_that_take_turns_share_one_arena_and_a_small_call_leaves_it_alone():
    largest, function = need(600), ws.jit(spread, device="cpu")
    with concurrent.futures.ThreadPoolExecutor(1) as first, concurrent.futures.ThreadPoolExecutor(1) as second:
        for thread in (first, second, first):
            assert thread.submit(function, rows(600)).result().item() == expected(600)
        assert held() == largest
        second.submit(function, rows(20)).result()
        assert arenas.idle[first.submit(threading.get_ident).result()].memory.size == largest
        assert held() < 1.1 * largest


def test_threads_may_call_programs_of_different_sizes_at_once():
    function, counts = ws.jit(spread, device="cpu"), [20, 300, 90, 200] * 15
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        assert [y.item() for y in threads.map(lambda n: function(rows(n)), counts)] == list(map(expected, counts))
