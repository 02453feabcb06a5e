"""`debug_print` and `pure_callback`. tests/cuda runs the tests that take `device` on CUDA too."""

import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import wholestep as ws

X = np.float32([1, 2, 3])


@pytest.fixture
def printed(capsys):
    return lambda: capsys.readouterr().out.splitlines()


@pytest.fixture(params=["compiled", "plain"])
def maybe_jit(request):
    return ws.jit(device="cpu") if request.param == "compiled" else lambda function: function


def host_sine(x):
    return ws.pure_callback(np.sin, x, x)


def test_prints_keep_their_order_and_none_is_dropped_or_merged(device, printed):
    @ws.jit(device=device)
    def function(x):
        ws.debug_print("slow {}", (x[:, None] * x).sum())
        for _ in range(2):
            ws.debug_print("same {x}", x=x)
        ws.debug_print("{{}} {} {:.2f} {}", "text", x[0].astype(ws.bfloat16), {"empty": x[:0]})

    for _ in range(2):
        assert function(X) is None
        assert printed() == ["slow 36.0", *["same [1. 2. 3.]"] * 2, "{} text 1.00 {'empty': array([], dtype=float32)}"]


def test_loops_print_at_each_iteration_and_branches_only_when_taken(device, printed):
    def count_down(n):
        ws.debug_print("down {}", n)
        return n - 1

    def step(_, x):
        ws.debug_print("constant")
        ws.cond(x == 2, lambda: ws.debug_print("two"), lambda: (ws.while_loop(lambda n: n > 1, count_down, x), None)[1])
        return None, None

    ws.jit(lambda xs: ws.scan(step, None, xs), device=device)(np.int32([1, 2, 3]))
    assert printed() == ["constant", "constant", "two", "constant", "down 3", "down 2"]


def test_a_print_comes_before_a_later_bad_index_and_not_after_an_earlier_one(device, printed):
    def function(x, i):
        ws.debug_print("before {}", (x[:, None] * x).sum())
        y = x[i]
        ws.debug_print("after")
        return y

    with pytest.raises(ws.BoundsError):
        ws.jit(function, device=device)(X, np.int32(7))
    assert printed() == ["before 36.0"]


def noisy_square(x):
    ws.debug_print("{}", x)
    return x * x


def in_scan(x):
    return ws.scan(lambda total, _: (total + noisy_square(x), None), 0.0, None, length=1)[0]


def in_inner_scan(x):
    return ws.scan(lambda total, _: (total * in_scan(ws.stop_gradient(x)) / 9 * x * x, None), 1.0, None, length=1)[0]


def in_cond(x):
    return ws.cond(x > 0, noisy_square, lambda x: -noisy_square(-x), x)


def in_vmap(x):
    return ws.vmap(in_scan)(x[None])[0]


@pytest.mark.parametrize("function", [noisy_square, in_scan, in_inner_scan, in_cond, in_vmap, ws.remat(noisy_square)])
def test_a_derivative_prints_once(function, maybe_jit, printed):
    x = ws.asarray(3.0, dtype=ws.float32)
    assert maybe_jit(ws.grad(function))(x) == 6
    assert maybe_jit(lambda x: ws.jvp(function, (x,), (x,))[1])(x) == 18
    assert maybe_jit(ws.grad(ws.grad(function)))(x) == 2
    assert printed() == ["3.0"] * 3


def test_a_backward_rule_can_print_a_gradient(maybe_jit, printed):
    probe = ws.custom_vjp(lambda x: x)
    probe.defvjp(lambda x: (x, None), lambda _, g: (ws.debug_print("{}", g), (g,))[1])
    maybe_jit(ws.grad(lambda xs: ws.scan(lambda total, x: (total + probe(x) * x, None), 0.0, xs)[0]))(X)
    assert printed() == ["3.0", "2.0", "1.0"]


def test_vmap_prints_for_each_example(maybe_jit, printed):
    pair = ws.vmap(ws.vmap(lambda a, b: ws.debug_print("{} {}", a, b), in_axes=(None, 0)), in_axes=(0, None))
    maybe_jit(pair)(np.int32([1, 2]), np.int32([8, 9]))
    assert printed() == ["1 8", "1 9", "2 8", "2 9"]


