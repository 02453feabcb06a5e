"""A scheduled program as text, for people."""

import textwrap
from collections.abc import Iterator, Sequence

from wholestep._backends.gpu.program import GpuProgram, Launch
from wholestep._compiler.plan import Branch, Repeat, RepeatWhile, Step
from wholestep._compiler.text import kernel_name, loops_text


def program_text(program: GpuProgram) -> str:
    return "\n".join(_sections(program.steps))


def _sections(steps: Sequence[Step]) -> Iterator[str]:
    for step in steps:
        if isinstance(step, Launch):
            shared = f", {sum(buffer.bytes for buffer in step.shared)} shared bytes" if step.shared else ""
            unless = "" if step.condition is None else ", conditional"
            yield f"launch {kernel_name(step.kernel)}: {step.group.size} x {step.thread.size} threads{shared}{unless}"
            yield textwrap.indent(loops_text(step.body), "  ")
        elif not step.bodies:
            yield str(step)
        for heading, body in zip(_headings(step), step.bodies, strict=True):
            yield from [heading] if body else []
            yield from (textwrap.indent(section, "  ") for section in _sections(body))


def _headings(step: Step) -> list[str]:
    match step:
        case Repeat():
            return [f"repeat {step.count} times:"]
        case RepeatWhile():
            return ["repeat while the host reads true:"]
        case Branch():
            return ["if the host reads true:", "else:"]
    return []
