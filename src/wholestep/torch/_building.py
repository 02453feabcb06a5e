"""From a captured call to a step that can repeat it."""

import dataclasses
import functools

import numpy as np
import torch

import wholestep as ws
from wholestep._array.standins import StandIn
from wholestep._graph.core import Graph, Value, tape, trace
from wholestep._graph.pruning import prune
from wholestep._transforms.placement import dense
from wholestep._transforms.prologue import ARGUMENTS, Prologue
from wholestep._transforms.reads.objects import is_users_function
from wholestep._transforms.reads.walk import item_location
from wholestep._transforms.reads.watch import Watch, is_same
from wholestep.torch._arguments import Arguments
from wholestep.torch._capture import Capture
from wholestep.torch._differentiable import LEAVES_BACKWARD, can_be_differentiated
from wholestep.torch._effects import changes
from wholestep.torch._gradients import Gradients
from wholestep.torch._inputs import Inputs
from wholestep.torch._outputs import SCHEDULER_IS_EARLY, Outputs
from wholestep.torch._recording import EARLIER_GRAPH, Recording, Ref
from wholestep.torch._step import Step, TensorWatch
from wholestep.torch._tensors import Unsupported
from wholestep.torch._translation import Translation


def build_step(name: str, captured: Capture) -> Step:
    """Raises `Unsupported`."""
    _require_repeatable(captured)
    recording, inputs = captured.recording, Inputs(captured)
    outputs, translation = Outputs(captured, inputs), Translation(recording, inputs.ref, inputs.is_fixed)
    with_graphs = [*outputs.needs_graph.values()]
    if outputs.shared and (recording.accumulated or not with_graphs):
        outputs = Outputs(captured, inputs, outputs.shared)
    known = {id(holder.before.tensor) for holder in inputs.holders}
    if any(id(leaf) not in known and inputs.is_fixed(recording.ref(leaf).storage) for leaf in recording.accumulated):
        raise Unsupported("stores the gradient of a tensor that none of its variables leads to")
    if recording.enters_earlier_graph and (inputs.replaced or any(before.node for before in captured.given)):
        raise Unsupported(EARLIER_GRAPH)
    graph, taken, updated = _traced(recording, translation, outputs)
    storages, numbers, keys = translation.storage_inputs, translation.number_inputs, translation.key_inputs
    if any(step in captured.late for step in (*numbers.values(), *recording.numbers.pinned)):
        raise Unsupported(SCHEDULER_IS_EARLY)
    if captured.observer.reseeds and keys and not recording.draws.only_repeat():
        raise Unsupported("sets the state of a random number generator")
    changed = [before.tensor for before in inputs.fixed if recording.position_of(before.data) in updated]
    trains = bool(recording.accumulated) or any(tensor.requires_grad for tensor in changed)
    if trains and can_be_differentiated(with_graphs, recording.first_node):
        raise Unsupported("returns or keeps a tensor that its caller could still differentiate. Detach that")
    if with_graphs and not trains:
        # To run the function again must change nothing. It would also apply a hook twice, or count a path twice.
        is_plain = not any(before.node or any(before.hooks) for before, _ in inputs.holders)
        if updated or keys or outputs.effects or outputs.gradients or not is_plain:
            raise Unsupported(LEAVES_BACKWARD)

    # The program takes the fixed tensors and the constants, then the movable tensors, the numbers and the keys.
    # Last comes the memory for each new gradient.
    movable = {x: at for x in taken if x in storages and (at := inputs.movable_at(storages[x])) is not None}
    given_numbers, given_keys = [x for x in taken if x in numbers], [x for x in taken if x in keys]
    fixed = [x for x in taken if x not in movable and x not in numbers and x not in keys]
    order = [*fixed, *movable, *given_numbers, *given_keys]
    position = {storages[x]: at for at, x in enumerate(order) if x in storages}
    named = dict(zip(taken, graph.inputs, strict=True))
    arrays = [recording.numbers.derived(functools.partial(np.array, dtype=x.dtype), numbers[x]) for x in given_numbers]
    gradients = Gradients(outputs.gradients)
    spaces = [Value(*type_) for type_ in gradients.types]
    names = [inputs.name_of(storages[x]) if x in storages else "a number or a constant" for x in order]
    donated = [*(position[storage] for storage in updated), *range(len(order), len(order) + len(spaces))]
    memory = [
        x for storage in updated if inputs.is_fixed(storage) and (x := recording.storages[storage].outside) is not None
    ]
    step = Step(
        name=name,
        graph=prune(dataclasses.replace(graph, inputs=(*(named[x] for x in order), *spaces))),
        input_names=[*names, *["a gradient"] * len(spaces)],
        donated=dict(enumerate(donated)),
        watch=_watch(captured, inputs),
        tensors=TensorWatch(inputs.fixed, inputs.unnamed, recording.accumulated),
        same_arguments=inputs.same_arguments,
        prologue=Prologue(
            recording.numbers, arrays, without={ARGUMENTS, *recording.numbers.from_tensors, *captured.late}
        ),
        fixed=[inputs.memory(storages[x]) if x in storages else dense(x.host()) for x in fixed],
        movables=inputs.movables,
        read=list(movable.values()),
        written=[at for x, at in movable.items() if storages[x] in updated],
        written_memory=(sorted(x.data_ptr() for x in memory), sorted(x.data_ptr() + x.nbytes() for x in memory)),
        generators=[keys[x] for x in given_keys],
        gradients=gradients,
        changed=changed,
        makers=outputs.makers,
        needs_graph=[] if trains else [*outputs.needs_graph],
        effects=outputs.effects,
        result=outputs.result,
        varying=[*captured.substitutes.locations, *inputs.varying],
    )
    for node in filter(None, (tensor.grad_fn for tensor in with_graphs)) if not trains else ():
        node.register_prehook(step.note_backward)
    return step


