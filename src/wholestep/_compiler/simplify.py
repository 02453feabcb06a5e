"""Passes from graph to graph. After them, a graph has only the primitives that `lower` knows."""

import collections
from collections.abc import Hashable, Sequence

from wholestep._compiler.narrowing import narrow_updates
from wholestep._compiler.primitives import Assemble, OptimizationBarrier, Region
from wholestep._compiler.ranges import remove_needless_checks
from wholestep._compiler.rewrites import Rewrite, checks, movement, trivial
from wholestep._compiler.sequencing import sequence_host_calls
from wholestep._compiler.sparsity import update_sparse_rows
from wholestep._compiler.target import Target
from wholestep._graph.attention import AttentionCall
from wholestep._graph.call import Call
from wholestep._graph.core import Graph, Node, Primitive, Value, Values, bind, live_nodes, replay, tape, trace
from wholestep._graph.pruning import prune
from wholestep._graph.scalar import Map

# A pad that joins a sum is compared with each piece so far, so the time grows with the square of their number.
_MAX_PIECES_PER_SUM = 256
_ADD = Map("add")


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
    # Equal attention calls would become loops, and no two loops are equal.
    if any(isinstance(node.primitive, AttentionCall) for node in graph.nodes):
        graph = eliminate_common_subexpressions(graph)
    # Inlining shows which results of the loops and branches inside a call are never used.
    graph = prune(apply_rewrites(graph, rewrites))
    graph = sequence_host_calls(graph)
    graph = eliminate_common_subexpressions(graph)
    graph = remove_needless_checks(graph)
    graph = narrow_updates(graph)
    graph = update_sparse_rows(graph)
    return _sum_pads(graph)


def apply_rewrites(graph: Graph, rewrites: Sequence[Rewrite]) -> Graph:
    """Replace each node through the first rewrite that accepts it, and treat the nodes that this makes likewise."""

    # A rewrite sees only a primitive and the types of its inputs, so what all have declined once needs no second offer.
    declined: set[Hashable] = set()

    def rewrite_node(primitive: Primitive, inputs: Values) -> Values:
        form = None if primitive.graphs else (primitive, *[(x.shape, x.dtype) for x in inputs])
        if form in declined:
            return bind(primitive, inputs)
        assert tape.nodes is not None
        start = len(tape.nodes)
        for rewrite in rewrites:
            if (results := rewrite(primitive, inputs)) is not None:
                replacement = Graph(tuple(inputs), tuple(tape.nodes[start:]), tuple(results))
                del tape.nodes[start:]
                return replay(replacement, inputs, rewrite_node)
        if form:
            declined.add(form)
        return bind(primitive.map_graphs(lambda inner: apply_rewrites(inner, rewrites)), inputs)

    rewritten, captured = trace(lambda *inputs: replay(graph, inputs, rewrite_node), [x.type for x in graph.inputs])
    assert not captured
    return rewritten


def _inline(primitive: Primitive, inputs: Values) -> Values | None:
    """Replace a call with its body, and remove the primitives that matter only to the transforms."""
    if isinstance(primitive, Call) and primitive.barrier:
        inputs = list(map(OptimizationBarrier(call=object()), inputs))
    return primitive.expand(*inputs)


def eliminate_common_subexpressions(graph: Graph) -> Graph:
    """Keep only the first of the nodes that apply equal primitives to the same inputs."""
    same: dict[Value, Value] = {}
    seen: dict[Hashable, Node] = {}
    for node in graph.nodes:
        key = node.primitive.map_graphs(eliminate_common_subexpressions), tuple([same.get(x, x) for x in node.inputs])
        first = seen.setdefault(node if node.primitive.has_effects else key, Node(*key, node.outputs, node.origin))
        same.update(zip(node.outputs, first.outputs, strict=True))
    return Graph(graph.inputs, tuple(seen.values()), tuple(same.get(x, x) for x in graph.outputs))


def _sum_pads(graph: Graph) -> Graph:
    """Turn a sum of pads into one `Assemble`. Otherwise the gradient of n slices would add n whole arrays."""
    uses = collections.Counter([*(x for node in graph.nodes for x in node.inputs), *graph.outputs])
    additions = collections.Counter(x for node in graph.nodes if node.primitive == _ADD for x in node.inputs)
    open_sums: dict[Value, tuple[Assemble, tuple[Value, ...]]] = {}
    nodes = []
    for node in graph.nodes:
        primitive, inputs = node.primitive.map_graphs(_sum_pads), node.inputs
        if primitive == _ADD and any(x in open_sums for x in inputs):
            sides = [open_sums.get(x) or (Assemble(x.shape, (Region.dense(x.shape),), 1), (x,)) for x in inputs]
            primitive, inputs = _joined(*sides)
        if isinstance(primitive, Assemble) and len(inputs) < _MAX_PIECES_PER_SUM:
            # One pad can join several sums, since that repeats only its own piece. A longer sum can join just one.
            (value,) = node.outputs
            if uses[value] == 1 or (len(inputs) == 1 and uses[value] == additions[value]):
                open_sums[value] = primitive, inputs
        nodes.append(Node(primitive, inputs, node.outputs, node.origin))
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
