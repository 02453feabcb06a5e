"""Ways to compute an `Argsort`: a network for GPUs, counting for the CPU, and a selection of the first few for both.

All of them work on *keys*: signed integers in whose ascending order the elements belong, with one row for each sort.
"""

import math
from collections.abc import Callable

import numpy as np

from wholestep._compiler.primitives import Tally
from wholestep._graph import build
from wholestep._graph.build import apply
from wholestep._graph.control import Scan
from wholestep._graph.core import Primitive, Value, Values, bind, trace
from wholestep._graph.indexing import Gather, Scatter
from wholestep._graph.movement import Concat, slice_along
from wholestep._graph.reduction import Argsort, Cumulate
from wholestep._graph.scalar import Bitcast, Iota, is_float

_INT = np.dtype(np.int32)
# In a row of up to this many bytes, comparing every pair on vectors is quicker than the passes of a radix sort.
_MAX_PAIRWISE_BYTES = 512
# A wider digit saves passes, but each row must then be long enough to repay a larger table of counts.
_NARROW_DIGIT_BITS, _WIDE_DIGIT_BITS = 8, 11
_MIN_ELEMENTS_FOR_WIDE_DIGITS = 4096
# Selecting by groups repays its extra kernels if the row is this many times as long as the selection.
_MIN_ELEMENTS_PER_SELECTED = 64
_MIN_ELEMENTS_FOR_GROUPS = 2048
# Finding one element at a time takes two sweeps of the row for each. A sort costs about as much as this many.
_MAX_ROUNDS = 32
_MIN_ELEMENTS_PER_ROUND = 8


def as_selection(primitive: Primitive, inputs: Values) -> Values | None:
    """Find the first few positions of an `Argsort` without sorting the whole row."""
    if not isinstance(primitive, Argsort) or primitive.count is None:
        return None
    rows, count, descending = _rows(*inputs), primitive.count, primitive.descending
    length = rows.shape[1]
    if length >= max(_MIN_ELEMENTS_FOR_GROUPS, count * _MIN_ELEMENTS_PER_SELECTED):
        positions = _from_best_groups(rows, count, descending)
    elif count <= min(_MAX_ROUNDS, length // _MIN_ELEMENTS_PER_ROUND):
        positions = _one_at_a_time(_keys(rows, descending), count)
    else:
        return None
    return [build.reshape(positions, primitive.infer(*inputs).shape)]


def as_network(primitive: Primitive, inputs: Values) -> Values | None:
    """Write an `Argsort` as a loop over the stages of a bitonic network, in which every element works in parallel."""
    return _sorted_by(_network, primitive, inputs)


def by_counting(primitive: Primitive, inputs: Values) -> Values | None:
    """Write an `Argsort` as a count of what precedes each element: by pairs in short rows, and else by digits."""
    return _sorted_by(_counted, primitive, inputs)


def _sorted_by(method: Callable[[Value], Value], primitive: Primitive, inputs: Values) -> Values | None:
    if not isinstance(primitive, Argsort):
        return None
    shape = primitive.infer(*inputs).shape
    order = method(_keys(_rows(*inputs), primitive.descending))
    return [build.reshape(slice_along(order, 1, 0, shape[-1]), shape)]


def _rows(x: Value) -> Value:
    return build.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))


def _keys(x: Value, descending: bool) -> Value:
    """The two zeros have one key, and every NaN has the greatest."""
    signed = np.dtype(f"i{x.dtype.itemsize}")
    limits, keys = np.iinfo(signed), x if x.dtype == signed else Bitcast(signed)(x)
    if is_float(x.dtype):
        size = apply("and", keys, limits.max)
        keys = apply("select", apply("lt", keys, 0), apply("neg", size), size)
        keys = apply("select", apply("ne", x, x), limits.max, keys)
    elif x.dtype.kind == "u":
        keys = apply("xor", keys, limits.min)
    return apply("not", keys) if descending else keys


def _take_from_rows(x: Value, positions: Value) -> Value:
    return Gather()(x, build.iota(positions.shape, 0), positions)


def _looped(step: Callable[..., Values], starts: Values, length: int) -> Values:
    """The last carries of a scan, and then its stacked results. `step` may use values from outside."""
    body, captured = trace(step, [value.type for value in starts])
    return bind(Scan(body, len(captured), len(starts), length), [*captured, *starts])


# Selection.


def _from_best_groups(x: Value, count: int, descending: bool) -> Value:
    """The first `count` elements lie in the `count` groups of neighbours whose least keys come first."""
    rows, length = x.shape
    size = 2 ** round(math.log2(length / count) / 2)  # so that there are about as many candidates as groups
    whole, left = divmod(length, size)
    least = [
        build.reduce("min", _keys(build.reshape(slice_along(x, 1, start, n * each), (rows, n, each)), descending), [2])
        for start, n, each in ((0, whole, size), (whole * size, 1, left))
        if each
    ]
    groups = Argsort(count=count)(Concat(1)(*least) if left else least[0])
    # With the groups in their original order, a tie between candidates still goes to the earlier.
    starts = apply("mul", _take_from_rows(groups, Argsort()(groups)), size)
    shape = (rows, count, size)
    places = apply("add", build.spread(starts, shape, [0, 1]), build.iota(shape, 2))
    keys = _keys(_take_from_rows(x, places), descending)
    if left:
        keys = apply("select", apply("lt", places, length), keys, np.iinfo(keys.dtype).max)
    chosen = Argsort(count=count)(build.reshape(keys, (rows, count * size)))
    return apply("add", _take_from_rows(starts, apply("div", chosen, size)), apply("rem", chosen, size))


