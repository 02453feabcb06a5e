"""What became of the pool task that started a run.

A pool catches a task's exception and hands it to another thread or process, so no hook sees it. But a frame remembers
its last instruction, which is a return only if the function did not raise.
"""

import dis
import functools
import itertools
import sys
import threading
from collections.abc import Callable
from types import FrameType

_POOL_MODULES = ("multiprocessing.pool", "concurrent.futures.", "joblib.")
_WORKER_MODULES = ("multiprocessing.process", "threading")
_FORKING_FUNCTION = ("multiprocessing.popen_fork", "_launch")


class Task:
    """One call that a pool made. `failure` says how it failed, once `has_ended` has found that it did."""

    def __init__(self, frame: FrameType) -> None:
        self.failure: str | None = None
        self._frame: FrameType | None = frame
        self._thread = threading.get_ident()
        # A pool of one job may make the call in the program's own thread.
        callers = itertools.takewhile(_is_plumbing, _stack(frame.f_back))
        self._is_in_worker = any(_module(caller) in _WORKER_MODULES for caller in callers)

    def has_ended(self) -> bool:
        """Whether the call is over. If it is, this lets go of its frame, which keeps its local variables alive."""
        if (frame := self._frame) is None:
            return True
        if frame in _stack(sys._current_frames().get(self._thread)):
            return False
        code = frame.f_code
        if not dis.opname[code.co_code[frame.f_lasti]].startswith("RETURN_"):
            self.failure = (
                f"The task {code.co_qualname} raised an exception at {code.co_filename}:{frame.f_lineno}, "
                "which its pool caught."
            )
        self._frame = None
        return True

    def is_worker_idle(self) -> bool:
        """Whether the worker that made the call is between two tasks, or is exiting."""
        frames = _stack(sys._current_frames().get(self._thread))
        outermost = max((depth for depth, frame in enumerate(frames) if _is_of_a_pool(frame)), default=0)
        return self._is_in_worker and all(map(_is_plumbing, frames[:outermost]))


def current() -> Task | None:
    """The task that this thread is running for a pool, if there is one."""
    for frame, caller in itertools.pairwise(_stack(sys._getframe())):
        if _is_of_a_pool(caller) and not _is_of_a_pool(frame):
            return Task(frame)
    return None


@functools.cache
def before_each_result(callback: Callable[[], None]) -> None:
    """In a worker of a `multiprocessing.Pool`, call `callback` between the end of a task and the sending of its result.

    The pool has no hook for that, so the pipe that carries its results is given one.
    """
    for frame in _stack(sys._getframe()):
        if (_module(frame), frame.f_code.co_name) == ("multiprocessing.pool", "worker"):
            pipe = frame.f_locals["outqueue"]._writer
            pipe.send_bytes = functools.partial(_call_first, callback, pipe.send_bytes)


def _call_first(callback: Callable[[], None], send: Callable[[bytes], None], message: bytes) -> None:
    callback()
    send(message)


def _stack(frame: FrameType | None) -> list[FrameType]:
    """A frame and its callers, from the innermost outwards, but not those of the parent that forked this worker."""
    frames = []
    while frame is not None and (_module(frame), frame.f_code.co_name) != _FORKING_FUNCTION:
        frames.append(frame)
        frame = frame.f_back
    return frames


def _is_of_a_pool(frame: FrameType) -> bool:
    return _module(frame).startswith(_POOL_MODULES)


def _is_plumbing(frame: FrameType) -> bool:
    """Whether a frame is not the program's own. This package's signal handler runs on top of what it interrupts."""
    module = _module(frame)
    return module.partition(".")[0] in sys.stdlib_module_names or module.startswith(
        ("wholestep.track.", *_POOL_MODULES)
    )


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
