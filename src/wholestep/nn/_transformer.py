"""The transformer's layers and stacks, with PyTorch's fields.

Inputs are `[length, batch, d_model]`, or `[batch, length, d_model]` with `batch_first`, or lack the batch axis. Masks
are those of `MultiheadAttention`: a boolean one is True where attention is forbidden, and a floating one is added.
"""

import math
from collections.abc import Callable
from typing import Any, ClassVar, TypeAlias

import wholestep as ws
from wholestep._array.array import ArrayLike
from wholestep._base.errors import ArgumentError
from wholestep._base.options import check_bools
from wholestep.nn import _arguments
from wholestep.nn._activations import gelu, relu
from wholestep.nn._attention import MultiheadAttention
from wholestep.nn._dropout import Dropout
from wholestep.nn._editing import replace
from wholestep.nn._hyperparameters import Real
from wholestep.nn._linear import Linear
from wholestep.nn._module import Module
from wholestep.nn._norm import LayerNorm

_Map: TypeAlias = Callable[[ws.Array], ws.Array]
_Mask: TypeAlias = ArrayLike | None

_ACTIVATIONS: dict[str, _Map] = {"relu": relu, "gelu": gelu}


def residual(x: ws.Array, block: _Map, norm: _Map, norm_first: bool) -> ws.Array:
    """A block with a connection round it, and a norm either before the block or after the sum."""
    return x + block(norm(x)) if norm_first else norm(x + block(x))


class _Layer(Module):
    _attentions: ClassVar[tuple[str, ...]]
    self_attn: MultiheadAttention
    norm1: LayerNorm
    norm2: LayerNorm
    dropout1: Dropout
    dropout2: Dropout

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: Real = 0.1,
        activation: str | _Map = "relu",
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        *,
        dtype: Any = None,
        key: ws.Array | None = None,
    ) -> None:
        name = type(self).__name__
        check_bools(name, batch_first=batch_first, norm_first=norm_first, bias=bias)
        if isinstance(activation, type) or not callable(activation):
            _arguments.choice(name, "activation, unless it is a function or a layer,", activation, _ACTIVATIONS)
        first, second, *keys = ws.random.split(ws.random.next_key() if key is None else key, 4)
        for field, own in zip(self._attentions, keys, strict=False):
            attention = MultiheadAttention(d_model, nhead, dropout, bias, batch_first=batch_first, dtype=dtype, key=own)
            setattr(self, field, attention)
        self.linear1 = Linear(d_model, dim_feedforward, bias, dtype=dtype, key=first)
        self.dropout = Dropout(dropout)
        self.linear2 = Linear(dim_feedforward, d_model, bias, dtype=dtype, key=second)
        self.norm_first = norm_first
        for block in range(1, len(self._attentions) + 2):
            setattr(self, f"norm{block}", LayerNorm(d_model, layer_norm_eps, bias=bias, dtype=dtype))
            setattr(self, f"dropout{block}", Dropout(dropout))
        self.activation = _ACTIVATIONS[activation] if isinstance(activation, str) else activation

    def _attend_to_self(self, input: ArrayLike, mask: _Mask, padding: _Mask, is_causal: bool) -> ws.Array:
        def attend(x: ws.Array) -> ws.Array:
            return self.dropout1(self.self_attn(x, x, x, padding, False, mask, is_causal=is_causal)[0])

        weight = self.linear1.weight
        x = _arguments.cast(_arguments.as_weights(type(self).__name__, input, weight), weight.dtype)
        return residual(x, attend, self.norm1, self.norm_first)

    def _feed_forward(self, x: ws.Array, norm: _Map, dropout: _Map) -> ws.Array:
        def block(x: ws.Array) -> ws.Array:
            return dropout(self.linear2(self.dropout(self.activation(self.linear1(x)))))

        return residual(x, block, norm, self.norm_first)


