"""The kernel that computes one stored value, and the view that the value is stored in."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence

from wholestep._compiler import layout, toom_cook
from wholestep._compiler.axes import by_stride, even_splits
from wholestep._compiler.expr import Buffer, Expr, const, op, substitute
from wholestep._compiler.forms import reusing
from wholestep._compiler.index import (
    Axis,
    Clamp,
    Load,
    Reduction,
    clamp,
    constant,
    counter,
    loop_axes,
)
from wholestep._compiler.inlining import Inliner, Point, Reader
from wholestep._compiler.layout import View
from wholestep._compiler.plan import (
    Contraction,
    Kernel,
    MapReduce,
    Scatter,
    Step,
    Store,
    bordered_load,
    unique,
)
from wholestep._compiler.primitives import Assemble, Contract, Lookup, Region, Tally, TileTransform, WindowScatter
from wholestep._compiler.target import Target
from wholestep._graph import indexing
from wholestep._graph.core import Graph, Node, Origin, Value
from wholestep._graph.reduction import Cumulate, Reduce

# A smaller array is cleared whole, by one short loop.
_MIN_ELEMENTS_TO_CLEAR_ONLY_BORDER = 2**16


class KernelWriter(Inliner):
    """Appends to `steps` the kernels of one graph's nodes. None of them writes a buffer that holds another value.

    A value's *home* is the view in `outputs` that it must end up in. The other arguments are those of `lower`.
    """

    def __init__(
        self, graph: Graph, inputs: Sequence[Reader], outputs: Sequence[View | None], target: Target, constants: int
    ) -> None:
        super().__init__(graph, inputs)
        self.steps: list[Step] = []
        self._target = target
        # These values are the same on every iteration of the enclosing loop.
        self._unchanging = set(graph.inputs[:constants])
        for node in graph.nodes:
            self._unchanging.update(node.outputs if node.inputs and self._unchanging.issuperset(node.inputs) else ())
        self._innermost = layout.wanted_innermost(graph)
        self._results = [
            (value, view) for value, view in zip(graph.outputs, outputs, strict=True) if view and value.size
        ]
        # A value is computed straight into the place where it ends up: an output, or a part of a pad or concatenation.
        self._homes = dict(reversed(self._results))
        self._parts = {
            piece: (node, place)
            for node in reversed(graph.nodes)
            if isinstance(node.primitive, Assemble) and node.primitive.disjoint == len(node.inputs)
            for place, piece in enumerate(node.inputs)
        }
        self._views: dict[Value, View] = {}
        # Rewrites have no part in lowering, and the key of a recipe must not hold what is made anew for each compile.
        self._choices = dataclasses.replace(target, rewrites=())

    def _once_per_form(self, node: Node, lower: Callable[[Node], None]) -> None:
        """Lower a node to kernels, or take them from an earlier node that had the same surroundings.

        The key has all the state that `lower` may consult, so what is added to `__init__` must be added here.
        """
        key, names, values = self.inlined_into(node)
        result = node.outputs[0]
        key += self._choices, self._innermost.get(result), *[x in self._unchanging for x in node.inputs]
        places: list[Reader | None] = [self._homes.get(y) for y in node.outputs]
        if result in self._parts:
            whole, place = self._parts[result]
            key += whole.primitive, place
            values.append(whole.outputs[0])
            places.append(self._homes.get(whole.outputs[0]))
        before = [self._views.get(x) for x in values]
        for x, view in zip(values, before, strict=True):
            key += x.shape, x.dtype, view is None
            names.append(self.producers[x].origin if x in self.producers else None)
        for reader in (*places, *map(self.readers.get, values)):
            if reader is None:
                key.append(None)
            elif isinstance(reader, View) and not reader.offset.terms:
                key.append((reader.strides, reader.offset.offset, reader.buffer.size))
                names.append(reader.buffer)
            else:  # It depends on a loop's iteration, or reads a value of the enclosing graph.
                return lower(node)

        def work() -> tuple[list[Step], dict[int, View]]:
            outer, self.steps = self.steps, []
            lower(node)
            steps, self.steps = self.steps, outer
            return steps, {n: self._views[x] for n, x in enumerate(values) if self._views.get(x) is not before[n]}

        steps, views = reusing(tuple(key), names, work)
        self.steps += steps
        for n, view in views.items():
            self._stored(values[n], view)

    def _map_reduce(self, node: Node) -> None:
        primitive, (result,) = node.primitive, node.outputs
        point = _loop_point(result.shape)
        value = self._reduce(node, primitive, point) if isinstance(primitive, Reduce) else self.read(result, point)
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

    def _place(self, value: Value, order: Sequence[int] | None) -> View:
        """Where to store a value: its home, its part of an assembled value, or else a new buffer in that `order`."""
        if value in self._homes:
            return self._homes[value]
        if value in self._parts:
            node, place = self._parts[value]
            assert isinstance(node.primitive, Assemble)
            return self._assembled_view(node, node.primitive, order).part(node.primitive.regions[place])
        return View.allocate(value.type, order)

    def _stored(self, value: Value, view: View) -> View:
        """Record that later kernels load the value from this view."""
        self._views[value] = view
        self.readers[value] = view
        return view

    def _emit(self, kernel: Kernel) -> None:
        """Append a kernel. The first origin is that of the node being lowered, which may need more kernels."""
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
            point = _loop_point(value.shape)
            self._write(view, point, self.read(value, point))
        return view

    def _scalar_buffer(self, value: Value) -> Buffer:
        view = self._views.get(value)
        return (view if view and view.buffer.size == 1 else self._copy(value, View.allocate(value.type))).buffer

    def _assembled_view(self, node: Node, assemble: Assemble, order: Sequence[int] | None) -> View:
        """The view of an assembled value, made and cleared when the first piece needs it."""
        (result,) = node.outputs
        if result not in self._views:
            view = self._homes.get(result) or View.allocate(result.type, assemble.order or order)
            self._stored(result, view)
            if assemble.has_gaps:
                self.steps.append(_clearing(view, assemble, node.origin))
        return self._views[result]

    def _assemble(self, node: Node, assemble: Assemble) -> None:
        for place, (piece, region) in enumerate(zip(node.inputs, assemble.regions, strict=True)):
            point = _loop_point(piece.shape)
            value = self.read(piece, point)
            part = self._assembled_view(node, assemble, layout.following_order(point, value)).part(region)
            if place >= assemble.disjoint:
                self._write(part, point, op("add", part.load(point), value))
            elif self._views.get(piece) != part:
                self._write(part, point, value)

    def _contract(self, node: Node, contract: Contract) -> None:
        """An operand whose strides are not constant is first copied into a buffer of its own."""
        (result,), summed = node.outputs, contract.summed
        point = _loop_point(node.inputs[0].shape)
        operands: list[Expr] = []
        for x in node.inputs:
            if (strided := self._strided(x, point, operands)) is None:
                source = self.producers[x].inputs[0]
                self._stored(source, self._copy(source, View.allocate(source.type)))
                self.origins = [node.origin]
                strided = point, [*operands, self.read(x, point)]
            point, operands = strided
        kept = point[:-summed]
        total = Reduction("add", op("pair_dot" if contract.paired else "mul", *operands), loop_axes(point[-summed:]))
        last_digits = {loop_axes([index])[-1]: axis for axis, index in enumerate(kept) if index.terms}
        wanted = next((digit for digit, axis in last_digits.items() if axis == self._innermost.get(result)), None)
        changing = [operand for operand, x in zip(operands, node.inputs, strict=True) if x not in self._unchanging]
        vector = self._target.innermost_axis(list(last_digits), total, wanted or list(last_digits)[-1], changing)
        order = sorted(range(result.ndim), key=lambda axis: axis == last_digits[vector])
        view = self._stored(result, View.allocate(result.type, order, contract.spaced))
        axes = loop_axes(kept[axis] for axis in order)
        self._emit(Contraction(axes, (Store(view.buffer, view.address(kept), total),), (), total))

    def _transform(self, node: Node, transform: TileTransform) -> None:
        """Each point of the kernel loads a whole tile, and has a store for each element of the transformed one."""
        (x,), (result,) = node.inputs, node.outputs
        point = _loop_point([1 if axis in transform.axes else size for axis, size in enumerate(x.shape)])

        def tile(value: Value) -> list[Point]:
            places = itertools.product(*(map(constant, range(value.shape[axis])) for axis in transform.axes))
            moves = (dict(zip(transform.axes, place, strict=True)) for place in places)
            return [tuple(move.get(axis, index) for axis, index in enumerate(point)) for move in moves]

        values = toom_cook.applied(transform.matrices, [self.read(x, place) for place in tile(x)])
        view = self._stored(result, self._homes.get(result) or View.allocate(result.type, spaced=transform.spaced))
        stores = (Store(view.buffer, view.address(at), y) for at, y in zip(tile(result), values, strict=True))
        self._emit(MapReduce(loop_axes(point), tuple(stores), ()))

    def _relayout(self, node: Node) -> None:
        (x,), (result,) = node.inputs, node.outputs
        point, wanted = _loop_point(x.shape), self._innermost.get(result)
        value = self.read(x, point)
        view = View.of(value, point)
        if not view or (wanted is not None and view.strides[wanted] != 1):
            view = self._place(result, sorted(range(x.ndim), key=lambda axis: axis == wanted))
            self._write(view, point, value)
        self._stored(result, view)

    def _strided(self, x: Value, point: Point, earlier: list[Expr]) -> tuple[Point, list[Expr]] | None:
        """Split axes until `x` has a constant stride along each, if that keeps their digits in memory order."""
        operand = self.read(x, point)
        splits = even_splits([operand])
        *point_, operand = substitute([*point, operand], splits)
        load = bordered_load(operand)
        allowed = Axis if load is operand and not self._is_looked_up(x) else Axis | Clamp
        if load is None or any(atom.axes and not isinstance(atom, allowed) for atom, _ in load.index.terms):
            return None
        digits = [loop_axes([splits[axis]]) for axis in loop_axes(point) if axis in splits]
        if any(by_stride(axes, load.index) != axes for axes in digits):
            return None
        return tuple(point_), [*substitute(earlier, splits), operand]

    def _is_looked_up(self, operand: Value) -> bool:
        source = self.producers.get(self.producers[operand].inputs[0])
        return source is not None and isinstance(source.primitive, Lookup)

    def _updatable_copy(self, x: Value, home: View | None = None) -> View:
        """A copy of `x` for a node to change. It is laid out as `x` is, so that `elide_copies` can drop it."""
        point = _loop_point(x.shape)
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
        point, rank = _loop_point(updates.shape), indices[0].ndim if indices else 0
        lead, rest = point[:rank], point[rank:]
        places = [clamp(self.read(index, lead), size) for index, size in zip(indices, window.shape, strict=False)]
        # An axis that is itself one of the indices, as a batch axis is, cannot collide with itself.
        parallel = loop_axes([*(index for index in lead if index in places), *rest])
        address = view.address(window.source([*places, *rest]))
        inner = tuple(axis for axis in loop_axes(lead) if axis not in parallel)
        store = Store(view.buffer, address, self.read(updates, point), inner)
        self._emit(Scatter(by_stride(parallel, address), (store,), (), None if scatter.mode == "set" else scatter.mode))

    def _cumulate(self, node: Node, cumulate: Cumulate) -> None:
        """A running total is a scatter, in order, of each element into the next."""
        view = self._copy_of_first_input(node)
        shape, along = node.inputs[0].shape, cumulate.axis
        if shape[along] == 1:
            return
        point = _loop_point([size - (axis == along) for axis, size in enumerate(shape)])
        step = point[along]
        before = step * -1 + (shape[along] - 1) if cumulate.reverse else step
        previous = view.address([*point[:along], before, *point[along + 1 :]])
        address = previous + view.strides[along] * (-1 if cumulate.reverse else 1)
        store = Store(view.buffer, address, Load(view.buffer, previous), loop_axes([step]))
        rows = loop_axes([*point[:along], *point[along + 1 :]])
        self._emit(Scatter(by_stride(rows, address), (store,), (), cumulate.op))

    def _tally(self, node: Node, tally: Tally) -> None:
        """One scatter notes the count of each element's digit, and then adds one to that count."""
        earlier, counts = (self._stored(y, View.allocate(y.type)) for y in node.outputs)
        for y, view in zip(node.outputs, (earlier, counts), strict=True):
            self._write(view, _loop_point(y.shape), const(0, y.dtype))
        row, place = point = _loop_point(node.inputs[0].shape)
        address = counts.address([row, clamp(self.read(node.inputs[0], point), tally.base)])
        count, inner = Load(counts.buffer, address), loop_axes([place])
        stores = (
            Store(earlier.buffer, earlier.address(point), count, inner),
            Store(counts.buffer, address, op("add", count, 1), inner),
        )
        self._emit(Scatter(loop_axes([row]), stores, (), None))


