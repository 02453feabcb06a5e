"""The processes of a data-parallel job, which is one process unless an MPI launcher started it.

Every rank must make the same collective calls in the same order. So a rank that fails aborts the job as it exits, and
one that leaves early is noticed by the others, in place of a wait that never ends.
"""

import atexit
import contextlib
import os
import sys
import time
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from wholestep._base import launcher, settings
from wholestep._base.cores import usable_cores
from wholestep._base.errors import DeviceError, StateError
from wholestep._base.system import allowed_processors
from wholestep._graph.core import Host
from wholestep.train._sentinel import watched

T = TypeVar("T")

_POLL_SECONDS = 0.005
_SECONDS_BETWEEN_LOOKUPS = 0.5  # for a rank that has exited without joining
_SECONDS_BEFORE_ABORT = launcher.SECONDS_TO_REPORT + 1  # in case the other ranks have an error to print
_SECONDS_TO_STOP_TOGETHER = 120.0  # rank 0 has a checkpoint to finish and a run to close
_LEFT_EARLY = (
    f"has exited without making a Trainer, which every rank of a job must do, so the job ends. {launcher.INDEPENDENCE}"
)


class Ranks:
    """A job of one process."""

    rank = 0
    size = 1
    local_rank = 0  # among the ranks on this host

    @property
    def leads(self) -> bool:
        """Whether this is the rank that prints, tracks and saves."""
        return self.rank == 0

    def total(self, part: Host) -> Host:
        """The elementwise sum of every rank's array."""
        return part.copy()

    def gather(self, value: T) -> list[T]:
        """Every rank's value, by rank."""
        return [value]

    def from_leader(self, value: T) -> T:
        """The value that rank 0 passed."""
        return value

    def highest(self, number: int) -> int:
        """The greatest of every rank's number."""
        return number

    def agree(self, numbers: Sequence[int]) -> bool:
        """Whether every rank has these numbers. All must pass as many."""
        return True

    @contextlib.contextmanager
    def together(self, task: str) -> Iterator[None]:
        """A block that every rank must enter. If it raises on one, the job ends when that process does."""
        yield

    def stop_together(self) -> None:
        """Say that every rank is about to raise at this same step, so that none need be aborted."""


