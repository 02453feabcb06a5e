"""Pictures that are decoded when a batch first needs them, and kept for the later epochs, as a rule on disk."""

import contextlib
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from wholestep._base import memory
from wholestep._base.cores import usable_cores
from wholestep._base.errors import BoundsError
from wholestep._base.files import require_memory
from wholestep._base.forks import new_lock
from wholestep._base.settings import cache_dir

Item = TypeVar("Item")
Result = TypeVar("Result")

_MAX_DECODERS = 8  # Each thread holds a whole photograph.
_ITEMS_IN_FLIGHT = 256
_SHARE_OF_FREE_DISK = 0.5
# A system call for each picture would slow a small model's step, so a split of up to this size stays in memory.
_MAX_BYTES_IN_MEMORY = 16 << 20
_PIXEL = np.dtype(np.uint8)


def in_threads(function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """`map` on several cores, in order. Pillow releases the interpreter's lock while it decodes and resizes."""
    with ThreadPoolExecutor(min(usable_cores(), _MAX_DECODERS), "wholestep-decoder") as pool:
        for start in range(0, len(items), _ITEMS_IN_FLIGHT):
            yield from pool.map(function, items[start : start + _ITEMS_IN_FLIGHT])


class DecodedPictures:
    """The pictures of one split of `data.pictures`, read like a uint8 array of shape (N, C, H, W).

    An integer, a slice or an array of rows gives those pictures as a NumPy array, and `paths` has the file of each row.
    A row that is out of range is a BoundsError.
    """

    dtype = _PIXEL

    def __init__(
        self,
        paths: Sequence[str],
        shape: tuple[int, int, int],
        decode: Callable[[int], NDArray[np.uint8]],
        checksum: str,
    ) -> None:
        self.paths, self.shape = paths, (len(paths), *shape)
        self._decode, self._checksum = decode, checksum
        self._cache = _new_cache(len(paths), int(np.prod(shape)))

    def __len__(self) -> int:
        return len(self.paths)

    def __repr__(self) -> str:
        return f"DecodedPictures(shape={self.shape})"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self[:], dtype)

    def __getitem__(self, index: Any) -> NDArray[np.uint8]:
        count = len(self)
        rows = np.arange(*index.indices(count)) if isinstance(index, slice) else np.asarray(index)
        numbers = rows.ravel().tolist()
        if isinstance(index, tuple) or (
            numbers and not (rows.dtype.kind in "iu" and -count <= min(numbers) and max(numbers) < count)
        ):
            raise BoundsError(f"These {count:,} pictures take row numbers below that, or a slice, got {index!r}.")
        numbers = [row % count for row in numbers]
        require_memory(len(numbers) * self._cache.row_bytes, f"Decoding {len(numbers):,} pictures")
        pixels = memory.empty((len(numbers), *self.shape[1:]), _PIXEL)
        if self._cache.process != os.getpid():  # A forked process would move the position in its parent's file.
            self._cache = _new_cache(count, self._cache.row_bytes)
        if missing := self._cache.read(numbers, pixels):
            for place, picture in zip(missing, in_threads(self._decode, [numbers[i] for i in missing]), strict=True):
                pixels[place] = picture
                self._cache.write(numbers[place], picture)
        return pixels.reshape(*rows.shape, *self.shape[1:])


def _new_cache(rows: int, row_bytes: int) -> "_MemoryCache | _FileCache":
    return (_MemoryCache if rows * row_bytes <= _MAX_BYTES_IN_MEMORY else _FileCache)(rows, row_bytes)


class _MemoryCache:
    """Rows of one size in an array."""

    def __init__(self, rows: int, row_bytes: int) -> None:
        self.process, self.row_bytes = os.getpid(), row_bytes
        self._pixels, self._is_missing = np.zeros((rows, row_bytes), _PIXEL), np.ones(rows, bool)

    def read(self, rows: list[int], out: NDArray[np.uint8]) -> list[int]:
        """Fill `out` with the rows that are here, and return the places of the others."""
        indices = np.array(rows, np.intp)
        missing: list[int] = np.flatnonzero(self._is_missing[indices]).tolist()
        self._pixels.take(indices, axis=0, out=out.reshape(len(rows), self.row_bytes), mode="clip")
        return missing

    def write(self, row: int, picture: NDArray[np.uint8]) -> None:
        self._pixels[row] = picture.reshape(-1)
        self._is_missing[row] = False  # last, since another thread may be reading


class _FileCache:
    """Rows of one size in a file that has no name, and so goes when the process ends, however it ends.

    The file is read and not mapped, so that its pages are no part of the process's memory. It is in the cache folder,
    because the temporary folder is often itself in memory. A row that cannot be written is decoded again when needed.
    """

    def __init__(self, rows: int, row_bytes: int) -> None:
        self.process, self.row_bytes = os.getpid(), row_bytes
        self._offsets = np.full(rows, -1, np.int64)
        self._lock = new_lock(reentrant=False)
        self._end = self._capacity_bytes = 0
        with contextlib.suppress(OSError):
            (folder := cache_dir()).mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
            self._capacity_bytes = int(shutil.disk_usage(folder).free * _SHARE_OF_FREE_DISK)

    def read(self, rows: list[int], out: NDArray[np.uint8]) -> list[int]:
        """Fill `out` with the rows that are here, and return the places of the others."""
        missing, size, view = [], self.row_bytes, out.reshape(-1).data
        with self._lock:
            for place, offset in enumerate(self._offsets[rows].tolist()):
                if offset >= 0:
                    self._file.seek(offset)
                if offset < 0 or self._file.readinto(view[place * size : (place + 1) * size]) != size:
                    missing.append(place)
        return missing

    def write(self, row: int, picture: NDArray[np.uint8]) -> None:
        with self._lock, contextlib.suppress(OSError):
            if self._end + self.row_bytes <= self._capacity_bytes:
                self._file.seek(self._end)
                if self._file.write(picture.data) == self.row_bytes:
                    self._offsets[row], self._end = self._end, self._end + self.row_bytes
