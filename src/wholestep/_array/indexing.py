"""Reading and updating by index, with NumPy's rules.

An index is taken in two stages. Its slices and Python ints cut out a *region*, whose place is fixed while tracing. Its
arrays then pick from the region at run time, each behind a bounds check.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from wholestep._array import dtypes
from wholestep._array.arguments import as_axis, broadcasts_to, common_shape, with_size
from wholestep._array.array import Array, ArrayLike
from wholestep._array.conversion import common_dtype, constant_value, convert, operand, value_of
from wholestep._array.creation import positions
from wholestep._array.elementwise import select
from wholestep._array.manipulation import moved
from wholestep._array.standins import is_pinned, is_stand_in
from wholestep._base.errors import ArgumentError, BoundsError, DTypeError, Error, ShapeError, TraceError
from wholestep._graph import build
from wholestep._graph.build import apply
from wholestep._graph.core import Shape, Value
from wholestep._graph.indexing import Check, Gather, Scatter, last_occurrences
from wholestep._graph.movement import SetSlice, Slice


class IndexTypeError(DTypeError, IndexError):
    """Something cannot be an index. As in NumPy, it is an IndexError."""


class IndexShapeError(ShapeError, IndexError):
    """An index does not fit the array's shape. As in NumPy, it is an IndexError."""


@dataclasses.dataclass(frozen=True)
class _Selection:
    region: Slice
    view: Shape  # the region, less the axes of Python ints and with those of None
    axes: list[int]  # the axes of the view that arrays pick from
    indices: list[Value]  # for each of those: checked, not negative, and all of one shape
    place: int  # where the indices' axes go in the result

    @property
    def shape(self) -> Shape:
        rest = [size for axis, size in enumerate(self.view) if axis not in self.axes]
        return (*rest[: self.place], *(self.indices[0].shape if self.indices else ()), *rest[self.place :])

    def covers(self, x: Value) -> bool:
        return self.region.shape == x.shape and all(step == 1 for step in self.region.steps)

    def cut(self, x: Value) -> Value:
        return build.reshape(x if self.covers(x) else self.region(x), self.view)

    def paste(self, x: Value, view: Value) -> Value:
        part = build.reshape(view, self.region.shape)
        return part if self.covers(x) else SetSlice(self.region.starts, self.region.steps)(x, part)


def read(x: Array, key: Any) -> Array:
    """x[key]."""
    chosen = _selection(x.shape, _entries(key))
    view = chosen.cut(x._as(x.dtype))
    if not chosen.indices:
        return Array(view)
    picked = Gather()(moved(view, chosen.axes, range(len(chosen.axes))), *chosen.indices)
    rank = chosen.indices[0].ndim
    return Array(moved(picked, range(rank), range(chosen.place, chosen.place + rank)))


@dataclasses.dataclass(frozen=True)
class At:
    """`x.at`, which waits for an index."""

    _array: Array

    def __getitem__(self, key: Any) -> "Update":
        return Update(self._array, key)


@dataclasses.dataclass(frozen=True)
class Update:
    """`x.at[index]`. The values broadcast to the shape of `x[index]`, and take the dtype of x."""

    _array: Array
    _key: Any

    def set(self, values: ArrayLike) -> Array:
        """A copy of x with the values at the index. Where an index repeats, the last value wins."""
        return self._apply("set", values)

    def add(self, values: ArrayLike) -> Array:
        """A copy of x with the values added at the index. Where an index repeats, every value is added."""
        return self._apply("add", values)

    def _apply(self, mode: str, values: ArrayLike) -> Array:
        operation, dtype = f"at[].{mode}", self._array.dtype
        given = operand(operation, values)
        if mode == "add" and dtype == dtypes.bool:
            raise DTypeError("at[].add got bool, but needs numbers. Use at[].set, or cast with astype.")
        if dtypes.kind(dtype) != "f" and dtypes.kind(common_dtype(operation, [given])) == "f":
            raise DTypeError(f"{operation} would cut floats down to {dtype}. Cast the array or the values with astype.")
        working = dtypes.working(dtype) if mode == "add" else dtype
        return Array(_updated(mode, self._array._as(dtype), _entries(self._key), value_of(operation, given, working)))


def take(x: ArrayLike, indices: ArrayLike, /, *, axis: int | None = None) -> Array:
    """The slices of x at `indices` along an axis, which only a vector may leave out."""
    array = convert("take", x)
    if axis is None and array.ndim != 1:
        raise ArgumentError(f"take needs `axis` for an array of shape {array.shape}.")
    axis = as_axis("take", 0 if axis is None else axis, array.shape)
    return read(array, (*(slice(None),) * axis, Array(_integers("take", indices))))


