"""Passes from graph to graph. After them, a graph has only the primitives that `lower` knows."""

import collections

from wholestep._compiler.compared import mark_compared_gradients
from wholestep._compiler.narrowing import narrow_updates
from wholestep._compiler.pooled import mark_pooled_gradients
from wholestep._compiler.primitives import Assemble, OptimizationBarrier, Region
from wholestep._compiler.ranges import remove_needless_checks
from wholestep._compiler.rewrites import checks, movement, trivial
from wholestep._compiler.rewriting import apply_rewrites
from wholestep._compiler.sequencing import sequence_host_calls
from wholestep._compiler.sparsity import update_sparse_rows
from wholestep._compiler.target import Target
from wholestep._graph.call import Call
from wholestep._graph.core import Graph, Node, Primitive, Value, Values, live_nodes
from wholestep._graph.pruning import prune
from wholestep._graph.scalar import Map

# A pad that joins a sum is compared with each piece so far, so the time grows with the square of their number.
_MAX_PIECES_PER_SUM = 256


def simplify(graph: Graph, target: Target) -> Graph:
    # The target comes before `_inline`, so that it can replace a named call with something better than its body.
    rewrites = (
        trivial.remove_trivial,
        *target.rewrites,
        _inline,
        checks.check_extremes,
        movement.as_assembly,
        movement.as_window,
    )
    graph = mark_compared_gradients(graph)
    graph = mark_pooled_gradients(graph)
    # Inlining shows which results of the loops and branches inside a call are never used.
    graph = prune(apply_rewrites(graph, rewrites))
    graph = sequence_host_calls(graph)
    graph = remove_needless_checks(graph)
    graph = narrow_updates(graph)
    graph = update_sparse_rows(graph)
    return _sum_pads(graph)


def _inline(primitive: Primitive, inputs: Values) -> Values | None:
    """Replace a call with its body, and remove the primitives that matter only to the transforms."""
    if isinstance(primitive, Call) and primitive.barrier:
        inputs = list(map(OptimizationBarrier(call=object()), inputs))
    return primitive.expand(*inputs)


def _sum_pads(graph: Graph) -> Graph:
    """Turn a sum of pads into one `Assemble`. Otherwise the gradient of n slices would add n whole arrays."""
    uses = collections.Counter([*[x for node in graph.nodes for x in node.inputs], *graph.outputs])
    sums = {node for node in graph.nodes if isinstance(node.primitive, Map) and node.primitive.op == "add"}
    additions = collections.Counter([x for node in sums for x in node.inputs])
    open_sums: dict[Value, tuple[Assemble, tuple[Value, ...]]] = {}
    nodes = []
    for node in graph.nodes:
        primitive, inputs = node.primitive.map_graphs(_sum_pads), node.inputs
        if node in sums and not open_sums.keys().isdisjoint(inputs):
            sides = [open_sums.get(x) or (Assemble(x.shape, (Region.dense(x.shape),), 1), (x,)) for x in inputs]
            primitive, inputs = _joined(*sides)
        if isinstance(primitive, Assemble) and len(inputs) < _MAX_PIECES_PER_SUM:
            # One pad can join several sums, since that repeats only its own piece. A longer sum can join just one.
            (value,) = node.outputs
            if uses[value] == 1 or (len(inputs) == 1 and uses[value] == additions[value]):
                open_sums[value] = primitive, inputs
        nodes.append(node if primitive is node.primitive else Node(primitive, inputs, node.outputs, node.origin))
    return Graph(graph.inputs, tuple(live_nodes(nodes, graph.outputs)), graph.outputs)


def _joined(*sums: tuple[Assemble, tuple[Value, ...]]) -> tuple[Assemble, tuple[Value, ...]]:
    """The sum of two assemblies with their pieces. A piece is stored if it meets no stored piece, and else added."""
    (first, first_pieces), (second, second_pieces) = sorted(sums, key=lambda side: (side[0].has_gaps, -len(side[1])))
    pieces = list(zip(first.regions, first_pieces, strict=True))
    stored, added = pieces[: first.disjoint], pieces[first.disjoint :]
    for region, piece in zip(second.regions, second_pieces, strict=True):
        (added if any(region.may_meet(other) for other, _ in stored) else stored).append((region, piece))
    regions, inputs = zip(*stored, *added, strict=True)
    return Assemble(first.shape, regions, len(stored), first.order or second.order), inputs
