"""Arithmetic, comparison and logic, element by element."""

import math
import operator
from collections.abc import Callable
from typing import Any

import wholestep as ws
from wholestep._array.elementwise import NUMERIC, elementwise
from wholestep.torch._rules.operands import arithmetic, cast, is_fixed, is_float, promoted
from wholestep.torch._rules.registry import Operation, rule
from wholestep.torch._tensors import Unsupported

_SAME_NAME = """abs acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh erf exp expm1 floor hypot log log10
    log1p log2 logaddexp maximum minimum reciprocal rsqrt sin sinh sqrt tan tanh trunc"""
_FORMULAS: dict[str, Callable[..., Any]] = {
    **{name: getattr(ws, name) for name in _SAME_NAME.split()},
    "mul": ws.multiply,
    "neg": ws.negative,
    "exp2": lambda x: ws.pow(2.0, x),
    "frac": lambda x: x - ws.trunc(x),
    "clamp_min": ws.maximum,
    "clamp_max": ws.minimum,
    "fmax": lambda x, y: ws.where((x > y) | (y != y), x, y),
    "fmin": lambda x, y: ws.where((x < y) | (y != y), x, y),
    "xlogy": lambda x, y: ws.where((x == 0) & (y == y), 0, x * ws.log(y)),
    "special_xlog1py": lambda x, y: ws.where((x == 0) & (y == y), 0, x * ws.log1p(y)),
    **dict.fromkeys(("sign", "sgn"), lambda x: ws.where(x != x, 0, ws.sign(x))),
}
_TESTS: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(ws, name)
        for name in ("isnan", "isinf", "logical_and", "logical_not", "logical_or", "logical_xor")
    },
    "isposinf": lambda x: ws.isinf(x) & (x > 0),
    "isneginf": lambda x: ws.isinf(x) & (x < 0),
    "signbit": lambda x: ws.signbit(x) if is_float(x) else x < 0,
    "bitwise_not": ws.bitwise_invert,
}
_ON_PAIRS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{f"bitwise_{name}": getattr(ws, f"bitwise_{name}") for name in ("and", "or", "xor", "left_shift", "right_shift")},
    **dict.fromkeys(("__lshift__", "__ilshift__"), ws.bitwise_left_shift),
    **dict.fromkeys(("__rshift__", "__irshift__"), ws.bitwise_right_shift),
    "nextafter": ws.nextafter,
}


def _enter_tables() -> None:
    for name, formula in _FORMULAS.items():
        rule(name)(arithmetic(lambda op, *operands, formula=formula: formula(*operands)))
    for name, formula in _TESTS.items():
        rule(name)(lambda op, *operands, formula=formula: formula(*operands))
    for name, formula in _ON_PAIRS.items():
        rule(name)(lambda op, *operands, formula=formula: formula(*promoted(*operands)))


_enter_tables()


def scaled(x: Any, factor: Any) -> Any:
    return x if is_fixed(factor, 1) else x * factor


@rule("add")
@arithmetic
def add(op: Operation, x: Any, y: Any, alpha: Any = 1) -> Any:
    return x + scaled(y, alpha)


@rule("sub")
@arithmetic
def sub(op: Operation, x: Any, y: Any, alpha: Any = 1) -> Any:
    return x - scaled(y, alpha)


@rule("rsub")
@arithmetic
def rsub(op: Operation, x: Any, y: Any, alpha: Any = 1) -> Any:
    return y - scaled(x, alpha)


@rule("div")
@arithmetic
def div(op: Operation, x: Any, y: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return ws.divide(x, y)
    if rounding_mode == "floor":
        return floor_divide(op, x, y)
    return ws.trunc(elementwise("div", NUMERIC, "div", x, _divisor(op, y)))


@rule("floor_divide")
@arithmetic
def floor_divide(op: Operation, x: Any, y: Any) -> Any:
    """PyTorch works from the remainder, which an infinite dividend does not have."""
    quotient = ws.floor_divide(x, _divisor(op, y))
    if not is_float(quotient):
        return quotient
    quotient = ws.where(ws.isinf(y) & (x * y < 0), -1, quotient)
    return ws.where(ws.isinf(x) & (y != 0), math.nan, quotient)


@rule("remainder")
@arithmetic
def remainder(op: Operation, x: Any, y: Any) -> Any:
    return ws.remainder(x, _divisor(op, y))


@rule("fmod")
@arithmetic
def fmod(op: Operation, x: Any, y: Any) -> Any:
    return elementwise("fmod", NUMERIC, "rem", x, _divisor(op, y))


def _divisor(op: Operation, y: Any) -> Any:
    """PyTorch raises an error when it divides an integer by zero."""
    if isinstance(y, ws.Array) and op.result.dtype.kind in "iu":
        op.require(y != 0)
    return y


_POWERS: dict[float, Callable[[ws.Array], ws.Array]] = {
    0.5: ws.sqrt,
    -0.5: _FORMULAS["rsqrt"],
    -1: ws.reciprocal,
    -2: lambda x: 1 / (x * x),
}


@rule("pow")
@arithmetic
def power(op: Operation, x: Any, y: Any) -> Any:
    return _POWERS[y](x) if not isinstance(y, ws.Array) and y in _POWERS else ws.pow(x, y)


@rule("round")
@arithmetic
def rounded(op: Operation, x: ws.Array, decimals: int = 0) -> Any:
    return x.round(decimals)


@rule("clamp")
@arithmetic
def clamp(op: Operation, x: ws.Array, min: Any = None, max: Any = None) -> Any:
    x = x if min is None else ws.maximum(x, min)
    return x if max is None else ws.minimum(x, max)


@rule("lerp")
@arithmetic
def lerp(op: Operation, start: ws.Array, end: ws.Array, weight: Any) -> Any:
    """It is measured from the nearer end, so that both ends are exact."""
    if not isinstance(weight, ws.Array):
        return start + (end - start) * weight if abs(weight) < 0.5 else end + (end - start) * (weight - 1)
    is_near = ws.abs(weight) < 0.5
    return ws.where(is_near, start, end) + (end - start) * ws.where(is_near, weight, weight - 1)


@rule("addcmul")
@arithmetic
def addcmul(op: Operation, x: ws.Array, a: ws.Array, b: ws.Array, value: Any = 1) -> Any:
    return x + scaled(a, _one_factor(op, value)) * b


@rule("addcdiv")
@arithmetic
def addcdiv(op: Operation, x: ws.Array, a: ws.Array, b: ws.Array, value: Any = 1) -> Any:
    return x + scaled(a, _one_factor(op, value)) / b


def _one_factor(op: Operation, value: Any) -> Any:
    if isinstance(value, ws.Array) and value.ndim:
        raise Unsupported(f"gives aten.{op.name} its factors in one tensor. Give it a list of numbers")
    return value


@rule("where")
def where(op: Operation, condition: ws.Array, x: Any, y: Any) -> Any:
    return ws.where(condition, cast(x, op.result.dtype), cast(y, op.result.dtype))


@rule("masked_fill")
def masked_fill(op: Operation, x: ws.Array, mask: ws.Array, value: Any) -> Any:
    return ws.where(mask, cast(value, x.dtype), x)


@rule("nan_to_num")
def nan_to_num(op: Operation, x: ws.Array, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Any:
    return ws.nan_to_num(x, nan=0 if nan is None else nan, posinf=posinf, neginf=neginf)


@rule("_assert_async")
def assert_async(op: Operation, x: ws.Array, message: str = "") -> None:
    op.require(x != 0)
