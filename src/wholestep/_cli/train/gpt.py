"""`wholestep train gpt`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from wholestep._base.errors import ArgumentError
from wholestep._cli.train.options import command

if TYPE_CHECKING:
    from wholestep._cli.train.job import TrainingJob

app = typer.Typer()

_BATCH = 12
_EXAMPLE_CHARACTERS = 65
_LOG_EVERY = 100
_CHECKPOINT_EVERY = 250


@command(app)
def gpt(
    job: "TrainingJob",
    data: Annotated[Path, typer.Option(metavar="FILE.txt", help="The text. Its last tenth is held out.")],
    steps: Annotated[int, typer.Option(min=1, metavar="N", help="Steps of training.")] = 2000,
    batch_size: Annotated[int, typer.Option(min=1, metavar="N", help="Windows of 64 characters in a step.")] = _BATCH,
    lr: Annotated[
        float, typer.Option("--lr", "--learning-rate", min=0, metavar="RATE", help="The peak rate of AdamW.")
    ] = 1e-3,
    eval_every: Annotated[
        int, typer.Option(min=0, metavar="STEPS", help="Validate this often, as well as at the end. 0 is never.")
    ] = 0,
    sample: Annotated[int, typer.Option(min=0, metavar="N", help="Characters of text to write at the end.")] = 300,
) -> None:
    """A small transformer that learns to continue a text, one character at a time."""
    import wholestep as ws
    from wholestep._cli.saved.description import GPT_SIZES, Description
    from wholestep.recipes import gpt as recipe

    optimizer, text = recipe.optimizer(lr, steps), recipe.read_text(data)
    if not text.strip():
        raise ArgumentError(f"{data} has no text. Name another file.")
    job.protect([data], "the text")
    fresh = recipe.GPT(text, **GPT_SIZES)
    tokens = fresh.encode(text)
    train, validation = recipe.batches(tokens, batch_size, seed=job.seed)
    model = job.start(
        fresh,
        header=f"data: {data}: {len(text):,} characters of {len(fresh.characters):,} kinds, the last tenth held out",
        settings={"data": str(data), "batch_size": batch_size, "lr": lr},
        length=("steps", steps),
        rate_follows_length=True,
        data=[tokens, fresh.characters],
        params={"eval_every": eval_every},
        description=Description("gpt", GPT_SIZES),
    )
    if model is not fresh:
        model.encode(text)  # loaded weights of the right shapes may still be for other characters
    trainer = job.trainer(
        recipe.loss_fn, checkpoint_every=_CHECKPOINT_EVERY, progress=ws.train.Progress(unit="windows")
    )
    state, _ = trainer.fit(
        ws.TrainState.create(model, optimizer, seed=job.seed),
        train,
        max_steps=steps,
        validation=validation if eval_every else None,
        eval_every=eval_every or None,
        log_every=_LOG_EVERY,
    )
    loss = trainer.evaluate(state, validation)["loss"]
    job.print(f"val loss: {loss:.4f}")
    if job.run is not None:
        job.run.log({"val/loss": loss}, step=int(state.step))
    job.finish(state.model, f"Validation loss {loss:.4f} after step {int(state.step):,}.")
    if sample and job.leads:
        written = text[0] + recipe.generate(state.model, text[0], sample, seed=job.seed, device=job.device)
        encoding = sys.stdout.encoding or "utf-8"  # a terminal may lack some of the text's characters
        job.print("sample:\n" + written.encode(encoding, "replace").decode(encoding))


def example(name: str, device: str) -> tuple[Any, tuple[Any, ...]]:
    import wholestep as ws
    from wholestep.recipes import gpt as recipe

    text = "".join(map(chr, range(32, 32 + _EXAMPLE_CHARACTERS))) * _BATCH
    model = recipe.GPT(text)
    batch = next(iter(recipe.batches(model.encode(text), _BATCH)[0]))
    return ws.Trainer(recipe.loss_fn, device=device).step, (ws.TrainState.create(model, recipe.optimizer()), *batch)
