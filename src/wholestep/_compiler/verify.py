"""The verifiers of the plan and loop levels. A failure is a fault in the compiler, caught before any code runs."""

from collections.abc import Collection, Sequence

from wholestep._compiler.expr import Buffer, Expr, walk
from wholestep._compiler.forms import once_per_form
from wholestep._compiler.index import Axis, Clamp, Load, Parameter, Quotient, Reduction
from wholestep._compiler.loops import For, If, Lane, Let, Statement, Write
from wholestep._compiler.plan import Branch, Contraction, Kernel, Plan, Repeat, RepeatWhile, Step


def verify_plan(plan: Plan) -> None:
    written = _verify_steps(plan.steps, set(plan.inputs))
    assert all(buffer in written or not buffer.size for buffer in plan.outputs), "an output is never written"
    changed = {buffer for step in plan.steps for buffer in step.writes}
    assert changed.intersection(plan.inputs).issubset(plan.outputs), "an input is written that was not donated"


def _verify_steps(steps: Sequence[Step], written: set[Buffer]) -> set[Buffer]:
    for step in steps:
        if isinstance(step, Repeat):
            written = _verify_steps(step.body, written | {step.counter})
        elif isinstance(step, RepeatWhile):
            assert step.flag in written, "a loop tests a flag that was never written"
            written = _verify_steps(step.body, written)
        elif isinstance(step, Branch):
            assert step.flag in written, "a branch tests a flag that was never written"
            written = _verify_steps(step.if_true, set(written)) & _verify_steps(step.if_false, set(written))
        else:
            assert written.issuperset(step.reads), "a step reads a buffer that was never written"
            written.update(step.writes)
            if isinstance(step, Kernel):
                verify_kernel(step)
    return written


@once_per_form
def verify_kernel(kernel: Kernel) -> None:
    for store in kernel.stores:
        loops = {*kernel.axes, *store.inner}
        unbound = (store.index.axes | store.value.axes) - loops
        assert all(isinstance(axis, Parameter) for axis in unbound), "a store uses an axis that no loop runs over"
        assert store.index.axes.issuperset(kernel.axes), "parallel points store to the same element"
        assert store.value.dtype == store.buffer.dtype, "a store has the wrong dtype"
    for access in kernel.accesses:
        # The bounds of an index with a division are not tight, since its terms are not independent.
        if not any(isinstance(atom, Quotient) for atom, _ in access.index.terms):
            assert 0 <= access.index.low <= access.index.high < access.buffer.size, "an access leaves its buffer"
    if isinstance(kernel, Contraction):
        axes = {*kernel.axes, *kernel.total.over}
        atoms = (atom for x in kernel.operands for atom, _ in x.index.terms if not axes.isdisjoint(atom.axes))
        assert all(isinstance(atom, Axis | Clamp) for atom in atoms), "an uneven operand"


def verify_loops(statements: Sequence[Statement], bound: Collection[Axis]) -> None:
    def check(*exprs: Expr) -> None:
        axes = {axis for expr in exprs for axis in expr.axes}
        assert all(axis in bound or isinstance(axis, Lane) for axis in axes), "an axis is used outside its loop"
        assert sum(isinstance(axis, Lane) for axis in axes) <= 1, "vectors of two lengths meet"

    for statement in statements:
        match statement:
            case Let(value):
                check(value)
            case Write(buffer, index, value):
                check(Load(buffer, index), value)
                assert not any(isinstance(expr, Reduction) for expr in walk([value])), "a reduction has no loop"
            case For(axis, body):
                verify_loops(body, {*bound, axis})
            case If(condition, then, otherwise):
                check(condition)
                verify_loops([*then, *otherwise], bound)