def _require_repeatable(captured: Capture) -> None:
    recording, observer = captured.recording, captured.observer
    if problems := [*filter(None, [observer.lasting_effect()]), *recording.problems]:
        raise min(problems, key=lambda problem: problem.may_pass)
    if overwritten := captured.substitutes.overwritten:
        raise Unsupported(changes(overwritten))
    for check in observer.walk.contents.values():
        if not check.holds():
            raise Unsupported(changes(check.name), may_pass=isinstance(check.subject, dict | set))
    before, after = captured.arguments, Arguments(captured.arguments.args, captured.arguments.kwargs)
    if captured.changed_containers() or not is_same((*after.tensors, *after.others), (*before.tensors, *before.others)):
        raise Unsupported("changes a container that it is given")


def _traced(recording: Recording, translation: Translation, outputs: Outputs) -> tuple[Graph, list[Value], list[int]]:
    """The graph, the placeholders and constants behind its inputs, and the storages from outside that it updates."""
    updated: list[int] = []

    def program() -> list[Value]:
        outer = tape.origin
        try:
            translation.run()
            updated.extend(sorted(s for s in translation.written if recording.storages[s].outside is not None))
            arrays = [*map(translation.memory_of, updated), *(output_array(translation, x) for x in outputs.sources)]
            return [*(x._value for x in arrays), *translation.assumptions()]
        finally:
            tape.origin = outer

    graph, taken = trace(program, [])
    # A storage that is overwritten without being read is still an input, whose memory its output takes.
    read = set(taken)
    unread = [x for x, storage in translation.storage_inputs.items() if storage in updated and x not in read]
    return dataclasses.replace(graph, inputs=(*graph.inputs, *unread)), [*taken, *unread], updated


def output_array(translation: Translation, source: Ref | StandIn) -> ws.Array:
    if isinstance(source, Ref):
        return ws.permute_dims(translation.read(source), source.geometry.without_gaps.order)
    return translation.number(source._step)


def _watch(captured: Capture, inputs: Inputs) -> Watch:
    walk, covers = captured.observer.walk, captured.substitutes.covers
    values = {place: x for place, x in walk.values.values() if place not in inputs.replaced and not covers(place, x)}
    # People patch the functions that PyTorch's layers call, as to change how attention is computed.
    called = set(map(id, captured.recording.called))
    for name, function in (functions := vars(torch.nn.functional)).items():
        if id(function) in called or is_users_function(function):
            values[item_location(functions, name, f"torch.nn.functional.{name}")] = function
    return Watch(values, [*walk.contents.values(), *captured.recording.checks], None)
