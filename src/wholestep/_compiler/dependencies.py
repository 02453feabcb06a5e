"""Which steps must come before which, and the two things done with that: merging steps, and ordering them."""

import collections
import heapq
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Generic, TypeVar

from wholestep._compiler.expr import Buffer
from wholestep._compiler.plan import CallHost, Guard, Kernel, Step, holds

_Item = TypeVar("_Item")
# Giving up on a longer search only loses a merge, and keeps the pass linear.
_MAX_VERTICES_SEARCHED = 64


class Vertex(Generic[_Item]):
    """One step, or several that have been merged. `rank` is the place of the earliest.

    A merge may not move the vertex ahead of any step whose rank is less than `barrier_rank`.
    """

    def __init__(self, item: _Item, rank: int, barrier_rank: int) -> None:
        self.item = item
        self.rank = rank
        self.barrier_rank = barrier_rank
        self.before: set[Vertex[_Item]] = set()
        self.after: set[Vertex[_Item]] = set()
        self._merged_into: Vertex[_Item] | None = None

    def current(self) -> "Vertex[_Item]":
        vertex = self
        while vertex._merged_into:
            vertex = vertex._merged_into
        return vertex


class Dependencies(Generic[_Item]):
    """The dependency graph of steps, which must be added in a valid order.

    A step that may raise counts as reading the `guarded` buffers, so that they are overwritten only after it.
    """

    def __init__(self, guarded: Collection[Buffer] = ()) -> None:
        self._guarded = guarded
        self._vertices: list[Vertex[_Item]] = []
        self._barrier_ranks: dict[object, int] = {}  # Each barrier has the rank of the first kernel behind it.
        self._last_host_call: list[Vertex[_Item]] = []  # It is empty until there is one.
        self._guards_since: list[Vertex[_Item]] = []
        self._writer: dict[Buffer, Vertex[_Item]] = {}
        # These are the steps that have read each buffer since it was last written.
        self.readers: dict[Buffer, list[Vertex[_Item]]] = collections.defaultdict(list)

    def add(self, step: Step, item: _Item) -> Vertex[_Item]:
        rank = len(self._vertices)
        barriers = step.barriers if isinstance(step, Kernel) else ()
        vertex = Vertex(item, rank, max((self._barrier_ranks.setdefault(x, rank) for x in barriers), default=0))
        self._vertices.append(vertex)
        reads = self.reads(step)
        earlier = [self._writer[buffer] for buffer in (*reads, *step.writes) if buffer in self._writer]
        for buffer in step.writes:
            earlier += self.readers.pop(buffer, [])
            self._writer[buffer] = vertex
        for buffer in reads:
            self.readers[buffer].append(vertex)
        if holds(step, CallHost):
            earlier += self._last_host_call + self._guards_since
            self._last_host_call, self._guards_since = [vertex], []
        elif holds(step, Guard):
            earlier += self._last_host_call
            self._guards_since.append(vertex)
        for other in earlier:
            _link(other.current(), vertex)
        return vertex

    def reads(self, step: Step) -> Sequence[Buffer]:
        """The buffers that must not be overwritten until the step has run."""
        return [*step.reads, *self._guarded] if self._guarded and holds(step, (Guard, CallHost)) else step.reads

    def merge(
        self, vertex: Vertex[_Item], others: Iterable[Vertex[_Item]], join: Callable[[_Item, _Item], _Item | None]
    ) -> None:
        """Merge `vertex` with each of `others`, the latest first, if no step must run between and `join` agrees."""
        for other in sorted({other.current() for other in others}, key=lambda other: -other.rank):
            if other is vertex or _has_indirect_path(other, vertex) or _has_indirect_path(vertex, other):
                continue
            if self._crosses_barrier(vertex, other):
                continue
            first, second = (vertex, other) if other in vertex.after else (other, vertex)
            if (item := join(first.item, second.item)) is not None:
                vertex.item, vertex.rank, other._merged_into = item, min(vertex.rank, other.rank), vertex
                vertex.barrier_rank = max(vertex.barrier_rank, other.barrier_rank)
                for before in other.before:
                    before.after.remove(other)
                    _link(before, vertex)
                for after in other.after:
                    after.before.remove(other)
                    _link(vertex, after)

    def ordered(
        self,
        waits: Sequence[tuple[Vertex[_Item], Collection[Vertex[_Item]]]] = (),
        earlier_ranks: Mapping[Vertex[_Item], int] | None = None,
    ) -> list[Vertex[_Item]]:
        """The vertices in an order close to their ranks, with what each needs moved up in front of it.

        Each of `waits` asks for a vertex to come after some others. They are honoured until that is impossible.
        `earlier_ranks` moves some vertices up to other ranks.
        """
        vertices = [vertex for vertex in self._vertices if vertex.current() is vertex]
        needed_by_rank: dict[Vertex[_Item], int] = {}
        for vertex in reversed(_sort(vertices, lambda vertex: vertex.rank, ())):
            rank = earlier_ranks.get(vertex, vertex.rank) if earlier_ranks else vertex.rank
            needed_by_rank[vertex] = min([rank, *(needed_by_rank[after] for after in vertex.after)])
        return _sort(vertices, needed_by_rank.__getitem__, waits)

    def _crosses_barrier(self, a: Vertex[_Item], b: Vertex[_Item]) -> bool:
        """Whether merging would move the later vertex ahead of a step that comes before its barrier."""
        earlier, later = (a, b) if a.rank < b.rank else (b, a)
        passed = (self._vertices[rank].current() for rank in reversed(range(earlier.rank, later.barrier_rank)))
        return any(vertex.rank > earlier.rank and vertex is not later for vertex in passed)


