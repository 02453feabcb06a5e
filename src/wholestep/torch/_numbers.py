"""Carrying Python numbers that change between calls through PyTorch, to the operations that use them.

In Python such a number is a stand-in: a learning rate, say, or the result of `step.item()`. PyTorch's C++ code cannot
hold one, but it can hold a `SymFloat` or a `SymInt`, so a stand-in becomes one of those on its way in. Where that code
needs the value itself it asks the number's node, which pins the stand-in.
"""

import builtins
import collections
import contextlib
import copy
import itertools
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from wholestep._array.standins import StandIn, derive, is_stand_in, peek, plain
from wholestep._transforms.reads.objects import fields_of
from wholestep.torch import _private

_DEPTH_OF_RECORDS, _DEPTH_OF_DOCUMENTS = 4, 8
# An int is a size or an axis to most functions. It stays a run-time value only in these.
_ARITHMETIC = frozenset(
    "add sub rsub mul div truediv true_divide floordiv floor_divide mod remainder eq ne lt le gt ge fill".split()  # noqa: SIM905
)


def mapped(function: Callable[[Any], Any], thing: Any) -> Any:
    """Apply a function to each item of an operation's arguments, which nest only in tuples, lists and one dict."""
    if type(thing) is dict:
        return {key: mapped(function, item) for key, item in thing.items()}
    if type(thing) in (tuple, list):
        return type(thing)([mapped(function, item) for item in thing])
    return function(thing)


def leaves(thing: Any) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, thing)
    return found


def without_stand_ins(thing: Any, depth: int = _DEPTH_OF_RECORDS) -> Any:
    """Something that a step has made, such as a record in a log, with plain numbers. Only a tuple is made anew."""
    if type(thing) is StandIn or not depth or callable(thing) or isinstance(thing, types.ModuleType):
        return peek(thing)
    if isinstance(thing, tuple):
        items = [without_stand_ins(item, depth - 1) for item in thing]
        return thing if all(map(operator.is_, items, thing)) else tuple.__new__(type(thing), items)
    held = thing if isinstance(thing, dict | list | collections.deque) else fields_of(thing)
    for key, item in list(held.items() if isinstance(held, dict) else enumerate(held)):
        if (clean := without_stand_ins(item, depth - 1)) is not item:
            held[key] = clean
    return thing


def with_plain_numbers(thing: Any, depth: int = _DEPTH_OF_DOCUMENTS) -> Any:
    """Nested containers with each stand-in pinned and replaced. One that holds any is copied, and is left as it was."""
    if not depth or not isinstance(thing, dict | list | tuple):
        return plain(thing)
    old = [*itertools.chain.from_iterable(thing.items())] if isinstance(thing, dict) else [*thing]
    new = [with_plain_numbers(item, depth - 1) for item in old]
    if all(map(operator.is_, new, old)):
        return thing
    if isinstance(thing, tuple):
        return tuple.__new__(type(thing), new)
    made = copy.copy(thing)
    made.clear()
    made.update(dict(zip(new[::2], new[1::2], strict=True))) if isinstance(made, dict) else made.extend(new)
    return made


def unwrapped(x: Any) -> Any:
    """The stand-in inside a symbolic number."""
    return x.node.number if type(x) in (torch.SymFloat, torch.SymInt, torch.SymBool) else x


class _Node:
    """What PyTorch asks of the inside of a symbolic number."""

    def __init__(self, number: Any) -> None:
        self.number = number

    def __getattr__(self, name: str) -> Any:
        if name in ("is_int", "is_float", "is_bool"):
            return lambda: type(peek(self.number)) is getattr(builtins, name.removeprefix("is_"))
        if name in ("wrap_int", "wrap_float", "wrap_bool"):
            return _Node
        if name.startswith(("guard_", "expect_")) or name in ("int_", "bool_", "statically_known_true"):
            return lambda *place: plain(self.number)
        if name in _ANSWERS:
            return lambda: _ANSWERS[name]
        if (function := _OPERATORS.get(name)) is None:
            raise AttributeError(name)
        return lambda *others: _Node(derive(function, self.number, *(other.number for other in others)))

    def clone(self) -> "_Node":
        return self

    def str(self) -> builtins.str:
        return builtins.str(peek(self.number))


_ANSWERS = {"is_nested_int": False, "is_constant": False, "is_symbolic": True, "has_hint": True} | dict.fromkeys(
    ("constant_int", "constant_bool", "maybe_as_int", "maybe_as_bool", "maybe_as_float", "nested_int")
)
_OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in "add sub mul mod pow neg eq ne lt le gt ge truediv floordiv".split()},  # noqa: SIM905
    "float_truediv": operator.truediv,
    "int_truediv": operator.truediv,
    "int_floordiv": operator.floordiv,
    "float_pow": operator.pow,
    "sym_float": float,
    "sym_min": min,
    "sym_max": max,
    "sym_not": operator.not_,
}


def _torch_function(cls: type, function: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
    if function is torch.broadcast_tensors:  # as a distribution calls it, which takes a stand-in for a tensor
        dtype = next((x.dtype for x in args if isinstance(x, torch.Tensor)), torch.get_default_dtype())
        return function(*(torch.ones((), dtype=dtype) * x if type(x) is StandIn else x for x in args))
    keeps_ints = getattr(function, "__name__", "").strip("_") in _ARITHMETIC

    def symbolic(x: Any) -> Any:
        if type(x) is slice:
            return slice(plain(x.start), plain(x.stop), plain(x.step))
        if not is_stand_in(x):
            return peek(x)
        if isinstance(x, float):
            return torch.SymFloat(_Node(x if type(peek(x)) is float else derive(float, x)))
        return torch.SymInt(_Node(x)) if keeps_ints and type(peek(x)) is int else plain(x)

    return function(*mapped(symbolic, tuple(args)), **mapped(symbolic, kwargs or {}))


StandIn.__torch_function__ = classmethod(_torch_function)  # type: ignore[attr-defined]


@contextlib.contextmanager
def recording_min_and_max() -> Iterator[None]:
    """Make `min` and `max` arithmetic in the optimisers that apply them to norms. Python's own would branch."""

    def recorded(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *numbers: derive(function, *(derive(float, x) if is_stand_in(x) else x for x in numbers))

    namespaces = [vars(module) for module in _private.MODULES_THAT_CALL_MIN_AND_MAX]
    for namespace in namespaces:
        namespace.update(min=recorded(float_min), max=recorded(float_max))
    try:
        yield
    finally:
        for namespace in namespaces:
            namespace.pop("min", None), namespace.pop("max", None)


def float_min(a: float, b: float) -> float:
    return float(min(a, b))


def float_max(a: float, b: float) -> float:
    return float(max(a, b))
