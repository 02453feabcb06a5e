"""Running the two halves of a compiled graph as one node of PyTorch's autograd graph."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from wholestep._backends.interface import Backend, Executable
from wholestep._base.errors import BoundsError
from wholestep._graph.core import Graph, Host
from wholestep._graph.kinds import pick
from wholestep.torch._backend.aliases import Fetch
from wholestep.torch._backend.halves import only_from
from wholestep.torch._backend.second import Rerun, remember
from wholestep.torch._step import MISSED, compile_beside_pytorch, draw_key

_BITS = {size: np.dtype(f"i{size}") for size in (1, 2, 4, 8)}  # PyTorch lacks some of our dtypes


@dataclasses.dataclass(slots=True, eq=False)
class Backward:
    graph: Graph
    backend: Backend
    rerun: Rerun
    saved: list[int]  # the arguments that it reads
    others: list[int]  # the constants and the key that it reads, among the inputs of the forward half
    residuals: int
    cotangents: dict[int, Callable[[torch.Tensor], Host]]  # by the position of an output
    gradients: dict[int, Callable[[Host], torch.Tensor]]  # by the position of an argument
    _variants: dict[tuple[bool, ...], tuple[Executable, list[Any]]] = dataclasses.field(default_factory=dict)

    def run(self, inputs: list[Host], cotangents: Sequence[torch.Tensor | None]) -> dict[int, torch.Tensor]:
        present = tuple([cotangents[at] is not None for at in self.cotangents])
        executable, makers = self._variants.get(present) or self._compile(present)
        inputs += [read(x) for at, read in self.cotangents.items() if (x := cotangents[at]) is not None]
        outputs = map(np.asarray, executable.run(tuple(inputs)))
        return {at: make(output) for (at, make), output in zip(makers, outputs, strict=True)}

    def _compile(self, present: tuple[bool, ...]) -> tuple[Executable, list[Any]]:
        graph, found = only_from(self.graph, present)
        variant = compile_beside_pytorch(self.backend, graph, {}), list(pick(list(self.gradients.items()), found))
        return self._variants.setdefault(present, variant)


@dataclasses.dataclass(slots=True, eq=False)
class Program:
    """A graph compiled for one signature. Its outputs are the written arguments, what the makers take, any check, and
    the residuals."""

    executable: Executable
    tensors: list[int]  # the positions of the tensors among the arguments
    readers: dict[int, Callable[[torch.Tensor], Host]]  # for those that it takes
    constants: list[Host]
    draws: bool
    donated: dict[int, int]
    written: list[int]  # the arguments that it changes
    rewritten: dict[int, Fetch]  # those that autograd must see being changed, with their new contents
    makers: list[Callable[[Host], Any]]
    fetches: list[Fetch]
    backward: Backward | None
    leaves_grad_enabled: bool

    def __call__(self, args: Sequence[Any]) -> Any:
        """The graph's results, or `MISSED` with nothing changed."""
        if (self.written or self.rewritten) and self._overlap(args):
            return MISSED
        # A second derivative runs the graph again, and needs what it overwrites.
        before = {at: args[at].clone() for at in (*self.written, *self.rewritten)} if self.backward else {}
        inputs = [*[read(args[at]) for at, read in self.readers.items()], *self.constants]
        if self.draws:
            inputs.append(draw_key(None))
        try:
            outputs = list(map(np.asarray, self.executable.run(tuple(inputs))))
        except BoundsError:  # an assumption has failed, or an index is out of range and PyTorch will say so
            return MISSED
        if self.written:
            for output, source in self.donated.items():
                if outputs[output] is not inputs[source]:  # on another device than the CPU
                    np.copyto(inputs[source], outputs[output])
            torch.autograd.graph.increment_version([args[at] for at in self.written])
        made = [make(output) for make, output in zip(self.makers, outputs[len(self.written) :], strict=False)]
        if self.backward:  # the graph itself may have turned gradients on
            torch.set_grad_enabled(True)
        if (backward := self.backward) is not None:
            residuals = outputs[len(outputs) - backward.residuals :]
            call = _Call(self, args, before, [inputs[at] for at in backward.others], residuals, made)
            made = _Compiled.apply(call, *[args[at] for at in backward.gradients])
        for at, fetch in self.rewritten.items():
            args[at].copy_(fetch(args, made))
        results = tuple([fetch(args, made) for fetch in self.fetches])
        torch.set_grad_enabled(self.leaves_grad_enabled)
        return results

    def _overlap(self, args: Sequence[Any]) -> bool:
        """Whether an argument that is changed shares its storage with another."""
        addresses = {at: args[at].untyped_storage().data_ptr() for at in self.tensors}
        changed = [addresses.pop(at) for at in (*self.written, *self.rewritten)]
        return len(distinct := set(changed)) < len(changed) or not distinct.isdisjoint(addresses.values())


@dataclasses.dataclass(slots=True)
class _Call:
    program: Program
    args: Sequence[Any]
    before: dict[int, torch.Tensor]
    others: list[Host]
    residuals: list[Host]
    made: list[Any]


class _Compiled(torch.autograd.Function):
    """The forward half has already run. Its inputs here are the arguments that have gradients."""

    @staticmethod
    def forward(context: Any, call: _Call, *sources: torch.Tensor) -> Any:
        backward, args = call.program.backward, call.args
        assert backward is not None
        context.program, context.others, context.before = call.program, call.others, call.before
        context.remembered = list(map(remember, args))
        # As saved tensors, the residuals are freed after the backward pass, and checkpointing can drop them.
        residuals = [torch.from_numpy(x.view(_BITS[x.itemsize])) for x in call.residuals]
        context.save_for_backward(*[args[at] for at in backward.saved], *residuals)
        context.set_materialize_grads(False)
        if len(backward.cotangents) < len(call.made):
            others = [x for at, x in enumerate(call.made) if at not in backward.cotangents]
            context.mark_non_differentiable(*[x for x in others if isinstance(x, torch.Tensor)])
        return tuple(call.made)

    @staticmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def backward(context: Any, *cotangents: torch.Tensor | None) -> Any:
        program, saved = context.program, context.saved_tensors
        backward = program.backward
        if torch.is_grad_enabled():
            known = dict(zip(backward.saved, saved, strict=False)) | context.before
            gradients = backward.rerun.gradients(context.remembered, known, list(backward.gradients), cotangents)
        else:
            count = len(backward.saved)
            inputs = [program.readers[at](x) for at, x in zip(backward.saved, saved, strict=False)] + context.others
            types = backward.graph.inputs[len(inputs) :]
            inputs += [x.contiguous().numpy().view(like.dtype) for x, like in zip(saved[count:], types, strict=False)]
            gradients = backward.run(inputs, cotangents)
        return None, *map(gradients.get, backward.gradients)
