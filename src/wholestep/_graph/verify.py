"""A check that a graph is well formed."""

from wholestep._graph.core import Graph, Type, Value
from wholestep._graph.text import primitive_text


class MalformedGraph(AssertionError):
    """A fault in wholestep itself, never in the user's code."""


def verify(graph: Graph) -> None:
    """Raise unless each value is defined once, before its use, with the type that its primitive gives it."""
    defined: set[Value] = set()

    def define(values: tuple[Value, ...], where: str) -> None:
        for value in values:
            if value in defined:
                raise MalformedGraph(f"{where} defines a {value.type} that is defined already")
            defined.add(value)

    define(graph.inputs, "the signature")
    for position, node in enumerate(graph.nodes):
        where = f"node {position} ({primitive_text(node.primitive)})"
        if not defined.issuperset(node.inputs):
            raise MalformedGraph(f"{where} uses a value that nothing before it defines")
        try:
            inferred = node.primitive.infer(*node.inputs)
        except (AssertionError, TypeError, ValueError) as error:
            raise MalformedGraph(f"{where} cannot take {', '.join(str(x.type) for x in node.inputs)}") from error
        if [y.type for y in node.outputs] != ([inferred] if isinstance(inferred, Type) else list(inferred)):
            raise MalformedGraph(f"{where} does not give {', '.join(str(y.type) for y in node.outputs)}")
        define(node.outputs, where)
        for inner in node.primitive.graphs:
            verify(inner)
    if not defined.issuperset(graph.outputs):
        raise MalformedGraph("the graph returns a value that nothing defines")
