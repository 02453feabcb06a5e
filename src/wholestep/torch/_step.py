"""A compiled PyTorch step: the checks that it still applies, the native call, and its effects on PyTorch's objects."""

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from wholestep._backends.interface import Executable
from wholestep._base.errors import BoundsError, StateError
from wholestep._graph.core import Graph, Host
from wholestep._transforms.prologue import Prologue
from wholestep._transforms.reads.watch import Location, Watch
from wholestep.torch import _private
from wholestep.torch._arguments import Arguments
from wholestep.torch._surroundings import Before
from wholestep.torch._tensors import reader_for

MISSED: Any = object()


class Call(NamedTuple):
    """The tensors of one call."""

    movables: list[torch.Tensor]
    made: list[Any]  # from the program's outputs


Fetch: TypeAlias = Callable[[Call], Any]
Effect: TypeAlias = tuple[Callable[[Sequence[torch.Tensor], Any], None], Fetch]  # it is given the arguments' tensors
_form = operator.attrgetter("shape", "dtype", "is_cpu", "layout", "requires_grad")
_grad = operator.attrgetter("grad")


class Movable(NamedTuple):
    find: Callable[[Sequence[torch.Tensor]], Any]  # from the arguments' tensors
    form: Any  # None where the signature has checked it
    strides: tuple[int, ...]
    read: Callable[[torch.Tensor], Host]

    @classmethod
    def like(cls, example: torch.Tensor, find: Any, *, is_checked: bool) -> "Movable":
        return cls(find, _form(example)[:-1] if is_checked else None, example.stride(), reader_for(example))


class TensorWatch:
    """The check that each fixed tensor has the memory, the flags and the hooks that it had."""

    def __init__(self, tensors: Sequence[Before]) -> None:
        self.leaves = [before.tensor for before in tensors if before.requires_grad or before.grad is not None]
        still = [before for before in tensors if not before.has_moved]
        self._tensors, self._still = [before.tensor for before in tensors], [before.tensor for before in still]
        self._memory = [before.data for before in still]  # it stays allocated, so no other tensor can get its address
        self._expected = (
            list(map(torch.Tensor.data_ptr, self._memory)),
            list(map(torch.Tensor.stride, self._memory)),
            [before.requires_grad for before in tensors],
            [type(before.grad) for before in tensors if before.requires_grad or before.grad is not None],
            [before.hooks for before in tensors if before.requires_grad or before.grad is not None],
        )

    def holds(self) -> bool:
        return self._expected == (
            list(map(torch.Tensor.data_ptr, self._still)),
            list(map(torch.Tensor.stride, self._still)),
            [tensor.requires_grad for tensor in self._tensors],
            list(map(type, map(_grad, self.leaves))),
            list(map(_private.hooks_of, self.leaves)),
        )


