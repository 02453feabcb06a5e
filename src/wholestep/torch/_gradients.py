"""The new `.grad` of each parameter. It takes the old one's memory when no one could tell.

A step that calls `zero_grad` drops its old gradients, and PyTorch would free them before making the new. A program that
wrote to fresh memory would hold both sets at once, and would pay for a new tensor for every parameter.
"""

import functools
import operator
import sys
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from wholestep._base import memory
from wholestep._graph.core import Host, Type
from wholestep.torch import _private
from wholestep.torch._recording import Ref
from wholestep.torch._tensors import DTYPES, maker_for

_FORM = operator.attrgetter("shape", "dtype", "requires_grad")


class Gradient:
    """Where one parameter's gradient goes."""

    __slots__ = ("__weakref__", "_make", "_state", "_tensor", "host", "parameter", "type")

    def __init__(self, parameter: torch.Tensor, example: Ref) -> None:
        geometry = example.geometry.without_gaps
        self.parameter, self.type = parameter, Type(geometry.memory_shape, DTYPES[example.dtype])
        self._make = maker_for(geometry, example.dtype)
        self.host: Host | None = None  # the memory of the last gradient, for as long as that tensor lives
        self._tensor: weakref.ref[torch.Tensor] | None = None
        self._state: Any = None

    def memory(self) -> Host:
        """The last gradient's, if that is as it was left and only the parameter refers to it."""
        if (host := self.host) is not None and _state_of_gradient(self.parameter) == self._state:
            return host
        return memory.empty(*self.type)

    def store(self, host: Host) -> None:
        self.parameter.grad = self._make(host)
        self._tensor = weakref.ref(self.parameter.grad, functools.partial(_forget, weakref.ref(self)))
        self.host, self._state = host, _state_of_gradient(self.parameter)


def store_all(gradients: Sequence[Gradient], hosts: Sequence[Host]) -> None:
    for gradient, host in zip(gradients, hosts, strict=True):
        if host is not gradient.host:
            gradient.store(host)


def _state_of_gradient(parameter: torch.Tensor) -> Any:
    """Any other reference to the gradient or to its memory, such as a view, raises one of these counts."""
    if (tensor := parameter.grad) is None:
        return None
    storage = tensor.untyped_storage()
    counts = sys.getrefcount(tensor), sys.getrefcount(storage), _private.owners_of(tensor, storage)
    return id(tensor), counts, tensor.data_ptr(), tensor.stride(), _FORM(tensor), len(vars(tensor))


def _forget(reference: "weakref.ref[Gradient]", tensor: object) -> None:
    if (gradient := reference()) is not None:
        gradient.host = None
