"""From the time of each launch to a profile of a program's kernels."""

import collections
from collections.abc import Callable
from typing import TypeAlias

from wholestep._backends.gpu.program import Launch
from wholestep._backends.interface import KernelProfile
from wholestep._compiler.text import kernel_name

Timings: TypeAlias = list[tuple[Launch, float]]  # the launches of one call, in order, each with its seconds


def profile_launches(time_one_call: Callable[[], Timings], repeats: int) -> list[KernelProfile]:
    """The best time of each kernel. A driver may compile a kernel at its first launch, so one call is not timed."""
    counts = collections.Counter(launch for launch, _ in time_one_call())
    best: dict[Launch, float] = {}
    for _ in range(max(repeats, 1)):
        totals = dict.fromkeys(counts, 0.0)
        for launch, seconds in time_one_call():
            totals[launch] = totals.get(launch, 0.0) + seconds
        best = {launch: min(best.get(launch, totals[launch]), totals[launch]) for launch in counts}
    kernels = ((launch.kernel, best[launch], count * launch.share) for launch, count in counts.items())
    return [
        KernelProfile(
            kernel_name(kernel), seconds, round(kernel.flops * runs), round(kernel.bytes * runs), kernel.origins
        )
        for kernel, seconds, runs in kernels
    ]
