"""From a simplified graph to steps: a kernel for each stored value, with everything else inlined into it."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

import numpy as np

from wholestep._compiler import layout
from wholestep._compiler.axes import by_stride, even_splits
from wholestep._compiler.copies import elide_copies
from wholestep._compiler.expr import Buffer, Expr, const, op, substitute
from wholestep._compiler.fuse import fuse
from wholestep._compiler.index import (
    Axis,
    Index,
    Load,
    Reduction,
    clamp,
    constant,
    counter,
    loop_axes,
)
from wholestep._compiler.inlining import Inliner, Point, Reader
from wholestep._compiler.layout import View
from wholestep._compiler.order import order_in_place
from wholestep._compiler.overwriting import ancestors, early_reads, overwritten_inputs
from wholestep._compiler.plan import (
    Branch,
    CallHost,
    Contraction,
    Guard,
    HostArray,
    Kernel,
    MapReduce,
    Repeat,
    RepeatWhile,
    Scatter,
    Step,
    Store,
    unique,
)
from wholestep._compiler.primitives import Assemble, Contract, Region, Verify, WindowScatter
from wholestep._compiler.sequencing import Sequenced
from wholestep._compiler.storage import stored_values
from wholestep._compiler.target import Target
from wholestep._graph import indexing
from wholestep._graph.control import Cond, Loop, Scan
from wholestep._graph.core import Graph, Node, Value
from wholestep._graph.host import HostCall
from wholestep._graph.reduction import Cumulate, Reduce
from wholestep._graph.while_loop import While

_INT32 = np.dtype(np.int32)


def lower(
    graph: Graph,
    inputs: Sequence[Reader],
    outputs: Sequence[View | None],
    target: Target,
    replaced: Mapping[Buffer, Buffer],
    *,
    guarded: bool = False,
    constants: int = 0,
) -> list[Step]:
    """The fused and ordered steps that fill each view in `outputs`.

    `replaced` maps the buffers of some outputs to those of the inputs that they replace, such as a loop's carries.
    Such an output ends up in the input's buffer. If `guarded`, none of those is written before every guard has passed.
    In the body of a loop, the first `constants` inputs are the same on every iteration.
    """
    steps = _Lowering(graph, inputs, outputs, target, constants).steps
    results = {view.buffer for view in outputs if view}
    steps, in_place = elide_copies(steps, results, replaced, guarded=guarded)
    steps = fuse(
        steps, {in_place.get(buffer, buffer) for buffer in results}, list(in_place.values()) if guarded else ()
    )
    remaining = {result: old for result, old in replaced.items() if result not in in_place}
    return order_in_place(steps, remaining, replaced.values() if guarded else ())


class _Lowering(Inliner):
    """Makes the steps of one graph. None of them writes a buffer that holds another value."""

    def __init__(
        self, graph: Graph, inputs: Sequence[Reader], outputs: Sequence[View | None], target: Target, constants: int
    ) -> None:
        super().__init__(graph, inputs)
        self.steps: list[Step] = []
        self._target = target
        self._unchanging = set(graph.inputs[:constants])
        for node in graph.nodes:
            self._unchanging.update(node.outputs if node.inputs and self._unchanging.issuperset(node.inputs) else ())
        self._innermost = layout.wanted_innermost(graph)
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
        stored = stored_values(graph, target)
        stored |= early_reads(graph, stored)
        for node in graph.nodes:
            if node.outputs[0] in stored or isinstance(node.primitive, Verify):
                self.origins = [node.origin]
                self.barriers.clear()
                self._store(node)
        for value, view in results:
            self._copy(value, view)

    def _store(self, node: Node) -> None:
        result = node.outputs[0]
        match node.primitive:
            case Verify(check):
                buffers = {x: self._scalar_buffer(x) for x in unique(node.inputs[1:])}
                self.steps.append(Guard(check, *(buffers[x] for x in node.inputs[1:])))
            case Contract(summed):
                self._contract(node, summed)
            case Assemble() as assemble:
                self._assemble(node, assemble)
            case indexing.Scatter() as scatter:
                self._scatter(node, scatter)
            case Cumulate() as cumulate:
                self._cumulate(node, cumulate)
            case Scan() as scan:
                self._scan(node, scan)
            case While() as loop:
                self._while(node, loop)
            case Cond() as cond:
                self._cond(node, cond)
            case Sequenced(call):
                self._call_host(node, call)
            case primitive:
                point = _every(result.shape)
                value = (
                    self._reduce(node, primitive, point) if isinstance(primitive, Reduce) else self.read(result, point)
                )
                view = self._place(result, layout.following_order(point, value))
                self._write(view, point, value)
                self._stored(result, view)

    def _reduce(self, node: Node, reduce: Reduce, point: Point) -> Expr:
        (x,) = node.inputs
        kept = iter(point)
        source = tuple(counter(size) if axis in reduce.axes else next(kept) for axis, size in enumerate(x.shape))
        body = self.read(x, source)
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
        self.readers[value] = view.load
        return view

    def _emit(self, kernel: Kernel) -> None:
        kernel = dataclasses.replace(kernel, origins=unique(self.origins), barriers=frozenset(self.barriers))
        self.barriers.clear()
        del self.origins[1:]
        splits = even_splits(kernel.expressions)
        self.steps.append(kernel.substitute(splits) if splits else kernel)

    def _write(self, view: View, point: Point, value: Expr) -> None:
        address = view.address(point)
        self._emit(MapReduce(by_stride(loop_axes(point), address), (Store(view.buffer, address, value),), ()))

    def _copy(self, value: Value, view: View) -> View:
        if value.size and self._views.get(value) != view:
            self.origins = [self.producers[value].origin] if value in self.producers else []
            point = _every(value.shape)
            self._write(view, point, self.read(value, point))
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
                self.steps.append(MapReduce(by_stride(loop_axes(point), address), (store,), (node.origin,)))
        return self._views[result]

    def _assemble(self, node: Node, assemble: Assemble) -> None:
        for place, (piece, region) in enumerate(zip(node.inputs, assemble.regions, strict=True)):
            point = _every(piece.shape)
            value = self.read(piece, point)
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
                source = self.producers[x].inputs[0]
                self._stored(source, self._copy(source, View.allocate(source.type)))
                self.origins = [node.origin]
                strided = point, [*operands, self.read(x, point)]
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
        operand = self.read(x, point)
        splits = even_splits([operand])
        *point_, operand = substitute([*point, operand], splits)
        if not isinstance(operand, Load) or any(a.axes and not isinstance(a, Axis) for a, _ in operand.index.terms):
            return None
        digits = [loop_axes([splits[axis]]) for axis in loop_axes(point) if axis in splits]
        if any(by_stride(axes, operand.index) != axes for axes in digits):
            return None
        return tuple(point_), [*substitute(earlier, splits), operand]

    def _updatable_copy(self, x: Value, home: View | None = None) -> View:
        """A copy of `x` for a node to change. It is laid out as `x` is, so that `elide_copies` can drop it."""
        point = _every(x.shape)
        value = self.read(x, point)
        view = home or View.allocate(x.type, layout.following_order(point, value))
        self._write(view, point, value)
        return view

    def _copy_of_first_input(self, node: Node) -> View:
        (result,) = node.outputs
        return self._stored(result, self._updatable_copy(node.inputs[0], self._homes.get(result)))

    def _scatter(self, node: Node, scatter: indexing.Scatter) -> None:
        x, updates, *indices = node.inputs
        view = self._copy_of_first_input(node)
        window = scatter.window if isinstance(scatter, WindowScatter) else Region.dense(x.shape).window
        point, rank = _every(updates.shape), indices[0].ndim if indices else 0
        lead, rest = point[:rank], point[rank:]
        places = [clamp(self.read(index, lead), size) for index, size in zip(indices, window.shape, strict=False)]
        # An axis that is itself one of the indices, as a batch axis is, cannot collide with itself.
        apart = loop_axes([*(index for index in lead if index in places), *rest])
        address = view.address(window.source([*places, *rest]))
        inner = tuple(axis for axis in loop_axes(lead) if axis not in apart)
        store = Store(view.buffer, address, self.read(updates, point), inner)
        self._emit(Scatter(by_stride(apart, address), (store,), (), None if scatter.mode == "set" else scatter.mode))

    def _cumulate(self, node: Node, cumulate: Cumulate) -> None:
        view = self._copy_of_first_input(node)
        shape, along = node.inputs[0].shape, cumulate.axis
        if shape[along] == 1:
            return
        point = _every([size - (axis == along) for axis, size in enumerate(shape)])
        step = point[along]
        before = step * -1 + (shape[along] - 1) if cumulate.reverse else step
        previous = view.address([*point[:along], before, *point[along + 1 :]])
        address = previous + view.strides[along] * (-1 if cumulate.reverse else 1)
        store = Store(view.buffer, address, Load(view.buffer, previous), loop_axes([step]))
        rows = loop_axes([*point[:along], *point[along + 1 :]])
        self._emit(Scatter(by_stride(rows, address), (store,), (), cumulate.op))

    def _call_host(self, node: Node, call: HostCall) -> None:
        """The first input and the first output are tokens. `elide_copies` drops the copies that are not needed."""
        inputs = [HostArray(self._copy(x, View.allocate(x.type)).buffer, x.type) for x in node.inputs[1:]]
        outputs = [HostArray(self._stored(y, View.allocate(y.type)).buffer, y.type) for y in node.outputs]
        self.steps.append(CallHost(call, tuple(inputs), tuple(outputs[1:])))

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
        constants, starts, xs = loop.parts(node.inputs)
        versions = ancestors(loop.body)
        carries = [
            self._updatable_copy(x) if position in versions and x.size else self._copy(x, View.allocate(x.type))
            for position, x in enumerate(starts)
        ]
        readers: list[Reader] = [
            *(functools.partial(self.read, x) for x in constants),
            *(view.load for view in carries),
            *(functools.partial(self._read_row, x, row) for x in xs),
        ]
        stacked = [self._homes.get(y) or View.allocate(y.type) for y in node.outputs[loop.carries :]]
        changes = zip(loop.parts(loop.body.inputs)[1], loop.body.outputs, carries, strict=False)
        following = [None if new is old else view.in_new_buffer() for old, new, view in changes]
        replaced = {new.buffer: old.buffer for new, old in zip(following, carries, strict=True) if new}
        outputs = [*following, *(view.row(row) for view in stacked)]
        body = lower(loop.body, readers, outputs, self._target, replaced, constants=loop.constants)
        for value, view in zip(node.outputs, [*carries, *stacked], strict=True):
            self._stored(value, view)
        return carries, tuple(body)

    def _read_row(self, x: Value, row: Index, point: Point) -> Expr:
        return self.read(x, (row, *point))

    def _cond(self, node: Node, cond: Cond) -> None:
        """A result that a branch makes by updating an operand starts as a copy of it, and is treated as a carry."""
        flag = self._scalar_buffer(node.inputs[0])
        readers: list[Reader] = [functools.partial(self.read, x) for x in node.inputs[1:]]
        carried = {result: operand - 1 for result, operand in overwritten_inputs(node).items()}
        views = [self._homes.get(y) or View.allocate(y.type) for y in node.outputs]
        for result, operand in carried.items():
            views[result] = self._updatable_copy(node.inputs[operand + 1])
            readers[operand] = views[result].load

        def steps(branch: Graph) -> tuple[Step, ...]:
            outputs: list[View | None] = list(views)
            replaced = {}
            for result, operand in carried.items():
                outputs[result] = None
                if branch.outputs[result] is not branch.inputs[operand]:
                    outputs[result] = new = views[result].in_new_buffer()
                    replaced[new.buffer] = views[result].buffer
            return tuple(lower(branch, readers, outputs, self._target, replaced))

        self.steps.append(Branch(flag, steps(cond.if_true), steps(cond.if_false)))
        for value, view in zip(node.outputs, views, strict=True):
            self._stored(value, view)


def _every(shape: Sequence[int]) -> Point:
    return tuple(counter(size) for size in shape)
