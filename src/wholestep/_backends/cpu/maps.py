"""The schedule for maps, reductions, row kernels and scatters.

Vectors run either along one of the kernel's own axes, with plain inner loops, or along an axis of each inner loop,
with the lanes of a reduction combined at its end. The schedule takes whichever is cheaper by a rough count.
"""

import itertools
from collections.abc import Collection, Sequence

from wholestep._backends.cpu import costs
from wholestep._backends.cpu.nests import (
    Leaf,
    Level,
    Piece,
    Pieces,
    Run,
    Tasks,
    as_tasks,
    iterations_per_task,
    loop,
    nest,
    placed,
    wanted_tasks,
    writes,
)
from wholestep._backends.cpu.processor import Processor
from wholestep._backends.cpu.steps import Prefetch
from wholestep._backends.cpu.vectors import transposed
from wholestep._base.memory import LINE
from wholestep._compiler.expr import Expr, Op, const, op, substitute, walk
from wholestep._compiler.index import Axis, Clamp, Load, Reduction, constant, new_axis, volume
from wholestep._compiler.loops import Carry, Horizontal, Let, Statement, Variable, lane_of, lanes
from wholestep._compiler.plan import Kernel, Scatter, Store, unique
from wholestep._graph.reduction import identity

# A reduction this short, such as a 3 x 3 pooling window, is written out with no loop.
_MAX_UNROLLED_TERMS = 9
# Unrolling may make the body of a loop this long.
_MAX_UNROLLED_INSTRUCTIONS = 128
# A longer formula, such as that of `pow`, is a call. It adds little code, and a wider vector hides its latency.
_MAX_INSTRUCTIONS_PER_ITEM = 40
# An axis this short is unrolled into the body (unroll and jam), if its points then share a load.
_MAX_JAMMED_AXIS_SIZE = 3
# Transposing in registers repeats the body once for each lane, so it suits only a body this short.
_MAX_TRANSPOSED_INSTRUCTIONS = 24
# An axis that cannot fill a vector, as the nine taps of a filter may not, is transposed in squares of this side.
_MIN_TRANSPOSED_SIDE = 8
# The registers that make up one wide vector. More of them hide the latency of a sum, and spread the cost of an index.
_MAX_REGISTERS_PER_MAP = 2
_MAX_REGISTERS_PER_SUM = 4
_MAX_REGISTERS_PER_STRIP = 8  # of the rows that are added together, or that an index picks
_REGISTERS_PER_WIDE_VECTOR = (8, 4, 2)
# Accumulators leave this many registers for the terms.
_TEMPORARY_REGISTERS = 4
# With this many stores at each point, the processor cannot run ahead to the next point's loads by itself.
_MIN_STORES_TO_PREFETCH = 20
_PREFETCHED_ROWS_AHEAD = 2


def schedule(kernel: Kernel, processor: Processor, *, threaded: bool) -> Tasks:
    return _MapSchedule(kernel, processor).tasks(threaded)


