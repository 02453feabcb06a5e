"""Convolutions and their transposes, on `[batch, channels, *space]`. The batch axis may be left out."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import wholestep as ws
from wholestep._array.array import ArrayLike
from wholestep._base.errors import ArgumentError, ShapeError
from wholestep._base.observing import unobserved_if_plain
from wholestep._base.options import check_bools
from wholestep._graph.contraction import Conv, rounding_of
from wholestep.nn import _arguments, init
from wholestep.nn._arguments import Sizes
from wholestep.nn._module import Module, Shapes
from wholestep.nn._parameters import Source
from wholestep.nn._scope import create_or_defer, require_built

_PAD_MODES: dict[str, Any] = {"zeros": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


@unobserved_if_plain
def conv1d(
    input: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> ws.Array:
    """Cross-correlate `[N, C, L]` with a weight `[out, C / groups, k]`. `padding` may be "same" or "valid"."""
    return _convolve("conv1d", 1, input, weight, bias, stride, padding, dilation, groups)


@unobserved_if_plain
def conv2d(
    input: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> ws.Array:
    """Cross-correlate `[N, C, H, W]` with a weight `[out, C / groups, kh, kw]`. `padding` may be "same" or "valid"."""
    return _convolve("conv2d", 2, input, weight, bias, stride, padding, dilation, groups)


@unobserved_if_plain
def conv3d(
    input: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> ws.Array:
    """`conv2d` for `[N, C, D, H, W]`, with a weight `[out, C / groups, kd, kh, kw]`.

    >>> nn.conv3d(ws.ones((1, 2, 4, 4, 4)), ws.ones((5, 2, 3, 3, 3))).shape
    (1, 5, 2, 2, 2)
    """
    return _convolve("conv3d", 3, input, weight, bias, stride, padding, dilation, groups)


def conv_transpose1d(
    input: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> ws.Array:
    """The transpose of `conv1d`, with a weight `[C, out / groups, k]`."""
    return _spread("conv_transpose1d", 1, input, weight, bias, stride, padding, output_padding, groups, dilation)


def conv_transpose2d(
    input: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> ws.Array:
    """The transpose of `conv2d`, with a weight `[C, out / groups, kh, kw]`."""
    return _spread("conv_transpose2d", 2, input, weight, bias, stride, padding, output_padding, groups, dilation)


def conv_transpose3d(
    input: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> ws.Array:
    """The transpose of `conv3d`, with a weight `[C, out / groups, kd, kh, kw]`.

    >>> nn.conv_transpose3d(ws.ones((1, 2, 4, 4, 4)), ws.ones((2, 5, 2, 2, 2)), stride=2).shape
    (1, 5, 8, 8, 8)
    """
    return _spread("conv_transpose3d", 3, input, weight, bias, stride, padding, output_padding, groups, dilation)


def _convolve(
    name: str,
    rank: int,
    input: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: int,
    padding_mode: str = "zeros",
) -> ws.Array:
    x, weight = _operands(name, rank, input, weight, groups, transposed=False)
    stride, dilation = (
        _arguments.sizes(name, "stride", stride, rank),
        _arguments.sizes(name, "dilation", dilation, rank),
    )
    pads = _pads(name, padding, weight.shape[2:], stride, dilation)
    batch = x if x.ndim == rank + 2 else x[None]
    if padding_mode != "zeros":
        batch, pads = ws.pad(batch, ((0, 0), (0, 0), *pads), mode=_PAD_MODES[padding_mode]), ((0, 0),) * rank
    conv = Conv("output", batch.shape, weight.shape, stride, pads, dilation, groups)
    if min(conv.output_shape[2:]) < 1:
        raise ShapeError(
            f"{name}: the filter {weight.shape[2:]} at dilation {dilation} is larger than the padded input "
            f"{conv.padded_space} (input shape {x.shape}). Pad more, or use a smaller filter."
        )
    y = _applied(name, conv, batch, weight, bias)
    return y if x.ndim == rank + 2 else y[0]


def _spread(
    name: str,
    rank: int,
    input: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None,
    stride: Sizes,
    padding: Sizes,
    output_padding: Sizes,
    groups: int,
    dilation: Sizes,
) -> ws.Array:
    x, weight = _operands(name, rank, input, weight, groups, transposed=True)
    stride, dilation = (
        _arguments.sizes(name, "stride", stride, rank),
        _arguments.sizes(name, "dilation", dilation, rank),
    )
    padding = _arguments.sizes(name, "padding", padding, rank, 0)
    extra = _output_padding(name, output_padding, stride, dilation)
    batch = x if x.ndim == rank + 2 else x[None]
    axes = zip(batch.shape[2:], weight.shape[2:], stride, padding, dilation, extra, strict=True)
    space = tuple((size - 1) * s - 2 * p + d * (taps - 1) + e + 1 for size, taps, s, p, d, e in axes)
    if min(*space, *batch.shape[2:]) < 1:
        raise ShapeError(f"{name} would give an output of size {space} from input shape {x.shape}. Pad less.")
    shape = (len(batch), weight.shape[1] * groups, *space)
    conv = Conv("input", shape, weight.shape, stride, tuple((p, p) for p in padding), dilation, groups)
    if conv.output_shape != batch.shape:  # an output padding of a stride or more has room for more windows
        batch = ws.pad(batch, [(0, full - size) for full, size in zip(conv.output_shape, batch.shape, strict=True)])
    y = _applied(name, conv, batch, weight, bias)
    return y if x.ndim == rank + 2 else y[0]


def _operands(
    name: str, rank: int, input: ArrayLike, weight: ArrayLike, groups: int, *, transposed: bool
) -> tuple[ws.Array, ws.Array]:
    weight = _arguments.floating(weight)
    x = _arguments.as_weights(name, input, weight)
    if weight.ndim != rank + 2 or 0 in weight.shape or len(weight) % _arguments.count(name, "groups", groups):
        raise ShapeError(
            f"{name} takes a weight of {rank + 2} axes, the first a multiple of groups={groups}, got {weight.shape}."
        )
    expected = len(weight) if transposed else weight.shape[1] * groups
    if (channels := _channels(name, rank, x)) != expected:
        raise ShapeError(
            f"{name} expects {expected} input channels, got {channels} (input shape {x.shape}). "
            "Channels come before the spatial axes. Change in_channels, or pass None and let nn.build infer it."
        )
    return x, weight


def _channels(name: str, rank: int, x: ws.Array) -> int:
    if x.ndim not in (rank + 1, rank + 2):
        raise _arguments.not_spatial(name, rank, x)
    return x.shape[-rank - 1]


def _pads(
    name: str, padding: Sizes | str, kernel: Sequence[int], stride: Sequence[int], dilation: Sequence[int]
) -> tuple[tuple[int, int], ...]:
    if not isinstance(padding, str):
        return tuple((p, p) for p in _arguments.sizes(name, "padding", padding, len(kernel), 0))
    _arguments.choice(name, "padding by name", padding, ("same", "valid"))
    if padding == "same" and max(stride) > 1:
        raise ArgumentError(f"{name} takes padding='same' only at stride 1, got {stride}. Give it as a number.")
    totals = (d * (taps - 1) if padding == "same" else 0 for taps, d in zip(kernel, dilation, strict=True))
    return tuple((total // 2, total - total // 2) for total in totals)


def _output_padding(name: str, value: Sizes, stride: Sequence[int], dilation: Sequence[int]) -> tuple[int, ...]:
    extra = _arguments.sizes(name, "output_padding", value, len(stride), 0)
    if any(e >= max(s, d) for e, s, d in zip(extra, stride, dilation, strict=True)):
        raise ArgumentError(
            f"{name} needs output_padding to be less than the stride {stride} or the dilation {dilation}, got {extra}."
        )
    return extra


def _applied(name: str, conv: Conv, batch: ws.Array, weight: ws.Array, bias: ArrayLike | None) -> ws.Array:
    """The convolution plus the bias, computed in the batch's dtype and rounded to the weight's."""
    conv = dataclasses.replace(conv, operand_dtype=rounding_of(batch.dtype))
    y = ws.Array(conv(batch._value, _arguments.widened(weight)._value))
    if bias is not None:
        y = y + _arguments.shaped(name, "a bias", bias, y.shape[1:2], y.dtype).reshape(-1, *(1,) * (y.ndim - 2))
    return _arguments.cast(y, weight.dtype)


class _Filters(Module):
    """The fields that a convolution and its transpose share."""

    _rank: ClassVar[int]
    weight: ws.Array
    bias: ws.Array | None

    def _set_geometry(
        self,
        in_channels: int | None,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes,
        dilation: Sizes,
        groups: int,
    ) -> None:
        name = type(self).__name__
        self.in_channels = in_channels
        self.out_channels = _arguments.count(name, "out_channels", out_channels)
        self.kernel_size = _arguments.sizes(name, "kernel_size", kernel_size, self._rank)
        self.stride = _arguments.sizes(name, "stride", stride, self._rank)
        self.dilation = _arguments.sizes(name, "dilation", dilation, self._rank)
        self.groups = _arguments.count(name, "groups", groups)

    def _set_weights(
        self, source: Source, bias: bool, weight_init: init.Initializer | None, bias_init: init.Initializer | None
    ) -> None:
        check_bools(source.layer, bias=bias)

        def create(layer: _Filters, size: int) -> None:
            layer.in_channels = _arguments.count(source.layer, "in_channels", size)
            ins, outs, groups = layer.in_channels, layer.out_channels, layer.groups
            if ins % groups or outs % groups:
                raise ArgumentError(f"{source.layer} cannot split {ins} to {outs} channels into {groups} equal groups.")
            layer.weight = source.make(0, weight_init or init.glorot_uniform(), layer._shapes()["weight"])
            layer.bias = source.make(1, bias_init or init.zeros, (outs,)) if bias else None

        create_or_defer(self, self.in_channels, create)

    def _shapes(self) -> Shapes:
        ins, outs = self.in_channels or 0, self.out_channels
        channels = (ins, outs // self.groups) if isinstance(self, _ConvTranspose) else (outs, ins // self.groups)
        return {"weight": (*channels, *self.kernel_size), "bias": (outs,)}


class _Conv(_Filters):
    def __init__(
        self,
        in_channels: int | None,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        *,
        weight_init: init.Initializer | None = None,
        bias_init: init.Initializer | None = None,
        dtype: Any = None,
        key: ws.Array | None = None,
    ) -> None:
        name = type(self).__name__
        self._set_geometry(in_channels, out_channels, kernel_size, stride, dilation, groups)
        pads = _pads(name, padding, self.kernel_size, self.stride, self.dilation)
        _arguments.choice(name, "padding_mode", padding_mode, _PAD_MODES)
        self.padding = padding if isinstance(padding, str) else tuple(before for before, _ in pads)
        self.padding_mode = padding_mode
        self._set_weights(Source(name, key, dtype), bias, weight_init, bias_init)

    def __call__(self, input: ArrayLike) -> ws.Array:
        name, x = type(self).__name__, ws.asarray(input)
        require_built(self, _channels(name, self._rank, x))
        geometry = (self.stride, self.padding, self.dilation, self.groups, self.padding_mode)
        return _convolve(name, self._rank, x, self.weight, self.bias, *geometry)


class _ConvTranspose(_Filters):
    def __init__(
        self,
        in_channels: int | None,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        *,
        weight_init: init.Initializer | None = None,
        bias_init: init.Initializer | None = None,
        dtype: Any = None,
        key: ws.Array | None = None,
    ) -> None:
        name = type(self).__name__
        self._set_geometry(in_channels, out_channels, kernel_size, stride, dilation, groups)
        self.padding = _arguments.sizes(name, "padding", padding, self._rank, 0)
        self.output_padding = _output_padding(name, output_padding, self.stride, self.dilation)
        self._set_weights(Source(name, key, dtype), bias, weight_init, bias_init)

    def __call__(self, input: ArrayLike) -> ws.Array:
        name, x = type(self).__name__, ws.asarray(input)
        require_built(self, _channels(name, self._rank, x))
        geometry = (self.stride, self.padding, self.output_padding, self.groups, self.dilation)
        return _spread(name, self._rank, x, self.weight, self.bias, *geometry)


class Conv1d(_Conv):
    """`conv1d` with its own weight and bias. `in_channels` may be None, for `nn.build` to infer."""

    _rank = 1


class Conv2d(_Conv):
    """A convolution layer, from `[N, in_channels, H, W]` to `[N, out_channels, H', W']`.

    Args:
        in_channels: The number of input channels, or None for `nn.build` to infer.
        out_channels: The number of output channels.
        kernel_size: The size of the filter. This and the next three take one int, or one for each axis.
        stride: The step between windows.
        padding: How much to add on each side, or "same" or "valid".
        dilation: The step between the elements of a window.
        groups: The number of groups of channels, each of which is convolved by itself.
        bias: Whether the layer has a bias.
        padding_mode: "zeros", "reflect", "replicate" or "circular".
        weight_init, bias_init, dtype, key: As for `nn.Linear`.

    Raises:
        ShapeError: In a call, the input has other channels, or is smaller than the filter.
        DTypeError: In a call, the input holds integers.

    Example:
        >>> nn.Conv2d(3, 16, 3, stride=2, padding=1)(ws.ones((8, 3, 32, 32))).shape
        (8, 16, 16, 16)
    """

    _rank = 2


class Conv3d(_Conv):
    """`conv3d` with its own weight and bias. `in_channels` may be None, for `nn.build` to infer.

    >>> nn.Conv3d(2, 5, 3)(ws.ones((1, 2, 4, 4, 4))).shape
    (1, 5, 2, 2, 2)
    """

    _rank = 3


class ConvTranspose1d(_ConvTranspose):
    """`conv_transpose1d` with its own weight and bias. `in_channels` may be None, for `nn.build` to infer."""

    _rank = 1


class ConvTranspose2d(_ConvTranspose):
    """`conv_transpose2d` with its own weight and bias. `in_channels` may be None, for `nn.build` to infer."""

    _rank = 2


class ConvTranspose3d(_ConvTranspose):
    """`conv_transpose3d` with its own weight and bias. `in_channels` may be None, for `nn.build` to infer.

    >>> nn.ConvTranspose3d(2, 5, 3)(ws.ones((1, 2, 4, 4, 4))).shape
    (1, 5, 6, 6, 6)
    """

    _rank = 3
