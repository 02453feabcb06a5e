"""What a fit prints."""

import math
import time
from collections.abc import Callable

from wholestep._base.text import printable
from wholestep.train._callbacks import Callback, scalars
from wholestep.train._console import duration
from wholestep.train._loop import Loop
from wholestep.train._totals import Totals

_REDRAW_SECONDS = 0.1
_LEAST_RATE_STEP = 0.01  # in float32 a slow, smooth schedule also moves in steps, but in far smaller ones


class Progress:
    """How a trainer reports. `unit` is what an example is called, and `line(loop)` gives the line after an epoch.

    Any output gets that line, one for each evaluation and logging interval, one when the rate steps up or down, and the
    total time. A terminal also gets the time to the first step, and a bar with the speed and the time left.
    """

    def __init__(self, *, unit: str = "examples", line: Callable[[Loop], str] | None = None) -> None:
        self._unit = unit
        self._line = line


class Reporter(Callback):
    """The printing of one fit."""

    def __init__(self, style: Progress, log_every: int | None) -> None:
        self._unit = style._unit
        self._line = style._line or self._epoch_line
        self._log_every = log_every
        self._unlogged = Totals()
        self._recent_rates: list[float] = []
        self._started, self._drawn, self._first_step = 0.0, -math.inf, 0
        self._evaluated: tuple[int, str] | None = None  # held back, in case the epoch ends at the same step

    def on_start(self, loop: Loop) -> None:
        self._started, self._first_step = time.perf_counter(), loop.step
        loop._console.show_status("compiling the step")

    def on_batch_end(self, loop: Loop) -> None:
        self._print_evaluation(loop)
        if loop._console.is_terminal and loop.step - len(loop.losses) == self._first_step:
            loop.print(f"compiled and took the first step in {time.perf_counter() - self._started:.2f}s")
        self._print_rate_steps(loop)
        if self._log_every:
            self._print_intervals(loop, self._log_every)
        if loop.results and (scores := _scores(loop)):
            self._evaluated = loop.step, f"step {loop.step:,}  {scores}"
            if loop.batches is not None and loop.batch < loop.batches:
                self._print_evaluation(loop)
        if loop._console.is_terminal and time.perf_counter() - self._drawn > _REDRAW_SECONDS:
            self._draw(loop)

    def on_epoch_end(self, loop: Loop) -> None:
        self._evaluated = None
        loop.print(self._line(loop))
        self._draw(loop)

    def on_end(self, loop: Loop) -> None:
        self._print_evaluation(loop)
        if steps := loop.step - self._first_step:
            loop.print(f"{steps:,} step{'s' * (steps > 1)} in {duration(time.perf_counter() - self._started)}")

    def _print_evaluation(self, loop: Loop) -> None:
        if self._evaluated is not None:
            loop.print(self._evaluated[1])
            self._evaluated = None

    def _print_rate_steps(self, loop: Loop) -> None:
        """A step is a jump between two level stretches, so a smooth schedule prints nothing."""
        rates = self._recent_rates + loop._rates
        self._recent_rates = rates[-3:]
        if rates.count(rates[0]) == len(rates):
            return
        for place in range(2, len(rates) - 1):
            earlier, old, new, later = rates[place - 2 : place + 2]
            if earlier == old and new == later and abs(new - old) > _LEAST_RATE_STEP * old:
                step = loop.step - (len(rates) - 1 - place)
                loop.print(
                    f"learning rate {'up' if new > old else 'down'} from {old:.4g} to {new:.4g} at step {step:,}"
                )

    def _print_intervals(self, loop: Loop, every: int) -> None:
        steps = ((description, row) for description, terms in loop._terms for row in zip(*terms, strict=True))
        for step, (description, row) in enumerate(steps, loop.step - len(loop.losses) + 1):
            self._unlogged.add(description.formula, description.sizes.examples, [[number] for number in row])
            if step % every == 0:
                loop.print("  ".join([f"step {step:,}", f"loss: {_number(self._unlogged.loss())}", *self._pace(loop)]))
                self._unlogged = Totals()

    def _epoch_line(self, loop: Loop) -> str:
        return "  ".join([_title(loop), f"step {loop.step:,}", _scores(loop), *self._pace(loop)])

    def _draw(self, loop: Loop) -> None:
        """The bar is that of the epoch, or of the whole fit where an epoch is one step or the fit counts steps."""
        title, done, total = _title(loop), loop.batch, loop.batches
        if loop.epochs is None:
            done, total = loop.step, loop._schedule.max_steps
            title = f"step {done:,}/{total:,}"
        elif total == 1:
            done, total = loop.epoch, loop.epochs
        after = "  ".join(["" if total else f"batch {done:,}", f"loss {loop.loss:.4f}", *self._pace(loop)])
        loop._console.show_status(f"{title}  ", (done, total) if total else None, after)
        self._drawn = time.perf_counter()

    def _pace(self, loop: Loop) -> list[str]:
        speed, left = loop.examples_per_second, loop.seconds_left
        return [*([f"{speed:,.0f} {self._unit}/s"] if speed else []), *([f"{duration(left)} left"] if left else [])]


def _title(loop: Loop) -> str:
    return f"{loop._schedule.unit} {loop.epoch}" + (f"/{loop.epochs}" if loop.epochs else "")


def _scores(loop: Loop) -> str:
    return "  ".join(f"{printable(name).replace('/', ' ')}: {_number(x)}" for name, x in scalars(loop.results).items())


def _number(value: float) -> str:
    return f"{value:.5f}" if value == 0 or 1e-3 <= abs(value) < 1e6 else f"{value:.3e}"
