"""Copying a kernel's smallest operands side by side into one buffer, so that they take one binding."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from wholestep._backends.gpu.control import Job
from wholestep._backends.gpu.scatter import Runs
from wholestep._backends.webgpu.limits import AdapterLimits
from wholestep._backends.webgpu.pages import Span, confined_buffer, pages_reached
from wholestep._compiler.expr import Buffer, Expr, bitcast, cast, op, substitute, walk
from wholestep._compiler.index import Index, Load, counter, loop_axes
from wholestep._compiler.plan import Contraction, Kernel, MapReduce, Scatter, Store
from wholestep._graph.core import DType

_WORD, _LONG = np.dtype(np.uint32), np.dtype(np.uint64)


def bundled(job: Job, limits: AdapterLimits) -> list[Kernel] | None:
    """The kernel between copies into and out of a bundle, if a bundle of one page makes it fit."""
    kernel, reached = job.kernel, pages_reached(job, limits.page)
    spans = _merged(map(Span.of, kernel.accesses))
    fixed = {confined_buffer(job), *(load.buffer for load in job.flags)} | _plainly_accessed(kernel)
    sizes = {buffer: sum(_length(span) for span in each) for buffer, each in spans.items() if buffer not in fixed}
    excess = sum(map(len, reached.values())) + 1 - limits.buffers
    chosen: list[Span] = []
    for buffer in sorted(sizes, key=lambda buffer: sizes[buffer] * (1 + (buffer in kernel.writes))):
        if excess > 0:
            chosen += spans[buffer]
            excess -= len(reached[buffer])
    if excess > 0 or sum(_length(span) for span in chosen) * _WORD.itemsize > limits.page:
        return None
    bundle = _Bundle(chosen)
    written = [span for span in chosen if span.buffer in kernel.writes]
    return [*bundle.copies(chosen, kernel, inward=True), bundle.redirect(kernel), *bundle.copies(written, kernel)]


def _plainly_accessed(kernel: Kernel) -> set[Buffer]:
    """The buffers that a schedule loads or updates by itself, and so must keep their dtypes."""
    if isinstance(kernel, Contraction):
        return {x.buffer for x in walk([kernel.total]) if isinstance(x, Load)}
    return set(kernel.writes) if isinstance(kernel, Scatter | Runs) else set()


def _merged(spans: Iterable[Span]) -> dict[Buffer, list[Span]]:
    merged: dict[Buffer, list[Span]] = {}
    for span in sorted(spans, key=lambda span: span.start):
        earlier = merged.setdefault(span.buffer, [])
        if earlier and span.start <= earlier[-1].stop:
            earlier[-1] = Span(span.buffer, earlier[-1].start, max(earlier[-1].stop, span.stop))
        else:
            earlier.append(span)
    return merged


class _Bundle:
    """Spans of several buffers in one buffer of words."""

    def __init__(self, spans: Sequence[Span]) -> None:
        self._starts: dict[Span, int] = {}
        size = 0
        for span in spans:
            self._starts[span], size = size, size + _length(span)
        self._buffer = Buffer(_WORD, size)

    def copies(self, spans: Sequence[Span], kernel: Kernel, *, inward: bool = False) -> Iterator[Kernel]:
        for span in spans:
            step = counter(span.stop - span.start)
            there = Load(span.buffer, step + span.start)
            if inward:
                stores = self._stores(Store(span.buffer, there.index, there), span)
            else:
                stores = [Store(span.buffer, there.index, self._load(there.index, span))]
            yield MapReduce(loop_axes([step]), tuple(stores), kernel.origins)

    def redirect(self, kernel: Kernel) -> Kernel:
        """The kernel with the bundle in place of its spans."""
        loads: dict[Expr, Expr] = {}
        for load in kernel.loads:  # each comes after those that its index uses
            if span := self._holding(load):
                loads[load] = self._load(substitute([load.index], loads)[0], span)
        spans = list(map(self._holding, kernel.stores))
        kernel = kernel.substitute(loads)
        stores = (self._stores(x, span) if span else [x] for x, span in zip(kernel.stores, spans, strict=True))
        return dataclasses.replace(kernel, stores=tuple(store for each in stores for store in each))

    def _holding(self, access: Load | Store) -> Span | None:
        inner = Span.of(access)
        return next((x for x in self._starts if x.buffer is inner.buffer and x.start <= inner.start < x.stop), None)

    def _place(self, index: Index, span: Span) -> Index:
        return (index - span.start) * _words(span.buffer.dtype) + self._starts[span]

    def _load(self, index: Index, span: Span) -> Expr:
        dtype, place = span.buffer.dtype, self._place(index, span)
        low = Load(self._buffer, place)
        if dtype.itemsize == 8:
            high = cast(Load(self._buffer, place + 1), _LONG)
            return bitcast(op("or", cast(low, _LONG), op("shl", high, 32)), dtype)
        return bitcast(low, dtype) if dtype.itemsize == 4 else cast(low, dtype)

    def _stores(self, store: Store, span: Span) -> list[Store]:
        value, place = store.value, self._place(store.index, span)
        if value.dtype.itemsize == 8:
            words = [cast(bitcast(value, _LONG), _WORD), cast(op("shr", bitcast(value, _LONG), 32), _WORD)]
        else:
            words = [bitcast(value, _WORD) if value.dtype.itemsize == 4 else cast(value, _WORD)]
        return [Store(self._buffer, place + i, word, store.inner) for i, word in enumerate(words)]


def _words(dtype: DType) -> int:
    return 2 if dtype.itemsize == 8 else 1


def _length(span: Span) -> int:
    """The words that it takes in a bundle, where no element is packed."""
    return (span.stop - span.start) * _words(span.buffer.dtype)
