"""Looking up rows of a table, singly and in bags."""

from typing import Any

import torch

import wholestep as ws
from wholestep import nn
from wholestep._array import dtypes
from wholestep.torch._rules.indexing import checked
from wholestep.torch._rules.operands import cast, widened
from wholestep.torch._rules.reductions import norm
from wholestep.torch._rules.registry import Operation, function_rule, rule
from wholestep.torch._tensors import Unsupported

_SUM, _MEAN, _MAX = range(3)  # PyTorch's codes for the modes of a bag
_NORM_EPS = 1e-7  # that it adds to a row's norm before dividing by it


@rule("embedding")
def embedding(op: Operation, weight: ws.Array, indices: ws.Array, *options_of_the_gradient: Any) -> Any:
    return nn.embedding(indices, weight)


@rule("embedding_dense_backward")
@widened
def embedding_backward(
    op: Operation, grad: ws.Array, indices: ws.Array, rows: int, padding: int, by_frequency: bool
) -> Any:
    indices = checked(indices, rows)
    if by_frequency:
        grad = grad / ws.zeros(rows, dtype=grad.dtype).at[indices].add(1)[indices][..., None]
    grad = grad if padding < 0 else ws.where((indices == padding)[..., None], 0, grad)
    return ws.zeros(op.result.shape, dtype=grad.dtype).at[indices].add(grad)


@rule("embedding_renorm")
def limit_norms(op: Operation, weight: ws.Array, indices: ws.Array, limit: Any, order: Any) -> Any:
    """An embedding with a `max_norm` first shortens the rows that it will look up."""
    rows = weight[indices := indices.reshape(-1)]
    lengths = norm(cast(rows, dtypes.working(rows.dtype)), order, (1,))[:, None]
    return weight.at[indices].set(
        cast(ws.where(lengths > limit, rows * (limit / (lengths + _NORM_EPS)), rows), rows.dtype)
    )


def _has_equal_bags(input: torch.Tensor, weight: torch.Tensor, **options: Any) -> bool:
    unusual = ("offsets", "max_norm", "scale_grad_by_freq", "sparse")
    is_plain = all(options[name] is None or options[name] is False for name in unusual) and options["mode"] != "max"
    return is_plain and input.ndim == 2 and not input.is_floating_point() and weight.numel() > 0


@function_rule(torch.nn.functional.embedding_bag, when=_has_equal_bags)
def equal_bags(op: Operation, input: ws.Array, weight: ws.Array, **options: Any) -> Any:
    """Below this function the bags are given by offsets, which hide that they have one size."""
    return nn.embedding_bag(
        input, weight, **{name: options[name] for name in ("mode", "per_sample_weights", "padding_idx")}
    )


def _members(indices: ws.Array, offsets: ws.Array, bags: int, padding: int) -> tuple[ws.Array, ws.Array, ws.Array]:
    """The bag of each index, whether it counts, and the size of each bag."""
    bag = ws.searchsorted(cast(offsets, ws.int64), ws.arange(len(indices), dtype=ws.int64), side="right") - 1
    counts = (bag < bags) & (indices != padding)
    bag = ws.clip(bag, 0, bags - 1)
    return bag, counts, ws.zeros(bags, dtype=ws.int32).at[bag].add(cast(counts, ws.int32))


@rule("_embedding_bag", "_embedding_bag_forward_only")
@widened
def embedding_bag(
    op: Operation,
    weight: ws.Array,
    indices: ws.Array,
    offsets: ws.Array,
    by_frequency: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    factors: ws.Array | None = None,
    has_last_offset: bool = False,
    padding: int = -1,
) -> Any:
    """The other results are only for the derivatives, which work out all but the rows of the maxima again."""
    shape = op.result.shape
    op.require((offsets[0] == 0) & (offsets[-1] <= len(indices)) & (offsets[1:] >= offsets[:-1]).all())
    if not indices.size:
        return 0, 0, 0, 0
    bag, counts, sizes = _members(indices, offsets, shape[0], padding)
    rows, counts, zeros = nn.embedding(indices, weight), counts[:, None], ws.zeros(shape, dtype=weight.dtype)
    if mode != _MAX:
        totals = zeros.at[bag].add(ws.where(counts, rows if factors is None else rows * factors[:, None], 0))
        return totals if mode == _SUM else totals / ws.maximum(sizes, 1)[:, None], 0, 0, 0
    peaks = (zeros - ws.inf).at[bag].max(ws.where(counts, rows, -ws.inf))
    last = len(indices) - 1
    first = (
        ws.full(shape, last).at[bag].min(ws.where(counts & (rows == peaks[bag]), ws.arange(last + 1)[:, None], last))
    )
    return (
        ws.where(sizes[:, None] > 0, peaks, 0),
        0,
        0,
        indices[first] if op.results[3] == (shape, indices.dtype) else 0,
    )


@rule("_embedding_bag_backward")
@widened
def embedding_bag_backward(op: Operation, grad: ws.Array, indices: ws.Array, offsets: ws.Array, *rest: Any) -> Any:
    peak_rows, rows, by_frequency, mode, _, factors = rest[2:8]
    padding = rest[8] if len(rest) > 8 else -1
    if not indices.size or not grad.size:
        return 0
    bag, counts, sizes = _members(indices, offsets, len(grad), padding)
    if mode == _MAX:
        zeros = ws.zeros(op.result.shape, dtype=grad.dtype)
        return zeros.at[peak_rows, ws.arange(grad.shape[1])].add(ws.where(sizes[:, None] > 0, grad, 0))
    if by_frequency:
        raise Unsupported("uses an EmbeddingBag with scale_grad_by_freq")
    if mode == _MEAN:
        grad = grad / ws.maximum(sizes, 1)[:, None]
    grad = grad[bag]
    grad = ws.where(counts[:, None], grad if factors is None else grad * factors[:, None], 0)
    return embedding_backward(op, grad, indices, rows, -1, False)


@rule("_embedding_bag_per_sample_weights_backward")
@widened
def factors_backward(
    op: Operation, grad: ws.Array, weight: ws.Array, indices: ws.Array, offsets: ws.Array, *rest: Any
) -> Any:
    _, _, padding = (*rest, -1)[:3]
    bag, counts, _ = _members(indices, offsets, len(grad), padding)
    return ws.where(counts, (grad[bag] * nn.embedding(indices, weight)).sum(axis=1), 0)
