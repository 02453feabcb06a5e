"""A graph as text. The text fixes everything that the graph computes, so it also serves as a cache key."""

import dataclasses
import functools
import os

import numpy as np

from wholestep._graph.core import Graph, Primitive, Type, Value, graphs_in
from wholestep._graph.scalar import Literal, Map


def graph_text(graph: Graph, *, origins: bool = False, indent: str = "") -> str:
    names: dict[Value, str] = {}

    # Types and primitives recur, and this runs on every start, so each is spelt once.
    spell_type = functools.cache(lambda shape, dtype: str(Type(shape, dtype)))
    spell_primitive = functools.cache(primitive_text)

    def define(values: tuple[Value, ...]) -> str:
        return ", ".join([f"{names.setdefault(x, f'v{len(names)}')}: {spell_type(x.shape, x.dtype)}" for x in values])

    lines = [f"{indent}graph({define(graph.inputs)}):"]
    for node in graph.nodes:
        operands = ", ".join([names[value] for value in node.inputs])
        file, line, phase = node.origin
        note = f"  # {os.path.basename(file)}:{line} {phase}" if origins else ""
        lines.append(f"{indent}  {define(node.outputs)} = {spell_primitive(node.primitive)}({operands}){note}")
        lines += [graph_text(inner, origins=origins, indent=indent + "    ") for inner in node.primitive.graphs]
    lines.append(f"{indent}  return {', '.join(names[value] for value in graph.outputs)}")
    return "\n".join(lines)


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