def _link(before: Vertex[_Item], after: Vertex[_Item]) -> None:
    if before is not after:
        before.after.add(after)
        after.before.add(before)


def _has_indirect_path(start: Vertex[_Item], end: Vertex[_Item]) -> bool:
    """Whether `end` may depend on `start` through some third vertex."""
    seen = start.after - {end}
    frontier = list(seen)
    while frontier:
        found = frontier.pop().after - seen
        seen |= found
        if end in found or len(seen) > _MAX_VERTICES_SEARCHED:
            return True
        frontier += found
    return False


def _sort(
    vertices: list[Vertex[_Item]],
    key: Callable[[Vertex[_Item]], int],
    waits: Sequence[tuple[Vertex[_Item], Collection[Vertex[_Item]]]],
) -> list[Vertex[_Item]]:
    needs = {vertex: len(vertex.before) for vertex in vertices}
    unmet_waits = dict.fromkeys(vertices, 0)
    waiters = collections.defaultdict(list)
    for vertex, others in waits:
        for other in others:
            unmet_waits[vertex] += 1
            waiters[other].append(vertex)
    # A vertex that still waits sorts behind every other, and is pushed again when its wait is over.
    heap: list[tuple[bool, int, int]] = []
    by_rank = {vertex.rank: vertex for vertex in vertices}

    def offer(vertex: Vertex[_Item]) -> None:
        if needs[vertex] == 0:
            heapq.heappush(heap, (unmet_waits[vertex] > 0, key(vertex), vertex.rank))

    for vertex in vertices:
        offer(vertex)
    order = []
    while heap:
        if needs[vertex := by_rank[heapq.heappop(heap)[2]]] < 0:
            continue
        needs[vertex] = -1
        order.append(vertex)
        for after in vertex.after:
            needs[after] -= 1
            offer(after)
        for waiter in waiters[vertex]:
            unmet_waits[waiter] -= 1
            if not unmet_waits[waiter]:
                offer(waiter)
    assert len(order) == len(vertices), "the steps depend on each other in a cycle"
    return order
