"""Primitives that take their positions from arrays.

`Gather` and `Scatter` clamp every index, so no program can leave its buffers. Reporting a bad index is the separate
job of `Check`.
"""

import dataclasses
import math

import numpy as np

from wholestep._base.errors import BoundsError
from wholestep._graph import build
from wholestep._graph.core import Flags, Host, Origin, Shape, Tangents, Type, Value, Values, caller
from wholestep._graph.kinds import Elementwise, Linear


class Gather(Linear):
    """`x[i0, i1, ...]`: one integer array, all of one shape, for each of some leading axes of x."""

    def infer(self, x: Value, *indices: Value) -> Type:
        return Type(_selected_shape(x, indices), x.dtype)

    def evaluate(self, x: Host, *indices: Host) -> Host:
        return x[_clamped(x, indices)]

    def jvp(self, inputs: Values, output: Value, tangents: Tangents) -> Value:
        return self(build.or_zeros(tangents[0], inputs[0]), *inputs[1:])

    def transpose(self, cotangent: Value, position: int, inputs: Values) -> Value:
        return Scatter("add")(build.zeros(inputs[0]), cotangent, *inputs[1:])

    def batch(self, inputs: Values, batched: Flags, size: int) -> Value:
        x, *indices = inputs
        if not any(batched[1:]):
            return build.moveaxis(self(build.moveaxis(x, 0, len(indices)), *indices), indices[0].ndim, 0)
        indices = build.all_batched(indices, batched[1:], size)
        return self(x, build.iota(indices[0].shape, 0), *indices) if batched[0] else self(x, *indices)


@dataclasses.dataclass(frozen=True)
class Scatter(Linear):
    """A copy of x with `updates` set at, or added to, the places that `Gather` would read. The last one set wins."""

    mode: str  # "set" or "add"

    def infer(self, x: Value, updates: Value, *indices: Value) -> Type:
        assert self.mode in ("set", "add") and updates.type == (_selected_shape(x, indices), x.dtype), (self, x.type)
        return x.type

    def evaluate(self, x: Host, updates: Host, *indices: Host) -> Host:
        if self.mode == "add" and x.dtype.itemsize == 2 and x.dtype.kind not in "iu":
            # As in compiled code, 16-bit floats add up in float32. A bfloat16 count would stop at 256.
            return self.evaluate(x.astype(np.float32), updates.astype(np.float32), *indices).astype(x.dtype)
        result = np.array(x, order="C")
        places = _clamped(x, indices)
        if self.mode == "add":
            np.add.at(result, places, updates)
        else:
            flat_updates = updates.reshape(indices[0].size, *x.shape[len(indices) :])
            result[tuple(place.reshape(-1) for place in places)] = flat_updates
        return result

    def jvp(self, inputs: Values, output: Value, tangents: Tangents) -> Value | None:
        if self.mode == "add" and tangents[1] is None:
            return tangents[0]
        return self(*map(build.or_zeros, tangents[:2], inputs), *inputs[2:])

    def transpose(self, cotangent: Value, position: int, inputs: Values) -> Value:
        x, updates, *indices = inputs
        if position == 0:
            return cotangent if self.mode == "add" else self(cotangent, build.zeros(updates), *indices)
        gathered, places = Gather()(cotangent, *indices), indices[0]
        if self.mode == "add" or places.size <= 1:
            return gathered
        # An update that a later one overwrites has no effect.
        survives = build.apply("eq", last_occurrences(indices, x.shape), _serial_numbers(places.shape))
        return build.apply("select", build.spread(survives, updates.shape, range(places.ndim)), gathered, 0)

    def batch(self, inputs: Values, batched: Flags, size: int) -> Value:
        if any(batched[2:]):
            x, updates, *indices = build.all_batched(inputs, batched, size)
            return self(x, updates, build.iota(indices[0].shape, 0), *indices)
        (x, updates), indices = build.all_batched(inputs[:2], batched[:2], size), list(inputs[2:])
        result = self(build.moveaxis(x, 0, len(indices)), build.moveaxis(updates, 0, indices[0].ndim), *indices)
        return build.moveaxis(result, len(indices), 0)


@dataclasses.dataclass(frozen=True)
class Check(Elementwise):
    """Pass integers through, and fail unless `low <= x < high` for them all.

    The error gives the least value if that is too low, and otherwise the greatest, so every device names the same one.
    """

    low: int
    high: int
    message: str  # has the field {value}
    # Equal checks on different lines are still merged, and moving a line leaves the graph's text the same.
    origin: Origin = dataclasses.field(default_factory=caller, compare=False, repr=False)

    def infer(self, x: Value) -> Type:
        assert x.dtype.kind in "iu", (self, x.dtype)
        return x.type

    def evaluate(self, x: Host) -> Host:
        if x.size and (int(x.min()) < self.low or int(x.max()) >= self.high):
            raise self.error(int(x.min()), int(x.max()))
        return x

    def error(self, least: int, greatest: int) -> BoundsError:
        message = self.message.replace("{value}", str(least if least < self.low else greatest))
        return BoundsError(f"{message} It was used at {self.origin.file}:{self.origin.line}.")


def last_occurrences(indices: Values, shape: Shape) -> Value:
    """For each place that `indices` pick in an array of `shape`, the flat position of the last pick of that place."""
    serial, table = _serial_numbers(indices[0].shape), shape[: len(indices)]
    if serial.size**2 > math.prod(table):
        return Gather()(Scatter("set")(build.full(table, 0, serial.dtype), serial, *indices), *indices)
    # With so few picks, comparing every pair is less work than filling a table of all the places.
    pairs = (serial.size, serial.size)
    last = build.iota(pairs, 1)
    for index, size in zip(indices, table, strict=True):
        clamped = Gather()(build.iota((size,), 0), build.reshape(index, (serial.size,)))
        same = build.apply("eq", build.spread(clamped, pairs, [0]), build.spread(clamped, pairs, [1]))
        last = build.apply("select", same, last, 0)
    return build.reshape(build.reduce("max", last, [1]), serial.shape)


def _serial_numbers(shape: Shape) -> Value:
    return build.reshape(build.iota((math.prod(shape),), 0), shape)


def _selected_shape(x: Value, indices: tuple[Value, ...]) -> Shape:
    assert 0 < len(indices) <= x.ndim, (x.shape, len(indices))
    assert all(index.dtype.kind in "iu" and index.shape == indices[0].shape for index in indices)
    assert indices[0].size == 0 or all(x.shape[: len(indices)]), "an empty axis has no place to clamp to"
    return (*indices[0].shape, *x.shape[len(indices) :])


def _clamped(x: Host, indices: tuple[Host, ...]) -> tuple[Host, ...]:
    return tuple(
        np.asarray(np.clip(index, 0, max(size - 1, 0)), np.intp) for index, size in zip(indices, x.shape, strict=False)
    )
