"""The arithmetic of attention. L is the number of queries, S the number of keys, and E the width of either."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import wholestep as ws
from wholestep._array.arguments import broadcasts_to
from wholestep._base.errors import DTypeError, ShapeError
from wholestep._graph.attention import Attention, Weighting
from wholestep._graph.contraction import rounding_of
from wholestep._graph.core import Shape, Value, Values, bind, tape, trace
from wholestep._graph.scalar import is_float
from wholestep.nn import _arguments
from wholestep.nn._activations import softmax
from wholestep.nn._arguments import cast
from wholestep.nn._dropout import dropout, dropout_at, dropout_operands
from wholestep.nn._hyperparameters import Real, is_on

# With fewer queries or keys than these, storing the weights is faster than computing them again for the gradient.
_MIN_BLOCKED_QUERIES = 32
_MIN_BLOCKED_KEYS = 256


def is_long(queries: int, keys: int) -> bool:
    """Whether attention of this size is worth computing in blocks."""
    return queries >= _MIN_BLOCKED_QUERIES and keys >= _MIN_BLOCKED_KEYS


def attend(
    name: str,
    q: ws.Array,
    k: ws.Array,
    v: ws.Array,
    masks: Sequence[ws.Array],
    is_causal: bool,
    scale: Any = None,
    dropout_p: Real = 0.0,
    dropout_key: ws.Array | None = None,
) -> tuple[ws.Array, ws.Array]:
    """The mixed values and the weights. In a compiled function, the weights take memory only if they are used."""
    weights = _weights(masked_scores(name, q, k, masks, is_causal, scale), bool(masks))
    if dropout_key is not None:
        weights = dropout(weights, dropout_p, key=dropout_key)
    *batch, queries, keys = weights.shape
    is_regular = q.dtype == k.dtype == v.dtype == weights.dtype and broadcasts_to(v.shape[:-2], tuple(batch))
    if not (tape.tracing and is_long(queries, keys) and is_regular and weights.size and not getattr(scale, "ndim", 0)):
        return weights @ v, weights
    scale = _scale(name, q, scale)
    if type(scale) not in (int, float):  # it may differ from call to call
        q, scale = q * scale, 1.0
    operands = [mask if mask.dtype == np.bool_ else cast(mask, q.dtype) for mask in masks]
    is_dropping = dropout_key is not None and is_on(dropout_p)
    if dropout_key is not None and is_dropping:
        operands += dropout_operands(weights.shape, weights.dtype, dropout_p, dropout_key)
    weighting = Weighting(float(scale), is_causal, len(masks), rounding_of(q.dtype), _dropped if is_dropping else None)
    return _apply_call(weighting, weights.shape, (q, k, v), operands), weights


def masked_scores(
    name: str, q: ws.Array, k: ws.Array, masks: Sequence[ws.Array], is_causal: bool, scale: float | None
) -> ws.Array:
    scores: ws.Array = (q @ k.mT) * _scale(name, q, scale)
    for mask in masks:
        if not broadcasts_to(mask.shape, scores.shape):
            raise ShapeError(f"{name} cannot broadcast a mask of shape {mask.shape} to the scores' {scores.shape}.")
        if mask.dtype == np.bool_:
            scores = ws.where(mask, scores, -math.inf)
        elif is_float(mask.dtype):
            scores = scores + cast(mask, scores.dtype)
        else:
            raise DTypeError(f"{name} takes a boolean or floating mask, got {mask.dtype.name}. Use .astype(ws.bool).")
    if is_causal:
        queries, keys = (ws.arange(size, dtype=ws.int32) for size in scores.shape[-2:])
        scores = ws.where(keys <= queries[:, None], scores, -math.inf)
    return scores


def _scale(name: str, q: ws.Array, scale: Any) -> Any:
    return 1 / math.sqrt(max(q.shape[-1], 1)) if scale is None else _arguments.factor(name, "scale", scale)


def _weights(scores: ws.Array, has_masks: bool) -> ws.Array:
    if not has_masks:
        return softmax(scores, -1)
    is_blind = (scores == -math.inf).all(axis=-1, keepdims=True)
    return ws.where(is_blind, 0, softmax(ws.where(is_blind, 0, scores), -1))


def _apply_call(
    weighting: Weighting, shape: Shape, attended: Sequence[ws.Array], operands: Sequence[ws.Array]
) -> ws.Array:
    """The mixed values, as a named call that a target may compute in blocks. `shape` is that of the scores."""

    def body(*inputs: Value) -> Values:
        q, k, v, *rest = map(ws.Array, inputs)
        masks, dropping = rest[: weighting.masks], rest[weighting.masks :]
        scores = masked_scores("attention", q, k, masks, weighting.is_causal, weighting.scale)
        weights = _weights(scores, bool(masks))
        mixed = (dropout_at(weights, *dropping) if dropping else weights) @ v
        scores = ws.stop_gradient(scores)
        peak = scores.max(axis=-1, keepdims=True)
        peak = ws.where(peak == -math.inf, 0, peak)
        total = ws.exp(ws.where(scores == math.inf, 0, scores - peak)).sum(axis=-1, keepdims=True)
        return [x._value for x in (mixed, peak, ws.where(total == 0, 0, 1 / total) if masks else 1 / total)]

    arrays = [ws.broadcast_to(x, (*shape[:-2], *x.shape[-2:])) for x in attended]
    arrays += [x.reshape((1,) * (len(shape) - x.ndim) + x.shape) for x in operands]
    graph, captured = trace(body, [x._value.type for x in arrays])
    assert not captured
    return ws.Array(bind(Attention("attention", graph, weighting, len(operands)), [x._value for x in arrays])[0])


def _dropped(*values: Value) -> Value:
    return dropout_at(*map(ws.Array, values))._value
