"""How arguments become graph values: conversion from Python and NumPy, and the promotion of dtypes."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, TypeGuard

import numpy as np

from wholestep._array import dlpack, dtypes, standins
from wholestep._array.array import Array, Number
from wholestep._array.standins import Readable, as_input, derive, is_stand_in, peek, plain
from wholestep._base import memory
from wholestep._base.errors import ArgumentError, DTypeError, ShapeError
from wholestep._graph import build
from wholestep._graph.core import DType, Host, Value, tape
from wholestep._graph.movement import Concat
from wholestep._graph.scalar import Cast, Literal

_RANK = {"b": 0, "i": 1, "u": 1, "f": 2}


class RangeError(ArgumentError, OverflowError):
    """A Python number does not fit a dtype. As in NumPy, it is an OverflowError."""


def is_number(x: Any) -> TypeGuard[Number]:
    """Whether x is a Python number. NumPy's float64 is a subclass of float, but has a dtype of its own."""
    return isinstance(x, int | float) and not isinstance(x, np.generic)


def convert(operation: str, x: Any) -> Array:
    """`as_array`, with errors that name the operation."""
    if isinstance(x, Array):
        return x
    if not is_number(x):
        return Array(from_data(operation, x, None))
    if isinstance(x, bool):
        return Array(literal(operation, x, dtypes.bool))
    if isinstance(x, float):
        return Array(literal(operation, x, dtypes.float64), True, exact=x)
    return Array(_integer(operation, x), True, exact=x)


def exact(x: Any) -> Any:
    """The Python number that an array was made from, or else `x` itself."""
    return x._exact if isinstance(x, Array) and x._exact is not None else x


def exact_int(x: Any) -> Any:
    """As `exact`, but only for an int, whose range may matter to the caller."""
    return number if isinstance(number := exact(x), int) else x


def operand(operation: str, x: Any) -> Array | Number:
    """An Array, or a Python number that is still free to take any dtype."""
    return x if isinstance(x, Array) or is_number(x) else convert(operation, x)


def value_of(operation: str, x: Any, dtype: DType | None = None) -> Value:
    """Any argument as a value of `dtype`, or of its own."""
    if isinstance(x, Array):
        if dtype is None or not isinstance(x._exact, int) or dtype == x.dtype:
            return x._as(x.dtype if dtype is None else dtype)
        x = x._exact  # a cast would wrap round where the number does not fit
    if is_number(x):
        if dtype is None and not isinstance(x, bool | float):
            return _integer(operation, x)
        return literal(operation, x, common_dtype(operation, [x]) if dtype is None else dtype)
    return from_data(operation, x, dtype)


def promoted(operation: str, arguments: Sequence[Any]) -> list[Value]:
    """The arguments as values of their common dtype."""
    operands = [operand(operation, x) for x in arguments]
    dtype = common_dtype(operation, operands)
    return [value_of(operation, x, dtype) for x in operands]


def literal(operation: str, number: Number, dtype: DType) -> Value:
    """A Python number as a scalar of `dtype`. A stand-in for one becomes an input of the graph."""
    try:
        if is_stand_in(number) and tape.tracing:
            given = dtypes.float64 if dtypes.kind(dtype) == "f" else dtype  # NumPy would warn of an overflow
            return build.cast(as_input(derive(functools.partial(np.array, dtype=given), number)), dtype)
        number = plain(number)
        constant = Literal.of(bool(number) if dtype.kind == "b" else number, dtype)
    except (OverflowError, ValueError, TypeError):
        raise range_error(operation, peek(number), dtype) from None
    recorder = standins.current.recorder
    if tape.tracing and not (recorder and recorder.varies(constant)):
        return constant()
    return constant_value(constant.evaluate())


def range_error(operation: str, number: Any, dtype: DType) -> RangeError:
    return RangeError(
        f"{operation} cannot hold the number {number} in {dtype}. Use a dtype that can, with `dtype=` or astype."
    )


def _integer(operation: str, number: int) -> Value:
    """A Python int, in the dtype that its size calls for."""
    if is_stand_in(number) and tape.tracing:
        value = as_input(derive(_integer_array, number))
        value.dtype = _integer_dtype(peek(number), peek(number))
        return value
    number = plain(number)
    return literal(operation, number, _integer_dtype(number, number))


def _integer_array(number: int) -> Host:
    """No dtype holds 10**30, but that may be only a step toward a float. `jit` refuses it if a graph needs it."""
    dtype = _integer_dtype(number, number)
    return np.array(number, dtype if dtypes.holds(dtype, number) else object)


def constant_value(host: Host) -> Value:
    """A value that takes over `host`, which nothing else may write."""
    return Value(host.shape, host.dtype, host)


