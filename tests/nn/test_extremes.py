"""Values and slopes at huge, tiny and infinite inputs."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import wholestep as ws
from tests.nn.reference import cases, normal
from tests.nn.test_activations import CALLS, each_activation
from wholestep import nn

INF, HUGE = np.inf, 3e38


def test_each_activation_goes_on_as_a_straight_line_to_infinity(device):
    def derivatives(x):
        def with_slope(x):
            return ws.jvp(lambda x: ws.stack(each_activation(nn, x)), (x,), (ws.ones_like(x),))

        backward = ws.jacrev(lambda x: ws.stack(each_activation(nn, x)).sum(axis=1))(x)
        (values, slopes), (_, curvatures) = ws.jvp(with_slope, (x,), (ws.ones_like(x),))
        return values, slopes, backward, curvatures

    for sign in (-1, 1):
        x = sign * np.float32([200, 1e10, 1e20, HUGE, INF])
        values, slopes, backward, curvatures = map(np.asarray, ws.jit(derivatives, device=device)(x))
        for call, value, slope in zip(CALLS, values, slopes, strict=True):
            line = value[0] + (slope[0] * (x - x[0]) if abs(slope[0]) > 1e-30 else 0 * np.sign(x))
            assert_allclose(value, line, rtol=1e-6, atol=1e-30, equal_nan=False, err_msg=str(call))
            assert_allclose(slope, slope[0], rtol=1e-6, atol=1e-30, equal_nan=False, err_msg=str(call))
        assert_allclose(backward, slopes, rtol=1e-6, atol=1e-30)
        assert_allclose(curvatures, 0, atol=1e-30)


def test_a_leak_of_zero_is_relu_at_infinity(device):
    x = np.float32([-INF, INF])
    assert nn.leaky_relu(x, 0.0).tolist() == ws.jit(nn.leaky_relu, device=device)(x, 0.0).tolist() == [0, INF]


def test_an_infinite_score_takes_the_whole_probability(device):
    @ws.jit(device=device)
    def run(x):
        return [(f(x), ws.grad(lambda x, f=f: f(x)[1])(x)) for f in (nn.softmax, nn.log_softmax)]

    shares, logs = run(np.float32([INF, 0, -INF]))
    assert_array_equal(shares, [[1, 0, 0], [0, 0, 0]])
    assert_array_equal(logs, [[0, -INF, -INF], [-1, 1, 0]])
    assert np.isnan(nn.softmax([INF, np.nan])).all()


def batch_norm(x, eps=1e-5):
    return nn.apply(nn.BatchNorm1d(x.shape[0], eps, dtype=x.dtype), x.T, train=True)[0].T


def image_norm(x, eps=1e-5):
    images = x.reshape(len(x), 2, 2, -1).swapaxes(0, 1)
    return nn.apply(nn.BatchNorm2d(len(x), eps, dtype=x.dtype), images, train=True)[0].swapaxes(0, 1).reshape(x.shape)


# Each normalises the rows of a matrix.
CENTRED = {
    "layer": lambda x, eps=1e-5: nn.layer_norm(x, x.shape[1], eps=eps),
    "group": lambda x, eps=1e-5: nn.group_norm(x.reshape(len(x), 2, -1), 1, eps=eps).reshape(x.shape),
    "batch": batch_norm,
    "images": image_norm,
}
NORMS = CENTRED | {"rms": lambda x, eps=1e-5: nn.rms_norm(x, x.shape[1], eps=eps)}


@pytest.mark.parametrize("size", [12, 5000])
@cases(CENTRED)
def test_a_norm_of_equal_values_is_zero(case, size, device):
    x = np.repeat(np.float32([[2023.3], [1.7e9], [0.1], [-HUGE]]), size, axis=1)
    assert not ws.jit(case, device=device)(x).any() and not case(ws.asarray(x)).any()


@cases(CENTRED)
def test_a_norm_is_accurate_round_a_large_mean(case, device):
    x = np.float32([[2023.3], [1e7], [1.7e9]]) + normal(3, 1000) * np.float32([[0.01], [1], [300]])
    exact = (x - x.mean(1, float, keepdims=True)) / np.sqrt(x.var(1, float, keepdims=True) + 1e-5)
    assert_allclose(ws.jit(case, device=device)(x), exact, atol=1e-5)


@pytest.mark.parametrize("scale, eps", [(3e19, 1e-5), (1e30, 1e-5), (8e37, 1e-5), (1e-25, 0)])
@cases(NORMS)
def test_a_norm_neither_overflows_nor_underflows(case, scale, eps, float64_device):
    def with_slopes(x, eps):
        y, pullback = ws.vjp(lambda x: case(x, eps), x)
        return y, pullback(ws.asarray(normal(1, 4)))[0]

    x = np.float32([[4, -4, 3, 1]])
    (y, slopes), expected = (
        ws.jit(with_slopes, static=1, device=float64_device)(x * np.float32(scale), eps),
        with_slopes(ws.asarray(x), 0),
    )
    assert_allclose(y, expected[0], rtol=1e-5, atol=1e-6)
    assert_allclose(slopes, np.float64(expected[1]) / scale, rtol=1e-4, atol=np.finfo(np.float32).smallest_normal)


def test_inference_too_gives_zero_on_a_channel_that_was_always_constant(device):
    x = np.float32([[2023.3, 1.7e9]] * 6)

    @ws.jit(device=device)
    def trained(layer):
        return ws.scan(lambda layer, _: (nn.apply(layer, x, train=True)[1], None), layer, length=250)[0]

    assert not trained(nn.BatchNorm1d(2))(x).any()


def test_an_average_of_huge_values_is_finite(device):
    @ws.jit(device=device)
    def pooled(x):
        return ws.concat([nn.avg_pool1d(x, 3), nn.avg_pool1d(x, 2, 1), nn.adaptive_avg_pool1d(x, 2)], axis=1)

    assert_allclose(pooled(np.full((1, 3), HUGE, np.float32)), HUGE, rtol=1e-6)


@pytest.mark.parametrize("row, scale", [([0, 1, 0, -1], HUGE), ([0, 1, -1, 0], 1e25), ([0, 1, -1, 0], 1)])
@cases(NORMS)
def test_a_norm_is_right_when_its_first_value_is_the_mean(case, row, scale, float64_device):
    y = ws.jit(case, device=float64_device)(np.float32([row]) * np.float32(scale))
    assert_allclose(y, np.sqrt(2) * np.array([row]), rtol=2e-5)


@cases(NORMS)
def test_a_norm_has_the_higher_derivatives_that_it_has_in_float64(case):
    def third_derivative(x):
        function = lambda x: (case(x) ** 3).sum()  # noqa: E731
        for _ in range(3):
            function = lambda x, inner=function: (ws.grad(inner)(x) ** 2).sum()  # noqa: E731
        return function(x)

    x = normal(1, 8)
    assert_allclose(third_derivative(ws.asarray(x)), third_derivative(ws.asarray(x, dtype=ws.float64)), rtol=1e-3)
