"""The corners of the functions that go beyond the array API standard."""

import math

import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal

import wholestep as ws

INF, NAN = math.inf, math.nan


@np.errstate(divide="ignore")
def digamma(x):
    """SciPy's loses digits near the negative poles. Stepping up from a negative number loses none."""
    stepped = scipy.special.digamma(x + 40) - (1 / (x[:, None].astype(np.longdouble) + np.arange(40))).sum(-1)
    return np.where((x < 0) & (x != np.rint(x)), stepped, scipy.special.digamma(x)).astype(float)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_special_functions_are_accurate_over_their_whole_range(dtype):
    eps, sizes = np.finfo(dtype).eps, np.geomspace(1e-30, 1e30, 601)
    x = np.concatenate([sizes, -sizes[:315], np.linspace(-12, 12, 1999), [0, -0.0, 1, 2, -3, INF, NAN]]).astype(dtype)
    for ours, theirs in ((ws.lgamma, scipy.special.gammaln), (ws.digamma, digamma)):
        assert_allclose(ours(x), theirs(x.astype(float)), 8 * eps, 40 * eps)
    positive = x[(x > 1e-15) & (x < 1e15)]
    curvature = ws.grad(lambda x: ws.grad(lambda x: ws.lgamma(x).sum())(x).sum())(positive)
    assert_allclose(curvature, scipy.special.polygamma(1, positive.astype(float)), 16 * eps)
    near_ends = np.concatenate([sizes[:301], 1 - np.geomspace(eps, 1, 99), [-1, -0.0, 2]]).astype(dtype)
    assert_allclose(ws.erfinv(near_ends), scipy.special.erfinv(near_ends.astype(float)), 8 * eps)


def test_logsumexp_of_masked_and_weighted_terms():
    x = ws.asarray([[-INF, -INF], [1e4, 1e4], [INF, 0]])
    assert_allclose(ws.logsumexp(x, axis=1), [-INF, 1e4 + math.log(2), INF])
    assert ws.grad(lambda x: ws.logsumexp(ws.logsumexp(x, axis=1)))(x[:2] - 1e4).tolist() == [[0, 0], [0.5, 0.5]]
    assert ws.logsumexp(x[2], b=[0, 1]) == ws.logsumexp(x[2], where=[False, True]) == 0
    assert_allclose(ws.logsumexp([1.0, 2.0], b=[-1, 3]), scipy.special.logsumexp([1, 2], b=[-1, 3]), 1e-6)
    assert ws.logsumexp(ws.zeros(70_000, dtype=ws.float16)) == np.float16(math.log(70_000))


@pytest.mark.parametrize("method", ["linear", "lower", "higher", "midpoint", "nearest"])
def test_quantiles_are_numpys_with_ties_and_nan(method):
    x, q = np.float32([[3, 1, 1, 8, 5], [2, NAN, 0, 1, 4]]), [[0, 0.125, 0.375], [0.5, 0.9, 1]]
    expected = np.quantile(x, q, axis=1, method=method)
    assert_allclose(ws.quantile(x, q, axis=1, method=method), expected, 1e-6)
    traced = ws.jit(lambda x, q: ws.quantile(x, q, axis=1, method=method), device="interpreter")
    assert_allclose(traced(x, np.float32(q)), expected, 1e-6)
    assert_allclose(traced(x, 0.9), expected[1, 1], 1e-6)
    assert np.isnan(traced(x, 1.5)).all()


def test_medians_of_infinite_huge_and_no_numbers():
    assert ws.median([[1, INF, INF], [-INF, 0, INF]], axis=1).tolist() == [INF, 0]
    assert ws.median(np.float32([-3e38, 3e38])) == 0 and np.isnan(ws.median(ws.zeros(0)))
    assert ws.median(ws.asarray([1, 2], dtype=ws.bfloat16)).dtype == ws.bfloat16


@pytest.mark.parametrize("options", [{}, {"left": -1, "right": 9}, {"period": 2.5}], ids=str)
@pytest.mark.parametrize("knots", [[0, 1, 2], [1], [0, 1, 1]], ids=str)
def test_interp_is_numpys_at_and_beyond_the_knots(knots, options):
    x, heights = np.array([-7, 0, 0.25, 1, 1.5, 2, 2.25, 30]), [4.0, -2.0, 5.0][: len(knots)]
    assert_allclose(ws.interp(x, knots, heights, **options), np.interp(x, knots, heights, **options))
    assert np.isnan(ws.interp(NAN, knots, heights, **options))


def test_integers_are_close_by_their_exact_difference():
    a = ws.asarray([2**30 + 1, 5, -(2**31)])
    assert ws.isclose(a, ws.asarray([2**30, 5, 2**31 - 1]), rtol=0).tolist() == [False, True, False]
    assert not ws.allclose(NAN, NAN) and ws.allclose(ws.zeros(0), 1)


def test_python_round_gives_integers_or_an_error():
    assert round(ws.asarray([0.5, 1.5, -2.7])).tolist() == [0, 2, -3] and round(ws.asarray(1.26), 1) == np.float32(1.3)
    assert ws.jit(lambda x: round(x), device="interpreter")(1e12) == 10**12
    for number in (NAN, 3e9):
        with pytest.raises(ws.BoundsError, match=r"ws\.round"):
            round(ws.asarray([number]))