class _MapSchedule:
    def __init__(self, kernel: Kernel, processor: Processor) -> None:
        self._axes = kernel.axes
        self._scatters = isinstance(kernel, Scatter)
        self._is_repeatable = not self._scatters and set(kernel.reads).isdisjoint(kernel.writes)
        self._width = costs.lanes_for(kernel, processor)
        self._registers, self._vector_bytes = processor.registers, processor.vector_bytes
        values = substitute([store.value for store in kernel.stores], {}, _unrolled)
        if isinstance(kernel, Scatter) and kernel.op:
            values = [op(kernel.op, Load(kernel.stores[0].buffer, kernel.stores[0].index), values[0])]
        self._stores = [Store(s.buffer, s.index, v, s.inner) for s, v in zip(kernel.stores, values, strict=True)]
        self._exprs = walk(values)
        self._items: list[Expr | Store] = [*self._exprs, *self._stores]
        self._reductions = [expr for expr in self._exprs if isinstance(expr, Reduction)]

    def tasks(self, threaded: bool) -> Tasks:
        options = [*([axis] for axis in reversed(self._axes)), self._best_inner_axes()]
        self._vectors = min(options, key=self._cycles)
        levels = [self._level(axis) for axis in self._axes]
        leaf = self._point
        if across := self._transposing_axes():
            side = min(self._width, *(1 << axis.size.bit_length() - 1 for axis in across))
            levels = [Level.cut(across[0], side, 1), Level.cut(across[1], side)]
            levels[:0] = [Level.cut(axis, 1) for axis in self._axes if axis not in across]
            leaf = lambda pieces: self._square(pieces, *across, side)  # noqa: E731
        elif jammed := self._jammed_axes():
            points = itertools.product(*(map(constant, range(axis.size)) for axis in jammed))
            self._stores = [s for point in points for s in placed(self._stores, dict(zip(jammed, point, strict=True)))]
            levels = [level for level in levels if level.axis not in jammed]
        wanted = wanted_tasks(self._cycles(self._vectors)) if threaded else 1
        return as_tasks(levels, iterations_per_task(levels, wanted), leaf)

    # Choices.

    def _cycles(self, vectors: Collection[Axis]) -> float:
        return costs.cycles(self._items, vectors, self._width)

    def _best_inner_axes(self) -> list[Axis]:
        nests = [r.over for r in self._reductions] + [s.inner for s in self._stores if not self._scatters]
        chosen: list[Axis] = []
        for axes in unique(nests):
            options = [[*chosen, axis] for axis in reversed(axes) if axis not in chosen]
            chosen = min([chosen, *filter(self._are_never_nested, options)], key=self._cycles)
        return chosen

    def _are_never_nested(self, vectors: Sequence[Axis]) -> bool:
        """Whether no loop along one of the axes lies inside a loop along another."""
        scopes = [r.axes.union(r.over) for r in self._reductions] + [frozenset(s.inner) for s in self._stores]
        inner = frozenset().union(*(r.over for r in self._reductions), *(s.inner for s in self._stores))
        outer = {axis for r in self._reductions if r.axes & inner for axis in r.over}
        return outer.isdisjoint(vectors) and all(len(scope.intersection(vectors)) <= 1 for scope in scopes)

    def _level(self, axis: Axis) -> Level:
        """How to step along an axis: by one element, by one register, or by several registers at once."""
        if axis not in self._vectors:
            return Level.cut(axis, 1)
        sums = [r for r in self._reductions if axis in r.body.axes]
        along = [item for item in self._items if axis in (item.index if isinstance(item, Store) else item).axes]
        size = sum(min(costs.instructions(item, axis, self._width), _MAX_INSTRUCTIONS_PER_ITEM) for item in along)
        indexed = any(isinstance(expr, Clamp) and axis not in expr.axes for expr in self._exprs)
        accumulators = sum(-(-total.dtype.itemsize * self._width // self._vector_bytes) for total in sums)
        most = _MAX_REGISTERS_PER_MAP
        sums_columns = bool(sums) and axis in self._axes and not indexed
        if sums or self._scatters:
            most = _MAX_REGISTERS_PER_STRIP if indexed or sums_columns else _MAX_REGISTERS_PER_SUM
        most = min(
            most,
            (self._registers - _TEMPORARY_REGISTERS) // max(accumulators, 1),
            _MAX_UNROLLED_INSTRUCTIONS // max(size, 1),
        )
        for factor in _REGISTERS_PER_WIDE_VECTOR:
            wide = factor * self._width
            if factor <= most and (axis.size % wide == 0 or (axis.size > wide and most > _MAX_REGISTERS_PER_MAP)):
                overlaps = sums_columns and self._is_repeatable
                return _with_overlap(axis, wide) if overlaps else Level.cut(axis, wide, self._width)
        return Level.cut(axis, self._width)

    def _jammed_axes(self) -> list[Axis]:
        """Short axes that some load does not depend on. Their points are written out together, and share that load."""
        if self._reductions or self._scatters or any(store.inner for store in self._stores):
            return []
        loads = [e for e in self._exprs if isinstance(e, Load) and len(e.axes) > 1]
        short = [
            a
            for a in self._axes
            if a.size <= _MAX_JAMMED_AXIS_SIZE and a not in self._vectors and any(a not in x.axes for x in loads)
        ]
        size = sum(costs.instructions(item, None, 1) for item in self._items)
        return short if volume(short) * size <= _MAX_UNROLLED_INSTRUCTIONS else []

    def _transposing_axes(self) -> tuple[Axis, Axis] | None:
        """(rows, columns), if every store runs along the columns, and every load that does not runs along the rows."""
        if self._reductions or self._scatters or any(store.inner for store in self._stores):
            return None
        long = [axis for axis in self._axes if axis.size >= min(self._width, _MIN_TRANSPOSED_SIDE)]
        columns = next((axis for axis in long if all(s.index.stride(axis) == 1 for s in self._stores)), None)
        if (
            columns is None
            or sum(costs.instructions(item, None, 1) for item in self._items) > _MAX_TRANSPOSED_INSTRUCTIONS
        ):
            return None
        strided = [e.index for e in self._exprs if isinstance(e, Load) and e.index.stride(columns) not in (-1, 0, 1)]
        fitting = (rows for rows in long if all(i.stride(rows) == 1 and i.stride(columns) for i in strided))
        return next(((rows, columns) for rows in fitting if strided), None)

    # Statements.

    def _point(self, pieces: Pieces) -> list[Statement]:
        statements = self._block(placed(self._stores, {axis: piece.vector for axis, piece in pieces.items()}))
        return [*self._prefetches(pieces), *statements]

    def _prefetches(self, pieces: Pieces) -> list[Statement]:
        """The hardware cannot follow many loads that each take a line or two and then jump, as those of a tile do."""
        if (
            len(self._stores) < _MIN_STORES_TO_PREFETCH
            or len(self._axes) < 2
            or self._reductions
            or len(pieces) < len(self._axes)
        ):
            return []
        rows, columns = self._axes[-2:]
        loads = [x for x in self._exprs if isinstance(x, Load) and x.index.stride(columns) == 1]
        short = [x for x in loads if columns.size * x.dtype.itemsize <= 2 * LINE]
        jumping = [x for x in short if x.index.stride(rows) not in (None, 0, columns.size)]
        ahead = {axis: piece.first + _PREFETCHED_ROWS_AHEAD * (axis is rows) for axis, piece in pieces.items()}
        return [Prefetch(x.buffer, x.index) for x in substitute(jumping, ahead)]

    def _square(self, pieces: Pieces, rows: Axis, columns: Axis, side: int) -> list[Statement]:
        """A square of elements, for which strided loads are replaced by loads along the rows and a transpose."""
        down, across = pieces[rows], pieces[columns]
        stores = placed(
            self._stores, {axis: piece.first for axis, piece in pieces.items() if axis not in (rows, columns)}
        )
        if down.extent == 1 or across.extent < side:
            level = Level(rows, (Run(0, 1, down.extent),))
            return nest(
                [level],
                lambda at: self._block(placed(stores, {rows: down.first + at[rows].first, columns: across.vector})),
            )
        places: list[dict[Expr, Expr]] = [{rows: down.first + n, columns: across.vector} for n in range(side)]
        for load in walk(store.value for store in stores):
            if isinstance(load, Load) and load.index.stride(columns) not in (-1, 0, 1):
                lines = [substitute([load], {rows: down.vector, columns: across.first + n})[0] for n in range(side)]
                for place, line in zip(places, transposed(lines), strict=True):
                    place[load] = line
        return [statement for place in places for statement in self._block(placed(stores, place))]

    def _block(self, stores: Sequence[Store]) -> list[Statement]:
        """The statements for one point: its reductions, its inner loops, and then the stores outside those loops."""
        inner = {axis for store in stores for axis in store.inner}
        statements, values = self._reduced([store.value for store in stores], inner)
        stores = [Store(s.buffer, s.index, value, s.inner) for s, value in zip(stores, values, strict=True)]
        for axes in unique(store.inner for store in stores if store.inner):
            together = [Store(s.buffer, s.index, s.value) for s in stores if s.inner == axes]

            def leaf(pieces: Pieces, together: Sequence[Store] = together) -> list[Statement]:
                return self._block(placed(together, {axis: piece.vector for axis, piece in pieces.items()}))

            statements += self._inner_loops(axes, together, leaf)
        return statements + writes(store for store in stores if not store.inner)

    def _inner_loops(self, axes: Sequence[Axis], stores: Sequence[Store], leaf: Leaf) -> list[Statement]:
        """A scatter that adds one row to many places prefetches later rows, which the core cannot see so far ahead."""
        first, *others = map(self._level, axes)
        if not (self._scatters and others):
            return nest([first, *others], leaf)
        loads = [
            x for x in walk(store.value for store in stores) if isinstance(x, Load) and x.axes.isdisjoint(axes[1:])
        ]

        def row(outer: Pieces) -> list[Statement]:
            hints: list[Statement] = []
            for load in loads:
                if (lane := lane_of(load)) and load.index.stride(lane) == 1 and load.index.stride(first.axis):
                    later = {first.axis: outer[first.axis].first + _PREFETCHED_ROWS_AHEAD, lane: constant(0)}
                    (start,), line = substitute([load.index], later), LINE // load.dtype.itemsize
                    hints += [Prefetch(load.buffer, start + at) for at in range(0, lane.size + line - 1, line)]
            return hints + nest(others, lambda inner: leaf({**outer, **inner}))

        return nest([first], row)

    def _reduced(self, roots: Sequence[Expr], later: Collection[Axis]) -> tuple[list[Statement], list[Expr]]:
        """Loops for the reductions under `roots`, except those that belong inside a loop over one of `later`."""
        statements: list[Statement] = []
        roots = list(roots)
        while True:
            found = [expr for expr in walk(roots) if isinstance(expr, Reduction)]
            waiting = {*later, *(axis for reduction in found for axis in reduction.over)}
            ready = [reduction for reduction in found if waiting.isdisjoint(reduction.axes)]
            if not ready:
                return statements, roots
            first = ready[0]
            group = [r for r in ready if self._shape(r) == self._shape(first) and set(ready).isdisjoint(walk([r.body]))]
            bodies = [substitute([r.body], dict(zip(r.over, first.over, strict=True)))[0] for r in group]
            loops, totals = self._sums([r.op for r in group], bodies, first.over)
            statements += loops
            roots = substitute(roots, dict(zip(group, totals, strict=True)))

    def _shape(self, reduction: Reduction) -> list[tuple[int, bool]]:
        return [(axis.size, axis in self._vectors) for axis in reduction.over]

    def _sums(
        self, ops: Sequence[str], bodies: Sequence[Expr], over: Sequence[Axis]
    ) -> tuple[list[Statement], list[Expr]]:
        """Each run of the vector axis has accumulators of its own length, and they are combined at the end."""
        statements: list[Statement] = []
        parts = []
        for runs in itertools.product(*(self._level(axis).runs for axis in over)):
            iterations = [new_axis(run.count) for run in runs]
            firsts = (
                iteration * run.extent if run.count > 1 else constant(0)
                for iteration, run in zip(iterations, runs, strict=True)
            )
            pieces = [Piece(first + run.start, run.extent) for first, run in zip(firsts, runs, strict=True)]
            terms = substitute(bodies, {axis: piece.vector for axis, piece in zip(over, pieces, strict=True)})
            lane = next((lanes(run.extent) for run in runs if run.extent > 1), None)
            loops, totals = self._accumulated(
                ops, terms, [iteration for iteration in iterations if iteration.size > 1], None
            )
            statements += loops
            parts.append([Horizontal(o, t, lane) if lane else t for o, t in zip(ops, totals, strict=True)])
        totals = parts[0]
        for part in parts[1:]:
            totals = list(map(op, ops, totals, part))
        return statements + [Let(total) for total in totals], totals

    def _accumulated(
        self, ops: Sequence[str], terms: Sequence[Expr], iterations: Sequence[Axis], firsts: Sequence[Expr] | None
    ) -> tuple[list[Statement], list[Expr]]:
        if not iterations:
            statements, terms = self._reduced(terms, ())
            return statements, list(map(_combined, ops, firsts, terms) if firsts else terms)
        variables = [Variable(term.dtype, term.axes.difference(iterations), object()) for term in terms]
        firsts = firsts or [const(identity(o, term.dtype), term.dtype) for o, term in zip(ops, terms, strict=True)]
        body, nexts = self._accumulated(ops, terms, iterations[1:], variables)
        return loop(iterations[0], body, list(map(Carry, variables, firsts, nexts))), list(variables)


def _with_overlap(axis: Axis, extent: int) -> Level:
    """Strips of `extent` columns. The last starts early enough to be a power of two wide, and repeats some columns.

    Each strip is one pass down the rows, so several narrow ones would cost more than the repeated columns do.
    """
    count, left = divmod(axis.size, extent)
    last = 1 << (left - 1).bit_length()
    return Level(axis, (Run(0, extent, count), Run(axis.size - last, last, 1))[: 1 + bool(left)])


def _combined(name: str, total: Expr, term: Expr) -> Expr:
    if name == "add" and isinstance(term, Op) and term.name == "mul" and term.dtype.kind == "f":
        return op("fma", *term.args, total)
    return op(name, term, total)


def _unrolled(expr: Expr) -> Expr:
    """The expression with no loop, if it is a reduction over a few terms."""
    if not isinstance(expr, Reduction) or expr.count > _MAX_UNROLLED_TERMS:
        return expr
    varying = walk([expr.body], lambda inner: not inner.axes.isdisjoint(expr.over))
    if expr.count * sum(costs.instructions(inner, None, 1) for inner in varying) > _MAX_UNROLLED_INSTRUCTIONS:
        return expr
    points = itertools.product(*(map(constant, range(axis.size)) for axis in expr.over))
    total, *terms = (substitute([expr.body], dict(zip(expr.over, point, strict=True)))[0] for point in points)
    for term in terms:
        total = op(expr.op, term, total)
    return total  # type: ignore[no-any-return]
