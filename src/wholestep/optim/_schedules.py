"""Schedules: functions from the number of updates so far to a rate. They are computed in the graph, in float32."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import wholestep as ws
from wholestep._array.array import ArrayLike
from wholestep._array.conversion import exact
from wholestep._base.errors import ArgumentError
from wholestep._base.options import check_bools
from wholestep.nn._hyperparameters import Count, Real, as_input, count, is_on, log, real, required
from wholestep.optim._tunable import Tunable

Schedule: TypeAlias = Callable[[Any], ArrayLike]


@dataclasses.dataclass(frozen=True, repr=False)
class _Formula(Tunable):
    """A formula with its settings. Unlike a closure, it equals another that was made alike."""

    formula: Callable[..., ws.Array]
    settings: tuple[Any, ...]

    def __call__(self, step: ArrayLike) -> ws.Array:
        step = ws.asarray(step)
        is_narrow = step.dtype.kind in "iu" and step.dtype.itemsize < 4  # the numbers of steps may not fit its dtype
        return self.formula(ws.astype(step, ws.int32) if is_narrow else step, *self.settings)

    def __repr__(self) -> str:
        return f"{self.formula.__name__.lstrip('_')}({', '.join(map(repr, self.settings))})"


def constant_schedule(value: Real) -> Schedule:
    """Always `value`."""
    return piecewise_constant_schedule(value, {})


def linear_schedule(
    init_value: Real, end_value: Real, transition_steps: Count, transition_begin: Count = 0
) -> Schedule:
    """A straight line from `init_value` to `end_value`, level before and after. With no steps it stays at the first."""
    begin = count("linear_schedule", "transition_begin", transition_begin, least=0)
    if not is_on(steps := count("linear_schedule", "transition_steps", transition_steps, least=0)):
        return constant_schedule(init_value)
    return _Formula(_linear, (_value(init_value), _value(end_value), begin, begin + steps))


def piecewise_constant_schedule(init_value: Real, boundaries_and_scales: Mapping[int, Real]) -> Schedule:
    """`init_value`, multiplied by each scale from its step onwards."""
    name, values = "piecewise_constant_schedule", [_value(init_value)]
    boundaries = tuple(sorted(int(count(name, "a boundary", step, least=0)) for step in boundaries_and_scales))
    for step in boundaries:
        values.append(values[-1] * real(name, "a scale", boundaries_and_scales[step]))
    return _Formula(_piecewise, (tuple(values), boundaries))


def step_decay(init_value: Real, step_size: Count, gamma: Real = 0.1) -> Schedule:
    """`init_value`, multiplied by `gamma` every `step_size` steps. For PyTorch's `StepLR`, see `by_epoch`."""
    return exponential_decay(init_value, count("step_decay", "step_size", step_size), gamma, staircase=True)


def exponential_decay(
    init_value: Real,
    transition_steps: Count,
    decay_rate: Real,
    transition_begin: Count = 0,
    staircase: bool = False,
    end_value: Real | None = None,
) -> Schedule:
    """`init_value * decay_rate ** (steps since transition_begin / transition_steps)`, as far as `end_value`.

    With `staircase`, the exponent is rounded down.
    """
    name = "exponential_decay"
    check_bools(name, staircase=staircase)
    steps, rate = count(name, "transition_steps", transition_steps), real(name, "decay_rate", decay_rate)
    begin = count(name, "transition_begin", transition_begin, least=0)
    last = None if end_value is None else _value(end_value)
    return _Formula(_exponential, (_value(init_value), steps, rate, begin, staircase, last))


def cosine_decay_schedule(init_value: Real, decay_steps: Count, alpha: Real = 0.0) -> Schedule:
    """Half a cosine wave from `init_value` down to `alpha * init_value`, and level after `decay_steps`."""
    steps = count("cosine_decay_schedule", "decay_steps", decay_steps)
    return _Formula(_cosine, (_value(init_value), _value(init_value * alpha), steps))


def cosine_onecycle_schedule(
    transition_steps: Count,
    peak_value: Real,
    pct_start: Real = 0.3,
    div_factor: Real = 25.0,
    final_div_factor: Real = 1e4,
) -> Schedule:
    """Cosine curves up from `peak_value / div_factor` to the peak, and down to `final_div_factor` times less than that.

    The rise takes the share `pct_start` of the steps.
    """
    name = "cosine_onecycle_schedule"
    steps = count(name, "transition_steps", transition_steps)
    share = steps * real(name, "pct_start", pct_start, high=1)
    rise = ws.astype(share, ws.int32) if isinstance(share, ws.Array) else int(share)
    first = _value(peak_value) / real(name, "div_factor", div_factor, low=1)
    last = first / real(name, "final_div_factor", final_div_factor, low=1)
    up, down = (first, _value(peak_value), _at_least_one(rise)), (_value(peak_value), last, _at_least_one(steps - rise))
    return join_schedules([_Formula(_cosine, up), _Formula(_cosine, down)], [rise])


def warmup_constant_schedule(init_value: Real, peak_value: Real, warmup_steps: Count) -> Schedule:
    """A straight line from `init_value` to `peak_value`, where it stays."""
    steps = count("warmup_constant_schedule", "warmup_steps", warmup_steps, least=0)
    first = ws.where(steps == 0, peak_value, init_value) if isinstance(steps, ws.Array) else init_value
    return linear_schedule(first, peak_value, steps) if is_on(steps) else constant_schedule(peak_value)


