"""Applying rewrites and eliminating common subexpressions, in one sweep over a graph."""

from collections.abc import Hashable, Sequence

from wholestep._compiler.rewrites import Rewrite
from wholestep._graph.core import Graph, Node, Origin, Primitive, Value, Values, live_nodes, tape, tracing
from wholestep._graph.host import HostCall
from wholestep._graph.indexing import Check


def apply_rewrites(graph: Graph, rewrites: Sequence[Rewrite]) -> Graph:
    """Replace each node through the first rewrite that accepts it, and treat the nodes that this makes likewise.

    Of the nodes that apply equal primitives to the same inputs, only the first is kept.
    """
    return _Sweep(rewrites, {}).rewritten(graph)


def eliminate_common_subexpressions(graph: Graph) -> Graph:
    return apply_rewrites(graph, ())


class _Sweep:
    """Rewrites one graph.

    A rewrite sees only a primitive and the types of its inputs. So `replacements` keeps what the rewrites made of each
    such pair, or None if all declined, for every later layer that has the same.
    """

    def __init__(self, rewrites: Sequence[Rewrite], replacements: dict[Hashable, Graph | None]) -> None:
        self._rewrites, self._replacements = rewrites, replacements
        self._nodes: list[Node] = []
        self._results: dict[tuple[Primitive, tuple[Value, ...]], Values] = {}

    def rewritten(self, graph: Graph) -> Graph:
        outputs = self._copy(graph, graph.inputs, None)
        return Graph(graph.inputs, tuple(live_nodes(self._nodes, outputs)), tuple(outputs))

    def _copy(self, graph: Graph, inputs: Values, origin: Origin | None) -> Values:
        """Add a graph's nodes, applied to other inputs. They keep their own origins unless one is given."""
        values = dict(zip(graph.inputs, inputs, strict=True))
        for node in graph.nodes:
            primitive, operands = key = node.primitive, tuple([values[x] for x in node.inputs])
            if (results := self._results.get(key)) is None:
                results = self._apply(node, operands, origin or node.origin)
                if not (primitive.has_effects or (isinstance(primitive, HostCall) and not primitive.mergeable)):
                    self._results[key] = results
            values.update(zip(node.outputs, results))  # noqa: B905  This is the hottest line of the pass.
        return [values[y] for y in graph.outputs]

    def _apply(self, node: Node, inputs: tuple[Value, ...], origin: Origin) -> Values:
        primitive = node.primitive
        key = primitive, *[(x.shape, x.dtype) for x in inputs]
        if (replacement := self._replacements.get(key, node)) is node:
            replacement = self._replacement(primitive, inputs, origin)
            made = [inner.primitive for inner in replacement.nodes] if replacement else []
            if any(map(_holds_origins, [primitive, *made])):
                if replacement:
                    return self._copy(replacement, inputs, None)
                primitive = primitive.map_graphs(lambda x: _Sweep(self._rewrites, self._replacements).rewritten(x))
            else:
                self._replacements[key] = replacement
        if isinstance(replacement, Graph):
            return self._copy(replacement, inputs, origin)
        outputs = tuple([Value(y.shape, y.dtype) for y in node.outputs])
        self._nodes.append(Node(primitive, inputs, outputs, origin))
        return outputs

    def _replacement(self, primitive: Primitive, inputs: Values, origin: Origin) -> Graph | None:
        """What the first rewrite that accepts the primitive makes of it."""
        arguments = tuple([Value(x.shape, x.dtype) for x in inputs])
        outer, tape.origin = tape.origin, origin
        try:
            with tracing() as nodes:
                for rewrite in self._rewrites:
                    if (results := rewrite(primitive, arguments)) is not None:
                        return Graph(arguments, tuple(nodes), tuple(results))
        finally:
            tape.origin = outer
        return None


def _holds_origins(primitive: Primitive) -> bool:
    """A check or a nested graph names lines of the user's, which would be wrong for an equal primitive elsewhere."""
    return bool(primitive.graphs) or isinstance(primitive, Check)
