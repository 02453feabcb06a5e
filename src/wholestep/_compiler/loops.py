"""The third level: structured loops over scalars and vectors, with nothing left for a printer to decide.

An expression that depends on a `Lane` is a vector, and any other is a scalar that spreads to every lane where needed.
A printer computes an expression where it is first needed, and reuses it for the rest of that block and the blocks
inside it. `Let` asks for it sooner: before a loop, or before a store that overwrites what it loads. No `Reduction`
is left at this level.
"""

import dataclasses
from collections.abc import Sequence

from wholestep._compiler.expr import Buffer, Expr
from wholestep._compiler.index import Axis, Index
from wholestep._graph.core import DType


class Lane(Axis):
    """The lanes of a vector: a loop that runs all at once."""


class Variable(Expr):
    """A value that a loop carries. After the loop it stands for the last one. Each one made is distinct."""

    def __init__(self, dtype: DType, axes: frozenset[Axis], _identity: object) -> None:
        super().__init__(dtype, ())
        self.axes = axes


class Horizontal(Expr):
    """The lanes of a vector combined by add, mul, max or min, as a balanced tree."""

    def __init__(self, op: str, vector: Expr, lane: Lane) -> None:
        super().__init__(vector.dtype, (vector,))
        self.op, self.vector, self.lane = op, vector, lane
        self.axes = vector.axes - {lane}

    def rebuild(self, args: Sequence[Expr]) -> Expr:
        return Horizontal(self.op, args[0], self.lane)


def lanes(count: int) -> Lane:
    """The lane axis of vectors of that length. All vectors of one length share it."""
    return Lane(count, None)


def lane_of(expr: Expr) -> Lane | None:
    for axis in expr.axes:
        if isinstance(axis, Lane):
            return axis
    return None


@dataclasses.dataclass(frozen=True)
class Statement:
    pass


@dataclasses.dataclass(frozen=True)
class Let(Statement):
    value: Expr


@dataclasses.dataclass(frozen=True)
class Write(Statement):
    buffer: Buffer
    index: Index
    value: Expr


@dataclasses.dataclass(frozen=True)
class Carry:
    """`variable` starts as `first`, and becomes `next` at the end of each iteration."""

    variable: Variable
    first: Expr
    next: Expr


@dataclasses.dataclass(frozen=True)
class For(Statement):
    """Run the body for each value of `axis`, or from `span[0]` up to but not including `span[1]`: at least once."""

    axis: Axis
    body: Sequence[Statement]
    carries: Sequence[Carry] = ()
    span: tuple[Index, Index] | None = None


@dataclasses.dataclass(frozen=True)
class If(Statement):
    condition: Expr
    then: Sequence[Statement]
    otherwise: Sequence[Statement] = ()
