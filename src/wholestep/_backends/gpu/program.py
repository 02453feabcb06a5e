"""A plan scheduled for a GPU: launches in order, with as few decisions as possible left for the host while they run.

Counted loops are repeated by the host as it encodes them. Branches and failed checks skip launches on the device.
So a step is one submission, followed by one read of the status if the program has any checks. Only a while loop or a
host call makes the host wait on the way.
"""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from wholestep._compiler.expr import Buffer, Expr, walk
from wholestep._compiler.index import Axis, Index, Load
from wholestep._compiler.loops import For, If, Let, Statement, Variable, Write
from wholestep._compiler.plan import Guard, Kernel, Repeat, Step, all_steps, unique
from wholestep._graph.core import Host

# The first word is the number of the failed guard, counted from 1, or else 0. Its least and its greatest value follow,
# in two words each, with the low word first.
STATUS_WORDS = 5


@dataclasses.dataclass(frozen=True)
class Limits:
    """What a schedule may ask of a device. The defaults are WebGPU's, which every GPU meets.

    A workgroup has at most `threads` threads, which is a power of two, and `shared_bytes` of workgroup memory. The grid
    has at most `groups` workgroups along each axis. One load may take `vector_bytes`, and the threads of a warp can
    exchange values if `has_shuffles`.
    """

    threads: int = 256
    shared_bytes: int = 16384
    groups: int = 65535
    vector_bytes: int = 4
    has_shuffles: bool = False


class VectorLoad(Load):
    """`count` adjacent elements, of which the first is at a multiple of `count`. Only a `Component` uses it."""

    def __init__(self, buffer: Buffer, index: Index, count: int) -> None:
        super().__init__(buffer, index)
        self.count = count

    def rebuild(self, args: Sequence[Index]) -> Expr:
        return VectorLoad(self.buffer, args[0], self.count)


class Component(Expr):
    def __init__(self, vector: VectorLoad, number: int) -> None:
        super().__init__(vector.dtype, (vector,))
        self.number = number

    def rebuild(self, args: Sequence[VectorLoad]) -> Expr:
        return Component(args[0], self.number)


class Shuffle(Expr):
    """`value` as the thread `thread ^ distance` of the same warp has it. Every thread of the workgroup computes it."""

    def __init__(self, value: Expr, distance: int) -> None:
        super().__init__(value.dtype, (value,))
        self.distance = distance

    def rebuild(self, args: Sequence[Expr]) -> Expr:
        return Shuffle(args[0], self.distance)


@dataclasses.dataclass(frozen=True)
class Unrolled(For):
    """A short loop that the device's compiler should write out, whatever its own estimate says."""


@dataclasses.dataclass(frozen=True)
class Define(Statement):
    """Give an axis or a variable its value for the rest of the block. An axis is given an index within its size."""

    name: Axis | Variable
    value: Expr


@dataclasses.dataclass(frozen=True)
class Barrier(Statement):
    """Wait for the whole workgroup, all of which gets here. Workgroup memory is loaded afresh afterwards."""


@dataclasses.dataclass(frozen=True, eq=False)
class Launch(Step):
    """Run `body` once for each `thread` of each `group`, unless `condition` is false.

    Groups are numbered `y * grid[0] + x`. The grid may have a few more than `group.size`, which do nothing.
    `condition` is the same for every thread, and nothing that it loads is written by this launch.
    """

    kernel: Kernel  # This is what the launch computes.
    group: Axis
    thread: Axis
    grid: tuple[int, int]
    body: tuple[Statement, ...]
    shared: tuple[Buffer, ...] = ()  # These lie in workgroup memory, and their contents are undefined at first.
    condition: Expr | None = None
    share: float = 1  # This much of the kernel is its own, and other launches have the rest.

    @functools.cached_property
    def work(self) -> int:
        """Its operations plus the bytes that it touches, as a rough measure of its time."""
        return round(self.share * (self.kernel.flops + self.kernel.bytes))

    @functools.cached_property
    def expressions(self) -> list[Expr]:
        roots = [root for statement in all_statements(self.body) for root in _roots(statement)]
        return walk(roots if self.condition is None else [self.condition, *roots])

    @functools.cached_property
    def reads(self) -> tuple[Buffer, ...]:
        return unique(x.buffer for x in self.expressions if isinstance(x, Load) and x.buffer not in self.shared)

    @functools.cached_property
    def writes(self) -> tuple[Buffer, ...]:
        written = (x.buffer for x in all_statements(self.body) if isinstance(x, Write))
        return unique(buffer for buffer in written if buffer not in self.shared)

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        """Everything in device memory that it touches, in a fixed order."""
        return unique([*self.writes, *self.reads])

    @property
    def wide(self) -> bool:
        """Whether its indices need 64 bits. Otherwise unsigned 32-bit arithmetic that wraps round gives them all."""
        indices = (x.high for x in self.expressions if isinstance(x, Index))
        return max([*indices, *(buffer.size for buffer in self.buffers), self.group.size * self.thread.size]) >= 2**32


@dataclasses.dataclass(frozen=True, eq=False)
class GpuProgram:
    """`steps` are launches and `Repeat`s of them. Launches keep the loop counters, so the host only repeats.

    `RepeatWhile` and `CallHost` steps are left for the host, as is each `Branch` that holds one.

    `status` is an output of `STATUS_WORDS` uint32, which the program clears itself. It is None without guards.
    """

    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    steps: tuple[Step, ...]
    status: Buffer | None
    guards: tuple[Guard, ...]

    @property
    def launches(self) -> list[Launch]:
        """Each launch once."""
        return [step for step in all_steps(self.steps) if isinstance(step, Launch)]

    @property
    def scratch(self) -> list[Buffer]:
        """The buffers that belong in the arena: all but the inputs, the outputs and the status."""
        outside = {*self.inputs, *self.outputs, self.status}
        touched = unique(buffer for step in self.steps for buffer in (*step.writes, *step.reads))
        return [buffer for buffer in touched if buffer not in outside]

    def raise_failure(self, status: Host) -> None:
        """Raise the `BoundsError` that the status records after a run, if it records one."""
        if status[0]:
            guard = self.guards[int(status[0]) - 1]
            dtype = guard.least.dtype
            least, greatest = (np.frombuffer(status[at : at + 2].tobytes(), dtype)[0] for at in (1, 3))
            raise guard.check.error(int(least), int(greatest))


def in_order(steps: Iterable[Step]) -> Iterator[Launch]:
    """Launches and counted loops of them, with every loop written out."""
    for step in steps:
        if isinstance(step, Repeat):
            for _ in range(step.count):
                yield from in_order(step.body)
        else:
            assert isinstance(step, Launch)
            yield step


def all_statements(statements: Sequence[Statement]) -> Iterator[Statement]:
    """Each statement, followed by those nested in it."""
    for statement in statements:
        yield statement
        if isinstance(statement, For):
            yield from all_statements(statement.body)
        elif isinstance(statement, If):
            yield from all_statements([*statement.then, *statement.otherwise])


def _roots(statement: Statement) -> list[Expr]:
    match statement:
        case Let(value) | Define(_, value) | If(value):
            return [value]
        case Write(_, index, value):
            return [index, value]
        case For(_, _, carries):
            return [x for carry in carries for x in (carry.first, carry.next)]
    return []
