"""Seeded orders, and the state that resumes them.

Checkpoints store a position in an order, not the order itself, so no order here may change between releases.
"""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wholestep._base.errors import ArgumentError, FormatError

STATE_VERSION = 1
_MAX_STORED = 1 << 22
_FEISTEL_ROUNDS = 4


def permutation(size: int, *key: int) -> NDArray[np.int64]:
    """A random order of `range(size)`, fixed by `key`."""
    # NumPy promises never to change RandomState's streams. It makes no such promise for Generator.
    return np.random.RandomState(np.random.PCG64(key)).permutation(size)


def shuffled(size: int, *key: int) -> Callable[[int, int], NDArray[np.int64]]:
    """A function from (start, stop) to that part of a random order of `range(size)`, in bounded memory."""
    if size <= _MAX_STORED:
        order = permutation(size, *key)
        return lambda start, stop: order[start:stop]

    side = math.isqrt(size - 1) + 1
    tables = np.random.RandomState(np.random.PCG64(key)).randint(side, size=(_FEISTEL_ROUNDS, side), dtype=np.int64)

    def scramble(places: NDArray[np.int64]) -> NDArray[np.int64]:
        # A Feistel network permutes a side x side square. What lands past the end is scrambled until it is inside.
        left, right = np.divmod(places, side)
        for table in tables:
            left, right = right, (left + table[right]) % side
        rows: NDArray[np.int64] = left * side + right
        if (outside := rows >= size).any():
            rows[outside] = scramble(rows[outside])
        return rows

    return lambda start, stop: scramble(np.arange(start, min(stop, size)))


def whole_number(value: Any, name: str, *, least: int) -> int:
    """`value` as an int, or an ArgumentError about the argument `name`."""
    try:
        if not isinstance(value, bool) and (number := operator.index(value)) >= least:
            return number
    except TypeError:
        pass
    raise ArgumentError(f"{name} must be a whole number of at least {least}, got {value!r}.")


def changed_settings(state: Mapping[str, Any], settings: Mapping[str, Any]) -> list[str]:
    """A clause for each of the `settings` that has another value in a state dict."""
    return [f"{name} was {state.get(name)}, now {now}" for name, now in settings.items() if state.get(name) != now]


def saved_position(state: Mapping[str, Any], settings: Mapping[str, Any], *fields: str) -> list[int]:
    """The `fields` of a state dict, once it is known to come from batches with the same `settings`."""
    if missing := [name for name in ("version", *settings, *fields) if name not in state]:
        raise FormatError(
            f"load_state_dict: the state lacks {', '.join(missing)}. Pass what state_dict() of such batches returned."
        )
    if state["version"] != STATE_VERSION:
        raise FormatError(
            f"load_state_dict: the state has version {state['version']!r}, and this release reads {STATE_VERSION}. "
            "Upgrade wholestep."
        )
    if changes := changed_settings(state, settings):
        raise ArgumentError(
            f"Cannot resume these batches from the saved position: {'; '.join(changes)}. "
            "Use the same data and settings, or start a new run."
        )
    return [whole_number(state[name], f"load_state_dict: {name}", least=0) for name in fields]
