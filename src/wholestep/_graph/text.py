"""A graph as text: for people to read, or as a cache key. Either fixes everything that the graph computes."""

import dataclasses
import functools
import os

import numpy as np

from wholestep._graph.core import DType, Graph, Primitive, Shape, Type, Value, graphs_in
from wholestep._graph.scalar import Literal, Map


def graph_text(graph: Graph, *, origins: bool = False, indent: str = "") -> str:
    names: dict[Value, str] = {}

    # Types and primitives recur, so each is spelt once.
    spell_type = functools.cache(lambda shape, dtype: str(Type(shape, dtype)))
    spell_primitive = functools.cache(primitive_text)

    def define(value: Value) -> str:
        return f"{names.setdefault(value, f'v{len(names)}')}: {spell_type(value.shape, value.dtype)}"

    lines = [f"{indent}graph({', '.join(map(define, graph.inputs))}):"]
    for node in graph.nodes:
        operands, results = ", ".join(map(names.__getitem__, node.inputs)), ", ".join(map(define, node.outputs))
        lines.append(f"{indent}  {results} = {spell_primitive(node.primitive)}({operands})")
        if origins:
            lines[-1] += f"  # {os.path.basename(node.origin.file)}:{node.origin.line} {node.origin.phase}"
        for inner in node.primitive.graphs:
            lines.append(graph_text(inner, origins=origins, indent=indent + "    "))
    lines.append(f"{indent}  return {', '.join(names[value] for value in graph.outputs)}")
    return "\n".join(lines)


def graph_key(graph: Graph) -> str:
    """What `graph_text` says, as lists of numbers. Every start needs a key, and these take a third of the time."""
    values = [*graph.inputs, *[y for node in graph.nodes for y in node.outputs]]
    number = dict(zip(values, range(len(values)), strict=True))
    types: dict[tuple[Shape, DType], int] = {}
    primitives: dict[Primitive, int] = {}
    lists = (
        [types.setdefault((x.shape, x.dtype), len(types)) for x in values],
        [primitives.setdefault(node.primitive, len(primitives)) for node in graph.nodes],
        [len(node.inputs) for node in graph.nodes],
        [len(node.outputs) for node in graph.nodes],
        [number[x] for node in graph.nodes for x in node.inputs],
        [number[y] for y in graph.outputs],
        [str(Type(*type_)) for type_ in types],
        [(primitive_text(primitive), len(primitive.graphs)) for primitive in primitives],
    )
    nested = [graph_key(inner) for node in graph.nodes for inner in node.primitive.graphs]
    return f"({lists}{''.join(nested)})"


def primitive_text(primitive: Primitive) -> str:
    """The name and the parameters, without nested graphs or fields that are None or are marked `repr=False`."""
    if isinstance(primitive, Map):
        return primitive.op
    if isinstance(primitive, Literal):
        number = primitive.number
        return f"literal[{number!r}]" if number == number else f"literal[nan {primitive.bits.hex()}]"
    fields = {field.name: getattr(primitive, field.name) for field in dataclasses.fields(primitive) if field.repr}
    parameters = ", ".join(
        f"{name}={value.name if isinstance(value, np.dtype) else repr(value)}"
        for name, value in fields.items()
        if value is not None and not graphs_in(value)
    )
    return type(primitive).__name__.lower() + (f"[{parameters}]" if parameters else "")
