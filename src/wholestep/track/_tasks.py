"""What became of the pool task that started a run.

A pool catches a task's exception and hands it to another thread or process, so no hook sees it. But a frame remembers
its last instruction, which is a return only if the function did not raise.
"""

import dis
import sys
import threading
from collections.abc import Iterator
from types import FrameType

_POOL_MODULES = ("multiprocessing.pool", "concurrent.futures.", "joblib.")


class Task:
    """One call that a pool made. `failure` says how it failed, once `has_ended` has found that it did."""

    def __init__(self, frame: FrameType) -> None:
        self.failure: str | None = None
        self._frame: FrameType | None = frame
        self._thread = threading.get_ident()

    def has_ended(self) -> bool:
        """Whether the call is over. If it is, this lets go of its frame, which keeps its local variables alive."""
        if (frame := self._frame) is None:
            return True
        if frame in _stack(self._thread):
            return False
        code = frame.f_code
        if not dis.opname[code.co_code[frame.f_lasti]].startswith("RETURN_"):
            self.failure = (
                f"The task {code.co_qualname} raised an exception at {code.co_filename}:{frame.f_lineno}, "
                "which its pool caught."
            )
        self._frame = None
        return True


def current() -> Task | None:
    """The task that this thread is running for a pool, if there is one."""
    for frame in _stack(threading.get_ident()):
        if frame.f_back and _is_of_a_pool(frame.f_back) and not _is_of_a_pool(frame):
            return Task(frame)
    return None


def is_idle_worker() -> bool:
    """For a signal handler: whether this process is a pool's worker that was interrupted between two tasks."""
    modules = [_module(frame) for frame in _stack(threading.get_ident())]
    pools = [depth for depth, module in enumerate(modules) if module.startswith(_POOL_MODULES)]
    is_worker = any(module == "multiprocessing.process" for module in modules) and bool(pools)
    waiting = (__package__ or "", "multiprocessing.", *_POOL_MODULES)
    return is_worker and all(module.startswith(waiting) for module in modules[: pools[-1]])


def _stack(thread: int) -> Iterator[FrameType]:
    """A thread's frames, from the innermost outwards."""
    frame = sys._current_frames().get(thread)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _is_of_a_pool(frame: FrameType) -> bool:
    return _module(frame).startswith(_POOL_MODULES)


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
