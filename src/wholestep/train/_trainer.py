"""The trainer's options, and putting a fit together from them."""

import contextlib
import functools
import os
import signal
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

import wholestep as ws
from wholestep import nn
from wholestep._base.errors import ArgumentError, DTypeError
from wholestep._base.options import as_bool
from wholestep._base.text import printable
from wholestep._transforms.precision import as_product_dtype, with_product_dtype
from wholestep.data._batches import Batches
from wholestep.train import _ranks
from wholestep.train._agreement import leaders_state, require_same_settings, require_same_state
from wholestep.train._ahead import StepsAhead
from wholestep.train._arguments import count, optional_count
from wholestep.train._best import BestScores
from wholestep.train._callbacks import BUILT_IN, Callback, Evaluation
from wholestep.train._changes import allowed_changes
from wholestep.train._checkpoints import Checkpoints
from wholestep.train._code import CodeCheck
from wholestep.train._console import Console
from wholestep.train._cursor import Cursor, is_resumable
from wholestep.train._devices import is_gpu, training_device
from wholestep.train._evaluator import Evaluator
from wholestep.train._feed import Feed, check_source
from wholestep.train._fit import Fit
from wholestep.train._loop import Loop
from wholestep.train._objective import step_from_loss, unpack
from wholestep.train._plain import to_json
from wholestep.train._progress import Progress, Reporter
from wholestep.train._resume import Ledger, bookmark, resume
from wholestep.train._saver import Saver
from wholestep.train._schedule import Schedule
from wholestep.train._signals import exit_by
from wholestep.train._state import TrainState, copy_arrays
from wholestep.train._steps import Steps
from wholestep.train._tracking import Tracker
from wholestep.train._window import without_weighting

if TYPE_CHECKING:
    from wholestep.track import Run

State = TypeVar("State", bound=TrainState)


