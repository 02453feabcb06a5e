"""A lock on a file that keeps out other processes, on this host or another, on any file system.

The operating system's lock is taken where there is one, and ends with its process however that dies. It is not enough
on a cluster: some network file systems cannot lock, and others lock only among the processes of one host. So the holder
also writes who it is into the file, and renews the file's time stamp. A holder that the operating system cannot vouch
for counts as alive until it has been silent for LEASE_SECONDS.

filelock supplies the operating system's lock. Its lease classes are not used, because from Python 3.12 they install an
audit hook that slows every call of `id` in the process.
"""

import contextlib
import errno
import json
import os
import queue
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Self

from wholestep._base import system
from wholestep._base.errors import StorageError

LEASE_SECONDS = 30.0
_RENEWAL_SECONDS = 2.0
_POLL_SECONDS = 0.01
_ABANDONED_CLAIM_SECONDS = 5.0
# `holder_of` takes the operating system's lock for a moment, which must not turn a writer away.
_DEFAULT_WAIT_SECONDS = 0.5
_MAX_RECORD_BYTES = 4096
# Lustre without `flock` gives ENOSYS, and NFS without its daemon ENOLCK. NFS gives EBADF for a file that is read-only.
_CANNOT_LOCK = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL, errno.EBADF)
NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Holder(NamedTuple):
    """Who holds a lock. The fields are empty if the holder could not write them, as on a full disk."""

    host: str = ""
    process_space: str = ""  # tells apart hosts of one name, and containers
    pid: int = 0
    renewed: float = 0.0  # the lock file's time stamp

    @property
    def is_local(self) -> bool:
        """Whether the holder shares this process's kernel and process ids."""
        return (self.host, self.process_space) == (socket.gethostname(), _process_space())

    def __str__(self) -> str:
        return f"process {self.pid} on {self.host}" if self.pid and self.host.isprintable() else "another process"


class LockHeldError(StorageError):
    """Another process, or another `Lock` of this one, holds the lock."""

    def __init__(self, path: Path, holder: Holder) -> None:
        super().__init__(f"{path} is locked by {holder}. Wait for it to end, or stop it.")
        self.holder = holder


class Lock:
    """Holds the file at `path`, created with `mode` if it is missing, until `release`. A forked child does not hold it.

    Raises LockHeldError if the file is still held after `wait_seconds`, and may raise OSError. After a holder on
    another host has died without releasing, it waits for the rest of that holder's lease. It needs no free disk space
    if the file exists.
    """

    def __init__(self, path: Path, *, mode: int = 0o666, wait_seconds: float = _DEFAULT_WAIT_SECONDS) -> None:
        self.path = path.absolute()  # if the file's folder is moved by other means than `move_folder`, set this again
        self.is_native = True  # whether the file system can lock
        self._is_recorded = False
        self._stop: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, mode)
        _open_locks.add(self)
        try:
            self._acquire(wait_seconds)
            threading.Thread(target=self._renew, name="wholestep-lock", daemon=True).start()
        except BaseException:
            self._close()
            raise

    def was_taken_over(self) -> bool:
        """Whether another process has taken the lock, as it may if this one was suspended for a whole lease."""
        if (holder := recorded_holder(self.path)) is None:
            return self._is_recorded and self.path.exists()  # the other process has already released it again
        return self._is_recorded and not (holder.is_local and holder.pid == os.getpid())

    def move_folder(self, target: Path) -> None:
        """Rename the folder that the file is in. Where the file must be closed for that, the lock is taken again."""
        source = self.path.parent
        if system.CAN_RENAME_OPEN_FOLDERS:
            self.path = system.rename(source, target).absolute() / self.path.name
            return
        _unlock(self._descriptor)
        self._close()
        self.path = system.rename(source, target).absolute() / self.path.name
        self._descriptor = os.open(self.path, os.O_RDWR)
        _open_locks.add(self)
        self._acquire(_DEFAULT_WAIT_SECONDS)

    def release(self) -> None:
        """Let go. Only the first call counts."""
        self._stop.put(None)
        if self not in _open_locks:
            return
        with contextlib.suppress(OSError):
            if not self.was_taken_over():
                os.ftruncate(self._descriptor, 0)
        with contextlib.suppress(OSError):
            _unlock(self._descriptor)  # closing is not enough while a child that was just forked has the descriptor
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def _acquire(self, wait_seconds: float) -> None:
        began = time.monotonic()
        first: Holder | None = None
        # A lease is also timed here, so that a time stamp from the future cannot extend it.
        while refusal := self._try_to_claim(lapsed=first if time.monotonic() - began > LEASE_SECONDS else None):
            holder, is_certain = refusal
            first = first or holder
            # A holder that only its lease speaks for may be dead, and shows that it is not by renewing the lease.
            if time.monotonic() - began > wait_seconds and (is_certain or holder != first):
                raise LockHeldError(self.path, holder)
            time.sleep(_POLL_SECONDS)

    def _try_to_claim(self, lapsed: Holder | None) -> tuple[Holder, bool] | None:
        """Take the lock, or return its holder and whether that holder is certain to be alive."""
        locked = _try_to_lock(self._descriptor)
        if locked is False:
            return recorded_holder(self.path) or Holder(), True
        self.is_native = locked is not None
        with _claiming(self.path) as now:
            holder = recorded_holder(self.path)
            if holder is None or holder == lapsed or not _may_be_alive(holder, now, is_native=self.is_native):
                self._write_record()
                return None
        if locked:
            _unlock(self._descriptor)
        return holder, holder.is_local

    def _write_record(self) -> None:
        # Windows locks the first byte against readers too, so the record begins after it. Closing the file is what
        # makes NFS show the record to other hosts.
        record = json.dumps([socket.gethostname(), _process_space(), os.getpid()]).encode()
        with _unless_disk_is_full():
            with open(self.path, "r+b") as file:
                file.truncate(min(1, os.fstat(file.fileno()).st_size))
                file.seek(1)
                file.write(record)
            self._is_recorded = True

    def _renew(self) -> None:
        while True:
            with contextlib.suppress(queue.Empty):
                return self._stop.get(timeout=_RENEWAL_SECONDS)
            with contextlib.suppress(OSError):
                if self.was_taken_over():
                    return
                if not self._is_recorded:  # the disk was full
                    self._write_record()
                os.utime(self.path)

    def _close(self) -> None:
        with contextlib.suppress(KeyError):
            _open_locks.remove(self)
            os.close(self._descriptor)


