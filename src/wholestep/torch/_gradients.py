"""The new `.grad` of each parameter. It takes the old one's memory when no one could tell.

A step that calls `zero_grad` drops its old gradients, and PyTorch would free them before making the new. A program that
wrote to fresh memory would hold both sets at once, and would pay for a new tensor for every parameter.
"""

import functools
import operator
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from wholestep._base import memory
from wholestep._graph.core import Host, Type
from wholestep.torch import _private
from wholestep.torch._recording import Ref
from wholestep.torch._tensors import DTYPES, maker_for

_grad, _address = operator.attrgetter("grad"), torch.Tensor.data_ptr


class _Stored(NamedTuple):
    """The last gradients. It is dropped as soon as any of them is freed, so it keeps no memory alive."""

    hosts: list[Host]
    storages: list[torch.UntypedStorage]
    handles: list[int]
    has_form: Callable[..., bool]
    references: list["weakref.ref[torch.Tensor]"]


class Gradients:
    """Where the gradients of a step's parameters go. Every check is a `map`, since it runs before each call."""

    __slots__ = ("__weakref__", "_makers", "_parameters", "_state", "stored", "types")

    def __init__(self, examples: Sequence[tuple[torch.Tensor, Ref]]) -> None:
        self._parameters = [parameter for parameter, _ in examples]
        forms = [(ref.geometry.without_gaps, ref.dtype) for _, ref in examples]
        self.types = [Type(geometry.memory_shape, DTYPES[dtype]) for geometry, dtype in forms]
        self._makers = [maker_for(*form) for form in forms]
        self.stored: _Stored | None = None
        self._state: Any = None

    def memory(self) -> list[Host]:
        """The last gradients', if they are as they were left and only the parameters refer to them."""
        if (stored := self.stored) is not None and self._state_of(stored) == self._state:
            return stored.hosts
        return [memory.empty(*type_) for type_ in self.types]

    def store(self, hosts: list[Host]) -> None:
        if not hosts or (self.stored is not None and hosts[0] is self.stored.hosts[0]):
            return
        self.stored = None
        for parameter, make, host in zip(self._parameters, self._makers, hosts, strict=True):
            parameter.grad = make(host)
        self.stored = stored = self._remembered(hosts)
        self._state = self._state_of(stored)

    def _remembered(self, hosts: list[Host]) -> _Stored:
        tensors, forget = [*map(_grad, self._parameters)], functools.partial(_forget, weakref.ref(self))
        storages = [tensor.untyped_storage() for tensor in tensors]
        handles, references = [*map(_private.handle_of, storages)], [weakref.ref(x, forget) for x in tensors]
        return _Stored(hosts, storages, handles, _private.form_check(tensors), references)

    def _state_of(self, stored: _Stored) -> Any:
        """Any other reference to a gradient or to its memory, such as a view, raises one of these counts."""
        tensors = [*map(_grad, self._parameters)]
        if not stored.has_form(*tensors) or any(map(vars, tensors)):
            return None
        return [
            *map(id, tensors),
            *map(_address, tensors),
            *map(sys.getrefcount, tensors),
            *map(_private.owners_of_tensor, tensors),
            *map(sys.getrefcount, stored.storages),
            *map(_private.owners_of_storage, stored.handles),
        ]


def _forget(reference: "weakref.ref[Gradients]", tensor: object) -> None:
    if (gradients := reference()) is not None:
        gradients.stored = None
