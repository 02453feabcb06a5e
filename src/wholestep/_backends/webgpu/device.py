"""A wgpu device: its memory and its queue."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import wgpu

from wholestep._backends.webgpu.limits import AdapterLimits
from wholestep._base.errors import DeviceError, DeviceMemoryError
from wholestep._base.forks import new_lock, released
from wholestep._graph.core import Host

_STORAGE = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST
_READABLE = wgpu.BufferUsage.MAP_READ | wgpu.BufferUsage.COPY_DST
# An array moves to or from the host in pieces, since each piece needs a second copy while it travels.
_PIECE_BYTES = 2**25
_MAX_SUBMISSIONS_AHEAD = 64

PageOffset: TypeAlias = tuple[int, int]  # the page and the offset at which an array starts in some memory


class Memory:
    """Buffers on a device, which are freed with the last reference to this object."""

    _serials = itertools.count()

    def __init__(self, device: "Device", pages: list[Any]) -> None:
        self.pages = pages
        self.serial = next(self._serials)  # unlike `id`, never used again
        self.version = 0  # the number of calls that it has been donated to
        self._device = device

    def __del__(self) -> None:
        self._device.free(self.pages)


class Device:
    """Hold `using()` while calling anything else."""

    def __init__(self, name: str, native: Any, limits: AdapterLimits, capacity: int | None) -> None:
        self.name, self.native, self.limits, self.capacity = name, native, limits, capacity
        self._freed: list[int] = []  # sizes not yet taken off `_used`, since `free` cannot wait for the lock
        self._used = 0
        self._lock = new_lock()
        self._process = os.getpid()
        self._submissions_ahead = self._bytes_ahead = 0
        self._awaited: list[Any] = []

    @contextlib.contextmanager
    def using(self) -> Iterator[None]:
        """Have the device to this thread alone, and report what goes wrong as one of our errors."""
        if os.getpid() != self._process:
            raise DeviceError(
                f"{self.name} was opened before this process was forked, and a GPU cannot be used across a fork. "
                'Start processes with the "spawn" method, or use the cpu device in them.'
            )
        with self._lock:
            try:
                yield
            except wgpu.GPUOutOfMemoryError:
                raise self._no_room("the driver's own work", None) from None
            except wgpu.GPUError as error:
                raise DeviceError(f"{self.name} failed. Its driver says: {error}") from error

    def released(self) -> contextlib.AbstractContextManager[None]:
        """A block, inside `using`, in which other threads may have the device."""
        return released(self._lock)

    @property
    def used(self) -> int:
        """The bytes that are allocated."""
        while self._freed:
            self._used -= self._freed.pop()
        return self._used

    def require(self, size: int, purpose: str) -> None:
        """Raise `DeviceMemoryError` if it is certain that `size` more bytes cannot be had."""
        if self.capacity is not None and self.used + size > self.capacity:
            raise self._no_room(purpose, size)

    def allocate(self, size: int, purpose: str) -> Memory:
        """Room for an array, in pages."""
        page = self.limits.page
        return self.allocate_blocks([min(page, size - start) for start in range(0, size, page)], purpose)

    def allocate_blocks(self, sizes: Sequence[int], purpose: str) -> Memory:
        self.require(sum(sizes), purpose)
        try:
            pages = self._create(sizes)
        except wgpu.GPUOutOfMemoryError:
            self.wait()  # freed memory comes back only once the work that uses it is done
            try:
                pages = self._create(sizes)
            except wgpu.GPUOutOfMemoryError:
                raise self._no_room(purpose, sum(sizes)) from None
        self._used += sum(page.size for page in pages)
        self._bytes_ahead += sum(sizes)
        return Memory(self, pages)

    def free(self, pages: Sequence[Any]) -> None:
        """Any thread may call this at any time. Work that was submitted still completes."""
        if os.getpid() == self._process:
            for page in pages:
                self._freed.append(page.size)
                page.destroy()  # a bind group would otherwise keep it

    def write(self, memory: Memory, host: Host, place: PageOffset = (0, 0)) -> None:
        """Queue a copy of a C-contiguous array, which may be changed as soon as this returns."""
        data = host.reshape(-1).view(np.uint8)
        for page, offset, start, size in self._pieces(memory, data.size, place):
            piece = data[start : start + size]
            self._keep_pace()
            self.native.queue.write_buffer(page, offset, piece if piece.size == size else np.resize(piece, size))
            self._bytes_ahead += size

    def read(self, memory: Memory, host: Host, place: PageOffset = (0, 0)) -> None:
        """Fill a C-contiguous array, once everything submitted so far has run."""
        data = host.reshape(-1).view(np.uint8)
        for page, offset, start, size in self._pieces(memory, data.size, place):
            encoder = self.native.create_command_encoder()
            readable = self._stage(encoder, page, offset, size)
            self.submit(encoder)
            self._collect(readable, data[start : start + size])

    def start_reading(self, encoder: Any, memory: Memory, host: Host, place: PageOffset) -> Callable[[], Host]:
        """A function that fills `host` once `encoder` is submitted. A small array travels with that submission."""
        data = host.reshape(-1).view(np.uint8)
        (page, offset, _, size), *others = self._pieces(memory, data.size, place)
        readable = None if others else self._stage(encoder, page, offset, size)

        def contents() -> Host:
            if readable is None:
                self.read(memory, host, place)
            else:
                self._collect(readable, data)
            return host

        return contents

    def copy(self, encoder: Any, source: Memory, target: Memory) -> None:
        """Encode a copy of as much as the smaller of the two holds."""
        for old, new in zip(source.pages, target.pages, strict=False):
            encoder.copy_buffer_to_buffer(old, 0, new, 0, min(old.size, new.size))

    def _stage(self, encoder: Any, page: Any, offset: int, size: int) -> Any:
        """Encode a copy to a buffer that `_collect` can read."""
        readable = self.native.create_buffer(size=size, usage=_READABLE)
        encoder.copy_buffer_to_buffer(page, offset, readable, 0, size)
        return readable

    def _collect(self, readable: Any, data: Host) -> None:
        """Fill `data` with the bytes that `_stage` copied."""
        self._await(readable.map_async(wgpu.MapMode.READ))
        data[...] = np.frombuffer(readable.read_mapped(), np.uint8)[: data.size]
        readable.destroy()

    def submit(self, encoder: Any) -> None:
        self.native.queue.submit([encoder.finish()])
        self._submissions_ahead += 1

    def wait(self) -> None:
        """Return once everything queued so far has run."""
        self.native.queue.submit([])  # writes start only with a submission
        self._await(self.native.queue.on_submitted_work_done_async())

    def _keep_pace(self) -> None:
        """Queued work holds memory, so a host that reads nothing must not get ever further ahead."""
        if self._submissions_ahead >= _MAX_SUBMISSIONS_AHEAD or self._bytes_ahead >= 8 * _PIECE_BYTES:
            self.wait()

    def encoder(self) -> Any:
        self._keep_pace()
        return self.native.create_command_encoder()

    def _await(self, promise: Any) -> None:
        # After a Ctrl-C the driver still calls back into the promise, so it is kept until a later wait has ended.
        self._awaited.append(promise)
        try:
            promise.sync_wait()
        except RuntimeError as error:
            raise DeviceError(f"{self.name} stopped answering, and its arrays are lost: {error}") from error
        self._awaited.clear()
        self._submissions_ahead = self._bytes_ahead = 0

    def _create(self, sizes: Sequence[int]) -> list[Any]:
        return [self.native.create_buffer(size=size + -size % 4, usage=_STORAGE) for size in sizes]

    def _pieces(self, memory: Memory, size: int, place: PageOffset) -> Iterator[tuple[Any, int, int, int]]:
        """For an array of `size` bytes: a page, an offset in it, the same offset in the array, and a size."""
        first, start = place
        for number, skipped in enumerate(range(0, size, self.limits.page), first):
            length = min(self.limits.page, size + -size % 4 - skipped)
            for offset in range(0, length, _PIECE_BYTES):
                yield memory.pages[number], start + offset, skipped + offset, min(_PIECE_BYTES, length - offset)

    def _no_room(self, purpose: str, size: int | None) -> DeviceMemoryError:
        wanted = f"it has no room for {purpose}" if size is None else f"{size:,} bytes are needed for {purpose}"
        of = "" if self.capacity is None else f" of {self.capacity:,}"
        return DeviceMemoryError(
            f"{self.name} is out of memory: {wanted}, and {self.used:,} bytes{of} are in use. "
            "Use a smaller batch or model, donate the state, or let go of arrays that are on the device."
        )
