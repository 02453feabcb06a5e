"""What callbacks see of a fit."""

import math
import numbers
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from wholestep import optim
from wholestep._base.errors import ArgumentError, DTypeError
from wholestep.optim._rate import with_scaled_rate
from wholestep.train._console import Console
from wholestep.train._schedule import Place, Schedule
from wholestep.train._state import TrainState
from wholestep.train._weighing import Description
from wholestep.train._window import with_weighting


class Work(NamedTuple):
    """Steps that were timed, which are those whose call compiled nothing."""

    steps: int = 0
    examples: int = 0
    seconds: float = 0.0

    def since(self, earlier: "Work") -> "Work":
        return Work(self.steps - earlier.steps, self.examples - earlier.examples, self.seconds - earlier.seconds)


class Loop:
    """A fit in progress, as the trainer hands it to callbacks. They may set `state` and `learning_rate`."""

    step: int  # steps done in all
    epoch: int  # the epoch or superbatch under way, from 1
    epochs: int | None  # the last one
    batch: int  # the batches of this epoch that are done
    batches: int | None  # the batches in an epoch, once that is known
    losses: list[float]  # of each step in the latest call
    results: dict[str, Any]  # scores taken at this step; after an epoch, its row of the history

    def __init__(
        self,
        state: TrainState,
        schedule: Schedule,
        rate_function: Callable[[int, int], float] | None,
        evaluate: Callable[[TrainState, Iterable[Any]], dict[str, Any]],
        console: Console,
        device: str,
    ) -> None:
        self.state = state
        self.step, self.epoch, self.batch = int(state.step), schedule.first, 0
        self.epochs, self.batches = schedule.last, schedule.batches
        self.losses, self.results = [], {}
        self._schedule = schedule
        self._rate_function = rate_function
        self._held_rate: float | None = None  # takes the place of the function
        self._rate_scale = 1.0  # multiplies the function's rate
        self._rates: list[float] = []  # of each step in the latest call
        self._terms: list[tuple[Description, list[list[float]]]] = []  # of those steps' losses, as `Totals` takes them
        self._evaluate = evaluate
        self._console = console
        self._device = device
        self._stopping = False
        self._wants_checkpoint = False  # of the latest step, whatever the interval
        self._work = self._work_before_epoch = Work()

    @property
    def state(self) -> TrainState:
        """The state now. The next step takes its memory, so to keep it take `state.to_snapshot()`."""
        return self._state

    @state.setter
    def state(self, state: TrainState) -> None:
        if not isinstance(state, TrainState):
            raise DTypeError(f"The trainer needs a TrainState, got a {type(state).__name__}. See TrainState.create.")
        self._state = with_weighting(state)

    @property
    def loss(self) -> float:
        """The latest step's loss, taken before its update. It is NaN before the first step of this fit."""
        return self.losses[-1] if self.losses else math.nan

    @property
    def learning_rate(self) -> float | None:
        """The rate of the next step, or None if the optimiser has none.

        A rate that is set holds from then on, and is saved in checkpoints. Set None to go back to the schedule.
        """
        if self._rate_function is not None:
            epoch, batch = (self.epoch + 1, 0) if self.batch == self.batches else (self.epoch, self.batch)
            return self._host_rate(batch, epoch)
        rate = optim.learning_rate(self.state.optimizer, self.state.opt_state)
        return None if rate is None else float(rate)

    @learning_rate.setter
    def learning_rate(self, rate: float | None) -> None:
        rate = None if rate is None else _checked_rate(rate, "The learning rate that a callback set")
        if self._rate_function is None:
            self.state = self.state.replace(opt_state=optim.with_learning_rate(self.state.opt_state, rate))
        else:
            self._held_rate, self._rate_scale = rate, 1.0

    @property
    def examples_per_second(self) -> float | None:
        """The speed in this epoch, without compiles and callbacks. It is None until a step has been timed."""
        work = epoch if (epoch := self._work.since(self._work_before_epoch)).steps else self._work
        return work.examples / work.seconds if work.seconds else None

    @property
    def seconds_left(self) -> float | None:
        """An estimate from the pace of the steps so far, without callbacks, or None if there is too little to go on."""
        left = self._schedule.steps_left(self._place, self.batches)
        return left * self._work.seconds / self._work.steps if left is not None and self._work.steps else None

    def evaluate(self, data: Iterable[Any]) -> dict[str, Any]:
        """`Trainer.evaluate` on the present state."""
        return self._evaluate(self.state, data)

    def print(self, text: str) -> None:
        """Print a line above the progress bar, on rank 0 only."""
        self._console.print(text)

    def stop(self) -> None:
        """End the fit once the callbacks of this moment have run. It saves a checkpoint and returns as usual."""
        self._stopping = True

    @property
    def _place(self) -> Place:
        return Place(self.step, self.epoch, self.batch)

    def _scale_rate(self, factor: float) -> None:
        """Multiply the rate from now on. Unlike a rate that is set, this lets a schedule go on."""
        if self._rate_function is None:
            self.state = self.state.replace(opt_state=with_scaled_rate(self.state.opt_state, factor))
        else:
            self._rate_scale *= factor

    def _host_rates(self, steps: int, after: int = 0) -> list[float] | None:
        """The rates of that many steps of this epoch, `after` others. None if they are the optimiser's own."""
        if self._rate_function is None:
            return None
        return [self._host_rate(self.batch + after + number, self.epoch) for number in range(steps)]

    def _host_rate(self, batch: int, epoch: int) -> float:
        assert self._rate_function is not None
        if self._held_rate is not None:
            return self._rate_scale * self._held_rate
        return self._rate_scale * _checked_rate(self._rate_function(batch, epoch), f"learning_rate({batch}, {epoch})")


def _checked_rate(rate: Any, source: str) -> float:
    is_number = isinstance(rate, float | numbers.Real) or getattr(rate, "shape", None) == ()
    if not (is_number and 0 <= float(rate) < math.inf):
        raise ArgumentError(f"{source} must be a finite number of 0 or more, got {rate!r}.")
    return float(rate)
