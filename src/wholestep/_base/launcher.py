"""What an MPI launcher has said about this process, and ending the job when one process fails.

MPICH's launcher takes no notice of a process that exits without having started MPI, whatever its status, and the
others wait for it for ever. It does end the job when a process dies by a signal.
"""

import atexit
import contextlib
import os
import sys
import time
from collections.abc import Callable
from types import TracebackType

INDEPENDENCE = "To run the processes as separate jobs, as in a sweep, set WHOLESTEP_INDEPENDENT=1."
# A rank gives lower ranks this long to report an error that it has met too.
SECONDS_TO_REPORT = 2.0
# The name that a process publishes if it exits with MPI started, but without having joined the trainer's job.
DEPARTURE = f"wholestep-departure-{os.environ.get('PMIX_NAMESPACE', '')}"

# Not SLURM_PROCID: the tasks of a plain `srun` are often separate jobs of a sweep.
_RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK")
_SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
_PID = os.getpid()

_was_reported: Callable[[str], bool] | None = None  # set on joining


def _is_launched() -> bool:
    if not any(name in os.environ for name in (*_RANK_VARIABLES, *_SIZE_VARIABLES)):
        return False
    from wholestep._base import settings

    return not settings.is_independent()


def rank() -> int:
    """This process's rank by the launcher's variables."""
    numbers = (os.environ.get(name, "") for name in _RANK_VARIABLES)
    return next((int(number) for number in numbers if number.isdecimal()), 0) if _is_launched() else 0


def size() -> int | None:
    """The number of ranks by the launcher's variables. None means that a launcher is there, but does not say."""
    if not _is_launched():
        return 1
    for name in _SIZE_VARIABLES:
        if (number := os.environ.get(name, "")).isdecimal():
            return int(number)
    if "PMIX_RANK" not in os.environ:
        return 1
    return int(number) if (number := os.environ.get("SLURM_STEP_NUM_TASKS", "")).isdecimal() else None


def has_joined() -> bool:
    """Whether this process has become a rank of a data-parallel job."""
    return _was_reported is not None


def was_reported(message: str) -> bool:
    """Whether a lower rank of this job prints the same error, with which this process is about to exit."""
    return _was_reported is not None and os.getpid() == _PID and _was_reported(message)


def watch() -> None:
    """Call it early, since exit handlers that were registered before it will not run after an exception."""
    if size() == 1:
        return
    usual_hook = sys.excepthook

    def print_once(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        if not has_joined() and _ends_the_job() and rank() > 0:
            time.sleep(SECONDS_TO_REPORT)  # if rank 0 has failed too, it ends the job in this time
        if not was_reported(f"{kind.__name__}: {error}"):
            usual_hook(kind, error, traceback)

    sys.excepthook = print_once
    atexit.register(_leave_without_joining)


def joined(referee: Callable[[str], bool]) -> None:
    """From now on MPI itself can end the job, and `referee` answers `was_reported`."""
    global _was_reported
    _was_reported = referee
    atexit.unregister(_leave_without_joining)


def _ends_the_job() -> bool:
    """Whether this process must end the job itself after an uncaught exception."""
    return "PMI_SIZE" in os.environ and not hasattr(sys, "ps1") and os.getpid() == _PID


def _leave_without_joining() -> None:
    if hasattr(sys, "last_value") and _ends_the_job():
        import signal

        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi and os.getpid() == _PID and mpi.Is_initialized() and not mpi.Is_finalized():
        # A message could be taken by the script's own receives. A published name disturbs nobody.
        with contextlib.suppress(mpi.Exception):
            mpi.Publish_name(DEPARTURE, str(mpi.COMM_WORLD.rank))
