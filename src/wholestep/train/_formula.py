"""A loss as a formula in means and sums over the batch.

The loss of several batches taken as one is the same formula, in the means and sums over all of them. The formula is
read from the last few nodes of the loss's graph, those that work on single numbers. A loss from `nn` has a stated
denominator, and so has a sum that is divided by a count of the data. A sum that is divided by nothing is a sum over
the batch, and any other part is a mean over the examples.
"""

import dataclasses
import enum
import functools
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import wholestep as ws
from wholestep._base.errors import TraceError
from wholestep._graph import build
from wholestep._graph.batching import dependents
from wholestep._graph.call import Call
from wholestep._graph.control import Cond, Scan
from wholestep._graph.core import (
    Alias,
    Graph,
    Node,
    StopGradient,
    Value,
    Values,
    live_nodes,
    replay,
    tape,
    without_effects,
)
from wholestep._graph.custom import Custom
from wholestep._graph.kinds import pick
from wholestep._graph.movement import Concat, Reshape
from wholestep._graph.reduction import Reduce
from wholestep._graph.scalar import Cast, Literal, Map, is_float
from wholestep.nn._denominators import Denominator
from wholestep.train._summands import Summands

T = TypeVar("T")

# Each instruction is a kind of term, such as ["mean"], or an operation and the places of its operands: ["add", 0, 1].
Code: TypeAlias = Sequence[Sequence[Any]]


class Kind(enum.Enum):
    FIXED = enum.auto()  # it does not depend on the batch, like a penalty on the weights
    SUM = enum.auto()
    MEAN = enum.auto()
    REDUCED = enum.auto()  # the user's own sum, whose elements may already have been divided by the batch's size
    OPAQUE = enum.auto()


@dataclasses.dataclass(frozen=True, eq=False)
class Term:
    value: Value
    kind: Kind
    weight: Value | float | None = None  # None stands for the number of examples
    key: Hashable = None  # equal for terms with the same weight
    count: Value | None = None  # of a REDUCED term that can be a denominator: the sum, before any guard against 0

    @property
    def name(self) -> str:
        return {Kind.FIXED: "fixed", Kind.SUM: "sum"}.get(self.kind, "mean")


@dataclasses.dataclass(frozen=True, eq=False)
class _Operation:
    op: str  # a scalar operation, or "stop_gradient"
    operands: Sequence["Term | _Operation"]
    is_linear: bool


_Part: TypeAlias = Term | _Operation


class Formula(NamedTuple):
    code: Code
    terms: Sequence[Term]
    is_linear: bool


def evaluate(code: Code, terms: Sequence[T], apply: Callable[..., T]) -> T:
    """The result for these values of the terms, by `apply(op, *operands)`."""
    values: list[T] = []
    unread = iter(terms)
    for op, *places in code:
        values.append(apply(op, *(values[place] for place in places)) if places else next(unread))
    return values[-1]


def without_calls(nodes: Sequence[Node], stated: dict[Value, Denominator]) -> list[Node]:
    """The nodes, with the body of each call that returns a number, such as a loss under `ws.remat`, in its place.

    The bodies are recorded once more, and `stated` is extended to those copies. Whatever goes unused is pruned.
    """
    found: list[Node] = []
    for node in nodes:
        call = node.primitive
        if not isinstance(call, Call) or isinstance(call, Custom) or all(y.shape for y in node.outputs):
            found.append(node)
            continue
        assert tape.nodes is not None
        body = without_effects(call.body)
        inner, start = [y for inside in body.nodes for y in inside.outputs], len(tape.nodes)
        inner += body.inputs
        copies = dict(zip(inner, replay(dataclasses.replace(body, outputs=tuple(inner)), node.inputs), strict=True))
        for value in stated.keys() & set(inner):
            weight, key = stated[value]
            if isinstance(weight, Value) and weight not in copies:
                raise TraceError(f"nn.as_mean is called inside {call.name}, which drops its weight. Call it outside.")
            stated[copies[value]] = Denominator(copies[weight] if isinstance(weight, Value) else weight, key)
        found += without_calls(tape.nodes[start:], stated)
        pairs = zip(body.outputs, node.outputs, strict=True)
        found += (Node(Alias(), (copies[result],), (output,), node.origin) for result, output in pairs)
    return found


def read_formula(
    nodes: Sequence[Node],
    loss: Value,
    batch: Values,
    stated: Mapping[Value, Denominator],
    sized: Callable[[], Collection[Value]],
    by_example: Callable[[], Collection[Value]],
    examples: int,
) -> Formula:
    """`nodes` compute `loss`.

    `sized()` gives the values that change with the number of examples, like `len(x)`, and `by_example()` those in which
    the examples are still apart.
    """
    reader = _Reader(nodes, batch, stated, functools.cache(sized), examples)
    return _listed(reader.with_own_sums(reader.part(loss), functools.cache(by_example), {}))


