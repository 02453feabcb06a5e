import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import wholestep as ws
from tests.transforms.slopes import normal, numerical_jacobian
from wholestep import nn

W, X = normal(2, 3), normal(3, seed=1)


def layer(x):
    return ws.tanh(W @ ws.asarray(x)) * x[0]


def test_argnums_and_has_aux(float64_device):
    def function(a, b, *, c):
        return a * a * b * c, {"a": a + 1, "note": "text"}

    def all_forms(a, b):
        return (
            ws.grad(function, has_aux=True)(a, b, c=1.0),
            ws.grad(function, -1, True)(a, b, c=1.0)[0],
            ws.value_and_grad(function, (1, 0), has_aux=True)(a, b, c=2.0),
        )

    aux = {"a": 4, "note": "text"}
    for run in (all_forms, ws.jit(all_forms, device=float64_device)):
        assert run(3.0, 5.0) == ((30, aux), 9, ((90, aux), (18, 60)))


def test_a_gradient_has_the_structure_shape_and_dtype_of_its_argument():
    tree = {"a": [ws.ones(2, dtype=ws.float16), np.ones((2, 1))], "unused": ws.ones(3), "n": ws.arange(2), "s": "x"}
    grads = ws.grad(lambda t: ws.sum(t["a"][0] * t["a"][1] * t["n"]))(tree)
    assert [(g.dtype, g.tolist()) for g in grads["a"]] == [(np.float16, [0, 2]), (np.float64, [[1], [1]])]
    assert grads["unused"].tolist() == [0, 0, 0]
    assert grads["n"] is grads["s"] is None


def test_buffers_and_frozen_leaves_get_none():
    class Model(nn.Module):
        def __init__(self):
            self.weight, self.frozen, self.buffer = ws.ones(()), ws.ones(()) * 2, nn.Buffer(ws.ones(()) * 3)

    grads = ws.grad(lambda m: m.weight * m.frozen * m.buffer)(nn.freeze(Model(), "frozen"))
    assert (float(grads.weight), grads.frozen, grads.buffer) == (6, None, None)


def test_outside_jit_a_differentiated_function_may_read_its_values():
    seen = []

    def function(x):
        seen.append(float(ws.stop_gradient(x)))
        return x**3 if x > 0 else -x

    assert [float(ws.grad(function)(x)) for x in (2.0, -2.0)] == [12, -1]
    assert float(ws.grad(ws.grad(function))(2.0)) == 12
    assert float(ws.hessian(function)(2.0)) == 12
    assert seen == [2, -2, 2, 2]


def test_an_argument_is_told_from_other_uses_of_the_same_array(device):
    def cases(x):
        return (
            ws.grad(lambda y: x * y)(x),
            ws.grad(lambda a, b: a * a * b, (0, 1))(x, x),
            ws.grad(lambda x: x * ws.grad(lambda y: x + y)(x))(x),
            ws.jvp(lambda x: x * ws.jvp(lambda y: x * y, (x,), (1.0,))[1], (x,), (1.0,))[1],
        )

    for run in (cases, ws.jit(cases, device=device)):
        assert run(ws.asarray(3.0)) == (3, (18, 9), 1, 6)


def test_derivatives_to_the_sixth_order():
    function = lambda x: ws.exp(2 * x) + ws.sin(x)  # noqa: E731
    for order in range(1, 7):
        function = ws.grad(function) if order % 2 else ws.jacfwd(function)
        expected = 2**order * math.exp(0.6) + math.sin(0.3 + order * math.pi / 2)
        assert float(function(np.float64(0.3))) == pytest.approx(expected, rel=1e-12)


def test_every_way_to_a_jacobian_agrees_with_finite_differences(float64_device):
    def every_way(x):
        pullback = ws.vjp(layer, x)[1]
        by_rows = ws.stack([pullback(row)[0] for row in np.eye(2)])
        by_columns = ws.stack([ws.jvp(layer, (x,), (column,))[1] for column in np.eye(3)], axis=1)
        return by_rows, by_columns, ws.jacfwd(layer)(x), ws.jacrev(layer)(x), ws.jacobian(layer)(x)

    for found in (*every_way(X), *ws.jit(every_way, device=float64_device)(X)):
        assert_allclose(found, numerical_jacobian(layer, X), atol=1e-9)


def test_jacobians_and_hessians_of_trees_are_trees_of_trees():
    def function(p, scale):
        return {"y": p["a"] * p["b"] * scale, "count": ws.asarray(1)}, "aux"

    point = {"a": ws.asarray([1.0, 2.0]), "b": ws.asarray(3.0)}
    for jacobian in (ws.jacfwd, ws.jacrev):
        found, aux = jacobian(function, (0, 1), has_aux=True)(point, 2.0)
        expected = {"y": ({"a": [[6, 0], [0, 6]], "b": [2, 4]}, [3, 6]), "count": None}
        assert (ws.tree.map(ws.Array.tolist, found), aux) == (expected, "aux")
    found = ws.hessian(lambda p: ws.sum(p["a"] ** 2) * p["b"])(point)
    expected = {"a": {"a": [[6, 0], [0, 6]], "b": [2, 4]}, "b": {"a": [2, 4], "b": 0}}
    assert ws.tree.map(ws.Array.tolist, found) == expected


def test_jvp_and_vjp_take_none_for_zeros_and_pass_aux():
    y, dot, aux = ws.jvp(lambda a, b, n: ((a * b, n + 1), "aux"), (2.0, 5.0, 1), (1.0, None, None), has_aux=True)
    assert (y, dot, aux) == ((10, 2), (5, None), "aux")
    y, pullback, aux = ws.vjp(lambda a, b: ((a * b, a + b), "aux"), 2.0, 5.0, has_aux=True)
    assert (y, pullback((1.0, None)), pullback((0.0, 2.0)), aux) == ((10, 7), (5, 2), (2, 2), "aux")


