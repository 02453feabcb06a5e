"""Turn branches, guards and loop counters into kernels and conditions, so that the host need not wait to decide."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np

from wholestep._backends.gpu.program import STATUS_WORDS, GpuProgram
from wholestep._backends.gpu.threads import all_of
from wholestep._compiler.expr import Buffer, Expr, cast, const, op, walk
from wholestep._compiler.index import Load, constant
from wholestep._compiler.plan import (
    Branch,
    CallHost,
    Guard,
    Kernel,
    MapReduce,
    Plan,
    Repeat,
    RepeatWhile,
    Step,
    Store,
    all_steps,
    holds,
    unique,
)

_WORD = np.dtype(np.uint32)


@dataclasses.dataclass(frozen=True, eq=False)
class Job(Step):
    """A kernel that is yet to be scheduled, and that does nothing if `condition` is false."""

    kernel: Kernel
    condition: Expr | None = None

    @functools.cached_property
    def flags(self) -> list[Load]:
        return [] if self.condition is None else [x for x in walk([self.condition]) if isinstance(x, Load)]

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return unique([*self.kernel.reads, *(load.buffer for load in self.flags)])

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return self.kernel.writes


def as_jobs(plan: Plan) -> GpuProgram:
    """The plan as `Job`s and `Repeat`s of them. While loops, host calls and the branches round them stay as they are.

    The first guard to fail records itself in the status, and from then on nothing writes a donated input. Other
    kernels run on regardless, which is safe because every index is clamped.
    """
    guards = tuple(step for step in all_steps(plan.steps) if isinstance(step, Guard))
    status = Buffer(_WORD, STATUS_WORDS)
    healthy = op("eq", _only(status), 0) if guards else None
    donated = set(plan.inputs) & set(plan.outputs)

    def convert(steps: Sequence[Step], taken: Expr | None) -> list[Step]:
        jobs: list[Step] = []
        for step in steps:
            match step:
                case Kernel():
                    jobs.append(Job(step, taken if donated.isdisjoint(step.writes) else all_of([taken, healthy])))
                case Guard():
                    jobs.append(Job(_record(step, guards.index(step) + 1, status), taken))
                case CallHost() | RepeatWhile() | Branch() if holds(step, (CallHost, RepeatWhile)):
                    assert taken is None, "the host decides every branch round a step that needs the host"
                    jobs.append(step.with_bodies([convert(body, None) for body in step.bodies]))
                case Branch(flag, if_true, if_false):
                    for body, runs in ((if_true, _only(flag)), (if_false, op("not", _only(flag)))):
                        if taken is not None:  # One flag stands for all the enclosing branches.
                            both = Buffer(flag.dtype, 1)
                            jobs.append(Job(_assign(both, [op("and", taken, runs)])))
                            runs = _only(both)
                        jobs += convert(body, runs)
                case Repeat(count, counter, body):
                    advance = Job(_assign(counter, [op("add", _only(counter), 1)]))
                    jobs.append(Job(_assign(counter, [const(0, counter.dtype)])))
                    jobs.append(Repeat(count, counter, (*convert(body, taken), advance)))
                case _:
                    raise AssertionError(step)
        return jobs

    clear = [Job(_assign(status, [const(0, _WORD)] * STATUS_WORDS))] if guards else []
    return GpuProgram(
        plan.inputs, plan.outputs, (*clear, *convert(plan.steps, None)), status if guards else None, guards
    )


def rewrite_jobs(program: GpuProgram, rewrite: Callable[[Job], Sequence[Step]]) -> GpuProgram:
    """The program with other steps in place of each job."""

    def visit(steps: Sequence[Step]) -> tuple[Step, ...]:
        return tuple(
            new
            for step in steps
            for new in (rewrite(step) if isinstance(step, Job) else [step.with_bodies(list(map(visit, step.bodies)))])
        )

    return dataclasses.replace(program, steps=visit(program.steps))


def _only(buffer: Buffer) -> Load:
    return Load(buffer, constant(0))


def _assign(buffer: Buffer, values: Sequence[Expr]) -> MapReduce:
    return MapReduce((), tuple(Store(buffer, constant(i), value) for i, value in enumerate(values)), ())


def _record(guard: Guard, number: int, status: Buffer) -> MapReduce:
    least, greatest = _only(guard.least), _only(guard.greatest)
    low, high, possible = guard.check.low, guard.check.high, np.iinfo(least.dtype)
    too_low = op("lt", least, low) if possible.min < low <= possible.max else const(low > possible.max, np.dtype(bool))
    too_high = (
        op("le", high, greatest) if possible.min < high <= possible.max else const(high <= possible.min, np.dtype(bool))
    )
    first = op("and", op("or", too_low, too_high), op("eq", _only(status), 0))
    words: list[Expr] = [const(number, _WORD)]
    for value in (least, greatest):
        words += [
            cast(value, _WORD),
            cast(op("shr", value, 32), _WORD) if value.dtype.itemsize == 8 else const(0, _WORD),
        ]
    return _assign(status, [op("select", first, word, Load(status, constant(i))) for i, word in enumerate(words)])
