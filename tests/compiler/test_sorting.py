"""Each way of sorting, against a stable sort in Python."""

import math

import numpy as np
import pytest

import wholestep as ws
from tests.compiler.graphs import graph_of, names
from tests.cpu.programs import AVX2
from wholestep._backends.cpu.target import cpu_target
from wholestep._compiler.simplify import simplify


def awkward(shape, dtype):
    """Rows with few distinct values, extremes among them, and one row with many."""
    rng = np.random.default_rng(0)
    if np.dtype(dtype).kind == "f":
        x = rng.choice([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1, -1], shape).astype(dtype)
        x[0] = rng.normal(size=shape[1:])
    else:
        limits = np.iinfo(dtype)
        x = rng.choice(np.array([limits.min, limits.max, 0, 1], dtype), shape)
        x[0] = rng.integers(limits.min, limits.max, shape[1:], dtype)
    x[0, -1] = x[0].max()  # it lies in the last group, which may be short
    return x


def expected_order(x, descending):
    def order(row):
        keys = [(1, 0) if math.isnan(number) else (0, number) for number in row]
        return sorted(range(len(row)), key=keys.__getitem__, reverse=descending)

    return np.array([order(row) for row in x.tolist()], np.int32)


@pytest.mark.parametrize(
    "shape, dtype, descending",
    [
        ((3, 1), np.float32, False),
        ((9, 37), np.float32, True),
        ((3, 21), np.uint64, False),
        ((9, 301), np.float32, False),
        ((2, 4099), np.float32, True),
        ((1, 4099), np.float64, False),
        ((2, 200), np.int64, True),
        ((2, 1000), np.uint8, False),
        ((2, 5000), np.int16, False),
    ],
)
def test_sorting_is_stable_and_nan_is_greatest(shape, dtype, descending):
    x = awkward(shape, dtype)
    found = ws.jit(lambda x: ws.argsort(x, descending=descending), device="cpu")(ws.asarray(x))
    np.testing.assert_array_equal(found, expected_order(x, descending), strict=True)


@pytest.mark.parametrize(
    "k, shape, dtype",
    [
        (1, (3, 8), np.int32),
        (5, (9, 50), np.float32),
        (7, (3, 9), np.float32),
        (10, (3, 2051), np.float32),
        (3, (2, 2048), np.uint32),
        (70, (2, 5003), np.float64),
    ],
)
def test_top_k_gives_the_start_of_a_stable_sort(k, shape, dtype):
    x = awkward(shape, dtype)
    x[-1] = -np.inf if x.dtype.kind == "f" else np.iinfo(dtype).min  # these tie with the padding
    values, indices = ws.jit(lambda x: ws.top_k(x, k), device="cpu")(ws.asarray(x))
    np.testing.assert_array_equal(indices, expected_order(x, True)[:, :k], strict=True)
    np.testing.assert_array_equal(values, np.take_along_axis(x, np.asarray(indices), 1))


def test_top_k_makes_no_pass_of_a_sort_over_a_long_row():
    x = np.zeros((250, 10_000), np.float32)
    assert "tally" in names(simplify(graph_of(ws.sort, x), cpu_target(AVX2)))
    assert "tally" not in names(simplify(graph_of(lambda x: ws.top_k(x, 10), x), cpu_target(AVX2)))
