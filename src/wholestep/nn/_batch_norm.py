"""Batch norm and instance norm, which may keep running statistics of each channel."""

import math
from typing import Any, ClassVar, TypeAlias

import wholestep as ws
from wholestep._array import dtypes
from wholestep._array.array import ArrayLike
from wholestep._base.errors import ArgumentError, ShapeError
from wholestep._base.options import check_bools
from wholestep.nn import _arguments
from wholestep.nn._arguments import cast, factor, widened
from wholestep.nn._hyperparameters import Real, as_field, as_input, real
from wholestep.nn._module import Buffer, Module, Shapes
from wholestep.nn._moments import standardize
from wholestep.nn._norm import affine_map, by_statistics, group_norm, operands, require_channels
from wholestep.nn._parameters import float_dtype
from wholestep.nn._scope import create_or_defer, find_buffer, is_training, require_built, update_buffer
from wholestep.nn._whole import keeps_layers

_Statistics: TypeAlias = tuple[ws.Array, ws.Array]  # the mean and the variance of each channel


def batch_norm(
    input: ArrayLike,
    running_mean: ArrayLike | None,
    running_var: ArrayLike | None,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    training: bool = False,
    momentum: Real = 0.1,
    eps: float = 1e-5,
    *,
    return_statistics: bool = False,
) -> Any:
    """Standardise each channel of `[N, C, ...]`: in `training` by the batch, and otherwise by the running statistics.

    Training moves those by the share `momentum`, unless they are None. If they are buffers of a model under `nn.apply`,
    they are updated there. Other arrays cannot change, so pass `return_statistics=True` and get
    `(output, running_mean, running_var)`; without it they raise `ArgumentError`.

    >>> x = ws.asarray([[1.0], [3.0]])
    >>> y, mean, var = nn.batch_norm(x, ws.zeros(1), ws.ones(1), training=True, momentum=0.5, return_statistics=True)
    >>> mean.tolist(), var.tolist()
    ([1.0], [1.5])
    """
    check_bools("batch_norm", training=training, return_statistics=return_statistics)
    running = (running_mean, running_var)
    return _functional("batch_norm", input, running, weight, bias, training, momentum, eps, return_statistics)


def instance_norm(
    input: ArrayLike,
    running_mean: ArrayLike | None = None,
    running_var: ArrayLike | None = None,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    use_input_stats: bool = True,
    momentum: Real = 0.1,
    eps: float = 1e-5,
    *,
    return_statistics: bool = False,
) -> Any:
    """Standardise each channel of each example of `[N, C, ...]` by itself, or else by the running statistics.

    With `use_input_stats`, any running statistics move towards the mean of the examples', as for `batch_norm`.

    >>> nn.instance_norm([[[1.0, 3.0]]], eps=0).tolist()
    [[[-1.0, 1.0]]]
    """
    check_bools("instance_norm", use_input_stats=use_input_stats, return_statistics=return_statistics)
    running = (running_mean, running_var)
    return _functional("instance_norm", input, running, weight, bias, use_input_stats, momentum, eps, return_statistics)


def _functional(
    name: str,
    input: ArrayLike,
    given: tuple[ArrayLike | None, ArrayLike | None],
    weight: ArrayLike | None,
    bias: ArrayLike | None,
    by_input: bool,
    momentum: Real,
    eps: float,
    returns_statistics: bool,
) -> Any:
    x, dtype = operands(name, input, weight)
    momentum, eps = real(name, "momentum", momentum, high=1), factor(name, "eps", eps)
    if x.ndim < 2:
        raise ShapeError(f"{name} takes input [batch, channels, ...], got shape {x.shape}.")
    arrays = [_arguments.shaped(name, "running statistics", s, x.shape[1:2], x.dtype) for s in given if s is not None]
    if len(arrays) == 1 or not (arrays or by_input):
        raise ArgumentError(f"{name} needs both running_mean and running_var, or in training neither.")
    running = (ws.stop_gradient(arrays[0]), ws.stop_gradient(arrays[1])) if arrays else None
    if running and not by_input:
        y = by_statistics(name, x, *running, weight, bias, eps)
    else:
        y, latest = _by_input(name, x, weight, bias, eps, each_example=name == "instance_norm")
        running = running and _moved(running, latest, momentum)
        if running and not returns_statistics:
            _update_in_place(name, given, running)
    y = cast(y, dtype)
    return (y, *(running or given)) if returns_statistics else y


def _update_in_place(name: str, buffers: tuple[Any, Any], values: _Statistics) -> None:
    for buffer, value in zip(buffers, values, strict=True):
        if (place := find_buffer(buffer)) is None:
            raise ArgumentError(
                f"{name} cannot change running statistics that are not buffers of a model under nn.apply. Declare them "
                "with nn.Buffer, or pass return_statistics=True and keep the new ones, or pass None for both."
            )
        update_buffer(*place, value)


def _by_input(
    name: str, x: ws.Array, weight: ArrayLike | None, bias: ArrayLike | None, eps: Any, *, each_example: bool
) -> tuple[ws.Array, _Statistics]:
    """The output, and the input's statistics with the unbiased variance."""
    axes = tuple(range(2, x.ndim)) if each_example else (0, *range(2, x.ndim))
    if (values := math.prod(x.shape[axis] for axis in axes)) < 2:
        remedy = (
            "larger inputs" if each_example else "larger batches, or leave out a short last one with drop_last=True"
        )
        raise ShapeError(
            f"{name} needs at least 2 values in each channel for a variance, got input shape {x.shape}. Use {remedy}."
        )
    y, mean, variance = standardize(x, axes, eps)
    y = affine_map(name, y, weight, bias, x.shape[1:2], trailing=x.ndim - 2)
    if keeps_layers():
        # As a group norm it is one operation of an exported model. For batch norm, the batch becomes a spatial axis.
        examples = x if each_example else ws.moveaxis(x, 0, 1)[None]
        y = group_norm(examples, x.shape[1], None if weight is None else cast(weight, x.dtype), bias, eps)
        y = y if each_example else ws.moveaxis(y[0], 1, 0)
    if each_example:
        mean, variance = mean.mean(axis=0), variance.mean(axis=0)
    return y, (mean.reshape(-1), variance.reshape(-1) * (values / (values - 1)))


