"""The base of callbacks, evaluation and early stopping."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from wholestep._base.errors import ArgumentError, NotFoundError
from wholestep.train._arguments import count, optional_count, sign_from_name, sign_of_worse
from wholestep.train._feed import check_source
from wholestep.train._loop import Loop


class Callback:
    """Code to run during a fit. Override any of the methods; by default they do nothing.

    `on_batch_end` runs after each call of the step, which with `steps_per_call` is several steps. Set `every` to have
    it run at exactly the multiples of that many steps: calls are then cut short there.
    """

    every: int | None = None

    def on_start(self, loop: Loop) -> None:
        """Before the first step, and after any checkpoint has been loaded."""

    def on_batch_end(self, loop: Loop) -> None:
        """After a step."""

    def on_epoch_end(self, loop: Loop) -> None:
        """After an epoch or superbatch. What is added to `loop.results` goes into the history and the run."""

    def on_end(self, loop: Loop) -> None:
        """After the last checkpoint is written, unless the fit ends in an error."""

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint must hold for this callback to go on where it was: numbers, strings, arrays, containers."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from what `state_dict` returned."""


class Evaluation(Callback):
    """Evaluates `data` after each epoch, and also `every` so many steps, as "<name>/loss" and "<name>/<metric>"."""

    def __init__(self, data: Iterable[Any], *, every: int | None = None, name: str = "val") -> None:
        check_source(data, "The data to evaluate", passes=None)
        self.every = optional_count(every, "Evaluation: every")
        self._data = data
        self._name = name
        self._latest: tuple[object, dict[str, Any]] = (None, {})  # a state, and its scores

    def on_batch_end(self, loop: Loop) -> None:
        if self.every is not None:
            self.on_epoch_end(loop)

    def on_epoch_end(self, loop: Loop) -> None:
        if self._latest[0] is not loop.state:
            scores = loop.evaluate(self._data)
            self._latest = loop.state, scores
        loop.results.update({f"{self._name}/{name}": score for name, score in self._latest[1].items()})


class EarlyStopping(Callback):
    """Stops once `patience` epochs in a row have not bettered the best `monitor` by more than `min_delta`.

    Without a `mode` ("min" or "max"), higher is better if the name shows it, as "val/accuracy" does, and otherwise
    lower is. NaN betters nothing.
    """

    def __init__(
        self, monitor: str = "val/loss", *, patience: int = 3, min_delta: float = 0.0, mode: str | None = None
    ) -> None:
        if not 0 <= min_delta < math.inf:
            raise ArgumentError(f"EarlyStopping: min_delta needs a finite number of 0 or more, got {min_delta!r}.")
        self._monitor = monitor
        self._patience = count(patience, "EarlyStopping: patience")
        self._min_delta = min_delta
        self._sign = (mode is None and sign_from_name(monitor)) or sign_of_worse(mode, None, "EarlyStopping")
        self._best, self._waited = math.inf, 0
        self._loaded = False

    def on_start(self, loop: Loop) -> None:
        if not self._loaded:
            self._best, self._waited = math.inf, 0
        self._loaded = False
        if self._waited >= self._patience:
            loop.stop()

    def on_epoch_end(self, loop: Loop) -> None:
        if self._monitor not in loop.results:
            raise NotFoundError(
                f"EarlyStopping watches {self._monitor!r}, but an epoch's results are {', '.join(loop.results)}. "
                "Watch one of those, or pass validation= to fit."
            )
        if (score := self._sign * float(loop.results[self._monitor])) < self._best - self._min_delta:
            self._best, self._waited = score, 0
        else:
            self._waited += 1
        if self._waited >= self._patience:
            loop.stop()

    def state_dict(self) -> dict[str, Any]:
        return {"best": self._sign * self._best, "waited": self._waited}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._best, self._waited, self._loaded = self._sign * state["best"], state["waited"], True


def scalars(results: Mapping[str, Any]) -> dict[str, float]:
    """The scores among some results: single numbers, other than the epoch and the step."""
    return {
        name: float(value)
        for name, value in results.items()
        if name not in ("epoch", "step") and (isinstance(value, int | float) or getattr(value, "shape", None) == ())
    }