class Trainer:
    """Compiles a training step and runs the loop round it, with evaluation, progress, checkpoints and tracking.

    Under an MPI launcher, every batch is shared out among the ranks.

    Args:
        loss_fn: `loss_fn(model, *batch)` returns the batch's mean loss, or `(loss, predictions)` to feed the state's
            metrics. Their targets are the batch's last item, unless it returns `(loss, predictions, targets)`.
        step: Your own `step(state, *batch) -> (state, loss)`, to train with. Evaluation still needs `loss_fn`.
        device: Where the step runs. By default it runs where the state is, else on `WHOLESTEP_DEVICE`, else on the CPU.
        checkpoints: A `ws.Checkpoints`, or the path of its folder. `fit` resumes from the latest checkpoint there, and
            ends with the same bits as an unbroken fit.
        checkpoint_every: The steps between saves. By default there is a save after each epoch. There is always one at
            the end.
        run: A tracked run, which gets the losses, the scores and the speed.
        callbacks: A list of `train.Callback` objects.
        steps_per_call: How many steps run in one native call. More than 1 pays when a step takes microseconds.
        batch_axis: The axis of a batch's first array along which the examples lie. By default it is inferred from the
            loss.
        product_dtype: As for `ws.jit`. It applies to training and evaluation, and may change when a fit resumes.
        progress: Whether to print progress, or a `train.Progress` that says how.
        prefetch: How many batches a thread reads ahead, within 256 MB. With 0 there is no thread.
        metadata: Values that go into each checkpoint.
        allow_changes: True, or the names of the settings that may differ from the checkpoint's. Otherwise `fit` refuses
            a folder that was trained with another loss, optimiser, rate, seed, data or metadata.

    Raises:
        ArgumentError: An option has a value that cannot be used.
        DTypeError: An option has the wrong type.

    Example:
        >>> x = np.linspace(-1, 1, 64, dtype=np.float32).reshape(64, 1)
        >>> state = ws.TrainState.create(nn.Linear(1, 1), optim.sgd(0.5))
        >>> trainer = ws.Trainer(lambda model, x, y: nn.mse_loss(model(x), y), progress=False)
        >>> state, history = trainer.fit(state, data.batches((x, 3 * x), 16, shuffle=True), epochs=10)
        >>> round(state.model.weight.item(), 2), len(history)
        (3.0, 10)
    """

    def __init__(
        self,
        loss_fn: Callable[..., Any] | None = None,
        *,
        step: Callable[..., Any] | None = None,
        device: str | None = None,
        checkpoints: Checkpoints | str | os.PathLike[str] | None = None,
        checkpoint_every: int | None = None,
        run: "Run | None" = None,
        callbacks: Iterable[Callback] = (),
        steps_per_call: int = 1,
        batch_axis: int | None = None,
        product_dtype: Any = None,
        progress: Progress | bool = True,
        prefetch: int = 32,
        metadata: Mapping[str, Any] | None = None,
        allow_changes: bool | str | Iterable[str] = False,
    ) -> None:
        for name, function in (("loss_fn", loss_fn), ("step", step)):
            if function is not None and not callable(function):
                raise DTypeError(f"Trainer: {name} must be a function, got a {type(function).__name__}.")
        has_own_step = step is not None
        if (step := step or (loss_fn and step_from_loss(loss_fn))) is None:
            raise ArgumentError("Trainer needs a loss_fn(model, *batch), or a step=(state, *batch) of your own.")
        if checkpoint_every is not None and checkpoints is None:
            raise ArgumentError("Trainer: checkpoint_every needs somewhere to save. Pass checkpoints= too.")
        if not isinstance(checkpoints, Checkpoints | str | os.PathLike | None):
            raise DTypeError(f"Trainer: checkpoints is a ws.Checkpoints or the path of a folder, got {checkpoints!r}.")
        if run is not None and not hasattr(run, "log"):
            raise DTypeError(f"Trainer: run is what track.start returns, got {run!r}.")
        self._product_dtype = as_product_dtype("Trainer", product_dtype)
        self._loss_fn = loss_fn and with_product_dtype(loss_fn, self._product_dtype)
        self._step, self._has_own_step = with_product_dtype(step, self._product_dtype), has_own_step
        self._checkpoints = Checkpoints(checkpoints) if isinstance(checkpoints, str | os.PathLike) else checkpoints
        self._checkpoint_every = optional_count(checkpoint_every, "Trainer: checkpoint_every")
        if isinstance(callbacks, Callback):
            raise DTypeError(f"Trainer: callbacks is a list. Pass [{type(callbacks).__name__}(...)].")
        self._callbacks = [_checked_callback(callback) for callback in callbacks]
        self._steps_per_call = count(steps_per_call, "Trainer: steps_per_call")
        self._batch_axis = optional_count(batch_axis, "Trainer: batch_axis", least=0)
        if not isinstance(progress, Progress):
            progress = as_bool("Trainer", "progress", progress) and Progress()
        self._progress = progress or None
        self._prefetch = count(prefetch, "Trainer: prefetch", least=0)
        self._metadata = dict(metadata or {})
        to_json(self._metadata, "Trainer: metadata")
        self._allowed_changes = allowed_changes(allow_changes, "Trainer")
        self._ranks = _ranks.world()
        self._run = run if self._ranks.leads else None
        self._device = device and training_device(device, self._ranks)
        self._evaluators: dict[int | None, Evaluator] = {}  # by the axis of the examples
        self._loop: Loop | None = None

    @functools.cached_property
    def step(self) -> Any:
        """The step as a compiled function `(state, *batch) -> (state, loss)`, which donates the state."""
        return ws.jit(self._step, device=self._device, donate=0)

    @property
    def state(self) -> TrainState | None:
        """The state that the latest fit reached, even if it then raised. None before any fit."""
        return None if self._loop is None else self._loop.state

    def evaluate(self, state: TrainState, data: Iterable[Any]) -> dict[str, Any]:
        """The "loss" and each of the state's metrics in inference mode, as if all of `data` were one batch."""
        if not isinstance(state, TrainState):
            raise DTypeError(f"evaluate needs a TrainState, got a {type(state).__name__}. See TrainState.create.")
        with self._ranks.together("evaluate"):
            require_same_state(self._ranks, state, "that is to be evaluated")
            return self._evaluate(state, data)

    def fit(
        self,
        state: State,
        data: Iterable[Any],
        *,
        epochs: int | None = None,
        superbatches: int | None = None,
        batches_per_superbatch: int | None = None,
        first_superbatch: int = 1,
        max_steps: int | None = None,
        learning_rate: Callable[[int, int], float] | None = None,
        validation: Iterable[Any] | None = None,
        eval_every: int | None = None,
        log_every: int | None = None,
    ) -> tuple[State, list[dict[str, Any]]]:
        """Train a copy of `state`.

        Give the length as `epochs`, as `max_steps`, or for an endless stream as `superbatches`. A superbatch is a fixed
        number of batches, and takes the place of an epoch.

        Args:
            state: The state to start from, unless there is a checkpoint to resume from.
            data: Any iterable of batches. A tuple or list is the step's arguments, and anything else is its one
                argument.
            epochs: The number of passes over `data`.
            superbatches: The number of the last superbatch to train on.
            batches_per_superbatch: How many batches make one superbatch.
            first_superbatch: The number that the first superbatch has.
            max_steps: Training stops when `state.step` reaches this, even within an epoch.
            learning_rate: A Python function of `(batch, epoch)` that replaces the optimiser's rate, with no new
                compile. Batches count from 0 within an epoch or superbatch, and those count from 1.
            validation: Batches to evaluate after each epoch.
            eval_every: Also evaluate `validation` after every so many steps.
            log_every: After every so many steps, print the loss over those steps.

        Returns:
            The trained state, and the history. That has a dict for each finished epoch, with "epoch", "step",
            "train/loss" and the scores.

        Raises:
            NonFiniteError: A loss is NaN or infinite.
            BoundsError: A label or an index is out of range.
            OutOfDataError: The source has no batches, or a stream ends early.
            ArgumentError: The checkpoint was trained with other settings.
            StorageError: A save failed.
            KeyboardInterrupt: After Ctrl-C, once the step is finished and saved. SIGTERM raises `SystemExit` likewise.
        """
        schedule = Schedule.of(epochs, superbatches, batches_per_superbatch, first_superbatch, max_steps)
        check_source(data, "fit's data", passes=1 if schedule.batches or max_steps else epochs)
        if learning_rate is not None and not callable(learning_rate):
            raise DTypeError("fit: learning_rate is a function of (batch, epoch). Give a number to the optimiser.")
        callbacks = [*self._validation(validation, eval_every, data), *self._callbacks]
        observers = self._observers(optional_count(log_every, "fit: log_every"))
        ranks, checkpoints = self._ranks, self._checkpoints
        evaluate = functools.partial(self._evaluate, training_data=data)
        device = self._device or training_device(None, ranks, state)
        loop = Loop(state, schedule, learning_rate, evaluate, Console(silent=not ranks.leads), device)
        if schedule.batches is None:
            with contextlib.suppress(TypeError):
                loop.batches = len(data)  # type: ignore[arg-type]
        self._loop, self._evaluators = loop, {}  # a new trace sees what the loss function's globals are now

        with ranks.together("fit"), contextlib.ExitStack() as stack:
            if ranks.size > 1:
                require_same_settings(ranks, self._settings(state, schedule, callbacks))
            loop.state = leaders_state(copy_arrays(state), ranks)
            loop.step, ledger, saver = int(loop.state.step), Ledger(), None
            cursor = Cursor(data, marks=checkpoints is not None)
            if checkpoints is not None:
                if ranks.leads:
                    stack.enter_context(checkpoints._reserved())
                info = resume(
                    checkpoints,
                    loop,
                    ledger,
                    cursor,
                    callbacks,
                    ranks,
                    self._metadata,
                    self._code_check(data),
                    self._allowed_changes,
                )
                if checkpoints._retention.best:
                    observers.insert(0, BestScores(checkpoints, callbacks, ranks))
                if info and self._progress:
                    done = ", where this fit is already complete" if schedule.is_over(loop._place) else ""
                    loop.print(f"resuming from step {info.step:,} in {printable(str(checkpoints.directory))}{done}")
            ledger.position = cursor.position()
            if checkpoints is not None and ranks.leads:
                bookmark(loop, ledger, callbacks)  # what cannot be saved fails now, not after an epoch
                saver = Saver(checkpoints, loop.state, self._metadata, self._run)
            intervals = [every for every in (self._checkpoint_every, *(c.every for c in callbacks)) if every]
            stopped_by = Fit(
                loop,
                ledger,
                Feed(cursor, schedule, self._steps_per_call, intervals, ranks, device if is_gpu(device) else None),
                self._steps(loop, self._axis_of(data)),
                callbacks,
                observers,
                queue_length=-(-self._prefetch // self._steps_per_call),
                saves=checkpoints is not None,
                saver=saver,
                save_every=self._checkpoint_every,
                saves_epochs=self._checkpoint_every is None or bool(checkpoints and checkpoints._retention.best),
            ).run()
        if stopped_by:
            if self._progress:
                saved = f", and saved in {printable(str(checkpoints.directory))}" if checkpoints else ""
                loop.print(f"stopped by {signal.Signals(stopped_by).name} after step {loop.step:,}{saved}")
            ranks.stop_together()
            exit_by(stopped_by)
        return without_weighting(loop.state), ledger.history  # type: ignore[return-value]

    def _steps(self, loop: Loop, batch_axis: int | None) -> Steps:
        if is_gpu(loop._device) and self._ranks.size == 1:  # Ranks meet on the host at every step.
            return StepsAhead(self._step, loop, self._ranks, batch_axis)
        return Steps(self._step, loop._device, self._ranks, batch_axis)

    def _settings(self, state: TrainState, schedule: Schedule, callbacks: Sequence[Callback]) -> dict[str, Any]:
        """What every rank of one job has alike, and the processes of a sweep may not."""
        return {
            "the optimiser": state.optimizer,
            "the number and shapes of the model's arrays": Counter(np.shape(x) for x in ws.tree.leaves(state.model)),
            "the seed's key": np.asarray(state.key).tolist(),
            "the length of the fit": schedule,
            "steps_per_call": self._steps_per_call,
            "product_dtype": "float32" if self._product_dtype is None else self._product_dtype.name,
            "whether there are checkpoints": self._checkpoints is not None,
            "checkpoint_every": self._checkpoint_every,
            "evaluations": [callback.every for callback in callbacks if isinstance(callback, Evaluation)],
        }

    def _code_check(self, data: Any) -> CodeCheck:
        def loss(state: TrainState, *batch: Any) -> Any:
            if self._has_own_step:
                return self._step(state, *batch)[1]
            result, _ = nn.apply(state.model, *batch, train=True, key=state.key, method=self._loss_fn)
            return unpack(result, batch, state)[0]

        has_callbacks = any(type(callback) not in BUILT_IN for callback in self._callbacks)
        runs_between_steps = self._prefetch == 0 and not isinstance(data, Batches | list | tuple)
        return CodeCheck(loss, may_anneal=has_callbacks or runs_between_steps, sees_step=self._has_own_step)

    def _axis_of(self, data: Any) -> int | None:
        return 0 if self._batch_axis is None and isinstance(data, Batches) else self._batch_axis

    def _validation(self, validation: Iterable[Any] | None, every: int | None, data: Any) -> Sequence[Callback]:
        if validation is None:
            if every is not None:
                raise ArgumentError("fit: eval_every needs something to evaluate. Pass validation= too.")
            return []
        _check_apart(validation, data)
        self._require_loss_fn()
        return [Evaluation(validation, every=optional_count(every, "fit: eval_every"))]

    def _observers(self, log_every: int | None) -> list[Callback]:
        observers: list[Callback] = []
        if self._run is not None:
            observers.append(Tracker(self._run, (self._progress or Progress())._unit))
        if self._progress is not None:
            observers.append(Reporter(self._progress, log_every))
        return observers

    def _evaluate(self, state: TrainState, data: Iterable[Any], training_data: Any = None) -> dict[str, Any]:
        check_source(data, "The data to evaluate", passes=1)
        _check_apart(data, training_data)
        if isinstance(data, Batches):
            data = data._from_the_start()  # a fit may have left it part-way through a pass
        if (axis := self._axis_of(data)) not in self._evaluators:
            self._evaluators[axis] = Evaluator(self._require_loss_fn(), self._device, self._ranks, axis)
        return self._evaluators[axis](state, data)

    def _require_loss_fn(self) -> Callable[..., Any]:
        if self._loss_fn is None:
            raise ArgumentError(
                "Evaluation needs a loss function. Pass one beside the step: Trainer(loss_fn, step=...)."
            )
        return self._loss_fn


def _check_apart(evaluated: Any, trained: Any) -> None:
    # A PyTorch loader with persistent workers hands every loop the same iterator.
    one_iterator = isinstance(trained, Iterator) or getattr(trained, "persistent_workers", False)
    if evaluated is trained and (one_iterator or is_resumable(trained)) and not isinstance(trained, Batches):
        raise ArgumentError(
            f"One {type(trained).__name__} is both trained on and evaluated, so evaluating would move the position in "
            "the training data. Make a second one to evaluate."
        )


def _checked_callback(callback: Any) -> Callback:
    if not isinstance(callback, Callback):
        raise DTypeError(f"A callback is an instance of a subclass of wholestep.train.Callback, got {callback!r}.")
    optional_count(callback.every, f"{type(callback).__name__}.every")
    return callback
