"""Deleting runs, and freeing the space that nothing refers to any more."""

import contextlib
import shutil
import sqlite3
import time
from dataclasses import dataclass
from pathlib import Path

from wholestep._base.errors import ArgumentError, StateError, StorageError
from wholestep._base.locks import NO_SPACE, LockHeldError
from wholestep.track import _artifacts, _reader, _store
from wholestep.track._objects import Objects

_ABANDONED_AFTER_SECONDS = 3600


@dataclass(frozen=True, kw_only=True)
class Garbage:
    """What `gc` removed, or would: the refs of artifact versions, a count of files, and their size in bytes."""

    versions: list[str]
    files: int
    size: int


def delete_run(run: str) -> None:
    """Remove a run and its folder. Its artifacts stay until `gc`.

    Raises StateError if it is running, and ArgumentError if `run` is a name that several runs have.
    """
    folder = deletable(run).dir
    try:
        doomed = _withdraw(folder)
        if doomed.is_symlink():
            doomed.unlink()
        else:
            shutil.rmtree(doomed)
    except LockHeldError:
        raise _still_running(folder.name) from None
    except OSError as error:
        raise StorageError(f"Cannot delete run {folder.name}: {error}.") from error


def _withdraw(folder: Path) -> Path:
    """Make a run vanish at once, and return where its files are. `gc` finishes a removal that was cut short."""
    try:
        with _store.lock_run(folder) as lock:
            lock.move_folder(hidden := folder.with_name(f".{folder.name}.deleted"))
            return hidden
    except OSError as error:
        if error.errno not in NO_SPACE:
            raise
        return folder  # even a new name may need space


def deletable(run: str) -> _reader.RunRecord:
    """The run that `delete_run` would remove, or the error that it would raise."""
    record, *others = _reader.matching_runs(run)
    if others:
        ids = ", ".join(one.id for one in (record, *others))
        raise ArgumentError(f"Cannot delete {run!r}: {len(others) + 1} runs have that name. Give ids from {ids}.")
    if record.status == "running":
        raise _still_running(record.id)
    return record


def gc(*, dry_run: bool = False) -> Garbage:
    """Free space, safely while runs are written. With `dry_run`, only report.

    It removes artifact versions that have no alias and that no remaining run made or used, stored files that no version
    holds, and what interrupted writes left behind.
    """
    root = _artifacts.artifacts_dir()
    try:
        objects = Objects(root)
        with objects.removing() as index:
            if dry_run:
                with index.transaction() as db:
                    versions, needed = _forget_orphans(db, root, dry_run=True)
            else:
                versions, needed = index.remove(lambda db: _forget_orphans(db, root, dry_run=False))
            paths = _leftovers() + objects.all_but(needed)
            files = [file for path in paths for file in (path, *path.rglob("*")) if file.is_file()]
            size = sum(file.stat().st_size for file in files)
            for path in () if dry_run else paths:
                if path.is_dir():
                    shutil.rmtree(path)
                else:
                    path.unlink()
    except StorageError:
        raise
    except OSError as error:
        raise StorageError(f"Cannot free space in {root.parent}: {error}.") from error
    return Garbage(versions=versions, files=len(files), size=size)


def purge_artifact(ref: str) -> None:
    """Forget one version as `delete_artifact` does, and at once remove the files that no other version holds."""
    artifact = _artifacts.get_artifact(ref)
    objects = Objects(root := _artifacts.artifacts_dir())

    def forget(db: sqlite3.Connection) -> set[str]:
        _artifacts.forget(db, artifact)
        return {digest for other in _artifacts.select(db, root, None) for digest in other.files.values()}

    with objects.removing() as index:
        unneeded, own = objects.all_but(index.remove(forget)), set(artifact.files.values())
        try:
            for path in unneeded:
                if path.name in own:
                    path.unlink()
        except OSError as error:
            raise StorageError(f"Cannot free the space of {artifact.ref}: {error}. Try `wholestep gc`.") from error


def _forget_orphans(db: sqlite3.Connection, root: Path, *, dry_run: bool) -> tuple[list[str], set[str]]:
    """The refs of the versions that nothing needs, and the hashes that the others hold."""
    orphans: list[str] = []
    needed: set[str] = set()
    remaining = {folder.name for folder in _store.run_folders()}
    for artifact in _artifacts.select(db, root, None):
        if artifact.aliases or remaining.intersection(artifact.made_by + artifact.used_by):
            needed.update(artifact.files.values())
        else:
            orphans.append(artifact.ref)
            if not dry_run:
                _artifacts.forget(db, artifact)
    return orphans, needed


def _leftovers() -> list[Path]:
    """Folders of runs whose creation or removal was interrupted, long enough ago that it is not still going on."""
    folders = [*_store.runs_dir().glob(".*.partial"), *_store.runs_dir().glob(".*.deleted")]
    old = []
    for folder in folders:
        with contextlib.suppress(FileNotFoundError):
            if time.time() - folder.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                old.append(folder)
    return old


def _still_running(identifier: str) -> StateError:
    return StateError(f"Cannot delete run {identifier}: it is still running. Stop it first.")