def test_an_odd_exponent_keeps_the_sign_however_large(device):
    x, odd = ws.asarray([-1.0, 1.0, -2.0]), 2**24 + 1
    compiled = ws.jit(lambda x, n, exponents: (x**odd, x**n, x**exponents), device=device)
    for result in (x**odd, *compiled(x, odd, ws.full(3, odd))):
        assert result.tolist() == [-1, 1, -INF]
    assert (x ** (odd + 1))[0] == 1 and (x.astype(ws.float64) ** -(2**53 + 1))[0] == -1
    assert ws.grad(lambda x: x**odd)(-1.0) > 0


@pytest.mark.parametrize("length", [0, 1, 2, 3, 6, 7])
@pytest.mark.parametrize("reverse", [False, True])
def test_associative_scan_keeps_the_order_of_its_operands(length, reverse):
    def compose(first, then):
        return {"a": then["a"] * first["a"], "b": then["a"][:, None] * first["b"] + then["b"]}

    rng = np.random.default_rng(0)
    steps = {"a": rng.normal(size=length), "b": rng.normal(size=(length, 2))}
    _, expected = ws.scan(lambda h, step: (step["a"] * h + step["b"],) * 2, np.zeros(2), steps, reverse=reverse)
    assert_allclose(ws.associative_scan(compose, steps, reverse)["b"], expected, 1e-12)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: ws.split(ws.ones(5), 2), "2 equal parts"),
        (lambda: ws.diag(ws.ones((2, 2, 2))), "vector or a matrix"),
        (lambda: ws.quantile(ws.ones(3), 50), "Divide a percentage"),
        (lambda: ws.quantile(ws.ones(3), 0.5, method="cubic"), "'linear'"),
        (lambda: ws.interp(0.5, [0, 1], [1]), "one length"),
        (lambda: ws.associative_scan(lambda a, b: (a + b).sum(), ws.ones(4)), "keep them apart"),
        (lambda: ws.associative_scan(ws.add, (ws.ones(4), ws.ones(3))), "one size"),
        (lambda: ws.ones(2).at[0].set(1, mode="wrap"), '"clip"'),
        (lambda: ws.ones(2).at[ws.asarray([2])].max(1), "out of range"),
        (lambda: ws.ones(0).at[ws.asarray([0])].get(mode="clip"), "size 0"),
    ],
)
def test_bad_arguments_are_explained(call, message):
    with pytest.raises(ws.Error, match=message):
        call()


def test_reading_out_of_range_fills_by_dtype():
    fills = {ws.int8: -128, ws.uint8: 255, ws.bool: True}
    assert {dtype: ws.zeros(2, dtype=dtype).at[2].get(mode="fill").item() for dtype in fills} == fills
    assert np.isnan(ws.zeros(0).at[ws.asarray([0])].get(mode="drop")).all()
    assert ws.arange(3).at[np.uint64([2**63, 1])].get(mode="clip").tolist() == [2, 1]
    assert ws.arange(3).at[-(10**30)].get(fill_value=7) == 7


def test_a_tie_in_a_scatter_shares_the_gradient():
    slopes = ws.grad(lambda x, v: x.at[np.array([0, 1, 0, 0])].max(v).sum(), (0, 1))
    of_x, of_values = slopes(ws.asarray([5.0, 9.0]), ws.asarray([5.0, 1.0, 5.0, -INF]))
    assert_allclose(ws.concat([of_x, of_values]), [1 / 3, 1, 1 / 3, 0, 1 / 3, 0])


def test_a_scatter_multiplies_half_precision_in_float32():
    x = ws.ones(2, dtype=ws.float16).at[np.zeros(4, int)].multiply(np.float16([300, 300, 1 / 256, 1 / 256]))
    assert_array_equal(x, np.float16([(300 / 256) ** 2, 1]), strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["clip", "drop"])
def test_scatters_with_a_mode_equal_jaxs(mode, optional_import):
    jax, rng = optional_import("jax"), np.random.default_rng(0)
    x, values = np.float32(rng.integers(1, 4, (3, 2, 4))), np.float32(rng.integers(1, 4, (9, 2)))
    rows, columns = rng.integers(-5, 5, 9), rng.integers(-6, 6, 9)

    def run(library, x, values, rows, columns):
        results = [x.at[rows, :, columns].get(mode=mode), x.at[7].set(0, mode=mode), x.at[rows + 9].set(0, mode=mode)]
        results += [getattr(x.at[rows, :, columns], name)(values, mode=mode) for name in ("add", "multiply", "min")]
        greatest = library.value_and_grad(lambda x, v: x.at[rows, :, columns].max(v, mode=mode).sum(), (0, 1))
        total, slopes = greatest(x, values)
        # JAX's slopes take no account of an update that is clipped.
        return [*results, total, *(slopes if mode == "drop" else ())]

    ours, theirs = (
        library.jit(lambda *x, library=library: run(library, *x))(x, values, rows, columns) for library in (ws, jax)
    )
    for found, wanted in zip(ours, theirs, strict=True):
        assert_allclose(found, wanted, 1e-6)
