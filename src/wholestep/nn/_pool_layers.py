"""Pooling as layers, for `Sequential`. They hold no arrays."""

from typing import ClassVar

import wholestep as ws
from wholestep._array.array import ArrayLike
from wholestep._base.options import check_bools
from wholestep.nn import _pool
from wholestep.nn._arguments import Sizes
from wholestep.nn._module import Module


class _MaxPool(Module):
    _rank: ClassVar[int]

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        *,
        ceil_mode: bool = False,
    ) -> None:
        check_bools(type(self).__name__, ceil_mode=ceil_mode)
        self.kernel_size, self.stride, self.padding = kernel_size, stride, padding
        self.dilation, self.ceil_mode = dilation, ceil_mode

    def __call__(self, input: ArrayLike) -> ws.Array:
        windows = (self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode)
        return _pool.max_pool(type(self).__name__, self._rank, input, *windows)


class _AvgPool(Module):
    _rank: ClassVar[int]

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        check_bools(type(self).__name__, ceil_mode=ceil_mode, count_include_pad=count_include_pad)
        self.kernel_size, self.stride, self.padding = kernel_size, stride, padding
        self.ceil_mode, self.count_include_pad = ceil_mode, count_include_pad

    def __call__(self, input: ArrayLike) -> ws.Array:
        windows = (self.kernel_size, self.stride, self.padding, self.ceil_mode, self.count_include_pad)
        return _pool.avg_pool(type(self).__name__, self._rank, input, *windows)


class _AdaptivePool(Module):
    _rank: ClassVar[int]
    _is_max: ClassVar[bool]

    def __init__(self, output_size: _pool.OutputSize) -> None:
        self.output_size = output_size

    def __call__(self, input: ArrayLike) -> ws.Array:
        return _pool.adaptive_pool(type(self).__name__, self._rank, input, self.output_size, is_max=self._is_max)


class MaxPool1d(_MaxPool):
    """`max_pool1d` as a layer."""

    _rank = 1


class MaxPool2d(_MaxPool):
    """`max_pool2d` as a layer."""

    _rank = 2


class MaxPool3d(_MaxPool):
    """`max_pool3d` as a layer.

    >>> nn.MaxPool3d(2)(ws.ones((1, 2, 4, 4, 4))).shape
    (1, 2, 2, 2, 2)
    """

    _rank = 3


class AvgPool1d(_AvgPool):
    """`avg_pool1d` as a layer."""

    _rank = 1


class AvgPool2d(_AvgPool):
    """`avg_pool2d` as a layer."""

    _rank = 2


class AvgPool3d(_AvgPool):
    """`avg_pool3d` as a layer.

    >>> nn.AvgPool3d(2)(ws.ones((1, 2, 4, 4, 4))).shape
    (1, 2, 2, 2, 2)
    """

    _rank = 3


class AdaptiveMaxPool1d(_AdaptivePool):
    """`adaptive_max_pool1d` as a layer."""

    _rank, _is_max = 1, True


class AdaptiveMaxPool2d(_AdaptivePool):
    """`adaptive_max_pool2d` as a layer."""

    _rank, _is_max = 2, True


class AdaptiveMaxPool3d(_AdaptivePool):
    """`adaptive_max_pool3d` as a layer.

    >>> nn.AdaptiveMaxPool3d(2)(ws.ones((1, 2, 4, 4, 4))).shape
    (1, 2, 2, 2, 2)
    """

    _rank, _is_max = 3, True


class AdaptiveAvgPool1d(_AdaptivePool):
    """`adaptive_avg_pool1d` as a layer."""

    _rank, _is_max = 1, False


class AdaptiveAvgPool2d(_AdaptivePool):
    """`adaptive_avg_pool2d` as a layer."""

    _rank, _is_max = 2, False


class AdaptiveAvgPool3d(_AdaptivePool):
    """`adaptive_avg_pool3d` as a layer.

    >>> nn.AdaptiveAvgPool3d(2)(ws.ones((1, 2, 4, 4, 4))).shape
    (1, 2, 2, 2, 2)
    """

    _rank, _is_max = 3, False
