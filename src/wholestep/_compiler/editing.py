"""Changing a few nodes of a graph, in any order."""

import collections
import graphlib
import heapq

from wholestep._graph.core import Graph, Node, Primitive, Type, Value, live_nodes


class Editor:
    """A graph under change. `uses` counts the uses that each value had in the original graph."""

    def __init__(self, graph: Graph) -> None:
        self.inputs, self.outputs = list(graph.inputs), list(graph.outputs)
        self.producers = {value: node for node in graph.nodes for value in node.outputs}
        self.uses = collections.Counter([*(x for node in graph.nodes for x in node.inputs), *graph.outputs])
        self._ranks = {node: rank for rank, node in enumerate(graph.nodes)}
        self.replaced: set[Node] = set()

    def apply(self, primitive: Primitive, *inputs: Value, beside: Node) -> Value:
        """Add a node with one result and the origin of `beside`. It goes next to that node, if that is here."""
        type_ = primitive.infer(*inputs)
        assert isinstance(type_, Type)
        result = Value(*type_)
        self.add(Node(primitive, inputs, (result,), beside.origin), beside)
        return result

    def add(self, node: Node, beside: Node) -> None:
        self._add(node, self._ranks.get(beside, len(self._ranks)))

    def replace(self, old: Node, new: Node) -> None:
        """Put a node in the place of another. It must have those outputs of `old` that are still used."""
        self.replaced.add(old)
        self._add(new, self._ranks[old])

    def depends_on(self, value: Value, node: Node) -> bool:
        frontier, seen = [value], {value}
        while frontier:
            if (producer := self.producers.get(frontier.pop())) is node:
                return True
            found = set(producer.inputs if producer else ()) - seen
            seen |= found
            frontier += found
        return False

    def graph(self) -> Graph:
        """The nodes that are still needed, in their original order, except that each waits for its inputs."""
        nodes = [node for node in self._ranks if node not in self.replaced]
        numbers = {value: number for number, node in enumerate(nodes) for value in node.outputs}
        sorter = graphlib.TopologicalSorter(
            {number: [numbers[x] for x in node.inputs if x in numbers] for number, node in enumerate(nodes)}
        )
        sorter.prepare()
        ready: list[tuple[int, int]] = []
        ordered = []
        while sorter.is_active():
            for number in sorter.get_ready():
                heapq.heappush(ready, (self._ranks[nodes[number]], number))
            _, number = heapq.heappop(ready)
            sorter.done(number)
            ordered.append(nodes[number])
        return Graph(tuple(self.inputs), tuple(live_nodes(ordered, self.outputs)), tuple(self.outputs))

    def _add(self, node: Node, rank: int) -> None:
        self._ranks[node] = rank
        self.producers.update(dict.fromkeys(node.outputs, node))
