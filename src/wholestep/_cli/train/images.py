"""`wholestep train cnn`, `mlp` and `linear`."""

import enum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from wholestep._base.errors import FormatError
from wholestep._cli.train.options import command

if TYPE_CHECKING:
    import wholestep as ws
    from wholestep._cli.train.job import TrainingJob
    from wholestep.train import Loop

app = typer.Typer()

_CNN_BATCH = 128
_RATES = {"cnn": 0.05, "mlp": 0.05, "linear": 1.0}
_EVALUATION_BATCH = 500


class _Place(enum.StrEnum):
    first = "first"
    last = "last"


_Data = Annotated[
    str, typer.Option(metavar="NAME|PATH", help="sample, mnist, fashion-mnist, a folder of IDX files, or an .npz file.")
]
_Epochs = Annotated[int, typer.Option(min=1, metavar="N", help="Passes over the training images.")]
_Batch = Annotated[int | None, typer.Option(min=1, metavar="N", help="Images in a step. Without a default: all.")]
_Rate = Annotated[float, typer.Option("--lr", "--learning-rate", min=0, metavar="RATE", help="The rate of SGD.")]
_EvalEvery = Annotated[
    int, typer.Option(min=0, metavar="STEPS", help="Test this often, as well as after each epoch. 0 is never.")
]
_Channels = Annotated[_Place | None, typer.Option(help="Where the stored images have their channels.")]
_Scale = Annotated[
    float | None, typer.Option(metavar="DIVISOR", help="Divide the pixels by this, whatever their range.")
]
_Classes = Annotated[
    int | None, typer.Option(min=2, metavar="N", help="Take the labels as they are, as numbers from 0 to N - 1.")
]


def _add_command(name: str, summary: str, *, epochs: int, batch_size: int | None, eval_every: int) -> None:
    """The three commands differ only in their model and their defaults."""

    def train(
        job: "TrainingJob",
        data: _Data = "sample",
        epochs: _Epochs = epochs,
        batch_size: _Batch = batch_size,
        lr: _Rate = _RATES[name],
        eval_every: _EvalEvery = eval_every,
        channels: _Channels = None,
        scale: _Scale = None,
        classes: _Classes = None,
    ) -> None:
        reading = {"channels": channels and channels.value, "scale": scale, "classes": classes}
        _train(job, name, data, epochs, batch_size, lr, eval_every, **reading)

    train.__name__, train.__doc__ = name, summary
    command(app)(train)


_add_command("cnn", "A convolutional network that classifies images.", epochs=5, batch_size=_CNN_BATCH, eval_every=200)
_add_command(
    "mlp", "A network with one hidden layer that classifies images.", epochs=200, batch_size=None, eval_every=0
)
_add_command("linear", "Softmax regression on the pixels of images.", epochs=200, batch_size=None, eval_every=0)


def example(name: str, device: str) -> tuple[Any, tuple[Any, ...]]:
    import wholestep as ws
    from wholestep.recipes import images

    (x, y), _ = ws.data.load("sample")
    size = _CNN_BATCH if name == "cnn" else len(x)
    state = ws.TrainState.create(_model(name, x.shape[1:], 10), ws.optim.sgd(_RATES[name]))
    return ws.Trainer(images.loss_fn, device=device).step, (state, x[:size], y[:size])


def _train(
    job: "TrainingJob",
    name: str,
    data: str,
    epochs: int,
    batch_size: int | None,
    lr: float,
    eval_every: int,
    **reading: Any,
) -> None:
    import wholestep as ws
    from wholestep._cli.train.reading import describe, read
    from wholestep.data._datasets import own_files
    from wholestep.recipes import images

    optimizer = ws.optim.sgd(lr)
    found = read(data, reading, job.earlier_request())
    train, test, classes = found.train, found.test, len(found.classes)
    job.protect(own_files(data), "a file of the data set")
    fresh = _model(name, train[0].shape[1:], classes)
    if classes == 1:
        raise FormatError(f"Every label in {data} is {found.classes[0]!r}. A classifier needs two classes or more.")
    batch_size = min(batch_size or len(train[0]), len(train[0]))
    model = job.start(
        fresh,
        header=describe(data, found),
        settings={"data": data, "batch_size": batch_size, "lr": lr, **reading},
        length=("epochs", epochs),
        data=train,
        params={"eval_every": eval_every},
    )
    state = ws.TrainState.create(model, optimizer, seed=job.seed, metrics={"accuracy": ws.metrics.Accuracy()})
    trainer = job.trainer(images.loss_fn, progress=ws.train.Progress(unit="images", line=_epoch_line))
    state, history = trainer.fit(
        state,
        _batches(job, train, batch_size),
        epochs=epochs,
        validation=ws.data.batches(test, _EVALUATION_BATCH),
        eval_every=eval_every or None,
    )
    accuracy, loss = history[-1]["val/accuracy"], history[-1]["train/loss"]
    job.finish(state.model, f"Test accuracy {accuracy:.2%} and training loss {loss:.5f} after epoch {epochs}.")


def _model(name: str, shape: Any, classes: int) -> "ws.nn.Module":
    from wholestep.recipes import images

    return {"cnn": images.CNN, "mlp": images.MLP, "linear": images.Linear}[name](shape, classes)


def _batches(job: "TrainingJob", train: Any, batch_size: int) -> Any:
    import wholestep as ws
    from wholestep.train._devices import is_gpu

    if batch_size < len(train[0]):
        return ws.data.batches(train, batch_size, shuffle=True, drop_last=True, seed=job.seed)
    # The one batch never changes, so a GPU gets it once.
    return [ws.device_put(train, job.device) if is_gpu(job.device) and job.ranks == 1 else train]


def _epoch_line(loop: "Loop") -> str:
    loss, percent = loop.results["train/loss"], 100 * loop.results["val/accuracy"]
    return f"{loop.epoch:4d} train loss: {loss:8.5f} test acc: {percent:5.2f}%"
