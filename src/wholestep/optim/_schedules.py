"""Schedules: functions from the number of updates so far to a rate. They are computed in the graph, in float32."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import wholestep as ws
from wholestep._array.array import ArrayLike
from wholestep._base.errors import ArgumentError
from wholestep._base.options import check_bools
from wholestep.nn._arguments import count, number

Schedule: TypeAlias = Callable[[Any], ArrayLike]


@dataclasses.dataclass(frozen=True, repr=False)
class _Formula:
    """A formula with its settings. Unlike a closure, it equals another that was made alike."""

    formula: Callable[..., ws.Array]
    settings: tuple[Any, ...]

    def __call__(self, step: ArrayLike) -> ws.Array:
        return self.formula(ws.asarray(step), *self.settings)

    def __repr__(self) -> str:
        return f"{self.formula.__name__.lstrip('_')}({', '.join(map(repr, self.settings))})"


def constant_schedule(value: float) -> Schedule:
    """Always `value`."""
    return piecewise_constant_schedule(value, {})


def linear_schedule(init_value: float, end_value: float, transition_steps: int, transition_begin: int = 0) -> Schedule:
    """A straight line from `init_value` to `end_value`, level before and after. With no steps it stays at the first."""
    begin = count("linear_schedule", "transition_begin", transition_begin, least=0)
    if not count("linear_schedule", "transition_steps", transition_steps, least=0):
        return constant_schedule(init_value)
    return _Formula(_linear, (float(init_value), float(end_value), begin, begin + int(transition_steps)))


def piecewise_constant_schedule(init_value: float, boundaries_and_scales: Mapping[int, float]) -> Schedule:
    """`init_value`, multiplied by each scale from its step onwards."""
    name, values = "piecewise_constant_schedule", [float(init_value)]
    boundaries = tuple(sorted(count(name, "a boundary", step, least=0) for step in boundaries_and_scales))
    for step in boundaries:
        values.append(values[-1] * number(name, "a scale", boundaries_and_scales[step]))
    return _Formula(_piecewise, (tuple(values), boundaries))


def step_decay(init_value: float, step_size: int, gamma: float = 0.1) -> Schedule:
    """`init_value`, multiplied by `gamma` every `step_size` steps."""
    return exponential_decay(init_value, count("step_decay", "step_size", step_size), gamma, staircase=True)


def exponential_decay(
    init_value: float,
    transition_steps: int,
    decay_rate: float,
    transition_begin: int = 0,
    staircase: bool = False,
    end_value: float | None = None,
) -> Schedule:
    """`init_value * decay_rate ** (steps since transition_begin / transition_steps)`, as far as `end_value`.

    With `staircase`, the exponent is rounded down.
    """
    name = "exponential_decay"
    check_bools(name, staircase=staircase)
    steps, rate = count(name, "transition_steps", transition_steps), number(name, "decay_rate", decay_rate)
    begin = count(name, "transition_begin", transition_begin, least=0)
    return _Formula(_exponential, (float(init_value), steps, rate, begin, staircase, end_value))


def cosine_decay_schedule(init_value: float, decay_steps: int, alpha: float = 0.0) -> Schedule:
    """Half a cosine wave from `init_value` down to `alpha * init_value`, and level after `decay_steps`."""
    steps = count("cosine_decay_schedule", "decay_steps", decay_steps)
    return _Formula(_cosine, (float(init_value), float(init_value * alpha), steps))


def cosine_onecycle_schedule(
    transition_steps: int,
    peak_value: float,
    pct_start: float = 0.3,
    div_factor: float = 25.0,
    final_div_factor: float = 1e4,
) -> Schedule:
    """Cosine curves up from `peak_value / div_factor` to the peak, and down to `final_div_factor` times less than that.

    The rise takes the share `pct_start` of the steps.
    """
    name = "cosine_onecycle_schedule"
    steps = count(name, "transition_steps", transition_steps)
    rise = int(steps * number(name, "pct_start", pct_start, high=1))
    first = float(peak_value) / number(name, "div_factor", div_factor, low=1)
    last = first / number(name, "final_div_factor", final_div_factor, low=1)
    up, down = (first, float(peak_value), max(rise, 1)), (float(peak_value), last, max(steps - rise, 1))
    return join_schedules([_Formula(_cosine, up), _Formula(_cosine, down)], [rise])


def warmup_constant_schedule(init_value: float, peak_value: float, warmup_steps: int) -> Schedule:
    """A straight line from `init_value` to `peak_value`, where it stays."""
    steps = count("warmup_constant_schedule", "warmup_steps", warmup_steps, least=0)
    return linear_schedule(init_value, peak_value, steps) if steps else constant_schedule(peak_value)


def warmup_cosine_decay_schedule(
    init_value: float, peak_value: float, warmup_steps: int, decay_steps: int, end_value: float = 0.0
) -> Schedule:
    """A straight line up to `peak_value`, then half a cosine to `end_value`. `decay_steps` includes the warm-up."""
    name = "warmup_cosine_decay_schedule"
    warmup = count(name, "warmup_steps", warmup_steps, least=0)
    steps = count(name, "decay_steps, which includes the warm-up,", decay_steps, least=warmup + 1)
    decay = _Formula(_cosine, (float(peak_value), float(end_value), steps - warmup))
    return join_schedules([linear_schedule(init_value, peak_value, warmup), decay], [warmup])


def join_schedules(schedules: Sequence[Schedule], boundaries: Sequence[int]) -> Schedule:
    """Each schedule in turn, changing at the boundaries. Each counts its steps from 0."""
    steps = tuple(count("join_schedules", "a boundary", step, least=0) for step in boundaries)
    if len(steps) != len(schedules) - 1 or any(a > b for a, b in itertools.pairwise(steps)):
        raise ArgumentError(
            f"join_schedules needs one boundary between each two of its {len(schedules)} schedules, "
            f"in rising order, got {list(steps)}."
        )
    if wrong := [schedule for schedule in schedules if not callable(schedule)]:
        raise ArgumentError(f"join_schedules takes schedules, got {wrong[0]!r}. Use optim.constant_schedule(value).")
    return _Formula(_joined, (tuple(schedules), steps))


def _progress(step: ws.Array, begin: int, end: int) -> ws.Array:
    return ws.astype(ws.clip(step, begin, end) - begin, ws.float32) / (end - begin)


def _between(first: float, last: float, share: ws.Array) -> ws.Array:
    return first * (1 - share) + last * share  # exact at both ends


def _linear(step: ws.Array, first: float, last: float, begin: int, end: int) -> ws.Array:
    return _between(first, last, _progress(step, begin, end))


def _cosine(step: ws.Array, first: float, last: float, steps: int) -> ws.Array:
    # sin**2 of what is left to go is (1 + cos) / 2 of what is done, without its cancellation near the end.
    return _between(last, first, ws.square(ws.sin(_progress(steps - step, 0, steps) * (math.pi / 2))))


def _piecewise(step: ws.Array, values: tuple[float, ...], boundaries: tuple[int, ...]) -> ws.Array:
    rate = ws.full(step.shape, values[0], dtype=ws.float32)
    for boundary, value in zip(boundaries, values[1:], strict=True):
        rate = ws.where(step < boundary, rate, value)
    return rate


def _exponential(
    step: ws.Array, first: float, steps: int, rate: float, begin: int, staircase: bool, last: float | None
) -> ws.Array:
    since = ws.maximum(step - begin, 0)
    power = ws.astype(since // steps, ws.float32) if staircase else ws.astype(since, ws.float32) / steps
    # A rate such as 0.99999 loses most of its distance from 1 in float32, and its logarithm does not.
    value = first * (ws.exp(power * math.log(rate)) if rate else ws.astype(power == 0, ws.float32))
    return value if last is None else ws.maximum(value, last) if rate < 1 else ws.minimum(value, last)


def _joined(step: ws.Array, schedules: tuple[Schedule, ...], boundaries: tuple[int, ...]) -> ws.Array:
    rate = ws.asarray(schedules[0](step), dtype=ws.float32)
    for boundary, schedule in zip(boundaries, schedules[1:], strict=True):
        rate = ws.where(step < boundary, rate, ws.asarray(schedule(step - boundary), dtype=ws.float32))
    return rate
