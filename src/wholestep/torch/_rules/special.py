"""The special functions that `torch.distributions` needs."""

import math
from typing import Any

import wholestep as ws
from wholestep._array.sampling import normal_probability, normal_quantile
from wholestep.torch._rules.operands import arithmetic
from wholestep.torch._rules.registry import Operation, rule
from wholestep.torch._tensors import Unsupported


@rule("lgamma")
@arithmetic
def lgamma(op: Operation, x: ws.Array) -> Any:
    return ws.lgamma(x)


@rule("digamma")
@arithmetic
def digamma(op: Operation, x: ws.Array) -> Any:
    return ws.digamma(x)


@rule("polygamma.default")
@arithmetic
def polygamma(op: Operation, order: int, x: ws.Array) -> Any:
    if order > 1:
        raise Unsupported(f"calls polygamma of order {order}")
    return ws.jvp(ws.digamma, (x,), (ws.ones_like(x),))[order]


@rule("erfc")
@arithmetic
def erfc(op: Operation, x: ws.Array) -> Any:
    return 2 * normal_probability(x * -math.sqrt(2))


@rule("special_ndtri")
@arithmetic
def ndtri(op: Operation, p: ws.Array) -> Any:
    return ws.where((p == 0) | (p == 1), (p - 0.5) * math.inf, normal_quantile(p))


@rule("erfinv")
@arithmetic
def erfinv(op: Operation, x: ws.Array) -> Any:
    return ws.erfinv(x)
