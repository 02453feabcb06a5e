"""Observing a trace: which of the user's code runs, and so what that code can read.

Python's profiling hook reports each call. Just before a piece of code first runs, a walk notes what its locations hold.
A second walk, after the trace, finds what the function itself has created or changed. The hook leaves debuggers and
coverage alone, since they use the tracing hook.
"""

import contextlib
import functools
import gc
import inspect
import os
import sys
import threading
import types
import warnings
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np

from wholestep._array.array import Array
from wholestep._array.record import Record, entries
from wholestep._array.standins import SCALARS, StandIn
from wholestep._base.observing import Observing, can_observe, set_hook
from wholestep._transforms.reads import draws
from wholestep._transforms.reads.objects import holds_traced
from wholestep._transforms.reads.ownership import is_standard, is_users, package_of
from wholestep._transforms.reads.substitutes import Substitutes
from wholestep._transforms.reads.uses import Use, parameters_of, report_offsets, uses_of
from wholestep._transforms.reads.walk import REFLECTED, Walk
from wholestep._transforms.reads.watch import (
    MISSING,
    Contents,
    Location,
    Watch,
    current_value,
    have_same_bits,
    is_same,
    is_traced,
)

# What runs under these only reports or loads code. It reads state that keeps changing, such as a notebook's buffer.
_MUTED_FUNCTIONS = (print, breakpoint, warnings.warn)
_MUTED_PACKAGES = frozenset(["importlib", "_frozen_importlib", "logging", "warnings", "traceback", "pdb", "bdb"])
REPORTING_PACKAGES = frozenset(["rich", "tqdm", "loguru", "structlog", "icecream", "IPython", "ipdb", "pudb"])
_ABSTRACT_CONTAINERS = frozenset(["Iterable", "Sized", "Container", "Collection"])  # every stand-in passes for these
# The standard modules whose Python code reads the user's data, such as a ChainMap's or os.environ's.
_DATA_PACKAGES = frozenset(
    ["argparse", "collections", "configparser", "dataclasses", "enum", "os", "queue", "types", "weakref"]
)
_THREAD_PACKAGES = frozenset(["threading", "concurrent"])
_VALUES = (*SCALARS, str, Array, np.ndarray, type(None))
_USER, _DATA, _MUTED, _THREADS, _LIBRARY = "user", "data", "muted", "threads", "library"


