"""Which values get a buffer. Each case lists the operations whose results are stored, besides the outputs."""

import dataclasses

import numpy as np
import pytest

import wholestep as ws
from tests.compiler.graphs import graph_of, name_of
from wholestep._backends.gpu.target import GPU_TARGET
from wholestep._compiler.simplify import simplify
from wholestep._compiler.storage import stored_values

X = np.zeros((16, 16), np.float32)
INDICES = np.zeros((64, 32), np.int32)


def stored(function, *arrays, target=GPU_TARGET):
    graph = simplify(graph_of(function, *arrays), target)
    values = stored_values(graph, target).difference(graph.outputs)
    kept = [node for node in graph.nodes if values.intersection(node.outputs) and node.outputs[0].dtype.kind != "i"]
    return [name_of(node) for node in kept]


def used_by_two_kernels(y):
    return y.sum(axis=0), y.max(axis=1)


CASES = {
    "a chain with one use is inlined": (lambda x: ws.tanh(ws.exp(x.T) * 2)[1:] + 1, []),
    "uses at one point of one kernel share their work": (lambda x: ws.exp(x) * ws.exp(x), []),
    "a reduction is stored": (lambda x: x - x.max(axis=0), ["reduce"]),
    "quick work is repeated": (lambda x: used_by_two_kernels(x * 2 + 1), []),
    "slow work is not repeated": (lambda x: used_by_two_kernels(ws.exp(x)), ["exp"]),
    "much quick work is not repeated": (lambda x: used_by_two_kernels(abs(-((x * 2 + 1) * x))), ["abs"]),
    "slow work that is read at two places is stored": (lambda x: ws.exp(x) + ws.exp(x).T, ["exp"]),
    "slow work that is broadcast is stored": (lambda x: x * ws.exp(x[0]), ["exp"]),
    "the operand of a product is stored, but not a view of it": (lambda x: (x + 1).T @ x, ["add"]),
}


@pytest.mark.parametrize("name", CASES)
def test_what_is_stored(name):
    function, expected = CASES[name]
    assert stored(function, X) == expected


def test_the_target_says_which_operations_are_slow():
    target = dataclasses.replace(GPU_TARGET, slow_operations=frozenset(["neg"]))
    assert stored(lambda x: used_by_two_kernels(ws.exp(x)) + used_by_two_kernels(-x), X, target=target) == ["neg"]


def test_repeating_work_must_not_load_more_than_storing_it_would():
    assert stored(lambda a, b: used_by_two_kernels(a + b), X, X) == ["add"]


def test_a_long_chain_is_cut_into_kernels_of_bounded_size():
    def chain(x):
        for _ in range(1000):
            x = ws.sin(x)
        return x

    assert 2 <= len(stored(chain, X)) <= 10


def test_gathered_rows_that_are_only_reduced_are_never_stored():
    assert stored(lambda table, i: used_by_two_kernels(table[i]), X, INDICES) == []


def test_a_table_that_is_read_many_times_is_mapped_first():
    assert stored(lambda table, i: (table * 2)[i], X, INDICES) == ["mul"]
    assert stored(lambda table, i: (table * 2)[i], X, INDICES[0, :4]) == []


@pytest.mark.parametrize("rows, expected", [(4096, True), (16, False)])
def test_a_mask_is_stored_if_that_frees_a_large_array_early(rows, expected):
    def function(x, w):
        y = x @ w
        mask = y > 0
        return ws.where(mask, (y.sum(axis=0, keepdims=True) + w)[:1] * (x @ w.T @ w.T), 0)

    assert ("lt" in stored(function, np.zeros((rows, 16), np.float32), X)) == expected


@pytest.mark.parametrize(
    "rows, use, expected",
    [
        pytest.param(4096, lambda y, gate: y + gate, False, id="its source waits too"),
        pytest.param(4096, lambda y, gate: gate, True, id="its source is freed"),
        pytest.param(4096, lambda y, gate: y + gate[:1], True, id="it is broadcast"),
        pytest.param(16, lambda y, gate: y + gate, True, id="it stays in cache"),
    ],
)
def test_a_large_activation_is_computed_again_if_it_would_wait_beside_its_source(rows, use, expected):
    def function(x, w):
        y = x @ w
        gate = ws.nn.sigmoid(y)
        return ((y * gate) @ w @ w.T) * use(y, gate)

    assert ("logistic" in stored(function, np.zeros((rows, 16), np.float32), X)) == expected
