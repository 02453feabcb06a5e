"""Masks, which pick the parameters that weight decay or clamping applies to."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

import wholestep as ws
from wholestep._array.record import Record
from wholestep._base.errors import ArgumentError
from wholestep.nn import _paths

Mask: TypeAlias = tuple[str, ...] | Callable[[Any], Any] | None


def as_mask(operation: str, mask: Any) -> Mask:
    """A hashable form of a path, several paths, a tree of booleans, or a function from the parameters to one."""
    if mask is None or (callable(mask) and not isinstance(mask, Record)):
        return mask
    if isinstance(mask, str):
        return (mask,)
    if isinstance(mask, list | tuple | set | frozenset) and all(isinstance(path, str) for path in mask):
        return tuple(sorted(mask))
    leaves = ws.tree.flatten_with_path(mask)[0]
    if wrong := [leaf for _, leaf in leaves if not isinstance(leaf, bool | np.bool_)]:
        raise ArgumentError(
            f"{operation} got a mask that holds a {type(wrong[0]).__name__}. It takes paths such as '*.weight', "
            "a tree of booleans, or a function of the parameters that returns one."
        )
    return tuple(path or "*" for path, leaf in leaves if leaf)


def selected(operation: str, mask: Mask, params: Any) -> set[str]:
    # In a group of a partition, the other groups' parameters are None. One mask may name those of several groups.
    paths = [path for path, _ in ws.tree.leaves_with_path(params, is_leaf=lambda node: node is None)]
    if callable(mask):
        return selected(operation, as_mask(operation, mask(params)), params)
    return set(paths) if mask is None else _paths.select(f"The mask of {operation}", paths, mask)
