"""Ends the runs that are still open when the process exits, is told to stop, or forks.

A signal is handled only if it would otherwise kill the process at once, and it still does. A handler that the program
sets, before or after, is left alone. SIGINT needs nothing: it arrives as KeyboardInterrupt.
"""

import atexit
import functools
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Literal, Protocol

from wholestep.track import _tasks, _uncaught

Ending = Literal["finished", "failed", "killed"]
Outcome = tuple[Ending, str | None]  # with the text to keep

# Not SIGUSR1 or SIGUSR2: MPI libraries and faulthandler handle those in C, where `signal.getsignal` cannot see it.
_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGXCPU)
# Only the main thread may set a handler. Other threads ask it to with this signal, which does nothing by default.
_REQUEST_HANDLERS = signal.SIGURG
_SECONDS_TO_DIE = 5.0


class OpenRun(Protocol):
    @property
    def step(self) -> int | None: ...
    def _end(self, status: Ending, error: str | None, timeout: float | None = None) -> None: ...
    def _disown(self) -> None: ...


class _Origin:
    """The thread and the pool task that started a run, whose fate is the run's if nothing else ends it."""

    def __init__(self) -> None:
        self.thread = threading.current_thread()
        self.task = _tasks.current()
        self.earlier_error = getattr(sys, "last_value", None)
        self.is_superseded = False  # its task has ended, and a later one has started another run
        self.thread_failure: tuple[Outcome, int | None] | None = None  # with the run's step at that time

    def failure(self, run: OpenRun) -> Outcome | None:
        if self.task and self.task.has_ended() and self.task.failure:
            return "failed", self.task.failure
        # A run that has been logged to since its thread failed was handed on to another.
        if self.thread_failure and self.thread_failure[1] == run.step:
            return self.thread_failure[0]
        return None

    def is_cut_off(self) -> bool:
        """At exit: whether the work was still going on, in a daemon thread."""
        if self.task:
            return not self.task.has_ended()
        return self.thread.daemon and self.thread.is_alive() and self.thread is not threading.main_thread()


_open: dict[OpenRun, _Origin] = {}
_is_worker_exiting = False


def register(run: OpenRun) -> None:
    for origin in list(_open.values()):
        origin.is_superseded = origin.task is not None and origin.task.has_ended()
    _open[run] = _Origin()
    _uncaught.watch()
    _watch_worker(os.getpid())
    if threading.current_thread() is threading.main_thread():
        _set_handlers()
        return
    if getattr(threading.excepthook, "func", None) is not _on_thread_error:
        threading.excepthook = functools.partial(_on_thread_error, threading.excepthook)
    if signal.getsignal(_REQUEST_HANDLERS) is _set_handlers and signal.SIG_DFL in map(signal.getsignal, _SIGNALS):
        signal.pthread_kill(threading.main_thread().ident or 0, _REQUEST_HANDLERS)


def unregister(run: OpenRun) -> None:
    _open.pop(run, None)
    if not _open:
        _swap_handlers(_on_signal, signal.SIG_DFL)


def ending_for(error: BaseException | None) -> Outcome:
    """How a run ends when `error` leaves its block, and the text to keep."""
    # Python exits with status 1 for any code that is not an integer, such as a message.
    status = error.code if isinstance(error, SystemExit) and isinstance(error.code, int) else None
    if error is None or status == 0 or (isinstance(error, SystemExit) and error.code is None):
        return "finished", None
    if status in [128 + number for number in (signal.SIGINT, *_SIGNALS)] or isinstance(error, KeyboardInterrupt):
        return "killed", traceback.format_exception_only(error)[-1].strip()
    return "failed", "".join(traceback.format_exception(error)).strip()


def _set_handlers(*signal_arguments: object) -> None:
    if _open:
        _swap_handlers(signal.SIG_DFL, _on_signal)


def _swap_handlers(old: "signal._HANDLER", new: "signal._HANDLER") -> None:
    if threading.current_thread() is threading.main_thread():
        for number in _SIGNALS:
            if signal.getsignal(number) is old:
                signal.signal(number, new)


def _on_signal(number: int, frame: FrameType | None) -> None:
    if signal.getsignal(number) is not _on_signal:
        return  # called by a handler that replaced this one, so the program means to decide for itself
    try:
        # A pool ends its workers with SIGTERM even when all their tasks are done.
        is_idle = _tasks.is_idle_worker() or _is_worker_exiting
        for run, origin in list(_open.items()):
            is_done = origin.is_superseded or (is_idle and origin.task is not None and origin.task.has_ended())
            by_signal: Outcome = ("finished", None) if is_done else ("killed", signal.Signals(number).name)
            run._end(*(origin.failure(run) or by_signal), _SECONDS_TO_DIE)
    finally:
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
        os._exit(128 + number)  # a container's first process is not killed by a default action


def _on_thread_error(usual_hook: Callable[[threading.ExceptHookArgs], object], fault: threading.ExceptHookArgs) -> None:
    for run, origin in list(_open.items()):
        if origin.thread is fault.thread and (outcome := ending_for(fault.exc_value))[0] != "finished":
            origin.thread_failure = outcome, run.step
    usual_hook(fault)


def _on_exit() -> None:
    for run, origin in list(_open.items()):
        outcome = origin.failure(run) or ending_for(_uncaught.ending_process(origin.earlier_error))
        if outcome[0] == "finished" and origin.is_cut_off():
            outcome = "killed", f"The process exited while the run's thread, {origin.thread.name}, was still at work."
        run._end(*outcome)


@functools.cache
def _watch_worker(pid: int) -> None:
    """A `multiprocessing` worker may leave by `os._exit`, with no exit handlers but that package's own finalizers."""
    if "multiprocessing.util" not in sys.modules:
        return
    from multiprocessing import parent_process, util

    def add_finalizer(_: object = None) -> None:
        if _open:
            util.Finalize(None, _on_worker_exit, exitpriority=-sys.maxsize)

    if parent_process() is not None:
        add_finalizer()
    else:  # this may be a worker that is importing the main module, and it will clear its finalizers when it starts
        util.register_after_fork(_watch_worker, add_finalizer)


def _on_worker_exit() -> None:
    global _is_worker_exiting
    _is_worker_exiting = True
    _uncaught.note(sys.exception())
    if threading.main_thread().is_alive():
        # Before Python 3.12.4, finalizers run before the worker waits for its threads, which may still log.
        threading.Thread(target=_exit_after_other_threads, name="wholestep-track-exit", daemon=False).start()
    else:
        _on_exit()


def _exit_after_other_threads() -> None:
    while others := [
        thread
        for thread in threading.enumerate()
        if thread.is_alive() and not thread.daemon and thread is not threading.current_thread()
    ]:
        others[0].join()
    _on_exit()


def _on_fork() -> None:
    for run in list(_open):
        run._disown()
        unregister(run)


atexit.register(_on_exit)
os.register_at_fork(after_in_child=_on_fork)
if threading.current_thread() is threading.main_thread() and signal.getsignal(_REQUEST_HANDLERS) is signal.SIG_DFL:
    signal.signal(_REQUEST_HANDLERS, _set_handlers)
