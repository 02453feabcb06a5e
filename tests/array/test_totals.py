"""Totals of integers, and statistics of numbers that lie far from zero."""

import math

import numpy as np
import pytest

import wholestep as ws
from wholestep._graph.core import Type, trace

BEYOND_INT32 = 2**31 + 7


@pytest.fixture(params=[None, "interpreter", "cpu", pytest.param("webgpu", marks=pytest.mark.slow)])
def run(request):
    """Calls a function at once, or compiled for a device."""
    device = request.getfixturevalue("webgpu") if request.param == "webgpu" else request.param
    return lambda f, *args: (f if device is None else ws.jit(f, device=device))(*map(ws.asarray, args))


@pytest.mark.parametrize("device", [None, "cpu"])
def test_the_sum_of_a_data_set_of_pixels_is_true(device):
    total = ws.sum if device is None else ws.jit(ws.sum, device=device)
    assert total(np.full((60000, 784), 100, np.uint8)).item() == 4_704_000_000


@pytest.mark.parametrize("dtype, value", [("int16", -(2**15)), ("int16", 2**15 - 1), ("uint16", 2**16 - 1)])
def test_narrow_integers_get_64_bits_only_when_there_are_enough_to_need_them(dtype, value, run):
    def totals(x):
        return x[:1000].sum(), x.sum(), x.cumsum()[-1], x.mean()

    short, total, last, mean = run(totals, np.full(70_000, value, dtype))
    assert (short.item(), short.dtype.itemsize) == (1000 * value, 4)
    assert total.item() == last.item() == 70_000 * value and mean.item() == pytest.approx(value, rel=2e-7)


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64", "uint64"])
@pytest.mark.parametrize("total", [ws.sum, lambda x: x.cumsum()[-1]], ids=["sum", "cumsum"])
def test_a_sum_may_reach_the_ends_of_its_dtype_but_not_pass_them(dtype, total, run):
    limits = np.iinfo(dtype)
    for end, step in [(limits.max, 1), (limits.min, -1)][: 1 + (limits.min < 0)]:
        found = run(total, np.array([end - step, step, 0], dtype))
        assert (found.item(), found.dtype) == (end, dtype)
        for terms in ([end, step, 0], [end, end, end]):
            with pytest.raises(ws.BoundsError, match="dtype="):
                run(total, np.array(terms, dtype))


def test_a_dtype_widens_a_sum_or_lets_it_wrap(run):
    x = np.arange(100_000, dtype=np.int32)
    with pytest.raises(ws.BoundsError, match=r"sum has a total that int32 cannot hold\. Pass dtype=ws\.int64"):
        run(ws.sum, x)
    wide, wrapped = run(lambda x: (x.sum(dtype=ws.int64), x.sum(dtype=ws.uint32)), x)
    assert (wide.item(), wrapped.item()) == (4_999_950_000, 4_999_950_000 % 2**32)


def test_terms_that_cancel_need_no_wider_dtype(run):
    assert run(ws.sum, np.int32([2**31 - 1] * 5 + [1 - 2**31] * 5 + [3])) == 3
    assert run(ws.prod, np.int32([2**30] * 9 + [0])) == 0


@pytest.mark.parametrize(
    "function, fits, true, too_large",
    [
        (ws.prod, np.int8(range(1, 13)), math.factorial(12), np.int8(range(2, 14))),
        (ws.prod, np.int32([-(2**16), 2**15]), -(2**31), np.int32([2**16, 2**15])),
        (lambda x: x.cumprod()[-1], np.int64([2**31, 2**31]), 2**62, np.int64([2**32, 2**32])),
        (lambda x: x @ x, np.uint8([15, 5]), 250, np.uint8([16, 0])),
        (lambda x: (x[None, None] @ x[None, :, None]).sum(), np.int16([181, 2]), 32765, np.int16([181, 3])),
        (lambda x: x.dot(x), np.int32([46340, 1]), 46340**2 + 1, np.int32([46341, 0])),
        (lambda x: ws.vecdot(x, x), np.int64([2**31, 1]), 2**62 + 1, np.int64([2**31, 2**31])),
        (lambda x: ws.einsum("ii", x), np.eye(2, dtype=np.int8) * 63, 126, np.eye(2, dtype=np.int8) * 64),
    ],
)
def test_a_product_is_true_or_refused(function, fits, true, too_large, run):
    assert run(function, fits).item() == true
    with pytest.raises(ws.BoundsError, match="dtype="):
        run(function, too_large)


