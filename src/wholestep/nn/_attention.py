"""Attention. L is the number of queries, S the number of keys, and E the width of either."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import wholestep as ws
from wholestep._array.array import ArrayLike
from wholestep._base.errors import ArgumentError, ShapeError
from wholestep._base.observing import unobserved_if_plain
from wholestep._base.options import check_bools
from wholestep.nn import _arguments, init
from wholestep.nn._arguments import cast, widened
from wholestep.nn._attending import attend
from wholestep.nn._dropout import key_if_dropping
from wholestep.nn._hyperparameters import Real, as_field, is_on, real
from wholestep.nn._linear import Linear, linear
from wholestep.nn._module import Module, Shapes
from wholestep.nn._parameters import Source


@unobserved_if_plain
def scaled_dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    attn_mask: ArrayLike | None = None,
    dropout_p: Real = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    dropout_key: ws.Array | None = None,
) -> ws.Array:
    """`softmax(query @ key.mT * scale) @ value`, for shapes `[..., L, E]`, `[..., S, E]` and `[..., S, width]`.

    `scale` defaults to `1 / sqrt(E)`. `attn_mask` broadcasts to `[..., L, S]`: a boolean one is True where attention
    is allowed, and a floating one is added to the scores. With `is_causal`, query i sees keys 0 to i. A query that
    may see nothing gives zeros. With `enable_gqa`, each head of key and value serves a group of query heads.
    """
    name = "scaled_dot_product_attention"
    check_bools(name, is_causal=is_causal, enable_gqa=enable_gqa)
    (q, k, v), dtypes = zip(*map(_arguments.working, (query, key, value)), strict=True)
    shapes = f"got {q.shape}, {k.shape} and {v.shape}"
    if enable_gqa:
        if min(q.ndim, k.ndim, v.ndim) < 3 or any(not x.shape[-3] or q.shape[-3] % x.shape[-3] for x in (k, v)):
            raise ShapeError(f"{name} needs the query's heads, on axis -3, to be a multiple of the others', {shapes}.")
        k, v = (ws.repeat(x, q.shape[-3] // x.shape[-3], axis=-3) for x in (k, v))
    if min(q.ndim, k.ndim, v.ndim) < 2 or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise ShapeError(f"{name} takes query [..., L, E], key [..., S, E] and value [..., S, width], {shapes}.")
    if is_on(real(name, "dropout_p", dropout_p, high=1)) and dropout_key is None:
        raise ArgumentError(
            f"{name} needs a dropout_key for dropout_p={dropout_p}. In a layer, pass nn.next_key(self) when "
            "nn.is_training(), and otherwise dropout_p=0."
        )
    masks = [] if attn_mask is None else [ws.asarray(attn_mask)]
    mixed, _ = attend(name, q, k, v, masks, is_causal, scale, dropout_p, dropout_key)
    return cast(mixed, ws.result_type(*dtypes))


class MultiheadAttention(Module):
    """Attention with several heads, between a projection of each input and a projection of the output.

    Inputs are `[length, batch, features]`, or `[batch, length, features]` with `batch_first`, or lack the batch axis.
    """

    _fractions = ("dropout",)

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: Real = 0.0,
        bias: bool = True,
        *,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        dtype: Any = None,
        key: ws.Array | None = None,
    ) -> None:
        name = "MultiheadAttention"
        check_bools(name, bias=bias, batch_first=batch_first)
        width = self.embed_dim = _arguments.count(name, "embed_dim", embed_dim)
        self.num_heads = _arguments.count(name, "num_heads", num_heads)
        if width % num_heads:
            raise ArgumentError(f"{name} cannot split embed_dim={width} into {num_heads} equal heads.")
        self.kdim = width if kdim is None else _arguments.count(name, "kdim", kdim)
        self.vdim = width if vdim is None else _arguments.count(name, "vdim", vdim)
        self.dropout = as_field(real(name, "dropout", dropout, high=1))
        self.batch_first = batch_first
        source, glorot = Source(name, key, dtype), init.glorot_uniform()
        if self.kdim == self.vdim == width:
            self.in_proj_weight = source.make(0, glorot, (3 * width, width))
        else:
            self.q_proj_weight = source.make(0, glorot, (width, width))
            self.k_proj_weight = source.make(1, glorot, (width, self.kdim))
            self.v_proj_weight = source.make(2, glorot, (width, self.vdim))
        self.in_proj_bias = source.make(3, init.zeros, (3 * width,)) if bias else None
        self.out_proj = Linear(width, width, bias, dtype=dtype, key=ws.random.fold_in(source.key, 4))

    def _shapes(self) -> Shapes:
        width = self.embed_dim
        if self.kdim == self.vdim == width:
            return {"in_proj_weight": (3 * width, width), "in_proj_bias": (3 * width,)}
        inputs = {"q_proj_weight": width, "k_proj_weight": self.kdim, "v_proj_weight": self.vdim}
        return {name: (width, size) for name, size in inputs.items()} | {"in_proj_bias": (3 * width,)}

    def __call__(
        self,
        query: ArrayLike,
        key: ArrayLike,
        value: ArrayLike,
        key_padding_mask: ArrayLike | None = None,
        need_weights: bool = True,
        attn_mask: ArrayLike | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[ws.Array, ws.Array | None]:
        """The output, and the weights `[batch, L, S]`, or `[batch, heads, L, S]` if not averaged, or None.

        As in PyTorch, a boolean mask here is True where attention is *not* allowed, and a floating one is added.
        `key_padding_mask` is `[batch, S]`; `attn_mask` is `[L, S]` or `[batch * heads, L, S]`.
        `is_causal` needs no mask.
        """
        switches = {"need_weights": need_weights, "average_attn_weights": average_attn_weights, "is_causal": is_causal}
        check_bools("MultiheadAttention", **switches)
        inputs = [ws.asarray(x) for x in (query, key, value)]
        self._check(*inputs)
        is_batched, is_self = inputs[0].ndim == 3, query is key is value
        q, k, v = (self._heads(x) for x in self._projected(inputs, is_self))  # [batch, heads, length, E / heads]
        batch, heads, queries, keys = (*q.shape[:3], k.shape[2])
        masks = []
        if key_padding_mask is not None:
            shape = (batch, keys) if is_batched else (keys,)
            masks.append(_allowing("key_padding_mask", key_padding_mask, [shape]).reshape(batch, 1, 1, keys))
        if attn_mask is not None:
            mask = _allowing("attn_mask", attn_mask, [(queries, keys), (batch * heads, queries, keys)])
            masks.append(mask if mask.ndim == 2 else mask.reshape(batch, heads, queries, keys))
        dropout_key = key_if_dropping(self, self.dropout)
        mixed, weights = attend("MultiheadAttention", q, k, v, masks, is_causal, None, self.dropout, dropout_key)
        mixed = mixed.transpose((0, 2, 1, 3) if self.batch_first else (2, 0, 1, 3))
        output = self.out_proj(mixed.reshape(inputs[0].shape))
        if not need_weights:
            return output, None
        weights = cast(weights.mean(axis=1) if average_attn_weights else weights, output.dtype)
        return output, weights if is_batched else weights[0]

    def _check(self, q: ws.Array, k: ws.Array, v: ws.Array) -> None:
        batch_axis = 0 if self.batch_first else 1
        if not (
            q.ndim == k.ndim in (2, 3)
            and k.shape[:-1] == v.shape[:-1]
            and (q.shape[-1], k.shape[-1], v.shape[-1]) == (self.embed_dim, self.kdim, self.vdim)
            and (q.ndim == 2 or q.shape[batch_axis] == k.shape[batch_axis])
        ):
            form = "[batch, {}, {}]" if self.batch_first else "[{}, batch, {}]"
            raise ShapeError(
                f"MultiheadAttention with batch_first={self.batch_first} takes "
                f"query {form.format('L', self.embed_dim)}, key {form.format('S', self.kdim)} "
                f"and value {form.format('S', self.vdim)}, got {q.shape}, {k.shape} and {v.shape}."
            )

    def _projected(self, inputs: Sequence[ws.Array], is_self: bool) -> Sequence[ws.Array]:
        """The queries, keys and values. For weights of half precision they are float32, and not rounded."""
        width = self.embed_dim
        if self.kdim == self.vdim == width:
            if is_self:
                joined = linear(inputs[0], widened(self.in_proj_weight), self.in_proj_bias)
                return ws.unstack(joined.reshape(*joined.shape[:-1], 3, width), axis=-2)
            weights = ws.unstack(self.in_proj_weight.reshape(3, width, width))
        else:
            weights = (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight)
        biases = (None,) * 3 if self.in_proj_bias is None else ws.unstack(self.in_proj_bias.reshape(3, width))
        return [linear(*operands) for operands in zip(inputs, map(widened, weights), biases, strict=True)]

    def _heads(self, x: ws.Array) -> ws.Array:
        x = x if x.ndim == 3 else ws.expand_dims(x, axis=0 if self.batch_first else 1)
        split = x.reshape(*x.shape[:2], self.num_heads, self.embed_dim // self.num_heads)
        return split.transpose((0, 2, 1, 3) if self.batch_first else (1, 2, 0, 3))


def _allowing(name: str, mask: ArrayLike, shapes: Sequence[tuple[int, ...]]) -> ws.Array:
    """A mask of `MultiheadAttention`, turned round to be True where attention is allowed."""
    mask = ws.asarray(mask)
    if mask.shape not in shapes:
        raise ShapeError(f"MultiheadAttention needs {name} of shape {' or '.join(map(str, shapes))}, got {mask.shape}.")
    return ~mask if mask.dtype == np.bool_ else mask
