"""A process that watches over a rank while it starts MPI, and ends the job if another rank has exited without doing so.

MPICH's launcher would let the rank wait for ever. A thread cannot watch, since mpi4py holds the interpreter's lock.
This file is also that process's script, and so it imports nothing of wholestep.
"""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Iterator

_PROXY = "hydra_pmi_proxy"  # the parent of a host's ranks
_POLL_SECONDS = 0.5


@contextlib.contextmanager
def watched(message: str) -> Iterator[None]:
    """If a rank of this host is gone while the block runs, print `message` and end this process by a signal."""
    if not (local_ranks := os.environ.get("MPI_LOCALNRANKS", "")).isdecimal() or int(local_ranks) < 2:
        yield
        return
    command = [sys.executable, __file__, local_ranks, message]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL) as sentinel:
        try:
            yield
        finally:
            sentinel.kill()


def _watch(local_ranks: int, message: str) -> None:
    time.sleep(_POLL_SECONDS)  # most jobs have started by then
    import psutil

    with contextlib.suppress(psutil.Error, StopIteration):
        rank, *_ = ancestors = psutil.Process().parents()
        proxy = next(process for process in ancestors if process.name() == _PROXY)
        while rank.is_running():
            living = [process for process in proxy.children() if process.status() != psutil.STATUS_ZOMBIE]
            # Only the sentinel of the first rank that is left acts, so the message is printed once.
            if len(living) < local_ranks and min(living, key=lambda process: process.pid, default=None) in ancestors:
                print(message, file=sys.stderr, flush=True)
                rank.kill()
                return
            time.sleep(_POLL_SECONDS)


if __name__ == "__main__":
    _watch(int(sys.argv[1]), sys.argv[2])
