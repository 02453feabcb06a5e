"""Starting ranks on this machine."""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parents[2]


@contextlib.contextmanager
def launched(ranks, *command, **variables):
    """The launcher's process, with both outputs in one pipe. Nothing that it starts outlives the block."""
    launcher = shutil.which("mpiexec", path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))
    if launcher is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("there is no mpiexec")
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        "WHOLESTEP_THREADS": "",
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
        **variables,
    }
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with psutil.Popen([launcher, "-n", str(ranks), *map(str, command)], env=environment, **pipes) as job:
        try:
            yield job
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                for process in [*job.children(recursive=True), job]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()


def run(ranks, *command, **variables):
    """The exit status and the output of a job. One that hangs fails the test."""
    with launched(ranks, *command, **variables) as job:
        output, _ = job.communicate(timeout=600)
    return job.returncode, output
