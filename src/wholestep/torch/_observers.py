"""Following a step's Python code while PyTorch runs it, for its side effects and for all that it reads.

A call whose recording fails is undone and made again. That would repeat a `print` or skip an iterator's item, so the
call before a recording is checked for such lasting effects.
"""

import contextlib
import functools
import json
import logging
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.optim.lr_scheduler import LRScheduler

from wholestep._array import standins
from wholestep._transforms.reads.observer import REPORTING_PACKAGES, Observer
from wholestep._transforms.reads.ownership import package_of
from wholestep._transforms.reads.substitutes import Substitutes
from wholestep._transforms.reads.uses import parameters_of, uses_of
from wholestep._transforms.reads.watch import Contents
from wholestep.torch import _effects, _frames, _hooks, _private
from wholestep.torch._arguments import Arguments
from wholestep.torch._numbers import with_plain_numbers
from wholestep.torch._recall import recall_stand_ins
from wholestep.torch._recording import Recording
from wholestep.torch._schedulers import Deferred, reporting_fields
from wholestep.torch._surroundings import TorchWalk, numbers_of
from wholestep.torch._tensors import Unsupported

_NOTED_NAMES = {"step", "emit", "write", "isEnabledFor", "remove", _private.COMPILED_REGION}
# These write numbers out, and go by their exact types. Each is listed with the parameter that holds its data.
_SERIALISERS = {json.JSONEncoder.iterencode.__code__: "o", torch.save.__code__: "obj"}
_NOTED_NAMES |= {code.co_name for code in (*_effects.FUNCTIONS, *_SERIALISERS)}
_HIGHER_ORDER_CALL = _private.HigherOrderOperator.__call__.__code__  # that of an operation such as `torch.cond`


def checked_call(name: str, function: Callable[..., Any], arguments: Arguments) -> tuple[Any, Unsupported | None]:
    """Run a step as it is, with no stand-ins. Returns its result, and any effect of it that could not be undone."""
    observer = EffectObserver(name, Substitutes(standins.Recorder(), enabled=False))
    observer.add_roots(function, arguments.objects)
    with observer.observing():
        result = _frames.call_user(function, arguments.args, arguments.kwargs)
    return result, observer.lasting_effect()


def is_observed() -> bool:
    """Whether this thread is running a step that is being checked or recorded."""
    return (hook := sys.getprofile()) is not None and isinstance(getattr(hook, "__self__", None), EffectObserver)


