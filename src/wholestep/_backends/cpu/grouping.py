"""Running neighbouring steps that do not depend on each other under one fork and join of the threads."""

import collections
from collections.abc import Iterable, Sequence

from wholestep._backends.cpu.costs import kernel_cycles
from wholestep._backends.cpu.nests import wanted_tasks
from wholestep._backends.cpu.processor import Processor
from wholestep._backends.cpu.steps import Group, Stage
from wholestep._compiler.expr import Buffer
from wholestep._compiler.forms import once_per_form
from wholestep._compiler.plan import Kernel, Repeat, Step

# Two steps of this size gain nothing from sharing a join, even on many cores, and their buffers would live longer.
_LARGE_CYCLES = 1_000_000
# Kernels that would each stay on the calling thread are shared out only if they have this much work together, since
# their data must then move between cores.
_MIN_CYCLES_OF_SMALL_KERNELS = 30_000
# This many small kernels that need a group's results may wait until after it, so that later steps can still join it.
_MAX_POSTPONED = 8

_cycles_of_kernel = once_per_form(kernel_cycles)


def step_cycles(step: Step, processor: Processor) -> float:
    """The estimated cycles on one thread. A while loop counts as one iteration, and a branch as its slower side."""
    if isinstance(step, Kernel):
        return _cycles_of_kernel(step, processor)
    once = max((sum(step_cycles(inner, processor) for inner in body) for body in step.bodies), default=0)
    return once * (step.count if isinstance(step, Stage | Repeat) else 1)


class _Footprint:
    """The buffers that some steps read and write."""

    def __init__(self) -> None:
        self._reads: set[Buffer] = set()
        self._writes: set[Buffer] = set()

    def add(self, step: Step) -> None:
        self._reads.update(step.reads)
        self._writes.update(step.writes)

    def is_independent_of(self, step: Step) -> bool:
        return self._writes.isdisjoint((*step.reads, *step.writes)) and self._reads.isdisjoint(step.writes)


def group_steps(steps: Iterable[Step], processor: Processor) -> list[Step]:
    waiting = collections.deque(steps)
    grouped: list[Step] = []
    while waiting:
        if isinstance(waiting[0], Kernel | Stage):
            grouped += _as_steps(_take_independent(waiting, processor), processor)
        else:
            step = waiting.popleft()
            grouped.append(step.with_bodies([group_steps(body, processor) for body in step.bodies]))
    return grouped


def _take_independent(waiting: collections.deque[Step], processor: Processor) -> list[Step]:
    """Remove the first step, and those soon after it that can run at the same time."""
    members: list[Step] = []
    postponed: list[Step] = []
    earlier, has_large = _Footprint(), False
    while waiting and isinstance(step := waiting[0], Kernel | Stage):
        cycles = step_cycles(step, processor)
        if earlier.is_independent_of(step) and not (has_large and cycles > _LARGE_CYCLES):
            members.append(step)
            has_large |= cycles > _LARGE_CYCLES
        elif not _forks(step, processor) and len(postponed) < _MAX_POSTPONED:
            postponed.append(step)
        else:
            break
        earlier.add(waiting.popleft())
        if len(members) == 1 and postponed and not _forks(members[0], processor):
            break  # there is no join to save yet, so the order stays as it is
    waiting.extendleft(reversed(postponed))
    return members


def _as_steps(members: Sequence[Step], processor: Processor) -> Sequence[Step]:
    forks = any(_forks(step, processor) for step in members)
    is_worth_it = forks or sum(step_cycles(step, processor) for step in members) >= _MIN_CYCLES_OF_SMALL_KERNELS
    return [Group(tuple(members))] if len(members) > 1 and is_worth_it else members


def _forks(step: Step, processor: Processor) -> bool:
    return isinstance(step, Stage) or wanted_tasks(step_cycles(step, processor)) > 1
