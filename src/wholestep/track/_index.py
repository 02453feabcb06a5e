"""The SQLite file that lists the artifacts. All runs share it, so whoever opens it holds its lock file.

SQLite's own locks would not do: on a cluster's file system they may be missing, or hold only within one host.
"""

import contextlib
import errno
import json
import sqlite3
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from wholestep._base.errors import FormatError, StorageError
from wholestep._base.locks import Lock
from wholestep.track import _database, _store

_MAX_WAIT_SECONDS = 600.0
_SCHEMA = (
    "CREATE TABLE names (name TEXT PRIMARY KEY, last_version INTEGER NOT NULL)",
    """CREATE TABLE versions (
        name TEXT, version INTEGER, kind TEXT NOT NULL, digest TEXT NOT NULL, is_folder INTEGER NOT NULL,
        size INTEGER NOT NULL, files TEXT NOT NULL, metadata TEXT NOT NULL, created REAL NOT NULL,
        PRIMARY KEY (name, version)
    )""",
    "CREATE TABLE aliases (name TEXT, alias TEXT, version INTEGER NOT NULL, PRIMARY KEY (name, alias))",
    "CREATE TABLE lineage (name TEXT, version INTEGER, role TEXT, run TEXT, PRIMARY KEY (name, version, role, run))",
    f"PRAGMA user_version = {_database.FORMAT_VERSION}",
)

_Result = TypeVar("_Result")


class Index:
    """The index of one artifacts folder, while its lock is held. `locked` makes one."""

    def __init__(self, root: Path, lock: Lock | None) -> None:
        self._path = root / "index.db"
        self._lock = lock

    @contextlib.contextmanager
    def transaction(self, *, write: bool = False, journal: str = "DELETE") -> Iterator[sqlite3.Connection]:
        """Yield the index in one transaction, which is committed if the block succeeds."""
        try:
            if write and self._lock and not self._path.exists():
                self._create()
            # Before the first artifact there is no file, and an empty index in memory stands for it.
            with contextlib.closing(self._connect() if self._path.exists() else _empty(":memory:")) as db:
                db.execute(f"PRAGMA journal_mode = {journal}")
                db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
                _database.check_version(db, self._path)
                yield db
                db.execute("COMMIT")
        except (sqlite3.OperationalError, OSError) as error:
            raise StorageError(f"Cannot use the artifact index {self._path}: {error}.") from error
        except (sqlite3.DatabaseError, json.JSONDecodeError) as error:
            raise FormatError(
                f"The artifact index {self._path} is damaged ({error}). Restore it from a backup."
            ) from error

    def remove(self, delete_rows: Callable[[sqlite3.Connection], _Result]) -> _Result:
        """Run `delete_rows` in a transaction. On a full disk its journal stays in memory, so that it still can."""
        try:
            with self.transaction(write=True) as db:
                return delete_rows(db)
        except StorageError as error:
            # A journal that cannot even be created is reported as a file that cannot be opened.
            cannot_open = getattr(error.__cause__, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_CANTOPEN
            if not (cannot_open or _store.is_out_of_space(error)):
                raise
        with self.transaction(write=True, journal="MEMORY") as db:
            return delete_rows(db)

    def _connect(self) -> sqlite3.Connection:
        # Even a reader asks to write, so that it can roll back after a writer that was killed.
        options = "mode=rw" if self._lock else "mode=ro"
        if not (self._lock and self._lock.is_native):
            options += f"&{_database.WITHOUT_LOCKS}"
        return sqlite3.connect(f"{self._path.as_uri()}?{options}", uri=True, isolation_level=None, timeout=60)

    def _create(self) -> None:
        """Make the index appear whole, so that an empty file is known to be damage and `gc` removes nothing for it."""
        partial = self._path.with_name(f".{self._path.name}.partial")
        partial.unlink(missing_ok=True)
        partial.touch(_store.PRIVATE_FILE)
        _empty(f"{partial.as_uri()}?{_database.WITHOUT_LOCKS}").close()
        partial.rename(self._path)


@contextlib.contextmanager
def locked(root: Path) -> Iterator[Index]:
    """Keep other processes out of the index for the block. A folder that is missing or read-only can only be read."""
    with contextlib.ExitStack() as stack:
        lock = None
        try:
            lock = stack.enter_context(
                Lock(root / "index.lock", mode=_store.PRIVATE_FILE, wait_seconds=_MAX_WAIT_SECONDS)
            )
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.EACCES, errno.EPERM, errno.EROFS):
                raise StorageError(f"Cannot use the artifacts in {root}: {error}. Check WHOLESTEP_HOME.") from error
        yield Index(root, lock)


@contextlib.contextmanager
def transaction(root: Path, *, write: bool = False) -> Iterator[sqlite3.Connection]:
    """Lock the index for one transaction."""
    with locked(root) as index, index.transaction(write=write) as db:
        yield db


def _empty(uri: str) -> sqlite3.Connection:
    db = sqlite3.connect(uri, uri=True, isolation_level=None)
    try:
        db.executescript(f"BEGIN; {'; '.join(_SCHEMA)}; COMMIT")
    except sqlite3.Error:
        db.close()
        raise
    return db
