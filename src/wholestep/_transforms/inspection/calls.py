"""One call of a compiled function, traced but not run, with the names that its user knows things by."""

import dataclasses
import functools
import linecache
import os
import types
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

from wholestep._backends.interface import Backend, Storage
from wholestep._base.errors import DTypeError, TraceError
from wholestep._graph.core import Graph, Node, Origin, Value, tape
from wholestep._transforms.flat import Constant, flatten
from wholestep._transforms.jit import Jitted

CAPTURED = "a captured array"


@runtime_checkable
class Staged(Protocol):
    """Something that runs by calling a jitted function, such as a session."""

    def _stage(self, /, *args: Any, **kwargs: Any) -> tuple[Jitted[..., Any], tuple[Any, ...], dict[str, Any]]:
        """That function, and the arguments that it would be given."""


@dataclasses.dataclass(frozen=True)
class TracedCall:
    name: str
    backend: Backend
    graph: Graph
    donated: Mapping[int, int]
    inputs: tuple[Storage, ...]
    input_names: list[str]  # such as "state.model.l1.weight", or CAPTURED


@runtime_checkable
class SelfTracing(Protocol):
    """A compiled function that makes its own graph, as a PyTorch step does."""

    def _traced_call(self, /, *args: Any, **kwargs: Any) -> TracedCall: ...


def traced_call(operation: str, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> TracedCall:
    """What `function(*args, **kwargs)` would compile and run. A plain function is taken as `jit` would take it."""
    if tape.nodes is not None:
        raise TraceError(
            f"{operation} cannot be called under jit or grad. Call it from outside, on the whole function."
        )
    if isinstance(function, types.MethodType) and isinstance(function.__func__, Jitted | SelfTracing):
        function, args = function.__func__, (function.__self__, *args)
    if isinstance(function, SelfTracing):
        call = function._traced_call(*args, **kwargs)
        return dataclasses.replace(call, graph=_with_updates(call.graph))
    if isinstance(function, Staged):
        function, args, kwargs = function._stage(*args, **kwargs)
    elif not callable(function):
        raise DTypeError(
            f"{operation} takes a function and then its arguments, as in {operation}(step, state, x, y). "
            f"It got a {type(function).__name__}."
        )
    jitted = function if isinstance(function, Jitted) else Jitted(function, None, (), ())
    traced, backend, _, given, further = jitted._prepare(args, dict(kwargs))
    names = [CAPTURED] * len(traced.constants)
    arguments: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
    for place, argument in arguments:
        if place not in jitted._parameters.static:
            signature, name = flatten(argument).signature, jitted._parameters.name(place)
            leaves = zip(signature.paths, signature.leaves, strict=True)
            names += [f"{name}.{path}" if path else name for path, leaf in leaves if not isinstance(leaf, Constant)]
    names += [CAPTURED] * len(further)
    inputs = (*traced.constants_on(backend), *given, *further)
    return TracedCall(jitted.__name__, backend, _with_updates(traced.graph), traced.donated, inputs, names)


def place_of(origin: Origin) -> str:
    return f"{os.path.basename(origin.file)}:{origin.line}"


def source_of(origin: Origin) -> str:
    """The user's line, or nothing if its file cannot be read."""
    return linecache.getline(origin.file, origin.line).strip()


def _with_updates(graph: Graph, all_update: bool = False) -> Graph:
    """The graph with an update that was written by hand marked as one, which tracing cannot tell.

    A node is part of the update if it uses a gradient, and no later backward pass uses it or goes through its line.
    """
    feeds_backward: set[Value] = set()
    differentiated: set[tuple[str, int]] = set()
    for node in reversed(graph.nodes):
        if node.origin.phase == "backward":
            differentiated.add(node.origin[:2])
        if node.origin[:2] in differentiated or not feeds_backward.isdisjoint(node.outputs):
            feeds_backward.update(node.inputs, node.outputs)
    from_backward: set[Value] = set()
    nodes = []
    for node in graph.nodes:
        origin, uses_gradient = node.origin, not from_backward.isdisjoint(node.inputs)
        if uses_gradient or origin.phase == "backward":
            from_backward.update(node.outputs)
        if origin.phase == "forward" and (all_update or (uses_gradient and feeds_backward.isdisjoint(node.outputs))):
            origin = Origin(origin.file, origin.line, "update")
        primitive = node.primitive.map_graphs(functools.partial(_with_updates, all_update=origin.phase == "update"))
        nodes.append(Node(primitive, node.inputs, node.outputs, origin))
    return Graph(graph.inputs, tuple(nodes), graph.outputs)
