import collections
import concurrent.futures
import enum
import functools
import itertools
import pickle
import warnings

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import wholestep as ws
from wholestep import nn

X = np.arange(6, dtype=np.float32).reshape(2, 3)
Pair = collections.namedtuple("Pair", "first second")
scale = 10


def counted(function, **options):
    """The compiled function, and a list that grows by one each time that it is traced."""
    traces = []

    @functools.wraps(function)
    def tracked(*args, **kwargs):
        traces.append(None)
        return function(*args, **kwargs)

    return ws.jit(tracked, **options), traces


@ws.jit
def doubled(x):
    """Twice x."""
    return x * 2


def test_trees_keep_their_structure_and_constants(device):
    def function(tree, *, extra):
        return {"pair": Pair(tree["a"][0] + extra, None), "list": [tree["name"], tree["flag"], 3, tree["a"][1]]}

    result = ws.jit(function, device=device)({"a": (X, ws.asarray([1, 2])), "name": "x", "flag": True}, extra=1.5)
    assert_array_equal(result["pair"].first, X + 1.5)
    assert result["pair"].second is None
    assert result["list"][:2] == ["x", True]
    assert [isinstance(y, ws.Array) and y.tolist() for y in result["list"][2:]] == [3, [1, 2]]


def test_a_function_may_take_or_return_no_arrays(device):
    assert ws.jit(lambda: ws.arange(3), device=device)().tolist() == [0, 1, 2]
    assert ws.jit(lambda x: None, device=device)(X) is None
    assert ws.jit(lambda x: x + 1, device=device)(np.zeros((0, 3), np.float32)).shape == (0, 3)


def test_numbers_are_run_time_values(device):
    function, traces = counted(lambda x, rate, tree: x * rate + tree["count"], device=device)
    for rate, count in [(0.5, 1), (2.0, -7), (float("inf"), 2**31 - 1)]:
        assert_array_equal(function(X + 1, rate, {"count": count}), (X + 1) * rate + np.float32(count))
    assert len(traces) == 1


def test_numbers_are_weak_and_keep_their_precision(float64_device):
    function = ws.jit(lambda a, n, wide, narrow: (wide * (a * 3), narrow * n, a + 1, n + 1), device=float64_device)
    results = function(0.1, 2, np.float64(1), np.int8(3))
    assert [y.dtype for y in results] == [np.float64, np.int8, np.float32, np.int32]
    assert float(results[0]) == 0.1 * 3


@pytest.mark.parametrize("number", [-(2**31), 2**31, 2**40])
def test_large_integers_arrive_whole(number, device):
    assert int(ws.jit(lambda n: n, device=device)(number)) == number


def test_bools_strings_enums_and_none_are_structure():
    Mode = enum.Enum("Mode", "fast slow")
    function, traces = counted(lambda x, mode: (x + 1 if mode else x, repr(mode)), device="interpreter")
    modes = [True, False, "a", "", None, Mode.fast, (True,)]
    for mode in modes * 2:
        y, seen = function(X, mode)
        assert seen == repr(mode)
        assert_array_equal(y, X + bool(mode))
    assert len(traces) == len(modes)


def test_each_shape_dtype_and_keyword_has_its_own_program():
    function, traces = counted(lambda a=0, b=0: a - b, device="interpreter")
    for _ in range(2):
        assert_array_equal(function(a=X), X)
        assert_array_equal(function(b=X), -X)
        assert_array_equal(function(b=X, a=2 * X), X)
        assert function(X[0]).shape == (3,)
        assert function(X.astype(np.int16)).dtype == np.int16
    assert len(traces) == 5


def test_a_call_is_never_mistaken_for_the_one_before():
    def describe(x, *rest):
        return ws.tree.map(lambda leaf: leaf if isinstance(leaf, bool | str) else leaf * np.float16(1), x), len(rest)

    def summary(result):
        return list(map(repr, ws.tree.leaves(result)))

    returned = ws.jit(lambda x: x, device="interpreter")
    makers = [
        *(lambda x=x: x for x in (1, 2**40, 1.0, True, "a", None, X, X.T, X.T.copy(), X.astype(">f4"), X > 1, [X])),
        *(lambda x=x: ws.asarray(x) for x in (X, X[0], np.int32(1))),
        lambda: ws.asarray(X)[::-1],
        *(lambda x=x: returned(x) for x in (1, nn.Linear(1, 1), nn.Linear(1, 2))),
    ]
    expected = [summary(ws.jit(describe, device="interpreter")(make())) for make in makers]
    for first, second in itertools.permutations(range(len(makers)), 2):
        function = ws.jit(describe, device="interpreter")
        function(makers[first]())
        assert summary(function(makers[second]())) == expected[second]
    assert int(function(makers[second](), 0)[1]) == 1


