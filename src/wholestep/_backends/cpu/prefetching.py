"""Fetching a stage's rows from memory while its largest contraction keeps the core busy.

The hardware's own prefetcher starts afresh on each row, and so leaves a kernel waiting for most of a short one.
"""

from collections.abc import Sequence

from wholestep._backends.cpu.processor import L2_BYTES
from wholestep._backends.cpu.routine import Local, Prefetching, Region, Stage
from wholestep._compiler.expr import Buffer
from wholestep._compiler.plan import Contraction, Kernel, Step


def prefetch(steps: Sequence[Step]) -> list[Step]:
    return [_stage(s) if isinstance(s, Stage) else s.with_bodies([*map(prefetch, s.bodies)]) for s in steps]


def _stage(stage: Stage) -> Stage:
    contractions = [step for step in stage.body if isinstance(step, Contraction) and step.axes]
    if not contractions:
        return stage
    most = max(kernel.flops for kernel in contractions)
    host = [kernel for kernel in contractions if kernel.flops * 2 > most][-1]
    regions: dict[Buffer, Region] = {}
    ahead = 1  # what is first touched after the host is still to come in this block
    for kernel in stage.body:
        assert isinstance(kernel, Kernel)
        for access in kernel.accesses:
            buffer, size = access.buffer, access.index.coefficient(stage.block)
            sliced = size * stage.block.size == buffer.size and not isinstance(buffer, Local)
            if sliced and L2_BYTES < buffer.bytes <= L2_BYTES * stage.block.size:
                regions.setdefault(buffer, Region(buffer, (stage.block + ahead) * size, size))
        ahead = 0 if kernel is host else ahead
    fetching = Prefetching(host.axes, host.stores, host.origins, host.total, tuple(regions.values()))
    return stage.with_bodies([[fetching if step is host and regions else step for step in stage.body]])
