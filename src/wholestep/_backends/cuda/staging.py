"""Copies that the host does not wait for, through slots of pinned memory."""

import collections
import ctypes
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from wholestep._backends.cuda.context import Context, new_marker
from wholestep._backends.cuda.driver import call
from wholestep._base.forks import new_lock
from wholestep._graph.core import Host


class Staging:
    """A slot is filled again only once its last copy is done, which also bounds how far the host runs ahead.

    The slots last as long as the process, so no copy can outlive its source.
    """

    def __init__(self, stream: Any, slots: int, slot_bytes: int) -> None:
        self._stream, self._slot_bytes = stream, slot_bytes
        self._lock = new_lock(reentrant=False)
        self._slots: collections.deque[tuple[int, Host, Any]] = collections.deque()
        base = int(call(cu.cuMemHostAlloc, slots * slot_bytes, 0))
        for address in range(base, base + slots * slot_bytes, slot_bytes):
            contents = np.ctypeslib.as_array((ctypes.c_uint8 * slot_bytes).from_address(address))
            self._slots.append((address, contents, new_marker()))

    def send(self, destination: int, hosts: Sequence[Host], offsets: Sequence[int]) -> None:
        """Copy C-contiguous arrays to rising offsets from `destination`. They may be changed as soon as this returns.

        Small arrays travel together, so the gaps between them are overwritten too.
        """
        pieces = [(offset, host.reshape(-1).view(np.uint8)) for host, offset in zip(hosts, offsets, strict=True)]
        size = offsets[-1] + hosts[-1].nbytes
        for start in range(0, size, self._slot_bytes):
            stop = min(start + self._slot_bytes, size)
            with self._lock:
                self._slots.rotate()
                address, contents, copied = self._slots[0]
                call(cu.cuEventSynchronize, copied)
                for offset, piece in pieces:
                    low, high = max(start, offset), min(stop, offset + len(piece))
                    if low < high:
                        contents[low - start : high - start] = piece[low - offset : high - offset]
                call(cu.cuMemcpyHtoDAsync, destination + start, address, stop - start, self._stream)
                call(cu.cuEventRecord, copied, self._stream)


class Downloads:
    """Small reads that can be queued now and collected later. There are as many slots as were ever in use at once."""

    SLOT_BYTES = 64 << 10

    def __init__(self, context: Context) -> None:
        self._context = context
        self._idle: collections.deque[tuple[int, Any]] = collections.deque()

    def start(self, source: int, host: Host) -> Callable[[], Host]:
        """A function that fills `host` with what is at `source` after the work so far."""
        try:
            address, copied = self._idle.pop()
        except IndexError:
            address, copied = int(call(cu.cuMemHostAlloc, self.SLOT_BYTES, 0)), new_marker()

        def contents() -> Host:
            with self._context:
                call(cu.cuEventSynchronize, copied)
            ctypes.memmove(host.ctypes.data, address, host.nbytes)
            return host

        # Copies run in order, so the slot is safe to use again even if this one is never waited for.
        weakref.finalize(contents, self._idle.append, (address, copied))
        call(cu.cuMemcpyDtoHAsync, address, source, host.nbytes, self._context.compute)
        call(cu.cuEventRecord, copied, self._context.compute)
        return contents
