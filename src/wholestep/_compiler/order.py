"""Reordering steps so that a result can overwrite the value that it replaces, and hoisting steps out of loops."""

import collections
import dataclasses
from collections.abc import Collection, Mapping, Sequence

from wholestep._compiler.dependencies import Dependencies, Vertex
from wholestep._compiler.expr import Buffer, walk
from wholestep._compiler.forms import form_of, once_per_form
from wholestep._compiler.fuse import preliminaries
from wholestep._compiler.index import Load, Parameter, Reduction, counter, loop_axes
from wholestep._compiler.plan import (
    Branch,
    CallHost,
    Guard,
    Kernel,
    MapReduce,
    Repeat,
    RepeatWhile,
    Repetition,
    Scatter,
    Step,
    Store,
    holds,
)


def order_in_place(
    steps: Sequence[Step], targets: Mapping[Buffer, Buffer], guarded: Collection[Buffer] = ()
) -> list[Step]:
    """Make each result end up in its target. `targets` maps results to buffers that the steps only read.

    The first step to write a result waits for the other readers of its target, and then writes straight into it. Where
    that cannot be, as when an array is transposed onto itself, a copy at the end does it. None of the `guarded` buffers
    is written before every guard has passed.
    """
    if not targets:
        return list(steps)
    graph: Dependencies[Step] = Dependencies(guarded)
    writers: dict[Buffer, Vertex[Step]] = {}
    vertices = [graph.add(step, step) for step in steps]
    for vertex in vertices:
        for buffer in vertex.item.writes:
            if buffer in targets:
                writers.setdefault(buffer, vertex)
    readers = {
        result: set(graph.readers[targets[result]]) - {vertex}
        for result, vertex in writers.items()
        if _may_overwrite(vertex.item, result, targets[result])
    }
    order = graph.ordered([(writers[result], others) for result, others in readers.items()], _early_guards(vertices))
    place = {vertex: index for index, vertex in enumerate(order)}
    direct = {
        result: targets[result]
        for result, others in readers.items()
        if all(place[other] < place[writers[result]] for other in others)
    }
    copies = [_copy(result, targets[result]) for result in writers if result not in direct]
    return [*renamed([vertex.item for vertex in order], direct), *copies]


def _early_guards(vertices: Sequence[Vertex[Step]]) -> dict[Vertex[Step], int]:
    """Each guard that checks only the inputs, with the rank of the guard before it.

    Every update waits for the last guard, and meanwhile keeps alive the activations that its gradient is made from.
    The gradient of an embedding would put that guard at the very end of the backward pass.
    """
    early = preliminaries([vertex.item for vertex in vertices])
    ranks, previous = {}, 0
    for vertex in vertices:
        if isinstance(vertex.item, Guard) and all(other.item in early for other in vertex.before):
            ranks[vertex] = previous
        elif holds(vertex.item, (Guard, CallHost)):
            previous = vertex.rank
    return ranks


def _may_overwrite(step: Step, result: Buffer, target: Buffer) -> bool:
    if not isinstance(step, Kernel):
        return target not in step.reads and not holds(step, (Guard, CallHost))
    return target not in step.reads or _loads_where_it_stores(step, result, target)


@once_per_form
def _loads_where_it_stores(kernel: Kernel, result: Buffer, target: Buffer) -> bool:
    loads = [load for load in kernel.loads if load.buffer is target]
    stores = [store for store in kernel.stores if store.buffer is result]
    reduced = walk(expr for expr in kernel.expressions if isinstance(expr, Reduction))
    return all(len(stores) == 1 and load.index is stores[0].index and load not in reduced for load in loads)


def _copy(source: Buffer, target: Buffer) -> MapReduce:
    index = counter(source.size)
    return MapReduce(loop_axes([index]), (Store(target, index, Load(source, index)),), ())


def renamed(steps: Sequence[Step], names: Mapping[Buffer, Buffer]) -> list[Step]:
    """The steps with other buffers in the place of some, and without the stores that then change nothing."""
    result: list[Step] = []
    for step in steps:
        if names.keys().isdisjoint((*step.reads, *step.writes)):
            result.append(step)
        elif isinstance(step, Kernel):
            result += _with_buffers(step, *[names.get(buffer, buffer) for buffer in step.buffers])
        elif isinstance(step, CallHost):
            result.append(step.renamed(names))
        elif isinstance(step, Guard):
            result.append(Guard(step.check, *(names.get(buffer, buffer) for buffer in step.reads)))
        else:
            if isinstance(step, Branch | RepeatWhile):
                step = dataclasses.replace(step, flag=names.get(step.flag, step.flag))
            elif isinstance(step, Repeat):
                step = dataclasses.replace(step, counter=names.get(step.counter, step.counter))
            result.append(step.with_bodies([renamed(body, names) for body in step.bodies]))
    return result


@once_per_form
def _with_buffers(kernel: Kernel, *buffers: Buffer) -> list[Kernel]:
    kernel = kernel.substitute({}, dict(zip(kernel.buffers, buffers, strict=True)))
    changing = [s for s in kernel.stores if isinstance(kernel, Scatter) or s.value is not Load(s.buffer, s.index)]
    return [dataclasses.replace(kernel, stores=tuple(changing))] if changing else []


def hoist_invariants(steps: Sequence[Step], loops: type[Step] | tuple[type[Step], ...] = Repetition) -> list[Step]:
    """Run once, before its loop, each kernel that would store the same values on every iteration."""
    hoisted: list[Step] = []
    for step in steps:
        step = step.with_bodies([hoist_invariants(body, loops) for body in step.bodies])
        if isinstance(step, loops):
            (body,) = step.bodies
            # The loop's own buffers: its counter, and those that do not exist outside it.
            own = {buffer for inner in body for buffer in inner.writes}.symmetric_difference(step.writes)
            varying = _varying(body, own | {step.flag} if isinstance(step, RepeatWhile) else own)
            hoisted += [inner for inner in body if inner not in varying]
            step = step.with_bodies([[inner for inner in body if inner in varying]])
        hoisted.append(step)
    return hoisted


def _varying(body: Sequence[Step], own: set[Buffer]) -> set[Step]:
    """The steps of a body that must run on every iteration. Steps that write one buffer stay or leave together."""
    touching: dict[Buffer, list[Step]] = collections.defaultdict(list)
    read: set[Buffer] = set()
    frontier = []
    for step in body:
        read.update(step.reads)
        for buffer in {*step.reads, *step.writes}:
            touching[buffer].append(step)
        cannot_move = not isinstance(step, Kernel) or Parameter in map(type, form_of(step).expressions)
        if cannot_move or not read.isdisjoint(step.writes) or not own.isdisjoint((*step.reads, *step.writes)):
            frontier.append(step)
    varying = set(frontier)
    while frontier:
        for buffer in frontier.pop().writes:
            found = [step for step in touching.pop(buffer, []) if step not in varying]
            varying.update(found)
            frontier += found
    return varying