def _moved(running: _Statistics, latest: _Statistics, momentum: Real) -> _Statistics:
    (before, spread), (mean, variance) = map(widened, running), latest
    share, rest = as_input(momentum), as_input(1 - momentum)
    after = before + share * (mean - before)
    # Rounding stops the average a few units in the last place short of a constant channel's value. Divided by a
    # variance of 0, that gap would be a huge output in inference.
    is_stuck = (after == before) & (variance == 0) & (momentum != 0)
    return ws.where(is_stuck, mean, after), rest * spread + share * variance


class _ByChannel(Module):
    """The fields that batch norm and instance norm share."""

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

        def create(layer: _ByChannel, size: int) -> None:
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

    def _normalized(self, x: ws.Array, *, each_example: bool) -> ws.Array:
        name = type(self).__name__
        require_built(self, x.shape[1])
        require_channels(name, "num_features", self.num_features, x)
        like, running = self.weight, (self.running_mean, self.running_var)
        if like is None and self.running_mean is not None and dtypes.working(x.dtype) == x.dtype:
            like = widened(self.running_mean)  # the statistics are never of half precision, so such input stays so
        x, dtype = operands(name, x, like)
        if self.running_mean is None or is_training():
            y, latest = _by_input(name, x, self.weight, self.bias, self.eps, each_example=each_example)
            if self.running_mean is not None:
                mean, variance = _moved(running, latest, self._next_share(x.dtype))
                update_buffer(self, "running_mean", mean)
                update_buffer(self, "running_var", variance)
        else:
            y = by_statistics(name, x, *running, self.weight, self.bias, self.eps)
        return cast(y, dtype)

    def _next_share(self, dtype: Any) -> Real:
        """Count one more batch, and return its share in the running statistics."""
        update_buffer(self, "num_batches_tracked", self.num_batches_tracked + 1)
        return 1 / ws.astype(self.num_batches_tracked, dtype) if self.momentum is None else self.momentum


class _BatchNorm(_ByChannel):
    _ranks: ClassVar[tuple[int, ...]]
    _form: ClassVar[str]

    def __call__(self, input: ArrayLike) -> ws.Array:
        x = ws.asarray(input)
        if x.ndim not in self._ranks:
            raise ShapeError(f"{type(self).__name__} takes input {self._form}, got shape {x.shape}.")
        return self._normalized(x, each_example=False)


class BatchNorm1d(_BatchNorm):
    """`BatchNorm2d` for `[N, C]` or `[N, C, L]`."""

    _ranks, _form = (2, 3), "[batch, channels] or [batch, channels, length]"


class BatchNorm2d(_BatchNorm):
    """Standardises each channel of `[N, C, H, W]`: in training by the batch, and otherwise by running statistics.

    Training moves those by the share `momentum`; with None, every batch counts the same. It raises `ShapeError` on
    fewer than 2 values a channel. `num_features` may be None, for `nn.build` to infer.
    """

    _ranks, _form = (4,), "[batch, channels, height, width]"


class BatchNorm3d(_BatchNorm):
    """`BatchNorm2d` for `[N, C, D, H, W]`.

    >>> nn.BatchNorm3d(2)(ws.ones((1, 2, 3, 3, 3))).shape
    (1, 2, 3, 3, 3)
    """

    _ranks, _form = (5,), "[batch, channels, depth, height, width]"


class _InstanceNorm(_ByChannel):
    _rank: ClassVar[int]

    def __init__(
        self,
        num_features: int | None,
        eps: float = 1e-5,
        momentum: Real | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        *,
        dtype: Any = None,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, dtype=dtype)

    def __call__(self, input: ArrayLike) -> ws.Array:
        x = ws.asarray(input)
        if x.ndim == self._rank + 1:
            return self._normalized(x[None], each_example=True)[0]
        if x.ndim != self._rank + 2:
            raise _arguments.not_spatial(type(self).__name__, self._rank, x)
        return self._normalized(x, each_example=True)

    def _next_share(self, dtype: Any) -> Real:
        """PyTorch's instance norm counts no batches, and its statistics stand still without a momentum."""
        return 0.0 if self.momentum is None else self.momentum


class InstanceNorm1d(_InstanceNorm):
    """`instance_norm` for `[N, C, L]`, or one example. By default it has no weights or running statistics.

    >>> nn.InstanceNorm1d(2, affine=True)(ws.ones((1, 2, 3))).shape
    (1, 2, 3)
    """

    _rank = 1


class InstanceNorm2d(_InstanceNorm):
    """`instance_norm` for `[N, C, H, W]`, or one example. By default it has no weights or running statistics.

    >>> nn.InstanceNorm2d(2, affine=True)(ws.ones((1, 2, 3, 3))).shape
    (1, 2, 3, 3)
    """

    _rank = 2


class InstanceNorm3d(_InstanceNorm):
    """`instance_norm` for `[N, C, D, H, W]`, or one example. By default it has no weights or running statistics.

    >>> nn.InstanceNorm3d(2, affine=True)(ws.ones((1, 2, 3, 3, 3))).shape
    (1, 2, 3, 3, 3)
    """

    _rank = 3
