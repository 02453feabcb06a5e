"""The rules here differ from the true derivatives, so a transform that lost one would show it."""

import functools

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import wholestep as ws

X = np.float32([1, 2, 3])


@ws.custom_jvp
def rounded(x):
    return ws.round(x)


@rounded.defjvp
def _(primals, tangents):
    return rounded(*primals), 10 * primals[0] * tangents[0]


@ws.custom_vjp
def rounded_backward(x):
    return ws.round(x)


rounded_backward.defvjp(lambda x: (rounded_backward(x), {"x": x}), lambda saved, g: (10 * saved["x"] * g,))


@pytest.mark.parametrize("function", [rounded, rounded_backward])
def test_a_rule_survives_every_transform_between_it_and_the_derivative(function, device):
    inside = [
        function,
        ws.vmap(function),
        ws.jit(function, device=device),
        lambda xs: ws.scan(lambda _, x: (None, function(x)), None, xs)[1],
        lambda xs: ws.cond(xs[0] > 0, function, ws.sin, xs),
        ws.vmap(lambda x: ws.cond(x > 0, function, ws.sin, x)),
    ]

    def slopes(x):
        totals = [lambda x, f=f: f(x).sum() for f in inside]
        return [(*ws.value_and_grad(total)(x), ws.hessian(total)(x)) for total in totals]

    for run in (slopes, ws.jit(slopes, device=device)):
        for value, first, second in run(X + 0.25):
            assert float(value) == 6
            assert_array_equal(first, 10 * (X + 0.25))
            assert_array_equal(second, 10 * np.eye(3))


def test_custom_jvp_serves_forward_mode_and_custom_vjp_refuses_it():
    assert ws.jvp(rounded, (1.25,), (2.0,)) == (1, 25)
    with pytest.raises(ws.TraceError, match="rounded_backward is a custom_vjp function"):
        ws.jvp(rounded_backward, (1.25,), (2.0,))


def test_nondiff_arguments_keywords_and_defaults(device):
    @functools.partial(ws.custom_vjp, nondiff_argnums=(0, 2))
    def clipped(activation, x, limit=1.0):
        return activation(x)

    clipped.defvjp(lambda f, x, limit: (f(x), None), lambda f, limit, _, g: (ws.clip(g, -limit, limit),))

    @functools.partial(ws.custom_jvp, nondiff_argnums=(1,))
    def scaled(x, name):
        return x

    scaled.defjvp(lambda name, primals, tangents: (primals[0], tangents[0] * len(name)))

    def slopes(x, limit):
        functions = [
            lambda x: clipped(ws.sin, x),
            lambda x: clipped(ws.sin, limit=limit, x=x),
            lambda x: scaled(x, "ab"),
        ]
        return [ws.grad(lambda x, f=f: (f(x) * X).sum())(x) for f in functions]

    for run in (slopes, ws.jit(slopes, device=device)):
        assert [g.tolist() for g in run(X, 2.5)] == [[1, 1, 1], [1, 2, 2.5], [2, 4, 6]]


def test_defjvps_takes_a_term_for_each_argument():
    function = ws.custom_jvp(lambda a, b, c: a * b * c)
    function.defjvps(lambda t, y, a, b, c: t * y, None, lambda t, y, a, b, c: t * 7)
    assert ws.grad(function, (0, 1, 2))(2.0, 3.0, 4.0) == (24, 0, 7)


def test_an_input_that_examples_share_gets_the_sum_of_their_cotangents():
    product = ws.custom_vjp(lambda pair, n: (pair[0] * pair[1], n))
    product.defvjp(lambda pair, n: (product(pair, n), pair), lambda pair, g: ((g[0] * pair[1] * 2, None), None))
    total = lambda w, xs: ws.vmap(lambda x: product((w, x), 1)[0])(xs).sum()  # noqa: E731
    shared, mapped = ws.grad(total, (0, 1))(5.0, X)
    assert (float(shared), mapped.tolist()) == (12, [0, 0, 0])


