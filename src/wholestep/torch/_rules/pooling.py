"""Pooling over two or three axes. PyTorch pools one axis by adding a second.

The derivative of max pooling finds each maximum again, which is faster than scattering by the stored indices.
"""

import math
from collections.abc import Callable
from typing import Any

import wholestep as ws
from wholestep.nn import _pool
from wholestep.torch._rules.operands import cast, is_float, per_axis, pulled_back, widened
from wholestep.torch._rules.registry import Operation, rule
from wholestep.torch._tensors import Unsupported

_Pool = Callable[[ws.Array], ws.Array]
_MAX_EXACT_FLOAT32_INTEGER = 2**24


def _rank(op: Operation) -> int:
    return 3 if "pool3d" in op.name else 2


def _floats(op: Operation, x: ws.Array) -> ws.Array:
    if not is_float(x):
        raise Unsupported(f"calls aten.{op.name} on integers. Convert them to floats")
    return x


def _with_indices(op: Operation, pool: _Pool, x: ws.Array) -> Any:
    """The position of each maximum is its slope in the direction whose elements are their own positions."""
    space = x.shape[-_rank(op) :]
    dtype = x.dtype if math.prod(space) <= _MAX_EXACT_FLOAT32_INTEGER else ws.float64
    positions = ws.broadcast_to(ws.arange(math.prod(space), dtype=dtype).reshape(space), x.shape)
    above_padding = ws.maximum(cast(x, dtype), float(ws.finfo(dtype).min))
    return pool(x), ws.jvp(pool, (above_padding,), (positions,))[1]


def _max_pool(
    op: Operation, kernel: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil: bool = False
) -> _Pool:
    sizes = [per_axis(setting, _rank(op)) for setting in (kernel, stride or kernel, padding, dilation)]
    return lambda x: _pool.max_pool(op.name, _rank(op), x, sizes[0], sizes[1], sizes[2], sizes[3], ceil)


@rule("max_pool2d_with_indices", "max_pool3d_with_indices")
@widened
def max_pool(op: Operation, x: ws.Array, *settings: Any) -> Any:
    return _with_indices(op, _max_pool(op, *settings), _floats(op, x))


@rule("max_pool2d_with_indices_backward", "max_pool3d_with_indices_backward")
@widened
def max_pool_backward(op: Operation, grad: ws.Array, x: ws.Array, *rest: Any) -> Any:
    *settings, _ = rest
    return pulled_back(_max_pool(op, *settings), grad, x)


def _avg_pool(
    op: Operation,
    shape: tuple[int, ...],
    kernel: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> _Pool:
    """`shape` is that of the result."""
    rank = _rank(op)
    kernel, stride, padding = (per_axis(setting, rank) for setting in (kernel, stride or kernel, padding))
    if divisor is None:
        return lambda x: _pool.avg_pool(op.name, rank, x, kernel, stride, padding, ceil, counts_padding)

    def pool(x: ws.Array) -> ws.Array:
        # With zeros wherever a window overhangs, each mean is the window's total over its full size.
        axes = zip(x.shape[-rank:], shape[-rank:], kernel, stride, padding, strict=True)
        widths = [(pad, max((count - 1) * step + taps - size - pad, 0)) for size, count, taps, step, pad in axes]
        x = ws.pad(x, [(0, 0)] * (x.ndim - rank) + widths)
        return _pool.avg_pool(op.name, rank, x, kernel, stride, 0, False, True) * (math.prod(kernel) / divisor)

    return pool


@rule("avg_pool2d", "avg_pool3d")
@widened
def avg_pool(op: Operation, x: ws.Array, *settings: Any) -> Any:
    return _avg_pool(op, op.result.shape, *settings)(_floats(op, x))


@rule("avg_pool2d_backward", "avg_pool3d_backward")
@widened
def avg_pool_backward(op: Operation, grad: ws.Array, x: ws.Array, *settings: Any) -> Any:
    return pulled_back(_avg_pool(op, grad.shape, *settings), grad, x)


def _adaptive_pool(op: Operation, shape: tuple[int, ...]) -> _Pool:
    rank = _rank(op)
    return lambda x: _pool.adaptive_pool(op.name, rank, x, shape[-rank:], is_max="max" in op.name)


@rule("_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
@widened
def adaptive_avg_pool(op: Operation, x: ws.Array, size: Any) -> Any:
    return _adaptive_pool(op, op.result.shape)(x)


@rule("adaptive_max_pool2d", "adaptive_max_pool3d")
@widened
def adaptive_max_pool(op: Operation, x: ws.Array, size: Any) -> Any:
    return _with_indices(op, _adaptive_pool(op, op.result.shape), x)


@rule("_adaptive_avg_pool2d_backward", "_adaptive_avg_pool3d_backward")
@rule("adaptive_max_pool2d_backward", "adaptive_max_pool3d_backward")
@widened
def adaptive_pool_backward(op: Operation, grad: ws.Array, x: ws.Array, indices: Any = None) -> Any:
    return pulled_back(_adaptive_pool(op, grad.shape), grad, x) if grad.size else 0
