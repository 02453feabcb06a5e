"""Forward and reverse derivatives, as sweeps over the tape.

The function runs once, in the ordinary way, while its nodes are recorded. Forward mode then applies each node's `jvp`
in order, and reverse mode applies its transpose in the opposite order. Rules make ordinary nodes, which an enclosing
derivative records in turn, so any mix and order needs nothing more.

A value is *active* if it varies with an argument, and *useful* if a result varies with it. Only a value that is both
gets a tangent or a cotangent.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence

from wholestep._base.observing import unobserved
from wholestep._graph import build, varying
from wholestep._graph.core import (
    Alias,
    Derived,
    Flags,
    Graph,
    Node,
    Primitive,
    Tangents,
    Value,
    Values,
    cut,
    replay,
    tape,
    without_effects,
)
from wholestep._graph.cotangents import Cotangent, pulled_back
from wholestep._graph.kinds import Nested, Pullback, merge, pick
from wholestep._graph.scalar import is_float

Function = Callable[..., Values]
Cotangents = Sequence[Cotangent | None]


@dataclasses.dataclass(frozen=True)
class MaskedPullback:
    """A pullback that can also take and give the masks of its cotangents, so that masks pass through a call."""

    masked: Callable[[Cotangents], Cotangents]

    @classmethod
    def of(cls, pullback: Pullback) -> "MaskedPullback":
        """A pullback that knows nothing of masks is given plain values, and its results have no mask."""
        if isinstance(pullback, MaskedPullback):
            return pullback
        return cls(lambda given: _unmasked(pullback(_values(given))))

    def __call__(self, cotangents: Tangents) -> Tangents:
        return _values(self.masked(_unmasked(cotangents)))


def _values(cotangents: Cotangents) -> Tangents:
    return [x.value if x else None for x in cotangents]


def _unmasked(values: Tangents) -> Cotangents:
    return [Cotangent.of(x) if x else None for x in values]


def jvp(function: Function, inputs: Values, tangents: Tangents) -> tuple[Values, Tangents]:
    """The results of `function(*inputs)`, and their tangents."""
    active = [tangent is not None for tangent in tangents]
    arguments, nodes, outputs = _record(function, inputs, active)
    useful = _useful(nodes, outputs)
    tangent_of = {x: tangent for x, tangent in zip(arguments, tangents, strict=True) if tangent is not None}
    with _deriving():
        for node in nodes:
            primitive, given = node.primitive, [tangent_of.get(x) for x in node.inputs]
            if not (any(given) and primitive.differentiable) or useful.isdisjoint(node.outputs):
                _emit(node)
                continue
            tape.origin = node.origin
            if isinstance(primitive, Nested):
                results, found = _for_running_again(primitive).push_forward(node.inputs, given)
                _replace(node, results)
            else:
                _emit(node)
                found = [primitive.jvp(node.inputs, node.outputs[0], given)]
            tangent_of.update((y, dot) for y, dot in zip(node.outputs, found, strict=True) if dot and y in useful)
    return outputs, [tangent_of.get(y) for y in outputs]


def vjp(
    function: Function, inputs: Values, active: Flags, useful: Flags | None = None
) -> tuple[Values, MaskedPullback]:
    """The results of `function(*inputs)`, and a function from their cotangents to those of the `active` inputs.

    If `useful` is given, only those results may be given a cotangent.
    """
    arguments, nodes, outputs = _record(function, inputs, active)
    varied = pick(arguments, active)
    wanted = _active(nodes, varied) & _useful(nodes, outputs if useful is None else pick(outputs, useful))
    steps = _linearized(nodes, wanted)

    def pullback(cotangents: Cotangents) -> Cotangents:
        cotangent_of: dict[Value, Cotangent] = {}
        _accumulate(cotangent_of, wanted, outputs, cotangents)
        with _deriving():
            for run, inner in reversed(steps):
                if inner is None:
                    _pull_back(run, cotangent_of, wanted)
                elif any(given := _begin_pulling_back(run[0], cotangent_of)):
                    _accumulate(cotangent_of, wanted, run[0].inputs, inner.masked(given))
        return [cotangent_of.get(x) if flag else None for x, flag in zip(arguments, active, strict=True)]

    return outputs, MaskedPullback(pullback)


def _linearized(nodes: Sequence[Node], wanted: set[Value]) -> list[tuple[list[Node], MaskedPullback | None]]:
    """Emit the nodes, and list what has to be pulled back: runs of plain nodes, and nested ones with their pullbacks.

    Only the rule of a nested node can run the user's code, so a run is handled with the trace's observer paused.
    """
    steps: list[tuple[list[Node], MaskedPullback | None]] = []
    rest = iter(nodes)
    with _deriving():
        while True:
            run, node = _emit_until_nested(rest, wanted)
            steps.append((run, None))
            if node is None:
                return steps
            assert isinstance(node.primitive, Nested)
            tape.origin = node.origin
            flags = [x in wanted for x in node.inputs], [y in wanted for y in node.outputs]
            results, inner = _for_running_again(node.primitive).linearize(node.inputs, *flags)
            _replace(node, results)
            steps.append(([node], MaskedPullback.of(inner)))


@unobserved
def _emit_until_nested(nodes: Iterator[Node], wanted: set[Value]) -> tuple[list[Node], Node | None]:
    """Of the nodes that need a derivative, the plain ones up to the first that is nested, and then that one."""
    run: list[Node] = []
    for node in nodes:
        if not (wanted.isdisjoint(node.inputs) or wanted.isdisjoint(node.outputs)):
            if isinstance(node.primitive, Nested):
                return run, node
            run.append(node)
        _emit(node)
    return run, None


@unobserved
def _pull_back(run: Sequence[Node], cotangent_of: dict[Value, Cotangent], wanted: set[Value]) -> None:
    for node in reversed(run):
        if given := _begin_pulling_back(node, cotangent_of)[0]:
            terms = pulled_back(node, given, [x in wanted for x in node.inputs])
            _accumulate(cotangent_of, wanted, node.inputs, terms)


def _begin_pulling_back(node: Node, cotangent_of: dict[Value, Cotangent]) -> Cotangents:
    """Take the cotangents of a node's results, and mark the nodes that follow as derived from it."""
    tape.origin = origin = Derived(node.origin.file, node.origin.line, "backward")
    origin.of = node.primitive
    return [cotangent_of.pop(y, None) for y in node.outputs]


