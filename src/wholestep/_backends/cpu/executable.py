"""Calling a compiled program. `run` is on the path of every step, and spends about a microsecond in Python."""

import ctypes
import functools
import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from threading import get_ident
from typing import Any

import numpy as np

from wholestep._backends.cpu import arenas, native
from wholestep._backends.cpu.arenas import Arena, idle
from wholestep._backends.cpu.image import STOPPED, STOPPED_AFTER_OVERWRITING, Image, Operand, ScratchSpan
from wholestep._backends.cpu.pool import pool_address
from wholestep._backends.cpu.reentry import Reentry
from wholestep._backends.cpu.sites import Sites
from wholestep._backends.interface import Executable, Progress, Storage, record_progress
from wholestep._base import memory
from wholestep._base.settings import get_num_threads
from wholestep._graph.core import DType, Graph, Host, Shape, evaluate

_CALL = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.py_object, ctypes.c_void_p)  # releases the GIL
_NO_ARENA = Arena(0)
# A program has a table for each arena that it has run in. Arenas come and go, so old tables are dropped.
_MAX_TABLES = 64

# A table begins with the five arguments of the program, its status, and the two values that a failed guard reports.
_STATUS, _REPORT, _HEADER_WORDS = 5, slice(6, 8), 8


class CallTable:
    """What a program is told when it runs in one arena on some number of threads. It ends with each buffer's address.

    The arena holds the shared scratch buffers, followed by the local memory of each thread.
    """

    __slots__ = ("address", "arena_address", "reentry", "words")

    def __init__(
        self,
        image: Image,
        places: Sequence[ScratchSpan],
        arrays: int,
        arena: Arena,
        threads: int,
        find_pool: Callable[[int], int] = pool_address,
    ) -> None:
        shared, local = extents(places)
        self.reentry = Reentry() if image.reenters else None
        self.words = np.zeros(_HEADER_WORDS + arrays + len(places), np.int64)
        self.address = self.words.ctypes.data
        self.arena_address = base = arena.memory.ctypes.data
        pool = find_pool(threads if image.uses_pool else 1)
        host = self.reentry.address if self.reentry else 0
        self.words[:_STATUS] = self.address + _HEADER_WORDS * self.words.itemsize, pool, base + shared, local, host
        self.words[_HEADER_WORDS + arrays :] = [place.offset + (0 if place.is_local else base) for place in places]

    @property
    def progress(self) -> Progress:
        """How far the last call got."""
        outcomes = {0: Progress.FINISHED, STOPPED_AFTER_OVERWRITING: Progress.PARTWAY}
        return outcomes.get(int(self.words[_STATUS]), Progress.UNTOUCHED)


