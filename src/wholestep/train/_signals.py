"""Putting off Ctrl-C, SIGTERM and Windows's Ctrl-Break until the step is done."""

import os
import signal
import threading
from types import FrameType
from typing import Any, NoReturn, Self

from wholestep._base.system import signals_named


class Interrupts:
    """Within its block, the first signal to stop is only noted in `received`. A second Ctrl-C is raised."""

    def __init__(self) -> None:
        self.received = 0
        self._pid = os.getpid()
        self._earlier: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in signals_named("SIGINT", "SIGTERM", "SIGBREAK"):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._earlier[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._earlier.items():
            signal.signal(number, handler)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid:  # a loader's forked worker, which its pool must be able to end
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        elif self.received == signal.SIGINT == number:
            # Only a person repeats a signal on purpose. Schedulers and `timeout` send SIGTERM by two routes.
            exit_by(number)
        self.received = self.received or number


def exit_by(number: int) -> NoReturn:
    """Raise what ends the process with the status that the signal would have given."""
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
