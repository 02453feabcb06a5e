"""The thread that moves a run from memory to its database.

Callers only append to a buffer or set an entry of a dict, each one step under the GIL. So they take no lock, never
wait for the disk, and may be interrupted by a signal handler that ends the run. What the thread has taken stays in
memory until a commit succeeds, so a disk that fills and is cleared again loses nothing.
"""

import contextlib
import json
import queue
import shutil
import sqlite3
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from wholestep._base.errors import StorageError
from wholestep._base.files import atomic_write
from wholestep._base.locks import Lock
from wholestep.track import _database, _series, _store
from wholestep.track._series import CHUNK_BYTES, CHUNK_POINTS, POINT, Stats

_FLUSH_SECONDS = 0.3
_RETRY_SECONDS = 2.0
_HEARTBEAT_SECONDS = 5.0
_BACKLOG_BYTES = 128 << 20  # what is held for a disk that takes nothing; later points are dropped

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


@dataclass
class _Log:
    """The writer's view of one series."""

    id: int
    key: str
    length: int = 0
    stats: Stats = field(default_factory=Stats)
    stale: bool = False  # a step was logged out of order, so `stats` cannot be kept up point by point
    chunk: int = 0  # the first chunk that is not yet stored in full
    tail: bytes = b""  # the points from the start of that chunk
    unsaved: bool = False

    def append(self, points: bytes) -> None:
        steps, values = _series.unpack(points)
        self.stale = self.stale or not self.stats.continues_with(steps)
        if not self.stale:
            self.stats = self.stats.extended(steps, values)
        self.length += len(steps)
        self.tail += points
        self.unsaved = True

    def mark_saved(self) -> None:
        full = len(self.tail) // CHUNK_BYTES
        self.chunk, self.tail, self.unsaved = self.chunk + full, self.tail[full * CHUNK_BYTES :], False


