"""The arguments that `predict` and `export` share."""

import enum
import re
from typing import Annotated, Any

import typer

from wholestep._base.errors import ArgumentError


class Kind(enum.StrEnum):
    cnn = "cnn"
    mlp = "mlp"
    linear = "linear"
    resnet = "resnet"
    gpt = "gpt"


def _stated(name: str, text: str, **more: Any) -> Any:
    return typer.Option(name, help=text, rich_help_panel="For a file that does not describe its model", **more)


Model = Annotated[
    str, typer.Argument(metavar="MODEL", help="A file from `train --save`, or an artifact such as cnn:latest.")
]
StatedKind = Annotated[Kind | None, _stated("--model", "The kind of model.")]
StatedSize = Annotated[str | None, _stated("--size", "The size of its pictures.", metavar="N|HxW")]
StatedClasses = Annotated[str | None, _stated("--classes", "The names, in the labels' order.", metavar="NAME,...")]


def parse_size(text: str | None) -> tuple[int, int] | None:
    """The height and width that --size gives."""
    if text is None:
        return None
    if not (sides := re.fullmatch(r"([0-9]{1,9})(?:[xX]([0-9]{1,9}))?", text)):
        raise ArgumentError(f"--size is a number of pixels, or HEIGHTxWIDTH as in 48x64, got {text!r}.")
    return int(sides[1]), int(sides[2] or sides[1])


def unsupported(name: str, kind: str, command: str) -> ArgumentError:
    """The error for a model that takes neither pictures nor text."""
    remedies = {
        "nnue": "is a chess network. For an engine, write it with `wholestep train nnue --export FILE`. In Python, "
        "load it with ws.load(path, like=wholestep.recipes.nnue.NNUE(...)).",
        "moons": "holds the parameters of the session in wholestep.recipes.moons, whose `scores` classifies points.",
    }
    return ArgumentError(f"`wholestep {command}` takes an image classifier or a gpt, but {name} {remedies[kind]}")
