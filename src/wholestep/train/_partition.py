"""Turning the graph of a step on a whole batch into one rank's part of it.

Every sum over the examples becomes a sum over the rank's share and an all-reduce, whether it is a gradient, a loss's
denominator, batch norm's statistics or a counter. So the ranks compute what the graph does, whatever it does.
"""

import collections
import dataclasses
import math
from collections.abc import Callable, Sequence

import numpy as np

from wholestep._graph import build
from wholestep._graph.call import Call
from wholestep._graph.collective import AllReduce
from wholestep._graph.contraction import Conv
from wholestep._graph.control import Cond, Scan
from wholestep._graph.core import (
    Graph,
    Host,
    Node,
    Primitive,
    Shape,
    Value,
    Values,
    bind,
    live_nodes,
    replay,
    tape,
    trace,
)
from wholestep._graph.indexing import Gather, Scatter
from wholestep._graph.movement import Broadcast, Concat, Pad, Reshape, Slice, slice_along
from wholestep._graph.scalar import BOOL, is_float
from wholestep.train._aligned import Aligned, with_alignments
from wholestep.train._splits import PARTIAL, Layout, Layouts, Plan, Split, needs_all_reduce, plan_node, stacked


class _Forms:
    """A value of the whole graph on one rank: the layout in which it is computed, and each in which it is at hand."""

    def __init__(self, layout: Layout, shape: Shape, part: Value) -> None:
        self.layout, self.shape, self.made = layout, shape, {layout: part}


