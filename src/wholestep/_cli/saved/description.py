"""What a weight file says of its model: JSON in the metadata "wholestep.model", which docs/command.md specifies.

A file may come from anywhere, so every field is checked when it is read.
"""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import wholestep as ws
from wholestep._base.errors import ArgumentError, FormatError
from wholestep.data._decoding import PictureFormat

KEY = "wholestep.model"
VERSION = 1
CLASSIFIERS = ("cnn", "mlp", "linear", "resnet")
KINDS = (*CLASSIFIERS, "gpt", "nnue", "moons")
GPT_SIZES = {"context": 64, "width": 128, "heads": 4, "depth": 4}  # those of `wholestep train gpt`

_FLOAT32_RANGE = (1.2e-38, 3.4e38)


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """How a classifier gets its input: `(values - mean) / std`, with a mean and a std for all channels or for each.

    The values are the pixels from 0 to 255 that `picture` reads. Without a `picture`, the training data was not
    pictures, and they are its values as they were stored.
    """

    picture: PictureFormat | None
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def __post_init__(self) -> None:
        tiny, huge = _FLOAT32_RANGE
        for name, least in (("mean", -huge), ("std", tiny)):
            values = getattr(self, name)
            if len(values) not in (1, self.picture.channels if self.picture else 1) or not all(
                type(value) in (int, float) and least <= value <= huge for value in values
            ):
                raise ArgumentError(f"The {name} of the pixels is not a usable number for each channel.")

    def normalised(self, values: Any) -> ws.Array:
        """The model's input for a batch of values. Training, evaluation, prediction and exports all use this."""
        mean, std = (ws.asarray(part, dtype=ws.float32).reshape(-1, 1, 1) for part in (self.mean, self.std))
        return (ws.asarray(values).astype(ws.float32) - mean) / std


@dataclasses.dataclass(frozen=True)
class Description:
    kind: str  # as in `wholestep train KIND`
    sizes: Mapping[str, Any]  # the arguments of the recipe's class, apart from the classes and the characters
    classes: tuple[str, ...] = ()
    preprocessing: Preprocessing | None = None  # of a classifier

    def metadata(self) -> dict[str, str]:
        return {KEY: json.dumps({"version": VERSION, **dataclasses.asdict(self)})}

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str], source: str) -> "Description | None":
        """None if there is no description. Raises FormatError for one that is damaged or of a later version."""
        if KEY not in metadata:
            return None
        try:
            record = json.loads(metadata[KEY])
            if (version := record["version"]) == VERSION:
                return cls._from_record(record)
        except KeyError as error:
            raise damaged(source, f"It lacks {error}.") from None
        except (ValueError, TypeError, RecursionError) as error:
            raise damaged(source, f"{str(error)[:200].rstrip('.')}.") from None
        raise FormatError(
            f"{source} describes its model in version {version!r:.20}, and this release reads {VERSION}. "
            "Upgrade wholestep."
        )

    @classmethod
    def _from_record(cls, record: Mapping[str, Any]) -> "Description":
        kind, sizes, classes = record["kind"], record["sizes"], record["classes"]
        if kind not in KINDS:
            raise ValueError(f"The kind {kind!r:.40} is none of {', '.join(KINDS)}")
        if not isinstance(sizes, dict):
            raise ValueError("The sizes are not given by name")
        if kind not in CLASSIFIERS:
            return cls(kind, sizes)
        if not (isinstance(classes, list) and classes and all(isinstance(name, str) for name in classes)):
            raise ValueError("The classes are not a list of names")
        steps = record["preprocessing"]
        picture = None if steps["picture"] is None else PictureFormat(**steps["picture"])
        return cls(kind, sizes, tuple(classes), Preprocessing(picture, tuple(steps["mean"]), tuple(steps["std"])))


def damaged(source: str, reason: str) -> FormatError:
    return FormatError(f"The description of the model in {source} is damaged. {reason} Get the file again.")
