"""Flattening trees, and admitting the classes of their branches.

A dataclass becomes a branch when an instance is first met that holds arrays and cannot be hashed. One that can be
hashed is fit to be structure, as a static argument or a module's field, and stays a leaf unless it is registered.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np
import optree

from wholestep._array.array import Array
from wholestep._base.errors import ArgumentError
from wholestep._base.forks import new_lock

NAMESPACE = "wholestep"

_COMMON_LEAVES = frozenset([Array, np.ndarray, bool, int, float, str])
_admitted: set[type] = set()  # the dataclasses that became branches without being registered
_registry = new_lock()


def flatten(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> tuple[list[Any], optree.PyTreeSpec]:
    """The leaves and the structure."""
    while True:
        leaves, structure = optree.tree_flatten(tree, is_leaf, namespace=NAMESPACE)
        if not any(map(dataclasses.is_dataclass, set(map(type, leaves)) - _COMMON_LEAVES)):
            return leaves, structure
        found = {type(x) for x in leaves if _is_container(x) and not (is_leaf and is_leaf(x))}
        if not found:
            return leaves, structure
        for kind in found:
            _admit(kind)


def register(
    operation: str, kind: type, flatten: Callable[[Any], tuple[Any, ...]], unflatten: Callable[[Any, Any], Any]
) -> None:
    """Make a class a branch. This takes the place of the rule that a dataclass was admitted with."""
    with _registry:
        if kind in _admitted:
            _admitted.remove(kind)
            optree.unregister_pytree_node(kind, namespace=NAMESPACE)
        try:
            optree.register_pytree_node(kind, flatten, unflatten, namespace=NAMESPACE)
        except (TypeError, ValueError) as error:
            raise ArgumentError(f"{operation} cannot register {kind!r}: {error}") from None


def register_dataclass(kind: Any, static: Collection[str] | None = None) -> None:
    """The fields that are not `static` are the children. By default, a field's metadata says whether it is."""
    fields = [field.name for field in dataclasses.fields(kind)]
    if static is None:
        static = [field.name for field in dataclasses.fields(kind) if field.metadata.get("static")]

    def take_apart(node: Any) -> tuple[Any, ...]:
        # What `__post_init__` has added goes along. A cached property does not, since other leaves may give another.
        added = (
            x
            for x in getattr(node, "__dict__", ())
            if not isinstance(getattr(kind, x, None), functools.cached_property)
        )
        present = [name for name in dict.fromkeys([*fields, *added]) if hasattr(node, name)]
        names = tuple(name for name in present if name not in static)
        fixed = tuple((name, type(value := getattr(node, name)), value) for name in present if name in static)
        return [getattr(node, name) for name in names], (names, fixed), names

    def put_together(structure: Any, children: Iterable[Any]) -> Any:
        # No `__init__` runs, since the children may be anything, such as None or shapes.
        (names, fixed), node = structure, object.__new__(kind)
        for name, value in (*zip(names, children, strict=True), *((name, value) for name, _, value in fixed)):
            object.__setattr__(node, name, value)
        return node

    register("tree.register_dataclass", kind, take_apart, put_together)


def _admit(kind: type) -> None:
    with _registry:
        if optree.register_pytree_node.get(kind, namespace=NAMESPACE) is None:
            register_dataclass(kind)
            _admitted.add(kind)


def _is_container(leaf: Any) -> bool:
    return dataclasses.is_dataclass(type(leaf)) and not is_hashable(leaf) and _holds_arrays(leaf, set())


def _holds_arrays(node: Any, seen: set[int]) -> bool:
    seen.add(id(node))
    fields: Any = [getattr(node, field.name, None) for field in dataclasses.fields(node)]
    return any(
        isinstance(leaf, Array | np.ndarray)
        or (dataclasses.is_dataclass(type(leaf)) and id(leaf) not in seen and _holds_arrays(leaf, seen))
        for leaf in optree.tree_iter(fields, namespace=NAMESPACE)
    )


def is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True
