"""Rematerialisation: a call whose reverse derivative runs the body again, and so keeps only the body's inputs."""

import dataclasses
from collections.abc import Callable

from wholestep._graph import build, derivatives
from wholestep._graph.call import Call, apply_call
from wholestep._graph.core import Flags, Graph, Tangents, Values, replay
from wholestep._graph.kinds import Pullback, pick, place
from wholestep._graph.residuals import split


@dataclasses.dataclass(frozen=True)
class Remat(Call):
    """Every derivative of it is made of `Remat` calls too, so that derivatives of higher order also save memory.

    `prevent_cse` puts the recomputation behind a barrier.
    """

    prevent_cse: bool

    def push_forward(self, inputs: Values, tangents: Tangents) -> tuple[Values, Tangents]:
        count = len(self.body.outputs)
        moving: list[bool] = []

        def results_and_tangents() -> Values:
            outputs, dots = derivatives.jvp_graph(self.body, inputs, tangents)
            moving.extend(dot is not None for dot in dots)
            return [*outputs, *(dot for dot in dots if dot is not None)]

        results = self._apply(results_and_tangents, barrier=self.barrier)
        return results[:count], place(results[count:], moving)

    def linearize(self, inputs: Values, active: Flags, useful: Flags) -> tuple[Values, Pullback]:
        halves = split(self.body, active, useful)
        forward, operands = halves.forward, [*halves.captured, *inputs]
        results = halves.computing(forward.inputs, forward.outputs)
        residuals = halves.computing(forward.inputs, halves.residuals)
        outputs = self._apply(lambda: replay(results, operands), barrier=self.barrier)

        def pullback(cotangents: Tangents) -> Tangents:
            nonzero: list[bool] = []

            def recompute_and_pull_back() -> Values:
                seeds = list(map(build.or_zeros, pick(cotangents, useful), pick(outputs, useful)))
                found = halves.backward(replay(residuals, operands), seeds)
                nonzero.extend(cotangent is not None for cotangent in found)
                return [cotangent for cotangent in found if cotangent is not None]

            return place(self._apply(recompute_and_pull_back, barrier=self.prevent_cse), nonzero)

        return outputs, pullback

    def _with_batched_body(self, body: Graph, batched: Flags, size: int) -> Call:
        return dataclasses.replace(self, body=body)

    def _apply(self, function: Callable[[], Values], *, barrier: bool) -> Values:
        """Apply a call like this one, whose body is `function` and whose inputs are all that it uses."""
        return apply_call(function, [], lambda body, _: dataclasses.replace(self, body=body, barrier=barrier))
