"""The arguments of a step, as a signature, a list of tensors and a list of numbers."""

import dataclasses
import enum
import operator
import types
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch

from wholestep.torch import _private
from wholestep.torch._hooks import on_accumulator
from wholestep.torch._tensors import Unsupported

_FORM = operator.attrgetter("shape", "dtype", "is_cpu", "is_leaf", "requires_grad")
_SETTINGS = (bool, int, float, str, bytes, type(None), enum.Enum, torch.dtype, torch.device, np.generic)


@dataclasses.dataclass(frozen=True, eq=False)
class _Identity:
    """An argument such as a model, which a signature knows by identity. What it holds is watched like a global."""

    thing: Any

    def __hash__(self) -> int:
        return id(self.thing)

    def __eq__(self, other: object) -> bool:
        return type(other) is _Identity and other.thing is self.thing


class Arguments:
    __slots__ = ("_positions", "args", "kwargs", "numbers", "objects", "others", "signature", "tensors")

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Raises `Unsupported`."""
        self.args, self.kwargs = args, kwargs
        self.tensors: list[torch.Tensor] = []
        self.numbers: list[Any] = []  # those that are arguments themselves. One inside a container is structure
        self.objects: list[Any] = []
        self.others: list[Any] = []  # all that the signature knows by its value or its identity
        self._positions: dict[int, int] = {}  # in `tensors`, by id
        parts: list[Any] = [modes(), *kwargs]
        for x in (*args, *kwargs.values()) if kwargs else args:
            if type(x) is torch.Tensor:
                parts.append(self._tensor_form(x))
            elif is_number(x):
                self.numbers.append(x)
                parts.append(type(x))
            else:
                parts.append(self._form(x))
        if _private.autocast_is_on():
            parts.append(autocast_state())
        if torch.is_inference_mode_enabled():
            parts.append("inference")
        self.signature = tuple(parts)

    @classmethod
    def of_tensors(cls, tensors: tuple[Any, ...]) -> "Arguments":
        """For a call that has passed a `quick_test`, so that its signature is known."""
        self = object.__new__(cls)
        self.args, self.tensors, self.kwargs, self.numbers = tensors, [*tensors], {}, []
        return self

    def quick_test(self) -> Callable[[tuple[Any, ...]], bool] | None:
        """A test that other positional arguments have this signature. There is one if these are all plain tensors."""
        count, expected = len(self.args), modes()
        is_plain = (
            all(type(x) is torch.Tensor and not (x.requires_grad or vars(x)) for x in self.args) and not self.kwargs
        )
        # It is the check of a tensor's form that notices autocast and inference mode, so there must be a tensor.
        if not is_plain or not count or len(self.tensors) != count or _private.autocast_is_on():
            return None
        has_forms = _private.form_check(self.tensors)
        return lambda args: (
            len(args) == count == len({*map(id, args)})
            and has_forms(*args)
            and not any(map(vars, args))
            and modes() == expected
        )

    def _tensor_form(self, x: torch.Tensor) -> Any:
        count = len(self.tensors)
        if (position := self._positions.setdefault(id(x), count)) < count:
            return position
        if x.is_nested:
            raise Unsupported("is given a nested tensor")
        if x.layout is not torch.strided:  # such as a graph's adjacency matrix, which is the same on every call
            del self._positions[id(x)]
            return self._object(x)
        self.tensors.append(x)
        try:
            form = (self._form(vars(x)), *_FORM(x)) if vars(x) else _FORM(x)
        except RuntimeError:
            raise Unsupported("is given a view that was made under no_grad and whose base has changed since") from None
        if form[-1] and form[-2]:  # it is a leaf that requires a gradient
            return form, x.stride(), x.grad is None, *map(_Identity, (*_private.hooks_of(x), *on_accumulator(x)))
        return form, x.stride()

    def _form(self, x: Any) -> Any:
        if type(x) is torch.Tensor:
            return self._tensor_form(x)
        if isinstance(x, _SETTINGS):
            self.others.append(x)
            return type(x), repr(x)
        if isinstance(x, tuple | list):
            return type(x), *map(self._form, x), self._attributes_form(x)
        if isinstance(x, Mapping) and not isinstance(x, torch.nn.Module):
            return type(x), *x, *map(self._form, x.values()), self._attributes_form(x)
        if isinstance(x, types.SimpleNamespace) or (dataclasses.is_dataclass(x) and _holds_only_data(x)):
            return type(x), self._form(fields_of_batch(x))
        if isinstance(x, np.ndarray):
            raise Unsupported("is given a NumPy array. Convert that with torch.from_numpy before the call")
        return self._object(x)

    def _attributes_form(self, x: Any) -> Any:
        """A container of the user's class may have attributes too. Its private objects are taken to be bookkeeping."""
        if not (fields := getattr(x, "__dict__", None)) or fields is x:
            return None
        return self._form({name: v for name, v in fields.items() if name[0] != "_" or isinstance(v, torch.Tensor)})

    def _object(self, x: Any) -> _Identity:
        self.objects.append(x)
        self.others.append(x)
        return _Identity(x)


def modes() -> tuple[Any, ...]:
    """The settings of PyTorch's that change what any step does."""
    return torch.is_grad_enabled(), torch.get_default_dtype(), torch.is_anomaly_enabled(), _private.function_modes()


def autocast_state() -> tuple[bool, torch.dtype]:
    return torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")


def containers_in(thing: Any) -> list[Any]:
    """The lists and mappings of an argument that a step could change, with the fields of its batches and tensors."""
    is_batch = isinstance(thing, types.SimpleNamespace) or (dataclasses.is_dataclass(thing) and _holds_only_data(thing))
    if is_batch or type(thing) is torch.Tensor:
        thing = getattr(thing, "__dict__", None) or (fields_of_batch(thing) if is_batch else vars(thing))
    if not isinstance(thing, tuple | list | Mapping) or isinstance(thing, torch.nn.Module):
        return []
    inner = [x for item in (thing.values() if isinstance(thing, Mapping) else thing) for x in containers_in(item)]
    return [thing, *inner] if isinstance(thing, list | MutableMapping) else inner


def is_number(x: Any) -> bool:
    return type(x) is float or type(x) is int or type(x) is np.float64


def fields_of_batch(x: Any) -> dict[str, Any]:
    """Those of a namespace or a dataclass, with any that its `__post_init__` has added."""
    names = [field.name for field in dataclasses.fields(x)] if dataclasses.is_dataclass(x) else []
    return {name: getattr(x, name) for name in names} | getattr(x, "__dict__", {})


def _holds_only_data(x: Any) -> bool:
    """Whether a dataclass is a batch, which is new on each call, and not something like a trainer."""
    kinds = (torch.Tensor, tuple, list, Mapping, *_SETTINGS)
    values = [] if isinstance(x, type | torch.nn.Module) else list(fields_of_batch(x).values())
    return bool(values) and all(isinstance(v, kinds) or dataclasses.is_dataclass(v) for v in values)
