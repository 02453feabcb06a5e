"""Primitives that move elements to places fixed by the shapes."""

import dataclasses
import itertools
import math
from typing import ClassVar

import numpy as np

from wholestep._graph import build
from wholestep._graph.core import Flags, Host, Shape, Tangents, Type, Value, Values
from wholestep._graph.kinds import Linear


@dataclasses.dataclass(frozen=True)
class Broadcast(Linear):
    """Repeat along axes of size 1. The rank stays the same."""

    shape: Shape

    def infer(self, x: Value) -> Type:
        for old, new in zip(x.shape, self.shape, strict=True):
            assert old in (1, new), (self, x.shape)
        return Type(self.shape, x.dtype)

    def evaluate(self, x: Host) -> Host:
        return np.broadcast_to(x, self.shape)

    def transpose(self, cotangent: Value, position: int, inputs: Values) -> Value:
        shape = inputs[0].shape
        repeated = [axis for axis, size in enumerate(shape) if size != self.shape[axis]]
        return build.reshape(build.reduce("add", cotangent, repeated), shape)

    def batch(self, inputs: Values, batched: Flags, size: int) -> Value:
        return Broadcast((size, *self.shape))(*inputs)


@dataclasses.dataclass(frozen=True)
class Reshape(Linear):
    keeps_lineage: ClassVar[bool] = True  # A copy is recorded as a reshape to the same shape.
    shape: Shape

    def infer(self, x: Value) -> Type:
        assert x.size == math.prod(self.shape), (self, x.shape)
        return Type(self.shape, x.dtype)

    def evaluate(self, x: Host) -> Host:
        return x.reshape(self.shape)

    def transpose(self, cotangent: Value, position: int, inputs: Values) -> Value:
        return build.reshape(cotangent, inputs[0].shape)

    def batch(self, inputs: Values, batched: Flags, size: int) -> Value:
        return Reshape((size, *self.shape))(*inputs)


@dataclasses.dataclass(frozen=True)
class Transpose(Linear):
    """Axis i of the result is axis `order[i]` of the input."""

    order: tuple[int, ...]

    def infer(self, x: Value) -> Type:
        assert sorted(self.order) == list(range(x.ndim)), (self, x.shape)
        return Type(tuple(x.shape[axis] for axis in self.order), x.dtype)

    def evaluate(self, x: Host) -> Host:
        return x.transpose(self.order)

    def transpose(self, cotangent: Value, position: int, inputs: Values) -> Value:
        return build.transpose(cotangent, [self.order.index(axis) for axis in range(cotangent.ndim)])

    def batch(self, inputs: Values, batched: Flags, size: int) -> Value:
        return Transpose((0, *(axis + 1 for axis in self.order)))(*inputs)


@dataclasses.dataclass(frozen=True)
class Slice(Linear):
    """`result[i] = x[starts + i * steps]`, with a result of `shape`. A step may be negative."""

    starts: tuple[int, ...]
    steps: tuple[int, ...]
    shape: Shape

    def infer(self, x: Value) -> Type:
        assert _fits(self.starts, self.steps, self.shape, x.shape), (self, x.shape)
        return Type(self.shape, x.dtype)

    def evaluate(self, x: Host) -> Host:
        return x[_region(self.starts, self.steps, self.shape)]

    def transpose(self, cotangent: Value, position: int, inputs: Values) -> Value:
        return Pad(self.starts, self.steps, inputs[0].shape)(cotangent)

    def batch(self, inputs: Values, batched: Flags, size: int) -> Value:
        return Slice((0, *self.starts), (1, *self.steps), (size, *self.shape))(*inputs)


@dataclasses.dataclass(frozen=True)
class Pad(Linear):
    """`result[starts + i * steps] = x[i]`, in zeros of `shape`: the transpose of `Slice`."""

    starts: tuple[int, ...]
    steps: tuple[int, ...]
    shape: Shape

    def infer(self, x: Value) -> Type:
        assert _fits(self.starts, self.steps, x.shape, self.shape), (self, x.shape)
        return Type(self.shape, x.dtype)

    def evaluate(self, x: Host) -> Host:
        result = np.zeros(self.shape, x.dtype)
        result[_region(self.starts, self.steps, x.shape)] = x
        return result

    def transpose(self, cotangent: Value, position: int, inputs: Values) -> Value:
        return Slice(self.starts, self.steps, inputs[0].shape)(cotangent)

    def batch(self, inputs: Values, batched: Flags, size: int) -> Value:
        return Pad((0, *self.starts), (1, *self.steps), (size, *self.shape))(*inputs)


@dataclasses.dataclass(frozen=True)
class SetSlice(Linear):
    """A copy of x in which `result[starts + i * steps] = part[i]`."""

    starts: tuple[int, ...]
    steps: tuple[int, ...]

    def infer(self, x: Value, part: Value) -> Type:
        assert _fits(self.starts, self.steps, part.shape, x.shape) and part.dtype == x.dtype, (self, x.type, part.type)
        return x.type

    def evaluate(self, x: Host, part: Host) -> Host:
        result = np.array(x, order="C")
        result[_region(self.starts, self.steps, part.shape)] = part
        return result

    def transpose(self, cotangent: Value, position: int, inputs: Values) -> Value:
        if position == 0:
            return self(cotangent, build.zeros(inputs[1]))
        return Slice(self.starts, self.steps, inputs[1].shape)(cotangent)

    def batch(self, inputs: Values, batched: Flags, size: int) -> Value:
        return SetSlice((0, *self.starts), (1, *self.steps))(*build.all_batched(inputs, batched, size))


@dataclasses.dataclass(frozen=True)
class Concat(Linear):
    axis: int

    def infer(self, *parts: Value) -> Type:
        before, after = parts[0].shape[: self.axis], parts[0].shape[self.axis + 1 :]
        assert self.axis >= 0 and all(x.type == ((*before, x.shape[self.axis], *after), parts[0].dtype) for x in parts)
        return Type((*before, sum(x.shape[self.axis] for x in parts), *after), parts[0].dtype)

    def evaluate(self, *parts: Host) -> Host:
        return np.concatenate(parts, axis=self.axis)

    def vjp(self, inputs: Values, output: Value, cotangent: Value, wanted: Flags) -> Tangents:
        sizes = [x.shape[self.axis] for x in inputs]
        parts = zip(itertools.accumulate(sizes, initial=0), sizes, wanted, strict=False)
        return [slice_along(cotangent, self.axis, start, size) if want else None for start, size, want in parts]

    def batch(self, inputs: Values, batched: Flags, size: int) -> Value:
        return Concat(self.axis + 1)(*build.all_batched(inputs, batched, size))


def slice_along(x: Value, axis: int, start: int, count: int) -> Value:
    starts = tuple(start if other == axis else 0 for other in range(x.ndim))
    return Slice(starts, (1,) * x.ndim, (*x.shape[:axis], count, *x.shape[axis + 1 :]))(x)


def _fits(starts: tuple[int, ...], steps: tuple[int, ...], part: Shape, whole: Shape) -> bool:
    return all(
        step != 0 and (count == 0 or (0 <= start < size and 0 <= start + (count - 1) * step < size))
        for start, step, count, size in zip(starts, steps, part, whole, strict=True)
    )


def _region(starts: tuple[int, ...], steps: tuple[int, ...], counts: Shape) -> tuple[slice, ...]:
    return tuple(
        slice(start, stop if (stop := start + count * step) >= 0 else None, step) if count else slice(0, 0)
        for start, step, count in zip(starts, steps, counts, strict=True)
    )
