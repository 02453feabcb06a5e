"""Which arguments of a compiled function are static, and which are donated."""

import dataclasses
import inspect
import itertools
import types
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeAlias

from wholestep._base.errors import ArgumentError
from wholestep._transforms.parts import name_of
from wholestep._transforms.reads.ownership import is_users

Selection: TypeAlias = int | str | Iterable[int | str]
Place: TypeAlias = int | str  # of an argument in a call: its position, or its keyword

_MAX_KEY_DEPTH = 8  # objects may refer to one another in a cycle


class Parameters:
    def __init__(self, function: Callable[..., Any], static: Selection, donate: Selection) -> None:
        self._function = name_of(function)
        try:
            self._all = list(inspect.signature(function).parameters.values())
        except ValueError:  # a built-in that does not say what it takes
            self._all = list(inspect.signature(lambda *args, **kwargs: None).parameters.values())
        self._positional = [p.name for p in self._all if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        self.static = self._places(static, "static")
        self.donated = self._places(donate, "donate")
        if both := sorted(map(self.name, self.static & self.donated)):
            raise ArgumentError(f"jit: {both[0]} of {self._function} is in both static and donate. Choose one.")

    def name(self, place: Place) -> str:
        if isinstance(place, str):
            return place
        return self._positional[place] if place < len(self._positional) else f"argument {place}"

    def _places(self, selection: Selection, option: str) -> frozenset[Place]:
        """Each way in which the selected arguments can be passed."""
        items = selection if isinstance(selection, Iterable) and not isinstance(selection, str) else [selection]
        return frozenset(itertools.chain.from_iterable(self._spellings(item, option) for item in items))

    def _spellings(self, item: Any, option: str) -> list[Place]:
        kinds, count = {p.kind for p in self._all}, len(self._positional)
        if isinstance(item, str):
            if item in self._positional:
                return [item, self._positional.index(item)]
            if inspect.Parameter.VAR_KEYWORD in kinds or any(
                p.name == item and p.kind == p.KEYWORD_ONLY for p in self._all
            ):
                return [item]
        elif isinstance(item, int) and not isinstance(item, bool):
            has_rest = inspect.Parameter.VAR_POSITIONAL in kinds
            if (0 if has_rest else -count) <= item < count:
                return [self._positional[item], item % count]
            if has_rest and item >= 0:
                return [item]
        raise ArgumentError(
            f"jit: {option} has {item!r}, which is no argument of "
            f"{self._function}({', '.join(p.name for p in self._all)}). Give positions, counted from 0, or names."
        )


def static_key(value: Any) -> Hashable:
    """What tells static values apart. Raises TypeError for one that is not hashable."""
    hash(value)
    return _key(value, depth=_MAX_KEY_DEPTH)


def _key(value: Any, depth: int) -> Hashable:
    """To Python, 1 equals 1.0 and True, 0.0 equals -0.0, NaN equals nothing, and a class may leave fields out."""
    kind: type = type(value)
    if isinstance(value, float):
        return kind, value.hex()
    if depth and isinstance(value, tuple | frozenset):
        parts = [_key(part, depth - 1) for part in value]
        return kind, tuple(parts) if isinstance(value, tuple) else frozenset(parts)
    try:
        hash(value)
    except TypeError:  # it is a field, which its owner keeps alive
        return kind, id(value)
    if not (depth and is_users(kind.__module__) and isinstance(kind.__eq__, types.FunctionType)):
        return kind, value
    names = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(kind) else None
    fields = getattr(value, "__dict__", {}) if names is None else {name: getattr(value, name, None) for name in names}
    return kind, value, tuple((name, _key(field, depth - 1)) for name, field in fields.items())
