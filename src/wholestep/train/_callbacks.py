"""The base of callbacks, evaluation, early stopping and cutting the rate on a plateau."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from wholestep import optim
from wholestep._base.errors import ArgumentError, NotFoundError
from wholestep._base.options import as_bool
from wholestep._weights import decode, encode, match, to_tensors
from wholestep.train._arguments import count, optional_count, sign_of_worse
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


class _Watcher(Callback):
    """Counts the epochs since a score was at its best. It starts afresh with each fit, unless that fit resumes."""

    _name: ClassVar[str]

    def __init__(self, monitor: str, mode: str | None) -> None:
        self._monitor = monitor
        self._sign = sign_of_worse(mode, monitor, self._name)
        self._loaded = False
        self._reset()

    def _reset(self) -> None:
        self._best, self._waited = math.inf, 0  # the best score is kept with the sign that makes lower better

    def on_start(self, loop: Loop) -> None:
        if not self._loaded:
            self._reset()
        self._loaded = False

    def _take_score(self, loop: Loop, margin: float) -> bool:
        """Count this epoch, and say whether it bettered the best score by more than `margin`."""
        if self._monitor not in loop.results:
            raise NotFoundError(
                f"{self._name} watches {self._monitor!r}, but an epoch's results are {', '.join(loop.results)}. "
                "Watch one of those, or pass validation= to fit."
            )
        score = self._sign * float(loop.results[self._monitor])
        is_better = score < self._best - margin
        self._best, self._waited = (score, 0) if is_better else (self._best, self._waited + 1)
        return is_better

    def _not_negative(self, name: str, value: float) -> float:
        if isinstance(value, bool) or not 0 <= value < math.inf:
            raise ArgumentError(f"{self._name}: {name} needs a finite number of 0 or more, got {value!r}.")
        return value

    def state_dict(self) -> dict[str, Any]:
        return {"best": self._sign * self._best, "waited": self._waited}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._best, self._waited, self._loaded = self._sign * state["best"], state["waited"], True


class EarlyStopping(_Watcher):
    """Stops once `patience` epochs in a row have not bettered the best `monitor` by more than `min_delta`.

    `mode` is "min" or "max". It may be left out where the name shows which is better, as "val/loss" and "val/accuracy"
    do, and otherwise that raises `ArgumentError`. NaN betters nothing.

    With `restore_best_weights`, the state that `fit` returns has the model of the best epoch, buffers included, whether
    or not the fit stopped early. The rest of that state, and the model in a checkpoint, are those of the last step.
    """

    _name = "EarlyStopping"

    def __init__(
        self,
        monitor: str = "val/loss",
        *,
        patience: int = 3,
        min_delta: float = 0.0,
        mode: str | None = None,
        restore_best_weights: bool = False,
    ) -> None:
        self._min_delta = self._not_negative("min_delta", min_delta)
        self._patience = count(patience, "EarlyStopping: patience")
        self._restores = as_bool(self._name, "restore_best_weights", restore_best_weights)
        super().__init__(monitor, mode)

    def _reset(self) -> None:
        super()._reset()
        self._weights: bytes | None = None  # of the best epoch, as a weight file

    def on_start(self, loop: Loop) -> None:
        super().on_start(loop)
        if self._waited >= self._patience:
            loop.stop()

    def on_epoch_end(self, loop: Loop) -> None:
        if self._take_score(loop, self._min_delta) and self._restores:
            self._weights = encode(to_tensors(loop.state.model))
        if self._waited >= self._patience:
            loop.stop()

    def on_end(self, loop: Loop) -> None:
        if self._weights is not None:
            source = "The best epoch's model"
            loop.state = loop.state.replace(model=match(decode(self._weights, source), loop.state.model, source))

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | ({} if self._weights is None else {"weights": self._weights})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._weights = state.get("weights") if self._restores else None


class ReduceLROnPlateau(_Watcher):
    """Multiplies the rate by `factor` once more than `patience` epochs in a row have not bettered the best `monitor`.

    The options are PyTorch's. A score must be better by the share `threshold` of the best, or with
    `threshold_mode="abs"` by that amount. The `cooldown` epochs after a cut are not counted, and no cut goes below
    `min_lr`. A schedule goes on at the lower level, and the groups of a partition keep their ratios. `mode` is as for
    `EarlyStopping`. An optimiser without a rate raises `ArgumentError`.

    >>> state = ws.TrainState.create(ws.zeros(()), optim.sgd(1.0))
    >>> plateau = ws.train.ReduceLROnPlateau("train/loss", factor=0.5, patience=0)
    >>> trainer = ws.Trainer(lambda w, x: (w * x).mean(), callbacks=[plateau], progress=False)
    >>> state, _ = trainer.fit(state, [np.zeros(2, np.float32)], epochs=3)
    >>> float(optim.learning_rate(state.optimizer, state.opt_state))
    0.25
    """

    _name = "ReduceLROnPlateau"

    def __init__(
        self,
        monitor: str = "val/loss",
        *,
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float = 0.0,
        mode: str | None = None,
    ) -> None:
        if not 0 < factor < 1:
            raise ArgumentError(f"{self._name}: factor needs a number between 0 and 1, got {factor!r}.")
        if threshold_mode not in ("rel", "abs"):
            raise ArgumentError(f'{self._name}: threshold_mode is "rel" or "abs", got {threshold_mode!r}.')
        self._factor, self._is_relative = factor, threshold_mode == "rel"
        self._threshold, self._min_lr = self._not_negative("threshold", threshold), self._not_negative("min_lr", min_lr)
        self._patience = count(patience, f"{self._name}: patience", least=0)
        self._cooldown = count(cooldown, f"{self._name}: cooldown", least=0)
        super().__init__(monitor, mode)

    def _reset(self) -> None:
        super()._reset()
        self._cooling = 0  # the epochs of the cooldown that are left

    def on_start(self, loop: Loop) -> None:
        super().on_start(loop)
        if optim.learning_rate(loop.state.optimizer, loop.state.opt_state) is None:
            raise ArgumentError(
                f"{self._name} needs an optimiser with a rate. End its chain with optim.scale_by_learning_rate(rate)."
            )

    def on_epoch_end(self, loop: Loop) -> None:
        unit = abs(self._best) if self._is_relative and math.isfinite(self._best) else 1
        self._take_score(loop, self._threshold * unit)
        if self._cooling:
            self._cooling, self._waited = self._cooling - 1, 0
        if self._waited > self._patience:
            self._cooling, self._waited = self._cooldown, 0
            rate = loop.learning_rate if self._min_lr else None
            loop._scale_rate(min(1.0, max(self._factor, self._min_lr / rate)) if rate else self._factor)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"cooling": self._cooling}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._cooling = state["cooling"]


# These add no scores but their own, and change neither the loss nor what a `learning_rate` function returns.
BUILT_IN = (Evaluation, EarlyStopping, ReduceLROnPlateau)


def sees_steps(callback: Callback) -> bool:
    """Whether its `on_batch_end` may do anything."""
    if type(callback) is Evaluation:
        return callback.every is not None
    return getattr(callback.on_batch_end, "__func__", None) is not Callback.on_batch_end


def scalars(results: Mapping[str, Any]) -> dict[str, float]:
    """The scores among some results: single numbers, other than the epoch and the step."""
    return {
        name: float(value)
        for name, value in results.items()
        if name not in ("epoch", "step") and (isinstance(value, int | float) or getattr(value, "shape", None) == ())
    }