class EffectObserver(Observer):
    """It notices what a step does that cannot be undone. Nothing that it does changes how the step runs."""

    def __init__(self, name: str, substitutes: Substitutes) -> None:
        self.walk = TorchWalk(substitutes)
        super().__init__(name, substitutes, (), self.walk)
        self._effects: list[Unsupported] = []
        for table in _private.global_hook_tables():
            self.walk.add_root(table, "PyTorch's global hooks")

    def add_roots(self, function: Callable[..., Any], objects: Sequence[Any]) -> None:
        """`objects` are the arguments that are known by their identity, such as a model."""
        try:
            self.walk.add_root(function, self._name)
            for thing in objects:
                self.walk.add_root(thing, type(thing).__name__)
        except Exception as error:
            self._note_fault(error)

    def add_argument(self, thing: Any, name: str) -> None:
        """Whatever PyTorch passes to the user's code, it has made during the step or taken from a module."""
        if isinstance(thing, types.FunctionType):
            self.walk.add_root(thing, name)

    def lasting_effect(self) -> Unsupported | None:
        """An effect that the step has had and that cannot be undone. One that will come again is preferred."""
        arrays = [x.name for x in self.walk.contents.values() if isinstance(x.subject, np.ndarray) and not x.holds()]
        found = [*self._effects, *map(Unsupported, [*self._unreported_effects(), *map(_effects.changes, arrays)])]
        return min(found, key=lambda effect: effect.may_pass, default=None)

    def _unreported_effects(self) -> Iterator[str]:
        """Those that no event of the profiling hook shows."""
        if self.walk.hidden_effect:
            yield self.walk.hidden_effect
        sources = [name for name, read, state in self.walk.generators.values() if read() != state]
        for source in sources or (["a generator that has no seed"] if self._entropy else []):
            yield f"draws random numbers from {source}. Draw them with torch, or outside the function"
        if iterator := self._volatile(self.walk):
            yield _effects.changes(iterator)

    def _note(self, reason: str, *, may_pass: bool = False) -> None:
        self._effects.append(effect := Unsupported(reason, may_pass=may_pass))
        effect.place = _frames.users_line()[:2]

    def _note_fault(self, error: Exception) -> None:
        """An error of the observer's must not reach the step."""
        self._effects.append(Unsupported(f"could not be followed ({type(error).__name__}: {error})"))

    def _event(self, frame: types.FrameType, event: str, argument: Any) -> None:
        try:
            if event == "c_call":
                if self._muted_by is None:
                    self._c_call(frame, argument)
            elif event == "call":
                if frame.f_code.co_name in _NOTED_NAMES or frame.f_code is _HIGHER_ORDER_CALL:
                    self._named_call(frame)
                elif frame.f_globals.get("__package__") == "wholestep.track":
                    self._note(f"uses wholestep.track, {_effects.LOST}")
                elif self._muted_by is None and (reason := _effects.of_setter(frame)):
                    self._note(reason)
            super()._event(frame, event, argument)
        except Exception as error:
            self._note_fault(error)

    def _call(self, frame: types.FrameType, owner: str) -> None:
        super()._call(frame, owner)
        package = package_of(frame.f_globals.get("__name__"))
        if self._muted_by is frame and package in REPORTING_PACKAGES and frame.f_code.co_name != "__del__":
            self._note(f"reports through {package}, {_effects.LOST}")

    def _c_call(self, frame: types.FrameType, function: Any) -> None:
        if reason := _effects.of_builtin(function, frame):
            self._note(reason)

    def _named_call(self, frame: types.FrameType) -> None:
        code, first = frame.f_code, _first_argument(frame)
        if code is _HIGHER_ORDER_CALL:  # a recording would have to end the call there
            self._note(f"calls {first.name()}, which wholestep cannot translate")
        elif self._muted_by is not None:
            if code.co_name == "emit":
                self._note(f"logs a message, {_effects.LOST}", may_pass=True)
        elif code.co_name == "write" and any(first is x for x in (sys.stdout, sys.stderr)):
            self._note(f"prints, {_effects.LOST}")
        elif code.co_name == "step" and isinstance(first, LRScheduler):
            self._scheduler_steps(frame, first)
        elif code.co_name == _private.COMPILED_REGION:  # its kernels are no effect, and a recording goes without them
            self._muted_by, self._unmuting = frame, ("return",)
        elif reason := _effects.FUNCTIONS.get(code):
            self._note(reason)

    def _scheduler_steps(self, frame: types.FrameType, scheduler: Any) -> None:
        """A compiled step calls it again, so nothing that it does is lost."""
        self._muted_by, self._unmuting = frame, ("return",)


