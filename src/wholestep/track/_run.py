"""An open run: what a training script writes to."""

import contextlib
import math
import os
import sqlite3
import struct
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from types import TracebackType
from typing import Any, Literal, Self, get_args

import numpy as np

from wholestep._base.errors import ArgumentError, DTypeError, StateError, StorageError
from wholestep._base.locks import LockHeldError
from wholestep.track import _artifacts, _database, _exits, _media, _ranks, _reader, _secrets, _store, _values
from wholestep.track._artifacts import Artifact
from wholestep.track._exits import Ending
from wholestep.track._metrics import Goal, Summary
from wholestep.track._monitor import INTERVAL_SECONDS, Monitor
from wholestep.track._provenance import provenance
from wholestep.track._series import POINT
from wholestep.track._writer import Writer

_PLAIN_NUMBERS = frozenset([float, int, bool, np.float32, np.float64, np.int32, np.int64])


class Run:
    """A run that is being recorded. `start` and `resume` make one.

    Leaving its `with` block ends it: as killed after Ctrl-C, as failed after another exception, otherwise as finished.
    A run that is still open when the process exits ends in the same way. Any thread may log; writing to a run that has
    ended, or from a forked child, raises StateError.
    """

    def __init__(self, writer: Writer, interval: float | None) -> None:
        self._writer = writer
        self._buffers: dict[str, bytearray] = {}
        self._refusal: str | None = None
        self._pid = os.getpid()
        self._last_logger = threading.current_thread()
        try:
            writer.start()
        except (OSError, sqlite3.Error) as error:
            raise StorageError(
                f"Cannot record a run in {writer.folder.parent}: {error}. "
                "Set WHOLESTEP_HOME to a folder that you can write to."
            ) from error
        self._monitor = Monitor(writer, interval) if writer.records else None
        _exits.register(self)

    @property
    def id(self) -> str:
        """Eight characters that name this run for good."""
        return self._writer.folder.name

    @property
    def dir(self) -> Path:
        """The run's folder. Files of your own may go in it, and are deleted with the run."""
        return self._writer.folder

    @property
    def name(self) -> str:
        return str(self._writer.info["name"])

    @property
    def experiment(self) -> str:
        return str(self._writer.info["experiment"])

    @property
    def status(self) -> Literal["running"] | Ending:
        status: Literal["running"] | Ending = self._writer.info["status"]
        return status

    @property
    def step(self) -> int | None:
        """The step of the latest `log`, or None before the first."""
        return self._writer.step

    def log(self, values: Mapping[str, Any], step: int | None = None) -> None:
        """Record one number for each key, at `step` or else one step after the latest `log`.

        A value is a real number or an array of one element, from any library. A key and step that were logged before
        are replaced. The call never waits for the disk; if it raises, it has recorded nothing.
        """
        self._check_open()
        if step is None:
            step = 0 if self._writer.step is None else self._writer.step + 1
        elif type(step) is not int or not 0 <= step < 2**63:
            step = _values.step_number(step)
        now, buffers, pack = time.time(), self._buffers, POINT.pack
        try:
            points = [
                (buffers[key], pack(step, now, value if type(value) in _PLAIN_NUMBERS else _values.scalar(value, key)))
                for key, value in values.items()
            ]
        except (KeyError, AttributeError, struct.error):
            points = [(buffer, pack(step, now, number)) for buffer, number in self._admit(values)]
        self._writer.step, self._last_logger = step, threading.current_thread()
        for buffer, point in points:
            buffer += point

    def define_metric(self, key: str, *, summary: Summary = "last", goal: Goal | None = None) -> None:
        """Choose which value stands for `key` in listings, and which direction is better.

        Without `goal`, a summary of "min" or "max" implies one, and otherwise it is guessed from the key.
        """
        _values.choice(summary, get_args(Summary), "define_metric's summary")
        if goal is not None:
            _values.choice(goal, get_args(Goal), "define_metric's goal")
        self._merge("definitions", {_values.label(key, "A metric's key"): {"summary": summary, "goal": goal}})

    def set_params(self, params: Any) -> None:
        """Add or replace parameters, from a mapping, a dataclass or an argparse namespace. Secrets are redacted."""
        self._merge("params", _params(params))

    def set_summary(self, values: Mapping[str, Any]) -> None:
        """Add or replace results. One that has a metric's key stands for that metric in listings."""
        self._merge("summary", _values.settings(values, "A summary"))

    def add_tags(self, *tags: str) -> None:
        self._set("tags", _values.labels([*self._writer.info["tags"], *tags], "A tag"))

    def remove_tags(self, *tags: str) -> None:
        """Remove those of `tags` that the run has."""
        unwanted = _values.labels(tags, "A tag")
        self._set("tags", [tag for tag in self._writer.info["tags"] if tag not in unwanted])

    def note(self, text: str) -> None:
        """Add a note after any earlier ones."""
        self._set("notes", [*self._writer.info["notes"], _values.label(text, "A note")])

    def log_image(self, key: str, image: Any, *, step: int | None = None, caption: str = "") -> None:
        """Record an image at `step`, by default that of the latest `log`. It replaces one at the same key and step.

        `image` is a PNG, JPEG or GIF file, a Pillow image, or an array of shape (H, W), (H, W, C) or (C, H, W) with
        1, 3 or 4 channels. Integers run from 0 to 255 and floats from 0 to 1; values outside are clipped.
        """
        self._check_open()
        key, caption = _values.label(key, "An image's key"), _values.label(caption, "A caption") if caption else ""
        self._writer.add_media("image", key, self._media_step(step), _media.encode_image(image), caption)

    def log_table(
        self, key: str, rows: Iterable[Any], *, columns: Sequence[str] | None = None, step: int | None = None
    ) -> None:
        """Record a table, placed as an image is. Each row is a mapping, or a sequence in the order of `columns`."""
        self._check_open()
        key = _values.label(key, "A table's key")
        self._writer.add_media("table", key, self._media_step(step), _media.encode_table(rows, columns))

    def log_artifact(
        self,
        path: str | os.PathLike[str],
        *,
        name: str | None = None,
        kind: str = "file",
        metadata: Mapping[str, Any] | None = None,
        aliases: str | Iterable[str] = (),
    ) -> Artifact | None:
        """Copy a file or folder into the store as the next version of `name`, by default the path's last part.

        The alias `latest`, and any in `aliases`, move to it. If it equals the newest version in content, kind and
        metadata, that version is returned instead. On a full disk this warns and returns None.
        """
        self._check_open()
        if not self._writer.records:
            return None
        try:
            return _artifacts.add(Path(path), self.dir, name=name, kind=kind, metadata=metadata, aliases=aliases)
        except StorageError as error:
            if not _store.is_out_of_space(error):
                raise
            _store.warn(f"{os.fspath(path)} was not stored as an artifact, and training goes on. {error}")
            return None

    def use_artifact(self, artifact: str | Artifact) -> Artifact:
        """Find an artifact as `get_artifact` does, and record that this run used it."""
        self._check_open()
        found = _artifacts.get_artifact(artifact.ref if isinstance(artifact, Artifact) else artifact)
        try:
            return _artifacts.record_use(found, self.id) if self._writer.records else found
        except StorageError as error:
            if not _store.is_out_of_space(error):
                raise
            _store.warn(f"The use of {found.ref} was not recorded, and training goes on. {error}")
            return found

    def flush(self) -> None:
        """Wait until readers can see all that has been logged. Without this, they see it within a second."""
        if self._refusal is None:
            self._writer.flush()

    def finish(self, status: Ending = "finished", *, error: BaseException | str | None = None) -> None:
        """Store what is left and end the run, keeping `error` as the reason. Only the first call counts."""
        _values.choice(status, get_args(Ending), "finish's status")
        self._end(status, _exits.ending_for(error)[1] if isinstance(error, BaseException) else error and str(error))

    def __enter__(self) -> Self:
        self._check_open()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._end(*_exits.ending_for(error))

    def __repr__(self) -> str:
        return f"<Run {self.id} {self.name!r} {self.status}>"

    def _admit(self, values: Mapping[str, Any]) -> list[tuple[bytearray, float]]:
        """The slow way through `log`, which checks everything and gives each new key its buffer."""
        if not isinstance(values, Mapping):
            raise DTypeError(f"log takes a mapping such as {{'loss': 0.5}}, got {type(values).__name__}.")
        numbers = {_values.label(key, "A metric's key"): _values.scalar(value, key) for key, value in values.items()}
        return [(self._buffers.setdefault(key, self._writer.buffer(key)), number) for key, number in numbers.items()]

    def _check_open(self) -> None:
        if self._refusal is not None:
            raise StateError(self._refusal)

    def _set(self, field: str, value: object) -> None:
        self._check_open()
        self._writer.update({field: value})

    def _merge(self, field: str, entries: dict[str, Any]) -> None:
        self._set(field, self._writer.info[field] | entries)

    def _media_step(self, step: int | None) -> int:
        return (self.step or 0) if step is None else _values.step_number(step)

    def _end(self, status: Ending, error: str | None, timeout: float | None = None) -> None:
        """End the run. A second call, as from a signal during the first, does only what is still undone."""
        if self._pid != os.getpid():
            return
        if self.status == "running":
            self._refusal = f"Run {self.id} has ended ({status}). Call track.resume({self.id!r}) to add to it."
            error = _secrets.redact_here(error)
            self._writer.update({"status": status, "error": error, "updated": time.time(), "step": self.step})
            if self._monitor:
                self._monitor.stop()
        self._writer.close(timeout)
        _exits.unregister(self)

    def _presume_ending(self, status: Ending, error: str | None) -> None:
        self._writer.presume_ending(status, _secrets.redact_here(error))

    def _disown(self) -> None:
        self._refusal = (
            f"Run {self.id} belongs to process {self._pid}, and this is a forked child. "
            f"Log from the parent, or start a run here with parent={self.id!r}."
        )


