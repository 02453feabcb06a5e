"""Functions whose result has a shape that depends on values. They work outside `jit` only."""

from typing import NamedTuple

import numpy as np

from wholestep._array import dtypes
from wholestep._array.array import Array, ArrayLike
from wholestep._array.conversion import constant_value, convert
from wholestep._base.errors import ShapeError, TraceError
from wholestep._graph.core import Host


class UniqueAll(NamedTuple):
    values: Array
    indices: Array
    inverse_indices: Array
    counts: Array


class UniqueCounts(NamedTuple):
    values: Array
    counts: Array


class UniqueInverse(NamedTuple):
    values: Array
    inverse_indices: Array


def nonzero(x: ArrayLike, /) -> tuple[Array, ...]:
    """For each axis, the positions of the nonzero elements, in row-major order."""
    array = convert("nonzero", x)
    if array.ndim == 0:
        raise ShapeError("nonzero needs at least one axis, got a scalar. Add one with x[None].")
    return tuple(_indices(places, array) for places in np.nonzero(_contents("nonzero", array)))


def unique_all(x: ArrayLike, /) -> UniqueAll:
    """The distinct values in ascending order, where each first occurs, which each element is, and the count of each.

    Every NaN is distinct, and the two zeros are one value.
    """
    return _unique("unique_all", x)


def unique_counts(x: ArrayLike, /) -> UniqueCounts:
    """The `values` and `counts` of `unique_all`."""
    found = _unique("unique_counts", x)
    return UniqueCounts(found.values, found.counts)


def unique_inverse(x: ArrayLike, /) -> UniqueInverse:
    """The `values` and `inverse_indices` of `unique_all`."""
    found = _unique("unique_inverse", x)
    return UniqueInverse(found.values, found.inverse_indices)


def unique_values(x: ArrayLike, /) -> Array:
    """The `values` of `unique_all`."""
    return _unique("unique_values", x).values


def _unique(operation: str, x: ArrayLike) -> UniqueAll:
    array = convert(operation, x)
    host = _contents(operation, array)
    _, first, inverse, counts = np.unique(host.reshape(-1), True, True, True, equal_nan=False)
    indices, *rest = (_indices(found, array) for found in (first, inverse.reshape(host.shape), counts))
    return UniqueAll(array.flatten()[indices], indices, *rest)


def _contents(operation: str, x: Array) -> Host:
    if x._value.data is None:
        raise TraceError(
            f"{operation} gives a shape that depends on the values, which a traced {x._value.type} does not have. "
            "Call it outside jit, or keep the shape fixed with ws.where or ws.sort."
        )
    return x._host().astype(dtypes.working(x.dtype), copy=False)


def _indices(host: Host, source: Array) -> Array:
    return Array(constant_value(host.astype(dtypes.position_dtype(source.size))))
