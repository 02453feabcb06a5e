"""Prove a GPU in under eight minutes: run the device tests, train the CNN, and time the workloads.

On an NVIDIA GPU the timings are beside PyTorch (eager, and compiled with CUDA graphs) and JAX, all in full float32.
It needs: pip install -e ".[dev,peers,cuda]" "jax[cuda13]". The report is Markdown. The exit status is 1 if a part
fails or runs out of time. A missed aim is marked in the table.
"""

import argparse
import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import catalog, machine, report, sections
from benchmarks.contenders import CONTENDERS
from wholestep._base.cores import usable_cores

AIMED_AT, TIMES_EAGER = ("cnn", "mlp", "tiny"), 3
LEAST_ACCURACY = 90  # in percent, on the packaged sample of MNIST
TOTAL_SECONDS, TEST_SECONDS, TRAINING_SECONDS = 465, 180, 60
PARTS = ("tests", "training", "steps")

_ROOT = Path(__file__).parent.parent
_PEERS = {
    "torch": "import torch; torch.zeros(1, device={device!r})",
    "jax": "import jax; jax.devices('cuda')",
}


class Outcome(NamedTuple):
    passed: bool
    text: str


def python(arguments: Sequence[str], seconds: float, **variables: str) -> Outcome:
    """Run Python in a process of its own. This one never opens the GPU, so it holds none of its memory."""
    with subprocess.Popen(
        [sys.executable, *arguments],
        cwd=_ROOT,
        env=os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            return Outcome(False, f"It was stopped after {seconds:g} s.")
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)  # pytest's workers too
    return Outcome(process.returncode == 0, output.strip())


def find_gpu(wanted: str) -> tuple[str, str]:
    """The name and description of the GPU. Exits, with the reasons, if there is none."""
    listing = subprocess.check_output([sys.executable, "-m", "wholestep", "devices", "--format", "json"], text=True)
    gpus = [row for row in json.loads(listing) if row["device"] not in ("cpu", "interpreter", "auto")]
    named = [row for row in gpus if wanted in ("auto", row["device"], row["device"].removesuffix(":0"))]
    for row in named:
        if row["available"] and not (wanted == "auto" and "software" in row["details"]):
            return row["device"], row["details"]
    reasons = "".join(f"\n  {row['device']}: {row['details']}" for row in named or gpus)
    sys.exit(f"There is no GPU to measure{'' if wanted == 'auto' else f' by the name {wanted}'}.{reasons}")


def run_tests(device: str) -> Outcome:
    # "gpu" selects all of tests/gpu, and those of the table's tests whose `device` is webgpu.
    chosen = ["tests/cuda"] if device.startswith("cuda") else ["tests/gpu", "tests/operations", "-k", "gpu"]
    command = ["-m", "pytest", *chosen, "-q", "-n", str(min(usable_cores(), 6)), "-m", "slow or not slow"]
    passed, output = python(command, TEST_SECONDS, WHOLESTEP_TEST_CUDA=device if device.startswith("cuda") else "")
    return Outcome(passed, output.splitlines()[-1] if passed else output)


def run_training(device: str) -> Outcome:
    passed, output = python(["-m", "wholestep", "train", "cnn", "--device", device, "--no-track"], TRAINING_SECONDS)
    found = re.search(r"Test accuracy ([\d.]+)%.*", output)
    if passed and found and float(found[1]) >= LEAST_ACCURACY:
        return Outcome(True, found[0])
    return Outcome(False, f"{output}\nIt should have reached {LEAST_ACCURACY}%.")


