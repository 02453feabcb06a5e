"""From a rehearsal to the programs that run a graph and its backward pass."""

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

import wholestep as ws
from wholestep._backends.interface import Backend
from wholestep._graph.core import Graph, Host, Value, tape, trace
from wholestep._transforms.placement import dense
from wholestep.torch._arguments import autocast_state
from wholestep.torch._backend.halves import cut_in_two
from wholestep.torch._backend.rehearsal import Rehearsal
from wholestep.torch._backend.running import Backward, Program
from wholestep.torch._backend.second import Rerun
from wholestep.torch._building import output_array
from wholestep.torch._recording import Ref
from wholestep.torch._step import compile_beside_pytorch
from wholestep.torch._tensors import DTYPES, Geometry, Unsupported, borrower_for, maker_for, span_of
from wholestep.torch._translation import Translation


def build_program(module: torch.fx.GraphModule, args: Sequence[Any], rehearsal: Rehearsal, backend: Backend) -> Program:
    """Raises `Unsupported`."""
    results, outside = rehearsal.results, [*rehearsal.inputs.values(), *rehearsal.cotangents.values()]
    by_storage = {ref.storage: ref for ref in outside}

    def passed_as(storage: int) -> Ref:
        if storage not in by_storage:
            raise Unsupported("uses a tensor that is not among the inputs of its graph")
        return by_storage[storage]

    translation = Translation(rehearsal.recording, passed_as)
    # Autograd keeps a gradient without copying it if it has the strides of its leaf.
    layouts = {at: Geometry.of(args[at]).without_gaps for at in rehearsal.gradients}
    written: list[int] = []  # the arguments that the program itself changes

    def program() -> list[Value]:
        outer = tape.origin
        try:
            translation.run()
            changed = [at for at, ref in rehearsal.inputs.items() if ref.storage in translation.written]
            written.extend(at for at in changed if at not in results.rewritten)
            arrays = [translation.memory_of(rehearsal.inputs[at].storage) for at in written]
            arrays += [output_array(translation, source) for source in results.sources]
            gradients = [
                ws.permute_dims(translation.read(x), layouts[at].order) for at, x in rehearsal.gradients.items()
            ]
            return [*(x._value for x in arrays), *translation.assumptions(), *(x._value for x in gradients)]
        finally:
            tape.origin = outer

    graph, taken = trace(program, [])
    if translation.number_inputs or any(generator is not None for generator in translation.key_inputs.values()):
        raise Unsupported("uses a number or a generator that is not among the inputs of its graph")

    # The program takes the tensors, then the constants, then any key. The joint graph takes the cotangents too.
    named = dict(zip(taken, graph.inputs, strict=True))
    by_placeholder = {storage: named[x] for x, storage in translation.storage_inputs.items() if x in named}
    read = [at for at, ref in rehearsal.inputs.items() if ref.storage in by_placeholder or at in written]
    keys = [x for x in taken if x in translation.key_inputs]
    constants = [x for x in taken if x not in translation.storage_inputs and x not in keys]

    def placeholder(ref: Ref) -> Value:
        return by_placeholder.get(ref.storage) or Value(ref.geometry.memory_shape, DTYPES[ref.dtype])

    inputs = [*(placeholder(rehearsal.inputs[at]) for at in read), *(named[x] for x in (*constants, *keys))]
    joint: Graph = dataclasses.replace(graph, inputs=(*inputs, *map(placeholder, rehearsal.cotangents.values())))
    overwritten = [position for position, at in enumerate(read) if at in written or at in results.rewritten]
    halves = cut_in_two(joint, len(rehearsal.cotangents), len(rehearsal.gradients), overwritten)
    donated = {output: read.index(at) for output, at in enumerate(written)}
    backward = Backward(
        graph=halves.backward,
        backend=backend,
        rerun=Rerun(module, bool(keys), torch.is_grad_enabled(), autocast_state(), results.finders),
        saved=[read[position] for position in halves.kept if position < len(read)],
        others=[position for position in halves.kept if position >= len(read)],
        residuals=len(halves.forward.outputs) - len(joint.outputs) + len(rehearsal.gradients),
        cotangents={at: _cotangent_reader(ref) for at, ref in rehearsal.cotangents.items()},
        gradients={at: maker_for(layouts[at], args[at].dtype) for at in rehearsal.gradients},
    )
    return Program(
        executable=compile_beside_pytorch(backend, halves.forward, donated),
        tensors=list(rehearsal.inputs),
        readers={at: _reader(args[at]) for at in read},
        constants=[dense(x.host()) for x in constants],
        draws=bool(keys),
        donated=donated,
        written=written,
        rewritten=results.rewritten,
        makers=[_maker(source) for source in results.sources],
        fetches=results.fetches,
        backward=backward if rehearsal.cotangents else None,
        leaves_grad_enabled=rehearsal.leaves_grad_enabled,
    )


def _reader(example: torch.Tensor) -> Callable[[torch.Tensor], Host]:
    """A tensor with gaps is passed as all the memory between its first element and its last."""
    if Geometry.of(example).is_dense:
        return borrower_for(example)
    read = borrower_for(span_of(example))
    return lambda tensor: read(span_of(tensor))


def _cotangent_reader(ref: Ref) -> Callable[[torch.Tensor], Host]:
    """Autograd may pass a cotangent with any strides."""
    order, read = (
        ref.geometry.order,
        borrower_for(torch.empty(ref.geometry.memory_shape, dtype=ref.dtype, device="meta")),
    )
    if order == sorted(order):
        return lambda tensor: read(tensor.contiguous())
    return lambda tensor: read(tensor.permute(order).contiguous())


def _maker(source: Any) -> Callable[[Host], Any]:
    if isinstance(source, Ref):
        return maker_for(source.geometry.without_gaps, source.dtype)
    return operator.methodcaller("item")
