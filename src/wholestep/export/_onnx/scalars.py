"""The scalar operations and casts, with the results that wholestep gives for zero divisors, NaN and wide shifts."""

import math
from collections.abc import Callable

import numpy as np

from wholestep._graph.core import DType
from wholestep._graph.scalar import is_float
from wholestep.export._onnx.program import BOOL, INT64, Builder, Tensor, constant

_UINT64 = np.dtype(np.uint64)
_SAME = {
    **{op: op.capitalize() for op in ("abs", "floor", "round", "sqrt", "exp", "log", "tanh", "erf", "sin", "cos")},
    **{op: op.capitalize() for op in ("add", "sub", "mul", "pow", "max", "min")},
    "logistic": "Sigmoid",
}
_COMPARISONS = {"eq": "Equal", "lt": "Less", "le": "LessOrEqual"}
_LOGICAL = {"not": "Not", "and": "And", "or": "Or", "xor": "Xor"}


def working(dtype: DType) -> DType:
    """The dtype to compute in. Runtimes have kernels for few of the narrow ones, and casting back wraps or rounds."""
    if is_float(dtype):
        return dtype if dtype.itemsize >= 4 else np.dtype(np.float32)
    return np.dtype(np.int32) if dtype.itemsize < 4 else INT64 if dtype == np.uint32 else dtype


def apply(add: Builder, op: str, *operands: Tensor) -> Tensor:
    dtype = operands[-1].dtype
    if op in _LOGICAL:
        return add(_LOGICAL[op] if dtype == BOOL else f"Bitwise{_LOGICAL[op]}", *operands)
    if op == "select":
        return select(add, *operands)
    if op in ("shl", "shr"):
        return _shift(add, op, *operands)
    wide = [add.cast(x, working(dtype)) for x in operands]
    if op == "ne":
        return add("Not", add.test("Equal", *wide))
    if op in _COMPARISONS:
        return add.test(_COMPARISONS[op], *wide)
    return add.cast(add(_SAME[op], *wide) if op in _SAME else _COMPOSED[op](add, *wide), dtype)


def select(add: Builder, condition: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
    wide = INT64 if if_true.dtype == _UINT64 else working(if_true.dtype)
    return add.cast(add.where(condition, add.cast(if_true, wide), add.cast(if_false, wide)), if_true.dtype)


def convert(add: Builder, x: Tensor, dtype: DType) -> Tensor:
    """A cast from float to integer saturates and takes NaN to 0, where ONNX leaves both undefined."""
    if x.data is not None and is_float(x.dtype) and is_float(dtype):
        return Tensor(dtype, x.data.astype(dtype), x.name)
    if not (is_float(x.dtype) and dtype.kind in "iu"):
        return add.cast(x, dtype)
    x, limits = add.cast(x, working(x.dtype)), np.iinfo(dtype)
    is_above = add.test("GreaterOrEqual", x, float(limits.max))
    inside = add.where(add("Or", is_above, add.test("IsNaN", x)), 0, add("Max", x, float(limits.min)))
    return select(add, is_above, constant(limits.max, dtype), add.cast(inside, dtype))


def _negative(add: Builder, x: Tensor) -> Tensor:
    return add("Sub", 0, x) if x.dtype == _UINT64 else add("Neg", x)


def _divide(add: Builder, x: Tensor, y: Tensor) -> Tensor:
    if is_float(x.dtype):
        return add("Div", x, y)
    # A runtime may crash on a divisor of 0, and on the least integer divided by -1. A product gives both results.
    is_special = add.test("Equal", y if y.dtype == _UINT64 else add("Max", y, add("Min", add("Add", y, 1), 0)), 0)
    quotient = add("Div", x, select(add, is_special, constant(1, y.dtype), y))
    return select(add, is_special, add("Mul", x, y), quotient)


def _remainder(add: Builder, x: Tensor, y: Tensor) -> Tensor:
    if is_float(x.dtype):
        return add("Mod", x, y, fmod=1)
    rest = add("Sub", x, add("Mul", _divide(add, x, y), y))
    return select(add, add.test("Equal", y, 0), y, rest)


def _log1p(add: Builder, x: Tensor) -> Tensor:
    """`log(1 + x)`, corrected by the ratio of `x` to what rounding left of it."""
    total = add("Add", x, 1)
    corrected = add("Mul", add("Log", total), add("Div", x, add("Sub", total, 1)))
    return add.where(add("Or", add.test("Equal", total, 1), add.test("Equal", x, math.inf)), x, corrected)


def _expm1(add: Builder, x: Tensor) -> Tensor:
    """`exp(x) - 1`, with the same correction where the difference cancels."""
    power = add("Exp", x)
    plain = add("Sub", power, 1)
    near = add.where(add.test("Equal", power, 1), x, add("Mul", plain, add("Div", x, add("Log", power))))
    return add.where(add.test("Less", add("Abs", x), 1), near, plain)


def _has_sign_bit(add: Builder, x: Tensor) -> Tensor:
    return add("Or", add.test("Less", x, 0), add.test("Less", add("Reciprocal", x), 0))


def _copysign(add: Builder, x: Tensor, y: Tensor) -> Tensor:
    return add("Mul", add("Abs", x), add.where(_has_sign_bit(add, y), constant(-1, x.dtype), 1))


def _atan2(add: Builder, y: Tensor, x: Tensor) -> Tensor:
    height, width = add("Abs", y), add("Abs", x)
    diagonal = add("Sign", height)  # for 0 / 0 and for infinity over infinity
    angle = add("Atan", add.where(add.test("Equal", height, width), diagonal, add("Div", height, width)))
    return _copysign(add, add.where(_has_sign_bit(add, x), add("Sub", math.pi, angle), angle), y)


def _shift(add: Builder, op: str, x: Tensor, count: Tensor) -> Tensor:
    """ONNX shifts only unsigned integers, and by less than their width."""
    bits, places = add.cast(x, _UINT64), add.cast(count, _UINT64)
    sign = None
    if op == "shr" and x.dtype.kind == "i":  # a negative number is inverted before and after, which shifts ones in
        sign = add("Sub", 0, add("BitShift", bits, 63, direction="RIGHT"))
        bits = add("BitwiseXor", bits, sign)
    moved = add("BitShift", bits, add("BitwiseAnd", places, 63), direction="LEFT" if op == "shl" else "RIGHT")
    moved = add("Mul", moved, add.cast(add.test("Less", places, 64), _UINT64))
    return add.cast(moved if sign is None else add("BitwiseXor", moved, sign), x.dtype)


_COMPOSED: dict[str, Callable[..., Tensor]] = {
    "neg": _negative,
    "div": _divide,
    "rem": _remainder,
    "log1p": _log1p,
    "expm1": _expm1,
    "copysign": _copysign,
    "atan2": _atan2,
}
