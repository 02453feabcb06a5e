"""Reading files with errors that name them, and writing files so that a crash cannot tear them."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from wholestep._base import system
from wholestep._base.errors import Error, MissingFileError, StorageError

MAX_DEFLATE_RATIO = 1032  # No gzip or zip stream unpacks to more than this many times its size.
_BYTES_THAT_ALWAYS_FIT = 256 << 20


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Within the block, an OSError becomes a MissingFileError or a StorageError about `path`."""
    try:
        yield
    except Error:
        raise
    except FileNotFoundError:
        raise MissingFileError(f"Cannot read {path}: there is no such file. Check the path.") from None
    except IsADirectoryError:
        raise StorageError(f"Cannot read {path}: it is a folder. Name a file in it.") from None
    except OSError as error:
        raise StorageError(f"Cannot read {path}: {error.strerror or error}.") from error


def require_memory(size: int, task: str) -> None:
    """Raise StorageError if a task needs more bytes than the machine has, before it takes any of them."""
    if size <= _BYTES_THAT_ALWAYS_FIT:
        return
    import psutil

    if size > (total := psutil.virtual_memory().total + psutil.swap_memory().total):
        raise StorageError(
            f"{task} needs {size / 2**30:,.1f} GiB of memory, and this machine has {total / 2**30:,.1f} GiB. "
            "Use a smaller file, or a larger machine."
        )


@contextlib.contextmanager
def atomic_write(path: Path, *, durable: bool = True) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path` when the block ends, and vanishes if the block raises.

    With `durable`, the bytes and the rename have reached the disk on return. A link at `path` is followed, and a file
    there passes on its permissions. A device or a pipe is not replaced: that raises OSError.
    """
    path = Path(os.path.realpath(path))
    mode = _mode_of_file(path)
    partial = path.with_name(f".{path.name[:100]}.{os.urandom(6).hex()}.partial")
    try:
        with open(partial, "xb") as file:
            if mode is not None:
                with contextlib.suppress(OSError):  # some file systems have no permissions
                    system.set_permissions(partial, mode)
            yield file
            if durable:
                file.flush()
                system.sync_descriptor(file.fileno())
        system.rename(partial, path)
    except BaseException:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise
    if durable:
        system.sync_folder(path.parent)


def _mode_of_file(path: Path) -> int | None:
    try:
        mode = os.stat(path).st_mode
    except FileNotFoundError:
        return None
    if stat.S_ISDIR(mode):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(path))
    if not stat.S_ISREG(mode):
        raise OSError(errno.EINVAL, "It is not a regular file", str(path))
    return mode & 0o777
