"""What a compiled step must make and assign, so that PyTorch's objects end as the recorded call left them."""

import collections
import copy
import dataclasses
import enum
import functools
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import torch

from wholestep._array.standins import StandIn, peek
from wholestep._transforms.reads.watch import MISSING, Location
from wholestep.torch import _private
from wholestep.torch._arguments import fields_of_batch
from wholestep.torch._capture import Capture
from wholestep.torch._inputs import Finder, Holder, Inputs
from wholestep.torch._numbers import without_stand_ins
from wholestep.torch._recording import Ref, problem_with
from wholestep.torch._step import Call, Effect, Fetch
from wholestep.torch._tensors import Geometry, Unsupported, maker_for

SCHEDULER_IS_EARLY = "uses an optimiser's settings after its scheduler has stepped. Step the scheduler last"
_SETTINGS = (bool, str, type(None), enum.Enum)
_CONSTANTS = (*_SETTINGS, int, float, bytes, np.generic, torch.dtype, torch.device, torch.Size)


class Outputs:
    def __init__(self, captured: Capture, inputs: Inputs, shared: Collection[int] = ()) -> None:
        """The tensors that lie in a `shared` storage are made as views of one output."""
        self._captured, self._inputs = captured, inputs
        self._bases: dict[int, Fetch | None] = dict.fromkeys(shared)
        self._made: dict[int, list[torch.Tensor]] = collections.defaultdict(list)  # by their storages
        self.sources: list[Ref | StandIn] = []  # of the program's outputs
        self.gradients: list[tuple[torch.Tensor, Ref]] = []  # the first of those, each with its parameter
        self.makers: list[Callable[[Any], Any]] = []  # from each of the others to a tensor or a number
        self.needs_graph: dict[int, torch.Tensor] = {}  # those that had a `grad_fn`, by position
        self.effects: list[Effect] = []
        # How a later call finds each tensor, by its id. The tensor is kept so that the id stays its own.
        self._known: dict[int, tuple[Fetch, torch.Tensor]] = {
            id(before.tensor): (_constant(before.tensor), before.tensor) for before in inputs.fixed
        }
        self._fixed = set(self._known)
        self._settled: set[int] = set()  # the steps of the recorder that read a scheduler's numbers at the right time
        self._given = {captured.recording.position_of(before.data): before for before in captured.given}
        for holder in inputs.holders:
            self._add_changes(holder)
        for place, old, new in captured.assignments:
            self._add_assignment(place, old, new)
        for place, value in captured.settings:
            self.effects.append((_writer(place), self._fetch(value)))
        for deferred in captured.observer.deferred:
            self.effects.append((functools.partial(_step, deferred.scheduler), self._fetch(deferred.arguments)))
        # The result is made after the effects, so it may read what each optimiser's last scheduler has set.
        self._settled.update(*{id(d.scheduler.optimizer): d.late for d in captured.observer.deferred}.values())
        self.result = self._fetch(captured.result)

    @property
    def shared(self) -> list[int]:
        """The new storages in which one of the tensors that it makes may overlap another."""
        storages = self._captured.recording.storages
        return [
            at
            for at, group in self._made.items()
            if len(group) > 1 and storages[at].outside is None and (dense := storages[at].dense) is not None
            if all(x.dtype == dense.dtype and not (x.is_leaf and x.requires_grad) for x in group)
            if not any(x.retains_grad for x in group)
        ]

    def _add_changes(self, holder: Holder) -> None:
        before, tensor = holder.before, holder.before.tensor
        if any(map(operator.is_not, before.hooks, _private.hooks_of(tensor))):
            raise Unsupported(f"adds a hook to {before.name}, which a compiled step would not do", may_pass=True)
        changes: dict[str, Any] = {"data": tensor.detach()} if before.has_moved else {}
        if tensor.requires_grad != before.requires_grad:
            changes["requires_grad"] = tensor.requires_grad
        if tensor.grad_fn is not before.node:
            raise Unsupported(f"changes the autograd graph of {before.name}, by an operation in place")
        if tensor.is_leaf and tensor.grad is not before.grad:
            changes["grad"] = tensor.grad
        if list(changes) == ["grad"] and id(tensor) in self._fixed and self._is_new(gradient := changes["grad"]):
            self.sources.insert(len(self.gradients), ref := self._captured.recording.ref(gradient))
            self.gradients.append((tensor, ref))
            self._known[id(gradient)] = (lambda call: tensor.grad), gradient
            self._bases[ref.storage] = self._known[id(gradient)][0]
            return
        for attribute, value in changes.items():
            self.effects.append((_setter(holder.find, attribute), self._fetch(value)))

    def _is_new(self, tensor: torch.Tensor | None) -> bool:
        """Whether it is a plain tensor that the step has made, in a storage that has no other place so far."""
        if tensor is None or id(tensor) in self._known or tensor.requires_grad or problem_with(tensor):
            return False
        recording = self._captured.recording
        at, geometry, _ = recording.ref(tensor)
        entry = recording.storages[at]
        fills_storage = geometry.is_dense and tensor.nbytes == entry.nbytes
        return fills_storage and entry.outside is None and at not in self._bases and at not in self._made

    def _add_assignment(self, place: Location, old: Any, new: Any) -> None:
        """A step applies only while a location has its old value, so assigning the recorded setting is right."""
        is_setting = isinstance(new, _SETTINGS) and (old is MISSING or isinstance(old, _SETTINGS))
        is_data = isinstance(new, torch.Tensor) or place in self._inputs.replaced
        if place.write is None or not (is_setting or is_data):
            is_cache = isinstance(old, list) and "._" in place.name  # as a recurrent layer's list of its weights
            reason = f"changes {place.name}, which a compiled step would not do"
            raise Unsupported(reason, may_pass=old is None or old is MISSING or is_cache)
        self.effects.append((_writer(place), self._fetch(new)))

    def _fetch(self, thing: Any) -> Fetch:
        """A function that gives what takes the place of `thing` in a later call."""
        if type(thing) is StandIn:
            return self._number(thing._step)
        if isinstance(thing, torch.Tensor):
            if id(thing) not in self._known:
                self._known[id(thing)] = self._tensor(thing), thing
            return self._known[id(thing)][0]
        if isinstance(thing, _CONSTANTS) or id(thing) in self._captured.observer.walk.escaped:
            return _constant(thing)
        children, make = split(thing)
        parts = [self._fetch(child) for child in children]
        return lambda call: make([part(call) for part in parts])

    def _number(self, step: int) -> Fetch:
        """Python does the arithmetic on a number that the program only hands out, so that it is Python's exactly."""
        numbers, is_late = self._captured.recording.numbers, step in self._captured.late
        function, operands = numbers.steps[step]
        if step in numbers.constants:
            return _constant(numbers.results[step])
        if is_late and not operands and step not in self._settled:
            raise Unsupported(SCHEDULER_IS_EARLY)
        if is_late or (operands and step in numbers.from_tensors):
            parts = list(map(self._number, operands))
            return lambda call: function(*[part(call) for part in parts])
        kind = type(numbers.results[step])
        return self._output(StandIn(numbers, step, numbers.results[step]), kind)

    def _tensor(self, tensor: torch.Tensor) -> Fetch:
        if id(tensor) in self._inputs.movable_of:
            return self._movable(tensor)
        if problem := problem_with(tensor):
            raise Unsupported(f"returns {problem}")
        if type(tensor) is not torch.Tensor or vars(tensor):
            raise Unsupported("returns or keeps a new tensor that has a class or attributes of its own", may_pass=True)
        ref = self._captured.recording.ref(tensor)
        if self._inputs.is_fixed(ref.storage) and not tensor.requires_grad:
            view = tensor.detach()
            return lambda call: view.detach()
        given = self._given.get(ref.storage)
        if given and given.data.dtype == ref.dtype and not (tensor.requires_grad or given.has_moved):
            geometry = Geometry(tuple(tensor.shape), tensor.stride(), ref.geometry.offset)
            return functools.partial(_view, self._movable(given.tensor), given.data.stride(), geometry)
        if self._captured.recording.storages[ref.storage].constant is not None and _is_borrowed(tensor):
            raise Unsupported("returns or keeps a tensor that shares a NumPy array's memory. Clone it")
        if ref.storage in self._bases:
            return self._part(ref, tensor.stride())
        self._made[ref.storage].append(tensor)
        if tensor.grad_fn is not None:
            self.needs_graph[len(self.makers)] = tensor
        fetch = self._output(ref, maker_for(ref.geometry.without_gaps, ref.dtype))
        if tensor.is_leaf and tensor.requires_grad:  # such as an adversarial example
            if not self._captured.recording.accumulated or self._inputs.is_fixed(ref.storage) or given:
                raise Unsupported("returns or keeps a new tensor that requires a gradient. Detach it")
            self.effects.append((lambda arguments, made: made.requires_grad_(), fetch))
        if (tensor.is_leaf or tensor.retains_grad) and tensor.grad is not None:
            gradient = self._fetch(tensor.grad)
            self.effects.append((_store_gradient, lambda call: (fetch(call), gradient(call))))
        return fetch

    def _part(self, ref: Ref, strides: tuple[int, ...]) -> Fetch:
        whole = self._captured.recording.storages[ref.storage].dense
        assert whole is not None
        if whole.dtype != ref.dtype:
            raise Unsupported(f"returns or keeps a gradient's memory as {ref.dtype}")
        base = self._bases[ref.storage] or self._output(whole, maker_for(whole.geometry, whole.dtype))
        self._bases[ref.storage] = base
        return lambda call: base(call).as_strided(ref.geometry.shape, strides, ref.geometry.offset)

    def _movable(self, tensor: torch.Tensor) -> Fetch:
        position = self._inputs.movable_of[id(tensor)]
        self._inputs.movables[position] = self._inputs.movables[position]._replace(is_passed_on=True)
        return lambda call: call.movables[position]

    def _output(self, source: Ref | StandIn, make: Callable[[Any], Any]) -> Fetch:
        position = len(self.makers)
        self.sources.append(source)
        self.makers.append(make)
        return lambda call: call.made[position]


