"""`wholestep train cnn` as two MPI ranks of one thread each, against one process.

Run it with `python -m benchmarks.ranks` on an idle machine with two cores or more. It needs mpi4py and mpiexec. Step
times are those that each run records, so compiling and evaluating are left out. It fails if the losses differ.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import figures
from wholestep import track

CHECKED_STEPS = 10


def train(launcher: list[str], threads: int, options: list[str]) -> tuple[float, np.ndarray]:
    """The median milliseconds for a step, and the first losses."""
    command = [*launcher, sys.executable, "-m", "wholestep", "train", "cnn", "--device", "cpu", *options]
    subprocess.run(
        command, env={**os.environ, "WHOLESTEP_THREADS": str(threads)}, stdout=subprocess.DEVNULL, check=True
    )
    run = track.get_run("latest")
    return float(np.median(run.history("perf/step_ms").values)), run.history("train/loss").values[:CHECKED_STEPS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--epochs", default="3", help="of the sample's 10,000 images")
    parser.add_argument("--batch-size", default="128")
    options = parser.parse_args()
    search = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    if (mpiexec := shutil.which("mpiexec", path=search)) is None:
        sys.exit("There is no mpiexec. Install one with `pip install mpi4py mpich`.")
    cases = {
        "one rank, one thread": ([], 1),
        "two ranks, one thread each": ([mpiexec, "-n", "2"], 1),
        "one rank, two threads": ([], 2),
    }
    flags = ["--epochs", options.epochs, "--batch-size", options.batch_size]
    with tempfile.TemporaryDirectory() as home:
        os.environ["WHOLESTEP_HOME"] = home
        rounds = [[train(*case, flags) for case in cases.values()] for _ in range(options.rounds)]
    times = [statistics.median(ms for ms, _ in column) for column in zip(*rounds, strict=True)]
    gaps = [np.abs(losses / rounds[0][0][1] - 1).max() for _, losses in rounds[0]]
    print(
        f"{f'cnn, batch {options.batch_size}':30}{'ms a step':>10}{'speed':>8}   largest gap in {CHECKED_STEPS} losses"
    )
    for name, ms, gap in zip(cases, times, gaps, strict=True):
        print(f"{name:30}{ms:10.2f}{times[0] / ms:8.2f}   {gap:.1e}")
        figures.record(name.capitalize(), {"Step, ms": ms, "Largest relative gap in the losses": f"{gap:.0e}"})
    sys.exit(bool(max(gaps) > 1e-4))


if __name__ == "__main__":
    main()
