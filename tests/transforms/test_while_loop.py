import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import wholestep as ws
from tests.transforms.slopes import normal
from wholestep import nn


@pytest.fixture(params=["python", "interpreter", "cpu"])
def run(request):
    """Runs a function outside jit, or compiled for a device that has float64."""
    return (lambda f: f) if request.param == "python" else (lambda f: ws.jit(f, device=request.param))


def collatz(n):
    def step(state):
        n, steps = state
        return ws.where(n % 2 == 0, n // 2, 3 * n + 1), steps + 1

    return ws.while_loop(lambda state: state[0] != 1, step, (n, 0))[1]


def root(a):
    return ws.while_loop(lambda x: abs(x * x - a) > 1e-12 * a, lambda x: (x + a / x) / 2, a)


def test_a_while_loop_runs_until_its_condition_fails(device):
    for function in (collatz, ws.jit(collatz, device=device)):
        assert [function(np.int32(n)).item() for n in (1, 2, 6, 27)] == [0, 1, 8, 111]


def test_each_example_has_its_own_number_of_iterations(device):
    starts = np.int32([[1, 2, 6], [27, 1, 7]])
    for function in (ws.vmap(ws.vmap(collatz)), ws.jit(ws.vmap(ws.vmap(collatz)), device=device)):
        assert function(starts).tolist() == [[0, 1, 8], [111, 0, 16]]


def test_examples_can_share_the_condition(run):
    def power(x, n):
        return ws.while_loop(lambda s: s[0] < n, lambda s: (s[0] + 1, s[1] * x), (0, 1.0))

    count, powers = run(ws.vmap(power, (0, None), (None, 0)))(np.float32([2, 3]), 4)
    assert count == 4 and powers.tolist() == [16, 81]


def test_a_loop_that_never_runs_returns_its_start_and_checks_nothing(device):
    def function(table, i, go):
        return ws.while_loop(lambda s: s[0], lambda s: (False, table[i], 7), (go, 1.0, 2))[1:]

    compiled = ws.jit(function, device=device)
    assert compiled(np.float32([5, 6]), np.int32(9), np.False_) == (1, 2)
    assert compiled(np.float32([5, 6]), np.int32(1), np.True_) == (6, 7)
    with pytest.raises(ws.BoundsError, match="Index 9"):
        compiled(np.float32([5, 6]), np.int32(9), np.True_)


def test_a_finished_example_checks_no_index_and_leaks_no_nan(device):
    def total(row, start):
        def add(state):
            i, value = state
            return i + 1, value + row[i] * ws.sqrt(4.0 - i)

        return ws.while_loop(lambda state: state[0] < 4, add, (start, 0.0))[1]

    rows, starts = normal(3, 4).astype(np.float32), np.int32([0, 3, 9])
    weights = np.sqrt(4 - np.arange(4)) * (np.arange(4) >= starts[:, None])
    function = ws.jit(lambda rows: ws.jvp(lambda r: ws.vmap(total)(r, starts), (rows,), (rows * 2,)), device=device)
    assert_allclose(function(rows), [(rows * weights).sum(1), (2 * rows * weights).sum(1)], rtol=1e-5)


def test_a_finished_example_does_not_enter_an_inner_loop_that_would_never_end(device):
    def count(n):
        def body(state):
            n, total = state
            return n - 1, total + ws.while_loop(lambda k: k != n, lambda k: k + 1, ws.asarray(1))

        return ws.while_loop(lambda state: state[0] > 0, body, (n, 0))[1]

    assert ws.jit(ws.vmap(count), device=device)(np.int32([0, 2, 4])).tolist() == [0, 3, 10]


def test_forward_mode_goes_through_to_any_order(run):
    a = np.float64([2, 9, 0.25])
    assert_allclose(run(root)(a[0]), np.sqrt(2))
    assert_allclose(run(ws.vmap(ws.jacfwd(root)))(a), 0.5 / np.sqrt(a))
    assert_allclose(run(ws.jacfwd(ws.vmap(root)))(a), np.diag(0.5 / np.sqrt(a)))
    assert_allclose(run(ws.jacfwd(ws.jacfwd(root)))(a[1]), -0.25 / 27)


def test_reverse_mode_is_an_error_that_names_scan(run):
    def cube(x, n):
        return ws.fori_loop(0, n, lambda i, y: y * x, 1.0)

    attempts = [
        ws.grad(root),
        ws.grad(lambda a: ws.jvp(root, (a,), (1.0,))[1]),
        ws.grad(lambda a: ws.vmap(root)(a[None])[0]),
        ws.grad(lambda a: ws.scan(lambda x, _: (root(x), None), a, length=2)[0]),
    ]
    for attempt in attempts:
        with pytest.raises(ws.TraceError, match=r"while_loop has no reverse-mode.*Use scan"):
            run(attempt)(np.float64(2))
    with pytest.raises(ws.TraceError, match="fori_loop whose bounds"):
        ws.jit(ws.grad(cube))(2.0, np.int32(3))


def test_reverse_mode_passes_a_loop_that_it_need_not_enter(run):
    def function(x):
        bound = ws.while_loop(lambda power: power < x, lambda power: power * 2, 1.0)
        return x * bound + ws.stop_gradient(root(x))

    assert run(ws.grad(function))(np.float64(5)) == 8


def test_a_custom_rule_gives_a_while_loop_a_gradient(run):
    implicit = ws.custom_jvp(root)
    implicit.defjvp(lambda primals, tangents: (root(*primals), tangents[0] / (2 * root(*primals))))
    assert_allclose(run(ws.grad(implicit))(np.float64(4)), 0.25)


def test_outside_jit_the_functions_see_real_values():
    seen = []
    ws.while_loop(lambda x: float(x) < 3, lambda x: seen.append(float(x)) or x + 1, 0.0)
    ws.fori_loop(5, 7, lambda i, x: seen.append(int(i)), None)
    assert seen == [0, 1, 2, 5, 6]


@pytest.mark.parametrize(("lower", "upper"), [(0, 4), (-2, 3), (3, 3), (5, 1)])
@pytest.mark.parametrize("kind", [int, np.int8, np.int32])
def test_fori_loop_counts_as_range_does(lower, upper, kind, device):
    def digits(lower, upper):
        return ws.fori_loop(lower, upper, lambda i, x: x * 10 + i, ws.asarray(1))

    expected = 1
    for i in range(lower, upper):
        expected = expected * 10 + i
    assert digits(kind(lower), kind(upper)) == expected
    assert ws.jit(lambda: digits(kind(lower), kind(upper)), device=device)() == expected
    assert ws.jit(digits, device=device)(kind(lower), kind(upper)) == expected


def test_fori_loop_with_known_bounds_has_a_gradient(run):
    def product(x):
        return ws.fori_loop(1, 4, lambda i, y: y * x[i], 1.0, unroll=2)

    x = np.float64([7, 2, 3, 5])
    assert run(ws.grad(product))(x).tolist() == [0, 15, 10, 6]
    assert run(ws.vmap(ws.grad(product)))(np.stack([x, -x])).tolist() == [[0, 15, 10, 6]] * 2


def test_fori_loops_nest_with_bounds_for_each_example(device):
    def pairs(n):
        return ws.fori_loop(0, n, lambda i, total: ws.fori_loop(0, i, lambda j, t: t + i * j, total), 0)

    expected = [sum(i * j for i in range(n) for j in range(i)) for n in (0, 3, 6)]
    assert_array_equal(ws.jit(ws.vmap(pairs), device=device)(np.int32([0, 3, 6])), expected)


def test_the_counter_has_the_dtype_of_the_bounds(run):
    def last(lower, upper):
        return ws.fori_loop(lower, upper, lambda i, _: i, 0)

    assert run(lambda n: last(0, n))(np.uint8(200)).dtype == np.uint8
    assert run(lambda: last(2**31 - 2, 2**31 + 2))() == 2**31 + 1


def test_a_python_number_in_the_carry_takes_the_dtype_of_the_body(run):
    result = run(lambda x: ws.while_loop(lambda y: y < 1, lambda y: y + x, 0))(np.float64(0.3))
    assert result.dtype == np.float64 and result == 0.3 + 0.3 + 0.3 + 0.3


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ws.while_loop(lambda x: x < 1, lambda x: x, ws.zeros(2)), ws.ShapeError, "scalar condition"),
        (lambda: ws.while_loop(lambda x: None, lambda x: x, 0), ws.DTypeError, "Return a boolean scalar"),
        (lambda: ws.while_loop(True, lambda x: x, 0), ws.DTypeError, "while_loop needs a function"),
        (lambda: ws.while_loop(lambda x: True, lambda x: (x, x), 0), ws.ShapeError, "init_val has"),
        (lambda: ws.while_loop(lambda x: True, lambda x: x[None], 0), ws.ShapeError, "while_loop: the carry goes in"),
        (lambda: ws.fori_loop(0, 2.0, lambda i, x: x, 0), ws.DTypeError, "integer for upper"),
        (lambda: ws.fori_loop(None, 2, lambda i, x: x, 0), ws.DTypeError, "integer for lower"),
        (lambda: ws.fori_loop(0, ws.arange(2), lambda i, x: x, 0), ws.ShapeError, "scalar for upper"),
        (lambda: ws.fori_loop(0, 2, lambda i, x: {"a": x["a"][None]}, {"a": 0}), ws.ShapeError, "carry at a goes"),
        (lambda: ws.fori_loop(0, 2, lambda i, x: x, 0, unroll="all"), ws.ArgumentError, "unroll"),
    ],
)
def test_a_mistake_is_named(call, error, message, run):
    with pytest.raises(error, match=message):
        run(call)()