def from_data(operation: str, data: Any, dtype: DType | None) -> Value:
    """A copy of a NumPy array, a buffer, or nested sequences of numbers and arrays."""
    if isinstance(data, list | tuple | range):
        return _from_sequence(operation, data, dtype)
    if data is None or isinstance(data, str | dict | set):
        raise DTypeError(f"{operation} needs an array or a number, got {data!r:.60}.")
    if is_stand_in(data) and tape.tracing and not standins.is_pinned(data):
        return _borrowed(operation, data, dtype)
    if not isinstance(data, np.ndarray) and str(getattr(data, "dtype", "")) == "torch.bfloat16":
        data = dlpack.imported(data)  # PyTorch does not convert this dtype for NumPy.
    host = np.asarray(memoryview(data) if isinstance(data, bytes) else data)  # NumPy reads bytes as one string
    if host.dtype.kind == "O" and not isinstance(data, np.ndarray):
        raise DTypeError(f"{operation} needs an array or a number, got a {type(data).__name__}.")
    own = dtypes.as_dtype(operation, host.dtype)
    if dtype is None or dtype == own:
        return constant_value(memory.copy(host))
    with np.errstate(all="ignore"):
        return constant_value(np.asarray(Cast(dtype).evaluate(host), order="C"))


def _borrowed(operation: str, data: Any, dtype: DType | None) -> Value:
    """A stand-in for a NumPy array or scalar, as an input of the graph. Each call reads it where it lies."""
    own = dtypes.as_dtype(operation, data.dtype)
    value = as_input(derive(np.asarray, data), Readable(data, memory.copy(np.asarray(peek(data)))))
    value.dtype = own
    return build.cast(value, own if dtype is None else dtype)


def common_dtype(operation: str, operands: Sequence[Array | Number | DType]) -> DType:
    """The dtype that operands promote to. Weak ones count only where they are of a higher kind than all the rest."""
    strong: DType | None = None
    weak = dtypes.bool
    for x in operands:
        if (isinstance(x, Array) and not x._weak) or isinstance(x, np.dtype):
            dtype = x._value.dtype if isinstance(x, Array) else x
            strong = dtype if strong is None or strong is dtype else _join(operation, strong, dtype)
        elif isinstance(x, Array):
            weak = _join(operation, weak, x.dtype)
        elif not isinstance(x, bool):
            weak = _join(operation, weak, dtypes.float32 if isinstance(x, float) else dtypes.int32)
    return weak if strong is None or _RANK[dtypes.kind(weak)] > _RANK[dtypes.kind(strong)] else strong


def result_type(*arrays_and_dtypes: Any) -> DType:
    """The dtype that arrays, dtypes and Python numbers promote to."""
    if not arrays_and_dtypes:
        raise ArgumentError("result_type needs at least one array or dtype.")
    operands = [
        x if isinstance(x, Array) or is_number(x) else dtypes.dtype_of("result_type", x) for x in arrays_and_dtypes
    ]
    return common_dtype("result_type", operands)


def _join(operation: str, a: DType, b: DType) -> DType:
    if (joined := dtypes.join(a, b)) is None:
        raise DTypeError(
            f"{operation} cannot mix {a} and {b}, since no integer dtype holds both. Cast one with astype."
        )
    return joined


def _integer_dtype(least: int, greatest: int) -> DType:
    """The dtype for Python ints: the default, unless they need more bits."""
    for dtype in (dtypes.int32, dtypes.int64):
        if dtypes.holds(dtype, least) and dtypes.holds(dtype, greatest):
            return dtype
    return dtypes.uint64 if least >= 0 else dtypes.int64


def _from_sequence(operation: str, data: Sequence[Any], dtype: DType | None) -> Value:
    # One leaf of each type and dtype is enough to settle the dtype.
    samples = {(type(leaf), getattr(leaf, "dtype", None), getattr(leaf, "_weak", None)): leaf for leaf in _leaves(data)}
    operands = [operand(operation, leaf) for leaf in samples.values()]
    if dtype is None:
        dtype = common_dtype(operation, operands) if operands else dtypes.float32
        if dtype == dtypes.int32 and all(map(is_number, operands)):
            dtype = _integer_dtype(min(_leaves(data)), max(_leaves(data)))
    if any(isinstance(leaf, Array) or is_stand_in(leaf) for leaf in samples.values()):
        rows = [value_of(operation, row, dtype) for row in data]
        if len({row.shape for row in rows}) == 1:
            return Concat(0)(*(build.reshape(row, (1, *row.shape)) for row in rows))
    else:
        try:
            with np.errstate(all="ignore"):
                return constant_value(np.array(data, dtype))
        except OverflowError as error:
            raise RangeError(f"{operation} cannot hold this data in {dtype}: {error}. Ask for another dtype.") from None
        except ValueError as error:
            if "sequence" not in str(error):
                raise ArgumentError(f"{operation} cannot make {dtype} of this data: {error}.") from None
    raise ShapeError(f"{operation} needs rows of one shape, got the ragged {data!r:.80}. Pad the rows to one length.")


def _leaves(data: Sequence[Any]) -> Iterator[Any]:
    for item in data:
        if isinstance(item, list | tuple | range):
            yield from _leaves(item)
        else:
            yield item
