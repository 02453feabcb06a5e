"""Updates of a few rows of a table, against the interpreter, which rewrites every row."""

import numpy as np
import pytest

import wholestep as ws
from tests.cpu.programs import AVX2, assert_exact, lowered, small_integers
from wholestep import nn, optim
from wholestep._backends.cpu.schedule import cpu_plan
from wholestep._compiler.plan import Kernel, Repeat

ROWS, WIDTH = 2048, 12
PICKS = np.int32([[5, 2047, 5], [0, 77, 5]])


def gradient(table, picks=PICKS):
    return ws.grad(lambda table: ws.square(nn.embedding(picks, table)).sum())(table)


def sweeps_of_the_table(function, *arguments, donate=0):
    """The kernels outside branches, and in the loop if there is one, that touch half a table or more."""
    program = lowered(function, *arguments, donate=donate)
    steps = cpu_plan(program.graph, program.donated, AVX2).steps
    steps = next((step.body for step in steps if isinstance(step, Repeat)), steps)
    return sum(isinstance(step, Kernel) and step.bytes >= ROWS * WIDTH * 2 for step in steps)


UPDATES = {
    "subtract": lambda table, rate: table - rate * gradient(table),
    "add": lambda table, rate: -rate * ws.clip(gradient(table), -5, 5) + table,
    "two lookups": lambda table, rate: table - rate * (gradient(table) + gradient(table, np.int64([77, 3]))),
    "a total": lambda table, rate: table - rate * (g := gradient(table)) * (g + 1).sum(),
    "a maximum": lambda table, rate: table - rate * (g := gradient(table)) * (-abs(g) - 1).max(),
    "a skipped step": lambda table, rate: ws.where(rate < 1, table - rate * gradient(table), table),
    "in a loop": lambda table, rate: ws.scan(lambda t, _: (t - rate * gradient(t), None), table, None, length=2)[0],
}


@pytest.mark.parametrize("name", UPDATES)
def test_an_update_by_a_lookup_touches_only_its_rows(name):
    table = small_integers(ROWS, WIDTH)
    assert sweeps_of_the_table(UPDATES[name], table, np.float32(0.5)) == 0
    assert_exact(UPDATES[name], table, np.float32(0.5), donate=0)


def test_a_rate_that_changes_the_other_rows_still_does():
    table = np.where(small_integers(ROWS, WIDTH), 1, -0.0).astype(np.float32)
    compiled = ws.jit(UPDATES["subtract"], device="cpu")
    for rate in np.float32([np.nan, np.inf, -0.5, 0, 0.5]):
        found, expected = (np.asarray(f(ws.asarray(table), ws.asarray(rate))) for f in (compiled, UPDATES["subtract"]))
        np.testing.assert_array_equal(found, expected)
        np.testing.assert_array_equal(np.signbit(found[found == 0]), np.signbit(expected[found == 0]))


def test_a_shift_of_every_row_may_come_from_a_reduction():
    def function(table, shift):
        return table + ws.broadcast_to(shift, (ROWS, WIDTH, 2)).max(axis=2) - gradient(table)

    assert_exact(function, small_integers(ROWS, WIDTH), np.float32(2), donate=0)


def test_an_update_that_needs_another_in_full_is_right():
    def function(a, b):
        first = a - (g := gradient(a))
        return first, b - g * first.sum()

    assert_exact(function, small_integers(ROWS, WIDTH), small_integers(ROWS, WIDTH, seed=1), donate=(0, 1))


def descend(state, picks):
    return state.apply_gradients({"table": gradient(state.model["table"], picks)})


@pytest.mark.parametrize("rule", [optim.sgd, optim.lazy_adam])
def test_an_optimiser_behind_clipping_touches_only_the_rows_that_it_read(rule, device):
    optimizer = optim.chain(optim.clip_by_global_norm(1.0), rule(optim.linear_schedule(0.1, 0.01, 5)))
    state, expected = (
        ws.TrainState.create({"table": ws.asarray(small_integers(ROWS, WIDTH))}, optimizer) for _ in "ab"
    )
    assert sweeps_of_the_table(descend, state, PICKS) == 0
    step = ws.jit(descend, donate=0, device=device)
    for picks in (PICKS, PICKS // 2, PICKS):
        state, expected = step(state, picks), descend(expected, picks)
    for found, wanted in zip(*map(ws.tree.leaves, (state, expected)), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-7)


def test_lazy_adam_agrees_with_sparse_adam_and_its_mask_leaves_adam(torch):
    start = small_integers(100, 3) + 0.5
    lazy, masked, plain = (
        ws.TrainState.create({"table": ws.asarray(start), "other": ws.zeros(1)}, optimizer)
        for optimizer in (optim.lazy_adam(0.1), optim.lazy_adam(0.1, mask="other"), optim.adam(0.1))
    )
    layer = torch.nn.Embedding.from_pretrained(torch.tensor(start), freeze=False, sparse=True)
    peer = torch.optim.SparseAdam(list(layer.parameters()), 0.1)
    for picks in np.int32([[1, 2, 2], [2, 3, 4], [1, 4, 4]]):
        lazy, masked, plain = (descend(state, picks) for state in (lazy, masked, plain))
        peer.zero_grad()
        layer(torch.tensor(picks)).square().sum().backward()
        peer.step()
    np.testing.assert_allclose(lazy.model["table"], layer.weight.detach(), atol=1e-5)
    np.testing.assert_array_equal(masked.model["table"], plain.model["table"])
    assert not np.allclose(lazy.model["table"], plain.model["table"], atol=1e-2)
