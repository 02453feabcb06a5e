"""Checks of the arguments that many layers share. Each takes the name of the operation, for its error."""

import math
import numbers
from collections.abc import Collection, Sequence
from typing import Any, TypeAlias

import numpy as np

import wholestep as ws
from wholestep._array import dtypes
from wholestep._array.arguments import as_int
from wholestep._array.array import ArrayLike
from wholestep._base.errors import ArgumentError, DTypeError, ShapeError, TraceError
from wholestep._graph.core import DType
from wholestep._graph.scalar import is_float

Sizes: TypeAlias = int | Sequence[int]


def count(operation: str, name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise _unusable(operation, name, f"an integer of at least {least}", value)
    return int(value)


def sizes(operation: str, name: str, value: Any, rank: int, least: int = 1) -> tuple[int, ...]:
    """One count for each of `rank` axes, from one for all or a sequence."""
    values = tuple(value) if isinstance(value, list | tuple) else (value,) * rank
    if len(values) != rank:
        raise ArgumentError(f"{operation} needs {name} to be an integer or a sequence of {rank}, got {value!r}.")
    return tuple(count(operation, name, x, least) for x in values)


def number(operation: str, name: str, value: Any, low: float = 0.0, high: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not low <= float(value) <= high:
        bounds = f" from {low:g} to {high:g}" if high < math.inf else f" of at least {low:g}" if low > -math.inf else ""
        raise _unusable(operation, name, f"a number{bounds}", value)
    return float(value)


def factor(operation: str, name: str, value: Any) -> Any:
    """A number that may be traced. A bool in its place was meant for another parameter, such as PyTorch's `inplace`."""
    if isinstance(value, bool | np.bool_):
        raise _unusable(operation, name, "a number", value)
    return weak(value)


def weak(value: Any) -> Any:
    """An option that may be traced. A NumPy scalar, such as `1 / np.sqrt(width)`, must not bring its float64."""
    return value.item() if isinstance(value, np.generic) else value


def _unusable(operation: str, name: str, wanted: str, value: Any) -> Exception:
    if isinstance(value, ws.Array) and (value._weak or value._value.data is None):
        return TraceError(
            f"{operation} needs {name} while tracing, but it is a run-time value. "
            "If it is an argument of a compiled function, list it in jit's `static`."
        )
    return ArgumentError(f"{operation} needs {name} to be {wanted}, got {value!r}.")


def choice(operation: str, name: str, value: Any, allowed: Collection[Any]) -> None:
    if value not in tuple(allowed):
        raise ArgumentError(f"{operation} needs {name} to be one of {', '.join(map(repr, allowed))}, got {value!r}.")


def axis_of(operation: str, axis: int, x: ws.Array) -> int:
    if not -x.ndim <= (axis := as_int(operation, "axis", axis)) < x.ndim:
        raise ShapeError(f"{operation} works along axis {axis}, which shape {x.shape} lacks. Pass another as axis=.")
    return axis % x.ndim


def not_spatial(operation: str, rank: int, x: ws.Array) -> ShapeError:
    """The error for input that lacks the `rank` spatial axes of a convolution, a pooling or the like."""
    space = ("length", "height, width", "depth, height, width")[rank - 1]
    return ShapeError(f"{operation} takes input [batch, channels, {space}], or one example of it, got shape {x.shape}.")


def floating(x: ArrayLike) -> ws.Array:
    """The array, as float32 if it holds integers or booleans."""
    x = ws.asarray(x)
    return cast(x, x.dtype if is_float(x.dtype) else ws.float32)


def widened(x: ArrayLike) -> ws.Array:
    """The array, as float32 if it has half precision, in which squares and long sums overflow."""
    x = ws.asarray(x)
    return cast(x, ws.float32) if is_float(x.dtype) and x.dtype.itemsize < 4 else x


def working(x: ArrayLike) -> tuple[ws.Array, DType]:
    """The array as floats of at least 32 bits, to compute on, and the dtype to round the result to."""
    x = floating(x)
    return widened(x), x.dtype


def cast(x: ArrayLike, dtype: Any) -> ws.Array:
    return ws.astype(ws.asarray(x), dtype, copy=False)


def as_weights(operation: str, x: ArrayLike, weight: ws.Array) -> ws.Array:
    """Floating input in the dtype that a layer computes in: that of its weights, or float32 for half precision.

    Integers are refused: they are usually unscaled pixels.
    """
    x = ws.asarray(x)
    if not is_float(x.dtype):
        raise DTypeError(
            f"{operation} takes floating input, got {x.dtype.name} of shape {x.shape}. "
            f"Convert it with x.astype(ws.{weight.dtype.name}), and scale it if it holds pixels."
        )
    return cast(x, dtypes.working(weight.dtype))


def integers(operation: str, name: str, x: ArrayLike) -> ws.Array:
    x = ws.asarray(x)
    if x.dtype.kind not in "iu":
        raise DTypeError(f"{operation} takes integer {name}, got {x.dtype.name}. Convert them with .astype(ws.int32).")
    return x


def shaped(operation: str, name: str, x: ArrayLike, shape: tuple[int, ...], dtype: Any) -> ws.Array:
    """An argument that must have exactly this shape, in this dtype."""
    x = ws.asarray(x)
    if x.shape != shape:
        raise ShapeError(f"{operation} needs {name} of shape {shape}, got {x.shape}.")
    return cast(x, dtype)
