"""From a description to a model.

The sizes in a file are compared with its tensors before anything is built, so that they cannot ask for more memory
than a model of that kind and that file's size needs.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

import wholestep as ws
from wholestep._base.errors import FormatError
from wholestep._cli.saved.description import Description, Preprocessing, damaged
from wholestep._cli.saved.weights import Weights
from wholestep._weights import as_model
from wholestep.recipes import gpt, images, resnet

# Of each kind of classifier: the weight that has a row for each class.
HEADS = {"cnn": "l2.weight", "mlp": "ln2.weight", "linear": "weight", "resnet": "fc.weight"}
CNN_VALUES_PER_CELL = 32  # The first linear layer of `cnn` gets this many for each cell of 4 x 4 pixels.
_MAX_PIXELS_PER_BATCH = 1 << 20
_MAX_ROWS_PER_BATCH = 500


def new_classifier(description: Description) -> Any:
    """A classifier with fresh weights."""
    kind, sizes, classes = description.kind, description.sizes, len(description.classes)
    if kind == "resnet":
        return resnet.ResNet(sizes["architecture"], classes=classes, channels=sizes["shape"][0], width=sizes["width"])
    return {"cnn": images.CNN, "mlp": images.MLP, "linear": images.Linear}[kind](tuple(sizes["shape"]), classes)


def inference_batch(shape: tuple[int, ...]) -> int:
    """How many images of this shape to classify at once."""
    return max(1, min(_MAX_ROWS_PER_BATCH, _MAX_PIXELS_PER_BATCH // math.prod(shape[1:])))


def equal_batches(count: int, shape: tuple[int, ...]) -> NDArray[np.int64]:
    """The rows of each batch of `count` images. The last row is repeated to fill them, so that one program serves."""
    batches = -(-count // inference_batch(shape))
    return np.minimum(np.arange(batches * -(-count // batches)), count - 1).reshape(batches, -1)


def probabilities(model: Any, steps: Preprocessing, values: Any) -> ws.Array:
    return ws.nn.softmax(model(steps.normalised(values)))


def load_classifier(description: Description, weights: Weights) -> Any:
    require_fitting_sizes(description, weights)
    return as_model(weights.tensors, new_classifier(description), weights.name)


def require_fitting_sizes(description: Description, weights: Weights) -> None:
    """Refuse a classifier's description unless its sizes are those of the file's tensors."""
    kind, shape, steps = description.kind, description.sizes.get("shape"), description.preprocessing
    if not (isinstance(shape, list) and len(shape) == 3 and all(map(_is_count, shape))):
        raise damaged(weights.name, "Its shape is not the channels, the height and the width.")
    if steps and steps.picture and steps.picture.shape != tuple(shape):
        raise damaged(weights.name, f"Its pictures have the shape {steps.picture.shape}, and its model {tuple(shape)}.")
    (channels, height, width), classes = shape, len(description.classes)
    expected: dict[str, tuple[int, ...]]
    if kind == "resnet":
        found = resnet_sizes(weights)
        if (found["channels"], found["architecture"], found["width"]) != (
            channels,
            description.sizes.get("architecture"),
            description.sizes.get("width"),
        ) or not _is_count(description.sizes["width"]):
            raise damaged(weights.name, f"Its sizes are not those of its tensors, which are {found}.")
        stages = 32 if resnet.ARCHITECTURES[found["architecture"]].bottleneck else 8
        expected = {HEADS[kind]: (classes, stages * found["width"])}
    elif kind == "cnn":
        cells = (height // 4) * (width // 4)
        expected = {"c1.weight": (16, channels, 3, 3), "l1.weight": (128, CNN_VALUES_PER_CELL * cells)}
        expected[HEADS[kind]] = (classes, 128)
    elif kind == "mlp":
        expected = {"ln1.weight": (100, math.prod(shape)), HEADS[kind]: (classes, 100)}
    else:
        expected = {HEADS[kind]: (classes, math.prod(shape))}
    _require_shapes(weights, expected, f"a {kind} for {classes:,} classes and images of shape {tuple(shape)}")


def resnet_sizes(weights: Weights) -> dict[str, Any]:
    try:
        return resnet.sizes_of(weights.tensors)
    except FormatError as error:
        raise FormatError(f"{weights.name} is not a ResNet that can be used. {error}") from None


def load_gpt(description: Description, weights: Weights) -> gpt.GPT:
    sizes = {name: description.sizes.get(name) for name in ("context", "width", "heads", "depth")}
    if not all(map(_is_count, sizes.values())):
        raise damaged(weights.name, f"Its sizes are not whole numbers for {', '.join(sizes)}.")
    context, width, heads, depth = (description.sizes[name] for name in sizes)
    codes = weights.tensors.get("characters", np.zeros(0))
    if codes.dtype != np.int32 or codes.ndim != 1 or not codes.size or not 0 <= codes.min() <= codes.max() <= 0x10FFFF:
        raise FormatError(f"{weights.name} is not a gpt: it lacks the list of its characters.")
    expected = {"positions.weight": (context, width), "tokens.weight": (len(codes), width)}
    expected |= {f"blocks.{block}.up.weight": (4 * width, width) for block in range(min(depth, len(weights.tensors)))}
    _require_shapes(weights, expected, f"a gpt with {sizes}")
    fresh = gpt.GPT("".join(map(chr, codes)), context=context, width=width, heads=heads, depth=depth)
    model: gpt.GPT = as_model(weights.tensors, fresh, weights.name)
    return model


def _require_shapes(weights: Weights, expected: Mapping[str, tuple[int, ...]], model: str) -> None:
    for name, shape in expected.items():
        if (tensor := weights.tensors.get(name)) is None or tensor.shape != shape:
            found = "no such tensor" if tensor is None else tensor.shape
            raise FormatError(
                f"{weights.name} is not {model}: {name} would have the shape {shape}, and it has {found}."
            )


def _is_count(value: Any) -> bool:
    return type(value) is int and value > 0
