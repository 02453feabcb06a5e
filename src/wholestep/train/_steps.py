"""The compiled programs of a trainer: one step, and several steps in a loop."""

import math
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

import wholestep as ws
from wholestep.train._agreement import require_whole_loss
from wholestep.train._batch import Batch
from wholestep.train._devices import is_gpu
from wholestep.train._ranks import Ranks
from wholestep.train._sliced import scan_between
from wholestep.train._state import TrainState
from wholestep.train._traced import TracedStep
from wholestep.train._weighing import Description, Descriptions
from wholestep.train._window import out_of_proportion, window_layout

_EXACT_LENGTHS = 4
# A signal is obeyed between native calls, so each runs for about this long at most. A GPU is given longer, because it
# can run part of a stack only by waiting for the host after each step.
_SECONDS_PER_RUN, _SECONDS_PER_GPU_RUN = 0.5, 5.0
# Until a step has been timed, a longer stack than this runs one step at a time.
_MAX_UNTIMED_STEPS = 32
_RATIO_TOLERANCE = 1e-4  # float32 sums of class weights round


# The new state; columns with an entry for each step: the losses, the rates, and then the values and the weights of each
# term; the loss's description; and whether the call included a compile. A plain tuple is the quickest to make.
Outcome: TypeAlias = tuple[TrainState, list[list[float]], Description, bool]


class _StateGrewError(Exception):
    """A step added totals to the state, and so cannot be the first of a loop."""


class Steps:
    """Runs `step(state, *batch)` on single batches and on stacks of them."""

    def __init__(self, step: Callable[..., Any], device: str, ranks: Ranks, batch_axis: int | None) -> None:
        self._step = TracedStep(step, ranks, batch_axis)
        self._device, self._is_gpu = device, is_gpu(device)
        self._descriptions = Descriptions()
        self._ratios: dict[str, list[float]] = {}  # by formula, of the weights that must stay in proportion
        self._programs: dict[Hashable, Callable[..., Any]] = {}
        self._lengths: set[int] = set()  # the numbers of steps that have a program
        self._seen: set[Hashable] = set()
        self._seconds_per_step: float | None = None

    def pieces(self, batch: Batch) -> Iterator[Batch]:
        """A stack, cut into the lengths that will be compiled.

        A loop's length is fixed when it is compiled. The first few lengths get a program each; later ones are put
        together from powers of two, so that odd intervals cannot cause a compile at every call.
        """
        if batch.steps == 1 or batch.steps in self._lengths or len(self._lengths) < _EXACT_LENGTHS:
            yield batch
            return
        start = 0
        while left := batch.steps - start:
            steps = max([1 << (left.bit_length() - 1), *(known for known in self._lengths if known <= left)])
            yield batch.part(start, steps)
            start += steps

    def steps_at_once(self, wanted: int) -> int:
        """How many of the steps to run in one native call. The answer depends on timing, and changes no result."""
        if self._seconds_per_step is None:
            return wanted if self._is_gpu or wanted <= _MAX_UNTIMED_STEPS else 1
        seconds = _SECONDS_PER_GPU_RUN if self._is_gpu else _SECONDS_PER_RUN
        return wanted if wanted * self._seconds_per_step <= seconds else max(1, int(seconds / self._seconds_per_step))

    def would_take_long(self, steps: int) -> bool:
        return steps * (self._seconds_per_step or 0.0) > _SECONDS_PER_RUN

    def run(self, state: TrainState, batch: Batch, span: range, rates: Sequence[float] | None) -> Outcome:
        """Take the steps of a stack that are in `span`, with a rate for each or for none. `state` is donated."""
        program, controls, has_span, key = self._prepare(batch, span, rates)
        compiled, began = key not in self._seen, time.perf_counter()
        checks_shares = compiled and not self._seen and self._step.ranks.size > 1
        whole_loss = self._whole_loss(state, batch) if checks_shares else None
        state, report, text = program(state, *batch.leaves, *controls)
        table = report._value.host()  # the quickest way to read an array, which matters to a step of microseconds
        columns = (table[:, span.start : span.stop] if has_span else table).tolist()
        if checks_shares:
            require_whole_loss(self._step.ranks, columns[0][0], whole_loss)
        if compiled:
            self._seen.add(key)
        else:
            self._seconds_per_step = (time.perf_counter() - began) / len(span)
        return state, columns, self._descriptions[text], compiled

    def _prepare(
        self, batch: Batch, span: range, rates: Sequence[float] | None
    ) -> tuple[Any, list[Any], bool, Hashable]:
        """The program, its arguments after the batch, whether it takes the span, and the key of its compiled form."""
        has_span = batch.steps > 1 and (len(span) < batch.steps or not self._is_gpu)
        form = batch.steps, batch.structure, rates is not None, has_span
        if (program := self._programs.get(form)) is None:
            program = self._programs[form] = self._compiled(_train_step(self._step, *form))
            self._lengths.add(batch.steps)
        controls: list[Any] = [np.array([span.start, span.stop], np.int32)] if has_span else []
        if rates is not None:
            controls.append(np.zeros(batch.steps, np.float32))
            controls[-1][span.start : span.stop] = rates
            controls[-1] = controls[-1].reshape(-1 if batch.steps > 1 else ())
        return program, controls, has_span, (form, batch.signature)

    def _compiled(self, train_step: Callable[..., Any]) -> Callable[..., Any]:
        return ws.jit(train_step, device=self._device, donate=0)

    def _whole_loss(self, state: TrainState, batch: Batch) -> float | None:
        """On rank 0, the loss as one process computes it, unless the whole batch is too much for one device."""
        if not self._step.ranks.leads:
            return None
        try:
            return float(ws.jit(self._step.loss, device=self._device)(state, batch.arguments))
        except MemoryError:
            return None

    def require_proportion(self, description: Description, weights: Sequence[Sequence[float]], done: int) -> None:
        """One gradient stands for several terms only while their weights keep their ratios, step after step."""
        by_step = zip(*(weights[place] for place in description.proportional), strict=True)
        for step, parts in enumerate(by_step, done + 1):
            if total := sum(parts):
                ratios = [part / total for part in parts]
                pairs = zip(ratios, self._ratios.setdefault(description.formula, ratios), strict=True)
                if not all(math.isclose(*pair, rel_tol=_RATIO_TOLERANCE) for pair in pairs):
                    raise out_of_proportion(step)


