"""Changing shapes, reordering axes, and joining arrays."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

from wholestep._array.arguments import (
    Axes,
    ShapeLike,
    as_axes,
    as_axis,
    as_ints,
    as_shape,
    broadcasts_to,
    check_copy,
    common_shape,
    with_size,
)
from wholestep._array.array import Array, ArrayLike
from wholestep._array.conversion import promoted, value_of
from wholestep._base.errors import DTypeError, ShapeError
from wholestep._base.observing import unobserved_if_plain
from wholestep._graph import build
from wholestep._graph.core import Value
from wholestep._graph.movement import Concat, Slice


@unobserved_if_plain
def reshape(x: ArrayLike, /, shape: ShapeLike, *, copy: bool | None = None) -> Array:
    """The same elements, in row-major order, in another shape. One size may be -1, and is then inferred."""
    check_copy("reshape", copy)
    value, asked = value_of("reshape", x), as_ints("reshape", "shape", shape)
    known = math.prod(size for size in asked if size != -1)
    if asked.count(-1) > 1 or any(size < -1 for size in asked) or (-1 in asked and known == 0):
        raise ShapeError(
            f"reshape cannot infer the shape {asked} from {value.shape}. Use one -1 at most, beside sizes of 1 or more."
        )
    sizes = tuple(value.size // known if size == -1 else size for size in asked)
    if math.prod(sizes) != value.size:
        raise ShapeError(
            f"reshape cannot fit the {value.size} elements of shape {value.shape} into the shape {asked}. "
            "The sizes must multiply to the same number."
        )
    result = Array(build.reshape(value, sizes))
    return result.copy() if copy else result


def expand_dims(x: ArrayLike, /, axis: int | Sequence[int] = 0) -> Array:
    """x with a new axis of size 1 at each of the result's positions `axis`."""
    value, wanted = value_of("expand_dims", x), as_ints("expand_dims", "axis", axis)
    shape = list(value.shape)
    for position in sorted(as_axes("expand_dims", wanted, value.shape, added=len(wanted))):
        shape.insert(position, 1)
    return Array(build.reshape(value, shape))


def squeeze(x: ArrayLike, /, axis: int | Sequence[int]) -> Array:
    """x without the given axes, which must have size 1."""
    value = value_of("squeeze", x)
    axes = as_axes("squeeze", as_ints("squeeze", "axis", axis), value.shape)
    if any(value.shape[i] != 1 for i in axes):
        raise ShapeError(f"squeeze cannot drop axis {axis} of the shape {value.shape}. Only an axis of size 1 can go.")
    return Array(build.reshape(value, [size for i, size in enumerate(value.shape) if i not in axes]))


@unobserved_if_plain
def permute_dims(x: ArrayLike, /, axes: Sequence[int]) -> Array:
    """x with its axes reordered: axis i of the result is axis `axes[i]` of x."""
    value = value_of("permute_dims", x)
    order = as_axes("permute_dims", as_ints("permute_dims", "axes", axes), value.shape)
    if len(order) != value.ndim:
        raise ShapeError(
            f"permute_dims got the axes {axes} for an array of shape {value.shape}. "
            f"Name all {value.ndim} axes, or swap two with x.swapaxes."
        )
    return Array(build.transpose(value, order))


def moveaxis(x: ArrayLike, source: int | Sequence[int], destination: int | Sequence[int], /) -> Array:
    """x with some axes moved, and the others left in order."""
    value = value_of("moveaxis", x)
    sources, destinations = as_axes("moveaxis", source, value.shape), as_axes("moveaxis", destination, value.shape)
    if len(sources) != len(destinations):
        raise ShapeError(f"moveaxis needs one destination for each source, got {source} and {destination}.")
    return Array(moved(value, sources, destinations))


@unobserved_if_plain
def transpose(x: Array, axes: tuple[Any, ...]) -> Array:
    """`x.transpose(*axes)`, which is NumPy's: it takes the new order of all the axes, and reverses them by default."""
    order = axes[0] if len(axes) == 1 else axes or None
    if len(axes) == 2:  # PyTorch swaps these two
        first, second = (as_axis("transpose", axis, x.shape) for axis in axes)
        if (first, second, x.ndim) != (1, 0, 2):
            raise ShapeError(
                f"transpose{axes} does not swap two axes of the shape {x.shape}: it takes the new order of all the "
                f"axes. Write x.swapaxes{axes}."
            )
    return permute_dims(x, range(x.ndim)[::-1] if order is None else order)


def swap_axes(x: Array, first: int, second: int) -> Array:
    a, b = as_axis("swapaxes", first, x.shape), as_axis("swapaxes", second, x.shape)
    return permute_dims(x, [{a: b, b: a}.get(axis, axis) for axis in range(x.ndim)])


def matrix_transpose(x: ArrayLike, /) -> Array:
    """x with its last two axes swapped."""
    value = value_of("matrix_transpose", x)
    if value.ndim < 2:
        raise ShapeError(f"matrix_transpose needs two axes or more, got the shape {value.shape}. Add one with x[None].")
    return Array(moved(value, [value.ndim - 1], [value.ndim - 2]))


