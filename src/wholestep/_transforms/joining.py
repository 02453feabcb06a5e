"""The type that the branches of a `cond`, or the iterations of a loop, have in common.

A Python number is weak: it takes the dtype of an array that stands in its place on the other side.
"""

from typing import Any

import numpy as np

from wholestep._array.array import Array
from wholestep._array.conversion import value_of
from wholestep._base.errors import DTypeError, ShapeError
from wholestep._graph.core import Type, Value
from wholestep._graph.lineage import inherit
from wholestep._graph.scalar import BOOL, is_float
from wholestep._transforms.parts import Parts


def has_float64(*trees: Parts) -> bool:
    return any(x.dtype == np.float64 for tree in trees for x in tree.arrays)


def join(a: Array, b: Array, wide: bool) -> Array | None:
    """An array of a type that both can take, if there is one. A weak float is held as float64 only if `wide`."""
    if a.shape != b.shape:
        return None
    if not (a._weak or b._weak):
        return a if a.dtype == b.dtype else None
    low, high = sorted((a, b), key=lambda x: (not x._weak, _rank(x), x._value.dtype.itemsize))
    if high._weak and is_float(high.dtype):
        return Array(Value(high.shape, np.dtype(np.float64 if wide else np.float32)), weak=True)
    return high if _rank(low) <= _rank(high) else None


def _rank(x: Array) -> int:
    return 2 if is_float(x._value.dtype) else int(x._value.dtype != BOOL)


def convert(operation: str, x: Array, like: Array) -> Array:
    """`x` with the type of `like`. A Python int that does not fit is an error."""
    value = value_of(operation, x, like._value.dtype)
    inherit(value, x._value)
    return Array(value, like._weak)


def plain_arrays(parts: Parts) -> Any:
    """The tree as a traced loop or branch gives it: its Python numbers are arrays that follow the rules of arrays."""
    return parts.rebuild(parts.values)


def type_of(x: Array) -> Type:
    return Type(x.shape, x.dtype)


def mismatch(a: Array, b: Array) -> type[Exception]:
    return DTypeError if a.shape == b.shape else ShapeError


def require_same_structure(a: Parts, b: Parts, first: str, second: str) -> None:
    if a.structure != b.structure:
        raise ShapeError(f"{first} the structure {a.structure}, but {second} {b.structure}. Make them the same.")
