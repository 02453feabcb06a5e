"""The elementary functions against NumPy in a wider dtype, or for float64 against the C library."""

import itertools
import math

import numpy as np
import pytest

import wholestep as ws
from tests.cpu.programs import AVX2, lowered
from wholestep import nn
from wholestep._backends.cpu.build import Build
from wholestep._backends.cpu.processor import Processor

FLOATS = [np.float32, np.float64]
SPECIAL = [0, 1, 0.5, 2, 3, 2.5, 1e-30, 1e30, 2.0**24 + 2, np.inf, np.nan]


def spread(dtype, count=100_003, seed=0):
    """Normal numbers of every size, and as many of ordinary size."""
    rng = np.random.default_rng(seed)
    x = rng.integers(0, 256, count * np.dtype(dtype).itemsize, np.uint8).view(dtype)
    x = np.where(np.isfinite(x) & (np.abs(x) >= np.finfo(dtype).tiny), x, 1)
    return np.concatenate([x, rng.normal(size=count) * 10 ** rng.uniform(-2, 3, count)], dtype=dtype)


def with_special_pairs(x, y):
    pairs = np.array(list(itertools.product([*SPECIAL, *np.negative(SPECIAL)], repeat=2)), x.dtype)
    return np.concatenate([x, pairs[:, 0]]), np.concatenate([y, pairs[:, 1]])


def assert_within(ulps, function, exact, *arguments):
    dtype = arguments[0].dtype
    actual = np.asarray(ws.jit(function, device="cpu")(*map(ws.asarray, arguments)))
    with np.errstate(all="ignore"):
        wide = exact(*(x.astype(np.float64) for x in arguments))
        rounded = wide.astype(dtype)
        finite, zero = np.isfinite(rounded), rounded == 0
        np.testing.assert_array_equal(actual[~finite], rounded[~finite], strict=True)
        np.testing.assert_array_equal(np.signbit(actual[zero]), np.signbit(rounded[zero]))
        # Results near the subnormal range may be flushed to zero.
        error = np.where(np.abs(actual - wide) < 4 * np.finfo(dtype).tiny, 0, np.abs(actual - wide))
        assert (error / np.spacing(np.abs(rounded)))[finite].max() <= ulps


@pytest.mark.parametrize(
    "function, exact, ulps",
    [
        (ws.exp, np.exp, 2),
        (ws.expm1, np.expm1, 3),
        (ws.log, np.log, 2),
        (ws.log1p, np.log1p, 3),
        (ws.tanh, np.tanh, 4),
        (nn.sigmoid, lambda x: 1 / (1 + np.exp(-x)), 4),
        (ws.erf, np.vectorize(math.erf), 3),
    ],
)
def test_polynomials_are_accurate_over_all_of_float64(function, exact, ulps):
    edges = [*SPECIAL, 709.78, 709.79, 708, 745]
    assert_within(ulps, function, exact, np.concatenate([spread(np.float64, 20_001), edges, np.negative(edges)]))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("function, exact", [(ws.sin, np.sin), (ws.cos, np.cos)])
def test_sines_are_accurate_for_any_angle_and_beside_every_zero(function, exact, dtype):
    turns = np.concatenate([np.arange(700_000), np.random.default_rng(0).integers(2**40, size=10_000)])
    x = np.concatenate([spread(dtype), turns * (np.pi / 2), SPECIAL, [-0.0, -np.inf]], dtype=dtype)
    assert_within(2, function, exact, x)


def test_a_huge_angle_does_not_change_the_sines_beside_it():
    x = np.linspace(-50, 50, 1001, dtype=np.float32)
    sine = ws.jit(ws.sin, device="cpu")
    mixed = np.where(np.arange(len(x)) % 3, x, np.float32(1e30))
    np.testing.assert_array_equal(np.asarray(sine(mixed))[mixed == x], np.asarray(sine(x))[mixed == x])


@pytest.mark.parametrize("dtype", FLOATS)
def test_atan2_is_accurate_in_every_quadrant(dtype):
    assert_within(3, ws.atan2, np.arctan2, *with_special_pairs(spread(dtype), spread(dtype, seed=1)))


@pytest.mark.parametrize("dtype, ulps", [(np.float32, 0.55), (np.float64, 1)])
def test_powers_are_accurate_up_to_overflow(dtype, ulps):
    rng = np.random.default_rng(0)
    x = np.concatenate([spread(dtype), rng.uniform(0.6, 1.5, 100_000)], dtype=dtype)
    y = rng.uniform(-1.05, 1.05, len(x)) * np.finfo(dtype).maxexp / np.maximum(np.abs(np.log2(np.abs(x))), 1e-9)
    y[::3] = np.round(y[::3])
    assert_within(ulps, ws.pow, np.power, *with_special_pairs(x, y.astype(dtype)))


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_power_that_the_dtype_can_hold_is_exact(dtype):
    limit = 2 ** (np.finfo(dtype).nmant + 1)
    cases = [(x, y, x**y) for x in range(-300, 300) for y in range(54) if abs(x**y) <= limit]
    cases += [(x * x, 0.5, x) for x in range(2000)] + [(2, y, 2.0**y) for y in range(-126, 128)]
    x, y, expected = np.array(cases, dtype).T
    np.testing.assert_array_equal(ws.jit(ws.pow, device="cpu")(ws.asarray(x), ws.asarray(y)), expected)


@pytest.mark.parametrize("dtype", FLOATS)
def test_remainders_are_exact(dtype):
    x, y = spread(dtype, 10_001), spread(dtype, 10_001, seed=1)
    with np.errstate(all="ignore"):
        x[::2] = np.round(x[::2] / y[::2]) * y[::2]  # the quotient then rounds to a whole number from either side
    assert_within(0, ws.remainder, lambda x, y: (x % y).astype(dtype), *with_special_pairs(np.abs(x), np.abs(y)))


def test_only_a_processor_without_fused_multiply_add_takes_every_sine_from_the_library():
    program = lowered(ws.sin, np.zeros(64, np.float32))
    old = Processor("x86_64-unknown-linux-gnu", "nehalem", "+sse4.2")
    assert "fmuladd" in Build(program.graph, {}, AVX2).module.source
    assert "fmuladd" not in Build(program.graph, {}, old).module.source


@pytest.mark.parametrize("dtype", [np.float16, *FLOATS])
def test_erf_outside_jit_agrees_with_the_c_library(dtype):
    with np.errstate(over="ignore"):
        x = np.concatenate([spread(np.float64, 5001), np.linspace(-7, 7, 20_001), SPECIAL, [-0.0]]).astype(dtype)
    actual, expected = np.asarray(ws.erf(ws.asarray(x))), np.vectorize(math.erf)(x.astype(np.float64)).astype(dtype)
    np.testing.assert_allclose(actual, expected, rtol=2 * np.finfo(dtype).eps, atol=np.finfo(dtype).tiny, strict=True)
    assert np.signbit(actual[-1])
