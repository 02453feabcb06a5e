"""Scatters without atomics, so that a run repeats bit for bit.

A short scatter runs in order, one thread for each point. A long one sorts its entries by destination, which turns
the updates of each element into one run of neighbours, and then sums the runs in chunks of a fixed length. What a
chunk leaves unfinished is an entry of the next, shorter, level. So the work is even however the indices are spread.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from wholestep._backends.gpu.program import Limits
from wholestep._backends.gpu.reductions import resolve
from wholestep._backends.gpu.running import is_running, parallel_running
from wholestep._backends.gpu.sorting import sort
from wholestep._backends.gpu.splitting import LONGEST_LOOP
from wholestep._backends.gpu.threads import (
    FULL_DEVICE,
    Body,
    all_of,
    as_value,
    below,
    ceil_div,
    define_point,
    fresh_element,
    one_thread_each,
    only_if,
    variable,
    within,
)
from wholestep._compiler.expr import Buffer, Expr, const, op, substitute, walk
from wholestep._compiler.index import (
    Axis,
    Index,
    Load,
    clamp,
    combine,
    counter,
    flatten,
    loop_axes,
    new_axis,
    unflatten,
    volume,
)
from wholestep._compiler.loops import Carry, For, Let, Write
from wholestep._compiler.plan import Kernel, MapReduce, Scatter, Store, unique
from wholestep._graph.reduction import identity
from wholestep._graph.scalar import is_float

# One thread applies this many entries in order faster than they could be sorted.
_MAX_UNSORTED_ENTRIES = 128
_ENTRIES_PER_CHUNK = 64


@dataclasses.dataclass(frozen=True, eq=False)
class Runs(Kernel):
    """At each point, combine the first store's values along its inner axes, and store the total wherever `ends`.

    The total is combined by `op` with what the buffer holds, and starts again. A second store, if there is one,
    takes the total that is left at the end in place of its own value. With no `op`, a run's last value is stored.
    """

    op: str | None
    ends: Expr

    @functools.cached_property
    def expressions(self) -> list[Expr]:
        return walk([self.ends, *(expr for store in self.stores for expr in (store.index, store.value))])

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return unique([*super().reads, self.stores[0].buffer])

    def _roots(self) -> Sequence[Expr]:
        return (*self.axes, self.ends)

    def _fields(self, new: Mapping[Expr, Any]) -> dict[str, Any]:
        return {**super()._fields(new), "ends": new[self.ends]}


def is_sorted(kernel: Scatter) -> bool:
    """Whether it is long enough to be done by sorting, and free to be."""
    longest = LONGEST_LOOP if volume(kernel.axes) >= FULL_DEVICE else _MAX_UNSORTED_ENTRIES
    return volume(kernel.stores[0].inner) > longest and not is_running(kernel)


def parallel_scatter(kernel: Scatter) -> list[Kernel]:
    """Kernels that do the same, none of which loops for long."""
    if not is_sorted(kernel):
        return parallel_running(kernel) if is_running(kernel) else [kernel]
    (store,) = kernel.stores
    entries, features = entries_and_features(kernel)
    moving = combine(term for term in store.index.terms if not term[0].axes.isdisjoint(entries))
    key = as_value(moving - moving.low)
    shape = [axis.size for axis in entries]
    slot = fresh_element(key.dtype, entries)
    unsorted = Store(slot.buffer, slot.index, key)
    sorting, keys, order = sort(unsorted.buffer, kernel.origins)
    kernels = [MapReduce(entries, (unsorted,), kernel.origins), *sorting]

    base = store.index - moving + moving.low
    feature = flatten(features, [axis.size for axis in features])
    count, spacing, left_over = keys.size, 1, None  # this level's entries are every `spacing`-th of the sorted ones
    while count:
        length = min(count, _ENTRIES_PER_CHUNK) if kernel.op else 1
        chunks = ceil_div(count, length)
        chunk, step = counter(chunks), counter(length)
        entry = chunk * length + step
        here, following = (Load(keys, (within(x, count) + 1) * spacing - 1) for x in (entry, entry + 1))
        ends = all_of([op("or", op("ne", here, following), op("eq", as_value(entry), count - 1)), below(entry, count)])
        assert ends is not None
        if left_over is None:
            digits = unflatten(clamp(Load(order, within(entry, count)), count), shape)
            (value,) = substitute(
                [store.value], {x: within(digit, x.size) for x, digit in zip(entries, digits, strict=True)}
            )
        else:
            value = Load(left_over, within(entry, count) * volume(features) + feature)
        stores = [Store(store.buffer, base + clamp(here, moving.high - moving.low + 1), value, loop_axes([step]))]
        # The last chunk ends its last run, so it leaves nothing over.
        count, spacing = (chunks - 1 if kernel.op else 0), spacing * length
        if count:
            left_over = Buffer(store.buffer.dtype, chunks * volume(features))
            stores.append(Store(left_over, chunk * volume(features) + feature, const(0, left_over.dtype)))
        kernels.append(Runs((*loop_axes([chunk]), *features), tuple(stores), kernel.origins, kernel.op, ends))
    return kernels


def schedule_scatter(kernel: Scatter, limits: Limits) -> Body:
    """One thread for each point, which takes the inner points in order."""
    (store,) = kernel.stores
    group, thread, point = one_thread_each(volume(kernel.axes), limits.threads)
    statements = define_point(kernel.axes, point)
    roots = resolve([store.index, store.value], kernel.axes, statements)
    iteration = new_axis(volume(store.inner))
    body = define_point(store.inner, iteration)
    index, value = resolve(roots, (*kernel.axes, *store.inner), body)
    body.append(_update(store.buffer, index, value, kernel.op))
    return Body(group, thread, only_if([below(point, volume(kernel.axes))], [*statements, For(iteration, body)]))


def schedule_runs(kernel: Runs, limits: Limits) -> Body:
    store, *left_over = kernel.stores
    dtype = store.buffer.dtype
    group, thread, point = one_thread_each(volume(kernel.axes), limits.threads)
    statements = define_point(kernel.axes, point)
    roots = resolve([store.index, store.value, kernel.ends], kernel.axes, statements)
    iteration = new_axis(volume(store.inner))
    body = define_point(store.inner, iteration)
    index, value, ends = resolve(roots, (*kernel.axes, *store.inner), body)
    total, carries = variable(dtype), []
    if kernel.op:
        # Adding -0.0 changes nothing, whereas adding 0.0 would change -0.0.
        nothing = const(-0.0 if kernel.op == "add" and is_float(dtype) else identity(kernel.op, dtype), dtype)
        value = op(kernel.op, total, value)
        carries.append(Carry(total, nothing, op("select", ends, nothing, value)))
    body += [*([Let(value)] if kernel.op else []), *only_if([ends], [_update(store.buffer, index, value, kernel.op)])]
    statements += [For(iteration, body, carries), *(Write(rest.buffer, rest.index, total) for rest in left_over)]
    return Body(group, thread, only_if([below(point, volume(kernel.axes))], statements))


def _update(buffer: Buffer, index: Expr, value: Expr, name: str | None) -> Write:
    assert isinstance(index, Index)
    return Write(buffer, index, op(name, Load(buffer, index), value) if name else value)


def entries_and_features(kernel: Scatter) -> tuple[tuple[Axis, ...], tuple[Axis, ...]]:
    """The axes that take part in choosing a destination, and those that only add an offset to it."""
    (store,) = kernel.stores
    chosen = set(store.inner)
    atoms = [atom for atom, _ in store.index.terms]
    while joined := [atom for atom in atoms if not atom.axes.isdisjoint(chosen) and not atom.axes <= chosen]:
        chosen.update(*(atom.axes for atom in joined))
    entries = (*(axis for axis in kernel.axes if axis in chosen), *store.inner)
    return entries, tuple(axis for axis in kernel.axes if axis not in chosen)
