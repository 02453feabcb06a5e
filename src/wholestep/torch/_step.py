"""A compiled PyTorch step: the checks that it still applies, the native call, and its effects on PyTorch's objects."""

import dataclasses
import operator
from bisect import bisect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from wholestep._backends.interface import Backend, Executable, compile_graph
from wholestep._base.errors import BoundsError, StateError
from wholestep._graph.core import Graph, Host
from wholestep._transforms.prologue import Prologue
from wholestep._transforms.reads.watch import Location, Watch, current_value, is_same
from wholestep.torch import _private
from wholestep.torch._arguments import Arguments
from wholestep.torch._differentiable import LEAVES_BACKWARD, Recomputed
from wholestep.torch._draws import BRANCHES_BY_CHANCE
from wholestep.torch._gradients import Gradients
from wholestep.torch._hooks import AccumulatorWatch
from wholestep.torch._surroundings import Before
from wholestep.torch._tensors import Unsupported, borrower_for

MISSED: Any = object()


@dataclasses.dataclass(slots=True)
class Call:
    """The tensors of one call."""

    movables: dict[int, torch.Tensor]  # those that it reads or passes on, by position
    made: list[Any]  # from the program's outputs


Fetch: TypeAlias = Callable[[Call], Any]
Effect: TypeAlias = tuple[Callable[[Sequence[torch.Tensor], Any], None], Fetch]  # it is given the arguments' tensors
_form = operator.attrgetter("shape", "dtype", "is_cpu", "layout")
_type, _grad = operator.attrgetter("shape", "dtype"), operator.attrgetter("grad")
_requires_grad = operator.attrgetter("requires_grad")
_address, _strides, _start = torch.Tensor.data_ptr, torch.Tensor.stride, torch.UntypedStorage.data_ptr


class Movable(NamedTuple):
    find: Callable[[Sequence[torch.Tensor]], Any]  # from the arguments' tensors
    form: Any  # None where the signature has checked it
    strides: tuple[int, ...]
    read: Callable[[torch.Tensor], Host]
    is_passed_on: bool = False  # as a result, or to a variable

    @classmethod
    def like(cls, example: torch.Tensor, find: Any, *, is_checked: bool) -> "Movable":
        return cls(find, _form(example) if is_checked else None, example.stride(), borrower_for(example))


class TensorWatch:
    """The check that each fixed tensor has the memory, the type, the flags and the hooks that it had."""

    def __init__(
        self, tensors: Sequence[Before], storages: Sequence[torch.UntypedStorage], trained: Sequence[torch.Tensor]
    ) -> None:
        """`storages` are the other fixed ones, which `resize_` could move. The step stores gradients of `trained`."""
        ids = {*map(id, trained)}
        self._accumulators = AccumulatorWatch([before.tensor for before in tensors if id(before.tensor) in ids])
        self._storages, self._starts = storages, [*map(_start, storages)]
        leaves = [before for before in tensors if before.may_have_gradient]
        self._leaves = [before.tensor for before in leaves]
        still = [before for before in tensors if not before.has_moved]
        self.all, self._still = [before.tensor for before in tensors], [before.tensor for before in still]
        self._memory = [before.data for before in still]  # it stays allocated, so no other tensor can get its address
        self._addresses, self._hooks = [*map(_address, self._memory)], [before.hooks for before in leaves]
        self._kinds_of_gradient = [type(before.grad) for before in leaves]
        self._forms = [*map(_strides, self._memory), *map(_type, self._memory)]
        self._flags = [before.requires_grad for before in tensors]
        self._has_forms: Callable[..., bool] = lambda *tensors: False  # a quicker form of the last check that passed

    def holds(self) -> bool:
        leaves = self._leaves
        return (
            (self._has_forms(*self.all) or self._forms_hold())
            and [*map(_address, self._still)] == self._addresses
            and (not self._storages or [*map(_start, self._storages)] == self._starts)
            and [*map(type, map(_grad, leaves))] == self._kinds_of_gradient
            and [*map(_private.hooks_of, leaves)] == self._hooks
            and self._accumulators.holds()
        )

    def _forms_hold(self) -> bool:
        forms, flags = [*map(_strides, self._still), *map(_type, self._still)], [*map(_requires_grad, self.all)]
        if forms != self._forms or flags != self._flags:
            return False
        self._has_forms = _private.form_check(self.all)
        return True


