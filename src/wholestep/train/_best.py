"""Watching a fit's scores for the metric that its checkpoints are ranked by."""

import bisect
import difflib
import math
import re
from collections.abc import Collection, Sequence

from wholestep._base.errors import NotFoundError
from wholestep.train._callbacks import BUILT_IN, Callback, Evaluation, scalars
from wholestep.train._checkpoints import Checkpoints, missing_score
from wholestep.train._loop import Loop
from wholestep.train._ranks import Ranks

_MIN_LIKENESS = 0.85  # as difflib measures it, above which one name is taken for a misspelling of another


class BestScores(Callback):
    """Asks for a checkpoint whenever a score within an epoch is among the best, and refuses a metric that is absent.

    A refusal stops the fit and is raised at its end, so that the steps up to the first score are saved.
    """

    def __init__(self, checkpoints: Checkpoints, callbacks: Sequence[Callback], ranks: Ranks) -> None:
        assert checkpoints._retention.best is not None
        self._rule = rule = checkpoints._retention.best
        infos = ranks.from_leader(checkpoints.list() if ranks.leads else [])
        self._leading = [rule.sign * info.metrics[rule.metric] for info in rule.ranked(infos)]  # lowest first
        self._found = any(rule.metric in info.metrics for info in infos)
        self._others: dict[str, None] = {}  # the names of the scores that were taken in its place
        self._scored_step = -1
        self._refused = False
        self._ranks = ranks
        self._prefixes = {"train", *(c._name for c in callbacks if isinstance(c, Evaluation))}
        self._has_own_callbacks = any(type(c) not in BUILT_IN for c in callbacks)

    def on_batch_end(self, loop: Loop) -> None:
        if loop.results and (scores := scalars(loop.results)):
            pending = self._prefixes - {name.rpartition("/")[0] for name in scores}
            self._look_for_metric(loop, scores, may_follow=self._rule.metric.rpartition("/")[0] in pending)
            if self._is_among_best(loop.step, scores):
                loop._wants_checkpoint = True

    def on_epoch_end(self, loop: Loop) -> None:
        scores = scalars(loop.results)
        self._look_for_metric(loop, scores, may_follow=False)
        if self._scored_step != loop.step:
            self._is_among_best(loop.step, scores)

    def on_end(self, loop: Loop) -> None:
        never_came = not self._found and loop.batch == 0 and self._others and loop._schedule.is_over(loop._place)
        if self._refused or never_came:
            self._ranks.stop_together()
            raise NotFoundError(
                f"{missing_score(self._rule.metric, self._others)} Name one of those, or have the fit take that score, "
                f"as validation= does. Step {loop.step:,} is saved, and the corrected fit resumes from it."
            )

    def _look_for_metric(self, loop: Loop, scores: Collection[str], *, may_follow: bool) -> None:
        self._found |= self._rule.metric in scores
        if self._found:
            return
        self._others |= dict.fromkeys(scores)
        # A callback of the user's may take its score only now and then.
        may_be_occasional = self._has_own_callbacks and not _resembles(self._rule.metric, scores)
        if not (may_follow or may_be_occasional):
            self._refused = True
            loop.stop()

    def _is_among_best(self, step: int, scores: dict[str, float]) -> bool:
        if math.isnan(score := self._rule.sign * scores.get(self._rule.metric, math.nan)):
            return False
        self._scored_step = step
        place = bisect.bisect_right(self._leading, score)
        self._leading.insert(place, score)
        del self._leading[self._rule.places :]
        return place < self._rule.places


def _resembles(metric: str, names: Collection[str]) -> bool:
    wanted, *present = (re.sub(r"[\W_]+", "/", name.lower()) for name in (metric, *names))
    return any(wanted in name for name in present) or bool(difflib.get_close_matches(wanted, present, 1, _MIN_LIKENESS))
