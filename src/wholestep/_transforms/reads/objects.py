"""Looking inside Python objects without running any of their code."""

import functools
import gc
import threading
import types
import weakref
from collections.abc import ItemsView, Iterator, KeysView, ValuesView
from functools import partial
from typing import Any

from wholestep._array.record import Record, entries, layout
from wholestep._transforms.reads.ownership import is_ours, is_users
from wholestep._transforms.reads.watch import MISSING, is_traced

_IMMUTABLE_TYPE = 1 << 8  # a bit of `type.__flags__`


def holds_traced(thing: Any, depth: int = 8) -> bool:
    """Whether a container was made during the trace, as the traced arrays in it show."""
    if not isinstance(thing, dict | list | tuple | Record):
        return is_traced(thing)
    return depth > 0 and any(holds_traced(inner, depth - 1) for inner in entries(thing).values())


def held_by(thing: Any) -> list[Any]:
    """What a wrapper passes calls on to, or gives access to."""
    if isinstance(thing, types.MethodType):
        return [thing.__func__, thing.__self__]
    if isinstance(thing, types.BuiltinMethodType | types.MethodWrapperType):
        return [] if isinstance(thing.__self__, types.ModuleType) else [thing.__self__]
    if isinstance(thing, partial | functools.partialmethod):
        return [thing.func, thing.args, thing.keywords]
    if isinstance(thing, property):
        return [thing.fget]
    if isinstance(thing, classmethod | staticmethod):
        return [thing.__func__]
    if isinstance(thing, weakref.ref):
        return [thing()]
    if isinstance(thing, types.MappingProxyType | KeysView | ValuesView | ItemsView):
        return gc.get_referents(thing)
    if isinstance(thing, functools._lru_cache_wrapper):  # the results that it keeps, but not the table of them
        held = gc.get_referents(thing)
        return [x for one in held for x in (one.values() if type(one) is dict else [one]) if not isinstance(x, type)]
    if isinstance(thing, types.FunctionType) and not is_users(thing.__globals__.get("__name__")):
        cells = [cell.cell_contents for cell in thing.__closure__ or () if cell != types.CellType()]
        return [inner for inner in cells if callable(inner) or is_ours(type(inner).__module__)]
    if is_ours(type(thing).__module__) and layout(thing) is None:
        return list(filter(callable, fields_of(thing).values()))
    return []


def code_of(member: Any) -> Iterator[types.CodeType]:
    """The code that runs when a member of a class is used."""
    for inner in (member, *held_by(member)):
        if isinstance(inner, types.FunctionType):
            yield inner.__code__


def fields_of(thing: Any) -> dict[Any, Any]:
    if isinstance(thing, type) or not (type(thing).__dictoffset__ or isinstance(thing, threading.local)):
        return {}
    return object.__getattribute__(thing, "__dict__") if intercepts(thing) else vars(thing)  # type: ignore[no-any-return]


def intercepts(thing: Any) -> bool:
    """Whether reading any attribute runs Python code."""
    return isinstance(type(thing).__getattribute__, types.FunctionType)


def owner_of(kind: type, attribute: str) -> type | None:
    """The class, or the base of it, that defines an attribute."""
    for base in kind.__mro__:
        if attribute in base.__dict__:
            return base
    return None


def class_member(kind: type, attribute: str) -> Any:
    return MISSING if (owner := owner_of(kind, attribute)) is None else vars(owner)[attribute]


def is_python_class(kind: type) -> bool:
    return not kind.__flags__ & _IMMUTABLE_TYPE


def is_users_function(thing: Any) -> bool:
    return isinstance(thing, types.FunctionType) and is_users(thing.__globals__.get("__name__"))


def is_users_class(kind: type) -> bool:
    return is_python_class(kind) and is_users(vars(kind).get("__module__"))


def module_of_builtin(builtins: Any, name: str) -> Any:
    value = (builtins if isinstance(builtins, dict) else vars(builtins)).get(name)
    return getattr(value, "__module__", "builtins" if value is None else None)
