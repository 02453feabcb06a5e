"""Values, primitives, nodes and graphs, and the tape that joins them.

Applying a primitive does up to two things. It computes the result on NumPy, unless a `trace` is under way. And it
appends a node to this thread's tape, if anything is recording. The tape is in order of use, so every graph cut from
it is already sorted, and no pass needs recursion.
"""

import contextlib
import dataclasses
import functools
import math
import os
import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from wholestep._base.errors import DonatedError, TraceError
from wholestep._base.observing import unobserved
from wholestep._graph import varying
from wholestep._graph.lineage import Lineage, inherit, lineage_of, link, note_source

Shape: TypeAlias = tuple[int, ...]
DType: TypeAlias = np.dtype[Any]
Host: TypeAlias = NDArray[Any]
Values: TypeAlias = Sequence["Value"]
Tangents: TypeAlias = Sequence["Value | None"]  # None is a zero that costs nothing
Flags: TypeAlias = Sequence[bool]


class Type(NamedTuple):
    shape: Shape
    dtype: DType

    def __str__(self) -> str:
        return f"{self.dtype.name}[{','.join(map(str, self.shape))}]"


class Value:
    """An array in a graph, known by its identity. `data` is its contents, or None while it is being traced."""

    __slots__ = ("data", "dtype", "lineage", "shape", "size")

    def __init__(self, shape: Shape, dtype: DType, data: Any = None) -> None:
        self.shape = shape
        self.size: int = math.prod(shape)
        self.dtype = dtype
        self.data = data
        self.lineage: Lineage | None = None  # made when it is first needed

    @property
    def type(self) -> Type:
        return Type(self.shape, self.dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def host(self) -> Host:
        """The contents as a NumPy array, which the caller must not write."""
        if self.data is None:
            raise TraceError(
                f"A traced {self.type} has no contents: it stands for any array of that type. "
                "Return it and read it outside, or list the argument that it comes from in jit's `static`."
            )
        return np.asarray(self.data)


@dataclasses.dataclass(frozen=True, slots=True)
class Donated:
    """What a value holds once a compiled function has taken its memory."""

    function: str

    def error(self) -> DonatedError:
        return DonatedError(
            f"This array was donated to {self.function}, which has reused its memory. "
            f"Use what {self.function} returned, or copy the array before the call, or leave it out of `donate`."
        )

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Host:
        raise self.error()


@dataclasses.dataclass(frozen=True)
class Primitive:
    """An operation with its parameters. Equal primitives compute the same function.

    Most get their rules for the transforms from their algebraic kind: see `kinds`. Only a subclass that adds
    parameters is declared a dataclass, since each declaration costs most of a millisecond at import.
    """

    differentiable: ClassVar[bool] = True
    keeps_lineage: ClassVar[bool] = False  # whether a result of the input's shape stands for the same array

    def infer(self, *inputs: Any, **unused: Any) -> Type | Sequence[Type]:
        """The type of the result, or of each result, given the input `Value`s."""
        raise NotImplementedError

    def evaluate(self, *inputs: Any, **unused: Any) -> Any:
        """The result, or a list of them, on NumPy. It defines the operation for every device."""
        raise NotImplementedError

    def expand(self, *inputs: Value) -> Sequence[Value] | None:
        """The results in terms of other primitives, for one that only matters to the transforms."""
        return None

    def jvp(self, inputs: Values, output: Value, tangents: Tangents) -> Value | None:
        """The tangent of a floating result. At least one input has a tangent."""
        raise NotImplementedError

    def vjp(self, inputs: Values, output: Value, cotangent: Value, wanted: Flags) -> Tangents:
        """The transpose of `jvp`: a cotangent for each input that is `wanted`, and None for the others."""
        raise NotImplementedError

    def batch(self, inputs: Values, batched: Flags, size: int) -> Value | Values:
        """The result for `size` examples at once. They lie along a new first axis of it, and of `batched` inputs.

        Of several results, one that is the same for every example may lack that axis.
        """
        raise NotImplementedError

    @property
    def graphs(self) -> tuple["Graph", ...]:
        """The nested graphs, such as the body of a loop. Only a `Nested` primitive has any."""
        return ()

    @property
    def has_effects(self) -> bool:
        """Whether running it does more than give results, as a print does. Such a node is never dropped or merged."""
        return False

    def map_graphs(self, change: Callable[["Graph"], "Graph"]) -> Self:
        """The same primitive, with each nested graph replaced by `change(graph)`."""
        if not self.graphs:
            return self
        changed: dict[str, Any] = {
            name: change(field) if isinstance(field, Graph) else tuple(map(change, field))
            for name, field in vars(self).items()
            if graphs_in(field)
        }
        return dataclasses.replace(self, **changed)

    def __call__(self, *inputs: Value) -> Value:
        (output,) = bind(self, inputs)
        return output


class Alias(Primitive):
    """A second identity for a value, so that a derivative can tell an argument from other uses of the same array.

    It lives only on the tape: `cut` leaves it out of graphs.
    """

    keeps_lineage: ClassVar[bool] = True

    def infer(self, x: Value) -> Type:
        return x.type

    def evaluate(self, x: Host) -> Host:
        return x

    def expand(self, *inputs: Value) -> Values:
        return inputs

    def jvp(self, inputs: Values, output: Value, tangents: Tangents) -> Value | None:
        return tangents[0]

    def vjp(self, inputs: Values, output: Value, cotangent: Value, wanted: Flags) -> Tangents:
        return [cotangent]

    def batch(self, inputs: Values, batched: Flags, size: int) -> Value:
        return self(*inputs)


class StopGradient(Alias):
    """The input, as a constant to every derivative. Unlike a plain alias, it stays in graphs."""

    differentiable: ClassVar[bool] = False
    keeps_lineage: ClassVar[bool] = False  # so that a buffer's update is a new array, even if it copies another


class Origin(NamedTuple):
    """The user's line behind a node, and the part of the step that it belongs to."""

    file: str
    line: int
    phase: str  # "forward", "backward" or "update"


class Derived(Origin):
    """The origin of a node that the derivative of another made. It equals the plain origin."""

    of: Primitive


@dataclasses.dataclass(slots=True, eq=False)  # never changed, but `frozen` would triple the cost of making one
class Node:
    primitive: Primitive
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    origin: Origin


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class Graph:
    """A closed function: a node uses only the inputs and the outputs of earlier nodes."""

    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]


