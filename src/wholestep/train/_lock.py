"""One writer to a checkpoint folder.

The lock is a POSIX record lock. The system drops it when the process dies, it works over NFS, and a forked loader
worker does not inherit it. It belongs to the process, and closing any descriptor of the file would drop it, so every
`Checkpoints` of a process that writes to one folder shares one `WriterLock`.
"""

import contextlib
import errno
import fcntl
import os
import socket
import weakref
from pathlib import Path

from wholestep._base.errors import StorageError
from wholestep._base.forks import new_lock

LOCK_FILE = ".lock"


class WriterLock:
    """Held until the last reference to it goes."""

    def __init__(self, directory: Path) -> None:
        descriptor = os.open(directory / LOCK_FILE, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            holder = os.read(descriptor, 200).decode(errors="replace").strip()
            os.close(descriptor)
            if error.errno not in (errno.EACCES, errno.EAGAIN):
                raise
            raise in_use(directory, holder if holder and holder.isprintable() else "another process") from None
        weakref.finalize(self, os.close, descriptor)
        with contextlib.suppress(OSError):  # the name only improves a message, and the disk may be full
            os.ftruncate(descriptor, 0)
            os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}\n".encode())
        self.writing = new_lock(reentrant=False)  # held for each save or deletion
        self.training = new_lock(reentrant=False)  # held for a whole `fit`


_locks: weakref.WeakValueDictionary[tuple[int, int, int], WriterLock] = weakref.WeakValueDictionary()
_guard = new_lock(reentrant=False)


def acquire(directory: Path) -> WriterLock:
    """This process's lock on a folder. Raises StorageError if another process has it, and may raise OSError."""
    with _guard:
        with contextlib.suppress(FileNotFoundError, KeyError):
            return _locks[_identity(directory)]
        lock = WriterLock(directory)
        _locks[_identity(directory)] = lock
        return lock


def in_use(directory: Path, holder: str) -> StorageError:
    return StorageError(
        f"The checkpoint folder {directory} is being written by {holder}. Give each run a folder of its own."
    )


def _identity(directory: Path) -> tuple[int, int, int]:
    status = os.stat(directory / LOCK_FILE)
    return os.getpid(), status.st_dev, status.st_ino
