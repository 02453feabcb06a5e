"""Updating only those rows of a large table that a step has read, as plain SGD on an embedding allows.

The gradient of a lookup is zeros with a few rows added. What is computed from it, row by row, has a *background*: the
contents of all the other rows. Where the background of an output is one of the inputs, only the few rows are computed,
and they are set into that input.

Whether `table + rate * 0` is `table` depends on numbers that only a run knows, since the rate may be NaN. So a
background comes with *assumptions* about scalars. If one fails, a branch computes the background in full.
"""

import collections
import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from wholestep._compiler.editing import Editor
from wholestep._compiler.primitives import Assemble, Region, Window
from wholestep._graph.control import Cond
from wholestep._graph.core import DType, Graph, Node, Primitive, Shape, Value, replay, trace
from wholestep._graph.indexing import Gather, Scatter
from wholestep._graph.movement import Reshape
from wholestep._graph.reduction import Reduce
from wholestep._graph.scalar import Bitcast, Cast, Iota, Literal, Map, is_float

# Rows that are picked by index cost several times as much as rows in order, and they need a few more kernels.
_MIN_ROWS_PER_LOOKUP = 8
_MIN_TABLE_ELEMENTS = 2**14
_INT = np.dtype(np.int32)
_ELEMENTWISE = (Map, Cast, Bitcast)


class _Assumption(NamedTuple):
    """The uniform background of `value` has exactly the bits of `literal`."""

    value: Value
    literal: Literal


@dataclasses.dataclass(frozen=True)
class _Background:
    """What a value holds outside the rows that its `sources`, which are the gradients of lookups, add to.

    It is *uniform* if all its elements are one number. Otherwise it may equal an `input` of the graph, or be unknown.
    """

    sources: frozenset[Node] = frozenset()
    chosen: Value | None = None  # the operand that has the same background, if that follows from an assumption
    is_uniform: bool = False
    input: Value | None = None
    assumptions: frozenset[_Assumption] = frozenset()

    @property
    def is_known(self) -> bool:
        return self.is_uniform or self.input is not None


_UNKNOWN = _Background()


def update_sparse_rows(graph: Graph) -> Graph:
    graph = Graph(graph.inputs, tuple(map(_with_updated_graphs, graph.nodes)), graph.outputs)
    if not any(_is_lookup_gradient(node) for node in graph.nodes):
        return graph
    backgrounds = _backgrounds(graph)
    groups: dict[frozenset[Node], list[Value]] = collections.defaultdict(list)
    for output in dict.fromkeys(graph.outputs):
        found = backgrounds.get(output, _UNKNOWN)
        lookups = sum(source.inputs[2].size for source in found.sources)
        if found.input is not None and 0 < lookups * _MIN_ROWS_PER_LOOKUP <= output.shape[0]:
            groups[found.sources].append(output)
    if not groups:
        return graph
    editor = Editor(graph)
    for sources, outputs in groups.items():
        _RowUpdate(editor, graph, backgrounds, [node for node in graph.nodes if node in sources]).rewrite(outputs)
    return editor.graph()


def _with_updated_graphs(node: Node) -> Node:
    if not node.primitive.graphs:
        return node
    return Node(node.primitive.map_graphs(update_sparse_rows), node.inputs, node.outputs, node.origin)


def _is_lookup_gradient(node: Node) -> bool:
    """Whether a node adds a few rows to a large array. It is a source if that array is uniform."""
    if type(node.primitive) is not Scatter or node.primitive.mode != "add" or len(node.inputs) != 3:
        return False
    table, _, index = node.inputs
    return table.size >= _MIN_TABLE_ELEMENTS and index.size * _MIN_ROWS_PER_LOOKUP <= table.shape[0] < 2**31


