"""A whole plan as one LLVM module: a function for each distinct kernel, and `@steps`, which calls them in order.

`entry` has the functions that are called from outside. Their table of addresses has a word for each buffer: the
inputs, the outputs that are not inputs, and then `LlvmModule.scratch`.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from wholestep._backends.cpu import entry, printer, reentry, system
from wholestep._backends.cpu.calls import Call, Calls
from wholestep._backends.cpu.image import STOPPED, STOPPED_AFTER_OVERWRITING
from wholestep._backends.cpu.processor import Processor
from wholestep._backends.cpu.scalars import scalar_type
from wholestep._backends.cpu.schedule import schedule
from wholestep._backends.cpu.steps import Group, Local, ScheduledKernel, Stage
from wholestep._base import progress
from wholestep._compiler.expr import Buffer
from wholestep._compiler.forms import form_of, once_per_form
from wholestep._compiler.index import Parameter
from wholestep._compiler.plan import (
    Branch,
    CallHost,
    Guard,
    Kernel,
    Plan,
    Repeat,
    Repetition,
    Step,
    all_steps,
    unique,
)

# Work is counted in operations plus bytes touched. After this much of it, a loop reads the clock to see whether
# signal handlers are due. That is at least 10 microseconds of work, and at most a fraction of a second.
_WORK_BETWEEN_CLOCK_READS = 2**22
_WORK_OF_A_CALL = 64
# A stretch of steps with more work than this reads the clock too, so that a slow iteration does not delay a signal.
_MAX_WORK_WITHOUT_POLL = 2**28


class _Variant(NamedTuple):
    """All that a kernel's function depends on."""

    form: Kernel
    processor: Processor
    block: Parameter | None
    is_read_only: tuple[bool, ...]  # for each buffer

    def scheduled(self) -> ScheduledKernel:
        read_only = set(itertools.compress(self.form.buffers, self.is_read_only))
        return schedule(self.form, self.processor, self.block, read_only)


class KernelCode(NamedTuple):
    function: printer.Function
    tasks: int
    has_edge_tile: bool


