"""`wholestep plot`: the metrics of runs as an image file, drawn by Matplotlib."""

import math
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from wholestep import track
from wholestep._base.errors import ArgumentError, NotFoundError, StateError, StorageError
from wholestep._base.files import atomic_write
from wholestep._base.text import printable
from wholestep._cli import charts
from wholestep._cli.runs import views, wording
from wholestep.track._metrics import SYSTEM_PREFIX

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_SUFFIXES = (".png", ".svg", ".pdf")
_MOST_PANELS = 64
_COLUMNS_OF_POINTS = 2000


def save(records: list[track.RunRecord], path: Path, *, keys: list[str], smoothing: float, log: bool) -> None:
    """Write one panel for each of `keys`, by default every metric but the system's, with a line for each run."""
    if path.suffix.lower() not in _SUFFIXES:
        raise ArgumentError(f"plot writes {', '.join(_SUFFIXES)} files, and {str(path)!r} is none of those.")
    figure = draw(records, keys=keys, smoothing=smoothing, log=log)
    try:
        with atomic_write(path, durable=False) as file:
            figure.savefig(file, format=path.suffix[1:].lower(), dpi=130)
    except OSError as error:
        raise StorageError(f"Cannot write the plot to {str(path)!r}: {error.strerror}.") from error


def draw(records: list[track.RunRecord], *, keys: list[str], smoothing: float, log: bool) -> "Figure":
    keys = _panels(records, keys)
    try:
        from matplotlib.figure import Figure
        from matplotlib.lines import Line2D
    except ImportError as error:
        raise StateError("plot needs Matplotlib. Install it with: pip install 'wholestep[plot]'") from error
    columns = math.ceil(math.sqrt(len(keys)))
    rows = math.ceil(len(keys) / columns)
    figure = Figure(figsize=(max(7, 4.5 * columns), max(4, 3 * rows) + 0.4), layout="constrained")
    for panel, key in enumerate(keys, 1):
        axes = figure.add_subplot(rows, columns, panel)
        for number, record in enumerate(records):
            if key in record.metrics:
                _draw_history(axes, record.history(key), f"C{number}", smoothing)
        axes.set_title(printable(key), parse_math=False)
        axes.set_xlabel("sample" if key.startswith(SYSTEM_PREFIX) else "step")
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        if log and any(record.metrics[key].max > 0 for record in records if key in record.metrics):
            axes.set_yscale("log", nonpositive="mask")
    handles = [Line2D([], [], color=f"C{number}") for number in range(len(records))]
    legend = figure.legend(handles, ["run"] * len(handles), loc="outside upper center", ncols=4, frameon=False)
    # Set afterwards, because Matplotlib gives meaning to "$" and to a leading "_".
    for text, label in zip(legend.get_texts(), views.labels(records), strict=True):
        text.set(text=label, parse_math=False)
    return figure


def _panels(records: list[track.RunRecord], asked: list[str]) -> list[str]:
    known = wording.by_interest(key for record in records for key in record.metrics)
    if missing := [key for key in asked if key not in known]:
        raise NotFoundError(f"None of these runs has {missing[0]!r}. `wholestep metrics RUN` lists a run's keys.")
    keys = list(dict.fromkeys(asked)) or [key for key in known if not key.startswith(SYSTEM_PREFIX)]
    if not keys:
        raise NotFoundError("There is nothing to plot: these runs have logged no metrics.")
    if len(keys) > _MOST_PANELS:
        raise ArgumentError(f"plot draws up to {_MOST_PANELS} metrics, and these runs have {len(keys)}. Use --key.")
    return keys


def _draw_history(axes: "Axes", history: track.History, color: str, smoothing: float) -> None:
    finite = np.isfinite(history.values)
    steps, values = history.steps[finite], history.values[finite]
    marker = "." if len(steps) <= 50 else None
    x, y = charts.thin(steps, values, _COLUMNS_OF_POINTS)
    axes.plot(x, y, color=color, linewidth=1.2, marker=marker, alpha=0.25 if smoothing else 1)
    if smoothing:
        axes.plot(*charts.smooth(steps, values, smoothing), color=color, linewidth=1.6)
    if len(faults := history.steps[~finite]):
        x, y = charts.thin(faults, np.ones(len(faults)), 100)
        axes.plot(x, y, "x", color=color, clip_on=False, transform=axes.get_xaxis_transform())
