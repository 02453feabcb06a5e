"""Turning what a source yields into the arguments of a compiled call."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

import wholestep as ws
from wholestep._base import memory
from wholestep._base.errors import DTypeError

_NUMBERS = (bool, int, float)


class Batch(NamedTuple):
    """One batch, or `steps` batches of one signature stacked along a new first axis."""

    leaves: list[Any]
    structure: Any
    signature: Hashable  # equal for batches that one compiled program can take
    length: int  # of the first array, in one step
    steps: int = 1

    @property
    def arguments(self) -> tuple[Any, ...]:
        arguments: tuple[Any, ...] = ws.tree.unflatten(self.structure, self.leaves)
        return arguments

    @property
    def nbytes(self) -> int:
        return sum(leaf.size * leaf.dtype.itemsize for leaf in self.leaves if not isinstance(leaf, _NUMBERS))

    def part(self, start: int, steps: int) -> "Batch":
        """Some steps of a stack. A single one loses the stack's axis."""
        if steps == self.steps:
            return self
        region = start if steps == 1 else slice(start, start + steps)
        return self._replace(leaves=[np.asarray(leaf)[region, ...] for leaf in self.leaves], steps=steps)


def as_batch(item: Any, *, copy: bool) -> Batch:
    """A tuple or list is the step's arguments; anything else is its one argument.

    `copy` is for a source that may write the next batch into the same memory, while this one waits in the queue.
    """
    leaves, structure = ws.tree.flatten(tuple(item) if isinstance(item, tuple | list) else (item,))
    signature: list[Any] = [structure]
    length = None
    for place, leaf in enumerate(leaves):
        if copy or type(leaf) is not np.ndarray:
            leaves[place] = leaf = _as_leaf(leaf)
        if type(leaf) in _NUMBERS:
            signature.append(type(leaf))
            continue
        signature += (leaf.shape, leaf.dtype)
        if length is None and leaf.shape:
            length = leaf.shape[0]
    return Batch(leaves, structure, tuple(signature), 1 if length is None else length)


def as_stack(item: Any, steps: int) -> Batch:
    """`steps` batches, from an item whose arrays have them along their first axis."""
    stack = as_batch(item, copy=False)
    first = as_batch(ws.tree.unflatten(stack.structure, [leaf[0, ...] for leaf in stack.leaves]), copy=False)
    return first if steps == 1 else first._replace(leaves=stack.leaves, steps=steps)


def _as_leaf(leaf: Any) -> Any:
    if isinstance(leaf, ws.Array) or type(leaf) in _NUMBERS:
        return leaf
    if not hasattr(leaf, "__array__"):
        raise DTypeError(
            f"A batch holds arrays and numbers, but this one has a {type(leaf).__name__} ({leaf!r:.60}). "
            "Leave it out of the batch, or turn it into numbers."
        )
    return memory.copy(np.asarray(leaf))


def stacked(batches: Sequence[Batch]) -> list[Batch]:
    """The same steps, with each run of batches of one signature as one stack."""
    stacks: list[Batch] = []
    start = 0
    for end in range(1, len(batches) + 1):
        first = batches[start]
        if end < len(batches) and batches[end].signature == first.signature:
            continue
        run, start = batches[start:end], end
        # In a stack a Python number would stop being weak, and the step could give other bits.
        if len(run) == 1 or not first.leaves or any(type(leaf) in _NUMBERS for leaf in first.leaves):
            stacks += run
        else:
            columns = zip(*(batch.leaves for batch in run), strict=True)
            stacks.append(first._replace(leaves=[np.array(column) for column in columns], steps=len(run)))
    return stacks
