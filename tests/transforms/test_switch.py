import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import wholestep as ws
from wholestep import nn


def scaled(index, x, count):
    return ws.switch(index, [lambda x, k=k: x * (k + 1) for k in range(count)], x)


@pytest.mark.parametrize("count", [1, 2, 5])
def test_switch_runs_one_branch_and_clamps_its_index(count, device):
    indices = np.int32([-(2**31), -1, 0, 1, 2, 3, 4, 5, 2**31 - 1])
    expected = np.clip(indices, 0, count - 1) + 1
    compiled = ws.jit(scaled, static=2, device=device)
    for function in (scaled, compiled):
        assert_array_equal([function(index, 1.0, count) for index in indices], expected)
    assert_array_equal(ws.jit(ws.vmap(lambda i: scaled(i, 1.0, count)), device=device)(indices), expected)


def test_an_index_may_be_too_narrow_to_number_every_branch():
    assert ws.jit(scaled, static=2, device="interpreter")(np.int8(127), 1, 300) == 128


def test_a_branch_that_is_not_taken_checks_no_index_and_leaks_no_nan(device):
    def function(w, index, x, place):
        return ws.switch(index, [lambda: w[0] * ws.sqrt(x), lambda: w[1] * ws.log(-x), lambda: w[place] * x])

    w, index, x, place = np.float32([2, 3, 5]), np.int32([0, 1, 2]), np.float32([4, -1, 7]), np.int32([9, -9, 2])
    mapped = ws.vmap(function, (None, 0, 0, 0))

    def slopes(w, x):
        backward = ws.grad(lambda w, x: mapped(w, index, x, place).sum(), (0, 1))(w, x)
        return *backward, ws.jvp(lambda x: mapped(ws.asarray(w), index, x, place), (x,), (ws.ones(3),))[1]

    for run in (slopes, ws.jit(slopes, device=device)):
        assert_allclose(run(w, x), [[2, 0, 7], [0.5, -3, 5], [0.5, -3, 5]], atol=1e-6)
    with pytest.raises(ws.BoundsError, match="Index 9"):
        ws.jit(function, device=device)(w, index[2], x[0], place[0])


def test_python_numbers_take_the_dtype_of_another_branch(float64_device):
    function = ws.jit(lambda i, x: ws.switch(i, [lambda: 0, lambda: 0.1, lambda: x]), device=float64_device)
    results = [function(i, np.float64(2)) for i in np.int32([0, 1, 2])]
    assert results == [0, 0.1, 2] and {y.dtype for y in results} == {np.dtype(np.float64)}


def test_a_layer_can_draw_a_key_in_a_branch():
    def method(layer, index, x):
        return ws.switch(index, [layer, lambda x: -x], x)

    def function(index):
        return nn.apply(nn.Dropout(0.5), index, ws.ones(64), train=True, key=ws.random.key(0), method=method)[0]

    assert set(function(0).tolist()) == {0, 2}
    assert_array_equal(ws.jit(function)(np.int32(0)), function(0))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ws.switch(0, []), ws.ArgumentError, "no branches"),
        (lambda: ws.switch(0, abs, 1), ws.DTypeError, "list or tuple of functions"),
        (lambda: ws.switch(0, [abs, 3], 1), ws.DTypeError, "needs a function"),
        (lambda: ws.switch(0.5, [abs], 1), ws.DTypeError, "integer index"),
        (lambda: ws.switch(ws.arange(2), [abs], 1), ws.ShapeError, "scalar index"),
        (lambda: ws.switch(0, [abs, abs, lambda x: (x, x)], 1), ws.ShapeError, "but branch 2 returns"),
        (lambda: ws.switch(0, [abs, ws.zeros_like, lambda x: x[None]], 1), ws.ShapeError, r"branch 2 returns int32\[1"),
    ],
)
def test_a_mistake_is_named(call, error, message):
    with pytest.raises(error, match=message):
        ws.jit(call, device="interpreter")()
