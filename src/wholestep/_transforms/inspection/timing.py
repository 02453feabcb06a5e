"""Where a compiled function spends its time. A profile runs a copy of its own, so ordinary calls carry no timers."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from wholestep._graph.core import Origin, without_effects
from wholestep._transforms.inspection.calls import place_of, traced_call
from wholestep._transforms.inspection.columns import aligned

_BUDGET_SECONDS = 0.5
_FEWEST_RUNS, _MOST_RUNS = 3, 200
_SHORTEST_SECONDS = 1e-9  # a device that subtracts the cost of a launch may be left with next to nothing
_LINES_SHOWN = 3
_NAME_WIDTH = 48


@dataclasses.dataclass(frozen=True)
class KernelTime:
    """One kernel's part in one call."""

    name: str
    seconds: float
    share: float  # of the call, from 0 to 1
    flops: int
    bytes: int
    origins: tuple[Origin, ...]  # the user's lines behind it, as (file, line, phase)

    @property
    def gflops(self) -> float:
        """Billions of operations a second, or 0 if the kernel was too quick to time."""
        return _billions_a_second(self.flops, self.seconds)

    @property
    def gbps(self) -> float:
        """Billions of bytes read or written a second, counting each element once, or 0 as for `gflops`."""
        return _billions_a_second(self.bytes, self.seconds)


@dataclasses.dataclass(frozen=True, repr=False)
class Profile:
    """The kernels of one call, in the order in which they run. Printing it gives a table."""

    name: str
    device: str
    kernels: tuple[KernelTime, ...]

    @property
    def seconds(self) -> float:
        return sum(kernel.seconds for kernel in self.kernels)

    def __repr__(self) -> str:
        rows: list[tuple[str, ...]] = [("#", "kernel", "time", "share", "GFLOP/s", "GB/s", "from")]
        for n, kernel in enumerate(self.kernels):
            name = kernel.name if len(kernel.name) <= _NAME_WIDTH else kernel.name[: _NAME_WIDTH - 1] + "…"
            speeds = (f"{speed:.1f}" if speed else "" for speed in (kernel.gflops, kernel.gbps))
            rows.append(
                (str(n), name, _duration(kernel.seconds), f"{kernel.share:.1%}", *speeds, _from(kernel.origins))
            )
        count, flops = len(self.kernels), sum(kernel.flops for kernel in self.kernels)
        speed = f", {gflops:.1f} GFLOP/s" if (gflops := _billions_a_second(flops, self.seconds)) else ""
        title = f"{self.name} on {self.device}: {count} kernel{'s' * (count != 1)}, {_duration(self.seconds)}{speed}"
        return "\n".join([title, *aligned(rows, right=(0, 2, 3, 4, 5))])


def profile(fn: Any, /, *args: Any, **kwargs: Any) -> Profile:
    """Time each kernel of a call, over about half a second of runs. Nothing is donated or printed.

    Args:
        fn: A jitted function, a plain one, a step from `wholestep.torch.jit`, or a `ws.Session`.
        args, kwargs: The arguments of the call. For a session, they are the options of `refresh`.

    Returns:
        An object that prints as a table. Its `seconds` is the total, and each of its `kernels` has a `name`, `seconds`,
        a `share`, `gflops`, `gbps` and `origins`. On the interpreter, each operation is a kernel.

    Raises:
        TraceError: The function cannot be traced.

    Example:
        >>> profile = ws.profile(ws.matmul, ws.ones((64, 64)), ws.ones((64, 64)))
        >>> sum(kernel.flops for kernel in profile.kernels)
        524288
    """
    call = traced_call("profile", fn, args, kwargs)
    graph = without_effects(call.graph)
    measured = call.backend.profile(graph, call.donated, call.inputs, _FEWEST_RUNS)
    runs = int(min(_MOST_RUNS, _BUDGET_SECONDS / (sum(kernel.seconds for kernel in measured) or _BUDGET_SECONDS)))
    if runs > _FEWEST_RUNS:
        measured = call.backend.profile(graph, call.donated, call.inputs, runs)
    total = sum(kernel.seconds for kernel in measured) or 1.0
    kernels = (KernelTime(k.name, k.seconds, k.seconds / total, k.flops, k.bytes, k.origins) for k in measured)
    return Profile(call.name, call.backend.name, tuple(kernels))


def _billions_a_second(count: int, seconds: float) -> float:
    return count / seconds / 1e9 if seconds >= _SHORTEST_SECONDS else 0.0


def _duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.{2 if seconds * scale < 10 else 1}f} {unit}"


def _from(origins: Sequence[Origin]) -> str:
    """A few of the lines behind a kernel, by phase."""
    lines = list(dict.fromkeys((origin.phase, place_of(origin)) for origin in origins))
    phases: dict[str, list[str]] = {}
    for phase, place in lines[:_LINES_SHOWN]:
        phases.setdefault(phase, []).append(place)
    more = f" and {len(lines) - _LINES_SHOWN} more" if len(lines) > _LINES_SHOWN else ""
    return "; ".join(f"{phase} {', '.join(places)}" for phase, places in phases.items()) + more
