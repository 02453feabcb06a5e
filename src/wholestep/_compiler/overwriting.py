"""Which values a node can overwrite with its results, and what must be read from them first."""

import collections
from collections.abc import Collection
from typing import NamedTuple

from wholestep._compiler.primitives import Verify, Window
from wholestep._graph.control import Cond, Loop
from wholestep._graph.core import Graph, Node, Value
from wholestep._graph.indexing import Gather, Scatter
from wholestep._graph.movement import Reshape
from wholestep._graph.reduction import Cumulate

_OVERWRITING = (Scatter, Cumulate, Loop, Cond)


class Ancestor(NamedTuple):
    """The input of a graph that one of its outputs is a later version of."""

    position: int
    is_updated: bool  # It is false if the output only passes the input on.


def overwritten_inputs(node: Node) -> dict[int, int]:
    """For each result that starts as a copy of an input, the position of that input."""
    match primitive := node.primitive:
        case Scatter() | Cumulate():
            return {0: 0}
        case Loop():
            return {carry: primitive.constants + carry for carry in range(primitive.carries)}
        case Cond():
            # A result prefers an operand that a branch updates. Otherwise it prefers the one that the false branch
            # returns, because `cond(p, update, keep)` is the usual way to write a conditional update.
            found = [pair for branch in (primitive.if_false, primitive.if_true) for pair in ancestors(branch).items()]
            chosen: dict[int, int] = {}
            for result, ancestor in sorted(found, key=lambda pair: not pair[1].is_updated):
                operand = ancestor.position + 1
                if node.outputs[result].size > 1 and result not in chosen and operand not in chosen.values():
                    chosen[result] = operand
            return chosen
    return {}


def ancestors(graph: Graph) -> dict[int, Ancestor]:
    """The outputs, by position, that come from an input of their own type through updates and rearrangements alone."""
    found = {x: Ancestor(position, False) for position, x in enumerate(graph.inputs)}
    for node in graph.nodes:
        if _rearranges(node) and node.inputs[0] in found:
            found[node.outputs[0]] = found[node.inputs[0]]
        for result, operand in overwritten_inputs(node).items():
            if ancestor := found.get(node.inputs[operand]):
                found[node.outputs[result]] = ancestor._replace(is_updated=True)
    return {
        position: found[y]
        for position, y in enumerate(graph.outputs)
        if y in found and graph.inputs[found[y].position].type == y.type
    }


def early_reads(graph: Graph, stored: Collection[Value]) -> set[Value]:
    """The small parts of an array that are needed after a node could overwrite it, such as `b[i - 1]` for `b[i]`.

    Inlined, such a part would be read too late, and the node would have to copy the whole array. So it is stored.
    """

    def is_inlined(node: Node) -> bool:
        return len(node.outputs) == 1 and node.outputs[0] not in stored

    if not any(isinstance(node.primitive, _OVERWRITING) for node in graph.nodes):
        return set()
    producers = {value: node for node in graph.nodes for value in node.outputs}
    consumers: dict[Value, list[Node]] = collections.defaultdict(list)
    # The position of the last node whose kernel computes each inlined value. The outputs are written after them all.
    needed_until = dict.fromkeys(graph.outputs, len(graph.nodes))
    overwritten: dict[Value, int] = {}
    for position, node in reversed(list(enumerate(graph.nodes))):
        until = needed_until.get(node.outputs[0], position) if is_inlined(node) else position
        for x in node.inputs:
            if needed_until.get(x, -1) < until:
                needed_until[x] = until
            consumers[x].append(node)
        for operand in overwritten_inputs(node).values() if isinstance(node.primitive, _OVERWRITING) else ():
            x = node.inputs[operand]
            while x not in stored and x in producers and _rearranges(producers[x]):
                x = producers[x].inputs[0]
            if x in stored or x not in producers:
                overwritten.setdefault(x, position)

    def is_only_narrowed(value: Value) -> bool:
        return value not in graph.outputs and all(_selects(node, value) for node in consumers[value])

    reads: set[Value] = set()
    for array, position in overwritten.items():
        frontier, seen = [array], set()
        while frontier:
            for node in filter(is_inlined, consumers[frontier.pop()]):
                (value,) = node.outputs
                if value in seen or needed_until.get(value, -1) < position:
                    continue
                seen.add(value)
                is_small = 0 < 2 * value.size <= array.size and not isinstance(node.primitive, Verify)
                if is_small and not is_only_narrowed(value):
                    reads.add(value)
                else:
                    frontier.append(value)
    return reads


def _rearranges(node: Node) -> bool:
    return isinstance(node.primitive, Window | Reshape) and node.outputs[0].size == node.inputs[0].size


def _selects(node: Node, value: Value) -> bool:
    """Whether a node only picks some or all of the elements of `value`."""
    picks = isinstance(node.primitive, Window | Reshape | Gather) and node.inputs[0] is value
    return picks and node.outputs[0].size <= value.size
