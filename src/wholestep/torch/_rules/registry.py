"""The table of rules: for each of PyTorch's operations that can be compiled, the same thing on wholestep's arrays.

A rule takes an `Operation` and then the operation's own arguments, as its schema orders them. Tensors arrive as arrays.
A number may arrive as a weak scalar array, if it changes between calls. The rule returns an array, or a sequence with
one for each result, which is then reshaped or broadcast, and cast, to the type that PyTorch gave.

Views need no rule. The in-place, `out=` and `_foreach_` forms of an operation use the rule of its plain form.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import wholestep as ws
from wholestep._graph.core import Host, Type

F = TypeVar("F", bound=Callable[..., Any])
Rule = Callable[..., Any]

RULES: dict[str, Rule] = {}  # by a name such as "add", or by one overload, such as "max.dim"
UNMARKED_WRITES: dict[str, tuple[str, ...]] = {}  # the arguments that an operation changes without its schema saying so
FUNCTIONS: dict[Callable[..., Any], str] = {}  # those that are kept whole above the dispatcher, with their rules' names
CONDITIONS: dict[Callable[..., Any], Callable[..., bool]] = {}  # for those that are kept whole only with some arguments


@dataclasses.dataclass(frozen=True)
class Operation:
    """What a rule may ask about the call that it translates."""

    name: str
    results: list[Type | None]  # what PyTorch returned, in order
    key: Callable[[], ws.Array]  # gives a new random key
    write: Callable[[ws.Array, ws.Array], None]  # gives new contents to the tensor behind an argument
    require: Callable[[ws.Array], None]  # unless every element is true, the call is left to PyTorch, which raises
    known: Callable[[ws.Array], Host | None]  # the contents of an argument that is expected never to change, or None

    @property
    def result(self) -> Type:
        assert self.results[0] is not None
        return self.results[0]


def rule(*names: str, writes: tuple[str, ...] = (), data_decides_shape: bool = False) -> Callable[[F], F]:
    """Enter a function as the rule for some operations. It may raise `Unsupported` for some of their arguments.

    A rule is not run for an empty result, unless `data_decides_shape`, when the next call's may not be empty.
    """

    def enter(function: F) -> F:
        for name in names:
            assert name not in RULES, name
            RULES[name] = function if name.startswith("torch.") else _fitting(function, data_decides_shape)
            UNMARKED_WRITES.update({name: writes} if writes else {})
        return function

    return enter


def _fitting(function: Rule, always_runs: bool) -> Rule:
    """Spare a rule from empty results, and from keeping track of axes of size 1."""

    @functools.wraps(function)
    def translate(op: Operation, *args: Any, **kwargs: Any) -> Any:
        if not always_runs and op.results and all(result is None or 0 in result.shape for result in op.results):
            return None
        if (values := function(op, *args, **kwargs)) is None:
            return None
        pairs = zip(values if isinstance(values, list | tuple) else [values], op.results, strict=True)
        return [_fitted(value, result) for value, result in pairs]

    return translate


def _fitted(value: Any, result: Type | None) -> Any:
    if result is None or 0 in result.shape:
        return 0
    fits = isinstance(value, ws.Array) and value.shape != result.shape and value.size == math.prod(result.shape)
    return value.reshape(result.shape) if fits else value


def function_rule(*functions: Callable[..., Any], when: Callable[..., bool] | None = None) -> Callable[[F], F]:
    """Enter the rule for functions that PyTorch would otherwise take apart, such as `torch.gru`.

    Their derivatives are wholestep's own, of the rule. `when` says from a call's arguments whether the rule serves.
    """

    def enter(function: F) -> F:
        FUNCTIONS.update({whole: f"torch.{whole.__name__}" for whole in functions})
        CONDITIONS.update(dict.fromkeys(functions, when) if when else {})
        return rule(*dict.fromkeys(FUNCTIONS[whole] for whole in functions))(function)

    return enter


@functools.cache
def rule_name(name: str) -> str | None:
    """The entry that serves an overload such as "_foreach_add_.List"."""
    base, _, overload = name.partition(".")
    plain = base.removeprefix("_foreach_")
    plain = plain[:-1] if plain.endswith("_") and not plain.endswith("__") else plain
    if name in RULES or base in RULES:
        return name if name in RULES else base
    overload = overload.removesuffix("out").removesuffix("_") or "default"
    return next((found for found in (f"{plain}.{overload}", plain) if found in RULES), None)
