"""Normalisation: over the last axes, over groups of channels, or by given statistics."""

from typing import Any

import wholestep as ws
from wholestep._array.array import ArrayLike
from wholestep._base.errors import ArgumentError, ShapeError
from wholestep._base.observing import unobserved_if_plain
from wholestep._base.options import check_bools
from wholestep._graph.core import DType
from wholestep.nn import _arguments
from wholestep.nn._arguments import Sizes, cast, factor, widened
from wholestep.nn._module import Module, Shapes
from wholestep.nn._moments import standardize, unit_rms
from wholestep.nn._parameters import float_dtype
from wholestep.nn._scope import create_or_defer, require_built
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
    x, dtype = operands("layer_norm", input, weight)
    shape, axes = _last_axes("layer_norm", x, normalized_shape)
    y, _, _ = standardize(x, axes, factor("layer_norm", "eps", eps))
    return cast(affine_map("layer_norm", y, weight, bias, shape), dtype)


@unobserved_if_plain
@kept_whole
def rms_norm(
    input: ArrayLike, normalized_shape: Sizes, weight: ArrayLike | None = None, eps: float | None = None
) -> ws.Array:
    """`x / sqrt(mean(x**2) + eps) * weight`, over the last axes.

    `eps` defaults to the epsilon of the dtype that it computes in, which is float32 for half precision.
    """
    x, dtype = operands("rms_norm", input, weight)
    shape, axes = _last_axes("rms_norm", x, normalized_shape)
    y = unit_rms(x, axes, float(ws.finfo(x.dtype).eps) if eps is None else factor("rms_norm", "eps", eps))
    return cast(affine_map("rms_norm", y, weight, None, shape), dtype)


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
    (x, dtype), groups = operands("group_norm", input, weight), _arguments.count("group_norm", "num_groups", num_groups)
    if x.ndim < 2 or x.shape[1] % groups:
        raise ShapeError(
            f"group_norm takes [batch, channels, ...] with channels a multiple of {groups}, got {x.shape}."
        )
    grouped = x.reshape(len(x), groups, x.shape[1] // groups, *x.shape[2:])
    y = standardize(grouped, tuple(range(2, grouped.ndim)), factor("group_norm", "eps", eps))[0].reshape(x.shape)
    return cast(affine_map("group_norm", y, weight, bias, x.shape[1:2], trailing=x.ndim - 2), dtype)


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
        require_channels("GroupNorm", "num_channels", self.num_channels, x)
        return group_norm(x, self.num_groups, self.weight, self.bias, self.eps)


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
    return affine_map(name, y, weight, bias, input.shape[1:2], trailing=input.ndim - 2)


def operands(name: str, input: ArrayLike, weight: ArrayLike | None) -> tuple[ws.Array, DType]:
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


def require_channels(name: str, setting: str, expected: int | None, x: ws.Array) -> None:
    if x.shape[1] != expected:
        raise ShapeError(
            f"{name} expects {expected} channels on axis 1, got {x.shape[1]} (input shape {x.shape}). "
            f"Change {setting}, or pass None and let nn.build infer it."
        )


def affine_map(
    name: str, y: ws.Array, weight: ArrayLike | None, bias: ArrayLike | None, shape: tuple[int, ...], trailing: int = 0
) -> ws.Array:
    if weight is not None:
        y = y * _arguments.shaped(name, "a weight", weight, shape, y.dtype).reshape(*shape, *(1,) * trailing)
    if bias is not None:
        y = y + _arguments.shaped(name, "a bias", bias, shape, y.dtype).reshape(*shape, *(1,) * trailing)
    return y
