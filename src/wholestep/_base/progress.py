"""Showing on a terminal what a long compile is doing. Elsewhere, and for a short compile, nothing is printed."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import TextIO

_SECONDS_BEFORE_SHOWING = 2.0
_SECONDS_BETWEEN_UPDATES = 0.25
_CLEAR_LINE = "\r\x1b[K"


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
    if not _is_terminal(sys.stderr):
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


def _is_terminal(stream: TextIO) -> bool:
    try:
        return stream.isatty() and os.environ.get("TERM") != "dumb"
    except (AttributeError, ValueError):  # it is absent, closed, or an object with nothing but `write`
        return False


def _show(stream: TextIO, activity: list[str], finished: threading.Event) -> None:
    start = time.monotonic()
    if finished.wait(_SECONDS_BEFORE_SHOWING):
        return
    with contextlib.suppress(OSError, ValueError):  # the terminal has gone
        while not finished.is_set():
            seconds = time.monotonic() - start
            print(f"{_CLEAR_LINE}Compiling, {seconds:.0f} s: {activity[0]}", end="", file=stream, flush=True)
            finished.wait(_SECONDS_BETWEEN_UPDATES)
        print(_CLEAR_LINE, end="", file=stream, flush=True)
