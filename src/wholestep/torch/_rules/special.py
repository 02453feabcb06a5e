"""The special functions that `torch.distributions` needs.

The gamma family is computed in float64, by stepping the argument up to where Stirling's series has converged.
"""

import math
from collections.abc import Callable
from typing import Any

import wholestep as ws
from wholestep._array.sampling import normal_probability, normal_quantile
from wholestep.torch._rules.operands import arithmetic, cast
from wholestep.torch._rules.registry import Operation, rule
from wholestep.torch._tensors import Unsupported

_STEPS = 10  # from this argument on, the series below are exact to float64's precision
_BERNOULLI_NUMBERS = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66, 12: -691 / 2730, 14: 7 / 6}
_TINY = 1e-5  # below this, erfinv is a straight line to ten digits, and 1 + x has lost them


def _series(x: ws.Array, divisor: Callable[[int], int]) -> ws.Array:
    """The sum of B(n) / (divisor(n) * x**n) over the Bernoulli numbers."""
    total, inverse_square = ws.zeros_like(x), 1 / (x * x)
    for n, number in reversed(_BERNOULLI_NUMBERS.items()):
        total = (total + number / divisor(n)) * inverse_square
    return total


def _reflected(x: ws.Array) -> tuple[ws.Array, list[ws.Array], ws.Array, ws.Array]:
    """x; the steps up from x, or from 1 - x if x is negative; where they end; and pi times x's distance from a pole."""
    x = cast(x, ws.float64)
    start = ws.where(x < 0, 1 - x, x)
    return x, [start + step for step in range(_STEPS)], start + _STEPS, math.pi * (x - ws.round(x))


@rule("lgamma")
def lgamma(op: Operation, x: ws.Array) -> Any:
    x, steps, far, angle = _reflected(x)
    stirling = (far - 0.5) * ws.log(far) - far + math.log(2 * math.pi) / 2 + far * _series(far, lambda n: n * (n - 1))
    # Each factor is at most 1, so that the product cannot overflow.
    y = stirling - ws.log(math.prod(step / far for step in steps)) - _STEPS * ws.log(far)
    y = ws.where(x < 0, ws.log(math.pi / ws.abs(ws.sin(angle))) - y, y)
    return ws.where(ws.isinf(x), math.inf, ws.where((x == 1) | (x == 2), 0, y))


@rule("digamma")
def digamma(op: Operation, x: ws.Array) -> Any:
    x, steps, far, angle = _reflected(x)
    y = ws.log(far) - 0.5 / far - _series(far, lambda n: n) - sum(1 / step for step in steps)
    return ws.where(x == 0, -1 / x, ws.where(x < 0, ws.where(angle == 0, math.nan, y - math.pi / ws.tan(angle)), y))


@rule("polygamma.default")
def polygamma(op: Operation, order: int, x: ws.Array) -> Any:
    if order > 1:
        raise Unsupported(f"calls polygamma of order {order}")
    if order == 0:
        return digamma(op, x)
    x, steps, far, angle = _reflected(x)
    y = (1 + 0.5 / far + _series(far, lambda n: 1)) / far + sum(1 / (step * step) for step in steps)
    return ws.where(x < 0, ws.square(math.pi / ws.sin(angle)) - y, y)


@rule("erfc")
@arithmetic
def erfc(op: Operation, x: ws.Array) -> Any:
    return 2 * normal_probability(x * -math.sqrt(2))


@rule("special_ndtri")
@arithmetic
def ndtri(op: Operation, p: ws.Array) -> Any:
    return ws.where((p == 0) | (p == 1), (p - 0.5) * math.inf, normal_quantile(p))


@rule("erfinv")
def erfinv(op: Operation, x: ws.Array) -> Any:
    size = ws.abs(x := cast(x, ws.float64))
    y = ws.where(size == 1, math.inf, normal_quantile((1 - size) / 2) * -math.sqrt(0.5))
    return ws.copysign(ws.where(size < _TINY, size * (math.sqrt(math.pi) / 2), y), x)
