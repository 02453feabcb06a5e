"""Building loop nests: cutting axes into pieces, dividing the iterations among tasks, and hoisting invariants."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from wholestep._compiler.expr import Buffer, Const, Expr, op, substitute, walk
from wholestep._compiler.index import (
    Affine,
    Axis,
    Index,
    Load,
    Parameter,
    clamp,
    constant,
    new_axis,
    position,
    unflatten,
)
from wholestep._compiler.loops import Carry, For, If, Let, Statement, Write, lanes
from wholestep._compiler.plan import Store

_I64 = np.dtype(np.int64)
# Waking other threads for less work than this costs more than it saves.
_MIN_PARALLEL_CYCLES = 6000
# Taking a task is an atomic operation, so each must hold about this much work.
_CYCLES_PER_TASK = 1500
_MAX_TASKS = 512


class Piece(NamedTuple):
    """The part of an axis that one iteration of a loop covers."""

    first: Index
    extent: int

    @property
    def vector(self) -> Index:
        return self.first + lanes(self.extent) if self.extent > 1 else self.first

    def vectors(self, width: int) -> list["Piece"]:
        return [Piece(self.first + at, min(width, self.extent - at)) for at in range(0, self.extent, width)]


Pieces = Mapping[Axis, Piece]
Leaf = Callable[[Pieces], list[Statement]]


class Run(NamedTuple):
    """`count` iterations of `extent` elements each, from the element `start`."""

    start: int
    extent: int
    count: int  # type: ignore[assignment]


@dataclasses.dataclass(frozen=True)
class Level:
    """The iterations over one axis. Each run gets its own copy of the code, so no loop tests for an edge."""

    axis: Axis
    runs: tuple[Run, ...]

    @classmethod
    def cut(cls, axis: Axis, *extents: int) -> "Level":
        """As many iterations of each extent as fit, and then one for what is left."""
        runs, start = [], 0
        for extent in (*extents, None):
            extent = extent or axis.size - start
            if extent and (count := (axis.size - start) // extent):
                runs.append(Run(start, extent, count))
                start += extent * count
        return cls(axis, tuple(runs))

    @classmethod
    def balanced(cls, axis: Axis, most: int) -> "Level":
        """The fewest iterations of at most `most` elements, with extents that differ by no more than one."""
        iterations = -(-axis.size // most)
        small, larger = divmod(axis.size, iterations)
        runs = Run(0, small + 1, larger), Run((small + 1) * larger, small, iterations - larger)
        return cls(axis, tuple(run for run in runs if run.count))

    @property
    def iterations(self) -> int:
        return sum(run.count for run in self.runs)


class Tasks(NamedTuple):
    """A kernel's loops, cut into `count` tasks. `given` has the axes for the range of tasks that one call runs."""

    count: int  # type: ignore[assignment]
    statements: list[Statement]
    given: dict[str, Axis]


def wanted_tasks(cycles: float) -> int:
    return 1 if cycles < _MIN_PARALLEL_CYCLES else min(_MAX_TASKS, int(cycles / _CYCLES_PER_TASK))


