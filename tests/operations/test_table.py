import dataclasses
import inspect
import operator

import numpy as np
import pytest

import wholestep as ws
from tests.operations.check import DTYPES, check_derivatives, check_values, check_vmap
from tests.operations.table import ROWS

# Public callables that compute no array, or that only move one. tests/array and tests/nn cover them.
NOT_OPERATIONS = {
    *("can_cast", "finfo", "iinfo", "isdtype", "result_type", "__array_namespace_info__"),
    *("Array.__contains__", "Array.__index__", "Array.__setitem__"),
    *("random.seed", "random.next_key"),
    *(f"nn.{name}" for name in ("apply", "build", "is_training", "next_key", "update_buffer")),
    *(f"nn.{name}" for name in ("count_parameters", "summary", "freeze", "unfreeze", "replace", "cast")),
    *("nn.as_mean", "nn.as_sum", "nn.weight_norm", "nn.spectral_norm"),
    *(
        f"Array.{name}"
        for name in ("device", "dtype", "nbytes", "ndim", "shape", "size", "item", "tolist", "to_device")
    ),
}


def rows(condition=lambda row: True):
    return pytest.mark.parametrize("row", [row for row in ROWS if condition(row)], ids=lambda row: row.name)


def row_named(name):
    return next(row for row in ROWS if row.name == name)


every_row = rows()
traceable_rows = rows(lambda row: row.traceable)
differentiable_rows = rows(lambda row: row.differentiable and row.takes("float64"))


def test_every_public_operation_has_a_row():
    public = {name: inspect.unwrap(getattr(ws, name)) for name in ws.__all__}
    operations = {name for name, x in public.items() if inspect.isfunction(x) and "._array." in x.__module__}
    operations |= {f"nn.{name}" for name in ws.nn.__all__ if inspect.isfunction(getattr(ws.nn, name))}
    operations |= {f"random.{name}" for name in ws.random.__all__}
    operations |= {f"linalg.{name}" for name in ws.linalg.__all__ if name == "outer" or name not in public}
    operators = {name for name in vars(operator) if name.startswith("__") and callable(getattr(operator, name))}
    operations |= {f"Array.{name}" for name in vars(ws.Array) if not name.startswith("_") or name in operators}
    assert len(operations) > 150
    assert operations - NOT_OPERATIONS - {row.operation for row in ROWS} == set()


def test_rows_have_names_of_their_own():
    assert len({row.name for row in ROWS}) == len(ROWS)


@every_row
def test_values_at_once(row):
    check_values(row, None)


@traceable_rows
def test_values_compiled(row, device):
    dtypes = DTYPES if device == "interpreter" else [next(filter(row.takes, ("float32", "int32")))]
    check_values(row, device, dtypes=dtypes)


@pytest.mark.slow
@traceable_rows
def test_values_compiled_in_the_other_dtypes(row):
    check_values(row, "cpu", dtypes=[dtype for dtype in DTYPES if dtype != "float32"], sizes=["odd"])


@differentiable_rows
@pytest.mark.parametrize("device", [None, "interpreter", pytest.param("cpu", marks=pytest.mark.slow)])
def test_derivatives(row, device):
    check_derivatives(row, device)


@traceable_rows
@pytest.mark.parametrize("device", ["interpreter", pytest.param("cpu", marks=pytest.mark.slow)])
def test_vmap(row, device):
    check_vmap(row, device)


@rows(lambda row: not row.traceable)
def test_a_shape_that_depends_on_values_cannot_be_traced(row):
    with pytest.raises(ws.TraceError, match="outside jit"):
        ws.jit(lambda *arrays: row.function(ws, *arrays), device="interpreter")(*row.inputs("float32"))


@pytest.mark.parametrize(
    "check, wrong",
    [
        (check_values, lambda xp, x: xp.exp(x) * (1 + 2e-6)),
        (check_values, lambda xp, x: xp.where(xp.isnan(x), 0, xp.exp(x))),
        (check_values, lambda xp, x: xp.exp(x).astype(xp.float64)),
        (check_derivatives, lambda xp, x: xp.exp(x) + (x - xp.stop_gradient(x)) * 1e-3),
        (check_derivatives, lambda xp, x: xp.exp(x) + (x - xp.stop_gradient(x)) ** 2 * 1e-1),
    ],
)
def test_the_checks_catch_a_wrong_operation(check, wrong):
    with pytest.raises(AssertionError):
        check(dataclasses.replace(row_named("exp"), function=wrong, reference=np.exp), None)
