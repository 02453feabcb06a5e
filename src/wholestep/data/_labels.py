"""Turns labels as people store them into class numbers from 0."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wholestep._base.errors import FormatError, ShapeError

_WHOLE_NUMBER = re.compile(r"[-+]?[0-9]{1,15}")
_MAX_LABEL = 2**53  # beyond it, float64 cannot tell whole numbers apart


def flat_labels(values: NDArray[Any], source: str) -> NDArray[Any]:
    """One label for each image, as int64 or as text."""
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    elif values.ndim == 2 and np.isin(values, (0, 1)).all() and (values.sum(axis=1) == 1).all():
        values = values.argmax(axis=1)
    if values.ndim != 1:
        raise ShapeError(
            f"{source} has shape {values.shape}, but labels are (N,), (N, 1) or one-hot rows. "
            "Check that images and labels are not swapped."
        )
    if values.dtype.kind in "SU":
        return np.char.strip(
            np.char.decode(values, "utf-8", "backslashreplace") if values.dtype.kind == "S" else values
        )
    exact = values.astype(np.float64)
    if (wrong := (np.abs(exact) > _MAX_LABEL) | (exact != np.floor(exact))).any():
        raise _bad_label(values, wrong, source, "Name each class by a whole number or a string.")
    return values.astype(np.int64)


def number_classes(
    labels: list[NDArray[Any]], sources: list[str], count: int | None
) -> tuple[list[NDArray[np.int32]], tuple[Any, ...]]:
    """The class numbers of the training and the test labels, and the label that each number stands for.

    With `count`, the labels are already the numbers of that many classes.
    """
    if all(part.dtype.kind != "U" or all(map(_WHOLE_NUMBER.fullmatch, np.unique(part))) for part in labels):
        labels = [part.astype(np.int64) for part in labels]  # so that "10" comes after "9"
    if labels[0].dtype.kind != labels[1].dtype.kind:
        raise FormatError(f"Only one of {sources[0]} and {sources[1]} is text. Store both as text, or both as numbers.")
    found = np.union1d(*labels)
    if count is None:
        _require_one_naming(labels, sources)
        # Numbers from 0 keep their meaning even if some classes are absent, so that trained weights still fit them.
        if found.dtype.kind == "U" or found[0] != 0 or found[-1] >= 2 * len(found):
            return [np.searchsorted(found, part).astype(np.int32) for part in labels], tuple(found.tolist())
        count = int(found[-1]) + 1
    for part, source in zip(labels, sources, strict=True):
        wrong = np.ones(len(part), bool) if part.dtype.kind == "U" else (part < 0) | (part >= count)
        if wrong.any():
            raise _bad_label(part, wrong, source, f"With {count:,} classes given, labels go from 0 to {count - 1:,}.")
    return [part.astype(np.int32) for part in labels], tuple(range(count))


def _require_one_naming(labels: list[NDArray[Any]], sources: list[str]) -> None:
    """Refuse labels that would train, but would not mean what the user takes them to mean."""
    (train, test), known = labels, np.unique(labels[0])
    unknown = ~np.isin(test, known)
    if train.dtype.kind != "U":
        if known[0] == -1 and known[-1] > 1:
            remedy = "If it marks images without a label, remove them. If it is a class, add 1 to every label."
            raise _bad_label(train, train == -1, sources[0], remedy)
        # A small training set may well lack a class, but not in such a way that the test labels look shifted by one.
        if len(known) < 3 or not any(np.array_equal(np.unique(test), known + shift) for shift in (-1, 1)):
            unknown &= test < 0
    if unknown.any():
        raise _bad_label(test, unknown, sources[1], f"{sources[0]} has no such class. Name the classes alike in both.")


def _bad_label(values: NDArray[Any], wrong: NDArray[np.bool], source: str, remedy: str) -> FormatError:
    row = wrong.argmax()
    return FormatError(f"{source} has the label {values[row].item()!r} in row {row}. {remedy}")
