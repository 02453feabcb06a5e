"""Lengths of vectors, and distances and angles between them. At a vector of zeros, each has a finite gradient."""

import math

import wholestep as ws
from wholestep._array.array import ArrayLike
from wholestep._base.errors import ShapeError
from wholestep._base.options import check_bools
from wholestep.nn import _arguments
from wholestep.nn._activations import relu
from wholestep.nn._arguments import cast, factor, working
from wholestep.nn._denominators import reduced


def normalize(input: ArrayLike, p: float = 2.0, axis: int | tuple[int, ...] = 1, eps: float = 1e-12) -> ws.Array:
    """`x / max(norm(x), eps)`, with the p-norm along `axis`.

    >>> nn.normalize([[0.0, 2.0]]).tolist()
    [[0.0, 1.0]]
    """
    x, dtype = working(input)
    axes = tuple(
        _arguments.axis_of("normalize", one, x) for one in (axis if isinstance(axis, tuple | list) else [axis])
    )
    norms = ws.linalg.vector_norm(x, axis=axes, keepdims=True, ord=_order("normalize", p))
    eps = factor("normalize", "eps", eps)
    return cast(x / ws.where(norms < eps, eps, norms), dtype)


def cosine_similarity(x1: ArrayLike, x2: ArrayLike, axis: int = 1, eps: float = 1e-8) -> ws.Array:
    """The cosine of the angle between vectors along `axis`, after broadcasting. A norm below `eps` counts as `eps`.

    >>> nn.cosine_similarity([[2.0, 0.0]], [[3.0, 0.0], [0.0, 1.0]]).tolist()
    [1.0, 0.0]
    """
    (a, first), (b, second) = working(x1), working(x2)
    whole = ws.broadcast_arrays(a, b)[0]
    axis = _arguments.axis_of("cosine_similarity", axis, whole)

    def unit(x: ws.Array) -> ws.Array:
        # Only the axis of the vectors is broadcast first, so that comparing every pair takes each norm once.
        shape = [*(1,) * (whole.ndim - x.ndim), *x.shape]
        shape[axis] = whole.shape[axis]
        return normalize(ws.broadcast_to(x, tuple(shape)), axis=axis, eps=factor("cosine_similarity", "eps", eps))

    return cast((unit(a) * unit(b)).sum(axis=axis), ws.result_type(first, second))


def pairwise_distance(
    x1: ArrayLike, x2: ArrayLike, p: float = 2.0, eps: float = 1e-6, keepdims: bool = False
) -> ws.Array:
    """The p-norm of `x1 - x2 + eps` along the last axis.

    >>> nn.pairwise_distance([[3.0, 4.0]], [[0.0, 0.0]], eps=0).tolist()
    [5.0]
    """
    name, (a, first), (b, second) = "pairwise_distance", working(x1), working(x2)
    check_bools(name, keepdims=keepdims)
    norms = ws.linalg.vector_norm(a - b + factor(name, "eps", eps), axis=-1, keepdims=keepdims, ord=_order(name, p))
    return cast(norms, ws.result_type(first, second))


def triplet_margin_loss(
    anchor: ArrayLike,
    positive: ArrayLike,
    negative: ArrayLike,
    margin: float = 1.0,
    p: float = 2.0,
    eps: float = 1e-6,
    swap: bool = False,
    *,
    reduction: str = "mean",
) -> ws.Array:
    """`max(0, d(anchor, positive) - d(anchor, negative) + margin)`, where d is `pairwise_distance`.

    With `swap`, the negative's distance is to the nearer of the other two. The three have one number of axes, and an
    axis of size 1 before the last is broadcast, as for several negatives to each anchor.

    >>> float(nn.triplet_margin_loss([[0.0]], [[2.0]], [[1.0]], eps=0))
    2.0
    """
    name, (a, dtype) = "triplet_margin_loss", working(anchor)
    check_bools(name, swap=swap)
    near, far = cast(positive, a.dtype), cast(negative, a.dtype)
    if not a.ndim or len({(x.ndim, x.shape[-1:]) for x in (a, near, far)}) > 1:
        raise ShapeError(
            f"{name} needs three arrays with the same number of axes and the same last axis, "
            f"got {a.shape}, {near.shape} and {far.shape}."
        )
    p, eps = _order(name, p), factor(name, "eps", eps)
    apart = pairwise_distance(a, far, p, eps)
    if swap:
        apart = ws.minimum(apart, pairwise_distance(near, far, p, eps))
    losses = relu(factor(name, "margin", margin) + pairwise_distance(a, near, p, eps) - apart)
    return reduced(name, losses, reduction, dtype, losses)


def _order(name: str, p: float) -> float:
    return _arguments.number(name, "p", p, low=-math.inf)
