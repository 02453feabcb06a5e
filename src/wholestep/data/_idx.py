"""The IDX format of MNIST: two zero bytes, a type code, a rank, big-endian sizes, then big-endian values."""

import gzip
import io
import math
import os
import struct
import zlib
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from wholestep._base.errors import FormatError
from wholestep._base.files import MAX_DEFLATE_RATIO, reading, require_memory

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_MAX_RANK = 64
_MAX_HEADER_BYTES = 4 + 4 * _MAX_RANK
_CHUNK_BYTES = 1 << 20
_REMEDY = "Copy or download it again."


class _Header(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    start: int  # the offset of the values

    @property
    def file_bytes(self) -> int:
        return self.start + math.prod(self.shape) * self.dtype.itemsize

    def wrong_size(self, source: str, found: str, *, too_long: bool) -> FormatError:
        return FormatError(
            f"{source} is {'too long' if too_long else 'cut short'}: for {self.dtype.name} values of shape "
            f"{self.shape}, expected {self.file_bytes:,} bytes, found {found}. {_REMEDY}"
        )


def read_idx(path: str | os.PathLike[str]) -> NDArray[Any]:
    """Read an IDX file, gzipped or not, as a NumPy array of its own shape and type in native byte order.

    Raises MissingFileError, StorageError, or FormatError if the file is not IDX or not of the size in its header.
    """
    values = view_idx(read_unpacked(Path(path)), str(path))
    return values.astype(values.dtype.newbyteorder("="))


def read_unpacked(path: Path) -> bytes:
    """The bytes of an IDX file, unpacked if they are gzip."""
    with reading(path), open(path, "rb") as file:
        return unpack(file if file.seekable() else io.BytesIO(file.read()), str(path))


def unpack(file: BinaryIO, source: str) -> bytes:
    """The bytes of an open IDX file. It is read no further than its header says that it goes.

    The content decides whether it is gzip, because browsers unpack downloads and leave `.gz` in the name.
    """
    is_gzip, size = file.read(2) == b"\x1f\x8b", file.seek(0, os.SEEK_END)
    file.seek(0)
    stream = gzip.GzipFile(fileobj=file) if is_gzip else file
    try:
        content = io.BytesIO()
        content.write(stream.read(_MAX_HEADER_BYTES))
        header = _header(content.getvalue(), source)
        if not is_gzip and size != header.file_bytes:
            raise header.wrong_size(source, f"{size:,}", too_long=size > header.file_bytes)
        if header.file_bytes > size * MAX_DEFLATE_RATIO:
            raise header.wrong_size(source, f"{size:,} of gzip, which cannot hold so many", too_long=False)
        require_memory(header.file_bytes, f"Reading {source}")
        while content.tell() <= header.file_bytes and (chunk := stream.read(_CHUNK_BYTES)):
            content.write(chunk)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise FormatError(f"{source} is a gzip file that is cut short or damaged ({error}). {_REMEDY}") from None
    if content.tell() != header.file_bytes:
        too_long = content.tell() > header.file_bytes
        raise header.wrong_size(source, "more" if too_long else f"{content.tell():,}", too_long=too_long)
    return content.getvalue()


def view_idx(content: bytes, source: str) -> NDArray[Any]:
    """The values in what `unpack` returned, as a read-only, big-endian view of it."""
    header = _header(content, source)
    return np.frombuffer(content, header.dtype, offset=header.start).reshape(header.shape)


def _header(content: bytes, source: str) -> _Header:
    if len(content) < 4:
        raise FormatError(f"{source} has {len(content)} bytes, too few for an IDX header. {_REMEDY}")
    if content[:2] != b"\0\0" or content[2] not in _DTYPES or content[3] > _MAX_RANK:
        raise FormatError(
            f"{source} is not an IDX file: it starts with {content[:8]!r}, not two zero bytes, a type code and a rank."
        )
    rank = content[3]
    start = 4 + 4 * rank
    if len(content) < start:
        raise FormatError(f"{source} ends in its header: expected {start} bytes, found {len(content)}. {_REMEDY}")
    return _Header(np.dtype(_DTYPES[content[2]]), struct.unpack_from(f">{rank}I", content, 4), start)
