"""Export to an object file and a C header. The machine code comes from `_backends/cpu/standalone.py`."""

import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from wholestep import tree
from wholestep._array.record import Record
from wholestep._backends.cpu import standalone
from wholestep._base.errors import TraceError
from wholestep._base.files import atomic_write
from wholestep._graph.core import Host, all_nodes
from wholestep._graph.host import HostCall
from wholestep.export._c import names
from wholestep.export._c.folding import fold
from wholestep.export._c.header import Interface, Parameter, header, require_own_header
from wholestep.export._function import Function, Traced, checked_metadata, line_of, saving


def c(
    folder: str | os.PathLike[str],
    fn: Callable[..., Any],
    *examples: Any,
    name: str | None = None,
    target: str | None = None,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write a model, a function or a training step as `NAME.o` and `NAME.h`, for a C program to link.

    The header declares `int NAME(inputs..., outputs..., void *scratch)` and `NAME_SCRATCH_BYTES`.

    Args:
        folder: Where the two files go. It is made if it is missing.
        fn: A model, or a function of arrays. The arrays that it takes from outside are stored as they are now.
        examples: Its arguments. Each array in them becomes an input of that shape and dtype. An argument whose next
            value is among the results, such as a train state, is also stored, as `NAME_initial_state`.
        name: The name in C. It defaults to the function's own, or to "model".
        target: None for any processor of this architecture, "native" for this very processor, "x86-64" or "arm64"
            for any of that architecture, or an LLVM triple for another operating system.
        metadata: Text to put in the header's first comment.

    Raises:
        ArgumentError: The name is not one that C allows, the target is unknown, or `NAME.h` exists and is not
            from an earlier export.
        TraceError: The function calls back into Python. The message names the line.

    Example:
        >>> ws.export.c("build", nn.Linear(4, 2), np.zeros((1, 4), np.float32), name="linear")
    """
    name, metadata = names.function_name(name, getattr(fn, "__name__", "")), checked_metadata("export.c", metadata)
    processors = standalone.processors_for(target)
    stem = Path(folder, name)
    require_own_header(stem.with_suffix(".h"))
    function = Function("export.c", fn, examples)
    traced = function.trace()
    for node in all_nodes(traced.graph):
        if isinstance(node.primitive, HostCall):
            raise TraceError(
                f"export.c cannot export the operation at {line_of(node.origin)}: it calls back into Python. "
                "Move it out of the function, and pass its result in as an argument."
            )
    state = _state(function, traced)
    graph, weights = fold(traced.graph, traced.weights)
    first = [function.inputs[source].array._value.host() for source in sorted(state.values())]
    compiled = standalone.object_file(
        name,
        graph,
        weights,
        {output: len(weights) + source for output, source in state.items()},
        processors,
        {f"{name}_initial_state": _struct(first)} if state else {},
    )

    paths = [*(given.name for given in function.inputs), *traced.output_names]
    identifiers = names.parameter_names(paths, taken=[name, f"{name}_state", "scratch", *["state"] * bool(state)])
    parameters = list(
        map(Parameter, identifiers, (x.type for x in (*graph.inputs[len(weights) :], *graph.outputs)), paths)
    )
    inputs, outputs = parameters[: len(function.inputs)], parameters[len(function.inputs) :]
    machine = processors[0].triple + (f" ({processors[0].cpu})" if target == "native" else "")
    text = header(Interface(name, inputs, outputs, state, compiled.scratch_bytes, compiled.checks, machine, metadata))
    with saving(stem), atomic_write(stem.with_suffix(".o")) as code, atomic_write(stem.with_suffix(".h")) as source:
        code.write(compiled.code)
        source.write(text.encode())


def _state(function: Function, traced: Traced) -> dict[int, int]:
    """For each output that is the next value of an input, the position of that input.

    An argument is state if it is donated or holds a model, and the result or a part of it has the same form.
    """
    parts = [traced.result]
    for part in parts:
        parts += part if type(part) in (tuple, list) else part.values() if type(part) is dict else ()
    state: dict[int, int] = {}
    for argument, group in itertools.groupby(enumerate(function.inputs), lambda pair: pair[1].argument):
        example, inputs = function.examples[argument], dict(group)
        nodes = tree.leaves(example, is_leaf=lambda node: isinstance(node, Record))
        if argument not in function.parameters.donated and not any(isinstance(node, Record) for node in nodes):
            continue
        for part in parts:
            outputs = [leaf for leaf in tree.leaves(part) if type(leaf) is int]
            has_types = [traced.graph.outputs[n].type for n in outputs] == [given.type for given in inputs.values()]
            if has_types and tree.structure(part) == tree.structure(example) and state.keys().isdisjoint(outputs):
                state.update(zip(outputs, inputs, strict=True))
                break
    return state


def _struct(arrays: Sequence[Host]) -> bytes:
    """The bytes of a C struct with an array for each member. An empty array takes the room of one element."""
    members = [(f"member{n}", f"u{x.dtype.itemsize}", (max(x.size, 1),)) for n, x in enumerate(arrays)]
    struct = np.zeros((), np.dtype(members, align=True))
    for (member, bits, _), array in zip(members, arrays, strict=True):
        struct[member][: array.size] = np.ravel(array).view(bits)
    return struct.tobytes()