@pytest.mark.parametrize("kind", ["jvp", "vjp"])
@pytest.mark.parametrize("loop", [ws.vmap, lambda f: lambda *xs: ws.scan(lambda _, x: (None, f(*x)), None, xs)[1]])
def test_a_rule_may_close_over_a_value_that_varies_but_is_not_differentiated(kind, loop, device):
    def one(x, factor):
        if kind == "jvp":
            function = ws.custom_jvp(lambda x: x * factor)
            function.defjvp(lambda primals, tangents: (function(*primals), tangents[0] * factor * 2))
        else:
            function = ws.custom_vjp(lambda x: x * factor)
            function.defvjp(lambda x: (x * factor, None), lambda _, g: (g * factor * 2,))
        return function(x)

    total = lambda xs, factors: loop(one)(xs, factors).sum()  # noqa: E731
    for run in (ws.grad(total), ws.jit(ws.grad(total), device=device)):
        assert_array_equal(run(X, ws.asarray(X + 1)), 2 * (X + 1))
    with pytest.raises(ws.TraceError, match="Pass that array as an argument"):
        ws.grad(total, 1)(X, X)


def test_outside_a_trace_the_function_and_its_rules_see_real_values():
    seen = []
    function = ws.custom_vjp(lambda x: x * float(x))
    function.defvjp(lambda x: (x * float(x), float(x)), lambda x, g: (seen.append((x, float(g))) or g,))
    assert float(ws.grad(lambda x: function(x) * 5)(3.0)) == 5
    assert seen == [(3, 5)]


def with_jvp(rule):
    function = ws.custom_jvp(ws.sin)
    function.defjvp(rule)
    return function


def with_vjp(forward, backward):
    function = ws.custom_vjp(ws.sin)
    function.defvjp(forward, backward)
    return function


@pytest.mark.parametrize(
    "function, error, message",
    [
        (ws.custom_jvp(ws.sin), ws.StateError, "defjvp"),
        (ws.custom_vjp(ws.sin), ws.StateError, "defvjp"),
        (with_jvp(lambda p, t: t[0]), ws.DTypeError, r"Return a pair, \(result, tangent\)"),
        (with_jvp(lambda p, t: (p[0].sum(), t[0])), ws.ShapeError, "Make them the same"),
        (with_jvp(lambda p, t: (p[0], t[0].sum())), ws.ShapeError, r"tangent .* has shape \(\)"),
        (with_vjp(lambda x: x, lambda _, g: (g,)), ws.DTypeError, r"Return a pair, \(result, residuals\)"),
        (with_vjp(lambda x: (x, None), lambda _, g: g), ws.DTypeError, "Return a tuple of 1"),
        (with_vjp(lambda x: (x, None), lambda _, g: (g[:2],)), ws.ShapeError, r"has shape \(2,\)"),
    ],
)
def test_a_missing_or_malformed_rule_is_explained(function, error, message):
    with pytest.raises(error, match=message):
        ws.grad(lambda x: function(x).sum())(X)


def test_layers_that_are_alike_share_the_body_of_a_library_function_and_others_do_not():
    x = np.random.default_rng(0).normal(size=(4, 6)).astype(np.float32)
    calls = [(x, 1e-5), (2 * x + 1, 1e-5), (x, 0.5), (x[:3], 1e-5), (x.astype(np.float64), 1e-5)]

    def norms(arrays):
        return [ws.nn.layer_norm(x, 6, eps=eps) for x, (_, eps) in zip(arrays, calls, strict=True)]

    compiled, arrays = ws.jit(norms, device="interpreter"), [x for x, _ in calls]
    bodies = [body for node in compiled._lower(arrays).graph.nodes for body in node.primitive.graphs]
    assert len(bodies) == 5 and len({body.inputs for body in bodies}) == 4
    for found, (x, eps) in zip(compiled(arrays), calls, strict=True):
        expected = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + eps)
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)
