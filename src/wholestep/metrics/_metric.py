"""The base of all metrics, and the mean."""

import abc
from collections.abc import Callable
from typing import Any, Self

import wholestep as ws
from wholestep._array import overflow, record
from wholestep._array.array import ArrayLike
from wholestep._array.record import Record
from wholestep._base.errors import ArgumentError, ShapeError

EXACT_COUNT = 2**24  # float32 holds every whole number up to this


class Metric(Record):
    """An immutable tree of sums, which starts at zero. A subclass sets them in `__init__`, and has these methods."""

    @abc.abstractmethod
    def update(self, predictions: ArrayLike, targets: ArrayLike, *, weight: ArrayLike | None = None) -> Self:
        """The metric with one more batch. `weight` is a scalar, or has a value for each example."""

    @abc.abstractmethod
    def compute(self) -> ws.Array:
        """The result over all batches so far."""

    def reset(self) -> Self:
        """The metric with nothing counted."""
        return ws.tree.map(ws.zeros_like, self)  # type: ignore[no-any-return]

    def merge(self, other: Self) -> Self:
        """The metric over the batches of both."""
        return ws.tree.map(_merged, self, other, is_leaf=lambda x: isinstance(x, Sum))  # type: ignore[no-any-return]

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed, for a subclass's `update` to return. A count that wraps round raises."""
        old, name = vars(self), type(self).__name__
        return record.replace(self, **{field: _unwrapped(name, old.get(field), x) for field, x in changes.items()})


class Sum(Record):
    """A float32 sum that keeps what rounding loses. A plain one stops counting at 2**24, and drifts long before."""

    def __init__(self, shape: tuple[int, ...] = ()) -> None:
        self.rounded = ws.zeros(shape, dtype=ws.float32)
        self.remainder = ws.zeros(shape, dtype=ws.float32)

    @property
    def value(self) -> ws.Array:
        return self.rounded + self.remainder

    @property
    def count(self) -> ws.Array:
        """The value as float64, which is exact for whole numbers. Some GPUs can cast to float64 but not add in it."""
        is_coarse = (abs(self.rounded) >= EXACT_COUNT) & (abs(self.rounded) < 2.0**62)
        whole = self.rounded.astype(ws.int64) + ws.round(self.remainder).astype(ws.int64)
        return ws.where(is_coarse, whole.astype(ws.float64), self.value.astype(ws.float64))

    def plus(self, x: ArrayLike) -> Self:
        rough, lost = _add_exactly(self.rounded, ws.stop_gradient(ws.asarray(x, dtype=ws.float32)))
        rounded, remainder = _add_exactly(rough, self.remainder + lost)
        return record.replace(self, rounded=rounded, remainder=remainder)


def _add_exactly(a: ws.Array, b: ws.Array) -> tuple[ws.Array, ws.Array]:
    """The rounded sum and its rounding error, by Knuth's two-sum."""
    total = a + b
    share = total - a
    return total, ws.where(ws.isfinite(total), (a - (total - share)) + (b - share), 0)


def _merged(a: Any, b: Any) -> Any:
    if isinstance(a, Sum):
        return a.plus(b.rounded).plus(b.remainder)
    return ws.stack([a, b]).sum(axis=0) if ws.isdtype(a.dtype, "integral") else a + b  # a sum never wraps round


def _unwrapped(name: str, old: Any, new: Any) -> Any:
    """A field's new value, checked if it is a 32-bit count. Wrapping round moves one by over half of its range."""
    if not (isinstance(old, ws.Array) and isinstance(new, ws.Array) and old.dtype in (ws.int32, ws.uint32)):
        return new
    if (new.shape, new.dtype) != (old.shape, old.dtype):
        return new
    change = new.astype(ws.int64) - old.astype(ws.int64)
    wrapped = (abs(change) if old.dtype == ws.int32 else -change) > 2**31
    message = f"{name} has a count that {old.dtype} cannot hold. Start it as ws.zeros(shape, dtype=ws.int64)."
    return ws.Array(overflow.checked(new._value, wrapped._value, message))


class Average(Metric):
    """A weighted mean, which is NaN while it has no weight."""

    def __init__(self) -> None:
        self.total, self.weight = Sum(), Sum()

    def compute(self) -> ws.Array:
        return self.total.value / self.weight.value

    def _including(self, values: ws.Array, weights: ws.Array) -> Self:
        # An example of no weight is padding, and may hold anything.
        weighted = ws.where(weights == 0, 0, ws.astype(values, ws.float32, copy=False) * weights)
        return self.replace(total=self.total.plus(weighted.sum()), weight=self.weight.plus(weights.sum()))


class Mean(Average):
    """The mean of all the values given to `update`; or with `fn`, that of `fn(predictions, targets)`.

    `fn` returns a value for each example, or their mean, which is then weighted by the size of the batch.
    """

    def __init__(self, fn: Callable[[Any, Any], ArrayLike] | None = None) -> None:
        if fn is not None and not callable(fn):
            raise ArgumentError(f"Mean takes a function of (predictions, targets), or nothing, got {fn!r}.")
        self.fn = fn
        super().__init__()

    def update(self, values: Any, targets: Any = None, /, *, weight: ArrayLike | None = None) -> Self:
        """The mean with more values. For the mean loss of a batch, pass the number of examples as `weight`."""
        if (self.fn is None) != (targets is None):
            raise ArgumentError(
                "Mean() takes update(values, weight=...), and Mean(fn) takes update(predictions, targets). "
                f"This one has {'no' if self.fn is None else 'a'} function."
            )
        if self.fn is None:
            values = ws.asarray(values)
        else:
            batch, values = ws.asarray(ws.tree.leaves(targets)[0]).shape[:1], ws.asarray(self.fn(values, targets))
            if not values.ndim:
                values = ws.broadcast_to(values, batch)
        return self._including(values, example_weights("Mean", weight, values.shape))


def example_weights(name: str, weight: ArrayLike | None, shape: tuple[int, ...]) -> ws.Array:
    """Weights of `shape`, from one for all, one for each example or one for each element."""
    weights = ws.asarray(1 if weight is None else weight, dtype=ws.float32)
    if weights.shape != shape[: weights.ndim]:
        raise ShapeError(
            f"{name} takes a scalar weight, or one for each example, got shape {weights.shape} for values of {shape}."
        )
    return ws.broadcast_to(weights.reshape(*weights.shape, *(1,) * (len(shape) - weights.ndim)), shape)