def _train_step(step: TracedStep, steps: int, structure: Any, takes_rate: bool, has_span: bool) -> Callable[..., Any]:
    """A function of the state, the batch's leaves, any span and any rate. Flat arguments are the quickest."""

    def loop(state: TrainState, stacks: Any, *span: ws.Array) -> tuple[TrainState, ws.Array, str]:
        texts = []

        def body(before: TrainState, x: Any) -> tuple[TrainState, ws.Array]:
            after, report, text = step(before, *x)
            texts.append(text)
            if window_layout(after) != window_layout(before):
                raise _StateGrewError
            return after, report

        state, reports = scan_between(span[0], span[1], body, state, stacks) if span else ws.scan(body, state, stacks)
        return state, reports.T, texts[-1]

    def train_step(state: TrainState, *arrays: Any) -> tuple[TrainState, ws.Array, str]:
        batch = ws.tree.unflatten(structure, arrays[: structure.num_leaves])
        given = batch, arrays[-1] if takes_rate else None
        if steps == 1:
            state, report, text = step(state, *given)
            return state, report[:, None], text
        span = ws.unstack(arrays[structure.num_leaves]) if has_span else ()
        try:
            return loop(state, given, *span)
        except _StateGrewError:
            if span:
                state, first, _ = step(state, *ws.tree.map(lambda x: x[span[0]], given))
                state, rest, text = loop(state, given, span[0] + 1, span[1])
                return state, rest.T.at[span[0]].set(first).T, text
            state, first, _ = step(state, *ws.tree.map(lambda x: x[0], given))
            state, rest, text = loop(state, ws.tree.map(lambda x: x[1:], given))
            return state, ws.concat([first[:, None], rest], axis=1), text

    return train_step
