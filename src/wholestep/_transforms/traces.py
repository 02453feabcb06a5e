"""The traces that one compiled function keeps, and making another when none of them fits a call."""

import itertools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from wholestep._backends.interface import Storage
from wholestep._graph.core import Host, all_nodes
from wholestep._graph.host import HostCall
from wholestep._graph.text import graph_text
from wholestep._transforms.reads.substitutes import can_vary
from wholestep._transforms.reads.watch import Change, is_setting
from wholestep._transforms.traced import CallToTrace, StandInsRefused, Traced, TraceHistory, trace_call

_MAX_SIGNATURES = 256  # the oldest goes first
_MAX_TRACES_PER_SIGNATURE = 8  # such as one for each value of a flag
_MAX_COMPARED = 8  # the latest signatures, whose programs a new trace may share


class Added(NamedTuple):
    traced: Traced
    further: list[Host]  # the inputs that follow the arguments
    reason: str | None  # why it was traced, if its signature has been traced before
    is_trial: bool  # whether it only gives other numbers to the program of another signature


class Traces:
    """The traces of one function. `find` needs no lock, because `add` replaces lists and never changes one."""

    def __init__(self) -> None:
        self._by_signature: dict[Hashable, list[Traced]] = {}  # the latest first
        self._stand_ins = True

    def find(self, key: Hashable, inputs: Sequence[Storage]) -> tuple[Traced, list[Host]] | None:
        """A trace that holds for a call, with the inputs that follow the arguments."""
        for traced in self._by_signature.get(key, ()):
            if (further := traced.further_inputs(inputs)) is not None:
                return traced, further
        return None

    def add(self, key: Hashable, call: CallToTrace) -> Added:
        """Trace a call."""
        earlier = self._by_signature.get(key, [])
        latest = earlier[:1] or next(reversed(self._by_signature.values()), [])[:1]
        changes = [change for traced in latest for change in traced.watch.changes()]
        varying = [change.location for change in changes if change.location and _keeps_its_kind(change)]
        history = TraceHistory(
            known=[location for traced in latest for location in traced.watch.locations],
            varying=[*varying, *(location for traced in latest for location in traced.substituted)],
            numbers=earlier[0].numbers if earlier else [],
        )
        # A trace for an old flag may be needed again. One for an old model would only keep that model in memory.
        kept = [traced for traced in earlier if all(map(_may_be_undone, traced.watch.changes()))]
        try:
            new, further = trace_call(call, history, stand_ins=self._stand_ins)
        except StandInsRefused:
            refused = True
        else:
            refused = False
        if refused:  # outside the handler, so that an error of the function's own is shown alone
            new, further = trace_call(call, history, stand_ins=False)
            self._stand_ins = False
        # Other signatures may have the same program, as the states of a sweep over an optimiser's numbers do.
        others = [traces[0] for traces in itertools.islice(reversed(self._by_signature.values()), _MAX_COMPARED)]
        twin = next((traced for traced in (*earlier[:1], *others) if _is_same_program(new, traced)), None)
        if twin is not None:
            new.executables.update(twin.executables)
        is_trial = not earlier and twin is not None and _has_other_constants(new, twin)
        self._by_signature.pop(key, None)
        if len(self._by_signature) >= _MAX_SIGNATURES:
            del self._by_signature[next(iter(self._by_signature))]
        self._by_signature[key] = [new, *kept[: _MAX_TRACES_PER_SIGNATURE - 1]]
        return Added(new, further, _reason(earlier[0], changes) if earlier else None, is_trial)


def _keeps_its_kind(change: Change) -> bool:
    """Whether one trace could serve for both values. For arrays that takes one shape and one dtype."""
    old, new = change.old, change.new
    forms = [(x.shape, x.dtype) if getattr(x, "ndim", 0) else () for x in (old, new) if can_vary(x)]
    return len(forms) == 2 and forms[0] == forms[1]


def _may_be_undone(change: Change) -> bool:
    return change.location is not None and is_setting(change.old) and not _keeps_its_kind(change)


def _has_other_constants(a: Traced, b: Traced) -> bool:
    pairs = zip(a.constants, b.constants, strict=False)
    return any(not x.shape and not y.shape and x.host() != y.host() for x, y in pairs)


def _is_same_program(a: Traced, b: Traced) -> bool:
    if len(a.graph.nodes) != len(b.graph.nodes) or [x.type for x in a.graph.inputs] != [x.type for x in b.graph.inputs]:
        return False
    if any(isinstance(node.primitive, HostCall) for node in all_nodes(a.graph)):
        return False  # the text leaves out the functions that they call
    return a.donated == b.donated and graph_text(a.graph, origins=True) == graph_text(b.graph, origins=True)


def _reason(stale: Traced, changes: list[Change]) -> str:
    if changes:
        return f"the variable {changes[0].name}, which it uses, has changed. Pass what changes as an argument"
    names = " or ".join(location.name for location in stale.substituted) or "an argument"
    return (
        f"a number that comes from {names} has changed, and the function reads it out, as float() and range() do. "
        "Use it only in arithmetic, comparisons and functions on arrays"
    )
