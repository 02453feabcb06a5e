"""Running totals along rows, with the total in a register.

The terms are taken strictly in order, so a total of terms that are not negative never falls, as sampling from a
cumulative distribution needs. Several rows run side by side, which hides the latency of each addition.
"""

import dataclasses
import itertools
from collections.abc import Sequence

from wholestep._backends.cpu.nests import (
    Level,
    Pieces,
    Tasks,
    as_tasks,
    iterations_per_task,
    loop,
    placed,
    wanted_tasks,
)
from wholestep._compiler.expr import op, substitute
from wholestep._compiler.index import Load, constant, volume
from wholestep._compiler.loops import Carry, Statement, Variable, Write
from wholestep._compiler.plan import Kernel, MapReduce, Scatter, Step, Store

_ROWS_SIDE_BY_SIDE = 4
# With this many totals next to each other in memory, vectors across them are better.
_MIN_CONTIGUOUS_TOTALS = 4


def previous_total(step: Step) -> Load | None:
    """The load of the total so far, if the step is a running total that this schedule suits."""
    if not isinstance(step, Scatter) or len(step.stores) != 1 or len((store := step.stores[0]).inner) != 1:
        return None
    stride = store.index.stride(store.inner[0])
    if not stride or abs(stride) >= _MIN_CONTIGUOUS_TOTALS:
        return None
    previous = Load(store.buffer, store.index - stride)
    return previous if previous in step.loads else None


def read_terms_in_place(steps: Sequence[Step]) -> list[Step]:
    """Lowering copies the terms and totals the copy. Where the terms are in a buffer already, copy only the first."""
    result: list[Step] = []
    for step in steps:
        copy, previous = result[-1] if result else None, previous_total(step)
        if previous and isinstance(step, Scatter) and step.op and (terms := _whole_copy(copy, previous)):
            (store,) = step.stores
            (first,) = substitute([previous.index], {store.inner[0]: constant(0)})
            total = dataclasses.replace(store, value=op(step.op, Load(terms.buffer, store.index), previous))
            result[-1] = MapReduce(step.axes, (Store(store.buffer, first, Load(terms.buffer, first)),), step.origins)
            step = Scatter(step.axes, (total,), step.origins, None)
        result.append(step.with_bodies([*map(read_terms_in_place, step.bodies)]))
    return result


def _whole_copy(step: Step | None, total: Load) -> Load | None:
    """The load with which a step fills the buffer of `total` from another of the same layout."""
    if not isinstance(step, MapReduce) or step.writes != (total.buffer,) or len(step.stores) != 1:
        return None
    (store,) = step.stores
    is_whole = volume(step.axes) == store.buffer.size
    return store.value if is_whole and isinstance(store.value, Load) and store.value.index is store.index else None


def schedule(kernel: Kernel, previous: Load, *, threaded: bool) -> Tasks:
    assert isinstance(kernel, Scatter)
    (store,) = kernel.stores
    (along,) = store.inner
    if kernel.op:
        store = dataclasses.replace(store, value=op(kernel.op, Load(store.buffer, store.index), store.value))

    def leaf(pieces: Pieces) -> list[Statement]:
        body, carries = list[Statement](), []
        for point in itertools.product(*(piece.vectors(1) for piece in pieces.values())):
            row = {axis: piece.first for axis, piece in zip(pieces, point, strict=True)}
            total = Variable(previous.dtype, frozenset(), object())
            (own,) = placed([store], {**row, previous: total})
            carries.append(Carry(total, substitute([previous], {**row, along: constant(0)})[0], own.value))
            body.append(Write(own.buffer, own.index, own.value))
        return loop(along, body, carries)

    levels = [Level.cut(axis, _ROWS_SIDE_BY_SIDE if axis is kernel.axes[-1] else 1) for axis in kernel.axes]
    wanted = wanted_tasks(volume([*kernel.axes, along])) if threaded else 1
    return as_tasks(levels, iterations_per_task(levels, wanted), leaf)
