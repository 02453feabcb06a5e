"""Connectionist temporal classification.

An alignment walks through a target with a blank before, between and after its labels. For each of those places, the
forward algorithm keeps the log-probability of all the alignments that are there, and moves it on once for each time.
"""

import functools
import math
import operator

import numpy as np

import wholestep as ws
from wholestep._array.array import ArrayLike
from wholestep._base.errors import ArgumentError, ShapeError
from wholestep._base.options import check_bools
from wholestep.nn import _arguments
from wholestep.nn._denominators import reduced
from wholestep.nn._hyperparameters import required
from wholestep.nn._labels import checked, class_labels

_NAME = "ctc_loss"


def ctc_loss(
    log_probs: ArrayLike,
    targets: ArrayLike,
    input_lengths: ArrayLike,
    target_lengths: ArrayLike,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> ws.Array:
    """The negative log-probability of each target, summed over all its alignments to the input.

    `log_probs` is `[time, batch, classes]`, from `log_softmax`, or lacks the batch axis. `targets` is
    `[batch, longest]` with any padding, or all the targets end to end. The lengths have an integer for each example.
    "mean" divides each loss by its target's length, and then averages over the batch. A target that is too long for its
    input has an infinite loss, or with `zero_infinity` 0, and no gradient. A length or a label out of range, or a blank
    within a target, raises `BoundsError`.

    >>> even = ws.log(ws.full((2, 1, 2), 0.5))  # three of the four paths read as the one label
    >>> round(float(ws.exp(-nn.ctc_loss(even, [[1]], [2], [1]))), 4)
    0.75
    """
    check_bools(_NAME, zero_infinity=zero_infinity)
    scores, dtype = _arguments.working(log_probs)
    if scores.ndim not in (2, 3):
        raise ShapeError(f"{_NAME} takes log_probs [time, batch, classes] or [time, classes], got {scores.shape}.")
    is_batched = scores.ndim == 3
    scores = scores if is_batched else scores[:, None]
    steps, batch, classes = scores.shape
    if _arguments.count(_NAME, "blank", blank, least=0) >= classes:
        raise ArgumentError(f"{_NAME} needs blank to be one of the {classes} classes, got {blank}.")
    given = _arguments.integers(_NAME, "targets", targets)
    if given.ndim != 1 and (given.ndim != 2 or len(given) != batch):
        raise ShapeError(
            f"{_NAME} needs targets [batch, longest] or one vector, got {given.shape} for log_probs {scores.shape}. "
            "Time comes first in log_probs: use log_probs.swapaxes(0, 1) if the batch does."
        )
    durations = _lengths("input_lengths", input_lengths, batch, steps)
    lengths = _lengths("target_lengths", target_lengths, batch, given.shape[-1])
    if given.ndim == 1:
        # A target that is longer than the input cannot be aligned, so the input's length serves if theirs is unknown.
        longest = steps if isinstance(target_lengths, ws.Array) else int(np.max(np.asarray(target_lengths), initial=0))
        given = _in_rows(given, lengths, min(longest, len(given)))
    labels = _labels(given, lengths, classes, blank)
    losses = -_log_likelihoods(scores, labels, durations, lengths, blank)
    if zero_infinity:
        losses = ws.where(losses == math.inf, 0, losses)
    if reduction == "mean":
        losses = losses / _arguments.cast(ws.maximum(lengths, 1), losses.dtype)
    return reduced(_NAME, losses if is_batched else losses[0], reduction, dtype, target_lengths)


def _lengths(name: str, lengths: ArrayLike, batch: int, most: int) -> ws.Array:
    lengths = _arguments.integers(_NAME, name, lengths)
    if lengths.ndim > 1 or lengths.size != batch:
        raise ShapeError(
            f"{_NAME} needs {name} of shape ({batch},), got {lengths.shape}. "
            "Time comes first in log_probs: use log_probs.swapaxes(0, 1) if the batch does."
        )
    message = f"{_NAME} got {{value}} among its {name}, which must be from 0 to {most}."
    return _arguments.cast(checked(lengths, most + 1, message), ws.int32).reshape(batch)


def _in_rows(joined: ws.Array, lengths: ws.Array, width: int) -> ws.Array:
    """Targets that lie end to end, with a row for each."""
    message = f"{_NAME} needs target_lengths to add up to {len(joined)}, the length of targets that lie end to end."
    starts = required(ws.cumulative_sum(lengths) - lengths, lengths.sum() == len(joined), message)
    places = starts[:, None] + ws.arange(width, dtype=ws.int32)
    return joined[ws.minimum(places, len(joined) - 1)]


def _labels(targets: ws.Array, lengths: ws.Array, classes: int, blank: int) -> ws.Array:
    """Checked labels, with the blank for padding and in one more column, so that no array is empty."""
    is_label = ws.arange(targets.shape[1], dtype=ws.int32) < lengths[:, None]
    labels = ws.where(is_label, class_labels(_NAME, ws.where(is_label, targets, 0), classes), blank)
    message = f"{_NAME} found the blank, {blank}, within a target. Give the blank a class that no label has."
    labels = required(labels, ~(is_label & (labels == blank)).any(), message)
    return ws.pad(labels, ((0, 0), (0, 1)), constant_values=blank)


def _log_likelihoods(
    scores: ws.Array, labels: ws.Array, durations: ws.Array, lengths: ws.Array, blank: int
) -> ws.Array:
    """Column i of the state stands for label i, and for the blank before it."""
    steps, (batch, width) = len(scores), labels.shape
    is_real = ws.arange(steps, dtype=ws.int32)[:, None, None] < durations[:, None]
    of_labels = ws.take_along_axis(scores, ws.broadcast_to(labels, (steps, batch, width)), axis=2)
    emissions = [ws.where(is_real, x, 0) for x in (scores[:, :, blank : blank + 1], of_labels)]  # padding may be NaN
    may_skip_blank = labels != _shifted(labels, -1)

    def step(state: tuple[ws.Array, ws.Array], now: tuple[ws.Array, ...]) -> tuple[tuple[ws.Array, ws.Array], None]:
        (at_blank, at_label), (of_blank, of_label, is_real) = state, now
        at_previous = _shifted(at_label, -math.inf)
        to_blank = _log_sum(at_blank, at_previous) + of_blank
        to_label = _log_sum(at_label, at_blank, ws.where(may_skip_blank, at_previous, -math.inf)) + of_label
        return (ws.where(is_real, to_blank, at_blank), ws.where(is_real, to_label, at_label)), None

    columns = ws.arange(width, dtype=ws.int32)
    nowhere = ws.full((batch, width), -math.inf, dtype=scores.dtype)
    (at_blank, at_label), _ = ws.scan(step, (ws.where(columns == 0, 0, nowhere), nowhere), (*emissions, is_real))
    # An alignment ends at the last label or at the blank after it.
    ends = _log_sum(at_blank, _shifted(at_label, -math.inf))
    return ws.where(lengths < width, ws.where(columns == lengths[:, None], ends, 0).sum(axis=1), -math.inf)


def _shifted(x: ws.Array, fill: float) -> ws.Array:
    return ws.pad(x[:, :-1], ((0, 0), (1, 0)), constant_values=fill)


def _log_sum(*terms: ws.Array) -> ws.Array:
    """The logarithm of the sum of the exponentials. Where all are minus infinity, its gradient is 0."""
    peak = ws.stop_gradient(functools.reduce(ws.maximum, terms))
    is_empty = peak == -math.inf
    total = functools.reduce(operator.add, [ws.exp(term - ws.where(is_empty, 0, peak)) for term in terms])
    return peak + ws.log(ws.where(is_empty, 1, total))
