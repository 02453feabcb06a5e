"""Locks that a forked child can use.

A child has only the thread that forked, so whatever another thread held at that moment would stay held for ever.
Every lock of the package therefore comes from `new_lock`, and is freed in the child. Two kinds of work cannot be left
half done, so a fork waits for them instead: a call into a native library that has locks of its own, and an import.
"""

import _imp
import contextlib
import functools
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any, Literal, overload

from wholestep._base.system import at_fork

_POLL_SECONDS = 0.001
# An import could itself be waiting for the thread that forks, so the wait for it has an end.
_MAX_IMPORT_WAIT_SECONDS = 30.0

_locks: weakref.WeakSet[Any] = weakref.WeakSet()
_awaited: list[Any] = []
_held_for_fork: list[Any] = []


@overload
def new_lock() -> "threading.RLock": ...
@overload
def new_lock(*, reentrant: Literal[False]) -> "threading.Lock": ...
def new_lock(*, reentrant: bool = True) -> Any:
    """A lock that is free in a forked child, unless it is reentrant and the thread that forked holds it.

    The child sees the guarded state as the other thread left it, so publish each change with one assignment.
    """
    lock = threading.RLock() if reentrant else threading.Lock()
    _locks.add(lock)
    return lock


@contextlib.contextmanager
def released(lock: "threading.RLock") -> Iterator[None]:
    """Let go of a lock that this thread holds, for the length of the block."""
    try:
        lock.release()
        yield
    finally:
        lock.acquire()


def delay_forks(lock: Any) -> None:
    """Make every fork wait until no other thread holds `lock`, which is reentrant."""
    _awaited.append(lock)


def watch() -> None:
    """Call it once, before any lazy import can begin."""
    at_fork(before=_before_fork, after_in_parent=_release, after_in_child=_after_fork_in_child)


def _before_fork() -> None:
    """Return holding the awaited locks, and Python's import lock, without which no thread can begin an import."""
    deadline = time.monotonic() + _MAX_IMPORT_WAIT_SECONDS
    while True:
        _imp.acquire_lock()
        # Their holders may need the import lock, so this thread must not block on them.
        _held_for_fork.extend(lock for lock in _awaited if lock.acquire(blocking=False))
        if len(_held_for_fork) == len(_awaited) and (time.monotonic() > deadline or not _others_are_importing()):
            return
        _release()
        time.sleep(_POLL_SECONDS)


def _release() -> None:
    while _held_for_fork:
        _held_for_fork.pop().release()
    _imp.release_lock()


def _after_fork_in_child() -> None:
    for lock in [*_locks, *_cached_property_locks()]:
        if lock.acquire(blocking=False):
            lock.release()
        else:
            lock._at_fork_reinit()
    _release()


def _others_are_importing() -> bool:
    return any(
        _is_importing(frame) for thread, frame in sys._current_frames().items() if thread != threading.get_ident()
    )


def _is_importing(frame: FrameType | None) -> bool:
    """Whether a stack is importing one of our modules, or importing anything on behalf of our code.

    Other imports are not waited for, since a whole training script may run inside one.
    """
    inside_import = False
    while frame is not None:
        module = frame.f_globals.get("__name__")
        if frame.f_code.co_name == "_find_and_load":
            inside_import, module = True, frame.f_locals.get("name")
        if inside_import and _is_ours(module):
            return True
        frame = frame.f_back
    return False


def _cached_property_locks() -> list[Any]:
    """Before Python 3.12, each `functools.cached_property` has one lock, which all instances of the class share."""
    if sys.version_info >= (3, 12):
        return []
    modules = [module for name, module in list(sys.modules.items()) if module and _is_ours(name)]
    classes = {value for module in modules for value in vars(module).values() if issubclass(type(value), type)}
    members = (member for kind in classes for member in vars(kind).values())
    return [vars(member)["lock"] for member in members if type(member) is functools.cached_property]


def _is_ours(module: object) -> bool:
    return isinstance(module, str) and module.partition(".")[0] == "wholestep"
