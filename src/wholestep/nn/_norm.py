"""Normalisation: over the batch, over the last axes, or over groups of channels."""

import math
from typing import Any, ClassVar

import wholestep as ws
from wholestep._array import dtypes
from wholestep._array.array import ArrayLike
from wholestep._base.errors import ArgumentError, ShapeError
from wholestep._base.observing import unobserved_if_plain
from wholestep._base.options import check_bools
from wholestep._graph.core import DType
from wholestep.nn import _arguments
from wholestep.nn._arguments import Sizes, cast, factor, widened
from wholestep.nn._hyperparameters import Real, as_field, as_input, real
from wholestep.nn._module import Buffer, Module, Shapes
from wholestep.nn._moments import standardize, unit_rms
from wholestep.nn._parameters import float_dtype
from wholestep.nn._scope import create_or_defer, is_training, require_built, update_buffer
from wholestep.nn._whole import kept_whole


@unobserved_if_plain
@kept_whole
def layer_norm(
    input: ArrayLike,
    normalized_shape: Sizes,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    eps: float = 1e-5,
) -> ws.Array:
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, over the last axes, which must be `normalized_shape`."""
    x, dtype = _input("layer_norm", input, weight)
    shape, axes = _last_axes("layer_norm", x, normalized_shape)
    y, _, _ = standardize(x, axes, factor("layer_norm", "eps", eps))
    return cast(_affine("layer_norm", y, weight, bias, shape), dtype)


@unobserved_if_plain
@kept_whole
def rms_norm(
    input: ArrayLike, normalized_shape: Sizes, weight: ArrayLike | None = None, eps: float | None = None
) -> ws.Array:
    """`x / sqrt(mean(x**2) + eps) * weight`, over the last axes.

    `eps` defaults to the epsilon of the dtype that it computes in, which is float32 for half precision.
    """
    x, dtype = _input("rms_norm", input, weight)
    shape, axes = _last_axes("rms_norm", x, normalized_shape)
    y = unit_rms(x, axes, float(ws.finfo(x.dtype).eps) if eps is None else factor("rms_norm", "eps", eps))
    return cast(_affine("rms_norm", y, weight, None, shape), dtype)


@unobserved_if_plain
@kept_whole
def group_norm(
    input: ArrayLike,
    num_groups: int,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    eps: float = 1e-5,
) -> ws.Array:
    """Standardise each example of `[N, C, ...]` over each group of channels. `weight` and `bias` are by channel."""
    (x, dtype), groups = _input("group_norm", input, weight), _arguments.count("group_norm", "num_groups", num_groups)
    if x.ndim < 2 or x.shape[1] % groups:
        raise ShapeError(
            f"group_norm takes [batch, channels, ...] with channels a multiple of {groups}, got {x.shape}."
        )
    grouped = x.reshape(len(x), groups, x.shape[1] // groups, *x.shape[2:])
    y = standardize(grouped, tuple(range(2, grouped.ndim)), factor("group_norm", "eps", eps))[0].reshape(x.shape)
    return cast(_affine("group_norm", y, weight, bias, x.shape[1:2], trailing=x.ndim - 2), dtype)


class _OverLastAxes(Module):
    weight: ws.Array | None
    bias: ws.Array | None

    def _set_weights(self, normalized_shape: Sizes | None, weight: bool, bias: bool, dtype: Any) -> None:
        name = type(self).__name__
        dtype = float_dtype(name, dtype)

        def create(layer: _OverLastAxes, sizes: Sizes) -> None:
            shape = layer.normalized_shape = _shape(name, sizes)
            layer.weight = ws.ones(shape, dtype=dtype) if weight else None
            layer.bias = ws.zeros(shape, dtype=dtype) if bias else None

        self.normalized_shape: tuple[int, ...] = ()
        create_or_defer(self, normalized_shape, create)

    def _shapes(self) -> Shapes:
        return dict.fromkeys(("weight", "bias"), _shape(type(self).__name__, self.normalized_shape))

    def _checked(self, input: ArrayLike) -> ws.Array:
        x = ws.asarray(input)
        require_built(self, x.shape[-1] if x.ndim else 0)
        _last_axes(type(self).__name__, x, self.normalized_shape)
        return x


class LayerNorm(_OverLastAxes):
    """`layer_norm` with its own weight and bias. A `normalized_shape` of None is the last axis, for `nn.build`."""

    def __init__(
        self,
        normalized_shape: Sizes | None,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        *,
        dtype: Any = None,
    ) -> None:
        check_bools("LayerNorm", elementwise_affine=elementwise_affine, bias=bias)
        self.eps = _arguments.number("LayerNorm", "eps", eps)
        self._set_weights(normalized_shape, elementwise_affine, elementwise_affine and bias, dtype)

    def __call__(self, input: ArrayLike) -> ws.Array:
        x = self._checked(input)
        return layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(_OverLastAxes):
    """`rms_norm` with its own weight. A `normalized_shape` of None is the last axis, for `nn.build`."""

    def __init__(
        self,
        normalized_shape: Sizes | None,
        eps: float | None = None,
        elementwise_affine: bool = True,
        *,
        dtype: Any = None,
    ) -> None:
        check_bools("RMSNorm", elementwise_affine=elementwise_affine)
        self.eps = None if eps is None else _arguments.number("RMSNorm", "eps", eps)
        self._set_weights(normalized_shape, elementwise_affine, False, dtype)

    def __call__(self, input: ArrayLike) -> ws.Array:
        x = self._checked(input)
        return rms_norm(x, self.normalized_shape, self.weight, self.eps)


class GroupNorm(Module):
    """`group_norm` with its own weight and bias. `num_channels` may be None, for `nn.build` to infer."""

    weight: ws.Array | None
    bias: ws.Array | None

    def __init__(
        self, num_groups: int, num_channels: int | None, eps: float = 1e-5, affine: bool = True, *, dtype: Any = None
    ) -> None:
        check_bools("GroupNorm", affine=affine)
        self.num_groups = _arguments.count("GroupNorm", "num_groups", num_groups)
        self.num_channels = num_channels
        self.eps = _arguments.number("GroupNorm", "eps", eps)
        dtype = float_dtype("GroupNorm", dtype)

        def create(layer: GroupNorm, size: int) -> None:
            layer.num_channels = _arguments.count("GroupNorm", "num_channels", size)
            if size % num_groups:
                raise ArgumentError(f"GroupNorm cannot split {size} channels into {num_groups} equal groups.")
            layer.weight = ws.ones(size, dtype=dtype) if affine else None
            layer.bias = ws.zeros(size, dtype=dtype) if affine else None

        create_or_defer(self, num_channels, create)

    def _shapes(self) -> Shapes:
        return dict.fromkeys(("weight", "bias"), (self.num_channels,))

    def __call__(self, input: ArrayLike) -> ws.Array:
        x = ws.asarray(input)
        if x.ndim < 2:
            raise ShapeError(f"GroupNorm takes input [batch, channels, ...], got shape {x.shape}.")
        require_built(self, x.shape[1])
        _require_channels("GroupNorm", "num_channels", self.num_channels, x)
        return group_norm(x, self.num_groups, self.weight, self.bias, self.eps)


class _BatchNorm(Module):
    _ranks: ClassVar[tuple[int, ...]]
    _form: ClassVar[str]
    weight: ws.Array | None
    bias: ws.Array | None
    running_mean: Any
    running_var: Any
    num_batches_tracked: Any

    _fractions = ("momentum",)

    def __init__(
        self,
        num_features: int | None,
        eps: float = 1e-5,
        momentum: Real | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *,
        dtype: Any = None,
    ) -> None:
        name = type(self).__name__
        check_bools(name, affine=affine, track_running_stats=track_running_stats)
        self.num_features = num_features
        self.eps = _arguments.number(name, "eps", eps)
        self.momentum = None if momentum is None else as_field(real(name, "momentum", momentum, high=1))
        dtype = float_dtype(name, dtype)

        def create(layer: _BatchNorm, size: int) -> None:
            layer.num_features = _arguments.count(name, "num_features", size)
            layer.weight = ws.ones(size, dtype=dtype) if affine else None
            layer.bias = ws.zeros(size, dtype=dtype) if affine else None
            layer.running_mean = layer.running_var = layer.num_batches_tracked = None
            if track_running_stats:
                layer.running_mean = Buffer(ws.zeros(size, dtype=dtype))
                layer.running_var = Buffer(ws.ones(size, dtype=dtype))
                layer.num_batches_tracked = Buffer(ws.zeros((), dtype=ws.int64))  # the dtype in PyTorch's files

        create_or_defer(self, num_features, create)

    def _shapes(self) -> Shapes:
        return dict.fromkeys(("weight", "bias", "running_mean", "running_var"), (self.num_features,))

    def __call__(self, input: ArrayLike) -> ws.Array:
        name, x = type(self).__name__, ws.asarray(input)
        if x.ndim not in self._ranks:
            raise ShapeError(f"{name} takes input {self._form}, got shape {x.shape}.")
        require_built(self, x.shape[1])
        _require_channels(name, "num_features", self.num_features, x)
        like = self.weight
        if like is None and self.running_mean is not None and dtypes.working(x.dtype) == x.dtype:
            like = widened(self.running_mean)  # the statistics are never of half precision, so such input stays so
        x, dtype = _input(name, x, like)
        if self.running_mean is None or is_training():
            y = _affine(name, self._by_batch(name, x), self.weight, self.bias, x.shape[1:2], trailing=x.ndim - 2)
        else:
            y = by_statistics(name, x, self.running_mean, self.running_var, self.weight, self.bias, self.eps)
        return cast(y, dtype)

    def _by_batch(self, name: str, x: ws.Array) -> ws.Array:
        if (values := len(x) * math.prod(x.shape[2:])) < 2:
            raise ShapeError(
                f"{name} needs at least 2 values in each channel for a batch's variance, got input shape {x.shape}. "
                "Use larger batches, or leave out a short last one with drop_last=True."
            )
        y, mean, variance = standardize(x, (0, *range(2, x.ndim)), self.eps)
        if self.running_mean is not None:
            self._track(mean.reshape(-1), variance.reshape(-1) * (values / (values - 1)))
        return ws.asarray(y)

    def _track(self, mean: ws.Array, variance: ws.Array) -> None:
        update_buffer(self, "num_batches_tracked", self.num_batches_tracked + 1)
        share = 1 / ws.astype(self.num_batches_tracked, mean.dtype) if self.momentum is None else self.momentum
        share, rest = as_input(share), as_input(1 - share)
        before = widened(self.running_mean)
        after = before + share * (mean - before)
        # Rounding stops the average a few units in the last place short of a constant channel's value. Divided by a
        # variance of 0, that gap would be a huge output in inference.
        is_stuck = (after == before) & (variance == 0) & (self.momentum != 0)
        update_buffer(self, "running_mean", ws.where(is_stuck, mean, after))
        update_buffer(self, "running_var", rest * widened(self.running_var) + share * variance)


class BatchNorm1d(_BatchNorm):
    """`BatchNorm2d` for `[N, C]` or `[N, C, L]`."""

    _ranks, _form = (2, 3), "[batch, channels] or [batch, channels, length]"


class BatchNorm2d(_BatchNorm):
    """Standardises each channel of `[N, C, H, W]`: in training by the batch, and otherwise by running statistics.

    Training moves those by the share `momentum`; with None, every batch counts the same. It raises `ShapeError` on
    fewer than 2 values a channel. `num_features` may be None, for `nn.build` to infer.
    """

    _ranks, _form = (4,), "[batch, channels, height, width]"


@kept_whole
def by_statistics(
    name: str,
    input: ws.Array,
    mean: ws.Array,
    variance: ws.Array,
    weight: ArrayLike | None,
    bias: ArrayLike | None,
    eps: float,
) -> ws.Array:
    """Batch norm in inference: each channel of `[N, C, ...]` is standardised by the statistics that are given."""
    column = (input.shape[1], *(1,) * (input.ndim - 2))
    y = (input - widened(mean).reshape(column)) * (1 / ws.sqrt(widened(variance).reshape(column) + eps))
    return _affine(name, y, weight, bias, input.shape[1:2], trailing=input.ndim - 2)


def _input(name: str, input: ArrayLike, weight: ArrayLike | None) -> tuple[ws.Array, DType]:
    """The input to compute on, and the dtype of the result."""
    if weight is None:
        return _arguments.working(input)
    weight = _arguments.floating(weight)
    return _arguments.as_weights(name, input, weight), weight.dtype


def _shape(name: str, sizes: Sizes) -> tuple[int, ...]:
    return _arguments.sizes(
        name, "normalized_shape", sizes, max(len(sizes), 1) if isinstance(sizes, list | tuple) else 1
    )


def _last_axes(name: str, x: ws.Array, sizes: Sizes) -> tuple[tuple[int, ...], tuple[int, ...]]:
    shape = _shape(name, sizes)
    if x.shape[-len(shape) :] != shape:
        raise ShapeError(
            f"{name} expects input whose shape ends in {shape}, got {x.shape}. "
            "Change normalized_shape, or pass None and let nn.build infer it."
        )
    return shape, tuple(range(x.ndim - len(shape), x.ndim))


def _require_channels(name: str, setting: str, expected: int | None, x: ws.Array) -> None:
    if x.shape[1] != expected:
        raise ShapeError(
            f"{name} expects {expected} channels on axis 1, got {x.shape[1]} (input shape {x.shape}). "
            f"Change {setting}, or pass None and let nn.build infer it."
        )


def _affine(
    name: str, y: ws.Array, weight: ArrayLike | None, bias: ArrayLike | None, shape: tuple[int, ...], trailing: int = 0
) -> ws.Array:
    if weight is not None:
        y = y * _arguments.shaped(name, "a weight", weight, shape, y.dtype).reshape(*shape, *(1,) * trailing)
    if bias is not None:
        y = y + _arguments.shaped(name, "a bias", bias, shape, y.dtype).reshape(*shape, *(1,) * trailing)
    return y
