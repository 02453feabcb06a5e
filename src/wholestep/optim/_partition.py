"""A rule or a rate for each group of parameters."""

import dataclasses
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import wholestep as ws
from wholestep._array.record import Record
from wholestep._base.errors import ArgumentError
from wholestep._base.weight_names import listed
from wholestep.nn import _paths
from wholestep.optim._core import (
    Flat,
    Optimizer,
    flat,
    foreign_state,
    gives_updates,
    only,
    require_no_search,
    trained,
)
from wholestep.optim._rate import Composite, learning_rate, overridden, override_of, with_overrides_of
from wholestep.optim._tunable import Tunable

# For each group its patterns of paths, or else a function from the parameters to a tree of labels.
_Choice: TypeAlias = tuple[tuple[str, ...], ...] | Callable[[Any], Any]


def partition(transforms: Mapping[Any, Optimizer], param_labels: Any = None) -> Optimizer:
    """Updates each group of parameters with an optimiser of its own.

    The keys of `transforms` are dotted paths with `*` for any text, or tuples of them, and a parameter belongs to the
    first that matches. Or, as in Optax, they are labels, and `param_labels` is a tree of those or a function from the
    parameters to one. A label there stands for everything below it. A trained parameter without a group raises
    `ArgumentError`, and so does a path that an earlier one leaves nothing to.

    The rate of the whole is the highest of the groups'. Setting it keeps the ratios between them.

    >>> optimizer = optim.partition({"head": optim.sgd(0.5), "*": optim.sgd(0.25)})
    >>> params = {"body": ws.ones(()), "head": ws.ones(())}
    >>> ws.tree.map(float, optimizer.update(params, optimizer.init(params))[0])
    {'body': -0.25, 'head': -0.5}
    """
    if not (isinstance(transforms, Mapping) and transforms):
        raise ArgumentError(
            f"partition takes a dict such as {{'head': optim.adam(1e-3), '*': optim.adam(1e-5)}}, got {transforms!r}."
        )
    for optimizer in transforms.values():
        require_no_search("partition", optimizer)
    labels = tuple(transforms)
    choice: _Choice
    if param_labels is None:
        choice = tuple(label if isinstance(label, tuple) else (label,) for label in labels)
    elif callable(param_labels) and not isinstance(param_labels, Record):
        choice = param_labels
    else:
        choice = _FixedLabels(tuple(ws.tree.leaves_with_path(param_labels)))
    return Partition(tuple(transforms.values()), labels, choice)


@dataclasses.dataclass(frozen=True)
class _FixedLabels:
    """A tree of labels in a form that is hashable."""

    by_path: tuple[tuple[str, Hashable], ...]

    def __call__(self, params: Any) -> dict[str, Hashable]:
        return dict(self.by_path)


