"""What a step did while PyTorch ran it: its operations, and the memory that they read and wrote.

The step runs on its real tensors, and its results are the results of that call. `_functions.intercepting` fills it in.
"""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

import torch

from wholestep._array.standins import Recorder, StandIn
from wholestep._graph.core import Origin
from wholestep._transforms.reads.watch import Contents
from wholestep.torch import _frames, _private
from wholestep.torch._draws import Draws
from wholestep.torch._numbers import leaves, mapped
from wholestep.torch._tensors import DTYPES, Geometry, Unsupported, whole_storage

BRANCHES = "branches on a tensor's value, or hands it to Python. Use torch.where, or return the tensor"
EARLIER_GRAPH = "differentiates through an earlier call. Detach the tensors that it keeps or is given"
# With these, Python asks for a tensor's value. Any other function that reads one is checking its own arguments.
_READERS = frozenset(
    "__bool__ __float__ __int__ __index__ __format__ __contains__ item is_nonzero equal allclose".split()  # noqa: SIM905
)


class Abandoned(BaseException):
    """It unwinds a step whose recording cannot go on. No `except Exception` in the step catches it."""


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
    draw: int | None = None  # operations with the same number drew the same random bits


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

    def following(self, steps: set[int]) -> set[int]:
        """Those steps, and all that are computed from them."""
        found = set(steps)
        for step, (_, operands) in enumerate(self.steps if found else ()):
            if not found.isdisjoint(operands):
                found.add(step)
        return found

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
        self.abandoned: Unsupported | None = None  # why the call could not go on
        self.can_undo = True
        self.has_other_problem: Callable[[], bool] = lambda: False  # one that is reported only after the step
        self.on_lasting_change: Callable[[], None] = lambda: None
        self.accumulated: list[torch.Tensor] = []  # the leaves whose gradients it has stored
        self.enters_earlier_graph = self.paused = False
        self.first_node = _private.serial_number() + 1
        self.draws = Draws()
        self.checks: list[Contents] = []  # on things from outside that are not dense tensors
        self.called: set[Any] = set()  # the functions of PyTorch's that Python has called
        self.function: str | None = None  # the function of PyTorch's that is running, if Python called it
        self.returned: dict[tuple[int, ...], Any] = {}  # stand-ins for `float(tensor)`, by their places in the result
        self._known: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()
        self._forward_origins: dict[int, Origin] = {}  # by the serial number of an autograd node

    @contextlib.contextmanager
    def pausing(self) -> Iterator[None]:
        outer, self.paused = self.paused, True
        try:
            yield
        finally:
            self.paused = outer

    @property
    def has_failed(self) -> bool:
        """If so, it needs no more stand-ins."""
        return bool(self.problems) or self.has_other_problem()

    def refuse(self, reason: str, *, may_pass: bool = False) -> None:
        """Note why the step cannot be compiled. It still runs to its end."""
        self.problems.append(problem := Unsupported(reason, may_pass=may_pass))
        problem.place = self.origin()[:2]

    def note_lasting_change(self) -> None:
        """The step is about to change a tensor or a graph in a way that `undo` could not put back."""
        self.can_undo = False
        self.on_lasting_change()

    def abandon(self, reason: str) -> NoReturn:
        """End the call here, because it could not go on rightly under the recording."""
        self.refuse(reason)
        self.abandoned = self.abandoned or self.problems[-1]
        raise Abandoned

    @contextlib.contextmanager
    def refusing_errors(self, name: str) -> Iterator[None]:
        """The step may catch an operation's error and go on. Whether that comes again may depend on values."""
        try:
            yield
        except Exception:
            self.refuse(f"catches an error from {name}", may_pass=True)
            raise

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
        """Give every tensor from outside the contents that it had, and every generator its state."""
        self.draws.undo()
        for storage in self.storages:
            if storage.outside is not None and storage.before is not None:
                whole_storage(storage.outside, torch.uint8).copy_(storage.before)

    def _note_branch(self) -> None:
        """A library's tests of values, such as a distribution's of its arguments, nearly always go the same way."""
        if _frames.is_users(_frames.caller()) and (self.function is None or self.function in _READERS):
            self.refuse(BRANCHES)

    def accepts(self, things: list[Any]) -> bool:
        """Whether every tensor among them can be recorded. If not, the step is refused."""
        for tensor in things:
            if isinstance(tensor, torch.Tensor) and (problem := problem_with(tensor)):
                if not (tensor.is_cpu or self.has_failed):  # until it changes a GPU's memory, the call can be undone
                    self.abandon(f"uses {problem}")
                self.refuse(f"uses {problem}")
                return False
        return True

    def refs(self, tree: Any, *, is_new: bool = False) -> Any:
        return mapped(lambda x: self.ref(x, is_new=is_new) if isinstance(x, torch.Tensor) else x, tree)

    def save(self, written: Any) -> None:
        """Keep what `undo` will need, before some tensors are written."""
        for tensor in leaves(written):
            if isinstance(tensor, torch.Tensor):
                entry = self.storages[self.ref(tensor).storage]
                if entry.outside is not None and entry.before is None:
                    entry.before = whole_storage(entry.outside, torch.uint8).clone()

    def numbers_from_draws(self) -> set[int]:
        """The steps of the recorder whose values depend on random bits."""
        storages: set[int] = set()
        steps: set[int] = set()
        for recorded in self.operations:
            read = [x.storage for x in leaves((recorded.args, recorded.kwargs)) if isinstance(x, Ref)]
            if recorded.draw is not None or not storages.isdisjoint(read):
                results = leaves(recorded.results)
                storages.update(x.storage for x in results if isinstance(x, Ref))
                steps.update(x._step for x in results if type(x) is StandIn)
        return self.numbers.following(steps)

    def note_earlier_graph(self, *gradients: Any) -> None:
        """The backward pass is entering the graph of an argument."""
        self.enters_earlier_graph = True
        self.refuse(EARLIER_GRAPH)
        self.note_lasting_change()

    def note_backward(self) -> None:
        if (node := _private.running_backward_node()) is not None:
            self.enters_earlier_graph |= _private.serial_number(node) < self.first_node
            if isinstance(leaf := getattr(node, "variable", None), torch.Tensor):
                self.accumulated.append(leaf)

    def item(self, tensor: torch.Tensor) -> Any:
        """`tensor.item()`, as a stand-in if the step may yet be compiled."""
        with self.pausing():
            value = tensor.item()
        if self.has_failed:
            return value
        return self._number(self.ref(tensor), value) if self.accepts([tensor]) else value

    def _number(self, ref: Ref, value: Any) -> Any:
        number = self.numbers.add(float, (), value)
        self.numbers.from_tensors.add(number._step)
        self.operations.append(Recorded("item", (ref,), {}, number, self.origin()))
        return number

    def read_out(self, ref: Ref, value: Any) -> Any:
        """Note that PyTorch's own code has read a number out of a tensor."""
        self.pin(self._number(ref, value))
        return value

    def pin(self, number: Any) -> None:
        if type(number) is StandIn:
            self.numbers.pin(number._step)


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
