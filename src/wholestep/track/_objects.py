"""The content of artifacts: read-only files, each named by its SHA-256 and stored once."""

import contextlib
import hashlib
import os
import re
import time
from collections.abc import Iterator
from io import BufferedReader
from pathlib import Path
from typing import BinaryIO

from wholestep._base.errors import FormatError
from wholestep._base.files import atomic_write
from wholestep._base.locks import holder_of
from wholestep._base.system import rename, set_permissions, sync_descriptor, sync_folder
from wholestep.track import _index, _store

_BLOCK = 1 << 20
_POLL_SECONDS = 0.05


class Objects:
    """The stored files under one artifacts folder."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._folder = root / "objects"

    @contextlib.contextmanager
    def adding(self, run: str) -> Iterator[None]:
        """Keep `removing` waiting from before files are added until they are indexed, unless the run dies first."""
        self._folder.mkdir(_store.PRIVATE_FOLDER, exist_ok=True)
        marker = self._folder / f".{run}.{os.urandom(8).hex()}.adding"
        with _index.locked(self._root):
            marker.touch(_store.PRIVATE_FILE)
        try:
            yield
        finally:
            marker.unlink(missing_ok=True)

    @contextlib.contextmanager
    def removing(self) -> Iterator[_index.Index]:
        """Lock the index at a time when no files are being added, so that any file which it lacks is garbage."""
        runs = self._root.parent / "runs"
        while True:
            with _index.locked(self._root) as index:
                adders = [marker.name.split(".")[1] for marker in self._folder.glob(".*.adding")]
                if not any(holder_of(runs / run / _store.LOCK) for run in adders):
                    yield index
                    return
            time.sleep(_POLL_SECONDS)

    def add(self, source: Path) -> tuple[str, int]:
        """Store a file, and return its hash and size. The hash is of the copy, so a changing source cannot fool it."""
        partial = self._folder / f".{os.urandom(8).hex()}.partial"
        try:
            partial.touch(_store.PRIVATE_FILE, exist_ok=False)
            with open(source, "rb") as original, open(partial, "wb") as copy:
                digest = _copy(original, copy)
                size = copy.tell()
                copy.flush()
                sync_descriptor(copy.fileno())
            set_permissions(partial, 0o400)
            rename(partial, self._folder / digest)  # also mends an earlier copy that was damaged
        finally:
            partial.unlink(missing_ok=True)
        return digest, size

    def sync(self) -> None:
        sync_folder(self._folder)

    def checked_path(self, digest: str, what: str) -> Path:
        """The stored file, once its content has been found to match."""
        with self._open(digest, what) as file:
            self._check(hashlib.file_digest(file, "sha256").hexdigest(), digest, what)
        return self._folder / digest

    def copy_out(self, digest: str, target: Path, what: str) -> None:
        with self._open(digest, what) as file, atomic_write(target, durable=False) as copy:
            self._check(_copy(file, copy), digest, what)

    def all_but(self, digests: set[str]) -> list[Path]:
        return [path for path in self._folder.glob("*") if path.name not in digests]

    def _open(self, digest: str, what: str) -> BufferedReader:
        if not re.fullmatch("[0-9a-f]{64}", digest) or not (self._folder / digest).is_file():
            raise FormatError(f"{what} is damaged: its file is missing from {self._folder}. Log it again.")
        return open(self._folder / digest, "rb")

    def _check(self, found: str, digest: str, what: str) -> None:
        if found != digest:
            raise FormatError(f"{what} is damaged: {self._folder / digest} does not match its hash. Log it again.")


def _copy(source: BinaryIO, target: BinaryIO) -> str:
    digest = hashlib.sha256()
    while block := source.read(_BLOCK):
        digest.update(block)
        target.write(block)
    return digest.hexdigest()