def take_along_axis(x: ArrayLike, indices: ArrayLike, /, *, axis: int = -1) -> Array:
    """One element of x for each index, from its own row along an axis. The other axes broadcast."""
    value, index = value_of("take_along_axis", x), _integers("take_along_axis", indices)
    axis = as_axis("take_along_axis", axis, value.shape)
    pairs = zip(with_size(value.shape, axis, 1), index.shape, strict=False)
    if index.ndim != value.ndim or any(a != b and 1 not in (a, b) for a, b in pairs):
        raise IndexShapeError(
            f"take_along_axis got indices of shape {index.shape} for an array of shape {value.shape}. They need the "
            f"same number of axes, and must broadcast except along axis {axis}; add an axis with indices[..., None]."
        )
    return Array(gather_along(value, _checked(index, axis, value.shape[axis]), axis))


def gather_along(x: Value, index: Value, axis: int) -> Value:
    """`take_along_axis` for indices that are known to be in range."""
    shape = common_shape("take_along_axis", with_size(x.shape, axis, 1), index.shape)
    x = build.broadcast(x, with_size(shape, axis, x.shape[axis]))
    return Gather()(x, *(build.broadcast(index, shape) if i == axis else positions(shape, i) for i in range(x.ndim)))


def _updated(mode: str, x: Value, entries: list[Any], updates: Value) -> Value:
    if len(entries) == 1 and _is_mask(mask := entries[0]) and mask.shape == x.shape[: mask.ndim]:
        rest = x.shape[mask.ndim :]
        if broadcasts_to(updates.shape, rest):  # the number of places does not matter, so the mask may be traced
            mask = build.broadcast(build.reshape(mask, mask.shape + (1,) * len(rest)), x.shape)
            updates = build.broadcast(updates, x.shape)
            return select(mask, updates if mode == "set" else _sum(x, updates), x)
    chosen = _selection(x.shape, entries)
    shape = chosen.shape
    if not broadcasts_to(updates.shape, (1,) * (updates.ndim - len(shape)) + shape):
        raise ShapeError(
            f"at[].{mode} cannot broadcast values of shape {updates.shape} to the shape {shape}, "
            f"which the index selects from an array of shape {x.shape}."
        )
    updates = build.broadcast(build.reshape(updates, updates.shape[max(updates.ndim - len(shape), 0) :]), shape)
    if not chosen.indices:
        return chosen.paste(x, updates if mode == "set" else _sum(chosen.cut(x), updates))
    rank, front = chosen.indices[0].ndim, range(len(chosen.axes))
    updates = moved(updates, range(chosen.place, chosen.place + rank), range(rank))
    scatter = Scatter(mode) if updates.dtype == x.dtype else _add_to_halves
    scattered = scatter(moved(chosen.cut(x), chosen.axes, front), updates, *chosen.indices)
    return chosen.paste(x, moved(scattered, front, chosen.axes))


def _sum(x: Value, updates: Value) -> Value:
    """The sum in the dtype of the updates, which may be wider than that of x, rounded to the dtype of x."""
    return build.cast(apply("add", build.cast(x, updates.dtype), updates), x.dtype)


def _add_to_halves(x: Value, updates: Value, *indices: Value) -> Value:
    """A scatter of float32 updates that rounds each total once. If they are few, only their places are widened."""
    if 2 * updates.size >= x.size or not updates.size:
        return build.cast(Scatter("add")(build.cast(x, updates.dtype), updates, *indices), x.dtype)
    old = build.cast(Gather()(x, *indices), updates.dtype)
    rows, last = build.reshape(old, (indices[0].size, *x.shape[len(indices) :])), last_occurrences(indices, x.shape)
    totals = Gather()(Scatter("add")(rows, updates, last), last)
    return Scatter("set")(x, build.cast(totals, x.dtype), *indices)


def _entries(key: Any) -> list[Any]:
    """Each part of an index as None, Ellipsis, a slice, an int, or a Value of integers or booleans."""
    entries: list[Any] = []
    for entry in key if isinstance(key, tuple) else (key,):
        if entry is None or entry is Ellipsis or isinstance(entry, slice):
            entries.append(entry)
        elif isinstance(entry, bool):
            entries.append(constant_value(np.asarray(entry)))
        elif is_stand_in(entry) and not is_pinned(entry) and isinstance(entry, int | np.integer):
            entries.append(_integers("Indexing", entry))  # it differs between calls
        elif not isinstance(entry, Array | np.ndarray) and hasattr(entry, "__index__"):
            entries.append(entry.__index__())
        else:
            entries.append(_integers("Indexing", entry, masks=True))
    return entries


def _integers(operation: str, index: Any, *, masks: bool = False) -> Value:
    try:
        value = value_of(operation, index)
    except DTypeError:
        raise IndexTypeError(f"{operation} cannot use {index!r:.60} as an index. Use integers.") from None
    if value.size == 0 and isinstance(index, Sequence):
        return value_of(operation, index, dtypes.int32)
    if value.dtype.kind not in ("biu" if masks else "iu"):
        raise IndexTypeError(f"{operation} needs integer indices, got {value.dtype}. Cast with astype(ws.int32).")
    return value


