"""The scratch memory of running programs, which all programs share.

A program keeps nothing in its arena between calls, so one arena, as large as the largest call needs, serves them all.
A call removes an arena from `idle` and puts it back when it returns. Calls that overlap, from several threads or from
a callback, therefore never use the same one.
"""

import itertools
import threading

from wholestep._base import memory
from wholestep._base.errors import DeviceMemoryError
from wholestep._base.system import at_fork

# A thread takes over another's arena only if that is at most this many times too large. Otherwise a data loader's
# small program could take the arena of the training step, which would then need a second one.
_MAX_OVERSIZE = 4

_serials = itertools.count()


class Arena:
    """`sized_for` identifies the program that needed an arena of this size."""

    __slots__ = ("memory", "serial", "sized_for")

    def __init__(self, size: int, sized_for: int = 0) -> None:
        self.serial, self.sized_for = next(_serials), sized_for
        try:
            self.memory = memory.aligned_bytes(size)
        except (MemoryError, ValueError):
            raise DeviceMemoryError(
                f"cpu: this function needs {size:,} bytes for its intermediate values, which could not be allocated. "
                "Use a smaller batch; ws.explain shows the size of each value."
            ) from None


idle: dict[int, Arena] = {}  # by the thread that used each last


def take(size: int, program: int) -> Arena:
    """An arena of at least `size` bytes, which is not in `idle`. It frees those of threads that have ended."""
    running = {thread.ident for thread in threading.enumerate()}
    for thread, arena in list(idle.items()):
        fits = size <= arena.memory.size <= size * _MAX_OVERSIZE
        if (fits or thread not in running) and idle.pop(thread, None) is arena and fits:
            return arena
    return Arena(size, program)


def release(program: int) -> None:
    """Free the idle arenas that are as large as they are only for a program that no longer exists."""
    for thread, arena in list(idle.items()):
        if arena.sized_for == program:
            idle.pop(thread, None)


# What programs have prepared for these arenas names the parent's thread pool.
at_fork(after_in_child=idle.clear)
