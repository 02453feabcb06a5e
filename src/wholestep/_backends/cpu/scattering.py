"""Sharing a long scatter among more threads than its columns can occupy.

Updates that may collide run in order, so only columns are parallel. When updates far outnumber the table's elements,
each chunk of them goes to a copy of the table of its own, and the copies are then added in order.
"""

from collections.abc import Sequence

from wholestep._compiler.expr import Buffer, const, op
from wholestep._compiler.index import Load, Reduction, counter, loop_axes, new_axis, volume
from wholestep._compiler.plan import MapReduce, Scatter, Step, Store

_MAX_COPIES = 16
# With this many updates for each element of a copy, clearing and adding the copies is a few percent of the work.
_MIN_UPDATES_PER_ELEMENT = 128
_MIN_UPDATES_PER_COPY = 2**16


def split_scatters(steps: Sequence[Step]) -> list[Step]:
    split: list[Step] = []
    for step in steps:
        split += _split(step) if isinstance(step, Scatter) else [step.with_bodies([*map(split_scatters, step.bodies)])]
    return split


def _split(scatter: Scatter) -> list[Step]:
    store = scatter.stores[0]
    table, updates = store.buffer, volume((*scatter.axes, *store.inner))
    is_running_total = any(load.buffer is table for load in scatter.loads)
    if scatter.op != "add" or is_running_total or not store.inner:
        return [scatter]
    rows = store.inner[0]
    most = min(_MAX_COPIES, updates // max(table.size * _MIN_UPDATES_PER_ELEMENT, _MIN_UPDATES_PER_COPY))
    if (count := min(most, rows.size)) <= 1:
        return [scatter]
    # Rows that are left over need a kernel of their own, so a divisor is better if there is one nearby.
    count = next((n for n in range(count, count // 2, -1) if rows.size % n == 0 and n > 1), count)
    copies, copy, (length, left) = Buffer(table.dtype, count * table.size), new_axis(count), divmod(rows.size, count)
    each, element = new_axis(copies.size), counter(table.size)
    (cut,) = scatter.substitute({rows: copy * length + counter(length)}).stores
    own = Store(copies, copy * table.size + cut.index, cut.value, tuple(a for a in cut.inner if a is not copy))
    summed = new_axis(count)
    total = op("add", Load(table, element), Reduction("add", Load(copies, summed * table.size + element), (summed,)))
    nothing = const(-0.0 if table.dtype.kind == "f" else 0, table.dtype)  # adding 0.0 would lose a zero's sign
    return [
        MapReduce((each,), (Store(copies, each, nothing),), scatter.origins),
        Scatter((copy, *scatter.axes), (own,), scatter.origins, "add"),
        MapReduce(loop_axes([element]), (Store(table, element, total),), scatter.origins),
        *([scatter.substitute({rows: counter(left) + count * length})] if left else []),
    ]
