"""The primitives by which a program calls Python while it runs."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import ClassVar, NoReturn, TypeAlias

import numpy as np

from wholestep._base.errors import DTypeError, ShapeError, TraceError
from wholestep._graph import build
from wholestep._graph.core import Flags, Host, Primitive, Tangents, Type, Value, Values, bind
from wholestep._graph.kinds import Nested

# The function must not write its arguments, whose contents last only until it returns.
HostFunction: TypeAlias = Callable[..., Sequence[Host]]


@dataclasses.dataclass(frozen=True)
class HostCall(Primitive):
    """`function(*inputs)` on NumPy arrays, which gives one array of each type in `results`.

    Host calls run in the order of the graph, on the thread that called the program. No donated input is overwritten
    before the last of them has returned. The function is not part of the graph's text, so it is not in a cache key.
    """

    name: str
    function: HostFunction = dataclasses.field(repr=False)
    results: tuple[Type, ...] = dataclasses.field(repr=False)

    def infer(self, *inputs: Value) -> list[Type]:
        return list(self.results)

    def evaluate(self, *inputs: Host) -> list[Host]:
        results = list(self.function(*inputs))
        for number, (result, wanted) in enumerate(zip(results, self.results, strict=True)):
            if (found := Type(result.shape, result.dtype.newbyteorder("="))) != wanted:
                which = f"result {number}" if len(results) > 1 else "its result"
                raise (DTypeError if found.shape == wanted.shape else ShapeError)(
                    f"pure_callback: {self.name} returned {found} for {which}, but result_shape_dtypes gives {wanted}. "
                    "Convert the result in the callback, as with .astype or .reshape, or change result_shape_dtypes."
                )
        return results

    def _for_each_example(self, inputs: Values, batched: Flags, size: int) -> Values:
        """One host call that makes this call for each example in turn."""
        results = tuple(Type((size, *shape), dtype) for shape, dtype in self.results)

        def each(*arrays: Host) -> list[Host]:
            stacks = [np.empty(*type_) for type_ in results]
            for example in range(size):
                own = (x[example, ...] if has else x for x, has in zip(arrays, batched, strict=True))
                for stack, result in zip(stacks, self.evaluate(*own), strict=True):
                    stack[example] = result
            return stacks

        return bind(dataclasses.replace(self, function=each, results=results), inputs)


@dataclasses.dataclass(frozen=True)
class Effect(HostCall):
    """A host call that is made even if nothing uses its results, and that is never merged with another."""

    differentiable: ClassVar[bool] = False

    @property
    def has_effects(self) -> bool:
        return True

    def batch(self, inputs: Values, batched: Flags, size: int) -> Values:
        return self._for_each_example(inputs, batched, size)


@dataclasses.dataclass(frozen=True)
class PureCallback(HostCall, Nested):
    """A host call that only computes its results, so it may be dropped or merged like any other node."""

    vmap_method: str  # "sequential", "expand_dims" or "broadcast_all"

    def push_forward(self, inputs: Values, tangents: Tangents) -> NoReturn:
        raise self._no_derivative()

    def linearize(self, inputs: Values, active: Flags, useful: Flags) -> NoReturn:
        raise self._no_derivative()

    def batch(self, inputs: Values, batched: Flags, size: int) -> Values:
        if self.vmap_method == "sequential":
            return self._for_each_example(inputs, batched, size)
        operands = build.all_batched(inputs, batched, size if self.vmap_method == "broadcast_all" else 1)
        results = tuple(Type((size, *shape), dtype) for shape, dtype in self.results)
        return bind(dataclasses.replace(self, results=results), operands)

    def _no_derivative(self) -> TraceError:
        return TraceError(
            f"pure_callback: {self.name} is Python code, which cannot be differentiated. Give it a derivative with "
            "ws.custom_jvp or ws.custom_vjp, or pass its arguments through ws.stop_gradient."
        )
