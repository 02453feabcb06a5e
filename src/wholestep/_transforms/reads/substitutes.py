"""Putting stand-ins in some locations for the length of a trace, so that their values become inputs of the program.

That is done for a number or an array that has changed between calls, and for a NumPy array so large that comparing it
with a copy before each call would be slow.
"""

import functools
import math
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from wholestep._array import standins
from wholestep._array.array import Array
from wholestep._array.conversion import convert
from wholestep._array.standins import SCALARS, Readable, Recorder, StandIn, as_input, derive, peek, plain, scrubbed
from wholestep._base.system import at_fork
from wholestep._graph.core import Host, Value
from wholestep._transforms.reads.watch import MISSING, Location, current_value

_MAX_COMPARED_BYTES = 1 << 16
_MAX_TUPLE_ITEMS = 16  # each item of a tuple is a step of the prologue
# These read a stand-in out, as C code must, so each gets a twin that records the call. Schedules are made of them.
_MATH_NAMES = ("cos", "sin", "tan", "tanh", "atan", "exp", "expm1", "log", "log1p", "log2", "log10", "sqrt", "pow")
_PURE_FUNCTIONS = (*(getattr(math, name) for name in _MATH_NAMES), np.clip, np.interp, np.where, np.round)
_PURE_IDS = frozenset(map(id, _PURE_FUNCTIONS))


class _Placed(NamedTuple):
    location: Location
    original: Any
    source: StandIn  # the step that reads the location
    substitute: Any


class Substitutes:
    def __init__(self, recorder: Recorder, *, enabled: bool) -> None:
        self._recorder, self._enabled = recorder, enabled
        self._placed: dict[Hashable, _Placed] = {}
        self._originals: list[tuple[Location, Any]] = []
        self.overwritten: str | None = None  # the name of a location that the function changed
        self.used_up: str | None = None  # the name of one that it both used and changed

    @property
    def locations(self) -> list[Location]:
        return [placed.location for placed in self._placed.values() if not callable(placed.original)]

    def place(self, locations: Iterable[Location]) -> None:
        for location in locations:
            value = peek(current_value(location))
            if self._enabled and location.write and location.key not in self._placed and can_vary(value):
                source = self._recorder.add(location.read, (), value)
                substitute = self._substitute_for(source)
                self._placed[location.key] = _Placed(location, value, source, substitute)
                self._originals.append((location, value))
                _open.add(self)
                location.write(substitute)

    def _substitute_for(self, source: StandIn) -> Any:
        value = peek(source)
        for placed in self._placed.values():
            if placed.original is value and isinstance(value, np.ndarray):  # two names for it must be one object
                plain(derive(operator.is_, placed.source, source))
                return placed.substitute
        return _array_for(source) if type(value) is Array else _tuple_for(source) if type(value) is tuple else source

    def offer(self, location: Location, value: Any) -> bool:
        """Place a stand-in if the location holds a large array, and say whether it has one."""
        if _is_large(value) or (type(value) is tuple and len(value) <= _MAX_TUPLE_ITEMS and any(map(_is_large, value))):
            self.place([location])
        elif self._placed:
            self.offer_twin(location, value)
        return self.covers(location, value)

    def offer_twin(self, location: Location, value: Any) -> bool:
        """If the location holds a function such as `math.cos`, place one that takes stand-ins."""
        if self._enabled and id(value) in _PURE_IDS and location.write and location.key not in self._placed:
            source = self._recorder.add(location.read, (), value)
            self._recorder.pin(source._step)
            self._placed[location.key] = _Placed(location, value, source, _recording_twin(value))
            location.write(_recording_twin(value))
        return self.covers(location, value)

    def forget(self) -> None:
        """Let go of the stand-ins, once they have been taken out for good."""
        self._placed.clear()

    def covers(self, location: Location, value: Any) -> bool:
        return location.key in self._placed

    def withdraw(self, locations: Iterable[Location]) -> None:
        """Take some stand-ins out early, so that their locations can be changed."""
        self._take_out([self._placed.pop(at.key) for at in locations if at.key in self._placed])

    def place_again(self, locations: Sequence[Location]) -> list[StandIn]:
        self.place(locations)
        return [self._placed[at.key].source for at in locations if at.key in self._placed]

    def undo(self) -> None:
        """Give each location the value that it had before its first stand-in."""
        for location, original in reversed(self._originals):
            assert location.write is not None
            location.write(original)

    def restore(self) -> None:
        _open.discard(self)
        self._take_out(self._placed.values())

    def _take_out(self, placed: Iterable[_Placed]) -> None:
        for location, original, source, substitute in placed:
            assert location.write is not None
            if (now := current_value(location)) is substitute:
                location.write(original)
            elif now is original:
                plain(source)  # it was put back early, and the function may have read it after that
            else:
                if now is not MISSING:
                    location.write(scrubbed(now))
                self.overwritten = location.name
                if self._recorder.is_used(source._step):
                    self.used_up = location.name


_open: set[Substitutes] = set()  # those that have stand-ins in place


def _restore_in_child() -> None:
    """The thread that was tracing does not exist in a forked child, so it cannot take its stand-ins out."""
    for substitutes in list(_open):
        if substitutes._recorder is not standins.current.recorder:
            substitutes.restore()


at_fork(after_in_child=_restore_in_child)


def can_vary(value: Any) -> bool:
    """Whether a stand-in can take the place of a value. A bool is structure, since code may test it with `is`."""
    if type(value) is Array:
        return isinstance(value._value.data, np.ndarray) or hasattr(value._value.data, "backend")
    if type(value) in (np.ndarray, np.memmap):
        return value.dtype.kind in "biuf" or value.dtype.name == "bfloat16"
    if type(value) is tuple:
        return 0 < len(value) <= _MAX_TUPLE_ITEMS and all(type(x) not in (Array, tuple) and can_vary(x) for x in value)
    return _is_number(value)


def _is_large(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.nbytes > _MAX_COMPARED_BYTES


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) or issubclass(type(value), np.integer | np.floating)


@functools.cache
def _recording_twin(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def twin(*args: Any, **options: Any) -> Any:
        if options or not all(map(_is_operand, args)):
            return function(*args, **options)
        return derive(function, *(tuple(x) if type(x) is list else x for x in args))

    return twin


def _is_operand(value: Any) -> bool:
    """Whether a recorded step can take a value: a number, a stand-in for one, or a sequence of plain numbers."""
    return all(map(_is_number, value)) if type(value) in (list, tuple) else isinstance(value, SCALARS)


def _tuple_for(source: StandIn) -> tuple[Any, ...]:
    return tuple(derive(operator.getitem, source, position) for position in range(len(source)))


def _array_for(source: StandIn) -> Array:
    """An Array is never written to, so its stand-in can be an Array whose values are inputs."""
    original: Array = peek(source)
    plain(derive(operator.attrgetter("_weak"), source))
    if original._exact is not None:
        return convert("jit", derive(operator.attrgetter("_exact"), source))

    def value(slot: str) -> Value:
        def contents(array: Array) -> Host:
            return getattr(array, slot).host()  # type: ignore[no-any-return]

        return as_input(derive(contents, source), Readable(source, contents(original)))

    return Array(value("_value"), original._weak, wide=original._wide and value("_wide"))