def test_vmap_prints_only_for_the_examples_that_take_a_branch_or_an_iteration(maybe_jit, printed):
    signs = np.float32([1, -2, 3])
    assert_array_equal(maybe_jit(ws.grad(lambda x: ws.vmap(in_cond)(x).sum()))(signs), [2, 4, 6])
    assert printed() == ["1.0", "3.0", "2.0"]
    assert_array_equal(
        maybe_jit(ws.vmap(lambda x: ws.while_loop(lambda x: x < 9, noisy_square, x)))(X + 1), [16, 9, 16]
    )
    assert printed() == ["2.0", "3.0", "4.0", "4.0"]


def test_explain_and_profile_print_nothing_and_debug_prints_once(device, printed):
    function = ws.jit(noisy_square, device=device)
    assert "debug_print" in str(ws.explain(function, X))
    ws.profile(lambda x: host_sine(function(x)), X)
    assert printed() == []
    with ws.debug(nans=True):
        function(X)
    assert printed() == ["[1. 2. 3.]"]


@pytest.mark.parametrize("fmt, args", [("{} {}", [X]), ("{name}", []), ("done", [X]), ("{:.2f}", [X]), ("{", [])])
def test_a_bad_format_is_refused_while_tracing(fmt, args):
    with pytest.raises(ws.ArgumentError, match="debug_print cannot fill in"):
        ws.explain(lambda *args: ws.debug_print(fmt, *args), *args)


def test_a_callback_takes_and_gives_trees_of_numpy_arrays(device):
    seen = []

    def callback(pair, *, scale, name):
        seen.append((type(pair[0]), name))
        pair[0][...] += 1  # it is the callback's own copy
        return {"sum": (pair[0] * scale).T, "count": pair[1].size, "flags": pair[1] > 1, "none": pair[1][:0]}

    @ws.jit(device=device, donate=0)
    def function(a, b):
        like = {"sum": a, "count": ws.ShapeDtypeStruct((), ws.int8), "flags": b > 0, "none": b[:0]}
        return ws.pure_callback(callback, like, (a.T, b), scale=b[1].astype(ws.float32), name="x"), a * 2

    a = np.arange(6, dtype=np.float32).reshape(2, 3)
    result, doubled = function(ws.asarray(a), X.astype(np.float16))
    assert_array_equal(result["sum"], 2 * (a + 1))
    assert (result["count"].item(), result["flags"].tolist()) == (3, [False, True, True])
    assert_array_equal(doubled, 2 * a)
    assert seen == [(np.ndarray, "x")]


def test_a_callback_runs_in_loops_and_branches_and_not_if_it_is_unused(device):
    calls = []

    def halve(n):
        calls.append(int(n))
        return n // 2

    def collatz(n):
        ws.pure_callback(calls.append, n, n)
        return ws.cond(n % 2 == 0, lambda: ws.pure_callback(halve, n, n), lambda: 3 * n + 1)

    assert ws.jit(lambda n: ws.while_loop(lambda n: n > 1, collatz, n), device=device)(np.int32(3)) == 1
    assert calls == [10, 16, 8, 4, 2]


def test_functions_that_share_cached_code_keep_their_own_callbacks(device):
    def twice(first, second):
        return ws.jit(lambda x: ws.pure_callback(second, x, ws.pure_callback(first, x, x)), device=device)

    double, add = (lambda x: x * 2), (lambda x: x + 1)
    functions = [twice(double, double), twice(double, add), twice(add, double)]
    assert [function(X)[0].item() for function in functions] == [4, 3, 4]


@pytest.mark.parametrize("error", [ValueError("mine"), KeyboardInterrupt(), StopIteration(), GeneratorExit()], ids=repr)
def test_an_exception_comes_out_as_it_is_and_leaves_donated_state(device, error):
    def check(x):
        if x[0] > 4:
            raise error
        return x

    @ws.jit(device=device, donate=0)
    def function(state):
        early = state["early"] + 1
        return {
            "early": early,
            "late": ws.fori_loop(0, 3, lambda _, x: ws.pure_callback(check, x, x + 1), state["late"]),
        }

    state = function({"early": ws.asarray(X), "late": ws.asarray(X)})
    with pytest.raises(type(error)) as raised:
        function(state)
    assert raised.value is error
    assert (state["early"].tolist(), state["late"].tolist()) == ([2, 3, 4], [4, 5, 6])
    assert function({**state, "late": ws.asarray(X)})["early"].tolist() == [3, 4, 5]