def test_dicts_keep_their_order():
    function = ws.jit(lambda d: {"z": ws.stack(list(d.values())), "a": "".join(d)}, device="interpreter")
    for given in ({"p": 1, "q": 2}, {"q": 2, "p": 1}):
        result = function(given)
        assert (list(result), result["z"].tolist(), result["a"]) == (["z", "a"], list(given.values()), "".join(given))


def test_an_array_and_a_numpy_array_of_any_layout_share_a_program(device):
    function, traces = counted(lambda x, tree: x + tree[0], device=device)
    unaligned = np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1).reshape(2, 3)
    views = [X, X[::-1, ::-1], np.asfortranarray(X), X.astype(">f4"), np.broadcast_to(X[0], (2, 3)), unaligned]
    for x in [*views, ws.asarray(X), ws.asarray(X.T.copy()).T, ws.broadcast_to(ws.asarray(X[0]), (2, 3))]:
        assert_array_equal(function(x, [x]), 2 * np.asarray(x))
    assert len(traces) == 1


def test_a_memory_map_is_an_array(tmp_path, device):
    np.save(tmp_path / "x.npy", X)
    assert_array_equal(ws.jit(lambda x: -x, device=device)(np.load(tmp_path / "x.npy", mmap_mode="r")), -X)


def test_no_result_shares_memory_with_an_argument_or_another_result(device):
    x = X.copy()
    results = ws.jit(lambda x: (x, x, x.reshape(6), x[1]), device=device)(x)
    x[...] = -1
    assert [y.tolist() for y in results] == [X.tolist(), X.tolist(), X.ravel().tolist(), X[1].tolist()]
    assert not np.shares_memory(np.asarray(results[0]), np.asarray(results[1]))


def test_results_of_earlier_calls_stay_right(device):
    function = ws.jit(lambda x: ws.exp(x * 0) + x, device=device)
    first, second = function(X), function(10 * X)
    assert_array_equal(first, X + 1)
    assert_array_equal(second, 10 * X + 1)


@pytest.mark.parametrize("static", [1, "n", [1], ("n",), -1])
def test_static_arguments_go_by_position_or_name(static):
    function, traces = counted(lambda x, n: x.reshape(-1)[:n], device="interpreter", static=static)
    assert [len(function(X, 2)), len(function(X, n=3)), len(function(X, 2))] == [2, 3, 2]
    assert len(traces) == 2


def test_static_values_that_python_finds_equal_are_told_apart():
    function, traces = counted(lambda n: repr(n), device="interpreter", static=0)
    values = [1, 1.0, True, 0.0, -0.0, (1,), (1.0,)]
    assert list(map(function, values)) == list(map(repr, values))
    assert len(traces) == len(values)


def test_a_closure_variable_that_is_rebound_is_seen(device):
    factor, offset = 10, ws.asarray(1.0)
    function = ws.jit(lambda x: x * factor + offset, device=device)
    assert float(function(1.0)) == 11
    factor = 20
    assert float(function(1.0)) == 21
    offset = ws.asarray(2.0)
    assert float(function(1.0)) == 22


@pytest.mark.parametrize("wrap", [lambda f: f, ws.grad, functools.partial, lambda f: ws.grad(ws.jit(f))])
def test_a_global_that_is_rebound_is_seen_for_every_shape(wrap, monkeypatch):
    function = ws.jit(wrap(lambda x: (lambda: ws.sum(x * scale))()), device="interpreter")
    arguments = [ws.ones(()), ws.ones(1)]
    assert [float(function(x)) for x in arguments] == [10, 10]
    monkeypatch.setitem(globals(), "scale", 20)
    assert [float(function(x)) for x in arguments] == [20, 20]


@pytest.mark.parametrize("method", ["__call__", "forward"])
def test_a_variable_that_a_compiled_module_names_is_watched(method):
    factor = 10
    function = ws.jit(type("Scale", (nn.Module,), {method: lambda self, x: x * factor})(), device="interpreter")
    assert float(function(1.0)) == 10
    factor = 20
    assert float(function(1.0)) == 20


def test_rebinding_to_an_equal_number_does_not_trace_again():
    rate = 0.5
    function, traces = counted(lambda x: x * rate, device="interpreter")
    function(X)
    rate = float("0.5")
    function(X)
    assert len(traces) == 1


@pytest.mark.parametrize("read", [float, int, bool, np.asarray, ws.Array.item, ws.Array.tolist])
def test_reading_a_traced_value_raises(read):
    with pytest.raises(ws.TraceError, match=r"traced float32\[\]"):
        ws.jit(lambda x: read(x.sum()), device="interpreter")(X)
    assert float(ws.asarray(1.0) + 1) == 2  # the trace is closed


