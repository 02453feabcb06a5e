"""Choosing some of a function's arguments to differentiate."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from wholestep._base.errors import ArgumentError, DTypeError
from wholestep._base.options import check_bools
from wholestep._graph.core import Value, Values, transform
from wholestep._transforms.parts import Parts, name_of, require_callable

F = TypeVar("F", bound=Callable[..., Any])


def wraps(function: Callable[..., Any], operation: str) -> Callable[[F], F]:
    """As `functools.wraps`, but it leaves out the function's attributes, which for a module are its layers."""
    require_callable(function, operation)
    return functools.wraps(function, updated=())  # type: ignore[return-value]


def positions(numbers: int | Sequence[int], count: int, what: str) -> list[int]:
    """Distinct positions among `count` arguments. A negative one counts from the end."""
    listed = list(numbers) if isinstance(numbers, Sequence) else [numbers]
    if any(isinstance(n, bool) for n in listed):
        raise DTypeError(f"{what} is {numbers!r}, which is no position. Pass a switch by name, as in has_aux=True.")
    if not all(isinstance(n, int) and -count <= n < count for n in listed):
        raise ArgumentError(
            f"{what} is {numbers!r}, but the call has {count} positional arguments. "
            "Number them from 0, and pass those that it names by position."
        )
    found = [n % count for n in listed]
    if len(set(found)) < len(found):
        raise ArgumentError(f"{what} is {numbers!r}, which names one argument twice. Name each once.")
    return found


class Differentiated:
    """A call to be differentiated, as a function from flat values to flat values. It is to be called once."""

    result: Parts
    aux: Any

    def __init__(
        self,
        operation: str,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        argnums: int | Sequence[int],
        has_aux: bool,
    ) -> None:
        require_callable(function, operation)
        check_bools(operation, has_aux=has_aux)
        self.operation, self.function, self.args, self.kwargs, self.has_aux = operation, function, args, kwargs, has_aux
        self.positions = positions(argnums, len(args), f"The argnums of {operation}")
        self.single = not isinstance(argnums, Sequence)
        chosen = tuple(args[position] for position in self.positions)
        self.arguments = Parts.differentiable(chosen[0] if self.single else chosen)
        if not self.arguments.values and any(type(argument) is int for argument in chosen):
            number = next(argument for argument in chosen if type(argument) is int)
            raise DTypeError(f"{operation} cannot differentiate with respect to the integer {number}. Pass {number}.0.")
        for leaf in () if self.arguments.values else self.arguments.leaves:
            if dataclasses.is_dataclass(leaf):
                raise DTypeError(
                    f"{operation} finds nothing to differentiate in a {type(leaf).__name__}, which is a leaf. Make its "
                    f"fields part of the tree with ws.tree.register_dataclass({type(leaf).__name__})."
                )

    def __call__(self, *values: Value) -> Values:
        args, chosen = list(self.args), self.arguments.rebuild(values)
        for position, argument in zip(self.positions, [chosen] if self.single else chosen, strict=True):
            args[position] = argument
        with transform("jvp" if self.operation in ("jvp", "jacfwd") else "grad"):
            result = self.function(*args, **self.kwargs)
        if self.has_aux:
            if not (isinstance(result, tuple | list) and len(result) == 2):
                raise DTypeError(
                    f"{self.operation} has has_aux=True, but {name_of(self.function)} returned {describe(result)}. "
                    "Return a pair, (result, aux)."
                )
            result, self.aux = result
        self.result = Parts.all(result, f"{self.operation}: the result of {name_of(self.function)}")
        return self.result.values


def describe(result: Any) -> str:
    if isinstance(result, tuple | list):
        return f"a {type(result).__name__} of {len(result)}"
    return "None" if result is None else f"one {type(result).__name__}"
