"""Averages over steps: of gradients, to act as a larger batch, and of parameters, for a better final model."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import wholestep as ws
from wholestep._base.errors import ArgumentError
from wholestep.nn import _arguments, _hyperparameters
from wholestep.nn._hyperparameters import Count, Real, as_input
from wholestep.optim._core import Optimizer, flat, matching, merged, only, require_no_search, trained, zeros_for
from wholestep.optim._rate import Wrapper
from wholestep.optim._tunable import Tunable

_Tree = TypeVar("_Tree")
_AVERAGE = "averaged_params"

# A trainer adds a dict of this name to the state of `accumulate`, to weight the gradients. It holds "weight", the
# total of those in the window. During a step it also holds "next", the weight of the next gradient; "sums", whether
# that is to be added and not averaged; and perhaps "closes", which ends the window with it.
WINDOW = "window"
UNWEIGHTED = -1.0  # the weight of a window that has a gradient of unknown weight, and so is a plain mean


def accumulate(optimizer: Optimizer, every: int) -> Optimizer:
    """Applies `optimizer` to the mean of each `every` gradients, and gives zero updates between.

    The inner optimiser's count and schedule advance only when it is applied. A trainer weights each gradient by its
    loss's denominator, so that the update is that of one large batch.
    """
    require_no_search("accumulate", optimizer)
    return Accumulate(optimizer, _arguments.count("accumulate", "every", every))


@dataclasses.dataclass(frozen=True)
class Accumulate(Wrapper):
    every: int

    def init(self, params: Any) -> dict[str, Any]:
        return {"held": ws.zeros((), dtype=ws.int32), "inner": self.inner.init(params), "total": zeros_for(params)}

    def update(self, grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        given = trained(grads)
        before = matching("accumulate", given, state["total"], is_state=True)
        given = {path: _arguments.cast(given[path], total.dtype) for path, total in before.items()}
        held = ws.asarray(state["held"]) + 1
        window, inner_state, rest = state.get(WINDOW, {}), state["inner"], {}
        if "next" in window:
            kept, added, weight = _factors(held, window)
            before = {path: x * kept.astype(x.dtype) for path, x in before.items()}
            given = {path: ws.where(added == 0, 0, x * added.astype(x.dtype)) for path, x in given.items()}
            inner_state, rest = _with_next_weight(inner_state, ws.abs(weight)), {WINDOW: {**window, "weight": weight}}
        totals = {path: total + given[path] for path, total in before.items()}
        is_due, count = (ws.asarray(True), held) if "closes" in window else (held >= self.every, self.every)
        means = only(grads, {path: total / count for path, total in totals.items()})
        updates, advanced = self.inner.update(means, inner_state, params)
        waiting = flat(state["inner"])
        inner = {path: ws.where(is_due, new, waiting[path]) for path, new in flat(advanced).items()}
        return ws.tree.map(lambda update: ws.where(is_due, update, 0), updates), {
            "held": ws.where(is_due, 0, held),
            "inner": merged(state["inner"], inner),
            "total": merged(state["total"], {path: ws.where(is_due, 0, total) for path, total in totals.items()}),
            **rest,
        }


def _factors(held: ws.Array, window: Mapping[str, Any]) -> tuple[ws.Array, ws.Array, ws.Array]:
    """Factors for the total and the new gradient that keep `total / held` the window's gradient, and its weight.

    With equal weights both factors are exactly 1.
    """
    now, sums = held.astype(ws.float32), window["sums"]
    earlier = ws.where(held == 1, 0, window["weight"])
    weight = earlier + window["next"]
    divisor = ws.where(sums | (weight == 0), 1, weight)
    kept = now * ws.where(sums, 1, earlier) / (ws.maximum(now - 1, 1) * divisor)
    added = now * window["next"] / divisor
    is_plain = earlier == UNWEIGHTED
    return ws.where(is_plain, 1, kept), ws.where(is_plain, 1, added), ws.where(is_plain, UNWEIGHTED, weight)


def _with_next_weight(state: Any, weight: ws.Array) -> Any:
    """To an `accumulate` inside another, a whole window of the outer one is one gradient."""

    def weighted(path: str, link: Mapping[str, Any]) -> Mapping[str, Any]:
        if "next" not in (window := link.get(WINDOW, {})):
            return link
        return {**link, WINDOW: {**window, "next": ws.where(window["sums"], 1, weight)}}

    return map_accumulations(state, weighted)


def map_accumulations(state: Any, change: Callable[[str, Mapping[str, Any]], Any], prefix: str = "") -> Any:
    """An optimiser's state with that of each `accumulate` in it replaced by `change(prefix of its paths, state)`."""

    def is_link(node: Any) -> bool:
        return isinstance(node, dict) and node.keys() >= {"held", "inner", "total"}

    nodes, structure = ws.tree.flatten_with_path(state, is_leaf=is_link)
    if not any(is_link(node) for _, node in nodes):
        return state
    changed = []
    for path, node in nodes:
        if is_link(node):
            start = f"{prefix}{path}." if path else prefix
            node = change(start, node)
            node = {**node, "inner": map_accumulations(node["inner"], change, f"{start}inner.")}
        changed.append(node)
    return ws.tree.unflatten(structure, changed)