def _accumulate(cotangent_of: dict[Value, Cotangent], wanted: set[Value], values: Values, terms: Cotangents) -> None:
    for value, term in zip(values, terms, strict=True):
        if term is not None and value in wanted:
            cotangent_of[value] = cotangent_of[value] + term if value in cotangent_of else term


def jvp_graph(graph: Graph, inputs: Values, tangents: Tangents) -> tuple[Values, Tangents]:
    return jvp(lambda *arguments: replay(graph, arguments), inputs, tangents)


def capture(function: Function, inputs: Values) -> tuple[Graph, list[Value]]:
    """As `trace`, but the function also runs in the ordinary way, and outside a trace it sees the inputs' contents."""
    arguments, nodes, outputs = _record(function, inputs, [True] * len(inputs))
    for node in nodes:
        _emit(node)
    return cut(nodes, arguments, outputs)


def transpose_jvp(primitive: Primitive, inputs: Values, output: Value, cotangent: Value) -> Tangents:
    """The `vjp` of a primitive with one input, from its `jvp`.

    That is linear in the tangent, so its own reverse derivative, taken anywhere, is its transpose.
    """

    def linear(tangent: Value) -> Values:
        return [build.or_zeros(primitive.jvp(inputs, output, [tangent]), output)]

    return vjp(linear, [build.zeros(inputs[0])], [True])[1]([cotangent])


def active_outputs(graph: Graph, active: Flags) -> Flags:
    values = _active(graph.nodes, pick(graph.inputs, active))
    return [y in values for y in graph.outputs]


def useful_inputs(graph: Graph, useful: Flags) -> Flags:
    values = _useful(graph.nodes, pick(graph.outputs, useful))
    return [x in values for x in graph.inputs]


@unobserved
def _active(nodes: Iterable[Node], arguments: Values) -> set[Value]:
    active = set(arguments)
    for node in nodes:
        if node.primitive.differentiable and not active.isdisjoint(node.inputs):
            active.update([y for y in node.outputs if is_float(y.dtype)])
    return active


@unobserved
def _useful(nodes: Sequence[Node], outputs: Values) -> set[Value]:
    useful = {y for y in outputs if is_float(y.dtype)}
    for node in reversed(nodes):
        if node.primitive.differentiable and not useful.isdisjoint(node.outputs):
            useful.update([x for x in node.inputs if is_float(x.dtype)])
    return useful


def _record(function: Function, inputs: Values, active: Flags) -> tuple[Values, list[Node], Values]:
    """Run a function, and hold its nodes back from the enclosing tape. The caller emits or replaces each, in order."""
    arguments = merge(map(Alias(), pick(inputs, active)), active, inputs)
    nodes: list[Node] = []
    outer, tape.nodes = tape.nodes, nodes
    try:
        with varying.watching(pick(arguments, active)):
            return arguments, nodes, function(*arguments)
    finally:
        tape.nodes = outer


def _for_running_again(primitive: Nested) -> Nested:
    """Its rules compute its results afresh. Outside a trace it has run already, and must not print a second time."""
    return primitive if tape.tracing or not primitive.has_effects else primitive.map_graphs(without_effects)


def _emit(node: Node) -> None:
    if tape.nodes is not None:
        tape.nodes.append(node)


@unobserved
def _replace(node: Node, results: Values) -> None:
    """Define the outputs of a node that was held back as `results`, which equal them."""
    for result, output in zip(results, node.outputs, strict=True):
        _emit(Node(Alias(), (result,), (output,), node.origin))


@contextlib.contextmanager
def _deriving() -> Iterator[None]:
    """Let the block set `tape.origin`."""
    outer = tape.origin
    try:
        yield
    finally:
        tape.origin = outer
