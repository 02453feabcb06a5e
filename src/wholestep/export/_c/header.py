"""The C header of an exported function."""

import dataclasses
import json
import math
import os
import re
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from wholestep._base.errors import ArgumentError
from wholestep._base.files import reading
from wholestep._graph.core import Type
from wholestep._graph.indexing import Check
from wholestep._graph.scalar import is_float

SIGNATURE = "Written by wholestep"  # the first words of each header
_COLUMNS = 100


class Parameter(NamedTuple):
    name: str  # a C identifier
    type: Type
    path: str  # what Python calls it


@dataclasses.dataclass(frozen=True)
class Interface:
    name: str
    inputs: Sequence[Parameter]
    outputs: Sequence[Parameter]
    state: Mapping[int, int]  # from an output to the input whose next value it is
    scratch_bytes: int
    checks: Sequence[Check]
    target: str
    metadata: Mapping[str, str]

    @property
    def fields(self) -> list[Parameter]:
        """The members of the state's struct, in order."""
        return [self.inputs[source] for source in sorted(self.state.values())]


def require_own_header(path: Path) -> None:
    """Refuse to replace a header that someone has written by hand, as one beside their C sources may be."""
    if path.is_file():
        with reading(path), open(path, "rb") as file:
            start = file.read(_COLUMNS)
        if start and SIGNATURE.encode() not in start:
            raise ArgumentError(
                f"{path} was not written by an export, and would be lost. Choose another name or folder."
            )


def header(interface: Interface) -> str:
    name, macro = interface.name, interface.name.upper()
    sizes = [f"#define {macro}_{x.name.upper()}_SIZE {math.prod(x.type.shape)}" for x in _outside_state(interface)]
    parts = [
        _comment([f"{SIGNATURE} for {interface.target}. Link it with: cc main.c {name}.o -lm", *_notes(interface)]),
        f"#ifndef {macro}_WHOLESTEP_H\n#define {macro}_WHOLESTEP_H\n\n#include <stdbool.h>\n#include <stdint.h>",
        '#ifdef __cplusplus\nextern "C" {\n#endif',
        _comment(
            ["The bytes of working memory that a call needs, at any alignment. Calls that overlap each need their own."]
        )
        + f"\n#define {macro}_SCRATCH_BYTES {interface.scratch_bytes}",
        "\n".join([_comment(["The number of elements in each array."]), *sizes]),
        _function(interface),
        *(_state(interface) if interface.state else ()),
        "#ifdef __cplusplus\n}\n#endif\n\n#endif",
    ]
    return "\n\n".join(parts) + "\n"


def _notes(interface: Interface) -> list[str]:
    return [line for key, value in interface.metadata.items() for line in ("", f"{key}: {value}")]


def _function(interface: Interface) -> str:
    overlap = " An output that continues the state may be the very array of its input." if interface.state else ""
    lines = [
        "Arrays are dense and in row-major order. No output may overlap another array." + overlap,
        "The function allocates nothing, starts no thread, and keeps nothing between calls.",
        "",
        "It returns 0 on success." + (" If an index is out of range, it returns:" if interface.checks else ""),
    ]
    for number, check in enumerate(interface.checks, 1):
        place = f"{os.path.basename(check.origin.file)}:{check.origin.line}"
        lines.append(f"  {number} if an index at {place} is not from {check.low} to {check.high - 1}")
    parameters = [*(_declared(x, "const ") for x in interface.inputs), *map(_declared, interface.outputs)]
    return "\n".join([_comment(lines), f"int {interface.name}(", *parameters, "    void *scratch);"])


def _state(interface: Interface) -> list[str]:
    """A struct of the arrays that one call passes on to the next, and a function that updates it in place."""
    name, state = interface.name, interface.state
    members = [
        f"    {_element(x.type)} {x.name}[{max(math.prod(x.type.shape), 1)}]; {_shape(x)}" for x in interface.fields
    ]
    inputs = [(x, n in state.values()) for n, x in enumerate(interface.inputs)]
    outputs = [(interface.inputs[state[n]] if n in state else x, n in state) for n, x in enumerate(interface.outputs)]
    parameters = [_declared(x, "const ") for x, kept in inputs if not kept] + [
        _declared(x) for x, kept in outputs if not kept
    ]
    arguments = ", ".join([*(f"state->{x.name}" if kept else x.name for x, kept in (*inputs, *outputs)), "scratch"])
    call = textwrap.fill(
        f"return {name}({arguments});",
        _COLUMNS,
        initial_indent=" " * 4,
        subsequent_indent=" " * 8,
        break_on_hyphens=False,
        break_long_words=False,
    )
    return [
        "\n".join(
            [
                _comment(["The arrays that each call passes on to the next."]),
                "typedef struct {",
                *members,
                f"}} {name}_state;",
            ]
        ),
        _comment(["The state as it was at export. Copy it to begin."])
        + f"\nextern const {name}_state {name}_initial_state;",
        "\n".join(
            [
                _comment([f"{name}, with the state updated in place. A call that fails leaves the state as it was."]),
                f"static inline int {name}_update(",
                f"    {name}_state *state,",
                *parameters,
                "    void *scratch)",
                "{",
                call,
                "}",
            ]
        ),
    ]


def _outside_state(interface: Interface) -> list[Parameter]:
    inputs = [x for n, x in enumerate(interface.inputs) if n not in interface.state.values()]
    return [*inputs, *(x for n, x in enumerate(interface.outputs) if n not in interface.state)]


def _declared(parameter: Parameter, qualifier: str = "") -> str:
    return f"    {qualifier}{_element(parameter.type)} *{parameter.name}, {_shape(parameter)}"


def _shape(parameter: Parameter) -> str:
    return f"/* {_as_text(parameter.path)}: {parameter.type} */"


def _element(type_: Type) -> str:
    """C has no portable type for half precision, so that is passed as its bits."""
    if is_float(type_.dtype):
        return {2: "uint16_t", 4: "float", 8: "double"}[type_.dtype.itemsize]
    return "bool" if type_.dtype.kind == "b" else f"{type_.dtype.name}_t"


def _comment(paragraphs: Sequence[str]) -> str:
    lines = [
        line
        for text in paragraphs
        for line in textwrap.wrap(_as_text(text), _COLUMNS, break_long_words=False, break_on_hyphens=False) or [""]
    ]
    return (
        f"/* {lines[0]} */" if len(lines) == 1 else "\n".join(["/*", *(f" * {line}".rstrip() for line in lines), " */"])
    )


def _as_text(text: str) -> str:
    """Text that cannot end a comment or begin another. What could, or is not printable, is escaped as in JSON."""
    printable = "".join(c if c.isprintable() else json.dumps(c)[1:-1] for c in text)
    return re.sub(r"(?<=[*?])/|/(?=\*)", r"\\u002f", printable)
