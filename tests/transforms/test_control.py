import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import wholestep as ws
from tests.transforms.slopes import normal, numerical_jacobian
from wholestep import nn, optim
from wholestep._graph.text import graph_text

W, XS, H = normal(3, 3), normal(5, 3, seed=1), normal(3, seed=2)


def recurrent(w, h, xs, reverse=False):
    def step(carry, x):
        h = ws.tanh(carry["h"] @ w + x * carry["lagged"])
        return {"h": h, "lagged": carry["h"], "count": carry["count"] + 1}, h * carry["count"]

    carry, ys = ws.scan(step, {"h": h, "lagged": ws.ones(3, dtype=ws.float64), "count": 0}, xs, reverse=reverse)
    return ws.concat([carry["h"][None], ys])


def unrolled(w, h, xs, reverse=False):
    lagged, ys = 1, np.empty_like(xs)
    for count, i in enumerate(range(len(xs))[:: -1 if reverse else 1]):
        h, lagged = np.tanh(h @ w + xs[i] * lagged), h
        ys[i] = h * count
    return np.concatenate([h[None], ys])


def text_of(function, *args):
    return graph_text(ws.jit(function, device="interpreter")._lower(*args).graph)


@pytest.mark.parametrize("reverse", [False, True])
def test_scan_and_its_derivatives_match_a_python_loop(reverse, float64_device):
    def everything(*args):
        return [d(recurrent, (0, 1, 2))(*args, reverse) for d in (ws.jacrev, ws.jacfwd)], recurrent(*args, reverse)

    expected = [
        numerical_jacobian(lambda w: unrolled(w, H, XS, reverse), W),
        numerical_jacobian(lambda h: unrolled(W, h, XS, reverse), H),
        numerical_jacobian(lambda xs: unrolled(W, H, xs, reverse), XS),
    ]
    for run in (everything, ws.jit(everything, device=float64_device)):
        (backward, forward), value = run(W, H, XS)
        assert_allclose(value, unrolled(W, H, XS, reverse), rtol=1e-10)
        for found, numerical in zip([*backward, *forward], expected * 2, strict=True):
            assert_allclose(found, numerical, atol=1e-6)


def test_scan_maps_over_any_of_its_arguments(float64_device):
    def each(ws_, hs, xss):
        return (
            ws.vmap(recurrent, (0, None, None))(ws_, H, XS),
            ws.vmap(recurrent, (None, 0, None))(W, hs, XS),
            ws.vmap(recurrent, (None, None, 1))(W, H, xss),
        )

    found = ws.jit(each, device=float64_device)(np.stack([W, -W]), np.stack([H, -H]), np.stack([XS, -XS], axis=1))
    for result, second in zip(found, [(-W, H, XS), (W, -H, XS), (W, H, -XS)], strict=True):
        assert_allclose(result, [unrolled(W, H, XS), unrolled(*second)], rtol=1e-10)


def test_the_graph_of_a_scan_and_its_gradient_does_not_grow_with_its_length():
    slope = ws.grad(lambda w, xs: recurrent(w, H, xs).sum())
    short, long = (text_of(slope, W, np.zeros((n, 3))).count("\n") for n in (4, 40_000))
    assert short == long


def test_a_long_scan_is_a_loop_in_the_compiled_code_too():
    def source(length):
        function = ws.jit(ws.grad(lambda w, xs: recurrent(w, H, xs).sum()), device="cpu")
        backend, graph, donated, _ = function._lower(W, np.zeros((length, 3)))
        return backend.describe(graph, donated)["source"].count("\n")

    assert source(6_400_000) < 1.5 * source(64_000)


@pytest.mark.parametrize("length", [0, 1, 4])
def test_scan_without_xs_or_a_carry_or_steps(length, device):
    def function(x):
        end, ys = ws.scan(lambda c, _: (c * 2, c), x, length=length)
        nothing, squares = ws.scan(lambda _, y: (None, y * y), None, ys)
        return end + squares.sum(), (ys, nothing)

    for run in (ws.value_and_grad(function, has_aux=True), ws.jit(ws.value_and_grad(function, 0, True), device=device)):
        (value, (ys, nothing)), slope = run(ws.asarray(1.0))
        squares = (4**length - 1) / 3
        assert (ys.tolist(), nothing) == ([2**i for i in range(length)], None)
        assert (float(value), float(slope)) == (2**length + squares, 2**length + 2 * squares)


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int8])
def test_a_number_in_init_takes_the_dtype_that_the_body_gives_it(dtype):
    def total(xs):
        return ws.scan(lambda c, x: (c + x, c), 0, xs)

    for run in (total, ws.jit(total, device="interpreter")):
        end, ys = run(np.array([1, 2, 3], dtype))
        assert (end.dtype, ys.dtype, end.item(), ys.tolist()) == (dtype, dtype, 6, [0, 1, 3])


def test_nested_scans_and_a_branch_in_a_scan(float64_device):
    def function(x):
        def row(total, values):
            return ws.scan(lambda t, v: (ws.cond(v > 0, lambda: t + v * v, lambda: t - v), None), total, values)

        return ws.scan(row, 0.0, x)[0]

    value, slope = ws.jit(ws.value_and_grad(function), device=float64_device)(XS)
    assert_allclose(value, np.where(XS > 0, XS * XS, -XS).sum())
    assert_allclose(slope, np.where(XS > 0, 2 * XS, -1))


