"""The numbers that a sweep changes: rates, decays, momenta, probabilities and the lengths of schedules.

Each is a Python number, or a scalar array if it was given as one under a transform. A Python number stays in the
structure of a model or an optimiser, but `as_input` keeps it out of the graph's text. So steps that differ only in
such numbers are one program, which is compiled once.
"""

import math
from typing import Any, TypeAlias, TypeVar

import numpy as np

import wholestep as ws
from wholestep._array.conversion import constant_value, exact
from wholestep._array.record import Buffer
from wholestep._array.standins import plain
from wholestep._base.errors import ArgumentError, DTypeError, ShapeError
from wholestep._graph.core import tape
from wholestep.nn import _arguments
from wholestep.nn._labels import checked

Real: TypeAlias = float | ws.Array
Count: TypeAlias = int | ws.Array
_Number = TypeVar("_Number", bound=Real)

_INT32 = np.iinfo(np.int32)


def real(operation: str, name: str, value: Any, low: Real = 0.0, high: float = math.inf) -> Real:
    """A checked number from `low` to `high`."""
    value = _scalar(operation, name, value, "iuf")
    if not isinstance(value, ws.Array):
        value = _arguments.number(operation, name, value, -math.inf if isinstance(low, ws.Array) else low, high)
    elif value.dtype not in (ws.float32, ws.float64):
        value = ws.astype(value, ws.float32)
    least = "the lower limit" if isinstance(low, ws.Array) else f"{low:g}"
    message = f"{operation} needs {name} to be a number from {least} to {high:g}."
    return required(value, (exact(value) >= exact(low)) & (exact(value) <= high), message)


def count(operation: str, name: str, value: Any, least: Count = 1) -> Count:
    """A checked integer of at least `least`."""
    value = _scalar(operation, name, value, "iu")
    if not isinstance(value, ws.Array):
        value = _arguments.count(operation, name, value, 0 if isinstance(least, ws.Array) else least)
    message = f"{operation} needs {name} to be at least {'its lower limit' if isinstance(least, ws.Array) else least}."
    return required(value, exact(value) >= exact(least), message)


def _scalar(operation: str, name: str, value: Any, kinds: str) -> Any:
    """Outside a transform an array becomes a number, so that it is structure like any other."""
    if not isinstance(value, ws.Array):
        return value
    if value.shape != ():
        raise ShapeError(f"{operation} needs {name} to be a scalar, got shape {value.shape}. Sweep it with ws.vmap.")
    if ("f" if ws.isdtype(value.dtype, "real floating") else value.dtype.kind) not in kinds:
        raise DTypeError(
            f"{operation} needs {name} to be {'a number' if 'f' in kinds else 'an integer'}, got {value!r}."
        )
    return value if tape.nodes is not None else value.item()


def required(value: _Number, condition: Any, message: str) -> _Number | ws.Array:
    """`value`, if the condition holds. One that is traced is checked when the program runs, and raises BoundsError."""
    if not isinstance(condition, ws.Array):
        if not condition:
            raise ArgumentError(message)
        return value
    # The result depends on the check, which would otherwise be removed as unused.
    return ws.where(checked(ws.astype(~condition, ws.int32), 1, message) == 0, value, 0)


def as_field(value: Real) -> Any:
    """What a layer assigns to its field. An array is a buffer of the layer's own, so that it is not trained."""
    return Buffer(ws.astype(value, ws.float32)) if isinstance(value, ws.Array) else value


def is_on(value: Real | None) -> bool:
    """Whether the term that this number scales must be computed. A Python 0 leaves it out of the program."""
    return isinstance(value, ws.Array) or bool(value)


def log(value: Real) -> Real:
    return ws.log(value) if isinstance(value, ws.Array) else math.log(value)


def as_input(number: Real) -> Any:
    """A weak scalar that a traced function takes as an input, where the number itself would be a literal.

    Each call makes another input, so call it once for all the arrays that share the number. Do arithmetic on the number
    first: Python does that in float64, and only once.
    """
    if isinstance(number, ws.Array):
        is_strong_float = not number._weak and number.dtype in (ws.float32, ws.float64)
        return ws.Array(number._value, True) if is_strong_float else number
    number = plain(number)
    if not tape.tracing or not isinstance(number, int | float):
        return number
    if isinstance(number, int):
        fits = _INT32.min <= number <= _INT32.max
        return ws.Array(constant_value(np.array(number, np.int32)), True) if fits else number
    with np.errstate(over="ignore"):
        narrow, wide = (constant_value(np.array(number, dtype)) for dtype in (np.float32, np.float64))
    return ws.Array(narrow, True, wide=wide)
