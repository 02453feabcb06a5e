"""What a PyTorch step can read and change besides its arguments: Python's variables, and the tensors in them.

This extends the walk that `ws.jit` makes. PyTorch's own code is not observed. In its place, every field of a module or
an optimiser counts as read. A location that code assigns to is watched as well, so that a side effect is noticed.
"""

import dataclasses
import functools
import operator
import types
from collections.abc import Hashable, MutableMapping
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from wholestep._array import standins
from wholestep._transforms.reads.objects import fields_of, is_users_class
from wholestep._transforms.reads.ownership import package_of
from wholestep._transforms.reads.substitutes import Substitutes, can_vary
from wholestep._transforms.reads.uses import Use
from wholestep._transforms.reads.walk import ESCAPES, Walk, item_location
from wholestep._transforms.reads.watch import MISSING, Location, current_value, is_same, keys, length
from wholestep.torch import _effects, _private
from wholestep.torch._recording import problem_with

_FORWARD_OF_CLASS = operator.attrgetter("__class__.forward")


@dataclasses.dataclass(frozen=True)
class Before:
    """A tensor as it was when the step began."""

    name: str
    tensor: torch.Tensor
    data: torch.Tensor  # it shares the memory that the tensor had
    grad: torch.Tensor | None
    node: Any  # its `grad_fn`
    requires_grad: bool
    hooks: tuple[Any, ...]

    @classmethod
    def of(cls, tensor: torch.Tensor, name: str) -> "Before":
        with _private.without_function_modes(), _private.without_dispatch_modes():
            grad = tensor.grad if tensor.is_leaf else None
            return cls(
                name, tensor, tensor.detach(), grad, tensor.grad_fn, tensor.requires_grad, _private.hooks_of(tensor)
            )

    @property
    def may_have_gradient(self) -> bool:
        """A step may thaw a frozen parameter, or its caller may give that a gradient."""
        has_had = self.requires_grad or self.grad is not None or isinstance(self.tensor, torch.nn.Parameter)
        return self.node is None and (has_had or self.tensor.grad is not None)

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
        super().__init__(substitutes.offer_twin)
        self.tensors: dict[int, Before] = {}
        self.hidden_effect: str | None = None  # of a function whose calls Python would not report
        self._substitutes = substitutes
        self._groups: set[int] = set()
        self._hidden: set[Hashable] = set()  # the keys of schedulers' fields, which `_schedulers` deals with
        self._items: list[tuple[Any, tuple[Any, ...]]] = []  # of the containers that it has reached
        self._copies: list[tuple[dict[str, Any], dict[str, Any], str]] = []  # the fields of the objects that escaped
        self._settings: list[tuple[Location, Any]] = []  # the optimisers' numbers, each with its stand-in

    def take_settings(self) -> list[tuple[Location, Any]]:
        """The optimisers' numbers that the step has set, with their new values. Their stand-ins are put back."""
        taken = []
        for place, stand_in in self._settings:
            if (value := current_value(place)) is not stand_in and place.write and can_vary(standins.scrubbed(value)):
                taken.append((place, value))
                place.write(stand_in)
        return taken

    def add_changed_fields(self) -> None:
        """Take in each field that the step has set in a way that its bytecode does not show."""
        for fields, copy, name in self._copies:
            for field, old in copy.items():
                if fields.get(field, MISSING) is not old:
                    place = item_location(fields, field, f"{name}.{field}")
                    self.values.setdefault(place.key, (place, standins.peek(old)))

    def restore_containers(self) -> None:
        """Give each list, dict, set and deque the items that it had when the walk reached it."""
        for container, items in self._items:
            if not is_same(items_of(container), items):
                refill(container, items)

    def _container(self, thing: Any, name: str) -> None:
        if not isinstance(thing, tuple | frozenset):
            self._items.append((thing, items_of(thing)))
        super()._container(thing, name)

    def _add_group(self, group: dict[str, Any], name: str) -> None:
        """Whatever the route to an optimiser's group, the walk gets there before any code has read it."""
        self._groups.add(id(group))
        self._substitutes.place(places := numbers_of(group, name))
        self._settings += [(place, current_value(place)) for place in places if self._substitutes.covers(place, None)]

    def _visit(self, thing: Any, use: Use, name: str, is_guess: bool) -> None:
        if is_guess:  # it has been visited before
            return super()._visit(thing, use, name, is_guess)
        if (
            type(thing) is dict
            and "lr" in thing
            and type(thing.get("params")) is list
            and id(thing) not in self._groups
        ):
            self._add_group(thing, name)
        self.hidden_effect = self.hidden_effect or _effects.of_wrapper(thing)
        if isinstance(thing, LRScheduler):
            fields = fields_of(thing)
            self._hidden.update((id(fields), field) for field in fields if field != "optimizer")
        if thing is torch or type(thing) is torch.Generator:
            self.generators.setdefault(id(thing), (name, bool, False))  # a step may draw from PyTorch's own
        if not isinstance(thing, torch.Tensor):
            super()._visit(thing, use, name, is_guess)
        elif id(thing) not in self.tensors and not torch.nn.parameter.is_lazy(thing) and not problem_with(thing):
            self.tensors[id(thing)] = before = Before.of(thing, name)
            for held in (*before.hooks, vars(thing)):
                self._reach(held, ESCAPES, name)
        return None

    def _escape(self, thing: Any, name: str) -> None:
        if id(thing) in self.escaped or isinstance(thing, type | types.ModuleType | types.FunctionType):
            return super()._escape(thing, name)
        super()._escape(thing, name)
        if not (fields := fields_of(thing)):
            return None
        is_torchs = any(package_of(base.__module__) == "torch" for base in type(thing).__mro__)
        # Each field of PyTorch's objects has a location, which would show that another had taken its place.
        self.contents.setdefault(id(fields), (length if is_torchs else keys)(name, fields))
        if is_torchs:
            self._all_fields(thing, name)
        else:
            self._copies.append((fields, dict(fields), name))
        return None

    def _missing(self, thing: Any, attribute: str, name: str) -> None:
        """Each object's set of fields is watched already."""

    def _read(self, location: Location, use: Use) -> None:
        if location.key not in self._hidden:
            super()._read(location, use)

    def add_scheduler_field(self, fields: dict[str, Any], field: str) -> None:
        super()._read(item_location(fields, field, f"scheduler.{field}"), ESCAPES)
        self._finish()

    def _all_fields(self, thing: Any, name: str) -> None:
        for field, value in list(fields_of(thing).items()):
            if _private.is_hook_table(field) or _private.is_member_table(field):
                self._reach(value, ESCAPES, name)
            elif field != "defaults":  # an optimiser's groups have copies of those
                self._item(fields_of(thing), field, ESCAPES, f"{name}.{field}")
        for field in _private.scripted_fields(thing):
            read = functools.partial(getattr, thing, field)
            self._read(Location((id(thing), "scripted", field), f"{name}.{field}", read), ESCAPES)
        if isinstance(thing, torch.nn.Module):
            self._class_attribute(type(thing), "forward", ESCAPES, type(thing).__name__)
            # People patch PyTorch's own layers too. A scripted module's class has no `forward`.
            if not is_users_class(type(thing)) and hasattr(type(thing), "forward"):
                read = functools.partial(_FORWARD_OF_CLASS, thing)
                self._read(Location((id(thing), "forward of class"), f"the class of {name}", read), ESCAPES)


def items_of(container: Any) -> tuple[Any, ...]:
    return tuple(container.items() if isinstance(container, MutableMapping) else container)


def refill(container: Any, items: tuple[Any, ...]) -> None:
    """Give a container the contents that `items_of` found in it."""
    container.clear()
    if isinstance(container, MutableMapping):
        for key, value in items:
            container[key] = value
    else:
        container.update(items) if isinstance(container, set) else container.extend(items)


def numbers_of(group: dict[str, Any], name: str) -> list[Location]:
    """The locations in an optimiser's group that a scheduler may change."""
    keys = [key for key, value in group.items() if isinstance(value, float) or key in ("lr", "momentum", "betas")]
    return [item_location(group, key, f"{name}[{key!r}]") for key in keys]
