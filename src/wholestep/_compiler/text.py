"""Plans and loops as text, for people. The form is free to change."""

import collections
import dataclasses
import linecache
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence

from wholestep._compiler import arena
from wholestep._compiler.expr import Buffer, Const, Expr, Op, walk
from wholestep._compiler.index import Affine, Axis, Clamp, Index, Load, Position, Quotient, Reduction
from wholestep._compiler.loops import For, Horizontal, If, Lane, Let, Statement, Variable, Write
from wholestep._compiler.plan import (
    Branch,
    CallHost,
    Contraction,
    Guard,
    Kernel,
    Plan,
    Repeat,
    RepeatWhile,
    Scatter,
    Step,
    unique,
)

_SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "eq": "==", "ne": "!=", "lt": "<", "le": "<="}


def kernel_name(kernel: Kernel) -> str:
    """Its kind and the sizes of its loops."""
    reductions = [expr for expr in kernel.expressions if isinstance(expr, Reduction)]
    inner = next((store.inner for store in kernel.stores if store.inner), ())
    if isinstance(kernel, Contraction):
        return f"contract {_sizes(kernel.axes)} over {_sizes(kernel.total.over)}"
    if isinstance(kernel, Scatter):
        return f"scatter {_sizes(kernel.axes)} over {_sizes(inner)}"
    if inner:
        return f"rows {_sizes(kernel.axes)} of {_sizes(inner)}"
    if reductions:
        return f"reduce {_sizes(kernel.axes)} over {_sizes(reductions[0].over)}"
    return f"map {_sizes(kernel.axes)}"


def plan_text(plan: Plan) -> str:
    names = _Names({buffer: f"output{n}" for n, buffer in enumerate(plan.outputs)})
    names.given |= {buffer: f"input{n}" for n, buffer in enumerate(plan.inputs)}
    scratch = arena.scratch(plan)
    names.given |= {buffer: f"scratch{n}" for n, buffer in enumerate(scratch)}
    fresh = [buffer for buffer in plan.outputs if buffer not in plan.inputs]
    in_place = len(plan.outputs) - len(fresh)
    summary = [
        f"kernels: {len(plan.kernels)}",
        f"inputs:  {sum(buffer.bytes for buffer in plan.inputs):,} bytes",
        f"outputs: {sum(buffer.bytes for buffer in fresh):,} bytes, besides the arrays written in place: {in_place}",
        f"scratch: {arena.place(plan.steps, scratch)[1]:,} bytes for {len(scratch)} buffers",
        "Values named t0, t1, ... and unnamed ones are inlined: they have no storage.",
    ]
    return "\n".join([*summary, "", *_steps(plan.steps, names)])


def loops_text(statements: Sequence[Statement], buffers: Mapping[Buffer, str] | None = None) -> str:
    return "\n".join(_statements(statements, _Names(buffers or {})))


class _Names:
    def __init__(self, buffers: Mapping[Buffer, str]) -> None:
        self.given: dict[object, str] = dict(buffers.items())
        self._counts: collections.Counter[str] = collections.Counter()

    def of(self, thing: object, prefix: str) -> str:
        if thing not in self.given:
            self.given[thing] = f"{prefix}{self._counts[prefix]}"
            self._counts[prefix] += 1
        return self.given[thing]

    def nested(self) -> "_Names":
        """Names for an inner block: what it defines is forgotten after it."""
        inner = _Names({})
        inner.given, inner._counts = dict(self.given), self._counts
        return inner

    def define(self, roots: Sequence[Expr], always: Iterable[Expr] = ()) -> Iterator[str]:
        """A line for each subexpression that is used twice, or that would make a line too deep to read."""
        exprs = walk(roots, lambda expr: expr not in self.given)
        uses = collections.Counter([*roots, *always, *always, *(arg for expr in exprs for arg in expr.args)])
        depth: dict[Expr, int] = {}
        for expr in exprs:
            depth[expr] = 1 + max((depth.get(arg, 0) for arg in expr.args), default=0)
            if expr.args and not isinstance(expr, Index) and (uses[expr] > 1 or depth[expr] > 6):
                text, depth[expr] = self.text(expr), 0
                yield f"{self.of(expr, 't')} = {text}"

    def text(self, expr: Expr) -> str:
        if expr in self.given:
            return self.given[expr]
        args = [self.text(arg) for arg in expr.args]
        match expr:
            case Const():
                return f"{expr.number:.7g}" if isinstance(expr.number, float) else str(expr.number)
            case Lane():
                return f"lane{expr.size}"
            case Axis() | Variable():
                return self.of(expr, "i" if isinstance(expr, Axis) else "acc")
            case Affine():
                terms = sorted(zip(args, expr.terms, strict=True), key=lambda term: -abs(term[1][1]))
                parts = [name if c == 1 else f"{c}*{name}" for name, (_, c) in terms]
                return " + ".join(parts + [str(expr.offset)] * (expr.offset != 0 or not parts)).replace("+ -", "- ")
            case Quotient():
                return f"(({args[0]}) // {expr.divisor})"
            case Clamp():
                return f"clamp({args[0]}, {expr.size})"
            case Position():
                return f"{expr.dtype}({args[0]})"
            case Load():
                return f"{self.of(expr.buffer, 'b')}[{args[0]}]"
            case Reduction():
                return f"{'sum' if expr.op == 'add' else expr.op}({args[0]} for {self.ranges(expr.over)})"
            case Horizontal():
                return f"{expr.op}_lanes({args[0]})"
            case Op(name=name) if name in _SIGNS:
                return f"({args[0]} {_SIGNS[name]} {args[1]})"
            case Op(name=name):
                return f"{expr.dtype if name == 'cast' else name}({', '.join(args)})"
        return f"{type(expr).__name__.lower()}({', '.join(args)})"

    def ranges(self, axes: Iterable[Axis]) -> str:
        return ", ".join(f"{self.text(axis)} < {axis.size}" for axis in axes)


