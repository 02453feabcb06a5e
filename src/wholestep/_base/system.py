"""What Python code must do differently on Linux, macOS and Windows. `_backends/cpu/system.py` is the native side."""

import contextlib
import errno
import io
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import mmap

# Windows refuses to rename a folder while any file in it is open.
CAN_RENAME_OPEN_FOLDERS = sys.platform != "win32"
# `Process.terminate` sends SIGTERM elsewhere. On Windows it ends the process at once, as SIGKILL would.
CAN_CATCH_TERMINATION = sys.platform != "win32"
# On Windows a reader or a virus scanner that has a file open for a moment keeps it from being renamed or replaced.
_RENAME_PATIENCE_SECONDS = 5.0 if sys.platform == "win32" else 0.0
_RENAME_POLL_SECONDS = 0.01


def at_fork(**handlers: Callable[[], object]) -> None:
    """As `os.register_at_fork`. Windows never forks."""
    if sys.platform != "win32":
        os.register_at_fork(**handlers)


def signals_named(*names: str) -> tuple[int, ...]:
    """Those of the signals that this system has."""
    import signal

    return tuple(getattr(signal, name) for name in names if hasattr(signal, name))


@contextlib.contextmanager
def signals_blocked() -> Iterator[None]:
    """A thread that is started in the block never receives a signal. On Windows no existing thread does."""
    if sys.platform == "win32":
        yield
        return
    import signal

    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def rename(source: Path, target: Path) -> Path:
    """Give a file or a folder a new name at once, in the place of any file that has it, and return that name."""
    deadline = time.monotonic() + _RENAME_PATIENCE_SECONDS
    while True:
        try:
            os.replace(source, target)
            return target
        except PermissionError:
            if time.monotonic() >= deadline:
                raise
        time.sleep(_RENAME_POLL_SECONDS)


def set_permissions(path: Path, mode: int) -> None:
    """Windows has only a read-only flag, which would keep the file from being replaced or deleted."""
    if sys.platform != "win32":
        os.chmod(path, mode)


def sync_descriptor(descriptor: int) -> None:
    """Wait until an open file has reached the disk itself; on macOS, fsync stops at the drive's cache."""
    if sys.platform == "darwin":
        import fcntl

        with contextlib.suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def sync_folder(folder: Path) -> None:
    """Wait until the names in `folder` have reached the disk, unless the system cannot sync a folder."""
    if sys.platform == "win32":
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        sync_descriptor(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


def map_for_reading(descriptor: int, offset: int, length: int) -> "mmap.mmap":
    """Map a part of a file that will all be read. Linux then loads its pages at once, not by one fault each."""
    import mmap

    if sys.platform == "linux":
        return mmap.mmap(descriptor, length, mmap.MAP_SHARED | mmap.MAP_POPULATE, mmap.PROT_READ, offset=offset)
    return mmap.mmap(descriptor, length, access=mmap.ACCESS_READ, offset=offset)


def return_freed_memory() -> None:
    """glibc keeps the memory that a library has freed, until it is asked for it."""
    import ctypes

    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def write_utf8() -> None:
    """Make redirected output UTF-8. On Windows it would be a code page that cannot hold every file name.

    Elsewhere the locale's encoding stays, and a character that it lacks is written as an escape.
    """
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8" if sys.platform == "win32" else None, errors="backslashreplace")


def sysctl(name: str) -> int:
    """A number that macOS reports, or 0 if it has none of that name."""
    import ctypes

    # A 32-bit value fills the low half, since every Mac is little-endian. A failed call leaves the zero.
    value = ctypes.c_uint64(0)
    size = ctypes.c_size_t(ctypes.sizeof(value))
    ctypes.CDLL(None).sysctlbyname(name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0))
    return value.value


def allowed_processors() -> set[int]:
    """The numbers of the hardware threads that this process may run on."""
    if sys.platform == "linux":
        return os.sched_getaffinity(0)
    if sys.platform == "win32":
        import psutil

        return set(psutil.Process().cpu_affinity())
    return set(range(os.cpu_count() or 1))
