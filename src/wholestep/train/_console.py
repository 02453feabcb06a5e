"""Standard output during a fit: plain lines, and on a terminal one status line below them."""

import sys

from wholestep._base.status import StatusLine, is_terminal


class Console:
    def __init__(self, *, silent: bool) -> None:
        self._silent = silent
        self._shows_status = False
        self.is_terminal = not silent and is_terminal(sys.stdout)
        self._status = StatusLine(sys.stdout) if self.is_terminal else None

    def print(self, text: str) -> None:
        if not self._silent:
            self.clear_status()
            print(text, flush=True)

    def show_status(self, text: str, bar: tuple[int, int] | None = None, after: str = "") -> None:
        if self._status:
            self._status.show(text, bar, after)
            self._shows_status = True

    def clear_status(self) -> None:
        if self._status and self._shows_status:
            self._shows_status = False
            self._status.clear()


def duration(seconds: float) -> str:
    """A length of time to two units, such as "3.2s", "4m 07s" or "2h 05m"."""
    if seconds < 59.95:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}m {rest:02d}s" if minutes < 60 else f"{minutes // 60}h {minutes % 60:02d}m"
