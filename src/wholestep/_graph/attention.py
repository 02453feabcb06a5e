"""Attention and its gradient as named calls, so that a target can compute them without storing every score.

The inputs start with the queries [*batch, L, E], the keys [*batch, S, E] and the values [*batch, S, width]. The
*operands* follow, which are the masks and then whatever dropout needs. Each operand has as many axes as the scores
[*batch, L, S], and broadcasts to them.
"""

import dataclasses
from collections.abc import Callable

from wholestep._graph import build, derivatives
from wholestep._graph.batching import batch_graph
from wholestep._graph.call import Call
from wholestep._graph.core import DType, Flags, Graph, Tangents, Value, Values, bind, trace
from wholestep._graph.kinds import Pullback

_ATTENDED = 3  # the queries, keys and values


@dataclasses.dataclass(frozen=True)
class Weighting:
    """How the products of queries and keys become weights.

    The first `masks` operands apply in order. A boolean one hides a key where it is false, and a floating one is added.
    `dropout` takes weights and the other operands, all of one shape. It is elementwise, and linear in the weights.
    """

    scale: float
    is_causal: bool
    masks: int
    operand_dtype: DType | None  # that of every product
    dropout: Callable[..., Value] | None = dataclasses.field(repr=False)


@dataclasses.dataclass(frozen=True)
class AttentionCall(Call):
    """The weighting fixes what the body computes, so two calls that differ only in their bodies are equal."""

    body: Graph = dataclasses.field(compare=False)
    weighting: Weighting
    operands: int

    def batch(self, inputs: Values, batched: Flags, size: int) -> Values:
        """The examples become one more batch axis, along which an operand that they share is broadcast."""
        shared = [not has and 0 <= position - _ATTENDED < self.operands for position, has in enumerate(batched)]
        whole = build.all_batched(inputs, batched, size)
        lifted = [build.reshape(x, (1, *x.shape)) if s else y for x, y, s in zip(inputs, whole, shared, strict=True)]

        def run(*arguments: Value) -> Values:
            given = [build.reshape(x, x.shape[is_shared:]) for x, is_shared in zip(arguments, shared, strict=True)]
            return build.all_batched(*batch_graph(self.body, given, size), size)

        return bind(dataclasses.replace(self, body=trace(run, [x.type for x in lifted])[0]), lifted)


class Attention(AttentionCall):
    """The results are the mixed values [*batch, L, width], and a `peak` and a `factor` [*batch, L, 1].

    A weight is `exp(score - peak) * factor`. The two are kept apart, because a mask of -1e9 would swallow the logarithm
    of the factor. A query that may see nothing has zero for both.
    """

    def linearize(self, inputs: Values, active: Flags, useful: Flags) -> tuple[Values, Pullback]:
        if any(active[_ATTENDED:]):  # The gradient of a learned mask comes from the body.
            return super().linearize(inputs, active, useful)
        outputs = bind(self, inputs)

        def gradients(*arguments: Value) -> Values:
            given, varied = arguments[: len(inputs)], [position < _ATTENDED for position in range(len(inputs))]
            _, pullback = derivatives.vjp(self.expand, given, varied, [True, False, False])
            return list(map(build.or_zeros, pullback([arguments[-1], None, None]), given[:_ATTENDED]))

        def pullback(cotangents: Tangents) -> Tangents:
            if cotangents[0] is None:
                return [None] * len(inputs)
            given = [*inputs, *outputs, cotangents[0]]
            body, _ = trace(gradients, [x.type for x in given])
            found = bind(AttentionGradient(f"gradient of {self.name}", body, self.weighting, self.operands), given)
            return [found[position] if wanted else None for position, wanted in enumerate(active)]

        return outputs, pullback


class AttentionGradient(AttentionCall):
    """The cotangents of the queries, keys and values, from an `Attention`'s inputs, its results and one cotangent.

    The body ignores those results and starts from the inputs, so its own derivatives are right to any order.
    """
