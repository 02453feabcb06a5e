"""Elementwise arithmetic and rounding."""

import builtins
import functools
import math

from wholestep._array import dtypes
from wholestep._array.arguments import as_int
from wholestep._array.array import Array, ArrayLike, Number
from wholestep._array.conversion import common_dtype, exact_int, is_number, operand, value_of
from wholestep._array.elementwise import ANY, FLOATING, NUMERIC, constant, elementwise, is_finite, is_nan, select
from wholestep._array.overflow import checked
from wholestep._base.errors import ArgumentError
from wholestep._graph import build
from wholestep._graph.build import apply
from wholestep._graph.core import Value

_MOST_FACTORS = 8  # beyond this, a float power by multiplication would round too often


def add(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """x1 + x2. Integers wrap round."""
    return elementwise("add", NUMERIC, "add", x1, x2)


def subtract(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """x1 - x2."""
    return elementwise("subtract", NUMERIC, "sub", x1, x2)


def multiply(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """x1 * x2. Of two boolean masks, it is their intersection."""
    return elementwise("multiply", ANY, lambda a, b: apply("and" if a.dtype.kind == "b" else "mul", a, b), x1, x2)


def divide(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """x1 / x2. Integers give float32."""
    return elementwise("divide", FLOATING, "div", x1, x2)


def floor_divide(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """x1 // x2, rounded toward minus infinity. An integer divided by zero is 0."""
    return elementwise("floor_divide", NUMERIC, _floor_divide, x1, x2)


def remainder(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """x1 % x2, which has the sign of x2. An integer modulo zero is 0."""
    return elementwise("remainder", NUMERIC, _remainder, x1, x2)


def negative(x: ArrayLike, /) -> Array:
    """-x."""
    return elementwise("negative", NUMERIC, "neg", x)


def positive(x: ArrayLike, /) -> Array:
    """+x."""
    return elementwise("positive", NUMERIC, _same, x)


def abs(x: ArrayLike, /) -> Array:
    """The magnitude."""
    return elementwise("abs", ANY, lambda a: a if a.dtype.kind in "bu" else apply("abs", a), x)


def sign(x: ArrayLike, /) -> Array:
    """-1, 0 or 1, and NaN for NaN."""
    return elementwise("sign", NUMERIC, _sign, x)


def square(x: ArrayLike, /) -> Array:
    """x * x."""
    return elementwise("square", NUMERIC, lambda a: apply("mul", a, a), x)


def reciprocal(x: ArrayLike, /) -> Array:
    """1 / x."""
    return elementwise("reciprocal", FLOATING, lambda a: apply("div", 1, a), x)


def sqrt(x: ArrayLike, /) -> Array:
    """The square root."""
    return elementwise("sqrt", FLOATING, "sqrt", x)


def rsqrt(x: ArrayLike, /) -> Array:
    """1 / sqrt(x).

    >>> ws.rsqrt(ws.asarray([4.0, 0.0])).tolist()
    [0.5, inf]
    """
    return elementwise("rsqrt", FLOATING, lambda a: apply("div", 1, apply("sqrt", a)), x)


def copysign(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """The magnitude of x1 with the sign of x2."""
    return elementwise("copysign", FLOATING, "copysign", x1, x2)


def floor(x: ArrayLike, /) -> Array:
    """Round down. The dtype is kept."""
    return elementwise("floor", ANY, lambda a: apply("floor", a) if a.dtype.kind == "f" else a, x)


def ceil(x: ArrayLike, /) -> Array:
    """Round up. The dtype is kept."""
    return elementwise("ceil", ANY, _ceil, x)


def trunc(x: ArrayLike, /) -> Array:
    """Round toward zero. The dtype is kept."""
    return elementwise("trunc", ANY, _trunc, x)


def round(x: ArrayLike, /) -> Array:
    """Round to the nearest whole number, and halves to the even one. The dtype is kept."""
    return elementwise("round", ANY, lambda a: apply("round", a) if a.dtype.kind == "f" else a, x)


def real(x: ArrayLike, /) -> Array:
    """The real part, which is x: there are no complex dtypes."""
    return elementwise("real", NUMERIC, _same, x)


def imag(x: ArrayLike, /) -> Array:
    """The imaginary part, which is zero."""
    return elementwise("imag", NUMERIC, lambda a: constant(a, 0), x)


def conj(x: ArrayLike, /) -> Array:
    """The complex conjugate, which is x."""
    return elementwise("conj", NUMERIC, _same, x)


def pow(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """x1 ** x2. An integer to a negative power is an error if that is a Python int, and else rounds toward zero."""
    base = operand("pow", x1)
    power = exact_int(x2)
    if isinstance(power, int) and (dtype := common_dtype("pow", [base, power])).kind in "iu" and power < 0:
        raise ArgumentError(f"pow cannot raise {dtype} to the negative power {power}. Cast to a float dtype first.")
    if is_number(x2):
        dtype = common_dtype("pow", [base, x2])
        if dtype.kind in "iu" or x2 in range(_MOST_FACTORS + 1):
            count = int(x2)
            return elementwise("pow", NUMERIC, lambda a, _: _fixed_power(a, count), base, x2)
    exponent = operand("pow", x2)
    is_odd = _odd_beyond_precision(base, power if isinstance(power, int) else exponent)
    if is_odd is None:
        return elementwise("pow", NUMERIC, _power, base, exponent)
    return elementwise("pow", NUMERIC, _signed_power, base, exponent, condition=is_odd)


def round_to(x: Array, decimals: int) -> Array:
    """NumPy's `x.round(decimals)`."""
    decimals = as_int("round", "decimals", decimals)
    if decimals == 0 or (decimals > 0 and dtypes.kind(x.dtype) != "f"):
        return round(x)
    if dtypes.kind(x.dtype) != "f":
        step = 10**-decimals
        quotient, rest = floor_divide(x, step), remainder(x, step)
        return multiply(quotient + (rest + (quotient & 1) > step // 2), step)
    scale = 10.0 ** builtins.abs(decimals)
    there, back = ("mul", "div") if decimals > 0 else ("div", "mul")
    return elementwise("round", FLOATING, lambda a: apply(back, apply("round", apply(there, a, scale)), scale), x)


def python_round(x: Array, digits: int | None) -> Array:
    """Python's `round(x, digits)`. Without digits it gives integers, and raises `BoundsError` where none will do."""
    if digits is not None or dtypes.kind(x.dtype) != "f":
        return round_to(x, digits or 0)
    dtype = dtypes.int64 if x.dtype == dtypes.float64 else dtypes.int32
    nearest, limit = round(x)._as(dtypes.working(x.dtype)), 2.0 ** (8 * dtype.itemsize - 1)
    fits = apply("and", apply("le", -limit, nearest), apply("lt", nearest, limit))
    message = f"round(x) got NaN or a number that {dtype} cannot hold. Use ws.round(x), which keeps the dtype."
    return Array(checked(build.cast(nearest, dtype), apply("not", fits), message))


def _odd_beyond_precision(base: Array | Number, exponent: Array | Number) -> Value | None:
    """Where an integer exponent is odd, if it may be so large that it becomes an even float. Otherwise None."""
    dtype = common_dtype("pow", [base, exponent])
    if dtypes.kind(dtype) != "f":
        return None
    exact_below = int(2 / dtypes.finfo(dtypes.working(dtype)).eps)
    if isinstance(exponent, int) and builtins.abs(exponent) > exact_below:
        return value_of("pow", exponent % 2 == 1)
    if not isinstance(exponent, Array) or exponent.dtype.kind not in "iu":
        return None
    if dtypes.iinfo(exponent.dtype).max <= exact_below or (isinstance(base, float) and base > 0):
        return None
    return apply("ne", apply("and", exponent._as(exponent.dtype), 1), 0)


def _signed_power(is_odd: Value, x: Value, y: Value) -> Value:
    result = apply("pow", x, y)
    is_negative, came_negative = (apply("lt", apply("copysign", 1, part), 0) for part in (x, result))
    lost_sign = apply("and", apply("and", is_odd, is_negative), apply("not", came_negative))
    return select(lost_sign, apply("neg", result), result)


def _same(x: Value) -> Value:
    return x


def _sign(x: Value) -> Value:
    above, below = (build.cast(side, x.dtype) for side in (apply("lt", 0, x), apply("lt", x, 0)))
    sign = apply("sub", above, below)
    return select(is_nan(x), math.nan, sign) if x.dtype.kind == "f" else sign


def _ceil(x: Value) -> Value:
    return apply("neg", apply("floor", apply("neg", x))) if x.dtype.kind == "f" else x


def _trunc(x: Value) -> Value:
    return select(apply("lt", x, 0), _ceil(x), apply("floor", x)) if x.dtype.kind == "f" else x


def _wrong_side(rest: Value, divisor: Value) -> Value:
    """Whether the remainder of a division toward zero differs in sign from the divisor."""
    return apply("and", apply("ne", rest, 0), apply("xor", apply("lt", rest, 0), apply("lt", divisor, 0)))


def _floor_divide(x: Value, y: Value) -> Value:
    quotient = apply("div", x, y)
    if x.dtype.kind == "u":
        return quotient
    rest = apply("rem", x, y)
    borrow = build.cast(_wrong_side(rest, y), x.dtype)
    if x.dtype.kind == "i":
        return apply("sub", quotient, borrow)
    # The rounded quotient may reach a whole number that the true one falls short of: 1.0 // 0.1 is 9.
    exact = apply("round", apply("sub", apply("div", apply("sub", x, rest), y), borrow))
    ordinary = functools.reduce(
        lambda a, b: apply("and", a, b), (is_finite(exact), is_finite(y), apply("ne", exact, 0))
    )
    return select(ordinary, exact, apply("floor", quotient))


def _remainder(x: Value, y: Value) -> Value:
    rest = apply("rem", x, y)
    if x.dtype.kind == "u":
        return rest
    result = select(_wrong_side(rest, y), apply("add", rest, y), rest)
    if x.dtype.kind == "i":
        return result
    # A zero takes the divisor's sign too. Negating it would flip the gradient, but -0.0 + 0.0 is 0.0 and keeps that.
    zero = select(apply("lt", y, 0), apply("neg", apply("sub", 0, rest)), apply("add", rest, 0))
    return select(apply("eq", rest, 0), zero, result)


def _fixed_power(x: Value, count: int) -> Value:
    if count <= 1:
        return x if count else constant(x, 1)
    half = _fixed_power(x, count // 2)
    squared = apply("mul", half, half)
    return apply("mul", squared, x) if count % 2 else squared


def _power(x: Value, y: Value) -> Value:
    if x.dtype.kind == "f":
        return apply("pow", x, y)
    result, factor = constant(x, 1), x
    for bit in range(8 * x.dtype.itemsize - (x.dtype.kind == "i")):
        is_set = apply("ne", apply("and", y, 1 << bit), 0)
        result, factor = select(is_set, apply("mul", result, factor), result), apply("mul", factor, factor)
    if x.dtype.kind == "u":
        return result
    return select(apply("and", apply("lt", y, 0), apply("ne", apply("abs", x), 1)), 0, result)
