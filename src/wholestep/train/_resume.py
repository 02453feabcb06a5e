"""What a checkpoint holds beside the state, and going on from it."""

import collections
import dataclasses
import warnings
from collections.abc import Iterator, Mapping, Sequence, Sized
from typing import Any

from wholestep._base.errors import ArgumentError, NotFoundError, StateError
from wholestep.train._callbacks import Callback
from wholestep.train._changes import Change, require_unchanged
from wholestep.train._checkpoints import Checkpoints
from wholestep.train._code import CodeCheck
from wholestep.train._cursor import Cursor, Mark, is_resumable
from wholestep.train._experiment import Experiment
from wholestep.train._folder import CheckpointInfo
from wholestep.train._loop import Loop
from wholestep.train._plain import from_json, to_json
from wholestep.train._ranks import Ranks
from wholestep.train._state import restore
from wholestep.train._totals import Totals
from wholestep.train._window import is_weighted, reopened


@dataclasses.dataclass
class Ledger:
    """The trainer's own running totals."""

    history: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    totals: Totals = dataclasses.field(default_factory=Totals)  # of this epoch's losses
    position: Any = None  # the source's state_dict or Mark after the last batch that was consumed
    experiment: Experiment | None = None  # set by `resume`


def bookmark(loop: Loop, ledger: Ledger, callbacks: Sequence[Callback]) -> dict[str, Any]:
    """The contents of trainer.json."""
    mark = ledger.position if isinstance(ledger.position, Mark) else None
    return {
        "epoch": loop.epoch,
        "batch": loop.batch,
        "batches_per_superbatch": loop._schedule.batches,
        "totals": to_json(vars(ledger.totals), "loss"),
        "held_rate": loop._held_rate,
        "rate_scale": loop._rate_scale,
        "history": to_json(ledger.history, "history"),
        "data": to_json(None if mark else ledger.position, "The data's state_dict()"),
        "replay": to_json(mark and mark.to_record(), "The position in the data"),
        "experiment": to_json(ledger.experiment and ledger.experiment.to_record(), "The fit's settings"),
        "callbacks": {name: to_json(c.state_dict(), f"{name}.state_dict()") for name, c in _by_name(callbacks).items()},
    }


def resume(
    checkpoints: Checkpoints,
    loop: Loop,
    ledger: Ledger,
    cursor: Cursor,
    callbacks: Sequence[Callback],
    ranks: Ranks,
    metadata: Mapping[str, Any],
    code: CodeCheck,
    allowed: Sequence[str] | bool,
) -> CheckpointInfo | None:
    """Put the latest checkpoint into the loop, the ledger, the source and the callbacks. Only rank 0 reads it.

    Raises ArgumentError if the fit's settings are not the checkpoint's, apart from those that are `allowed` to change.
    """
    ledger.experiment = experiment = Experiment(loop, cursor, metadata, code)
    try:
        found = checkpoints._read("latest", to_resume=True) if ranks.leads else None
    except NotFoundError:
        found = None
    if ranks.leads:
        record = ((found and found[1][1]) or {}).get("experiment") or {}
        code.start(loop.state, cursor.source, from_json(record.get("code")))
    if (found := ranks.from_leader(found)) is None:
        return None
    info, (snapshot, saved) = found
    if loop.step > snapshot["step"]:
        raise StateError(
            f"fit got a state at step {loop.step:,}, but would resume from the checkpoint of step {info.step:,} in "
            f"{checkpoints.directory}. Pass a new state to resume, or another folder to go on from this state."
        )
    # A state of the same step is what an earlier fit returned, and the caller may have changed it on purpose.
    handed_over = 0 < loop.step == snapshot["step"]
    if not handed_over:
        loop.state = restore(snapshot, loop.state, f"The checkpoint {info.path}")
    elif is_weighted(loop.state):
        loop.state = reopened(loop.state, lambda: restore(snapshot, loop.state, info.path.name), loop._device)
    loop.step = info.step
    if saved is None:
        warnings.warn(f"{info.path} holds a state but no trainer's position, so the data starts afresh.", stacklevel=3)
        return info

    saved = from_json(saved)
    if (before := saved["batches_per_superbatch"]) != (now := loop._schedule.batches):
        raise ArgumentError(
            f"The checkpoint {info.path} was made with batches_per_superbatch={before}, and this fit has {now}. "
            "Use the same, or another folder."
        )
    ledger.history, loop._held_rate = saved["history"], saved["held_rate"]
    loop._rate_scale = saved.get("rate_scale", 1.0)
    if saved["epoch"] >= loop.epoch:
        loop.epoch, loop.batch = saved["epoch"], saved["batch"]
        ledger.totals = Totals.from_bookmark(saved)

    changes = ranks.from_leader(experiment.changes(info, saved) if ranks.leads else [])
    is_stage = experiment.go_on_from(saved, handed_over=handed_over, ranks=ranks)
    names = () if isinstance(allowed, bool) else allowed
    if not is_stage and allowed is not True:
        _refuse([change for change in changes if not change.is_among(names)], info, ranks)

    # A generator that cannot be replayed has no other way to start afresh than to be called new.
    is_called_new = "data" in names and isinstance(cursor.source, Iterator) and cursor.mark is not None
    is_new_data = is_called_new or any(change.option == "data" for change in changes)
    is_in_place = not is_new_data and _find_place(cursor, loop, saved, ranks, handed_over)
    if not is_in_place and not loop._schedule.is_over(loop._place):
        _begin_pass_again(loop, ledger, cursor.source, warn=not is_new_data)
    for name, callback in _by_name(callbacks).items():
        if name in saved["callbacks"]:
            callback.load_state_dict(saved["callbacks"][name])
    return info