def start(
    experiment: str,
    *,
    name: str | None = None,
    tags: str | Iterable[str] = (),
    params: Any = None,
    group: str | None = None,
    parent: Run | str | None = None,
    env: str | Iterable[str] = (),
    monitor: bool | float = True,
    all_ranks: bool = False,
) -> Run:
    """Begin to record a run.

    Passwords, tokens and keys are redacted from the command line, `params`, `env` and the text of an error.

    Args:
        experiment: The name of the experiment that the run belongs to.
        name: The run's own name.
        tags: Any texts to find it by.
        params: Its settings, as a mapping, a dataclass or an argparse namespace.
        group: A label for runs that belong together, as in a sweep.
        parent: The run that this one came from.
        env: The names of the environment variables to record. No others are recorded.
        monitor: Whether to log the machine's load, or the interval at which to log it. The default is 2 seconds.
        all_ranks: Whether every MPI rank records. Otherwise only rank 0 does, and the others get a run that stores
            nothing.

    Returns:
        A `track.Run`. Use it in a `with` block, which records how it ended.

    Raises:
        StorageError: `WHOLESTEP_HOME` cannot be written. A full disk only gives a warning.

    Example:
        >>> with track.start("digits", params={"lr": 0.1}) as run:
        ...     run.log({"train/loss": 0.5}, step=1)
        >>> track.get_run(run.id).summary["train/loss"]
        0.5
    """
    interval = _interval(monitor)
    identifier = _store.new_id()
    now = time.time()
    info = {
        "experiment": _values.label(experiment, "The experiment"),
        "name": f"{experiment}-{identifier[:4]}" if name is None else _values.label(name, "A run's name"),
        "tags": _values.labels(tags, "A tag"),
        "params": _params(params),
        "group": None if group is None else _values.label(group, "A group"),
        "parent": None if parent is None else (parent if isinstance(parent, Run) else _reader.get_run(parent)).id,
        "notes": [],
        "summary": {},
        "definitions": {},
        "step": None,
        "started": now,
        "earlier_seconds": 0.0,
        **_opening(now, [], env),
    }
    if _ranks.is_secondary() and not all_ranks:
        return Run(_ranks.DiscardingWriter(identifier, info), None)
    return Run(Writer(_store.runs_dir() / identifier, info), interval)


