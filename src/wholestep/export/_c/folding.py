"""Doing once, at export, the work that depends on the weights alone."""

from collections.abc import Sequence

import numpy as np

from wholestep._graph.contraction import Conv
from wholestep._graph.core import Graph, Host, Node, Value, evaluate
from wholestep._graph.movement import Reshape, Transpose


def fold(graph: Graph, weights: Sequence[Host]) -> tuple[Graph, list[Host]]:
    """A graph of the same function, and the weights that are its first inputs.

    A weight that the function transposes is stored transposed, and a convolution's filter is stored with its output
    channels last. Those are the layouts in which the kernels load vectors, so they need not pack a copy on each call.
    Only moves are folded, so that the arithmetic stays the compiled code's own, bit for bit.
    """
    known: dict[Value, Host] = dict(zip(graph.inputs, weights, strict=False))
    nodes = []
    for node in graph.nodes:
        if isinstance(node.primitive, Reshape | Transpose) and node.inputs[0] in known:
            (known[node.outputs[0]],) = evaluate(node.primitive, [known[node.inputs[0]]])
            continue
        if isinstance(node.primitive, Conv) and node.primitive.role == "output" and node.inputs[1] in known:
            x, weight = node.inputs
            order = (*range(2, weight.ndim), 1, 0)
            data = known[weight].transpose(order)
            stored, restored = Value(data.shape, data.dtype), Value(*weight.type)
            known[stored] = data
            nodes.append(Node(Transpose(tuple(np.argsort(order).tolist())), (stored,), (restored,), node.origin))
            node = Node(node.primitive, (x, restored), node.outputs, node.origin)
        nodes.append(node)
    used = {*graph.outputs, *(x for node in nodes for x in node.inputs)}
    kept = [value for value in known if value in used]
    return Graph((*kept, *graph.inputs[len(weights) :]), tuple(nodes), graph.outputs), [known[x] for x in kept]