def graphs_in(field: object) -> tuple[Graph, ...]:
    """The graphs that one field of a primitive holds."""
    if isinstance(field, tuple):
        return field if field and isinstance(field[0], Graph) else ()
    return (field,) if isinstance(field, Graph) else ()


def all_nodes(graph: Graph) -> Iterator[Node]:
    """The nodes of a graph and of the graphs nested in it, at any depth."""
    for node in graph.nodes:
        yield node
        for inner in node.primitive.graphs:
            yield from all_nodes(inner)


class Audit(Protocol):
    """A check of what a traced function returns. The outermost trace and all those nested in it share one."""

    notes: list[Any]  # what the traces have done so far, in order
    unsettled: list[Any]  # the notes that concern arrays from outside the trace that was reviewed last
    marks_arguments: bool  # whether `settle` needs even those arguments that have no lineage yet

    def review(self, first: int, arguments: Values, nodes: Sequence[Node], outputs: Values) -> None:
        """Called at the end of a trace that has made the notes from `first` on. It may raise."""

    def settle(self, given: Mapping[Lineage, Value]) -> Mapping[Lineage, Lineage]:
        """Called for each run of the outermost trace, with the values that its arguments stand for. It may raise.

        For each traced value that the audit must recognise later, it returns the lineage to give this run's result.
        """


