"""Sorting as a bitonic network: a loop of gathers and selects, which every device runs in parallel."""

import math

import numpy as np

from wholestep._graph import build
from wholestep._graph.build import apply
from wholestep._graph.control import Scan
from wholestep._graph.core import Primitive, Value, Values, bind, trace
from wholestep._graph.indexing import Gather
from wholestep._graph.movement import Concat, Slice
from wholestep._graph.reduction import Argsort, identity
from wholestep._graph.scalar import Iota, is_float

_INT = np.dtype(np.int32)


def as_network(primitive: Primitive, inputs: Values) -> Values | None:
    """Write an `Argsort` as a loop over the stages of a sorting network."""
    return [_argsort(*inputs)] if isinstance(primitive, Argsort) else None


def _argsort(x: Value) -> Value:
    """Keys are held as [position, row], so that vectors run across the rows and every gather is contiguous."""
    count, rows = x.shape[-1], math.prod(x.shape[:-1])
    levels = (count - 1).bit_length()
    keys = build.transpose(build.reshape(x, (rows, count)), (1, 0))
    last = math.nan if is_float(x.dtype) else identity("min", x.dtype)
    keys = Concat(0)(keys, build.full((2**levels - count, rows), last, x.dtype))
    start = [keys, _down_columns(Iota(2**levels, _INT)(), rows), build.full((), 2, _INT), build.full((), 1, _INT)]
    body, _ = trace(_exchange, [value.type for value in start])
    _, order, _, _ = bind(Scan(body, 0, len(start), levels * (levels + 1) // 2), start)
    return build.reshape(build.transpose(Slice((0, 0), (1, 1), (count, rows))(order), (1, 0)), x.shape)


def _exchange(keys: Value, order: Value, run: Value, gap: Value) -> list[Value]:
    """Compare each position with the one `gap` away. Runs of length `run` ascend and descend in turn."""
    count, rows = keys.shape
    here = Iota(count, _INT)()
    there = apply("xor", here, build.broadcast(gap, (count,)))
    other_keys, other_order = Gather()(keys, there), Gather()(order, there)
    ascending = apply("eq", apply("and", here, build.broadcast(run, (count,))), 0)
    wants_first = _down_columns(apply("eq", ascending, apply("lt", here, there)), rows)
    stays = apply("eq", wants_first, _precedes(keys, order, other_keys, other_order))
    merged = apply("eq", gap, 1)
    return [
        apply("select", stays, keys, other_keys),
        apply("select", stays, order, other_order),
        apply("select", merged, apply("shl", run, 1), run),
        apply("select", merged, run, apply("shr", gap, 1)),
    ]


def _precedes(a: Value, a_order: Value, b: Value, b_order: Value) -> Value:
    def less(x: Value, y: Value) -> Value:
        smaller = apply("lt", x, y)
        return (
            apply("or", smaller, apply("and", apply("eq", x, x), apply("ne", y, y))) if is_float(x.dtype) else smaller
        )

    return apply("or", less(a, b), apply("and", apply("not", less(b, a)), apply("lt", a_order, b_order)))


def _down_columns(vector: Value, rows: int) -> Value:
    return build.broadcast(build.reshape(vector, (vector.size, 1)), (vector.size, rows))