def test_a_train_state_can_be_the_carry(device):
    def step(state, x):
        loss, grads = ws.value_and_grad(lambda model: ws.mean(model(x) ** 2))(state.model)
        return state.apply_gradients(grads), loss

    state, expected = ws.TrainState.create(nn.Linear(3, 2, key=ws.random.key(0)), optim.adam(0.1)), []
    end, losses = ws.jit(lambda state, xs: ws.scan(step, state, xs), device=device)(state, XS.astype(np.float32))
    for x in XS.astype(np.float32):
        state, loss = step(state, x)
        expected.append(float(loss))
    assert int(end.step) == 5
    assert_allclose(losses, expected, rtol=1e-4)


def test_outside_a_trace_bodies_and_branches_see_real_values():
    seen = []
    ws.grad(lambda xs: ws.scan(lambda c, x: (c + x, seen.append(float(ws.stop_gradient(x)))), 0.0, xs)[0])(
        ws.asarray([1.0, 2.0])
    )
    ws.cond(False, lambda x: seen.append("true"), lambda x: seen.append(int(x)), 3)
    assert seen == [1, 2, 3]


def test_gradients_that_nobody_uses_are_not_computed():
    def dots(function):
        return text_of(function, W, H, XS).count("= dot(")

    def plain(w, h, xs):
        return ws.tanh(ws.tanh(xs @ w) @ w).sum()

    def looped(w, h, xs):
        return recurrent(w, h, xs).sum()

    def branched(w, h, xs):
        return ws.cond(h[0] > 0, lambda: ws.tanh(xs @ w).sum(), lambda: h[1])

    assert dots(ws.grad(plain)) == 5  # two forward, two for the weight, and none for the batch
    for function, needed in [(looped, 2), (branched, 2)]:
        assert dots(ws.grad(function, 2)) == needed
        assert dots(lambda *args, f=function: ws.grad(f, (0, 2))(*args)[1]) == needed
        assert dots(ws.grad(function, (0, 2))) == needed + 1


def test_cond_picks_a_branch_at_run_time_and_is_differentiable(device):
    def function(x, flag):
        return ws.cond(flag, lambda t: {"y": t[0] * t[1] * x}, lambda t: {"y": 7}, (x, 2.0))["y"]

    compiled = ws.jit(
        lambda x, flag: (ws.value_and_grad(function)(x, flag), ws.hessian(function)(x, flag)), device=device
    )
    x = ws.asarray(3.0)
    assert compiled(x, 5) == ((18, 12), 4)
    assert compiled(x, 0) == ((7, 0), 0)


def test_an_untaken_branch_raises_nothing_and_adds_no_nan(device):
    def look_up(table, i):
        return ws.cond(i < 3, lambda: ws.sqrt(table[i] * (3 - i)), lambda: table[0])

    def total(table, indices):
        return ws.vmap(look_up, (None, 0))(table, indices).sum()

    table = np.float32([3, 2, 16])
    single, batched = (ws.jit(ws.value_and_grad(f), device=device) for f in (look_up, total))
    for (value, slope), expected in [
        (single(table, 9), (3, [1, 0, 0])),
        (batched(table, np.array([9, 2, 3])), (10, [2, 0, 0.125])),
        (batched(table, np.array([9, 5, 3])), (9, [3, 0, 0])),
    ]:
        assert (float(value), slope.tolist()) == expected
    with pytest.raises(IndexError, match="-7"):
        single(table, -7)
    with pytest.raises(IndexError, match="-7"):
        batched(table, np.array([9, -7, 0]))


def test_a_shared_predicate_stays_a_branch_under_vmap(float64_device):
    mapped = ws.vmap(lambda x, flag: ws.cond(flag, lambda: (x * 2, flag), lambda: (ws.ones_like(x), flag)), (0, None))
    assert "select" not in text_of(mapped, H, np.True_)
    assert_array_equal(ws.jit(mapped, device=float64_device)(H, np.True_)[0], H * 2)
    assert_array_equal(ws.jit(mapped, device=float64_device)(H, np.False_)[0], np.ones(3))


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: ws.scan(lambda c, x: c, 0.0, H), ws.DTypeError, "Return a pair"),
        (
            lambda: ws.scan(lambda c, x: (x, None), H[0], XS),
            ws.ShapeError,
            r"float64\[\] and comes out as float64\[3\]",
        ),
        (lambda: ws.scan(lambda c, x: (c + x, None), np.int32(0), H), ws.DTypeError, "goes in as int32"),
        (lambda: ws.scan(lambda c, x: ((c, c), None), 0.0, H), ws.ShapeError, "structure"),
        (lambda: ws.scan(lambda c, x: (c, None), 0, (H, XS)), ws.ShapeError, "3 in xs at 0, 5 in xs at 1"),
        (lambda: ws.scan(lambda c, x: (c, None), 0, H, length=2), ws.ShapeError, "2 in length"),
        (lambda: ws.scan(lambda c, x: (c, None), 0), ws.ArgumentError, "nothing to loop over"),
        (lambda: ws.scan(lambda c, x: (c, None), 0, length=-1), ws.ArgumentError, "0 or more"),
        (lambda: ws.scan(lambda c, x: (c, None), 0, 5), ws.ShapeError, "scalar"),
        (lambda: ws.cond(H > 0, ws.sin, ws.cos, H), ws.ShapeError, "scalar predicate"),
        (lambda: ws.cond(True, H, H), ws.DTypeError, "needs a function"),
    ],
)
def test_mistakes_are_explained(call, error, message, traced):
    with pytest.raises(error, match=message):
        (ws.jit(call, device="interpreter") if traced else call)()


@pytest.mark.parametrize(
    "other, message", [(lambda x: x[0], r"false_fun returns float64\[\]"), (lambda x: (x,), "structure")]
)
def test_branches_that_differ_are_refused(other, message):
    with pytest.raises(ws.ShapeError, match=message):
        ws.jit(lambda x: ws.cond(x[0] > 0, ws.sin, other, x), device="interpreter")(H)
