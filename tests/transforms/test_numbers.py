"""A Python number that is an argument of a compiled function behaves as it does in the plain function."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import wholestep as ws
from tests.transforms.test_jit import counted

X = ws.asarray([1.0, 2.0])
BYTES = ws.asarray([0, 100, 255], dtype=ws.uint8)
INTS = ws.asarray([1, -1])

RESULTS = [
    (lambda n: X * 10**-n, [(3,), (0,), (-2,), (30,)]),
    (lambda a, b: a * b, [(10000, 524288), (2, 3), (-(2**31), -1)]),
    (lambda n: 1 / (n * n), [(60000,), (2**40,)]),
    (lambda n: X * (10**n / 10 ** (n - 1)), [(2,), (400,)]),
    (lambda n: (1 << n) - 1, [(31,), (40,), (64,)]),
    (lambda n: -n, [(-(2**31),)]),
    (lambda n: abs(n), [(-(2**31),)]),
    (lambda a, b: divmod(a, b), [(-7, 2), (2**40 + 1, 2**20)]),
    (lambda n: n * n > 0, [(60000,), (0,)]),
    (lambda n: n + 1.0 > n, [(2**30,)]),
    (lambda beta: X / (1 - beta), [(0.99999999,), (0.5,)]),
    (lambda a: X * (a * 1e45), [(1e-50,)]),
    (lambda tree: tree["n"] ** 3, [({"n": 2000},)]),
    (lambda n: ws.clip(BYTES, 0, n), [(256,), (200,), (2**40,)]),
    (lambda n: ws.clip(BYTES, -n, n), [(256,), (5,)]),
    (lambda n: BYTES < n, [(256,), (-1,), (101,)]),  # noqa: SIM300
    (lambda n: INTS < n, [(2**31,), (0,)]),  # noqa: SIM300
    (lambda n: BYTES / n, [(256,)]),
    (lambda n: n.astype(ws.uint8) if isinstance(n, ws.Array) else ws.astype(n, ws.uint8), [(300,)]),
    (lambda n: ws.random.randint(ws.random.key(0), 4, -n, n * 2), [(5,), (2**30,)]),
    (lambda n: ws.random.fold_in(ws.random.key(n), -n), [(5,), (2**40,)]),
    (lambda n: ws.cond(n > 0, lambda: X * (1 / n), lambda: X), [(0,), (4,), (0,), (2**40,)]),
    (lambda n: ws.cond(True, lambda m: X * 10**-m, lambda m: X, n), [(3,)]),
    (lambda n: ws.grad(lambda x: ws.sum(x * 10**-n))(X), [(3,)]),
]


@pytest.mark.parametrize("function, calls", RESULTS)
def test_the_result_is_the_plain_functions(function, calls, float64_device):
    compiled = ws.jit(function, device=float64_device)
    for arguments in 2 * calls:
        got, wanted = (ws.tree.leaves(f(*arguments)) for f in (compiled, function))
        for a, b in zip(got, wanted, strict=True):
            if isinstance(b, int) or (isinstance(b, ws.Array) and b.dtype.kind != "f"):
                assert a.tolist() == np.asarray(b).tolist()
            else:
                assert_allclose(a, b, rtol=2e-7)


@pytest.mark.parametrize(
    "function, good, bad, error",
    [
        (lambda n: INTS + n, 5, 2**31, OverflowError),
        (lambda n: INTS + n * n, 5, 60000, OverflowError),
        (lambda n: BYTES * n, 1, 256, OverflowError),
        (lambda n: BYTES - n, 1, -1, OverflowError),
        (lambda n: ws.where(BYTES > 0, BYTES, n), 1, 256, OverflowError),
        (lambda n: BYTES.at[0].set(n), 1, 256, OverflowError),
        (lambda n: ws.full(2, n, dtype=ws.int8), 1, 128, OverflowError),
        (lambda n: ws.pad(BYTES, 1, constant_values=n), 1, 256, OverflowError),
        (lambda n: ws.asarray([n, 1], dtype=ws.uint8), 1, 256, OverflowError),
        (lambda n: ws.random.randint(ws.random.key(0), 4, 0, n, ws.uint8), 256, 257, OverflowError),
        (lambda n: ws.asarray(10**n), 5, 30, OverflowError),
        (lambda n: INTS**n, 2, -1, ws.ArgumentError),
        (lambda n: X * (1 / n), 2, 0, ZeroDivisionError),
    ],
)
def test_the_error_is_the_plain_functions(function, good, bad, error):
    compiled = ws.jit(function, device="interpreter")
    for f in (function, compiled, compiled):
        assert_array_equal(f(good), function(good))
        with pytest.raises(error):
            f(bad)


def test_arithmetic_on_arguments_is_traced_once(device):
    function, traces = counted(lambda x, n, b: x * 10**-n + (1 - b) * (n > 2) + (BYTES % n)[:2], device=device)
    for n in range(1, 6):
        assert_allclose(function(X, n, n / 10), X * 10**-n + (1 - n / 10) * (n > 2) + (BYTES % n)[:2], rtol=1e-6)
    assert len(traces) == 1


def test_a_number_that_comes_back_is_still_a_python_number():
    function, traces = counted(lambda n: n * 2, device="interpreter")
    n = 1
    for _ in range(40):
        n = function(n)
    assert (int(n), float(10 ** -function(1))) == (2**40, 0.01)
    assert len(traces) == 3  # as the result, and then the argument, outgrows 32 bits


def test_a_compiled_function_under_another_transform_keeps_pythons_arithmetic():
    assert_allclose(ws.grad(ws.jit(lambda x, n: x * 10**-n))(1.0, 3), 1e-3)


def test_a_float_argument_can_still_be_differentiated():
    assert float(ws.jit(ws.grad(lambda a: a * a * 2))(3.0)) == 12