@dataclasses.dataclass(frozen=True)
class Partition(Tunable, Composite):
    """Its state is a tuple of the groups' states. Each group sees the tree with None at the others' leaves."""

    groups: tuple[Optimizer, ...]
    labels: tuple[Hashable, ...]
    choice: _Choice

    @property
    def gives_updates(self) -> bool:
        return all(map(gives_updates, self.groups))

    def parts(self, state: Any) -> Iterator[tuple[Optimizer, Any]]:
        return zip(self.groups, state, strict=True)

    def init(self, params: Any) -> tuple[Any, ...]:
        leaves = flat(params)
        members = self._members(params, list(trained(params)))
        if not callable(self.choice):
            self._require_useful_patterns(self.choice, list(leaves))
        pairs = zip(self.groups, members, strict=True)
        return tuple(group.init(only(params, {path: leaves[path] for path in paths})) for group, paths in pairs)

    def update(self, grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        if not isinstance(state, tuple | list) or len(state) != len(self.groups):
            raise foreign_state("partition")
        given, weights = trained(grads), flat(params)
        members = self._members(grads if params is None else params, list(given))
        updates: Flat = {}
        states = []
        for group, paths, before, start in zip(self.groups, members, state, self._shared_out(state), strict=True):
            own_weights = None if params is None else only(params, {path: weights.get(path) for path in paths})
            own, after = group.update(only(grads, {path: given[path] for path in paths}), start, own_weights)
            updates |= flat(own)
            states.append(with_overrides_of(before, after))
        return only(grads, updates), tuple(states)

    def rate(self, state: Any) -> ws.Array | None:
        rates = [rate for part in self.parts(self._shared_out(state)) if (rate := learning_rate(*part)) is not None]
        return ws.stack(rates).max() if rates else None

    def _shared_out(self, state: Sequence[Any]) -> list[Any]:
        """The groups' states, in which a rate that was set for the whole has become each group's share of it."""
        own = [
            None if override_of(part) is None else learning_rate(group, overridden(part, None))
            for group, part in self.parts(state)
        ]
        # Where every schedule is at 0, as at the start of a warm-up, the ratios are those of the second update.
        early = [
            None if rate is None else learning_rate(group, _at_second_update(overridden(part, None)))
            for rate, (group, part) in zip(own, self.parts(state), strict=True)
        ]
        if not (known := [pair for pair in zip(own, early, strict=True) if pair[0] is not None]):
            return list(state)
        highest, early_highest = (ws.stack(rates).max() for rates in zip(*known, strict=True))
        shared = []
        for part, rate, early_rate in zip(state, own, early, strict=True):
            if rate is not None and (override := override_of(part)) is not None:
                share = ws.where(highest > 0, _ratio(rate, highest), _ratio(early_rate, early_highest))
                part = overridden(part, ws.where(override < 0, override, override * ws.stop_gradient(share)))
            shared.append(part)
        return shared

    def _members(self, tree: Any, paths: Sequence[str]) -> list[list[str]]:
        """The paths of each group."""
        if callable(self.choice):
            found = dict(ws.tree.leaves_with_path(self.choice(tree)))
            if unknown := [label for label in found.values() if label not in self.labels]:
                raise ArgumentError(f"partition got the label {unknown[0]!r}, and has optimisers for {self.labels}.")
            starts = {path: next((start for start in _ancestry(path) if start in found), None) for path in paths}
            places = {path: self.labels.index(found[start]) for path, start in starts.items() if start is not None}
        else:
            places = _first_matches(self.choice, paths)
        if homeless := [path for path in paths if path not in places]:
            raise ArgumentError(
                f"partition has no group for {listed(homeless)}. Give them one, as a last path of '*' does, "
                "or leave them untrained with nn.freeze."
            )
        return [[path for path in paths if places[path] == place] for place in range(len(self.groups))]

    @staticmethod
    def _require_useful_patterns(patterns: Sequence[Sequence[str]], paths: Sequence[str]) -> None:
        used = set(_first_matches(patterns, paths).values())
        for place, own in enumerate(patterns):
            _paths.select("partition", paths, own)
            if place not in used and own != ("*",):
                raise ArgumentError(
                    f"partition has nothing left for {', '.join(map(repr, own))}, since a parameter belongs to the "
                    "first path that matches. Put the narrower paths first."
                )


def _first_matches(patterns: Sequence[Sequence[str]], paths: Sequence[str]) -> dict[str, int]:
    places: dict[str, int] = {}
    for place, own in enumerate(patterns):
        for pattern in own:
            places = dict.fromkeys(_paths.matching("partition", paths, pattern), place) | places
    return places


def _ancestry(path: str) -> Iterator[str]:
    """A path, and then each that it lies below."""
    while path:
        yield path
        path = path.rpartition(".")[0]
    yield ""


def _at_second_update(state: Any) -> Any:
    return ws.tree.map_with_path(lambda path, x: ws.ones_like(x) if path.rpartition(".")[2] == "count" else x, state)


def _ratio(rate: Any, highest: ws.Array) -> ws.Array:
    return ws.where(rate == highest, 1, rate / ws.where(highest == 0, 1, highest))
