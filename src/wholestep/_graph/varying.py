"""The values that vary with the arguments of a derivative that is being taken outside any trace.

Such values have contents, so Python could read them. What it computed from them would be missing from the derivative.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from wholestep._graph.core import Value, Values

# One set for each function that is being differentiated, in any thread, under the id of the set.
watched: dict[int, set[Value]] = {}


@contextlib.contextmanager
def watching(arguments: Iterable[Value]) -> Iterator[None]:
    """For the length of the block, follow what is computed from those of the arguments that have contents."""
    if values := {x for x in arguments if x.data is not None}:
        watched[id(values)] = values
    try:
        yield
    finally:
        watched.pop(id(values), None)


def propagate(inputs: Values, outputs: Values) -> None:
    """The floating results of a differentiable primitive vary with whatever its inputs vary with."""
    for values in list(watched.values()):
        if not values.isdisjoint(inputs):
            values.update([y for y in outputs if y.dtype.kind not in "biu"])


def varies(value: Value) -> bool:
    return any(value in values for values in list(watched.values()))