class _Reader:
    def __init__(
        self,
        nodes: Sequence[Node],
        batch: Values,
        stated: Mapping[Value, Denominator],
        sized: Callable[[], Collection[Value]],
        examples: int,
        unlearned: Values = (),
    ) -> None:
        """`unlearned` has the inputs of a nested graph that do not come from the model."""
        self.parts: dict[Value, _Part] = {}
        self.from_batch = dependents(nodes, batch)
        self._makers = {output: node for node in nodes for output in node.outputs}
        outside = {x for node in nodes for x in node.inputs if x not in self._makers and x not in self.from_batch}
        self._from_model = dependents(
            nodes, [x for x in outside.difference(unlearned) if x.data is None and is_float(x.dtype)]
        )
        self._sized, self._examples = sized, examples
        self._stacked: set[Value] = set()
        for node in nodes:
            if not self.from_batch.isdisjoint(node.inputs) and self._gives_stack(node):
                self._stacked.update(node.outputs)
        self._stated = stated
        self._counts: dict[Value, Value] = {}  # of the arrays of means that loops give
        self._summands = Summands(self._makers, self.from_batch, self._count_of)
        for node in nodes:
            for output in filter(self.from_batch.__contains__, node.outputs):
                if (denominator := stated.get(output)) is not None:
                    weight, key = denominator
                    self.parts[output] = Term(output, Kind.SUM if weight is None else Kind.MEAN, weight, key)
                elif isinstance(node.primitive, Scan) and output.ndim <= 1:
                    self._read_loop(node, node.primitive, output)
                elif not output.shape and (part := self.read(node, output)):
                    self.parts[output] = part

    def part(self, value: Value) -> _Part:
        return self.parts.get(value) or Term(value, Kind.OPAQUE if value in self.from_batch else Kind.FIXED)

    def with_own_sums(
        self, part: _Part, by_example: Callable[[], Collection[Value]], seen: dict[_Part, _Part]
    ) -> _Part:
        """`part`, with each sum of the user's own that nothing has divided as a sum over the batch."""
        if part not in seen:
            seen[part] = self._own_sum(part, by_example, seen) or part
        return seen[part]

    def _own_sum(
        self, part: _Part, by_example: Callable[[], Collection[Value]], seen: dict[_Part, _Part]
    ) -> _Part | None:
        if isinstance(part, _Operation):
            op, operands = part.op, part.operands
        elif part.kind is Kind.FIXED or part.key is not None or (node := self._makers.get(part.value)) is None:
            return None
        elif isinstance(node.primitive, Reduce):
            is_sum = part.kind is Kind.REDUCED and self._summands.is_undivided(part.value, by_example(), self._sized)
            return Term(part.value, Kind.SUM, key="sum") if is_sum else None
        elif not all(is_float(x.dtype) and not x.shape for x in (*node.inputs, part.value)):
            return None
        elif isinstance(node.primitive, Map):
            op, operands = node.primitive.op, [self.part(x) for x in node.inputs]
        elif isinstance(node.primitive, Cast | Alias):
            inner = self.with_own_sums(before := self.part(node.inputs[0]), by_example, seen)
            if inner is before or isinstance(node.primitive, StopGradient):
                return None
            return dataclasses.replace(inner, value=part.value) if isinstance(inner, Term) else inner
        else:
            return None
        # A divisor may be the size of a whole batch, written as a constant, and so may the correction of a mean.
        if op == "div" or (op == "add" and isinstance(x := operands[1], Term) and self._is_rounding(x.value)):
            return None
        found = [self.with_own_sums(operand, by_example, seen) for operand in operands]
        if all(new is old for new, old in zip(found, operands, strict=True)):
            return None
        terms = [term for term in found if isinstance(term, Term)]
        if op == "mul" and any(term.kind is Kind.FIXED and term.value in self._sized() for term in terms):
            return None
        one = isinstance(part, Term) and len(terms) == len(found) and self._combined(op, terms, part.value)
        return one or _operation(op, found)

    def _count_of(self, value: Value) -> Value | None:
        part = self.parts.get(value)
        return self._counts.get(value) or (part.count if isinstance(part, Term) else None)

    def _inner(self, graph: Graph, given: Values, from_batch: Sequence[bool], result: int) -> _Part:
        """One result of a nested graph. Any constant there may be the batch's size."""
        nodes = live_nodes(graph.nodes, [graph.outputs[result]], effects=False)
        literals = [node.outputs[0] for node in nodes if isinstance(node.primitive, Literal)]
        batch, unlearned = (
            pick(graph.inputs, from_batch),
            pick(graph.inputs, [x not in self._from_model for x in given]),
        )
        reader = _Reader(nodes, batch, self._stated, lambda: dependents(nodes, literals), self._examples, unlearned)
        return reader.part(graph.outputs[result])

    def _read_branches(self, node: Node, output: Value) -> Term | None:
        """The loss of the branch that is taken has that branch's denominator. A constant has the other's."""
        flags, result = [x in self.from_batch for x in node.inputs[1:]], node.outputs.index(output)
        parts = [(graph, self._inner(graph, node.inputs[1:], flags, result)) for graph in node.primitive.graphs]
        varying = [(graph, part) for graph, part in parts if isinstance(part, Term) and part.kind is not Kind.FIXED]
        if not varying or not all(isinstance(part, Term) for _, part in parts):
            return None
        if all(term.kind is Kind.SUM for _, term in varying):
            return Term(output, Kind.SUM, key="sum")
        if all(term.weight is None for _, term in varying) or any(term.kind is Kind.SUM for _, term in varying):
            return None
        weights = [_outside(term.weight or self._examples, graph, node.inputs[1:]) for graph, term in varying]
        if not isinstance(first := weights[0], Value) or not isinstance(last := weights[-1], Value):
            return None
        weight = first if first is last else build.apply("select", node.inputs[0], first, last)
        return Term(output, Kind.MEAN, weight, weight)

    def _read_loop(self, node: Node, loop: Scan, output: Value) -> None:
        """Means that a loop stacks or adds up have the denominator that they share, if it is a count of the data."""
        result, flags = node.outputs.index(output), [x in self.from_batch for x in node.inputs]
        is_carry = result < loop.carries
        if loop.body.outputs[result].shape or (is_carry and flags[loop.constants + result]):
            return
        for carry in range(loop.carries):  # the batch may reach any other carry
            flags[loop.constants + carry] = carry != result
        term = self._inner(loop.body, node.inputs, flags, result)
        if isinstance(term, Term) and isinstance(term.weight, Value):
            if not (weight := _outside(term.weight, loop.body, node.inputs[: loop.constants])):
                return
            if is_carry:
                self.parts[output] = Term(output, Kind.MEAN, weight, weight)
            else:
                self._counts[output] = weight

    def read(self, node: Node, output: Value) -> _Part | None:
        primitive = node.primitive
        if isinstance(primitive, Cond):
            return self._read_branches(node, output)
        if isinstance(primitive, Reduce) and primitive.op == "add":
            parts = self._elements(node.inputs[0])
            if any(map(_is_known, parts)):
                return functools.reduce(lambda total, part: _operation("add", [total, part]), parts)
            if output in self._from_model and (count := self._summands.count(node.inputs[0])):
                return Term(output, Kind.MEAN, count, count)
            return Term(output, Kind.REDUCED, count=None if output in self._from_model else output)
        if not isinstance(primitive, Map | Cast | Alias):
            return None
        parts = [self.part(x) for x in node.inputs]
        if isinstance(primitive, StopGradient) and _is_known(parts[0]):
            return _operation("stop_gradient", parts)
        if not isinstance(primitive, Map):
            if not is_float(output.dtype) and is_float(node.inputs[0].dtype):
                return None
            return dataclasses.replace(parts[0], value=output) if isinstance(parts[0], Term) else parts[0]
        if primitive.op == "select":
            return _guarded(parts[1:], output)
        if primitive.op == "add" and self._is_rounding(node.inputs[1]):
            return dataclasses.replace(parts[0], value=output) if isinstance(parts[0], Term) else parts[0]
        terms = [part for part in parts if isinstance(part, Term)]
        if len(terms) == len(parts) and (term := self._combined(primitive.op, terms, output)):
            return term
        if any(map(_is_known, parts)) and all(is_float(x.dtype) for x in (*node.inputs, output)):
            return _operation(primitive.op, parts)
        return None

    def _is_rounding(self, value: Value) -> bool:
        """Whether this is the correction, chosen against -0.0, with which `ws.mean` makes up for rounding."""
        maker = self._makers.get(value)
        otherwise = self._makers.get(maker.inputs[2]) if maker and maker.primitive == Map("select") else None
        return otherwise is not None and otherwise.primitive == Literal.of(-0.0, value.dtype)

    def _elements(self, vector: Value) -> list[_Part]:
        """The parts of a vector that comes from `ws.stack` of numbers and then arithmetic. Any other has none."""
        if vector not in self._stacked:
            return []
        maker = self._makers[vector]
        if isinstance(maker.primitive, Concat):
            return [self.part(self._makers[piece].inputs[0]) for piece in maker.inputs]
        assert isinstance(maker.primitive, Map)
        columns = [
            self._elements(x) or [Term(number._value, Kind.FIXED) for number in ws.unstack(ws.Array(x))]
            for x in maker.inputs
        ]
        return [_operation(maker.primitive.op, operands) for operands in zip(*columns, strict=True)]

    def _gives_stack(self, node: Node) -> bool:
        if isinstance(node.primitive, Concat) and node.outputs[0].ndim == 1:
            pieces = [self._makers.get(x) for x in node.inputs]
            return all(x and isinstance(x.primitive, Reshape) and not x.inputs[0].shape for x in pieces)
        if not isinstance(node.primitive, Map) or not all(is_float(x.dtype) for x in (*node.inputs, *node.outputs)):
            return False
        return all(x in self._stacked for x in node.inputs if x in self.from_batch)

    def _combined(self, op: str, terms: Sequence[Term], output: Value) -> Term | None:
        """The result of an operation as one term, where it is one."""
        varying = [term for term in terms if term.kind is not Kind.FIXED]
        if not varying:
            return None
        first, last = terms[0], terms[-1]
        term = dataclasses.replace(varying[0], value=output)
        if op == "neg":
            return dataclasses.replace(term, count=None)
        if len(varying) == 1:
            if op in ("add", "max") and term.count is not None:
                return term
            if op in ("add", "sub"):
                return None if term.kind is Kind.SUM else dataclasses.replace(term, count=None)
            if op == "mul" or (op == "div" and last.kind is Kind.FIXED):
                factor = last if last.kind is Kind.FIXED else first
                if (term.kind, op) == (Kind.REDUCED, "div") or (
                    term.kind is Kind.SUM and factor.value in self._sized()
                ):
                    return Term(output, Kind.MEAN)
                return term
        elif op == "div" and first.kind in (Kind.SUM, Kind.REDUCED):
            given = first.kind is Kind.SUM and last.value not in self._from_model
            if weight := last.count or (last.value if given else None):
                return Term(output, Kind.MEAN, weight, weight)
        elif op in ("add", "sub"):
            kinds = {first.kind, last.kind}
            if kinds == {Kind.SUM, Kind.REDUCED}:
                return Term(output, Kind.SUM, key="sum")
            if op == "add" and first.count and last.key is None and output not in self._from_model:
                return Term(output, Kind.REDUCED, count=output)
            if first.key == last.key:
                kind = term.kind if len(kinds) == 1 else Kind.MEAN if Kind.MEAN in kinds else Kind.OPAQUE
                return dataclasses.replace(term, kind=kind, count=None)
        return None


