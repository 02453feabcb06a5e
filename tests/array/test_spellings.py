"""Spellings that would run, and mean something other than what their writer meant."""

import inspect

import numpy as np
import pytest

import wholestep as ws

X = ws.arange(6.0).reshape(2, 3)
REQUIRED = {  # the arguments of those functions for which one matrix is not enough
    "allclose": (X, X),
    "isclose": (X, X),
    "quantile": (X, 0.5),
    "split": (X, 1),
    "astype": (X, ws.int32),
    "choice": (ws.random.key(0), X),
    "concat": ([X, X],),
    "linspace": (0, 1, 3),
    "permutation": (ws.random.key(0), X),
    "categorical": (ws.random.key(0), X),
    "repeat": (X, 2),
    "reshape": (X, -1),
    "roll": (X, 1),
    "take": (X, [0]),
    "take_along_axis": (X, [[0]]),
    "tensordot": (X, X),
    "top_k": (X, 1),
    "vecdot": (X, X),
}


def options(wanted):
    """A call, with all that it requires, for each parameter of a public array function that `wanted` picks."""
    public = [getattr(ws, name) for name in ws.__all__]
    functions = [x for x in public if "._array." in getattr(inspect.unwrap(x), "__module__", "")]
    for function in filter(inspect.isfunction, [*functions, *(getattr(ws.random, name) for name in ws.random.__all__)]):
        name, parameters = function.__name__, inspect.signature(function).parameters
        arguments = REQUIRED.get(name, (X[0],) if name.startswith("cumulative") else (X,))
        for parameter in filter(wanted, parameters.values()):
            yield pytest.param(function, arguments, parameter.name, id=f"{name}-{parameter.name}")


@pytest.mark.parametrize("function, arguments, name", [*options(lambda p: p.annotation in (bool, bool | None))])
def test_a_number_is_no_switch(function, arguments, name):
    function(*arguments, **{name: np.True_})
    with pytest.raises(ws.DTypeError, match=f"{name}=True"):
        function(*arguments, **{name: 1})


@pytest.mark.parametrize("function, arguments, name", [*options(lambda p: p.name in ("axis", "axes"))])
@pytest.mark.parametrize("axis", [False, np.True_])
def test_a_bool_is_no_axis(function, arguments, name, axis):
    with pytest.raises(ws.DTypeError, match=r"integer for `ax[ie]s`"):
        function(*arguments, **{name: axis})


@pytest.mark.parametrize(
    "call, remedy",
    [
        (lambda: X.std(False), r"x\.std\(ddof=0\)"),
        (lambda: X.var(True), "ddof=1"),
        (lambda: X.sum(True), "keepdims=True"),
        (lambda: X.swapaxes(False, True), "`axis`"),
        (lambda: X.transpose(0, 1), r"x\.swapaxes\(0, 1\)"),
        (lambda: X.transpose(-2, -1), r"x\.swapaxes\(-2, -1\)"),
        (lambda: X[None].transpose(1, 2), r"x\.swapaxes\(1, 2\)"),
        (lambda: ws.grad(lambda a, b: (a * b, b), True)(1.0, 2.0), "has_aux=True"),
        (lambda: ws.grad(lambda a, b: (a * b, b), 0, 1)(1.0, 2.0), "has_aux=True"),
        (lambda: ws.jvp(ws.sin, (1.0,), (1.0,), 0), "has_aux=False"),
        (lambda: ws.debug(nans=1).__enter__(), "nans=True"),
        (lambda: ws.metrics.Accuracy(axis=True), "`axis`"),
        (lambda: ws.Session().constant(1.0, requires_grad=1), "requires_grad=True"),
        (lambda: ws.Session().refresh(run=100), "run=True"),
    ],
)
def test_the_error_gives_the_right_spelling(call, remedy):
    with pytest.raises(ws.Error, match=remedy):
        call()


def test_transposes_that_mean_one_thing_still_work():
    assert X.transpose(1, 0).shape == X.transpose(-1, -2).shape == X.transpose().shape == (3, 2)
    assert X.transpose((0, 1)).shape == np.transpose(X, (0, 1)).shape == (2, 3)
