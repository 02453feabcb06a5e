"""The settings that come from the environment. No other module reads a WHOLESTEP_ variable."""

import functools
import math
import operator
import os
from pathlib import Path

from wholestep._base.errors import ArgumentError

_MAX_THREADS = 1024
_threads: int | None = None


def cache_dir() -> Path:
    """Where compiled code and downloads are kept: WHOLESTEP_CACHE, else the platform's cache folder."""
    if chosen := os.environ.get("WHOLESTEP_CACHE"):
        return Path(chosen).expanduser()
    import platformdirs

    return platformdirs.user_cache_path("wholestep")


def home_dir() -> Path:
    """Where tracked runs are kept: WHOLESTEP_HOME, else the platform's data folder."""
    if chosen := os.environ.get("WHOLESTEP_HOME"):
        return Path(chosen).expanduser()
    import platformdirs

    return platformdirs.user_data_path("wholestep")


def default_device() -> str:
    """The device for a compiled function that names none and has no argument on one."""
    return os.environ.get("WHOLESTEP_DEVICE") or "cpu"


def is_independent() -> bool:
    """Whether WHOLESTEP_INDEPENDENT makes each process that an MPI launcher starts a job of its own."""
    text = os.environ.get("WHOLESTEP_INDEPENDENT", "")
    if (word := text.strip().lower()) not in ("", "0", "1", "false", "true"):
        raise ArgumentError(f"WHOLESTEP_INDEPENDENT is 1 for separate jobs or 0 for one shared job, got {text!r}.")
    return word in ("1", "true")


# WHOLESTEP_DEVICE as it is stored, which is all that a compiled call needs to see that it has not changed. Asking
# `os.environ` for a variable that is not set takes over a microsecond, which is a tenth of a small training step.
stored_device = functools.partial(vars(os.environ)["_data"].get, os.environ.encodekey("WHOLESTEP_DEVICE"))


def get_num_threads() -> int:
    """The number of threads that compiled CPU code uses.

    It is the last `set_num_threads`, else WHOLESTEP_THREADS, else the cores that this process may use.
    """
    global _threads
    if _threads is None:
        _threads = threads_from_environment() or usable_cores()
    return _threads


def set_num_threads(count: int) -> None:
    """Run compiled CPU code on `count` threads from now on. Nothing recompiles, and no result changes."""
    global _threads
    _threads = _thread_count(count, "set_num_threads")


def threads_from_environment() -> int | None:
    """The count in WHOLESTEP_THREADS, if it is set."""
    text = os.environ.get("WHOLESTEP_THREADS", "").strip()
    return _thread_count(int(text) if text.isdecimal() else text, "WHOLESTEP_THREADS") if text else None


def usable_cores() -> int:
    """The cores that this process may use, by its affinity mask and its cgroup's quota."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    return max(1, min([cores, *_cgroup_quotas(Path("/sys/fs/cgroup"), Path("/proc/self/cgroup"))]))


def _thread_count(value: object, source: str) -> int:
    count = operator.index(value) if hasattr(value, "__index__") and not isinstance(value, bool) else 0
    if not 1 <= count <= _MAX_THREADS:
        raise ArgumentError(f"{source} needs a whole number of threads from 1 to {_MAX_THREADS}, got {value!r}.")
    return count


def _cgroup_quotas(root: Path, membership: Path) -> list[int]:
    """Every quota, in cores, on this process's cgroup and its ancestors (version 2), or on the root (version 1)."""
    own = next((word[3:] for word in _words(membership) if word.startswith("0::")), "/")
    limits = [_words(root / folder.relative_to("/") / "cpu.max") for folder in (Path(own), *Path(own).parents)]
    limits.append(_words(root / "cpu/cpu.cfs_quota_us") + _words(root / "cpu/cpu.cfs_period_us"))
    return [
        math.ceil(int(limit[0]) / int(limit[1]))
        for limit in limits
        if len(limit) == 2 and all(word.isdecimal() for word in limit)
    ]


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
