"""A run's SQLite file: its tables, and how it is opened so that no reader can harm it.

The writer keeps a write-ahead log, whose index is shared memory. That works only among the processes of one host, and
only where files can be locked. So a reader joins in only on the writer's own host. Any other reads a private copy.
"""

import contextlib
import os
import shutil
import sqlite3
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from wholestep._base import locks
from wholestep._base.errors import FormatError
from wholestep._base.files import atomic_write
from wholestep.track import _store
from wholestep.track._store import DATABASE, LOCK

FORMAT_VERSION = 1
# The query of a URI that opens a file without SQLite's own locks.
WITHOUT_LOCKS = "vfs=win32-none" if os.name == "nt" else "vfs=unix-none"

_PAGE_SIZE = 4096
_LOG, _LOG_INDEX = f"{DATABASE}-wal", f"{DATABASE}-shm"
_LOG_HEADER_BYTES = 32  # they change whenever the log begins again
_MAX_READ_ATTEMPTS = 20
_MAX_VARIABLES = 30_000
# What SQLite reports when the machine is at fault and the file may be sound.
_OBSTACLES = (
    *(sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL, sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR),
    *(sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_PERM, sqlite3.SQLITE_READONLY),
)
_SCHEMA = f"""
PRAGMA page_size = {_PAGE_SIZE};
PRAGMA journal_mode = OFF;
PRAGMA synchronous = OFF;
PRAGMA user_version = {FORMAT_VERSION};
CREATE TABLE info (key TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID;
CREATE TABLE series (
    id INTEGER PRIMARY KEY, key TEXT NOT NULL, length INTEGER NOT NULL, stale INTEGER NOT NULL,
    count INTEGER, numbers INTEGER, total REAL,
    last REAL, last_step INTEGER, min REAL, min_step INTEGER, max REAL, max_step INTEGER
);
CREATE TABLE chunks (
    series INTEGER NOT NULL, number INTEGER NOT NULL, crc INTEGER NOT NULL, points BLOB NOT NULL,
    PRIMARY KEY (series, number)
);
CREATE TABLE media (
    kind TEXT NOT NULL, key TEXT NOT NULL, step INTEGER NOT NULL, file TEXT NOT NULL, caption TEXT NOT NULL,
    PRIMARY KEY (kind, key, step)
) WITHOUT ROWID;
"""

_Result = TypeVar("_Result")


class _ChangedError(OSError):
    """A writer changed the files during a read that held no lock."""


def create(folder: Path, info: dict[str, str]) -> None:
    """Make the database in a folder that no other process looks at yet."""
    (folder / DATABASE).touch(_store.PRIVATE_FILE)  # SQLite gives its side files the same permissions
    with contextlib.closing(_connect(folder, "mode=rw", alone=True)) as db:
        db.executescript(_SCHEMA)
        replace_rows(db, "info", list(info.items()))
        db.execute("PRAGMA journal_mode = WAL")


def connect_for_writing(folder: Path, lock: locks.Lock) -> sqlite3.Connection:
    db = _connect(folder, "mode=rw", alone=not lock.is_native)
    try:
        # A commit reaches the operating system, which is enough to outlive the process; syncing waits for checkpoints.
        db.execute("PRAGMA synchronous = NORMAL")
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("PRAGMA secure_delete = ON")  # so that text which has been redacted does not linger in free space
    except sqlite3.Error:
        db.close()
        raise
    return db


def detach_from_last_writer(folder: Path) -> None:
    """For the holder of the lock: if the last writer never closed the files, put copies in their place.

    That writer may be suspended on another host and not dead. When it wakes, it can then harm only the old files.
    """
    if (folder / _LOG).exists():
        (folder / _LOG_INDEX).unlink(missing_ok=True)
        for path in (folder / DATABASE, folder / _LOG):
            with atomic_write(path) as copy, open(path, "rb") as original:
                shutil.copyfileobj(original, copy)


def read(folder: Path, query: Callable[[sqlite3.Connection], _Result]) -> _Result:
    """What `query` makes of one consistent, read-only view of a run. It is called again if the view did not hold.

    Whatever shows the run to be unreadable becomes a FormatError.
    """
    path = folder / DATABASE
    try:
        for _ in range(_MAX_READ_ATTEMPTS - 1):
            with contextlib.suppress(_ChangedError):
                return _read_once(folder, query)
        return _read_once(folder, query)
    except FormatError:
        raise
    except Exception as error:  # a changed byte can give a cell any value and any type
        reason = error.strerror or error if isinstance(error, OSError) else error
        if _is_obstacle(error):
            raise FormatError(
                f"Run {folder.name} may be sound, but {path} cannot be read at present ({reason}). Check that its "
                "disk has space, and that you may read and write its folder."
            ) from error
        raise FormatError(
            f"Run {folder.name} is damaged: cannot read {path} ({reason}). "
            f"Restore the file, or remove the run with `wholestep delete {folder.name}`."
        ) from error


