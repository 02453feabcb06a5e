"""The options of an image classifier's command, and the defaults for those that are left out."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple


class Schedule(NamedTuple):
    epochs: int
    batch_size: int  # In a default, 0 stands for all the images.
    lr: float
    eval_every: int


# The small models train on arrays with plain SGD.
ARRAY_DEFAULTS = {
    "cnn": Schedule(5, 128, 0.05, 200),
    "mlp": Schedule(200, 0, 0.05, 0),
    "linear": Schedule(200, 0, 1.0, 0),
}
# A folder may hold only a few hundred pictures, which take smaller batches and AdamW. So does every `resnet`.
PICTURE_RATES = {"cnn": 2e-3, "mlp": 1e-3, "linear": 1e-3, "resnet": 1e-3}
PICTURE_EPOCHS = 30
SCRATCH_RESNET = {"architecture": "resnet18", "width": 64}

_SHORT_EPOCHS = 10  # for pretrained weights, and for a resnet on the many images that arrays tend to hold
_PRETRAINED_RATE = 5e-4
_HEAD_RATE = 1e-2
_BATCH_RANGE = (4, 32)
_STEPS_PER_EPOCH = 8  # A small set gets small batches, so that an epoch has about this many.


@dataclasses.dataclass(frozen=True)
class Settings:
    """The options as they were given."""

    kind: str
    data: str
    epochs: int | None
    batch_size: int | None
    lr: float | None
    eval_every: int | None
    size: tuple[int, int] | None
    crop: bool | None
    flip: bool
    reading: Mapping[str, Any]  # the options for arrays
    pretrained: str | None = None
    freeze: bool = False
    architecture: str | None = None

    def uses_sgd(self, *, is_folder: bool) -> bool:
        return not is_folder and self.kind != "resnet"

    def crops(self, *, is_folder: bool) -> bool:
        """A network without convolutions gains nothing from shifted images."""
        return self.kind == "resnet" or (is_folder and self.kind == "cnn") if self.crop is None else self.crop

    def schedule(self, images: int, *, is_folder: bool) -> Schedule:
        """The given values, with the defaults for so many training `images`."""
        if self.uses_sgd(is_folder=is_folder):
            usual = ARRAY_DEFAULTS[self.kind]
        else:
            epochs = PICTURE_EPOCHS if is_folder and self.pretrained is None else _SHORT_EPOCHS
            batch_size = min(max(images // _STEPS_PER_EPOCH, _BATCH_RANGE[0]), _BATCH_RANGE[1])
            rate = _HEAD_RATE if self.freeze else _PRETRAINED_RATE if self.pretrained else PICTURE_RATES[self.kind]
            usual = Schedule(epochs, batch_size, rate, 0)
        return Schedule(
            self.epochs or usual.epochs,
            min(self.batch_size or usual.batch_size or images, images),
            usual.lr if self.lr is None else self.lr,
            usual.eval_every if self.eval_every is None else self.eval_every,
        )
