"""Telling which random operations of a recording repeat an earlier one, as those under activation checkpointing do.

PyTorch repeats a draw by putting its generator back to an earlier state. Draws from one state share a key.
"""

from collections.abc import Callable
from typing import Any

import torch

from wholestep.torch import _private

BRANCHES_BY_CHANCE = "branches on a random number. Use torch.where, or choose the branch outside the function"


class Draws:
    def __init__(self) -> None:
        self._first_state = _state_of(None)
        self._numbers: dict[bytes, int] = {}  # of the draws, by the state in which each began
        self._reached: set[bytes] = set()  # the states in which they ended
        self._own_generators: dict[torch.Generator, bytes] = {}  # the user's, each with its first state

    def run(self, operation: Callable[[], Any], generator: torch.Generator | None) -> tuple[Any, int | None]:
        """The operation's results and the number of its draw, which is None if it drew nothing."""
        before = _state_of(generator)
        results = operation()
        if (after := _state_of(generator)) == before:
            return results, None
        self._reached.add(after)
        if generator is not None:
            self._own_generators.setdefault(generator, before)
        return results, self._numbers.setdefault(before, len(self._numbers))

    def undo(self) -> None:
        for generator, state in (*self._own_generators.items(), (torch.default_generator, self._first_state)):
            generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))

    def only_repeat(self) -> bool:
        """Whether the generator got no state from outside the step, and has moved on, as after a compiled step."""
        is_closed = self._reached.union([self._first_state]).issuperset(self._numbers)
        return is_closed and _state_of(None) in self._reached and not self._own_generators


def _state_of(generator: torch.Generator | None) -> bytes:
    with _private.without_function_modes(), _private.without_dispatch_modes():
        return (generator or torch.default_generator).get_state().numpy().tobytes()
