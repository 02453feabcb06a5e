"""Between the trees that users pass and the flat lists of values that the graph's transforms take."""

import enum
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import optree

from wholestep import tree as trees
from wholestep._array import nodes
from wholestep._array.array import Array, as_array
from wholestep._array.record import NAMESPACE, trainable
from wholestep._base.errors import DTypeError, ShapeError
from wholestep._graph import build
from wholestep._graph.core import Tangents, Type, Value, Values
from wholestep._graph.kinds import merge, pick, place
from wholestep._graph.scalar import is_float

STRUCTURAL = (bool, str, enum.Enum, np.dtype)
_NUMERIC = (Array, np.ndarray, np.generic, int, float)


def is_numeric(leaf: Any) -> bool:
    """Whether a leaf is a run-time value. Python's bool is structure, like a string."""
    return isinstance(leaf, _NUMERIC) and not isinstance(leaf, STRUCTURAL)


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, Array | np.ndarray)


def is_floating(leaf: Any) -> bool:
    return isinstance(leaf, float) or (is_numeric(leaf) and not isinstance(leaf, int) and is_float(leaf.dtype))


class Parts:
    """A tree, taken apart into some of its leaves, as arrays, and everything else."""

    def __init__(
        self, tree: Any, chosen: Callable[[Any], bool] = is_numeric, mask: Sequence[bool] | None = None
    ) -> None:
        self.tree = tree
        self.leaves, self.structure = nodes.flatten(tree)
        self.flags = [chosen(leaf) and (mask is None or mask[i]) for i, leaf in enumerate(self.leaves)]
        self.arrays = [as_array(leaf) for leaf in pick(self.leaves, self.flags)]
        self.values: Values = [array._value for array in self.arrays]

    @classmethod
    def differentiable(cls, tree: Any) -> "Parts":
        """The floating leaves that are neither buffers nor frozen."""
        return cls(tree, is_floating, trainable(tree))

    @classmethod
    def all(cls, tree: Any, what: str) -> "Parts":
        """Every leaf, each of which must be an array or a number."""
        parts = cls(tree, lambda leaf: is_numeric(leaf) or isinstance(leaf, bool))
        for position, flag in enumerate(parts.flags):
            if not flag:
                raise DTypeError(
                    f"{what}{parts.leaf_name(position)} is a {type(parts.leaves[position]).__name__}. "
                    "Use arrays and numbers, in tuples, lists, dicts or modules."
                )
        return parts

    @property
    def types(self) -> list[Type]:
        return [value.type for value in self.values]

    def leaf_name(self, position: int) -> str:
        """Where a leaf is, to follow the name of the tree in a message."""
        path = trees.flatten_with_path(self.tree)[0][position][0]
        return f" at {path}" if path else ""

    def name(self, position: int) -> str:
        """As `leaf_name`, counting only the chosen leaves."""
        return self.leaf_name(pick(range(len(self.flags)), self.flags)[position])

    def rebuild(self, values: Iterable[Value]) -> Any:
        """The tree, with other values for the chosen leaves."""
        return self.structure.unflatten(merge(self._wrap(values), self.flags, self.leaves))

    def converted(self) -> Any:
        """The tree, with arrays in the place of the chosen leaves."""
        return self.structure.unflatten(merge(self.arrays, self.flags, self.leaves))

    def only(self, values: Iterable[Value | None]) -> Any:
        """The tree with values for the chosen leaves, and None for the others."""
        return self.structure.unflatten(place(self._wrap(values), self.flags))

    def tangent_tree(self, tangents: Tangents) -> Any:
        """A tree of tangents or cotangents, which has None for each leaf that is not floating."""
        pairs = zip(tangents, self.values, strict=True)
        return self.only(build.or_zeros(t, x) if is_float(x.dtype) else None for t, x in pairs)

    def tangents(self, tree: Any, what: str) -> Tangents:
        """The inverse of `tangent_tree`. None may stand for the zeros of any leaf or subtree."""
        given: list[Value | None] = []
        for position, (leaf, like) in enumerate(
            zip(pick(self.spread(tree, what), self.flags), self.values, strict=True)
        ):
            if leaf is None or not is_float(like.dtype):
                given.append(None)
                continue
            value = as_array(leaf)._value
            if value.shape != like.shape:
                raise ShapeError(
                    f"{what}{self.name(position)} has shape {value.shape}, but belongs to an array of shape "
                    f"{like.shape}. Give it the shape of that array."
                )
            given.append(build.cast(value, like.dtype))
        return given

    def spread(self, prefix: Any, what: str, *, exact: bool = True) -> list[Any]:
        """For each leaf, the leaf of `prefix` that covers it. If `exact`, only None may cover a whole subtree."""
        items, structure = optree.tree_flatten(prefix, is_leaf=lambda x: x is None, namespace=NAMESPACE)
        try:
            subtrees = [optree.tree_structure(x, namespace=NAMESPACE) for x in structure.flatten_up_to(self.tree)]
        except ValueError:
            subtrees = None
        if subtrees is None or (
            exact and any(x is not None and not s.is_leaf() for x, s in zip(items, subtrees, strict=True))
        ):
            raise ShapeError(
                f"{what} has the structure {structure}, which does not fit {self.structure}. "
                "Nest it in the same tuples, lists, dicts and modules."
            )
        return [item for item, subtree in zip(items, subtrees, strict=True) for _ in range(subtree.num_leaves)]

    def _wrap(self, values: Iterable[Value | None]) -> list[Array | None]:
        pairs = zip(values, self.arrays, strict=True)
        return [None if value is None else Array(value, like._weak) for value, like in pairs]


def name_of(function: Any) -> str:
    """What to call a function in a message."""
    inner = getattr(function, "func", function)  # of a functools.partial
    return str(getattr(inner, "__name__", type(inner).__name__))


def require_callable(function: Any, operation: str) -> None:
    if not callable(function):
        raise DTypeError(
            f"{operation} needs a function, got a {type(function).__name__}. Pass the function itself, not its result."
        )
