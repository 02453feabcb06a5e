"""Checks on the options of the trainer, its callbacks and checkpoints."""

import operator
from typing import Any

from wholestep._base.errors import ArgumentError, DTypeError


def count(value: Any, name: str, *, least: int = 1) -> int:
    """`value` as an int, or an ArgumentError unless it is a whole number of `least` or more."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise ArgumentError(f"{name} needs a whole number of {least} or more, got {value!r}.")
    return operator.index(value)


def optional_count(value: Any, name: str, *, least: int = 1) -> int | None:
    return None if value is None else count(value, name, least=least)


def sign_of_worse(mode: str | None, metric: str | None, owner: str) -> int:
    """The factor that makes a lower score the better one. Without a `mode`, the metric's name must show it."""
    if mode not in (None, "min", "max"):
        raise ArgumentError(f"{owner}: mode is 'min' (lower is better) or 'max' (higher is better), got {mode!r}.")
    if not isinstance(metric, str | None):
        raise DTypeError(f'{owner} needs the name of a metric, such as "val/loss", got {metric!r}.')
    if mode is not None or metric is None:
        return -1 if mode == "max" else 1
    if (sign := sign_from_name(metric)) is None:
        raise ArgumentError(
            f"{owner} cannot tell from the name {metric!r} which scores are better. "
            'Pass mode="min" if lower is better, or mode="max" if higher is.'
        )
    return sign


def sign_from_name(metric: str) -> int | None:
    """`sign_of_worse` by the tracker's rule for a metric's name, or None if the name does not show it."""
    from wholestep.track._metrics import goal_of

    return {"minimize": 1, "maximize": -1, None: None}[goal_of(metric, {})]