def split(thing: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """The children of a result, and a function that makes another like it."""
    if found := _private.split_container(thing):
        return found
    if not dataclasses.is_dataclass(thing):
        raise Unsupported(f"returns a {type(thing).__name__}. Return tensors and numbers, in tuples, lists or dicts")
    names = list(fields_of_batch(thing))

    def make(values: list[Any]) -> Any:
        made = copy.copy(thing)
        for name, value in zip(names, values, strict=True):
            object.__setattr__(made, name, value)
        return made

    return [getattr(thing, name) for name in names], make


def plain_result(captured: Capture) -> Any:
    """The result of a finished recording. Numbers replace its stand-ins, and a view of an argument's copy is moved."""
    originals = {
        before.data.untyped_storage(): before.tensor
        for before in captured.given
        if Geometry.of(before.tensor)[:2] == Geometry.of(before.data)[:2]
    }

    def plain(thing: Any) -> Any:
        is_plain = isinstance(thing, torch.Tensor) and not (problem_with(thing) or thing.requires_grad)
        if is_plain and (base := originals.get(thing.untyped_storage())) is not None and base.dtype == thing.dtype:
            offset = base.storage_offset() + thing.storage_offset()
            thing.data = base.detach().as_strided(thing.shape, thing.stride(), offset)
        if type(thing) is StandIn or isinstance(thing, (torch.Tensor, *_CONSTANTS)):
            return peek(thing)
        try:
            children, make = split(thing)
        except Unsupported:
            return without_stand_ins(thing)
        parts = list(map(plain, children))
        return thing if all(map(operator.is_, parts, children)) else make(parts)

    plain([new for _, _, new in captured.assignments if isinstance(new, torch.Tensor | tuple)])
    return plain(captured.result)


def _is_borrowed(tensor: torch.Tensor) -> bool:
    return not tensor.untyped_storage().resizable()


def _constant(thing: Any) -> Fetch:
    return lambda call: thing


def _view(find: Fetch, layout: tuple[int, ...], view: Geometry, call: Call) -> torch.Tensor:
    """A view of an argument. One with gaps was recorded as a copy without them, whose strides are `layout`."""
    base: torch.Tensor = find(call).detach()
    base = base if base.stride() == layout else base.contiguous()
    return base.as_strided(view.shape, view.strides, base.storage_offset() + view.offset)


def _setter(find: Finder, attribute: str) -> Callable[[Sequence[torch.Tensor], Any], None]:
    return lambda arguments, value: setattr(find(arguments), attribute, value)


def _writer(place: Location) -> Callable[[Sequence[torch.Tensor], Any], None]:
    write = place.write
    assert write is not None
    return lambda arguments, value: write(value)


def _store_gradient(arguments: Sequence[torch.Tensor], pair: tuple[torch.Tensor, torch.Tensor]) -> None:
    pair[0].grad = pair[1]


def _step(scheduler: Any, tensors: Sequence[torch.Tensor], arguments: dict[str, Any]) -> None:
    scheduler.step(**arguments)
