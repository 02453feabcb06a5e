"""Positions in files, read on demand."""

import bisect
import contextlib
import itertools
import mmap
import os
import stat
import tempfile
import weakref
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from wholestep._base.errors import ArgumentError, FormatError, StorageError
from wholestep._base.files import reading
from wholestep._base.system import map_for_reading
from wholestep.data.chess._records import RECORD, WORDS, Records, first_fault
from wholestep.data.chess._text import read_text, text_encoding

# Few enough for the check to work in the processor's cache, and enough to hide NumPy's cost per call.
_RECORDS_PER_READ = 8192
# Removing the record would move all that follow it, and no checkpoint would fit the file any more.
_BAD_RECORD = "Copy the file again, or write a valid record over that one, which lets training resume."
_WRONG_FORMAT = "If the file is compressed or in another format, convert it to bulletformat or text."


class _Converted:
    """A nameless temporary file of the records made from text, which lasts as long as anything refers to it."""

    def __init__(self) -> None:
        self.file: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self.file.close)


class _Run(NamedTuple):
    """Consecutive records of one file."""

    path: Path
    records: range
    converted: _Converted | None = None


class Positions:
    """What `load` returns. It has a length, and a slice of it is again Positions. Only `read` touches the files."""

    def __init__(self, runs: Sequence[_Run]) -> None:
        self._runs = runs
        self._starts = [0, *itertools.accumulate(len(run.records) for run in runs)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __repr__(self) -> str:
        return f"<{len(self):,} positions in {', '.join(str(run.path) for run in self._runs) or 'no file'}>"

    def __getitem__(self, part: slice) -> "Positions":
        if not isinstance(part, slice) or part.step not in (None, 1):
            raise ArgumentError(f"Positions take a slice with no step, got {part!r}. Index what read() returns.")
        start, stop, _ = part.indices(len(self))
        first, last = bisect.bisect_right(self._starts, start) - 1, bisect.bisect_left(self._starts, stop)
        return Positions(
            [
                run._replace(records=run.records[max(0, start - offset) : stop - offset])
                for run, offset in zip(self._runs[first:last], self._starts[first:last], strict=True)
            ]
        )

    def read(self) -> Records:
        """The records in memory, as uint32 of shape (positions, 8), which is what `decode` takes.

        Raises FormatError with the file and the place of the first record that is invalid.
        """
        records = np.empty((len(self), WORDS), np.uint32)
        self._read_into(records)
        return records

    def _read_into(self, out: Records) -> None:
        for run, offset in zip(self._runs, self._starts, strict=False):
            for start in range(0, len(run.records), _RECORDS_PER_READ):
                part = run.records[start : start + _RECORDS_PER_READ]
                _read(run._replace(records=part), out[offset + start :][: len(part)])


def load(paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]]) -> Positions:
    """Open one file of positions or several, each in bulletformat or as text, as one sequence.

    A bulletformat file may be far larger than memory: its size and first records are checked now, and the rest as
    they are read. Text is checked in full and converted to a temporary file.
    Raises MissingFileError, StorageError, or FormatError with the file and the record or line.
    """
    runs, converted = [], None
    for path in map(Path, [paths] if isinstance(paths, str | os.PathLike) else paths):
        with reading(path):
            size, head = _size_and_head(path)
            if encoding := text_encoding(head):
                converted = converted or _Converted()
                runs.append(_convert(path, encoding, converted))
            else:
                runs.append(_open_records(path, size))
    if not runs:
        raise ArgumentError("chess.load got no files. If they come from a pattern, check that it matches some.")
    return Positions(runs)


def _size_and_head(path: Path) -> tuple[int, bytes]:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode) and not stat.S_ISDIR(status.st_mode):
        raise StorageError(f"Cannot read {path}: shuffling needs a file, not a pipe or a device. Save it to a file.")
    with open(path, "rb") as file:
        if not (head := file.read(8 * RECORD.itemsize)):
            raise FormatError(f"{path} is empty: it holds no positions.")
    return status.st_size, head


def _open_records(path: Path, size: int) -> _Run:
    count, rest = divmod(size, RECORD.itemsize)
    run = _Run(path.absolute(), range(count))
    Positions([run])[:_RECORDS_PER_READ].read()
    if rest:
        raise FormatError(
            f"{_place(path, count)}: the record is cut short, with {rest} of its {RECORD.itemsize} bytes. "
            f"Copy the file again, or truncate it to {size - rest} bytes."
        )
    return run


def _convert(path: Path, encoding: str, converted: _Converted) -> _Run:
    start = converted.file.tell() // RECORD.itemsize
    for records in read_text(path, encoding):
        try:
            converted.file.write(records.tobytes())
            converted.file.flush()
        except OSError as error:
            raise StorageError(
                f"Cannot convert {path} in {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a folder with room for 32 bytes a position."
            ) from error
    if not (written := range(start, converted.file.tell() // RECORD.itemsize)):
        raise FormatError(f"{path} holds no positions, only blank lines, comments or a heading.")
    return _Run(path, written, converted)


def _read(run: _Run, out: Records) -> None:
    """Copy and check a short run. Its mapping ends here, so that pages already read never count as our memory."""
    start, stop = run.records.start * RECORD.itemsize, run.records.stop * RECORD.itemsize
    page = start - start % mmap.ALLOCATIONGRANULARITY
    with reading(run.path), contextlib.ExitStack() as stack:
        file = run.converted.file if run.converted else stack.enter_context(open(run.path, "rb", buffering=0))
        if (size := os.fstat(file.fileno()).st_size) < stop:
            raise FormatError(
                f"{run.path} has shrunk to {size:,} bytes since it was opened. Restore it and start again."
            )
        with map_for_reading(file.fileno(), page, stop - page) as mapped:
            out[:] = np.frombuffer(mapped, np.uint32, offset=start - page).reshape(-1, WORDS)
    if fault := first_fault(out):
        row, reason = fault
        record = run.records[row]
        remedy = _BAD_RECORD if record else _WRONG_FORMAT
        raise FormatError(f"{_place(run.path, record)}: {reason}. {remedy}")


def _place(path: Path, record: int) -> str:
    return f"{path}, record {record} (counting from 0) at byte {record * RECORD.itemsize}"
