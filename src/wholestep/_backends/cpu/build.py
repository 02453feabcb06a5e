"""Compiling a graph for a CPU: to an image that can be run, or to text that can be read."""

import functools
from collections.abc import Iterator, Mapping, Sequence

from wholestep._backends.cpu import native
from wholestep._backends.cpu.costs import is_brief
from wholestep._backends.cpu.generating import generating
from wholestep._backends.cpu.image import Failure, Image, Operand, Request, ScratchSpan
from wholestep._backends.cpu.module import LlvmModule
from wholestep._backends.cpu.processor import Processor
from wholestep._backends.cpu.schedule import cpu_plan
from wholestep._backends.cpu.sites import Sites
from wholestep._backends.cpu.steps import Group, Local, Stage
from wholestep._compiler import arena
from wholestep._compiler.pipeline import compiling
from wholestep._compiler.plan import HostArray, Kernel, Plan, Repeat, RepeatWhile, Scatter, all_steps
from wholestep._compiler.text import kernel_name, loops_text, plan_text
from wholestep._graph.attention import AttentionCall
from wholestep._graph.contraction import Conv, Product
from wholestep._graph.core import Graph, all_nodes


class Build:
    """The compilation of one graph. The plan is made at once, and the LLVM text and machine code on demand."""

    def __init__(self, graph: Graph, donated: Mapping[int, int], processor: Processor, *, timed: bool = False) -> None:
        self._graph, self._processor, self._timed = graph, processor, timed
        self.sites = Sites(graph)
        with compiling:
            self.plan = cpu_plan(graph, donated, processor)

    @functools.cached_property
    def module(self) -> LlvmModule:
        with compiling:
            return LlvmModule(self.plan, self._processor, timed=self._timed)

    def image(self) -> Image:
        with generating(self._processor) as generator:
            with compiling:
                self.module = module = LlvmModule(self.plan, self._processor, timed=self._timed, printed=generator.add)
            objects = generator.finish(module.callers)
        number = self.sites.number
        failures = [Failure(number(guard.check), guard.least.dtype.kind == "i") for guard in module.guards]

        def operands(arrays: Sequence[HostArray]) -> list[Operand]:
            return [(module.slots.get(buffer, -1), type_.shape, type_.dtype.name) for buffer, type_ in arrays]

        requests = [Request(number(x.call), operands(x.inputs), operands(x.outputs)) for x in module.host_calls]
        flags = module.uses_pool, is_brief(self.plan, self._processor), module.reenters, module.pauses_while_overwriting
        return Image(objects, scratch_places(self.plan, module), failures, requests, *flags)

    def describe(self) -> dict[str, str]:
        module = self.module
        with compiling:
            scheduled = module.scheduled
            loops = (f"{kernel_name(k)}  ({r.tasks} tasks)\n{loops_text(r.statements)}" for k, r in scheduled.items())
            texts = {"plan": plan_text(self.plan), "loops": "\n\n".join(loops), "source": self.module.source}
        return texts | {"assembly": native.assembly(self.module.source, self._processor)}

    def features(self) -> Iterator[str]:
        """Labels for the kinds of code in the program, which the fuzzer counts. Nothing else depends on them."""
        for step in all_steps(self.plan.steps):
            kinds = {
                Stage: ("row block", "threaded"),
                Group: ("shared join", "threaded"),
                Scatter: ("scatter",),
                Repeat: ("scan",),
                RepeatWhile: ("while",),
            }
            yield from kinds.get(type(step), ())
            if isinstance(step, Kernel):
                code = self.module.code[step]
                yield from ("edge tile",) * code.has_edge_tile + ("threaded",) * (code.tasks > 1)
        if any(isinstance(node.primitive, Conv) for node in self._graph.nodes):
            yield "convolution"
        for primitive in (node.primitive for node in all_nodes(self._graph)):
            if isinstance(primitive, AttentionCall):
                yield "blocked attention"
            if isinstance(primitive, Product) and primitive.operand_dtype is not None:
                yield "bfloat16 product"


def scratch_places(plan: Plan, module: LlvmModule) -> list[ScratchSpan]:
    offsets, _ = arena.place(plan.steps, [buffer for buffer in module.scratch if not isinstance(buffer, Local)])
    for stage in all_steps(plan.steps):
        if isinstance(stage, Stage):
            written = dict.fromkeys(buffer for step in stage.body for buffer in step.writes)
            offsets |= arena.place(stage.body, [buffer for buffer in written if isinstance(buffer, Local)])[0]
    return [ScratchSpan(offsets[buffer], buffer.bytes, isinstance(buffer, Local)) for buffer in module.scratch]