def _steps(steps: Sequence[Step], names: _Names) -> Iterator[str]:
    for step in steps:
        match step:
            case Kernel():
                yield f"{kernel_name(step)}  ({step.flops:,} operations, {step.bytes:,} bytes)"
                yield from _indented(_kernel(step, _Names({b: names.of(b, "local") for b in step.reads + step.writes})))
            case Guard(check, least, greatest):
                yield f"guard {check.low} <= {names.of(least, 'b')} and {names.of(greatest, 'b')} < {check.high}"
            case CallHost():
                given, made = (", ".join(names.of(x, "b") for x in buffers) for buffers in (step.reads, step.writes))
                yield f"{step}: ({given}) -> ({made})"
            case Repeat(count, counter, body):
                yield f"repeat {count} times, counting in {names.of(counter, 'b')}:"
                yield from _indented(_steps(body, names))
            case RepeatWhile(flag, body):
                yield f"repeat while {names.of(flag, 'b')}:"
                yield from _indented(_steps(body, names))
            case Branch(flag, if_true, if_false):
                yield f"if {names.of(flag, 'b')}:"
                yield from _indented(_steps(if_true, names))
                if if_false:
                    yield "else:"
                    yield from _indented(_steps(if_false, names))
            case _:
                yield f"{step}:"
                yield from _indented(line for body in step.bodies for line in _steps(body, names))


def _kernel(kernel: Kernel, names: _Names) -> Iterator[str]:
    for file, line, phase in unique(kernel.origins):
        yield f"# {phase}, {os.path.basename(file)}:{line}: {linecache.getline(file, line).strip()}"
    if kernel.axes:
        yield f"for {names.ranges(kernel.axes)}:"
    yield from _indented(names.define([store.value for store in kernel.stores]))
    for store in kernel.stores:
        sign = f"{_SIGNS[kernel.op]}=" if isinstance(kernel, Scatter) and kernel.op else "="
        inner = f"  for {names.ranges(store.inner)}" if store.inner else ""
        yield f"  {names.of(store.buffer, 'b')}[{names.text(store.index)}] {sign} {names.text(store.value)}{inner}"


def _statements(statements: Sequence[Statement], names: _Names) -> Iterator[str]:
    for statement in statements:
        match statement:
            case Let(value):
                yield from names.define([value], always=[value])
            case Write(buffer, index, value):
                yield from names.define([value])
                yield f"{names.of(buffer, 'b')}[{names.text(index)}] = {names.text(value)}"
            case For(axis, body, carries, span):
                yield from (f"{names.text(carry.variable)} = {names.text(carry.first)}" for carry in carries)
                yield f"for {names.text(axis)} in {' to '.join(map(names.text, span)) if span else axis.size}:"
                inner = names.nested()
                yield from _indented(_statements(body, inner))
                yield from _indented(inner.define([carry.next for carry in carries]))
                yield from (f"  {names.text(carry.variable)} = {inner.text(carry.next)}" for carry in carries)
            case If(condition, then, otherwise):
                yield f"if {names.text(condition)}:"
                yield from _indented(_statements(then, names.nested()))
                if otherwise:
                    yield "else:"
                    yield from _indented(_statements(otherwise, names.nested()))
            case _:
                fields = (getattr(statement, field.name) for field in dataclasses.fields(statement))
                shown = (names.text(field) if isinstance(field, Expr) else str(field) for field in fields)
                yield f"{type(statement).__name__.lower()}({', '.join(shown)})"


def _indented(lines: Iterable[str]) -> Iterator[str]:
    return (f"  {line}" for line in lines)


def _sizes(axes: Sequence[Axis]) -> str:
    return "x".join(str(axis.size) for axis in axes) or "1"