class MpiRanks(Ranks):
    def __init__(self, mpi: Any) -> None:
        self._mpi = mpi
        self._world = _duplicate_world(mpi)  # the script's own messages cannot meet ours
        self._failures = self._world.Dup()  # where ranks that have failed wait for each other
        self._patience = _SECONDS_BEFORE_ABORT
        self.rank, self.size = self._world.rank, self._world.size
        self._failed = self._has_explained = False
        self._pid = os.getpid()
        host = self._world.Split_type(mpi.COMM_TYPE_SHARED)
        self.local_rank = host.rank
        cores = allowed_processors()
        neighbours = sum(not cores.isdisjoint(theirs) for theirs in host.allgather(cores))
        if settings.threads_from_environment() is None and settings.get_num_threads() == usable_cores():
            settings.set_num_threads(usable_cores(neighbours))
        atexit.register(self._leave)
        launcher.joined(self._was_reported)

    def total(self, part: Host) -> Host:
        result = np.empty(part.shape, part.dtype)
        self._world.Allreduce(np.ascontiguousarray(part), result)
        return result

    def gather(self, value: T) -> list[T]:
        return list(self._world.allgather(value))

    def from_leader(self, value: T) -> T:
        value = self._world.bcast(value)
        return value

    def highest(self, number: int) -> int:
        numbers = np.array([number], np.int32)
        self._world.Allreduce(self._mpi.IN_PLACE, numbers, self._mpi.MAX)
        return int(numbers[0])

    def agree(self, numbers: Sequence[int]) -> bool:
        extremes = np.array([numbers, [-number for number in numbers]], np.int64)
        self._world.Allreduce(self._mpi.IN_PLACE, extremes, self._mpi.MAX)
        return not (extremes[0] + extremes[1]).any()

    @contextlib.contextmanager
    def together(self, task: str) -> Iterator[None]:
        if self._failed:
            raise StateError(f"Rank {self.rank} cannot {task}: an earlier error has left it out of step with the rest.")
        try:
            first, *others = self.gather(task)
            for rank, theirs in enumerate(others, 1):
                if theirs != first:
                    raise StateError(
                        f"Rank 0 is about to {first}, but rank {rank} is about to {theirs}. "
                        f"Every rank must make the same calls on the trainer. {launcher.INDEPENDENCE}"
                    )
            self._patience = _SECONDS_BEFORE_ABORT
            yield
        except BaseException:
            self._failed = True
            raise

    def stop_together(self) -> None:
        self._patience = _SECONDS_TO_STOP_TOGETHER

    def _was_reported(self, message: str) -> bool:
        """Tell the higher ranks of this rank's error, and wait a little to hear of the same from a lower one."""
        self._has_explained = True
        if self._mpi.Is_finalized():
            return False
        digest = zlib.crc32(message.encode(errors="replace"))
        for rank in range(self.rank + 1, self.size):
            self._failures.isend(digest, rank).Free()
        heard, deadline = 0, time.monotonic() + self._patience - 1
        while heard < self.rank and time.monotonic() < deadline:
            if (arrival := self._failures.improbe()) is None:
                time.sleep(_POLL_SECONDS)
            elif arrival.recv() == digest:
                return True
            else:
                heard += 1
        return False

    def _leave(self) -> None:
        if os.getpid() != self._pid or self._mpi.Is_finalized():
            return
        has_raised = self._has_explained or hasattr(sys, "last_value")
        failed = self._failed or has_raised or set(self.gather("exit")) != {"exit"}
        if failed and not self._all_have_failed():
            from mpi4py.run import set_abort_status

            if not has_raised:
                print(f"Rank {self.rank} has exited while the others need it, so the job ends.", file=sys.stderr)
            set_abort_status(1)  # takes the place of MPI_Finalize, which would wait for the others

    def _all_have_failed(self) -> bool:
        arrivals, deadline = self._failures.Ibarrier(), time.monotonic() + self._patience
        while not (done := arrivals.Test()) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        return bool(done)


def _duplicate_world(mpi: Any) -> Any:
    """This waits for every rank, and so for ever for one that has exited, unless that has left word."""
    duplicate, request = mpi.COMM_WORLD.Idup()
    next_lookup = time.monotonic() + _SECONDS_BETWEEN_LOOKUPS
    while not request.Test():
        time.sleep(_POLL_SECONDS)
        if time.monotonic() > next_lookup:
            next_lookup = time.monotonic() + _SECONDS_BETWEEN_LOOKUPS
            with contextlib.suppress(mpi.Exception):
                rank = mpi.Lookup_name(launcher.DEPARTURE)
                from mpi4py.run import set_abort_status

                set_abort_status(1)
                raise StateError(f"Rank {rank} {_LEFT_EARLY}")
    return duplicate


_joined: Ranks | None = None


def world() -> Ranks:
    """This process's job. The first call joins it, and raises DeviceError if that needs an MPI that is not there."""
    global _joined
    if _joined is None:
        _joined = Ranks() if launcher.size() == 1 else _join()
    return _joined


def leads() -> bool:
    """False only on the other ranks of a job that has been joined."""
    return _joined is None or _joined.leads


def _join() -> Ranks:
    size = launcher.size()
    started = f"This process was started as one of {size or 'several'} MPI ranks"
    try:
        with watched(f"error: A rank {_LEFT_EARLY}"):
            from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise DeviceError(
            f"{started}, but mpi4py cannot be loaded ({str(error).splitlines()[0]}), so each would train a copy of its "
            "own. Install it with `pip install 'wholestep[mpi]'`, or start without the launcher. "
            + launcher.INDEPENDENCE
        ) from None
    if size not in (None, MPI.COMM_WORLD.size):
        raise DeviceError(
            f"{started}, but MPI sees {MPI.COMM_WORLD.size}, so each would train a copy of its own. "
            f"Use the launcher that belongs to the MPI library that mpi4py loads. {launcher.INDEPENDENCE}"
        )
    return MpiRanks(MPI) if MPI.COMM_WORLD.size > 1 else Ranks()
