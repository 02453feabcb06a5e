"""One line at the bottom of a terminal that is redrawn in place, by Rich."""

import os
from typing import TextIO

_BAR_COLUMNS = 20


def is_terminal(stream: TextIO) -> bool:
    try:
        return stream.isatty() and os.environ.get("TERM") != "dumb"
    except (AttributeError, ValueError):  # it is absent, closed, or an object with nothing but `write`
        return False


class StatusLine:
    def __init__(self, stream: TextIO) -> None:
        from rich.console import Console

        self._console = Console(file=stream, force_terminal=True, force_jupyter=False)

    def show(self, text: str, bar: tuple[int, int] | None = None, after: str = "") -> None:
        """Replace the line with `text`, a bar that has come to (done, total), and more text."""
        from rich.progress_bar import ProgressBar
        from rich.text import Text

        line = Text(text)
        if bar:
            for segment in self._console.render(ProgressBar(bar[1], bar[0], width=_BAR_COLUMNS)):
                line.append(segment.text, segment.style)
            line.pad_right(len(text) + _BAR_COLUMNS - len(line))  # without colour, only the finished part is drawn
        line.append(after)
        line.truncate(self._console.width - 1)  # a line that wrapped could not be erased
        with self._console:  # one write, so that the line does not flicker
            self.clear()
            self._console.print(line, end="", soft_wrap=True)

    def clear(self) -> None:
        from rich.control import Control
        from rich.segment import ControlType

        self._console.control(Control(ControlType.CARRIAGE_RETURN, (ControlType.ERASE_IN_LINE, 2)))
