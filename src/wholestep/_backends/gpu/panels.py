"""Bringing the operands of a tile into workgroup memory, one slab of the sum at a time."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from wholestep._backends.gpu.program import Component, Limits, VectorLoad
from wholestep._backends.gpu.threads import WARP, all_of, below, named, only_if, within
from wholestep._compiler.expr import Buffer, Expr, op, substitute
from wholestep._compiler.index import Axis, Index, Load, combine, new_axis, unflatten, volume
from wholestep._compiler.loops import Statement, Write
from wholestep._compiler.plan import bordered_load


class Extent(NamedTuple):
    """Axes that are numbered row-major, and how many of their points a panel holds."""

    axes: Sequence[Axis]
    length: int


class _Position(NamedTuple):
    """A point of an extent: the value of each axis, and what those that have a stride add to the operand's index."""

    digits: dict[Axis, Index]
    offset: Index


class Panel:
    """One operand's part of a tile, and the elements of each slab that this thread brings into workgroup memory.

    The operand is a load, or a load that gives zero outside a border. It is fetched in *runs* of adjacent elements,
    each of which is one load. Runs lie along the depth or along the tile, whichever is closer together in memory, and
    `_side` and `_depth` count runs where they lie.
    """

    def __init__(
        self,
        operand: Expr,
        side: Extent,
        start: Index,
        depth: Extent,
        thread: Axis,
        limits: Limits,
        statements: list[Statement],
    ) -> None:
        load, inside = _load_and_border(operand)
        along_depth = _stride(load, depth.axes[-1]) < _stride(load, side.axes[-1])
        run = _run_length(load, inside, depth if along_depth else side, limits)
        self._steps_per_run, places_per_run = (run, 1) if along_depth else (1, run)
        # Runs along the tile are stored whole, which needs them aligned, and no padding.
        self._pitch = side.length if places_per_run > 1 else _pitch(side.length, depth.length)
        self.shared = Buffer(load.dtype, depth.length * self._pitch)
        self._components = [n * (self._pitch if along_depth else 1) for n in range(run)]  # their places in a run
        self._side, operand = _in_runs(side, places_per_run, operand)
        self._depth, operand = _in_runs(depth, self._steps_per_run, operand)
        self._load, self._inside = _load_and_border(operand)

        self._thread, self._runs = thread, self._side.length * self._depth.length
        self._places = []  # (step along the depth, place along the tile) of each of this thread's runs
        for first in range(0, self._runs, thread.size):
            number = (thread + first) % self._runs
            if along_depth:
                self._places.append((number % self._depth.length, number // self._depth.length))
            else:
                self._places.append((number // self._side.length, number % self._side.length))
        self._targets = [step * (self._steps_per_run * self._pitch) + at * places_per_run for step, at in self._places]
        places = dict.fromkeys(place for _, place in self._places)
        self._positions = {
            at: self._position(self._side.axes, start // places_per_run + at, statements) for at in places
        }

    def fetch(self, start: Index, statements: list[Statement]) -> list[Expr]:
        """This thread's elements of the slab at `start`. Past the end of the sum they are zeros."""
        first, run = start // self._steps_per_run, len(self._components)
        steps = dict.fromkeys(step for step, _ in self._places)
        depths = {step: self._position(self._depth.axes, first + step, statements) for step in steps}
        rest = self._load.index - self._strided([*self._side.axes, *self._depth.axes])
        values: list[Expr] = []
        for step, place in self._places:
            side, depth = self._positions[place], depths[step]
            index, *borders = substitute([rest, *self._inside], side.digits | depth.digits)
            index += side.offset + depth.offset
            inside = all_of([below(first + step, volume(self._depth.axes)), *borders])
            for n in range(run):
                buffer = self._load.buffer
                value = Component(VectorLoad(buffer, index, run), n) if run > 1 else Load(buffer, index)
                values.append(value if inside is None else op("select", inside, value, 0))
        return values

    def stage(self, values: Sequence[Expr]) -> list[Statement]:
        places = (target + component for target in self._targets for component in self._components)
        writes = [Write(self.shared, place, value) for place, value in zip(places, values, strict=True)]
        return only_if([below(self._thread, self._runs)], writes)

    def staged(self, step: Index, place: Index) -> Load:
        return Load(self.shared, step * self._pitch + place)

    def _strided(self, axes: Sequence[Axis]) -> Index:
        return combine((axis, self._load.index.coefficient(axis)) for axis in axes)

    def _position(self, axes: Sequence[Axis], flat: Index, statements: list[Statement]) -> _Position:
        """The point of `axes` at that row-major position, or the last one if it is past them all."""
        part = self._strided(axes)
        inside = named(within(flat, volume(axes)), volume(axes), statements)
        digits = dict(zip(axes, unflatten(inside, [axis.size for axis in axes]), strict=True))
        offset = combine((digit, part.coefficient(axis)) for axis, digit in digits.items())
        return _Position(digits, named(offset - part.low, part.high - part.low + 1, statements) + part.low)


def shared_elements(length: int, slab: int) -> int:
    """The most workgroup memory that a panel takes."""
    return slab * _pitch(length, slab)


def _pitch(length: int, slab: int) -> int:
    """The distance between a slab's steps, padded so that a warp that stores along the depth hits every bank once."""
    return length + WARP // slab if slab > 1 else length


def _load_and_border(operand: Expr) -> tuple[Load, list[Expr]]:
    """An operand's load, and the condition on which it counts, if it has one."""
    load = bordered_load(operand)
    assert load is not None
    return load, [] if load is operand else [operand.args[0]]


def _stride(load: Load, axis: Axis) -> int:
    return min((abs(c) for atom, c in load.index.terms if axis in atom.axes), default=load.buffer.size)


def _run_length(load: Load, inside: Sequence[Expr], extent: Extent, limits: Limits) -> int:
    """The most elements along the last axis that are always adjacent, aligned, and on one side of the border."""
    axis = extent.axes[-1]
    if load.index.stride(axis) != 1 or any(axis in condition.axes for condition in inside):
        return 1
    others = (coefficient for atom, coefficient in load.index.terms if atom is not axis)
    return math.gcd(
        max(limits.vector_bytes // load.dtype.itemsize, 1), extent.length, axis.size, load.index.offset, *others
    )


def _in_runs(extent: Extent, run: int, operand: Expr) -> tuple[Extent, Expr]:
    """The extent with a last axis that counts runs, and the operand at the start of a run."""
    if run == 1:
        return extent, operand
    runs = new_axis(extent.axes[-1].size // run)
    (first,) = substitute([operand], {extent.axes[-1]: runs * run})
    return Extent([*extent.axes[:-1], runs], extent.length // run), first
