"""One checkpoint on disk: its names, and how it is written, read and removed.

A checkpoint is written under a hidden name, and exists from the moment of its one rename. A rename cannot replace a
folder, so a step that is saved again gets the next revision ("step-000000100.1"), and readers prefer the highest.
"""

import contextlib
import dataclasses
import datetime
import hashlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from wholestep._base.errors import Error, FormatError, StorageError
from wholestep._base.system import rename, sync_descriptor, sync_folder
from wholestep._weights import decode, encode
from wholestep.train._plain import from_json, to_json
from wholestep.train._state import flat_tensors

FORMAT = "wholestep.checkpoint"
FORMAT_VERSION = 2

MANIFEST = "manifest.json"
_TRAINER = "trainer.json"
_OTHER_FIELDS = "state.safetensors"
_FIELD_FILES = {"model": "model.safetensors", "opt_state": "optimizer.safetensors"}
_OUR_FILES = (*_FIELD_FILES.values(), _OTHER_FIELDS, _TRAINER, MANIFEST)
_COMMITTED = re.compile(r"step-([0-9]{9,})(?:\.([0-9]+))?")
_HIDDEN = re.compile(r"\.step-[0-9]{9,}\.[0-9a-f]{12}\.partial")


class DamagedError(FormatError):
    """A checkpoint's files are not those that were written."""


@dataclasses.dataclass(frozen=True)
class CheckpointInfo:
    """What a checkpoint's manifest says of it."""

    step: int
    path: Path
    time: datetime.datetime
    tags: tuple[str, ...]
    metrics: dict[str, float]
    metadata: dict[str, Any]
    # The rules that it was saved under. Version 1 does not record them.
    _retention: dict[str, Any] | None = dataclasses.field(default=None, repr=False, compare=False)


class Contents(NamedTuple):
    snapshot: dict[str, Any]  # from TrainState.to_snapshot
    trainer: Any  # the trainer's position as JSON values, or None


class Folder(NamedTuple):
    step: int
    revision: int
    path: Path


def scan(directory: Path) -> list[Folder]:
    """The folders that are checkpoints by their name and hold a file of ours, whole or not, oldest first."""
    try:
        names = os.listdir(directory)
    except FileNotFoundError:
        return []
    except OSError as error:
        reason = "it is a file" if directory.is_file() else error.strerror
        raise StorageError(f"Cannot read the checkpoint folder {directory}: {reason}.") from error
    matches = filter(None, map(_COMMITTED.fullmatch, names))
    folders = (Folder(int(match[1]), int(match[2] or 0), directory / match[0]) for match in matches)
    return sorted(f for f in folders if any(os.path.lexists(f.path / name) for name in _OUR_FILES))


def write(directory: Path, step: int, contents: Contents, details: Mapping[str, Any]) -> Folder:
    """Write a checkpoint and commit it. `details` are its tags, metrics, metadata and retention. May raise OSError."""
    snapshot = contents.snapshot
    files = {file: encode(_by_path(snapshot[field])) for field, file in _FIELD_FILES.items()}
    files[_OTHER_FIELDS] = encode(flat_tensors({k: v for k, v in snapshot.items() if k not in _FIELD_FILES}))
    if contents.trainer is not None:
        files[_TRAINER] = json.dumps(contents.trainer, allow_nan=False).encode()
    header = {name: snapshot[name] for name in ("schema", "version", "step")}
    manifest = {
        "format": FORMAT,
        "version": FORMAT_VERSION,
        "step": step,
        "time": datetime.datetime.now(datetime.UTC).isoformat(),
        **to_json(details, "checkpoint"),
        "state": {**header, "fields": [name for name in snapshot if name not in header]},
        "files": {name: {"bytes": len(data), "sha256": _sha256(data)} for name, data in files.items()},
    }
    files[MANIFEST] = json.dumps({**manifest, "sha256": _checksum(manifest)}, indent=2, allow_nan=False).encode()

    revision = max((folder.revision + 1 for folder in scan(directory) if folder.step == step), default=0)
    while os.path.lexists(path := _name(directory, step, revision)):
        revision += 1
    hidden = _hidden_name(directory, step)
    try:
        os.mkdir(hidden)
        for name, data in files.items():
            with open(hidden / name, "xb") as file:
                file.write(data)
                file.flush()
                sync_descriptor(file.fileno())
        sync_folder(hidden)
        rename(hidden, path)
    except OSError:
        with contextlib.suppress(OSError):
            _unlink_ours(hidden)
        raise
    sync_folder(directory)
    return Folder(step, revision, path)


def supersede(new: Folder) -> Folder:
    """Remove the earlier revisions of a step, and give the new one the plain name if that is then free."""
    for old in scan(new.path.parent):
        if old.step == new.step and old.revision < new.revision:
            remove(old)
    plain = _name(new.path.parent, new.step, 0)
    if os.path.lexists(plain):
        return new
    rename(new.path, plain)
    return Folder(new.step, 0, plain)


