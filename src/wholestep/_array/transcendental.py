"""Elementwise exponential, trigonometric and hyperbolic functions. Integers give float32.

Those that are not scalar operations of the graph are formulas, and their derivatives are the formulas'. So each is
written to be smooth wherever the function is, and a branch that is not chosen is fed a harmless number: an infinity
there would turn the gradient into NaN.
"""

import functools
import math

from wholestep._array import dtypes
from wholestep._array.array import Array, ArrayLike
from wholestep._array.elementwise import FLOATING, constant, elementwise, is_infinite, select
from wholestep._graph import build
from wholestep._graph.build import apply
from wholestep._graph.core import Value
from wholestep._graph.partials import squaring_scale

_add, _sub, _mul, _div = (functools.partial(apply, op) for op in ("add", "sub", "mul", "div"))
_LARGE = 2.0**28  # beyond this, x * x + 1 is x * x even in float64


def exp(x: ArrayLike, /) -> Array:
    """e ** x."""
    return elementwise("exp", FLOATING, "exp", x)


def expm1(x: ArrayLike, /) -> Array:
    """exp(x) - 1, accurate near 0."""
    return elementwise("expm1", FLOATING, "expm1", x)


def log(x: ArrayLike, /) -> Array:
    """The natural logarithm."""
    return elementwise("log", FLOATING, "log", x)


def log1p(x: ArrayLike, /) -> Array:
    """log(1 + x), accurate near 0."""
    return elementwise("log1p", FLOATING, "log1p", x)


def log2(x: ArrayLike, /) -> Array:
    """The logarithm to base 2."""
    return elementwise("log2", FLOATING, lambda a: _logarithm(a, 2), x)


def log10(x: ArrayLike, /) -> Array:
    """The logarithm to base 10."""
    return elementwise("log10", FLOATING, lambda a: _logarithm(a, 10), x)