def _backgrounds(graph: Graph) -> dict[Value, _Background]:
    found = {x: _Background(input=x) for x in graph.inputs}
    found |= {x: _Background(is_uniform=True) for x in graph.inputs if not x.shape}
    for node in graph.nodes:
        operands = [found.get(x, _UNKNOWN) for x in node.inputs]
        result = node.outputs[0] if node.outputs else None
        if result is None or not result.shape:
            found |= {y: _Background(is_uniform=True) for y in node.outputs if not y.shape}
        elif isinstance(node.primitive, _ELEMENTWISE):
            found[result] = _elementwise_background(node, operands)
        elif _is_lookup_gradient(node):
            if operands[0].is_uniform and not operands[0].sources:
                found[result] = _Background(frozenset([node]), is_uniform=True)
        elif isinstance(node.primitive, Window | Reshape | Reduce):
            (operand,) = operands
            if not operand.sources or _keeps_rows(node):
                adds_up = isinstance(node.primitive, Reduce) and node.primitive.op in ("add", "mul")
                is_uniform = operand.is_uniform and not adds_up
                found[result] = _Background(operand.sources, is_uniform=is_uniform, assumptions=operand.assumptions)
    return found


def _elementwise_background(node: Node, operands: Sequence[_Background]) -> _Background:
    sources = frozenset[Node]().union(*[x.sources for x in operands])

    def assuming(chosen: int, tested: int, number: float) -> _Background:
        """The background of one operand, provided that the background of another is this number."""
        assumption = _Assumption(node.inputs[tested], Literal.of(number, node.inputs[tested].dtype))
        assumptions = operands[chosen].assumptions | operands[tested].assumptions | {assumption}
        return dataclasses.replace(
            operands[chosen], sources=sources, chosen=node.inputs[chosen], assumptions=assumptions
        )

    every = frozenset[_Assumption]().union(*[x.assumptions for x in operands])
    if all(x.is_uniform for x in operands):
        return _Background(sources, is_uniform=True, assumptions=every)
    match node.primitive:
        case Map("add" | "sub" as name):
            # Adding -0.0 changes no number, not even the sign of a zero.
            for kept, other in ((0, 1), (1, 0)) if name == "add" else ((0, 1),):
                if operands[kept].input is not None and operands[other].is_uniform:
                    return assuming(kept, other, -0.0 if name == "add" else 0.0)
        case Map("select"):
            condition, if_true, if_false = operands
            if if_true.input is not None and if_true.input is if_false.input:
                return _Background(sources, input=if_true.input, assumptions=every)
            if condition.is_uniform and condition.sources and if_true.is_known != if_false.is_known:
                return assuming(1 if if_true.is_known else 2, 0, if_true.is_known)
    return _Background(sources)


def _keeps_rows(node: Node) -> bool:
    """Whether each row of the result of a view or a reduction comes from the same row of its operand alone."""
    (x,), (y,) = node.inputs, node.outputs
    match node.primitive:
        case Window(_, offsets, (first, *others)):
            is_identity = offsets[0] == 0 and first == (1, *[0] * (y.ndim - 1)) and not any(row[0] for row in others)
            return is_identity and x.shape[0] == y.shape[0]
        case Reduce(_, axes):
            return 0 not in axes
    return x.shape[0] == y.shape[0]


