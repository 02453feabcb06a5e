"""exp, log, sin and their kin as polynomials with no branches, so that they run on whole vectors.

Each is within a few units in the last place, and keeps NaN, the infinities and signed zeros. Subnormal arguments and
results count as zero. The coefficients are in `series`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from wholestep._compiler import series
from wholestep._compiler.expr import Expr, bitcast, cast, const, op
from wholestep._compiler.series import PRECISIONS

_F32, _F64, _I32 = np.dtype(np.float32), np.dtype(np.float64), np.dtype(np.int32)
# In a power of float32, the logarithm of 0 is minus this. It is finite, so that its product with 0 is 0.
_BOUNDLESS_LOG2 = 2.0**200
# Any power of two beyond this overflows or underflows in float32, and is still a normal float64.
_MAX_EXP2_ARGUMENT = 300.0


class Partial(NamedTuple):
    """A formula that covers all but some rare arguments. Where `holds` is false, the C library must give the result."""

    value: Expr
    holds: Expr


def _horner(x: Expr, coefficients: Sequence[float]) -> Expr:
    total: Expr = const(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = op("fma", total, x, coefficient)
    return total


def _at_most(x: Expr, limit: float) -> Expr:
    """Unlike "min", this is one instruction on every target. NaN passes through."""
    return op("select", op("lt", limit, x), limit, x)


def _at_least(x: Expr, limit: float) -> Expr:
    return op("select", op("lt", x, limit), limit, x)


def _bits(x: Expr) -> Expr:
    return bitcast(x, PRECISIONS[x.dtype].integer)


def _bits_of(number: float, like: Expr) -> int:
    return int(np.asarray(number, like.dtype).view(PRECISIONS[like.dtype].integer))


def _rounder(x: Expr) -> float:
    """Adding this rounds a number to an integer, which is then in the low bits of the sum."""
    return 1.5 * 2.0 ** PRECISIONS[x.dtype].fraction_bits


def _power_of_two(n: Expr, offset: int = 0) -> Expr:
    """2 ** (n + offset), for a whole number n."""
    precision = PRECISIONS[n.dtype]
    biased = _bits(op("add", n, _rounder(n) + precision.bias + offset))
    return bitcast(op("shl", biased, precision.fraction_bits), n.dtype)


# Exponentials and logarithms.


def _split_exp(x: Expr) -> tuple[Expr, Expr]:
    """(q, h) with exp(x) = (1 + q) * 2 * h. Half the power of two is used, because the greatest one is not finite."""
    precision = PRECISIONS[x.dtype]
    limit = math.ceil((precision.bias + 1) * math.log(2))
    x = _at_least(_at_most(x, limit), 1 - limit)
    n = _at_least(op("round", op("mul", x, 1 / math.log(2))), 1 - precision.bias)
    r = op("fma", n, -precision.ln2[1], op("fma", n, -precision.ln2[0], x))
    return op("fma", op("mul", r, r), _horner(r, precision.exp), r), _power_of_two(n, -1)


def _exp(x: Expr) -> Expr:
    q, half = _split_exp(x)
    return op("mul", op("fma", q, 2.0, 2.0), half)


def _expm1(x: Expr) -> Expr:
    q, half = _split_exp(x)
    result = op("mul", op("fma", q, half, op("sub", half, 0.5)), 2.0)
    return op("select", op("lt", op("abs", x), 2.0 ** -(PRECISIONS[x.dtype].fraction_bits + 2)), x, result)


def _split_log(x: Expr) -> tuple[Expr, Expr]:
    """(f, e) with x = (1 + f) * 2**e and 1 + f from sqrt(1/2) to sqrt(2), for a positive normal x."""
    shift = PRECISIONS[x.dtype].fraction_bits
    exponent = op("shr", op("sub", _bits(x), _bits_of(math.sqrt(0.5), x)), shift)
    f = op("sub", bitcast(op("sub", _bits(x), op("shl", exponent, shift)), x.dtype), 1.0)
    return f, cast(cast(exponent, _I32), x.dtype)  # few processors convert vectors of 64-bit integers


def _plus_log_excess(f: Expr, addend: Expr) -> Expr:
    """addend + log(1 + f) - f, for f from -0.293 to 0.415."""
    if f.dtype == _F32:
        return op("fma", op("mul", f, f), _horner(f, series.LOG_SINGLE), addend)
    # With s = f / (2 + f), log(1 + f) is 2 * atanh(s), and 2 * s is f - s * f.
    s = op("div", f, op("add", f, 2.0))
    square = op("mul", s, s)
    return op("fma", s, op("fma", square, _horner(square, series.LOG_DOUBLE[:-2]), op("neg", f)), addend)


def _log(x: Expr) -> Expr:
    (f, e), (ln2_high, ln2_low), bits = _split_log(x), PRECISIONS[x.dtype].ln2, _bits(x)
    result = op("fma", e, ln2_high, op("add", f, _plus_log_excess(f, op("mul", e, ln2_low))))
    least, size = 1 << PRECISIONS[x.dtype].fraction_bits, op("and", bits, np.iinfo(bits.dtype).max)
    special = op("select", op("lt", size, least), -math.inf, op("select", op("lt", bits, 0), math.nan, x))
    return op("select", op("and", op("le", least, bits), op("lt", bits, _bits_of(math.inf, x))), result, special)


def _log1p(x: Expr) -> Expr:
    near = op("select", op("eq", x, 0.0), x, _plus_log_excess(x, x))
    return op("select", op("and", op("lt", -0.29, x), op("lt", x, 0.41)), near, _log(op("add", x, 1.0)))


def _tanh(x: Expr) -> Expr:
    q, half = _split_exp(op("mul", _at_most(op("abs", x), PRECISIONS[x.dtype].tanh_limit), 2.0))
    grown = op("fma", q, half, op("sub", half, 0.5))  # (exp(2|x|) - 1) / 2
    return op("copysign", op("div", grown, op("add", grown, 1.0)), x)


def _logistic(x: Expr) -> Expr:
    return op("div", 1.0, op("add", _exp(op("neg", x)), 1.0))


def _erf(x: Expr) -> Expr:
    if x.dtype == _F64:
        size = _at_most(op("abs", x), 6.0)
        square, t = op("mul", size, size), op("div", op("sub", size, 3.0), op("add", size, 3.0))
        far = op("fma", op("neg", _exp(op("neg", square))), _horner(t, series.ERFC_DOUBLE), 1.0)
        near = op("mul", size, _horner(square, series.ERF_DOUBLE))
        return op("copysign", op("select", op("lt", size, 1.0), near, far), x)
    x = _at_least(_at_most(x, 4.0), -4.0)
    square = op("mul", x, x)
    ratio = op("div", op("mul", x, _horner(square, series.ERF_ABOVE_SINGLE)), _horner(square, series.ERF_BELOW_SINGLE))
    return op("select", op("le", 3.92**2, square), op("copysign", 1.0, x), _at_least(_at_most(ratio, 1.0), -1.0))


# Angles.


def _sine(x: Expr, quarter_turns: int) -> Partial:
    """sin(x + quarter_turns * pi / 2). Each multiple of pi / 2 must be taken from x with no rounding of the product."""
    precision = PRECISIONS[x.dtype]
    # The whole rounder is a multiple of four, so the low two bits of this sum are the quadrant.
    rounded = op("fma", x, 2 / math.pi, _rounder(x) + quarter_turns)
    n, r = op("sub", rounded, _rounder(x) + quarter_turns), x
    for term in precision.half_pi:
        r = op("fma", n, -term, r)
    square = op("mul", r, r)
    sine = op("fma", op("mul", r, square), _horner(square, precision.sin), r)
    cosine = op("fma", square, _horner(square, precision.cos), 1.0)
    top_bit = 8 * x.dtype.itemsize - 1
    is_odd = op("lt", op("shl", _bits(rounded), top_bit), 0)
    sign = op("and", op("shl", _bits(rounded), top_bit - 1), -(1 << top_bit))
    value = bitcast(op("xor", _bits(op("select", is_odd, cosine, sine)), sign), x.dtype)
    value = value if quarter_turns else op("select", op("eq", x, 0.0), x, value)
    return Partial(value, op("le", op("abs", x), precision.max_angle))


def _atan2(y: Expr, x: Expr) -> Expr:
    precision, height, width = PRECISIONS[x.dtype], op("abs", y), op("abs", x)
    is_steep = op("lt", width, height)
    t = op("div", op("select", is_steep, width, height), op("select", is_steep, height, width))
    # Two zeros have the ratio 0, and two infinities the ratio 1.
    t = op("select", op("eq", width, height), op("select", op("eq", width, 0.0), width, 1.0), t)
    square = op("mul", t, t)
    angle = op("fma", op("mul", t, square), _horner(square, precision.atan), t)
    for is_mirrored, quarter_turns in ((is_steep, 1), (op("lt", _bits(x), 0), 2)):
        high, low = (quarter_turns * term for term in precision.half_pi[:2])
        angle = op("select", is_mirrored, op("add", op("sub", low, angle), high), angle)
    return op("copysign", angle, y)


# Powers and remainders.


def _pow(x: Expr, y: Expr) -> Partial:
    """The error before the last rounding is far below a unit, so a power that the dtype can hold comes out exactly."""
    size, half = op("abs", x), op("mul", y, 0.5)
    value, holds = (_single_power if x.dtype == _F32 else _double_power)(size, y)
    is_whole = op("eq", op("round", y), y)
    value = op("select", op("and", is_whole, op("ne", op("round", half), half)), op("copysign", value, x), value)
    value = op("select", op("or", is_whole, op("le", 0.0, x)), value, math.nan)
    return Partial(value, op("and", holds, op("lt", size, math.inf)))


def _single_power(size: Expr, y: Expr) -> Partial:
    f, e = (cast(part, _F64) for part in _split_log(size))
    s = op("div", f, op("add", f, 2.0))
    log2 = op("fma", s, _horner(op("mul", s, s), series.LOG2_FOR_POWERS), e)
    log2 = op("select", op("lt", size, float(np.finfo(_F32).tiny)), -_BOUNDLESS_LOG2, log2)
    t = _at_least(_at_most(op("mul", log2, cast(y, _F64)), _MAX_EXP2_ARGUMENT), -_MAX_EXP2_ARGUMENT)
    n = op("round", t)
    value = op("mul", _horner(op("sub", t, n), (1.0, *series.EXP2_FOR_POWERS)), _power_of_two(n))
    return Partial(cast(value, _F32), op("lt", op("abs", y), math.inf))


def _double_power(size: Expr, y: Expr) -> Partial:
    """The logarithm and its product with y are each held as the sum of a high and a low part."""
    precision = PRECISIONS[_F64]
    high, low = _double_length_log(size)
    t, t_low = _exact_product(y, high)
    n = op("round", op("mul", t, 1 / math.log(2)))
    r, r_low = _exact_sum(op("fma", n, -precision.ln2[0], t), op("fma", n, -precision.ln2[1], op("fma", y, low, t_low)))
    head, tail = _exact_sum(const(1, _F64), r)
    tail = op("fma", op("mul", r, r), _horner(r, precision.exp), op("fma", r_low, head, tail))
    value = op("mul", op("add", head, tail), _power_of_two(n))
    is_normal = op("le", float(np.finfo(_F64).tiny), size)
    is_zero = op("and", op("eq", size, 0.0), op("lt", 0.0, y))
    in_range = op("and", is_normal, op("lt", op("abs", n), precision.bias - 1))
    return Partial(op("select", is_zero, 0.0, value), op("or", is_zero, in_range))


def _double_length_log(x: Expr) -> tuple[Expr, Expr]:
    """e * log(2) + 2 * atanh(s), of which the terms in e, s and s**3 need more than the precision of a float64."""
    (f, e), (ln2_high, ln2_low) = _split_log(x), PRECISIONS[_F64].ln2
    divisor, divisor_low = _exact_sum(const(2, _F64), f)
    inverse = op("div", 1.0, divisor)
    s = op("mul", f, inverse)
    s_low = op("mul", op("fma", op("neg", s), divisor_low, op("fma", op("neg", s), divisor, f)), inverse)
    square, square_low = _exact_product(s, s)
    cube, cube_low = _exact_product(square, s)
    two_thirds, *higher = series.LOG_DOUBLE
    factor, factor_low = _exact_sum(const(two_thirds, _F64), op("mul", square, _horner(square, higher)))
    factor_low = op("add", factor_low, 2.0**-53 / 3)  # what 2 / 3 lost when it was rounded
    rest, low = _exact_product(cube, factor)
    low = op("fma", op("fma", square_low, s, cube_low), factor, op("fma", cube, factor_low, low))
    # The slope of 2 * atanh(s) is 2 / (1 - s**2).
    low = op("fma", s_low, _horner(square, (2.0, 2.0, 2.0)), op("fma", e, ln2_low, low))
    high = op("mul", e, ln2_high)
    for term in (op("add", s, s), rest):
        high, lost = _exact_sum(high, term)
        low = op("add", low, lost)
    return _exact_sum(high, low)


def _exact_sum(larger: Expr, smaller: Expr) -> tuple[Expr, Expr]:
    """The rounded sum, and what the rounding lost. `larger` may also be zero, or have few significant bits."""
    total = op("add", larger, smaller)
    return total, op("add", op("sub", larger, total), smaller)


def _exact_product(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    product = op("mul", a, b)
    return product, op("fma", a, b, op("neg", product))


def _rem(x: Expr, y: Expr) -> Partial:
    size, divisor, precision = op("abs", x), op("abs", y), PRECISIONS[x.dtype]
    quotient = op("floor", op("div", size, divisor))
    rest = op("fma", op("neg", quotient), divisor, size)
    # The division may have rounded up to a whole number.
    rest = op("select", op("lt", rest, 0.0), op("add", rest, divisor), rest)
    # Below this divisor, the remainder could be subnormal.
    least = 2.0 ** (precision.fraction_bits + 1 - precision.bias)
    is_ordinary = op("and", op("le", least, divisor), op("lt", divisor, math.inf))
    holds = op("and", is_ordinary, op("lt", quotient, 2.0**precision.fraction_bits))
    return Partial(op("copysign", rest, x), holds)


# These are right whether or not "fma" is fused.
FUNCTIONS: dict[str, Callable[[Expr], Expr]] = {
    "exp": _exp,
    "expm1": _expm1,
    "log": _log,
    "log1p": _log1p,
    "tanh": _tanh,
    "logistic": _logistic,
    "erf": _erf,
}
# These are for processors on which it is.
FUSED_FUNCTIONS: dict[str, Callable[..., Expr | Partial]] = {
    "sin": functools.partial(_sine, quarter_turns=0),
    "cos": functools.partial(_sine, quarter_turns=1),
    "atan2": _atan2,
    "pow": _pow,
    "rem": _rem,
}
