"""Placing scratch buffers in one block of memory, reusing the space of those that are no longer needed."""

import bisect
from collections.abc import Iterable, Sequence

from wholestep._compiler.expr import Buffer
from wholestep._compiler.plan import Branch, Plan, Repetition, Step, unique


def scratch(plan: Plan) -> list[Buffer]:
    """The buffers that are neither inputs nor outputs."""
    external = {*plan.inputs, *plan.outputs}
    return [buffer for buffer in unique(b for step in plan.steps for b in step.writes) if buffer not in external]


def place(
    steps: Sequence[Step], buffers: Iterable[Buffer], alignment: int = 64, gap: int = 0
) -> tuple[dict[Buffer, int], int]:
    """The offset of each buffer in bytes, and the size of the whole. At least `gap` bytes follow each buffer."""
    lifetimes = _lifetimes(steps)
    sizes = {buffer: -(-(buffer.bytes + gap) // alignment) * alignment for buffer in buffers}
    # Within a step, allocations (0) sort before releases (1), so that a result never overlaps its own operand.
    events = sorted(
        (lifetimes[buffer][is_release], is_release, n) for n, buffer in enumerate(sizes) for is_release in (0, 1)
    )
    listed = list(sizes)
    offsets: dict[Buffer, int] = {}
    free = _FreeList()
    for _, is_release, n in events:
        if is_release:
            free.release(offsets[listed[n]], sizes[listed[n]])
        else:
            offsets[listed[n]] = free.take(sizes[listed[n]])
    return offsets, free.end


class _FreeList:
    """The free spans below `end`, as sorted (start, stop) pairs that do not touch."""

    def __init__(self) -> None:
        self.end = 0
        self._spans: list[tuple[int, int]] = []

    def take(self, size: int) -> int:
        fitting = [span for span in self._spans if span[1] - span[0] >= size]
        at_end = [span for span in self._spans[-1:] if span[1] == self.end]
        start, stop = min(fitting or at_end or [(self.end, self.end)], key=lambda span: span[1] - span[0])
        if stop > start:
            self._spans.remove((start, stop))
        if stop > start + size:
            bisect.insort(self._spans, (start + size, stop))
        self.end = max(self.end, start + size)
        return start

    def release(self, start: int, size: int) -> None:
        stop = start + size
        first = last = bisect.bisect(self._spans, (start, stop))
        if first > 0 and self._spans[first - 1][1] == start:
            first -= 1
            start = self._spans[first][0]
        if last < len(self._spans) and self._spans[last][0] == stop:
            stop = self._spans[last][1]
            last += 1
        self._spans[first:last] = [(start, stop)] if stop > start else []


def _lifetimes(steps: Sequence[Step]) -> dict[Buffer, list[int]]:
    """The first and last moment at which each buffer is in use."""
    spans: dict[Buffer, list[int]] = {}
    now = 0

    def touch(buffers: Iterable[Buffer]) -> None:
        nonlocal now
        now += 1
        for buffer in buffers:
            spans.setdefault(buffer, [now, now])[1] = now

    def visit(steps: Sequence[Step]) -> None:
        for step in steps:
            if not isinstance(step, Repetition | Branch):
                touch((*step.reads, *step.writes))
                continue
            touch([step.control if isinstance(step, Repetition) else step.flag])
            from_outside = [buffer for buffer in (*step.reads, *step.writes) if buffer in spans]
            refilled = {buffer for buffer in step.writes if buffer not in spans}
            start = now
            for body in step.bodies:
                visit(body)
            touch(from_outside)  # The next iteration needs them again.
            for buffer in refilled:
                entered.setdefault(buffer, []).append((start, now))

    entered: dict[Buffer, list[tuple[int, int]]] = {}
    visit(steps)
    # A buffer that a loop fills row by row for a later step must keep its earlier rows throughout the loop.
    for buffer, loops in entered.items():
        for start, stop in loops:
            if spans[buffer][1] > stop:
                spans[buffer][0] = min(spans[buffer][0], start)
    return spans
