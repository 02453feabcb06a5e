"""From a plan for any device to the CPU's own: the passes in order, and each kernel's loops."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence

from wholestep._backends.cpu import maps, running, sums, tiles, tiling
from wholestep._backends.cpu.grouping import group_steps
from wholestep._backends.cpu.packing import pack
from wholestep._backends.cpu.parallel import share_loops
from wholestep._backends.cpu.prefetching import prefetch
from wholestep._backends.cpu.processor import Processor
from wholestep._backends.cpu.scattering import split_scatters
from wholestep._backends.cpu.splitting import split_sums
from wholestep._backends.cpu.staging import form_stages
from wholestep._backends.cpu.steps import ScheduledKernel, Stage
from wholestep._backends.cpu.target import cpu_target
from wholestep._compiler.axes import coalesce
from wholestep._compiler.expr import Buffer
from wholestep._compiler.forms import once_per_form
from wholestep._compiler.index import Parameter
from wholestep._compiler.order import hoist_invariants
from wholestep._compiler.pipeline import make_plan
from wholestep._compiler.plan import Contraction, Kernel, Plan, Repetition, Step
from wholestep._compiler.verify import verify_loops
from wholestep._graph.core import Graph


def cpu_plan(graph: Graph, donated: Mapping[int, int], processor: Processor) -> Plan:
    plan = make_plan(graph, donated, cpu_target(processor))
    steps = form_stages(dataclasses.replace(plan, steps=tuple(_coalesced_and_widened(plan.steps))), processor)
    steps = split_sums(steps, processor)
    steps = pack(steps, processor)
    steps = split_scatters(steps)
    steps = running.read_terms_in_place(steps)
    steps = hoist_invariants(steps, (Repetition, Stage))
    steps = prefetch(steps, processor.caches)
    plan = share_loops(dataclasses.replace(plan, steps=tuple(steps)))
    return dataclasses.replace(plan, steps=tuple(group_steps(plan.steps, processor)))


def schedule(
    kernel: Kernel, processor: Processor, block: Parameter | None, read_only: Collection[Buffer]
) -> ScheduledKernel:
    """The loops for one kernel.

    Inside a stage, `block` counts the blocks. Other threads are busy with other blocks, so the kernel is one task.
    """
    has_edge_tile = False
    if isinstance(kernel, Contraction) and kernel.axes:
        tile = tiling.best_tile(kernel, processor)
        has_edge_tile = any(len(level.runs) > 1 for level in tile.levels)
        tasks = tiles.schedule(kernel, tile, processor, read_only, threaded=block is None)
    elif previous := running.previous_total(kernel):
        tasks = running.schedule(kernel, previous, threaded=block is None)
    else:
        tasks = maps.schedule(kernel, processor, threaded=block is None)
    given = tasks.given | ({"block": block} if block else {})
    verify_loops(tasks.statements, set(given.values()))
    return ScheduledKernel(tasks.count, tasks.statements, given, kernel.buffers, has_edge_tile, processor)


@once_per_form
def _tidied(kernel: Kernel) -> Kernel:
    return sums.widened(coalesce(kernel))


def _coalesced_and_widened(steps: Sequence[Step]) -> list[Step]:
    return [
        _tidied(step) if isinstance(step, Kernel) else step.with_bodies([*map(_coalesced_and_widened, step.bodies)])
        for step in steps
    ]
