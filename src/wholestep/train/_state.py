"""Everything that a training step changes, as one tree."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

import numpy as np

import wholestep as ws
from wholestep._array import record
from wholestep._array.array import Array, as_array
from wholestep._base.errors import ArgumentError, DTypeError, FormatError, ShapeError, StateError
from wholestep._base.spelling import refuse_torch_modules
from wholestep._graph.core import phase
from wholestep.nn import _precision
from wholestep.nn._statistics import note_start
from wholestep.optim import Optimizer
from wholestep.optim._chain import with_masters
from wholestep.optim._core import updated
from wholestep.optim._tunable import Tunable

if TYPE_CHECKING:
    from wholestep.metrics import Metric

SCHEMA = "wholestep.TrainState"
SCHEMA_VERSION = 1
_UNSAVED = ("step", "optimizer")  # the step is saved as a plain int


class TrainState(record.Record):
    """The step count, model, optimiser state, random key, metrics and any `extra` tree of the user's.

    It is frozen: each method returns a new state. The constructor takes existing parts as they are, and fills in those
    left out: a fresh optimiser state, and the key of seed 0. Python numbers in `extra` become arrays.
    """

    step: Array
    model: Any
    optimizer: Optimizer
    opt_state: Any
    key: Array
    metrics: Mapping[str, "Metric"] | None
    extra: Any

    def __init__(
        self,
        model: Any,
        optimizer: Optimizer,
        *,
        opt_state: Any = None,
        step: int | Array = 0,
        key: Array | None = None,
        metrics: Mapping[str, "Metric"] | None = None,
        extra: Any = None,
    ) -> None:
        refuse_torch_modules("TrainState", ws.tree.leaves(model))
        if not isinstance(optimizer, Optimizer):
            raise DTypeError(
                f"TrainState needs an optimiser such as optim.sgd(0.1) after the model, got {optimizer!r}."
            )
        self.step = _as_step(step)
        # The model is frozen first, so that the optimiser sees its final structure.
        self.model = _precision.with_wide_buffers(record.rebuild((model,), {})[0])
        self.optimizer = with_masters(optimizer, self.model, opt_state)
        self.opt_state = self.optimizer.init(self.model) if opt_state is None else opt_state
        self.key = ws.random.key(0) if key is None else key
        self.metrics = _as_metrics(metrics)
        self.extra = _numbers_as_arrays(extra)

    @classmethod
    def create(
        cls,
        model: Any,
        optimizer: Optimizer,
        *,
        seed: int = 0,
        metrics: Mapping[str, "Metric"] | None = None,
        dtype: Any = None,
        extra: Any = None,
    ) -> Self:
        """Make a state at step 0. It holds copies, so what you pass in survives donation.

        Args:
            model: A module, or any tree of arrays.
            optimizer: An optimiser, such as `optim.adamw(1e-3)`.
            seed: The seed of the state's random key, which dropout draws from.
            metrics: Metrics by name, such as `{"accuracy": metrics.Accuracy()}`.
            dtype: A dtype to cast the model to, as `nn.cast` does, before the optimiser's state is made.
            extra: Any tree of your own, such as a target network or a counter. It is saved with the rest.

        Returns:
            The new state.

        Raises:
            DTypeError: An argument is of the wrong kind.

        Example:
            >>> state = ws.TrainState.create({"w": ws.ones(2)}, optim.sgd(0.5))
            >>> state = state.apply_gradients({"w": ws.asarray([1.0, -1.0])})
            >>> int(state.step), state.model["w"].tolist()
            (1, [0.5, 1.5])
        """
        if dtype is not None and not ws.isdtype(np.dtype(dtype), "real floating"):
            raise DTypeError(f"TrainState.create casts a model to a floating dtype, got dtype={np.dtype(dtype)}.")

        model, metrics, extra = copy_arrays((_numbers_as_arrays(model), _as_metrics(metrics), extra))
        if dtype is not None:
            model = _precision.cast(model, dtype)
        note_start(model)
        optimizer = copy_arrays(optimizer) if isinstance(optimizer, Tunable) else optimizer
        return cls(model, optimizer, key=ws.random.key(seed), metrics=metrics, extra=extra)

    def replace(self, **changes: Any) -> Self:
        """A state with some fields changed. Raises ArgumentError for a field that it does not have."""
        for name, convert in (("step", _as_step), ("metrics", _as_metrics), ("extra", _numbers_as_arrays)):
            if name in changes:
                changes[name] = convert(changes[name])
        return record.replace(self, **changes)

    def apply_gradients(self, grads: Any, **extra: Any) -> Self:
        """The state after one update by the optimiser, with the step count raised by one.

        Keywords go to the optimiser's `update`, as `value` and `value_fn` must for `optim.lbfgs`.
        """
        with phase("update"):
            grads = record.rebuild((grads,), {})[0]
            updates, opt_state = self.optimizer.update(grads, self.opt_state, self.model, **extra)
            model = updated(self.model, updates, is_final=True)
            return self.replace(step=self.step + 1, model=model, opt_state=opt_state)

    def next_rng(self) -> tuple[Array, Self]:
        """A fresh key, and the state that will give another."""
        kept, fresh = ws.random.split(self.key)
        return fresh, self.replace(key=kept)

    def update_metrics(self, predictions: Any, targets: Any, *, loss: Any = None, weights: Any = None) -> Self:
        """The state with one batch added to each metric. `weights` has one weight for each example.

        A plain `metrics.Mean()` takes `loss`, the batch's mean, and counts it once for each example, or under a
        trainer by its denominator. With `predictions=None`, no other metric is touched. A state without metrics is
        returned as it is.
        """
        if not self.metrics:
            return self
        return self.replace(
            metrics={name: _updated(m, predictions, targets, loss, weights) for name, m in self.metrics.items()}
        )

    def compute_metrics(self) -> dict[str, Any]:
        """Each metric's value: a float, or a NumPy array for one such as a confusion matrix. It reads the state."""
        values = {name: np.array(metric.compute()) for name, metric in (self.metrics or {}).items()}
        return {name: value if value.ndim else float(value) for name, value in values.items()}

    def reset_metrics(self) -> Self:
        """The state with every metric emptied."""
        return self.replace(metrics={name: m.reset() for name, m in self.metrics.items()}) if self.metrics else self

    def to_snapshot(self) -> dict[str, Any]:
        """A copy as plain data: "schema", "version", "step", and each other field's NumPy arrays by dotted path.

        A field that is one array, such as "key", is that array. The optimiser is code, so only its state is included.
        """
        from wholestep._weights import to_tensors

        snapshot: dict[str, Any] = {"schema": SCHEMA, "version": SCHEMA_VERSION, "step": int(self.step)}
        for name, value in self._saved_fields().items():
            arrays = to_tensors(_only_arrays(value))
            snapshot[name] = np.array(arrays[""]) if "" in arrays else {k: np.array(v) for k, v in arrays.items()}
        return snapshot

    @classmethod
    def from_snapshot(cls, snapshot: Mapping[str, Any], *, like: Self) -> Self:
        """The state that `to_snapshot` described, with the structure and optimiser of `like`.

        Raises FormatError for an unknown schema or version or a missing field, and ShapeError or DTypeError, listing
        every mismatch, if the arrays are not those of `like`.
        """
        state: Self = restore(snapshot, like, "The snapshot")
        return state

    def _saved_fields(self) -> dict[str, Any]:
        return {name: value for name, value in record.entries(self).items() if name not in _UNSAVED}


