"""Named subgraphs. A call's body defines what it means, so every transform and every device can fall back on it."""

import dataclasses
from collections.abc import Callable

from wholestep._graph import derivatives
from wholestep._graph.batching import batch_graph
from wholestep._graph.core import (
    Flags,
    Graph,
    Host,
    Node,
    Tangents,
    Type,
    Value,
    Values,
    bind,
    cut,
    evaluate_graph,
    record,
    replay,
    tape,
    trace,
)
from wholestep._graph.kinds import Nested, Pullback


@dataclasses.dataclass(frozen=True)
class Call(Nested):
    """Run `body` on the inputs. The compiler inlines it, unless one of the target's rewrites does better.

    `name` is for people to read. A rewrite recognises an operation by its subclass of `Call`, which also holds the
    operation's parameters, so that no name that a user gives a function can change what it computes.

    With `barrier`, the compiler neither shares the body's work with equal work elsewhere, nor runs it early.
    """

    name: str
    body: Graph
    barrier: bool = dataclasses.field(default=False, kw_only=True)

    def infer(self, *inputs: Value) -> list[Type]:
        assert [x.type for x in inputs] == [x.type for x in self.body.inputs]
        return [y.type for y in self.body.outputs]

    def evaluate(self, *inputs: Host) -> list[Host]:
        return evaluate_graph(self.body, inputs)

    def expand(self, *inputs: Value) -> Values:
        return replay(self.body, inputs)

    def push_forward(self, inputs: Values, tangents: Tangents) -> tuple[Values, Tangents]:
        return derivatives.jvp(self.expand, inputs, tangents)

    def linearize(self, inputs: Values, active: Flags, useful: Flags) -> tuple[Values, Pullback]:
        return derivatives.vjp(self.expand, inputs, active, useful)

    def batch(self, inputs: Values, batched: Flags, size: int) -> Values:
        body, _ = trace(lambda *xs: self._batched_results(xs, size), [x.type for x in inputs])
        return bind(self._with_batched_body(body, batched, size), inputs)

    def _batched_results(self, inputs: Values, size: int) -> Values:
        """The results for a batch. Those that all examples share have no batch axis."""
        return batch_graph(self.body, inputs, size)[0]

    def _with_batched_body(self, body: Graph, batched: Flags, size: int) -> "Call":
        """The call that runs a batched body. It is a plain call, unless a subclass can describe a batch."""
        return Call(self.name, body, barrier=self.barrier)


def apply_call(function: Callable[..., Values], inputs: Values, make: Callable[[Graph, Values], Call]) -> Values:
    """Apply the primitive `make(body, captured)`. Outside a trace, `function` sees the inputs' contents.

    `captured` lists the values that `function` took from outside. They are the first inputs of `body`.
    """
    if tape.tracing:
        body, captured = trace(function, [x.type for x in inputs])
        return bind(make(body, captured), [*captured, *inputs])
    arguments = [Value(x.shape, x.dtype, x.data) for x in inputs]
    nodes: list[Node] = []
    outer, tape.nodes = tape.nodes, nodes
    try:
        results = function(*arguments)
    finally:
        tape.nodes = outer
    body, captured = cut(nodes, arguments, results)
    outputs = tuple(Value(y.shape, y.dtype, y.data) for y in results)
    record(make(body, captured), [*captured, *inputs], outputs)
    return outputs
