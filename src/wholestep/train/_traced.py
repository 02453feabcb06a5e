"""One step as the trainer traces it: the user's step, with its rate set, its loss weighed and its work shared out."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import wholestep as ws
from wholestep import optim
from wholestep._base.errors import DTypeError
from wholestep._graph import build
from wholestep._graph.core import Graph, Value, Values, replay, trace, without_effects
from wholestep._transforms.parts import Parts, is_array
from wholestep.train import _window
from wholestep.train._agreement import check_program
from wholestep.train._examples import batch_layouts
from wholestep.train._formula import Kind
from wholestep.train._objective import scalar_loss
from wholestep.train._partition import Share
from wholestep.train._ranks import Ranks
from wholestep.train._state import TrainState
from wholestep.train._weighing import Descriptions, Scales, Weighed


@dataclasses.dataclass(frozen=True)
class TracedStep:
    step: Callable[..., Any]
    ranks: Ranks
    batch_axis: int | None

    def __call__(self, state: TrainState, batch: Any, rate: Any) -> tuple[TrainState, ws.Array, str]:
        """The next state, the step's part of an `Outcome`'s columns, and its `Description` as JSON."""
        if self.ranks.size == 1:
            return self._whole(state, batch, rate)
        result, graph, inputs = _staged(lambda: self._whole(state, batch, rate))
        sizes, arrays = Descriptions()[result.tree[2]].sizes, Parts(batch, is_array).values
        # The state is compared between epochs and the batch as it is read. A rate that a callback set is in the state.
        known = {*Parts((state, batch)).values}
        own_rate = optim.learning_rate(state.optimizer, state.opt_state)
        constants = [x for x in inputs if x not in known] + ([] if own_rate is None else [own_rate._value])
        zero = check_program(self.ranks, graph, constants)
        if sizes.examples < self.ranks.size:  # some share would be empty, so every rank takes the whole batch
            outputs: Values = replay(graph, inputs)
        else:
            layouts = dict(zip(arrays, batch_layouts(arrays, sizes.axis or 0, sizes.examples), strict=True))
            share = Share(sizes.examples, self.ranks.rank, self.ranks.size, self.ranks.total)
            outputs = share.run(graph, inputs, [layouts.get(x) for x in inputs])
        state, report, text = result.rebuild(outputs)
        return state, report + zero.astype(report.dtype), text

    def loss(self, state: TrainState, batch: Any) -> ws.Array:
        """The step's loss alone, on the whole batch."""
        with Scales(batch, self.batch_axis).watching():
            result, graph, inputs = _staged(lambda: self._checked(state, batch)[1])
        loss: ws.Array = result.rebuild(replay(without_effects(graph), inputs))
        return loss

    def _whole(self, state: TrainState, batch: Any, rate: Any) -> tuple[TrainState, ws.Array, str]:
        if not _window.is_weighted(state):
            return self._weighed(state, batch, rate)[:3]
        # The gradient's weight is read from the loss, which the step returns only after it has applied the gradient.
        # So the step is traced with a placeholder, and the part of its graph that gives the weight is then put first.
        placeholder = Value((2,), np.dtype(np.float32))

        def step() -> tuple[TrainState, ws.Array, str, ws.Array | None]:
            weight, is_sum = ws.unstack(ws.Array(placeholder))
            return self._weighed(_window.before_step(state, weight, is_sum > 0, rate), batch, rate)

        result, graph, inputs = _staged(step)

        def run(graph: Graph, weight: Value) -> Values:
            return replay(graph, [weight if x is placeholder else x for x in inputs])

        weighing = without_effects(dataclasses.replace(graph, outputs=graph.outputs[-1:]))
        (weight,) = run(weighing, build.full(placeholder.shape, 1, placeholder.dtype))
        state, report, text, _ = result.rebuild(run(graph, weight))
        return state, report, text

    def _weighed(self, state: TrainState, batch: Any, rate: Any) -> tuple[TrainState, ws.Array, str, ws.Array | None]:
        """What `__call__` returns, and under `accumulate` the gradient's weight and whether it is a sum's."""
        if rate is not None:
            state = state.replace(opt_state=optim.with_learning_rate(state.opt_state, rate))
        used = optim.learning_rate(state.optimizer, state.opt_state)
        with (scales := Scales(batch, self.batch_axis)).watching():
            after, loss = self._checked(state, batch)
            weighed = scales.weigh(loss, lambda other: self._checked(state, other)[1])
        if rate is not None:
            after = after.replace(opt_state=optim.with_learning_rate(after.opt_state, None))
        weight: ws.Array | None = None
        proportional: Sequence[int] = ()
        if _window.is_weighted(state):
            after, weight = _window.after_step(after, by_term=scales.accumulated_by_term), _gradient_weight(weighed)
            if not scales.accumulated_by_term and len(weighed.formula.code) > 1:
                _window.require_one_weight(weighed)
                proportional = weighed.varying
        report = weighed.report(loss, ws.asarray(np.nan if used is None else used, dtype=ws.float32))
        return after, report, scales.describe(loss, weighed, proportional), weight

    def _checked(self, state: TrainState, batch: Any) -> tuple[TrainState, ws.Array]:
        result = self.step(state, *batch)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], TrainState)):
            got = (
                f"({', '.join(type(x).__name__ for x in result)})" if isinstance(result, tuple) else repr(type(result))
            )
            raise DTypeError(f"The trainer's step must return (state, loss), got {got}.")
        return result[0], scalar_loss(result[1], "the step")


def _gradient_weight(weighed: Weighed) -> ws.Array:
    first = next(iter(weighed.varying), 0)
    is_sum = weighed.formula.terms[first].kind is Kind.SUM
    return ws.stack([weighed.weights[first], ws.asarray(is_sum, dtype=ws.float32)])


def _staged(function: Callable[[], Any]) -> tuple[Parts, Graph, Values]:
    """A function's result and graph, and the graph's inputs, which are all the arrays that it uses. Nothing runs."""
    results = []

    def flat() -> Values:
        results.append(Parts(function()))
        return results[0].values

    graph, inputs = trace(flat, [])
    return results[0], graph, inputs
