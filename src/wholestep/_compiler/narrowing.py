"""Rewriting updates that are spelt as work on a whole array, so that they touch only the elements that change.

There are three such spellings. The gradient of reading part of an array is zeros with that part filled in, and it is
*added* to the array's gradient so far. `x.at[0, :, i].set(v)` cuts out `x[0]`, scatters into that, and *sets* it back.
And `where(p, x.at[i].set(v), x)` *chooses* between two whole arrays. Each becomes scatters into the array itself, which
copy elision can then do in place.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from wholestep._compiler.editing import Editor
from wholestep._compiler.places import Place
from wholestep._compiler.primitives import Assemble, Window, WindowScatter
from wholestep._graph.control import Cond, Loop, Scan
from wholestep._graph.core import Graph, Node, Shape, Value
from wholestep._graph.indexing import Gather, Scatter
from wholestep._graph.movement import Reshape
from wholestep._graph.scalar import Literal, Map

_ADD, _SELECT = Map("add"), Map("select")


def narrow_updates(graph: Graph, in_loop: bool = False) -> Graph:
    """Sums are regrouped only in the backward pass of a loop, which would add whole arrays on every iteration."""
    if in_loop:
        graph = _edited(graph, filter(_is_gradient_sum, graph.nodes), _Narrowing.refill)
        # The last nodes come first, so that a sum or an assignment is seen whole before its parts are.
        graph = _edited(graph, filter(_is_gradient_sum, reversed(graph.nodes)), _Narrowing.narrow_sum)
    graph = _edited(graph, filter(_is_assignment, reversed(graph.nodes)), _Narrowing.narrow_assignment)
    graph = _edited(graph, _choices_of_updates(graph), _Narrowing.narrow_choice)
    if not any(node.primitive.graphs for node in graph.nodes):
        return graph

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


def _choices_of_updates(graph: Graph) -> list[Node]:
    """Each `select` that has a side made by a scatter, or by another such `select`, perhaps through views."""
    updated: set[Value] = set()
    choices = []
    for node in graph.nodes:
        if isinstance(node.primitive, Scatter):
            updated.update(node.outputs)
        elif not updated.isdisjoint(node.inputs):
            if is_choice := node.primitive == _SELECT:
                choices.append(node)
            if is_choice or isinstance(node.primitive, Window | Reshape):
                updated.update(node.outputs)
    return choices


def _is_gradient_sum(node: Node) -> bool:
    return node.primitive == _ADD and node.origin.phase == "backward"


def _is_assignment(node: Node) -> bool:
    return isinstance(node.primitive, WindowScatter) and node.primitive.mode == "set" and len(node.inputs) == 2


def _later_versions(graph: Graph) -> set[Value]:
    """The inputs, and what is made from one by additions, updates and views. Other totals are new arrays anyway."""
    versions = set(graph.inputs)
    for node in graph.nodes:
        if node.primitive == _ADD or node.primitive.graphs:
            sources = node.inputs
        else:
            sources = node.inputs[:1] if isinstance(node.primitive, Scatter | Window | Reshape) else ()
        sizes = {x.size for x in sources if x in versions}
        versions.update(y for y in node.outputs if y.size in sizes)
    return versions


class _Term(NamedTuple):
    """One term of a sum. With a `node`, only what that scatter, loop or branch adds to `value` counts."""

    value: Value
    place: Place
    node: Node | None = None

    @property
    def is_dense(self) -> bool:
        return self.node is None and self.value.size == math.prod(self.place.shape)


class _Narrowing(Editor):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self._carried = _later_versions(graph)
        self._absorbed: set[Node] = set()  # These additions have become part of a larger sum.

    def narrow_assignment(self, node: Node) -> None:
        """Follow the assigned part back through scatters. If it was cut from the same place, scatter there instead."""
        assert isinstance(node.primitive, WindowScatter)
        array, part = node.inputs
        place: Place | None = Place(array.shape, node.primitive.window)
        scatters: list[tuple[Node, Place]] = []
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

    def narrow_choice(self, node: Node) -> None:
        """If one side of a `select` only updates the other, choose between each update and what it would replace."""
        mask, *sides = node.inputs
        for new, old in (sides, sides[::-1]):
            if not (scatters := self._scatters_between(old, new)):
                continue
            for scatter, place in reversed(scatters):
                assert isinstance(scatter.primitive, Scatter)
                _, updates, *indices = scatter.inputs
                if scatter.primitive.mode == "set":
                    nothing = self._read(old, place, indices, node)
                else:  # Adding -0.0 changes no number, not even the sign of a zero.
                    zero = self.apply(Literal.of(-0.0, old.dtype), beside=node)
                    nothing = self.apply(Window(updates.shape, (), ()), zero, beside=node)
                options = (updates, nothing) if new is sides[0] else (nothing, updates)
                chosen = self.apply(_SELECT, self._read(mask, place, indices, node), *options, beside=node)
                old = self._update(old, scatter.primitive.mode, place, (chosen, *indices), node)
            self._define(node, old)
            return

    def _scatters_between(self, old: Value, new: Value) -> list[tuple[Node, Place]]:
        """The scatters that make `new` from `old`, the last first, if nothing else uses their results."""
        place: Place | None = Place.whole(old.shape)
        scatters: list[tuple[Node, Place]] = []
        is_shared = False
        while place and new is not old and (source := self.producers.get(new)):
            is_shared |= self.uses[new] > 1
            if not isinstance(source.primitive, Scatter):
                place = place.before(source)
            elif is_shared:
                return []
            else:
                scatters.append((source, place.scattered_by(source.primitive)))
            new = source.inputs[0] if place else new
        return scatters if new is old and place == Place.whole(old.shape) else []

    def _read(self, array: Value, place: Place, indices: list[Value], beside: Node) -> Value:
        part = self.apply(place.window, self._reshape(array, place.shape, beside), beside=beside)
        return self.apply(Gather(), part, *indices, beside=beside) if indices else part

    def narrow_sum(self, node: Node) -> None:
        """If an addition has a carried total on one side and mostly zeros on the other, add each term where it lies."""
        if node in self._absorbed:
            return
        for total, other in (node.inputs, node.inputs[::-1]):
            if total in self._carried and self._is_sparse(other, place := Place.whole(total.shape)):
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

    def _is_sparse(self, value: Value, place: Place) -> bool:
        return not any(term.is_dense for term in self._terms(value, place, set()))

    def _terms(self, value: Value, place: Place, visited: set[Node]) -> Iterator[_Term]:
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

    def _add_to(self, total: Value, value: Value, place: Place, beside: Node) -> Value:
        """`total`, with `value` added at `place`, one term at a time."""
        for term in reversed(list(self._terms(value, place, self._absorbed))):
            node = self.producers[term.value] if term.node else None
            if node and isinstance(node.primitive, Scatter):
                total = self._scatter(total, term.place, node)
            elif node and not self.depends_on(total, node):
                total = self._add_inside(total, term, node)
            elif term.place == Place.whole(total.shape):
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

    def _scatter(self, array: Value, place: Place, scatter: Node) -> Value:
        """Make in `array` the updates that `scatter` makes in the part that lies at `place`."""
        primitive = scatter.primitive
        assert isinstance(primitive, Scatter)
        return self._update(array, primitive.mode, place.scattered_by(primitive), scatter.inputs[1:], scatter)

    def _update(self, array: Value, mode: str, place: Place, operands: tuple[Value, ...], beside: Node) -> Value:
        reshaped = self._reshape(array, place.shape, beside)
        updated = self.apply(WindowScatter(mode, place.window), reshaped, *operands, beside=beside)
        return self._reshape(updated, array.shape, beside)

    def _reshape(self, x: Value, shape: Shape, beside: Node) -> Value:
        return x if x.shape == shape else self.apply(Reshape(shape), x, beside=beside)

    def _define(self, node: Node, value: Value) -> None:
        """Make `value` the result of `node`, through a reshape that changes nothing."""
        self.replace(node, Node(Reshape(value.shape), (value,), node.outputs, node.origin))
