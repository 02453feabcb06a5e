"""Timing each kernel, in a build of the program that reads the clock around it."""

import ctypes
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from wholestep._backends.cpu.build import Build
from wholestep._backends.cpu.executable import CpuExecutable
from wholestep._backends.cpu.steps import Stage
from wholestep._backends.interface import KernelProfile, Storage
from wholestep._base import memory
from wholestep._compiler.plan import Kernel, Repeat, Step, all_steps
from wholestep._compiler.text import kernel_name
from wholestep._graph.core import Graph


def profile(
    build: Build, graph: Graph, donated: Mapping[int, int], inputs: tuple[Storage, ...], repeats: int
) -> list[KernelProfile]:
    executable = CpuExecutable(build.image(), graph, donated, build.sites, "times")
    timers = build.module.timers
    times = np.ctypeslib.as_array((ctypes.c_int64 * (len(timers) + 1)).from_address(executable.library["times"]))
    own = tuple(memory.copy(np.asarray(x)) if position in donated.values() else x for position, x in enumerate(inputs))
    runs = []
    for _ in range(1 + max(repeats, 1)):
        times[:] = 0
        executable.run(own)
        runs.append(times[:-1] / 1e9)
    # The first run only brings the memory in.
    return list(
        _profiles(build.plan.steps, dict(zip(timers, np.median(runs[1:], axis=0).tolist(), strict=True)), 1, 1.0)
    )


def _profiles(
    steps: Sequence[Step], seconds: Mapping[Step, float], iterations: int, scale: float
) -> Iterator[KernelProfile]:
    for step in steps:
        if isinstance(step, Kernel):
            yield KernelProfile(
                kernel_name(step), seconds[step] * scale, step.flops * iterations, step.bytes * iterations, step.origins
            )
        elif isinstance(step, Stage):
            # Its kernels overlap on different threads, so each is given its share of the stage's own time.
            busy = sum(seconds[kernel] for kernel in all_steps(step.body) if isinstance(kernel, Kernel))
            yield from _profiles(step.body, seconds, iterations * step.count, seconds[step] / busy if busy else 0.0)
        else:
            for body in step.bodies:
                yield from _profiles(body, seconds, iterations * (step.count if isinstance(step, Repeat) else 1), scale)