def remove(folder: Folder) -> None:
    """Delete a checkpoint's own files, and its folder unless something else is in it. A link is only unlinked."""
    if folder.path.is_symlink():
        os.unlink(folder.path)
    elif set(os.listdir(folder.path)) <= set(_OUR_FILES):
        # Hidden first, so that a crash cannot leave half of it looking like a damaged checkpoint.
        hidden = _hidden_name(folder.path.parent, folder.step)
        rename(folder.path, hidden)
        _unlink_ours(hidden)
    else:
        _unlink_ours(folder.path)


def holds(path: Path) -> bool:
    """Whether `path`, with its links resolved, is one of the files of a checkpoint, even of one that was renamed."""
    if path.name not in _OUR_FILES:
        return False
    with contextlib.suppress(OSError, ValueError, AttributeError):
        if json.loads((path.parent / MANIFEST).read_bytes()).get("format") == FORMAT:
            return True
    return _COMMITTED.fullmatch(path.parent.name) is not None


def sweep(directory: Path) -> None:
    """Delete what a writer that crashed has left. Only the holder of the lock may call it."""
    for name in filter(_HIDDEN.fullmatch, os.listdir(directory)):
        _unlink_ours(directory / name)


def describe(folder: Folder) -> CheckpointInfo:
    """What the manifest says. Raises DamagedError if the manifest itself is damaged."""
    return _info(folder, _manifest(folder))


def read(folder: Folder) -> tuple[CheckpointInfo, Contents]:
    """The whole checkpoint. Raises DamagedError unless every file has its checksum."""
    manifest = _manifest(folder)
    files = {name: _bytes(folder, name) for name in _OUR_FILES if name in manifest["files"]}
    for name, data in files.items():
        if len(data) != (size := manifest["files"][name]["bytes"]):
            raise _damaged(folder, f"{name} has {len(data):,} bytes, not {size:,}")
        if _sha256(data) != manifest["files"][name]["sha256"]:
            raise _damaged(folder, f"{name} does not match its checksum")
    snapshot = dict(manifest["state"])
    fields: dict[str, dict[str, Any]] = {field: {} for field in snapshot.pop("fields")}
    for field, name in _FIELD_FILES.items():
        fields[field] = decode(files[name], str(folder.path / name))
    for name, tensor in decode(files[_OTHER_FIELDS], str(folder.path / _OTHER_FIELDS)).items():
        field, _, path = name.partition(".")
        fields[field][path] = tensor
    snapshot.update({field: tensors.get("", tensors) for field, tensors in fields.items()})
    return _info(folder, manifest), Contents(snapshot, json.loads(files.get(_TRAINER, "null")))


def weight_file(contents: Contents) -> bytes:
    """The bytes of the model's file."""
    return encode(_by_path(contents.snapshot["model"]))


def _by_path(field: Any) -> Mapping[str, Any]:
    return field if isinstance(field, Mapping) else {"": field}


def _manifest(folder: Folder) -> dict[str, Any]:
    data = _bytes(folder, MANIFEST)
    try:
        manifest = dict(json.loads(data))
    except (ValueError, TypeError):
        raise _damaged(folder, f"{MANIFEST} is not a JSON object") from None
    if manifest.get("format") != FORMAT:
        raise _damaged(folder, f"{MANIFEST} is not that of a wholestep checkpoint")
    if isinstance(version := manifest.get("version"), int) and version > FORMAT_VERSION:
        raise FormatError(
            f"The checkpoint {folder.path} has format version {version}, and this release reads {FORMAT_VERSION}. "
            "Upgrade wholestep."
        )
    if manifest.pop("sha256", None) != _checksum(manifest):
        raise _damaged(folder, f"{MANIFEST} does not match its checksum")
    if manifest["step"] != folder.step:
        raise _damaged(folder, f"{MANIFEST} is that of step {manifest['step']}")
    return manifest


def _info(folder: Folder, manifest: Mapping[str, Any]) -> CheckpointInfo:
    time, tags = datetime.datetime.fromisoformat(manifest["time"]), tuple(manifest["tags"])
    metrics, metadata = from_json(manifest["metrics"]), from_json(manifest["metadata"])
    return CheckpointInfo(folder.step, folder.path, time, tags, metrics, metadata, from_json(manifest.get("retention")))


def _bytes(folder: Folder, name: str) -> bytes:
    try:
        return (folder.path / name).read_bytes()
    except (FileNotFoundError, IsADirectoryError):
        raise _damaged(folder, f"{name} is missing") from None
    except OSError as error:
        raise StorageError(f"Cannot read {folder.path / name}: {error.strerror}.") from error


def _damaged(folder: Folder, why: str) -> Error:
    return DamagedError(f"The checkpoint {folder.path} is damaged: {why}.")


def _unlink_ours(path: Path) -> None:
    present = os.listdir(path)
    for name in filter(present.__contains__, _OUR_FILES):
        os.unlink(path / name)
    if set(present) <= set(_OUR_FILES):
        os.rmdir(path)


def _name(directory: Path, step: int, revision: int) -> Path:
    return directory / (f"step-{step:09d}.{revision}" if revision else f"step-{step:09d}")


def _hidden_name(directory: Path, step: int) -> Path:
    return directory / f".step-{step:09d}.{os.urandom(6).hex()}.partial"


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _checksum(manifest: Mapping[str, Any]) -> str:
    return _sha256(json.dumps(manifest, sort_keys=True, separators=(",", ":")).encode())
