"""How much a batch's loss counts among those of other batches, as it is found while a step is traced."""

import contextlib
import contextvars
import functools
import json
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import wholestep as ws
from wholestep._graph.batching import dependents
from wholestep._graph.core import Node, Value, Values, live_nodes, tape, trace
from wholestep._graph.scalar import Literal
from wholestep._transforms.parts import Parts, is_array
from wholestep.nn._denominators import collecting
from wholestep.train._examples import Sizes, batch_layouts, by_example, find_examples, require_one_axis
from wholestep.train._formula import Formula, Kind, Term, read_formula, without_calls
from wholestep.train._splits import Split

T = TypeVar("T")


class Weighed(NamedTuple):
    """A loss of one batch, with a weight for each term of its formula."""

    formula: Formula
    weights: Sequence[ws.Array]
    sizes: Sizes

    @property
    def values(self) -> list[ws.Array]:
        return [ws.Array(term.value) for term in self.formula.terms]

    @property
    def varying(self) -> list[int]:
        """The places of the terms that depend on the batch."""
        return [place for place, term in enumerate(self.formula.terms) if term.kind is not Kind.FIXED]

    def report(self, *first: ws.Array) -> ws.Array:
        """Some numbers and then each term's value and weight, in one array, which on a GPU is one transfer."""
        numbers = [*first, *(x for pair in zip(self.values, self.weights, strict=True) for x in pair)]
        dtype = ws.float64 if any(x.dtype == ws.float64 for x in numbers) else ws.float32
        return ws.stack([x.astype(dtype) for x in numbers])


class Description(NamedTuple):
    """What the host must know of a compiled step. The step returns it as JSON, which to `jit` is structure."""

    formula: str
    sizes: Sizes
    counts_examples: bool  # whether any weight is the number of examples
    averages_loss: bool  # whether the plain `metrics.Mean`s were given the loss
    proportional: Sequence[int]  # the terms whose weights must keep their ratios from batch to batch


class Descriptions(dict[str, Description]):
    """Those of the batches of one source, by their JSON. Looking up a new one checks it against the others."""

    def __missing__(self, text: str) -> Description:
        formula, (lengths, axis), *rest = json.loads(text)
        self[text] = Description(formula, Sizes(tuple(lengths), axis), *rest)
        require_one_axis([known.sizes for known in self.values() if known.counts_examples])
        return self[text]


_current: contextvars.ContextVar["Scales | None"] = contextvars.ContextVar(__name__, default=None)