class _RowUpdate:
    """The new nodes for the outputs that have one set of sources."""

    def __init__(
        self, editor: Editor, graph: Graph, backgrounds: Mapping[Value, _Background], sources: Sequence[Node]
    ) -> None:
        self._editor, self._graph, self._backgrounds, self._sources = editor, graph, backgrounds, sources
        self._beside = sources[-1]
        self._table_rows = sources[0].outputs[0].shape[0]
        # Gathering from a count clamps the indices, and gives them one dtype.
        numbers = self._apply(Iota(self._table_rows, _INT))
        indices = [self._apply(Gather(), numbers, source.inputs[2]) for source in sources]
        self._picked = self._joined([self._apply(Reshape((x.size,)), x) for x in indices])
        # A row may be picked several times. Its last pick is the slot in which its updates are added up.
        self._serials = self._apply(Iota(self._picked.size, _INT))
        empty = self._filled(numbers.shape, self._literal(0, _INT))
        self._slot_of_row = self._apply(Scatter("set"), empty, self._serials, self._picked)
        self._slots = self._apply(Gather(), self._slot_of_row, self._picked)
        self._rows: dict[Value, Value] = {}  # the picked rows of each value
        self._scalars: dict[Value, Value] = {}  # the number in each uniform background

    def rewrite(self, outputs: Sequence[Value]) -> None:
        dense = self._background_graph(outputs)
        # One branch makes all the backgrounds, so none of the outputs may be needed before it.
        if any(self._editor.depends_on(x, self._editor.producers[y]) for x in dense.inputs for y in outputs):
            return
        totals = []
        for node in self._graph.nodes:
            found = self._backgrounds.get(node.outputs[0], _UNKNOWN) if node.outputs else _UNKNOWN
            if found.sources.issubset(self._sources):
                self._follow(node, found)
            if isinstance(node.primitive, Reduce) and not node.outputs[0].shape:
                totals.append(node)
        for node in totals:
            self._reduce_rows(node)
        for output, background in zip(outputs, self._whole_backgrounds(dense), strict=True):
            producer = self._editor.producers[output]
            inputs = background, self._rows[output], self._picked
            self._editor.replace(producer, Node(Scatter("set"), inputs, (output,), producer.origin))

    def _follow(self, node: Node, found: _Background) -> None:
        """Compute the rows of a node's result, and the number in its background."""
        if not node.outputs or not (result := node.outputs[0]).shape or not found.sources:
            return
        self._beside, primitive = node, node.primitive
        if node in self._sources:
            start, updates, index = node.inputs
            self._scalars[result] = self._scalar(start)
            sums = self._filled(self._shape_of_rows(result), self._scalars[result])
            sums = self._apply(primitive, sums, updates, self._apply(Gather(), self._slot_of_row, index))
            self._rows[result] = self._apply(Gather(), sums, self._slots)
            return
        if isinstance(primitive, Window | Reshape):
            primitive = dataclasses.replace(primitive, shape=self._shape_of_rows(result))
        rows = [self._rows.get(x) or self._apply(Gather(), x, self._picked) for x in node.inputs]
        self._rows[result] = self._apply(primitive, *rows)
        if found.is_uniform:
            self._scalars[result] = self._scalar(found.chosen or result)

    def _scalar(self, value: Value) -> Value:
        """The number in a uniform background."""
        if not value.shape:
            return value
        if value not in self._scalars:
            node = self._editor.producers[value]
            scalars = [self._scalar(x) for x in node.inputs]
            is_elementwise = isinstance(node.primitive, _ELEMENTWISE)
            self._scalars[value] = self._apply(node.primitive, *scalars) if is_elementwise else scalars[0]
        return self._scalars[value]

    def _reduce_rows(self, node: Node) -> None:
        """Take a reduction to one number, such as a norm, over the picked rows and then the background."""
        (x,), reduce = node.inputs, node.primitive
        assert isinstance(reduce, Reduce)
        found = self._backgrounds.get(x, _UNKNOWN)
        if found.sources != set(self._sources) or not found.is_uniform or found.assumptions or reduce.op == "mul":
            return
        self._beside, rows, rest = node, self._rows[x], self._scalar(x)
        if reduce.op == "add":
            is_last = self._apply(Map("eq"), self._slots, self._serials)
            down_rows = Window(rows.shape, (0,), ((1, *[0] * (rows.ndim - 1)),))
            nothing = self._filled(rows.shape, self._literal(0, x.dtype))
            rows = self._apply(Map("select"), self._apply(down_rows, is_last), rows, nothing)
            distinct = self._apply(Reduce("add", (0,)), self._apply(Cast(_INT), is_last))
            others = self._apply(Cast(x.dtype), self._apply(Map("sub"), self._literal(x.shape[0], _INT), distinct))
            width = self._apply(Cast(x.dtype), self._literal(math.prod(x.shape[1:]), np.dtype(np.int64)))
            rest = self._apply(Map("mul"), self._apply(Map("mul"), rest, others), width)
        inputs = self._apply(reduce, rows), rest
        self._editor.replace(node, Node(Map(reduce.op), inputs, node.outputs, node.origin))

    def _whole_backgrounds(self, dense: Graph) -> Sequence[Value]:
        """The inputs that the outputs are made from, or if an assumption fails, the outputs with no row added."""
        found, operands = [self._backgrounds[output] for output in dense.outputs], dense.inputs
        assumptions = frozenset[_Assumption]().union(*[x.assumptions for x in found])
        if not assumptions:
            return [background.input for background in found if background.input]
        types = [x.type for x in operands]
        otherwise, _ = trace(lambda *xs: replay(dense, xs), types)
        unchanged, _ = trace(lambda *xs: [xs[operands.index(x.input)] for x in found if x.input], types)
        holds = self._literal(True, np.dtype(np.bool_))
        for assumption in _in_order(assumptions, self._graph):
            holds = self._apply(Map("and"), holds, self._test(assumption))
        results = tuple(Value(*output.type) for output in dense.outputs)
        self._editor.add(
            Node(Cond(unchanged, otherwise), (holds, *operands), results, self._beside.origin), self._beside
        )
        return results

    def _background_graph(self, outputs: Sequence[Value]) -> Graph:
        """The maps and views that lead to the outputs, with sources that add nothing."""
        needed, nodes = dict.fromkeys(outputs), []
        for node in reversed(self._graph.nodes):
            if not node.outputs or (result := node.outputs[0]) not in needed:
                continue
            sources = self._backgrounds.get(result, _UNKNOWN).sources
            is_in_group = sources and sources.issubset(self._sources)
            if node in self._sources:
                node = Node(Reshape(result.shape), node.inputs[:1], node.outputs, node.origin)
            elif not (result.shape and (is_in_group or isinstance(node.primitive, (*_ELEMENTWISE, Window, Reshape)))):
                continue
            nodes.append(node)
            del needed[result]
            needed |= dict.fromkeys(node.inputs)
        return Graph(tuple(needed), tuple(reversed(nodes)), tuple(outputs))

    def _test(self, assumption: _Assumption) -> Value:
        sides = [self._scalar(assumption.value), self._apply(assumption.literal)]
        if is_float(dtype := assumption.literal.dtype):
            sides = [self._apply(Bitcast(np.dtype(f"i{dtype.itemsize}")), x) for x in sides]
        return self._apply(Map("eq"), *sides)

    def _shape_of_rows(self, value: Value) -> Shape:
        return (self._picked.size, *value.shape[1:])

    def _joined(self, vectors: Sequence[Value]) -> Value:
        if len(vectors) == 1:
            return vectors[0]
        ends = np.cumsum([x.size for x in vectors]).tolist()
        regions = tuple(Region.dense(x.shape, [end - x.size]) for x, end in zip(vectors, ends, strict=True))
        return self._apply(Assemble((ends[-1],), regions, len(regions)), *vectors)

    def _literal(self, number: Any, dtype: DType) -> Value:
        return self._apply(Literal.of(number, dtype))

    def _filled(self, shape: Shape, scalar: Value) -> Value:
        return self._apply(Window(shape, (), ()), scalar)

    def _apply(self, primitive: Primitive, *inputs: Value) -> Value:
        return self._editor.apply(primitive, *inputs, beside=self._beside)


def _in_order(assumptions: Iterable[_Assumption], graph: Graph) -> list[_Assumption]:
    """Sorted by where their values are made, so that the program does not depend on the order of a set."""
    places = {value: place for place, node in enumerate(graph.nodes) for value in node.outputs}
    return sorted(assumptions, key=lambda x: (places[x.value], x.literal.bits))
