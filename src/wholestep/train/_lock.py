"""One writer to a checkpoint folder.

The lock belongs to the process: every `Checkpoints` of a process that writes to one folder shares one `WriterLock`.
"""

import os
import weakref
from pathlib import Path

from wholestep._base.errors import StorageError
from wholestep._base.forks import new_lock
from wholestep._base.locks import Lock, LockHeldError

LOCK_FILE = ".lock"


class WriterLock:
    """Held until the last reference to it goes."""

    def __init__(self, directory: Path) -> None:
        try:
            self._lock = Lock(directory / LOCK_FILE)
        except LockHeldError as error:
            raise in_use(directory, str(error.holder)) from None
        weakref.finalize(self, self._lock.release)
        self.writing = new_lock(reentrant=False)  # held for each save or deletion
        self.is_training = False  # true for a whole `fit`

    def require_held(self, directory: Path) -> None:
        """Raise StorageError if another host took the folder over while this process was suspended."""
        self._lock.path = directory / LOCK_FILE  # the folder may have been renamed
        if self._lock.was_taken_over():
            raise in_use(directory, "another process, which took it over while this one was suspended")


_locks: weakref.WeakValueDictionary[tuple[int, int, int], WriterLock] = weakref.WeakValueDictionary()
_guard = new_lock(reentrant=False)


def acquire(directory: Path) -> WriterLock:
    """This process's lock on a folder. Raises StorageError if another process has it, and may raise OSError."""
    with _guard:
        try:
            lock = _locks[_identity(directory)]
        except (FileNotFoundError, KeyError):
            lock = _locks[_identity(directory)] = WriterLock(directory)
        else:
            lock.require_held(directory)
        return lock


def in_use(directory: Path, holder: str) -> StorageError:
    return StorageError(
        f"The checkpoint folder {directory} is being written by {holder}. Give each run a folder of its own."
    )


def _identity(directory: Path) -> tuple[int, int, int]:
    status = os.stat(directory / LOCK_FILE)
    return os.getpid(), status.st_dev, status.st_ino