def warmup_cosine_decay_schedule(
    init_value: Real, peak_value: Real, warmup_steps: Count, decay_steps: Count, end_value: Real = 0.0
) -> Schedule:
    """A straight line up to `peak_value`, then half a cosine to `end_value`. `decay_steps` includes the warm-up."""
    name = "warmup_cosine_decay_schedule"
    warmup = count(name, "warmup_steps", warmup_steps, least=0)
    steps = count(name, "decay_steps, which includes the warm-up,", decay_steps, least=warmup + 1)
    decay = _Formula(_cosine, (_value(peak_value), _value(end_value), steps - warmup))
    return join_schedules([linear_schedule(init_value, peak_value, warmup), decay], [warmup])


def join_schedules(schedules: Sequence[Schedule], boundaries: Sequence[Count]) -> Schedule:
    """Each schedule in turn, changing at the boundaries. Each counts its steps from 0."""
    steps = tuple(count("join_schedules", "a boundary", step, least=0) for step in boundaries)
    shown = ", ".join("an array" if isinstance(step, ws.Array) else str(step) for step in steps)
    message = (
        f"join_schedules needs one boundary between each two of its {len(schedules)} schedules, "
        f"in rising order, got [{shown}]."
    )
    if len(steps) != len(schedules) - 1:
        raise ArgumentError(message)
    steps = (*steps[:1], *(required(b, exact(a) <= exact(b), message) for a, b in itertools.pairwise(steps)))
    if wrong := [schedule for schedule in schedules if not callable(schedule)]:
        raise ArgumentError(f"join_schedules takes schedules, got {wrong[0]!r}. Use optim.constant_schedule(value).")
    return _Formula(_joined, (tuple(schedules), steps))


def by_epoch(schedule: Schedule, steps_per_epoch: Count) -> Schedule:
    """A schedule whose steps are epochs, as those of a PyTorch scheduler that is stepped after each epoch.

    `steps_per_epoch` is the number of updates in an epoch: `len(batches)`, divided by `every` under `accumulate`.

    >>> rate = optim.by_epoch(optim.step_decay(1.0, 2, gamma=0.5), steps_per_epoch=100)
    >>> float(rate(199)), float(rate(200))
    (1.0, 0.5)
    """
    if not callable(schedule):
        raise ArgumentError(f"by_epoch takes a schedule, such as optim.step_decay(0.1, 30), got {schedule!r}.")
    return _Formula(_by_epoch, (schedule, count("by_epoch", "steps_per_epoch", steps_per_epoch)))


def _value(value: Any) -> Real:
    return real("A schedule", "each rate", value, low=-math.inf) if isinstance(value, ws.Array) else float(value)


def _at_least_one(steps: Count) -> Count:
    return ws.maximum(steps, 1) if isinstance(steps, ws.Array) else max(steps, 1)


def _progress(step: ws.Array, begin: Count, end: Count) -> ws.Array:
    first, last, steps = map(as_input, (begin, end, _at_least_one(end - begin)))
    return ws.astype(ws.clip(step, first, last) - first, ws.float32) / steps  # type: ignore[no-any-return]


def _between(first: Real, last: Real, share: ws.Array) -> ws.Array:
    return ws.add((1 - share) * as_input(first), share * as_input(last))  # exact at both ends


def _linear(step: ws.Array, first: Real, last: Real, begin: Count, end: Count) -> ws.Array:
    return _between(first, last, _progress(step, begin, end))


def _cosine(step: ws.Array, first: Real, last: Real, steps: Count) -> ws.Array:
    # sin**2 of what is left to go is (1 + cos) / 2 of what is done, without its cancellation near the end.
    return _between(last, first, ws.square(ws.sin(_progress(as_input(steps) - step, 0, steps) * (math.pi / 2))))


def _piecewise(step: ws.Array, values: tuple[Real, ...], boundaries: tuple[int, ...]) -> ws.Array:
    rate = ws.full(step.shape, as_input(values[0]), dtype=ws.float32)
    for boundary, value in zip(boundaries, values[1:], strict=True):
        rate = ws.where(step < as_input(boundary), rate, as_input(value))
    return rate


def _exponential(
    step: ws.Array, first: Real, steps: Count, rate: Real, begin: Count, staircase: bool, last: Real | None
) -> ws.Array:
    since = ws.maximum(step - as_input(begin), 0)
    steps = as_input(steps)
    power = ws.astype(since // steps, ws.float32) if staircase else ws.astype(since, ws.float32) / steps
    # A rate such as 0.99999 loses most of its distance from 1 in float32, and its logarithm does not.
    log_rate = as_input(log(rate) if is_on(rate) else -math.inf)
    value: ws.Array = as_input(first) * ws.exp(power * ws.where(power == 0, 0, log_rate))
    if last is None:
        return value
    last = as_input(last)
    return ws.where(as_input(rate - 1) < 0, ws.maximum(value, last), ws.minimum(value, last))


def _by_epoch(step: ws.Array, schedule: Schedule, steps_per_epoch: Count) -> ws.Array:
    return ws.asarray(schedule(step // as_input(steps_per_epoch)), dtype=ws.float32)


def _joined(step: ws.Array, schedules: tuple[Schedule, ...], boundaries: tuple[Count, ...]) -> ws.Array:
    rate = ws.asarray(schedules[0](step), dtype=ws.float32)
    for boundary, schedule in zip(map(as_input, boundaries), schedules[1:], strict=True):
        rate = ws.where(step < boundary, rate, ws.asarray(schedule(step - boundary), dtype=ws.float32))
    return rate
