"""Whether a fit is the experiment that a checkpoint belongs to."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from wholestep.data._batches import Batches
from wholestep.data._order import changed_settings
from wholestep.data.chess._stream import Stream
from wholestep.train._callbacks import BUILT_IN
from wholestep.train._changes import Change, shortened
from wholestep.train._checkpoints import epochs_begun
from wholestep.train._code import CodeCheck
from wholestep.train._cursor import Cursor, Mark
from wholestep.train._folder import CheckpointInfo
from wholestep.train._loop import Loop
from wholestep.train._ranks import Ranks
from wholestep.train._rates import RateLog
from wholestep.train._settings import Settings, metadata_values

_MAX_EARLIER_STAGES = 16


class Experiment:
    """The settings of a fit, and those of the earlier stages that handed their state on to it.

    A script that trains in stages calls `fit` for each. When it is run again, the stages that are over find a later
    stage's checkpoint, and must be let through.
    """

    def __init__(self, loop: Loop, cursor: Cursor, metadata: Mapping[str, Any], code: CodeCheck) -> None:
        """Describe a fit that has not resumed yet, and start to record the rates of its `learning_rate` function."""
        self._rates = None if loop._rate_function is None else RateLog(loop._rate_function)
        self._settings = Settings.of(loop.state, cursor.source, loop._schedule, metadata, self._rates is not None)
        self._earlier: list[Settings] = []
        self._loop, self._cursor, self.code = loop, cursor, code
        loop._rate_function = self._rates

    def to_record(self) -> dict[str, Any]:
        return {
            "settings": vars(self._settings),
            "rates": self._rates.points if self._rates else [],
            "code": self.code.code and self.code.code._asdict(),
            "earlier": [vars(settings) for settings in self._earlier],
        }

    def changes(self, info: CheckpointInfo, saved: Mapping[str, Any]) -> list[Change]:
        """How this fit differs from the one that wrote `saved`, the contents of trainer.json."""
        record, schedule = saved.get("experiment"), self._loop._schedule
        if record:
            before = Settings(**record["settings"])
        else:  # version 1
            before = Settings(metadata_values({key: item for key, item in info.metadata.items() if key != "run"}))
        stretched = before.length != self._settings.length
        changes = self._settings.changes_from(before, stretched=stretched)
        if record and self._rates:
            # The function may read a callback of the user's, whose state is yet to be loaded.
            built_in = [kind.__name__ for kind in BUILT_IN]
            may_have_state = any(state for name, state in saved["callbacks"].items() if name not in built_in)
            if text := self._rates.change(record["rates"], stretched=stretched, may_have_state=may_have_state):
                changes.append(Change("learning_rate", f"learning_rate{text}"))
        changes += self._source_changes(saved, is_described="data.contents" in self._settings.values)
        # Another layer or other data would explain another graph.
        if not any(change.option in ("model", "data") for change in changes):
            changes += self.code.changes(stretched=stretched)
        if schedule.last is not None:
            unit = "epochs" if schedule.batches is None else "superbatches"
            changes += shortened(unit, schedule.last, epochs_begun(saved))
        if schedule.max_steps is not None:
            changes += shortened("max_steps", schedule.max_steps, info.step)
        return changes

    def go_on_from(self, saved: Mapping[str, Any], *, handed_over: bool, ranks: Ranks) -> bool:
        """Take over what the checkpoint knows of the experiment, and say whether this fit is a stage of it.

        It is one if its state was `handed_over` from the fit before, or if it is an earlier stage that is over.
        """
        if not (record := saved.get("experiment")):
            return handed_over
        before, self._earlier = Settings(**record["settings"]), [Settings(**item) for item in record["earlier"]]
        is_over = self._loop._schedule.is_over(self._loop._place)
        was_a_stage = is_over and any(self._continues(stage) for stage in self._earlier)
        if handed_over:
            others = [stage for stage in self._earlier if stage.changes_from(before, stretched=True)]
            self._earlier = [*others[1 - _MAX_EARLIER_STAGES :], before]
        if self._rates and not handed_over:
            self._rates.go_on_from(record["rates"])
        # What this fit leaves unsaid still holds, such as metadata that only the first one was given.
        unsaid = {name: value for name, value in before.values.items() if name.startswith(("metadata.", "seed"))}
        self._settings = dataclasses.replace(self._settings, values=unsaid | self._settings.values)
        return handed_over or ranks.from_leader(was_a_stage)

    def _continues(self, stage: Settings) -> bool:
        return not self._settings.changes_from(stage, stretched=True)

    def _source_changes(self, saved: Mapping[str, Any], *, is_described: bool) -> list[Change]:
        """What only the source itself can show."""
        source, loop = self._cursor.source, self._loop
        if isinstance(source, Batches | Stream) and isinstance(saved["data"], Mapping):
            return [Change("data", f"the data's {text}") for text in changed_settings(saved["data"], source._settings)]
        # A fit with nothing left to do would return the checkpoint's weights without a look at its own data.
        opening = Mark.from_record(saved["replay"]).opening if saved.get("replay") else None
        unseen = self._cursor.mark is not None and not is_described and loop._schedule.is_over(loop._place)
        if unseen and opening and self._cursor.opens_otherwise(opening):
            return [Change("data", "the data's first batch has changed")]
        return []
