"""The labelled images of a command, from a folder of pictures or from arrays, in the form that its model needs."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import wholestep as ws
from wholestep._base.errors import ArgumentError
from wholestep._cli.saved.description import Preprocessing
from wholestep._cli.train.images import reading
from wholestep._cli.train.images.origin import Origin
from wholestep._cli.train.images.settings import Settings
from wholestep.data._datasets import own_files
from wholestep.data._decoded import DecodedPictures
from wholestep.data._decoding import PictureFormat
from wholestep.data._pictures import survey

if TYPE_CHECKING:
    from wholestep._cli.train.job import TrainingJob

# For a model from scratch: the largest side that is kept if all the pictures have one size, and else the side to take.
_SIDES = {"resnet": (224, 128), "small": (64, 32)}
_CENTRED = (128,), (64,)  # the mean and std that bring typical pixels to about 0 and 1
_PLAIN = (0,), (255,)  # for loaded weights that do not say how their pixels were scaled
_MAX_LISTED_FILES = 3


@dataclasses.dataclass(frozen=True)
class Examples:
    train: tuple[Any, Any]
    test: tuple[Any, Any]
    classes: tuple[Any, ...]
    preprocessing: Preprocessing
    header: str
    identity: Sequence[Any]  # arrays whose contents must not change on resuming
    test_files: Sequence[str] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.train[0].shape[1:])

    def inputs(self, x: ws.Array) -> ws.Array:
        """The model's input for a batch. Pictures stay bytes until the compiled step, and arrays are scaled already."""
        return self.preprocessing.normalised(x) if x.dtype == ws.uint8 else x


def from_folder(job: "TrainingJob", settings: Settings, folder: Path, origin: Origin) -> Examples:
    if given := [name for name, value in settings.reading.items() if value is not None]:
        raise ArgumentError(f"--{given[0]} is for arrays, but {settings.data} is a folder of pictures. Leave it out.")
    found = survey(folder, seed=job.seed)
    if origin.classes not in ((), found.classes):
        remedy = (
            "Pass it as --pretrained" if settings.kind == "resnet" else "Name the folders alike, or leave out --load"
        )
        raise ArgumentError(
            f"--load {job.load} has the classes {reading.listed(origin.classes)}, and {settings.data} has "
            f"{reading.listed(found.classes)}. {remedy}."
        )
    largest, side = _SIDES["resnet" if settings.kind == "resnet" else "small"]
    size = settings.size or found.shared_size(largest) or (side, side)
    steps = origin.preprocessing or Preprocessing(
        PictureFormat(size, found.channels), *(_PLAIN if job.load else _CENTRED)
    )
    assert steps.picture is not None
    # Loaded weights go on with the black and white that they know.
    value_range = (job.load and steps.picture.value_range) or found.value_range
    pictures = found.read_as(dataclasses.replace(steps.picture, value_range=value_range))
    steps = dataclasses.replace(steps, picture=pictures.format)

    (train, _), (test, _), classes = pictures.train, pictures.test, pictures.classes
    job.protect([Path(path) for path in (*train.paths, *test.paths)], "one of the pictures")
    lines = [
        f"data: {settings.data}: train {train.shape}, test {test.shape}, {len(classes):,} classes",
        f"classes: {reading.listed(classes)}",
        f"tested on: {found.test_folder or 'a fifth of each class, chosen by --seed'}",
        _pixels_line(steps),
    ]
    if left_out := [os.path.relpath(path, folder) + os.sep * path.endswith(os.sep) for path in pictures.left_out]:
        names = reading.listed(left_out, _MAX_LISTED_FILES)
        lines.append(f"left out, as not pictures of a class in use ({len(left_out):,}): {names}")
    identity = [np.frombuffer(found.checksum, np.uint8)]
    return Examples(pictures.train, pictures.test, classes, steps, "\n".join(lines), identity, test.paths)


def from_arrays(job: "TrainingJob", settings: Settings, origin: Origin) -> Examples:
    found = reading.read(settings.data, settings.reading, job.earlier_request())
    job.protect(own_files(settings.data), "a file of the data set")
    own, header = reading.preprocessing(found), reading.describe(settings.data, found)
    examples = Examples(found.train, found.test, found.classes, own, header, found.train)
    if settings.size is None and origin.preprocessing in (None, own):
        return examples
    if own.picture is None:
        raise ArgumentError(
            f"The images of {settings.data} are not the pixels of grey or colour pictures, so they cannot be resized, "
            "or given to weights that were trained on pictures. Train from scratch, without --size."
        )

    steps = origin.preprocessing or own
    assert steps.picture is not None
    picture = dataclasses.replace(steps.picture, size=settings.size or steps.picture.size)
    steps = dataclasses.replace(steps, picture=picture)

    def resized(x: Any) -> DecodedPictures:
        def decode(row: int) -> Any:
            return picture._resized(np.rint(np.clip(x[row] * own.std[0], 0, 255)).astype(np.uint8))

        return DecodedPictures([settings.data] * len(x), picture.shape, decode, checksum="")

    train, test = ((resized(x), y) for x, y in (found.train, found.test))
    header += f"\nresized to {picture.shape}; {_pixels_line(steps)}"
    return dataclasses.replace(examples, train=train, test=test, preprocessing=steps, header=header)


def _pixels_line(steps: Preprocessing) -> str:
    assert steps.picture is not None
    mean, std = (", ".join(f"{value:.4g}" for value in values) for values in (steps.mean, steps.std))
    deep = " from values of {:g} to {:g}".format(*steps.picture.value_range) if steps.picture.value_range else ""
    return f"pixels: 0 to 255{deep}, minus {mean}, divided by {std}"
