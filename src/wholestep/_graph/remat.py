"""Rematerialisation: a call whose reverse derivative runs the body again, and so keeps only the body's inputs."""

import dataclasses
from collections.abc import Callable
from typing import cast

from wholestep._graph import derivatives
from wholestep._graph.call import Call
from wholestep._graph.core import Flags, Graph, Tangents, Value, Values, bind, cut, replay, tracing, without_effects
from wholestep._graph.cotangents import Cotangent
from wholestep._graph.derivatives import Cotangents, MaskedPullback
from wholestep._graph.kinds import Pullback, place


@dataclasses.dataclass(frozen=True)
class Remat(Call):
    """Every derivative of it is made of `Remat` calls too, so that derivatives of higher order also save memory.

    `prevent_cse` puts the recomputation behind a barrier.
    """

    prevent_cse: bool

    def push_forward(self, inputs: Values, tangents: Tangents) -> tuple[Values, Tangents]:
        def results_and_tangents() -> Tangents:
            outputs, dots = derivatives.jvp(self.expand, inputs, tangents)
            return [*outputs, *dots]

        results, count = self._apply(results_and_tangents, barrier=self.barrier), len(self.body.outputs)
        return cast(Values, results[:count]), results[count:]

    def linearize(self, inputs: Values, active: Flags, useful: Flags) -> tuple[Values, Pullback]:
        # The forward pass is recorded once, on placeholders. The results and the residuals are each cut from it.
        arguments = [Value(*x.type) for x in inputs]
        with tracing() as forward:
            results, inner = derivatives.vjp(self.expand, arguments, active, useful)

        def compute(values: Values, *, again: bool) -> Values:
            graph, captured = cut(forward, arguments, values)
            return replay(without_effects(graph) if again else graph, [*captured, *inputs])

        def pullback(cotangents: Cotangents) -> Cotangents:
            def recompute_and_pull_back() -> Tangents:
                with tracing() as nodes:
                    found = inner.masked(cotangents)
                parts = [*(x and x.value for x in found), *(x and x.mask for x in found)]
                backward, residuals = cut(nodes, [], [x for x in parts if x])
                return place(replay(backward, compute(residuals, again=True)), [x is not None for x in parts])

            parts = self._apply(recompute_and_pull_back, barrier=self.prevent_cse)
            pairs = zip(parts[: len(inputs)], parts[len(inputs) :], strict=True)
            return [Cotangent(value, value, mask) if value else None for value, mask in pairs]

        outputs = self._apply(lambda: compute(results, again=False), barrier=self.barrier)
        return cast(Values, outputs), MaskedPullback(pullback)

    def _with_batched_body(self, body: Graph, batched: Flags, size: int) -> Call:
        return dataclasses.replace(self, body=body)

    def _apply(self, function: Callable[[], Tangents], *, barrier: bool) -> Tangents:
        """Apply a call like this one, whose body is `function` and whose inputs are all the values that it uses."""
        with tracing() as nodes:
            results = function()
        body, inputs = cut(nodes, [], [y for y in results if y])
        outputs = bind(dataclasses.replace(self, body=body, barrier=barrier), inputs)
        return place(outputs, [y is not None for y in results])