def _read_once(folder: Path, query: Callable[[sqlite3.Connection], _Result]) -> _Result:
    with contextlib.ExitStack() as stack:
        db = stack.enter_context(contextlib.closing(_open_view(folder, stack)))
        check_version(db, folder / DATABASE)
        return query(db)


def _open_view(folder: Path, stack: contextlib.ExitStack) -> sqlite3.Connection:
    """Begin a read by the cheapest way that is safe. `stack` takes what must last as long as the connection."""
    size, _, has_log = state = _file_state(folder)
    if not has_log:
        stack.enter_context(_unchanged(state, lambda: _file_state(folder)))
        if size % _PAGE_SIZE:
            raise ValueError("the file is cut short")
        return _begin(_connect(folder, "immutable=1&mode=ro"))
    if (folder / _LOG_INDEX).exists() and (writer := locks.recorded_holder(folder / LOCK)) and writer.is_local:
        with contextlib.suppress(sqlite3.OperationalError):  # rebuilding the log's index needs space and permission
            return _begin(_connect(folder, "mode=ro"))
    try:
        return _begin(_connect(_private_copy(folder, stack), "mode=ro", alone=True))
    except _ChangedError:
        raise
    except OSError:
        if locks.holder_of(folder / LOCK):
            raise
    # There is no room even for a copy. With writers locked out, the files can be read where they are.
    stack.enter_context(_store.lock_run(folder))
    return _begin(_connect(folder, "mode=ro", alone=True))


def _private_copy(folder: Path, stack: contextlib.ExitStack) -> Path:
    """A temporary folder with the database and its log.

    The log is copied last. Unless it began again meanwhile, it holds every page that changed during the first copy.
    """
    copy = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="wholestep-run-")))
    with _unchanged(_log_header(folder), lambda: _log_header(folder)):
        shutil.copyfile(folder / DATABASE, copy / DATABASE)
        shutil.copyfile(folder / _LOG, copy / _LOG)
    return copy


@contextlib.contextmanager
def _unchanged(before: object, state: Callable[[], object]) -> Iterator[None]:
    """Raise _ChangedError, in place of the block's result or its error, unless `state()` is still `before`."""
    try:
        yield
    except Exception:
        if state() == before:
            raise
    else:
        if state() == before:
            return
    raise _ChangedError("it keeps changing")


def _file_state(folder: Path) -> tuple[int, int, bool]:
    """The database's size and time stamp, and whether it has a log. Listings call this often, so it avoids pathlib."""
    status = os.stat(f"{folder}/{DATABASE}")
    return status.st_size, status.st_mtime_ns, os.access(f"{folder}/{_LOG}", os.F_OK)


def _log_header(folder: Path) -> bytes:
    try:
        with open(folder / _LOG, "rb") as log:
            return log.read(_LOG_HEADER_BYTES)
    except FileNotFoundError:
        raise _ChangedError("it keeps changing") from None


def _connect(folder: Path, options: str, *, alone: bool = False) -> sqlite3.Connection:
    """With `alone`, the caller keeps other connections out, and this one needs no locks and no shared memory."""
    uri = f"{(folder / DATABASE).as_uri()}?{options}{f'&{WITHOUT_LOCKS}' * alone}"
    db = sqlite3.connect(uri, uri=True, isolation_level=None, timeout=10)
    if alone:
        db.execute("PRAGMA locking_mode = EXCLUSIVE")
    return db


def _begin(db: sqlite3.Connection) -> sqlite3.Connection:
    try:
        db.execute("BEGIN")
        db.execute("PRAGMA user_version").fetchall()  # the first read is what opens the log
    except sqlite3.Error:
        db.close()
        raise
    return db


def _is_obstacle(error: Exception) -> bool:
    if isinstance(error, OSError | MemoryError):
        return not isinstance(error, FileNotFoundError)
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in _OBSTACLES


def check_version(db: sqlite3.Connection, path: Path) -> None:
    (version,) = db.execute("PRAGMA user_version").fetchone()
    if version > FORMAT_VERSION:
        raise FormatError(
            f"{path} has format version {version}, and this wholestep reads up to {FORMAT_VERSION}. Upgrade wholestep."
        )
    if version < 1:
        raise sqlite3.DatabaseError("it has no format version")


def replace_rows(db: sqlite3.Connection, table: str, rows: Sequence[Sequence[Any]]) -> None:
    """Insert or replace rows in as few statements as possible.

    `executemany` gives up the GIL for each row, and beside a busy training thread takes 5 ms each time to get it back.
    """
    if not rows:
        return
    placeholders = f"({','.join('?' * len(rows[0]))})"
    batch_size = _MAX_VARIABLES // len(rows[0])
    for first in range(0, len(rows), batch_size):
        batch = rows[first : first + batch_size]
        statement = f"INSERT OR REPLACE INTO {table} VALUES {','.join([placeholders] * len(batch))}"
        db.execute(statement, [cell for row in batch for cell in row])