def test_a_pullback_can_be_compiled_and_differentiated(float64_device):
    pullback = ws.vjp(layer, X)[1]
    expected = numerical_jacobian(layer, X)
    assert_allclose(ws.jit(pullback, device=float64_device)(np.array([1.0, 0]))[0], expected[0], atol=1e-9)
    assert_allclose(ws.jacfwd(lambda c: pullback(c)[0])(np.zeros(2)), expected.T, atol=1e-9)


def test_a_gradient_flows_through_aux_to_an_outer_derivative():
    assert float(ws.grad(lambda x: ws.grad(lambda y: (y, y**3), has_aux=True)(x)[1])(2.0)) == 12


def test_stop_gradient_holds_under_every_transform(device):
    def function(x):
        return x * ws.stop_gradient({"square": x * x})["square"]

    def every_way(x):
        looped = lambda x: ws.scan(lambda c, _: (function(c), None), x, length=1)[0]  # noqa: E731
        mapped = lambda x: ws.vmap(function)(x[None])[0]  # noqa: E731
        return [d(f)(x) for d in (ws.grad, ws.jacfwd, ws.hessian) for f in (function, looped, mapped)]

    for run in (every_way, ws.jit(every_way, device=device)):
        assert run(ws.asarray(3.0)) == [9] * 6 + [0] * 3


def test_gradients_at_saturation_kinks_ties_and_repeated_indices(device):
    def cases(far, zero, window, table, rows):
        return (
            ws.grad(lambda x: nn.sigmoid(x).sum())(far),
            ws.value_and_grad(nn.binary_cross_entropy_with_logits)(zero, zero),
            ws.grad(lambda x: nn.max_pool2d(x, 2).sum())(window).ravel(),
            ws.grad(lambda table: table[rows].sum())(table),
        )

    arguments = np.float32([-200, 0, 200]), ws.zeros(1), np.float32([[[[1, 2], [2, 2]]]]), ws.ones((3, 2))
    for run in (cases, ws.jit(cases, device=device)):
        saturated, (loss, kink), tied, repeated = run(*arguments, np.array([0, 0, 2]))
        assert saturated.tolist() == [0, 0.25, 0]
        assert (float(loss), kink.tolist()) == (pytest.approx(0.693147, abs=1e-6), [0.5])
        assert tied.tolist() == [0, 1, 0, 0]
        assert repeated.tolist() == [[2, 2], [0, 0], [1, 1]]


def test_the_slope_of_a_huge_power_has_the_sign_of_its_base(device):
    slope = ws.jit(ws.grad(lambda x, power: ws.sum(x**power)), device=device)
    powers = np.float32([1e8, -1e8, 2**24, 2**24 - 1, 1e8])
    assert_array_equal(slope(np.float32([-1, -1, -1, -1, 1]), powers), powers * [-1, -1, -1, 1, 1])


def test_compiled_code_keeps_nan_and_survives_cancellation(device):
    function = ws.jit(lambda x, y: (nn.relu(x)[1], ws.clip(x, 0, 1)[1], x.max(), nn.layer_norm(y, 4)), device=device)
    *nans, normalised = function(np.float32([1, np.nan, 2]), np.float32([40000, 40001, 40002, 40003]))
    assert np.isnan(nans).all()
    assert_allclose(normalised, [-1.3416, -0.4472, 0.4472, 1.3416], atol=1e-4)


def test_negative_indices_wrap_and_bad_ones_raise_under_grad(float64_device):
    slope = ws.jit(ws.grad(lambda x, i: x[i].sum()), device=float64_device)
    assert_array_equal(slope(X, np.array([-1, -3])), [1, 0, 1])
    for bad in (3, -4):
        with pytest.raises(IndexError, match=str(bad)):
            slope(X, np.array([0, bad]))


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: ws.grad(layer)(X), ws.ShapeError, r"layer returned shape \(2,\)"),
        (lambda: ws.grad(lambda x: (x, x))(1.0), ws.DTypeError, "has_aux=True"),
        (lambda: ws.grad(lambda x: np.sin(x).sum())(X), ws.DTypeError, "ws.sin for np.sin"),
        (lambda: ws.grad(lambda x: None)(1.0), ws.DTypeError, "returned None"),
        (lambda: ws.grad(lambda x: x > 0)(1.0), ws.DTypeError, "returned bool"),
        (lambda: ws.grad(lambda x: x, has_aux=True)(1.0), ws.DTypeError, "Return a pair"),
        (lambda: ws.grad(lambda x: x * 1.0)(3), ws.DTypeError, r"Pass 3\.0"),
        (lambda: ws.grad(lambda x: x, 1)(1.0), ws.ArgumentError, "1 positional arguments"),
        (lambda: ws.grad(lambda x: x, (0, 0))(1.0), ws.ArgumentError, "twice"),
        (lambda: ws.grad(ws.ones(())), ws.DTypeError, "needs a function"),
        (lambda: ws.jvp(layer, X, X), ws.DTypeError, "as tuples"),
        (lambda: ws.jvp(layer, (X,), (X[:2],)), ws.ShapeError, r"shape \(2,\)"),
        (lambda: ws.jvp(layer, (X,), (X, X)), ws.ShapeError, "structure"),
        (lambda: ws.vjp(layer, X)[1](X), ws.ShapeError, r"cotangent has shape \(3,\)"),
    ],
)
def test_mistakes_are_explained(call, error, message):
    with pytest.raises(error, match=message):
        call()
