"""The algebraic kinds of primitive, each with the rules that follow from it."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias, TypeVar

from wholestep._graph import build
from wholestep._graph.core import Flags, Graph, Primitive, Tangents, Value, Values, graphs_in

T = TypeVar("T")
Pullback: TypeAlias = Callable[[Tangents], Tangents]


class Elementwise(Primitive):
    """It treats every position alike, so a batch is only a larger array."""

    def batch(self, inputs: Values, batched: Flags, size: int) -> Value:
        return self(*build.all_batched(inputs, batched, size))


class Linear(Primitive):
    """It is linear in its floating inputs together, and so it is its own derivative."""

    def transpose(self, cotangent: Value, position: int, inputs: Values) -> Value:
        """The cotangent of one input. It may use the type of that input, but not its contents."""
        raise NotImplementedError

    def jvp(self, inputs: Values, output: Value, tangents: Tangents) -> Value | None:
        return self(*map(build.or_zeros, tangents, inputs))

    def vjp(self, inputs: Values, output: Value, cotangent: Value, wanted: Flags) -> Tangents:
        return [self.transpose(cotangent, position, inputs) if want else None for position, want in enumerate(wanted)]


class Bilinear(Linear):
    """It is linear in each of two inputs alone, and so it follows the product rule."""

    def jvp(self, inputs: Values, output: Value, tangents: Tangents) -> Value | None:
        (a, b), (a_dot, b_dot) = inputs, tangents
        return build.total([a_dot and self(a_dot, b), b_dot and self(a, b_dot)])


class Nested(Primitive):
    """It holds a function, whose derivative needs values from inside it.

    Its rules therefore compute the results afresh, and take the place of its node on the tape.
    """

    @property
    def graphs(self) -> tuple[Graph, ...]:
        """A field may hold one graph or a tuple of them."""
        return tuple([graph for field in vars(self).values() for graph in graphs_in(field)])

    @property
    def has_effects(self) -> bool:
        return any(node.primitive.has_effects for graph in self.graphs for node in graph.nodes)

    def push_forward(self, inputs: Values, tangents: Tangents) -> tuple[Values, Tangents]:
        """The results and their tangents."""
        raise NotImplementedError

    def linearize(self, inputs: Values, active: Flags, useful: Flags) -> tuple[Values, Pullback]:
        """The results, and a function from the cotangents of the `useful` ones to those of the `active` inputs."""
        raise NotImplementedError


def pick(items: Sequence[T], flags: Flags) -> list[T]:
    """The items whose flag is set."""
    return [item for item, flag in zip(items, flags, strict=True) if flag]


def place(items: Iterable[T], flags: Flags) -> list[T | None]:
    """The inverse of `pick`, with None where the flag is clear."""
    rest = iter(items)
    return [next(rest) if flag else None for flag in flags]


def merge(items: Iterable[T], flags: Flags, others: Sequence[T]) -> list[T]:
    """`others`, with `items` in turn at the places where the flag is set."""
    rest = iter(items)
    return [next(rest) if flag else other for flag, other in zip(flags, others, strict=True)]
