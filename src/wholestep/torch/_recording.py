"""Recording the operations of a step while PyTorch runs it.

The recording sits below autograd, so it sees the backward pass that PyTorch itself builds, with every custom function
and hook. The step runs on its real tensors, and its results are the results of that call.
"""

import contextlib
import dataclasses
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from wholestep._array.standins import Recorder, derive, peek, plain
from wholestep._base.observing import unobserved
from wholestep._graph.core import Origin
from wholestep.torch import _frames, _private
from wholestep.torch._numbers import leaves, mapped, unwrapped
from wholestep.torch._rules.registry import CONDITIONS, FUNCTIONS, UNMARKED_WRITES, rule_name
from wholestep.torch._tensors import DTYPES, Geometry, Unsupported, whole_storage

# With these, Python asks for a tensor's value. Any other function that reads one is checking its own arguments.
_READERS = frozenset(
    ["__bool__", "__float__", "__int__", "__index__", "__format__", "__contains__", "item", "is_nonzero"]
)
# PyTorch would read a tensor that is given for one of these, such as an optimiser's rate, into a fixed number.
_FACTORS = {"add": "alpha", "sub": "alpha", "addcmul": "value", "addcdiv": "value"}
_READ_SIZES = ("tensor_split", "_pad_packed_sequence")  # out of a tensor's memory, with no operation to record
_ONLY_TAKE_NUMBERS = (torch.tensor, torch.as_tensor)  # and not stand-ins


class Ref(NamedTuple):
    """A tensor at one moment of the recording."""

    storage: int  # its position in `Recording.storages`
    geometry: Geometry
    dtype: torch.dtype


@dataclasses.dataclass
class Storage:
    nbytes: int
    dtype: torch.dtype  # of the first tensor to use it
    outside: torch.UntypedStorage | None = None  # it existed before the step
    constant: torch.Tensor | None = None  # it was made from Python's data, and this is a copy
    dense: Ref | None = None  # the first tensor to have covered all of it
    before: torch.Tensor | None = None  # a copy of an outside storage that the step has written


@dataclasses.dataclass
class Recorded:
    """One operation. Its tensors are `Ref`s, and its numbers may be stand-ins."""

    name: str  # "item" reads a number out, and "backward" is the derivative of an earlier whole function
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: Any
    origin: Origin
    forward: "Recorded | None" = None
    differentiated: bool = False


class Numbers(Recorder):
    """A recorder that knows which numbers come from tensors, and so are not known until the step runs."""

    def __init__(self, on_branch: Callable[[], None]) -> None:
        super().__init__()
        self.from_tensors: set[int] = set()
        self._on_branch = on_branch

    def add(self, function: Callable[..., Any], operands: tuple[int, ...], result: Any) -> Any:
        if not self.from_tensors.isdisjoint(operands):
            self.from_tensors.add(len(self.steps))
        return super().add(function, operands, result)

    def pin(self, step: int) -> None:
        if step in self.from_tensors:
            self._on_branch()
        super().pin(step)


