"""Finding runs and reading them, while they are written or afterwards."""

import difflib
import json
import math
import sqlite3
import time
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, get_args

from wholestep._base.errors import FormatError, NotFoundError
from wholestep._base.locks import holder_of
from wholestep.track import _database, _metrics, _provenance, _secrets, _series, _store, _values
from wholestep.track._media import Image, Table
from wholestep.track._metrics import SYSTEM_PREFIX, Goal, Metric
from wholestep.track._series import History, Stats

Status = Literal["running", "finished", "failed", "killed", "crashed", "damaged"]

_STATUSES = get_args(Status)
_STORED_AS_IS = ("experiment", "name", "tags", "group", "parent", "step", "error", "params", "notes")


@dataclass(frozen=True, kw_only=True, repr=False)
class RunRecord:
    """A run as it stood when it was read. Its methods read the store again, and raise FormatError if it is damaged.

    A damaged run has an id, a folder and in `error` the reason; its other fields are empty.
    """

    id: str
    dir: Path
    status: Status
    started: datetime
    updated: datetime  # when it was last known to be alive: its end, once it has ended
    elapsed: float = 0.0  # seconds spent open, without the gaps before each resume
    experiment: str = ""
    name: str = ""
    tags: list[str] = field(default_factory=list)
    group: str | None = None
    parent: str | None = None
    step: int | None = None
    error: str | None = None
    params: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    metrics: dict[str, Metric] = field(default_factory=dict)
    summary: dict[str, Any] = field(default_factory=dict)  # each metric's value but the system's, then `set_summary`
    provenance: dict[str, Any] = field(default_factory=dict)
    resumes: list[dict[str, Any]] = field(default_factory=list)  # the provenance of each resume
    _opened: float = 0.0
    _definitions: dict[str, Any] = field(default_factory=dict)

    def history(self, key: str) -> History:
        """Every point of a metric. Raises NotFoundError if the run has no such key."""
        history = Follower(self.dir).histories(key).get(key)
        if history is None:
            raise NotFoundError(f"Run {self.id} has no metric {key!r}. {_suggestion(key, self.metrics)}")
        return history

    def goal(self, key: str) -> Goal | None:
        """Which direction is better for a metric or summary, if that is defined or its name suggests it."""
        return _metrics.goal_of(key, self._definitions.get(key, {}))

    def images(self, key: str | None = None) -> list[Image]:
        """The logged images, or those of one key, in order of key and step."""
        rows = _database.read(self.dir, lambda db: self._media(db, "image", key))
        return [Image(key=name, step=step, caption=caption, path=path) for name, step, path, caption in rows]

    def tables(self, key: str | None = None) -> list[Table]:
        """The logged tables, or those of one key, in order of key and step."""

        def read(db: sqlite3.Connection) -> list[Table]:
            rows = self._media(db, "table", key)
            return [Table(key=name, step=step, **json.loads(path.read_bytes())) for name, step, path, _ in rows]

        return _database.read(self.dir, read)

    def __repr__(self) -> str:
        return f"<RunRecord {self.id} {self.name!r} {self.status}>"

    def _media(self, db: sqlite3.Connection, kind: str, key: str | None) -> list[tuple[str, int, Path, str]]:
        rows = db.execute("SELECT key, step, file, caption FROM media WHERE kind = ? ORDER BY key, step", (kind,))
        folder = self.dir / _store.MEDIA
        return [(k, step, folder / Path(file).name, caption) for k, step, file, caption in rows if key in (None, k)]