def _one_at_a_time(keys: Value, count: int) -> Value:
    """Each round finds the first of the elements that come after the one before."""
    rows, length = keys.shape
    limits = np.iinfo(keys.dtype)

    def advance(last_key: Value, last_place: Value) -> Values:
        places = build.iota(keys.shape, 1)
        last_key, last_place = (build.spread(x, keys.shape, [0]) for x in (last_key, last_place))
        remains = _precedes(last_key, last_place, keys, places)
        key = build.reduce("min", apply("select", remains, keys, limits.max), [1])
        # An equal key that has been taken lies at or before the last place.
        after = apply("select", apply("eq", build.spread(key, keys.shape, [0]), last_key), last_place, -1)
        found = apply("and", apply("eq", keys, build.spread(key, keys.shape, [0])), apply("lt", after, places))
        place = build.reduce("min", apply("select", found, places, length), [1])
        return [key, place, place]

    starts = [build.full((rows,), limits.min, keys.dtype), build.full((rows,), -1, _INT)]
    return build.transpose(_looped(advance, starts, count)[-1], (1, 0))


def _precedes(a: Value, a_place: Value, b: Value, b_place: Value) -> Value:
    return apply("or", apply("lt", a, b), apply("and", apply("eq", a, b), apply("lt", a_place, b_place)))


# Counting.


def _counted(keys: Value) -> Value:
    rows, length = keys.shape
    if length * keys.dtype.itemsize > _MAX_PAIRWISE_BYTES:
        return _radix_sort(keys)
    pairs = (rows, length, length)
    other, own = ((build.spread(keys, pairs, [0, axis]), build.iota(pairs, axis)) for axis in (1, 2))
    ranks = build.reduce("add", build.cast(_precedes(*other, *own), _INT), [1])
    return _placed(build.iota(keys.shape, 1), ranks)


def _radix_sort(keys: Value) -> Value:
    """A stable sort by each digit in turn, from the lowest."""
    width = 8 * keys.dtype.itemsize
    passes = -(-width // (_WIDE_DIGIT_BITS if keys.shape[1] >= _MIN_ELEMENTS_FOR_WIDE_DIGITS else _NARROW_DIGIT_BITS))
    bits = -(-width // passes)
    unsigned = Bitcast(np.dtype(f"u{keys.dtype.itemsize}"))(apply("xor", keys, np.iinfo(keys.dtype).min))

    def advance(order: Value, shift: Value) -> Values:
        shifted = apply("shr", _take_from_rows(unsigned, order), build.broadcast(shift, keys.shape))
        digits = build.cast(apply("and", shifted, 2**bits - 1), _INT)
        earlier, counts = bind(Tally(2**bits), [digits])
        starts = apply("sub", Cumulate("add", 1)(counts), counts)
        return [_placed(order, apply("add", _take_from_rows(starts, digits), earlier)), apply("add", shift, bits)]

    return _looped(advance, [build.iota(keys.shape, 1), build.full((), 0, unsigned.dtype)], passes)[0]


def _placed(x: Value, ranks: Value) -> Value:
    return Scatter("set")(build.zeros(x), x, build.iota(x.shape, 0), ranks)


# The network.


def _network(keys: Value) -> Value:
    """Keys are held as [position, row], so that neighbouring threads take neighbouring rows."""
    rows, length = keys.shape
    levels = (length - 1).bit_length()
    padding = build.full((2**levels - length, rows), np.iinfo(keys.dtype).max, keys.dtype)
    keys = Concat(0)(build.transpose(keys, (1, 0)), padding)
    starts = [keys, build.iota(keys.shape, 0), build.full((), 2, _INT), build.full((), 1, _INT)]
    return build.transpose(_looped(_exchange, starts, levels * (levels + 1) // 2)[1], (1, 0))


def _exchange(keys: Value, order: Value, run: Value, gap: Value) -> list[Value]:
    """Compare each position with the one `gap` away. Runs of length `run` ascend and descend in turn."""
    count = keys.shape[0]
    here = Iota(count, _INT)()
    there = apply("xor", here, build.broadcast(gap, (count,)))
    other_keys, other_order = Gather()(keys, there), Gather()(order, there)
    ascending = apply("eq", apply("and", here, build.broadcast(run, (count,))), 0)
    wants_first = build.spread(apply("eq", ascending, apply("lt", here, there)), keys.shape, [0])
    stays = apply("eq", wants_first, _precedes(keys, order, other_keys, other_order))
    merged = apply("eq", gap, 1)
    return [
        apply("select", stays, keys, other_keys),
        apply("select", stays, order, other_order),
        apply("select", merged, apply("shl", run, 1), run),
        apply("select", merged, run, apply("shr", gap, 1)),
    ]
