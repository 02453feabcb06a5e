"""Trees: nested tuples, lists, dicts, named tuples, dataclasses, modules and train states, with anything as leaves.

The names are JAX's. None is a subtree with no leaves, and a dict is traversed in the order of its sorted keys. A path
is a dotted string, such as "blocks.0.up.weight".
"""

import builtins
import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
import optree

from wholestep._array import nodes
from wholestep._array.array import Array, ArrayLike, as_array
from wholestep._array.manipulation import concat, split
from wholestep._array.record import trainable
from wholestep._base.errors import ArgumentError, ShapeError
from wholestep._base.observing import unobserved
from wholestep._graph.kinds import merge, pick

__all__ = [
    "TreeDef",
    "all",
    "flatten",
    "flatten_with_path",
    "leaves",
    "leaves_with_path",
    "map",
    "map_with_path",
    "ravel",
    "reduce",
    "register_dataclass",
    "register_node",
    "structure",
    "unflatten",
]

TreeDef: TypeAlias = optree.PyTreeSpec
_IsLeaf: TypeAlias = Callable[[Any], bool] | None
_Node = TypeVar("_Node")

_NOTHING: Any = object()


def flatten(tree: Any, is_leaf: _IsLeaf = None) -> tuple[list[Any], TreeDef]:
    """The leaves in order, and the structure that `unflatten` puts them back in."""
    return nodes.flatten(tree, is_leaf)


def unflatten(treedef: TreeDef, leaves: Iterable[Any]) -> Any:
    """The tree with this structure and these leaves."""
    given = list(leaves)
    if len(given) != treedef.num_leaves:
        raise ShapeError(f"tree.unflatten needs {treedef.num_leaves} leaves for this structure, got {len(given)}.")
    return treedef.unflatten(given)


def leaves(tree: Any, is_leaf: _IsLeaf = None) -> list[Any]:
    """The leaves in order."""
    return flatten(tree, is_leaf)[0]


def structure(tree: Any, is_leaf: _IsLeaf = None) -> TreeDef:
    """Everything about a tree but its leaves. Structures can be compared and hashed."""
    return flatten(tree, is_leaf)[1]


def flatten_with_path(tree: Any, is_leaf: _IsLeaf = None) -> tuple[list[tuple[str, Any]], TreeDef]:
    """`flatten`, with a (path, leaf) pair for each leaf. A tree that is itself a leaf has the path ""."""
    found, treedef = flatten(tree, is_leaf)
    return list(zip(_paths(treedef), found, strict=True)), treedef


def leaves_with_path(tree: Any, is_leaf: _IsLeaf = None) -> list[tuple[str, Any]]:
    """A (path, leaf) pair for each leaf."""
    return flatten_with_path(tree, is_leaf)[0]


def map(f: Callable[..., Any], tree: Any, *rest: Any, is_leaf: _IsLeaf = None) -> Any:
    """A tree like `tree`, with `f(leaf, *others)` for each leaf.

    The others are whatever each of `rest` has at the same place. Raises ShapeError, with the path, if one differs above
    the leaves of `tree`.
    """
    found, treedef = flatten(tree, is_leaf)
    return treedef.unflatten(list(builtins.map(f, found, *(_matching(treedef, other) for other in rest))))


def map_with_path(f: Callable[..., Any], tree: Any, *rest: Any, is_leaf: _IsLeaf = None) -> Any:
    """`map`, with the leaf's path as the first argument of f."""
    found, treedef = flatten(tree, is_leaf)
    others = (_matching(treedef, other) for other in rest)
    return treedef.unflatten(list(builtins.map(f, _paths(treedef), found, *others)))


def reduce(function: Callable[[Any, Any], Any], tree: Any, initializer: Any = _NOTHING, is_leaf: _IsLeaf = None) -> Any:
    """The leaves combined from the left, starting from `initializer` if there is one."""
    found = leaves(tree, is_leaf) if initializer is _NOTHING else [initializer, *leaves(tree, is_leaf)]
    if not found:
        raise ArgumentError("tree.reduce got a tree with no leaves. Give it an initializer.")
    return functools.reduce(function, found)


def all(tree: Any, *, is_leaf: _IsLeaf = None) -> bool:
    """Whether every leaf is true."""
    return builtins.all(leaves(tree, is_leaf))


def ravel(tree: Any) -> tuple[Array, Callable[[ArrayLike], Any]]:
    """The arrays and numbers of a tree as one vector, and the function that makes the tree again from such a vector.

    This is the form that SciPy's optimisers and solvers take. Buffers and frozen leaves are left out of the vector, as
    they are left out of a gradient, and keep their values. The vector has the dtype that the leaves promote to. The
    function casts each leaf back to its own, and raises `ShapeError` for a vector of another shape.

    >>> vector, unravel = ws.tree.ravel({"b": ws.zeros(1), "w": ws.ones((1, 2))})
    >>> vector.tolist(), unravel(vector + 1)["w"].tolist()
    ([0.0, 1.0, 1.0], [[2.0, 2.0]])
    """
    found, treedef = flatten(tree)
    is_numeric = [isinstance(x, Array | np.ndarray | np.generic | int | float) and type(x) is not bool for x in found]
    chosen = list(builtins.map(operator.and_, is_numeric, trainable(tree)))
    arrays = [as_array(leaf) for leaf in pick(found, chosen)]
    types, others = [(x.shape, x.dtype) for x in arrays], merge([None] * len(arrays), chosen, found)
    *cuts, size = itertools.accumulate((x.size for x in arrays), initial=0)

    def unravel(vector: ArrayLike) -> Any:
        if (given := as_array(vector)).shape != (size,):
            raise ShapeError(f"The unravel function of tree.ravel needs a vector of {size} numbers, got {given.shape}.")
        parts = zip(split(given, cuts)[1:], types, strict=True)
        made = [part.reshape(shape).astype(dtype, copy=False) for part, (shape, dtype) in parts]
        return treedef.unflatten(merge(made, chosen, others))

    return concat(arrays, axis=None) if arrays else as_array([]), unravel


