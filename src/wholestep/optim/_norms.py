"""The norm of a whole tree, in one pass over it and without overflow or underflow."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import wholestep as ws
from wholestep.nn._arguments import working


def global_norm(tree: Any) -> ws.Array:
    """The Euclidean norm of all the leaves of a tree, taken as one vector. At 0, its gradient is 0."""
    if not (leaves := ws.tree.leaves(tree)):
        return ws.zeros(())
    root, scale = scaled_norm(leaves)
    return root / scale


def scaled_norm(leaves: Sequence[Any], negligible: float = 0.0) -> tuple[ws.Array, ws.Array]:
    """The norm times a power of two that keeps it in range, and that power. One below `negligible` may be inexact."""
    arrays = [working(leaf)[0] for leaf in leaves]
    dtype = ws.result_type(*{x.dtype for x in arrays})
    return _scaled_norm([ws.astype(x, dtype, copy=False) for x in arrays], negligible)  # type: ignore[no-any-return]


@functools.partial(ws.custom_jvp, nondiff_argnums=(1,))
def _scaled_norm(leaves: list[ws.Array], negligible: float) -> tuple[ws.Array, ws.Array]:
    """Blue's method: sum the squares as they are, scaled down and scaled up, and choose the total that stayed in range.

    No sum waits for another, so they share one pass over memory.
    """
    # In float32, whose numbers are below 2**128, these are 2**-80, 2**86 and 2**-40.
    bits = math.frexp(float(ws.finfo(leaves[0].dtype).max))[1]
    down, up, least = (2.0 ** (bits * share // 64) for share in (-40, 43, -20))
    factors = (1.0, down, up) if negligible < least else (1.0, down)
    # The sums of one leaf are made together, since the compiler merges only nearby sweeps of an array.
    parts = [[ws.square(x if factor == 1 else x * factor).sum() for factor in factors] for x in leaves]
    plain, large, *small = (functools.reduce(operator.add, terms) for terms in zip(*parts, strict=True))
    squares, scale = ws.where(plain == math.inf, large, plain), ws.where(plain == math.inf, down, ws.ones_like(plain))
    if small:
        is_small = plain < least * least
        squares, scale = ws.where(is_small, small[0], squares), ws.where(is_small, up, scale)
    return ws.sqrt(squares), scale


@_scaled_norm.defjvp
def _scaled_norm_jvp(negligible: float, primals: tuple[Any], tangents: tuple[Any]) -> tuple[Any, Any]:
    root, scale = _scaled_norm(primals[0], negligible)
    divisor = ws.where(root == 0, 1, root)
    slope = _sum([x * scale / divisor * t for x, t in zip(primals[0], tangents[0], strict=True)])
    return (root, scale), (slope * scale, ws.zeros_like(scale))


def _sum(arrays: Sequence[ws.Array]) -> ws.Array:
    return functools.reduce(operator.add, [x.sum() for x in arrays])
