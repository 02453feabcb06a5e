"""A saved model as a function to export, with what its user must know: the input, the output and the labels."""

import json
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import wholestep as ws
from wholestep._base.files import atomic_write
from wholestep._cli.saved import models
from wholestep._cli.saved.description import Description
from wholestep._cli.saved.options import unsupported
from wholestep._cli.saved.weights import Weights
from wholestep.data._decoding import PictureFormat
from wholestep.export._c.header import SIGNATURE
from wholestep.export._function import saving

# In a C string, these would end it, begin an escape, or begin a trigraph.
_SPECIAL_IN_C = b'"\\?'


class Shipped(NamedTuple):
    function: Callable[..., Any]
    shape: tuple[int, ...]  # of one input
    dtype: type[np.generic]
    labels: Sequence[str]  # along the last axis of the output
    notes: dict[str, str]  # for people to read
    description: Description

    @property
    def metadata(self) -> dict[str, str]:
        return {**self.notes, "labels": json.dumps(self.labels), **self.description.metadata()}


def shipped(description: Description, weights: Weights) -> Shipped:
    if description.kind == "gpt":
        return _text_model(description, weights)
    if (steps := description.preprocessing) is None:
        raise unsupported(weights.name, description.kind, "export")
    model = models.load_classifier(description, weights)

    def classify(images: ws.Array) -> ws.Array:
        return models.probabilities(model, steps, images)

    shape, dtype = tuple(description.sizes["shape"]), np.float32 if steps.picture is None else np.uint8
    values = _pixels(steps.picture) if steps.picture else "values as the training data stored them"
    sides = ", ".join(map(str, shape))
    notes = {
        "input": f"images, {np.dtype(dtype)} [batch, channels, height, width] = [N, {sides}]: {values}. "
        "The model normalises the values itself.",
        "output": f"probabilities, float32 [N, {len(description.classes)}]: one for each label.",
    }
    return Shipped(classify, shape, dtype, description.classes, notes, description)


def _pixels(picture: PictureFormat) -> str:
    height, width = picture.size
    covered = " x ".join(str(math.floor(side / picture.crop)) for side in picture.size)
    deep = " Values from {:g} to {:g} in a file of more than 8 bits become 0 to 255.".format
    return (
        f"{'grey' if picture.channels == 1 else 'RGB'} pixels from 0 to 255."
        f"{deep(*picture.value_range) if picture.value_range else ''} Turn the picture upright, "
        "give it a white background if it is transparent, "
        f"resize it ({picture.interpolation}, antialiased) with its proportions kept until it just covers {covered}, "
        f"and take the middle {height} x {width}"
    )


def _text_model(description: Description, weights: Weights) -> Shipped:
    model = models.load_gpt(description, weights)

    def continue_text(tokens: ws.Array) -> ws.Array:
        return model(tokens)

    characters = list(model.decode(range(len(model.characters))))
    notes = {
        "input": f"tokens, int32 [N, {model.context}]: the place of each character among the labels. "
        "Fill a shorter text up with zeros at its end.",
        "output": f"logits, float32 [N, {model.context}, {len(characters)}]: for the character after each token.",
    }
    return Shipped(continue_text, (model.context,), np.int32, characters, notes, description)


def write_labels(path: Path, name: str, labels: Sequence[str]) -> None:
    """A C header with the labels as UTF-8 strings. `name` is already known to be an identifier."""
    capitals = name.upper()
    lines = [
        f"/* {SIGNATURE}: the labels along the last axis of the output of {name}(), in UTF-8. */",
        f"#ifndef {capitals}_LABELS_H",
        f"#define {capitals}_LABELS_H",
        "",
        f"#define {capitals}_LABEL_COUNT {len(labels)}",
        f"static const char *const {name}_labels[{capitals}_LABEL_COUNT] = {{",
        *(f'    "{_escaped(label)}",' for label in labels),
        "};",
        "",
        "#endif\n",
    ]
    with saving(path), atomic_write(path) as file:
        file.write("\n".join(lines).encode())


def _escaped(text: str) -> str:
    content = text.encode("utf-8", "backslashreplace")
    return "".join(chr(byte) if 32 <= byte < 127 and byte not in _SPECIAL_IN_C else f"\\{byte:03o}" for byte in content)