def _outside(weight: Value | float, graph: Graph, given: Values) -> Value | None:
    """A nested graph's weight, computed again from its first inputs, which are `given`. None if it needs others."""
    if not isinstance(weight, Value):
        return build.full((), weight, ws.float32)
    nodes = live_nodes(graph.nodes, [weight], effects=False)
    inputs = graph.inputs[: len(given)]
    if not (nodes or weight in inputs) or weight in dependents(nodes, graph.inputs[len(given) :]):
        return None
    return build.cast(replay(without_effects(Graph(inputs, tuple(nodes), (weight,))), given)[0], ws.float32)


def _guarded(choices: Sequence[_Part], output: Value) -> Term | None:
    """A count, or a mean over one, with a constant in its place where the count is 0, or another mean over the same."""
    varying = [part for part in choices if not (isinstance(part, Term) and part.kind is Kind.FIXED)]
    is_one = len({part.key or part if isinstance(part, Term) else part for part in varying}) == 1
    if is_one and isinstance(term := varying[0], Term) and (term.count or term.weight):
        return dataclasses.replace(term, value=output)
    return None


def _is_known(part: _Part) -> bool:
    return isinstance(part, _Operation) or part.kind in (Kind.SUM, Kind.MEAN)


def _operation(op: str, operands: Sequence[_Part]) -> _Operation:
    fixed = [isinstance(part, Term) and part.kind is Kind.FIXED for part in operands]
    scales = (op == "mul" and any(fixed)) or (op == "div" and fixed[1])
    is_linear = scales or op in ("add", "sub", "neg", "stop_gradient")
    return _Operation(op, operands, is_linear and all(isinstance(x, Term) or x.is_linear for x in operands))


def _listed(result: _Part) -> Formula:
    code: list[list[Any]] = []
    terms: list[Term] = []
    places: dict[_Part, int] = {}
    waiting = [result]
    while waiting:
        part = waiting[-1]
        if isinstance(part, _Operation) and (missing := [x for x in part.operands if x not in places]):
            waiting += reversed(missing)
            continue
        if waiting.pop() in places:
            continue
        places[part] = len(code)
        if isinstance(part, Term):
            code.append([part.name])
            terms.append(part)
        else:
            code.append([part.op, *(places[x] for x in part.operands)])
    return Formula(code, terms, isinstance(result, Term) or result.is_linear)
