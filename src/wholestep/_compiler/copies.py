"""Copy elision, which is what makes an update happen in place.

Lowering never overwrites a value: a scatter, a loop or a branch first copies the array that it changes, and changes the
copy. Where nothing needs the original afterwards, this pass gives the two one buffer and drops the copy.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from wholestep._compiler.dependencies import Dependencies
from wholestep._compiler.expr import Buffer
from wholestep._compiler.forms import form_of
from wholestep._compiler.index import Load, volume
from wholestep._compiler.order import renamed
from wholestep._compiler.plan import MapReduce, Step


class _Copy(NamedTuple):
    source: Buffer
    destination: Buffer


def elide_copies(
    steps: Sequence[Step], results: Collection[Buffer], replaced: Mapping[Buffer, Buffer], *, guarded: bool
) -> tuple[list[Step], dict[Buffer, Buffer]]:
    """The steps without their needless copies, and the entries of `replaced` whose two buffers have become one.

    `results` are the buffers that outlive the steps. `replaced` maps some of them to the buffer of the value that they
    replace, such as a loop's carry or a donated input, which the steps only read. If `guarded`, none of those is
    written before every guard has passed.
    """
    temporaries = {buffer for step in steps for buffer in step.writes}.difference(results)
    copies = _copies(steps, temporaries.union(replaced.values()))
    if not copies:
        return list(steps), {}
    graph: Dependencies[Step] = Dependencies(replaced.values() if guarded else ())
    vertices = {step: graph.add(step, step) for step in steps}
    waits = [(vertices[step], set(graph.readers[copy.source]) - {vertices[step]}) for step, copy in copies.items()]

    # Going backwards, each source takes the name of its destination, so a chain of updates works in its final buffer.
    names: dict[Buffer, Buffer] = {}
    in_place: dict[Buffer, Buffer] = {}
    read_later: set[Buffer] = set()
    written_later: set[Buffer] = set()
    kept: list[Step] = []
    for vertex in reversed(graph.ordered(waits)):
        step = vertex.item
        if step in copies:
            source, final = copies[step].source, names.get(copies[step].destination, copies[step].destination)
            overwrites_live_source = source in read_later and final in written_later
            if not (overwrites_live_source or source in written_later or source in names):
                if source in temporaries:
                    names[source] = final
                    continue
                if replaced.get(final) is source:
                    in_place[final] = source
                    continue
        read_later.update(graph.reads(step))
        written_later.update(names.get(buffer, buffer) for buffer in step.writes)
        kept.append(step)
    names = {buffer: in_place.get(final, final) for buffer, final in names.items()}
    return renamed(kept[::-1], names | in_place), in_place


def _copies(steps: Sequence[Step], sources: Collection[Buffer]) -> dict[Step, _Copy]:
    """The steps that fill a buffer, which nothing has touched so far, with the whole of one of the `sources`."""
    copies: dict[Step, _Copy] = {}
    touched: set[Buffer] = set()
    for step in steps:
        if isinstance(step, MapReduce) and len(step.reads) == 1 and _is_whole_copy(form_of(step)):
            copy = _Copy(*step.reads, *step.writes)
            if copy.source in sources and copy.destination not in touched:
                copies[step] = copy
        touched.update(step.reads, step.writes)
    return copies


def _is_whole_copy(kernel: MapReduce) -> bool:
    store, *others = kernel.stores
    load = store.value
    is_copy = isinstance(load, Load) and load.index is store.index and not others
    return is_copy and kernel.reads[0].size == store.buffer.size == volume(kernel.axes)