@dataclasses.dataclass(slots=True, eq=False)
class Step:
    name: str
    graph: Graph  # its outputs are the storages that it updates, the gradients, what the makers take, and any check
    input_names: list[str]
    donated: dict[int, int]
    # When it applies.
    watch: Watch
    tensors: TensorWatch
    same_arguments: list[tuple[int, torch.Tensor]]  # those that the step also reaches through a variable
    prologue: Prologue
    # Its inputs.
    fixed: list[Host]
    movables: list[Movable]
    read: list[int]  # the movable tensors that are inputs
    written: list[int]  # those of them that it updates
    written_memory: tuple[list[int], list[int]]  # where the fixed storages that it updates begin and end, in order
    generators: list[torch.Generator | None]
    # Its outputs.
    gradients: Gradients
    changed: list[torch.Tensor]
    makers: list[Callable[[Any], Any]]
    needs_graph: list[int]  # the made tensors that the caller may differentiate
    effects: list[Effect]
    result: Fetch
    varying: list[Location]  # whose numbers or tensors may change from call to call
    executable: Executable | None = None
    problem: Unsupported | None = None  # what has shown, since the recording, that PyTorch should run such calls
    _passed_on: list[int] = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        self._passed_on = [position for position, movable in enumerate(self.movables) if movable.is_passed_on]

    def inputs(self, arguments: Arguments) -> tuple[list[Host], dict[int, torch.Tensor]] | None:
        """The program's inputs and the movable tensors, or None if the step does not apply to this call."""
        tensors = arguments.tensors
        if not (self.watch.holds() and self.tensors.holds()) or (numbers := self.prologue(arguments.numbers)) is None:
            return None
        for position, tensor in self.same_arguments:
            if tensors[position] is not tensor:
                return None
        movables: dict[int, torch.Tensor] = {}
        inputs, (starts, ends) = [*self.fixed], self.written_memory
        for position in self.read:
            find, form, strides, read, _ = self.movables[position]
            movables[position] = tensor = find(tensors)
            if form and (not isinstance(tensor, torch.Tensor) or _form(tensor) != form or tensor.stride() != strides):
                return None
            if bisect(starts, address := _address(tensor)) != bisect(ends, address):
                return None
            if form is None and tensor.stride() != strides:  # an argument with gaps
                if position in self.written:
                    return None
                tensor = tensor.contiguous()
            inputs.append(read(tensor))
        if self.written and self._overlap([x.untyped_storage().data_ptr() for x in movables.values()]):
            return None
        for position in self._passed_on:
            movables[position] = self.movables[position].find(tensors)
        inputs += numbers
        if self.generators:
            inputs += map(draw_key, self.generators)
        inputs += self.gradients.memory()
        return inputs, movables

    def _overlap(self, addresses: list[int]) -> bool:
        """Whether a movable tensor that is updated shares its storage with another."""
        if len(set(addresses)) == len(addresses):
            return False
        return any(addresses.count(addresses[self.read.index(position)]) > 1 for position in self.written)

    def __call__(self, arguments: Arguments, function: Callable[..., Any]) -> Any:
        """The step's result, or `MISSED` with nothing changed."""
        if self.problem or (found := self.inputs(arguments)) is None:
            return MISSED
        inputs, movables = found
        assert self.executable is not None
        try:
            outputs = self.executable.run(tuple(inputs))
        except BoundsError as error:  # an assumption has failed, or an index is out of range and PyTorch will say so
            # PyTorch will draw again. If that happened each time, the recorded branch would be taken too often.
            if str(error).startswith(BRANCHES_BY_CHANCE):
                self.problem = Unsupported(BRANCHES_BY_CHANCE)
            return MISSED
        if donated := self.donated:
            if not all(map(operator.is_, outputs, map(inputs.__getitem__, donated.values()))):  # as on a GPU
                for output, source in donated.items():
                    np.copyto(inputs[source], np.asarray(outputs[output]))
            changed = [*self.changed, *map(movables.__getitem__, self.written)] if self.written else self.changed
            _private.note_changes_in_place(changed)
            self.gradients.store(inputs[len(inputs) - len(self.gradients.types) :])
        call = Call(movables, [*map(operator.call, self.makers, map(np.asarray, outputs[len(donated) :]))])
        if self.needs_graph:
            self._connect(call, arguments, function)
        for apply, fetch in self.effects:
            apply(arguments.tensors, fetch(call))
        return self.result(call)

    def note_backward(self, *gradients: Any) -> None:
        """The caller differentiates a result. That runs the function a second time, which is slower than PyTorch."""
        self.problem = Unsupported(LEAVES_BACKWARD)

    def _connect(self, call: Call, arguments: Arguments, function: Callable[..., Any]) -> None:
        saved, varying = [*self.tensors.all, *arguments.tensors], (*map(current_value, self.varying),)

        def recompute() -> Any:
            self.note_backward()
            if not (self.watch.holds() and is_same((*map(current_value, self.varying),), varying)):
                raise StateError(
                    f"Something that {self.name} reads has changed between its call and the backward pass."
                )
            return function(*arguments.args, **arguments.kwargs)

        made, sources = [call.made[position] for position in self.needs_graph], filter(_requires_grad, saved)
        for position, tensor in zip(self.needs_graph, Recomputed.apply(recompute, made, saved, *sources), strict=True):
            call.made[position] = tensor


def compile_beside_pytorch(backend: Backend, graph: Graph, donated: dict[int, int]) -> Executable:
    """A program that runs on PyTorch's threads. They spin after its operations, if only those that make a batch."""
    executable = compile_graph(backend, graph, donated)
    executable.share_threads_with(_private.native_library())
    return executable


def draw_key(generator: torch.Generator | None) -> Host:
    """A key of ours, drawn from PyTorch's generator, so that `torch.manual_seed` repeats a run."""
    return torch.empty(1, dtype=torch.int64).random_(generator=generator).numpy().view(np.uint32)