class LlvmModule:
    """If `timed`, each of `timers` adds the nanoseconds that it takes to a word of the exported array `@times`.

    `printed` is called with each distinct kernel as soon as its text is ready. A `standalone` module is for a program
    without Python: it runs on one thread, never looks for signals, and leaves the entry point to its caller.
    """

    def __init__(
        self,
        plan: Plan,
        processor: Processor,
        *,
        timed: bool = False,
        standalone: bool = False,
        printed: Callable[[printer.Function], None] = lambda _: None,
    ) -> None:
        self._processor, self._printed, self._standalone = processor, printed, standalone
        self._read_only = set(plan.inputs).difference(plan.outputs)
        external = unique([*plan.inputs, *plan.outputs])
        used = (buffer for step in all_steps(plan.steps) for buffer in step.writes)
        self.slots = {buffer: slot for slot, buffer in enumerate(unique([*external, *used]))}
        self.scratch = list(self.slots)[len(external) :]
        self.guards: list[Guard] = []
        self.host_calls: list[CallHost] = []
        self.uses_pool = self.reenters = self.pauses_while_overwriting = False
        self._donated = set(plan.inputs).intersection(plan.outputs)
        self._has_overwritten = False  # whether the code so far may have written a donated input
        self._loop_depth = 0
        self._work_since_poll = 0
        self.code: dict[Kernel, KernelCode] = {}
        self.timers = [step for step in all_steps(plan.steps) if timed and isinstance(step, Kernel | Stage)]
        self._variants: dict[Kernel, _Variant] = {}
        self._kernels: dict[str, printer.Function] = {}
        self._parts = [system.mode_functions(processor), *([] if standalone else [entry.source(len(external))])]
        if timed:
            self._parts.append(entry.TIMER_SOURCE)
            self._parts.append(f"@times = global [{len(self.timers) + 1} x i64] zeroinitializer")
        self._calls = Calls()
        self._lines: list[str] = []
        self._names = 0
        self._steps(plan.steps, None)
        self._define(f"i64 @steps({entry.PARAMETERS}, ptr %host)", [*self._lines, "  ret i64 0"])
        self._parts.append(self._calls.source)
        self._parts += [reentry.SOURCE] * self.reenters + [system.clock_function(processor)] * (self.reenters or timed)

    @functools.cached_property
    def scheduled(self) -> dict[Kernel, ScheduledKernel]:
        """The loops of each kernel, over the buffers of its form. They are large, so they are made on demand."""
        scheduled = functools.cache(_Variant.scheduled)
        return {kernel: scheduled(variant) for kernel, variant in self._variants.items()}

    @property
    def callers(self) -> str:
        """The text of everything but the kernels."""
        return "\n".join([*self._parts, ""])

    @property
    def source(self) -> str:
        return self.callers + printer.module_text(internal=list(self._kernels.values()))

    def _define(self, signature: str, lines: Sequence[str]) -> None:
        """These functions only make calls, so LLVM's quick instruction selector will do."""
        self._parts.append(
            "\n".join([f"define internal {signature} nounwind noinline optnone {{", "entry:", *lines, "}\n"])
        )

    def _name(self, prefix: str) -> str:
        self._names += 1
        return f"{prefix}{self._names}"

    def _steps(self, steps: Sequence[Step], block: Parameter | None) -> None:
        for step in steps:
            self._has_overwritten |= not self._donated.isdisjoint(step.writes)
            self._clock(step, -1)
            match step:
                case Group() if self.timers or self._standalone:  # its steps are timed apart, or have no join to share
                    self._steps(step.body, block)
                case Kernel() | Stage() | Group():
                    self._add_call(step, block)
                case Guard():
                    self._guard(step)
                case CallHost():
                    self.host_calls.append(step)
                    self._reenter(f"@reenter(ptr %host, i64 {len(self.host_calls)})")
                case Repetition():
                    self._loop(step, block)
                case Branch():
                    self._branch(step, block)
            self._clock(step, 1)
            if block is None and isinstance(step, Kernel | Stage | Group) and not self._standalone:
                self._work_since_poll += _work([step])
                # Outside loops, a program that has begun to overwrite its inputs is left to finish.
                if self._work_since_poll > _MAX_WORK_WITHOUT_POLL and (self._loop_depth or not self._has_overwritten):
                    self._work_since_poll = 0
                    self._reenter("@poll(ptr %host)")

    def _iteration(self, body: Sequence[Step]) -> None:
        """The body of a loop, after which signal handlers get a chance to run if enough work has been done."""
        self._loop_depth += 1
        self._steps(body, None)
        self._loop_depth -= 1
        if self._standalone:
            return
        name = self._name("work")
        self._lines += [
            f"  %{name}.at = getelementptr %Host, ptr %host, i64 0, i32 {reentry.WORK_FIELD}",
            f"  %{name}.before = load i64, ptr %{name}.at",
            f"  %{name}.after = add i64 %{name}.before, {min(_work(body), _WORK_BETWEEN_CLOCK_READS)}",
            f"  store i64 %{name}.after, ptr %{name}.at",
            f"  %{name}.enough = icmp uge i64 %{name}.after, {_WORK_BETWEEN_CLOCK_READS}",
            f"  br i1 %{name}.enough, label %{name}.poll, label %{name}.end",
            f"{name}.poll:",
        ]
        self._reenter("@poll(ptr %host)")
        self._lines += [f"  br label %{name}.end", f"{name}.end:"]

    def _reenter(self, call: str) -> None:
        """Call a function of `reentry`, and return if it says to stop."""
        self.reenters, name = True, self._name("reentry")
        self.pauses_while_overwriting |= self._has_overwritten
        self._lines += [
            f"  %{name}.stops = call i1 {call}",
            f"  br i1 %{name}.stops, label %{name}.stop, label %{name}.end",
            f"{name}.stop:",
            f"  ret i64 {STOPPED_AFTER_OVERWRITING if self._has_overwritten else STOPPED}",
            f"{name}.end:",
        ]

    def _clock(self, step: Step, sign: int) -> None:
        if step in self.timers:
            total = f"getelementptr (i64, ptr @times, i64 {self.timers.index(step)})"
            self._lines.append(f"  call void @clock(ptr {total}, i64 {sign})")

    def _add_call(self, step: Step, block: Parameter | None) -> None:
        call = self._call_of(step, block)
        self.uses_pool |= call.tasks > 1 and not self._standalone
        self._calls.add(self._lines, call, in_stage=block is not None)

    def _call_of(self, step: Step, block: Parameter | None) -> Call:
        if isinstance(step, Group):
            return self._calls.group([self._call_of(member, block) for member in step.body])
        if isinstance(step, Stage):
            return self._stage(step)
        assert isinstance(step, Kernel)
        return self._kernel(step, block)

    def _kernel(self, kernel: Kernel, block: Parameter | None) -> Call:
        is_read_only = tuple([buffer in self._read_only for buffer in kernel.buffers])
        self._variants[kernel] = variant = _Variant(form_of(kernel), self._processor, block, is_read_only)
        self.code[kernel] = function, tasks, _ = _code(variant)
        if (name := function.name) not in self._kernels:
            self._kernels[name] = function
            progress.report(f"printing kernel {len(self._kernels)}")
            self._printed(function)
        return Call(name, [self.slots[buffer] for buffer in kernel.buffers], tasks)

    def _stage(self, stage: Stage) -> Call:
        outer, self._lines = self._lines, []
        self._steps(stage.body, stage.block)
        name = self._name("@stage")
        start = [
            f"  %first = mul i64 %begin, {stage.chunk_size}",
            f"  %whole = mul i64 %end, {stage.chunk_size}",
            f"  %short = icmp ugt i64 %whole, {stage.block.size}",
            f"  %stop = select i1 %short, i64 {stage.block.size}, i64 %whole",
            "  br label %top\ntop:\n  %row_block = phi i64 [%first, %entry], [%following, %bottom]",
        ]
        end = [
            "  br label %bottom\nbottom:",
            "  %following = add i64 %row_block, 1\n  %again = icmp ult i64 %following, %stop",
            "  br i1 %again, label %top, label %done\ndone:\n  ret void",
        ]
        self._define(f"void {name}({printer.PARAMETERS})", [*start, *self._lines, *end])
        self._lines = outer
        return Call(name, (), stage.chunks)

    def _pointer(self, buffer: Buffer) -> str:
        name = self._name("%p")
        self._lines.append(f"  {name}.at = getelementptr ptr, ptr %addresses, i64 {self.slots[buffer]}")
        if isinstance(buffer, Local):
            self._lines.append(f"  {name}.offset = load i64, ptr {name}.at")
            self._lines.append(f"  {name} = getelementptr i8, ptr %local, i64 {name}.offset")
        else:
            self._lines.append(f"  {name} = load ptr, ptr {name}.at")
        return name

    def _guard(self, guard: Guard) -> None:
        """The values are compared as 128-bit integers, which hold every dtype and both limits."""
        self.guards.append(guard)
        name, kind = self._name("guard"), scalar_type(guard.least.dtype)
        widen = "sext" if guard.least.dtype.kind == "i" else "zext"
        report = []
        for word, buffer in ((2, guard.least), (1, guard.greatest)):
            place = self._pointer(buffer)
            self._lines.append(f"  %{name}.raw{word} = load {kind}, ptr {place}")
            self._lines.append(f"  %{name}.wide{word} = {widen} {kind} %{name}.raw{word} to i128")
            report += [
                f"  %{name}.word{word} = trunc i128 %{name}.wide{word} to i64",
                f"  %{name}.at{word} = getelementptr i64, ptr %addresses, i64 -{word}",
                f"  store i64 %{name}.word{word}, ptr %{name}.at{word}",
            ]
        self._lines += [
            f"  %{name}.low = icmp slt i128 %{name}.wide2, {guard.check.low}",
            f"  %{name}.high = icmp sge i128 %{name}.wide1, {guard.check.high}",
            f"  %{name}.bad = or i1 %{name}.low, %{name}.high",
            f"  br i1 %{name}.bad, label %{name}.fail, label %{name}.pass",
            f"{name}.fail:",
            *report,
            f"  ret i64 {len(self.guards)}",
            f"{name}.pass:",
        ]

    def _loop(self, loop: Repetition, block: Parameter | None) -> None:
        name, control = self._name("loop"), self._pointer(loop.control)
        if isinstance(loop, Repeat):
            start = [f"  store i32 0, ptr {control}"]
            test = [
                f"  %{name}.iteration = load i32, ptr {control}",
                f"  %{name}.next = add i32 %{name}.iteration, 1",
                f"  store i32 %{name}.next, ptr {control}",
                f"  %{name}.again = icmp ult i32 %{name}.next, {loop.count}",
            ]
        else:
            start = []
            test = [f"  %{name}.byte = load i8, ptr {control}", f"  %{name}.again = icmp ne i8 %{name}.byte, 0"]
        self._lines += [*start, f"  br label %{name}", f"{name}:"]
        if block:  # Only the calling thread may run signal handlers.
            self._steps(loop.body, block)
        else:
            self._iteration(loop.body)
        self._lines += [*test, f"  br i1 %{name}.again, label %{name}, label %{name}.end", f"{name}.end:"]

    def _branch(self, branch: Branch, block: Parameter | None) -> None:
        name, flag = self._name("branch"), self._pointer(branch.flag)
        self._lines += [
            f"  %{name}.byte = load i8, ptr {flag}",
            f"  %{name}.flag = icmp ne i8 %{name}.byte, 0",
            f"  br i1 %{name}.flag, label %{name}.true, label %{name}.false",
        ]
        for side, steps in (("true", branch.if_true), ("false", branch.if_false)):
            self._lines.append(f"{name}.{side}:")
            self._steps(steps, block)
            self._lines.append(f"  br label %{name}.end")
        self._lines.append(f"{name}.end:")


@once_per_form
def _code(variant: _Variant) -> KernelCode:
    scheduled = variant.scheduled()
    return KernelCode(printer.function(scheduled), scheduled.tasks, scheduled.has_edge_tile)


def _work(steps: Sequence[Step]) -> int:
    """Roughly the work of running the steps once. A loop among them counts as one iteration, and polls for itself."""
    total = _WORK_OF_A_CALL
    for step in steps:
        if isinstance(step, Kernel):
            total += _WORK_OF_A_CALL + form_of(step).flops + form_of(step).bytes
        else:
            total += max(map(_work, step.bodies), default=0) * (step.count if isinstance(step, Stage) else 1)
    return total