def _clearing(view: View, assemble: Assemble, origin: Origin) -> MapReduce:
    """The kernel that stores zeros in the gaps of an assembly: in all of it, or only in a thin border."""
    shape, inside, zero = assemble.shape, assemble.regions[0], const(0, view.buffer.dtype)
    point = _loop_point(shape)
    order = sorted(range(len(shape)), key=lambda axis: -view.strides[axis])
    is_thin = 2 * math.prod(inside.shape) > math.prod(shape) >= _MIN_ELEMENTS_TO_CLEAR_ONLY_BORDER
    if assemble.disjoint > 1 or set(inside.steps) != {1} or not is_thin:
        return MapReduce(
            loop_axes(point[axis] for axis in order), (Store(view.buffer, view.address(point), zero),), (origin,)
        )
    outer = list(itertools.takewhile(lambda axis: inside.shape[axis] == shape[axis], order))
    inner, stores = order[len(outer) :], []
    spans = {axis: range(shape[axis]) for axis in inner}
    for axis in inner:
        covered = range(inside.starts[axis], inside.starts[axis] + inside.shape[axis])
        for side in filter(None, (range(covered.start), range(covered.stop, shape[axis]))):
            slab = {other: counter(len(span)) + span.start for other, span in (spans | {axis: side}).items()}
            address = view.address([slab.get(other, index) for other, index in enumerate(point)])
            stores.append(Store(view.buffer, address, zero, loop_axes(slab.values())))
        spans[axis] = covered
    return MapReduce(loop_axes(point[axis] for axis in outer), tuple(stores), (origin,))


def _loop_point(shape: Sequence[int]) -> Point:
    """The point that runs over every element of an array, with a new loop axis for each of its axes."""
    return tuple(counter(size) for size in shape)
