"""Intercepting PyTorch's functions, above autograd, for what its dispatcher would take apart or would not show."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode, redispatch_function

from wholestep._array.standins import derive, is_stand_in, peek, plain
from wholestep._base.observing import unobserved
from wholestep.torch import _frames, _private
from wholestep.torch._dispatch import DispatchMode
from wholestep.torch._numbers import leaves, mapped
from wholestep.torch._recording import BRANCHES, Abandoned, Recorded, Recording
from wholestep.torch._rules.registry import CONDITIONS, FUNCTIONS
from wholestep.torch._sparse import dense_form

# These call functions that the mode must see. Hooks, custom functions and checkpointed layers run in a backward pass.
_LOOKED_INTO = (
    torch.Tensor.backward,
    torch.autograd.backward,
    torch.autograd.grad,
    torch.nn.functional.multi_head_attention_forward,
)
_CONVERSIONS: dict[Any, Callable[[Any], Any]] = {torch.Tensor.__float__: float, torch.Tensor.__int__: math.trunc}
# PyTorch would read a tensor that is given for one of these, such as an optimiser's rate, into a fixed number.
_FACTORS = {"add": "alpha", "sub": "alpha", "addcmul": "value", "addcdiv": "value"}
# The rest read values straight out of a tensor's memory, with no operation to record.
_READ_SIZES = ("tensor_split", _private.UNPACK_SEQUENCE)
_CONSTRUCTORS = {torch.tensor: 0, torch.as_tensor: 0, torch.asarray: 0, torch.Tensor.new_tensor: 1}  # with their data
_READ_LISTS = ("__getitem__", "__setitem__", "new")


@contextlib.contextmanager
def intercepting(recording: Recording) -> Iterator[None]:
    """Add to a recording all that PyTorch does on this thread. Raises `Unsupported` if that has to end the call."""
    try:
        with contextlib.suppress(Abandoned), _FunctionMode(recording), DispatchMode(recording):
            yield
    finally:
        if recording.abandoned:  # a bare `except` may have caught the first exception
            raise recording.abandoned


class _FunctionMode(TorchFunctionMode):
    """It also turns off PyTorch's fused inference paths, which have no backward pass."""

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._recording = recording

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recording, args, kwargs = self._recording, tuple(args), kwargs or {}
        if recording.paused:
            return function(*(mapped(peek, args) if function in _CONSTRUCTORS else args), **kwargs)
        recording.called.add(function)
        if function in _LOOKED_INTO:
            with self:
                return redispatch_function(function, types, args, kwargs)
        if (result := self._in_another_form(function, args, kwargs)) is not NotImplemented:
            return result
        name = getattr(function, "__name__", "")
        if keyword := _FACTORS.get(name.rstrip("_")):
            kwargs = self._with_number(keyword, kwargs)
        outer, recording.function = recording.function, name
        try:
            self._note_hidden_reads(name, args, kwargs)
            if function in _CONSTRUCTORS:
                data = (
                    kwargs.get("data", kwargs.get("obj")) if len(args) <= (at := _CONSTRUCTORS[function]) else args[at]
                )
                return _with_listed_tensors(function(*mapped(plain, args), **mapped(plain, kwargs)), data)
            return self._with_stand_ins_if_taken(function, args, kwargs)
        finally:
            recording.function = outer

    def _with_stand_ins_if_taken(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Some functions take no stand-in for an argument such as an axis. They fail before they have done anything."""
        operations = len(self._recording.operations)
        try:
            return function(*args, **kwargs)
        except Exception:
            if len(self._recording.operations) > operations or not any(map(is_stand_in, leaves((args, kwargs)))):
                raise
        return function(*mapped(plain, args), **mapped(plain, kwargs))

    def _in_another_form(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        recording, is_item = self._recording, function is torch.Tensor.item and args[0].numel() == 1
        if is_item and args[0].dtype != torch.bool:
            return recording.item(args[0])
        if (is_item or function in _CONVERSIONS) and (path := _frames.place_in_result(_frames.caller())) is not None:
            # Python takes no stand-in here, but nothing will use this value before the step has returned it.
            if path in recording.returned:  # as in `return max(map(float, losses))`
                recording.refuse(BRANCHES)
            number = recording.item(args[0])
            recording.returned[path] = number if is_item else derive(_CONVERSIONS[function], number)
            return peek(recording.returned[path])
        if function in FUNCTIONS and (function not in CONDITIONS or CONDITIONS[function](*args, **kwargs)):
            return _whole(recording, function, args, kwargs)
        return dense_form(recording, function, args, kwargs)

    def _with_number(self, keyword: str, kwargs: dict[str, Any]) -> dict[str, Any]:
        factor = kwargs.get(keyword)
        if (
            isinstance(factor, torch.Tensor)
            and factor.is_floating_point()
            and not (factor.ndim or factor.requires_grad)
        ):
            return {**kwargs, keyword: self._recording.item(factor)}
        return kwargs

    @unobserved
    def _note_hidden_reads(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        recording, read = self._recording, []
        if name in _READ_SIZES and any(isinstance(x, torch.Tensor) for x in (*args[1:], *kwargs.values())):
            recording.refuse(f"gives {name} its sizes in a tensor, so values decide a shape")
        elif name == "__repr__":
            recording.refuse("turns a tensor into text. Return the tensor, and do that outside")
        elif name in _READ_LISTS and len(args) > 1:
            read = leaves([part for part in (args[1] if type(args[1]) is tuple else args[1:2]) if type(part) is list])
        elif name in ("__float__", "__int__", "__index__") and _private.hides_operations():  # in `torch.Tensor([x])`
            read = [args[0]]
        for tensor in read:
            if isinstance(tensor, torch.Tensor) and tensor.numel() == 1:
                recording.pin(recording.item(tensor))


def _with_listed_tensors(made: torch.Tensor, data: Any) -> torch.Tensor:
    """Copy each tensor of a list such as that of `torch.tensor([a, b])` again, in a way that is recorded."""
    if type(data) in (list, tuple) and len(items := leaves(data)) == made.numel():
        for position, item in enumerate(items):
            if isinstance(item, torch.Tensor):
                made.detach()[tuple(map(int, np.unravel_index(position, made.shape)))].copy_(item.detach().reshape(()))
    return made


def _whole(recording: Recording, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tensors = [x for x in leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    if not recording.accepts(tensors):
        return function(*args, **kwargs)
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        results = _Whole.apply(recording, function, (args, kwargs), *tensors)
    else:
        results = _run_whole(recording, function, (args, kwargs), tensors)[0]
    named = getattr(torch.return_types, function.__name__, None)  # as the results of `slogdet` are
    return results if named is None else named(results)


def _run_whole(recording: Recording, function: Any, given: Any, tensors: list[torch.Tensor]) -> tuple[Any, Recorded]:
    """Run a function with `tensors` in the place of those that it was given."""
    rest, is_in_place = iter(tensors), function.__name__.endswith("_")
    args, kwargs = mapped(lambda x: next(rest) if isinstance(x, torch.Tensor) else peek(x), given)
    with recording.pausing(), recording.refusing_errors(FUNCTIONS[function]):
        recording.save(tensors if is_in_place else ())
        refs = recording.refs(given)
        results, draw = recording.draws.run(lambda: function(*args, **kwargs), None)
        results = tuple(results) if isinstance(results, tuple) else results
        outputs = recording.refs(() if is_in_place else results, is_new=True)
    recorded = Recorded(FUNCTIONS[function], refs[0], refs[1], outputs, recording.origin(), draw=draw)
    recording.operations.append(recorded)
    return results, recorded


class _Whole(torch.autograd.Function):
    """A whole function as one node of PyTorch's autograd graph, so that its backward pass is one operation too."""

    @staticmethod
    def forward(context: Any, recording: Recording, function: Any, given: Any, *tensors: torch.Tensor) -> Any:
        with torch.enable_grad():
            inputs = [x.view_as(x) for x in tensors]  # a second derivative goes through these views
            results, context.recorded = _run_whole(recording, function, given, inputs)
        context.recording, context.inputs, context.outputs = recording, inputs, leaves(results)
        return mapped(torch.Tensor.detach, results)

    @staticmethod
    def backward(context: Any, *cotangents: torch.Tensor) -> Any:
        recording, wanted = context.recording, [x for x in context.inputs if x.requires_grad]
        if is_differentiated := torch.is_grad_enabled():
            recording.refuse(f"takes a second derivative through {context.recorded.name}")
        with recording.pausing():
            given = context.outputs, wanted, cotangents
            found = iter(torch.autograd.grad(*given, True, create_graph=is_differentiated, materialize_grads=True))
            # Two gradients may be one tensor, as those of an LSTM's two biases are.
            gradients = [next(found).clone() if x.requires_grad else None for x in context.inputs]
        context.recorded.differentiated = True
        results = recording.refs(gradients, is_new=True)
        recording.operations.append(
            Recorded("backward", recording.refs(cotangents), {}, results, recording.origin(), context.recorded)
        )
        return None, None, None, *gradients
