"""Finding the convolutions of a backward pass whose results are compared, as in the sign of an image's gradient.

A comparison tells 0 from a rounding error, so the pass gives those convolutions `exact_zeros`. Most gradients of images
are only summed into the gradients of weights, and a target may compute them in a quicker way (`rewrites/winograd.py`).
"""

import dataclasses
from collections.abc import Collection

from wholestep._graph.contraction import Conv, Dot
from wholestep._graph.control import Loop
from wholestep._graph.core import Flags, Graph, Node, Primitive, Value, all_nodes
from wholestep._graph.indexing import Scatter
from wholestep._graph.kinds import pick
from wholestep._graph.reduction import Reduce
from wholestep._graph.scalar import BOOL, SCALAR_OPS, Bitcast, Cast, Map, is_float


def mark_compared_gradients(graph: Graph) -> Graph:
    if not any(_lacks_exact_zeros(node.primitive) for node in all_nodes(graph)):
        return graph
    return _marked(graph, [False] * len(graph.outputs))[0]


def _marked(graph: Graph, compared_outputs: Flags) -> tuple[Graph, list[bool]]:
    """The graph with its convolutions marked, and which of its inputs reach a comparison."""
    compared = set(pick(graph.outputs, compared_outputs))
    nodes = []
    for node in reversed(graph.nodes):
        primitive = node.primitive
        if primitive.graphs:
            primitive, reaching = _marked_inside(node, [y in compared for y in node.outputs])
            compared.update(reaching)
        elif _jumps_at_zero(primitive):
            compared.update(node.inputs)
        elif not compared.isdisjoint(node.outputs) and not _may_sum_over_images(primitive):
            compared.update(node.inputs)
            if isinstance(primitive, Conv):
                primitive = dataclasses.replace(primitive, exact_zeros=True)
        nodes.append(node if primitive is node.primitive else Node(primitive, node.inputs, node.outputs, node.origin))
    return Graph(graph.inputs, tuple(reversed(nodes)), graph.outputs), [x in compared for x in graph.inputs]


def _marked_inside(node: Node, compared_outputs: list[bool]) -> tuple[Primitive, Collection[Value]]:
    """The primitive with its nested graphs marked, and the node's inputs that reach a comparison."""
    reaching: set[Value] = set()

    def mark(body: Graph) -> Graph:
        marked, compared_inputs = _marked(body, compared_outputs)
        if isinstance(loop := node.primitive, Loop):
            # What one iteration compares may be a carry that the iteration before it computed.
            pairs = zip(compared_outputs, loop.parts(compared_inputs)[1], strict=False)
            carries = [at_end or in_body for at_end, in_body in pairs]
            if carries != compared_outputs[: loop.carries]:
                compared_outputs[: loop.carries] = carries
                return mark(body)
            reaching.update(pick(loop.parts(node.inputs)[1], carries))  # There may be no iteration.
        # A branch does not take the predicate, which is the node's first input.
        reaching.update(pick(node.inputs[len(node.inputs) - len(body.inputs) :], compared_inputs))
        return marked

    return node.primitive.map_graphs(mark), reaching


def _lacks_exact_zeros(primitive: Primitive) -> bool:
    return isinstance(primitive, Conv) and primitive.role != "weight" and not primitive.exact_zeros


def _jumps_at_zero(primitive: Primitive) -> bool:
    match primitive:
        case Map(op):
            return SCALAR_OPS[op].compares or op in ("floor", "copysign", "atan2")
        case Cast(dtype):
            return dtype == BOOL
        case Bitcast(dtype):
            return not is_float(dtype)
    return False


def _may_sum_over_images(primitive: Primitive) -> bool:
    """Whether its result may be the gradient of a weight, which optimisers compare when they clip it or check it."""
    return isinstance(primitive, Reduce | Dot | Scatter) or (isinstance(primitive, Conv) and primitive.role == "weight")
