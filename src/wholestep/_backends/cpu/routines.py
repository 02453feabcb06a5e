"""LLVM instructions for the elementary functions: a formula in line or in a function, with the C library behind it.

A *routine* is a function on vectors that a module defines once. It travels with the declarations of its callers.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from wholestep._backends.cpu.processor import Processor
from wholestep._backends.cpu.scalars import Instructions, Operand, literal
from wholestep._compiler.elementary import FUNCTIONS, FUSED_FUNCTIONS, Partial
from wholestep._compiler.expr import Const, Expr, Op, walk
from wholestep._compiler.loops import Variable
from wholestep._graph.core import DType
from wholestep._graph.scalar import BOOL, SCALAR_OPS

# A longer formula is a routine. The call then costs little beside it, and many uses compile as fast as one.
_MAX_INLINE_OPERATIONS = 40
# This tells LLVM to keep the spills for a call of the C library out of the loop.
_LIKELY = '!prof !{!"branch_weights", i32 2000, i32 1}'


class _Formula(NamedTuple):
    parameters: tuple[Expr, ...]
    operations: tuple[Op, ...]  # each after its operands
    value: Expr
    holds: Expr | None


@functools.cache
def _formula(name: str, dtype: DType) -> _Formula:
    parameters = tuple(Variable(dtype, frozenset(), object()) for _ in range(SCALAR_OPS[name].arity))
    result = FUNCTIONS[name](*parameters) if name in FUNCTIONS else FUSED_FUNCTIONS[name](*parameters)
    value, holds = result if isinstance(result, Partial) else (result, None)
    operations = tuple(expr for expr in walk([value, holds or value]) if isinstance(expr, Op))
    return _Formula(parameters, operations, value, holds)


class ElementaryInstructions(Instructions):
    """Some formulas need a processor that fuses a multiplication and an addition."""

    def apply(self, name: str, dtype: DType, args: Sequence[Operand]) -> Operand:
        if dtype.kind != "f" or not (name in FUNCTIONS or (self.processor.fuses and name in FUSED_FUNCTIONS)):
            return super().apply(name, dtype, args)
        if dtype.itemsize == 4 and len(_formula(name, dtype).operations) <= _MAX_INLINE_OPERATIONS:
            return self.expand(name, args)
        return self._call_routine(name, args, from_library=False)

    def expand(self, name: str, args: Sequence[Operand]) -> Operand:
        """A lane's result depends on its own arguments alone, whether or not another lane needs the library."""
        formula, width = _formula(name, args[0].dtype), args[0].width
        known = dict(zip(formula.parameters, args, strict=True))
        for expr in formula.operations:
            operands = [literal(x.number, x.dtype, width) if isinstance(x, Const) else known[x] for x in expr.args]
            known[expr] = super().apply(expr.name, expr.dtype, operands)
        value = known[formula.value]
        if formula.holds is None:
            return value
        holds = everywhere = known[formula.holds]
        if width:
            mask = self.emit(f"bitcast {holds} to i{width}", BOOL)
            everywhere = self.emit(f"icmp eq i{width} {mask.name}, -1", BOOL)
        usual, label = self.label, f"rare{len(self.lines)}"
        self.lines.append(f"  br {everywhere}, label %{label}.end, label %{label}, {_LIKELY}")
        self.start(label)
        mended = self.select(holds, value, self._call_routine(name, args, from_library=True))
        self.lines.append(f"  br label %{label}.end")
        self.start(f"{label}.end")
        return self.emit(f"phi {value.type} [{value.name}, %{usual}], [{mended.name}, %{label}]", value.dtype, width)

    def _call_routine(self, name: str, args: Sequence[Operand], *, from_library: bool) -> Operand:
        x = args[0]
        symbol, declarations = _routine(name, x.dtype, x.width, from_library, self.processor)
        self.declarations.update(declarations)
        return self.emit(f"call {x.type} {symbol}({', '.join(map(str, args))})", x.dtype, x.width)


@functools.cache
def _routine(
    name: str, dtype: DType, width: int, from_library: bool, processor: Processor
) -> tuple[str, frozenset[str]]:
    """A routine's symbol, and its definition along with all that it needs."""
    body = ElementaryInstructions(processor)
    args = [Operand(f"%x{n}", dtype, width) for n in range(SCALAR_OPS[name].arity)]
    result = body.call_library(name, args) if from_library else body.expand(name, args)
    symbol = f"@{'library' if from_library else 'formula'}.{name}.v{width}f{8 * dtype.itemsize}"
    head = f"define internal {result.type} {symbol}({', '.join(map(str, args))}) nounwind {{"
    return symbol, frozenset(["\n".join([head, "entry:", *body.lines, f"  ret {result}", "}"]), *body.declarations])