@pytest.mark.parametrize("name", ["while_loop", "fori_loop"])
def test_a_layer_cannot_draw_the_same_key_on_every_iteration(name, run):
    def method(layer, x):
        if name == "fori_loop":
            return ws.fori_loop(0, 2, lambda i, x: layer(x), x)
        return ws.while_loop(lambda x: x.sum() > 0, layer, x)

    with pytest.raises(ws.TraceError, match=f"inside the {name}"):
        run(lambda x: nn.apply(nn.Dropout(0.5), x, train=True, key=ws.random.key(0), method=method))(ws.ones(4))


def test_a_python_bound_under_jit_is_compiled_in_only_for_a_gradient():
    traces = []

    def power(x, n):
        traces.append(n)
        return ws.fori_loop(0, n, lambda i, y: y * x, 1.0)

    value, slope = ws.jit(power), ws.jit(ws.grad(power))
    assert [value(2.0, n) for n in (3, 4, 5)] == [8, 16, 32]
    assert len(traces) == 1
    assert [slope(2.0, n) for n in (3, 4, 3)] == [12, 32, 12]


def test_a_python_int_that_does_not_fit_the_dtype_of_the_carry_is_refused(run):
    for loop in (
        lambda x: ws.fori_loop(0, 2, lambda i, total: total + x, 300),
        lambda x: ws.while_loop(lambda total: total > 100, lambda total: x, 300),
        lambda x: ws.scan(lambda total, _: (total + x, None), 300, length=2),
    ):
        with pytest.raises(OverflowError, match="300 in uint8"):
            run(loop)(np.uint8(1))
    with pytest.raises(OverflowError, match="300 in uint8"):
        ws.jit(lambda x: ws.cond(x > 0, lambda: 300, lambda: x))(np.uint8(1))


def test_a_python_number_in_the_carry_is_an_array_from_the_first_iteration(run):
    assert run(lambda: ws.fori_loop(0, 1, lambda i, x: x * 2**30, 5))() == 2**30