def test_a_traced_value_that_leaks_is_refused():
    leaked = []
    ws.jit(lambda x: leaked.append(x + 1), device="interpreter")(X)
    with pytest.raises(ws.TraceError, match="left over"):
        ws.jit(lambda x: x, device="interpreter")(leaked[0])
    with pytest.raises(ws.TraceError, match="left over"):
        ws.jit(lambda x: x + leaked[0], device="interpreter")(X)
    with pytest.raises(ws.TraceError):
        leaked[0] + 1


def test_drawing_from_the_global_stream_while_tracing_raises():
    with pytest.raises(ws.TraceError):
        ws.jit(lambda x: nn.Linear(3, 2)(x), device="interpreter")(X)


@pytest.mark.parametrize(
    "argument, static, reason",
    [
        (lambda n: {"x": X, "y": np.zeros(n)}, (), r"batch\.y went from float64\[6\] to float64\[7\]"),
        (lambda n: {"name": f"run {n}"}, (), r"batch\.name went from 'run 6' to 'run 7'"),
        (lambda n: {"layers": [X] * n}, (), r"structure of batch changed at layers"),
        (lambda n: n, 0, r"static argument batch went from 6 to 7"),
    ],
)
def test_repeated_tracing_warns_once_and_names_what_changes(argument, static, reason):
    function = ws.jit(lambda batch: 0, device="interpreter", static=static)
    with pytest.warns(UserWarning, match=reason) as caught:
        for n in range(20):
            function(argument(n))
    assert [warning.filename for warning in caught] == [__file__]


def test_repeated_tracing_names_a_variable_that_keeps_changing():
    function = ws.jit(lambda x: x * len(name), device="interpreter")
    with pytest.warns(UserWarning, match="variable name"):
        for name in ("x" * n for n in range(10)):
            assert_array_equal(function(X), X * len(name))


def test_a_short_last_batch_draws_no_warning():
    function = ws.jit(lambda x, train: x, device="interpreter")
    with warnings.catch_warnings(action="error"):
        for _ in range(10):
            assert [len(function(x, train)) for x in (X, X[:1]) for train in (True, False)] == [2, 2, 1, 1]


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: ws.jit(3), ws.DTypeError, "needs a function"),
        (lambda: ws.jit(lambda x: x, donate=1), ws.ArgumentError, "donate has 1, which is no argument"),
        (lambda: ws.jit(lambda x: x, static="y"), ws.ArgumentError, "static has 'y'"),
        (lambda: ws.jit(lambda x: x, static="x", donate=0), ws.ArgumentError, "both static and donate"),
        (lambda: ws.jit(lambda x: 0, static=0)([1]), ws.DTypeError, "static argument x .* not hashable"),
        (lambda: ws.jit(lambda x: 0)({"f": print}), ws.DTypeError, r"x\.f of <lambda> is a builtin"),
        (lambda: ws.jit(lambda x: [x, object()])(X), ws.DTypeError, "returned a object at 1"),
        (lambda: ws.jit(lambda x: x)(np.array(["a"])), ws.DTypeError, "does not support the dtype"),
        (lambda: ws.jit(lambda x: x)(np.array([1j])), ws.DTypeError, "complex"),
    ],
)
def test_mistakes_are_explained(call, error, message, monkeypatch):
    monkeypatch.setenv("WHOLESTEP_DEVICE", "interpreter")
    with pytest.raises(error, match=message):
        call()


def test_it_serves_as_a_method_and_wraps_a_model(device):
    class Scaled(nn.Module):
        def __init__(self, factor):
            self.factor = ws.asarray(factor)

        @ws.jit(device=device)
        def __call__(self, x):
            return x * self.factor

    assert_array_equal(Scaled(2.0)(X), 2 * X)
    assert_array_equal(Scaled(3.0)(X), 3 * X)
    assert_array_equal(ws.jit(Scaled(4.0), device=device)(X), 4 * X)


def test_it_keeps_the_name_and_can_be_pickled():
    assert (doubled.__name__, doubled.__doc__) == ("doubled", "Twice x.")
    assert pickle.loads(pickle.dumps(doubled)) is doubled
    copy = pickle.loads(pickle.dumps(ws.jit(ws.negative, device="interpreter")))
    assert_array_equal(copy(X), -X)


def test_threads_may_trace_and_call_one_function_at_once(device):
    function = ws.jit(ws.grad(lambda x: ws.sum((x @ x) * 0.5)), device=device)

    def work(n):
        x = np.full((4 + n % 2,) * 2, n, np.float32)
        return all((np.asarray(function(x)) == n * len(x)).all() for _ in range(50))

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(8)))
