"""The description of a model whose file has none, from its tensors and from options."""

import math
from typing import Any

from wholestep._base.errors import ArgumentError, FormatError
from wholestep._cli.saved.description import CLASSIFIERS, GPT_SIZES, Description, Preprocessing
from wholestep._cli.saved.models import CNN_VALUES_PER_CELL, HEADS, resnet_sizes
from wholestep._cli.saved.options import parse_size
from wholestep._cli.saved.pretrained import published_preprocessing
from wholestep._cli.saved.weights import Weights
from wholestep.data._decoding import PictureFormat

_OWN_TENSORS = {"gpt": "characters", "nnue": "features.weight", "moons": "w3", **HEADS}


def described(weights: Weights, kind: str | None, size: str | None, classes: str | None) -> Description:
    """What the file says of its model, or else what --model, --size and --classes do."""
    if (description := weights.description()) is not None:
        if size is not None or classes is not None or kind not in (None, description.kind):
            raise ArgumentError(
                f"{weights.name} says that it is a {description.kind}, and gives its own sizes and classes. "
                "Leave out --model, --size and --classes."
            )
        return description
    if kind is None:
        likely = next((kind for kind, name in _OWN_TENSORS.items() if name in weights.tensors), None)
        if likely in ("nnue", "moons"):
            return Description(likely, {})
        raise _needs_options(weights, likely)
    if kind == "gpt":
        return Description(kind, GPT_SIZES)
    if (head := weights.tensors.get(HEADS[kind])) is None or head.ndim != 2 or not head.size:
        raise FormatError(f"{weights.name} is not a {kind}: it lacks the matrix {HEADS[kind]}. Check --model.")
    names = tuple(map(str, range(len(head))) if classes is None else map(str.strip, classes.split(",")))
    if len(names) != len(head):
        raise ArgumentError(f"--classes gives {len(names):,} names, but {weights.name} has {len(head):,} classes.")
    sizes: dict[str, Any] = {}
    if kind == "resnet":
        sizes = resnet_sizes(weights)
        steps = published_preprocessing(weights, sizes, parse_size(size))
        del sizes["channels"]
    else:
        steps = Preprocessing(_picture_format(weights, kind, parse_size(size)), (0,), (255,))
    assert steps.picture is not None
    return Description(kind, {**sizes, "shape": list(steps.picture.shape)}, names, steps)


def _needs_options(weights: Weights, likely: str | None) -> ArgumentError:
    start = f"{weights.name} does not say what model it holds."
    if likely == "gpt":
        return ArgumentError(f"{start} It looks like a gpt: pass --model gpt.")
    if likely is None:
        return ArgumentError(f"{start} Pass --model with one of {', '.join(CLASSIFIERS)} and gpt, if it is one.")
    scaling = (
        "normalised as a config.json beside it says, or as for ImageNet" if likely == "resnet" else "divided by 255"
    )
    return ArgumentError(
        f"{start} It looks like a {likely}: pass --model {likely}. You may add --classes NAME,NAME,... in the order of "
        f"the labels, and --size HEIGHTxWIDTH. Its pixels are then {scaling}."
    )


def _picture_format(weights: Weights, kind: str, size: tuple[int, int] | None) -> PictureFormat:
    """The pictures that fit the first layers. Without a `size`, they are taken to be square."""
    shapes = {name: (*tensor.shape, 0, 0) for name, tensor in weights.tensors.items()}
    inputs = shapes.get({"cnn": "l1.weight", "mlp": "ln1.weight", "linear": "weight"}[kind], (0, 0))[1]
    for channels in (1, 3):
        if kind == "cnn":
            height, width = size or (4 * math.isqrt(inputs // CNN_VALUES_PER_CELL),) * 2
            has_channels = shapes.get("c1.weight", (0, 0))[1] == channels
            fits = has_channels and CNN_VALUES_PER_CELL * (height // 4) * (width // 4) == inputs
        else:
            height, width = size or (math.isqrt(inputs // channels),) * 2
            fits = channels * height * width == inputs
        if fits and inputs:
            return PictureFormat((height, width), channels)
    tried = "square" if size is None else f"{size[0]} x {size[1]}"
    raise ArgumentError(f"{weights.name} takes no grey or colour pictures that are {tried}. Pass --size HEIGHTxWIDTH.")