def broadcast_to(x: ArrayLike, /, shape: ShapeLike) -> Array:
    """x repeated along its axes of size 1, and along new ones in front."""
    value, sizes = value_of("broadcast_to", x), as_shape("broadcast_to", shape)
    if not broadcasts_to(value.shape, sizes):
        raise ShapeError(
            f"broadcast_to cannot take the shape {value.shape} to {sizes}. "
            "Counted from the last axis, each size must be 1 or the one asked for."
        )
    return Array(build.broadcast(value, sizes))


def broadcast_arrays(*arrays: ArrayLike) -> list[Array]:
    """The arrays, broadcast to one shape."""
    values = [value_of("broadcast_arrays", x) for x in arrays]
    shape = common_shape("broadcast_arrays", *(value.shape for value in values))
    return [Array(build.broadcast(value, shape)) for value in values]


def concat(arrays: Sequence[ArrayLike] | Array, /, *, axis: int | None = 0) -> Array:
    """The arrays joined along an axis that they have. With None, they are flattened first."""
    values = _parts("concat", arrays)
    if axis is None:
        values, axis = [build.reshape(value, [value.size]) for value in values], 0
    axis = as_axis("concat", axis, values[0].shape)
    if len({(value.ndim, with_size(value.shape, axis, 0)) for value in values}) > 1:
        raise ShapeError(
            f"concat got the shapes {[x.shape for x in values]}. They must agree except along axis {axis}."
        )
    return Array(joined(values, axis))


def stack(arrays: Sequence[ArrayLike] | Array, /, *, axis: int = 0) -> Array:
    """Arrays of one shape, joined along a new axis."""
    values = _parts("stack", arrays)
    shape = values[0].shape
    if any(value.shape != shape for value in values):
        raise ShapeError(f"stack needs one shape, got {[x.shape for x in values]}. Pad them, or join them with concat.")
    axis = as_axis("stack", axis, shape, added=1)
    return Array(joined([build.reshape(value, (*shape[:axis], 1, *shape[axis:])) for value in values], axis))


@unobserved_if_plain
def unstack(x: ArrayLike, /, *, axis: int = 0) -> tuple[Array, ...]:
    """The slices of x along an axis, each without that axis."""
    value = value_of("unstack", x)
    axis = as_axis("unstack", axis, value.shape)
    rest = value.shape[:axis] + value.shape[axis + 1 :]
    return tuple(Array(build.reshape(sliced(value, axis, i, 1), rest)) for i in range(value.shape[axis]))


def split(x: ArrayLike, indices_or_sections: int | Sequence[int], /, axis: int = 0) -> list[Array]:
    """x cut along an axis: into so many equal parts, or before each of the positions in a list.

    Raises `ShapeError` if the parts cannot be equal. PyTorch's `split` differs: it takes the sizes of the parts.

    >>> [part.tolist() for part in ws.split(ws.arange(4), 2)], [part.tolist() for part in ws.split(ws.arange(4), [1])]
    ([[0, 1], [2, 3]], [[0], [1, 2, 3]])
    """
    value, cuts = value_of("split", x), as_ints("split", "indices_or_sections", indices_or_sections)
    axis = as_axis("split", axis, value.shape)
    size = value.shape[axis]
    if not isinstance(indices_or_sections, Iterable) or getattr(indices_or_sections, "ndim", 1) == 0:
        (count,) = cuts
        if count < 1 or size % count:
            raise ShapeError(
                f"split cannot cut axis {axis} of the shape {value.shape} into {count} equal parts. Give a number of "
                "parts that divides its size, or a list of the positions to cut at."
            )
        cuts = tuple(size // count * part for part in range(1, count))
    spans = [range(size)[start:stop] for start, stop in itertools.pairwise([0, *cuts, size])]
    return [Array(sliced(value, axis, span.start, len(span))) for span in spans]


def flip(x: ArrayLike, /, *, axis: Axes = None) -> Array:
    """x reversed along some axes, or all."""
    value = value_of("flip", x)
    for one in as_axes("flip", axis, value.shape):
        value = flipped(value, one)
    return Array(value)


def moved(x: Value, sources: Sequence[int], destinations: Sequence[int]) -> Value:
    order = [axis for axis in range(x.ndim) if axis not in sources]
    for destination, source in sorted(zip(destinations, sources, strict=True)):
        order.insert(destination, source)
    return build.transpose(x, order)


def sliced(x: Value, axis: int, start: int, count: int, step: int = 1) -> Value:
    if count == x.shape[axis] and (step == 1 or count <= 1):
        return x
    starts, steps = with_size((0,) * x.ndim, axis, start if count else 0), with_size((1,) * x.ndim, axis, step)
    return Slice(starts, steps, with_size(x.shape, axis, count))(x)


def flipped(x: Value, axis: int) -> Value:
    return sliced(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def joined(parts: Sequence[Value], axis: int) -> Value:
    filled = [part for part in parts if part.shape[axis]] or [parts[0]]
    return filled[0] if len(filled) == 1 else Concat(axis)(*filled)


def _parts(operation: str, arrays: Sequence[ArrayLike] | Array) -> list[Value]:
    if not isinstance(arrays, Iterable):
        raise DTypeError(f"{operation} needs a list of arrays, got {arrays!r:.60}.")
    if not (parts := list(arrays)):
        raise ShapeError(f"{operation} needs at least one array, got none.")
    return promoted(operation, parts)
