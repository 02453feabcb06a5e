"""float16 and bfloat16 as uint16 bits. Casts are integer arithmetic, so no device needs to know either format."""

import numpy as np

from wholestep._compiler.expr import Expr, Op, bitcast, cast, op
from wholestep._graph.core import DType
from wholestep._graph.scalar import is_float

_U16, _U32, _U64, _F32 = map(np.dtype, (np.uint16, np.uint32, np.uint64, np.float32))
_REBIAS = (127 - 15) << 23  # the difference between the exponent biases of float32 and float16


def is_half(dtype: DType) -> bool:
    return dtype.itemsize == 2 and is_float(dtype)


def storage_dtype(dtype: DType) -> DType:
    return _U16 if is_half(dtype) else dtype


def convert(x: Expr, source: DType, target: DType) -> Expr:
    """Cast between any two dtypes, each held as its `storage_dtype`."""
    if is_half(source):
        x = bitcast(_widen_float16(cast(x, _U32)), _F32) if source.kind == "f" else _widen_bfloat16(x)
    if not is_half(target):
        return cast(x, target)
    if target.kind != "f" and (bits := _bfloat16_under(x)) is not None:
        return bits
    x = cast(x, _F32) if x.dtype == _F32 or x.dtype.itemsize < 4 else _round_to_odd(x)
    return cast(_round_to_float16(x) if target.kind == "f" else _round_to_bfloat16(x), _U16)


def _round_to_odd(x: Expr) -> Expr:
    """`x` as a float32 that is odd unless it is exact. Rounding that again gives what one rounding of `x` would."""
    nearest = cast(x, _F32)
    bits, back = bitcast(nearest, _U32), cast(nearest, x.dtype)
    if x.dtype.kind == "f":  # by their bits, since a device may lack float64 comparisons
        x, back = bitcast(x, _U64), bitcast(back, _U64)
    is_beyond = op("lt", x, back)
    if x.dtype.kind == "i":
        is_beyond = op("select", op("lt", x, 0), op("lt", back, x), is_beyond)
    return bitcast(op("or", op("sub", bits, cast(is_beyond, _U32)), cast(op("ne", x, back), _U32)), _F32)


def _widen_bfloat16(bits: Expr) -> Expr:
    return bitcast(op("shl", cast(bits, _U32), 16), _F32)


def _bfloat16_under(x: Expr) -> Expr | None:
    """The bits of the bfloat16 that `x` was widened from, if it was. Rounding it again would change nothing."""
    inner = x
    for name in ("bitcast", "shl", "cast"):
        if not (isinstance(inner, Op) and inner.name == name):
            return None
        inner = inner.args[0]
    return inner if inner.dtype == _U16 and _widen_bfloat16(inner) is x else None


def _widen_float16(bits: Expr) -> Expr:
    size = op("and", bits, 0x7FFF)
    shifted = op("shl", size, 13)
    subnormal = bitcast(op("mul", cast(size, _F32), 2.0**-24), _U32)
    finite = op("select", op("lt", size, 0x400), subnormal, op("add", shifted, _REBIAS))
    unsigned = op("select", op("lt", size, 0x7C00), finite, op("or", shifted, 0x7F800000))
    return op("or", unsigned, op("shl", op("and", bits, 0x8000), 16))


def _round_to_float16(x: Expr) -> Expr:
    bits = bitcast(x, _U32)
    size = op("and", bits, 0x7FFFFFFF)
    subnormal = cast(op("round", op("mul", op("abs", x), 2.0**24)), _U32)
    normal = op("min", _shift_to_even(op("sub", size, _REBIAS), 13), 0x7C00)
    number = op("select", op("lt", size, 0x38800000), subnormal, normal)
    return op("or", op("select", op("le", size, 0x7F800000), number, 0x7E00), op("and", op("shr", bits, 16), 0x8000))


def _round_to_bfloat16(x: Expr) -> Expr:
    bits = bitcast(x, _U32)
    is_number = op("le", op("and", bits, 0x7FFFFFFF), 0x7F800000)
    return op("select", is_number, _shift_to_even(bits, 16), op("or", op("shr", bits, 16), 0x40))


def _shift_to_even(bits: Expr, count: int) -> Expr:
    """`bits / 2**count` to the nearest integer, with halves going to even."""
    odd = op("and", op("shr", bits, count), 1)
    return op("shr", op("add", op("add", bits, odd), (1 << (count - 1)) - 1), count)
