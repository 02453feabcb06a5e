"""Branches that stay branches when compiled. Outside a trace they are Python's own."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from wholestep._array.array import Array, as_array
from wholestep._base.errors import ArgumentError, DTypeError, ShapeError
from wholestep._graph import build, control
from wholestep._graph.core import Value, Values, replay, tape, trace, transform
from wholestep._graph.lineage import inherit, root_of
from wholestep._graph.scalar import BOOL
from wholestep._transforms.arguments import describe
from wholestep._transforms.joining import (
    convert,
    has_float64,
    join,
    mismatch,
    plain_arrays,
    require_same_structure,
    type_of,
)
from wholestep._transforms.parts import Parts, name_of, require_callable


def cond(pred: Any, true_fun: Callable[..., Any], false_fun: Callable[..., Any], *operands: Any) -> Any:
    """`true_fun(*operands)` if the scalar `pred` is true or not zero, and otherwise `false_fun(*operands)`.

    Both must return the same structure, shapes and dtypes. The branch that is not taken raises no error for an index
    out of range, and puts no NaN in a gradient, under `vmap` too.
    """
    require_callable(true_fun, "cond")
    require_callable(false_fun, "cond")
    predicate = as_array(pred)._value
    if predicate.shape:
        raise ShapeError(f"cond needs a scalar predicate, got shape {predicate.shape}. Use where, or vmap the cond.")
    if not tape.tracing:
        return _call("cond", true_fun if predicate.host() else false_fun, operands)
    functions = {"true_fun": true_fun, "false_fun": false_fun}
    return _traced("cond", functions, operands, lambda _: build.cast(predicate, BOOL))


def switch(index: Any, branches: Sequence[Callable[..., Any]], *operands: Any) -> Any:
    """`branches[index](*operands)`, for a scalar integer `index`, which is clamped to the range of the branches.

    So a negative index takes the first branch, and one that is too large takes the last. The rules of `cond` apply:
    all branches return the same structure, shapes and dtypes, and one that is not taken has no effect.
    """
    if not isinstance(branches, Sequence):
        raise DTypeError(f"switch needs a list or tuple of functions, got {describe(branches)}.")
    if not branches:
        raise ArgumentError("switch has no branches. Pass at least one function.")
    for branch in branches:
        require_callable(branch, "switch")
    chosen = as_array(index)._value
    if chosen.shape:
        raise ShapeError(f"switch needs a scalar index, got shape {chosen.shape}. Use vmap for an index per example.")
    if chosen.dtype.kind not in "iu":
        raise DTypeError(f"switch needs an integer index, got {chosen.dtype}. Cast it with astype, or use cond.")
    if not tape.tracing:
        return _call("switch", branches[min(max(int(chosen.host()), 0), len(branches) - 1)], operands)
    # A narrow dtype might not hold the number of every branch.
    wide = build.cast(chosen, np.dtype(np.int32)) if chosen.dtype.itemsize < 4 else chosen
    functions = {f"branch {number}": branch for number, branch in enumerate(branches)}
    return _traced("switch", functions, operands, lambda number: build.apply("lt", wide, number))


def _call(operation: str, function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
    with transform(operation):
        return plain_arrays(Parts.all(function(*Parts(operands).converted()), f"{operation}: the result"))


def _traced(
    operation: str,
    functions: dict[str, Callable[..., Any]],
    operands: tuple[Any, ...],
    is_before: Callable[[int], Value],
) -> Any:
    """A binary search for the branch to run. `is_before(n)` tells whether it is one of the first `n` functions."""
    given = Parts(operands)
    with transform(operation):
        branches = [_Branch(operation, name, function, given.converted()) for name, function in functions.items()]
    types = _common_types(operation, branches, has_float64(given, *(branch.result for branch in branches)))

    def search(start: int, stop: int) -> Values:
        if (middle := (start + stop) // 2) == start:
            return branches[start].run(types)
        return control.cond(is_before(middle), lambda: search(start, middle), lambda: search(middle, stop))

    outputs = search(0, len(branches))
    for output, *choices in zip(outputs, *(branch.result.values for branch in branches), strict=True):
        if len(set(map(root_of, choices))) == 1:
            inherit(output, choices[0])
    results = zip(outputs, types, strict=True)
    return branches[0].result.structure.unflatten([Array(y, like._weak) for y, like in results])


class _Branch:
    """One function, traced."""

    result: Parts

    def __init__(self, operation: str, name: str, function: Callable[..., Any], operands: tuple[Any, ...]) -> None:
        def flat() -> Values:
            self.result = Parts.all(function(*operands), f"{operation}: the result of {name_of(function)}")
            return self.result.values

        self.operation, self.name = operation, name
        self.graph, self.captured = trace(flat, [])

    def run(self, like: list[Array]) -> Values:
        results = zip(replay(self.graph, self.captured), self.result.arrays, like, strict=True)
        return [convert(self.operation, Array(y, x._weak, exact=x._exact), to)._value for y, x, to in results]


def _common_types(operation: str, branches: list[_Branch], wide: bool) -> list[Array]:
    """For each leaf of the result, an array of the type that every branch can give it."""
    first = branches[0]
    for branch in branches[1:]:
        require_same_structure(
            first.result, branch.result, f"{operation}: {first.name} returns", f"{branch.name} returns"
        )
    types = []
    for position, common in enumerate(first.result.arrays):
        source = first
        for branch in branches[1:]:
            other = branch.result.arrays[position]
            if (joined := join(common, other, wide)) is None:
                raise mismatch(common, other)(
                    f"{operation}: {source.name} returns {type_of(common)}{first.result.name(position)}, "
                    f"but {branch.name} returns {type_of(other)}. Give both the same shape and dtype."
                )
            common, source = joined, source if joined is common else branch
        types.append(common)
    return types