def iterations_per_task(levels: Sequence[Level], wanted: int) -> dict[Level, int]:
    """The iterations that a task takes of each outer level, so that there are about `wanted` tasks."""
    taken = {}
    for level in levels:
        if wanted > 1:
            taken[level] = max(1, level.iterations // wanted)
            wanted //= _groups(level, taken[level])
    return taken


def as_tasks(levels: Sequence[Level], taken: Mapping[Level, int], leaf: Leaf) -> Tasks:
    """Loops over `levels`, outermost first. One task runs `taken[level]` iterations of a level.

    Tasks are numbered row-major, in the order of `taken`.
    """
    taken = {level: iterations for level, iterations in taken.items() if iterations < level.iterations}
    shape = [_groups(level, iterations) for level, iterations in taken.items()]
    if not taken:
        return Tasks(1, nest(levels, leaf), {})
    task = new_axis(math.prod(shape))
    begin, end = Parameter(task.size, object()), Parameter(task.size + 1, object())
    digits = [new_axis(size) for size in shape]
    spans = {
        level: (digit * iterations, iterations)
        for (level, iterations), digit in zip(taken.items(), digits, strict=True)
    }
    body = _nest(levels, spans, {}, leaf)
    for digit, index in zip(digits, unflatten(task, shape), strict=True):
        body = [For(digit, body, span=(index, index + 1))]
    return Tasks(task.size, [For(task, body, span=(begin, end))], {"begin": begin, "end": end})


def nest(levels: Sequence[Level], leaf: Leaf) -> list[Statement]:
    return _nest(levels, {}, {}, leaf)


def _groups(level: Level, iterations: int) -> int:
    return -(-level.iterations // iterations)


def _nest(
    levels: Sequence[Level], spans: Mapping[Level, tuple[Index, int]], pieces: Pieces, leaf: Leaf
) -> list[Statement]:
    if not levels:
        return leaf(pieces)
    level, statements, before = levels[0], [], 0
    for run in level.runs:
        iteration = new_axis(run.count)
        first = iteration * run.extent + run.start if run.count > 1 else constant(run.start)
        body = _nest(levels[1:], spans, {**pieces, level.axis: Piece(first, run.extent)}, leaf)
        if level not in spans:
            statements += loop(iteration, body) if run.count > 1 else body
            continue
        start, count = spans[level]
        low, high = (clamp(position(start - before + end, _I64), run.count + 1) for end in (0, count))
        if len(level.runs) == 1:
            statements += loop(iteration, body, span=(low, high))
        else:
            shared = loop(iteration, body, span=(low, high)) if run.count > 1 else body
            statements.append(If(op("lt", position(low, _I64), position(high, _I64)), shared))
        before += run.count
    return statements


def loop(
    axis: Axis, body: Sequence[Statement], carries: Sequence[Carry] = (), span: tuple[Index, Index] | None = None
) -> list[Statement]:
    """A loop, preceded by its invariant expressions. Inner loops have already hoisted theirs into `body`."""
    if span and span[1] is span[0] + 1:
        return [For(axis, body, carries, span)]
    carried = [*carries, *(carry for inner in body if isinstance(inner, For) for carry in inner.carries)]
    roots = [*(expr for statement in body for expr in _expressions(statement)), *(carry.next for carry in carries)]
    written = set(_written(body))
    varying: set[Expr] = {axis, *(carry.variable for carry in carried)}
    exprs = walk(roots)
    for expr in exprs:
        if (
            axis in expr.axes
            or not varying.isdisjoint(expr.args)
            or (isinstance(expr, Load) and expr.buffer in written)
        ):
            varying.add(expr)
    used = {*roots, *(arg for expr in varying for arg in expr.args)}
    # The printer divides the sums of an address among the loops itself, so only their atoms are hoisted.
    fixed = [e for e in exprs if e not in varying and not isinstance(e, Const | Affine | Axis)]
    atoms = {atom for e in used if isinstance(e, Affine) for atom in e.args}
    hoisted = [Let(expr) for expr in fixed if expr in used or expr in atoms]
    kept = [statement for statement in body if not isinstance(statement, Let) or statement.value in varying]
    return [*hoisted, For(axis, kept, carries, span)]


def placed(stores: Sequence[Store], places: Mapping[Any, Expr]) -> list[Store]:
    """The stores with axes, or other expressions, replaced."""
    new = iter(substitute([expr for store in stores for expr in (store.index, store.value)], places))
    return [Store(store.buffer, next(new), next(new), store.inner) for store in stores]


def writes(stores: Iterable[Store]) -> list[Statement]:
    """Every value is computed before any is stored, since a store may overwrite what another loads."""
    listed = [Write(store.buffer, store.index, store.value) for store in stores]
    return [*(Let(write.value) for write in listed if len(listed) > 1), *listed]


def _expressions(statement: Statement) -> Sequence[Expr]:
    match statement:
        case Let(value):
            return [value]
        case Write(_, index, value):
            return [index, value]
        case For():
            return [carry.first for carry in statement.carries]
    return []


def _written(statements: Iterable[Statement]) -> Iterator[Buffer]:
    for statement in statements:
        match statement:
            case Write(buffer):
                yield buffer
            case For(_, body):
                yield from _written(body)
            case If(_, then, otherwise):
                yield from _written([*then, *otherwise])
