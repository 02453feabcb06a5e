"""Inputs that other array libraries have got wrong."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import wholestep as ws


def test_repeated_indices_add_up_in_the_gradient(device):
    gradient = ws.jit(ws.grad(lambda table, rows: table[rows].sum()), device=device)
    assert gradient(ws.ones((3, 2)), np.array([0, 0, 2])).tolist() == [[2, 2], [0, 0], [1, 1]]


@pytest.mark.parametrize("length", [1, 37])
def test_nan_is_never_swallowed(length, device):
    def all_of_them(x):
        elementwise = (
            ws.clip(x, 0, 1),
            ws.maximum(x, 0),
            ws.maximum(0, x),
            ws.minimum(x, 0),
            ws.clip(0.5, x, 9),
            ws.sign(x),
        )
        return ws.stack([*(y.sum() for y in elementwise), x.max(), x.min(), ws.sort(x)[-1]]), x.argmax(), x.argmin()

    compiled = ws.jit(all_of_them, device=device)
    for place in range(length):
        values, *positions = compiled(np.where(np.arange(length) == place, np.nan, np.ones(length, np.float32)))
        assert np.isnan(values).all() and positions == [place, place]


def test_variance_survives_a_large_mean(device):
    x = np.float32([40000, 40001, 40002, 40003])
    assert ws.jit(ws.var, device=device)(x).item() == 1.25


@pytest.mark.parametrize(
    "function, x, slopes",
    [
        (lambda x: ws.logaddexp(x, 0), [-200, 0, 200], [0, 0.5, 1]),
        (ws.tanh, [-200, 0, 200], [0, 1, 0]),
        (ws.abs, [-2, 0, 2], [-1, 0, 1]),
        (ws.asinh, [-1e30, 0, 1e30], [1e-30, 1, 1e-30]),
        (ws.sinh, [0], [1]),
        (lambda x: ws.hypot(x, x), [0, 1e30], [0, 2**0.5]),
        (lambda x: x**2, [-3, 0], [-6, 0]),
        (lambda x: x**0, [0], [0]),
        (lambda x: ws.pow(x, ws.asarray([0.0, 1.0, 3.0])), [0, 0, -2], [0, 1, 12]),
        (lambda x: ws.clip(x, 0, 1), [-1, 0, 1, 2], [0, 1, 1, 0]),
        (lambda x: x % -2, [4, 3], [1, 1]),
        (ws.max, [1, 2, 2], [0, 0.5, 0.5]),
        (ws.prod, [2, 0, 3], [0, 6, 0]),
        (ws.cumulative_prod, [2, 0, 3], [1, 8, 0]),
        (ws.std, [5, 5], [0, 0]),
    ],
)
def test_gradients_at_kinks_ties_zeros_and_saturation(function, x, slopes, device):
    assert_allclose(ws.jit(ws.grad(lambda x: function(x).sum()), device=device)(np.float32(x)), slopes, 1e-6)


def test_logarithms_of_powers_of_the_base_are_whole(device):
    twos, tens = np.arange(-100, 100), np.arange(10)
    results = ws.jit(lambda a, b: (ws.log2(a), ws.log10(b)), device=device)(
        np.float32(2.0**twos), np.float32(10.0**tens)
    )
    assert [x.tolist() for x in results] == [twos.tolist(), tens.tolist()]


@pytest.mark.parametrize("shape", [(3, 5), (1024, 2048)])
def test_a_donated_array_shifts_without_reading_its_own_writes(shape, device):
    host = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    expected = np.concatenate([host[:, :1], host[:, :-1]], axis=1)
    for shift in (lambda x: x.at[:, 1:].set(x[:, :-1]), lambda x: ws.pad(x[:, :-1], ((0, 0), (1, 0)), "edge")):
        assert_array_equal(ws.jit(shift, donate=0, device=device)(ws.asarray(host)), expected)


def test_a_donated_array_is_reordered_without_reading_its_own_writes(device):
    host = np.arange(67 * 67, dtype=np.float32).reshape(67, 67)

    def reorder(a, b, c, d):
        return a.T, b[::-1], c[np.arange(67) * 5 % 67], d.at[np.array([1, 0])].set(d[:2])

    results = ws.jit(reorder, donate=range(4), device=device)(*(ws.asarray(host) for _ in range(4)))
    expected = host.T, host[::-1], host[np.arange(67) * 5 % 67], host[[1, 0, *range(2, 67)]]
    assert_array_equal(np.stack(results), np.stack(expected))


def test_ties_keep_their_order_when_sorting(device):
    x = np.float32([2, 1, 2, 1, 2])
    up, down, best = ws.jit(lambda x: (ws.argsort(x), ws.argsort(x, descending=True), ws.top_k(x, 2)), device=device)(x)
    assert (up.tolist(), down.tolist(), best.indices.tolist()) == ([1, 3, 0, 2, 4], [0, 2, 4, 1, 3], [0, 2])


def test_python_control_flow_works_outside_jit_and_under_grad():
    def folded(x):
        return x * x if x > 0 else -3 * x

    assert [ws.grad(folded)(ws.asarray(x)).item() for x in (2.0, -2.0)] == [4, -3]
    assert ws.grad(lambda x: x[x > 0].sum())(ws.asarray([-1.0, 2.0])).tolist() == [0, 1]


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize(
    "root",
    [
        lambda x, half: x**0.5,
        lambda x, half: x**half,
        lambda x, half: ws.stack([element**half for element in x]),
        lambda x, half: (x ** ws.stack([half * 4, half])[:, None])[1],
    ],
    ids=["a number", "a scalar array", "two scalar arrays", "one exponent for each row"],
)
def test_a_power_of_one_half_is_positive_at_minus_zero_and_minus_infinity(root, dtype, device):
    """There a power differs from a square root, which gives -0 and NaN."""
    if dtype == "float64" and device not in ("interpreter", "cpu"):
        pytest.skip("Metal and Vulkan have no float64 arithmetic")
    x, half = ws.asarray([-0.0, -np.inf, 0.0, np.inf, -4.0, 4.0], dtype=dtype), ws.asarray(0.5, dtype=dtype)
    for result in (root(x, half), ws.jit(root, device=device)(x, half)):
        assert_array_equal(result, np.array([0, np.inf, 0, np.inf, np.nan, 2], dtype), strict=True)
        assert not ws.signbit(result[0])
