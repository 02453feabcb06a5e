"""Running a graph on many examples at once.

The batch axis always comes first, so a value is batched exactly when it has one axis more than the graph says.
Moving an axis costs nothing once compiled, so no rule needs to handle it elsewhere.
"""

from collections.abc import Callable, Iterable

from wholestep._graph import build
from wholestep._graph.core import Flags, Graph, Node, Type, Value, Values, bind, tape, trace


def batch_graph(graph: Graph, inputs: Values, size: int) -> tuple[Values, Flags]:
    """The outputs for inputs of which some are batched, and whether each output is."""
    values = dict(zip(graph.inputs, inputs, strict=True))
    outer = tape.origin
    try:
        for node in graph.nodes:
            tape.origin = node.origin
            operands = [values[x] for x in node.inputs]
            batched = [operand.ndim > x.ndim for operand, x in zip(operands, node.inputs, strict=True)]
            results: Value | Values
            if not any(batched):
                results = bind(node.primitive, operands)
            elif size == 0:
                results = [build.full((0, *y.shape), 0, y.dtype) for y in node.outputs]
            else:
                results = node.primitive.batch(operands, batched, size)
            values.update(zip(node.outputs, [results] if isinstance(results, Value) else results, strict=True))
    finally:
        tape.origin = outer
    return [values[y] for y in graph.outputs], [values[y].ndim > y.ndim for y in graph.outputs]


def batch_function(function: Callable[..., Values], inputs: Values, batched: Flags, size: int) -> tuple[Values, Flags]:
    """As `batch_graph`, for a function of one example."""
    types = [Type(x.shape[has:], x.dtype) for x, has in zip(inputs, batched, strict=True)]
    graph, captured = trace(function, types, inputs)
    return batch_graph(graph, [*captured, *inputs], size)


def dependents(nodes: Iterable[Node], sources: Values) -> set[Value]:
    """The sources, and every value that is computed from one."""
    values = set(sources)
    for node in nodes:
        if not values.isdisjoint(node.inputs):
            values.update(node.outputs)
    return values


def dependent_outputs(graph: Graph, sources: Flags) -> Flags:
    """Which outputs are computed from one of the flagged inputs."""
    values = dependents(graph.nodes, [x for x, flag in zip(graph.inputs, sources, strict=True) if flag])
    return [y in values for y in graph.outputs]
