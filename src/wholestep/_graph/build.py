"""Short ways to apply primitives, for rules and passes. Each skips a node that would change nothing."""

import functools
from collections.abc import Iterable, Sequence

import numpy as np

from wholestep._base.observing import unobserved
from wholestep._graph.core import DType, Flags, Shape, Value, Values, bind
from wholestep._graph.movement import Broadcast, Reshape, Transpose
from wholestep._graph.reduction import Reduce
from wholestep._graph.scalar import Cast, Iota, Literal, Map

# Primitives are frozen, which makes them slow to construct, so each Map is made once.
_map = functools.cache(Map)


@unobserved
def full(shape: Shape, number: complex, dtype: DType) -> Value:
    return broadcast(Literal.of(number, dtype)(), shape)


def zeros(like: Value) -> Value:
    return full(like.shape, 0, like.dtype)


def or_zeros(tangent: Value | None, like: Value) -> Value:
    return zeros(like) if tangent is None else tangent


def total(terms: Iterable[Value | None]) -> Value | None:
    """The sum of the terms that are not None, or None."""
    result = None
    for term in terms:
        if term is not None:
            result = term if result is None else Map("add")(result, term)
    return result


def iota(shape: Shape, axis: int) -> Value:
    """The int32 position of each element along one axis."""
    return spread(Iota(shape[axis], np.dtype(np.int32))(), shape, (axis,))


@unobserved
def apply(op: str, *operands: Value | float) -> Value:
    """A scalar operation. A Python number takes the shape and dtype of the last operand that is a `Value`."""
    values = [x for x in operands if isinstance(x, Value)]
    if len(values) < len(operands):
        values = [x if isinstance(x, Value) else full(values[-1].shape, x, values[-1].dtype) for x in operands]
    return bind(_map(op), values)[0]


def cast(x: Value, dtype: DType) -> Value:
    return x if x.dtype == dtype else Cast(dtype)(x)


def reshape(x: Value, shape: Sequence[int]) -> Value:
    return x if x.shape == tuple(shape) else bind(Reshape(tuple(shape)), (x,))[0]


def transpose(x: Value, order: Sequence[int]) -> Value:
    return x if list(order) == list(range(x.ndim)) else Transpose(tuple(order))(x)


def broadcast(x: Value, shape: Sequence[int]) -> Value:
    """NumPy's broadcast: new axes go in front."""
    if x.shape == shape:
        return x
    x = reshape(x, (1,) * (len(shape) - len(x.shape)) + x.shape)
    return x if x.shape == tuple(shape) else bind(Broadcast(tuple(shape)), (x,))[0]


def spread(x: Value, shape: Shape, axes: Sequence[int]) -> Value:
    """Broadcast an array whose axes are the ascending `axes` of `shape`."""
    return broadcast(reshape(x, [size if axis in axes else 1 for axis, size in enumerate(shape)]), shape)


def moveaxis(x: Value, source: int, destination: int) -> Value:
    order = [axis for axis in range(x.ndim) if axis != source]
    order.insert(destination, source)
    return transpose(x, order)


@unobserved
def reduce(op: str, x: Value, axes: Sequence[int]) -> Value:
    return Reduce(op, tuple(axes))(x) if axes else x


def all_batched(inputs: Values, batched: Flags, size: int) -> list[Value]:
    """The inputs, with those that lack the batch axis repeated along it."""
    return [x if has else broadcast(x, (size, *x.shape)) for x, has in zip(inputs, batched, strict=True)]
