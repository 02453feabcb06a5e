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
import time
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Literal, Protocol

from wholestep._base import system
from wholestep.track import _tasks, _uncaught

Ending = Literal["finished", "failed", "killed"]
Outcome = tuple[Ending, str | None]  # with the text to keep

# Not SIGUSR1 or SIGUSR2: MPI libraries and faulthandler handle those in C, where `signal.getsignal` cannot see it.
_SIGNALS = system.signals_named("SIGTERM", "SIGHUP", "SIGXCPU", "SIGBREAK")
# Only the main thread may set a handler. Other threads ask it to with this signal, which does nothing by default.
# Windows has no such signal.
_REQUESTS_FOR_HANDLERS = system.signals_named("SIGURG")
_SECONDS_TO_DIE = 5.0
_WAKE_SECONDS = 0.5


class OpenRun(Protocol):
    _last_logger: threading.Thread

    @property
    def step(self) -> int | None: ...
    def _end(self, status: Ending, error: str | None, timeout: float | None = None) -> None: ...
    def _presume_ending(self, status: Ending, error: str | None) -> None: ...
    def _disown(self) -> None: ...


class _Origin:
    """The thread and the pool task that started a run, whose fate is the run's if nothing else ends it."""

    def __init__(self) -> None:
        self.thread = threading.current_thread()
        self.task = _tasks.current()
        self.earlier_error = getattr(sys, "last_value", None)
        self.thread_failure: Outcome | None = None
        self._superseded_at: tuple[int | None] | None = None  # the run's step when a later task started another run

    def note_later_run(self, run: OpenRun) -> None:
        if self.task and self.task.has_ended():
            self._superseded_at = (run.step,)

    def outcome(self, run: OpenRun) -> Outcome | None:
        """How the work ended, if it has. Whatever happens to the process after that is not the run's doing."""
        if run._last_logger is not self.thread:
            return None  # the run was handed on
        if self.task and self.task.has_ended() and self.task.failure:
            return "failed", self.task.failure
        if self.thread is not threading.main_thread() and not self.thread.is_alive():
            return self.thread_failure or ("finished", None)
        # Later tasks may go on with a run that an earlier task, or the pool's initializer, started.
        if self.task and self.task.has_ended() and (self._superseded_at == (run.step,) or self.task.is_worker_idle()):
            return "finished", None
        return None

    def is_cut_off(self) -> bool:
        """At exit: whether the work was still going on, in a daemon thread."""
        if self.task:
            return not self.task.has_ended()
        return self.thread.daemon and self.thread.is_alive() and self.thread is not threading.main_thread()


_open: dict[OpenRun, _Origin] = {}


def register(run: OpenRun) -> None:
    for earlier, origin in list(_open.items()):
        origin.note_later_run(earlier)
    _open[run] = origin = _Origin()
    _uncaught.watch()
    _watch_worker(os.getpid())
    if threading.current_thread() is threading.main_thread():
        _set_handlers()
        if origin.task:
            _idle_watcher(os.getpid())
            if not system.CAN_CATCH_TERMINATION:
                _tasks.before_each_result(_store_ended_tasks)
        return
    if getattr(threading.excepthook, "func", None) is not _on_thread_error:
        threading.excepthook = functools.partial(_on_thread_error, threading.excepthook)
    if signal.SIG_DFL in map(signal.getsignal, _SIGNALS):
        _interrupt_main_thread()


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
        for run, origin in list(_open.items()):
            # A pool ends its workers with SIGTERM even when all their tasks are done.
            run._end(*(origin.outcome(run) or ("killed", signal.Signals(number).name)), _SECONDS_TO_DIE)
    finally:
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
        os._exit(128 + number)  # a container's first process is not killed by a default action


def _store_ended_tasks() -> None:
    """A pool may terminate its worker as soon as it has a result, so the runs must be on disk as they would end."""
    for run, origin in list(_open.items()):
        if outcome := origin.outcome(run):
            run._presume_ending(*outcome)


@functools.cache
def _idle_watcher(pid: int) -> threading.Thread:
    thread = threading.Thread(target=_wake_idle_worker, name="wholestep-track-waker", daemon=True)
    thread.start()
    return thread


def _wake_idle_worker() -> None:
    """Interrupt an idle worker's wait now and then, so that Python runs any handler that is due.

    A pool sends SIGTERM just as its worker begins to wait for the next task. If the signal comes an instant before the
    wait, nothing would run its handler, and the pool would wait for the worker for ever.
    """
    main = threading.main_thread()
    while True:
        time.sleep(_WAKE_SECONDS)
        tasks = [origin.task for origin in list(_open.values()) if origin.task and origin.thread is main]
        if tasks and tasks[-1].is_worker_idle():
            _interrupt_main_thread()


def _interrupt_main_thread() -> None:
    for number in _REQUESTS_FOR_HANDLERS:
        if signal.getsignal(number) is _set_handlers:
            signal.pthread_kill(threading.main_thread().ident or 0, number)


def _on_thread_error(usual_hook: Callable[[threading.ExceptHookArgs], object], fault: threading.ExceptHookArgs) -> None:
    for origin in list(_open.values()):
        if origin.thread is fault.thread:
            origin.thread_failure = ending_for(fault.exc_value)
    usual_hook(fault)


def _on_exit() -> None:
    for run, origin in list(_open.items()):
        outcome = origin.outcome(run) or ending_for(_uncaught.ending_process(origin.earlier_error))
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
system.at_fork(after_in_child=_on_fork)
for _number in _REQUESTS_FOR_HANDLERS:
    if threading.current_thread() is threading.main_thread() and signal.getsignal(_number) is signal.SIG_DFL:
        signal.signal(_number, _set_handlers)
