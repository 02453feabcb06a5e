"""The schedule for maps, reductions and row kernels: a team of threads, often of one, for each point."""

from collections.abc import Sequence
from typing import Any

from wholestep._backends.gpu.program import Limits
from wholestep._backends.gpu.reductions import Team, main_load, resolve
from wholestep._backends.gpu.threads import (
    FULL_DEVICE,
    WARP,
    Body,
    below,
    ceil_div,
    define_point,
    fresh_element,
    only_if,
    power_of_two,
)
from wholestep._compiler.expr import Expr, walk
from wholestep._compiler.index import Axis, Load, Reduction, constant, new_axis, volume
from wholestep._compiler.loops import For, Let, Statement, Write
from wholestep._compiler.plan import Kernel, MapReduce, Store

# One thread handles a row this short, because neighbouring rows then share its cache lines.
_MAX_SINGLE_THREAD_ROW = 16
# A team grows until the device is full, as long as each thread keeps the smaller number of a row's elements.
# On a full device, it still grows until no thread has more than the larger number.
_MIN_ELEMENTS_PER_THREAD = 4
_MAX_ELEMENTS_PER_THREAD = 64


def schedule_rows(kernel: Kernel, limits: Limits) -> Body:
    """Each team computes the reductions of its point together, and then shares out the points of the inner axes."""
    points, size = volume(kernel.axes), _team_size(kernel, limits)
    teams = min(limits.threads // size, power_of_two(points))
    group, thread = new_axis(ceil_div(points, teams)), new_axis(teams * size)
    if size == 1:
        team_number, team = thread + 0, None
    elif runs_along_rows(kernel):
        team_number, team = thread // size, Team(size, thread % size, 1, thread, limits.has_shuffles)
    else:
        team_number, team = thread % teams, Team(size, thread // teams, teams, thread, limits.has_shuffles)
    point = group * teams + team_number
    member = team.member if team else constant(0)

    statements = define_point(kernel.axes, point)
    stores = _resolved(kernel.stores, kernel.axes, statements, team)
    writes: list[Statement] = []
    for same in by_inner_axes(stores):
        inner = same[0].inner
        if not inner:
            writes += only_if([below(member, 1)], _writes(same))
            continue
        iteration = new_axis(ceil_div(volume(inner), size))
        flat = iteration * size + member
        body = define_point(inner, flat)
        body += _writes(_resolved(same, (*kernel.axes, *inner), body, None))
        writes.append(For(iteration, only_if([below(flat, volume(inner))], body)))
    statements += only_if([below(point, points)], writes)
    return Body(group, thread, statements, tuple(team.memory.values()) if team else ())


def old_values_first(kernel: Kernel) -> list[Kernel]:
    """Kernels that do the same, in which what is updated in place is loaded only by the thread that stores it.

    A store with other inner axes is made later, or by other threads, so it gets a copy of the old value to load.
    """
    owners = {store.buffer: frozenset(store.inner) for store in kernel.stores}
    copies: list[Kernel] = []
    saved: dict[Expr, Expr] = {}
    for same in by_inner_axes(kernel.stores):
        inner = frozenset(same[0].inner)
        for load in walk(x for store in same for x in (store.index, store.value)):
            if isinstance(load, Load) and owners.get(load.buffer, inner) != inner and load not in saved:
                axes = tuple(sorted(load.axes, key=lambda axis: axis.serial))
                saved[load] = copy = fresh_element(load.dtype, axes)
                copies.append(MapReduce(axes, (Store(copy.buffer, copy.index, load),), kernel.origins))
    return [*copies, kernel.substitute(saved)] if saved else [kernel]


def row_reductions(kernel: Kernel) -> list[Reduction]:
    """The reductions that have one value at each point of the kernel."""
    return [x for x in kernel.expressions if isinstance(x, Reduction) and x.axes.issubset(kernel.axes)]


def row_length(kernel: Kernel) -> int:
    return max([*(x.count for x in row_reductions(kernel)), *(volume(store.inner) for store in kernel.stores)])


def runs_along_rows(kernel: Kernel) -> bool:
    """Whether memory is contiguous within a point's row, rather than from one point to the next."""
    if not kernel.axes:
        return True
    longest = max(row_reductions(kernel), key=lambda reduction: reduction.count, default=None)
    access = (longest and main_load(longest)) or max(kernel.stores, key=lambda store: volume(store.inner))
    return abs(access.index.stride(kernel.axes[-1]) or 0) > 1


def largest_team(kernel: Kernel, limits: Limits) -> int:
    """The most threads that one point can have while a warp still loads neighbouring elements."""
    side_by_side = 1 if runs_along_rows(kernel) else min(WARP, power_of_two(volume(kernel.axes)))
    return max(1, limits.threads // side_by_side)


def by_inner_axes(stores: Sequence[Store]) -> list[list[Store]]:
    groups: dict[frozenset[Axis], list[Store]] = {}
    for store in stores:
        groups.setdefault(frozenset(store.inner), []).append(store)
    return list(groups.values())


def _team_size(kernel: Kernel, limits: Limits) -> int:
    length, points, most = row_length(kernel), volume(kernel.axes), largest_team(kernel, limits)
    if length <= _MAX_SINGLE_THREAD_ROW:
        return 1
    size = min(WARP, most) if runs_along_rows(kernel) else 1
    while (
        size < most
        and length >= 2 * size * _MIN_ELEMENTS_PER_THREAD
        and (points * size < FULL_DEVICE or length > size * _MAX_ELEMENTS_PER_THREAD)
    ):
        size *= 2
    return size


def _resolved(
    stores: Sequence[Store], known: Sequence[Axis], statements: list[Statement], team: Team | None
) -> list[Store]:
    roots: list[Any] = resolve([x for store in stores for x in (store.index, store.value)], known, statements, team)
    return [Store(store.buffer, roots[2 * i], roots[2 * i + 1], store.inner) for i, store in enumerate(stores)]


def _writes(stores: Sequence[Store]) -> list[Statement]:
    """All values come before any store, because a kernel may update in place what it loads."""
    lets = [Let(x) for store in stores for x in (store.value, store.index)]
    return [*lets, *(Write(store.buffer, store.index, store.value) for store in stores)]
