"""The primitives that hold nested graphs."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar

import numpy as np

from wholestep._graph import build, derivatives, masking
from wholestep._graph.batching import batch_graph, dependent_outputs, dependents
from wholestep._graph.core import (
    Flags,
    Graph,
    Host,
    Tangents,
    Type,
    Value,
    Values,
    bind,
    evaluate_graph,
    replay,
    trace,
    without_effects,
)
from wholestep._graph.kinds import Nested, Pullback, pick, place
from wholestep._graph.residuals import SplitDerivative, split
from wholestep._graph.scalar import BOOL

T = TypeVar("T")
LoopBody: TypeAlias = Callable[[Values, Values], tuple[Values, Values]]  # from (carries, slices) to (carries, ys)


@dataclasses.dataclass(frozen=True)
class Loop(Nested):
    """Run `body` repeatedly. Each iteration passes its leading `carries` results on to the next.

    The inputs are (*constants, *carries, *xs) and the results are (*carries, *ys). The body has the same, with one
    slice along the first axis for each of the xs and ys.
    """

    body: Graph
    constants: int
    carries: int

    def push_forward(self, inputs: Values, tangents: Tangents) -> tuple[Values, Tangents]:
        active = self._fixed_point([t is not None for t in tangents], derivatives.active_outputs)
        active_outputs = derivatives.active_outputs(self.body, active)
        constants, carries, xs = self.parts(inputs)
        constant_dots, carry_dots, x_dots = self.parts(tangents)
        _, live_carries, live_xs = self.parts(active)
        count, live_ys = self.carries, active_outputs[self.carries :]

        def step(carry: Values, x: Values) -> tuple[Values, Values]:
            given = [*constant_dots, *place(carry[count:], live_carries), *place(x[len(xs) :], live_xs)]
            outputs, dots = derivatives.jvp_graph(self.body, [*constants, *carry[:count], *x[: len(xs)]], given)
            filled = list(map(build.or_zeros, dots, outputs))
            return (
                [*outputs[:count], *pick(filled[:count], live_carries)],
                [*outputs[count:], *pick(filled[count:], live_ys)],
            )

        start = [*carries, *pick(list(map(build.or_zeros, carry_dots, carries)), live_carries)]
        end, ys = self._rebuilt(step, start, [*xs, *(t for t in x_dots if t is not None)])
        dots = [*place(end[count:], live_carries), *place(ys[len(live_ys) :], live_ys)]
        return [*end[:count], *ys[: len(live_ys)]], dots

    def batch(self, inputs: Values, batched: Flags, size: int) -> Values:
        constants, carries, xs = self.parts(inputs)
        _, given, batched_xs = self.parts(batched)
        needs_batch_axis = self.parts(self._fixed_point(batched, dependent_outputs))[1]

        def add_batch_axes(carry: Values, has: Flags) -> Values:
            return build.all_batched(carry, [a or not b for a, b in zip(has, needs_batch_axis, strict=True)], size)

        def step(carry: Values, x: Values) -> tuple[Values, Values]:
            outputs, has = batch_graph(self.body, [*constants, *carry, *x], size)
            return add_batch_axes(outputs[: self.carries], has[: self.carries]), outputs[self.carries :]

        xs = [build.moveaxis(x, 0, 1) if has else x for x, has in zip(xs, batched_xs, strict=True)]
        end, ys = self._rebuilt(step, add_batch_axes(carries, given), xs)
        pairs = zip(ys, self.body.outputs[self.carries :], strict=True)
        return [*end, *(build.moveaxis(y, 1, 0) if y.ndim > one.ndim + 1 else y for y, one in pairs)]

    def _rebuilt(self, step: LoopBody, carries: Values, xs: Values) -> tuple[Values, Values]:
        """Apply a loop that iterates as this one does, with another body. Returns its carries and its ys."""
        raise NotImplementedError

    def parts(self, items: Sequence[T]) -> tuple[Sequence[T], Sequence[T], Sequence[T]]:
        """Split a sequence that has one item for each input into (constants, carries, xs)."""
        whole = self.constants + self.carries
        return items[: self.constants], items[self.constants : whole], items[whole:]

    def _fixed_point(self, flags: Flags, spread: Callable[[Graph, Flags], Flags]) -> Flags:
        """The fixed point of the inputs' flags: a carry is flagged if some iteration computes it from a flagged input.

        `spread` gives the flags of a graph's outputs from those of its inputs.
        """
        while True:
            constants, carries, xs = self.parts(flags)
            reached = spread(self.body, flags)[: self.carries]
            if all(pick(carries, reached)):
                return flags
            flags = [*constants, *(old or new for old, new in zip(carries, reached, strict=True)), *xs]


@dataclasses.dataclass(frozen=True)
class Scan(Loop):
    """A loop with one iteration for each slice of the xs, whose ys are stacked.

    With `reverse`, the last slice comes first, and the ys keep their places.
    """

    length: int
    reverse: bool = False

    def infer(self, *inputs: Value) -> list[Type]:
        whole = self.constants + self.carries
        expected = [x.type if i < whole else self._stacked(x) for i, x in enumerate(self.body.inputs)]
        carried = [x.type for x in self.body.outputs[: self.carries]]
        assert [x.type for x in inputs] == expected and carried == expected[self.constants : whole]
        return [*carried, *map(self._stacked, self.body.outputs[self.carries :])]

    def evaluate(self, *inputs: Host) -> list[Host]:
        whole = self.constants + self.carries
        constants, carries, xs = inputs[: self.constants], list(inputs[self.constants : whole]), inputs[whole:]
        ys = [np.empty(*self._stacked(y)) for y in self.body.outputs[self.carries :]]
        for step in range(self.length)[:: -1 if self.reverse else 1]:
            results = evaluate_graph(self.body, [*constants, *carries, *(x[step, ...] for x in xs)])
            carries = results[: self.carries]
            for y, result in zip(ys, results[self.carries :], strict=True):
                y[step] = result
        return [*carries, *ys]

    def linearize(self, inputs: Values, active: Flags, useful: Flags) -> tuple[Values, Pullback]:
        count, varies = self.carries, self._fixed_point(active, derivatives.active_outputs)
        # A carry needs a cotangent if it varies with an input and, in some later iteration, affects a useful result.
        useful = list(useful)
        while True:
            affects = self.parts(derivatives.useful_inputs(self.body, useful))[1]
            if all(pick(useful[:count], affects)):
                break
            useful[:count] = [old or new for old, new in zip(useful, affects, strict=False)]
        live_constants, varying_carries, live_xs = self.parts(varies)
        live_carries = [a and b for a, b in zip(varying_carries, useful, strict=False)]
        live_ys = useful[count:]
        derivative = split(self.body, [*live_constants, *live_carries, *live_xs], [*live_carries, *live_ys])
        constants, carries, xs = self.parts(inputs)
        constants = [*derivative.captured, *constants]

        # A residual is the same in every iteration, or is a slice of an input or a result, or else must be stacked.
        forward, whole = derivative.forward, len(constants) + count
        changes = dependents(forward.nodes, forward.inputs[len(constants) :])
        stacks = dict(zip(forward.inputs[whole:], xs, strict=True))
        fixed = [value for value in derivative.residuals if value not in changes]
        sliced = [value for value in derivative.residuals if value in changes]
        kept = [value for value in sliced if value not in stacks and value not in forward.outputs[count:]]
        saving = derivative.computing(forward.inputs, [*forward.outputs, *kept])
        results = bind(Scan(saving, len(constants), count, self.length, self.reverse), [*constants, *carries, *xs])
        stacks.update(zip(saving.outputs[count:], results[count:], strict=True))
        outputs, carried = results[: len(forward.outputs)], sum(live_carries)

        def pullback(cotangents: Tangents) -> Tangents:
            known = replay(without_effects(derivative.computing(forward.inputs[: len(constants)], fixed)), constants)
            seeds = list(map(build.or_zeros, cotangents, outputs))

            def step(carry: Values, x: Values) -> tuple[Values, Values]:
                residuals = dict(zip([*fixed, *sliced], [*known, *x[: len(sliced)]], strict=True))
                found = derivative.backward(
                    [residuals[r] for r in derivative.residuals], [*carry[:carried], *x[len(sliced) :]]
                )
                to_constants, to_carries, to_xs = self.parts(list(map(build.or_zeros, found, self.body.inputs)))
                sums = [
                    build.apply("add", *pair)
                    for pair in zip(carry[carried:], pick(to_constants, live_constants), strict=True)
                ]
                return [*pick(to_carries, live_carries), *sums], pick(to_xs, live_xs)

            start = [
                *pick(seeds[:count], live_carries),
                *map(build.zeros, pick(inputs[: self.constants], live_constants)),
            ]
            slices = [*(stacks[value] for value in sliced), *pick(seeds[count:], live_ys)]
            end, ys = scan(step, start, slices, self.length, not self.reverse)
            return [*place(end[carried:], live_constants), *place(end[:carried], live_carries), *place(ys, live_xs)]

        return outputs, pullback

    def _rebuilt(self, step: LoopBody, carries: Values, xs: Values) -> tuple[Values, Values]:
        return scan(step, carries, xs, self.length, self.reverse)

    def _stacked(self, one: Value) -> Type:
        return Type((self.length, *one.shape), one.dtype)


@dataclasses.dataclass(frozen=True)
class Cond(Nested):
    """Run one of two graphs, by a boolean scalar, on the remaining inputs. The other does not run."""

    if_true: Graph
    if_false: Graph

    def infer(self, predicate: Value, *operands: Value) -> list[Type]:
        results = [x.type for x in self.if_true.outputs]
        assert predicate.type == ((), BOOL) and results == [x.type for x in self.if_false.outputs]
        for branch in (self.if_true, self.if_false):
            assert [x.type for x in branch.inputs] == [x.type for x in operands]
        return results

    def evaluate(self, predicate: Host, *operands: Host) -> list[Host]:
        return evaluate_graph(self.if_true if predicate else self.if_false, operands)

    def push_forward(self, inputs: Values, tangents: Tangents) -> tuple[Values, Tangents]:
        active = [t is not None for t in tangents[1:]]
        either = zip(*(derivatives.active_outputs(graph, active) for graph in self.graphs), strict=True)
        active_outputs = [any(pair) for pair in either]

        def run(graph: Graph) -> Values:
            outputs, dots = derivatives.jvp_graph(graph, inputs[1:], tangents[1:])
            return [*outputs, *pick(list(map(build.or_zeros, dots, outputs)), active_outputs)]

        results = cond(inputs[0], lambda: run(self.if_true), lambda: run(self.if_false))
        return results[: len(active_outputs)], place(results[len(active_outputs) :], active_outputs)

    def linearize(self, inputs: Values, active: Flags, useful: Flags) -> tuple[Values, Pullback]:
        predicate, operands, count = inputs[0], inputs[1:], len(useful)
        sides = [split(graph, active[1:], useful) for graph in self.graphs]
        given = [dict(zip(half.forward.inputs, [*half.captured, *operands], strict=True)) for half in sides]
        kept = [[value for value in sides[side].residuals if value not in given[side]] for side in (0, 1)]

        def forward(side: int) -> Values:
            # Both branches must return the same types, so each fills the other's residuals with zeros.
            half, blanks = sides[side], list(map(build.zeros, kept[1 - side]))
            saving = half.computing(half.forward.inputs, [*half.forward.outputs, *kept[side]])
            results = replay(saving, [*half.captured, *operands])
            return [*results, *blanks] if side == 0 else [*results[:count], *blanks, *results[count:]]

        results = cond(predicate, lambda: forward(0), lambda: forward(1))
        known = {**given[0], **given[1], **dict(zip([*kept[0], *kept[1]], results[count:], strict=True))}

        def pullback(cotangents: Tangents) -> Tangents:
            def backward(half: SplitDerivative) -> Values:
                seeds = pick(list(map(build.or_zeros, cotangents, results)), useful)
                found = half.backward([known[value] for value in half.residuals], seeds)
                return pick(list(map(build.or_zeros, found, operands)), active[1:])

            return place(cond(predicate, lambda: backward(sides[0]), lambda: backward(sides[1])), active)

        return results[:count], pullback

    def batch(self, inputs: Values, batched: Flags, size: int) -> Values:
        predicate, *operands = inputs
        if batched[0]:
            return self._batch_each_side(predicate, operands, batched[1:])
        either = zip(*(dependent_outputs(graph, batched[1:]) for graph in self.graphs), strict=True)
        needs_batch_axis = [any(pair) for pair in either]

        def run(graph: Graph) -> Values:
            outputs, has = batch_graph(graph, operands, size)
            return build.all_batched(outputs, [a or not b for a, b in zip(has, needs_batch_axis, strict=True)], size)

        return cond(predicate, lambda: run(self.if_true), lambda: run(self.if_false))

    def _batch_each_side(self, predicate: Value, operands: Values, batched: Flags) -> Values:
        """Each example has its own predicate, so each branch runs on the whole batch, unless no example takes it.

        An operand that both branches update or pass on goes through one and then the other, and needs no `select`.
        """
        true, false = (masking.updated_inputs(graph, batched) for graph in self.graphs)
        sources = [
            a if a == b and a not in true[:n] else None for n, (a, b) in enumerate(zip(true, false, strict=True))
        ]
        kept = [source is not None for source in sources]

        def run_where(taken: Value, branch: Graph, given: Values) -> Values:
            def skip() -> Values:
                pairs = zip(sources, branch.outputs, strict=True)
                return [build.full((taken.size, *y.shape), 0, y.dtype) if n is None else given[n] for n, y in pairs]

            anyone = build.reduce("max", taken, [0])
            return cond(anyone, lambda: masking.batch_where(taken, branch, given, batched, kept), skip)

        first = run_where(predicate, self.if_true, operands)
        updated = dict(zip(sources, first, strict=True))
        second = run_where(
            build.apply("not", predicate), self.if_false, [updated.get(n, x) for n, x in enumerate(operands)]
        )
        return [b if keep else masking.choose(predicate, a, b) for a, b, keep in zip(first, second, kept, strict=True)]


def scan(step: LoopBody, carries: Values, xs: Values, length: int, reverse: bool) -> tuple[Values, Values]:
    """Apply a `Scan` of `step(carries, slices) -> (carries, ys)`. What `step` takes from outside is constant."""
    count = len(carries)

    def flat(*arguments: Value) -> Values:
        carry, ys = step(arguments[:count], arguments[count:])
        return [*carry, *ys]

    body, constants = trace(flat, [*(x.type for x in carries), *(Type(x.shape[1:], x.dtype) for x in xs)])
    results = bind(Scan(body, len(constants), count, length, reverse), [*constants, *carries, *xs])
    return results[:count], results[count:]


def cond(predicate: Value, if_true: Callable[[], Values], if_false: Callable[[], Values]) -> Values:
    """Apply a `Cond` of two functions. What either takes from outside is an operand."""
    traced = [trace(branch, []) for branch in (if_true, if_false)]
    operands = list(dict.fromkeys(value for _, captured in traced for value in captured))
    branches = []
    for graph, captured in traced:
        own = dict(zip(captured, graph.inputs, strict=True))
        branches.append(Graph(tuple(own.get(x) or Value(*x.type) for x in operands), graph.nodes, graph.outputs))
    return bind(Cond(*branches), [predicate, *operands])
