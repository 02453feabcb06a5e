"""The settings that come from the environment. No other module reads a WHOLESTEP_ variable."""

import functools
import operator
import os
from pathlib import Path

from wholestep._base.cores import usable_cores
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

    It is the last `set_num_threads`, else WHOLESTEP_THREADS, else OMP_NUM_THREADS, else the physical cores that this
    process may use by its affinity mask, its cgroups and SLURM_CPUS_PER_TASK.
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
    """The count in WHOLESTEP_THREADS, or else in OMP_NUM_THREADS, if one is set."""
    if text := os.environ.get("WHOLESTEP_THREADS", "").strip():
        return _thread_count(int(text) if text.isdecimal() else text, "WHOLESTEP_THREADS")
    # That variable is other libraries' too, so a value that means nothing here is ignored. It may list nested levels.
    text = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return (min(int(text), _MAX_THREADS) or None) if text.isdecimal() else None


def _thread_count(value: object, source: str) -> int:
    count = operator.index(value) if hasattr(value, "__index__") and not isinstance(value, bool) else 0
    if not 1 <= count <= _MAX_THREADS:
        raise ArgumentError(f"{source} needs a whole number of threads from 1 to {_MAX_THREADS}, got {value!r}.")
    return count
