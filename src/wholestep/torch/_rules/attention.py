"""The fused attention that PyTorch uses on the CPU. With dropout it uses plain products and a softmax."""

import functools
import math
from typing import Any

import wholestep as ws
from wholestep import nn
from wholestep.nn._attending import masked_scores
from wholestep.nn._transformer import residual
from wholestep.torch._rules.operands import pulled_back, widened
from wholestep.torch._rules.reductions import logsumexp
from wholestep.torch._rules.registry import Operation, rule


def _attended(q: ws.Array, k: ws.Array, v: ws.Array, is_causal: bool, **options: Any) -> ws.Array:
    return nn.scaled_dot_product_attention(q, k, v, is_causal=is_causal, enable_gqa=q.shape[1] != k.shape[1], **options)


@rule("_scaled_dot_product_flash_attention_for_cpu")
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
@widened
def attention_backward(
    op: Operation, grad: ws.Array, q: ws.Array, k: ws.Array, v: ws.Array, *rest: Any, **options: Any
) -> Any:
    *_, is_causal = rest
    return pulled_back(lambda q, k, v: _attended(q, k, v, is_causal, **options), grad, q, k, v)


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
