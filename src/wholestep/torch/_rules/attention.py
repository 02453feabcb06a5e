"""Attention: PyTorch's fused operations, and the long attention that it would take apart into products."""

import functools
import math
from typing import Any

import torch

import wholestep as ws
from wholestep import nn
from wholestep._graph.contraction import rounding_products
from wholestep.nn._attending import is_long, masked_scores
from wholestep.nn._hyperparameters import is_on
from wholestep.nn._transformer import residual
from wholestep.torch._rules.operands import cast, pulled_back, widened
from wholestep.torch._rules.products import bfloat16_products
from wholestep.torch._rules.reductions import logsumexp
from wholestep.torch._rules.registry import Operation, function_rule, rule


def _attended(q: ws.Array, k: ws.Array, v: ws.Array, is_causal: bool, **options: Any) -> ws.Array:
    return nn.scaled_dot_product_attention(q, k, v, is_causal=is_causal, enable_gqa=q.shape[1] != k.shape[1], **options)


@rule("_scaled_dot_product_flash_attention_for_cpu")
@bfloat16_products
@widened
def attention(
    op: Operation, q: ws.Array, k: ws.Array, v: ws.Array, dropout: float = 0.0, is_causal: bool = False, **options: Any
) -> Any:
    """The second result is the logarithm of each softmax's total. The derivative here has no use for it."""
    masks = [mask] if (mask := options.get("attn_mask")) is not None else []
    keys = ws.repeat(k, q.shape[1] // k.shape[1], axis=1)
    log_totals = logsumexp(op, masked_scores(op.name, q, keys, masks, is_causal, options.get("scale")), [-1])
    return _attended(q, k, v, is_causal, **options), ws.where(log_totals == -math.inf, 0, log_totals)


@rule("_scaled_dot_product_flash_attention_for_cpu_backward")
@bfloat16_products
@widened
def attention_backward(
    op: Operation, grad: ws.Array, q: ws.Array, k: ws.Array, v: ws.Array, *rest: Any, **options: Any
) -> Any:
    *_, is_causal = rest
    return pulled_back(lambda q, k, v: _attended(q, k, v, is_causal, **options), grad, q, k, v)


def _is_long_and_unfused(
    query: Any, key: Any, value: Any, attn_mask: Any = None, dropout_p: Any = 0.0, *rest: Any, **options: Any
) -> bool:
    """Whether PyTorch would store all the weights, although the user has not chosen that with `sdpa_kernel`."""
    if query.is_nested or min(query.ndim, key.ndim) < 2 or not is_long(query.shape[-2], key.shape[-2]):
        return False
    if not torch.backends.cuda.flash_sdp_enabled() or (attn_mask is not None and attn_mask.requires_grad):
        return False
    return bool(dropout_p > 0) or query.ndim != 4 or query.shape[-1] != value.shape[-1]


@function_rule(torch.nn.functional.scaled_dot_product_attention, when=_is_long_and_unfused)
def unfused_attention(
    op: Operation,
    query: ws.Array,
    key: ws.Array,
    value: ws.Array,
    attn_mask: ws.Array | None = None,
    dropout_p: Any = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    """Autocast has not yet narrowed the arguments to the result's dtype. PyTorch adds even a boolean mask."""
    q, k, v = (cast(x, op.result.dtype) for x in (query, key, value))
    if attn_mask is not None:
        attn_mask = ws.where(attn_mask, 0.0, -math.inf) if attn_mask.dtype == ws.bool else ws.stop_gradient(attn_mask)
    dropout_key = op.key() if is_on(dropout_p) else None
    with rounding_products(q.dtype if q.dtype == ws.bfloat16 else None):
        return nn.scaled_dot_product_attention(
            q, k, v, attn_mask, dropout_p, is_causal, dropout_key=dropout_key, **options
        )


@rule("_transformer_encoder_layer_fwd")
@widened
def encoder_layer(op: Operation, x: ws.Array, width: int, heads: int, *rest: Any) -> Any:
    """The fused form of `TransformerEncoderLayer`, which `torch.compile` hands over for inference."""
    projections, (uses_gelu, norm_first, eps), norms, linears = rest[:4], rest[4:7], rest[7:11], rest[11:15]
    mask, mask_kind = (*rest[15:], None, None)[:2]
    if mask is not None:  # it marks the places that are left out. Kind 1 has a row for each example
        mask = (mask[:, None, None] if mask_kind == 1 else mask) == 0

    def attend(x: ws.Array) -> ws.Array:
        packed = nn.linear(x, *projections[:2]).reshape(*x.shape[:2], 3, heads, width // heads)
        q, k, v = ws.unstack(packed.transpose(2, 0, 3, 1, 4))
        mixed = nn.scaled_dot_product_attention(q, k, v, attn_mask=mask)
        return nn.linear(mixed.swapaxes(1, 2).reshape(x.shape), *projections[2:])

    def feed_forward(x: ws.Array) -> ws.Array:
        hidden = nn.linear(x, *linears[:2])
        return nn.linear(nn.gelu(hidden) if uses_gelu else nn.relu(hidden), *linears[2:])

    for block, (weight, bias) in ((attend, norms[:2]), (feed_forward, norms[2:])):
        norm = functools.partial(nn.layer_norm, normalized_shape=width, weight=weight, bias=bias, eps=eps)
        x = residual(x, block, norm, norm_first)
    return x
