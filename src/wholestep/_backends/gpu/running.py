"""Long running totals, in blocks: total each block, take the running total of those, and then fill the blocks in."""

import dataclasses

from wholestep._backends.gpu.threads import FULL_DEVICE, ceil_div
from wholestep._compiler.expr import Buffer, Expr, Op, op, substitute
from wholestep._compiler.index import Index, Load, Reduction, constant, counter, flatten, loop_axes, new_axis, volume
from wholestep._compiler.plan import Kernel, MapReduce, Scatter, Store

_TERMS_PER_BLOCK = 64
# One thread adds this many terms faster than the launches for blocks could, and more if other rows fill the device.
_MAX_SERIAL_TERMS = 256
_MAX_SERIAL_TERMS_ON_FULL_DEVICE = 1024


def is_running(kernel: Scatter) -> bool:
    return any(load.buffer is kernel.stores[0].buffer for load in kernel.loads)


def parallel_running(kernel: Scatter) -> list[Kernel]:
    """Kernels that do the same as `buffer[t] = op(buffer[t - 1], term[t])`, none of which loops for long."""
    (store,) = kernel.stores
    points = volume(kernel.axes)
    if volume(store.inner) <= (_MAX_SERIAL_TERMS_ON_FULL_DEVICE if points >= FULL_DEVICE else _MAX_SERIAL_TERMS):
        return [kernel]
    (time,) = store.inner
    name, previous, term = _recurrence(kernel)
    blocks = ceil_div(time.size, _TERMS_PER_BLOCK)

    def at(t: Index, expr: Expr) -> Expr:
        moved: Expr = substitute([expr], {time: t})[0]
        return moved

    def stored(t: Index, value: Expr, *inner: Index) -> tuple[Store]:
        return (Store(store.buffer, substitute([store.index], {time: t})[0], value, loop_axes(inner)),)

    # before[b] is the running total up to the start of block b.
    before = Buffer(store.buffer.dtype, blocks * points)
    point = flatten(kernel.axes, [axis.size for axis in kernel.axes])
    block, step = new_axis(blocks - 1), new_axis(_TERMS_PER_BLOCK)
    own, following = block * points + point, (block + 1) * points + point
    block_total = Reduction(name, at(block * _TERMS_PER_BLOCK + step, term), (step,))
    summed = Store(before, following, op(name, Load(before, own), Load(before, following)), (block,))
    kernels = [
        MapReduce(kernel.axes, (Store(before, point, at(constant(0), previous)),), kernel.origins),
        MapReduce((block, *kernel.axes), (Store(before, following, block_total),), kernel.origins),
        *parallel_running(Scatter(kernel.axes, (summed,), kernel.origins, None)),
    ]
    every = new_axis(blocks)
    first = op(name, Load(before, every * points + point), at(every * _TERMS_PER_BLOCK, term))
    kernels.append(MapReduce((every, *kernel.axes), stored(every * _TERMS_PER_BLOCK, first), kernel.origins))
    full, rest = divmod(time.size, _TERMS_PER_BLOCK)
    for which, length in ((counter(full), _TERMS_PER_BLOCK), (constant(full), rest)):
        if length > 1:
            later = counter(length - 1)
            t = which * _TERMS_PER_BLOCK + later + 1
            stores = stored(t, at(t, store.value), later)
            kernels.append(dataclasses.replace(kernel, axes=(*loop_axes([which]), *kernel.axes), stores=stores))
    return kernels


def _recurrence(kernel: Scatter) -> tuple[str, Expr, Expr]:
    """The operation, the load of the total so far, and the new term."""
    (store,) = kernel.stores
    if kernel.op:
        return kernel.op, store.value, Load(store.buffer, store.index)
    assert isinstance(store.value, Op)
    a, b = store.value.args
    first = isinstance(a, Load) and a.buffer is store.buffer and a.index is not store.index
    return (store.value.name, a, b) if first else (store.value.name, b, a)
