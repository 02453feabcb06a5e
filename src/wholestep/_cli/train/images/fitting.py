"""Training an image classifier."""

import math
from collections.abc import Callable
from typing import Any

import wholestep as ws
from wholestep import nn, optim
from wholestep._base.errors import ArgumentError, FormatError
from wholestep._base.weight_files import find_shards
from wholestep._cli.saved import models
from wholestep._cli.saved.description import Description
from wholestep._cli.saved.weights import Weights
from wholestep._cli.train.images import report
from wholestep._cli.train.images.examples import Examples, from_arrays, from_folder
from wholestep._cli.train.images.origin import Origin, find_origin
from wholestep._cli.train.images.settings import Settings
from wholestep._cli.train.job import TrainingJob
from wholestep._weights import as_part_of_model
from wholestep.data._datasets import picture_folder
from wholestep.train import Loop
from wholestep.train._devices import is_gpu

_EVALUATION_BATCH = 500
_SHIFT_SHARE = 1 / 16  # of the shorter side: how far a random crop may lie from the middle
_WARMUP_SHARE = 0.1  # of the steps
_WEIGHT_DECAY = 0.05
_HEAD_FACTOR = 10  # A new head learns this many times as fast as the pretrained layers.
_PREFETCH_BYTES = 32 << 20
_PREFETCH_RANGE = (2, 64)  # in batches
_MAX_BYTES_PER_CALL = 4 << 20
_MAX_STEPS_PER_CALL = 32