class Observer(Observing):
    def __init__(self, name: str, substitutes: Substitutes, known: Collection[Location], walk: Walk) -> None:
        """`known` has the locations that earlier traces read."""
        self._name, self._substitutes = name, substitutes
        self._before = {location.key: current_value(location) for location in known}
        self._walk = walk
        self._history: list[Callable[[Walk], None]] = []  # all that the walk was given, to give to the second one
        self._seen: set[tuple[types.CodeType, int]] = set()
        self._nested: set[types.CodeType] = set()  # of the functions that the trace may have made
        self._names: set[str] = set()  # the globals, and the methods of iterators, that the user's code names
        self._owners: dict[int, str] = {}  # by the id of a module's globals
        self._muted_by: types.FrameType | None = None
        self._unmuting: tuple[str, ...] = ()  # the events of that frame that end the muting
        self._entropy = self._was_displaced = self._compares_types = self._uses_threads = False

    def add_argument(self, thing: Any, name: str) -> None:
        """Take in something that the function is given. A container of traced arrays will not outlive the trace."""
        if not isinstance(thing, Record) and holds_traced(thing):
            for key, inner in entries(thing).items() if isinstance(thing, dict | list | tuple) else ():
                self.add_argument(inner, f"{name}[{key!r}]")
        elif not isinstance(thing, _VALUES) and id(thing) not in self._walk.escaped:
            self._give(lambda walk: walk.add_root(thing, name))

    @contextlib.contextmanager
    def observing(self) -> Iterator[None]:
        if not can_observe():
            self._was_displaced = True
            yield
            return
        outer = sys.getprofile()
        set_hook(self._event)
        try:
            yield
        finally:
            self._was_displaced = sys.getprofile() != self._event
            if hasattr(outer, "enable"):  # cProfile
                outer.enable()  # type: ignore[union-attr]
            else:
                set_hook(outer)

    @property
    def defeats_stand_ins(self) -> bool:
        """Whether the code might tell a stand-in from its value, or use one on a thread that records nothing."""
        return self._compares_types or self._uses_threads

    def is_reporting(self, frame: types.FrameType) -> bool:
        """A frame that calls `print` is muted too, but it may print to a buffer and then read that."""
        return self._muted_by not in (None, frame) or frame.f_lasti in report_offsets(frame.f_code)

    def watch(self) -> Watch:
        """What the trace depends on. Call it once the stand-ins have been taken out again."""
        first, substitutes = self._walk, self._substitutes
        for name, read, state in first.generators.values():
            if read() != state:
                raise draws.draw_error(self._name, name)
        if self._entropy:
            raise draws.draw_error(self._name, "a generator that has no seed")
        last = Walk(substitutes.covers)
        for action in self._history:
            action(last)
        if self._uses_threads:
            last.add_reachable_code()
        values: dict[Location, Any] = {}
        for key, (location, after) in last.values.items():
            before = self._before.get(key, first.values[key][1] if key in first.values else MISSING)
            if substitutes.covers(location, after):
                continue
            if type(stored := current_value(location)) is StandIn:  # a cache, which a later call may read back
                stored._recorder.pin(stored._step)
            if _was_overwritten(before, after):
                values[location] = before
            elif not is_traced(after):
                values[location] = after
        contents = [_settled(first.contents.get(key, check), check) for key, check in last.contents.items()]
        return Watch(values, contents, substitutes.used_up or self._volatile(last))

    def _volatile(self, last: Walk) -> str | None:
        """The name of something that each call of the plain function would find changed."""
        if self._was_displaced:
            return "the profiler"
        started = [name for name, iterator in self._walk.iterators.items() if not _is_unstarted(iterator)]
        if started and not self._names.isdisjoint(["next", "__next__", "send"]):
            return started[0]
        if named := self._walk.named_iterators.intersection(started):
            return min(named)
        unchecked = [name for key, (name, _, _) in last.generators.items() if key not in self._walk.generators]
        return next(iter(unchecked), None)

    def _give(self, action: Callable[[Walk], None]) -> None:
        self._history.append(action)
        action(self._walk)

    def _event(self, frame: types.FrameType, event: str, argument: Any) -> None:
        """Python calls this for each call and return, so the common cases come first and do little."""
        if self._muted_by is not None:
            if frame is self._muted_by and event in self._unmuting:
                self._muted_by = None
        elif event == "call":
            if (owner := self._owners.get(id(frame.f_globals))) is not _LIBRARY:
                self._call(frame, owner or self._owner(frame))
        elif event == "c_call":
            if argument in _MUTED_FUNCTIONS:
                self._muted_by, self._unmuting = frame, ("c_return", "c_exception")
            elif argument is os.urandom:
                self._entropy = True

    def _owner(self, frame: types.FrameType) -> str:
        if (owner := self._owners.get(id(frame.f_globals))) is None:
            module = frame.f_globals.get("__name__")
            package = package_of(module)
            if package in REPORTING_PACKAGES:
                return _MUTED
            if package in _THREAD_PACKAGES:
                return _THREADS
            if is_users(module):
                return _USER  # not remembered: the globals of `eval` may be freed, and their id used again
            is_listed = is_standard(package) and package in _MUTED_PACKAGES | _DATA_PACKAGES
            owner = _LIBRARY if not is_listed else _MUTED if package in _MUTED_PACKAGES else _DATA
            self._owners[id(frame.f_globals)] = owner
        return owner

    def _call(self, frame: types.FrameType, owner: str) -> None:
        if owner is _LIBRARY:
            return
        code = frame.f_code
        variables = frame.f_locals
        arguments = {name: variables[name] for name in parameters_of(code) if name in variables}
        first = next(iter(arguments.values()), None)
        if owner is _MUTED or _is_collectors(code) or (arguments and (first is sys.stdout or first is sys.stderr)):
            self._muted_by, self._unmuting = frame, ("return",)
            return
        is_called_by_user = frame.f_back is not None and self._owner(frame.f_back) is _USER
        if owner is _USER:
            self._users_call(frame, arguments)
        elif owner is _THREADS and code is not threading.Event.is_set.__code__:
            self._uses_threads |= code.co_name == "submit" or code is threading.Thread.start.__code__
        elif code is os.getenv.__code__ and is_called_by_user:
            self._give(lambda walk: walk.add_code(code, vars(os)))
        elif id(first) in self._walk.escaped and (code, 0) not in self._seen:
            self._seen.add((code, 0))
            self._give(lambda walk: walk.add_code(code, None))
        for name in uses_of(code).reflected_parameters:
            if id(arguments.get(name)) in self._walk.escaped:
                self._reflect(*self._walk.escaped[id(arguments[name])])
        frame.f_locals  # noqa: B018  Python 3.11 and 3.12 copy this dict back into the cells, so bring it up to date

    def _reflect(self, thing: Any, name: str) -> None:
        self._give(lambda walk: walk.add_root(thing, name, REFLECTED))

    def _users_call(self, frame: types.FrameType, arguments: dict[str, Any]) -> None:
        code, namespace = frame.f_code, frame.f_globals
        # What the user's own code passes, it has read or made. What a library passes may come from anywhere.
        if frame.f_back is None or self._owner(frame.f_back) is not _USER:
            for name, argument in arguments.items():
                self.add_argument(argument, name)
        if (code, id(namespace)) not in self._seen:
            self._seen.add((code, id(namespace)))
            uses = uses_of(code)
            self._nested |= uses.nested
            for use in (*uses.globals.values(), *uses.cells.values(), uses.unknown):
                self._names.update(use.attributes.keys() & {"__next__", "send"})
                self._compares_types |= _names_abstract_container(use)
            self._names.update(uses.globals)
            self._compares_types |= uses.compares_types or not _ABSTRACT_CONTAINERS.isdisjoint(uses.globals)
            self._give(lambda walk: walk.add_code(code, namespace))
        if code not in self._nested and not any(_is_running(f, frame) for f in self._walk.functions[code]):
            self._find_function(frame)

    def _find_function(self, frame: types.FrameType) -> None:
        """Find a function that was reached through a library's objects. A frame knows its code but not its function."""
        code = frame.f_code
        for function in _referrers(code):
            if isinstance(function, types.FunctionType) and _is_running(function, frame):
                self.add_argument(function, code.co_name)
        if not self._walk.functions[code]:  # it is the body of a class, or a string given to `eval`
            self._nested.add(code)


