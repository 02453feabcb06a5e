"""The disk cache of compiled code. Whatever goes wrong with it costs only a compile.

An entry is the SHA-256 of its key and contents, followed by the contents. It appears in one rename, so processes
need no lock. The key covers the compiler's own source, so no release ever reads the entries of another.
"""

import contextlib
import functools
import hashlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from wholestep._base.files import atomic_write
from wholestep._base.settings import cache_dir

MAX_BYTES = 512 * 2**20
# Making room reads the whole folder, so it is done about this many times while `MAX_BYTES` are written.
_EVICTIONS_PER_FILL = 64
_DIGEST = hashlib.sha256().digest_size


def fetch(key_parts: Sequence[str | bytes], build: Callable[[], bytes]) -> bytes:
    """What `build` returns, from the cache if it was stored there under the same parts."""
    key = hashlib.sha256(_source_digest())
    for part in key_parts:
        key.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
    path = cache_dir() / "code" / f"{key.hexdigest()}.bin"
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if hashlib.sha256(key.digest() + entry[_DIGEST:]).digest() == entry[:_DIGEST]:
            with contextlib.suppress(OSError):
                os.utime(path)
            return entry[_DIGEST:]
    contents = build()
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with atomic_write(path, durable=False) as file:
            file.write(hashlib.sha256(key.digest() + contents).digest() + contents)
        # The key serves as a random draw, so processes need no count in common.
        if int.from_bytes(key.digest()) % MAX_BYTES < _EVICTIONS_PER_FILL * len(contents):
            _evict(path.parent)
    return contents


def _evict(folder: Path) -> None:
    """Delete the entries used least recently, until the rest fit. What a killed writer left behind ages out too."""
    entries = []
    for entry in os.scandir(folder):
        if entry.name.endswith((".bin", ".partial")):
            with contextlib.suppress(OSError):
                entries.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
    excess = sum(size for _, size, _ in entries) - MAX_BYTES
    for _, size, path in sorted(entries):
        if excess <= 0:
            break
        with contextlib.suppress(OSError):
            os.unlink(path)
        excess -= size


@functools.cache
def _source_digest() -> bytes:
    """Every start pays for this, so it avoids `pathlib` and buffered files, which would double its time."""
    package = os.path.dirname(os.path.dirname(__file__))
    digest = hashlib.sha256()
    for part in ("_base", "_graph", "_compiler", "_backends"):
        folders = os.walk(os.path.join(package, part))
        sources = [f"{folder}/{name}" for folder, _, names in folders for name in names if name.endswith(".py")]
        for path in sorted(sources):
            with open(path, "rb", buffering=0) as file:
                digest.update(file.read())
    return digest.digest()