@dataclasses.dataclass(slots=True, eq=False)
class Step:
    name: str
    graph: Graph  # its outputs are the storages that it updates, what the makers take, and any check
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
    written_addresses: frozenset[int]  # of the fixed storages that it updates
    generators: list[torch.Generator | None]
    # Its outputs.
    changed: list[torch.Tensor]
    makers: list[Callable[[Any], Any]]
    needs_graph: list[int]  # the made tensors that the caller may differentiate
    effects: list[Effect]
    result: Fetch
    substituted: list[Location]
    executable: Executable | None = None

    def inputs(self, arguments: Arguments) -> tuple[list[Host], list[torch.Tensor]] | None:
        """The program's inputs and the movable tensors, or None if the step does not apply to this call."""
        tensors = arguments.tensors
        if not (self.watch.holds() and self.tensors.holds()) or (numbers := self.prologue(arguments.numbers)) is None:
            return None
        for position, tensor in self.same_arguments:
            if tensors[position] is not tensor:
                return None
        movables = [movable.find(tensors) for movable in self.movables]
        inputs, addresses = [*self.fixed], []
        for position in self.read:
            (_, form, strides, read), tensor = self.movables[position], movables[position]
            if form is not None and (not isinstance(tensor, torch.Tensor) or _form(tensor)[:-1] != form):
                return None
            if tensor.stride() != strides:
                if form is not None or position in self.written:
                    return None
                tensor = tensor.contiguous()  # an argument with gaps
            addresses.append(tensor.untyped_storage().data_ptr())
            inputs.append(read(tensor))
        if not self.written_addresses.isdisjoint(addresses) or (self.written and self._overlap(addresses)):
            return None
        return [*inputs, *numbers, *map(draw_key, self.generators)], movables

    def _overlap(self, addresses: list[int]) -> bool:
        """Whether a movable tensor that is updated shares its storage with another."""
        if len(set(addresses)) == len(addresses):
            return False
        return any(addresses.count(addresses[self.read.index(position)]) > 1 for position in self.written)

    def __call__(self, arguments: Arguments, function: Callable[..., Any]) -> Any:
        """The step's result, or `MISSED` with nothing changed."""
        if (found := self.inputs(arguments)) is None:
            return MISSED
        inputs, movables = found
        assert self.executable is not None
        try:
            outputs = self.executable.run(tuple(inputs))
        except BoundsError:  # an assumption has failed, or an index is out of range and PyTorch will say so
            return MISSED
        for output, source in self.donated.items():
            if outputs[output] is not inputs[source]:  # on another device than the CPU
                np.copyto(inputs[source], np.asarray(outputs[output]))
        if self.donated:
            torch.autograd.graph.increment_version([*self.changed, *[movables[position] for position in self.written]])
        rest = map(np.asarray, outputs[len(self.donated) :])
        call = Call(movables, [make(output) for make, output in zip(self.makers, rest, strict=False)])
        if self.needs_graph:
            self._connect(call, arguments, function)
        for apply, fetch in self.effects:
            apply(arguments.tensors, fetch(call))
        return self.result(call)

    def _connect(self, call: Call, arguments: Arguments, function: Callable[..., Any]) -> None:
        sources = [x for x in (*self.tensors.leaves, *arguments.tensors) if x.requires_grad]

        def recompute() -> list[torch.Tensor]:
            if not self.watch.holds():
                raise StateError(
                    f"Something that {self.name} reads has changed between its call and the backward pass."
                )
            return _differentiable(function(*arguments.args, **arguments.kwargs))

        made = [call.made[position] for position in self.needs_graph]
        saved = [*sources, *self.tensors._tensors, *arguments.tensors]
        for position, tensor in zip(self.needs_graph, _Recomputed.apply(recompute, made, saved, *sources), strict=True):
            call.made[position] = tensor


class _Recomputed(torch.autograd.Function):
    """The results of a function that only infers, outside `no_grad`. A backward pass runs it again in PyTorch."""

    @staticmethod
    def forward(context: Any, recompute: Any, results: list[torch.Tensor], saved: Any, *sources: torch.Tensor) -> Any:
        context.recompute, context.sources = recompute, sources
        context.save_for_backward(*saved)
        return tuple(results)

    @staticmethod
    def backward(context: Any, *cotangents: torch.Tensor) -> Any:
        context.saved_tensors  # noqa: B018  It raises if one has been changed in place
        again = torch.is_grad_enabled()
        with torch.enable_grad():
            results = context.recompute()
        gradients = torch.autograd.grad(results, context.sources, cotangents, create_graph=again, allow_unused=True)
        return None, None, None, *gradients


def _differentiable(result: Any) -> list[torch.Tensor]:
    """The distinct tensors of a result that have a `grad_fn`, in the order in which the builder meets them."""
    if isinstance(result, torch.Tensor):
        return [result] if result.grad_fn is not None else []
    children = (_private.split_container(result) or [[]])[0]
    if dataclasses.is_dataclass(result) and not children:
        children = [getattr(result, field.name) for field in dataclasses.fields(result)]
    return list({id(x): x for child in children for x in _differentiable(child)}.values())


def draw_key(generator: torch.Generator | None) -> Host:
    """A key of ours, drawn from PyTorch's generator, so that `torch.manual_seed` repeats a run."""
    return torch.empty(1, dtype=torch.int64).random_(generator=generator).numpy().view(np.uint32)