_open_locks: set[Lock] = set()


def holder_of(path: Path) -> Holder | None:
    """Who holds the lock at `path`, if anyone does. It writes nothing and never waits."""
    try:
        descriptor = os.open(path, os.O_RDWR if os.access(path, os.W_OK) else os.O_RDONLY)
    except FileNotFoundError:
        return None
    try:
        if locked := _try_to_lock(descriptor):
            _unlock(descriptor)
    finally:
        os.close(descriptor)
    holder = recorded_holder(path)
    if locked is False:
        # If the recorded holder is dead, the file is locked only by another call of this function.
        return None if holder and holder.is_local and not _is_running(holder.pid) else holder or Holder()
    return holder if holder and _may_be_alive(holder, time.time(), is_native=bool(locked)) else None


def _may_be_alive(holder: Holder, now: float, *, is_native: bool) -> bool:
    """Whether a recorded holder counts as alive, given that the operating system knows of no lock."""
    if holder.is_local and (is_native or not _is_running(holder.pid)):
        return False
    return now - holder.renewed < LEASE_SECONDS


def recorded_holder(path: Path) -> Holder | None:
    """Who last took the lock at `path` and has not released it, whether alive or dead."""
    try:
        with open(path, "rb") as file:
            file.seek(1)
            host, process_space, pid = json.loads(file.read(_MAX_RECORD_BYTES))
            return Holder(str(host), str(process_space), int(pid), os.fstat(file.fileno()).st_mtime)
    except (FileNotFoundError, ValueError, TypeError):
        return None


@contextlib.contextmanager
def _claiming(path: Path) -> Iterator[float]:
    """Keep other hosts from writing the record during the block. Yields the time by the file system's own clock.

    Creating a file that must not exist is atomic even where locks do not work.
    """
    marker = path.with_name(f"{path.name}.claim")
    first_seen: dict[int, float] = {}  # by the marker's time stamp
    created = False
    with _unless_disk_is_full():
        while not created:
            try:
                os.close(os.open(marker, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
                created = True
            except FileExistsError:
                with contextlib.suppress(FileNotFoundError):
                    now = time.monotonic()
                    if now - first_seen.setdefault(marker.stat().st_mtime_ns, now) > _ABANDONED_CLAIM_SECONDS:
                        marker.unlink()  # its maker died within the block
                time.sleep(_POLL_SECONDS)
    try:
        yield marker.stat().st_mtime if created else time.time()
    finally:
        if created:
            marker.unlink(missing_ok=True)


@contextlib.contextmanager
def _unless_disk_is_full() -> Iterator[None]:
    """On a full disk the operating system's lock has to serve alone, or nothing could be deleted."""
    try:
        yield
    except OSError as error:
        if error.errno not in NO_SPACE:
            raise


def _try_to_lock(descriptor: int) -> bool | None:
    """Whether the operating system's lock was taken, or None if the file system has no locks."""
    import filelock

    try:
        return filelock.lock_descriptor(descriptor, blocking=False)
    except OSError as error:
        if error.errno not in _CANNOT_LOCK:
            raise
        return None


def _unlock(descriptor: int) -> None:
    import filelock

    filelock.unlock_descriptor(descriptor)


def _is_running(pid: int) -> bool:
    import psutil

    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.AccessDenied:
        return True
    except (psutil.NoSuchProcess, ValueError):
        return False


def _process_space() -> str:
    """On Linux, what identifies this boot of this kernel and this namespace of process ids."""
    try:
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return ""


def _close_in_child() -> None:
    """A child that kept a descriptor would keep the lock of a parent that has died."""
    for lock in list(_open_locks):
        lock._close()


system.at_fork(after_in_child=_close_in_child)
