"""Where runs live, and who may see them.

Each run has a folder and a database of its own, so writers never meet and damage stays in one run. The only names
that become paths are ids and hashes, both made here. A run's writer holds its lock file for as long as it lives: that
is how a crash is told from a quiet run. Runs record commands and settings, so only their owner may read them.
"""

import contextlib
import os
import re
import sqlite3
import stat
import sys
import warnings
from pathlib import Path

from wholestep._base.errors import StorageError
from wholestep._base.locks import NO_SPACE, Lock
from wholestep._base.settings import home_dir
from wholestep._base.text import printable

DATABASE = "run.db"
LOCK = "run.lock"
MEDIA = "media"
PRIVATE_FILE = 0o600
PRIVATE_FOLDER = 0o700

_ID_LETTERS = "0123456789abcdefghjkmnpqrstvwxyz"
_ID = re.compile(f"[{_ID_LETTERS}]{{8}}")


def runs_dir() -> Path:
    return home_dir().absolute() / "runs"


def new_id() -> str:
    """Eight random characters. The first is a letter, so that no spreadsheet takes an id for a number."""
    first, *rest = os.urandom(8)
    return _ID_LETTERS[10 + first % 22] + "".join(_ID_LETTERS[byte % 32] for byte in rest)


def is_id(text: str) -> bool:
    return _ID.fullmatch(text) is not None


def run_folders() -> list[Path]:
    root = runs_dir()
    try:
        return [root / name for name in sorted(os.listdir(root)) if is_id(name)]
    except OSError as error:
        # Windows reports a path that leads through a file as missing.
        if isinstance(error, FileNotFoundError) and not root.parent.is_file():
            return []
        raise StorageError(f"Cannot list the runs in {root}: {error.strerror}. Check WHOLESTEP_HOME.") from error


def prepare(part: Path) -> None:
    """Make the store's folder of runs or of artifacts private, creating it and the store if they are missing.

    A folder that was set up for sharing, with the set-group-id or the sticky bit, keeps its permissions.
    """
    part.parent.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
    part.mkdir(PRIVATE_FOLDER, exist_ok=True)
    if not part.stat().st_mode & (stat.S_ISGID | stat.S_ISVTX):
        make_private(part)


def make_private(path: Path) -> None:
    # The path may belong to someone else, or to a file system without permissions.
    with contextlib.suppress(OSError):
        if (mode := stat.S_IMODE(path.stat().st_mode)) & (others := stat.S_IRWXG | stat.S_IRWXO):
            path.chmod(mode & ~others)


def lock_run(folder: Path) -> Lock:
    """Become a run's only writer. Raises LockHeldError if it has one."""
    return Lock(folder / LOCK, mode=PRIVATE_FILE)


def is_out_of_space(error: BaseException | None) -> bool:
    """Whether an error, or its cause, is a full disk or quota. SQLite reports some of those as plain I/O errors."""
    if isinstance(error, sqlite3.Error):
        return getattr(error, "sqlite_errorcode", 0) & 0xFF in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR)
    if isinstance(error, OSError) and error.errno in NO_SPACE:
        return True
    return error is not None and is_out_of_space(error.__cause__)


def warn(message: str) -> None:
    """Warn without ever raising: trouble with tracking must not stop training, even under `-W error`."""
    message = printable(message)
    try:
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    except RuntimeWarning:
        with contextlib.suppress(OSError):
            print(f"warning: {message}", file=sys.stderr)
