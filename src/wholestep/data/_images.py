"""Checks labelled images as people store them, and brings them to one form: float32 NCHW with int32 labels."""

import dataclasses
import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from wholestep._base import memory
from wholestep._base.errors import ArgumentError, FormatError, ShapeError
from wholestep._base.files import require_memory
from wholestep.data._labels import flat_labels, number_classes
from wholestep.data._order import whole_number
from wholestep.data._pixels import Channels, as_nchw, find_channels, find_scale

Split: TypeAlias = tuple[NDArray[np.float32], NDArray[np.int32]]

MAX_CLASSES = 1 << 20
_PIXEL = np.dtype(np.float32)


class Stored(NamedTuple):
    """An array, and what to call it in an error."""

    values: NDArray[Any]
    source: str


@dataclasses.dataclass(frozen=True, eq=False)
class Images:
    """Labelled images, and how they were read. Each pixel is `(stored - offset) / scale`."""

    train: Split
    test: Split
    classes: tuple[Any, ...]  # the stored label that each class number stands for
    scale: float
    offset: float
    channels: Channels | None  # where the stored images have them, or None if they have only one


def prepare(
    stored: Sequence[Stored],
    *,
    channels: Channels | None = None,
    scale: float | None = None,
    classes: int | None = None,
) -> Images:
    """The images from the training images and labels and the test ones, or an error that names the array at fault."""
    _check_options(channels, scale, classes)
    x_train, y_train, x_test, y_test = stored
    for array in stored:
        _check_values(array, may_be_text=array is y_train or array is y_test)
    channels = channels or find_channels(*x_train)
    images = [as_nchw(*x_train, channels), as_nchw(*x_test, channels)]
    labels = [flat_labels(*y_train), flat_labels(*y_test)]
    for x, y in ((x_train, y_train), (x_test, y_test)):
        if len(x.values) != len(y.values):
            raise ShapeError(
                f"{x.source} has {len(x.values):,} images, but {y.source} has {len(y.values):,} labels. "
                "Check that they belong to one data set."
            )
    if images[0].shape[1:] != images[1].shape[1:]:  # each may still have a layout of its own
        images[1] = as_nchw(*x_test, find_channels(*x_test))
    if images[0].shape[1:] != images[1].shape[1:]:
        raise ShapeError(
            f"Training and test images differ in size: {x_train.source} has shape {x_train.values.shape}, "
            f"and {x_test.source} has {x_test.values.shape}. Check that they belong to one data set."
        )
    (train_labels, test_labels), names = number_classes(labels, [y_train.source, y_test.source], classes)
    if len(names) > MAX_CLASSES:
        raise FormatError(f"{y_train.source} has {len(names):,} classes, and {MAX_CLASSES:,} is the most. Check it.")
    require_memory(sum(x.nbytes + x.size * _PIXEL.itemsize for x in images), f"Converting {x_train.source} to float32")
    offset, scale = find_scale(images, [x_train.source, x_test.source]) if scale is None else (0, scale)
    train, test = (_scaled(x, offset, scale) for x in images)
    return Images((train, train_labels), (test, test_labels), names, float(scale), float(offset), channels)


def _check_options(channels: Any, scale: Any, classes: Any) -> None:
    if channels not in (None, "first", "last"):
        raise ArgumentError(f'channels is "first" or "last", got {channels!r}.')
    if scale is not None and not (isinstance(scale, numbers.Real) and 0 < float(scale) < math.inf):
        raise ArgumentError(f"scale is the finite number above 0 that pixels are divided by, got {scale!r}.")
    if classes is not None and whole_number(classes, "classes", least=1) > MAX_CLASSES:
        raise ArgumentError(f"classes is at most {MAX_CLASSES:,}, got {classes:,}.")


def _check_values(array: Stored, *, may_be_text: bool) -> None:
    values, source = array
    if values.dtype.kind not in ("biufSU" if may_be_text else "biuf"):
        raise FormatError(
            f"{source} holds {values.dtype} values. Store images as numbers, and labels as numbers or text."
        )
    if values.size == 0:
        raise ShapeError(f"{source} is empty: its shape is {values.shape}.")
    if values.dtype.kind == "f" and not np.abs([values.min(), values.max()]).max() <= np.finfo(np.float32).max:
        row = np.argwhere(~(np.abs(np.atleast_1d(values)) <= np.finfo(np.float32).max))[0, 0]
        raise FormatError(f"{source} has a NaN or an infinity in row {row}. Remove or replace it.")


def _scaled(images: NDArray[Any], offset: float, scale: float) -> NDArray[np.float32]:
    result = memory.empty(images.shape, _PIXEL)
    if offset:  # subtracted in float64, where values that lie close together stay apart
        images = np.subtract(images, offset, out=result, dtype=np.float64)
    np.divide(images, scale, out=result, dtype=_PIXEL)
    return result