def _names_abstract_container(use: Use) -> bool:
    return any(name in _ABSTRACT_CONTAINERS or _names_abstract_container(x) for name, x in use.attributes.items())


def _is_collectors(code: types.CodeType) -> bool:
    """Whether the garbage collector runs a piece of code, which it may do in the middle of anything."""
    return code.co_name == "__del__" or any(getattr(callback, "__code__", None) is code for callback in gc.callbacks)


def _is_running(function: types.FunctionType, frame: types.FrameType) -> bool:
    """Whether a frame may belong to a function. Closures from one factory share their code."""
    variables = frame.f_locals
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return all(name not in variables or cell.cell_contents is variables[name] for name, cell in cells if _is_set(cell))


def _is_unstarted(iterator: Iterator[Any]) -> bool:
    return isinstance(iterator, types.GeneratorType) and inspect.getgeneratorstate(iterator) == inspect.GEN_CREATED


def _is_set(cell: types.CellType) -> bool:
    try:
        cell.cell_contents  # noqa: B018
    except ValueError:
        return False
    return True


def _referrers(code: types.CodeType) -> list[Any]:
    found = gc.get_referrers(code)
    if gc.get_freeze_count() and not any(isinstance(x, types.FunctionType) for x in found):
        gc.unfreeze()  # the search passes over frozen objects
        found = gc.get_referrers(code)
        gc.freeze()
    return found


def _settled(before: Contents, after: Contents) -> Contents:
    """A container that the function adds to is a log or a cache. Any other change must be seen by its next call."""
    if after.size > before.size and not before.is_exact:
        return after._replace(holds=functools.partial(after.holds, True), is_quick=False)
    return before if before.holds() else before._replace(is_quick=False)


def _was_overwritten(before: Any, after: Any) -> bool:
    """Whether the function replaced data that it may have read, so that its next call would read something else."""
    if before is after or is_traced(before):
        return False
    if isinstance(before, np.ndarray | Array):
        is_like = type(after) is type(before) and not is_traced(after)
        return not (is_like and have_same_bits(np.asarray(before), np.asarray(after)))
    return isinstance(before, (*SCALARS, str)) and not is_same(before, after)
