"""Master copies: float32 copies of half-precision weights, in which an optimiser adds up its updates.

A bfloat16 weight of 1 has no neighbour nearer than 0.004, so rounding would erase every update of 0.001. The master
takes the updates, and the weight is always the master, rounded. Only the outermost optimiser with a rate keeps masters,
since it hands them to those inside it in the place of the weights.

They are `{MASTERS: {name of a dtype: a tree like the parameters}}`, and are absent if no weight has half precision.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import wholestep as ws
from wholestep._array import dtypes
from wholestep._array.upgrades import MASTERS
from wholestep.nn._arguments import cast, widened
from wholestep.optim._core import Flat, flat, matching, merged, only, trained

Masters: TypeAlias = Mapping[str, Any]
_Update: TypeAlias = Callable[[Any, Any], tuple[Any, Any]]  # from gradients and parameters, to updates and a state


def halves(tree: Any) -> Flat:
    """The trained leaves that have half precision."""
    return {path: x for path, x in trained(tree).items() if dtypes.working(x.dtype) != x.dtype}


def in_float32(tree: Any) -> Any:
    """The tree with those leaves widened."""
    found = halves(tree)
    return merged(tree, {path: widened(x) for path, x in found.items()}) if found else tree


def masters_for(params: Any) -> Masters:
    by_dtype: dict[str, Flat] = {}
    for path, x in halves(params).items():
        by_dtype.setdefault(x.dtype.name, {})[path] = widened(x)
    return {MASTERS: {name: only(params, copies) for name, copies in by_dtype.items()}} if by_dtype else {}


def update_masters(
    operation: str, update: _Update, grads: Any, masters: Masters, params: Any
) -> tuple[Any, Any, Masters]:
    """Run `update` in float32, and return its updates, its state and the next masters.

    Each update also carries whatever earlier ones lost to rounding, so `apply_updates` lands on the rounded master.
    """
    trees, given = masters.get(MASTERS, {}), trained(grads)
    kept = {path: x for tree in trees.values() for path, x in flat(tree).items() if path in given}
    weights = {} if params is None else {path: x for path, x in halves(params).items() if path in given}
    if not (kept or weights):
        return (*update(in_float32(grads), params), masters)
    if params is None:
        updates, state = update(in_float32(grads), None)
        changes, moved = _between_roundings(trees, kept, flat(updates))
    else:
        kept = matching(operation, weights, kept, is_state=True)
        starts = {path: _start(kept[path], weight) for path, weight in weights.items()}
        updates, state = update(in_float32(grads), merged(params, starts))
        steps = {path: x for path, x in flat(updates).items() if path in starts}
        changes = {path: cast(x, ws.float32) + _lost(starts[path], weights[path]) for path, x in steps.items()}
        moved = {path: widened(weights[path]) + change for path, change in changes.items()}
    return merged(updates, changes), state, {MASTERS: {name: merged(tree, moved) for name, tree in trees.items()}}


def _start(master: ws.Array, weight: ws.Array) -> ws.Array:
    """The master, unless something else has changed the weight since, such as loading a file or pruning."""
    return ws.where(cast(master, weight.dtype) == weight, master, widened(weight))


def _lost(master: ws.Array, weight: ws.Array) -> ws.Array:
    return ws.where(ws.isinf(weight), 0, master - widened(weight))


def _between_roundings(trees: Mapping[str, Any], masters: Flat, updates: Flat) -> tuple[Flat, Flat]:
    """Without the weights to look at: the change in each rounded master, and the next masters."""
    changes, moved = {}, {}
    for dtype, tree in trees.items():
        for path in [path for path in flat(tree) if path in masters and path in updates]:
            moved[path] = masters[path] + cast(updates[path], ws.float32)
            before, after = (widened(cast(x, getattr(ws, dtype))) for x in (masters[path], moved[path]))
            changes[path] = ws.where(after == before, 0, after - before)
    return changes, moved
