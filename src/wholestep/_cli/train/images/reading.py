"""Reading images that are stored as arrays, and saying what was read."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from wholestep._base.errors import Error
from wholestep._cli.saved.description import Preprocessing
from wholestep._cli.train import resuming
from wholestep.data._datasets import read_stored
from wholestep.data._decoding import MAX_SIDE, PictureFormat
from wholestep.data._images import Images, Stored, prepare
from wholestep.data._labels import flat_labels

_MAX_LISTED_CLASSES = 12
_FULL_RANGES = (1, 255, 65535)
_DARKEST_SET = 8  # Pixels that stay this many times below a full range have a range of their own, such as 0 to 16.


def read(source: str, options: Mapping[str, Any], earlier: resuming.Request | None) -> Images:
    """The images as `options` say to read them, or as the checkpoint that is to be resumed has read them."""
    stored = read_stored(source)
    if earlier is None or any(value is not None for value in options.values()):
        return prepare(stored, **options)
    for reader in (prepare, _as_in_version_1):
        with contextlib.suppress(Error):
            if resuming.checksum((images := reader(stored)).train) == earlier.data_checksum:
                return images
    return prepare(stored)


def describe(source: str, images: Images) -> str:
    """The lines that give the shapes, the scale and the classes."""
    name = "sample (part of MNIST; --data mnist is all of it)" if source == "sample" else source
    (train, _), (test, _), classes = images.train, images.test, images.classes
    pixels = [f"channels {images.channels}"] if images.channels else []
    pixels += [f"minus {images.offset:g}"] if images.offset else []
    pixels += [f"scale 1/{images.scale:g}" if images.scale != 1 else "scale 1"]
    if classes == tuple(range(len(classes))):
        labels = f"0 to {len(classes) - 1:,}"
    else:
        labels = f"{listed(classes)} as classes 0 to {len(classes) - 1:,}"
    return (
        f"data: {name}: train {train.shape}, test {test.shape}, {len(classes):,} classes\n"
        f"pixels: {', '.join(pixels)}, giving {train.min():.3g} to {train.max():.3g}; labels: {labels}"
    )


def listed(names: Sequence[Any], most: int = _MAX_LISTED_CLASSES) -> str:
    return ", ".join([*map(repr, names[:most]), *["..."] * (len(names) > most)])


def preprocessing(images: Images) -> Preprocessing:
    """How new data must be prepared to match the images. If they look like pictures, it reads picture files."""
    x, offset, scale = images.train[0], images.offset, images.scale
    channels, height, width = x.shape[1:]
    low, high = (float(np.float32(bound * scale + offset)) for bound in (x.min(), x.max()))
    if channels not in (1, 3) or not 1 < min(height, width) <= max(height, width) <= MAX_SIDE or offset or low < 0:
        return Preprocessing(None, (offset,), (scale,))
    white = next((full for full in _FULL_RANGES if full / _DARKEST_SET < high <= full), high or 1)
    picture = PictureFormat((height, width), channels, value_range=(0, white) if white > 255 else None)
    return Preprocessing(picture, (0,), (scale * 255 / white,))


def _as_in_version_1(stored: Sequence[Stored]) -> Images:
    """The images as a run that wrote version 1 checkpoints read them. Its weights fit no other reading."""
    pixels = [stored[0].values, stored[2].values]
    labels = [flat_labels(*stored[1]), flat_labels(*stored[3])]
    if any(part.dtype.kind not in "biuf" for part in (*pixels, *labels)):
        return prepare(stored)
    are_bytes = all(
        x.dtype == np.uint8 or (x.min() >= 0 and 1 < x.max() <= 255 and (x.astype(np.uint8) == x).all()) for x in pixels
    )
    shape = pixels[0].shape
    channels_last = len(shape) == 4 and shape[3] < shape[1] and shape[3] <= 4
    classes = int(max(part.max() for part in labels)) + 1
    images = prepare(
        stored, channels="last" if channels_last else "first", scale=255 if are_bytes else 1, classes=classes
    )
    if len(shape) == 2 and images.train[0].shape[1] == 3:
        train, test = ((x.reshape(len(x), 1, 1, -1), y) for x, y in (images.train, images.test))
        images = dataclasses.replace(images, train=train, test=test)
    return dataclasses.replace(images, channels=images.channels if len(shape) == 4 else None)