def _refuse(changes: Sequence[Change], info: CheckpointInfo, ranks: Ranks) -> None:
    if changes:
        ranks.stop_together()
        options = list(dict.fromkeys(change.option for change in changes))
        remedy = (
            "Use the same settings to resume, or another folder. "
            f"To go on under the new settings, pass Trainer(allow_changes={options})."
        )
        require_unchanged("This fit", info, changes, remedy)


def _find_place(cursor: Cursor, loop: Loop, saved: Mapping[str, Any], ranks: Ranks, handed_over: bool) -> bool:
    """Make the source go on from the batch after the checkpoint's last, and say whether that was possible."""
    source, in_epochs = cursor.source, loop._schedule.batches is None
    at_start_of_pass = in_epochs and loop.batch == 0
    if is_resumable(source):
        if saved["data"] is not None:
            source.load_state_dict(saved["data"])
        return saved["data"] is not None or at_start_of_pass
    if record := saved.get("replay"):
        mark = Mark.from_record(record)
        cursor.mark = Mark(mark.opening)
        # In the process that made the checkpoint, the random generators have already gone on from there.
        return loop._schedule.is_over(loop._place) or (handed_over and at_start_of_pass) or cursor.replay(mark, ranks)
    if at_start_of_pass or loop._schedule.is_over(loop._place):
        return True
    # Version 1 has no checksum of the batches. They count as the same if two passes over the source agree.
    can_be_tried = in_epochs and saved["data"] is None and not isinstance(source, Iterator)
    return can_be_tried and cursor.replay(cursor.trial_mark(loop.batch), ranks)


def _begin_pass_again(loop: Loop, ledger: Ledger, source: Any, *, warn: bool) -> None:
    if warn:
        warnings.warn(
            f"The source ({type(source).__name__}) cannot be brought back to the checkpoint's place, so it is trained "
            "on from its start, and some examples may be repeated. To resume exactly, use data.batches, or give the "
            "source state_dict and load_state_dict.",
            stacklevel=4,
        )
    # A source without a length may be endless. Its count goes on, because a learning rate may follow that count.
    if loop._schedule.batches is None and isinstance(source, Sized):
        loop.batch, ledger.totals = 0, Totals()


def _by_name(callbacks: Sequence[Callback]) -> dict[str, Callback]:
    """The callbacks by their class, numbered from the second of a class on, so that others may come and go."""
    seen: collections.Counter[str] = collections.Counter()
    named = {}
    for callback in callbacks:
        seen[name := type(callback).__name__] += 1
        named[name if seen[name] == 1 else f"{name}.{seen[name]}"] = callback
    return named
