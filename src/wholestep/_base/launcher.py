"""Ending an MPI job when one of its processes fails before it has joined.

MPICH's launcher takes no notice of a process that exits without having started MPI, whatever its status, and the
others wait for it for ever. It does end the job when a process dies by a signal.
"""

import atexit
import contextlib
import os
import sys

_PID = os.getpid()

INDEPENDENCE = "To run the processes as separate jobs, as in a sweep, set WHOLESTEP_INDEPENDENT=1."


def _end_job_after_an_exception() -> None:
    """For `atexit`: die by a signal if an uncaught exception, which Python has printed, is ending this process."""
    if hasattr(sys, "last_value") and not hasattr(sys, "ps1") and os.getpid() == _PID:
        import signal

        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)


def watch() -> None:
    """Call it early, since exit handlers that were registered before it will not run after an exception."""
    if os.environ.get("PMI_SIZE", "1") != "1":
        atexit.register(_end_job_after_an_exception)


def stop_watching() -> None:
    """From now on MPI itself can end the job."""
    atexit.unregister(_end_job_after_an_exception)
