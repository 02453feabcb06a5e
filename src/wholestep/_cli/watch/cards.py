"""The charts of `watch`: one metric in a card, and a page of cards."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from rich.color import Color, blend_rgb
from rich.text import Text
from textual import events
from textual.containers import Grid
from textual.message import Message
from textual.widget import Widget

from wholestep import track
from wholestep._base.text import printable
from wholestep._cli import charts
from wholestep._cli.runs.wording import shown
from wholestep._cli.watch.feed import Watched
from wholestep.track._metrics import SYSTEM_PREFIX

BACKGROUND = "#14161b"

_RUN_COLORS = ("#5fb3f9", "#f9a65a", "#7ed491", "#e583d8", "#f2dc6b", "#69dbd6", "#f47c7c", "#b3a2f7")
_SMALLEST_CARD = (38, 10)  # width, height
_BORDER_COLUMNS = 6  # of the lower border, that a readout cannot use
# How the best value is worded, and the digits of both values, from the fullest form to the shortest.
_READOUTS = (
    (" best {best} at {step:,}", 4),
    (" best {best}", 4),
    (" {arrow}{best}", 4),
    (" {arrow}{best}", 3),
    ("", 3),
)
_MOST_ACROSS = 4
_MOST_DOWN = 3
_FEWEST_TO_SMOOTH = 30  # fewer points are one an epoch or so, and an average would only lag behind them


class Style(NamedTuple):
    """How a metric is drawn. `window` is the fraction of the steps that shows, from the end."""

    smoothing: float = 0.0
    log: bool = False
    window: float = 1.0

    def __str__(self) -> str:
        parts = ["log"] * self.log + [f"smooth {self.smoothing}"] * bool(self.smoothing)
        return " · ".join(parts + [f"last {self.window:.0%}"] * (self.window < 1))


def run_color(number: int) -> str:
    return _RUN_COLORS[number % len(_RUN_COLORS)]


class Card(Widget):
    """One metric of every watched run. It draws again only when its points, style or size have changed."""

    class Clicked(Message):
        def __init__(self, key: str) -> None:
            super().__init__()
            self.key = key

    def __init__(self) -> None:
        super().__init__()
        self.key = ""
        self._style = Style()
        self._histories: list[track.History | None] = []
        self._captions: tuple[Text, Text | None] | None = None
        self._drawn: tuple[tuple[int, int], Text] | None = None

    def show(self, key: str, runs: Sequence[Watched], style: Style, readout: Text | None = None) -> None:
        histories = [run.histories.get(key) for run in runs]
        if (key, style, *map(id, histories)) != (self.key, self._style, *map(id, self._histories)):
            self.key, self._style, self._histories, self._drawn = key, style, histories, None
            self.refresh()
        title = Text.assemble(printable(key.removeprefix(SYSTEM_PREFIX)), (f" · {style}" * bool(str(style)), "dim"))
        if (title, readout) != self._captions:  # setting either repaints the whole card
            self._captions = title, readout
            self.border_title, self.border_subtitle = title, readout or ""

    def render(self) -> Text:
        size = self.content_size
        if self._drawn is None or self._drawn[0] != size:
            chart = charts.line_chart(self._curves(), width=size.width, height=size.height, log=self._style.log)
            self._drawn = size, chart
        return self._drawn[1]

    def on_click(self) -> None:
        self.post_message(self.Clicked(self.key))

    def _curves(self) -> list[charts.Curve]:
        # The system's samples are drawn against seconds, since their steps are not those of training.
        series = [
            (run_color(number), _seconds(h) if self.key.startswith(SYSTEM_PREFIX) else h.steps, h.values)
            for number, h in enumerate(self._histories)
            if h is not None
        ]
        if not series:
            return []
        first, last = min(x[0] for _, x, _ in series), max(x[-1] for _, x, _ in series)
        edge = last - type(last)((last - first) * self._style.window) if self._style.window < 1 else first
        behind, in_front = [], []
        for color, x, y in series:
            start = np.searchsorted(x, edge)
            x, y = x[start:], y[start:]
            if self._style.smoothing and len(x) >= _FEWEST_TO_SMOOTH:
                behind.append(charts.Curve(x, y, _faded(color), coarse=True))
                x, y = charts.smooth(x, y, self._style.smoothing)
            in_front.append(charts.Curve(x, y, color))
        return behind + in_front[::-1]


class CardGrid(Grid):
    """As many cards as fit. It shows the page that holds the selected key, so that only visible charts are drawn."""

    class Scrolled(Message):
        def __init__(self, rows: int) -> None:
            super().__init__()
            self.rows = rows

    def __init__(self, *, id: str) -> None:
        super().__init__(*(Card() for _ in range(_MOST_ACROSS * _MOST_DOWN)), id=id)
        self.columns = 1
        self.page = self.pages = 1

    def show(self, styles: dict[str, Style], selected: str, runs: Sequence[Watched], room: tuple[int, int]) -> None:
        """Show the metrics that are the keys of `styles`, in a space of `room` columns and lines."""
        keys = list(styles)
        self.columns, rows = _layout(len(keys), *room)
        per_page = self.columns * rows
        self.page, self.pages = keys.index(selected) // per_page + 1, math.ceil(len(keys) / per_page)
        self.styles.grid_size_columns, self.styles.grid_size_rows = self.columns, rows
        visible = keys[(self.page - 1) * per_page :][:per_page]
        for number, card in enumerate(self.query(Card)):
            card.display = number < len(visible)
            if number < len(visible):
                key = visible[number]
                card.show(key, runs, styles[key], _readout(key, runs, room[0] // self.columns - _BORDER_COLUMNS))
                card.set_class(card.key == selected, "selected")

    def on_mouse_scroll_down(self, event: events.MouseScrollDown) -> None:
        self.post_message(self.Scrolled(1))

    def on_mouse_scroll_up(self, event: events.MouseScrollUp) -> None:
        self.post_message(self.Scrolled(-1))


def _layout(count: int, width: int, height: int) -> tuple[int, int]:
    """The columns and rows that show the most of `count` cards, as large as they can be at a good shape."""
    across = range(1, min(max(1, width // _SMALLEST_CARD[0]), _MOST_ACROSS) + 1)
    down = range(1, min(max(1, height // _SMALLEST_CARD[1]), _MOST_DOWN) + 1)

    def merit(layout: tuple[int, int]) -> tuple[int, float, int]:
        columns, rows = layout
        return min(count, columns * rows), min(width / columns, 4 * height / rows), -columns * rows

    return max(((columns, rows) for columns in across for rows in down), key=merit)


def _readout(key: str, runs: Sequence[Watched], room: int) -> Text:
    """The latest and best values in the colour of each run, in the fullest wording that fits."""
    metrics = [(number, run.record.metrics[key]) for number, run in enumerate(runs) if key in run.record.metrics]
    for wording, digits in _READOUTS:
        parts = []
        for number, metric in metrics:
            arrow = "↓" if metric.goal == "minimize" else "↑"
            best = (
                ""
                if metric.best is None
                else wording.format(best=shown(metric.best, digits=digits), step=metric.best_step, arrow=arrow)
            )
            color = run_color(number) if math.isfinite(metric.last) else "red"
            parts.append(Text.assemble((shown(metric.last, digits=digits), f"bold {color}"), (best, "#9aa0ab")))
        if (readout := Text("  ").join(parts)).cell_len <= room:
            break
    return readout


def _seconds(history: track.History) -> charts.Floats:
    return np.maximum.accumulate(history.times - history.times[0])  # a clock can be set back


def _faded(color: str) -> str:
    return blend_rgb(Color.parse(color).get_truecolor(), Color.parse(BACKGROUND).get_truecolor(), 0.45).hex
