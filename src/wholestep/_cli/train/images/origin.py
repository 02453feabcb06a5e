"""What a classifier starts from. Weights that exist already fix its sizes, and how its pictures are prepared."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from wholestep._base.errors import ArgumentError
from wholestep._cli.saved import models
from wholestep._cli.saved.description import Description, Preprocessing
from wholestep._cli.saved.pretrained import fetch_weights, published_preprocessing
from wholestep._cli.saved.weights import Weights, read_weights
from wholestep._cli.train.images.settings import SCRATCH_RESNET, Settings
from wholestep.recipes.resnet import ARCHITECTURES

if TYPE_CHECKING:
    from wholestep._cli.train.job import TrainingJob


class Origin(NamedTuple):
    sizes: Mapping[str, Any]  # apart from the shape of the images
    preprocessing: Preprocessing | None = None  # that the weights were trained with, if they take pictures
    pretrained: Weights | None = None  # only on the leading rank, and not on resuming
    classes: tuple[str, ...] = ()  # of the head that --load keeps; likewise only on the leading rank


def find_origin(job: "TrainingJob", settings: Settings) -> Origin:
    if settings.pretrained is not None and job.load is not None:
        raise ArgumentError("--pretrained gives weights a new head, and --load keeps theirs. Pass only one of them.")
    if settings.freeze and settings.pretrained is None and job.load is None:
        raise ArgumentError("--freeze would keep random weights as they are. Pass --pretrained or --load too.")
    if settings.architecture not in (None, *ARCHITECTURES):
        raise ArgumentError(f"--architecture is one of {', '.join(ARCHITECTURES)}, got {settings.architecture!r}.")
    origin = _origin(job, settings) if job.leads else Origin({})
    return Origin(*job.from_leader(origin[:2]), origin.pretrained, origin.classes)


def _origin(job: "TrainingJob", settings: Settings) -> Origin:
    # On resuming, the weights that the run began with may be gone. Any other model is refused later.
    if (earlier := job.earlier_description()) is not None and earlier.kind == settings.kind:
        return _described(earlier, None)
    if settings.pretrained is not None:
        weights = fetch_weights(settings.pretrained)
    elif job.load is not None:
        weights = read_weights(job.load)
    elif settings.kind == "resnet":
        return Origin(SCRATCH_RESNET | {"architecture": settings.architecture or SCRATCH_RESNET["architecture"]})
    else:
        return Origin({})

    if (description := weights.description()) is not None and description.kind == settings.kind:
        models.require_fitting_sizes(description, weights)
        origin = _described(description, settings.size)._replace(classes=description.classes if job.load else ())
    elif settings.kind == "resnet":
        sizes = models.resnet_sizes(weights)
        origin = Origin(
            {name: sizes[name] for name in SCRATCH_RESNET}, published_preprocessing(weights, sizes, settings.size)
        )
    else:
        return Origin({})
    if settings.architecture not in (None, found := origin.sizes.get("architecture")):
        raise ArgumentError(f"{weights.name} is a {found}, not a {settings.architecture}. Leave out --architecture.")
    return origin._replace(pretrained=weights if settings.pretrained is not None else None)


def _described(description: Description, size: tuple[int, int] | None) -> Origin:
    sizes = {name: value for name, value in description.sizes.items() if name != "shape"}
    if (steps := description.preprocessing) is None or steps.picture is None:
        return Origin(sizes)
    picture = dataclasses.replace(steps.picture, size=size or steps.picture.size)
    return Origin(sizes, dataclasses.replace(steps, picture=picture))
