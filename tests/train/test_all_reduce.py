"""Compiled functions that hold all-reduces, with a stand-in for the other ranks."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import wholestep as ws
from wholestep._graph.collective import AllReduce
from wholestep.train._ranks import Ranks


class Twins(Ranks):
    """Two ranks that always have the same values."""

    size = 2

    def __init__(self):
        self.sizes = []

    def total(self, part):
        self.sizes.append(part.size)
        return part + part

    def sum(self, x):
        return ws.Array(AllReduce(self.total)(x._value))


def test_values_cross_any_number_of_all_reduces(device):
    ranks = Twins()

    @ws.jit(device=device, donate=0)
    def function(x, y):
        early = (x + 1).reshape(2, 2).T
        first = ranks.sum(early * y[0])
        second = ranks.sum(first + early)
        return x + second.reshape(4), early, first, ranks.sum(y), y

    x, y = np.arange(4, dtype=np.float32), np.float32([3, 5])
    early = (x + 1).reshape(2, 2).T
    for _ in range(2):
        results = function(ws.asarray(x), y)
        for result, expected in zip(results, [x + 14 * early.reshape(4), early, 6 * early, 2 * y, y], strict=True):
            assert_array_equal(result, expected)
    assert ranks.sizes == [4, 4, 2] * 2


def test_a_bad_index_before_an_all_reduce_leaves_donated_state_readable(device):
    ranks, x = Twins(), ws.arange(3.0)
    with pytest.raises(IndexError, match="7"):
        ws.jit(lambda x, i: x + ranks.sum(x[i]), device=device, donate=0)(x, np.int32([7]))
    assert_array_equal(x, [0, 1, 2])
    assert ranks.sizes == []


def test_an_all_reduce_runs_at_each_iteration_of_a_loop(device):
    ranks = Twins()
    assert ws.jit(lambda x: ws.fori_loop(0, 3, lambda _, x: ranks.sum(x), x), device=device)(ws.ones(())) == 8
