"""Finding the convolutions that take their output's gradient from max pooling.

Where the pooling windows do not overlap, that gradient is zero in all but one place of each window. The pass notes this
on the convolution, and a target may then leave out the other products (`rewrites/winners.py`).
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import NamedTuple

from wholestep._graph.contraction import Conv
from wholestep._graph.core import Graph, Node, Primitive, Shape, Type, Value, Values
from wholestep._graph.movement import Broadcast, Pad, Reshape
from wholestep._graph.scalar import Iota, Literal, Map


@dataclasses.dataclass(frozen=True)
class PooledConv(Primitive):
    """A gradient role of `conv`, with a third input, `winners`, which is [batch, channels, cells, 1, cells, 1, ...].

    The output's gradient is cut into cells of the shape `window`. In each it is zero, except at the row-major place
    that `winners` names. It is also zero past the last cell.
    """

    conv: Conv
    window: Shape

    def infer(self, a: Value, b: Value, winners: Value) -> Type:
        return self.conv.infer(a, b)

    def expand(self, *inputs: Value) -> Values:
        return [self.conv(*inputs[:2])]


class _Sparsity(NamedTuple):
    winners: Value
    window: Shape


def mark_pooled_gradients(graph: Graph) -> Graph:
    producers = {y: node for node in graph.nodes for y in node.outputs}
    sparse: dict[Value, _Sparsity] = {}
    nodes = []
    for node in graph.nodes:
        primitive, inputs = node.primitive.map_graphs(mark_pooled_gradients), node.inputs
        if isinstance(primitive, Conv):
            gradient = {"input": inputs[0], "weight": inputs[1]}.get(primitive.role)
            if gradient in sparse and gradient.ndim == 2 + len(sparse[gradient].window):
                primitive, inputs = PooledConv(primitive, sparse[gradient].window), (*inputs, sparse[gradient].winners)
        elif found := _unpooled(node, producers) or (sparse and _passed_on(node, sparse, producers)):
            sparse[node.outputs[0]] = found
        nodes.append(node if primitive is node.primitive else Node(primitive, inputs, node.outputs, node.origin))
    return Graph(graph.inputs, tuple(nodes), graph.outputs)


def _unpooled(node: Node, producers: Mapping[Value, Node]) -> _Sparsity | None:
    """Match `where(places == winners, x, 0)` on [batch, channels, cells, window, cells, window, ...]."""
    if not _is_map(node, "select") or not _is_zero(node.inputs[2], producers):
        return None
    test, shape = producers.get(node.inputs[0]), node.outputs[0].shape
    if test is None or not _is_map(test, "eq") or len(shape) < 4 or len(shape) % 2:
        return None
    places, winners = (_operand(x, Broadcast, producers) for x in test.inputs)
    count, window = producers.get(_operand(places, Reshape, producers)), shape[3::2]
    matches = (
        count is not None
        and isinstance(count.primitive, Iota)
        and places.dtype == "int32"
        and places.shape[3::2] == window
        and places.size == math.prod(window)
        and winners.shape == (*shape[:2], *(size for cells in shape[2::2] for size in (cells, 1)))
    )
    return _Sparsity(winners, window) if matches else None


def _passed_on(node: Node, sparse: Mapping[Value, _Sparsity], producers: Mapping[Value, Node]) -> _Sparsity | None:
    """The zeros that a node keeps, as the derivative of an activation function does."""
    found = next((sparse[x] for x in node.inputs if x in sparse), None)
    if found is None:
        return None
    match node.primitive:
        case Reshape(shape):
            cells = found.winners.shape
            whole = (*cells[:2], *(count * size for count, size in zip(cells[2::2], found.window, strict=True)))
            return found if shape == whole and node.inputs[0].ndim == len(cells) else None
        case Pad(starts, steps, shape):
            is_at_end = not any(starts) and set(steps) == {1} and shape[:2] == node.inputs[0].shape[:2]
            return found if is_at_end and len(shape) == 2 + len(found.window) else None
        case Map("mul"):
            return found
        case Map("select" | "add" | "sub" | "neg" as name):
            terms = node.inputs[name == "select" :]
            return found if all(sparse.get(x) == found or _is_zero(x, producers) for x in terms) else None
    return None


def _is_map(node: Node, name: str) -> bool:
    return isinstance(node.primitive, Map) and node.primitive.op == name


def _is_zero(x: Value, producers: Mapping[Value, Node]) -> bool:
    node = producers.get(_operand(_operand(x, Broadcast, producers), Reshape, producers))
    return node is not None and node.primitive == Literal.of(0, x.dtype)


def _operand(x: Value, kind: type[Primitive], producers: Mapping[Value, Node]) -> Value:
    """What x is made from, if a primitive of this kind makes it, and otherwise x itself."""
    node = producers.get(x)
    return node.inputs[0] if node and isinstance(node.primitive, kind) else x
