"""`wholestep train cnn`, `mlp`, `linear` and `resnet`: their options. `fitting` does the work."""

import enum
import functools
from typing import TYPE_CHECKING, Annotated, Any

import typer

from wholestep._cli.saved.options import parse_size
from wholestep._cli.train.images.settings import ARRAY_DEFAULTS, PICTURE_EPOCHS, PICTURE_RATES, Settings
from wholestep._cli.train.options import command

if TYPE_CHECKING:
    from wholestep._cli.train.job import TrainingJob

app = typer.Typer()

_EXAMPLE_RESNET_BATCH = 32


class _Place(enum.StrEnum):
    first = "first"
    last = "last"


_for_arrays = functools.partial(typer.Option, rich_help_panel="For data that is stored as arrays")

_Data = Annotated[
    str,
    typer.Option(
        metavar="NAME|PATH",
        help="A folder of pictures with a subfolder for each class; sample, mnist or fashion-mnist; a folder of IDX "
        "files; or an .npz file.",
    ),
]
_Epochs = Annotated[int | None, typer.Option(min=1, metavar="N", help="Passes over the training images.")]
_Batch = Annotated[int | None, typer.Option(min=1, metavar="N", help="Images in a step.")]
_Rate = Annotated[
    float | None,
    typer.Option("--lr", "--learning-rate", min=0, metavar="RATE", help="The rate of SGD, or the peak rate of AdamW."),
]
_EvalEvery = Annotated[
    int | None, typer.Option(min=0, metavar="STEPS", help="Test this often, as well as after each epoch. 0 is never.")
]
_Size = Annotated[str | None, typer.Option(metavar="N|HxW", help="Resize the pictures to this.")]
_Crop = Annotated[
    bool | None,
    typer.Option("--crop/--no-crop", help="Crop the training images at random. On for resnet, and cnn on a folder."),
]
_Flip = Annotated[bool, typer.Option("--flip", help="Mirror the training images at random. Not for digits or text.")]
_Channels = Annotated[_Place | None, _for_arrays(help="Where the stored images have their channels.")]
_Scale = Annotated[
    float | None, _for_arrays(metavar="DIVISOR", help="Divide the pixels by this, whatever their range.")
]
_Classes = Annotated[
    int | None, _for_arrays(min=2, metavar="N", help="Take the labels as they are, as numbers from 0 to N - 1.")
]


def _add_command(kind: str, summary: str) -> None:
    """The three small models differ only in their network and their defaults."""

    def train(
        job: "TrainingJob",
        data: _Data = "sample",
        epochs: _Epochs = None,
        batch_size: _Batch = None,
        lr: _Rate = None,
        eval_every: _EvalEvery = None,
        size: _Size = None,
        crop: _Crop = None,
        flip: _Flip = False,
        channels: _Channels = None,
        scale: _Scale = None,
        classes: _Classes = None,
    ) -> None:
        from wholestep._cli.train.images.fitting import fit

        reading = {"channels": channels and channels.value, "scale": scale, "classes": classes}
        fit(job, Settings(kind, data, epochs, batch_size, lr, eval_every, parse_size(size), crop, flip, reading))

    usual = ARRAY_DEFAULTS[kind]
    train.__name__ = kind
    train.__doc__ = (
        f"{summary}\n\nOn arrays, the defaults are {usual.epochs} epochs of SGD at {usual.lr:g}, with "
        f"{usual.batch_size or 'all the'} images in a step. On a folder of pictures, they are {PICTURE_EPOCHS} epochs "
        f"of AdamW at {PICTURE_RATES[kind]:g}, with up to 32."
    )
    command(app)(train)


_add_command("cnn", "A convolutional network that classifies images.")
_add_command("mlp", "A network with one hidden layer that classifies images.")
_add_command("linear", "Softmax regression on the pixels of images.")


@command(app)
def resnet(
    job: "TrainingJob",
    data: _Data = "sample",
    pretrained: Annotated[
        str | None,
        typer.Option(metavar="NAME|PATH", help="Start from timm/resnet18.a1_in1k, say, or a file, with a new head."),
    ] = None,
    freeze: Annotated[bool, typer.Option("--freeze", help="Train only the head, which is faster.")] = False,
    architecture: Annotated[
        str | None, typer.Option(metavar="NAME", help="For a network from scratch: resnet18, resnet50 or the like.")
    ] = None,
    epochs: _Epochs = None,
    batch_size: _Batch = None,
    lr: _Rate = None,
    eval_every: _EvalEvery = None,
    size: _Size = None,
    crop: _Crop = None,
    flip: _Flip = False,
    channels: _Channels = None,
    scale: _Scale = None,
    classes: _Classes = None,
) -> None:
    """A residual network that classifies pictures, from scratch or from pretrained weights.

    The defaults are 10 epochs of AdamW, or 30 on a folder from scratch, with up to 32 images in a step.
    """
    from wholestep._cli.train.images.fitting import fit

    reading = {"channels": channels and channels.value, "scale": scale, "classes": classes}
    shared = (data, epochs, batch_size, lr, eval_every, parse_size(size), crop, flip, reading)
    fit(job, Settings("resnet", *shared, pretrained, freeze, architecture))


def example(name: str, device: str) -> tuple[Any, tuple[Any, ...]]:
    import wholestep as ws
    from wholestep._cli.saved.description import Description
    from wholestep._cli.saved.models import new_classifier
    from wholestep._cli.train.images.settings import SCRATCH_RESNET
    from wholestep.recipes import images

    (x, y), _ = ws.data.load("sample")
    if name == "resnet":
        size, optimizer = _EXAMPLE_RESNET_BATCH, ws.optim.adamw(PICTURE_RATES[name])
    else:
        size, optimizer = ARRAY_DEFAULTS[name].batch_size or len(x), ws.optim.sgd(ARRAY_DEFAULTS[name].lr)
    model = new_classifier(Description(name, {**SCRATCH_RESNET, "shape": x.shape[1:]}, tuple("0123456789")))
    return ws.Trainer(images.loss_fn, device=device).step, (ws.TrainState.create(model, optimizer), x[:size], y[:size])
