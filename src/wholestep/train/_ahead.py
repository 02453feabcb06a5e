"""Keeping a GPU busy: each call is queued before the host has read the loss and the checks of the one before.

The queued call must do nothing if that one fails. So every call takes a *turn*, which is one bit on the device. A call
checks that the bit is what the host expects, and flips it if its losses are finite. The bit is donated, and a failed
check stops every write to donated memory. So after a bad label or loss, the next call leaves the state as it finds it.
"""

import dataclasses
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

import wholestep as ws
from wholestep._array.record import Record
from wholestep._backends.deferring import deferring_checks
from wholestep._backends.interface import DeviceArray
from wholestep.nn._labels import checked
from wholestep.train._batch import Batch
from wholestep.train._loop import Loop
from wholestep.train._ranks import Ranks
from wholestep.train._state import TrainState
from wholestep.train._steps import Outcome, Steps


class _Turn(Record):
    def __init__(self, turn_bit: Any) -> None:
        self.turn_bit = turn_bit


@dataclasses.dataclass
class _Started:
    """A call whose new state is already the loop's."""

    finish: Callable[[], Outcome]  # waits for the call
    key: Hashable = None  # of its compiled form, if another call of that form may be queued behind it


class StepsAhead(Steps):
    """The steps of one process on a GPU. It keeps `loop._state` valid, also when a call raises."""

    queued: _Started | None  # the call that must be run next

    def __init__(self, step: Callable[..., Any], loop: Loop, ranks: Ranks, batch_axis: int | None) -> None:
        super().__init__(step, loop._device, ranks, batch_axis)
        self._loop = loop
        self._bits = [ws.device_put(np.int32(bit), self._device) for bit in (0, 1)]
        self._in_place: dict[Hashable, bool] = {}  # by the keys of a compiled form and of the state
        self._finished_at = 0.0
        self._start_afresh()

    def run_ahead(self, batch: Batch, span: range, following: Batch | None) -> Outcome:
        """As `run` on the loop's state. The whole of `following`, which must be run next, may be queued meanwhile."""
        try:
            current, self.queued = self.queued or self._start(batch, span, self._loop._host_rates(len(span))), None
            if current.key is not None and following is not None:
                self.queued = self._start_behind(current, following)
            return current.finish()
        except BaseException:
            self._start_afresh()
            raise

    def _start_afresh(self) -> None:
        self._turn, self._expected = _Turn(np.zeros((), np.int32)), 0
        self.queued = None

    def _start_behind(self, current: _Started, batch: Batch) -> _Started | None:
        """Any error is kept for the batch's own turn, since the current call may have an earlier one."""
        span = range(batch.steps)
        try:
            rates = self._loop._host_rates(batch.steps, after=batch.steps)
            return self._start(batch, span, rates) if self._prepare(batch, span, rates)[-1] == current.key else None
        except Exception as error:
            failure = error

            def fail() -> Outcome:
                raise failure

            return _Started(fail)

    def _start(self, batch: Batch, span: range, rates: Sequence[float] | None) -> _Started:
        program, controls, has_span, key = self._prepare(batch, span, rates)
        compiled, began, before = key not in self._seen, time.perf_counter(), _flat_key(self._loop._state)
        arguments = self._bits[self._expected], *batch.leaves, *controls
        may_defer = self._in_place.get((key, before), False)
        with deferring_checks(may_defer) as deferral:
            state, self._turn, report, text = program(self._loop._state, self._turn, *arguments)
        self._loop._state, self._expected = state, 1 - self._expected
        if (key, before) not in self._in_place and before is _flat_key(state):
            # Only then is the state that a failed call returns the same as the one that it took.
            self._in_place[key, before] = program._prepare((state, self._turn, *arguments), {}).traced.replaces_donated
        storage, description = report._value.data, self._descriptions[text]
        table = storage.start_download() if isinstance(storage, DeviceArray) else report._value.host

        def finish() -> Outcome:
            if deferral.check is not None:
                deferral.check()
            columns = (table()[:, span.start : span.stop] if has_span else table()).tolist()
            previous, self._finished_at = self._finished_at, time.perf_counter()
            if compiled:
                self._seen.add(key)
            else:
                self._seconds_per_step = (self._finished_at - max(began, previous)) / len(span)
            return self._loop._state, columns, description, compiled

        # The host tests the ratios of proportional weights, and the turn knows nothing of that.
        return _Started(finish, key if deferral.check is not None and not description.proportional else None)

    def _compiled(self, train_step: Callable[..., Any]) -> Callable[..., Any]:
        def take_turn(state: TrainState, turn: _Turn, expected: ws.Array, *arrays: Any) -> tuple[Any, ...]:
            zero = checked(turn.turn_bit ^ expected, 1, "An earlier step has failed.")
            state, report, text = train_step(state, *arrays)
            return state, _Turn(ws.where(ws.isfinite(report[0]).all(), 1 - expected, expected) + zero), report, text

        take_turn.__name__ = train_step.__name__  # which messages show
        return ws.jit(take_turn, device=self._device, donate=(0, 1))


def _flat_key(state: TrainState) -> object:
    """What `jit` knows the structure and types of a state by, or None if it has not met this one."""
    return getattr(getattr(state, "_flat", None), "key", None)
