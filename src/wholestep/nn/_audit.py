"""Judging at the end of a trace whether it keeps the buffers' updates, from what reaches its results.

The body of a loop or a branch is judged by itself, and then again as a part of each trace round it. What concerns the
buffers that came from outside the outermost trace is left for their histories, each time that the function is called.
"""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, cast

from wholestep._graph.core import Node, Value, Values, live_nodes, tape
from wholestep._graph.lineage import Lineage, root_of
from wholestep.nn import _histories as histories
from wholestep.nn._histories import Buffers, Lineages, dropped


@dataclasses.dataclass(eq=False)
class Pass:
    """One `nn.apply` has updated a layer's buffers."""

    buffers: Buffers
    updated: Buffers
    weights: Lineages
    may_train: bool  # it ran under a derivative, which may be taken with respect to its weights
    trains_constants: bool  # that derivative is taken outside the trace, with respect to weights that have contents
    has_escaped: bool = False  # the results of a trace were computed from the update
    is_used: bool = False  # as `_Family.is_used` said at the end of the last trace round it

    @property
    def trains(self) -> bool:
        return self.trains_constants or any(weight.is_differentiated for weight in self.weights)


class Inference(NamedTuple):
    """A layer has run under a derivative with train=False."""

    buffers: Buffers


@dataclasses.dataclass(eq=False)
class Step:
    """An optimiser has updated the weights beside a layer's buffers."""

    buffers: Buffers
    weights: Lineages
    old_weight: Lineage  # one of the weights, before and after the step
    new_weight: Lineage
    is_final: bool
    is_judged: bool = False


Note = Pass | Inference | Step


class _Ending:
    """What the end of a trace shows. All the layers share one, since each part of it takes a sweep over the nodes."""

    def __init__(self, arguments: Values, nodes: Sequence[Node], outputs: Values) -> None:
        self._nodes, self._outputs = nodes, outputs
        self.arguments, self.results = set(map(root_of, arguments)), set(map(root_of, outputs))

    @functools.cached_property
    def live(self) -> set[Lineage]:
        inputs = (x for node in live_nodes(self._nodes, self._outputs) for x in node.inputs)
        return self.results | {x.lineage.root for x in inputs if x.lineage}

    @functools.cached_property
    def stored(self) -> set[Lineage]:
        """What the results may be selections or averages of: all that reaches them without being broadcast.

        An update that only its own layer reads, as that of a spectral norm is, is live but not stored.
        """
        found = set(self._outputs)
        for node in reversed(self._nodes):
            if sizes := [y.size for y in node.outputs if y in found]:
                found.update(x for x in node.inputs if x.size >= min(sizes))
        return {x.lineage.root for x in found if x.lineage}

    @functools.cached_property
    def computed(self) -> set[Lineage]:
        return {y.lineage.root for node in self._nodes for y in node.outputs if y.lineage}


class _Family:
    """The passes that started from one set of buffers, or from the update of another of them."""

    def __init__(self) -> None:
        self.passes: list[Pass] = []
        self.updates: set[Lineage] = set()
        self.is_trained = False  # an optimiser has updated the weights beside one of the updates

    def has_escaped(self, ending: _Ending) -> bool:
        return any(x.has_escaped for x in self.passes) or not ending.live.isdisjoint(self.updates)

    def is_used(self, ending: _Ending) -> bool:
        """Whether an update has been trained or stored, so that the old buffers among the results prove nothing."""
        # An update that a nested trace has stored, as one branch of a `cond` may, can come out with no lineage.
        is_hidden = any(x.is_used and ending.computed.isdisjoint(x.updated.roots) for x in self.passes)
        return self.is_trained or is_hidden or not ending.stored.isdisjoint(self.updates)


