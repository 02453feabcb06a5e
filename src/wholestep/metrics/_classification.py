"""Metrics that compare predicted classes with labels."""

from typing import Self

import wholestep as ws
from wholestep._array.arguments import as_int
from wholestep._array.array import ArrayLike
from wholestep._base.errors import ArgumentError, ShapeError
from wholestep._graph.scalar import is_float
from wholestep.metrics._metric import EXACT_COUNT, Average, Metric, Sum, example_weights
from wholestep.nn import _arguments
from wholestep.nn._activations import class_axis
from wholestep.nn._labels import class_labels, class_mask, require_one_label_each

_ANY_NUMBER_OF_CLASSES = 2**31 - 1
# Weights are added up in blocks of so many examples, since a long float32 sum of one number drifts.
_BLOCK_EXAMPLES = 4096


class _Reader(Metric):
    """Reads the forms that predictions and targets come in."""

    def _set_options(self, axis: int | None, threshold: float | None, ignore_index: int | None) -> None:
        axis = None if axis is None else as_int(type(self).__name__, "axis", axis)
        self.axis, self.threshold, self.ignore_index = axis, threshold, ignore_index

    def _labels(
        self, predictions: ArrayLike, targets: ArrayLike, weight: ArrayLike | None, classes: int | None = None
    ) -> tuple[ws.Array, ws.Array, ws.Array]:
        """The predicted and the true labels and their weights, all of one shape."""
        name, guess, truth = type(self).__name__, ws.asarray(predictions), ws.asarray(targets)
        if self.threshold is None and is_float(guess.dtype):
            scores, axis, truth, weights = self._scores(guess, truth, weight)
            if classes not in (None, scores.shape[axis]):
                raise ShapeError(f"{name} was made for {classes} classes, got scores of shape {scores.shape}.")
            return scores.argmax(axis=axis), truth, weights
        if guess.shape != truth.shape:
            raise ShapeError(f"{name} needs a target for each prediction, got shapes {guess.shape} and {truth.shape}.")
        if self.threshold is not None:
            guess, classes = guess > self.threshold, 2
            if is_float(truth.dtype):
                binary = ws.astype(truth > 0.5, ws.int32)
                ignored = self.ignore_index
                truth = binary if ignored is None else ws.where(truth == ignored, ignored, binary)
        guess, truth = (ws.astype(x, ws.int32) if x.dtype == ws.bool else x for x in (guess, truth))
        classes = classes or _ANY_NUMBER_OF_CLASSES
        return class_labels(name, guess, classes), *self._truth(truth, classes, weight)

    def _scores(
        self, scores: ws.Array, truth: ws.Array, weight: ArrayLike | None
    ) -> tuple[ws.Array, int, ws.Array, ws.Array]:
        """The scores, their axis of classes, and the true labels with their weights."""
        name = type(self).__name__
        axis = class_axis(name, self.axis, scores)
        is_soft = truth.shape == scores.shape and is_float(truth.dtype) and scores.ndim > 1
        if scores.shape[axis] < 2 or (truth.shape == scores.shape and not is_soft):
            raise ShapeError(
                f"{name} got predictions of shape {scores.shape} and targets of {truth.shape}, so no score for each "
                "class. For yes-or-no predictions pass threshold=0.0 (logits) or threshold=0.5 (probabilities)."
            )
        truth = truth.argmax(axis=axis) if is_soft else truth
        require_one_label_each(name, scores, axis, truth)
        return scores, axis, *self._truth(truth, scores.shape[axis], weight)

    def _truth(self, truth: ws.Array, classes: int, weight: ArrayLike | None) -> tuple[ws.Array, ws.Array]:
        labels = class_labels(type(self).__name__, truth, classes, self.ignore_index)
        return labels, ws.where(labels < 0, 0, example_weights(type(self).__name__, weight, labels.shape))


class Accuracy(_Reader, Average):
    """The share of predictions that are right.

    Predictions are scores with the classes on `axis` (by default 1), or integer labels; with `threshold`, a score
    above it means class 1. Targets are labels, or probabilities of the scores' shape. Labels equal to `ignore_index`
    are left out, and others out of range raise `IndexError`.
    """

    def __init__(
        self, *, axis: int | None = None, threshold: float | None = None, ignore_index: int | None = -100
    ) -> None:
        self._set_options(axis, threshold, ignore_index)
        super().__init__()

    def update(self, predictions: ArrayLike, targets: ArrayLike, *, weight: ArrayLike | None = None) -> Self:
        guess, truth, weights = self._labels(predictions, targets, weight)
        return self._including(guess == truth, weights)


class TopKAccuracy(_Reader, Average):
    """The share of labels that are among the `k` highest scores. As for `argmax`, ties go to the lower class."""

    def __init__(self, k: int = 5, *, axis: int | None = None, ignore_index: int | None = -100) -> None:
        self.k = _arguments.count("TopKAccuracy", "k", k)
        self._set_options(axis, None, ignore_index)
        super().__init__()

    def update(self, predictions: ArrayLike, targets: ArrayLike, *, weight: ArrayLike | None = None) -> Self:
        scores, axis, truth, weights = self._scores(_arguments.floating(predictions), ws.asarray(targets), weight)
        classes = scores.shape[axis]
        own = ws.where(class_mask(truth, classes, axis), scores, 0).sum(axis=axis, keepdims=True)
        positions = ws.arange(classes, dtype=ws.int32).reshape(classes, *(1,) * (truth.ndim - axis))
        is_behind = ws.where(positions < ws.expand_dims(truth, axis=axis), scores < own, scores <= own)
        return self._including((~is_behind).sum(axis=axis) < self.k, weights)  # NaN is never behind


