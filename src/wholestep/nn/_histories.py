"""What has become of each layer's buffers outside any trace, and the error for an update that was not kept.

Plain Python has no end at which to see what it kept. So a pass marks the buffers that it started from as outdated, and
the mistake shows when the weights beside those same buffers are updated.
"""

import dataclasses
import weakref
from collections.abc import Collection, Iterable
from typing import NamedTuple, TypeAlias

from wholestep._base.errors import StateError
from wholestep._graph.core import DType, Value
from wholestep._graph.lineage import Lineage, root_of

# Plain Python that updates weights with its own arithmetic is seen only by its passes. A right program may take a few
# from one set of buffers with different weights, as a line search does, and a training loop takes them without end.
_MAX_WEIGHT_CHANGES = 8
# So many compiled calls may lie between one pass and the next, and still be seen to leave the buffers as they were.
_CALLS_TO_FOLLOW = 8

Lineages: TypeAlias = tuple[Lineage, ...]


class Buffers(NamedTuple):
    """The buffers of one layer, as they were at one time."""

    layer: str
    lineages: Lineages
    dtypes: tuple[DType, ...]

    @property
    def roots(self) -> Lineages:
        return tuple(lineage.root for lineage in self.lineages)


class _Updates:
    """The updates of some buffers, and the updates of those in turn."""

    def __init__(self) -> None:
        self.arrays: list[weakref.ref[Lineage]] = []
        self.has_escaped = False  # a traced function's results were computed from one

    @property
    def may_be_held(self) -> bool:
        return self.has_escaped or any(array() is not None for array in self.arrays)


@dataclasses.dataclass
class _History:
    roots: list[weakref.ref[Lineage]]  # the history is deleted with the first of them, whose id may be reused
    is_fresh: bool = False  # the buffers are an update themselves, and the weights have not been trained since
    outdated_as: tuple[DType, ...] | None = None  # their dtypes in a pass that updated them and gave gradients
    steps: int = 0  # how often the weights beside them have been trained since
    updates: _Updates = dataclasses.field(default_factory=_Updates)
    weight: Lineage | None = None  # of the smallest weight that the last pass used
    weight_hash: int | None = None
    weight_changes: int = 0


_histories: dict[tuple[int, ...], _History] = {}


def _find(buffers: Buffers) -> _History | None:
    return _histories.get(tuple(map(id, buffers.roots)))


def _history(buffers: Buffers) -> _History:
    if (key := tuple(map(id, buffers.roots))) not in _histories:
        _histories[key] = _History([weakref.ref(x, lambda _: _histories.pop(key, None)) for x in buffers.roots])
    return _histories[key]


def are_any() -> bool:
    return bool(_histories)


def are_fresh(buffers: Buffers) -> bool:
    return (history := _find(buffers)) is not None and history.is_fresh


def note_update(old: Buffers, new: Buffers) -> None:
    updates, following = _history(old).updates, _history(new)
    updates.arrays = [x for x in updates.arrays if x() is not None]
    updates.arrays += map(weakref.ref, set(new.roots) - set(old.roots))
    following.is_fresh, following.updates = True, updates


def note_outdated(buffers: Buffers, weights: Collection[Value], *, has_escaped: bool = False) -> None:
    """A pass has updated these buffers, and gives gradients to the weights. Those that have contents may be given."""
    history = _history(buffers)
    history.outdated_as = buffers.dtypes
    history.updates.has_escaped |= has_escaped
    for root in buffers.roots:
        root.calls_to_follow = _CALLS_TO_FOLLOW
    if weights and _count_weight_changes(history, weights) >= _MAX_WEIGHT_CHANGES:
        raise dropped(buffers)


def _count_weight_changes(history: _History, weights: Iterable[Value]) -> int:
    """Most buffers have only one pass, and for that one no weight is read, since it may be on another device."""
    weight = min(weights, key=lambda x: x.size)
    last, history.weight = history.weight, root_of(weight)
    if last is not None and last is not history.weight:
        weight_hash = hash(weight.host().tobytes())
        history.weight_changes += weight_hash != history.weight_hash
        history.weight_hash = weight_hash
    return history.weight_changes


def note_inference(buffers: Buffers) -> None:
    """The gradients that follow are for these buffers as they stand."""
    if history := _find(buffers):
        history.outdated_as = None


def note_step(buffers: Buffers, *, is_final: bool, is_traced: bool = False) -> None:
    """An optimiser has updated the weights beside these buffers. `is_final` says that no others are merged in later."""
    if (history := _find(buffers)) is None:
        return
    if history.is_fresh:
        history.is_fresh, history.outdated_as, history.updates = False, None, _Updates()
    if history.outdated_as is None:
        return
    # While the caller holds an update, it may yet be put in. By the next step, it has not been. Whether the caller
    # still holds the result of a traced function is not known, so a traced step that may be a trial is not counted.
    history.steps += is_final or not is_traced
    ran_on_cast = history.outdated_as != buffers.dtypes
    if not history.updates.may_be_held or history.steps > 1 or (is_final and not ran_on_cast):
        raise dropped(buffers)
    if ran_on_cast:  # These may be master weights, whose statistics stay in the cast. Then no further pass starts here.
        history.outdated_as = None


def dropped(buffers: Buffers) -> StateError:
    return StateError(
        f"This step trains {buffers.layer}, but keeps no update of its buffers, so inference would use statistics that "
        "do not fit the weights. Keep the model that nn.apply returns: `output, model = nn.apply(model, x, "
        "train=True)`, return it from the loss with has_aux=True, and update that one, as in "
        "`state.replace(model=model).apply_gradients(grads)`. In a Trainer's loss_fn, call `model(x)` itself. To leave "
        "the buffers as they are, run the layer with train=False, or freeze it."
    )
