"""Artifacts: named, versioned files and folders, with aliases and lineage, in one index that all runs share."""

import contextlib
import hashlib
import json
import os
import re
import sqlite3
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from wholestep._base.errors import ArgumentError, FormatError, MissingFileError, NotFoundError, StorageError
from wholestep._base.settings import home_dir
from wholestep.track import _database, _index, _reader, _store, _values
from wholestep.track._objects import Objects

_VERSION = re.compile(r"v([0-9]{1,18})")


@dataclass(frozen=True, kw_only=True, repr=False)
class Artifact:
    """One version of a named file or folder, as it stood when it was read.

    `digest` is the SHA-256 of a file, or of a folder's list of files. `files` gives each file's SHA-256 by its relative
    path. `made_by` and `used_by` hold run ids; several runs made it if they logged the same content one after another.
    """

    name: str
    version: int
    kind: str
    digest: str
    is_folder: bool
    size: int
    files: dict[str, str]
    metadata: dict[str, Any]
    created: datetime
    aliases: list[str]
    made_by: list[str]
    used_by: list[str]
    _root: Path

    @property
    def ref(self) -> str:
        """The name of this version, such as "cnn:v3"."""
        return f"{self.name}:v{self.version}"

    def file(self, name: str | None = None) -> Path:
        """The stored, read-only copy of the only file or of the one called `name`. It has no suffix.

        Raises NotFoundError if that does not pick one file, and FormatError if the copy does not match its hash.
        """
        if name is None and len(self.files) == 1:
            (name,) = self.files
        if name is None or name not in self.files:
            names = ", ".join(map(repr, list(self.files)[:8]))
            raise NotFoundError(
                f"Name one of the {len(self.files)} files of {self.ref}, such as {names}; got {name!r}."
            )
        return Objects(self._root).checked_path(self.files[name], f"Artifact {self.ref}")

    def fetch(self, destination: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
        """Copy the artifact out, checking its hashes, and return where it is.

        A folder's files go into `destination`. A file becomes `destination`, or goes into it if that is a folder or
        ends with a slash. Raises StorageError, before writing anything, if a file is in the way and not `overwrite`.
        """
        place = Path(destination)
        into = self.is_folder or place.is_dir() or os.fspath(destination).endswith(("/", os.sep))
        targets = {name: place / name if into else place for name in self.files}
        for name, target in targets.items():
            if Path(name).is_absolute() or ".." in Path(name).parts:
                raise FormatError(f"Artifact {self.ref} is damaged: its file {name!r} would land outside {place}.")
            if os.path.lexists(target) and not overwrite:
                raise StorageError(
                    f"Cannot fetch {self.ref}: {str(target)!r} exists. Choose another place, or overwrite it."
                )
        try:
            for name, target in targets.items():
                target.parent.mkdir(parents=True, exist_ok=True)
                Objects(self._root).copy_out(self.files[name], target, f"Artifact {self.ref}")
        except OSError as error:
            raise StorageError(f"Cannot fetch {self.ref} to {place}: {error.strerror}.") from error
        return place if self.is_folder else next(iter(targets.values()))

    def __repr__(self) -> str:
        return f"<Artifact {self.ref} {self.kind!r} {self.size} bytes>"


def artifacts(name: str | None = None, *, kind: str | None = None, run: str | None = None) -> list[Artifact]:
    """The stored versions by name and number: all, or those of a name, of a kind, or made or used by a run."""
    run = None if run is None else _reader.get_run(run).id
    root = artifacts_dir()
    with _index.transaction(root) as db:
        found = select(db, root, None if name is None else _values.label(name, "An artifact's name"))
    return [one for one in found if kind in (None, one.kind) and run in (None, *one.made_by, *one.used_by)]


def get_artifact(ref: str) -> Artifact:
    """The version that "NAME:v3" or "NAME:ALIAS" means. "NAME" alone is "NAME:latest". Raises NotFoundError."""
    root = artifacts_dir()
    with _index.transaction(root) as db:
        return _resolve(db, root, ref)


def set_alias(ref: str, alias: str) -> Artifact:
    """Give `alias` to the version that `ref` means, taking it from any other version of that name."""
    root = artifacts_dir()
    with _index.transaction(root, write=True) as db:
        found = _resolve(db, root, ref)
        db.execute("INSERT OR REPLACE INTO aliases VALUES (?, ?, ?)", (found.name, _alias(alias), found.version))
        return _resolve(db, root, found.ref)


def delete_artifact(ref: str) -> None:
    """Forget one version and its aliases; `latest` falls to the newest that is left. `gc` then frees the space."""
    root = artifacts_dir()
    with _index.locked(root) as index:
        index.remove(lambda db: forget(db, _resolve(db, root, ref)))


def add(
    path: Path,
    run_folder: Path,
    *,
    name: str | None,
    kind: str,
    metadata: Mapping[str, Any] | None,
    aliases: str | Iterable[str],
) -> Artifact:
    """Store `path` as made by the run in `run_folder`; see `Run.log_artifact`."""
    name = _values.label(Path(os.path.abspath(path)).name if name is None else name, "An artifact's name")
    if ":" in name or not name.isprintable():
        raise ArgumentError(f"An artifact's name must be printable and hold no ':', got {name!r}. Pass another name=.")
    kind = _values.label(kind, "An artifact's kind")
    aliases = ["latest", *map(_alias, _values.labels(aliases, "An alias"))]
    described = json.dumps(_values.settings(metadata, "metadata"))
    root = _root_of(run_folder)
    objects = Objects(root)
    with contextlib.ExitStack() as stack:
        try:
            sources = _files_under(path, run_folder) if (is_folder := path.is_dir()) else {path.name: _regular(path)}
            _store.prepare(root)
            stack.enter_context(objects.adding(run_folder.name))
            stored = {relative: objects.add(source) for relative, source in sources.items()}
            objects.sync()
        except MissingFileError:
            raise
        except OSError as error:
            raise StorageError(f"Cannot copy {path} into {root}: {error}.") from error
        files = json.dumps({relative: digest for relative, (digest, _) in stored.items()}, sort_keys=True)
        digest = hashlib.sha256(files.encode()).hexdigest() if is_folder else stored[path.name][0]
        db = stack.enter_context(_index.transaction(root, write=True))
        query = "SELECT version, kind, digest, metadata FROM versions WHERE name = ? ORDER BY version DESC"
        version, *newest = db.execute(query, (name,)).fetchone() or [0]
        if newest != [kind, digest, described]:
            # Numbers are counted apart from the versions, so that a deleted one is never given to other content.
            (last,) = db.execute("SELECT last_version FROM names WHERE name = ?", (name,)).fetchone() or [0]
            version, size = last + 1, sum(size for _, size in stored.values())
            _database.replace_rows(db, "names", [(name, version)])
            row = (name, version, kind, digest, is_folder, size, files, described, time.time())
            _database.replace_rows(db, "versions", [row])
        _database.replace_rows(db, "aliases", [(name, alias, version) for alias in aliases])
        db.execute("INSERT OR IGNORE INTO lineage VALUES (?, ?, 'made', ?)", (name, version, run_folder.name))
        return _resolve(db, root, f"{name}:v{version}")


def record_use(artifact: Artifact, run: str) -> Artifact:
    with _index.transaction(artifact._root, write=True) as db:
        db.execute("INSERT OR IGNORE INTO lineage VALUES (?, ?, 'used', ?)", (artifact.name, artifact.version, run))
        return _resolve(db, artifact._root, artifact.ref)


def forget(db: sqlite3.Connection, artifact: Artifact) -> None:
    for table in ("versions", "aliases", "lineage"):
        db.execute(f"DELETE FROM {table} WHERE name = ? AND version = ?", (artifact.name, artifact.version))
    newest = "SELECT name, 'latest', max(version) FROM versions WHERE name = ? GROUP BY name"
    db.execute(f"INSERT OR IGNORE INTO aliases {newest}", (artifact.name,))


def artifacts_dir() -> Path:
    return home_dir().absolute() / "artifacts"


def select(db: sqlite3.Connection, root: Path, name: str | None) -> list[Artifact]:
    where, arguments = ("", ()) if name is None else ("WHERE name = ?", (name,))
    links: dict[tuple[str, int, str], list[str]] = {}
    for query in (
        f"SELECT name, version, 'alias', alias FROM aliases {where} ORDER BY alias",
        f"SELECT name, version, role, run FROM lineage {where} ORDER BY rowid",
    ):
        for owner, version, role, value in db.execute(query, arguments):
            links.setdefault((owner, version, role), []).append(value)
    rows = db.execute(f"SELECT * FROM versions {where} ORDER BY name, version", arguments)
    return [
        Artifact(
            name=owner,
            version=version,
            kind=kind,
            digest=digest,
            is_folder=bool(is_folder),
            size=size,
            files=json.loads(files),
            metadata=json.loads(metadata),
            created=datetime.fromtimestamp(created, UTC),
            aliases=links.get((owner, version, "alias"), []),
            made_by=links.get((owner, version, "made"), []),
            used_by=links.get((owner, version, "used"), []),
            _root=root,
        )
        for owner, version, kind, digest, is_folder, size, files, metadata, created in rows
    ]


def _resolve(db: sqlite3.Connection, root: Path, ref: str) -> Artifact:
    name, _, which = _values.label(ref, "An artifact's name").partition(":")
    versions = select(db, root, name)
    if not versions:
        raise NotFoundError(f"There is no artifact called {name!r}. `wholestep artifacts` lists them.")
    for one in versions:
        if (which or "latest") in (f"v{one.version}", *one.aliases):
            return one
    known = [f"v{one.version}" for one in versions[-5:]] + [alias for one in versions for alias in one.aliases]
    raise NotFoundError(f"Artifact {name!r} has no version or alias {which!r}. Try one of {', '.join(known)}.")


def _alias(alias: str) -> str:
    if _VERSION.fullmatch(_values.label(alias, "An alias")) or not alias.isprintable():
        raise ArgumentError(f"An alias must be printable and not look like a version, got {alias!r}. Choose another.")
    return alias


def _root_of(run_folder: Path) -> Path:
    """A run's artifacts go to its own store, even if WHOLESTEP_HOME has changed since it began."""
    return run_folder.parent.parent / "artifacts"


def _regular(path: Path) -> Path:
    if not path.is_file():
        raise MissingFileError(f"log_artifact: {path} is not a file or a folder.")
    return path


def _files_under(folder: Path, run_folder: Path) -> dict[str, Path]:
    """Every file below `folder` by its relative path, following links."""
    # Opening and closing the run's own database here would drop the locks that SQLite holds on it.
    own = tuple(os.path.realpath(run_folder / name) for name in (_store.DATABASE, _store.LOCK))
    files = {}
    pending: list[tuple[Path, tuple[Path, ...]]] = [(folder, ())]
    while pending:
        current, ancestors = pending.pop()
        if (real := current.resolve()) in ancestors:
            raise ArgumentError(f"log_artifact: {current} is a link to a folder that contains it.")
        for path in current.iterdir():
            if path.is_dir():
                pending.append((path, (*ancestors, real)))
            elif not os.path.realpath(path).startswith(own):
                files[path.relative_to(folder).as_posix()] = _regular(path)
    if not files:
        raise MissingFileError(f"log_artifact: the folder {folder} holds no files.")
    return files
