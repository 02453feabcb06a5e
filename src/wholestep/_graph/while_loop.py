"""The loop whose number of iterations is known only when it ends."""

from collections.abc import Callable

from wholestep._base.errors import TraceError
from wholestep._graph import build, derivatives
from wholestep._graph.batching import dependent_outputs
from wholestep._graph.control import Loop, LoopBody
from wholestep._graph.core import Alias, Flags, Host, Tangents, Type, Value, Values, bind, evaluate_graph, trace
from wholestep._graph.kinds import Pullback, pick
from wholestep._graph.masking import batch_where, choose, updated_inputs
from wholestep._graph.scalar import BOOL


class While(Loop):
    """A loop that runs for as long as its first carry, a boolean scalar, is true. It has no xs and no ys.

    The body therefore ends by computing the condition for the next iteration, and the caller computes the first one.
    """

    def infer(self, *inputs: Value) -> list[Type]:
        types = [x.type for x in inputs]
        carried = types[self.constants :]
        assert types == [x.type for x in self.body.inputs] and carried == [y.type for y in self.body.outputs]
        assert len(carried) == self.carries and carried[0] == ((), BOOL)
        return carried

    def evaluate(self, *inputs: Host) -> list[Host]:
        constants, carries = inputs[: self.constants], list(inputs[self.constants :])
        while carries[0]:
            carries = evaluate_graph(self.body, [*constants, *carries])
        return carries

    def linearize(self, inputs: Values, active: Flags, useful: Flags) -> tuple[Values, Pullback]:
        if any(pick(self.parts(self._fixed_point(active, derivatives.active_outputs))[1], useful)):
            raise _no_reverse_mode()
        return bind(self, inputs), lambda cotangents: [None] * len(inputs)

    def batch(self, inputs: Values, batched: Flags, size: int) -> Values:
        if not self._fixed_point(batched, dependent_outputs)[self.constants]:
            return super().batch(inputs, batched, size)
        # Each example has its own condition. The loop runs until the last one ends, and the others keep their carries.
        constants, flags = inputs[: self.constants], [*batched[: self.constants], *[True] * self.carries]
        kept = [source == self.constants + n for n, source in enumerate(updated_inputs(self.body, flags))]

        def with_condition(carries: Values) -> Values:
            return [build.reduce("max", carries[0], [0]), *carries]

        def step(carries: Values) -> Values:
            running, old = carries[1], carries[1:]
            new = batch_where(running, self.body, [*constants, *old], flags, kept)
            return with_condition(
                [a if keep else choose(running, a, b) for a, b, keep in zip(new, old, kept, strict=True)]
            )

        start = build.all_batched(inputs[self.constants :], batched[self.constants :], size)
        return while_loop(step, with_condition(start))[1:]

    def _rebuilt(self, step: LoopBody, carries: Values, xs: Values) -> tuple[Values, Values]:
        return while_loop(lambda values: step(values, [])[0], carries), []


class ForwardOnly(Alias):
    """Marks a result of a `while_loop` that ran in Python, so that reverse mode refuses it as it refuses a `While`."""

    def jvp(self, inputs: Values, output: Value, tangents: Tangents) -> Value:
        return self(build.or_zeros(tangents[0], output))

    def vjp(self, inputs: Values, output: Value, cotangent: Value, wanted: Flags) -> Tangents:
        raise _no_reverse_mode()


def while_loop(step: Callable[[Values], Values], carries: Values) -> Values:
    """Apply a `While` of `step(carries) -> carries`. What `step` takes from outside is constant."""
    body, constants = trace(lambda *values: step(values), [x.type for x in carries])
    return bind(While(body, len(constants), len(carries)), [*constants, *carries])


def _no_reverse_mode() -> TraceError:
    return TraceError(
        "while_loop has no reverse-mode derivative, and neither has a fori_loop whose bounds are traced arrays: "
        "the backward pass must save values from each iteration, so it needs their number while tracing. Use scan "
        "with a fixed length (and cond to skip the iterations after the last), give fori_loop Python ints, or use "
        "forward mode: jvp or jacfwd."
    )
