"""What a schedule makes of a kernel, and the steps and buffers that only the CPU's plans have."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from wholestep._backends.cpu.processor import Processor
from wholestep._compiler.expr import Buffer
from wholestep._compiler.index import Axis, Index, Parameter
from wholestep._compiler.loops import Statement
from wholestep._compiler.plan import Compound, Contraction, Step, unique


@dataclasses.dataclass(frozen=True)
class ScheduledKernel:
    """Loops for the tasks of one kernel, which may run in any order and on any threads, with the same result.

    `given` has the axes that stand for the function's parameters "begin", "end" and "block". A buffer that is not
    among `buffers` is on the stack.
    """

    tasks: int
    statements: Sequence[Statement]
    given: Mapping[str, Axis]
    buffers: tuple[Buffer, ...]
    has_edge_tile: bool
    processor: Processor


def block_counter(blocks: int) -> Parameter:
    """The number of the block that a stage is running. Stages do not nest, so those of one length can share it."""
    return Parameter(blocks, None)


class Local(Buffer):
    """A buffer of which each thread has its own, for the block of rows that it is working on."""


class PrefetchRange(NamedTuple):
    buffer: Buffer
    start: Index
    size: int


@dataclasses.dataclass(frozen=True, eq=False)
class Prefetching(Contraction):
    """A contraction that also brings `ranges` into cache, a little with each tile."""

    ranges: tuple[PrefetchRange, ...]

    @functools.cached_property
    def buffers(self) -> tuple[Buffer, ...]:
        return unique([*self.reads, *self.writes, *(fetched.buffer for fetched in self.ranges)])


@dataclasses.dataclass(frozen=True)
class Prefetch(Statement):
    """A hint, which does no harm if the index is out of bounds."""

    buffer: Buffer
    index: Index


@dataclasses.dataclass(frozen=True, eq=False)
class Stage(Compound):
    """Run all of `body` for each value of `block`. The blocks of one chunk run in order, and chunks in parallel."""

    block: Parameter
    chunk_size: int
    body: tuple[Step, ...]

    @property
    def count(self) -> int:
        return self.block.size

    @property
    def chunks(self) -> int:
        return -(-self.block.size // self.chunk_size)

    @functools.cached_property
    def reads(self) -> tuple[Buffer, ...]:
        written = set(self.writes)
        return unique(b for step in self.body for b in step.reads if b not in written and not isinstance(b, Local))

    @functools.cached_property
    def writes(self) -> tuple[Buffer, ...]:
        return unique(buffer for step in self.body for buffer in step.writes if not isinstance(buffer, Local))

    def __str__(self) -> str:
        return f"for each of {self.block.size} blocks of rows, in {self.chunks} parallel chunks"


@dataclasses.dataclass(frozen=True, eq=False)
class Group(Compound):
    """Kernels and stages of which none touches what another writes. The threads run them all before they join."""

    body: tuple[Step, ...]

    def __str__(self) -> str:
        return "under one join"
