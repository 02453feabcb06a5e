"""What a row of the table says about an operation, and the inputs that follow from it."""

import dataclasses
import math
import zlib
from collections.abc import Callable

import numpy as np

ANY, NUMERIC, INTEGER, BITS, FLOAT = "biuf", "iuf", "iu", "biu", "f"

# A shape is spelt with these letters. 19 is two vectors of eight floats and a remainder.
SIZES = {
    "odd": {"a": 3, "b": 19, "c": 5, "d": 7, "z": 3, "1": 1, "2": 2},
    "single": {"a": 1, "b": 1, "c": 1, "d": 1, "z": 1, "1": 1, "2": 2},
    "empty": {"a": 0, "b": 2, "c": 3, "d": 3, "z": 3, "1": 1, "2": 2},
}
CONTENTS = ("ordinary", "strided", "special", "sprinkled", "extreme")


def same(dtype):
    return dtype


def index(dtype):
    return np.dtype(np.int32)


def floating(dtype):
    return dtype if dtype.kind == "f" else np.dtype(np.float32)


def whole(dtype):
    return np.dtype(np.int64 if dtype.itemsize == 8 else np.int32)


def total(dtype):
    return dtype if dtype.itemsize >= 4 else np.dtype(np.uint32 if dtype.kind == "u" else np.int32)


@dataclasses.dataclass(frozen=True)
class Operand:
    """An argument in the dtype under test. Its ordinary values lie from `low` to `high`."""

    shape: str
    low: float = -3
    high: float = 3
    bounded: bool = False  # whether it must stay in that range in every kind of contents

    def make(self, shape, sizes, dtype, rng):
        count = math.prod(shape)
        if dtype.kind == "b":
            return rng.random(shape) < 0.5
        if dtype.kind in "iu":
            return rng.integers(max(self.low, np.iinfo(dtype).min), self.high, shape, dtype, endpoint=True)
        # One value in each of `count` equal steps: none are close enough for a finite difference to reorder them.
        shares = (rng.permutation(count) + rng.uniform(0.25, 0.75, count)) / max(count, 1)
        return (self.low + shares * (self.high - self.low)).astype(dtype).reshape(shape)


@dataclasses.dataclass(frozen=True)
class Mask:
    shape: str
    bounded = True

    def make(self, shape, sizes, dtype, rng):
        return rng.random(shape) < 0.5


@dataclasses.dataclass(frozen=True)
class Indices:
    """Positions along the axis with the letter `into`. They repeat, and unless `signed` is false some are negative."""

    shape: str
    into: str
    signed: bool = True
    bounded = True

    def make(self, shape, sizes, dtype, rng):
        return rng.integers(-sizes[self.into] * self.signed, sizes[self.into], shape, np.int32)


@dataclasses.dataclass(frozen=True)
class Key:
    shape = "2"
    bounded = True

    def make(self, shape, sizes, dtype, rng):
        return rng.integers(0, 1 << 32, shape, np.uint32)


@dataclasses.dataclass(frozen=True)
class Row:
    """One way to call a public operation.

    `function(xp, *arrays)` gives an array or a sequence of them. With NumPy as `xp` it is its own reference, unless
    the row has another.
    """

    name: str  # the public name, then after a space whatever tells this row from others of the same operation
    operands: tuple
    function: Callable
    reference: Callable | None = None  # takes and gives NumPy arrays
    kinds: str = ANY  # NumPy's letters for the dtypes that it takes
    result: Callable | tuple = same  # the dtype of each result that is not bool, from the dtype under test
    ulps: float = 0  # the error allowed, in units of eps times the result. With 0, even the sign of a zero must agree
    sums: bool = False  # whether terms may cancel, so that errors are in proportion to the terms instead
    differentiable: bool = True
    traceable: bool = True

    @property
    def operation(self):
        return self.name.split()[0]

    def takes(self, dtype):
        return np.dtype(dtype).kind in self.kinds

    def expected(self, *arrays):
        with np.errstate(all="ignore"):
            results = self.reference(*arrays) if self.reference else self.function(np, *arrays)
        return [np.asarray(result) for result in as_list(results)]

    def inputs(self, dtype, sizes="odd", contents="ordinary", seed=0):
        """The same NumPy arrays on every run."""
        rng = np.random.default_rng([zlib.crc32(self.name.encode()), seed])
        arrays = []
        for position, operand in enumerate(self.operands):
            operand = Operand(operand) if isinstance(operand, str) else operand
            shape = tuple(SIZES[sizes][letter] for letter in operand.shape)
            array = np.asarray(operand.make(shape, SIZES[sizes], np.dtype(dtype), rng))
            if contents == "strided":
                array = _strided(array, position)
            elif contents != "ordinary" and not operand.bounded and array.dtype.kind != "b":
                array = self._unusual(array, contents, position, rng)
            arrays.append(array)
        return arrays

    def _unusual(self, array, contents, position, rng):
        if array.dtype.kind == "f":
            corners = np.array([np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0], array.dtype)
        else:
            limits = np.iinfo(array.dtype)
            corners = np.array([limits.min, limits.max, limits.max - 1, 0, 1, 2, 3], array.dtype)
            corners[-1] = ~corners[3]  # -1, if the dtype is signed
        if self.sums and (contents == "extreme" or array.dtype.kind != "f"):
            return array  # whether such a sum overflows depends on the order of its terms
        if contents == "special":  # two operands of one shape meet in every pair of corners
            return corners[np.arange(array.size) // len(corners) ** position % len(corners)].reshape(array.shape)
        if contents == "sprinkled":
            return np.where(rng.random(array.shape) < 0.06, rng.choice(corners, array.shape), array)
        if array.dtype.kind != "f":
            return np.asarray(rng.integers(limits.min, limits.max, array.shape, array.dtype, endpoint=True))
        reach = np.where(rng.random(array.shape) < 0.5, 2, np.finfo(array.dtype).precision * 5)
        return np.asarray(array * 10.0 ** rng.uniform(-reach, reach), array.dtype)


def as_list(results):
    return list(results) if isinstance(results, tuple | list) else [results]


def _strided(array, position):
    """The same values in a view with gaps, reversed axes and Fortran order; for a second operand, big-endian too."""
    dtype = array.dtype.newbyteorder(">") if position == 1 else array.dtype
    view = np.zeros([2 * size for size in array.shape], dtype, order="F")[(*[slice(None, None, -2)] * array.ndim, ...)]
    view[...] = array
    return view
