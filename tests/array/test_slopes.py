"""Slopes at the points where a formula for one overflows, underflows or multiplies zero by infinity."""

import math

import numpy as np
import pytest

import wholestep as ws

INF, NAN = math.inf, math.nan
# name: (function of a vector, point, gradient)
CASES = {
    "atan2 tiny": (lambda v: ws.atan2(*v), [3e-25, 4e-25], [1.6e24, -1.2e24]),
    "atan2 huge": (lambda v: ws.atan2(*v), [3e25, 4e25], [1.6e-26, -1.2e-26]),
    "atan2 infinite": (lambda v: ws.atan2(*v), [INF, 1], [0, 0]),
    "atan2 origin": (lambda v: ws.atan2(*v), [0, 0], [0, 0]),
    "hypot large": (lambda v: ws.hypot(*v), [3e12, 4e12], [0.6, 0.8]),
    "hypot huge": (lambda v: ws.hypot(*v), [3e30, 4e30], [0.6, 0.8]),
    "hypot tiny": (lambda v: ws.hypot(*v), [3e-30, 4e-30], [0.6, 0.8]),
    "pow of zero": (lambda v: ws.pow(*v), [0, 2], [0, 0]),
    "pow of infinity": (lambda v: ws.pow(*v), [INF, -1], [0, 0]),
    "expm1 far below": (lambda v: ws.expm1(v[0]), [-20], [math.exp(-20)]),
    "logaddexp tie": (lambda v: ws.logaddexp(*v), [1e30, 1e30], [0.5, 0.5]),
    "logaddexp infinite": (lambda v: ws.logaddexp(*v), [-INF, 1], [0, 1]),
    "asinh huge": (lambda v: ws.asinh(v[0]), [1e30], [1e-30]),
    "std huge": (ws.std, [-1e30, 1e30], [-0.5, 0.5]),
    "std tiny": (ws.std, [1e-30, 3e-30], [-0.5, 0.5]),
    "mean constant": (ws.mean, [1.7e9] * 4, [0.25] * 4),
    "prod with a zero": (ws.prod, [2, 0, 3], [0, 6, 0]),
    "cumulative_prod with zeros": (lambda v: v.cumprod().sum(), [2, 0, 3, 0], [1, 8, 0, 0]),
    "where sqrt": (lambda v: ws.where(v > 0, ws.sqrt(v), 0).sum(), [-1, 0, 4], [0, 0, 0.25]),
    "where entropy": (lambda v: ws.where(v <= 0, 0, v * ws.log(v)).sum(), [0, 1], [0, 1]),
    "where missing": (lambda v: ws.where(ws.arange(2) == 1, (v - np.float32([NAN, 1])) ** 2, 0).sum(), [5, 3], [0, 4]),
    "where nested": (lambda v: ws.where(v != 0, ws.where(v > -1, 1 / v, v), 0).sum(), [0, 2, -3], [0, -0.25, 1]),
    "where of a sum": (lambda v: ws.where(v[0] > 0, ws.log(v[None].T).sum(), v[1]), [0, 1], [0, 1]),
    "where of a broadcast": (lambda v: ws.where((n := ws.sqrt((v * v).sum())) > 0, v / n, v).sum(), [0, 0], [1, 1]),
    "where of an update": (lambda v: ws.where(v > 0, ws.log(v).at[1].set(v[1]), 0).sum(), [0, 2], [0, 1]),
    "maximum of a norm": (lambda v: (v / ws.maximum(ws.sqrt((v * v).sum()), 0.5)).sum(), [0, 0], [2, 2]),
    "minimum": (lambda v: ws.minimum(1 / v, 10).sum(), [0, 1], [0, -1]),
    "clip": (lambda v: ws.clip(ws.log(v), min=-100).sum(), [0, 2], [0, 0.5]),
}


@pytest.mark.parametrize("function, point, expected", CASES.values(), ids=CASES)
def test_a_slope_is_finite_and_right_in_both_modes(function, point, expected, device):
    def slopes(v):
        return ws.grad(function)(v), ws.jacfwd(function)(v)

    point = ws.asarray(point, dtype=ws.float32)
    for found in (*slopes(point), *ws.jit(slopes, device=device)(point)):
        np.testing.assert_allclose(found, expected, 1e-5, equal_nan=False)


@pytest.mark.parametrize("outer", [ws.jacfwd, ws.jacrev])
def test_second_derivatives_pass_a_choice_also_where_the_first_is_zero(outer):
    def function(v):
        return ((ws.where(v > 0, ws.sqrt(v), 0) - 2) ** 2).sum()

    assert outer(ws.grad(function))(ws.asarray([-1.0, 0, 4])).tolist() == np.diag([0, 0, 0.125]).tolist()


def test_a_nan_on_the_chosen_side_still_shows():
    assert ws.isnan(ws.grad(lambda x: ws.where(x < 0, ws.sqrt(x), 0))(-1.0))
    assert ws.isnan(ws.grad(lambda x: ws.maximum(ws.sqrt(x), 0))(-1.0))


def test_the_gradient_of_a_lookup_in_a_bfloat16_table_adds_up_in_float32(device):
    gradient = ws.grad(lambda table: table[np.zeros(1000, np.int32)].sum())
    table = ws.ones(2, dtype=ws.bfloat16)
    assert gradient(table).tolist() == ws.jit(gradient, device=device)(table).tolist() == [1000, 0]
