"""The scatters that the graph has no primitive for, made from those that set and add.

Here the indices pick from the leading axes of x, and the updates have the shape of the indices and then x's other axes.
Updates may be float32 where x has half precision. The work depends on the number of updates, not on the size of x.
"""

from wholestep._array import dtypes
from wholestep._array.array import Array
from wholestep._array.derived import Arrays, with_derivative
from wholestep._array.elementwise import select
from wholestep._array.manipulation import joined, sliced
from wholestep._graph import build
from wholestep._graph.build import apply
from wholestep._graph.core import Value, Values
from wholestep._graph.indexing import Gather, Scatter, last_occurrences
from wholestep._graph.reduction import Argsort, Cumulate, identity


def combined(op: str, x: Value, updates: Value) -> Value:
    """`op` in the dtype of the updates, which may be wider than that of x, rounded to the dtype of x."""
    return updates if op == "set" else build.cast(apply(op, build.cast(x, updates.dtype), updates), x.dtype)


def add_to_halves(x: Value, updates: Value, *indices: Value) -> Value:
    """A scatter of float32 updates that rounds each total once. If they are few, only their places are widened."""
    if 2 * updates.size >= x.size or not updates.size:
        return build.cast(Scatter("add")(build.cast(x, updates.dtype), updates, *indices), x.dtype)
    old = build.cast(Gather()(x, *indices), updates.dtype)
    rows, last = _as_rows(x, old, indices), last_occurrences(indices, x.shape)
    totals = Gather()(Scatter("add")(rows, updates, last), last)
    return Scatter("set")(x, build.cast(totals, x.dtype), *indices)


def without_dropped(op: str, x: Value, updates: Value, indices: Values, inside: Value) -> tuple[Value, list[Value]]:
    """Updates and indices in which the picks that are not `inside` change nothing."""
    if op != "set":
        # Adding -0.0 changes no number, not even the sign of a zero.
        return _choose(inside, updates, -0.0 if op == "add" else identity(op, updates.dtype)), list(indices)
    # A dropped pick repeats the last one that is kept, which wins its place anyway.
    rows, (kept, *places) = _as_rows(x, updates, indices), _flattened([inside, *indices])
    serial = build.iota(kept.shape, 0)
    last = build.reduce("max", select(kept, serial, 0), [0])
    source = select(kept, serial, build.broadcast(last, kept.shape))
    places = [Gather()(index, source) for index in places]
    # If none is kept, they all write back what is there.
    return _choose(Gather()(kept, source), Gather()(rows, source), Gather()(x, *places)), places


def scatter_combining(op: str, x: Value, updates: Value, indices: Values) -> Value:
    """x with each update combined into its place by "mul", "max" or "min"."""
    if not updates.size:
        return x
    rows, places = _as_rows(x, updates, indices), _flattened(indices)
    if places[0].size == 1:
        return Scatter("set")(x, combined(op, Gather()(x, *places), rows), *places)
    dtype = dtypes.position_dtype(x.size)
    address = build.cast(places[0], dtype)
    for index, size in zip(places[1:], x.shape[1:], strict=False):
        address = apply("add", apply("mul", address, size), build.cast(index, dtype))
    order = Argsort()(address)
    address, rows, *places = (Gather()(part, order) for part in (address, rows, *places))
    old = build.cast(Gather()(x, *places), rows.dtype)
    if op == "mul" or dtypes.kind(x.dtype) != "f":
        new = apply(op, old, _running(op, rows, address))
    else:
        new = _extremes(op, old, rows, address)
    # The last pick of each place wins, and it has combined all those before it.
    return Scatter("set")(x, build.cast(new, x.dtype), *places)


def _running(op: str, rows: Value, address: Value) -> Value:
    """Each row, combined with those before it that have its address. Each round doubles the rows that are covered."""
    for shift in (1 << bit for bit in range((address.size - 1).bit_length())):
        count = address.size - shift
        together = apply("eq", sliced(address, 0, 0, count), sliced(address, 0, shift, count))
        earlier = _choose(together, sliced(rows, 0, 0, count), identity(op, rows.dtype))
        rows = joined([sliced(rows, 0, 0, shift), apply(op, sliced(rows, 0, shift, count), earlier)], 0)
    return rows


def _extremes(op: str, old: Value, rows: Value, address: Value) -> Value:
    """`op` of `old` and `_running`, with a derivative that all the elements in a tie share evenly."""

    def extremes(old: Array, rows: Array, address: Array) -> Arrays:
        return [Array(apply(op, old._value, _running(op, rows._value, address._value)))]

    def tangents(inputs: Arrays, results: Arrays, dots: Arrays) -> Arrays:
        old, rows, address = (x._value for x in inputs)
        last = _ends_of_runs(address)
        best = Gather()(results[0]._value, last)

        def over_ties(of_old: Value, of_rows: Value) -> Value:
            own = select(apply("eq", old, best), of_old, 0)
            return Scatter("add")(own, select(apply("eq", rows, best), of_rows, 0), last)

        ones = build.full(old.shape, 1, old.dtype)
        ties = apply("max", over_ties(ones, ones), 1)
        return [Array(apply("div", over_ties(dots[0]._value, dots[1]._value), ties))]

    return with_derivative(f"at[].{op}", extremes, tangents, Array(old), Array(rows), Array(address))[0]._value


def _ends_of_runs(address: Value) -> Value:
    """For each element of a sorted vector, the position of the last one that equals it."""
    count = address.size - 1
    differs = apply("ne", sliced(address, 0, 0, count), sliced(address, 0, 1, count))
    run = Cumulate("add", 0)(joined([build.full((1,), 0, dtypes.int32), build.cast(differs, dtypes.int32)], 0))
    return last_occurrences([run], address.shape)


def _as_rows(x: Value, updates: Value, indices: Values) -> Value:
    return build.reshape(updates, (indices[0].size, *x.shape[len(indices) :]))


def _flattened(values: Values) -> list[Value]:
    return [build.reshape(x, [x.size]) for x in values]


def _choose(picks: Value, if_true: Value, if_false: Value | float) -> Value:
    return select(build.spread(picks, if_true.shape, range(picks.ndim)), if_true, if_false)
