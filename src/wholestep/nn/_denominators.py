"""What a loss is a mean or a sum over, which the trainer needs in order to put the losses of batches together."""

import contextlib
import contextvars
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import wholestep as ws
from wholestep._array.array import ArrayLike
from wholestep._base.errors import ShapeError
from wholestep._graph.core import Value
from wholestep.nn import _arguments


class Denominator(NamedTuple):
    weight: Value | float | None  # None for a sum
    key: Hashable  # equal for two losses whose weights are equal on every batch


_stated: contextvars.ContextVar[dict[Value, Denominator] | None] = contextvars.ContextVar(__name__, default=None)


@contextlib.contextmanager
def collecting() -> Iterator[dict[Value, Denominator]]:
    """The denominator of each loss that the block computes, by the loss's value. An inner block shares the outer's."""
    stated = _stated.get()
    token = _stated.set(stated := {} if stated is None else stated)
    try:
        yield stated
    finally:
        _stated.reset(token)


def is_collecting() -> bool:
    return _stated.get() is not None


def with_denominator(loss: ws.Array, weight: ws.Array | float | None, key: Hashable) -> ws.Array:
    if (stated := _stated.get()) is not None:
        stated[loss._value] = Denominator(weight._value if isinstance(weight, ws.Array) else weight, key)
    return loss


def as_mean(loss: ArrayLike, weight: ArrayLike) -> ws.Array:
    """`loss`, with the statement that it is a mean whose denominator is `weight`, such as a count of tokens.

    The trainer weights each batch's loss by that, where it would otherwise count the batch's examples.
    """
    weight = _scalar("as_mean", "weight", weight)
    return with_denominator(_scalar("as_mean", "loss", loss), weight, weight._value)


def as_sum(loss: ArrayLike) -> ws.Array:
    """`loss`, with the statement that it is a sum over the batch, so that the trainer adds up the batches' losses."""
    return with_denominator(_scalar("as_sum", "loss", loss), None, "sum")


def _scalar(operation: str, name: str, value: ArrayLike) -> ws.Array:
    if (value := ws.asarray(value)).shape != ():
        raise ShapeError(f"{operation} needs the {name} as one number, got shape {value.shape}. Add it up first.")
    return value


def reduced(
    name: str, losses: ws.Array, reduction: str, dtype: Any, target: ArrayLike, axes: tuple[int, ...] = ()
) -> ws.Array:
    """Apply a `reduction`. There is one loss for each element of `target`, or for each of its parts along `axes`."""
    _arguments.choice(name, "reduction", reduction, ("mean", "sum", "none"))
    if reduction == "none":
        return _arguments.cast(losses, dtype)
    if reduction == "sum":
        return with_denominator(_arguments.cast(losses.sum(), dtype), None, "sum")
    key = target._value if isinstance(target, ws.Array) else object(), axes
    return with_denominator(_arguments.cast(losses.sum() / float(losses.size), dtype), float(losses.size), key)
