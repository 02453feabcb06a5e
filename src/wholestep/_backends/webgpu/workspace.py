"""The memory that a call needs besides its arguments and results, which all the programs of a device share."""

import contextlib
import dataclasses
import itertools
import weakref
from collections.abc import Iterator, Sequence

from wholestep._backends.webgpu.array import WebGpuArray
from wholestep._backends.webgpu.device import Device, Memory


@dataclasses.dataclass(eq=False)
class Slot:
    """Memory through which a small argument or result passes, so that bind groups need not change."""

    memory: Memory
    copy_of: tuple[weakref.ref[WebGpuArray], int] | None = None  # an argument, and the version of its memory

    def holds(self, array: WebGpuArray) -> bool:
        return self.copy_of is not None and self.copy_of[0]() is array and self.copy_of[1] == array.memory.version


class Workspace:
    """Scratch memory, as large as the largest program needs, and slots, which last as long as a program has them."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._scratch: Memory | None = None
        self._slots: weakref.WeakValueDictionary[tuple[int, int], Slot] = weakref.WeakValueDictionary()

    def scratch(self, blocks: Sequence[int], program: object) -> Memory:
        """Memory with a page for each of `blocks`. If it has to grow, it is freed again when `program` is."""
        sizes = [page.size for page in scratch.pages] if (scratch := self._scratch) else []
        grown = list(map(max, itertools.zip_longest(sizes, blocks, fillvalue=0)))
        if scratch is None or grown != sizes:
            scratch = self._scratch = None  # so that the new memory can take its room
            scratch = self._scratch = self._device.allocate_blocks(grown, "a program's intermediate values")
            weakref.finalize(program, self._release, scratch.serial)
        return scratch

    def slot(self, size: int, number: int) -> Slot:
        """One of the slots of that size."""
        if (slot := self._slots.get((size, number))) is None:
            slot = self._slots[size, number] = Slot(self._device.allocate(size, "an argument or a result"))
        return slot

    def _release(self, serial: int) -> None:
        if (scratch := self._scratch) and scratch.serial == serial:
            self._scratch = None


class Workspaces:
    """A call borrows one. A second is made only for a call that runs while another is in a callback."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._idle: list[Workspace] = []

    @contextlib.contextmanager
    def borrow(self) -> Iterator[Workspace]:
        workspace = self._idle.pop() if self._idle else Workspace(self._device)
        try:
            yield workspace
        finally:
            self._idle.append(workspace)


def slot_size(size: int) -> int:
    """Sizes are rounded up to a power of two, so that programs for many shapes share few slots."""
    return 1 << (size - 1).bit_length() if size else 0