class CpuExecutable(Executable):
    """An image that is linked into this process. `symbols` names what to export from it besides `call`."""

    def __init__(self, image: Image, graph: Graph, donated: Mapping[int, int], sites: Sites, *symbols: str) -> None:
        self.library = native.Library(image.objects, "call", *symbols)
        self._image, self._sites = image, sites
        self.pauses_while_overwriting = image.pauses_while_overwriting
        self._call: Callable[[Any, int], int] = _CALL(self.library["call"])
        fresh = [position for position in range(len(graph.outputs)) if position not in donated]
        self._allocators = [_allocator(*graph.outputs[position].type) for position in fresh]
        sources = {**donated, **{position: n for n, position in enumerate(fresh, len(graph.inputs))}}
        self._outputs = [sources[position] for position in range(len(graph.outputs))]
        self._tables: dict[tuple[int, int], CallTable] = {}  # by the arena's serial number and the count of threads
        self._find_pool: Callable[[int], int] = pool_address
        weakref.finalize(self, arenas.release, id(self))

    def share_threads_with(self, library: ctypes.CDLL) -> None:
        from wholestep._backends.cpu import openmp

        if (
            self._image.uses_pool
            and not self._image.is_brief
            and all(hasattr(library, name) for name in openmp.FUNCTIONS)
        ):
            self._call, self._find_pool = openmp.borrowing(library, self.library["call"]), openmp.pool_address
            self._tables.clear()

    def run(self, inputs: tuple[Storage, ...]) -> list[Storage]:
        table = None
        try:
            arrays = (*inputs, *[allocate() for allocate in self._allocators])
            caller, threads = get_ident(), get_num_threads()
            arena = idle.pop(caller, _NO_ARENA)
            # No signal handler can run between the assignment of `table` and the native call.
            if (table := self._tables.get((arena.serial, threads))) is None:
                if arena is _NO_ARENA or arena.memory.size < self._arena_bytes(threads):
                    del arena  # so that its memory is free before more is allocated
                    arena = arenas.take(self._arena_bytes(threads), id(self))
                table = self._table(len(arrays), arena, threads)
            if self._image.requests:
                table.words[_STATUS] = STOPPED  # in case a handler raises on the way to the native call
                status = self._call_with_requests(arrays, table, arena)
            else:
                status = self._call(arrays, table.address)
            if status:
                raise self._error(status, table, arena)
            idle[caller] = arena
            return [arrays[source] for source in self._outputs]
        except BaseException as error:
            record_progress(error, table.progress if table else Progress.UNTOUCHED)
            raise

    def _call_with_requests(self, arrays: tuple[Any, ...], table: CallTable, arena: Arena) -> int:
        """The native call, for a program that makes host calls."""

        def view(operand: Operand) -> Host:
            # It keeps its memory alive, since the traceback of an exception may keep the view.
            slot, shape, dtype = operand
            if not math.prod(shape):
                return np.empty(shape, dtype)
            if slot < len(arrays):
                return np.ndarray(shape, dtype, arrays[slot].reshape(-1).view(np.uint8))
            return np.ndarray(shape, dtype, arena.memory, table.words[_HEADER_WORDS + slot] - table.arena_address)

        def serve(number: int) -> None:
            request = self._image.requests[number - 1]
            results = evaluate(self._sites.calls[request.site], list(map(view, request.inputs)))
            for operand, result in zip(request.outputs, results, strict=True):
                view(operand)[...] = result

        assert table.reentry
        try:
            table.reentry.handlers[:] = [serve]
            return int(self._call(arrays, table.address))
        finally:
            table.reentry.handlers.clear()

    def _arena_bytes(self, threads: int) -> int:
        shared, local = extents(self._image.places)
        return shared + local * threads

    def _table(self, arrays: int, arena: Arena, threads: int) -> CallTable:
        if len(self._tables) >= _MAX_TABLES:
            self._tables.clear()
        used = 1 if self._image.is_brief else threads
        table = CallTable(self._image, self._image.places, arrays, arena, used, self._find_pool)
        return self._tables.setdefault((arena.serial, threads), table)

    def _error(self, status: int, table: CallTable, arena: Arena) -> BaseException:
        if table.reentry and table.reentry.errors:
            return table.reentry.errors.pop()  # the arena is let go, and with it this table is never used again
        failure = self._image.failures[status - 1]
        least, greatest = table.words[_REPORT].view(np.int64 if failure.is_signed else np.uint64).tolist()
        idle[get_ident()] = arena
        return self._sites.checks[failure.site].error(least, greatest)


def extents(places: Sequence[ScratchSpan]) -> tuple[int, int]:
    """The bytes of shared scratch memory, and of each thread's local memory, in whole pairs of cache lines."""
    shared, local = (max((p.offset + p.bytes for p in places if p.is_local == x), default=0) for x in (False, True))
    return shared + -shared % (2 * memory.LINE), local + -local % (2 * memory.LINE)


def _allocator(shape: Shape, dtype: DType) -> Callable[[], Host]:
    is_large = math.prod(shape) * dtype.itemsize >= memory.WORTH_ALIGNING
    return functools.partial(memory.empty if is_large else np.empty, shape, dtype)
