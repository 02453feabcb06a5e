"""Checks on the arguments that fix shapes: sizes, axes and counts. The primitives trust what passes here."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from wholestep._base.errors import DTypeError, ShapeError, TraceError
from wholestep._base.options import check_bools
from wholestep._graph.core import Shape

Axes: TypeAlias = int | Sequence[int] | None
ShapeLike: TypeAlias = int | Sequence[int]


# What PyTorch takes a boolean for, in the place where these functions take an axis.
_SWITCHES = {
    "std": "x.std(ddof=0) for PyTorch's x.std(False), and ddof=1 for True",
    "var": "x.var(ddof=0) for PyTorch's x.var(False), and ddof=1 for True",
}


class AxisError(ShapeError, IndexError):
    """An axis is out of range. As in NumPy, it is both a ValueError and an IndexError."""


def as_int(operation: str, name: str, number: Any) -> int:
    if name in ("axis", "axes") and isinstance(number, bool | np.bool_):
        raise DTypeError(
            f"{operation} needs an integer for `{name}`, got {number}. Pass the number of an axis, "
            f"and other options by name: {_SWITCHES.get(operation, 'keepdims=True, for example')}."
        )
    try:
        return operator.index(number)
    except TraceError:
        raise _not_fixed(operation, name) from None
    except TypeError:
        raise DTypeError(f"{operation} needs whole numbers for `{name}`, got {number!r}.") from None


def as_float(operation: str, name: str, number: Any) -> float:
    try:
        return float(number.__float__())
    except TraceError:
        raise _not_fixed(operation, name) from None
    except (AttributeError, TypeError):
        raise DTypeError(f"{operation} needs a number for `{name}`, got {number!r}.") from None


def as_ints(operation: str, name: str, numbers: Any) -> tuple[int, ...]:
    """One integer, or several."""
    several = isinstance(numbers, Iterable) and getattr(numbers, "ndim", 1) > 0
    return tuple(as_int(operation, name, number) for number in (numbers if several else (numbers,)))


def as_count(operation: str, name: str, number: Any) -> int:
    if (count := as_int(operation, name, number)) < 0:
        raise ShapeError(f"{operation} needs `{name}` to be 0 or more, got {count}.")
    return count


def check_copy(operation: str, copy: Any) -> None:
    """The standard's `copy` option is True, False or None."""
    if copy is not None:
        check_bools(operation, copy=copy)


def as_shape(operation: str, shape: Any) -> Shape:
    sizes = as_ints(operation, "shape", shape)
    if any(size < 0 for size in sizes):
        raise ShapeError(f"{operation} needs sizes of 0 or more, got the shape {sizes}.")
    return sizes


def as_axis(operation: str, axis: Any, shape: Shape, *, added: int = 0) -> int:
    """The axis counted from the front, among those of `shape` and `added` new ones."""
    number, ndim = as_int(operation, "axis", axis), len(shape) + added
    if not -ndim <= number < ndim:
        remedy = f"Use an axis from {-ndim} to {ndim - 1}." if ndim else "A scalar has no axes."
        raise AxisError(f"{operation} got axis {number} for an array of shape {shape}. {remedy}")
    return number % ndim


def as_axes(operation: str, axes: Any, shape: Shape, *, added: int = 0) -> tuple[int, ...]:
    """Distinct axes counted from the front, in the order given. None means all."""
    if axes is None:
        return tuple(range(len(shape)))
    found = tuple(as_axis(operation, axis, shape, added=added) for axis in as_ints(operation, "axis", axes))
    if len(set(found)) < len(found):
        raise ShapeError(f"{operation} got the axes {axes} for an array of shape {shape}. Name each axis only once.")
    return found


def common_shape(operation: str, *shapes: Shape) -> Shape:
    """The shape that all of `shapes` broadcast to."""
    distinct = set(shapes) - {()}
    if len(distinct) <= 1:
        return distinct.pop() if distinct else ()
    result = []
    for axis in range(-max(map(len, distinct)), 0):
        sizes = {shape[axis] for shape in distinct if len(shape) >= -axis} - {1}
        if len(sizes) > 1:
            raise ShapeError(
                f"{operation} cannot broadcast the shapes {' and '.join(map(str, shapes))}: axis {axis} has sizes "
                f"{' and '.join(map(str, sorted(sizes)))}. Counted from the last axis, sizes must be equal or 1; "
                "reshape, or add an axis with x[..., None]."
            )
        result.append(sizes.pop() if sizes else 1)
    return tuple(result)


def broadcasts_to(shape: Shape, target: Shape) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(old in (1, new) for old, new in pairs)


def with_size(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _not_fixed(operation: str, name: str) -> TraceError:
    return TraceError(
        f"{operation} needs `{name}` while tracing, since it shapes the program, but it is a run-time value. "
        "If it is an argument of a compiled function, list it in jit's `static`."
    )
