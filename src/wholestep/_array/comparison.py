"""Elementwise comparison, and choice by comparison."""

import math
import operator
from collections.abc import Callable
from typing import Any

from wholestep._array import dtypes
from wholestep._array.arguments import common_shape
from wholestep._array.array import Array, ArrayLike, Number
from wholestep._array.conversion import common_dtype, convert, exact_int, is_number, operand, value_of
from wholestep._array.elementwise import ANY, FLOATING, elementwise, is_finite, is_infinite, is_nan, select
from wholestep._base.options import check_bools
from wholestep._graph import build
from wholestep._graph.build import apply
from wholestep._graph.core import Value

_FORMULAS: dict[Callable[[Any, Any], Any], str | Callable[[Value, Value], Value]] = {
    operator.eq: "eq",
    operator.ne: "ne",
    operator.lt: "lt",
    operator.le: "le",
    operator.gt: lambda a, b: apply("lt", b, a),
    operator.ge: lambda a, b: apply("le", b, a),
}


def equal(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """x1 == x2."""
    return _compare("equal", operator.eq, x1, x2)


def not_equal(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """x1 != x2."""
    return _compare("not_equal", operator.ne, x1, x2)


def less(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """x1 < x2."""
    return _compare("less", operator.lt, x1, x2)


def less_equal(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """x1 <= x2."""
    return _compare("less_equal", operator.le, x1, x2)


def greater(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """x1 > x2."""
    return _compare("greater", operator.gt, x1, x2)


def greater_equal(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """x1 >= x2."""
    return _compare("greater_equal", operator.ge, x1, x2)


def isnan(x: ArrayLike, /) -> Array:
    """Whether x is NaN."""
    return elementwise("isnan", FLOATING, is_nan, x)


def isinf(x: ArrayLike, /) -> Array:
    """Whether x is an infinity."""
    return elementwise("isinf", FLOATING, is_infinite, x)


def isfinite(x: ArrayLike, /) -> Array:
    """Whether x is neither NaN nor an infinity."""
    return elementwise("isfinite", FLOATING, is_finite, x)


def isclose(
    a: ArrayLike, b: ArrayLike, /, rtol: ArrayLike = 1e-5, atol: ArrayLike = 1e-8, equal_nan: bool = False
) -> Array:
    """Whether `abs(a - b) <= atol + rtol * abs(b)`. An infinity is close only to itself, and NaN only with `equal_nan`.

    >>> ws.isclose(ws.asarray([1.0, 1.1, ws.inf]), ws.asarray([1.000001, 1.0, ws.inf])).tolist()
    [True, False, True]
    """
    return _close("isclose", a, b, rtol, atol, equal_nan)


def allclose(
    a: ArrayLike, b: ArrayLike, /, rtol: ArrayLike = 1e-5, atol: ArrayLike = 1e-8, equal_nan: bool = False
) -> Array:
    """Whether `isclose` holds for every element, as a boolean scalar.

    >>> bool(ws.allclose(ws.sqrt(2.0) ** 2, 2))
    True
    """
    return _close("allclose", a, b, rtol, atol, equal_nan).all()


def nan_to_num(
    x: ArrayLike, /, *, nan: ArrayLike = 0.0, posinf: ArrayLike | None = None, neginf: ArrayLike | None = None
) -> Array:
    """x with numbers in the place of NaN and the infinities. Those default to the ends of the dtype's range.

    >>> ws.nan_to_num(ws.asarray([ws.nan, ws.inf, 2.0]), posinf=9).tolist()
    [0.0, 9.0, 2.0]
    """
    result = array = convert("nan_to_num", x)
    if dtypes.kind(array.dtype) != "f":
        return Array(array._as(array.dtype))
    most = dtypes.finfo(array.dtype).max
    cases = (isnan(array), nan, 0), (array == math.inf, posinf, most), (array == -math.inf, neginf, -most)
    for is_special, given, default in cases:
        result = where(
            is_special, Array(value_of("nan_to_num", default if given is None else given, array.dtype)), result
        )
    return result


def maximum(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """The greater of the two, or NaN if either is."""
    return elementwise("maximum", ANY, "max", x1, x2)


def minimum(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """The lesser of the two, or NaN if either is."""
    return elementwise("minimum", ANY, "min", x1, x2)


def where(condition: ArrayLike, x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """x1 where the condition holds, and x2 elsewhere. Both are computed; `cond` runs only one branch."""
    return elementwise("where", ANY, "select", x1, x2, condition=value_of("where", condition, dtypes.bool))


def clip(x: ArrayLike, /, min: ArrayLike | None = None, max: ArrayLike | None = None) -> Array:
    """x limited to [min, max], or NaN if any of the three is. On a bound itself, the gradient goes to x.

    The result has the dtype of x, unless a bound is floating and x is not.
    """
    source = operand("clip", x)
    result = elementwise("clip", ANY, lambda a: a, source)
    dtype = result.dtype
    for limit, upper in ((min, False), (max, True)):
        if limit is not None:
            result = _limited(result, exact_int(operand("clip", limit)), upper)
    same_kind = (dtypes.kind(result.dtype) == "f") == (dtypes.kind(dtype) == "f") and dtype != dtypes.bool
    keep = same_kind and isinstance(source, Array) and not source._weak and result.dtype != dtype
    return Array(result._as(dtype)) if keep else result


def _close(operation: str, x1: ArrayLike, x2: ArrayLike, rtol: ArrayLike, atol: ArrayLike, equal_nan: bool) -> Array:
    check_bools(operation, equal_nan=equal_nan)
    operands = [operand(operation, x) for x in (x1, x2)]
    common_shape(operation, *(getattr(x, "shape", ()) for x in operands))
    dtype = common_dtype(operation, operands)
    a, b = (Array(value_of(operation, x, dtypes.working(dtype))) for x in operands)
    if dtype.kind in "iu":  # The gap is exact in the unsigned dtype, where float32 would round the operands.
        gap = (maximum(a, b) - minimum(a, b)).astype(f"u{dtype.itemsize}")
        return gap <= abs(b * 1.0) * rtol + atol
    a, b = (x.astype(dtypes.floating(x.dtype), copy=False) for x in (a, b))
    close = (a == b) | ((abs(a - b) <= abs(b) * rtol + atol) & isfinite(a) & isfinite(b))
    return close | (isnan(a) & isnan(b)) if equal_nan else close


def _limited(x: Array, limit: Array | Number, upper: bool) -> Array:
    if isinstance(limit, int) and x.dtype.kind in "iu" and not dtypes.holds(x.dtype, limit) and (limit > 0) == upper:
        return x
    may_be_nan = isinstance(limit, Array) or limit != limit

    def formula(a: Value, bound: Value) -> Value:
        beyond = apply("lt", bound, a) if upper else apply("lt", a, bound)
        return select(apply("or", beyond, is_nan(bound)) if may_be_nan and a.dtype.kind == "f" else beyond, bound, a)

    return elementwise("clip", ANY, formula, x, limit)


def _compare(operation: str, relation: Callable[[Any, Any], Any], x1: ArrayLike, x2: ArrayLike) -> Array:
    """Compare by value, also with a Python int that the other side's dtype cannot hold: no uint8 equals -100."""
    a, b = operand(operation, x1), operand(operation, x2)
    dtype = common_dtype(operation, [a, b])
    if dtype.kind in "iu":
        a, b = exact_int(a), exact_int(b)
        if any(isinstance(x, int) and not dtypes.holds(dtype, x) for x in (a, b)):
            answer = relation(*(x if is_number(x) else 0 for x in (a, b)))
            return Array(build.full(getattr(a, "shape", ()) or getattr(b, "shape", ()), answer, dtypes.bool))
        if dtype.itemsize < 4:  # a weak array, such as a loop's counter, would wrap round in so narrow a dtype
            a, b = (Array(x._as(x.dtype)) if isinstance(x, Array) and x._weak else x for x in (a, b))
    return elementwise(operation, ANY, _FORMULAS[relation], a, b)
