"""What a metric's points come to: its summary, its goal and its best value."""

import functools
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from wholestep.track._series import Stats

Summary = Literal["min", "max", "mean", "last"]
Goal = Literal["minimize", "maximize"]

SYSTEM_PREFIX = "system/"

_WORD_GOALS: dict[str, Goal] = {
    **dict.fromkeys(["loss", "error", "err", "nll", "mse", "mae", "rmse", "perplexity", "ppl", "ms"], "minimize"),
    **dict.fromkeys(["accuracy", "acc", "auc", "f1", "precision", "recall", "reward", "per_sec"], "maximize"),
    **dict.fromkeys(["auroc", "auprc", "iou", "miou", "dice", "psnr", "ssim", "bleu", "rouge", "ndcg"], "maximize"),
}


@dataclass(frozen=True, kw_only=True)
class Metric:
    """The statistics of one key. `min`, `max` and `mean` pass over NaN, and are NaN if there is nothing else.

    `value` is the summary that `define_metric` chose, by default `last`. `best` and `best_step` follow `goal`, and are
    None when there is no goal or no number.
    """

    count: int
    value: float
    last: float
    last_step: int | None
    min: float
    max: float
    mean: float
    goal: Goal | None
    best: float | None
    best_step: int | None


def describe(key: str, stats: Stats, definition: Mapping[str, Any]) -> Metric:
    mean = stats.total / stats.numbers if stats.numbers else math.nan
    summaries = {"min": stats.min, "max": stats.max, "mean": mean, "last": stats.last}
    goal = goal_of(key, definition)
    best, best_step = (stats.min, stats.min_step) if goal == "minimize" else (stats.max, stats.max_step)
    has_best = goal is not None and best_step is not None
    return Metric(
        count=stats.points,
        value=summaries[definition.get("summary", "last")],
        last_step=stats.last_step,
        goal=goal,
        best=best if has_best else None,
        best_step=best_step if has_best else None,
        **summaries,
    )


def goal_of(key: str, definition: Mapping[str, Any]) -> Goal | None:
    """The goal that was defined, else the one that the summary implies, else the one that the name suggests."""
    implied: dict[Any, Goal] = {"min": "minimize", "max": "maximize"}
    return definition.get("goal") or implied.get(definition.get("summary")) or _suggested_goal(key)


@functools.lru_cache(4096)
def _suggested_goal(key: str) -> Goal | None:
    words = re.findall(r"per_sec|[a-z0-9]+", key.lower())
    return next((_WORD_GOALS[word] for word in reversed(words) if word in _WORD_GOALS), None)
