"""The host's part in running a GPU program: it repeats long loops, ends while loops, and makes host calls.

A program is cut into *stretches*, in which the host has nothing to decide. Most programs are one stretch.
"""

import abc
import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from wholestep._backends.deferring import take_deferral
from wholestep._backends.gpu.counters import GpuBackend
from wholestep._backends.gpu.program import STATUS_WORDS, GpuProgram, Launch, in_order
from wholestep._backends.interface import Progress, record_progress
from wholestep._compiler.expr import Buffer
from wholestep._compiler.plan import Branch, CallHost, HostArray, Repeat, RepeatWhile, Step, all_steps
from wholestep._graph.core import Host, Type, evaluate

# Signal handlers run only between stretches, so a long loop is cut into stretches of at most this many operations
# plus bytes touched. A GPU should get through that in a fraction of a second.
_MAX_WORK_PER_STRETCH = 2**38
_MAX_STRETCHES_AHEAD = 2


@dataclasses.dataclass(frozen=True, eq=False)
class Stretch(Step):
    """Launches that are submitted together."""

    launches: tuple[Launch, ...]

    @functools.cached_property
    def writes(self) -> tuple[Buffer, ...]:
        return tuple({buffer for launch in set(self.launches) for buffer in launch.writes})


class Queue(abc.ABC):
    """The device's side of one call. What it is given happens on the device in order."""

    @abc.abstractmethod
    def launch(self, stretch: Stretch) -> None: ...

    @abc.abstractmethod
    def finish(self) -> None:
        """Queue whatever ends the call. Only reads follow."""

    @abc.abstractmethod
    def start_reading(self, arrays: Sequence[HostArray]) -> Callable[[], list[Host]]:
        """Submit the work so far. The function that is returned waits for it, and gives the arrays' contents.

        For a small array, such as the status, it may be called after later work has been queued.
        """

    @abc.abstractmethod
    def write(self, array: HostArray, contents: Host) -> None: ...

    @abc.abstractmethod
    def wait(self) -> None:
        """Return once the work so far is done."""

    @abc.abstractmethod
    def unlocked(self) -> contextlib.AbstractContextManager[None]:
        """A block in which other calls may use the device, from any thread."""


def cut_into_stretches(steps: Sequence[Step], max_launches: int) -> tuple[Step, ...]:
    """The steps with all their launches in stretches. No loop is written out to more than `max_launches`."""
    parts: list[Step] = []
    launches: list[Launch] = []

    def end_stretch() -> None:
        parts.extend([Stretch(tuple(launches))] if launches else [])
        launches.clear()

    for step in steps:
        fitting = _iterations_per_stretch(step, max_launches) if isinstance(step, Repeat) else 0
        if isinstance(step, Launch) or (isinstance(step, Repeat) and fitting >= step.count):
            launches += in_order([step])
            continue
        end_stretch()
        if isinstance(step, Repeat) and fitting:
            full, rest = divmod(step.count, fitting)
            iteration = tuple(in_order(step.body))
            parts.append(Repeat(full, step.counter, (Stretch(iteration * fitting),)))
            launches += iteration * rest
        else:
            parts.append(step.with_bodies([cut_into_stretches(body, max_launches) for body in step.bodies]))
    end_stretch()
    return tuple(parts)


def pauses_while_overwriting(program: GpuProgram, parts: Sequence[Step]) -> bool:
    """Whether the donated inputs are written by more than one submission."""
    donated = set(program.inputs).intersection(program.outputs)
    writers = [part for part in parts if not donated.isdisjoint(part.writes)]
    return len(writers) > 1 or not all(isinstance(part, Stretch) for part in writers)


