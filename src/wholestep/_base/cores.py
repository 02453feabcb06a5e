"""Counting the cores that this process may use.

Hyper-threads do not count, since two of them share the vector units that the kernels keep busy. Nor do Apple's
efficiency cores, for which every parallel kernel would wait.
"""

import math
import os
import sys
from collections.abc import Callable, Collection, Iterator
from pathlib import Path, PurePosixPath

from wholestep._base import system


def usable_cores(sharers: int = 1) -> int:
    """This process's part of the cores, if `sharers` processes have the same affinity mask and the same cgroup."""
    quotas = cgroup_quotas(Path("/sys/fs/cgroup"), Path("/proc/self/cgroup"))
    count = min([_physical_cores(), *quotas]) // sharers
    allocation = os.environ.get("SLURM_CPUS_PER_TASK", "").strip()
    return max(1, min(count, int(allocation)) if allocation.isdecimal() else count)


def _physical_cores() -> int:
    allowed = system.allowed_processors()
    if sys.platform == "linux":
        return cores_from_sysfs(Path("/sys/devices/system/cpu"), allowed)
    if sys.platform == "darwin":
        return cores_from_sysctl(system.sysctl) or len(allowed)
    import psutil

    return min(len(allowed), psutil.cpu_count(logical=False) or len(allowed))


def cores_from_sysfs(folder: Path, processors: Collection[int]) -> int:
    """The number of cores that those hardware threads belong to. The threads of one core list the same siblings."""
    return len({tuple(_lines(folder / f"cpu{n}/topology/thread_siblings_list")) or n for n in processors})


def cores_from_sysctl(read: Callable[[str], int]) -> int:
    """The cores of every level of performance but the lowest. An Intel Mac has one level, or reports none."""
    levels = range(read("hw.nperflevels") - 1)
    return sum(read(f"hw.perflevel{level}.physicalcpu") for level in levels) or read("hw.physicalcpu")


def cgroup_quotas(root: Path, membership: Path) -> Iterator[int]:
    """Every quota, in cores, on this process's cgroup and on its ancestors, in either version of cgroups."""
    for line in _lines(membership):
        _, controllers, own = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        # In a container the hierarchy is mounted from the container's own cgroup down, so some of these are missing.
        for group in (PurePosixPath(own), *PurePosixPath(own).parents):
            folder = root / ("cpu" if controllers else "") / group.relative_to("/")
            limit = [word for name in files for text in _lines(folder / name) for word in text.split()]
            if len(limit) == 2 and all(word.isdecimal() for word in limit):
                yield math.ceil(int(limit[0]) / int(limit[1]))


def _lines(path: Path) -> list[str]:
    try:
        return os.fsdecode(path.read_bytes()).splitlines()
    except OSError:
        return []