def restore(snapshot: Mapping[str, Any], like: Any, source: str) -> Any:
    """`TrainState.from_snapshot`, with `source` naming the snapshot in errors."""
    from wholestep._weights import match
    from wholestep.train import _window

    if not isinstance(like, TrainState):
        raise DTypeError(
            f"`like` must be a TrainState, got a {type(like).__name__}. For a model alone, use load_weights or ws.load."
        )
    for name, expected in (("schema", SCHEMA), ("version", SCHEMA_VERSION)):
        if name in snapshot and snapshot[name] != expected:
            raise FormatError(f"{source} has the unknown {name} {snapshot[name]!r}. This release reads {expected!r}.")
    like = _window.without_weighting(like)
    tensors, with_windows = _window.split_off(flat_tensors(snapshot), like)
    fields = {name: _only_arrays(value) for name, value in like._saved_fields().items()}
    if missing := [name for name in ("schema", "version", "step", *fields) if name not in snapshot]:
        raise FormatError(f"{source} lacks the field {', '.join(map(repr, missing))}, so it is not a whole TrainState.")
    try:
        loaded = match(tensors, fields, source)
    except (ShapeError, DTypeError) as error:
        mismatches = str(error).splitlines()[1:-1]
        remedy = "Build the state as it was saved, or load the weights alone."
        raise type(error)("\n".join([f"{source} does not fit the state:", *mismatches, remedy])) from None
    changes = {name: value for name, value in loaded.items() if value is not None}
    return with_windows(like.replace(step=snapshot["step"], **changes))