def run_steps(device: str, workloads: Sequence[str], seconds: float) -> tuple[dict[str, sections.Row], list[str]]:
    """A row for each workload, and the peers that cannot use the GPU."""
    end, rows = time.monotonic() + seconds, {name: {"failure": "No time was left."} for name in workloads}
    usable = {"wholestep"}
    if device.startswith("cuda"):
        usable |= {peer for peer, code in _PEERS.items() if python(["-c", code.format(device=device)], 30).passed}
    names = [name for name in CONTENDERS if name.partition(".")[0] in usable]
    with tempfile.TemporaryDirectory(prefix="wholestep-benchmark-") as cache:
        plan = sections.Plan(workloads, names, rounds=3, seconds=0.4, device=device, cache=Path(cache))
        with contextlib.closing(sections.steps(plan)) as measured, _stopping_at(end):
            for name, row in measured:
                rows[name] = row
                print(f"timed {name}", file=sys.stderr)
    return rows, [name for name in CONTENDERS if name not in names]


class _OutOfTime(Exception):
    pass


@contextlib.contextmanager
def _stopping_at(end: float) -> Iterator[None]:
    def ring(*_: object) -> None:
        raise _OutOfTime

    before = signal.signal(signal.SIGALRM, ring)
    with contextlib.suppress(_OutOfTime):
        try:
            signal.setitimer(signal.ITIMER_REAL, max(end - time.monotonic(), 1e-3))
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, before)


def aim(name: str, times: dict[str, float]) -> str:
    if name not in AIMED_AT or len(times) == 1:
        return ""
    own, peers = times["wholestep"], [seconds for label, seconds in times.items() if label != "wholestep"]
    if own >= min(peers) or TIMES_EAGER * own > times.get("torch", float("inf")):
        return "**missed**"
    return "met" if len(times) == len(CONTENDERS) else "a peer is missing"


def table(rows: dict[str, sections.Row]) -> str:
    header = ["Workload", *(report.TITLES.get(name, name) for name in CONTENDERS)]
    header += ["Times PyTorch eager", "Times the fastest peer", "Aim"]
    lines = [header, ["---", *["---:"] * (len(header) - 1)]]
    for name, row in rows.items():
        if "failure" in row:
            lines.append([f"`{name}`", "**failed**", *[""] * (len(header) - 2)])
            continue
        times, best = report.medians(row), report.speedup(row)
        cells = [f"{1e3 * times[label]:#.3g}" if label in times else "" for label in CONTENDERS]
        eager = f"{times['torch'] / times['wholestep']:.2f}" if "torch" in times else ""
        lines.append([f"`{name}`", *cells, eager, f"{best[0]:.2f}" if best else "", aim(name, times)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main() -> None:
    began = time.monotonic()
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--device", type=str.lower, default="auto", help="cuda, cuda:N, metal or vulkan")
    parser.add_argument("-p", "--parts", nargs="+", default=PARTS, choices=PARTS)
    parser.add_argument("-w", "--workloads", nargs="+", default=list(catalog.MAIN), choices=list(catalog.MAIN))
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the results")
    options = parser.parse_args()
    device, description = find_gpu(options.device)
    results: dict[str, Any] = {"format": 1, "machine": machine.describe(device), "gpu": description}
    versions = ", ".join(f"{name} {version}" for name, version in results["machine"]["versions"].items())
    print(f"Device `{device}` ({description}) on {report.hardware(results)}; {versions}.", flush=True)

    failed = False
    for part, run in (("tests", run_tests), ("training", run_training)):
        if part in options.parts:
            passed, text = results[part] = run(device)
            failed |= not passed
            print(f"\n### {part.title()}: {'passed' if passed else 'FAILED'}\n\n```\n{text}\n```", flush=True)
    if "steps" in options.parts:
        rows, absent = run_steps(device, options.workloads, TOTAL_SECONDS - (time.monotonic() - began))
        results["steps"] = rows
        print(f"\n### Step time, ms\n\n{table(rows)}")
        if absent:
            print(f"\nNot timed, for want of a build that can use this GPU: {', '.join(absent)}.")
        for name, row in rows.items():
            if "failure" in row:
                failed = True
                print(f"\n`{name}`: {row['failure']}")
    if options.json:
        options.json.write_text(json.dumps(results, indent=1) + "\n")
    print(f"\nIt took {time.monotonic() - began:.0f} s.")
    sys.exit(failed)


if __name__ == "__main__":
    main()