class Follower:
    """Reads one run again and again, each time only the points that it has not seen."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lock = folder / _store.LOCK
        self._seen: dict[str, tuple[int, History]] = {}  # with the length of the log that each was made from

    def record(self) -> RunRecord:
        """The run as it stands. One that cannot be read has the status "damaged"."""
        try:
            # A writer may end during the read, or begin during it. Only a run that had none at either time has crashed.
            had_writer = _is_claimed(self._lock) and holder_of(self._lock) is not None
            record = _database.read(self._folder, self._record)
            if record.status != "running":
                return record
            if not had_writer and holder_of(self._lock) is None:
                return replace(record, status="crashed")
            return replace(record, elapsed=record.elapsed + max(0.0, time.time() - record.updated.timestamp()))
        except (FormatError, OSError) as error:
            return damaged(self._folder, error)

    def histories(self, only: str | None = None) -> dict[str, History]:
        """Every key's history, or one's. A history that has not changed is the same object as before."""

        def read(db: sqlite3.Connection) -> dict[str, History]:
            rows = db.execute("SELECT id, key, length FROM series ORDER BY id").fetchall()
            return {key: self._history(db, series, key, length) for series, key, length in rows if only in (None, key)}

        return _database.read(self._folder, read)

    def _history(self, db: sqlite3.Connection, series: int, key: str, length: int) -> History:
        start, history = self._seen.get(key, (0, None))
        if length < start:  # a network file system may show an older state than before
            start, history = 0, None
        if history is None or length != start:
            new = _series.to_history(_series.read_points(db, series, start, length))
            history = new if history is None else _series.merged(history, new)
            self._seen[key] = length, history
        return history

    def _record(self, db: sqlite3.Connection) -> RunRecord:
        info = read_info(db)
        metrics = {}
        for series, key, length, stale, *row in db.execute("SELECT * FROM series ORDER BY id").fetchall():
            stats = Stats.of(self._history(db, series, key, length)) if stale else Stats.from_row(row)
            metrics[key] = _metrics.describe(key, stats, info["definitions"].get(key, {}))
        first, *resumes = info["provenance"]
        return RunRecord(
            id=self._folder.name,
            dir=self._folder,
            status=info["status"],
            started=datetime.fromtimestamp(info["started"], UTC),
            updated=datetime.fromtimestamp(info["updated"], UTC),
            elapsed=info["earlier_seconds"] + max(0.0, info["updated"] - info["opened"]),
            metrics=metrics,
            summary={k: m.value for k, m in metrics.items() if not k.startswith(SYSTEM_PREFIX)} | info["summary"],
            provenance=first,
            resumes=resumes,
            _opened=info["opened"],
            _definitions=info["definitions"],
            **{name: info[name] for name in _STORED_AS_IS},
        )


def runs(
    *,
    experiment: str | None = None,
    tags: str | Iterable[str] = (),
    status: str | Iterable[str] = (),
    group: str | None = None,
    parent: str | None = None,
    sort: str | None = None,
) -> list[RunRecord]:
    """The runs that have all of `tags`, any of `status`, and the rest as given, newest first.

    `sort` is a key of the runs' summaries: the best comes first, or the highest if it has no goal, and runs with no
    number for it come last. Raises NotFoundError if there are runs but none has that key.
    """
    tags, statuses = set(_values.labels(tags, "A tag")), _values.labels(status, "A status")
    for one in statuses:
        _values.choice(one, _STATUSES, "A status")
    parent = None if parent is None else get_run(parent).id
    found = [
        record
        for record in _all_runs()
        if experiment in (None, record.experiment)
        and group in (None, record.group)
        and parent in (None, record.parent)
        and tags <= set(record.tags)
        and (not statuses or record.status in statuses)
    ]
    return found if sort is None or not found else _best_first(found, sort)


def get_run(run: str) -> RunRecord:
    """The run with this id, else this name, else this unique start of an id. "latest" is the newest.

    Newest means last started or resumed, and also decides between runs of one name. Raises NotFoundError.
    """
    return matching_runs(run)[0]


def matching_runs(run: str) -> list[RunRecord]:
    """As `get_run`, but with every run of that name."""
    root = _store.runs_dir()
    if _store.is_id(_values.label(run, "A run's id or name")) and (root / run).is_dir():
        return [Follower(root / run).record()]
    records = _all_runs()
    if not records:
        raise NotFoundError(f"There is no run {run!r}: nothing has been recorded in {root.parent} yet.")
    if run == "latest":
        return records[:1]
    if named := [record for record in records if record.name == run]:
        return named
    prefixed = [record for record in records if record.id.startswith(run)]
    if len(prefixed) > 1:
        ids = ", ".join(record.id for record in prefixed[:5])
        raise NotFoundError(f"{run!r} starts the ids of {len(prefixed)} runs, such as {ids}. Give more of the id.")
    if not prefixed:
        raise NotFoundError(f"No run has the id or name {run!r}. `wholestep runs` lists them.")
    return prefixed


def damaged(folder: Path, error: Exception) -> RunRecord:
    try:
        changed = datetime.fromtimestamp(folder.stat().st_mtime, UTC)
    except OSError:
        changed = datetime.now(UTC)
    return RunRecord(id=folder.name, dir=folder, status="damaged", started=changed, updated=changed, error=str(error))


def read_info(db: sqlite3.Connection) -> dict[str, Any]:
    keys, values = zip(*db.execute("SELECT key, value FROM info"), strict=True)
    info = dict(zip(keys, json.loads(f"[{','.join(values)}]"), strict=True))  # one parse is quicker than many
    if info["status"] not in _STATUSES or not all(map(_provenance.is_whole, info["provenance"])):
        raise ValueError("its status or provenance is garbled")
    return info | _secrets.redact_info(info)


def _is_claimed(lock: Path) -> bool:
    """A quick look that spares finished runs the full one: a lock file is empty once it has been released."""
    try:
        return lock.stat().st_size > 0
    except FileNotFoundError:
        return False


def _all_runs() -> list[RunRecord]:
    """Every run, newest first, and the damaged ones last."""
    records = [Follower(folder).record() for folder in _store.run_folders()]
    # A run that was deleted during the listing is gone, not damaged.
    present = [record for record in records if record.status != "damaged" or record.dir.is_dir()]
    return sorted(present, key=lambda record: record._opened, reverse=True)


def _best_first(records: list[RunRecord], key: str) -> list[RunRecord]:
    holder = next((record for record in records if key in record.summary), None)
    if holder is None:
        known = dict.fromkeys(name for record in records for name in record.summary)
        raise NotFoundError(f"Cannot sort by {key!r}: none of these runs has it. {_suggestion(key, known)}")
    sign = 1 if holder.goal(key) == "minimize" else -1

    def rank(record: RunRecord) -> tuple[bool, float]:
        value = record.summary.get(key)
        return (False, sign * value) if isinstance(value, int | float) and not math.isnan(value) else (True, 0.0)

    return sorted(records, key=rank)


def _suggestion(key: str, known: Iterable[str]) -> str:
    keys = [name for name in known if not name.startswith(SYSTEM_PREFIX) or key.startswith(SYSTEM_PREFIX)]
    nearest = difflib.get_close_matches(key, keys, n=8, cutoff=0)
    return f"The nearest keys are {', '.join(map(repr, nearest))}." if nearest else "Nothing has been logged."
