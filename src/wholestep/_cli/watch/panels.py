"""The text of `watch`: status lines, the legend, parameters and provenance."""

from collections.abc import Sequence

import numpy as np
from rich.console import Group
from rich.table import Column, Table
from rich.text import Text

from wholestep._base.text import printable, printable_lines
from wholestep._cli.runs import views, wording
from wholestep._cli.runs.wording import shown
from wholestep._cli.watch.cards import run_color
from wholestep._cli.watch.feed import Watched
from wholestep.track._metrics import SYSTEM_PREFIX

_PACE_SECONDS = 5


def status(runs: Sequence[Watched], width: int) -> Table:
    """One line for each run. The right-hand side holds why it stopped, or else its pace and tags."""
    table = Table.grid(padding=(0, 2), expand=True)
    table.add_column(no_wrap=True, max_width=max(12, width - 60))
    for _ in range(4):
        table.add_column(no_wrap=True)
    table.add_column(no_wrap=True, ratio=1, justify="right")
    for number, run in enumerate(runs):
        record = run.record
        color = wording.STATUS_COLORS.get(record.status, "")
        if record.error:
            remark = Text(printable(record.error.splitlines()[-1]), color)
        else:
            remark = Text(printable("  ".join([_pace(run), *(f"#{tag}" for tag in record.tags)]).strip()), "dim")
        table.add_row(
            Text(f"● {printable(record.name)}", f"bold {run_color(number)}"),
            Text(record.id, "dim"),
            Text(record.status, color),
            Text.assemble(("step ", "dim"), "-" if record.step is None else f"{record.step:,}"),
            Text(wording.duration(record.elapsed)),
            remark,
        )
    return table


def legend(key: str, runs: Sequence[Watched]) -> Table:
    """The statistics of one metric for each run that has it."""
    headings = ("last", "best", "at step", "min", "max", "points")
    columns = [Column("", ratio=1, no_wrap=True), *(Column(text, justify="right", no_wrap=True) for text in headings)]
    table = Table(*columns, box=None, expand=True, header_style="dim")
    for number, (run, label) in enumerate(zip(runs, _labels(runs), strict=True)):
        if (m := run.record.metrics.get(key)) is not None:
            table.add_row(label, *(Text(shown(v)) for v in (m.last, m.best, m.best_step, m.min, m.max, m.count)))
            table.rows[-1].style = run_color(number)
    return table


def parameters(runs: Sequence[Watched]) -> Table | Text:
    """The parameters side by side, with those that differ first and marked."""
    params = wording.side_by_side(run.record.params for run in runs)
    if not params:
        return Text("No parameters were recorded.", "dim")
    columns = [Column(label, overflow="fold") for label in (Text(), *_labels(runs))]
    table = Table(*columns, box=None, padding=(0, 3, 0, 0), show_header=len(runs) > 1)
    for key, values in sorted(params.items(), key=lambda item: not wording.differ(item[1])):
        label = Text(printable(key), "bold yellow" if wording.differ(values) else "dim")
        table.add_row(label, *(Text("-" if value is ... else wording.setting(value)) for value in values))
    return table


def provenance(runs: Sequence[Watched]) -> Group:
    """For each run: its notes and error, and where it came from."""
    parts: list[Text | Table] = []
    for run, label in zip(runs, _labels(runs), strict=True):
        record = run.record
        lines = {
            "experiment": record.experiment,
            "started": shown(record.started) + f", resumed {len(record.resumes)}x" * bool(record.resumes),
            "group": record.group,
            "parent": record.parent,
            "notes": "\n".join(record.notes),
            "error": record.error,
            **wording.provenance_lines([record.provenance, *record.resumes][-1], all_packages=len(runs) == 1),
        }
        table = Table.grid(Column(style="dim"), Column(overflow="fold"), padding=(0, 2))
        for name, text in lines.items():
            if text:
                table.add_row(Text(name), Text(printable_lines(text), "red" if name == "error" else ""))
        parts += [label, table, Text()] if len(runs) > 1 else [table]
    return Group(*parts)


def _labels(runs: Sequence[Watched]) -> list[Text]:
    names = views.labels([run.record for run in runs])
    return [Text(f"● {name}", f"bold {run_color(number)}") for number, name in enumerate(names)]


def _pace(run: Watched) -> str:
    """Steps a second over the last few seconds of a running run, by its fullest metric."""
    histories = [history for key, history in run.histories.items() if not key.startswith(SYSTEM_PREFIX)]
    if run.record.status != "running" or not histories:
        return ""
    steps, _, times = max(histories, key=lambda history: len(history.steps))
    # After a resume, the newest point need not be the last, and points beyond it are from before.
    newest = len(times) - 1 - int(times[::-1].argmax())
    first = min(int(np.searchsorted(times[:newest], times[newest] - _PACE_SECONDS)), newest - 1)
    if first < 0 or times[newest] <= times[first]:
        return ""
    pace = (steps[newest] - steps[first]) / (times[newest] - times[first])
    return f"{pace:,.0f} steps/s" if pace >= 100 else f"{pace:.3g} steps/s"
