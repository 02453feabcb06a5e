"""A stable sort of unsigned keys, as kernels in which every element works out where it belongs.

Each element first counts those before it in a short run. Then runs are merged, four at a time, by binary search.
There are no atomics and nothing waits, so the work is the same whatever the keys are.
"""

from collections.abc import Callable

import numpy as np

from wholestep._backends.gpu.threads import ceil_div, within
from wholestep._compiler.expr import Buffer, Expr, cast, const, op
from wholestep._compiler.index import Axis, Load, Reduction, clamp, new_axis, position
from wholestep._compiler.plan import Kernel, MapReduce, Store
from wholestep._graph.core import Origin

_UINT32 = np.dtype(np.uint32)
# Up to this many keys are ranked by counting alone, with no merge.
_MAX_KEYS_IN_ONE_RUN = 2048
_KEYS_PER_FIRST_RUN = 128
_RUNS_PER_MERGE = 4


def sort(keys: Buffer, origins: tuple[Origin, ...]) -> tuple[list[Kernel], Buffer, Buffer]:
    """Kernels that sort fewer than 2**31 keys, the buffer of sorted keys, and that of their first positions."""
    count = keys.size
    kernels: list[Kernel] = []

    def move(keys: Buffer, order: Buffer | None, rank: Callable[[Buffer, Axis, int], Expr]) -> tuple[Buffer, Buffer]:
        element = new_axis(count)
        place = clamp(rank(keys, element, run), count)
        source = Load(order, element) if order else position(element, _UINT32)
        stores = (
            Store(Buffer(keys.dtype, count), place, Load(keys, element)),
            Store(Buffer(_UINT32, count), place, source),
        )
        kernels.append(MapReduce((element,), stores, origins))
        return stores[0].buffer, stores[1].buffer

    run = count if count <= _MAX_KEYS_IN_ONE_RUN else _KEYS_PER_FIRST_RUN
    keys, order = move(keys, None, _rank_in_run)
    while run < count:
        keys, order = move(keys, order, _rank_among_runs)
        run *= _RUNS_PER_MERGE
    return kernels, keys, order


def _rank_in_run(keys: Buffer, element: Axis, run: int) -> Expr:
    start, step = element // run * run, new_axis(run)
    other = position(start + step, _UINT32)
    key, other_key = Load(keys, element), Load(keys, within(start + step, keys.size))
    before = op(
        "select", op("lt", other, position(element, _UINT32)), op("le", other_key, key), op("lt", other_key, key)
    )
    if keys.size % run:
        before = op("and", before, op("lt", other, keys.size))
    return op("add", position(start, _UINT32), Reduction("add", cast(before, _UINT32), (step,)))


def _rank_among_runs(keys: Buffer, element: Axis, run: int) -> Expr:
    ways = min(_RUNS_PER_MERGE, ceil_div(keys.size, run))
    first = position(element // (run * ways) * (run * ways), _UINT32)
    own = op("sub", position(element // run * run, _UINT32), first)
    rank = op("sub", position(element, _UINT32), own)
    for offset in range(1, ways):
        other = op("rem", op("add", own, offset * run), ways * run)
        # Equal keys in an earlier run go first, which keeps the sort stable.
        bound = op("add", Load(keys, element), cast(op("lt", other, own), keys.dtype))
        rank = op("add", rank, _count_below(keys, op("add", first, other), run, bound))
    return rank


def _count_below(keys: Buffer, start: Expr, run: int, bound: Expr) -> Expr:
    """How many keys are less than `bound` in the sorted run at `start`. The end of the keys may cut it short."""
    end = op("min", op("add", start, run), keys.size)
    found: Expr = const(0, _UINT32)
    for bit in reversed(range(run.bit_length())):
        last = op("add", op("add", start, found), 2**bit - 1)
        less = op("and", op("lt", last, end), op("lt", Load(keys, clamp(last, keys.size)), bound))
        found = op("select", less, op("add", found, 2**bit), found)
    return found
