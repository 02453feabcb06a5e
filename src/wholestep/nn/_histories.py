"""What has become of each layer's buffers outside any trace, and the error for an update that was not kept.

Plain Python has no end at which to see what it kept, and a single step proves little: the optimiser may have made a
trial, or the buffers may be put in afterwards. So a pass marks the buffers that it started from as outdated, and the
mistake shows when an optimiser goes on training the weights beside those same buffers, each step from the last. A
loop that trains with its own arithmetic shows only by its passes, each at weights that were computed from the last's.
"""

import dataclasses
import weakref
from typing import NamedTuple, TypeAlias

from wholestep._base.errors import StateError
from wholestep._graph.lineage import Lineage

# A right program may take so many steps in a row before it puts in new buffers. Sharpness-aware minimisation does, if
# it steps to the nearby weights and back.
_MAX_STEPS = 2
# It may take more passes in a row, each at weights that follow from the last's, as a few steps of an inner loop do.
_MAX_PASSES = 8
# So many compiled calls may lie between one pass and the next, and still be seen to leave the buffers as they were.
_CALLS_TO_FOLLOW = 8

Lineages: TypeAlias = tuple[Lineage, ...]


class Buffers(NamedTuple):
    """The buffers of one layer, as they were at one time."""

    layer: str
    lineages: Lineages

    @property
    def roots(self) -> Lineages:
        return tuple(lineage.root for lineage in self.lineages)


class _Updates:
    """The updates of some buffers, and the updates of those in turn."""

    def __init__(self) -> None:
        self.arrays: list[weakref.ref[Lineage]] = []
        self.is_taken = False  # one has been trained, or a traced function's results were computed from one
        self.trained_at: int | None = None  # the value of `_time` when one was last trained

    @property
    def may_be_kept(self) -> bool:
        return self.is_taken or any(array() is not None for array in self.arrays)


@dataclasses.dataclass
class _History:
    roots: list[weakref.ref[Lineage]]  # the history is deleted with the first of them, whose id may be reused
    is_initial: bool = False  # a training state was created with these buffers
    is_fresh: bool = False  # the buffers are an update themselves, and the weights have not been trained since
    outdated_at: int | None = None  # the value of `_time` at a pass that updated them, until its gradients are applied
    updates: _Updates = dataclasses.field(default_factory=_Updates)
    # For each weight that a step has made beside the outdated buffers, how many such steps in a row led to it.
    steps: weakref.WeakKeyDictionary[Lineage, int] = dataclasses.field(default_factory=weakref.WeakKeyDictionary)
    # The same for each weight that a pass has used, and the value of `_time` at the last pass.
    passes: weakref.WeakKeyDictionary[Lineage, int] = dataclasses.field(default_factory=weakref.WeakKeyDictionary)
    passed_at: int = 0


_time = 0  # how many steps have been noted, of any layer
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


def note_initial(buffers: Buffers) -> None:
    _history(buffers).is_initial = True


def note_update(old: Buffers, new: Buffers) -> None:
    updates, following = _history(old).updates, _history(new)
    updates.arrays = [x for x in updates.arrays if x() is not None]
    updates.arrays += map(weakref.ref, set(new.roots) - set(old.roots))
    following.is_fresh, following.updates = True, updates


def note_outdated(buffers: Buffers, weight: Lineage | None, *, has_escaped: bool = False) -> None:
    """A pass has updated these buffers, and gives gradients to the weights. `weight` is the root of one of those."""
    history = _history(buffers)
    history.outdated_at = _time
    history.updates.is_taken |= has_escaped
    for root in buffers.roots:
        root.calls_to_follow = _CALLS_TO_FOLLOW
    if weight is not None and _count_passes(history, weight) > _MAX_PASSES:
        raise dropped(buffers)


def _count_passes(history: _History, weight: Lineage) -> int:
    """How many passes in a row have led to this weight, with the one that is using it."""
    if (trained_at := history.updates.trained_at) is not None and trained_at >= history.passed_at:
        history.passes.clear()  # the last pass's update was kept, and the buffers have been reset since
    history.passed_at, weight.is_followed = _time, True
    if (source := weight.source) is None:
        return history.passes.setdefault(weight, 1)
    source.source = None  # or each weight would keep the lineages of all the earlier ones
    return history.passes.setdefault(weight, history.passes.get(source, 0) + 1)


def note_inference(buffers: Buffers) -> None:
    """The gradients that follow are for these buffers as they stand."""
    if history := _find(buffers):
        history.outdated_at = None


def note_step(buffers: Buffers, old_weight: Lineage, new_weight: Lineage, *, is_final: bool) -> bool:
    """An optimiser has updated a weight beside these buffers. Returns whether that counts towards the error.

    `is_final` says that the result is a training state, and so no trial.
    """
    global _time
    now, _time = _time, _time + 1
    if (history := _find(buffers)) is None:
        return False
    if history.is_fresh:
        history.updates.is_taken, history.updates.trained_at = True, now
        history.is_fresh, history.outdated_at, history.updates = False, None, _Updates()
    may_be_kept = history.updates.may_be_kept
    # An earlier step may have applied the pass's gradients beside its update, as a client in federated learning does.
    if history.outdated_at is None or (may_be_kept and history.outdated_at != now):
        return False
    steps = history.steps.get(old_weight, 0) + 1
    # Any buffers but a new state's may be an update themselves, which a compiled call or arithmetic has made.
    if steps > _MAX_STEPS or (is_final and not may_be_kept and history.is_initial):
        raise dropped(buffers)
    history.outdated_at, history.steps[new_weight] = None, steps
    return True


def dropped(buffers: Buffers) -> StateError:
    return StateError(
        f"This step trains {buffers.layer}, but keeps no update of its buffers, so inference would use statistics that "
        "do not fit the weights. Keep the model that nn.apply returns: `output, model = nn.apply(model, x, "
        "train=True)`, return it from the loss with has_aux=True, and update that one, as in "
        "`state.replace(model=model).apply_gradients(grads)`. In a Trainer's loss_fn, call `model(x)` itself. To leave "
        "the buffers as they are, run the layer with train=False, or freeze it."
    )
