"""Keeping command buffers short, since macOS may kill one that runs for a few hundred milliseconds."""

import dataclasses
from collections.abc import Sequence

from wholestep._backends.gpu.program import Define, Launch
from wholestep._backends.gpu.schedule import grid_of
from wholestep._backends.gpu.threads import ceil_div
from wholestep._compiler.index import new_axis

# A command buffer has at most this many operations plus bytes touched. At 100 GFLOP/s or 100 GB/s that takes 86 ms.
MAX_WORK = 2**33


def short_launches(launch: Launch, max_groups: int) -> list[Launch]:
    """Launches that share out the workgroups of one, so that each fits in a command buffer."""
    groups = launch.group.size
    length = max(1, groups * MAX_WORK // max(launch.work, 1))
    if length >= groups:
        return [launch]
    length, pieces = ceil_div(groups, ceil_div(groups, length)), []
    for first in range(0, groups, length):
        group = new_axis(min(length, groups - first))
        body = Define(launch.group, group + first), *launch.body
        grid = grid_of(group.size, max_groups)
        pieces.append(dataclasses.replace(launch, group=group, grid=grid, body=body, share=group.size / groups))
    return pieces


def in_command_buffers(launches: Sequence[Launch]) -> list[list[Launch]]:
    buffers: list[list[Launch]] = []
    work = 0
    for launch in launches:
        if not buffers or work + launch.work > MAX_WORK:
            buffers.append([])
            work = 0
        buffers[-1].append(launch)
        work += launch.work
    return buffers
