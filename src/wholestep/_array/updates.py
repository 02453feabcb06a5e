"""`x.at[index]`: changed copies, and reading with a rule for indices that are out of range."""

import dataclasses
import math
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from wholestep._array import dtypes
from wholestep._array.arguments import broadcasts_to
from wholestep._array.array import Array, ArrayLike
from wholestep._array.conversion import common_dtype, operand, value_of
from wholestep._array.elementwise import select
from wholestep._array.indexing import Selection, entries_of, is_mask, read_selection, selection
from wholestep._array.manipulation import moved
from wholestep._array.scattering import add_to_halves, combined, scatter_combining, without_dropped
from wholestep._base.errors import ArgumentError, DTypeError, ShapeError
from wholestep._base.spelling import explained, missing
from wholestep._graph import build
from wholestep._graph.core import DType, Value
from wholestep._graph.indexing import Scatter

Mode: TypeAlias = Literal["clip", "drop", "fill", "promise_in_bounds"] | None

# As in JAX, "drop" and "fill" are one mode. A promise that the indices are in range is checked like any other index.
_MODES = {None: None, "promise_in_bounds": None, "clip": "clip", "drop": "fill", "fill": "fill"}
_SCALAR_OPS = {"set": "set", "add": "add", "multiply": "mul", "max": "max", "min": "min"}


@dataclasses.dataclass(frozen=True)
class At:
    """`x.at`, which waits for an index."""

    _array: Array

    def __getitem__(self, key: Any) -> "Update":
        return Update(self._array, key)


@dataclasses.dataclass(frozen=True)
class Update:
    """`x.at[index]`. The values broadcast to the shape of `x[index]`, and take the dtype of x.

    An index that is out of range raises `BoundsError`, unless there is a `mode`. With "clip" it becomes the nearest
    that is in range. With "drop" or "fill" its update is left out, and reading it gives a fill value.

    >>> x, index = ws.asarray([1, 2, 3]), ws.asarray([0, 0, 7])
    >>> x.at[index].max(ws.asarray([5, 4, 9]), mode="drop").tolist(), x.at[index].get(mode="clip").tolist()
    ([5, 2, 3], [1, 1, 3])
    """

    _array: Array
    _key: Any

    @explained
    def get(self, *, mode: Mode = None, fill_value: ArrayLike | None = None) -> Array:
        """`x[index]`. `fill_value` implies the mode "fill".

        It defaults to NaN for floats, the least value for signed integers, the greatest for unsigned ones, and True.
        """
        x, rule = self._array, _rule("at[].get", "fill" if mode is None and fill_value is not None else mode)
        chosen = selection(x.shape, entries_of(self._key), rule)
        if chosen.inside is None:
            return read_selection(x, chosen)
        fill = _values("at[].get", _default_fill(x.dtype) if fill_value is None else fill_value, x.dtype, x.dtype)
        fill = _fitted("at[].get", fill, chosen, x._value)
        return Array(select(chosen.spread(chosen.inside), read_selection(x, chosen)._value, fill) if x.size else fill)

    @explained
    def set(self, values: ArrayLike, *, mode: Mode = None) -> Array:
        """A copy of x with the values at the index. Where an index repeats, the last value wins."""
        return self._apply("set", values, mode)

    @explained
    def add(self, values: ArrayLike, *, mode: Mode = None) -> Array:
        """A copy of x with the values added at the index. Where an index repeats, every value is added."""
        return self._apply("add", values, mode)

    @explained
    def multiply(self, values: ArrayLike, *, mode: Mode = None) -> Array:
        """A copy of x, multiplied by the values at the index. Where an index repeats, every value is a factor."""
        return self._apply("multiply", values, mode)

    @explained
    def max(self, values: ArrayLike, *, mode: Mode = None) -> Array:
        """A copy of x with the greatest of each element and the values that go to it. A tie shares the gradient."""
        return self._apply("max", values, mode)

    @explained
    def min(self, values: ArrayLike, *, mode: Mode = None) -> Array:
        """A copy of x with the least of each element and the values that go to it. A tie shares the gradient."""
        return self._apply("min", values, mode)

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            raise missing("at[]", name) or AttributeError(f"at[] has no {name!r}.")

    def _apply(self, name: str, values: ArrayLike, mode: Mode) -> Array:
        operation, dtype = f"at[].{name}", self._array.dtype
        if name in ("add", "multiply") and dtype == dtypes.bool:
            raise DTypeError(f"{operation} got bool, but needs numbers. Use at[].set, or cast with astype.")
        updates = _values(operation, values, dtype, dtype if name == "set" else dtypes.working(dtype))
        x, entries = self._array._as(dtype), entries_of(self._key)
        return Array(_updated(operation, _SCALAR_OPS[name], x, entries, updates, _rule(operation, mode)))


def _rule(operation: str, mode: Any) -> str | None:
    if not isinstance(mode, str | None) or mode not in _MODES:
        raise ArgumentError(f'{operation} needs mode="clip", "drop" or "fill", got {mode!r}.')
    return _MODES[mode]


def _default_fill(dtype: DType) -> bool | int | float:
    if dtype.kind in "iu":
        return dtypes.iinfo(dtype).min or dtypes.iinfo(dtype).max
    return True if dtype == dtypes.bool else math.nan


def _values(operation: str, values: ArrayLike, dtype: DType, working: DType) -> Value:
    given = operand(operation, values)
    if dtypes.kind(dtype) != "f" and dtypes.kind(common_dtype(operation, [given])) == "f":
        raise DTypeError(f"{operation} would cut floats down to {dtype}. Cast the array or the values with astype.")
    return value_of(operation, given, working)


def _fitted(operation: str, values: Value, chosen: Selection, x: Value) -> Value:
    shape = chosen.shape
    if not broadcasts_to(values.shape, (1,) * (values.ndim - len(shape)) + shape):
        raise ShapeError(
            f"{operation} cannot broadcast values of shape {values.shape} to the shape {shape}, "
            f"which the index selects from an array of shape {x.shape}."
        )
    return build.broadcast(build.reshape(values, values.shape[max(values.ndim - len(shape), 0) :]), shape)


def _updated(operation: str, op: str, x: Value, entries: list[Any], updates: Value, mode: str | None) -> Value:
    if len(entries) == 1 and is_mask(mask := entries[0]) and mask.shape == x.shape[: mask.ndim]:
        rest = x.shape[mask.ndim :]
        if broadcasts_to(updates.shape, rest):  # the number of places does not matter, so the mask may be traced
            mask = build.broadcast(build.reshape(mask, mask.shape + (1,) * len(rest)), x.shape)
            return select(mask, combined(op, x, build.broadcast(updates, x.shape)), x)
    chosen = selection(x.shape, entries, mode)
    updates = _fitted(operation, updates, chosen, x)
    if not chosen.indices:
        return chosen.paste(x, updates if op == "set" else combined(op, chosen.cut(x), updates))
    if not x.size and chosen.inside is not None:
        return x
    rank, front = chosen.indices[0].ndim, range(len(chosen.axes))
    target, indices = moved(chosen.cut(x), chosen.axes, front), chosen.indices
    updates = moved(updates, range(chosen.place, chosen.place + rank), range(rank))
    if chosen.inside is not None and updates.size:
        updates, indices = without_dropped(op, target, updates, indices, chosen.inside)
    if op not in ("set", "add"):
        scattered = scatter_combining(op, target, updates, indices)
    else:
        scattered = (Scatter(op) if updates.dtype == x.dtype else add_to_halves)(target, updates, *indices)
    return chosen.paste(x, moved(scattered, front, chosen.axes))