class Driver:
    """Runs one call. Its note of the progress is true at every point where a signal handler can raise."""

    def __init__(self, program: GpuProgram) -> None:
        self._program = program
        self._donated = set(program.inputs).intersection(program.outputs)
        self._stretches_ahead = 0
        self._progress = Progress.UNTOUCHED
        self._counts: collections.Counter[str] = collections.Counter()

    @contextlib.contextmanager
    def reporting(self, backend: GpuBackend) -> Iterator[None]:
        """Count what the block does, and record the progress on an exception that leaves it."""
        try:
            try:
                yield
            finally:
                backend.count(**self._counts)
        except BaseException as error:
            record_progress(error, self._progress)
            raise

    def run(self, parts: Sequence[Step], queue: Queue) -> None:
        """`parts` are the program's steps, cut into stretches. Raises what a guard or a host call raises."""
        deferral = take_deferral()
        self._run(parts, queue)
        queue.finish()
        check = self._start_reading([], queue)
        self._progress = Progress.FINISHED
        if deferral and all(isinstance(part, Stretch | Repeat) for part in all_steps(parts)):
            deferral.check = check
        else:
            check()

    def _run(self, parts: Sequence[Step], queue: Queue) -> None:
        for part in parts:
            match part:
                case Stretch():
                    self._launch(part, queue)
                case Repeat():
                    for _ in range(part.count):
                        self._run(part.body, queue)
                case RepeatWhile():
                    self._run(part.body, queue)
                    while self._read_flag(part, queue):
                        self._run(part.body, queue)
                case Branch():
                    self._run(part.if_true if self._read_flag(part, queue) else part.if_false, queue)
                case CallHost():
                    inputs = self._start_reading(part.inputs, queue)()
                    with queue.unlocked():
                        results = evaluate(part.call, inputs)
                    for array, contents in zip(part.outputs, results, strict=True):
                        if contents.size:
                            queue.write(array, np.ascontiguousarray(contents))
                            self._counts.update(uploads=1, uploaded_bytes=contents.nbytes)

    def _launch(self, stretch: Stretch, queue: Queue) -> None:
        if self._stretches_ahead >= _MAX_STRETCHES_AHEAD:
            queue.wait()
            self._stretches_ahead = 0
        if not self._donated.isdisjoint(stretch.writes):
            self._progress = Progress.PARTWAY
        queue.launch(stretch)
        self._stretches_ahead += 1
        self._counts.update(submissions=1, launches=len(stretch.launches))

    def _read_flag(self, step: Branch | RepeatWhile, queue: Queue) -> bool:
        (flag,) = self._start_reading([HostArray(step.flag, Type((), step.flag.dtype))], queue)()
        return bool(flag)

    def _start_reading(self, arrays: Sequence[HostArray], queue: Queue) -> Callable[[], list[Host]]:
        """Every read includes the status, so that the host never acts on what was computed after a guard failed."""
        status = self._program.status
        wanted = [array for array in arrays if array.buffer.size]
        sizes = [array.buffer.bytes for array in wanted]
        wanted += [HostArray(status, Type((STATUS_WORDS,), status.dtype))] if status else []
        collect = queue.start_reading(wanted)
        self._counts.update(downloads=len(sizes), downloaded_bytes=sum(sizes), status_reads=int(status is not None))

        def contents() -> list[Host]:
            found = collect()
            if wanted:
                self._stretches_ahead = 0
            if status and (words := found.pop())[0]:
                self._progress = Progress.UNTOUCHED  # no kernel writes a donated input after a guard has failed
                self._program.raise_failure(words)
            return [found.pop(0) if array.buffer.size else np.empty(*array.type) for array in arrays]

        return contents


def _iterations_per_stretch(loop: Repeat, max_launches: int) -> int:
    """How many iterations one stretch may hold. It is 0 if even one is too long, or needs the host."""
    launches = work = 0
    for step, times in _weighted(loop.body, 1):
        if not isinstance(step, Launch):
            return 0
        launches += times
        work += times * step.work
    return min(max_launches // launches, _MAX_WORK_PER_STRETCH // max(work, 1))


def _weighted(steps: Sequence[Step], times: int) -> Iterator[tuple[Step, int]]:
    """The steps inside any counted loops, each with the number of times that it runs."""
    for step in steps:
        if isinstance(step, Repeat):
            yield from _weighted(step.body, times * step.count)
        else:
            yield step, times