class TransformerEncoderLayer(_Layer):
    """Self-attention and then a feed-forward network, each with a residual connection and a layer norm.

    The norm follows the sum, or with `norm_first` comes before the block. `activation` is "relu", "gelu", a function or
    a layer.

    >>> nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)(ws.ones((3, 5, 8))).shape
    (3, 5, 8)
    """

    _attentions = ("self_attn",)

    def __call__(
        self, src: ArrayLike, src_mask: _Mask = None, src_key_padding_mask: _Mask = None, is_causal: bool = False
    ) -> ws.Array:
        """The masks are those of `MultiheadAttention`, and `is_causal` needs none."""
        x = self._attend_to_self(src, src_mask, src_key_padding_mask, is_causal)
        return self._feed_forward(x, self.norm2, self.dropout2)


class TransformerDecoderLayer(_Layer):
    """`TransformerEncoderLayer` with attention to an encoder's output, the memory, between its two blocks.

    >>> nn.TransformerDecoderLayer(8, 2, 16)(ws.ones((5, 3, 8)), ws.ones((7, 3, 8)), tgt_is_causal=True).shape
    (5, 3, 8)
    """

    _attentions = ("self_attn", "multihead_attn")
    multihead_attn: MultiheadAttention
    norm3: LayerNorm
    dropout3: Dropout

    def __call__(
        self,
        tgt: ArrayLike,
        memory: ArrayLike,
        tgt_mask: _Mask = None,
        memory_mask: _Mask = None,
        tgt_key_padding_mask: _Mask = None,
        memory_key_padding_mask: _Mask = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> ws.Array:
        """The masks are those of `MultiheadAttention`, and a switch for causality needs none."""

        def attend(x: ws.Array) -> ws.Array:
            mixed, _ = self.multihead_attn(
                x, memory, memory, memory_key_padding_mask, False, memory_mask, is_causal=memory_is_causal
            )
            return self.dropout2(mixed)

        x = self._attend_to_self(tgt, tgt_mask, tgt_key_padding_mask, tgt_is_causal)
        return self._feed_forward(residual(x, attend, self.norm2, self.norm_first), self.norm3, self.dropout3)


class _Stack(Module):
    def _set_layers(self, layer: Module, num_layers: int, norm: _Map | None) -> None:
        name = type(self).__name__
        if not isinstance(layer, Module):
            raise ArgumentError(f"{name} takes a layer to copy, such as nn.{name}Layer(512, 8), got {layer!r}.")
        self.num_layers = _arguments.count(name, "num_layers", num_layers)
        self.layers = [_copied(layer) for _ in range(num_layers)]
        self.norm = norm

    def _run(self, x: Any, *arguments: Any, **options: Any) -> ws.Array:
        for layer in self.layers:
            x = layer(x, *arguments, **options)
        return ws.asarray(x) if self.norm is None else self.norm(x)


class TransformerEncoder(_Stack):
    """`num_layers` copies of a layer, and then any `norm`. As in PyTorch, the copies start from equal weights.

    `enable_nested_tensor` chooses a kernel in PyTorch, and changes nothing here.

    >>> encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16), 2, nn.LayerNorm(8))
    >>> encoder(ws.ones((5, 3, 8)), is_causal=True).shape
    (5, 3, 8)
    """

    def __init__(
        self, encoder_layer: Module, num_layers: int, norm: _Map | None = None, enable_nested_tensor: bool = True
    ) -> None:
        check_bools("TransformerEncoder", enable_nested_tensor=enable_nested_tensor)
        self._set_layers(encoder_layer, num_layers, norm)

    def __call__(
        self, src: ArrayLike, mask: _Mask = None, src_key_padding_mask: _Mask = None, is_causal: bool | None = None
    ) -> ws.Array:
        """Each layer gets the same masks."""
        return self._run(src, src_mask=mask, src_key_padding_mask=src_key_padding_mask, is_causal=is_causal or False)


class TransformerDecoder(_Stack):
    """`num_layers` copies of a layer, and then any `norm`. As in PyTorch, the copies start from equal weights.

    >>> nn.TransformerDecoder(nn.TransformerDecoderLayer(8, 2, 16), 2)(ws.ones((5, 3, 8)), ws.ones((7, 3, 8))).shape
    (5, 3, 8)
    """

    def __init__(self, decoder_layer: Module, num_layers: int, norm: _Map | None = None) -> None:
        self._set_layers(decoder_layer, num_layers, norm)

    def __call__(
        self,
        tgt: ArrayLike,
        memory: ArrayLike,
        tgt_mask: _Mask = None,
        memory_mask: _Mask = None,
        tgt_key_padding_mask: _Mask = None,
        memory_key_padding_mask: _Mask = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> ws.Array:
        """Each layer gets the same memory and masks."""
        return self._run(
            tgt,
            memory,
            tgt_mask=tgt_mask,
            memory_mask=memory_mask,
            tgt_key_padding_mask=tgt_key_padding_mask,
            memory_key_padding_mask=memory_key_padding_mask,
            tgt_is_causal=tgt_is_causal or False,
            memory_is_causal=memory_is_causal,
        )


class Transformer(Module):
    """An encoder and a decoder, each with a last norm. Every layer draws weights of its own.

    `custom_encoder` and `custom_decoder` take the place of the stacks that the other arguments describe.

    >>> model = nn.Transformer(8, 2, 1, 1, 16)
    >>> model(ws.ones((7, 3, 8)), ws.ones((5, 3, 8)), tgt_mask=model.generate_square_subsequent_mask(5)).shape
    (5, 3, 8)
    """

    def __init__(
        self,
        d_model: int = 512,
        nhead: int = 8,
        num_encoder_layers: int = 6,
        num_decoder_layers: int = 6,
        dim_feedforward: int = 2048,
        dropout: Real = 0.1,
        activation: str | _Map = "relu",
        custom_encoder: Module | None = None,
        custom_decoder: Module | None = None,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        *,
        dtype: Any = None,
        key: ws.Array | None = None,
    ) -> None:
        def stack(kind: Any, layer_kind: Callable[..., _Layer], depth: int, key: ws.Array) -> Any:
            sizes, options = (d_model, nhead, dim_feedforward), (layer_norm_eps, batch_first, norm_first, bias)
            layers = [
                layer_kind(*sizes, dropout, _copied(activation), *options, dtype=dtype, key=own)
                for own in ws.random.split(key, _arguments.count("Transformer", "each number of layers", depth))
            ]
            norm = LayerNorm(d_model, layer_norm_eps, bias=bias, dtype=dtype)
            return replace(kind(layers[0], depth, norm), "layers", layers)

        first, second = ws.random.split(ws.random.next_key() if key is None else key)
        self.encoder: Any = custom_encoder
        self.decoder: Any = custom_decoder
        if custom_encoder is None:
            self.encoder = stack(TransformerEncoder, TransformerEncoderLayer, num_encoder_layers, first)
        if custom_decoder is None:
            self.decoder = stack(TransformerDecoder, TransformerDecoderLayer, num_decoder_layers, second)
        self.d_model, self.nhead, self.batch_first = d_model, nhead, batch_first

    def __call__(
        self,
        src: ArrayLike,
        tgt: ArrayLike,
        src_mask: _Mask = None,
        tgt_mask: _Mask = None,
        memory_mask: _Mask = None,
        src_key_padding_mask: _Mask = None,
        tgt_key_padding_mask: _Mask = None,
        memory_key_padding_mask: _Mask = None,
        src_is_causal: bool | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> ws.Array:
        """The decoder's output for `tgt`, given the encoder's for `src`."""
        memory = self.encoder(src, mask=src_mask, src_key_padding_mask=src_key_padding_mask, is_causal=src_is_causal)
        masks = (tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask)
        return ws.asarray(self.decoder(tgt, memory, *masks, tgt_is_causal, memory_is_causal))

    @staticmethod
    def generate_square_subsequent_mask(sz: int, *, dtype: Any = None) -> ws.Array:
        """The causal mask `[sz, sz]`, to add to scores: minus infinity above the diagonal, and 0 elsewhere."""
        return ws.triu(ws.full((sz, sz), -math.inf, dtype=ws.float32 if dtype is None else dtype), k=1)


def _copied(layer: Any) -> Any:
    """A layer with arrays of its own, since no array may be at two paths."""
    return ws.tree.map(ws.Array.copy, layer) if isinstance(layer, Module) else layer