def accumulations(state: Any) -> dict[str, Mapping[str, Any]]:
    """The state of each `accumulate` in an optimiser's, by the prefix of its paths. The outermost is first."""
    found: dict[str, Mapping[str, Any]] = {}
    map_accumulations(state, found.setdefault)
    return found


def average_params(decay: Real | None = None, *, start: Count = 0) -> Optimizer:
    """Keeps an average of the parameters after each update, for `averaged_params` to read. It goes last in a chain.

    With `decay`, `average = decay * average + (1 - decay) * p`; without, every step counts the same. The average
    begins at the parameters after update number `start` (from 0), and until then follows them.
    """
    decay = None if decay is None else _hyperparameters.real("average_params", "decay", decay, high=1)
    return AverageParams(decay, _hyperparameters.count("average_params", "start", start, least=0))


@dataclasses.dataclass(frozen=True)
class AverageParams(Tunable):
    decay: Real | None
    start: Count

    def init(self, params: Any) -> dict[str, Any]:
        copies = {path: _arguments.widened(x).copy() for path, x in trained(params).items()}
        return {_AVERAGE: only(params, copies), "count": ws.zeros((), dtype=ws.int32)}

    def update(self, grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        updates, count = trained(grads), ws.asarray(state["count"])
        weights = matching("average_params", updates, params, is_state=False)
        averages = matching("average_params", updates, state[_AVERAGE], is_state=True)
        seen = ws.maximum(count - as_input(self.start), 0)
        fixed_share = None if self.decay is None else as_input(1 - self.decay)
        for path, average in averages.items():
            latest = _arguments.widened(weights[path]) + _arguments.cast(updates[path], average.dtype)
            share = 1 / ws.astype(seen + 1, average.dtype) if fixed_share is None else fixed_share
            averages[path] = ws.where(seen == 0, latest, average + share * (latest - average))
        return grads, {_AVERAGE: merged(state[_AVERAGE], averages), "count": count + 1}


def averaged_params(state: Any, params: _Tree) -> _Tree:
    """The model with a copy of the averages that `average_params` has kept in `state`. Buffers are the model's own."""

    def has_averages(node: Any) -> bool:
        return isinstance(node, Mapping) and _AVERAGE in node

    for node in ws.tree.leaves(state, is_leaf=has_averages):
        if has_averages(node):
            averages = flat(node[_AVERAGE])
            like = matching("averaged_params", averages, params, is_state=False)
            return merged(params, {path: ws.astype(x, like[path].dtype) for path, x in averages.items()})
    raise ArgumentError("This optimiser's state holds no averages. End its chain with optim.average_params(decay).")