@pytest.mark.parametrize("in_thread", [False, True])
def test_a_callback_may_call_the_function_that_called_it(device, in_thread):
    def deeper(x, depth):
        results = []
        work = lambda: results.append(np.asarray(function(x + 1, depth - 1)) if depth else x)  # noqa: E731
        if in_thread:
            (thread := threading.Thread(target=work)).start()
            thread.join()
        else:
            work()
        return results[0]

    @ws.jit(device=device)
    def function(x, depth):
        square = x @ x  # it lies in scratch memory throughout the callback
        return ws.pure_callback(deeper, x, square, depth) @ square

    def expected(x, depth):
        return (expected(x @ x + 1, depth - 1) if depth else x @ x) @ (x @ x)

    x = np.float32([[0, 1], [0, 0.5]])
    assert_allclose(function(x, np.int32(2)), expected(x, 2), rtol=1e-6)


def test_a_callback_has_pythons_floating_point_mode():
    tiny = ws.jit(lambda x: ws.pure_callback(lambda x: (x * 1e-40).view(np.int32), x.astype(ws.int32), x), device="cpu")
    assert_array_equal(tiny(X), (X * 1e-40).view(np.int32))


@pytest.mark.parametrize(
    "callback, error, message",
    [
        (lambda x: x[:2], ws.ShapeError, r"returned float32\[2\], but the program expects float32\[3\]"),
        (np.float64, ws.DTypeError, r"returned float64\[3\], but"),
        (lambda x: 1.0, ws.ShapeError, r"returned float32\[\], but"),
        (lambda x: (x, x), ws.DTypeError, "returned a tuple"),
        (lambda x: None, ws.DTypeError, "returned a NoneType"),
    ],
)
def test_a_result_of_the_wrong_type_is_refused(maybe_jit, callback, error, message):
    with pytest.raises(error, match=message):
        maybe_jit(lambda x: ws.pure_callback(callback, x, x))(X)


def test_bad_arguments_are_refused():
    with pytest.raises(ws.DTypeError, match="ShapeDtypeStruct"):
        ws.pure_callback(np.sin, (3,), X)
    with pytest.raises(ws.ShapeError, match="structure"):
        ws.pure_callback(np.sin, (X, X), X)
    with pytest.raises(ws.ArgumentError, match="broadcast_all"):
        ws.pure_callback(np.sin, X, X, vmap_method="parallel")
    with pytest.raises(ws.DTypeError, match="format string"):
        ws.debug_print(X)


@pytest.mark.parametrize(
    "method, shapes",
    [(None, [((), (2,))] * 3), ("expand_dims", [((3,), (1, 2))]), ("broadcast_all", [((3,), (3, 2))])],
)
def test_each_vmap_method(maybe_jit, method, shapes):
    seen = []

    def scale(a, b):
        seen.append((a.shape, b.shape))
        return a[..., None] * b

    batched = ws.vmap(lambda a, b: ws.pure_callback(scale, b, a, b, vmap_method=method), in_axes=(0, None))
    assert_array_equal(maybe_jit(batched)(X, X[:2]), np.outer(X, X[:2]))
    assert seen == shapes


def test_a_callback_has_only_the_derivative_that_it_is_given(maybe_jit):
    for derivative in (ws.jacrev, ws.jacfwd):
        with pytest.raises(ws.TraceError, match="custom_jvp"):
            maybe_jit(derivative(host_sine))(X)
    assert_allclose(maybe_jit(ws.grad(lambda x: (x * host_sine(ws.stop_gradient(x))).sum()))(X), np.sin(X))

    forward, reverse = ws.custom_jvp(host_sine), ws.custom_vjp(host_sine)
    forward.defjvp(lambda xs, dots: (forward(xs[0]), forward(xs[0] + np.pi / 2) * dots[0]))
    reverse.defvjp(lambda x: (host_sine(x), x), lambda x, g: (ws.pure_callback(np.cos, x, x) * g,))
    for sine in (forward, reverse):
        assert_allclose(maybe_jit(ws.vmap(ws.grad(sine)))(X), np.cos(X), atol=1e-6)
    assert_allclose(maybe_jit(ws.vmap(ws.grad(ws.grad(forward))))(X), -np.sin(X), atol=1e-6)


def test_a_bad_index_ends_a_while_loop_that_would_otherwise_never_end(device):
    def function(x):
        return ws.while_loop(lambda i: x[i] > 0, lambda i: i + 1, 0)

    with pytest.raises(ws.BoundsError, match=rf"Index 3 .*test_callbacks\.py:{function.__code__.co_firstlineno + 1}\."):
        ws.jit(function, device=device)(X)