class _Tape(threading.local):
    def __init__(self) -> None:
        self.nodes: list[Node] | None = None
        self.tracing = False
        self.audit: Audit | None = None  # set by the first note
        # What the `trace` that is under way has traced already, for a later layer that is alike.
        self.bodies: dict[Hashable, Any] | None = None
        self.origin: Origin | None = None  # set while nodes are derived from another node
        self.phase = "forward"
        self.product_dtype: DType | None = None  # see `contraction.rounding_products`
        self.transforms: tuple[str, ...] = ()  # those that are open, outermost first


tape = _Tape()
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def bind(primitive: Primitive, inputs: Sequence[Value]) -> tuple[Value, ...]:
    """Apply a primitive, and return all of its results."""
    inferred = primitive.infer(*inputs)
    outputs: tuple[Value, ...]
    if isinstance(inferred, Type):
        outputs = (Value(inferred.shape, inferred.dtype),)
    else:
        outputs = tuple(Value(*type_) for type_ in inferred)
    if not tape.tracing:
        for output, data in zip(outputs, evaluate(primitive, [value.host() for value in inputs]), strict=True):
            output.data = data
    if primitive.keeps_lineage and outputs[0].shape == inputs[0].shape:
        inherit(outputs[0], inputs[0], is_alias=type(primitive) is Alias)
    elif not tape.tracing and outputs:
        note_source(outputs[0], inputs)
    record(primitive, inputs, outputs)
    return outputs


def record(primitive: Primitive, inputs: Values, outputs: tuple[Value, ...]) -> None:
    """Append a node to the tape, if anything is recording."""
    if (nodes := tape.nodes) is not None:
        nodes.append(Node(primitive, tuple(inputs), outputs, tape.origin or caller()))
        if varying.watched and primitive.differentiable:
            varying.propagate(inputs, outputs)


@np.errstate(all="ignore")
def evaluate(primitive: Primitive, inputs: Sequence[Host]) -> list[Host]:
    """The results of a primitive on NumPy arrays. As in compiled code, overflow and NaN raise no warning."""
    results = primitive.evaluate(*inputs)
    return list(map(np.asarray, results)) if isinstance(results, list) else [np.asarray(results)]


def caller() -> Origin:
    """The user's line that is running. The search begins above the function that calls this one."""
    frame = sys._getframe(2)
    while _is_library(frame.f_code.co_filename) and (outer := frame.f_back):
        frame = outer
    return Origin(frame.f_code.co_filename, frame.f_lineno, tape.phase)


@functools.cache
def _is_library(file: str) -> bool:
    """Whether a file is ours, or one that our own code calls back through. Recipes and commands act as users."""
    if file.startswith(_PACKAGE):
        return not file.startswith((f"{_PACKAGE}recipes{os.sep}", f"{_PACKAGE}_cli{os.sep}"))
    folder = os.path.dirname(file)
    return folder == os.path.dirname(os.__file__) or os.path.basename(folder) == "optree" or file.startswith("<frozen")


@contextlib.contextmanager
def phase(name: str) -> Iterator[None]:
    """Mark the nodes made in the block as belonging to one part of the step."""
    outer, tape.phase = tape.phase, name
    try:
        yield
    finally:
        tape.phase = outer


@contextlib.contextmanager
def transform(name: str) -> Iterator[None]:
    """Show in `tape.transforms` that the block runs under a transform, or under a scope that changes what it means."""
    outer = tape.transforms
    tape.transforms = (*outer, name)
    try:
        yield
    finally:
        tape.transforms = outer


def differentiating() -> bool:
    return "grad" in tape.transforms or "jvp" in tape.transforms


def trace(
    function: Callable[..., Sequence[Value]], types: Sequence[Type], sources: Values = ()
) -> tuple[Graph, list[Value]]:
    """Run `function` on placeholders, and return its graph and the values that it took from outside.

    The graph's inputs are those captured values, followed by one for each of `types`. `sources`, if they are known, are
    the values that the placeholders stand for, or are slices of.
    """
    arguments, is_outermost = [Value(*type_) for type_ in types], not tape.tracing
    outer_audit, outer_bodies = tape.audit, tape.bodies
    tape.audit, tape.bodies = None if is_outermost else outer_audit, {}
    first = len(tape.audit.notes) if tape.audit else 0
    try:
        with tracing() as nodes:
            outputs = tuple(function(*arguments))
        if tape.audit and len(tape.audit.notes) > first:
            tape.audit.review(first, arguments, nodes, outputs)
            if is_outermost:
                tape.audit.settle(dict(zip(map(lineage_of, arguments), sources, strict=False)))
    finally:
        tape.audit, tape.bodies = outer_audit if is_outermost else tape.audit, outer_bodies
    for argument, source in zip(arguments, sources, strict=False):
        link(argument, source)
    return cut(nodes, arguments, outputs)


