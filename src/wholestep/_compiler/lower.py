"""From a simplified graph to steps: a kernel for each stored value, with everything else inlined into it."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Generator, Sequence
from typing import Any

import numpy as np

from wholestep._compiler import layout
from wholestep._compiler.axes import by_stride, even_splits
from wholestep._compiler.expr import Buffer, Const, Expr, bitcast, const, op, substitute
from wholestep._compiler.fuse import fuse
from wholestep._compiler.halves import convert, storage_dtype
from wholestep._compiler.index import (
    Axis,
    Index,
    Load,
    Reduction,
    clamp,
    constant,
    counter,
    flatten,
    loop_axes,
    position,
    unflatten,
)
from wholestep._compiler.layout import View
from wholestep._compiler.order import order_in_place
from wholestep._compiler.plan import (
    Branch,
    Contraction,
    Guard,
    Kernel,
    Loops,
    Repeat,
    RepeatWhile,
    Scatter,
    Step,
    Store,
    unique,
)
from wholestep._compiler.primitives import Assemble, Contract, OptimizationBarrier, Verify, Window
from wholestep._compiler.storage import stored_values
from wholestep._compiler.target import Target
from wholestep._graph import indexing
from wholestep._graph.control import Cond, Loop, Scan
from wholestep._graph.core import Graph, Node, Origin, Value
from wholestep._graph.movement import Reshape
from wholestep._graph.reduction import Cumulate, Reduce
from wholestep._graph.scalar import Bitcast, Cast, Iota, Literal, Map
from wholestep._graph.while_loop import While

Point = tuple[Index, ...]
Reader = Callable[[Point], Expr]
_INT32 = np.dtype(np.int32)


def lower(
    graph: Graph, inputs: Sequence[Reader], outputs: Sequence[View | None], target: Target, constants: int = 0
) -> list[Step]:
    """The fused steps that fill each view in `outputs`. In a loop, the first `constants` inputs never change."""
    steps = _Lowering(graph, inputs, outputs, target, constants).steps
    return fuse(steps, keep={view.buffer for view in outputs if view})


class _Lowering:
    def __init__(
        self, graph: Graph, inputs: Sequence[Reader], outputs: Sequence[View | None], target: Target, constants: int
    ) -> None:
        self.steps: list[Step] = []
        self._target = target
        self._readers = dict(zip(graph.inputs, inputs, strict=True))
        self._producers = {value: node for node in graph.nodes for value in node.outputs}
        self._unchanging = set(graph.inputs[:constants])
        for node in graph.nodes:
            self._unchanging.update(node.outputs if node.inputs and self._unchanging.issuperset(node.inputs) else ())
        self._innermost = layout.wanted_innermost(graph)
        self._origins: list[Origin] = []
        self._barriers: set[object] = set()  # those that the kernel being built reads through
        results = [(value, view) for value, view in zip(graph.outputs, outputs, strict=True) if view and value.size]
        # A value is computed straight into the place where it ends up: an output, or a part of a pad or concatenation.
        self._homes = dict(reversed(results))
        self._parts = {
            piece: (node, place)
            for node in reversed(graph.nodes)
            if isinstance(node.primitive, Assemble) and node.primitive.disjoint == len(node.inputs)
            for place, piece in enumerate(node.inputs)
        }
        self._views: dict[Value, View] = {}
        stored = stored_values(graph)
        for node in graph.nodes:
            if node.outputs[0] in stored or isinstance(node.primitive, Verify):
                self._origins = [node.origin]
                self._barriers.clear()
                self._store(node)
        for value, view in results:
            self._copy(value, view)

    def _store(self, node: Node) -> None:
        result = node.outputs[0]
        match node.primitive:
            case Verify(check):
                least, greatest = (self._scalar_buffer(x) for x in node.inputs[1:])
                self.steps.append(Guard(check, least, greatest))
            case Contract(summed):
                self._contract(node, summed)
            case Assemble() as assemble:
                self._assemble(node, assemble)
            case indexing.Scatter(mode):
                self._scatter(node, None if mode == "set" else mode)
            case Cumulate() as cumulate:
                self._cumulate(node, cumulate)
            case Scan() as scan:
                self._scan(node, scan)
            case While() as loop:
                self._while(node, loop)
            case Cond() as cond:
                self._cond(node, cond)
            case primitive:
                point = _every(result.shape)
                value = (
                    self._reduce(node, primitive, point) if isinstance(primitive, Reduce) else self._read(result, point)
                )
                view = self._place(result, layout.following_order(point, value))
                self._write(view, point, value)
                self._stored(result, view)

    # Reading: the expression for one element of a value.

    def _read(self, value: Value, point: Point) -> Expr:
        """Inline down to stored values. Each frame of the walk is a generator, since chains may be very long."""
        known: dict[tuple[Value, Point], Expr] = {}
        stack = [((value, point), self._element(value, point))]
        answer: Any = None
        while stack:
            request, frame = stack[-1]
            try:
                needed = frame.send(answer)
            except StopIteration as done:
                answer = known[request] = done.value
                stack.pop()
            else:
                if (answer := known.get(needed)) is None:
                    stack.append((needed, self._element(*needed)))
        return known[value, point]

    def _element(self, value: Value, point: Point) -> Generator[tuple[Value, Point], Expr, Expr]:
        if reader := self._readers.get(value):
            return reader(point)
        node = self._producers[value]
        match node.primitive:
            case Literal(bits, dtype):
                return Const(Literal(bits, storage_dtype(dtype)))
            case Iota(dtype=dtype):
                whole = dtype if dtype.kind in "iu" else _INT32
                return convert(position(point[0], whole), whole, dtype)
            case Window() as view:
                return (yield node.inputs[0], view.source(point))
            case Reshape(shape):
                flat = _bounded(flatten(point, shape), value.size)
                return (yield node.inputs[0], unflatten(flat, node.inputs[0].shape))
            case Verify():
                return (yield node.inputs[0], point)
            case OptimizationBarrier(call):
                self._barriers.add(call)
                return (yield node.inputs[0], point)
            case indexing.Gather():
                self._origins.append(node.origin)
                table, *indices = node.inputs
                places = []
                for index, size in zip(indices, table.shape, strict=False):
                    places.append(clamp((yield index, point[: index.ndim]), size))
                return (yield table, (*places, *point[indices[0].ndim :]))
        self._origins.append(node.origin)
        operands = []
        for x in node.inputs:
            operands.append((yield x, point))
        match node.primitive:
            case Map(name):
                return op(name, *operands)
            case Cast(dtype):
                return convert(operands[0], node.inputs[0].dtype, dtype)
            case Bitcast(dtype):
                return bitcast(operands[0], storage_dtype(dtype))
        raise NotImplementedError(f"no lowering for {node.primitive}")

    def _reduce(self, node: Node, reduce: Reduce, point: Point) -> Expr:
        (x,) = node.inputs
        kept = iter(point)
        source = tuple(counter(size) if axis in reduce.axes else next(kept) for axis, size in enumerate(x.shape))
        body = self._read(x, source)
        over = loop_axes(source[axis] for axis in layout.following_order(source, body) if axis in reduce.axes)
        return Reduction(reduce.op, body, over) if over else body

    # Writing: views and kernels.

    def _place(self, value: Value, order: Sequence[int] | None) -> View:
        if value in self._homes:
            return self._homes[value]
        if value in self._parts:
            node, place = self._parts[value]
            assert isinstance(node.primitive, Assemble)
            return self._whole(node, node.primitive, order).part(node.primitive.regions[place])
        return View.allocate(value.type, order)

    def _stored(self, value: Value, view: View) -> View:
        self._views[value] = view
        self._readers[value] = view.load
        return view

    def _emit(self, kernel: Kernel) -> None:
        kernel = dataclasses.replace(kernel, origins=unique(self._origins), barriers=frozenset(self._barriers))
        self._barriers.clear()
        del self._origins[1:]
        splits = even_splits(kernel.expressions)
        self.steps.append(kernel.substitute(splits) if splits else kernel)

    def _write(self, view: View, point: Point, value: Expr) -> None:
        address = view.address(point)
        self._emit(Loops(by_stride(loop_axes(point), address), (Store(view.buffer, address, value),), ()))

    def _copy(self, value: Value, view: View) -> View:
        if value.size and self._views.get(value) != view:
            self._origins = [self._producers[value].origin] if value in self._producers else []
            point = _every(value.shape)
            self._write(view, point, self._read(value, point))
        return view

    def _scalar_buffer(self, value: Value) -> Buffer:
        view = self._views.get(value)
        return (view if view and view.buffer.size == 1 else self._copy(value, View.allocate(value.type))).buffer

    def _whole(self, node: Node, assemble: Assemble, order: Sequence[int] | None) -> View:
        """The view of an assembled value, made and cleared when the first piece needs it."""
        (result,) = node.outputs
        if result not in self._views:
            view = self._homes.get(result) or View.allocate(result.type, assemble.order or order)
            self._stored(result, view)
            if assemble.has_gaps:
                zero = const(0, view.buffer.dtype)
                point = _every(result.shape)
                address = view.address(point)
                store = Store(view.buffer, address, zero)
                self.steps.append(Loops(by_stride(loop_axes(point), address), (store,), (node.origin,)))
        return self._views[result]

    def _assemble(self, node: Node, assemble: Assemble) -> None:
        for place, (piece, region) in enumerate(zip(node.inputs, assemble.regions, strict=True)):
            point = _every(piece.shape)
            value = self._read(piece, point)
            part = self._whole(node, assemble, layout.following_order(point, value)).part(region)
            if place >= assemble.disjoint:
                self._write(part, point, op("add", part.load(point), value))
            elif self._views.get(piece) != part:
                self._write(part, point, value)

    def _contract(self, node: Node, summed: int) -> None:
        (result,) = node.outputs
        point = _every(node.inputs[0].shape)
        operands: list[Expr] = []
        for x in node.inputs:
            if (strided := self._strided(x, point, operands)) is None:
                source = self._producers[x].inputs[0]
                self._stored(source, self._copy(source, View.allocate(source.type)))
                self._origins = [node.origin]
                strided = point, [*operands, self._read(x, point)]
            point, operands = strided
        kept = point[:-summed]
        total = Reduction("add", op("mul", *operands), loop_axes(point[-summed:]))
        last_digits = {loop_axes([index])[-1]: axis for axis, index in enumerate(kept) if index.terms}
        wanted = next((digit for digit, axis in last_digits.items() if axis == self._innermost.get(result)), None)
        changing = [operand for operand, x in zip(operands, node.inputs, strict=True) if x not in self._unchanging]
        vector = self._target.innermost_axis(list(last_digits), total, wanted or list(last_digits)[-1], changing)
        order = sorted(range(result.ndim), key=lambda axis: axis == last_digits[vector])
        view = self._stored(result, View.allocate(result.type, order))
        axes = loop_axes(kept[axis] for axis in order)
        self._emit(Contraction(axes, (Store(view.buffer, view.address(kept), total),), (), total))

    def _strided(self, x: Value, point: Point, earlier: list[Expr]) -> tuple[Point, list[Expr]] | None:
        """Split axes until `x` has a constant stride along each, if that keeps their digits in memory order."""
        operand = self._read(x, point)
        splits = even_splits([operand])
        *point_, operand = substitute([*point, operand], splits)
        if not isinstance(operand, Load) or any(a.axes and not isinstance(a, Axis) for a, _ in operand.index.terms):
            return None
        digits = [loop_axes([splits[axis]]) for axis in loop_axes(point) if axis in splits]
        if any(by_stride(axes, operand.index) != axes for axes in digits):
            return None
        return tuple(point_), [*substitute(earlier, splits), operand]

    def _updatable_copy(self, node: Node) -> View:
        x, result = node.inputs[0], node.outputs[0]
        point = _every(x.shape)
        value = self._read(x, point)
        view = self._homes.get(result) or View.allocate(x.type, layout.following_order(point, value))
        self._write(view, point, value)
        return self._stored(result, view)

    def _scatter(self, node: Node, combine: str | None) -> None:
        x, updates, *indices = node.inputs
        view = self._updatable_copy(node)
        point = _every(updates.shape)
        lead, rest = point[: indices[0].ndim], point[indices[0].ndim :]
        places = [clamp(self._read(index, lead), size) for index, size in zip(indices, x.shape, strict=False)]
        # An axis that is itself one of the indices, as a batch axis is, cannot collide with itself.
        apart = loop_axes([*(index for index in lead if index in places), *rest])
        address = view.address([*places, *rest])
        inner = tuple(axis for axis in loop_axes(lead) if axis not in apart)
        store = Store(view.buffer, address, self._read(updates, point), inner)
        self._emit(Scatter(by_stride(apart, address), (store,), (), combine))

    def _cumulate(self, node: Node, cumulate: Cumulate) -> None:
        view = self._updatable_copy(node)
        shape, along = node.inputs[0].shape, cumulate.axis
        if shape[along] == 1:
            return
        point = _every([size - (axis == along) for axis, size in enumerate(shape)])
        turn = point[along]
        before = turn * -1 + (shape[along] - 1) if cumulate.reverse else turn
        previous = view.address([*point[:along], before, *point[along + 1 :]])
        address = previous + view.strides[along] * (-1 if cumulate.reverse else 1)
        store = Store(view.buffer, address, Load(view.buffer, previous), loop_axes([turn]))
        rows = loop_axes([*point[:along], *point[along + 1 :]])
        self._emit(Scatter(by_stride(rows, address), (store,), (), cumulate.op))

    # Nested graphs.

    def _scan(self, node: Node, scan: Scan) -> None:
        count = Buffer(_INT32, 1)
        iteration = clamp(Load(count, constant(0)), scan.length)
        row = iteration * -1 + (scan.length - 1) if scan.reverse else iteration
        _, body = self._loop_body(node, scan, row)
        self.steps.append(Repeat(scan.length, count, body))

    def _while(self, node: Node, loop: While) -> None:
        starts = self._scalar_buffer(node.inputs[loop.constants])
        carries, body = self._loop_body(node, loop, constant(0))
        self.steps.append(Branch(starts, (RepeatWhile(carries[0].buffer, body),), ()))

    def _loop_body(self, node: Node, loop: Loop, row: Index) -> tuple[list[View], tuple[Step, ...]]:
        """Initialise the carries. Returns them, and the steps of the iteration that has that `row` of the xs and ys."""
        inputs = iter(node.inputs)
        readers: list[Reader] = [functools.partial(self._read, x) for x in itertools.islice(inputs, loop.constants)]
        carries = [self._copy(x, View.allocate(x.type)) for x in itertools.islice(inputs, loop.carries)]
        readers += [view.load for view in carries]
        readers += [functools.partial(self._read_row, x, row) for x in inputs]
        stacked = [self._homes.get(y) or View.allocate(y.type) for y in node.outputs[loop.carries :]]
        kept = zip(loop.body.inputs[loop.constants :], loop.body.outputs[: loop.carries], strict=False)
        updated = [None if new is old else View.allocate(new.type) for old, new in kept]
        body = lower(loop.body, readers, [*updated, *(view.row(row) for view in stacked)], self._target, loop.constants)
        in_place = {new.buffer: old.buffer for new, old in zip(updated, carries, strict=True) if new}
        for value, view in zip(node.outputs, [*carries, *stacked], strict=True):
            self._stored(value, view)
        return carries, tuple(order_in_place(body, in_place, guarded=False))

    def _read_row(self, x: Value, row: Index, point: Point) -> Expr:
        return self._read(x, (row, *point))

    def _cond(self, node: Node, cond: Cond) -> None:
        flag = self._scalar_buffer(node.inputs[0])
        readers = [functools.partial(self._read, x) for x in node.inputs[1:]]
        views = [self._homes.get(y) or View.allocate(y.type) for y in node.outputs]
        if_true, if_false = (tuple(lower(g, readers, views, self._target)) for g in (cond.if_true, cond.if_false))
        self.steps.append(Branch(flag, if_true, if_false))
        for value, view in zip(node.outputs, views, strict=True):
            self._stored(value, view)


def _bounded(flat: Index, size: int) -> Index:
    """An index that is known to lie in 0 to `size - 1`, with bounds that say so if its own have grown too loose.

    They widen by a factor with each reshape of a transpose, and the offsets that a division takes from them overflow.
    """
    if flat.high - flat.low < max(size, 2**31):
        return flat
    return clamp(position(flat, _INT32 if size < 2**31 else flat.dtype), size)


def _every(shape: Sequence[int]) -> Point:
    return tuple(counter(size) for size in shape)
