"""Fetching a stage's rows from memory while its largest contraction keeps the core busy.

The hardware's own prefetcher starts afresh on each row, and so leaves a kernel waiting for most of a short one.
"""

from collections.abc import Sequence

from wholestep._backends.cpu.caches import Caches
from wholestep._backends.cpu.steps import Local, Prefetching, PrefetchRange, Stage
from wholestep._compiler.expr import Buffer
from wholestep._compiler.forms import form_of
from wholestep._compiler.plan import Contraction, Kernel, Step


def prefetch(steps: Sequence[Step], caches: Caches) -> list[Step]:
    return [
        _stage(step, caches)
        if isinstance(step, Stage)
        else step.with_bodies([prefetch(x, caches) for x in step.bodies])
        for step in steps
    ]


def _stage(stage: Stage, caches: Caches) -> Stage:
    contractions = [step for step in stage.body if isinstance(step, Contraction) and step.axes]
    if not contractions:
        return stage
    most = max(form_of(kernel).flops for kernel in contractions)
    # The prefetches go into the last contraction that has more than half the work of the largest.
    carrier = [kernel for kernel in contractions if form_of(kernel).flops * 2 > most][-1]
    ranges: dict[Buffer, PrefetchRange] = {}
    # What the kernels up to the carrier use is fetched for the next block, and what later ones use for this block.
    ahead = 1
    for kernel in stage.body:
        assert isinstance(kernel, Kernel)
        form = form_of(kernel)
        own = dict(zip(form.buffers, kernel.buffers, strict=True))
        for access in form.accesses:
            buffer, size = own[access.buffer], access.index.coefficient(stage.block)
            sliced = size > 0 and buffer.size // size == stage.block.size and not isinstance(buffer, Local)
            if sliced and caches.l2_bytes < buffer.bytes <= caches.l2_bytes * stage.block.size:
                ranges.setdefault(buffer, PrefetchRange(buffer, (stage.block + ahead) * size, size))
        ahead = 0 if kernel is carrier else ahead
    fetching = Prefetching(carrier.axes, carrier.stores, carrier.origins, carrier.total, tuple(ranges.values()))
    return stage.with_bodies([[fetching if step is carrier and ranges else step for step in stage.body]])
