"""Reading files whose half-precision model was saved without what stays in float32 beside it.

That is the model's buffers, and its optimiser's master copies of the weights. Both are lacking in files from release
0.1, and a file from PyTorch may have buffers of half precision too.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wholestep._array import dtypes

MASTERS = "master_params"  # the key of the master copies in an optimiser's state


def upgraded(
    tensors: Mapping[str, NDArray[Any]], leaves: Mapping[str, Any], roles: list[str]
) -> tuple[dict[str, NDArray[Any]], dict[str, Any]]:
    """A file's tensors, and the leaves of the tree that is to take them, with what belongs in float32 widened."""
    tensors, leaves = dict(tensors), dict(leaves)
    widened = {path for path, role in zip(leaves, roles, strict=True) if role == "buffer"}
    masters = [path for path in leaves if MASTERS in path.split(".")]
    if masters and not any(MASTERS in path.split(".") for path in tensors):
        for place in {path.partition(MASTERS)[0] for path in masters}:
            # A chain keeps its masters after its links, whose own state it makes from float32 weights.
            owner, _, last = place.removesuffix(".").rpartition(".")
            if last.isdigit():
                owner = owner and f"{owner}."
                tensors = _as_first_link(tensors, leaves, owner)
                widened.update(path for path in leaves if path.startswith(owner))
        # A master that does not round to its weight is ignored, so training goes on from the weights themselves.
        tensors |= {path: np.zeros(leaves[path].shape, np.float32) for path in masters}
    for path in widened & tensors.keys():
        if {dtypes.working(np.dtype(getattr(x[path], "dtype", int))) for x in (tensors, leaves)} == {dtypes.float32}:
            tensors[path] = tensors[path].astype(np.float32, copy=False)
            leaves[path] = np.broadcast_to(np.float32(0), leaves[path].shape)  # only its type is read
    return tensors, leaves


def _as_first_link(tensors: dict[str, NDArray[Any]], leaves: Mapping[str, Any], chain: str) -> dict[str, NDArray[Any]]:
    """The tensors with those of a user's optimiser moved into the chain that a train state puts round it."""
    link = f"{chain}0."
    moves = {(chain + f"{x}.".removeprefix(link))[:-1]: x for x in leaves if f"{x}.".startswith(link)}
    if moves.keys() != {path for path in tensors if f"{path}.".startswith(chain)}:
        return tensors
    return {moves.get(path, path): tensor for path, tensor in tensors.items()}
