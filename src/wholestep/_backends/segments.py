"""Running a graph that has all-reduces, on a back end that knows nothing of them.

The graph is cut into segments, which the back end compiles, and the host runs the all-reduces between them. Only the
last segment is given the donated inputs to overwrite, so a failed `Check` in any segment leaves them as they were.
"""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from wholestep._backends.interface import Backend, Executable, Storage
from wholestep._base.errors import TraceError
from wholestep._graph.collective import AllReduce
from wholestep._graph.core import Graph, Node, Value, all_nodes, live_nodes
from wholestep._graph.movement import Broadcast, Reshape, Slice, Transpose
from wholestep._graph.scalar import Literal

# These cost nothing inside a segment, and memory between two. Each segment that needs one has its own copy.
_FREE = (Literal, Broadcast, Reshape, Slice, Transpose)


def compile_graph(backend: Backend, graph: Graph, donated: Mapping[int, int]) -> Executable:
    """`backend.compile`, for a graph that may have all-reduces. Raises TraceError for one inside a loop or branch."""
    nested = (inner for node in graph.nodes for body in node.primitive.graphs for inner in all_nodes(body))
    if any(isinstance(node.primitive, AllReduce) for node in nested):
        raise TraceError(
            "In data-parallel training, apply_gradients cannot be inside ws.cond or ws.scan: every rank must reach it "
            "at every step. Call it outside, and choose between the two states with ws.where."
        )
    if any(isinstance(node.primitive, AllReduce) for node in graph.nodes):
        return Segments(backend, graph, donated)
    return backend.compile(graph, donated)


class Segments(Executable):
    def __init__(self, backend: Backend, graph: Graph, donated: Mapping[int, int]) -> None:
        self._inputs = graph.inputs
        *early, last = _cut(graph)
        overwritten = [graph.inputs[place] for place in donated.values()]
        final = _segment(last[0], graph.outputs, overwritten)
        places = {value: place for place, value in enumerate(final.inputs)}
        self._final = final, backend.compile(final, {out: places[graph.inputs[at]] for out, at in donated.items()})

        self._early: list[tuple[Graph, Executable | None, Sequence[Node]]] = []
        wanted = dict.fromkeys(final.inputs)
        for nodes, collectives in reversed(early):
            made = {value for node in nodes if not isinstance(node.primitive, _FREE) for value in node.outputs}
            summed = [node.inputs[0] for node in collectives if node.inputs[0] not in graph.inputs]
            segment = _segment(nodes, dict.fromkeys([*summed, *(value for value in wanted if value in made)]))
            self._early.insert(0, (segment, backend.compile(segment, {}) if segment.outputs else None, collectives))
            wanted.update(dict.fromkeys(segment.inputs))

    def run(self, inputs: tuple[Storage, ...]) -> list[Storage]:
        values = dict(zip(self._inputs, inputs, strict=True))
        for segment, program, collectives in self._early:
            if program is not None:
                values.update(zip(segment.outputs, program.run(tuple(values[x] for x in segment.inputs)), strict=True))
            for node in collectives:
                values[node.outputs[0]] = node.primitive.evaluate(np.asarray(values[node.inputs[0]]))
        segment, program = self._final
        return program.run(tuple(values[x] for x in segment.inputs))


def _cut(graph: Graph) -> list[tuple[list[Node], list[Node]]]:
    """The nodes of each segment, and the all-reduces that follow it.

    All-reduces that do not depend on each other share a cut. Every other node runs as late as it can, so that the
    update stays in the last segment, where it can be done in place.
    """
    cuts_before = dict.fromkeys(graph.inputs, 0)
    rounds: list[list[Node]] = []
    for node in graph.nodes:
        depth = max((cuts_before[value] for value in node.inputs), default=0)
        if isinstance(node.primitive, AllReduce):
            if depth == len(rounds):
                rounds.append([])
            rounds[depth].append(node)
            depth += 1
        cuts_before.update(dict.fromkeys(node.outputs, depth))

    parts = []
    left = [node for node in graph.nodes if not isinstance(node.primitive, AllReduce)]
    for collectives in rounds:
        nodes = live_nodes(left, [node.inputs[0] for node in collectives])
        parts.append((nodes, collectives))
        done = {node for node in nodes if not isinstance(node.primitive, _FREE)}
        left = [node for node in left if node not in done]
    return [*parts, (live_nodes(left, graph.outputs), [])]


def _segment(nodes: Sequence[Node], outputs: Iterable[Value], also_takes: Iterable[Value] = ()) -> Graph:
    outputs = tuple(outputs)
    made = {value for node in nodes for value in node.outputs}
    used = [*(value for node in nodes for value in node.inputs), *outputs, *also_takes]
    return Graph(tuple(dict.fromkeys(value for value in used if value not in made)), tuple(nodes), outputs)
