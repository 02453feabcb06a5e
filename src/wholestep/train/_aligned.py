"""Finding the lookups in which each example reads only its own row, as in `scores[arange(n), labels]`.

To a gather that is an index like any other, which might name another rank's row.
"""

import dataclasses

import numpy as np

from wholestep._graph.batching import dependents
from wholestep._graph.core import Graph, Host, Node, evaluate_graph, without_effects
from wholestep._graph.indexing import Gather, Scatter


@dataclasses.dataclass(frozen=True)
class Aligned:
    """Each pair has an indexed axis of the table, and an axis of the indices along which that index counts from 0."""

    pairs: tuple[tuple[int, int], ...]


@dataclasses.dataclass(frozen=True)
class AlignedGather(Aligned, Gather):
    pass


@dataclasses.dataclass(frozen=True)
class AlignedScatter(Aligned, Scatter):
    pass


def with_alignments(graph: Graph) -> Graph:
    """The same graph, in which those gathers and scatters are marked."""
    varying = dependents(graph.nodes, graph.inputs)

    def marked(node: Node) -> Node:
        primitive, pairs = node.primitive.map_graphs(with_alignments), []
        if isinstance(primitive, Gather | Scatter):
            for indexed, index in enumerate(node.inputs[1 + isinstance(primitive, Scatter) :]):
                if index not in varying and (size := node.inputs[0].shape[indexed]) > 1 and size in index.shape:
                    (positions,) = evaluate_graph(without_effects(Graph((), graph.nodes, (index,))), [])
                    pairs += [(indexed, axis) for axis in range(index.ndim) if _counts_along(positions, axis, size)]
        if pairs and isinstance(primitive, Scatter):
            primitive = AlignedScatter(primitive.mode, tuple(pairs))
        elif pairs:
            primitive = AlignedGather(tuple(pairs))
        return Node(primitive, node.inputs, node.outputs, node.origin)

    return Graph(graph.inputs, tuple(map(marked, graph.nodes)), graph.outputs)


def _counts_along(positions: Host, axis: int, size: int) -> bool:
    return positions.shape[axis] == size and bool((np.moveaxis(positions, axis, -1) == np.arange(size)).all())
