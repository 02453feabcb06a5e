"""Ranks that are threads of this process, which start far sooner than an MPI job."""

import concurrent.futures
import threading

import numpy as np

from tests.train.problems import quiet
from wholestep.train._ranks import Ranks


class ThreadRanks(Ranks):
    def __init__(self, rank, barrier, slots):
        self.rank, self.size, self._barrier, self._slots = rank, len(slots), barrier, slots
        self.totalled = []  # the size of each all-reduce

    def gather(self, value):
        self._slots[self.rank] = value
        self._barrier.wait()
        values = list(self._slots)
        self._barrier.wait()
        return values

    def total(self, part):
        self.totalled.append(part.size)
        return np.sum(self.gather(np.array(part)), axis=0, dtype=part.dtype)

    def from_leader(self, value):
        return self.gather(value)[0]

    def highest(self, number):
        return max(self.gather(number))

    def agree(self, numbers):
        return len({tuple(theirs) for theirs in self.gather(numbers)}) == 1

    def stop_together(self):
        self.gather(None)

    def trainer(self, *arguments, **options):
        trainer = quiet(*arguments, **options)
        trainer._ranks = self
        return trainer


def on_ranks(size, function):
    """The result of `function(ranks)` on each rank."""
    barrier, slots = threading.Barrier(size, timeout=120), [None] * size
    failures = []

    def run(rank):
        try:
            return function(ThreadRanks(rank, barrier, slots))
        except BaseException as error:
            if not isinstance(error, threading.BrokenBarrierError):
                failures.append(error)
            barrier.abort()
            raise

    with concurrent.futures.ThreadPoolExecutor(size) as pool:
        futures = [pool.submit(run, rank) for rank in range(size)]
    if failures:
        raise failures[0]
    return [future.result() for future in futures]


def alone(function):
    return on_ranks(1, function)[0]