def register_node(
    cls: type[_Node], flatten: Callable[[_Node], tuple[Any, ...]], unflatten: Callable[[Any, Any], _Node]
) -> None:
    """Make the instances of a class branches, not leaves.

    `flatten(node)` returns (children, static) or (children, static, names): `static` is hashable structure, and `names`
    are the children's parts of a path. `unflatten(static, children)` builds the node again.
    """
    nodes.register("tree.register_node", cls, flatten, unflatten)


def register_dataclass(
    cls: type[_Node], data_fields: Sequence[str] | None = None, meta_fields: Sequence[str] | None = None
) -> type[_Node]:
    """Make every instance of a dataclass a branch, and return the class. It may be used as a decorator.

    The fields are its children, except those in `meta_fields`, or by default those whose metadata has "static". Those
    are structure, and must be hashable. A dataclass that holds arrays needs no registering unless it can be hashed,
    as one with `eq=False` can. Raises `ArgumentError` if the lists do not name each field once.

    >>> import dataclasses
    >>> @ws.tree.register_dataclass
    ... @dataclasses.dataclass
    ... class Spring:
    ...     stiffness: float
    ...     name: str = dataclasses.field(metadata={"static": True})
    >>> ws.tree.leaves(Spring(2.0, "coil"))
    [2.0]
    """
    kind: Any = cls
    if not (isinstance(kind, type) and dataclasses.is_dataclass(kind)):
        raise ArgumentError(f"tree.register_dataclass needs a dataclass, got {cls!r}. Use tree.register_node.")
    if data_fields is not None or meta_fields is not None:
        every = [field.name for field in dataclasses.fields(kind)]
        meta_fields = (
            [name for name in every if name not in (data_fields or ())] if meta_fields is None else meta_fields
        )
        data_fields = [name for name in every if name not in meta_fields] if data_fields is None else data_fields
        if sorted([*data_fields, *meta_fields]) != sorted(every):
            raise ArgumentError(
                f"tree.register_dataclass got data_fields={data_fields} and meta_fields={meta_fields}, but "
                f"{kind.__name__} has the fields {every}. Name each of them once."
            )
    nodes.register_dataclass(kind, meta_fields)
    return cls


def _names(treedef: TreeDef) -> list[str]:
    """The part of a path that leads to each child of the root."""
    is_named = hasattr(treedef.type, "_fields") and treedef.kind == optree.PyTreeKind.NAMEDTUPLE  # `kind` is slow
    return [str(name) for name in (treedef.type._fields if is_named else treedef.entries())]  # type: ignore[union-attr]


@unobserved
def _paths(treedef: TreeDef) -> list[str]:
    found: list[str] = []

    def add(node: TreeDef, prefix: str) -> None:
        if node.num_nodes == node.num_leaves + 1:  # every child is a leaf
            found.extend([prefix + name for name in _names(node)])
            return
        for name, child in zip(_names(node), node.children(), strict=True):
            if child.is_leaf():
                found.append(prefix + name)
            elif child.num_leaves:
                add(child, f"{prefix}{name}.")

    if treedef.is_leaf():
        return [""]
    add(treedef, "")
    return found


def _matching(treedef: TreeDef, other: Any) -> list[Any]:
    try:
        return treedef.flatten_up_to(other)
    except ValueError:
        raise ShapeError(
            f"tree.map needs trees of one structure, but {_difference(treedef, structure(other))}"
        ) from None


def _difference(a: TreeDef, b: TreeDef, path: tuple[str, ...] = ()) -> str:
    """Where b first departs from a, and how."""
    if a.type is b.type and sorted(_names(a)) == sorted(_names(b)):
        others = dict(zip(_names(b), b.children(), strict=True))
        for name, child in zip(_names(a), a.children(), strict=True):
            if not child.is_prefix(others[name]):
                return _difference(child, others[name], (*path, name))
        first, second = f"{a.one_level()}", f"{b.one_level()}"
    else:
        first, second = _describe(a), _describe(b)
    is_none = type(None) in (a.type, b.type)
    remedy = " To take None as a leaf, pass is_leaf=lambda x: x is None." if is_none else ""
    return f"at {'.'.join(path) or 'the root'} the first has {first} and another has {second}.{remedy}"


def _describe(treedef: TreeDef) -> str:
    if treedef.type is None:
        return "a leaf"
    return "None" if treedef.type is type(None) else f"a {treedef.type.__name__} of [{', '.join(_names(treedef))}]"
