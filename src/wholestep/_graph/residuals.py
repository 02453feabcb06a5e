"""Cutting the reverse derivative of a graph in two, for loops and branches, whose halves run at different times."""

import collections
import dataclasses

from wholestep._graph import derivatives
from wholestep._graph.core import Flags, Graph, Node, Tangents, Value, Values, live_nodes, replay, trace
from wholestep._graph.kinds import place
from wholestep._graph.movement import Broadcast, Reshape, Slice, Transpose
from wholestep._graph.scalar import Iota, Literal

# These are free once compiled, so the backward half repeats them. Saving their results would only take memory.
REPEATED = (Literal, Iota, Broadcast, Reshape, Transpose, Slice)
# Slices that hold at most this share of an array between them are saved, so that the array need not be.
_MAX_SAVED_SHARE = 1 / 8


@dataclasses.dataclass(frozen=True)
class SplitDerivative:
    """The forward and backward halves of a graph's reverse derivative.

    `forward` takes (*captured, *inputs) to the outputs, where `captured` is what custom rules took from outside. The
    `residuals` are the values inside it that the backward half needs. `_views` makes the leading inputs of
    `_transposed` from them, and `_found` marks the inputs whose cotangent is not zero.
    """

    forward: Graph
    captured: Values
    residuals: Values
    _views: Graph
    _transposed: Graph
    _found: Flags

    def computing(self, inputs: Values, outputs: Values) -> Graph:
        """The part of the forward half that computes some of its values."""
        return Graph(tuple(inputs), tuple(live_nodes(self.forward.nodes, outputs)), tuple(outputs))

    def backward(self, residuals: Values, cotangents: Values) -> Tangents:
        """A cotangent for each input, given one for each useful output."""
        return place(replay(self._transposed, [*replay(self._views, residuals), *cotangents]), self._found)


def split(graph: Graph, active: Flags, useful: Flags) -> SplitDerivative:
    transposed: list[Graph] = []
    found: list[bool] = []

    def forward(*inputs: Value) -> Values:
        outputs, pullback = derivatives.vjp(lambda *arguments: replay(graph, arguments), inputs, active, useful)

        def backward(*cotangents: Value) -> Values:
            results = pullback(place(cotangents, useful))
            found.extend(result is not None for result in results)
            return [result for result in results if result is not None]

        # What the pullback takes from outside is exactly what must be saved for it.
        traced, needed = trace(backward, [y.type for y, flag in zip(outputs, useful, strict=True) if flag])
        transposed.append(traced)
        return [*outputs, *needed]

    joint, captured = trace(forward, [x.type for x in graph.inputs])
    outputs, needed = joint.outputs[: len(useful)], joint.outputs[len(useful) :]
    views = live_nodes([node for node in joint.nodes if isinstance(node.primitive, REPEATED)], needed)
    views = live_nodes(_without_narrow_slices(views), needed)
    repeated = {node.outputs[0] for node in views}
    sources = (*needed, *(x for node in views for x in node.inputs))
    residuals = tuple(dict.fromkeys(x for x in sources if x not in repeated))
    first = Graph(joint.inputs, joint.nodes, outputs)
    return SplitDerivative(first, captured, residuals, Graph(residuals, tuple(views), needed), transposed[0], found)


def _without_narrow_slices(views: list[Node]) -> list[Node]:
    sliced: collections.Counter[Value] = collections.Counter()
    for node in views:
        if isinstance(node.primitive, Slice):
            sliced[node.inputs[0]] += node.outputs[0].size
    narrow = {array for array, size in sliced.items() if size <= _MAX_SAVED_SHARE * array.size}
    return [node for node in views if not (isinstance(node.primitive, Slice) and node.inputs[0] in narrow)]
