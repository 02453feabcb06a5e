"""Running one program on a back end, and cutting one that fails down to its fault."""

import dataclasses
import traceback
from typing import NamedTuple

import numpy as np

import wholestep as ws
from tests.fuzz.program import drawn, example_by_example
from tests.fuzz.reference import ULPS, Reference
from wholestep._backends import devices
from wholestep._graph.verify import verify


class Outcome(NamedTuple):
    kind: str | None = None  # of the fault. Faults of one kind probably have one cause
    detail: str = ""
    features: frozenset = frozenset()


def open_backend(device):
    if device != "cpu":
        return devices.backend(device)
    from wholestep._backends.cpu.backend import CpuBackend

    return CpuBackend(guard=True)


def lowered(program, vmap=ws.vmap):
    """(graph, donated, inputs)"""
    function, inputs, donate = program.load(vmap)
    _, graph, donated, inputs = ws.jit(function, device="interpreter", donate=donate)._lower(*inputs)
    verify(graph)
    return graph, donated, inputs


def check(program, backend, ulps=ULPS):
    """The outcome of compiling and running a program. `ulps` allows for a device with rougher arithmetic."""
    try:
        graph, donated, inputs = lowered(program)
        try:
            executable = backend.compile(graph, donated)
        except ws.DeviceError:
            return Outcome(features=frozenset(["refused"]))  # as a GPU may a dtype that it lacks
        plain_graph, _, plain_inputs = (
            lowered(program, example_by_example) if program.is_mapped else (graph, {}, inputs)
        )
        try:
            reference = Reference(plain_graph, plain_inputs, ulps)
        except ws.BoundsError:
            reference = None
        outcome = _judge(graph, donated, inputs, executable, backend, reference)
        reached = {program.derivative, *outcome.features, *getattr(executable, "features", ())}
        return outcome._replace(features=frozenset(reached | ({"donation"} if donated else set())))
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        return Outcome(f"{type(error).__name__} in {place.name}", traceback.format_exc(limit=-4))


def _judge(graph, donated, inputs, executable, backend, reference):
    outputs, after = _run(executable, inputs, backend, threads=2)
    if (outputs is None) != (reference is None):
        return Outcome("bad index", f"BoundsError was {'not ' * (reference is None)}raised")
    for position, (old, new) in enumerate(zip(inputs, after, strict=True)):
        if (outputs is None or position not in donated.values()) and old.tobytes() != new.tobytes():
            return Outcome("input written", f"input {position} of the graph was changed")
    if outputs is None:
        return Outcome(features=frozenset(["bad index"]))
    if [(y.shape, y.dtype) for y in outputs] != [y.type for y in graph.outputs]:
        return Outcome("wrong type", str([(y.shape, y.dtype) for y in outputs]))
    if mismatch := reference.mismatch(outputs):
        return Outcome("wrong value", mismatch)
    again, _ = _run(executable, inputs, backend, threads=1)
    if [y.tobytes() for y in outputs] != [y.tobytes() for y in again]:
        return Outcome("not repeatable", "a second run, on one thread, gave other bits")
    return Outcome()


def _run(executable, inputs, backend, threads):
    """The outputs, or None for a bad index, and what the inputs hold afterwards."""
    given, before = tuple(backend.upload(x.copy()) for x in inputs), ws.get_num_threads()
    ws.set_num_threads(threads)
    try:
        outputs = [np.asarray(y) for y in executable.run(given)]
    except ws.BoundsError:
        outputs = None
    finally:
        ws.set_num_threads(before)
    return outputs, [np.asarray(x) for x in given]


def minimise(program, outcome, run):
    """A program that fails in the same way under `run`, and that no one step makes simpler, with its outcome."""
    tried = {program.source}
    while True:
        for simpler in _simplifications(program):
            if simpler.source not in tried:
                tried.add(simpler.source)
                if (found := run(simpler)).kind == outcome.kind:
                    program, outcome = simpler, found
                    break
        else:
            return program, outcome


def _simplifications(program):
    """Each is smaller than the program, and the boldest come first."""
    for derivative in {"none": [], "grad": ["none"]}.get(program.derivative, ["none", "grad"]):
        yield program.changed(derivative=derivative)
    yield program.changed(donated=frozenset())
    values = [statement for statement in program.statements if statement.var]
    yield from (program.changed(outputs=(statement.var,)) for statement in values)
    if len(program.outputs) > 1:
        yield from (program.changed(outputs=tuple(y for y in program.outputs if y != gone)) for gone in program.outputs)
    for seed, gone in enumerate(reversed(values)):
        rest = tuple(statement for statement in program.statements if statement != gone)
        yield program.changed(inputs=(*program.inputs, drawn(gone.var, seed)), statements=rest)
    for x in program.inputs:
        yield dataclasses.replace(program, constant=program.constant | {x.name})


def report(program, outcome, device):
    comment = "".join(f"# {line}\n" for line in f"{outcome.kind}: {outcome.detail}".splitlines())
    return comment + program.reproduction(device)
