"""Python numbers that have become arrays, as the arguments of a compiled function do.

Such an array is weak, and remembers its number in `_exact`. An operator between two of them is Python's own, so ints
never wrap and floats keep every bit. While tracing, the number may be a stand-in.
"""

import operator
from collections.abc import Callable
from typing import Any

from wholestep._array import conversion
from wholestep._array.array import Array
from wholestep._array.standins import derive
from wholestep._graph.core import tape

_MAY_NOT_RUN = frozenset(["cond", "switch", "while_loop", "fori_loop"])


def python_operator(function: Callable[..., Any], *operands: Any) -> Array | None:
    """`function(*operands)` by Python's rules, or None if an operand is not a Python number."""
    numbers = [conversion.exact(x) for x in operands]
    if function is operator.matmul or not all(map(conversion.is_number, numbers)):
        return None
    try:
        result = derive(function, *numbers)
    except (ArithmeticError, ValueError):
        if tape.tracing and not _MAY_NOT_RUN.isdisjoint(tape.transforms):
            return None  # as for 1 / n in the branch for n > 0. Arithmetic on arrays raises no error
        raise
    # A fractional power of a negative number is complex to Python, and NaN for arrays.
    return conversion.convert(function.__name__, result) if conversion.is_number(result) else None
