"""The long form of the fuzzer. It prints a small program for each fault, and goes on."""

import argparse
import collections
import os
import sys
import time

from tests.fuzz.check import minimise, report
from tests.fuzz.generate import for_each_program
from tests.fuzz.reference import ULPS
from tests.fuzz.worker import Worker


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--graphs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--scale", choices=["small", "odd", "large", "special"], help="only programs of this kind")
    parser.add_argument("--ulps", type=float, default=ULPS, help="the error allowed to each operation")
    parser.add_argument("--minimise", type=int, default=5, help="how many faults of each kind to cut down")
    options = parser.parse_args()
    os.environ["WHOLESTEP_CACHE"] = os.devnull  # nothing here will be compiled again
    worker, started = Worker(options.device, options.ulps), time.monotonic()
    reached, faults = collections.Counter(), collections.Counter()

    def summary():
        counts = ", ".join(f"{name} {count}" for name, count in reached.most_common())
        print(f"# {time.monotonic() - started:.0f} s: {counts}; faults: {dict(faults) or 'none'}", flush=True)

    def visit(program):
        outcome = worker(program)
        reached.update(["graphs", *outcome.features])
        if outcome.kind:
            faults[outcome.kind] += 1
            if faults[outcome.kind] <= options.minimise and outcome.kind != "hang":
                program, outcome = minimise(program, outcome, worker)
            print(f"# ---- graph {reached['graphs']}\n{report(program, outcome, options.device)}", flush=True)
        if reached["graphs"] % 500 == 0 and reached["graphs"] < options.graphs:
            summary()

    try:
        for_each_program(visit, options.graphs, options.seed, *([[options.scale]] if options.scale else []))
    finally:
        worker.stop()
    summary()
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
