"""Removing the checks inside loops that cannot fail, by finding the range of each integer.

A loop with no check may write a donated input directly, where one with a check must work on a copy.
"""

import itertools
from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from wholestep._compiler.primitives import Assemble, Verify, Window
from wholestep._graph.control import Cond, Loop, Scan
from wholestep._graph.core import DType, Graph, Node, Value, live_nodes
from wholestep._graph.indexing import Gather
from wholestep._graph.movement import Reshape
from wholestep._graph.scalar import Cast, Iota, Literal, Map

# A `select` is studied together with the maps up to this many steps before it, which is enough for `%` and `clip`.
_MAX_SELECT_DEPTH = 3


class _Range(NamedTuple):
    """Every element lies in `low` to `high`, both included. A boolean is 0 or 1."""

    low: int
    high: int


_Ranges = Sequence[_Range | None]  # None stands for a value of which nothing is known, and for every float.


def remove_needless_checks(graph: Graph) -> Graph:
    if not any(node.primitive.graphs for node in graph.nodes):
        return graph
    return _without_checks(graph, [None] * len(graph.inputs), in_loop=False)


def _without_checks(graph: Graph, inputs: _Ranges, in_loop: bool) -> Graph:
    ranges = {x: _fitted(given, x.dtype) for x, given in zip(graph.inputs, inputs, strict=True)}
    producers = {value: node for node in graph.nodes for value in node.outputs}
    nodes = []
    for node in graph.nodes:
        primitive, operands = node.primitive, [ranges[x] for x in node.inputs]
        if isinstance(primitive, Verify) and in_loop and (index := operands[0]):
            if primitive.check.low <= index.low and index.high < primitive.check.high:
                node = Node(Reshape(node.inputs[0].shape), node.inputs[:1], node.outputs, node.origin)
        elif isinstance(primitive, Loop | Cond):
            node = Node(_nested(primitive, operands, in_loop), node.inputs, node.outputs, node.origin)
        found = _select_range(node, ranges, producers) if primitive == Map("select") else _result_range(node, ranges)
        ranges.update((y, _fitted(found, y.dtype)) for y in node.outputs)
        nodes.append(node)
    return Graph(graph.inputs, tuple(live_nodes(nodes, graph.outputs)), graph.outputs)


def _nested(primitive: Loop | Cond, operands: _Ranges, in_loop: bool) -> Loop | Cond:
    if isinstance(primitive, Cond):
        return primitive.map_graphs(lambda branch: _without_checks(branch, operands[1:], in_loop))
    constants, starts, xs = primitive.parts(operands)
    carries = _counters(primitive, starts) if isinstance(primitive, Scan) else [None] * len(starts)
    return primitive.map_graphs(lambda body: _without_checks(body, [*constants, *carries, *xs], in_loop=True))


def _counters(scan: Scan, starts: _Ranges) -> _Ranges:
    """The range of each carry to which every iteration adds the same number."""
    producers = {value: node for node in scan.body.nodes for value in node.outputs}

    def counter(old: Value, new: Value, start: _Range | None) -> _Range | None:
        node = producers.get(new)
        if not (start and node and node.primitive == Map("add") and node.inputs[0] is old):
            return None
        if not ((step := producers.get(node.inputs[1])) and isinstance(step.primitive, Literal)):
            return None
        travel = int(step.primitive.number) * (scan.length - 1)
        return _Range(start.low + min(travel, 0), start.high + max(travel, 0))

    return list(map(counter, scan.parts(scan.body.inputs)[1], scan.body.outputs, starts))


def _fitted(found: _Range | None, dtype: DType) -> _Range | None:
    """A range that the dtype cannot hold means that the value may have wrapped round, and may be anything."""
    if dtype.kind not in "biu":
        return None
    whole = _Range(0, 1) if dtype.kind == "b" else _Range(int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))
    return found if found and whole.low <= found.low and found.high <= whole.high else whole


def _spanning(numbers: Sequence[int]) -> _Range:
    return _Range(min(numbers), max(numbers))


def _result_range(node: Node, ranges: Mapping[Value, _Range | None]) -> _Range | None:
    """The range of the result, if its arithmetic never wrapped round."""
    operands = [found for x in node.inputs if (found := ranges[x])]
    if len(operands) < len(node.inputs) or not node.outputs or node.outputs[0].dtype.kind not in "biu":
        return None
    match node.primitive:
        case Literal() as literal:
            return _spanning([int(literal.number)])
        case Iota(size):
            return _Range(0, size - 1)
        case Window() | Reshape() | Gather() | Verify():
            return operands[0]
        case Cast(dtype) if dtype.kind != "b":
            return operands[0]
        case Assemble() as assemble if assemble.disjoint == len(operands) and not assemble.has_gaps:
            return _spanning([*itertools.chain(*operands)])
        case Map("select"):
            condition, if_true, if_false = operands
            return _spanning([*(if_true if condition.high else ()), *(() if condition.low else if_false)])
        case Map(op) if len(operands) == 2:
            return _binary_range(op, operands[0], operands[1], is_boolean=node.inputs[0].dtype.kind == "b")
    return None


def _binary_range(op: str, a: _Range, b: _Range, is_boolean: bool) -> _Range | None:
    # Each of these is monotonic in one operand when the other is fixed, so its extremes lie at the corners.
    corners = list(itertools.product(a, b))
    match op:
        case "add":
            return _spanning([x + y for x, y in corners])
        case "sub":
            return _spanning([x - y for x, y in corners])
        case "mul":
            return _spanning([x * y for x, y in corners])
        case "min" | "max":
            return _spanning(list(map(min if op == "min" else max, corners)))
        case "lt":
            return _spanning([int(x < y) for x, y in corners])
        case "and" | "xor" if is_boolean:
            return _spanning([x & y if op == "and" else x ^ y for x, y in corners])
        case "ne" if a.high < b.low or b.high < a.low:
            return _Range(1, 1)
        case "rem" if b.low > 0:
            return _Range(max(min(a.low, 0), 1 - b.high), min(max(a.high, 0), b.high - 1))
    return None


def _select_range(node: Node, ranges: dict[Value, _Range | None], producers: Mapping[Value, Node]) -> _Range | None:
    """Where the condition compares a value with a number, study the value below, at and above that number apart."""
    recent, layer = [node], [node]
    for _ in range(_MAX_SELECT_DEPTH):
        sources = (producers.get(x) for later in layer for x in later.inputs)
        layer = [source for source in sources if source and isinstance(source.primitive, Map)]
        recent += layer
    comparisons = (earlier.inputs for earlier in recent if earlier.primitive == Map("lt"))
    for value, number in (pair for inputs in comparisons for pair in (inputs, inputs[::-1])):
        whole, at = ranges[value], ranges[number]
        if whole and at and at.low == at.high and whole.low <= at.low <= whole.high and whole != at:
            ends: list[int] = []
            for part in (_Range(whole.low, at.low - 1), at, _Range(at.low + 1, whole.high)):
                if part.low <= part.high:
                    ends += _range_given(recent[::-1], ChainMap({value: part}, ranges), value) or ()
            return _spanning(ends) if ends else None
    return _result_range(node, ranges)


def _range_given(nodes: Sequence[Node], ranges: ChainMap[Value, _Range | None], fixed: Value) -> _Range | None:
    """The range of the last node's result, with the nodes worked out again from the narrower range of `fixed`."""
    for node in nodes:
        if (result := node.outputs[0]) is not fixed:
            ranges[result] = _fitted(_result_range(node, ranges), result.dtype)
    return ranges[nodes[-1].outputs[0]]
