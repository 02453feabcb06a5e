import random

import numpy as np
import pytest

import wholestep as ws
from tests.cpu.programs import AVX2, lowered
from wholestep._backends.cpu.schedule import cpu_plan
from wholestep._compiler.index import volume
from wholestep._compiler.plan import Guard, all_steps

SIZE = 1000


def plan_of(index, count=SIZE, start=0):
    def function(b, n):
        return ws.fori_loop(start, count, lambda i, b: b.at[index(i, n)].add(1), b)

    program = lowered(function, np.zeros(SIZE, np.int32), np.int32(0), donate=0)
    return cpu_plan(program.graph, program.donated, AVX2)


def is_checked(plan):
    return any(isinstance(step, Guard) for step in all_steps(plan.steps))


@pytest.mark.parametrize(
    "index",
    [
        lambda i, n: i,
        lambda i, n: i - SIZE,
        lambda i, n: SIZE - 1 - i,
        lambda i, n: (n + i) % SIZE,
        lambda i, n: (n + i + ws.arange(4)) % SIZE,
        lambda i, n: n % (SIZE - 3) + ws.arange(4),
        lambda i, n: ws.clip(n * i, 0, SIZE - 1),
        lambda i, n: ws.minimum(ws.maximum(n, 0), i),
        lambda i, n: ws.where(n > 0, i, 7),
        lambda i, n: ws.stack([i, i - 1]),
        lambda i, n: n.astype(ws.uint8),
    ],
)
def test_a_loop_whose_indices_are_in_range_writes_a_donated_buffer_directly(index):
    plan = plan_of(index)
    assert not is_checked(plan)
    assert max(volume(x.index.axes) for kernel in plan.kernels for x in kernel.accesses) <= 4


@pytest.mark.parametrize(
    "index",
    [
        lambda i, n: n,
        lambda i, n: i + 1,
        lambda i, n: i - SIZE - 1,
        lambda i, n: n % (SIZE + 1),
        lambda i, n: n % (SIZE - 2) + ws.arange(4),
        lambda i, n: i % n + SIZE,
        lambda i, n: ws.clip(n, 0, SIZE),
        lambda i, n: ws.minimum(n, i),
        lambda i, n: ws.where(n > 0, i, n),
        lambda i, n: ws.minimum(i * 2**30, 5),  # The product wraps round to negative numbers.
        lambda i, n: (i - 1).astype(ws.uint16),
    ],
)
def test_an_index_that_may_be_out_of_range_stays_checked(index):
    assert is_checked(plan_of(index))


def test_the_last_value_of_a_counter_counts():
    assert is_checked(plan_of(lambda i, n: i, SIZE + 1))
    assert is_checked(plan_of(lambda i, n: i, 0, -SIZE - 1))
    assert not is_checked(plan_of(lambda i, n: i, 0, -SIZE))


def random_index(rng, depth):
    if depth == 0:
        return rng.choice(["i", "i", "n", "(i * 0 + 3)"])
    a, b, k = random_index(rng, depth - 1), random_index(rng, rng.randrange(depth)), rng.choice([-3, 1, 2, 5, 6, 100])
    forms = [f"({a} + {b})", f"({a} - {b})", f"({a} * {k})", f"({a} % {k})", f"({a} % {b})", f"ws.clip({a}, -4, {k})"]
    forms += [f"ws.minimum({a}, {b})", f"ws.maximum({a}, {k})", f"ws.where({a} < {k}, {a}, {b})"]
    return rng.choice([*forms, f"ws.where(({a} > {k}) & ({b} != 2), {b}, {a} - {k})"])


def test_no_check_is_removed_that_some_input_would_fail():
    rng, removed = random.Random(0), 0
    i, n = (ws.asarray(x) for x in np.meshgrid(np.int8(range(5)), np.int8(range(-128, 128))))
    for _ in range(150):
        index = eval(f"lambda i, n: {random_index(rng, rng.randint(1, 3))}")

        def function(table, n, index=index):
            return ws.fori_loop(np.int8(0), np.int8(5), lambda i, total: total + table[index(i, n)], 0.0)

        program = lowered(function, np.zeros(6, np.float32), np.int8(0))
        if not is_checked(cpu_plan(program.graph, program.donated, AVX2)):
            removed += 1
            assert -6 <= index(i, n).min() <= index(i, n).max() < 6
    assert removed >= 20