def fit(job: TrainingJob, settings: Settings) -> None:
    folder = picture_folder(settings.data)
    is_folder = folder is not None
    uses_sgd, crops = settings.uses_sgd(is_folder=is_folder), settings.crops(is_folder=is_folder)
    origin = Origin({}) if uses_sgd else find_origin(job, settings)
    if origin.pretrained is not None:
        job.protect(list(find_shards(origin.pretrained.path)), "the weights of --pretrained")
    examples = from_arrays(job, settings, origin) if folder is None else from_folder(job, settings, folder, origin)
    count = len(examples.train[1])
    epochs, batch_size, lr, eval_every = settings.schedule(count, is_folder=is_folder)
    optimizer = optim.sgd(lr) if uses_sgd else _adamw(lr, epochs * (count // batch_size))
    if settings.pretrained is not None and not settings.freeze:
        optimizer = optim.chain(optimizer, optim.GradientTransformation(lambda model: (), _faster_head))

    sizes = {**origin.sizes, "shape": list(examples.shape)}
    description = Description(settings.kind, sizes, tuple(map(str, examples.classes)), examples.preprocessing)
    fresh = models.new_classifier(description)
    if len(examples.classes) == 1:
        raise FormatError(
            f"Every label in {settings.data} is {examples.classes[0]!r}. A classifier needs two classes or more."
        )
    if origin.pretrained is not None:
        fresh = _with_new_head(fresh, origin.pretrained)
    if settings.freeze:
        fresh = nn.unfreeze(nn.freeze(fresh), "fc")
    # An option that is off is recorded as not given, which is also what a checkpoint that lacks it means.
    extras = {"size": settings.size and "x".join(map(str, settings.size)), "crop": crops, "flip": settings.flip}
    if settings.kind == "resnet":
        extras |= {"pretrained": settings.pretrained, "freeze": settings.freeze, "architecture": settings.architecture}
    model = job.start(
        fresh,
        header=examples.header,
        settings={"data": settings.data, "batch_size": batch_size, "lr": lr, **settings.reading}
        | {name: value or None for name, value in extras.items()},
        length=("epochs", epochs),
        rate_follows_length=not uses_sgd,
        data=examples.identity,
        params={"eval_every": eval_every},
        description=description,
        artifact=origin.pretrained and origin.pretrained.artifact,
    )

    batch_bytes = batch_size * math.prod(examples.shape) * examples.train[0].dtype.itemsize
    # A small model's step on a few small pictures is so short that the Python between two calls would show.
    shares_calls = is_folder and settings.kind != "resnet"
    most_steps = min(_MAX_BYTES_PER_CALL // batch_bytes, _MAX_STEPS_PER_CALL, count // batch_size)
    trainer = job.trainer(
        objective(examples, crop=crops, flip=settings.flip, freeze=settings.freeze),
        progress=ws.train.Progress(unit="images", line=_epoch_line),
        prefetch=min(max(_PREFETCH_BYTES // batch_bytes, _PREFETCH_RANGE[0]), _PREFETCH_RANGE[1]),
        steps_per_call=max(most_steps, 1) if shares_calls else 1,
    )
    state, history = trainer.fit(
        ws.TrainState.create(model, optimizer, seed=job.seed, metrics={"accuracy": ws.metrics.Accuracy()}),
        _batches(job, examples.train, batch_size),
        epochs=epochs,
        validation=ws.data.batches(
            examples.test, _EVALUATION_BATCH if uses_sgd else models.inference_batch(examples.shape)
        ),
        eval_every=eval_every or None,
    )
    accuracy, loss = history[-1]["val/accuracy"], history[-1]["train/loss"]
    job.finish(state.model, f"Test accuracy {accuracy:.2%} and training loss {loss:.5f} after epoch {epochs}.")
    if job.leads:
        report.report(job, state.model, examples, step=int(state.step))


def objective(examples: Examples, *, crop: bool, flip: bool, freeze: bool) -> Callable[..., tuple[ws.Array, ws.Array]]:
    """The loss function. The random crop, the flip and the normalisation all compile into the step."""
    padding = max(1, round(_SHIFT_SHARE * min(examples.shape[1:])))

    def loss_fn(model: Any, x: ws.Array, labels: ws.Array) -> tuple[ws.Array, ws.Array]:
        if crop and nn.is_training():
            x = ws.data.random_crop(nn.next_key(model), x, padding=padding)
        if flip and nn.is_training():
            x = ws.data.random_flip(nn.next_key(model), x)
        x = examples.inputs(x)
        # A frozen network keeps the statistics of its batch norms too.
        logits = nn.apply(model, x, train=False)[0] if freeze else model(x)
        return nn.cross_entropy(logits, labels), logits

    return loss_fn


def _adamw(peak_rate: float, steps: int) -> optim.Optimizer:
    """The rate rises over the first tenth of the steps, and then falls along a cosine."""
    if not math.isfinite(peak_rate):
        raise ArgumentError(f"--lr must be a finite number, got {peak_rate}.")
    warmup = math.ceil(_WARMUP_SHARE * steps)
    rate = optim.warmup_cosine_decay_schedule(peak_rate / (warmup + 1), peak_rate, warmup, steps + 1)
    return optim.adamw(rate, weight_decay=_WEIGHT_DECAY, mask=_matrices_and_filters)


def _faster_head(updates: Any, state: Any, model: Any = None) -> tuple[Any, Any]:
    """The new head has everything to learn, and the pretrained layers little."""
    return ws.tree.map_with_path(lambda path, x: x * _HEAD_FACTOR if path.startswith("fc.") else x, updates), state


def _matrices_and_filters(model: Any) -> Any:
    return ws.tree.map(lambda leaf: leaf.ndim > 1, model)


def _with_new_head(model: Any, weights: Weights) -> Any:
    """A head of zeros sends no random gradients into the pretrained layers. Some files lack the counts of batches."""
    model, _ = as_part_of_model(weights.tensors, model, weights.name, ["fc", "*.num_batches_tracked"])
    return nn.replace(model, "fc.weight", ws.zeros_like(model.fc.weight))


def _batches(job: TrainingJob, train: Any, batch_size: int) -> Any:
    if batch_size < len(train[0]) or isinstance(train[0], ws.data.DecodedPictures):
        return ws.data.batches(train, batch_size, shuffle=True, drop_last=True, seed=job.seed)
    # The one batch never changes, so a GPU gets it once.
    return [ws.device_put(train, job.device) if is_gpu(job.device) and job.ranks == 1 else train]


def _epoch_line(loop: Loop) -> str:
    loss, percent = loop.results["train/loss"], 100 * loop.results["val/accuracy"]
    return f"{loop.epoch:4d} train loss: {loss:8.5f} test acc: {percent:5.2f}%"