class Audit:
    """The notes of the outermost trace under way, and of those nested in it."""

    def __init__(self) -> None:
        self.notes: list[Note] = []
        self.unsettled: list[Note] = []
        self.marks_arguments = False

    @staticmethod
    def add(note: Note) -> None:
        tape.audit = tape.audit or Audit()
        cast(Audit, tape.audit).notes.append(note)

    def review(self, first: int, arguments: Values, nodes: Sequence[Node], outputs: Values) -> None:
        ending, own = _Ending(arguments, nodes, outputs), self.notes[first:]
        families, fresh, outdated_steps, lone_steps = self._replay(first)
        trained = {weight.root for note in own if isinstance(note, Step) for weight in note.weights}
        earlier: set[Note] = set()
        self.unsettled = []
        for note in own:
            roots = note.buffers.roots
            family = families.get(roots) or _Family()
            if isinstance(note, Pass):
                note.has_escaped, note.is_used = family.has_escaped(ending), family.is_used(ending)
                if roots not in fresh and note.trains:
                    self._review_pass(note, ending, trained)
            elif isinstance(note, Inference):
                self.unsettled.append(note)
            elif note in outdated_steps and not note.is_judged:
                note.is_judged = True
                if not _is_kept(roots, family, ending):
                    raise dropped(note.buffers)
            elif note in lone_steps and not _is_kept(roots, family, ending):
                # Only the buffers' history can tell whether the passes at other weights were the step's only ones.
                self.unsettled += [*(x for x in family.passes if x.may_train and x in earlier), note]
            earlier.add(note)
        self.marks_arguments = any(isinstance(note, Pass) for note in self.unsettled)

    def _replay(self, first: int) -> tuple[dict[Lineages, _Family], set[Lineages], set[Step], set[Step]]:
        """The family of each set of buffers, the sets that are updates, and two kinds of step.

        The first kind follows a pass from its own buffers and weights. The second follows none, or only passes at other
        weights, as in a line search. So its buffers may be the update from a pass outside the trace.
        """
        families: dict[Lineages, _Family] = {}
        fresh = {note.buffers.roots for note in self.notes[first:] if histories.are_fresh(note.buffers)}
        passed: dict[Lineages, set[Lineage]] = {}  # the weights of the passes that gave gradients from each set
        inferred: set[Lineages] = set()  # the sets whose last gradients were taken with train=False
        outdated_steps, lone_steps = set(), set()
        for note in self.notes:
            roots = note.buffers.roots
            if isinstance(note, Pass):
                family = families[note.updated.roots] = families.setdefault(roots, _Family())
                family.passes.append(note)
                family.updates |= set(note.updated.roots) - set(roots)
                fresh.add(note.updated.roots)
                if note.may_train:
                    passed.setdefault(roots, set()).update(_roots(note.weights))
                    inferred.discard(roots)
            elif isinstance(note, Inference):
                inferred.add(roots)
            elif roots in fresh:
                families.setdefault(roots, _Family()).is_trained = True
            elif roots in inferred:
                continue
            elif _roots(note.weights).isdisjoint(passed.get(roots, ())):
                lone_steps.add(note)
            else:
                outdated_steps.add(note)
        return families, fresh, outdated_steps, lone_steps

    def _review_pass(self, note: Pass, ending: _Ending, trained: set[Lineage]) -> None:
        """The function may have updated the weights with its own arithmetic, or may leave that to its caller."""
        results, weights = ending.results, _roots(note.weights)
        differentiated = _roots(weight for weight in note.weights if weight.is_differentiated)
        are_returned = differentiated <= results
        # The function may take gradients at weights of its own making, which nobody expects to see among the results.
        are_replaced = not are_returned and differentiated <= ending.arguments
        if are_replaced and results.issuperset(note.buffers.roots) and not note.is_used:
            raise dropped(note.buffers)
        # A function that returns an update and other weights may be a whole step, which leaves nothing to its caller.
        if trained.isdisjoint(weights) and (are_returned or not note.has_escaped):
            self.unsettled.append(note)

    def settle(self, given: Mapping[Lineage, Value]) -> dict[Lineage, Lineage]:
        followed = {}
        for note in self.unsettled:
            if (buffers := _outside(note.buffers, given)) is None:
                continue
            if isinstance(note, Pass):
                weight = next((root_of(given[x.root]) for x in note.weights if x.root in given), None)
                histories.note_outdated(buffers, weight, has_escaped=note.has_escaped)
            elif isinstance(note, Step):
                old, new = _given(note.old_weight.root, given), Lineage(is_traced=False)
                if histories.note_step(buffers, old, new, is_final=note.is_final):
                    followed[note.new_weight] = new
            else:
                histories.note_inference(buffers)
        return followed


def _roots(lineages: Iterable[Lineage]) -> set[Lineage]:
    return {lineage.root for lineage in lineages}


def _is_kept(old: Lineages, family: _Family, ending: _Ending) -> bool:
    """Whether a trace that trains the weights beside the `old` buffers keeps an update of them."""
    if ending.results.issuperset(old):
        return family.is_used(ending)
    return family.has_escaped(ending) or ending.live.isdisjoint(old)


def _outside(buffers: Buffers, given: Mapping[Lineage, Value]) -> Buffers | None:
    """The caller's own buffers that these stand for, or None if the trace has computed them."""
    if any(root.is_traced and root not in given for root in buffers.roots):
        return None
    return buffers._replace(lineages=tuple(_given(root, given) for root in buffers.roots))


def _given(root: Lineage, given: Mapping[Lineage, Value]) -> Lineage:
    return root_of(given[root]) if root in given else root
