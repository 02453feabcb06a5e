"""Optimisers and schedules whose numbers may be traced."""

import functools
from collections.abc import Iterable
from typing import Any

import wholestep as ws
from wholestep._array import record

_FIELDS = "<fields>"  # the key of `__dict__` under which a tree keeps its fields, as a frozen dict


class Tunable:
    """The base of a frozen dataclass. While its numbers are Python's, it is a hashable part of a state's structure.

    One that holds an array is a tree with that array as a leaf, so that it can pass into and out of `vmap` and loops.
    Only a class can be registered as a tree, so such an instance moves to a subclass.
    """

    def __post_init__(self) -> None:
        kind = vars(type(self)).get("_plain", type(self))  # dataclasses.replace may have called the subclass
        if any(isinstance(leaf, ws.Array) for leaf in ws.tree.leaves(vars(self))):
            vars(self)[_FIELDS], kind = record.rebuild(vars(self), {}), _tree_class(kind)
        object.__setattr__(self, "__class__", kind)


@functools.cache
def _tree_class(kind: type) -> type:
    def flatten(node: Any) -> tuple[Any, ...]:
        fields = vars(node)[_FIELDS]
        return fields._children, fields._layout, fields._layout.names

    def reduce(node: Any) -> tuple[Any, ...]:
        return _assembled, (kind, vars(node)[_FIELDS]._layout, vars(node)[_FIELDS]._children)

    subclass = type(kind.__name__, (kind,), {"_plain": kind, "__module__": kind.__module__, "__reduce__": reduce})
    ws.tree.register_node(subclass, flatten, functools.partial(_assembled, kind))
    return subclass


def _assembled(kind: type, layout: record.Layout, children: Iterable[Any]) -> Any:
    node: Any = object.__new__(_tree_class(kind))
    fields = record.FrozenDict._assemble(layout, tuple(children))
    vars(node).update({**fields, _FIELDS: fields})
    return node