def logaddexp(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """log(exp(x1) + exp(x2)), without overflow."""
    return elementwise("logaddexp", FLOATING, _logaddexp, x1, x2)


def logistic(x: ArrayLike, /) -> Array:
    """1 / (1 + exp(-x)), without overflow."""
    return elementwise("logistic", FLOATING, "logistic", x)


def erf(x: ArrayLike, /) -> Array:
    """The error function."""
    return elementwise("erf", FLOATING, "erf", x)


def sin(x: ArrayLike, /) -> Array:
    """The sine of x radians."""
    return elementwise("sin", FLOATING, "sin", x)


def cos(x: ArrayLike, /) -> Array:
    """The cosine of x radians."""
    return elementwise("cos", FLOATING, "cos", x)


def tan(x: ArrayLike, /) -> Array:
    """The tangent of x radians."""
    return elementwise("tan", FLOATING, lambda a: _div(apply("sin", a), apply("cos", a)), x)


def asin(x: ArrayLike, /) -> Array:
    """The inverse sine, in [-pi/2, pi/2]."""
    return elementwise("asin", FLOATING, lambda a: apply("atan2", a, _other_leg(a)), x)


def acos(x: ArrayLike, /) -> Array:
    """The inverse cosine, in [0, pi]."""
    return elementwise("acos", FLOATING, lambda a: apply("atan2", _other_leg(a), a), x)


def atan(x: ArrayLike, /) -> Array:
    """The inverse tangent, in [-pi/2, pi/2]."""
    return elementwise("atan", FLOATING, lambda a: apply("atan2", a, 1), x)


def atan2(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """The angle of the point (x2, x1), in [-pi, pi]."""
    return elementwise("atan2", FLOATING, "atan2", x1, x2)


def hypot(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """sqrt(x1**2 + x2**2), without overflow. At the origin its gradient is 0."""
    return elementwise("hypot", FLOATING, _hypot, x1, x2)


def sinh(x: ArrayLike, /) -> Array:
    """The hyperbolic sine."""
    return elementwise("sinh", FLOATING, _sinh, x)


def cosh(x: ArrayLike, /) -> Array:
    """The hyperbolic cosine."""
    return elementwise("cosh", FLOATING, _cosh, x)


def tanh(x: ArrayLike, /) -> Array:
    """The hyperbolic tangent."""
    return elementwise("tanh", FLOATING, "tanh", x)


def asinh(x: ArrayLike, /) -> Array:
    """The inverse hyperbolic sine."""
    return elementwise("asinh", FLOATING, _asinh, x)


def acosh(x: ArrayLike, /) -> Array:
    """The inverse hyperbolic cosine."""
    return elementwise("acosh", FLOATING, _acosh, x)


def atanh(x: ArrayLike, /) -> Array:
    """The inverse hyperbolic tangent."""
    return elementwise("atanh", FLOATING, _atanh, x)


def _logarithm(x: Value, base: int) -> Value:
    # Taking out the nearest power of the base first makes the logarithm of such a power a whole number.
    reach = int(-math.log(dtypes.finfo(x.dtype).smallest_normal, base)) - 1
    nearest = build.cast(apply("round", _div(apply("log", x), math.log(base))), dtypes.int32)
    exponent = build.cast(apply("max", apply("min", nearest, reach), -reach), x.dtype)
    return _add(exponent, _div(apply("log", _div(x, apply("pow", base, exponent))), math.log(base)))


def _logaddexp(x: Value, y: Value) -> Value:
    ordered = apply("lt", y, x)
    high, low = select(ordered, x, y), select(ordered, y, x)
    gap = select(apply("and", apply("eq", x, y), is_infinite(x)), 0, _sub(low, high))
    return _add(high, apply("log1p", apply("exp", gap)))


def _other_leg(x: Value) -> Value:
    """sqrt(1 - x * x), without cancellation near 1 and -1."""
    return _mul(apply("sqrt", _sub(1, x)), apply("sqrt", _add(1, x)))


def _hypot(x: Value, y: Value) -> Value:
    size = apply("max", apply("abs", x), apply("abs", y))
    scale = squaring_scale(size)
    a, b, origin = _mul(x, scale), _mul(y, scale), apply("eq", size, 0)
    length = _div(apply("sqrt", select(origin, 1, _add(_mul(a, a), _mul(b, b)))), scale)
    return select(apply("or", is_infinite(x), is_infinite(y)), math.inf, select(origin, 0, length))


def _halves(x: Value) -> tuple[Value, Value]:
    """expm1 of x / 2 and of -x / 2. Half angles keep every intermediate finite while the result is."""
    half = _mul(x, 0.5)
    return apply("expm1", half), apply("expm1", apply("neg", half))


def _sinh(x: Value) -> Value:
    up, down = _halves(x)
    return _mul(_sub(up, down), _add(_mul(_add(up, down), 0.5), 1))


def _cosh(x: Value) -> Value:
    twice_sinh = _sub(*_halves(x))
    return _add(_mul(_mul(twice_sinh, 0.5), twice_sinh), 1)


def _log_of_double(x: Value, large: Value) -> Value:
    return _add(apply("log", select(large, x, 1)), math.log(2))


def _asinh(x: Value) -> Value:
    sign = select(apply("lt", x, 0), -1, constant(x, 1))
    size = _mul(x, sign)
    large = apply("lt", _LARGE, size)
    a = select(large, 1, size)
    near = apply("log1p", _mul(a, _add(1, _div(a, _add(1, apply("sqrt", _add(1, _mul(a, a))))))))
    return _mul(select(large, _log_of_double(size, large), near), sign)


def _acosh(x: Value) -> Value:
    large = apply("lt", _LARGE, x)
    excess = _sub(select(large, 2, x), 1)
    near = apply("log1p", _add(excess, _mul(apply("sqrt", excess), apply("sqrt", _add(excess, 2)))))
    return select(large, _log_of_double(x, large), near)


def _atanh(x: Value) -> Value:
    return _mul(_sub(apply("log1p", x), apply("log1p", apply("neg", x))), 0.5)