class Recording:
    def __init__(self) -> None:
        self.operations: list[Recorded] = []
        self.storages: list[Storage] = []
        self.numbers = Numbers(self._note_branch)
        self.problems: list[Unsupported] = []
        self.accumulated: list[torch.Tensor] = []  # the leaves whose gradients it has stored
        self.ran_backward = self.paused = False
        self._decomposing: str | None = None  # the operation that the step itself called
        self.function: str | None = None  # the function of PyTorch's that is running, if Python called it
        self.returned: Any = None  # the stand-in for `float(tensor)`, if the step returns that
        self._known: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()
        self._forward_origins: dict[int, Origin] = {}  # by the serial number of an autograd node

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with _FunctionMode(self), _DispatchMode(self):
            yield

    @contextlib.contextmanager
    def pausing(self) -> Iterator[None]:
        outer, self.paused = self.paused, True
        try:
            yield
        finally:
            self.paused = outer

    def refuse(self, reason: str, *, may_pass: bool = False) -> None:
        """Note why the step cannot be compiled. It still runs to its end."""
        self.problems.append(problem := Unsupported(reason, may_pass=may_pass))
        problem.place = self.origin()[:2]

    def origin(self) -> Origin:
        if (node := _private.running_backward_node()) is not None:
            forward = self._forward_origins.get(_private.serial_number(node)) or _frames.users_line()
            return Origin(forward.file, forward.line, "backward")
        origin = _frames.users_line()
        self._forward_origins.setdefault(_private.serial_number(), origin)
        return origin

    def ref(self, tensor: torch.Tensor, *, is_new: bool = False) -> Ref:
        storage = tensor.untyped_storage()
        if (position := self._known.get(storage)) is None:
            position = self._known[storage] = len(self.storages)
            self.storages.append(Storage(storage.nbytes(), tensor.dtype, None if is_new else storage))
        ref, entry = Ref(position, Geometry.of(tensor), tensor.dtype), self.storages[position]
        if entry.nbytes != storage.nbytes():  # an `out=` tensor was resized
            if entry.outside is not None:
                self.refuse("resizes a tensor from outside", may_pass=True)
            del self._known[storage]
            return self.ref(tensor, is_new=True)
        if entry.dense is None and ref.geometry.is_dense and tensor.nbytes == entry.nbytes:
            entry.dense = ref
        return ref

    def position_of(self, tensor: torch.Tensor) -> int | None:
        """That of a tensor's storage, if any operation has used it."""
        return self._known.get(tensor.untyped_storage())

    def address_of(self, storage: int) -> int:
        outside = self.storages[storage].outside
        assert outside is not None
        return outside.data_ptr()

    def undo(self) -> None:
        """Give every tensor from outside the contents that it had."""
        for storage in self.storages:
            if storage.outside is not None and storage.before is not None:
                whole_storage(storage.outside, torch.uint8).copy_(storage.before)

    def _note_branch(self) -> None:
        """A library's tests of values, such as a distribution's of its arguments, nearly always go the same way."""
        if _frames.is_users(_frames.caller()) and (self.function is None or self.function in _READERS):
            self.refuse("branches on a tensor's value, or hands it to Python. Use torch.where, or return the tensor")

    def _recordable(self, things: list[Any]) -> bool:
        for tensor in things:
            if isinstance(tensor, torch.Tensor) and (problem := problem_with(tensor)):
                self.refuse(f"uses {problem}")
                return False
        return True

    def _refs(self, tree: Any, *, is_new: bool = False) -> Any:
        return mapped(lambda x: self.ref(x, is_new=is_new) if isinstance(x, torch.Tensor) else x, tree)

    def _save(self, written: Any) -> None:
        for tensor in leaves(written):
            if isinstance(tensor, torch.Tensor):
                entry = self.storages[self.ref(tensor).storage]
                if entry.outside is not None and entry.before is None:
                    entry.before = whole_storage(entry.outside, torch.uint8).clone()

    # The operations of the dispatcher.

    @unobserved
    def dispatch(self, mode: "_DispatchMode", operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name, given = _private.name_of(operation), mapped(unwrapped, (args, kwargs))
        args, kwargs = mapped(peek, given)
        if name.startswith("profiler::") or not self._recordable(leaves(given)):
            return operation(*args, **kwargs)
        self._note_backward()
        if _private.is_composite(operation):
            with mode:
                return operation.decompose(*mapped(plain, given[0]), **mapped(plain, given[1]))
        if name.startswith("lift_fresh."):
            self.storages[self.ref(args[0], is_new=True).storage].constant = _storage_copy(args[0])
        named = dict(zip((p.name for p in _private.parameters_of(operation)), args, strict=False)) | kwargs
        entry = rule_name(name)
        is_view = operation.is_view or torch.Tag.inplace_view in operation.tags or name.startswith("_unsafe_view.")
        if not (entry or is_view or operation is _private.READ_SCALAR) and _private.decomposition_of(operation):
            outer, self._decomposing = self._decomposing, self._decomposing or name
            try:
                with mode:
                    return _decomposed(operation, *given)
            finally:
                self._decomposing = outer
        written = [p.name for p in _private.parameters_of(operation) if p.is_written and not is_view]
        self._save([named.get(parameter) for parameter in (*written, *UNMARKED_WRITES.get(entry or "", ()))])
        refs = self._refs(given)
        results = operation(*args, **kwargs)
        if operation is _private.READ_SCALAR:
            return self._read_out(refs[0][0], results)
        if not self._recordable(leaves(results)):
            return results
        if is_view and not name.startswith(("set_.", "resize_.", "resize_as_.")):
            if any(self.position_of(x) is None for x in leaves(results) if isinstance(x, torch.Tensor)):
                self.refuse(f"calls aten.{name} where that makes a copy")
        elif entry is None:
            name = self._decomposing or name
            self.refuse(f"calls {name if '::' in name else 'aten.' + name}, which wholestep cannot translate")
        else:
            outputs = results if results is not None else named[written[0]] if written else ()
            keywords = {key: value for key, value in refs[1].items() if key not in written}
            self.operations.append(Recorded(name, refs[0], keywords, self._refs(outputs, is_new=True), self.origin()))
        return results

    def _note_backward(self) -> None:
        if (node := _private.running_backward_node()) is not None:
            self.ran_backward = True
            if isinstance(leaf := getattr(node, "variable", None), torch.Tensor):
                self.accumulated.append(leaf)

    def item(self, tensor: torch.Tensor) -> Any:
        """`tensor.item()`, as a stand-in."""
        with self.pausing():
            value = tensor.item()
        return self._number(self.ref(tensor), value) if self._recordable([tensor]) else value

    def _number(self, ref: Ref, value: Any) -> Any:
        number = self.numbers.add(float, (), value)
        self.numbers.from_tensors.add(number._step)
        self.operations.append(Recorded("item", (ref,), {}, number, self.origin()))
        return number

    def _read_out(self, ref: Ref, value: Any) -> Any:
        self.numbers.pin(self._number(ref, value)._step)
        return value

    # Functions that are kept whole.

    def whole(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensors = [x for x in leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        if not self._recordable(tensors):
            return function(*args, **kwargs)
        if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
            return _Whole.apply(self, function, (args, kwargs), *tensors)
        return self.run_whole(function, (args, kwargs), tensors)[0]

    def run_whole(self, function: Callable[..., Any], given: Any, tensors: list[torch.Tensor]) -> tuple[Any, Recorded]:
        """Run a function with `tensors` in the place of those that it was given."""
        rest = iter(tensors)
        args, kwargs = mapped(lambda x: next(rest) if isinstance(x, torch.Tensor) else peek(x), given)
        with self.pausing():
            self._save(tensors if function.__name__.endswith("_") else ())
            refs = self._refs(given)
            results = function(*args, **kwargs)
            outputs = self._refs(() if function.__name__.endswith("_") else results, is_new=True)
        self.operations.append(recorded := Recorded(FUNCTIONS[function], refs[0], refs[1], outputs, self.origin()))
        return results, recorded


class _Whole(torch.autograd.Function):
    """A whole function as one node of PyTorch's autograd graph, so that its backward pass is one operation too."""

    @staticmethod
    def forward(context: Any, recording: Recording, function: Any, given: Any, *tensors: torch.Tensor) -> Any:
        inputs = [x.detach().requires_grad_(x.requires_grad) for x in tensors]
        with torch.enable_grad():
            results, context.recorded = recording.run_whole(function, given, inputs)
        context.recording, context.inputs, context.outputs = recording, inputs, leaves(results)
        return mapped(torch.Tensor.detach, results)

    @staticmethod
    def backward(context: Any, *cotangents: torch.Tensor) -> Any:
        recording, wanted = context.recording, [x for x in context.inputs if x.requires_grad]
        if torch.is_grad_enabled():
            raise Unsupported(f"takes a second derivative through {context.recorded.name}")
        with recording.pausing():
            found = iter(torch.autograd.grad(context.outputs, wanted, cotangents, True, materialize_grads=True))
            # Two gradients may be one tensor, as those of an LSTM's two biases are.
            gradients = [next(found).clone() if x.requires_grad else None for x in context.inputs]
        context.recorded.differentiated = recording.ran_backward = True
        results = recording._refs(gradients, is_new=True)
        recording.operations.append(
            Recorded("backward", recording._refs(cotangents), {}, results, recording.origin(), context.recorded)
        )
        return None, None, None, *gradients


class _DispatchMode(_private.TorchDispatchMode):
    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._recording = recording

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _private.without_function_modes():
            if self._recording.paused:
                return operation(*mapped(_value, args), **mapped(_value, kwargs or {}))
            return self._recording.dispatch(self, operation, args, kwargs or {})


class _FunctionMode(TorchFunctionMode):
    """It also turns off PyTorch's fused inference paths, which have no backward pass and no rule here."""

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._recording = recording

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self._recording.paused:
            if function is torch.Tensor.item and args[0].numel() == 1 and args[0].dtype != torch.bool:
                return self._recording.item(args[0])
            if function in (torch.Tensor.__float__, torch.Tensor.__int__) and _frames.is_about_to_return(
                _frames.caller()
            ):
                number = self._recording.item(args[0])
                self._recording.returned = derive(float if function is torch.Tensor.__float__ else math.trunc, number)
                return peek(self._recording.returned)
            if function in FUNCTIONS and (function not in CONDITIONS or CONDITIONS[function](*args, **kwargs)):
                return self._recording.whole(function, tuple(args), kwargs)
            name = getattr(function, "__name__", "")
            if name in _READ_SIZES and any(isinstance(x, torch.Tensor) for x in (*args[1:], *kwargs.values())):
                self._recording.refuse(f"gives {name} its sizes in a tensor, so values decide a shape")
            if keyword := _FACTORS.get(name.rstrip("_")):
                factor = kwargs.get(keyword)
                if (
                    isinstance(factor, torch.Tensor)
                    and factor.is_floating_point()
                    and not (factor.ndim or factor.requires_grad)
                ):
                    kwargs = {**kwargs, keyword: self._recording.item(factor)}
        if function in _ONLY_TAKE_NUMBERS:
            args = mapped(peek, tuple(args))
        outer, self._recording.function = self._recording.function, getattr(function, "__name__", "")
        try:
            return function(*args, **kwargs)
        finally:
            self._recording.function = outer


def problem_with(tensor: torch.Tensor) -> str | None:
    if not tensor.is_cpu:
        return f"a tensor on {tensor.device}"
    if tensor.layout != torch.strided or tensor.is_nested:
        return "a sparse or nested tensor"
    if tensor.dtype not in DTYPES:
        return f"a tensor of {tensor.dtype}"
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or tensor.is_neg():
        return f"a {type(tensor).__name__} that has operations of its own"
    return None if _private.has_plain_memory(tensor) else "a tensor of torch.func or of forward-mode differentiation"


def _decomposed(operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """PyTorch's decompositions are Python that expects plain numbers."""
    decomposition = _private.decomposition_of(operation)
    assert decomposition is not None
    args, kwargs = mapped(plain, (args, kwargs))
    if (results := decomposition(*args, **kwargs)) is NotImplemented:
        raise Unsupported(f"calls aten.{_private.name_of(operation)}, which wholestep cannot translate")
    # An operation that is no view gives memory of its own, but its decomposition may hand back an argument.
    if any(parameter.is_written for parameter in _private.parameters_of(operation)):
        return results
    taken = {x.untyped_storage() for x in leaves((args, kwargs)) if isinstance(x, torch.Tensor)}

    def own(x: Any) -> Any:
        is_shared = isinstance(x, torch.Tensor) and (x.untyped_storage() in taken or not Geometry.of(x).is_dense)
        return x.clone() if is_shared else x

    return mapped(own, tuple(results) if isinstance(results, tuple) else results)


def _value(x: Any) -> Any:
    return peek(unwrapped(x))


def _storage_copy(tensor: torch.Tensor) -> torch.Tensor:
    return whole_storage(tensor.untyped_storage(), tensor.dtype).clone()
