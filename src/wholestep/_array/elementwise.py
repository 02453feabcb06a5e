"""What all elementwise functions share: promotion, broadcasting, weakness and 16-bit floats.

A function supplies a *formula*, which sees only values of one shape and one dtype.
"""

import math
from collections.abc import Callable
from typing import Any

from wholestep._array import dtypes
from wholestep._array.arguments import common_shape
from wholestep._array.array import Array
from wholestep._array.conversion import common_dtype, operand, value_of
from wholestep._base.errors import DTypeError
from wholestep._base.observing import unobserved
from wholestep._graph import build
from wholestep._graph.build import apply
from wholestep._graph.core import DType, Value, caller, tape

ANY, NUMERIC, INTEGER, BITS = "biuf", "iuf", "iu", "biu"
FLOATING = "f"  # takes any dtype, and makes it floating first
LOGICAL = "b"  # takes any dtype, and makes it boolean first

_OPERANDS = frozenset([Array, bool, int, float])  # the types that need no conversion
_REMEDIES = {
    NUMERIC: "numbers. Cast with astype, or use the operators &, |, ^ and ~",
    INTEGER: "integers. Cast with astype",
    BITS: "integers or booleans. Cast with astype, or put comparisons in brackets: (x > 0) & (y > 0)",
}


def elementwise(
    operation: str, kinds: str, formula: str | Callable[..., Value], *arguments: Any, condition: Value | None = None
) -> Array:
    """Apply a formula, or the scalar operation of that name. A `condition` is its first argument, and stays boolean."""
    operands = [x if type(x) in _OPERANDS else operand(operation, x) for x in arguments]
    return _applied(operation, kinds, formula, operands, condition)


@unobserved
def _applied(
    operation: str, kinds: str, formula: str | Callable[..., Value], operands: list[Any], condition: Value | None
) -> Array:
    dtype = dtypes.bool if kinds == LOGICAL else common_dtype(operation, operands)
    if kinds == FLOATING:
        dtype = dtypes.floating(dtype)
    elif dtypes.kind(dtype) not in kinds:
        raise DTypeError(f"{operation} got {dtype}, but needs {_REMEDIES[kinds]}.")
    leading = [] if condition is None else [condition]
    shape = common_shape(operation, *[x.shape for x in leading], *[getattr(x, "shape", ()) for x in operands])

    def compute(working: DType) -> Value:
        values = [build.broadcast(x, shape) for x in leading + [value_of(operation, x, working) for x in operands]]
        return apply(formula, *values) if isinstance(formula, str) else formula(*values)

    # A formula may make many nodes. They all have one origin, so the stack is searched for it once.
    outer = tape.origin
    tape.origin = outer or (None if tape.nodes is None else caller())
    try:
        result = compute(dtypes.working(dtype))
    finally:
        tape.origin = outer
    if result.dtype == dtypes.bool:
        return Array(result)
    for x in operands:
        if isinstance(x, Array) and not x._weak:
            return Array(build.cast(result, dtype))
    return Array(result, True, wide=compute(dtypes.float64) if dtype == dtypes.float32 else None)


def constant(like: Value, number: float) -> Value:
    return build.full(like.shape, number, like.dtype)


def select(condition: Value, if_true: Value | float, if_false: Value | float) -> Value:
    """`where`. At least one choice is a Value."""
    return apply("select", condition, if_true, if_false)


def is_nan(x: Value) -> Value:
    return apply("ne", x, x)


def is_infinite(x: Value) -> Value:
    return apply("eq", apply("abs", x), math.inf)


def is_finite(x: Value) -> Value:
    return apply("lt", apply("abs", x), math.inf)
