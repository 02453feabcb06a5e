"""Sequences of different lengths, and grouping them so that their batches have few shapes and little padding."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from wholestep._base.errors import DTypeError, ShapeError
from wholestep.data._order import permutation, whole_number
from wholestep.data._padding import bucket_sizes, fill_value, narrowed

DEFAULT_BUCKETS = 4  # with a short last batch, five programs
# Sizes that are chosen from the data are multiples of this, so that they fill whole vectors.
_SIZE_MULTIPLE = 8
# Choosing the sizes takes time in the square of the number of candidates.
_MAX_CANDIDATES = 256


class Padded(NamedTuple):
    """A batch of sequences: `values` is [batch, size, ...] with the padding at the end, and `lengths` is [batch]."""

    values: Any
    lengths: Any

    @property
    def mask(self) -> Any:
        """[batch, size], and True where `values` is real. It can be read inside a compiled function too."""
        return self.lengths[:, None] > np.arange(self.values.shape[1], dtype=np.int32)


class Ragged:
    """Sequences for `batches` to pad with `pad_value`. Each is a list or an array, whose first axis may have any size.

    They are copied. Raises ShapeError if their other axes differ.
    """

    def __init__(self, sequences: Iterable[Any], *, pad_value: float = 0) -> None:
        given = list(sequences)
        rows = [_sequence(row, number) for number, row in enumerate(given)]
        self._lengths = np.array([len(row) for row in rows], np.int32)
        # An empty list says nothing of the dtype or of the other axes.
        filled = {number: row for number, row in enumerate(rows) if len(row)} or dict(enumerate(rows))
        if len(shapes := {row.shape[1:]: number for number, row in filled.items()}) > 1:
            examples = " and ".join(f"sequence {n} has shape {rows[n].shape}" for n in list(shapes.values())[:2])
            raise ShapeError(f"Ragged sequences may differ only in their first axis, but {examples}.")
        values = np.concatenate(list(filled.values()) or [np.empty(0)])
        self._values = values if any(hasattr(given[number], "dtype") for number in filled) else narrowed(values)
        self._starts = np.cumsum(self._lengths, dtype=np.int64) - self._lengths
        self._fill = fill_value("Ragged: the data", pad_value, self._values.dtype)

    def __len__(self) -> int:
        return len(self._lengths)

    def __repr__(self) -> str:
        return f"Ragged({len(self)} sequences of {self._values.dtype}, the longest of {self._lengths.max(initial=0)})"

    def _padded(self, rows: NDArray[Any], size: int) -> Padded:
        values = np.full((len(rows), size, *self._values.shape[1:]), self._fill, self._values.dtype)
        lengths = self._lengths[rows]
        for row, start, length in zip(values, self._starts[rows].tolist(), lengths.tolist(), strict=True):
            row[:length] = self._values[start : start + length]
        return Padded(values, lengths)


def _sequence(row: Any, number: int) -> NDArray[Any]:
    try:
        array = np.asarray(row)
    except ValueError:
        raise ShapeError(f"Ragged: the items of sequence {number} differ in shape. Pad them to one shape.") from None
    if array.ndim == 0 or array.dtype.kind in "OSU":
        raise DTypeError(
            f"Ragged: sequence {number} is {row!r:.60}, which is not a list or an array of numbers. "
            "Turn text into token numbers first."
        )
    return array


class Grouping:
    """The bucket of each row, and the size that each ragged column has in each bucket.

    A row's bucket follows its longest sequence, so several ragged columns give no more shapes than one does.
    """

    def __init__(self, columns: Sequence[Ragged], buckets: int | Iterable[int]) -> None:
        longest = np.max([column._lengths for column in columns], axis=0)
        if isinstance(buckets, Iterable):
            self.limits = bucket_sizes("batches", buckets)
            if longest.max() > self.limits[-1]:
                raise ShapeError(
                    f"batches: row {longest.argmax()} has length {longest.max()}, and the largest bucket is "
                    f"{self.limits[-1]}. Add a larger one, or cut the sequence."
                )
            self._sizes = [self.limits for _ in columns]
        else:
            self.limits = _least_padding(longest, whole_number(buckets, "batches: buckets", least=1))
            self._sizes = [
                [int(_rounded(column._lengths)[longest <= limit].max()) for limit in self.limits] for column in columns
            ]
        self._buckets = np.searchsorted(self.limits, longest)

    def order(self, batch_size: int, rows: int, key: tuple[int, int] | None) -> NDArray[np.int64]:
        """The `rows` rows of one pass, batch after batch. `key` is the seed and the pass, or None for no shuffling.

        The rows are sorted by bucket and then cut, so those left over from a bucket join a batch of the next. Only the
        last batch can be short, and it has the same shape in every pass. Rows are dropped before they are sorted, or
        the longest would be dropped each time.
        """
        count = len(self._buckets)
        order = (np.arange(count) if key is None else permutation(count, *key))[:rows]
        order = order[np.argsort(self._buckets[order], kind="stable")]
        if key is not None:
            full = order[: rows - rows % batch_size].reshape(-1, batch_size)
            full[:] = full[permutation(len(full), *key, 1)]
        return order

    def sizes(self, rows: NDArray[Any]) -> list[int]:
        """The size of each ragged column in the batch of these rows."""
        bucket = self._buckets[rows].max()
        return [sizes[bucket] for sizes in self._sizes]


def _rounded(lengths: NDArray[Any]) -> NDArray[Any]:
    """No size exceeds the longest sequence, which may be all that a model's table of positions can take."""
    multiples = -(-np.maximum(lengths, 1).astype(np.int64) // _SIZE_MULTIPLE) * _SIZE_MULTIPLE
    return np.asarray(np.minimum(multiples, max(int(lengths.max()), 1)))


def _least_padding(lengths: NDArray[Any], count: int) -> list[int]:
    """At most `count` sizes that hold the lengths with the least padding, by dynamic programming."""
    ordered = np.sort(_rounded(lengths))
    if len(sizes := np.unique(ordered)) > _MAX_CANDIDATES:
        sizes = sizes[np.arange(_MAX_CANDIDATES) * (len(sizes) - 1) // (_MAX_CANDIDATES - 1)]
    held = np.searchsorted(ordered, sizes, side="right").tolist()  # the rows that each size can hold
    candidates = list(enumerate(sizes.tolist()))
    # For each candidate, the fewest elements that hold its rows when it is the largest size, and the sizes that do so.
    best = [(held[i] * size, [size]) for i, size in candidates]
    for _ in range(min(count, len(sizes)) - 1):
        best = [
            min([best[i], *((best[j][0] + (held[i] - held[j]) * size, [*best[j][1], size]) for j in range(i))])
            for i, size in candidates
        ]
    return best[-1][1]
