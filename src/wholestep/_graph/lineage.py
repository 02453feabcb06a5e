"""Recognising an array after it has been cast, or passed unchanged through a loop, a branch or a compiled function.

Each of those gives the array a new `Value`, which shares the old one's *lineage*. No result depends on lineages. They
serve the check that a training step keeps its buffers' updates (`nn/_statistics.py`).
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from wholestep._graph.core import Value


class Lineage:
    """It holds no value and no contents. Two values stand for one array if their lineages have the same `root`."""

    __slots__ = ("__weakref__", "calls_to_follow", "is_alias", "is_followed", "is_traced", "parent", "source")

    def __init__(self, *, is_traced: bool, parent: Lineage | None = None, is_alias: bool = False) -> None:
        self.is_traced = is_traced  # whether it began with a value that has no contents
        self.parent = parent
        self.is_alias = is_alias  # whether it began with the argument of a function that is being differentiated
        # A compiled call takes longer if it passes a lineage on to its result, so only this many more calls will.
        self.calls_to_follow = 0
        # Outside a trace, an array that is computed from a followed one of its own shape has that one as its source.
        self.is_followed = False
        self.source: Lineage | None = None

    @property
    def root(self) -> Lineage:
        while self.parent is not None:
            self = self.parent
        return self

    @property
    def is_differentiated(self) -> bool:
        return self.is_alias or (self.parent is not None and self.parent.is_differentiated)


def lineage_of(value: Value) -> Lineage:
    if value.lineage is None:
        value.lineage = Lineage(is_traced=value.data is None)
    return value.lineage


def root_of(value: Value) -> Lineage:
    return lineage_of(value).root


def inherit(value: Value, source: Value, *, is_alias: bool = False) -> None:
    """Give a value the lineage of the one that it stands for, unless it has one already."""
    if value.lineage is not None:
        return
    lineage = lineage_of(source)
    root, is_alias = lineage.root, is_alias or lineage.is_differentiated
    value.lineage = Lineage(is_traced=root.is_traced, parent=root, is_alias=True) if is_alias else root


def note_source(value: Value, inputs: Sequence[Value]) -> None:
    """Give a result the source that the first of its inputs has, or is."""
    for x in inputs:
        if x.lineage is not None and x.shape == value.shape:
            root = x.lineage.root
            if source := root if root.is_followed else root.source:
                lineage_of(value).source = source
                return


def link(placeholder: Value, source: Value) -> None:
    """Join the lineage of a finished trace's argument, and so that of its casts, to what the argument stands for."""
    lineage_of(placeholder).parent = lineage_of(source)
