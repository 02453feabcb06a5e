"""The fused attention that PyTorch uses on the CPU. With dropout it uses plain products and a softmax."""

import math
from typing import Any

import wholestep as ws
from wholestep import nn
from wholestep.nn._attention import masked_scores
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
