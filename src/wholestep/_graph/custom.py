"""Functions whose derivative the user gives. To everything but a derivative, each is just its body."""

import dataclasses
from collections.abc import Callable
from typing import TypeAlias

from wholestep._base.errors import TraceError
from wholestep._graph import build, derivatives
from wholestep._graph.batching import batch_function, batch_graph
from wholestep._graph.call import Call
from wholestep._graph.core import (
    Flags,
    Graph,
    Tangents,
    Value,
    Values,
)
from wholestep._graph.kinds import Pullback, pick, place
from wholestep._graph.scalar import is_float

# Rules take every input of the node, the captured ones first, and no tangent or cotangent that they see is None.
JvpRule: TypeAlias = Callable[[Values, Values], tuple[Values, Values]]
Backward: TypeAlias = Callable[[Values, Values], Values]  # from (residuals, cotangents)
VjpRule: TypeAlias = Callable[[Values], tuple[Values, Values, Backward]]  # gives (outputs, residuals, backward)


@dataclasses.dataclass(frozen=True)
class Custom(Call):
    """The first `captured` inputs are arrays that the function took from outside, which its rule knows nothing of."""

    captured: int

    def _check_closure(self, active: Flags) -> None:
        if any(active[: self.captured]):
            raise TraceError(
                f"{self.name} has a custom derivative, but uses an array from outside that is being differentiated. "
                "Pass that array as an argument, so that the rule can account for it."
            )

    def _batched_results(self, inputs: Values, size: int) -> Values:
        # A batched rule gives every result a batch axis, so the body must do the same.
        return build.all_batched(*batch_graph(self.body, inputs, size), size)


@dataclasses.dataclass(frozen=True)
class CustomJvp(Custom):
    rule: JvpRule = dataclasses.field(repr=False)

    def push_forward(self, inputs: Values, tangents: Tangents) -> tuple[Values, Tangents]:
        self._check_closure([tangent is not None for tangent in tangents])
        return self.rule(inputs, list(map(build.or_zeros, tangents, inputs)))

    def linearize(self, inputs: Values, active: Flags, useful: Flags) -> tuple[Values, Pullback]:
        self._check_closure(active)

        def joint(*tangents: Value) -> Values:
            outputs, dots = self.rule(inputs, tangents)
            return [*outputs, *dots]

        # The rule is linear in the tangents, so its reverse derivative at zero is its transpose.
        count = len(useful)
        results, pullback = derivatives.vjp(joint, list(map(build.zeros, inputs)), active, [*[False] * count, *useful])
        return results[:count], lambda cotangents: pullback([*[None] * count, *cotangents])

    def _with_batched_body(self, body: Graph, batched: Flags, size: int) -> Call:
        def one(*values: Value) -> Values:
            outputs, dots = self.rule(values[: len(batched)], values[len(batched) :])
            return [*outputs, *dots]

        def rule(primals: Values, tangents: Values) -> tuple[Values, Values]:
            results = build.all_batched(*batch_function(one, [*primals, *tangents], [*batched, *batched], size), size)
            return results[: len(self.body.outputs)], results[len(self.body.outputs) :]

        return dataclasses.replace(self, body=body, rule=rule)


@dataclasses.dataclass(frozen=True)
class CustomVjp(Custom):
    """`in_rule` marks the call that a forward rule makes to its own function."""

    rule: VjpRule = dataclasses.field(repr=False)
    in_rule: bool = False

    def push_forward(self, inputs: Values, tangents: Tangents) -> tuple[Values, Tangents]:
        if not self.in_rule:
            raise TraceError(
                f"{self.name} is a custom_vjp function, which has no forward-mode derivative. "
                "Use grad, vjp or jacrev, or define it with custom_jvp, which serves both modes."
            )
        # This is forward mode over reverse mode, as in a Hessian. Transposing the pullback gives the tangents.
        active, useful = [t is not None for t in tangents], [is_float(y.dtype) for y in self.body.outputs]
        outputs, pullback = self.linearize(inputs, active, useful)

        def backward(*cotangents: Value) -> Values:
            return list(map(build.or_zeros, pullback(cotangents), inputs))

        return outputs, derivatives.vjp(backward, list(map(build.zeros, outputs)), useful)[1](tangents)

    def linearize(self, inputs: Values, active: Flags, useful: Flags) -> tuple[Values, Pullback]:
        self._check_closure(active)
        outputs, residuals, backward = self.rule(inputs)

        def pullback(cotangents: Tangents) -> Tangents:
            return place(pick(backward(residuals, list(map(build.or_zeros, cotangents, outputs))), active), active)

        return outputs, pullback

    def _with_batched_body(self, body: Graph, batched: Flags, size: int) -> Call:
        count = len(self.body.outputs)

        def rule(primals: Values) -> tuple[Values, Values, Backward]:
            backwards = []

            def forward_one(*values: Value) -> Values:
                outputs, residuals, backward = self.rule(values)
                backwards.append(backward)
                return [*outputs, *residuals]

            results, has = batch_function(forward_one, primals, batched, size)

            def backward(residuals: Values, cotangents: Values) -> Values:
                def one(*values: Value) -> Values:
                    return backwards[0](values[count:], values[:count])

                found = batch_function(one, [*cotangents, *residuals], [*[True] * count, *has[count:]], size)
                # An input that the examples share gets the sum of their cotangents.
                pairs = zip(build.all_batched(*found, size), batched, strict=True)
                return [x if own else build.reduce("add" if is_float(x.dtype) else "max", x, [0]) for x, own in pairs]

            return build.all_batched(results[:count], has[:count], size), results[count:], backward

        return dataclasses.replace(self, body=body, rule=rule)
