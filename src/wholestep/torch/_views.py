"""Reading and writing any strided view of a storage, with operations on whole arrays.

No view operation of PyTorch's needs a rule of its own: its result is only another geometry on the same storage. A
geometry is reached from the storage by reshapes and slices, which the compiler turns back into index arithmetic.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import wholestep as ws
from wholestep.torch._tensors import Geometry, Unsupported


class _Move(NamedTuple):
    """One move from an array to a part of it."""

    take: Callable[[ws.Array], ws.Array]
    put: Callable[[ws.Array, ws.Array], ws.Array]  # from the array and a new part to the changed array


def read(memory: ws.Array, view: Geometry) -> ws.Array:
    """The elements of a view. `memory` has the storage's elements in order, in any shape."""
    for move in _moves(memory.size, view):
        memory = move.take(memory)
    kept = tuple(size if stride else 1 for size, stride in zip(view.shape, view.strides, strict=True))
    order = Geometry(kept, view.strides, 0).order
    part = ws.permute_dims(memory.reshape([kept[axis] for axis in order]), np.argsort(order).tolist())
    return ws.broadcast_to(part, view.shape)


def write(memory: ws.Array, view: Geometry, values: ws.Array) -> ws.Array:
    """The storage with new elements in a view."""
    if any(size > 1 and not stride for size, stride in zip(view.shape, view.strides, strict=True)):
        raise Unsupported("writes to an expanded tensor")
    moves, wholes = _moves(memory.size, view), [memory]
    for move in moves:
        wholes.append(move.take(wholes[-1]))
    part = ws.permute_dims(values, view.order).reshape(wholes.pop().shape)
    for move in reversed(moves):
        part = move.put(wholes.pop(), part)
    return part


def _moves(size: int, view: Geometry) -> list[_Move]:
    """The moves that leave a view's distinct elements, in the order of its strides."""
    if view.is_dense and view.size == size:
        return []
    axes = [(view.strides[axis], view.shape[axis]) for axis in view.order if view.strides[axis]]
    spans = [1 + sum(stride * (count - 1) for stride, count in axes[i + 1 :]) for i in range(len(axes))]
    if view.offset < 0 or view.offset + sum(stride * (count - 1) for stride, count in axes) >= size:
        raise Unsupported("reads the memory around a tensor that it was given")
    if any(span > stride for span, (stride, _) in zip(spans, axes, strict=True)):  # its windows overlap
        return [_reshape((size,)), _index(_positions(axes, view.offset))]
    # Each step cuts the last axis, of `length` elements, into rows of one stride, and keeps the view's rows.
    rows: tuple[int, ...] = ()
    moves, length, offset = [], size, view.offset
    for (stride, count), span in zip(axes, spans, strict=True):
        if length % stride == 0 and offset % stride + span <= stride:
            first, offset = divmod(offset, stride)
            moves += [_reshape((*rows, length // stride, stride)), _slice(len(rows), first, first + count)]
        else:
            stop = min(offset + count * stride, length)
            moves += [_reshape((*rows, length)), _slice(len(rows), offset, stop)]
            moves += [_pad(stop - offset, count * stride), _reshape((*rows, count, stride))]
            offset = 0
        rows, length = (*rows, count), stride
    return [*moves, _reshape((*rows, length)), _slice(len(rows), offset, offset + 1)]


def _positions(axes: list[tuple[int, int]], offset: int) -> ws.Array:
    positions = ws.asarray(offset)
    for stride, count in axes:
        positions = positions[..., None] + ws.arange(count) * stride
    return positions


def _reshape(shape: tuple[int, ...]) -> _Move:
    return _Move(lambda whole: whole.reshape(shape), lambda whole, part: part.reshape(whole.shape))


def _slice(axis: int, start: int, stop: int) -> _Move:
    key = (*[slice(None)] * axis, slice(start, stop))

    def put(whole: ws.Array, part: ws.Array) -> ws.Array:
        return part if part.shape == whole.shape else whole.at[key].set(part)

    return _Move(lambda whole: whole if stop - start == whole.shape[axis] else whole[key], put)


def _index(key: Any) -> _Move:
    return _Move(lambda whole: whole[key], lambda whole, part: whole.at[key].set(part))


def _pad(length: int, padded: int) -> _Move:
    def take(whole: ws.Array) -> ws.Array:
        return ws.pad(whole, [*[(0, 0)] * (whole.ndim - 1), (0, padded - length)]) if padded > length else whole

    return _Move(take, lambda whole, part: part[..., :length])
