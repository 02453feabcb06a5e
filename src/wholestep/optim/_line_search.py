"""A search for a step that meets the strong Wolfe conditions: the value falls enough, and the slope has flattened.

The step grows until it brackets such a point, and the bracket then shrinks by cubic interpolation.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import wholestep as ws

_DECREASE = 1e-4  # the share of the fall that the first slope promises, which a step must achieve
_CURVATURE = 0.9  # the share of the first slope's size that may be left
# Near a minimum, values differ only by rounding. Within this many units of roundoff, the slope alone judges the fall.
_ROUNDING_UNITS = 8
_GROWTH = 4.0
_MARGIN = 0.1  # the share of a bracket at each end in which no step is tried, so that the bracket always shrinks


class Point(NamedTuple):
    step: ws.Array
    value: ws.Array
    slope: ws.Array


class _Search(NamedTuple):
    best: Point  # the lowest point whose value fell enough
    gradient: ws.Array  # at the best point
    limit: Point  # the other end of the bracket, at an infinite step until there is one
    next_step: ws.Array
    trials: ws.Array
    is_done: ws.Array


def search(
    evaluate: Callable[[ws.Array], tuple[ws.Array, ws.Array]],
    direction: ws.Array,
    value: ws.Array,
    gradient: ws.Array,
    first_step: ws.Array,
    max_trials: int,
) -> tuple[Point, ws.Array]:
    """The best point along `direction`, and its gradient. `evaluate(step)` gives a value and a gradient.

    The step is 0 if no trial was lower than the start. A trial whose value or slope is not finite counts as too far.
    """
    start = Point(ws.zeros_like(value), value, gradient @ direction)
    noise = _ROUNDING_UNITS * float(ws.finfo(value.dtype).eps) * ws.abs(value)

    def try_next(state: _Search) -> _Search:
        value, gradient = evaluate(state.next_step)
        trial, best = Point(state.next_step, value, gradient @ direction), state.best
        falls = value <= start.value + _DECREASE * trial.step * start.slope
        falls |= (value <= start.value + noise) & (trial.slope <= (2 * _DECREASE - 1) * start.slope)
        is_better = falls & (value <= best.value + noise) & ws.isfinite(value) & ws.isfinite(trial.slope)
        has_passed = ws.where(state.limit.step > best.step, trial.slope >= 0, trial.slope <= 0)
        limit = _either(is_better, _either(has_passed, best, state.limit), trial)
        best = _either(is_better, trial, best)
        return _Search(
            best,
            ws.where(is_better, gradient, state.gradient),
            limit,
            ws.where(limit.step == math.inf, best.step * _GROWTH, _between(best, limit)),
            state.trials + 1,
            is_better & (ws.abs(trial.slope) <= -_CURVATURE * start.slope),
        )

    unbounded = start._replace(step=ws.full_like(value, math.inf))
    is_hopeless = ~((start.slope < 0) & (first_step > 0))
    first = _Search(start, gradient, unbounded, first_step, ws.zeros((), dtype=ws.int32), is_hopeless)
    last = ws.while_loop(lambda state: ~state.is_done & (state.trials < max_trials), try_next, first)
    return last.best, last.gradient


def _either(condition: ws.Array, first: Point, second: Point) -> Point:
    return Point(*(ws.where(condition, a, b) for a, b in zip(first, second, strict=True)))


def _between(near: Point, far: Point) -> ws.Array:
    """The step at the minimum of the cubic that has both points' values and slopes, kept inside their bracket."""
    width = far.step - near.step
    # With the bracket scaled to run from 0 to 1, the cubic is slope * t + square * t**2 + cube * t**3.
    slope, rise = near.slope * width, far.value - near.value
    cube = slope + far.slope * width - 2 * rise
    square = rise - slope - cube
    share = -slope / (square + ws.sqrt(square * square - 3 * cube * slope))
    share = ws.where(ws.isfinite(share), share, ws.where(ws.isfinite(rise), 0.5, _MARGIN))
    return near.step + width * ws.clip(share, _MARGIN, 1 - _MARGIN)
