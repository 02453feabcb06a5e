"""Carrying a trace's `Audit`, and the lineages of the arrays that it returns unchanged, into each compiled call.

A call that takes a shortcut does neither. Its trees are still packed, so none of their arrays has a lineage.
"""

from collections.abc import Collection, Mapping
from typing import Any, TypeVar

from wholestep._array import nodes
from wholestep._array.array import Array
from wholestep._graph.core import Audit, Value, Values
from wholestep._graph.lineage import Lineage, lineage_of, root_of
from wholestep._transforms.flat import Flat
from wholestep._transforms.parameters import Place

T = TypeVar("T")


class CallAudit:
    """What each call of one trace has to do with the lineages of its arguments."""

    def __init__(self, audit: Audit | None, placeholders: Values, outputs: Values, donated: Collection[Place]) -> None:
        self._audit, self._donated, self._placeholders = audit, donated, list(map(lineage_of, placeholders))
        positions = {lineage: position for position, lineage in enumerate(self._placeholders)}
        self._outputs = list(map(root_of, outputs))
        self._unchanged = {n: positions[root] for n, root in enumerate(self._outputs) if root in positions}

    def before_call(self, arguments: Mapping[Place, Any], flats: Mapping[Place, Flat]) -> dict[int, Lineage]:
        """Settle the audit, which may raise. Returns the lineages that outputs are to have, by their positions."""
        audit = self._audit if self._audit and self._audit.unsettled else None
        if not (audit or self._unchanged):
            return {}
        given: dict[int, Value] = {}
        start = 0
        for place, flat in flats.items():
            # A donated tree will not be seen again, so it stays packed.
            if audit and audit.marks_arguments and place not in self._donated:
                flat.unpack(arguments[place])
            given.update((n, x._value) for n, x in enumerate(flat.arrays, start) if type(x) is Array)
            start += len(flat.arrays if flat.packed is None else flat.packed)
        made = audit.settle({self._placeholders[position]: x for position, x in given.items()}) if audit else {}
        sources = {n: given[position].lineage for n, position in self._unchanged.items() if position in given}
        followed = {n: lineage.root for n, lineage in sources.items() if lineage and lineage.root.calls_to_follow > 0}
        for root in followed.values():
            root.calls_to_follow -= 1
        if made:
            followed.update((n, made[root]) for n, root in enumerate(self._outputs) if root in made)
        return followed


def with_lineages(result: T, lineages: Mapping[int, Lineage]) -> T:
    if lineages:
        arrays = [leaf for leaf in nodes.flatten(result)[0] if isinstance(leaf, Array)]
        for position, lineage in lineages.items():
            arrays[position]._value.lineage = lineage
    return result