def _is_mask(entry: Any) -> bool:
    return isinstance(entry, Value) and entry.dtype == dtypes.bool


def _selection(shape: Shape, entries: list[Any]) -> _Selection:
    used = sum(e.ndim if _is_mask(e) else e is not None and e is not Ellipsis for e in entries)
    ellipses = sum(entry is Ellipsis for entry in entries)
    if used > len(shape):
        raise IndexShapeError(f"Indexing got {used} indices for an array of shape {shape}. Give {len(shape)} at most.")
    if ellipses > 1:
        raise IndexShapeError("Indexing takes one ellipsis (...) at most.")
    spans: list[range] = []  # one for each axis of the array
    view: list[int] = []
    picks: dict[int, Value] = {}  # by axis of the view
    pickers: list[tuple[int, int]] = []  # for each int or array: its place in the index, and in the view

    def keep(span: range) -> None:
        spans.append(span)
        view.append(len(span))

    for place, entry in enumerate(entries if ellipses else [*entries, Ellipsis]):
        axis = len(spans)
        if isinstance(entry, int | Value):
            pickers.append((place, len(view)))
        if entry is None:
            view.append(1)
        elif entry is Ellipsis:
            for size in shape[axis : axis + len(shape) - used]:
                keep(range(size))
        elif isinstance(entry, slice):
            keep(_span(entry, shape[axis]))
        elif isinstance(entry, int):
            if not -shape[axis] <= entry < shape[axis]:
                raise BoundsError(_out_of_range(axis, shape[axis]).replace("{value}", str(entry)))
            spans.append(range(entry % shape[axis], entry % shape[axis] + 1))
        elif not _is_mask(entry):
            picks[len(view)] = _checked(entry, axis, shape[axis])
            keep(range(shape[axis]))
        elif entry.ndim == 0:
            picks[len(view)] = _true_places(entry, shape, axis)[0]
            view.append(1)
        else:
            for index, size in zip(_true_places(entry, shape, axis), entry.shape, strict=True):
                picks[len(view)] = index
                keep(range(size))

    try:
        picked = common_shape("Indexing", *(index.shape for index in picks.values()))
    except ShapeError as error:
        raise IndexShapeError(str(error)) from None
    # NumPy's rule: the picked axes stay where they were if the ints and arrays are side by side, and else go first.
    together = bool(picks) and pickers[-1][0] - pickers[0][0] == len(pickers) - 1
    starts = tuple(span.start if span else 0 for span in spans)
    steps = tuple(span.step if len(span) > 1 else 1 for span in spans)
    indices = [build.broadcast(index, picked) for index in picks.values()]
    region = Slice(starts, steps, tuple(map(len, spans)))
    return _Selection(region, tuple(view), list(picks), indices, pickers[0][1] if together else 0)


def _span(entry: slice, size: int) -> range:
    try:
        return range(size)[entry]
    except TraceError:
        raise TraceError(
            "A slice needs its limits while tracing, since they fix its length, but one is a run-time value. "
            "Write x[start + ws.arange(length)], or list the argument in jit's `static`."
        ) from None
    except (TypeError, ValueError) as error:
        kind: type[Error] = ArgumentError if isinstance(error, ValueError) else IndexTypeError
        raise kind(f"Indexing cannot use {entry}. A slice takes integers or None, and a step other than 0.") from None


def _true_places(mask: Value, shape: Shape, axis: int) -> list[Value]:
    if any(size not in (0, whole) for size, whole in zip(mask.shape, shape[axis:], strict=False)):
        raise IndexShapeError(f"Indexing got a mask of shape {mask.shape} at axis {axis} of the shape {shape}.")
    if mask.data is None:
        raise TraceError(
            f"Indexing by a traced mask ({mask.type}) would give a shape that depends on its values. "
            "Keep the shape with ws.where(mask, x, 0), or index outside jit."
        )
    dtype = dtypes.position_dtype(mask.size)
    return [constant_value(places.astype(dtype)) for places in np.nonzero(np.atleast_1d(mask.host()))]


def _checked(index: Value, axis: int, size: int) -> Value:
    """The indices counted from the front. Using the result makes the program check them."""
    if size == 0 and index.size:
        raise BoundsError(f"Every index is out of range for axis {axis}, which has size 0.")
    signed = index.dtype.kind == "i"
    if index.dtype.itemsize < 4:
        index = build.cast(index, dtypes.int32)
    if index.dtype.itemsize == 4 and dtypes.position_dtype(size) == dtypes.int64:
        index = build.cast(index, dtypes.int64)
    index = Check(-size if signed else 0, size, _out_of_range(axis, size))(index)
    index = build.cast(index, dtypes.position_dtype(size))
    return select(apply("lt", index, 0), apply("add", index, size), index) if signed else index


def _out_of_range(axis: int, size: int) -> str:
    remedy = f"Use an index from {-size} to {size - 1}." if size else "That axis is empty."
    return f"Index {{value}} is out of range for axis {axis} of size {size}. {remedy}"
