"""Batches of rows from arrays in memory or mapped from a file."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wholestep._base import memory
from wholestep._base.errors import ArgumentError, DTypeError, ShapeError
from wholestep.data._decoded import DecodedPictures
from wholestep.data._order import STATE_VERSION, saved_position, shuffled, whole_number
from wholestep.data._ragged import DEFAULT_BUCKETS, Grouping, Ragged

_MAX_SHAPES_SHOWN = 8


def batches(
    arrays: Any,
    batch_size: int,
    *,
    shuffle: bool = False,
    drop_last: bool = False,
    seed: int = 0,
    buckets: int | Iterable[int] | None = None,
) -> "Batches":
    """Cut arrays into batches along their first axis.

    Args:
        arrays: A tuple, list or dict of arrays of one length, or one array. Each batch has the same form. The arrays
            are not copied, so a memory-mapped one may be larger than memory. A split of `data.pictures` serves too. In
            place of an array there may be a `data.Ragged`, or a list of sequences that differ in length. The rows are
            then grouped by length, and each batch has a `data.Padded` in that place.
        batch_size: The number of rows in a batch.
        shuffle: Whether each pass has a new order.
        drop_last: Whether to leave out a short last batch.
        seed: With the number of the pass, this fixes the order.
        buckets: For sequences, the sizes to pad to, or how many sizes to choose from the data. The default is 4.

    Returns:
        A `data.Batches`, which can be looped over any number of times, and can resume from a saved position.

    Raises:
        ShapeError: The arrays differ in length.
        ArgumentError: There would be no batch.

    Example:
        >>> [(x.tolist(), y.tolist()) for x, y in data.batches((np.arange(3), np.arange(3) * 10), 2)]
        [([0, 1], [0, 10]), ([2], [20])]
    """
    return Batches(arrays, batch_size, shuffle=shuffle, drop_last=drop_last, seed=seed, buckets=buckets)


class Batches:
    """What `batches` returns. Its length is the number of batches in a pass, and each loop over it is a new pass."""

    _fresh_batches = True  # no batch is written to once it has been yielded, so the trainer need not copy it

    def __init__(
        self,
        arrays: Any,
        batch_size: int,
        *,
        shuffle: bool = False,
        drop_last: bool = False,
        seed: int = 0,
        buckets: int | Iterable[int] | None = None,
    ) -> None:
        self._columns, self._assemble = _columns(arrays)
        self._size = len(self._columns[0])
        self._batch_size = whole_number(batch_size, "batches: batch_size", least=1)
        self._seed = whole_number(seed, "batches: seed", least=0)
        self._shuffle, self._drop_last = bool(shuffle), bool(drop_last)
        if self._size == 0:
            raise ArgumentError("batches: the arrays have no rows, so there would be no batch.")
        if len(self) == 0:
            raise ArgumentError(
                f"batches: {self._size:,} examples do not fill one batch of {batch_size:,}, and a short batch is "
                "dropped (drop_last). Use a smaller batch size."
            )
        self._settings: dict[str, Any] = {
            "size": self._size,
            "batch_size": self._batch_size,
            "shuffle": self._shuffle,
            "drop_last": self._drop_last,
            "seed": self._seed,
        }
        if pictures := [column for column in self._columns if isinstance(column, DecodedPictures)]:
            self._settings["checksum of the pictures"] = ", ".join(column._checksum for column in pictures)
        self._grouping: Grouping | None = None
        if ragged := [column for column in self._columns if isinstance(column, Ragged)]:
            self._grouping = Grouping(ragged, DEFAULT_BUCKETS if buckets is None else buckets)
            self._settings["buckets"] = ", ".join(map(str, self._grouping.limits))
        elif buckets is not None:
            raise ArgumentError(
                "batches: buckets is for sequences of different lengths, and none were given. "
                "Pass them as data.Ragged(sequences)."
            )
        self._position = (0, 0)  # the pass, and how many of its batches have been yielded
        self._next_start = (0, 0)

    @property
    def batch_size(self) -> int:
        """The rows in a full batch."""
        return self._batch_size

    def __len__(self) -> int:
        full, rest = divmod(self._size, self._batch_size)
        return full + (rest > 0 and not self._drop_last)

    def __repr__(self) -> str:
        return f"Batches({', '.join(f'{name}={value}' for name, value in self._settings.items())})"

    def __iter__(self) -> Iterator[Any]:
        epoch, first = self._position = self._next_start
        self._next_start = (epoch + 1, 0)
        return Pass(self, epoch, first) if self._grouping is None else self._grouped(self._grouping, epoch, first)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that was yielded, as a small dict that JSON can hold.

        Inside a loop, that is a place in the loop's pass, even after its last batch. Once the loop has run out,
        it is the start of the next pass.
        """
        epoch, batch = self._position
        return {"version": STATE_VERSION, "epoch": epoch, "batch": batch, **self._settings}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next loop go on from `state`. Raises ArgumentError, listing them, if any settings differ."""
        epoch, batch = saved_position(state, self._settings, "epoch", "batch")
        self._position = self._next_start = (epoch, batch)

    def _grouped(self, grouping: Grouping, epoch: int, first: int) -> Iterator[Any]:
        """One loop over batches that have ragged columns."""
        size, key = self._batch_size, (self._seed, epoch) if self._shuffle else None
        order = grouping.order(size, min(self._size, len(self) * size), key)
        for batch in range(first, len(self)):
            rows = order[batch * size : (batch + 1) * size]
            sizes = iter(grouping.sizes(rows))
            parts = [x._padded(rows, next(sizes)) if isinstance(x, Ragged) else _taken(x, rows) for x in self._columns]
            self._position = (epoch, batch + 1)
            yield self._assemble(parts)
        self._position = self._next_start

    def _contents(self) -> list[NDArray[Any]]:
        """The arrays that fix what the batches hold."""
        parts = [(x._values, x._lengths, x._fill) if isinstance(x, Ragged) else (x,) for x in self._columns]
        # The checksum of pictures is among the settings.
        return [array for arrays in parts for array in arrays if not isinstance(array, DecodedPictures)]

    def _from_the_start(self) -> "Batches":
        """The same batches with a position of their own, at the start of the first pass."""
        other = copy.copy(self)
        other._position = other._next_start = (0, 0)
        return other


class Pass(Iterator[Any]):
    """One loop over the batches. The trainer may take many at once."""

    def __init__(self, source: Batches, epoch: int, first: int) -> None:
        self._source, self._epoch, self._batch = source, epoch, first
        self._order = shuffled(source._size, source._seed, epoch) if source._shuffle else None
        self._ended = False

    def __next__(self) -> Any:
        source = self._source
        if self._batch < len(source):
            return source._assemble(self._rows(1))
        if not self._ended:
            source._position, self._ended = source._next_start, True
        raise StopIteration

    def stack(self, most: int) -> tuple[Any, int]:
        """Up to `most` of the next full batches, stacked along a new first axis, and their number, which may be 0."""
        size = self._source._batch_size
        count = max(0, min(most, self._source._size // size - self._batch))
        return self._source._assemble([part.reshape(count, size, *part.shape[1:]) for part in self._rows(count)]), count

    def _rows(self, batches: int) -> list[NDArray[Any]]:
        source = self._source
        start, stop = self._batch * source._batch_size, (self._batch + batches) * source._batch_size
        if self._order is None:
            parts = [column[start:stop] for column in source._columns]
        else:
            rows = self._order(start, stop)
            parts = [_taken(column, rows) for column in source._columns]
        self._batch += batches
        source._position = (self._epoch, self._batch)
        return parts


def _taken(column: NDArray[Any] | DecodedPictures, rows: NDArray[Any]) -> NDArray[Any]:
    if isinstance(column, DecodedPictures) or not _is_plain(column):
        return column[rows]  # `take` would first copy all of the column
    # The rows are in range. Any other mode would write to a buffer, and then copy that.
    return column.take(rows, axis=0, out=memory.empty((len(rows), *column.shape[1:]), column.dtype), mode="clip")


def _is_plain(column: NDArray[Any]) -> bool:
    flags = column.flags
    return flags.c_contiguous and flags.aligned


def _columns(arrays: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """Each column as a read-only view or a `Ragged`, and the function that puts rows into the caller's form."""
    assemble: Callable[[list[Any]], Any]
    if isinstance(arrays, Mapping):
        named, assemble = dict(arrays), lambda parts: dict(zip(named, parts, strict=True))
    elif isinstance(arrays, tuple | list):
        named, assemble = dict(enumerate(arrays)), getattr(arrays, "_make", tuple)
    else:
        named, assemble = {0: arrays}, lambda parts: parts[0]
    if not named:
        raise ArgumentError("batches: got no arrays. Pass a tuple such as (x, y), a dict of arrays, or one array.")
    columns = {name: _column(value, name) for name, value in named.items()}
    if len({len(column) for column in columns.values()}) > 1:
        shapes = [f"{name!r} has shape {getattr(x, 'shape', (len(x),))}" for name, x in columns.items()]
        raise ShapeError(
            f"batches: every array needs the same number of rows, but {', '.join(shapes[:_MAX_SHAPES_SHOWN])}. "
            "If these are sequences to pad, pass data.Ragged(sequences)."
        )
    return list(columns.values()), assemble


def _column(value: Any, name: object) -> NDArray[Any] | Ragged | DecodedPictures:
    if isinstance(value, Ragged | DecodedPictures):
        return value
    try:
        column = np.asarray(value).view()
    except ValueError:  # its rows differ in shape
        return Ragged(value)
    if column.ndim == 0:
        raise DTypeError(
            f"batches: item {name!r} is a {type(value).__name__} with no rows. "
            "Pass a tuple such as (x, y), a dict of arrays, or one array."
        )
    # Unshuffled batches are views, and a write to one would change every later pass.
    column.flags.writeable = False
    return column
