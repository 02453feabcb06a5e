"""What a PyTorch step can read and change besides its arguments: Python's variables, and the tensors in them.

This extends the walk that `ws.jit` makes. PyTorch's own code is not observed. In its place, every field of a module or
an optimiser counts as read. A location that code assigns to is watched as well, so that a side effect is noticed.
"""

import dataclasses
import io
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from wholestep._array import standins
from wholestep._transforms.reads.objects import fields_of
from wholestep._transforms.reads.observer import Observer
from wholestep._transforms.reads.ownership import package_of
from wholestep._transforms.reads.substitutes import Substitutes
from wholestep._transforms.reads.uses import Use
from wholestep._transforms.reads.walk import ESCAPES, Walk, item_location
from wholestep._transforms.reads.watch import Location, length
from wholestep.torch import _private
from wholestep.torch._recording import Recording, problem_with

_READ_MEMORY = frozenset(["numpy", "tolist", "data_ptr", "apply_", "map_", "_to_dlpack", "_to_dlpack_versioned"])


@dataclasses.dataclass(frozen=True)
class Before:
    """A tensor as it was when the step began."""

    name: str
    tensor: torch.Tensor
    data: torch.Tensor  # it shares the memory that the tensor had
    grad: torch.Tensor | None
    is_leaf: bool
    requires_grad: bool
    hooks: tuple[Any, ...]

    @classmethod
    def of(cls, tensor: torch.Tensor, name: str) -> "Before":
        with _private.without_function_modes(), _private.without_dispatch_modes():
            grad = tensor.grad if tensor.is_leaf else None
            return cls(
                name, tensor, tensor.detach(), grad, tensor.is_leaf, tensor.requires_grad, _private.hooks_of(tensor)
            )

    @property
    def has_moved(self) -> bool:
        """Whether the step gave the tensor other memory or another shape, as `p.data = ...` does."""
        now, was = ((x.data_ptr(), x.shape, x.stride(), x.dtype) for x in (self.tensor, self.data))
        return now != was

    def restore(self) -> None:
        if self.has_moved:
            self.tensor.data = self.data
        if self.tensor.is_leaf:
            self.tensor.requires_grad, self.tensor.grad = self.requires_grad, self.grad


class TorchWalk(Walk):
    includes_writes = True

    def __init__(self, substitutes: Substitutes) -> None:
        super().__init__(substitutes.covers)
        self.tensors: dict[int, Before] = {}
        self._substitutes = substitutes

    def _visit(self, thing: Any, use: Use, name: str, is_guess: bool) -> None:
        if thing is torch or type(thing) is torch.Generator:
            self.generators.setdefault(id(thing), (name, bool, False))  # a step may draw from PyTorch's own
        if not isinstance(thing, torch.Tensor):
            super()._visit(thing, use, name, is_guess)
        elif id(thing) not in self.tensors and not torch.nn.parameter.is_lazy(thing) and not problem_with(thing):
            self.tensors[id(thing)] = before = Before.of(thing, name)
            for held in (*before.hooks, vars(thing) or None):
                self._reach(held, ESCAPES, name)

    def _escape(self, thing: Any, name: str) -> None:
        if id(thing) in self.escaped or isinstance(thing, type | types.ModuleType | types.FunctionType):
            return super()._escape(thing, name)
        if isinstance(thing, torch.optim.Optimizer):
            self._substitutes.place(hyperparameters(thing, name))
        super()._escape(thing, name)
        if not (fields := fields_of(thing)):
            return None
        self.contents.setdefault(id(fields), length(name, fields))
        is_torchs = any(package_of(base.__module__) == "torch" for base in type(thing).__mro__)
        if is_torchs and not isinstance(thing, LRScheduler):
            self._all_fields(thing, name)
        return None

    def _missing(self, thing: Any, attribute: str, name: str) -> None:
        """The number of each object's fields is watched already."""

    def _guess(self, thing: Any, attribute: str, use: Use, name: str) -> None:
        is_asked = isinstance(thing, LRScheduler) and hasattr(thing, attribute)
        (self._attribute if is_asked else super()._guess)(thing, attribute, use, name)

    def _attribute(self, thing: Any, attribute: str, use: Use, name: str) -> None:
        # A scheduler's fields change on every step, so they count as read only if code asks it for something.
        if isinstance(thing, LRScheduler) and attribute not in ("step", "optimizer") and hasattr(thing, attribute):
            self._all_fields(thing, name)
        super()._attribute(thing, attribute, use, name)

    def _all_fields(self, thing: Any, name: str) -> None:
        for field, value in list(fields_of(thing).items()):
            if _private.is_hook_table(field) or field in ("_modules", "_parameters", "_buffers"):
                self._reach(value, ESCAPES, name)
            elif field != "defaults":  # an optimiser's groups have copies of those
                self._item(fields_of(thing), field, ESCAPES, f"{name}.{field}")
        if isinstance(thing, torch.nn.Module):
            self._class_attribute(type(thing), "forward", ESCAPES, type(thing).__name__)