class ConfusionMatrix(_Reader):
    """Weighted float64 counts by true class (rows) and predicted class (columns). Inputs are as for `Accuracy`."""

    def __init__(
        self,
        num_classes: int,
        *,
        axis: int | None = None,
        threshold: float | None = None,
        ignore_index: int | None = -100,
    ) -> None:
        self.num_classes = _class_count("ConfusionMatrix", num_classes, threshold)
        self._set_options(axis, threshold, ignore_index)
        self.counts = Sum((self.num_classes, self.num_classes))

    def update(self, predictions: ArrayLike, targets: ArrayLike, *, weight: ArrayLike | None = None) -> Self:
        guess, truth, weights = self._labels(predictions, targets, weight, self.num_classes)
        return self.replace(counts=_tallied(self.counts, weights, truth, guess))

    def compute(self) -> ws.Array:
        return self.counts.count


class _ByClass(_Reader):
    """A ratio for each class, and a way to average them."""

    def __init__(
        self,
        num_classes: int,
        *,
        average: str | None = "macro",
        axis: int | None = None,
        threshold: float | None = None,
        ignore_index: int | None = -100,
    ) -> None:
        name = type(self).__name__
        self.num_classes = _class_count(name, num_classes, threshold)
        _arguments.choice(name, "average", average, ("macro", "micro", "weighted", "binary", None))
        if average == "binary" and num_classes != 2:
            raise ArgumentError(f"{name} takes average='binary' only for 2 classes, got {num_classes}.")
        self.average = average
        self._set_options(axis, threshold, ignore_index)
        self.right, self.predicted, self.actual = (Sum((self.num_classes,)) for _ in range(3))

    def update(self, predictions: ArrayLike, targets: ArrayLike, *, weight: ArrayLike | None = None) -> Self:
        guess, truth, weights = self._labels(predictions, targets, weight, self.num_classes)
        return self.replace(
            right=_tallied(self.right, ws.where(guess == truth, weights, 0), truth),
            predicted=_tallied(self.predicted, weights, guess),
            actual=_tallied(self.actual, weights, truth),
        )

    def compute(self) -> ws.Array:
        right, predicted, actual = self.right.value, self.predicted.value, self.actual.value
        whole = self._denominator(predicted, actual)
        if self.average == "micro":
            return right.sum() / whole.sum()
        ratios = ws.where(actual.sum() > 0, ws.where(whole > 0, right / whole, 0), ws.nan)
        if self.average in (None, "binary"):
            return ratios if self.average is None else ratios[1]
        shares = actual if self.average == "weighted" else ws.astype(predicted + actual > 0, ws.float32)
        return (ratios * shares).sum() / shares.sum()

    @staticmethod
    def _denominator(predicted: ws.Array, actual: ws.Array) -> ws.Array:
        raise NotImplementedError


class Precision(_ByClass):
    """The share of a class's predictions that are right, or 0 if it has none. Inputs are as for `Accuracy`.

    `average` is "macro" (over the classes that were seen or predicted), "weighted" (by their examples), "micro" (of all
    predictions together), "binary" (class 1 alone), or None for a value for each class.
    """

    @staticmethod
    def _denominator(predicted: ws.Array, actual: ws.Array) -> ws.Array:
        return predicted


class Recall(_ByClass):
    """The share of a class's examples that are found, or 0 if it has none. Options are as for `Precision`."""

    @staticmethod
    def _denominator(predicted: ws.Array, actual: ws.Array) -> ws.Array:
        return actual


class F1(_ByClass):
    """The harmonic mean of a class's precision and recall. Options are as for `Precision`."""

    @staticmethod
    def _denominator(predicted: ws.Array, actual: ws.Array) -> ws.Array:
        return (predicted + actual) / 2


def _tallied(counts: Sum, weights: ws.Array, *labels: ws.Array) -> Sum:
    """The counts with each weight added at its labels. An ignored label is -1, and adds its weight of 0 to the last."""
    block = max(_BLOCK_EXAMPLES, counts.rounded.size)  # so that the blocks' counts take no more memory than the batch
    for start in range(0, weights.size, EXACT_COUNT):
        part, *places = (x.flatten()[start : start + EXACT_COUNT] for x in (weights, *labels))
        blocks = ws.zeros((-(-part.size // block), *counts.rounded.shape))
        counts = counts.plus(blocks.at[ws.arange(part.size) // block, *places].add(part).sum(axis=0))
    return counts


def _class_count(name: str, num_classes: int, threshold: float | None) -> int:
    if threshold is not None and num_classes != 2:
        raise ArgumentError(f"{name} takes a threshold only for 2 classes, got {num_classes}.")
    return _arguments.count(name, "num_classes", num_classes, least=2)
