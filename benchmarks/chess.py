"""`wholestep train nnue` on a large file: its speed against the bare step's, and its memory against a small file's.

Run it with `python -m benchmarks.chess`. It generates its positions in a temporary folder, and fails if a target is
missed. Every position has 32 pieces and the network has 256 hidden units, as in the bare step.
"""

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from benchmarks import catalog, figures
from benchmarks.contenders import Contender
from wholestep.data import chess

WORKLOAD = catalog.MAIN["nnue"]
RECORD_BYTES = 32
SMALL_FILE_BYTES = 64 << 20
BATCHES_PER_SUPERBATCH = 64  # as many positions as the stream shuffles at a time
LEAST_SHARE, MOST_GROWTH = 0.85, 1.1


def random_records(folder: Path, count: int = 32_768) -> bytes:
    """The 32 pieces on random squares."""
    random = np.random.default_rng(0)
    boards = random.permuted([list("rnbqkbnrRNBQKBNR" + "pP" * 8 + "1" * 32)] * count, axis=1).reshape(count, 8, 8)
    lines = (
        f"{'/'.join(map(''.join, board.tolist()))} w | {random.integers(-500, 500)} | {random.integers(3) / 2}\n"
        for board in boards
    )
    (text := folder / "positions.txt").write_text("".join(lines))
    return chess.load(text).read().tobytes()


def write(path: Path, records: bytes, size: int) -> Path:
    with open(path, "wb") as file:
        file.writelines(itertools.repeat(records, max(1, size // len(records))))
        os.fsync(file.fileno())  # or the kernel would write it out during the timing
    return path


def train(data: Path, *, hidden: int, batches: int, superbatches: int) -> tuple[float, int]:
    """Run the command, tracked and checkpointed. Returns seconds for a step, by our clock, and the most memory seen."""
    with tempfile.TemporaryDirectory(dir=data.parent) as folder:
        command = [sys.executable, "-m", "wholestep", "train", "nnue", "--data", data, "--device", "cpu"]
        command += ["--hidden", hidden, "--batches-per-superbatch", batches, "--superbatches", superbatches]
        command += ["--checkpoint-dir", Path(folder, "checkpoints")]
        environment = os.environ | {"WHOLESTEP_HOME": folder, "WHOLESTEP_THREADS": ""}
        moments, memory = [], 0
        with psutil.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True, env=environment) as process:
            for line in process.stdout:
                if line.startswith("superbatch"):
                    moments.append(time.perf_counter())
                    memory = max(memory, process.memory_info().rss)
        if process.returncode:
            sys.exit("`wholestep train nnue` failed.")
    return (moments[-1] - moments[0]) / (len(moments) - 1) / batches, memory


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chess", description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=4, help="the size of the large file (default: 4)")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=["speed", "memory"])
    options = parser.parse_args()
    lines = []  # each a description, and whether its target is met
    with tempfile.TemporaryDirectory(prefix="wholestep-benchmark-") as name:
        folder = Path(name)
        os.environ["WHOLESTEP_CACHE"] = name
        records = random_records(folder)
        large = write(folder / "large.bf", records, int(options.gigabytes * 2**30))
        if options.only != "memory":
            lines.append(_speed(large, options.rounds))
        if options.only != "speed":
            lines.append(_memory(large, write(folder / "small.bf", records, SMALL_FILE_BYTES)))
    for text, met in lines:
        print(f"{text}: {'met' if met else 'MISSED'}")
    sys.exit(not all(met for _, met in lines))


def _speed(data: Path, rounds: int) -> tuple[str, bool]:
    bare, whole = [], []
    with Contender("wholestep", data.parent) as contender:
        contender.ask("load", "nnue")
        for _ in range(rounds):
            bare.append(contender.ask("time", 2.0))
            whole.append(train(data, hidden=WORKLOAD.hidden, batches=BATCHES_PER_SUPERBATCH, superbatches=4)[0])
    bare_speed, speed = (WORKLOAD.batch_size / statistics.median(times) for times in (bare, whole))
    figures.record("The bare step", {"Positions a second": bare_speed})
    figures.record("The command", {"Positions a second": speed})
    text = f"positions/s: {speed:,.0f} for the command, {bare_speed:,.0f} for the bare step, {speed / bare_speed:.0%}"
    return f"{text} (target {LEAST_SHARE:.0%})", speed / bare_speed >= LEAST_SHARE


def _memory(large: Path, small: Path) -> tuple[str, bool]:
    """One pass over the whole of the large file, with a network so narrow that this is quick."""
    train(small, hidden=8, batches=1, superbatches=2)  # fills the cache, so that neither figure includes a compile
    batches = -(-large.stat().st_size // RECORD_BYTES // WORKLOAD.batch_size // 16)
    _, before = train(small, hidden=8, batches=16, superbatches=16)
    _, after = train(large, hidden=8, batches=batches, superbatches=16)
    for memory, path in ((before, small), (after, large)):
        figures.record(f"A file of {path.stat().st_size / 1e6:,.0f} MB", {"Resident memory, MB": memory / 1e6})
    sizes = [
        f"{memory / 1e6:.0f} MB on {path.stat().st_size / 1e6:,.0f} MB"
        for memory, path in ((before, small), (after, large))
    ]
    return f"resident memory: {', '.join(sizes)} (target: no growth)", after <= MOST_GROWTH * before


if __name__ == "__main__":
    main()
