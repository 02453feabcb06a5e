"""Which checkpoints a folder keeps.

Each checkpoint records the rules that it was saved under, and those go on protecting it. So a `Checkpoints` that is
opened with fewer rules, perhaps only to add a tag, cannot delete what an earlier one was asked to keep.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from wholestep.train._arguments import sign_from_name
from wholestep.train._folder import CheckpointInfo


class Best(NamedTuple):
    """The rule that keeps the `places` best checkpoints by one metric."""

    metric: str
    sign: int  # the factor that makes a lower score the better one
    places: int

    def ranked(self, infos: Iterable[CheckpointInfo]) -> list[CheckpointInfo]:
        """Those that have a score, best first. Of equal scores the earliest comes first."""
        scored = [info for info in infos if not math.isnan(info.metrics.get(self.metric, math.nan))]
        return sorted(scored, key=lambda info: self.sign * info.metrics[self.metric])


@dataclasses.dataclass(frozen=True)
class Retention:
    keep_last: int
    keep_every: int | None
    best: Best | None

    def record(self, replaced: Mapping[str, Any] | None) -> dict[str, Any]:
        """These rules as a manifest holds them, added to the record of a checkpoint that is being replaced."""
        record = {"keep_every": None, "best": {}, **(replaced or {})}
        if self.keep_every:
            record["keep_every"] = self.keep_every
        if self.best:
            rule = {"mode": "min" if self.best.sign > 0 else "max", "keep_best": self.best.places}
            record["best"] = {**record["best"], self.best.metric: rule}
        return record

    def unwanted(self, infos: Sequence[CheckpointInfo], is_whole: Callable[[int], bool]) -> set[int]:
        """The steps that no rule keeps. A damaged checkpoint takes up no place among the latest or the best."""

        def first(ranked: Iterable[CheckpointInfo], places: int) -> set[int]:
            steps = set()
            for info in ranked:
                if places:
                    steps.add(info.step)
                    places -= is_whole(info.step)
            return steps

        kept = first(infos[::-1], self.keep_last)
        kept |= {info.step for info in infos if info.tags or self._is_milestone(info)}
        rules = {info.step: _recorded_rules(info) for info in infos}
        for rule in set().union(*rules.values()):
            if self.best is None or rule.metric != self.best.metric:
                kept |= first(rule.ranked(info for info in infos if rule in rules[info.step]), rule.places)
        if self.best is None:
            kept |= _best_without_a_record(infos)
        elif any(self.best.metric in info.metrics for info in infos):
            kept |= first(self.best.ranked(infos), self.best.places)
        else:  # The metric may be misspelt, and the best by the intended one must then still be there.
            kept |= {info.step for info in infos if info.metrics}
        return {info.step for info in infos} - kept

    def _is_milestone(self, info: CheckpointInfo) -> bool:
        intervals = self.keep_every, (info._retention or {}).get("keep_every")
        return any(every and info.step % every == 0 for every in intervals)


def _recorded_rules(info: CheckpointInfo) -> set[Best]:
    rules = info._retention["best"] if info._retention else {}
    return {Best(metric, 1 if rule["mode"] == "min" else -1, rule["keep_best"]) for metric, rule in rules.items()}


def _best_without_a_record(infos: Sequence[CheckpointInfo]) -> set[int]:
    """Version 1 records no rules, so such a checkpoint stays for as long as it is the best by any of its metrics."""
    unrecorded = [info for info in infos if info._retention is None]
    best = set()
    for metric in {metric for info in unrecorded for metric in info.metrics}:
        for sign in [named] if (named := sign_from_name(metric)) else [1, -1]:
            best |= {info.step for info in Best(metric, sign, 1).ranked(infos)[:1]}
    return best & {info.step for info in unrecorded}
