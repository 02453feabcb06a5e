"""What the cost model expects of more cores than this machine has: `python -m benchmarks.cores [NAME...]`.

It times nothing. A *join* is a point where the caller waits for the other threads. The bound is the step's estimated
cycles on one thread over those on many, if tasks are shared evenly and a join costs `JOIN_CYCLES` for each doubling of
the threads. It leaves out memory bandwidth, so a real machine will not reach it.
"""

import math
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from benchmarks import catalog, figures, workloads
from wholestep._backends.cpu.build import Build
from wholestep._backends.cpu.grouping import step_cycles
from wholestep._backends.cpu.processor import host
from wholestep._backends.cpu.steps import Group, Stage
from wholestep._compiler.plan import Kernel, Repeat, Step
from wholestep._transforms.inspection.calls import traced_call

THREADS = (8, 16, 64)
# A cache line goes to another core and back twice: once to post the job, and once to count the worker out.
JOIN_CYCLES = 600


class Region(NamedTuple):
    """What runs between two joins, and how many times."""

    parts: list[tuple[float, int]]  # the cycles and the tasks of each kernel or stage
    count: int

    @property
    def forks(self) -> bool:
        return len(self.parts) > 1 or self.parts[0][1] > 1

    def cycles(self, threads: int) -> float:
        total = sum(cycles for cycles, _ in self.parts)
        longest = max(cycles * math.ceil(tasks / threads) / tasks for cycles, tasks in self.parts)
        return self.count * (max(total / threads, longest) + self.forks * JOIN_CYCLES * math.log2(threads))


def regions(build: Build, steps: Sequence[Step], count: int = 1) -> Iterator[Region]:
    for step in steps:
        if isinstance(step, Kernel | Stage | Group):
            members = step.body if isinstance(step, Group) else [step]
            tasks = [x.chunks if isinstance(x, Stage) else build.module.code[x].tasks for x in members]
            yield Region([(step_cycles(x, host()), n) for x, n in zip(members, tasks, strict=True)], count)
        else:
            for body in step.bodies:
                yield from regions(build, body, count * (step.count if isinstance(step, Repeat) else 1))


def plan_of(name: str) -> Build:
    if name in catalog.REAL:
        from benchmarks import real_models

        advance = real_models.prepare(name, jit=True)
        advance()
        call = traced_call("cores", advance.func, advance.args, {})
    else:
        step, state, batch = workloads.build(name)
        call = traced_call("cores", step, (state, *batch), {})
    return Build(call.graph, call.donated, host())


def main() -> None:
    print(
        f"| Workload | Parallel kernels and stages | Joins | {' | '.join(f'Bound on {n} threads' for n in THREADS)} |"
    )
    print(f"|---{'|---:' * (2 + len(THREADS))}|")
    for name in sys.argv[1:] or [*catalog.MAIN, "lstm", *catalog.REAL]:
        build = plan_of(name)
        found = list(regions(build, build.plan.steps))
        parallel = sum(region.count * (tasks > 1) for region in found for _, tasks in region.parts)
        joins = sum(region.count * region.forks for region in found)
        alone, *shared = (sum(region.cycles(threads) for region in found) for threads in (1, *THREADS))
        bounds = {f"Bound on {n} threads": alone / x for n, x in zip(THREADS, shared, strict=True)}
        figures.record(f"`{name}`", {"Parallel kernels and stages": parallel, "Joins": joins} | bounds)
        print(f"| `{name}` | {parallel} | {joins} | {' | '.join(f'{alone / x:.1f}' for x in shared)} |", flush=True)


if __name__ == "__main__":
    main()
