"""The weights that --pretrained names, and the preprocessing that their publisher gives for them."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from wholestep._base.errors import FormatError, MissingFileError, StateError, StorageError
from wholestep._base.files import reading
from wholestep._cli.saved.description import Preprocessing
from wholestep._cli.saved.weights import Weights, read_weights
from wholestep.data._decoding import PictureFormat

_HUB_NAME = re.compile(r"(?:hf[-_]hub:)?(\w[\w.-]*/\w[\w.-]*)")
_FILE_SUFFIXES = (".safetensors", ".json", ".pt", ".pth", ".bin")
_CONFIG, _WEIGHTS = "config.json", "model.safetensors"
_MAX_CONFIG_BYTES = 16 << 20
# What timm and torchvision use for weights that state nothing else.
_IMAGENET = {
    "input_size": [3, 224, 224],
    "crop_pct": 0.875,
    "interpolation": "bicubic",
    "mean": [0.485, 0.456, 0.406],
    "std": [0.229, 0.224, 0.225],
}


def fetch_weights(source: str) -> Weights:
    """The weights in a file, a folder or an artifact, or else those of a model on Hugging Face."""
    name = _HUB_NAME.fullmatch(source)
    if name is None or os.path.lexists(source) or source.lower().endswith(_FILE_SUFFIXES):
        if ":" not in source and not os.path.lexists(source):
            raise MissingFileError(
                f"--pretrained {source} is not a file. Name a safetensors file, or a model on Hugging Face with its "
                "owner, as in timm/resnet18.a1_in1k."
            )
        return read_weights(source)
    return read_weights(str(_download(name[1])))._replace(name=name[1])


def published_preprocessing(weights: Weights, sizes: Mapping[str, Any], size: tuple[int, int] | None) -> Preprocessing:
    """What timm's config.json beside the weights says, or else ImageNet's usual values. `size` overrides its size."""
    path = (weights.path if weights.path.is_dir() else weights.path.parent) / _CONFIG
    config = _read_config(path)
    # Some variants, such as those that blur before they pool, have the tensors of a plain ResNet.
    if (stated := config.get("architecture", sizes["architecture"])) != sizes["architecture"]:
        raise FormatError(
            f"{path} is for the architecture {stated!r:.60}, and {weights.name} could be used only as a plain "
            f"{sizes['architecture']}. Choose other weights, or move that file away if it is not theirs."
        )
    try:
        values = _IMAGENET | config.get("pretrained_cfg", config)
        own_size = tuple(values["input_size"][1:])
        picture = PictureFormat(size or own_size, sizes["channels"], values["crop_pct"], values["interpolation"])
        mean, std = (tuple(255 * float(value) for value in values[name]) for name in ("mean", "std"))
        return Preprocessing(picture, mean, std)
    except (TypeError, ValueError, LookupError, OverflowError) as error:
        where = path if config else f"A {_CONFIG} like timm's beside it"
        raise FormatError(f"{weights.name} has no usable preprocessing ({error}). {where} must give it.") from None


def _read_config(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    with reading(path), open(path, "rb") as file:
        try:
            config = json.loads(file.read(_MAX_CONFIG_BYTES))
        except (ValueError, RecursionError) as error:
            raise FormatError(f"{path} is not valid JSON ({error}). Correct it, or download it again.") from None
    return config if isinstance(config, dict) else {}


def _download(name: str) -> Path:
    """The weight file in the client's cache, with its config beside it."""
    try:
        import huggingface_hub
    except ImportError:
        raise StateError(
            f'--pretrained {name} needs the client of Hugging Face. Install it with: pip install "wholestep[pictures]"'
        ) from None
    try:
        huggingface_hub.hf_hub_download(name, _CONFIG)
        return Path(huggingface_hub.hf_hub_download(name, _WEIGHTS))
    except Exception as error:  # The client raises those of its HTTP library as well as its own.
        reason = str(error).strip().partition("\n")[0]
        raise StorageError(
            f"--pretrained {name} is not a file here, and Hugging Face did not give its {_CONFIG} and {_WEIGHTS}: "
            f"{reason}\nCheck the name and the network, or put those two files in a folder and name that."
        ) from error