class Writer:
    """Writes one run. `info` is what the run says of itself; `step` is the last step logged."""

    records = True

    def __init__(self, folder: Path, info: dict[str, Any], lock: Lock | None = None) -> None:
        """Take over the run whose lock is held by `lock`, or without one get ready to create it."""
        self.folder = folder
        self.info = info
        self.step: int | None = info.get("step")
        self._lock = lock
        self._db: sqlite3.Connection | None = None
        self._logs = _database.read(folder, _read_logs) if lock is not None else {}
        self._inbox: dict[str, bytearray] = {}
        self._media_inbox: dict[tuple[str, str, int], tuple[str, bytes, str]] = {}
        self._media: dict[tuple[str, str, int], tuple[str, bytes, str]] = {}
        self._saved_info: dict[str, Any] = {}
        self._presumed_ending: dict[str, Any] = {}
        self._failure: Exception | None = None
        self._dropped = 0
        self._requests: queue.SimpleQueue[threading.Event | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="wholestep-track-writer", daemon=True)

    def start(self) -> None:
        """Put the run on disk and start the thread. Any failure but a full disk is raised."""
        try:
            if self._lock is None:
                self._create(self.info)
            else:
                _database.detach_from_last_writer(self.folder)
                self._save(self.info.copy())
        except (OSError, sqlite3.Error) as error:
            if not _store.is_out_of_space(error):
                self._release()
                raise
            self._report(error)
        finally:
            self._disconnect()  # a connection belongs to the thread that made it
        self._thread.start()

    def buffer(self, key: str) -> bytearray:
        """Where to append the packed points of `key`."""
        return self._inbox.setdefault(key, bytearray())

    def next_step(self, key: str) -> int:
        """A step beyond any that `key` had when the run was opened, if it is numbered by its points."""
        return self._logs[key].length if key in self._logs else 0

    def update(self, changes: Mapping[str, Any]) -> None:
        """Set entries of `info`. A value must be a new object, never an old one changed in place."""
        self.info.update(changes)

    def presume_ending(self, status: str, error: str | None) -> None:
        """Store the run as ended, but leave it open. It is stored as running again if it reaches a further step."""
        if (ending := {"status": status, "error": error, "step": self.step}) != self._presumed_ending:
            self._presumed_ending = ending
            self.flush()

    def add_media(self, kind: str, key: str, step: int, file: tuple[str, bytes], caption: str = "") -> None:
        self._media_inbox[kind, key, step] = (*file, caption)

    def flush(self) -> None:
        """Wait until everything so far has been stored, or has failed to be."""
        done = threading.Event()
        self._requests.put(done)
        while not done.wait(0.1) and self._thread.is_alive():
            pass

    def close(self, timeout: float | None = None) -> None:
        """Store what is left and end the thread."""
        self._requests.put(None)
        self._thread.join(timeout)

    def _release(self) -> None:
        if self._lock is not None:
            self._lock.release()

    def _work(self) -> None:
        try:
            while True:
                try:
                    request = self._requests.get(timeout=_RETRY_SECONDS if self._failure else _FLUSH_SECONDS)
                except queue.Empty:
                    request = threading.Event()
                self._try_to_save()
                if request is None:
                    break
                request.set()
            self._tidy()
        finally:
            self._disconnect()
            self._release()

    def _try_to_save(self) -> None:
        # Taken before the points, so that no reader finds the run ended while its last points are still to come.
        info, presumed = self.info.copy(), self._presumed_ending
        if presumed and info["status"] == "running" and presumed["step"] == self.step:
            info |= presumed
        self._collect()
        try:
            self._save(info)
            self._failure = None
        except (OSError, sqlite3.Error) as error:
            self._disconnect()
            self._report(error)

    def _collect(self) -> None:
        """Take what callers have added."""
        overflowing = self._failure is not None and self._backlog() > _BACKLOG_BYTES
        for key, buffer in self._inbox.copy().items():
            if not (points := bytes(buffer)):
                continue
            del buffer[: len(points)]
            if overflowing:
                self._dropped += len(points) // POINT.size
            else:
                self._logs.setdefault(key, _Log(len(self._logs), key)).append(points)
        media = _drain(self._media_inbox)
        if overflowing:
            self._dropped += len(media)
        else:
            self._media.update(media)

    def _backlog(self) -> int:
        return sum(len(log.tail) for log in self._logs.values()) + sum(len(m[1]) for m in self._media.values())

    def _create(self, info: Mapping[str, Any]) -> None:
        """Make the run's folder, which appears whole and already locked."""
        _store.prepare(self.folder.parent)
        partial = self.folder.with_name(f".{self.folder.name}.partial")
        partial.mkdir(_store.PRIVATE_FOLDER, exist_ok=True)
        with contextlib.ExitStack() as undo:
            undo.callback(shutil.rmtree, partial, ignore_errors=True)
            lock = undo.enter_context(_store.lock_run(partial))
            _database.create(partial, {key: json.dumps(value) for key, value in info.items()})
            lock.move_folder(self.folder)
            undo.pop_all()
        self._lock = lock
        self._saved_info = dict(info)

    def _save(self, info: dict[str, Any]) -> None:
        if self._lock is None:
            self._create(info)
        now = time.time()
        logs = [log for log in self._logs.values() if log.unsaved]
        if logs or now - info["updated"] > _HEARTBEAT_SECONDS:
            self.update(progress := {"updated": now, "step": self.step})
            info |= progress
        changed = {k: v for k, v in info.items() if self._saved_info.get(k, self) is not v}
        if not (changed or self._media):
            return
        assert self._lock is not None
        if self._lock.was_taken_over():
            raise StorageError("another process took the run over while this one was suspended")
        for name, content, _ in self._media.values():
            self._write_media(name, content)
        if (db := self._db) is None:
            db = self._db = _database.connect_for_writing(self.folder, self._lock)
        db.execute("BEGIN IMMEDIATE")
        _database.replace_rows(db, "info", [(key, json.dumps(value)) for key, value in changed.items()])
        _database.replace_rows(db, "series", [(log.id, log.key, log.length, log.stale, *log.stats) for log in logs])
        _database.replace_rows(
            db, "chunks", [r for log in logs for r in _series.chunk_rows(log.id, log.chunk, log.tail)]
        )
        _database.replace_rows(db, "media", [(*key, name, caption) for key, (name, _, caption) in self._media.items()])
        db.execute("COMMIT")
        self._saved_info.update(changed)
        self._media.clear()
        for log in logs:
            log.mark_saved()

    def _write_media(self, name: str, content: bytes) -> None:
        path = self.folder / _store.MEDIA / name
        if not path.exists():
            path.parent.mkdir(_store.PRIVATE_FOLDER, exist_ok=True)
            with atomic_write(path, durable=False) as file:
                file.write(content)
            _store.make_private(path)

    def _tidy(self) -> None:
        """Leave a finished run quick to read: fresh statistics, in one file. Readers manage without either."""
        if self._failure:
            _store.warn(f"Run {self.folder.name} ended, but its last part could not be saved: {self._failure}.")
        elif self._dropped:
            _store.warn(f"Run {self.folder.name} lost {self._dropped} points while its disk could not be written.")
        if (db := self._db) is None:
            return
        with contextlib.suppress(sqlite3.Error):
            for log in self._logs.values():
                if log.stale:
                    stats = Stats.of(_series.to_history(_series.read_points(db, log.id, 0, log.length)))
                    _database.replace_rows(db, "series", [(log.id, log.key, log.length, False, *stats)])
            db.execute("PRAGMA busy_timeout = 200")
            db.execute("PRAGMA journal_mode = DELETE")

    def _report(self, error: Exception) -> None:
        if self._failure is None:
            _store.warn(
                f"Cannot write run {self.folder.name} to {self.folder.parent}: {error}. Training goes on, and "
                "what is logged is kept in memory. If the disk is full, free some space and it will be saved."
            )
        self._failure = error

    def _disconnect(self) -> None:
        db, self._db = self._db, None
        if db is not None:
            db.close()  # rolls back a transaction that failed


def _drain(inbox: dict[_Key, _Value]) -> dict[_Key, _Value]:
    return {key: inbox.pop(key) for key in inbox.copy()}


def _read_logs(db: sqlite3.Connection) -> dict[str, _Log]:
    logs = {}
    for series, key, length, stale, *stats in db.execute("SELECT * FROM series").fetchall():
        chunk = length // CHUNK_POINTS
        tail = _series.read_points(db, series, chunk * CHUNK_POINTS, length)
        logs[key] = _Log(series, key, length, Stats.from_row(stats), bool(stale), chunk, tail)
    return logs
