"""Storing each weight in the layout that its kernel reads, so that no call has to pack a copy.

Only moves are done at export. The arithmetic stays the compiled code's own.
"""

from collections.abc import Sequence

import numpy as np

from wholestep._graph.contraction import Conv, Dot
from wholestep._graph.core import Graph, Host, Node, Shape, Value, evaluate
from wholestep._graph.movement import Reshape, Transpose

# A product of one row with a matrix keeps the sums of this many columns in registers while it runs down the matrix.
_PANEL_COLUMNS = 32


def fold(graph: Graph, weights: Sequence[Host]) -> tuple[Graph, list[Host]]:
    """A graph of the same function, and the weights that are its first inputs."""
    known: dict[Value, Host] = dict(zip(graph.inputs, weights, strict=False))
    nodes = []
    for node in graph.nodes:
        if isinstance(node.primitive, Reshape | Transpose) and node.inputs[0] in known:
            (known[node.outputs[0]],) = evaluate(node.primitive, [known[node.inputs[0]]])
            continue
        if (layout := _layout(node)) and node.inputs[1] in known:
            (x, weight), (shape, order) = node.inputs, layout
            data = known[weight].reshape(shape).transpose(order)
            stored, split, whole = (Value(shape, weight.dtype) for shape in (data.shape, shape, weight.shape))
            known[stored] = data
            nodes.append(Node(Transpose(tuple(np.argsort(order).tolist())), (stored,), (split,), node.origin))
            nodes.append(Node(Reshape(weight.shape), (split,), (whole,), node.origin))
            node = Node(node.primitive, (x, whole), node.outputs, node.origin)
        nodes.append(node)
    used = {*graph.outputs, *(x for node in nodes for x in node.inputs)}
    kept = [value for value in known if value in used]
    return Graph((*kept, *graph.inputs[len(weights) :]), tuple(nodes), graph.outputs), [known[x] for x in kept]


def _layout(node: Node) -> tuple[Shape, tuple[int, ...]] | None:
    """How to store a node's second input: a shape to split it into, and the order of those axes in memory."""
    match node.primitive, [x.shape for x in node.inputs]:
        case Conv(role="output"), [_, shape]:  # vectors run along the output channels
            return shape, (*range(2, len(shape)), 1, 0)
        case Dot(), [(1, _), (rows, columns)] if columns % _PANEL_COLUMNS == 0:  # it is then read as one stream
            return (rows, columns // _PANEL_COLUMNS, _PANEL_COLUMNS), (1, 0, 2)
        case Dot(), [(1, _), (rows, columns)] if rows > columns:  # vectors run along the sum, which is longer
            return (rows, columns), (1, 0)
    return None