def hyperparameters(optimiser: torch.optim.Optimizer, name: str) -> list[Location]:
    """The locations of the numbers that a scheduler may change."""
    return [
        item_location(group, key, f"{name}.param_groups[{number}][{key!r}]")
        for number, group in enumerate(optimiser.param_groups)
        for key, value in group.items()
        if isinstance(value, float) or key in ("lr", "momentum", "betas")
    ]


@dataclasses.dataclass
class Deferred:
    """A call of a scheduler's `step` inside the function. It is made again, in Python, after each compiled call."""

    scheduler: Any
    arguments: dict[str, Any]
    before: dict[str, Any]  # the scheduler's fields


class TorchObserver(Observer):
    def __init__(self, name: str, recording: Recording, substitutes: Substitutes) -> None:
        self.walk = TorchWalk(substitutes)
        super().__init__(name, substitutes, (), self.walk)
        self._recording = recording
        self.deferred: list[Deferred] = []
        self.late: list[Any] = []  # stand-ins for the numbers as a scheduler has left them
        self.reseeds = False
        self._on_unmuting: Callable[[], None] | None = None
        for table in _private.global_hook_tables():
            self.walk.add_root(table, "PyTorch's global hooks")

    def add_argument(self, thing: Any, name: str) -> None:
        """Whatever PyTorch passes to the user's code, it has made during the step or taken from a module."""
        if isinstance(thing, types.FunctionType):
            self.walk.add_root(thing, name)

    def _event(self, frame: types.FrameType, event: str, argument: Any) -> None:
        if event == "c_call":
            self._c_call(argument)
        elif event == "call" and frame.f_code.co_name in ("step", "emit", "write"):
            self._named_call(frame)
        super()._event(frame, event, argument)
        if (action := self._on_unmuting) and self._muted_by is None:
            self._on_unmuting = None
            action()

    def _c_call(self, function: Any) -> None:
        if self._recording.paused or (self._muted_by is not None):
            return
        name, owner = function.__name__, function.__self__
        if function is print or (name in ("write", "writelines") and isinstance(owner, io.IOBase)):
            self._recording.refuse("prints or writes, which a compiled step would not do")
        elif name in _READ_MEMORY and (isinstance(owner, torch.Tensor) or name.startswith("_")):
            self._recording.refuse(f"reads a tensor's values with {name}(). Return the tensor, and read it outside")
        elif isinstance(owner, torch.Generator) and name in ("manual_seed", "seed"):
            self._recording.refuse("seeds a random number generator")
        elif isinstance(owner, torch.Generator) and name == "set_state":
            self.reseeds = True

    def _named_call(self, frame: types.FrameType) -> None:
        code = frame.f_code
        given = {name: frame.f_locals.get(name) for name in code.co_varnames[: code.co_argcount]}
        first = given.pop(next(iter(given), ""), None)
        if code.co_name == "emit" and self._muted_by is not None:
            self._recording.refuse("logs a message, which a compiled step would not do", may_pass=True)
        elif self._muted_by is None and code.co_name == "write" and any(first is x for x in (sys.stdout, sys.stderr)):
            self._recording.refuse("prints, which a compiled step would not do")
        elif self._muted_by is None and code.co_name == "step" and isinstance(first, LRScheduler):
            self._defer(frame, first, given)

    def _defer(self, frame: types.FrameType, scheduler: Any, arguments: dict[str, Any]) -> None:
        """Let a scheduler step on plain numbers, unrecorded. It is as if it ran last, if nothing uses what it sets."""
        recording, locations = self._recording, hyperparameters(scheduler.optimizer, "optimizer")
        self.deferred.append(Deferred(scheduler, arguments, dict(vars(scheduler))))
        self._substitutes.withdraw(locations)
        recording.paused, standins.current.recorder = True, None
        self._muted_by, self._unmuting = frame, ("return",)

        def resume() -> None:
            recording.paused, standins.current.recorder = False, recording.numbers
            self.late += self._substitutes.place_again(locations)

        self._on_unmuting = resume

    @property
    def used_up(self) -> str | None:
        """The name of an iterator that the step has taken from."""
        return self._volatile(self.walk)

    @property
    def draws(self) -> str | None:
        """The name of a generator other than PyTorch's that the step has drawn from."""
        for name, read, state in self.walk.generators.values():
            if read() != state:
                return name
        return "a generator that has no seed" if self._entropy else None