class Scales:
    """Weighs the losses that are computed from one traced batch inside `with scales.watching()`."""

    def __init__(self, batch: Any, batch_axis: int | None) -> None:
        self._batch, self._batch_axis = Parts(batch, is_array), batch_axis
        self._numbers = Parts(batch).values  # with its Python numbers
        self._counts_examples = False
        self._weighed: dict[Value, Weighed] = {}
        self.averaged: set[Value] = set()  # what plain `metrics.Mean`s were given
        self.accumulated_by_term = False

    @property
    def arrays(self) -> Values:
        return self._batch.values

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with collecting() as self._stated, _as_current(self):
            yield

    def weigh(self, loss: ws.Array, recompute: Callable[[Any], ws.Array] | None) -> Weighed:
        """`recompute(batch)` gives the same loss of another batch."""
        weighed = self._weighed.get(loss._value) or self._read(loss, recompute)
        if recompute is not None:
            self._weighed[loss._value] = weighed
        return weighed

    def _read(self, loss: ws.Array, recompute: Callable[[Any], ws.Array] | None) -> Weighed:
        nodes = self._nodes_of(loss)
        sizes = find_examples(nodes, self.arrays, self._batch_axis)
        sized = functools.partial(self._sized, nodes, sizes, recompute)
        apart = functools.partial(self._by_example, nodes, sizes, recompute)
        formula = read_formula(nodes, loss._value, self._numbers, self._stated, sized, apart, sizes.examples)
        weights = []
        for term in formula.terms:
            if (weight := term.weight) is None:
                self._counts_examples |= term.name == "mean"
                weight = 1 if term.kind is Kind.SUM else sizes.examples
            weights.append(
                ws.stop_gradient(
                    ws.asarray(ws.Array(weight) if isinstance(weight, Value) else weight, dtype=ws.float32)
                )
            )
        return Weighed(formula, weights, sizes)

    def describe(self, loss: ws.Array, weighed: Weighed, proportional: Sequence[int] = ()) -> str:
        formula, averages_loss = json.dumps(weighed.formula.code), self.averaged == {loss._value}
        return json.dumps(Description(formula, weighed.sizes, self._counts_examples, averages_loss, proportional))

    def _sized(
        self, nodes: Sequence[Node], sizes: Sizes, recompute: Callable[[Any], ws.Array] | None
    ) -> Collection[Value]:
        """`sum / len(x)` is a mean and `sum / 2` is a sum, and only a batch of another size tells their graphs apart.

        If the loss takes no such batch, every constant is held to be the size, since a loss is a mean by default.
        """
        literals = [node for node in nodes if isinstance(node.primitive, Literal)]
        with contextlib.suppress(Exception):
            if recompute is not None:
                larger = self._larger(sizes, lambda batch: self._nodes_of(recompute(batch)))
                others = (node.primitive for node in larger)
                pairs = zip(literals, (other for other in others if isinstance(other, Literal)), strict=True)
                literals = [node for node, other in pairs if node.primitive != other]
        return dependents(nodes, [node.outputs[0] for node in literals])

    def _by_example(
        self, nodes: Sequence[Node], sizes: Sizes, recompute: Callable[[Any], ws.Array] | None
    ) -> Collection[Value]:
        """A sum and a mean over one example have the same graph, so a batch of two shows which the loss has."""
        if sizes.examples != 1 or recompute is None:
            return by_example(nodes, self.arrays, sizes)

        def terms(batch: Any) -> Sequence[Term]:
            with (scales := Scales(batch, sizes.axis or 0)).watching():
                return scales.weigh(recompute(batch), recompute).formula.terms

        with contextlib.suppress(Exception):
            if any(term.kind is Kind.SUM for term in self._larger(sizes, terms)):
                return dependents(nodes, self.arrays)
        return ()

    def _larger(self, sizes: Sizes, read: Callable[[Any], Sequence[T]]) -> Sequence[T]:
        """What `read` gives for a traced batch with twice the examples."""
        types = []
        for x, split in zip(self.arrays, batch_layouts(self.arrays, sizes.axis or 0, sizes.examples), strict=True):
            doubled = split.axis if isinstance(split, Split) else None
            types.append(x.type._replace(shape=tuple(n * 2 if at == doubled else n for at, n in enumerate(x.shape))))
        found: list[T] = []

        def larger(*arrays: Value) -> Values:
            found.extend(read(self._batch.rebuild(arrays)))
            return []

        with _as_current(None):
            trace(larger, types)
        return found

    def _nodes_of(self, loss: ws.Array) -> list[Node]:
        return without_calls(live_nodes(tape.nodes or (), [loss._value], effects=False), self._stated)


@contextlib.contextmanager
def _as_current(scales: Scales | None) -> Iterator[None]:
    token = _current.set(scales)
    try:
        yield
    finally:
        _current.reset(token)


def current_scales() -> Scales | None:
    """Those of the trainer's step that is being traced."""
    return _current.get()


def weight_of_mean(mean: ws.Array, targets: Any) -> ws.Array | int:
    """How much one batch's mean counts in a metric: its denominator if a trainer knows that, or else the examples."""
    if (scales := current_scales()) is not None:
        formula, weights, sizes = scales.weigh(mean, None)
        if len(weights) == 1 and formula.terms[0].weight is not None:
            return weights[0]
        if sizes.axis:
            return sizes.examples
    return next((leaf.shape[0] for leaf in ws.tree.leaves(targets) if getattr(leaf, "shape", ())), 1)
