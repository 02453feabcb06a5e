"""Telling whether two fits follow the same learning rates.

A schedule is code, so it is known by the rates that it gives. A longer fit usually stretches its schedule. Between
fits of different lengths, therefore, only the height of the schedule is compared.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import wholestep as ws

# The steps at which an optimiser's schedule is sampled: four in each doubling, up to 2**24.
_SAMPLED_STEPS = (0, *sorted({round(2 ** (quarter / 4)) for quarter in range(4 * 24 + 1)}))
_ROUNDING = 1e-5  # the relative difference that another machine's arithmetic may make
_SAMPLING_ERROR = 0.1  # the share by which the samples may miss a schedule's peak


def sample(schedule: Callable[[Any], Any]) -> list[float]:
    """An optimiser's schedule at the sampled steps, as far as it is defined."""
    # A table of rates ends somewhere, and the step itself reports any real fault of the schedule.
    with contextlib.suppress(Exception):
        at_once = ws.vmap(lambda step: ws.asarray(schedule(step)))(ws.asarray(_SAMPLED_STEPS, dtype=ws.int32))
        return [float(rate) for rate in at_once.tolist()]
    rates = []
    with contextlib.suppress(Exception):
        for step in _SAMPLED_STEPS:
            rates.append(float(schedule(ws.asarray(step, dtype=ws.int32))))
    return rates


def schedule_change(before: Sequence[float], now: Sequence[float], *, stretched: bool) -> str | None:
    """How two results of `sample` differ, or None if they do not."""
    if not (before and now):
        return None
    if stretched:
        old, new = _first_peak(before), _first_peak(now)
        same = _close(old, new, _ROUNDING if (old, new) == (before[0], now[0]) else _SAMPLING_ERROR)
        return None if same else f"peaked at {old:.3g}, and now peaks at {new:.3g}"
    noise = _ROUNDING * _first_peak(before)
    for step, old, new in zip(_SAMPLED_STEPS, before, now, strict=False):
        if not _close(old, new) and abs(old - new) > noise:
            return f"was {old:.6g} at step {step:,}, and is now {new:.6g}"
    return None


class RateLog:
    """The `learning_rate` function of a fit, with a record of the first, the highest and the latest rate above zero.

    The function is the user's plain Python, so it is asked only about places that the fit goes through.
    """

    def __init__(self, function: Callable[[int, int], float]) -> None:
        self._function = function
        self.points: list[list[Any]] = []  # [batch, epoch, rate] of those three

    def __call__(self, batch: int, epoch: int) -> float:
        rate = self._function(batch, epoch)
        with contextlib.suppress(TypeError, ValueError):  # the loop refuses what is not a number
            if (value := float(rate)) > 0:
                point = [batch, epoch, value]
                first, highest, _ = self.points or [point] * 3
                self.points = [first, point if value > highest[2] else highest, point]
        return rate

    def go_on_from(self, before: Sequence[Sequence[Any]]) -> None:
        """Carry on the record of an earlier fit, with this function's rates at its places."""
        with contextlib.suppress(LookupError):
            for batch, epoch, _ in before:
                self(batch, epoch)

    def change(self, before: Sequence[Sequence[Any]], *, stretched: bool, may_have_state: bool) -> str | None:
        """How the function differs from the one that left the points `before`, or None if it does not."""
        if not before:
            return None
        first, highest, latest = before
        try:
            at_first, at_latest = (float(self._function(batch, epoch)) for batch, epoch, _ in (first, latest))
            differs = not _close(first[2], at_first), not _close(latest[2], at_latest)
            is_rescaled = all(differs) and _close(at_first / first[2], at_latest / latest[2])
            if not stretched:
                refused = all(differs) if may_have_state else any(differs)
            elif highest[2] > first[2]:  # a warm-up, which may have been stretched too
                refused = is_rescaled and latest != highest
            elif first[1] != latest[1] and is_rescaled:
                refused = True
            else:
                refused = differs[0] and not self._decays_later(first[2], at_first, epochs=latest[1])
        except LookupError:  # a table that covers only what is still to do
            return None
        if not refused:
            return None
        (batch, epoch, old), new = (first, at_first) if differs[0] else (latest, at_latest)
        return f"({batch}, {epoch}) was {old:.6g}, and is now {new:.6g}"

    def _decays_later(self, old: float, new: float, *, epochs: int) -> bool:
        """Whether a first rate has risen no more than it would by stretching a decay that begins in the first epoch."""
        return old < new < old * (1 - _ROUNDING + 1 / max(epochs - 1, 1)) and self._function(0, epochs + 1) < new


def _first_peak(rates: Sequence[float]) -> float:
    """The rate where a schedule first falls. Past the end of its fit, a schedule may well rise again."""
    return next((rate for rate, following in itertools.pairwise(rates) if not following >= rate), rates[-1])


def _close(old: float, new: float, tolerance: float = _ROUNDING) -> bool:
    return math.isclose(old, new, rel_tol=tolerance) or (math.isnan(old) and math.isnan(new))