def test_a_total_keeps_the_dtype_of_a_carry_and_a_branch_not_taken_is_not_checked(run):
    def function(rows, large):
        count, _ = ws.scan(lambda count, row: (count + row.sum() + (row > 0).sum(), None), ws.asarray(0), rows)
        return count, ws.vmap(lambda x: ws.cond(x[0] < 5, ws.sum, ws.max, x))(large)

    count, chosen = run(function, np.int32([[1, 2], [0, 3]]), np.int32([[1, 2], [2**30, 2**30]]))
    assert (count.item(), count.dtype, chosen.tolist()) == (9, ws.int32, [3, 2**30])


def test_positions_and_counts_past_int32_have_64_bits():
    def function(value):
        x = ws.Array(value)
        found = x.sum(), x.cumsum(), ws.count_nonzero(x), x.argmax(), ws.searchsorted(x, x[0]), ws.arange(x.size)
        assert [y.dtype for y in found] == [ws.int64] * 6 and x[:-8].sum().dtype == x[:-8].argmin().dtype == ws.int32
        with pytest.raises(ws.ShapeError, match="dtype=int32, which cannot reach"):
            ws.argsort(x)
        return []

    trace(function, [Type((BEYOND_INT32,), ws.bool)])
    assert ws.arange(2**31 - 1, 2**31 + 1).tolist() == [2**31 - 1, 2**31]


@pytest.mark.slow
def test_counts_and_positions_past_int32_are_true():
    @ws.jit
    def function(place):
        counted = ws.arange(BEYOND_INT32)
        return ws.count_nonzero(counted != place), ws.argmax(counted == place)

    assert [y.item() for y in function(np.int64(BEYOND_INT32 - 2))] == [BEYOND_INT32 - 1, BEYOND_INT32 - 2]


@pytest.mark.parametrize("shape, axis", [((7,), None), ((100, 3), 0), ((60_000, 3), 0), ((5, 3, 333), (0, 2))])
def test_equal_numbers_are_their_own_mean_and_have_no_variance(shape, axis, run):
    values = np.float32([2023.3, 1.7e9, -0.1])
    columns = [np.full(shape, value) for value in values]
    found = run(lambda *xs: [(x.mean(axis), x.var(axis), x.std(axis)) for x in xs], *columns)
    for value, (mean, variance, deviation) in zip(values, found, strict=True):
        assert (mean == value).all() and not variance.any() and not deviation.any()


@pytest.mark.parametrize(
    "column",
    [
        np.float32(1.7e9 + 128 * np.random.default_rng(0).integers(0, 3, 5000)),
        np.int32(1_700_000_000 + np.arange(5000) % 3),
        np.int32([-(2**31), 2**31 - 1, 5, 2**30]),
        np.float32([1e9, *[1] * 999]),
    ],
    ids=["floats far from zero", "integers far from zero", "the ends of int32", "an outlier first"],
)
def test_statistics_agree_with_float64(column, run):
    mean, variance, deviation = run(lambda x: (x.mean(0), x.var(0), x.std(0)), np.stack([column] * 2, 1))
    exact = column.astype(np.float64)
    np.testing.assert_allclose(mean, exact.mean(), 1e-6)
    np.testing.assert_allclose([variance, deviation**2], exact.var(), 2e-5)


def test_a_mean_keeps_infinities_and_std_survives_extreme_sizes(run):
    x = np.float32([[np.inf, 1], [1, -np.inf], [-3e38, 3e38], [1e-30, 3e-30]])
    mean, deviation = run(lambda x: (x.mean(1), x.std(1)), x)
    np.testing.assert_allclose(mean, [np.inf, -np.inf, 0, 2e-30], 1e-6)
    np.testing.assert_allclose(deviation[2:], [3e38, 1e-30], 1e-6)


def test_a_repeated_difference_of_halves_is_rounded_once(run):
    assert run(lambda x: ws.diff(x, n=2), np.float16([-6e4, 1e4, 6e4])).item() == -20000