class TorchObserver(EffectObserver):
    """The observer of a call that is being recorded."""

    def __init__(self, name: str, recording: Recording, substitutes: Substitutes) -> None:
        super().__init__(name, substitutes)
        self._recording = recording
        self.deferred: list[Deferred] = []
        self.reseeds = False
        self._first_handle = _hooks.next_handle()
        self._on_unmuting: Callable[[], None] | None = None
        recording.has_other_problem = lambda: bool(self._effects) or any(self._unreported_effects())
        recall_once = functools.cache(functools.partial(recall_stand_ins, recording.numbers))
        recording.on_lasting_change = recall_once
        self._first_effect_by: Any = None  # the function of C, while it is running

    @contextlib.contextmanager
    def observing(self) -> Iterator[None]:
        with reporting_fields(self._recording, self.deferred, self._add_scheduler_field), super().observing():
            yield

    def _add_scheduler_field(self, fields: dict[str, Any], field: str) -> None:
        with self._recording.pausing():
            self.walk.add_scheduler_field(fields, field)

    def _note(self, reason: str, *, may_pass: bool = False) -> None:
        super()._note(reason, may_pass=may_pass)
        self._recording.on_lasting_change()

    def _event(self, frame: types.FrameType, event: str, argument: Any) -> None:
        if event in ("c_return", "c_exception") and argument == self._first_effect_by:
            self._first_effect_by = None
            if event == "c_exception":  # it was given stand-ins before they could be recalled, and may refuse them
                self._recording.problems.append(self._effects.pop(0))
        super()._event(frame, event, argument)
        if (action := self._on_unmuting) and self._muted_by is None:
            self._on_unmuting = None
            action()

    def _call(self, frame: types.FrameType, owner: str) -> None:
        super()._call(frame, owner)
        if _frames.is_users(frame) and uses_of(frame.f_code).compares_types:  # `type` would expose a stand-in
            variables = frame.f_locals
            for name in parameters_of(frame.f_code):
                if standins.is_stand_in(variables.get(name)):
                    variables[name] = standins.plain(variables[name])

    def _c_call(self, frame: types.FrameType, function: Any) -> None:
        if self._recording.paused:
            return
        had_effects = bool(self._effects)
        super()._c_call(frame, function)
        if self._effects and not had_effects:
            self._first_effect_by = function
        if reason := _effects.of_reader(function, frame):
            self._recording.refuse(reason)
            if _effects.exposes_memory(function):
                self._recording.note_lasting_change()
        elif function.__name__ == "set_state" and type(function.__self__) is torch.Generator:
            self.reseeds = True

    def _named_call(self, frame: types.FrameType) -> None:
        name, first = frame.f_code.co_name, _first_argument(frame)
        if name == "isEnabledFor" and isinstance(first, logging.Logger):
            is_enabled = functools.partial(first.isEnabledFor, frame.f_locals["level"])
            if not is_enabled():  # a message that is dropped today may be wanted later
                check = Contents(f"the level of the logger {first.name}", lambda: not is_enabled())
                self._recording.checks.append(check)
        elif name == "remove" and _hooks.is_handle_from_before(first, self._first_handle):
            self._recording.refuse(f"removes a hook, {_effects.LOST}", may_pass=True)
        elif name != _private.COMPILED_REGION and frame.f_code is not _HIGHER_ORDER_CALL:
            super()._named_call(frame)
        if parameter := _SERIALISERS.get(frame.f_code):  # it comes last, since reading `f_locals` again would undo it
            frame.f_locals[parameter] = with_plain_numbers(frame.f_locals[parameter])

    def _scheduler_steps(self, frame: types.FrameType, scheduler: Any) -> None:
        """Let a scheduler step on plain numbers, unrecorded. It is as if it ran last, if nothing uses what it sets."""
        super()._scheduler_steps(frame, scheduler)
        code, recording, groups = frame.f_code, self._recording, enumerate(scheduler.optimizer.param_groups)
        arguments = {name: frame.f_locals.get(name) for name in code.co_varnames[1 : code.co_argcount]}
        locations = [x for at, group in groups for x in numbers_of(group, f"optimizer.param_groups[{at}]")]
        self.deferred.append(deferred := Deferred(scheduler, arguments))
        self._substitutes.withdraw(locations)
        recording.paused, standins.current.recorder = True, None

        def resume() -> None:
            recording.paused, standins.current.recorder = False, recording.numbers
            deferred.late = [number._step for number in self._substitutes.place_again(locations)]

        self._on_unmuting = resume


# Python calls the hook inside any part of the step that is under `torch.compile`, as `torch.cond` is.
_private.hide_from_dynamo(EffectObserver._event)


def _first_argument(frame: types.FrameType) -> Any:
    return frame.f_locals.get(frame.f_code.co_varnames[0]) if frame.f_code.co_argcount else None
