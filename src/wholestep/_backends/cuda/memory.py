"""Device memory, taken from and given back to the driver's pool in stream order, so that the host never waits."""

import contextlib
import gc
from collections.abc import Iterator
from typing import Any

from cuda.bindings import driver as cu

from wholestep._backends.cuda.context import Context
from wholestep._backends.cuda.driver import Gpu, call
from wholestep._base.errors import DeviceMemoryError
from wholestep._base.forks import new_lock

# The driver aligns its allocations to this many bytes, and the buffers inside one are aligned likewise.
ALIGNMENT = 256


class Block:
    """An allocation. Once nothing refers to it, it is freed after the work that is by then on the compute stream."""

    __slots__ = ("_memory", "address", "size")

    def __init__(self, memory: "Memory", address: int, size: int) -> None:
        self._memory, self.address, self.size = memory, address, size

    def __del__(self) -> None:
        if self.size:
            self._memory.discard(self.address)


class Memory:
    """The blocks of one GPU, one of which is the arena.

    Programs run one after another on the compute stream, and keep nothing in the arena between calls. So they all
    share one, as large as the largest needs.
    """

    def __init__(self, context: Context, gpu: Gpu) -> None:
        self._context, self._total = context, gpu.memory
        self._arena: Block | None = None
        self.arena_lock = new_lock()
        self._pool = call(cu.cuDeviceGetDefaultMemPool, gpu.handle) if gpu.has_pool else None
        if self._pool is not None:
            # By default a pool returns its free memory to the system at every wait, and so at every step.
            threshold = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
            call(cu.cuMemPoolSetAttribute, self._pool, threshold, cu.cuuint64_t(2**64 - 1))

    def allocate(self, size: int, stream: Any, purpose: str) -> Block:
        """A block that later work on `stream` may use. `purpose` names it in the error if there is no room."""
        self._context.collect()
        address = self._try(size, stream)
        if address is None:
            self._reclaim()
            address = self._try(size, stream)
        if address is None:
            free, total = call(cu.cuMemGetInfo)
            raise DeviceMemoryError(
                f"{self._context.name} is out of memory: it needs {size_text(size)} for {purpose}, and has "
                f"{size_text(free)} free of {size_text(total)}. Use a smaller batch or model, donate the state to the "
                "step, or delete arrays that are no longer needed."
            )
        return Block(self, address, size)

    @contextlib.contextmanager
    def arena(self, size: int, purpose: str) -> Iterator[int]:
        """Borrow the arena, until the last work that uses it is queued. It gives the address, which moves if it grows.

        A call that is made in the block, by a callback or a signal handler, gets an arena of its own.
        """
        with self.arena_lock:
            block, self._arena = self._arena, None
            if block is None or block.size < size:
                block = None  # so that the new one can take its room
                block = self.allocate(size, self._context.compute, purpose)
            try:
                yield block.address
            finally:
                other: Block | None = self._arena
                self._arena = other if other and other.size > block.size else block

    def discard(self, address: int) -> None:
        self._context.discard(self._free, address)

    def _try(self, size: int, stream: Any) -> int | None:
        if not 0 < size <= self._total:
            return None if size else 0
        try:
            if self._pool is None:
                return int(call(cu.cuMemAlloc, size))
            # The pool is named, because another library may have made one of its own the device's current pool.
            return int(call(cu.cuMemAllocFromPoolAsync, size, self._pool, stream))
        except DeviceMemoryError:
            return None

    def _free(self, address: int) -> None:
        if self._pool is None:
            self._context.finish()
            call(cu.cuMemFree, address)
        else:
            call(cu.cuMemFreeAsync, address, self._context.compute)

    def _reclaim(self) -> None:
        """Give back all that can be spared: the arena, arrays in reference cycles, and the pool's reserve."""
        with self.arena_lock:
            self._arena = None
        gc.collect()
        self._context.collect()
        self._context.finish()
        if self._pool is not None:
            call(cu.cuMemPoolTrimTo, self._pool, 0)


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def size_text(size: int) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if size >= scale:
            return f"{size / scale:,.1f} {unit}"
    return f"{size} bytes"
