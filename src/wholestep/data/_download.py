"""Fetches the files of a data set from its mirrors into the cache, and checks them every time they are read."""

import contextlib
import hashlib
import io
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from wholestep._base.errors import FormatError, StorageError
from wholestep._base.files import atomic_write
from wholestep._base.settings import cache_dir
from wholestep.data._idx import read_unpacked, unpack

_TIMEOUT_SECONDS = 20
_MAX_DOWNLOAD_BYTES = 128 << 20
_CHUNK_BYTES = 1 << 16


@dataclass(frozen=True)
class Remote:
    """A data set of which each mirror serves `<file>.gz`."""

    name: str
    mirrors: Sequence[str]
    digests: Mapping[str, str]  # SHA-256 by file, of the unpacked bytes: mirrors gzip differently


def fetch(remote: Remote) -> dict[str, bytes]:
    """The unpacked content of each file, from the cache where it is sound, else from the first mirror that has it."""
    folder = cache_dir() / "data" / remote.name
    contents = {
        name: content
        for name, digest in remote.digests.items()
        if (content := _cached(folder / name, digest)) is not None
    }
    mirrors = list(remote.mirrors)
    for name in [name for name in remote.digests if name not in contents]:
        failures = []
        for mirror in tuple(mirrors):
            try:
                contents[name] = _download(f"{mirror}{name}.gz", remote.digests[name])
                break
            except (StorageError, FormatError) as error:
                failures.append(str(error))
                # A mirror that has timed out once should not be waited for at every file.
                mirrors.remove(mirror)
                mirrors.append(mirror)
        else:
            raise _unreachable(remote, folder, [name for name in remote.digests if name not in contents], failures)
        _keep(folder / name, contents[name])
    return contents


def _cached(path: Path, digest: str) -> bytes | None:
    for candidate in (path, path.with_name(f"{path.name}.gz")):
        with contextlib.suppress(OSError, FormatError):
            content = read_unpacked(candidate)
            if hashlib.sha256(content).hexdigest() == digest:
                return content
    return None


def _download(url: str, digest: str) -> bytes:
    import http.client
    import urllib.request

    packed = io.BytesIO()
    try:
        with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response, _progress(url, response.length) as add:
            while chunk := response.read(_CHUNK_BYTES):
                packed.write(chunk)
                if packed.tell() > _MAX_DOWNLOAD_BYTES:
                    raise FormatError(f"{url}: it is longer than {_MAX_DOWNLOAD_BYTES:,} bytes, which no such file is")
                add(len(chunk))
    except (OSError, http.client.HTTPException) as error:
        raise StorageError(f"{url}: {getattr(error, 'reason', error)}") from error
    packed.seek(0)
    content = unpack(packed, url)
    if (found := hashlib.sha256(content).hexdigest()) != digest:
        raise FormatError(f"{url}: its SHA-256 is {found}, expected {digest}")
    return content


@contextlib.contextmanager
def _progress(url: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Say on stderr what is being fetched, with a bar on a terminal. Yields the function that counts bytes."""
    print(f"Downloading {url}" + (f" ({total:,} bytes)" if total else ""), file=sys.stderr, flush=True)
    if not sys.stderr.isatty():
        yield lambda count: None
        return
    from rich import console, progress

    columns = progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn()
    with progress.Progress(*columns, progress.TimeRemainingColumn(), console=console.Console(stderr=True)) as bar:
        task = bar.add_task("", total=total)
        yield lambda count: bar.advance(task, count)


def _keep(path: Path, content: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path, durable=False) as file:
            file.write(content)
    except OSError as error:
        warnings.warn(
            f"Cannot write in {path.parent} ({error.strerror}), so the data will be downloaded again next time. "
            "Set WHOLESTEP_CACHE to a folder that you can write.",
            stacklevel=1,
        )


def _unreachable(remote: Remote, folder: Path, missing: list[str], failures: list[str]) -> StorageError:
    def listed(name: str) -> str:
        damaged = any(folder.glob(f"{name}*"))
        return f"  {remote.mirrors[0]}{name}.gz" + (" (the copy in that folder is damaged)" if damaged else "")

    lines = [
        f"Cannot download {remote.name}:",
        *(f"  {failure}" for failure in failures),
        f"Fetch these files on another machine and put them, gzipped or not, in {folder}:",
        *map(listed, missing),
    ]
    return StorageError("\n".join(lines))
