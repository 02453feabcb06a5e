"""A wgpu device: its memory and its queue."""

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import wgpu

from wholestep._backends.webgpu.limits import AdapterLimits
from wholestep._backends.webgpu.watchdog import COUNT_BYTES, FinishedCount, falls_short, resolves_within
from wholestep._base.errors import DeviceError, DeviceMemoryError
from wholestep._base.forks import new_lock, released
from wholestep._graph.core import Host

_STORAGE = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST
_READABLE = wgpu.BufferUsage.MAP_READ | wgpu.BufferUsage.COPY_DST
# An array moves to or from the host in pieces, since each piece needs a second copy while it travels.
_PIECE_BYTES = 2**25
# Metal blocks the making of a command buffer while too many are unfinished.
MAX_COMMAND_BUFFERS_AHEAD = 64
# On Metal a wait is given up after this long. No more than a few hundred short command buffers can be ahead of it.
_METAL_PATIENCE_SECONDS = 120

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


@dataclasses.dataclass
class _Staged:
    """A buffer that the host can read. It ends with the finished count, which should be `expected`."""

    readable: Any
    expected: int = 0


class Device:
    """Hold `using()` while calling anything else."""

    def __init__(self, name: str, native: Any, limits: AdapterLimits, capacity: int | None) -> None:
        self.name, self.native, self.limits, self.capacity = name, native, limits, capacity
        self._freed: list[int] = []  # sizes not yet taken off `_used`, since `free` cannot wait for the lock
        self._used = 0
        self._lock = new_lock()
        self._process = os.getpid()
        self._command_buffers_ahead = self._bytes_ahead = 0
        self._awaited: list[Any] = []
        self.finished = FinishedCount(native)
        self._unsubmitted: list[_Staged] = []
        self.patience = _METAL_PATIENCE_SECONDS if name == "metal" else None
        self._is_lost = False

    @contextlib.contextmanager
    def using(self) -> Iterator[None]:
        """Have the device to this thread alone, and report what goes wrong as one of our errors."""
        if os.getpid() != self._process:
            raise DeviceError(
                f"{self.name} was opened before this process was forked, and a GPU cannot be used across a fork. "
                'Start processes with the "spawn" method, or use the cpu device in them.'
            )
        with self._lock:
            if self._is_lost:
                raise self._lose()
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
            staged = self._stage(encoder, page, offset, size)
            self.submit([encoder])
            self._collect(staged, data[start : start + size])

    def start_reading(self, encoder: Any, memory: Memory, host: Host, place: PageOffset) -> Callable[[], Host]:
        """A function that fills `host` once `encoder` is submitted. A small array travels with that submission."""
        data = host.reshape(-1).view(np.uint8)
        (page, offset, _, size), *others = self._pieces(memory, data.size, place)
        staged = None if others else self._stage(encoder, page, offset, size)

        def contents() -> Host:
            with self.using():
                if staged is None:
                    self.read(memory, host, place)
                else:
                    self._collect(staged, data)
            return host

        return contents

    def copy(self, encoder: Any, source: Memory, target: Memory) -> None:
        """Encode a copy of as much as the smaller of the two holds."""
        for old, new in zip(source.pages, target.pages, strict=False):
            encoder.copy_buffer_to_buffer(old, 0, new, 0, min(old.size, new.size))

    def _stage(self, encoder: Any, page: Any, offset: int, size: int) -> _Staged:
        """Encode a copy to a buffer that `_collect` can read."""
        readable = self.native.create_buffer(size=size + COUNT_BYTES, usage=_READABLE)
        encoder.copy_buffer_to_buffer(page, offset, readable, 0, size)
        encoder.copy_buffer_to_buffer(self.finished.buffer, 0, readable, size, COUNT_BYTES)
        self._unsubmitted.append(staged := _Staged(readable))
        return staged

    def _collect(self, staged: _Staged, data: Host) -> None:
        """Fill `data` with the bytes that `_stage` copied, if all the work before them ran to its end."""
        self._await(staged.readable.map_async(wgpu.MapMode.READ))
        contents = np.frombuffer(staged.readable.read_mapped(), np.uint8)
        staged.readable.destroy()
        if falls_short(int(contents[-COUNT_BYTES:].view(np.uint32)[0]), staged.expected):
            raise self._lose()
        data[...] = contents[: data.size]

    def submit(self, encoders: Sequence[Any], counted: int = 0) -> None:
        """Submit a command buffer for each encoder. `counted` passes in them end by adding to the finished count."""
        self.native.queue.submit([encoder.finish() for encoder in encoders])
        self._command_buffers_ahead += len(encoders)
        self.finished.expected += counted
        while self._unsubmitted:
            self._unsubmitted.pop().expected = self.finished.expected

    def wait(self) -> None:
        """Return once everything queued so far has run."""
        self.native.queue.submit([])  # writes start only with a submission
        self._await(self.native.queue.on_submitted_work_done_async())

    def _keep_pace(self) -> None:
        """Queued work holds memory, so a host that reads nothing must not get ever further ahead."""
        if self._command_buffers_ahead >= MAX_COMMAND_BUFFERS_AHEAD or self._bytes_ahead >= 8 * _PIECE_BYTES:
            self.wait()

    def encoder(self) -> Any:
        self._keep_pace()
        return self.native.create_command_encoder()

    def _await(self, promise: Any) -> None:
        # After a Ctrl-C the driver still calls back into the promise, so it is kept until a later wait has ended.
        self._awaited.append(promise)
        try:
            if self.patience is None:
                promise.sync_wait()
            elif not resolves_within(promise, self.patience):
                raise self._lose()
        except DeviceError:
            raise
        except RuntimeError as error:
            raise DeviceError(f"{self.name} stopped answering, and its arrays are lost: {error}") from error
        self._awaited.clear()
        self._command_buffers_ahead = self._bytes_ahead = 0

    def _lose(self) -> DeviceError:
        self._is_lost = True
        return DeviceError(
            f"{self.name} did not finish its work, so its arrays are lost. The system may have stopped it to keep the "
            "display responsive. Start the process again with a smaller batch, or use the cpu device."
        )

    def _create(self, sizes: Sequence[int]) -> list[Any]:
        return [self.native.create_buffer(size=size + -size % 4, usage=_STORAGE) for size in sizes]

    def _pieces(self, memory: Memory, size: int, place: PageOffset) -> Iterator[tuple[Any, int, int, int]]:
        """For an array of `size` bytes: a page, an offset in it, the same offset in the array, and a size."""
        first, start = place
        piece = min(_PIECE_BYTES, self.limits.buffer_bytes // 2)  # A read adds the finished count to its piece.
        for number, skipped in enumerate(range(0, size, self.limits.page), first):
            length = min(self.limits.page, size + -size % 4 - skipped)
            for offset in range(0, length, piece):
                yield memory.pages[number], start + offset, skipped + offset, min(piece, length - offset)

    def _no_room(self, purpose: str, size: int | None) -> DeviceMemoryError:
        wanted = f"it has no room for {purpose}" if size is None else f"{size:,} bytes are needed for {purpose}"
        of = "" if self.capacity is None else f" of {self.capacity:,}"
        return DeviceMemoryError(
            f"{self.name} is out of memory: {wanted}, and {self.used:,} bytes{of} are in use. "
            "Use a smaller batch or model, donate the state, or let go of arrays that are on the device."
        )
