"""Showing on a terminal what a long compile is doing. Elsewhere, and for a short compile, nothing is printed."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator
from typing import TextIO

from wholestep._base.status import StatusLine, is_terminal

_SECONDS_BEFORE_SHOWING = 2.0
_SECONDS_BETWEEN_UPDATES = 0.25


class _Status(threading.local):
    def __init__(self) -> None:
        self.activity = [""]  # It is a list so that the thread which prints can share it.


_status = _Status()


def report(activity: str) -> None:
    """Say what this thread's compile is doing."""
    _status.activity[0] = activity


@contextlib.contextmanager
def showing_progress() -> Iterator[None]:
    """Keep one line of stderr up to date while the block compiles, and erase it at the end."""
    if not is_terminal(sys.stderr):
        yield
        return
    report("planning")
    finished = threading.Event()
    printer = threading.Thread(target=_show, args=(sys.stderr, _status.activity, finished), daemon=True)
    with contextlib.suppress(RuntimeError):  # no more threads can be started
        printer.start()
    try:
        yield
    finally:
        finished.set()
        if printer.is_alive():
            printer.join()


def _show(stream: TextIO, activity: list[str], finished: threading.Event) -> None:
    start = time.monotonic()
    if finished.wait(_SECONDS_BEFORE_SHOWING):
        return
    with contextlib.suppress(OSError, ValueError):  # the terminal has gone
        line = StatusLine(stream)
        while not finished.is_set():
            seconds = time.monotonic() - start
            line.show(f"Compiling, {seconds:.0f} s: {activity[0]}")
            finished.wait(_SECONDS_BETWEEN_UPDATES)
        line.clear()