@dataclasses.dataclass(frozen=True)
class Share:
    """One rank's examples of a batch. There are at least as many examples as ranks."""

    examples: int
    rank: int
    ranks: int
    total: Callable[[Host], Host]  # the elementwise sum over the ranks

    @property
    def start(self) -> int:
        return self.rank * (self.examples // self.ranks) + min(self.rank, self.examples % self.ranks)

    @property
    def rows(self) -> int:
        return self.examples // self.ranks + (self.rank < self.examples % self.ranks)

    def run(self, graph: Graph, inputs: Values, layouts: Layouts) -> Values:
        """Record this rank's part of a graph. The inputs and results are whole, and `layouts` says which to cut."""

        def part(*whole: Value) -> Values:
            shares = [self._converted(x, x.shape, None, layout) for x, layout in zip(whole, layouts, strict=True)]
            return self._apply(with_alignments(graph), shares, layouts, [None] * len(graph.outputs), nested=False)

        return _replay_in_rounds(trace(part, [x.type for x in inputs])[0], inputs)

    def _apply(self, graph: Graph, inputs: Values, given: Layouts, wanted: Layouts, *, nested: bool) -> Values:
        arguments = [
            _Forms(layout, x.shape, local) for x, layout, local in zip(graph.inputs, given, inputs, strict=True)
        ]
        return list(map(self._form, self._walk(graph, arguments, nested=nested), wanted))

    def _walk(self, graph: Graph, arguments: Sequence[_Forms], *, nested: bool) -> list[_Forms]:
        values = dict(zip(graph.inputs, arguments, strict=True))
        outer = tape.origin
        try:
            for node in graph.nodes:
                tape.origin, operands = node.origin, [values[x] for x in node.inputs]
                given = [operand.layout for operand in operands]
                plan = plan_node(node, given, self.examples, nested=nested)
                if isinstance(node.primitive, Call) and any(map(needs_all_reduce, given, plan.inputs)):
                    results = self._walk(node.primitive.body, operands, nested=nested)
                else:
                    parts = self._bind(node, plan, list(map(self._form, operands, plan.inputs)))
                    results = list(map(_Forms, plan.outputs, [y.shape for y in node.outputs], parts))
                values.update(zip(node.outputs, results, strict=True))
        finally:
            tape.origin = outer
        return [values[y] for y in graph.outputs]

    def _form(self, value: _Forms, layout: Layout) -> Value:
        if layout not in value.made:
            own = value.layout
            source = own if own is None or layout is PARTIAL else PARTIAL if layout is None else None
            value.made[layout] = self._converted(self._form(value, source), value.shape, source, layout)
        return value.made[layout]

    def _bind(self, node: Node, plan: Plan, inputs: Values) -> Values:
        primitive, split = node.primitive, next(iter(plan.inputs), None)
        if isinstance(primitive, Aligned):
            plain, first = (Scatter(primitive.mode), 2) if isinstance(primitive, Scatter) else (Gather(), 1)
            inputs = list(inputs)
            for indexed, axis in primitive.pairs:
                if isinstance(split, Split) and split.axis == indexed:
                    inputs[first + indexed] = build.iota(inputs[first].shape, axis)
            return bind(plain, inputs)
        if not (isinstance(primitive, Slice) and isinstance(split, Split) and plan.outputs[0] is PARTIAL):
            return bind(self._localised(node, plan), inputs)
        outer, example, inner = np.unravel_index(
            primitive.starts[split.axis], (node.inputs[0].shape[split.axis], self.examples, split.inner)
        )
        is_own, starts = self.start <= example < self.start + self.rows, list(primitive.starts)
        starts[split.axis] = int((outer * self.rows + example - self.start) * split.inner + inner) if is_own else 0
        return [_only_if(bool(is_own), dataclasses.replace(primitive, starts=tuple(starts))(*inputs))]

    def _converted(self, x: Value, shape: Shape, old: Layout, new: Layout) -> Value:
        """One step between layouts, for a value whose whole has `shape`."""
        if old == new:
            return x
        if old is PARTIAL:
            return self._all_reduced(x)
        if isinstance(split := old or new, Split):
            axis = split.axis + 1
            whole = (*shape[: split.axis], shape[split.axis] // (self.examples * split.inner), self.examples)
            whole += (split.inner * math.prod(shape[axis:]),)
            own = (*whole[:axis], self.rows, whole[-1])
            starts, steps = (*[0] * axis, self.start, 0), (1,) * len(whole)
            if old is None:
                return build.reshape(Slice(starts, steps, own)(build.reshape(x, whole)), self._local(shape, split))
            return build.reshape(Pad(starts, steps, whole)(build.reshape(x, own)), shape)
        return _only_if(self.rank == 0, x)

    def _all_reduced(self, x: Value) -> Value:
        """MPI cannot add halves or booleans, so whatever is narrower than 32 bits travels in 32."""
        wide = x.dtype if x.dtype.itemsize >= 4 else np.dtype(np.float32 if is_float(x.dtype) else np.int32)
        return build.cast(AllReduce(self.total)(build.cast(x, wide)), x.dtype) if x.size else x

    def _local(self, sizes: Sequence[int], layout: Layout) -> Shape:
        """A shape, or the start of a slice, in terms of this rank's share."""
        axis = layout.axis if isinstance(layout, Split) else None
        return tuple(size // self.examples * self.rows if at == axis else size for at, size in enumerate(sizes))

    def _localised(self, node: Node, plan: Plan) -> Primitive:
        primitive = node.primitive
        if not any(plan.inputs) and not any(plan.outputs):
            return primitive
        match primitive:
            case Broadcast(shape) | Reshape(shape):
                return type(primitive)(self._local(shape, plan.outputs[0]))
            case Slice(starts, steps, shape) | Pad(starts, steps, shape):
                return type(primitive)(self._local(starts, plan.outputs[0]), steps, self._local(shape, plan.outputs[0]))
            case Conv():
                return dataclasses.replace(primitive, input_shape=self._local(primitive.input_shape, plan.inputs[0]))
            case Scan(constants=constants, carries=carries):
                given = [*plan.inputs[: constants + carries], *stacked(plan.inputs[constants + carries :], -1)]
                wanted = [*plan.outputs[:carries], *stacked(plan.outputs[carries:], -1)]
            case Cond():
                given, wanted = list(plan.inputs[1:]), list(plan.outputs)
            case Call():
                given, wanted = list(plan.inputs), list(plan.outputs)
            case _:
                return primitive
        return primitive.map_graphs(lambda body: self._body(body, given, wanted))

    def _body(self, body: Graph, given: Layouts, wanted: Layouts) -> Graph:
        types = [x.type._replace(shape=self._local(x.shape, own)) for x, own in zip(body.inputs, given, strict=True)]
        return trace(lambda *inputs: self._apply(body, inputs, given, wanted, nested=True), types)[0]


def _only_if(condition: bool, x: Value) -> Value:
    """x or zeros. Either way it depends on x, so that every rank has the same all-reduces in the same order."""
    return build.apply("select", build.full(x.shape, condition, BOOL), x, 0)


def _replay_in_rounds(graph: Graph, inputs: Values) -> Values:
    """Replay a graph with each all-reduce as late as it can be, and those that then coincide as one for each dtype."""
    later: dict[Value, int] = collections.defaultdict(int)  # the all-reduces that must follow a value, one by one
    rounds: dict[int, list[Node]] = collections.defaultdict(list)
    for node in reversed(graph.nodes):
        count = max((later[y] for y in node.outputs), default=0)
        if isinstance(node.primitive, AllReduce):
            rounds[count].insert(0, node)
            count += 1
        for x in node.inputs:
            later[x] = max(later[x], count)

    values = dict(zip(graph.inputs, inputs, strict=True))
    left = dict.fromkeys(node for node in graph.nodes if not isinstance(node.primitive, AllReduce))

    def compute(wanted: Values, *, effects: bool = False) -> Values:
        nodes = live_nodes(list(left), wanted, effects=effects)
        for node in nodes:
            del left[node]
        made = [y for node in nodes for y in node.outputs]
        values.update(
            zip(made, replay(Graph(tuple(values), tuple(nodes), tuple(made)), [*values.values()]), strict=True)
        )
        return [values[x] for x in wanted]

    for _, nodes in sorted(rounds.items(), reverse=True):
        for dtype in dict.fromkeys(node.inputs[0].dtype for node in nodes):
            alike = [node for node in nodes if node.inputs[0].dtype == dtype]
            terms = [build.reshape(x, (x.size,)) for x in compute([node.inputs[0] for node in alike])]
            totals, start = alike[0].primitive(Concat(0)(*terms)), 0
            for (y,) in (node.outputs for node in alike):
                values[y] = build.reshape(slice_along(totals, 0, start, y.size), y.shape)
                start += y.size
    return compute(graph.outputs, effects=True)
