"""Reading by index, with NumPy's rules.

An index is taken in two stages. Its slices and Python ints cut out a *region*, whose place is fixed while tracing. Its
arrays then pick from the region at run time, each behind a bounds check, unless a *mode* says what to do with an index
that is out of range.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from wholestep._array import dtypes
from wholestep._array.arguments import as_axis, common_shape, with_size
from wholestep._array.array import Array, ArrayLike
from wholestep._array.conversion import constant_value, convert, value_of
from wholestep._array.creation import positions
from wholestep._array.elementwise import select
from wholestep._array.manipulation import moved
from wholestep._array.standins import is_pinned, is_stand_in
from wholestep._base.errors import ArgumentError, BoundsError, DTypeError, Error, ShapeError, TraceError
from wholestep._graph import build
from wholestep._graph.build import apply
from wholestep._graph.core import Shape, Value
from wholestep._graph.indexing import Check, Gather
from wholestep._graph.movement import SetSlice, Slice


class IndexTypeError(DTypeError, IndexError):
    """Something cannot be an index. As in NumPy, it is an IndexError."""


class IndexShapeError(ShapeError, IndexError):
    """An index does not fit the array's shape. As in NumPy, it is an IndexError."""


@dataclasses.dataclass(frozen=True)
class Selection:
    region: Slice
    view: Shape  # the region, less the axes of Python ints and with those of None
    axes: list[int]  # the axes of the view that arrays pick from
    indices: list[Value]  # for each of those: checked, not negative, and all of one shape
    place: int  # where the indices' axes go in the result
    inside: Value | None  # under the mode "fill", whether each pick was in range before it was clamped

    @property
    def shape(self) -> Shape:
        rest = [size for axis, size in enumerate(self.view) if axis not in self.axes]
        return (*rest[: self.place], *(self.indices[0].shape if self.indices else ()), *rest[self.place :])

    def spread(self, picks: Value) -> Value:
        """Something that is known of each pick, for each element of the result."""
        return build.spread(picks, self.shape, range(self.place, self.place + picks.ndim))

    def covers(self, x: Value) -> bool:
        return self.region.shape == x.shape and all(step == 1 for step in self.region.steps)

    def cut(self, x: Value) -> Value:
        return build.reshape(x if self.covers(x) else self.region(x), self.view)

    def paste(self, x: Value, view: Value) -> Value:
        part = build.reshape(view, self.region.shape)
        return part if self.covers(x) else SetSlice(self.region.starts, self.region.steps)(x, part)


def read(x: Array, key: Any) -> Array:
    """x[key]."""
    return read_selection(x, selection(x.shape, entries_of(key)))


def read_selection(x: Array, chosen: Selection) -> Array:
    view = chosen.cut(x._as(x.dtype))
    if not chosen.indices:
        return Array(view)
    picked = Gather()(moved(view, chosen.axes, range(len(chosen.axes))), *chosen.indices)
    rank = chosen.indices[0].ndim
    return Array(moved(picked, range(rank), range(chosen.place, chosen.place + rank)))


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


def entries_of(key: Any) -> list[Any]:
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


def is_mask(entry: Any) -> bool:
    return isinstance(entry, Value) and entry.dtype == dtypes.bool


def selection(shape: Shape, entries: list[Any], mode: str | None = None) -> Selection:
    """With the mode "clip" or "fill", an index that is out of range is clamped and raises no error."""
    used = sum(e.ndim if is_mask(e) else e is not None and e is not Ellipsis for e in entries)
    ellipses = sum(entry is Ellipsis for entry in entries)
    if used > len(shape):
        raise IndexShapeError(f"Indexing got {used} indices for an array of shape {shape}. Give {len(shape)} at most.")
    if ellipses > 1:
        raise IndexShapeError("Indexing takes one ellipsis (...) at most.")
    spans: list[range] = []  # one for each axis of the array
    view: list[int] = []
    picks: dict[int, Value] = {}  # by axis of the view
    in_range: list[Value] = []  # for each index that a mode has clamped
    pickers: list[tuple[int, int]] = []  # for each int or array: its place in the index, and in the view

    def keep(span: range) -> None:
        spans.append(span)
        view.append(len(span))

    for place, entry in enumerate(entries if ellipses else [*entries, Ellipsis]):
        axis = len(spans)
        if mode and isinstance(entry, int) and not -shape[axis] <= entry < shape[axis]:
            entry = value_of("Indexing", -shape[axis] - 1 if entry < 0 else shape[axis])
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
        elif not is_mask(entry):
            if mode == "fill" or (mode and shape[axis]):
                picks[len(view)], fits = _clamped(entry, shape[axis])
                in_range.append(fits)
            else:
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
    flags = [build.broadcast(fits, picked) for fits in in_range if mode == "fill"]
    inside = functools.reduce(functools.partial(apply, "and"), flags) if flags else None
    return Selection(region, tuple(view), list(picks), indices, pickers[0][1] if together else 0, inside)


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
    index = Check(-size if signed else 0, size, _out_of_range(axis, size))(_widened(index, size))
    index = build.cast(index, dtypes.position_dtype(size))
    return select(apply("lt", index, 0), apply("add", index, size), index) if signed else index


def _clamped(index: Value, size: int) -> tuple[Value, Value]:
    """The nearest indices that are in range, counted from the front, and whether each was in range already."""
    index = _widened(index, size)
    if index.dtype.kind == "i":
        index = select(apply("lt", index, 0), apply("add", index, size), index)
    fits = apply("and", apply("le", 0, index), apply("lt", index, size))
    return build.cast(apply("max", apply("min", index, max(size - 1, 0)), 0), dtypes.position_dtype(size)), fits


def _widened(index: Value, size: int) -> Value:
    """The indices in a dtype that also holds the size of their axis."""
    if index.dtype.itemsize < 4:
        index = build.cast(index, dtypes.int32)
    is_narrow = index.dtype.itemsize == 4 and dtypes.position_dtype(size) == dtypes.int64
    return build.cast(index, dtypes.int64) if is_narrow else index


def _out_of_range(axis: int, size: int) -> str:
    remedy = f"Use an index from {-size} to {size - 1}." if size else "That axis is empty."
    return f"Index {{value}} is out of range for axis {axis} of size {size}. {remedy}"
