"""Tables, JSON and CSV on standard output. Whatever text users stored stays plain text in each."""

import csv
import json
import math
import sys
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.segment import Segment, Segments
from rich.style import Style

from wholestep._base.text import printable, printable_lines
from wholestep._cli.runs.formats import Format

_GAP = "  "
_NARROWEST = 10


class Cell(NamedTuple):
    text: str
    style: str = ""


def console() -> Console:
    return Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def say(text: str = "", style: str = "") -> None:
    """Print text that may have several lines."""
    console().print(printable_lines(text), style=style)


def print_table(
    header: Sequence[str], rows: Iterable[Sequence[str | Cell]], *, right: Iterable[int] = (), keep: int | None = None
) -> None:
    """Print aligned columns, with those in `right` to the right. A header of empty strings is left out.

    On a terminal, columns after the first `keep` are dropped if they do not fit, and then long cells are cut. The last
    column is never cut, and nor is anything sent to a pipe. Rich's own Table takes a millisecond a row.
    """
    out = console()
    lines = [[Cell(text, "bold") for text in header]] if any(header) else []
    lines += [[Cell(cell) if isinstance(cell, str) else cell for cell in row] for row in rows]
    lines = [[Cell(printable(text), style) for text, style in line] for line in lines]
    widths = [max(cell_len(text) for text, _ in column) for column in zip(*lines, strict=True)]
    if out.is_terminal and widths:
        widths = _fit(widths, out.width, keep or len(widths))
    flush_right = set(right)
    segments = []
    for line in lines:
        for column, ((text, style), width) in enumerate(zip(line, widths, strict=False)):
            last = column == len(widths) - 1
            if (spare := width - cell_len(text)) < 0:
                text = text if last else set_cell_size(text, width - 1) + "…"
            else:
                text = " " * spare + text if column in flush_right else text if last else text + " " * spare
            segments += [Segment(text, Style.parse(style) if style else None), Segment("\n" if last else _GAP)]
    out.print(Segments(segments), end="")


def print_json(document: Any) -> None:
    """Print strict JSON, in which NaN and the infinities are the strings "NaN", "Infinity" and "-Infinity"."""
    if isinstance(document, list) and document:
        # One item to a line suits `grep`, and indenting would use json's slow encoder.
        print("[\n" + ",\n".join(json.dumps(_strict(item)) for item in document) + "\n]")
    else:
        print(json.dumps(_strict(document), indent=2))


def print_csv(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(map(_csv_cell, header))
    writer.writerows(map(_csv_cell, row) for row in rows)


def print_records(form: Format, fields: Sequence[str], records: Iterable[Sequence[Any]]) -> None:
    """Print flat records as JSON objects or as CSV."""
    if form is Format.json:
        print_json([dict(zip(fields, record, strict=True)) for record in records])
    else:
        print_csv(fields, records)


def _fit(widths: list[int], room: int, keep: int) -> list[int]:
    def excess() -> int:
        return sum(widths) + len(_GAP) * (len(widths) - 1) - room

    widths = list(widths)
    while len(widths) > keep and excess() > 0:
        widths.pop()
    # A last column that is itself the long one wraps instead.
    while excess() > 0 and (widest := max(widths[:-1], default=0)) > max(_NARROWEST, widths[-1]):
        widths[widths.index(widest)] -= 1
    return widths


def _strict(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_strict(item) for item in value]
    return value.isoformat() if isinstance(value, datetime) else value


def _csv_cell(value: Any) -> Any:
    if value is None or isinstance(value, int | float):
        return "-1e999" if value == -math.inf else value  # a spreadsheet takes "-inf" for a formula
    value = _strict(value)
    text = printable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
