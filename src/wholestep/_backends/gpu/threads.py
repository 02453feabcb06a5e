"""What every schedule builds from: numbering threads, finding a thread's point, and the body of a launch."""

import dataclasses
from collections.abc import Iterable, Sequence

import numpy as np

from wholestep._backends.gpu.program import Define
from wholestep._compiler.expr import Buffer, Expr, op
from wholestep._compiler.index import Axis, Index, Load, clamp, flatten, new_axis, position, unflatten, volume
from wholestep._compiler.loops import If, Statement, Variable
from wholestep._graph.core import DType

# The loads of this many neighbouring threads can be served together. Workgroup memory has as many banks.
WARP = 32
# About this many threads keep a large GPU busy.
FULL_DEVICE = 2**16


@dataclasses.dataclass(frozen=True)
class Body:
    """A kernel as statements for each thread of each group."""

    group: Axis
    thread: Axis
    statements: Sequence[Statement]
    shared: Sequence[Buffer] = ()


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def variable(dtype: DType) -> Variable:
    return Variable(dtype, frozenset(), object())


def as_value(index: Index) -> Expr:
    """An index that is never negative, in the narrowest dtype that holds it."""
    return position(index, np.dtype(np.uint32 if index.high < 2**32 - 1 else np.int64))


def below(index: Index, count: int) -> Expr | None:
    """Whether `index < count`, or None if it always is."""
    return None if index.high < count else op("lt", as_value(index), count)


def within(index: Index, count: int) -> Index:
    """The index, or `count - 1` where it is past that: a thread with no point of its own must still load in bounds."""
    return index if index.low >= 0 and index.high < count else clamp(as_value(index), count)


def only_if(conditions: Iterable[Expr | None], statements: Sequence[Statement]) -> list[Statement]:
    condition = all_of(conditions)
    return list(statements) if condition is None else [If(condition, statements)]


def all_of(conditions: Iterable[Expr | None]) -> Expr | None:
    """The conjunction, with None for true."""
    result = None
    for condition in conditions:
        if condition is not None:
            result = condition if result is None else op("and", result, condition)
    return result


def named(index: Index, count: int, statements: list[Statement]) -> Axis:
    """An index from 0 to `count - 1` as an axis, so that what is built on it has tight bounds."""
    axis = new_axis(count)
    statements.append(Define(axis, index))
    return axis


def define_point(axes: Sequence[Axis], flat: Index) -> list[Statement]:
    """Set the axes to the point with that row-major position, or to the last point if it is past them all."""
    statements: list[Statement] = []
    if axes:
        inside = named(within(flat, volume(axes)), volume(axes), statements)
        digits = unflatten(inside, [axis.size for axis in axes])
        statements += [Define(axis, digit) for axis, digit in zip(axes, digits, strict=True)]
    return statements


def one_thread_each(count: int, most: int) -> tuple[Axis, Axis, Index]:
    """The group and thread axes for `count` threads, and the number of a thread among them all."""
    thread = new_axis(min(most, power_of_two(count)))
    group = new_axis(ceil_div(count, thread.size))
    return group, thread, group * thread.size + thread


def fresh_element(dtype: DType, axes: Sequence[Axis]) -> Load:
    """An element of a new buffer that has one for each point of `axes`."""
    return Load(Buffer(dtype, volume(axes)), flatten(axes, [axis.size for axis in axes]))


def in_memory_order(axes: Sequence[Axis], load: Load | None) -> tuple[Axis, ...]:
    """The axes from the widest stride in `load` to the narrowest, so that neighbours in that order load together."""
    if load is None:
        return tuple(axes)
    return tuple(sorted(axes, key=lambda axis: -abs(load.index.stride(axis) or load.buffer.size)))