def flat_tensors(snapshot: Mapping[str, Any]) -> dict[str, np.ndarray[Any, Any]]:
    """Every array of a snapshot, by its path from the state: "model.l1.weight", "key"."""
    tensors = {}
    for field, value in snapshot.items():
        if isinstance(value, Mapping):
            tensors.update({f"{field}.{path}": tensor for path, tensor in value.items()})
        elif isinstance(value, np.ndarray):
            tensors[field] = value
    return tensors


def copy_arrays(tree: Any) -> Any:
    """The tree with each array in memory of its own."""
    return ws.tree.map(lambda x: ws.asarray(x, copy=True) if isinstance(x, Array | np.ndarray) else x, tree)


def _only_arrays(value: Any) -> Any:
    """A field, or None if it is structure, such as a string."""
    return value if any(isinstance(leaf, Array) for leaf in ws.tree.leaves(value)) else None


def _as_step(step: Any) -> Array:
    array = as_array(step)
    if array.shape != () or array.dtype.kind not in "iu" or (isinstance(step, int) and not 0 <= step < 2**31):
        raise ArgumentError(f"TrainState.step is one whole number from 0 to {2**31 - 1:,}, got {step!r}.")
    return array.astype(np.int32)


def _as_metrics(metrics: Any) -> dict[str, "Metric"] | None:
    if metrics is None:
        return None
    from wholestep.metrics import Metric

    if not isinstance(metrics, Mapping) or not all(
        isinstance(name, str) and isinstance(metric, Metric) for name, metric in metrics.items()
    ):
        raise DTypeError(f'A state\'s metrics are a dict such as {{"accuracy": metrics.Accuracy()}}, got {metrics!r}.')
    return dict(metrics)


def _numbers_as_arrays(tree: Any) -> Any:
    """In a record a Python number is structure, which would be neither saved nor changed by a compiled step."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, np.generic):
            return as_array(leaf)
        return ws.asarray(leaf, dtype=as_array(leaf).dtype) if isinstance(leaf, bool | int | float) else leaf

    return ws.tree.map(convert, tree)


def averages_loss(metric: Any) -> bool:
    from wholestep.metrics import Mean

    return isinstance(metric, Mean) and metric.fn is None


def _updated(metric: Any, predictions: Any, targets: Any, loss: Any, weights: Any) -> Any:
    from wholestep.metrics import Mean
    from wholestep.train._weighing import current_scales, weight_of_mean

    scales = current_scales()
    if averages_loss(metric):
        if loss is None:
            raise StateError("update_metrics: a plain metrics.Mean() averages the loss, so pass loss= too.")
        if (loss := ws.asarray(loss)).ndim:
            return metric.update(loss, weight=1 if weights is None else weights)
        if weights is not None:
            return metric.update(loss, weight=ws.sum(weights))
        if scales is not None:
            scales.averaged.add(loss._value)
        return metric.update(loss, weight=weight_of_mean(loss, targets))
    if predictions is None:
        return metric
    if scales is not None and weights is None and type(metric) is Mean and metric.fn is not None:
        values = ws.asarray(metric.fn(predictions, targets))
        plain = metric.replace(fn=None).update(values, weight=None if values.ndim else weight_of_mean(values, targets))
        return plain.replace(fn=metric.fn)
    return metric.update(predictions, targets, **({} if weights is None else {"weight": weights}))
