"""Accesses that jump about an array of many pages, as a gather's do, are made one window of pages at a time.

A load that jumps is computed beforehand, by a kernel for each window. If it only feeds a reduction, each of those
kernels adds the terms from its own window to the total, so that the gathered elements are never stored. A store that
jumps is repeated for each window, and lands in one.
"""

import dataclasses
from collections.abc import Iterator, Sequence

from wholestep._backends.gpu.control import Job
from wholestep._backends.gpu.running import is_running
from wholestep._backends.gpu.scatter import Runs
from wholestep._backends.gpu.threads import as_value, fresh_element, in_memory_order
from wholestep._backends.webgpu.limits import AdapterLimits
from wholestep._backends.webgpu.pages import Confined, Span, bundle_bytes, out_of_reach
from wholestep._compiler.expr import Expr, const, op, substitute, walk
from wholestep._compiler.index import Axis, Load, Reduction, clamp, volume
from wholestep._compiler.plan import Contraction, Kernel, MapReduce, Scatter, Store
from wholestep._graph.reduction import identity

_RESERVED = 5  # bindings that no cut can spare: two flags, a bundle, and the two operands of a product


def jumps_too_far(kernel: Kernel, limits: AdapterLimits) -> bool:
    """Whether it reaches too many pages however finely it is cut."""
    pages = (min(_jump(x) // limits.page + 2, len(Span.of(x).pages(limits.page))) for x in _jumping(kernel, limits))
    return sum(pages) > _window_pages(limits)


def swept(job: Job, limits: AdapterLimits) -> Iterator[Job]:
    """Jobs that do the same, none of which jumps beyond a window."""
    kernel = job.kernel
    running = isinstance(kernel, Scatter) and is_running(kernel)
    if running and any(x.buffer in kernel.writes for x in _jumping(kernel, limits)):
        raise out_of_reach(kernel, limits)
    while loads := [x for x in _jumping(kernel, limits) if isinstance(x, Load)]:
        value, loads = _next_to_hold(kernel, loads, _window_pages(limits))
        axes = in_memory_order(sorted(value.axes, key=lambda axis: axis.serial), loads[0])
        held = fresh_element(value.dtype, axes)
        for number, window in enumerate(_windows(loads[0], limits, shared_by=len(loads))):
            store = Store(held.buffer, held.index, _including(window, value, loads, held if number else None))
            yield Job(MapReduce(axes, (store,), kernel.origins), job.condition)
        kernel = kernel.substitute({value: held})
    yield from _stores_swept(kernel, job.condition, limits)


def _jump(access: Load | Store) -> int:
    """The bytes over which values and divisions may move an access, wherever its axes stand."""
    moves = (abs(c) * (atom.high - atom.low) for atom, c in access.index.terms if not isinstance(atom, Axis))
    return bundle_bytes(access.buffer, sum(moves))


def _jumping(kernel: Kernel, limits: AdapterLimits) -> list[Load | Store]:
    """The accesses whose jumps do not fit in a bundle. Room there goes first to those that would cost most to hold."""
    room, far = limits.shuffled_bytes, set()
    for access in sorted(kernel.accesses, key=lambda access: -volume(access.index.axes)):
        if _jump(access) <= room:
            room -= _jump(access)
        else:
            far.add(access)
    return [access for access in kernel.accesses if access in far]


def _next_to_hold(kernel: Kernel, jumping: Sequence[Load], pages: int) -> tuple[Load | Reduction, list[Load]]:
    """The smallest value that can be computed by one sweep and holds the smallest load, and its loads that jump.

    A load has every axis of those that its index uses, and comes after them, so they are held first.
    """
    load = min(jumping, key=lambda load: volume(load.axes))
    choices: list[tuple[Load | Reduction, list[Load]]] = [(load, [load])]
    for total in () if isinstance(kernel, Contraction) else kernel.expressions:
        if isinstance(total, Reduction) and load.axes <= total.body.axes:
            terms = set(walk([total.body]))
            loads = [x for x in jumping if x in terms]
            if load in loads and len(loads) <= pages and all(_in_step(x, load) for x in loads):
                choices.append((total, loads))
    return min(choices, key=lambda choice: volume(choice[0].axes))


def _in_step(a: Load, b: Load) -> bool:
    """Whether two loads enter and leave each window together, as those of a table and its tangent do."""
    return a.index is b.index and a.dtype.itemsize == b.dtype.itemsize and a.buffer.size == b.buffer.size


def _including(window: Span, value: Load | Reduction, loads: Sequence[Load], so_far: Load | None) -> Expr:
    """The value as the earlier windows left it, and with what `loads` find in this one."""
    place = as_value(loads[0].index)
    inside = op("and", op("le", window.start, place), op("lt", place, window.stop))
    index = clamp(op("sub", place, window.start), window.stop - window.start) + window.start
    confined = {load: Load(load.buffer, index) for load in loads}
    if isinstance(value, Load):
        return op("select", inside, confined[value], so_far) if so_far else confined[value]
    (term,) = substitute([value.body], confined)
    nothing = const(identity(value.op, value.dtype), value.dtype)
    part = Reduction(value.op, op("select", inside, term, nothing), value.over)
    return op(value.op, so_far, part) if so_far else part


def _stores_swept(kernel: Kernel, condition: Expr | None, limits: AdapterLimits) -> list[Job]:
    """A scatter is itself run for each window. Any other kernel stores to a plain buffer, which is copied to each."""

    def sweep(store: Store, kernel: Kernel) -> list[Job]:
        return [Confined(kernel, condition, window=window) for window in _windows(store, limits)]

    jumping = _jumping(kernel, limits)
    far = [number for number, store in enumerate(kernel.stores) if store in jumping]
    if far and isinstance(kernel, Scatter | Runs):
        return sweep(kernel.stores[0], kernel)
    stores, later = list(kernel.stores), list[Job]()
    for number in far:
        store = stores[number]
        held = fresh_element(store.value.dtype, axes := (*kernel.axes, *store.inner))
        stores[number] = Store(held.buffer, held.index, store.value, store.inner)
        later += sweep(store, MapReduce(axes, (Store(store.buffer, store.index, held),), kernel.origins))
    return [Job(dataclasses.replace(kernel, stores=tuple(stores)), condition), *later]


def _window_pages(limits: AdapterLimits) -> int:
    return max(1, limits.buffers - _RESERVED)


def _windows(access: Load | Store, limits: AdapterLimits, shared_by: int = 1) -> list[Span]:
    buffer, count = access.buffer, _window_pages(limits) // shared_by
    elements = limits.page // buffer.dtype.itemsize
    firsts = Span.of(access).pages(limits.page)[::count]
    return [Span(buffer, first * elements, min((first + count) * elements, buffer.size)) for first in firsts]
