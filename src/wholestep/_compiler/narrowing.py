"""Rewriting updates that are spelt as work on a whole array, so that they touch only the elements that change.

There are two such spellings. The gradient of reading part of an array is zeros with that part filled in, and it is
*added* to the array's gradient so far. And `x.at[0, :, i].set(v)` cuts out `x[0]`, scatters into that, and *sets* it
back. Both become scatters into the array itself, which copy elision can then do in place.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from wholestep._compiler.editing import Editor
from wholestep._compiler.index import constant
from wholestep._compiler.primitives import Assemble, Region, Window, WindowScatter, new_axes
from wholestep._graph.control import Cond, Loop, Scan
from wholestep._graph.core import Graph, Node, Shape, Value
from wholestep._graph.indexing import Scatter
from wholestep._graph.movement import Reshape
from wholestep._graph.scalar import Literal, Map

_ADD = Map("add")


def narrow_updates(graph: Graph, in_loop: bool = False) -> Graph:
    """Sums are regrouped only in the backward pass of a loop, which would add whole arrays on every iteration."""
    if in_loop:
        graph = _edited(graph, filter(_is_gradient_sum, graph.nodes), _Narrowing.refill)
        # The last nodes come first, so that a sum or an assignment is seen whole before its parts are.
        graph = _edited(graph, filter(_is_gradient_sum, reversed(graph.nodes)), _Narrowing.narrow_sum)
    graph = _edited(graph, filter(_is_assignment, reversed(graph.nodes)), _Narrowing.narrow_assignment)

    def with_narrowed_graphs(node: Node) -> Node:
        repeats = in_loop or isinstance(node.primitive, Loop)
        primitive = node.primitive.map_graphs(lambda inner: narrow_updates(inner, repeats))
        return node if primitive is node.primitive else Node(primitive, node.inputs, node.outputs, node.origin)

    return Graph(graph.inputs, tuple(map(with_narrowed_graphs, graph.nodes)), graph.outputs)


def _edited(graph: Graph, nodes: Iterable[Node], edit: Callable[["_Narrowing", Node], None]) -> Graph:
    if not (nodes := list(nodes)):
        return graph
    editor = _Narrowing(graph)
    for node in nodes:
        if node not in editor.replaced:
            edit(editor, node)
    return editor.graph() if editor.replaced else graph


def _is_gradient_sum(node: Node) -> bool:
    return node.primitive == _ADD and node.origin.phase == "backward"


def _is_assignment(node: Node) -> bool:
    return isinstance(node.primitive, WindowScatter) and node.primitive.mode == "set" and len(node.inputs) == 2


class _Place(NamedTuple):
    """Where the elements of a part lie in an array: behind `window`, once the array is reshaped to `shape`."""

    shape: Shape
    window: Window

    @classmethod
    def whole(cls, shape: Shape) -> "_Place":
        return cls(shape, Region.dense(shape).window)

    def within(self, inner: Window) -> "_Place":
        """The place of a window on the part."""
        axes = new_axes(inner.shape)
        return _Place(self.shape, Window.of(axes, self.window.source(inner.source(axes))))

    def before(self, view: Node) -> "_Place | None":
        """The place of the input of `view`, if that node made the part by rearranging all of its input."""
        if not isinstance(view.primitive, Window | Reshape) or view.inputs[0].size != view.outputs[0].size:
            return None
        source = view.inputs[0].shape
        if isinstance(view.primitive, Reshape) and self == _Place.whole(self.shape):
            return _Place.whole(source)
        inverse = _inverse(view.primitive, source)
        return self.within(inverse) if inverse else None


def _inverse(view: Window | Reshape, source: Shape) -> Window | None:
    """The window that undoes a view which only permutes or reverses axes, or adds or drops those of size 1."""
    axes = new_axes(source)
    point = [constant(0)] * len(view.shape)
    old, new = ([axis for axis, size in enumerate(shape) if size > 1] for shape in (source, view.shape))
    if isinstance(view, Reshape):
        moves = [(a, b, 1, 0) for a, b in zip(old, new, strict=False)]
    else:
        moves = [(a, b, view.matrix[a][b], view.offsets[a]) for a in old for b in new if view.matrix[a][b]]
    is_one_to_one = [a for a, *_ in moves] == old and sorted(b for _, b, *_ in moves) == new
    if not is_one_to_one or any(source[a] != view.shape[b] for a, b, *_ in moves):
        return None
    for a, b, direction, start in moves:
        point[b] = (axes[a] - start) * direction
    return Window.of(axes, point)


class _Term(NamedTuple):
    """One term of a sum. With a `node`, only what that scatter, loop or branch adds to `value` counts."""

    value: Value
    place: _Place
    node: Node | None = None

    @property
    def is_dense(self) -> bool:
        return self.node is None and self.value.size == math.prod(self.place.shape)


class _Narrowing(Editor):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self._absorbed: set[Node] = set()  # These additions have become part of a larger sum.

    def narrow_assignment(self, node: Node) -> None:
        """Follow the assigned part back through scatters. If it was cut from the same place, scatter there instead."""
        assert isinstance(node.primitive, WindowScatter)
        array, part = node.inputs
        place: _Place | None = _Place(array.shape, node.primitive.window)
        scatters: list[tuple[Node, _Place]] = []
        while place and place.shape == array.shape and (source := self.producers.get(part)):
            if (source.primitive, source.inputs) == (place.window, (array,)):
                for scatter, where in reversed(scatters):
                    array = self._scatter(array, where, scatter)
                    # Whatever else reads that version of the part now finds it in the array.
                    self.replace(scatter, Node(where.window, (array,), scatter.outputs, scatter.origin))
                self._define(node, array)
                return
            if isinstance(source.primitive, Scatter):
                scatters.append((source, place))
            elif not (place := place.before(source)):
                return
            part = source.inputs[0]

    def narrow_sum(self, node: Node) -> None:
        """If one side of an addition is mostly zeros, add its terms to the other side where they lie."""
        if node in self._absorbed:
            return
        for total, other in (node.inputs, node.inputs[::-1]):
            if self._is_sparse(other, place := _Place.whole(total.shape)):
                self._define(node, self._add_to(total, other, place, node))
                return

    def refill(self, node: Node) -> None:
        """Where a sum clears a part of an array and adds a padded value there, assign that value instead.

        That is the gradient of cutting a part out, changing it, and setting it back.
        """
        total, padded = node.inputs
        pad = self.producers.get(padded)
        if not (pad and isinstance(pad.primitive, Assemble) and len(pad.inputs) == 1):
            return
        clearing, terms = WindowScatter("set", pad.primitive.regions[0].window), [total]
        while terms:
            if self.uses[term := terms.pop()] > 1 or not (source := self.producers.get(term)):
                continue
            if source.primitive == _ADD:
                terms += source.inputs
            elif source.primitive == clearing and _is_assignment(source) and self._is_zero(source.inputs[1]):
                self.replace(source, Node(clearing, (source.inputs[0], *pad.inputs), source.outputs, source.origin))
                self._define(node, total)
                return

    def _is_sparse(self, value: Value, place: _Place) -> bool:
        return not any(term.is_dense for term in self._terms(value, place, set()))

    def _terms(self, value: Value, place: _Place, visited: set[Node]) -> Iterator[_Term]:
        """The terms that add up to a value, the latest first, without those that are zero."""
        stack = [(value, place)]
        while stack:
            value, place = stack.pop()
            node = self.producers.get(value)
            if self._is_zero(value):
                continue
            if node is None or self.uses[value] > 1:
                yield _Term(value, place)
                continue
            match node.primitive:
                case Map("add"):
                    visited.add(node)
                    stack += [(x, place) for x in node.inputs]
                case Assemble(regions=regions) if node.primitive.has_gaps:
                    stack += [(x, place.within(region.window)) for x, region in zip(node.inputs, regions, strict=True)]
                case Scatter("add"):
                    yield _Term(value, place, node)
                    stack.append((node.inputs[0], place))
                case Cond() as cond:
                    results = [(_Narrowing(g), g.outputs[node.outputs.index(value)]) for g in cond.graphs]
                    yield _Term(value, place, node if any(inner._is_sparse(y, place) for inner, y in results) else None)
                case Scan() as scan:
                    inner, carry = _Narrowing(scan.body), node.outputs.index(value)
                    increment = inner._increment(scan, carry)
                    is_sparse = increment and inner._is_sparse(increment, place)
                    yield _Term(value, place, node if is_sparse else None)
                case _ if source := place.before(node):
                    stack.append((node.inputs[0], source))
                case _:
                    yield _Term(value, place)

    def _is_zero(self, value: Value) -> bool:
        while (node := self.producers.get(value)) and isinstance(node.primitive, Window | Reshape):
            value = node.inputs[0]
        return node is not None and isinstance(node.primitive, Literal) and node.primitive.number == 0

    def _increment(self, scan: Scan, result: int) -> Value | None:
        """In the body of a scan: what each iteration adds to a carry that serves only as a running total."""
        node = self.producers.get(self.outputs[result])
        if result >= scan.carries or node is None or node.primitive != _ADD:
            return None
        old, (new,) = self.inputs[scan.constants + result], node.outputs
        return node.inputs[1] if node.inputs[0] is old and self.uses[old] == self.uses[new] == 1 else None

    def _add_to(self, total: Value, value: Value, place: _Place, beside: Node) -> Value:
        """`total`, with `value` added at `place`, one term at a time."""
        for term in reversed(list(self._terms(value, place, self._absorbed))):
            node = self.producers[term.value] if term.node else None
            if node and isinstance(node.primitive, Scatter):
                total = self._scatter(total, term.place, node)
            elif node and not self.depends_on(total, node):
                total = self._add_inside(total, term, node)
            elif term.place == _Place.whole(total.shape):
                total = self.apply(_ADD, total, term.value, beside=beside)
            else:
                total = self._update(total, "add", term.place, (term.value,), beside)
        return total

    def _add_inside(self, total: Value, term: _Term, node: Node) -> Value:
        """Pass `total` through a branch or a scan, which then adds to it what it would have returned as the term."""
        primitive, inputs, position = node.primitive, list(node.inputs), node.outputs.index(term.value)

        def adding(graph: Graph) -> Graph:
            inner, own = _Narrowing(graph), Value(*total.type)
            if isinstance(primitive, Scan):
                added = inner._increment(primitive, position)
                inner.inputs[primitive.constants + position] = own
            else:
                added = graph.outputs[position]
                inner.inputs.append(own)
            assert added is not None
            inner.outputs[position] = inner._add_to(own, added, term.place, node)
            return inner.graph()

        if isinstance(primitive, Scan):
            start = primitive.constants + position
            inputs[start] = self._add_to(total, inputs[start], term.place, node)
        else:
            inputs.append(total)
        result = Value(*total.type)
        outputs = tuple(result if y is term.value else y for y in node.outputs)
        self.replace(node, Node(primitive.map_graphs(adding), tuple(inputs), outputs, node.origin))
        return result

    def _scatter(self, array: Value, place: _Place, scatter: Node) -> Value:
        """Make in `array` the updates that `scatter` makes in the part that lies at `place`."""
        primitive = scatter.primitive
        assert isinstance(primitive, Scatter)
        place = place.within(primitive.window) if isinstance(primitive, WindowScatter) else place
        return self._update(array, primitive.mode, place, scatter.inputs[1:], scatter)

    def _update(self, array: Value, mode: str, place: _Place, operands: tuple[Value, ...], beside: Node) -> Value:
        reshaped = self._reshape(array, place.shape, beside)
        updated = self.apply(WindowScatter(mode, place.window), reshaped, *operands, beside=beside)
        return self._reshape(updated, array.shape, beside)

    def _reshape(self, x: Value, shape: Shape, beside: Node) -> Value:
        return x if x.shape == shape else self.apply(Reshape(shape), x, beside=beside)

    def _define(self, node: Node, value: Value) -> None:
        """Make `value` the result of `node`, through a reshape that changes nothing."""
        self.replace(node, Node(Reshape(value.shape), (value,), node.outputs, node.origin))
