"""Norms. Each has slope 0 at 0, and none overflows or underflows on the way to a result that its dtype holds."""

import math
from typing import Literal, TypeAlias

from wholestep._array.arguments import Axes, as_axes, as_float
from wholestep._array.arithmetic import sqrt
from wholestep._array.array import Array, ArrayLike
from wholestep._array.comparison import isfinite, where
from wholestep._array.conversion import convert
from wholestep._array.manipulation import expand_dims, moveaxis
from wholestep._base.errors import ArgumentError, ShapeError
from wholestep._base.options import as_bool
from wholestep._graph.core import StopGradient
from wholestep._graph.partials import squaring_scale
from wholestep.linalg._factorisations import svdvals
from wholestep.linalg._operands import floating_matrices, narrowed, widened

MatrixOrder: TypeAlias = float | Literal["fro", "nuc"]


def vector_norm(x: ArrayLike, /, *, axis: Axes = None, keepdims: bool = False, ord: float = 2) -> Array:
    """`sum(abs(x) ** ord) ** (1 / ord)` along some axes, or all.

    An `ord` of `ws.inf` or `-ws.inf` gives the greatest or least magnitude, and 0 counts the nonzero elements.

    >>> ws.linalg.vector_norm([[3.0, 4.0], [0.0, 0.0]], axis=1).tolist()
    [5.0, 0.0]
    """
    name = "linalg.vector_norm"
    (array, dtype), order = widened(convert(name, x)), as_float(name, "ord", ord)
    axes, keepdims = as_axes(name, axis, array.shape), as_bool(name, "keepdims", keepdims)
    if order in (0, 1, math.inf, -math.inf) or not array.size:
        result = unscaled_norm(array, order, axes)
    else:
        # The magnitude whose power is the greatest comes near 1. A power of two does that without rounding.
        fixed = abs(Array(StopGradient()(array._value)))
        size = (fixed.max if order > 0 else fixed.min)(axis=axes, keepdims=True)
        if order == 2:
            scale = Array(squaring_scale(size._value))
            result = unscaled_norm(array * scale, order, axes) / scale
        else:
            size = where(isfinite(size) & (size != 0), size, 1)
            result = unscaled_norm(array / size, order, axes) * size
    return narrowed(result if keepdims else result.squeeze(axes), dtype)


def unscaled_norm(x: Array, order: float, axes: tuple[int, ...]) -> Array:
    """`vector_norm` with `keepdims`, in one pass, for floats whose powers are in range."""
    if order == 0:
        return (x != 0).astype(x.dtype).sum(axis=axes, keepdims=True)
    if order == 1 or (math.isinf(order) and not x.size):
        total = abs(x).sum(axis=axes, keepdims=True)
        return total + math.inf if order < 0 else total
    if math.isinf(order):
        return (abs(x).max if order > 0 else abs(x).min)(axis=axes, keepdims=True)
    total = (x * x if order == 2 else abs(x) ** order).sum(axis=axes, keepdims=True)
    root = sqrt(total) if order == 2 else total ** (1 / order)
    return where(root == 0, 0, root)  # The choice keeps the root's infinite slope out of the gradient.


def matrix_norm(x: ArrayLike, /, *, keepdims: bool = False, ord: MatrixOrder = "fro") -> Array:
    """A norm of each matrix.

    `ord` is "fro" for the root of the sum of squares, or "nuc" for the sum of the singular values. 1, 2 and `ws.inf`
    give the greatest column sum of magnitudes, singular value and row sum, and their negatives give the least. Any
    other raises `ArgumentError`.

    >>> ws.linalg.matrix_norm([[1.0, -2.0], [3.0, 4.0]], ord=1).item()
    6.0
    """
    name = "linalg.matrix_norm"
    a, dtype = floating_matrices(name, x)
    order = ord if isinstance(ord, str) else as_float(name, "ord", ord)
    if order == "fro":
        result = vector_norm(a, axis=(-2, -1))
    elif order == "nuc":
        result = svdvals(a).sum(axis=-1)
    elif isinstance(order, float) and abs(order) in (1, 2, math.inf):
        sizes = svdvals(a) if abs(order) == 2 else abs(a).sum(axis=-2 if abs(order) == 1 else -1)
        result = vector_norm(sizes, axis=-1, ord=math.copysign(math.inf, order))
    else:
        raise ArgumentError(
            f'{name} needs ord="fro", "nuc", 1, 2, ws.inf or the negative of one of those, got {ord!r}.'
        )
    return narrowed(result[..., None, None] if as_bool(name, "keepdims", keepdims) else result, dtype)


def norm(x: ArrayLike, /, ord: MatrixOrder | None = None, axis: Axes = None, keepdims: bool = False) -> Array:
    """NumPy's `norm`: `vector_norm` along one axis, and `matrix_norm` along two.

    With no `ord`, it is the root of the sum of squares along any axes. Otherwise more than two raise `ShapeError`.

    >>> ws.linalg.norm([3.0, 4.0]).item()
    5.0
    """
    array = convert("linalg.norm", x)
    axes = as_axes("linalg.norm", axis, array.shape)
    if ord is None or len(axes) == 1:
        order = 2 if ord is None else as_float("linalg.norm of a vector", "ord", ord)
        return vector_norm(array, axis=axes, keepdims=keepdims, ord=order)
    if len(axes) != 2:
        raise ShapeError(
            f"linalg.norm with ord={ord!r} needs one axis or two, got the axes {axes} of the shape {array.shape}. "
            "Name them with axis=, or use ws.linalg.vector_norm."
        )
    result = matrix_norm(moveaxis(array, axes, (-2, -1)), ord=ord)
    return expand_dims(result, axes) if as_bool("linalg.norm", "keepdims", keepdims) else result
