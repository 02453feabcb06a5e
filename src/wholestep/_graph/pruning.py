"""Removing what no output needs, inside loops and branches too: there, one node computes many gradients."""

import dataclasses

from wholestep._graph.control import Cond, Loop
from wholestep._graph.core import Flags, Graph, Node, Value
from wholestep._graph.kinds import pick
from wholestep._graph.remat import Remat
from wholestep._graph.while_loop import While


def prune(graph: Graph) -> Graph:
    """A graph with the same inputs and outputs."""
    return _keep(graph, [True] * len(graph.outputs))[0]


def _keep(graph: Graph, wanted: Flags) -> tuple[Graph, list[bool]]:
    """The graph with only some outputs, and which of its inputs they need."""
    outputs = pick(graph.outputs, wanted)
    needed: set[Value] = set(outputs)
    nodes = []
    for node in reversed(graph.nodes):
        if needed.isdisjoint(node.outputs) and not node.primitive.has_effects:
            continue
        if isinstance(node.primitive, Loop):
            node = _loop(node, node.primitive, [y in needed for y in node.outputs])
        elif isinstance(node.primitive, Cond):
            node = _cond(node, node.primitive, [y in needed for y in node.outputs])
        elif isinstance(node.primitive, Remat):
            node = _remat(node, node.primitive, [y in needed for y in node.outputs])
        elif node.primitive.graphs:  # a call whose rules or rewrites expect all of its inputs and results
            node = Node(node.primitive.map_graphs(prune), node.inputs, node.outputs, node.origin)
        needed.update(node.inputs)
        nodes.append(node)
    return Graph(graph.inputs, tuple(reversed(nodes)), tuple(outputs)), [x in needed for x in graph.inputs]


def _loop(node: Node, loop: Loop, wanted: list[bool]) -> Node:
    carries = slice(loop.constants, loop.constants + loop.carries)
    if isinstance(loop, While):
        wanted[0] = True  # The loop itself reads its condition.
    # A carry stays if it is wanted at the end, or if the body needs it for something that stays.
    while True:
        body, used = _keep(loop.body, wanted)
        used[carries] = [a or b for a, b in zip(used[carries], wanted, strict=False)]
        if used[carries] == wanted[: loop.carries]:
            break
        wanted[: loop.carries] = used[carries]
    smaller = dataclasses.replace(
        loop, body=_taking(body, used), constants=sum(used[: loop.constants]), carries=sum(used[carries])
    )
    return Node(smaller, tuple(pick(node.inputs, used)), tuple(pick(node.outputs, wanted)), node.origin)


def _cond(node: Node, cond: Cond, wanted: Flags) -> Node:
    (if_true, by_true), (if_false, by_false) = _keep(cond.if_true, wanted), _keep(cond.if_false, wanted)
    used = [a or b for a, b in zip(by_true, by_false, strict=True)]
    smaller = Cond(_taking(if_true, used), _taking(if_false, used))
    return Node(smaller, tuple(pick(node.inputs, [True, *used])), tuple(pick(node.outputs, wanted)), node.origin)


def _remat(node: Node, remat: Remat, wanted: Flags) -> Node:
    body, used = _keep(remat.body, wanted)
    smaller = dataclasses.replace(remat, body=_taking(body, used))
    return Node(smaller, tuple(pick(node.inputs, used)), tuple(pick(node.outputs, wanted)), node.origin)


def _taking(graph: Graph, used: Flags) -> Graph:
    return Graph(tuple(pick(graph.inputs, used)), graph.nodes, graph.outputs)
