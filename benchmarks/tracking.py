"""What tracking costs: a call to `log`, `wholestep runs` over many runs, and `wholestep watch` on a long one.

Run it with `python -m benchmarks.tracking`. It works in a temporary folder, and fails if a target is missed.
"""

import argparse
import fcntl
import os
import pty
import select
import shutil
import statistics
import struct
import subprocess
import sys
import tempfile
import termios
import time
from collections.abc import Callable

import numpy as np

from benchmarks import figures
from wholestep import track
from wholestep.track import _store

COMMAND = [sys.executable, "-m", "wholestep"]
LOG_CALLS = 100_000


def log_cost() -> tuple[float, float]:
    """Seconds for one call with four values, on the clock and of CPU. Both include the writer thread's share."""
    with track.start("benchmark") as run:
        wall, cpu = time.perf_counter(), time.process_time()
        for step in range(LOG_CALLS):
            run.log({"train/loss": 1 / (step + 1), "train/accuracy": 0.5, "lr": 1e-3, "epoch": step // 500}, step=step)
        run.flush()
        return (time.perf_counter() - wall) / LOG_CALLS, (time.process_time() - cpu) / LOG_CALLS


def make_runs(count: int) -> None:
    """One run with as many keys and parameters as a recipe has, and copies of it."""
    params = {f"option_{number}": number / 7 for number in range(20)}
    with track.start("benchmark", params=params, tags=["a", "b"], monitor=0.05) as run:
        for step in range(1000):
            run.log(dict.fromkeys(["train/loss", "train/loss_avg", "val/accuracy", "perf/step_ms", "epoch"], step))
        time.sleep(0.2)
    for _ in range(count - 1):
        shutil.copytree(run.dir, run.dir.with_name(_store.new_id()))


def make_long_run(points: int) -> None:
    noise = np.random.default_rng(0).lognormal(0, 0.3, points)
    with track.start("benchmark") as run:
        for step, loss in enumerate((noise / np.sqrt(np.arange(points) + 1)).tolist()):
            run.log({"train/loss": loss}, step=step)


def list_runs(count: int) -> tuple[float, float]:
    wall, cpu = time.perf_counter(), _children_cpu()
    table = subprocess.run([*COMMAND, "runs"], capture_output=True, text=True, check=True).stdout
    if table.count("finished") != count:
        raise RuntimeError(f"`runs` did not list {count} runs:\n{table[:1000]}")
    return time.perf_counter() - wall, _children_cpu() - cpu


def open_watch() -> tuple[float, float]:
    """Seconds from launch until a curve reaches an 80 x 24 terminal, on the clock and of CPU."""
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("HHHH", 24, 80, 0, 0))
    wall, cpu = time.perf_counter(), _children_cpu()
    with subprocess.Popen([*COMMAND, "watch"], stdin=terminal, stdout=terminal, stderr=terminal) as process:
        try:
            seen = b""
            while not any("\u2801" <= letter <= "\u28ff" for letter in seen.decode(errors="ignore")):  # braille dots
                if not select.select([screen], [], [], 60)[0]:
                    raise RuntimeError(f"`watch` drew no curve:\n{seen[-1000:]!r}")
                seen += os.read(screen, 1 << 16)
            opened = time.perf_counter() - wall
        finally:
            process.kill()
            os.close(screen)
            os.close(terminal)
    return opened, _children_cpu() - cpu


def _children_cpu() -> float:
    times = os.times()
    return times.children_user + times.children_system


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--points", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    # Each case: its name, what to store first, what to time, and the target in seconds.
    cases: list[tuple[str, Callable[[], None], Callable[[], tuple[float, float]], float]] = [
        ("log, four values", lambda: None, log_cost, 10e-6),
        (f"runs, {options.runs:,} runs", lambda: make_runs(options.runs), lambda: list_runs(options.runs), 2.0),
        (f"watch, {options.points:,} points", lambda: make_long_run(options.points), open_watch, 2.0),
    ]
    print(f"{f'median of {options.repeats}':28}{'clock':>10}{'CPU':>10}{'target':>10}")
    missed = False
    for name, prepare, measure, target in cases:
        with tempfile.TemporaryDirectory() as home:
            os.environ["WHOLESTEP_HOME"] = home
            prepare()
            wall, cpu = map(statistics.median, zip(*(measure() for _ in range(options.repeats)), strict=True))
        scale, unit = (1e6, "µs") if target < 1e-3 else (1, "s ")
        figures.record(name, {"Time": f"{wall * scale:.2f} {unit.strip()}"})
        cells = "".join(f"{seconds * scale:7.2f} {unit}" for seconds in (wall, cpu, target))
        print(f"{name:28}{cells}  {'met' if wall < target else 'MISSED'}", flush=True)
        missed |= wall >= target
    sys.exit(missed)


if __name__ == "__main__":
    main()
