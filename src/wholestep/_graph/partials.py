"""The derivatives of the scalar operations.

Each entry has, for each operand, `partial(g, y, *operands)`: g times the slope of the result y in that operand. None
is a slope of zero. A formula uses y where it can, and selects rather than multiplying by zero, which would let an
infinite g through as NaN.
"""

import math
from collections.abc import Callable

import numpy as np

from wholestep._graph import build, scalar
from wholestep._graph.core import Value


def _op(name: str) -> Callable[..., Value]:
    return lambda *operands: build.apply(name, *operands)


neg, add, sub, mul, div, eq, lt, select = map(_op, ("neg", "add", "sub", "mul", "div", "eq", "lt", "select"))
absolute, exp, log, sin, cos, power, nearest = map(_op, ("abs", "exp", "log", "sin", "cos", "pow", "round"))


def _gradient_if_greater(g: Value, loser: Value, winner: Value) -> Value:
    """All of g where `winner` is the greater, and half at a tie."""
    return select(lt(loser, winner), g, select(eq(loser, winner), mul(g, 0.5), 0))


def _pow_base(g: Value, y: Value, a: Value, b: Value) -> Value:
    constant = build.apply("and", eq(a, 0), eq(b, 0))  # the slope of x ** 0 at 0 is 0, not 0 * inf
    # A huge b is even, and b - 1 rounds to another even number, whose power has lost the sign of a.
    loses_sign = build.apply("and", lt(2.0 ** (np.finfo(b.dtype).nmant + 1), absolute(b)), lt(a, 0))
    return mul(g, mul(select(loses_sign, neg(b), b), power(a, select(constant, 1, sub(b, 1)))))


def _pow_exponent(g: Value, y: Value, a: Value, b: Value) -> Value:
    flat = build.apply("or", eq(a, 0), eq(y, 0))  # the slopes of 0 ** b and inf ** -b are 0, not 0 * inf
    return mul(g, mul(y, log(select(flat, 1, a))))


def squaring_scale(size: Value) -> Value:
    """A power of two that brings numbers of this size near 1, where their squares neither overflow nor underflow."""
    info, bits = np.finfo(size.dtype), np.dtype(f"i{size.dtype.itemsize}")
    bias = info.maxexp - 1
    reach = bias * 3 // 4  # the greatest exponent of a scale, which leaves room for the derivatives that it multiplies
    exponent = build.apply("shr", scalar.Bitcast(bits)(size), info.nmant)
    exponent = build.apply("min", build.apply("max", exponent, bias - reach), bias + reach)
    return scalar.Bitcast(size.dtype)(build.apply("shl", sub(2 * bias, exponent), info.nmant))


def _over_square_norm(x: Value, a: Value, b: Value) -> Value:
    """x / (a * a + b * b), where x is as large as a or b. It is 0 at the origin, and if either is infinite."""
    size = build.apply("max", absolute(a), absolute(b))
    scale = squaring_scale(size)
    a, b = mul(a, scale), mul(b, scale)
    slope = mul(div(mul(x, scale), add(mul(a, a), mul(b, b))), scale)
    return select(build.apply("or", eq(size, 0), eq(size, math.inf)), 0, slope)


PARTIALS: dict[str, tuple[Callable[..., Value] | None, ...]] = {
    "neg": (lambda g, y, x: neg(g),),
    "abs": (lambda g, y, x: select(eq(x, 0), 0, select(lt(x, 0), neg(g), g)),),
    "floor": (None,),
    "round": (None,),
    "sqrt": (lambda g, y, x: div(g, add(y, y)),),
    "exp": (lambda g, y, x: mul(g, y),),
    "expm1": (lambda g, y, x: mul(g, exp(x)),),
    "log": (lambda g, y, x: div(g, x),),
    "log1p": (lambda g, y, x: div(g, add(x, 1)),),
    "tanh": (lambda g, y, x: mul(g, sub(1, mul(y, y))),),
    "logistic": (lambda g, y, x: mul(g, mul(y, sub(1, y))),),
    "erf": (lambda g, y, x: mul(g, mul(exp(neg(mul(x, x))), 2 / math.sqrt(math.pi))),),
    "sin": (lambda g, y, x: mul(g, cos(x)),),
    "cos": (lambda g, y, x: neg(mul(g, sin(x))),),
    "add": (lambda g, y, a, b: g, lambda g, y, a, b: g),
    "sub": (lambda g, y, a, b: g, lambda g, y, a, b: neg(g)),
    "mul": (lambda g, y, a, b: mul(g, b), lambda g, y, a, b: mul(g, a)),
    "div": (lambda g, y, a, b: div(g, b), lambda g, y, a, b: neg(mul(div(g, b), y))),
    "rem": (lambda g, y, a, b: g, lambda g, y, a, b: mul(g, nearest(div(sub(y, a), b)))),
    "pow": (_pow_base, _pow_exponent),
    "atan2": (
        lambda g, y, a, b: mul(g, _over_square_norm(b, a, b)),
        lambda g, y, a, b: mul(g, _over_square_norm(neg(a), a, b)),
    ),
    "copysign": (lambda g, y, a, b: select(eq(a, 0), 0, select(eq(a, y), g, neg(g))), None),
    "max": (lambda g, y, a, b: _gradient_if_greater(g, b, a), lambda g, y, a, b: _gradient_if_greater(g, a, b)),
    "min": (lambda g, y, a, b: _gradient_if_greater(g, a, b), lambda g, y, a, b: _gradient_if_greater(g, b, a)),
    "select": (None, lambda g, y, c, a, b: select(c, g, 0), lambda g, y, c, a, b: select(c, 0, g)),
}
