"""Reading the images of `wholestep train cnn`, `mlp` and `linear`, and saying what was read."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from wholestep._base.errors import Error
from wholestep._cli.train import resuming
from wholestep.data._datasets import read_stored
from wholestep.data._images import Images, Stored, prepare
from wholestep.data._labels import flat_labels

_MAX_LISTED_CLASSES = 12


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
    pixels += [f"less {images.offset:g}"] if images.offset else []
    pixels += [f"scale 1/{images.scale:g}" if images.scale != 1 else "scale 1"]
    if classes == tuple(range(len(classes))):
        labels = f"0 to {len(classes) - 1:,}"
    else:
        listed = [repr(label) for label in classes[:_MAX_LISTED_CLASSES]] + ["..."] * (
            len(classes) > _MAX_LISTED_CLASSES
        )
        labels = f"{', '.join(listed)} as classes 0 to {len(classes) - 1:,}"
    return (
        f"data: {name}: train {train.shape}, test {test.shape}, {len(classes):,} classes\n"
        f"pixels: {', '.join(pixels)}, giving {train.min():.3g} to {train.max():.3g}; labels: {labels}"
    )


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
