"""The primitives by which a program calls Python while it runs."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import ClassVar, NoReturn

import numpy as np

from wholestep._base.errors import DTypeError, ShapeError, TraceError
from wholestep._graph import build
from wholestep._graph.core import Flags, Host, Primitive, Tangents, Type, Value, Values, bind
from wholestep._graph.kinds import Nested


class HostCall(Primitive):
    """A primitive that is never compiled: on every device, the running program stops while Python calls `evaluate`.

    The arrays that `evaluate` is given must not be written, and hold their contents only until it returns. Host calls
    run in the order of the graph, on the thread that called the program, and no donated input is overwritten before
    the last has returned. A field that holds a function should be `repr=False`, so that it stays out of cache keys.
    """

    mergeable: ClassVar[bool] = False  # whether equal calls on the same inputs may be made once


@dataclasses.dataclass(frozen=True)
class Callback(HostCall):
    """`function(*inputs)`, which gives one NumPy array of each type in `results`."""

    name: str
    function: Callable[..., Sequence[Host]] = dataclasses.field(repr=False)
    results: tuple[Type, ...] = dataclasses.field(repr=False)

    def infer(self, *inputs: Value) -> list[Type]:
        return list(self.results)

    def evaluate(self, *inputs: Host) -> list[Host]:
        results = list(self.function(*inputs))
        for number, (result, wanted) in enumerate(zip(results, self.results, strict=True)):
            if (found := Type(result.shape, result.dtype)) != wanted:
                which = f" as result {number}" if len(results) > 1 else ""
                raise (DTypeError if found.shape == wanted.shape else ShapeError)(
                    f"pure_callback: {self.name} returned {found}{which}, but the program expects {wanted}. "
                    "Convert the result in the callback, as with .astype or .reshape, or change result_shape_dtypes."
                )
        return results

    def batch(self, inputs: Values, batched: Flags, size: int) -> Values:
        """One host call, which makes this call for each example in order."""
        results = self._batched_results(size)

        def for_each_example(*arrays: Host) -> list[Host]:
            stacks = [np.empty(*type_) for type_ in results]
            for example in range(size):
                own = (x[example, ...] if has else x for x, has in zip(arrays, batched, strict=True))
                for stack, result in zip(stacks, self.evaluate(*own), strict=True):
                    stack[example] = result
            return stacks

        return bind(dataclasses.replace(self, function=for_each_example, results=results), inputs)

    def _batched_results(self, size: int) -> tuple[Type, ...]:
        return tuple(Type((size, *shape), dtype) for shape, dtype in self.results)


class Effect(Callback):
    """A callback that is made for what it does, such as printing, and that has no results."""

    differentiable: ClassVar[bool] = False

    @property
    def has_effects(self) -> bool:
        return True

    def only_if(self, condition: Value, inputs: Values) -> Values:
        """Apply this effect so that it happens only if a boolean scalar is true."""

        def conditional(condition: Host, *arrays: Host) -> list[Host]:
            return self.evaluate(*arrays) if condition else []

        return bind(dataclasses.replace(self, function=conditional), [condition, *inputs])


@dataclasses.dataclass(frozen=True)
class PureCallback(Callback, Nested):
    """A callback that only computes its results, so it may be dropped, or made again."""

    vmap_method: str  # "sequential", "expand_dims" or "broadcast_all"

    def push_forward(self, inputs: Values, tangents: Tangents) -> NoReturn:
        raise self._no_derivative()

    def linearize(self, inputs: Values, active: Flags, useful: Flags) -> NoReturn:
        raise self._no_derivative()

    def batch(self, inputs: Values, batched: Flags, size: int) -> Values:
        if self.vmap_method == "sequential":
            return super().batch(inputs, batched, size)
        operands = build.all_batched(inputs, batched, size if self.vmap_method == "broadcast_all" else 1)
        return bind(dataclasses.replace(self, results=self._batched_results(size)), operands)

    def _no_derivative(self) -> TraceError:
        return TraceError(
            f"pure_callback: {self.name} is Python code, which cannot be differentiated. Give it a derivative with "
            "ws.custom_jvp or ws.custom_vjp, or pass its arguments through ws.stop_gradient."
        )
