"""The locations that a trace read, and the check before each call that they hold what they held."""

import collections
import dataclasses
import enum
import functools
import itertools
import operator
from collections.abc import Callable, Collection, Hashable
from typing import Any, NamedTuple

import numpy as np

from wholestep._array.array import Array
from wholestep._array.standins import SCALARS
from wholestep._graph.core import Host

MISSING: Any = object()  # what a location holds when its variable, attribute or item does not exist
_BYTES_COMPARED_AT_ONCE = 1 << 18
_FALSE_IF_EMPTY = (dict, collections.OrderedDict, list, set)
_chain = itertools.chain.from_iterable


@dataclasses.dataclass(frozen=True, eq=False)
class Location:
    """A variable, an attribute or an item. `read` is built from C functions, since every call runs it."""

    key: Hashable  # the same for every route to this location. It has the owner's id, and `read` keeps that alive
    name: str
    read: Callable[[], Any]
    write: Callable[[Any], None] | None = None


class Contents(NamedTuple):
    """A check on a whole container or NumPy array, against a copy."""

    name: str
    holds: Callable[..., bool]  # that of a container takes `may_grow`
    size: int = 0  # the length of a container
    subject: Any = MISSING  # the container or the array
    is_quick: bool = False  # its length, and a dict's keys, are all that it checks
    is_exact: bool = False  # code reads its length, so it may not grow as a log does
    members: list[Any] | None = None  # it holds if the container has its length, and yields these same objects


class Change(NamedTuple):
    name: str
    location: Location | None = None
    old: Any = None
    new: Any = None


class Watch:
    def __init__(self, values: dict[Location, Any], contents: Collection[Contents], volatile: str | None) -> None:
        """`volatile` names something that the function uses up, such as an iterator. No call is then like the last."""
        # Most locations are items of dicts. They come first, and one `map` of `dict.get` reads them all.
        self._locations = sorted(values, key=lambda location: not _dict_item(location))
        self._values = [values[location] for location in self._locations]
        self._items = [*zip(*filter(None, map(_dict_item, self._locations)), strict=True)] or [(), ()]
        self._readers = [location.read for location in self._locations if not _dict_item(location)]
        self._contents = [*contents, *([] if volatile is None else [Contents(volatile, lambda: False)])]
        self._checks = [check.holds for check in self._contents if not check.is_quick and check.members is None]
        # The containers are checked together, with no Python code for each. Most of a PyTorch module's are empty.
        sized = [check for check in self._contents if check.is_quick or check.members is not None]
        self._empty = [check.subject for check in sized if not check.size and type(check.subject) in _FALSE_IF_EMPTY]
        sized = [check for check in sized if check.size or type(check.subject) not in _FALSE_IF_EMPTY]
        self._containers, self._lengths = [check.subject for check in sized], [check.size for check in sized]
        self._dicts = [check.subject for check in sized if check.is_quick and len(check.members or ()) > 1]
        self._keys = [*_chain(self._dicts)]
        self._listed = [check for check in sized if not check.is_quick]
        self._collections = [check.subject for check in self._listed]
        self._members = [*_chain(check.members or () for check in self._listed)]

    @property
    def locations(self) -> list[Location]:
        return self._locations

    def holds(self) -> bool:
        try:
            current = [*map(dict.get, *self._items), *map(operator.call, self._readers)]
            if all(map(operator.is_, current, self._values)):
                if any(self._empty) or (self._containers and not self._containers_hold()):
                    return False
                return all(map(operator.call, self._checks))
        except Exception:  # a variable was deleted, or a list has become shorter
            return False
        return not self.changes()

    def _containers_hold(self) -> bool:
        if [*map(len, self._containers)] != self._lengths or [*_chain(self._dicts)] != self._keys:
            return False
        if all(map(operator.is_, _chain(self._collections), self._members)):
            return True
        return all(check.holds() for check in self._listed)

    def changes(self) -> list[Change]:
        """What differs now. A location that was bound to an equal number or string has not changed."""
        found = []
        for position, (location, old) in enumerate(zip(self._locations, self._values, strict=True)):
            if is_same(old, new := current_value(location)):
                self._values[position] = new
            else:
                found.append(Change(location.name, location, old, new))
        for check in self._contents:
            if not check.holds():
                held_by = (at for at, x in zip(self._locations, self._values, strict=True) if x is check.subject)
                found += [Change(check.name, at, check.subject, check.subject) for at in held_by] or [
                    Change(check.name)
                ]
        return found


def _dict_item(location: Location) -> tuple[Any, ...] | None:
    """The arguments of `dict.get`, if that is what reads the location."""
    read = location.read
    return read.args if isinstance(read, functools.partial) and read.func is dict.get else None


def current_value(location: Location) -> Any:
    try:
        return location.read()
    except Exception:
        return MISSING


def is_same(a: Any, b: Any) -> bool:
    """Whether no function could tell two values apart, other than by their identity."""
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) is tuple:
        return len(a) == len(b) and all(map(is_same, a, b))
    if isinstance(a, float | np.floating):
        return float(a).hex() == float(b).hex()  # 0.0 equals -0.0, and NaN equals nothing
    return isinstance(a, (*SCALARS, str, bytes)) and bool(a == b)


def is_setting(value: Any) -> bool:
    """Whether a value is small, and of a kind that a variable often goes back to."""
    return value is None or isinstance(value, (*SCALARS, str, enum.Enum))


def is_traced(value: Any) -> bool:
    return type(value) is Array and value._value.data is None


def array_contents(name: str, array: Host) -> Contents:
    return Contents(name, functools.partial(have_same_bits, array, array.copy()), subject=array)


def have_same_bits(a: Host, b: Host) -> bool:
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    if a.nbytes <= _BYTES_COMPARED_AT_ONCE:
        return a.tobytes() == b.tobytes()
    if len(a) == 1:
        return have_same_bits(a[0], b[0])
    rows = max(1, len(a) * _BYTES_COMPARED_AT_ONCE // a.nbytes)
    return all(have_same_bits(a[i : i + rows], b[i : i + rows]) for i in range(0, len(a), rows))


def members(name: str, collection: Collection[Any]) -> Contents:
    """The check that a container, or a view of one, yields the same objects in the same order."""
    copy, has_length = list(collection), length(name, collection).holds

    def holds(may_grow: bool = False) -> bool:
        if not has_length(may_grow):
            return False
        return all(map(operator.is_, collection, copy)) or all(map(is_same, collection, copy))

    return Contents(name, holds, len(copy), collection, members=copy)


def keys(name: str, mapping: dict[Any, Any]) -> Contents:
    """For a dict that has a location for each item."""
    return members(name, mapping)._replace(is_quick=True)


def length(name: str, collection: Collection[Any]) -> Contents:
    size = len(collection)

    def holds(may_grow: bool = False) -> bool:
        return len(collection) >= size if may_grow else len(collection) == size

    return Contents(name, holds, size, collection, is_quick=True)