@contextlib.contextmanager
def tracing() -> Iterator[list[Node]]:
    """Record the nodes that the block makes in a list of their own, and compute nothing."""
    nodes: list[Node] = []
    outer = tape.nodes, tape.tracing
    tape.nodes, tape.tracing = nodes, True
    try:
        yield nodes
    finally:
        tape.nodes, tape.tracing = outer


@unobserved
def cut(nodes: Sequence[Node], arguments: Values, outputs: Values) -> tuple[Graph, list[Value]]:
    """The graph from `arguments` to `outputs`, and the other values that it needs, which are its leading inputs."""
    inside = {value: value for value in arguments}
    captured: list[Value] = []

    def name(value: Value) -> Value:
        if value not in inside:
            inside[value] = Value(value.shape, value.dtype)
            captured.append(value)
        return inside[value]

    kept = []
    for node in live_nodes(nodes, outputs):
        inputs = tuple([name(value) for value in node.inputs])
        if type(node.primitive) is Alias:
            inside[node.outputs[0]] = inputs[0]
            continue
        kept.append(node if inputs == node.inputs else Node(node.primitive, inputs, node.outputs, node.origin))
        for value in node.outputs:
            inside[value] = value
    results = tuple(map(name, outputs))
    return Graph((*map(name, captured), *arguments), tuple(kept), results), captured


@unobserved
def live_nodes(nodes: Sequence[Node], outputs: Sequence[Value], *, effects: bool = True) -> list[Node]:
    """The nodes that `outputs` depend on, in order. With `effects`, the nodes that have any count as outputs too."""
    needed = set(outputs)
    live = []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.outputs) or (effects and node.primitive.has_effects):
            needed.update(node.inputs)
            live.append(node)
    return live[::-1]


def without_effects(graph: Graph) -> Graph:
    """The graph without its prints, at any depth, for computing values again that have been computed once."""
    nodes = [
        Node(node.primitive.map_graphs(without_effects), node.inputs, node.outputs, node.origin)
        if node.primitive.has_effects
        else node
        for node in live_nodes(graph.nodes, graph.outputs, effects=False)
    ]
    return Graph(graph.inputs, tuple(nodes), graph.outputs)


def replay(
    graph: Graph, inputs: Sequence[Value], rule: Callable[[Primitive, Sequence[Value]], Sequence[Value]] = bind
) -> list[Value]:
    """Apply each node of a graph to new inputs through `rule`. What that records keeps the node's origin."""
    values = dict(zip(graph.inputs, inputs, strict=True))
    outer = tape.origin
    try:
        for node in graph.nodes:
            tape.origin = node.origin
            values.update(zip(node.outputs, rule(node.primitive, [values[x] for x in node.inputs]), strict=True))
    finally:
        tape.origin = outer
    return [values[value] for value in graph.outputs]


def evaluate_graph(graph: Graph, inputs: Sequence[Host]) -> list[Host]:
    """Run a graph on NumPy arrays, letting go of each value after its last use."""
    last_use = {value: node for node in graph.nodes for value in node.inputs}
    for value in graph.outputs:
        last_use.pop(value, None)
    data = dict(zip(graph.inputs, inputs, strict=True))
    for node in graph.nodes:
        data.update(zip(node.outputs, evaluate(node.primitive, [data[x] for x in node.inputs]), strict=True))
        for value in node.inputs:
            if last_use.get(value) is node:
                data.pop(value, None)
    return [data[value] for value in graph.outputs]