def resume(
    run: str,
    *,
    tags: str | Iterable[str] = (),
    params: Any = None,
    env: str | Iterable[str] = (),
    monitor: bool | float = True,
    all_ranks: bool = False,
) -> Run:
    """Reopen a run, however it ended. `run` is as for `get_run`; `tags` and `params` are added to those it has.

    `env`, `monitor` and `all_ranks` are as for `start`.

    Raises NotFoundError if there is no such run, StateError if it is still running, and FormatError if it is damaged.
    """
    interval = _interval(monitor)
    tags, params = _values.labels(tags, "A tag"), _params(params)
    folder = _reader.get_run(run).dir
    if _ranks.is_secondary() and not all_ranks:
        info = _database.read(folder, _reader.read_info)
        return Run(_ranks.DiscardingWriter(folder.name, info | {"status": "running"}), None)
    try:
        lock = _store.lock_run(folder)
    except LockHeldError as error:
        raise StateError(
            f"Cannot resume run {folder.name}: it is still running, in {error.holder}. "
            "Stop it first, or start a new run."
        ) from None
    except OSError as error:
        raise StorageError(f"Cannot resume run {folder.name} in {folder.parent}: {error.strerror}.") from error
    with contextlib.ExitStack() as undo:
        undo.enter_context(lock)
        _store.prepare(folder.parent)
        for path in (folder, *folder.glob(f"{_store.DATABASE}*")):
            _store.make_private(path)
        info = _database.read(folder, _reader.read_info)
        info["earlier_seconds"] += info["updated"] - info["opened"]
        info |= {"tags": list(dict.fromkeys(info["tags"] + tags)), "params": info["params"] | params}
        writer = Writer(folder, info | _opening(time.time(), info["provenance"], env), lock)
        undo.pop_all()
    resumed = Run(writer, interval)
    with contextlib.suppress(OSError):
        os.utime(folder.parent)  # tells `watch` that the latest run has changed
    return resumed


def _opening(now: float, earlier: list[dict[str, Any]], env: str | Iterable[str]) -> dict[str, Any]:
    """The part of a run's info that is set each time that it is opened."""
    facts = provenance(_values.labels(env, "The name of an environment variable"))
    return {"status": "running", "error": None, "opened": now, "updated": now, "provenance": [*earlier, facts]}


def _params(params: Any) -> dict[str, Any]:
    # A namespace holds every option of its command, so a token comes with it unasked.
    redacted: dict[str, Any] = _secrets.redact_here(_values.settings(params, "params"))
    return redacted


def _interval(monitor: bool | float) -> float | None:
    if isinstance(monitor, bool):
        return INTERVAL_SECONDS if monitor else None
    if not isinstance(monitor, int | float) or not 0 < monitor < math.inf:
        raise ArgumentError(f"monitor must be True, False or a positive number of seconds, got {monitor!r}.")
    return monitor
