"""Primitives that combine or order the elements along axes."""

import dataclasses
import math
from typing import Any

import numpy as np

from wholestep._graph import build
from wholestep._graph.core import DType, Flags, Host, Primitive, Tangents, Type, Value, Values
from wholestep._graph.derivatives import transpose_jvp
from wholestep._graph.movement import Concat, slice_along
from wholestep._graph.scalar import SCALAR_OPS, is_float

_UFUNCS: dict[str, Any] = {op: SCALAR_OPS[op].evaluate for op in ("add", "mul", "max", "min")}


def identity(op: str, dtype: DType) -> bool | int | float:
    """What reducing nothing by `op` gives."""
    if op in ("add", "mul"):
        return int(op == "mul")
    if dtype.kind == "b":
        return op == "min"
    if is_float(dtype):
        return math.inf if op == "min" else -math.inf
    return np.iinfo(dtype).max if op == "min" else np.iinfo(dtype).min


@dataclasses.dataclass(frozen=True)
class Reduce(Primitive):
    """Combine along `axes` (ascending) with add, mul, max or min, and drop them. Booleans take only max and min."""

    op: str
    axes: tuple[int, ...]

    def infer(self, x: Value) -> Type:
        assert list(self.axes) == [axis for axis in range(x.ndim) if axis in self.axes], (self, x.shape)
        assert self.op in (("max", "min") if x.dtype.kind == "b" else _UFUNCS), (self, x.dtype)
        return Type(tuple(size for axis, size in enumerate(x.shape) if axis not in self.axes), x.dtype)

    def evaluate(self, x: Host) -> Host:
        # NumPy adds in pairs only along the last axis; a wide accumulator keeps the reference accurate on the others.
        wide = np.float64 if is_float(x.dtype) and self.op in ("add", "mul") else x.dtype.type
        return np.asarray(_UFUNCS[self.op].reduce(x, self.axes, wide, initial=identity(self.op, x.dtype)), x.dtype)

    def jvp(self, inputs: Values, output: Value, tangents: Tangents) -> Value | None:
        (x,), (tangent,) = inputs, tangents
        assert tangent is not None
        if self.op == "add":
            return self(tangent)
        if x.size == 0:
            return None
        if self.op == "mul":
            # Each factor's slope is the product of the others. Dividing the total by it would fail at zero.
            rows, last = self._rows(x), output.ndim
            before, after = (Cumulate("mul", last, back)(_shift(rows, last, 1, back, 1)) for back in (False, True))
            terms = build.apply("mul", self._rows(tangent), build.apply("mul", before, after))
            return build.reduce("add", terms, [last])
        # Elements that tie for the extreme share its slope evenly.
        chosen = build.apply("eq", x, build.spread(output, x.shape, self._kept(x)))
        ties = build.reduce("add", build.cast(chosen, x.dtype), self.axes)
        return build.apply("div", build.reduce("add", build.apply("select", chosen, tangent, 0), self.axes), ties)

    def vjp(self, inputs: Values, output: Value, cotangent: Value, wanted: Flags) -> Tangents:
        if self.op == "add":
            return [build.spread(cotangent, inputs[0].shape, self._kept(inputs[0]))]
        return transpose_jvp(self, inputs, output, cotangent)

    def batch(self, inputs: Values, batched: Flags, size: int) -> Value:
        return Reduce(self.op, tuple(axis + 1 for axis in self.axes))(*inputs)

    def _kept(self, x: Value) -> list[int]:
        return [axis for axis in range(x.ndim) if axis not in self.axes]

    def _rows(self, x: Value) -> Value:
        """With the reduced axes merged into one, which comes last."""
        kept = self._kept(x)
        shape = (*(x.shape[axis] for axis in kept), math.prod(x.shape[axis] for axis in self.axes))
        return build.reshape(build.transpose(x, (*kept, *self.axes)), shape)


@dataclasses.dataclass(frozen=True)
class Cumulate(Primitive):
    """The running add or mul along an axis, each element included in its own total."""

    op: str
    axis: int
    reverse: bool = False

    def infer(self, x: Value) -> Type:
        assert self.op in ("add", "mul") and 0 <= self.axis < x.ndim and x.dtype.kind != "b", (self, x.type)
        return x.type

    def evaluate(self, x: Host) -> Any:
        flipped = (self.axis,) if self.reverse else ()
        return np.flip(_UFUNCS[self.op].accumulate(np.flip(x, flipped), self.axis, x.dtype.type), flipped)

    def jvp(self, inputs: Values, output: Value, tangents: Tangents) -> Value | None:
        (x,), (tangent,) = inputs, tangents
        assert tangent is not None
        if self.op == "add":
            return self(tangent)
        # The product rule over windows that double in length. It never divides, so zeros are safe to any order.
        window = 1
        while window < x.shape[self.axis]:
            earlier = _shift(x, self.axis, window, self.reverse, 1)
            earlier_tangent = _shift(tangent, self.axis, window, self.reverse, 0)
            tangent = build.apply("add", build.apply("mul", tangent, earlier), build.apply("mul", x, earlier_tangent))
            x, window = build.apply("mul", x, earlier), 2 * window
        return tangent

    def vjp(self, inputs: Values, output: Value, cotangent: Value, wanted: Flags) -> Tangents:
        if self.op == "add":
            return [Cumulate("add", self.axis, not self.reverse)(cotangent)]
        return transpose_jvp(self, inputs, output, cotangent)

    def batch(self, inputs: Values, batched: Flags, size: int) -> Value:
        return Cumulate(self.op, self.axis + 1, self.reverse)(*inputs)


@dataclasses.dataclass(frozen=True)
class Argsort(Primitive):
    """The int32 positions that put the last axis in order, or the first `count` of them.

    Equal elements keep their order in either direction, and NaN is the greatest.
    """

    descending: bool = False
    count: int | None = None

    def infer(self, x: Value) -> Type:
        assert x.ndim > 0 and 0 <= (self.count or 0) <= x.shape[-1], (self, x.shape)
        return Type(x.shape if self.count is None else (*x.shape[:-1], self.count), np.dtype(np.int32))

    def evaluate(self, x: Host) -> Host:
        comparable = x.astype(np.float32) if is_float(x.dtype) and x.dtype.itemsize == 2 else x
        if self.descending:  # reversed on the way in and on the way out, so that ties stay in order
            order = x.shape[-1] - 1 - np.argsort(comparable[..., ::-1], axis=-1, kind="stable")[..., ::-1]
        else:
            order = np.argsort(comparable, axis=-1, kind="stable")
        return np.asarray(order[..., : self.count], np.int32)

    def batch(self, inputs: Values, batched: Flags, size: int) -> Value:
        return self(*inputs)


def _shift(x: Value, axis: int, count: int, backward: bool, fill: int) -> Value:
    """Move the elements `count` places along an axis, and put `fill` in the gap."""
    gap = build.full((*x.shape[:axis], count, *x.shape[axis + 1 :]), fill, x.dtype)
    rest = slice_along(x, axis, count if backward else 0, x.shape[axis] - count)
    return Concat(axis)(rest, gap) if backward else Concat(axis)(gap, rest)
