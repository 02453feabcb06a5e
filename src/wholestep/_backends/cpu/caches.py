"""The sizes of a core's data caches, as the operating system reports them."""

import contextlib
import dataclasses
import sys
from collections.abc import Callable
from pathlib import Path

from wholestep._base.system import sysctl

# The first core is asked, whichever core this thread is on, so that every process on a machine makes the same plans.
_FIRST_CORE = Path("/sys/devices/system/cpu/cpu0/cache")
# Some virtual machines report sizes of zero. No processor that can run wholestep has a data cache smaller than this.
_MIN_PLAUSIBLE_BYTES = 8 * 2**10


@dataclasses.dataclass(frozen=True)
class Caches:
    """What one core has to itself. The defaults are common sizes, for a system that reports none."""

    l1_bytes: int = 32 * 2**10
    l2_bytes: int = 512 * 2**10
    l1_ways: int = 8

    @property
    def l1_budget_bytes(self) -> int:
        """The most that a schedule tries to keep in the L1 cache. The other half is for the data that streams past."""
        return self.l1_bytes // 2

    @property
    def l2_budget_bytes(self) -> int:
        """The same for the L2 cache."""
        return self.l2_bytes // 2

    @property
    def l1_way_bytes(self) -> int:
        """Addresses this far apart compete for the same `l1_ways` lines of the L1 cache."""
        return self.l1_bytes // self.l1_ways


def host_caches() -> Caches:
    return from_sysctl(sysctl) if sys.platform == "darwin" else from_sysfs(_FIRST_CORE)


def from_sysfs(folder: Path) -> Caches:
    """The sizes that Linux lists in a core's `cache` folder, which has a subfolder for each cache."""
    try:
        caches = {
            int((index / "level").read_text()): index
            for index in folder.iterdir()
            if index.name.startswith("index") and (index / "type").read_text().strip() != "Instruction"
        }
        l1_bytes, l2_bytes = (int((caches[n] / "size").read_text().strip().removesuffix("K")) * 2**10 for n in (1, 2))
        # The map has a bit for each hardware thread. The threads that share the L1 cache belong to one core.
        l1_threads, l2_threads = (
            int((caches[n] / "shared_cpu_map").read_text().replace(",", ""), 16).bit_count() for n in (1, 2)
        )
    except (OSError, KeyError, ValueError):
        return Caches()
    ways = 0
    with contextlib.suppress(OSError, ValueError):
        ways = int((caches[1] / "ways_of_associativity").read_text())
    return _per_core(l1_bytes, l2_bytes, cores_per_l2=l2_threads // max(l1_threads, 1), l1_ways=ways)


def from_sysctl(read: Callable[[str], int]) -> Caches:
    """The sizes that macOS reports for its fastest cores. `read` gives 0 for a name that the system lacks."""
    if not (l2_bytes := read("hw.perflevel0.l2cachesize")):
        return _per_core(read("hw.l1dcachesize"), read("hw.l2cachesize"), cores_per_l2=1)
    threads_per_core = read("hw.perflevel0.logicalcpu") // max(read("hw.perflevel0.physicalcpu"), 1)
    cores_per_l2 = read("hw.perflevel0.cpusperl2") // max(threads_per_core, 1)
    return _per_core(read("hw.perflevel0.l1dcachesize"), l2_bytes, cores_per_l2)


def _per_core(l1_bytes: int, l2_bytes: int, cores_per_l2: int, l1_ways: int = 0) -> Caches:
    l2_bytes //= max(cores_per_l2, 1)
    if not _MIN_PLAUSIBLE_BYTES <= l1_bytes <= l2_bytes:
        return Caches()
    return Caches(l1_bytes, l2_bytes, l1_ways or Caches.l1_ways)
