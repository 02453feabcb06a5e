"""Giving the user's data its plain values back, where a traced function has stored a stand-in in it."""

import collections
import contextlib
import gc
import types
from collections.abc import Callable
from typing import Any

from wholestep._array.standins import Recorder, peek
from wholestep._transforms.reads.objects import fields_of, is_python_class
from wholestep._transforms.reads.ownership import is_ours

_MAX_NESTED_TUPLES = 2


def replace_leaked(recorder: Recorder) -> None:
    """Call this once the trace has ended. It searches the heap only if a stand-in has outlived the trace."""
    pairs = {id(stand_in): (stand_in, peek(stand_in)) for stand_in in recorder.survivors()}
    for _ in range(1 + _MAX_NESTED_TUPLES):
        if pairs:
            pairs = _replace(pairs)


def _replace(pairs: dict[int, tuple[Any, Any]]) -> dict[int, tuple[Any, Any]]:
    """Put each new value wherever its old one is. Returns the same for the tuples that hold one."""
    olds = tuple(old for old, _ in pairs.values())
    own = {id(olds), *map(id, pairs.values())}
    tuples = {}

    def new(value: Any) -> Any:
        return pairs[id(value)][1] if id(value) in pairs else value

    for holder in gc.get_referrers(*olds):
        if type(holder) is tuple:
            if id(holder) not in own:
                tuples[id(holder)] = holder, tuple(map(new, holder))
        elif type(holder) is types.CellType:
            holder.cell_contents = new(holder.cell_contents)
        elif issubclass(type(holder), dict | list | collections.deque):
            _replace_items(holder, new)
        elif is_python_class(type(holder)) and not is_ours(type(holder).__module__):
            _replace_items(fields_of(holder), new)
            _replace_slots(holder, new)
    return tuples


def _replace_slots(holder: Any, new: Callable[[Any], Any]) -> None:
    for base in filter(is_python_class, type(holder).__mro__):
        for slot in vars(base).values():
            with contextlib.suppress(AttributeError):  # the slot is empty
                if type(slot) is types.MemberDescriptorType and new(value := slot.__get__(holder)) is not value:
                    slot.__set__(holder, new(value))


def _replace_items(container: Any, new: Callable[[Any], Any]) -> None:
    base: Any = next(kind for kind in (dict, list, collections.deque) if isinstance(container, kind))
    for key, value in list(dict.items(container) if base is dict else enumerate(base.__iter__(container))):
        if new(value) is not value:
            base.__setitem__(container, key, new(value))
