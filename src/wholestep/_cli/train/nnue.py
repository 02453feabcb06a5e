"""`wholestep train nnue`."""

import enum
import itertools
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from wholestep._base.errors import ArgumentError, Error
from wholestep._cli.train.options import command

if TYPE_CHECKING:
    from wholestep._cli.train.job import TrainingJob
    from wholestep.recipes.nnue import NNUE
    from wholestep.train import Loop

app = typer.Typer()

_BATCH = 16_384
_KINGS_ALONE = (1 << 4, 1 << 28, 0xD5, 0, 0, 0, 4 << 24 | 1 << 16, 4)  # a record: e1 and e8, drawn


class _Schedule(enum.StrEnum):
    step = "step"
    linear = "linear"
    cosine = "cosine"


class _Command(TyperCommand):
    """Lets an option take all the files that follow it, as after `--data games/*.bf`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        spread: list[str] = []
        option = ""
        for word in args:
            if word.startswith("-"):
                option = word.partition("=")[0]
            elif option in ("--data", "--validation") and spread[-1] != option:
                spread.append(option)
            spread.append(word)
        return super().parse_args(ctx, spread)


def _count(text: str, *names: str, most: int | None = None) -> Any:
    return typer.Option(*names, min=1, max=most, metavar="N", help=text)


@command(app)
def nnue(
    job: "TrainingJob",
    data: Annotated[
        list[Path], typer.Option(metavar="FILE...", help="Positions, in bulletformat or as `FEN | score | result`.")
    ],
    validation: Annotated[
        list[Path] | None, typer.Option(metavar="FILE...", help="Positions to evaluate after each superbatch.")
    ] = None,
    export: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the quantised network.")] = None,
    hidden: Annotated[int, _count("Units in the sparse layer.")] = 128,
    buckets: Annotated[int, _count("Output layers, by piece count.", "--buckets", "--output-buckets", most=32)] = 1,
    wdl: Annotated[
        float, typer.Option(min=0, max=1, metavar="SHARE", help="The game's result as a share of the target.")
    ] = 0.75,
    batch_size: Annotated[int, _count("Positions in a step.")] = _BATCH,
    batches_per_superbatch: Annotated[int, _count("Steps between reports and checkpoints.")] = 6104,
    superbatches: Annotated[int, _count("The number of the last one.")] = 40,
    lr: Annotated[
        float, typer.Option("--lr", "--learning-rate", min=0, metavar="RATE", help="AdamW's first rate.")
    ] = 0.001,
    lr_schedule: Annotated[_Schedule, typer.Option(help="How the rate falls.")] = _Schedule.step,
    lr_gamma: Annotated[float, typer.Option(min=0, metavar="FACTOR", help="For step: the size of a drop.")] = 0.1,
    lr_step: Annotated[int, _count("For step: superbatches between drops.")] = 18,
    lr_final: Annotated[float, typer.Option(min=0, metavar="RATE", help="For linear and cosine: the last.")] = 0.0,
    clamp: Annotated[float, typer.Option(min=0, metavar="LIMIT", help="Keep every parameter within this.")] = 1.98,
) -> None:
    """A sparse network that evaluates chess positions."""
    import wholestep as ws
    from wholestep._cli.saved.description import Description
    from wholestep._cli.train.outputs import require_replaceable
    from wholestep.data import chess
    from wholestep.data.chess._export import is_export
    from wholestep.recipes import nnue as recipe

    job.protect([*data, *(validation or ())], "a file of positions", export=export)
    if export is not None and job.leads:
        values = (chess.FEATURES + 1) * hidden + (2 * hidden + 1) * buckets
        require_replaceable(export, "--export", "an exported network", lambda file: is_export(file, values))
    if lr_schedule is not _Schedule.step and superbatches == 1 and lr_final == 0 < lr:
        raise ArgumentError(
            f"--lr-schedule {lr_schedule.value} trains the last superbatch at --lr-final, which is 0, so one "
            "superbatch would learn nothing. Raise --superbatches or --lr-final."
        )
    optimizer, loss_fn = recipe.optimizer(lr, clamp=clamp), recipe.loss_fn(wdl)
    rate = recipe.schedule(
        lr_schedule.value, start=lr, gamma=lr_gamma, step=lr_step, final=lr_final, superbatches=superbatches
    )
    positions, held_out = chess.load(data), chess.load(validation) if validation else None
    # Found only after a superbatch, an invalid record here would cost it: the checkpoint comes after the evaluation.
    for _ in chess.batches(held_out, _BATCH) if held_out else ():
        pass
    stream = chess.stream(positions, batch_size, seed=job.seed)
    header = f"data: {len(positions):,} positions in {data[0] if len(data) == 1 else f'{len(data)} files'}"
    falls_in_steps = lr_schedule is _Schedule.step
    description = Description("nnue", {"hidden": hidden, "buckets": buckets})
    model = job.start(
        recipe.NNUE(hidden, buckets=buckets),
        header=header + (f", and {len(held_out):,} for validation" if held_out else ""),
        settings={
            "data": list(map(str, data)),
            "hidden": hidden,
            "buckets": buckets,
            "wdl": wdl,
            "batch_size": batch_size,
            "batches_per_superbatch": batches_per_superbatch,
            "lr": lr,
            "lr_schedule": lr_schedule.value,
            **({"lr_gamma": lr_gamma, "lr_step": lr_step} if falls_in_steps else {"lr_final": lr_final}),
            "clamp": clamp,
        },
        length=("superbatches", superbatches),
        rate_follows_length=not falls_in_steps,
        data=[[len(positions), stream.state_dict()["fingerprint"]]],
        params={"validation": list(map(str, validation or ()))},
        description=description,
    )
    trainer = job.trainer(loss_fn, progress=ws.train.Progress(unit="positions", line=_superbatch_line))
    state, history = trainer.fit(
        ws.TrainState.create(model, optimizer, seed=job.seed),
        stream,
        superbatches=superbatches,
        batches_per_superbatch=batches_per_superbatch,
        learning_rate=rate,
        validation=chess.batches(held_out, batch_size) if held_out else None,
    )
    last = history[-1]
    checked = f" and validation loss {last['val/loss']:.6f}" if "val/loss" in last else ""
    try:
        job.finish(state.model, f"Training loss {last['train/loss']:.6f}{checked} after superbatch {superbatches}.")
    finally:
        if export is not None and job.leads:
            _export(export, state.model, description.metadata())
            job.print(f"exported the quantised network to {export}")


app.registered_commands[-1].cls = _Command


def example(name: str, device: str) -> tuple[Any, tuple[Any, ...]]:
    import numpy as np

    import wholestep as ws
    from wholestep.recipes import nnue as recipe

    state = ws.TrainState.create(recipe.NNUE(), recipe.optimizer())
    return ws.Trainer(recipe.loss_fn(), device=device).step, (state, np.array([_KINGS_ALONE] * _BATCH, np.uint32))


def _export(path: Path, model: "NNUE", metadata: dict[str, str]) -> None:
    """If the export fails, the weights go beside it: the command may have been told to keep them nowhere else."""
    import wholestep as ws
    from wholestep.recipes import nnue as recipe

    try:
        recipe.export(path, model)
    except Error as error:
        names = (f"{path}{f'.{number}' * (number > 1)}.safetensors" for number in itertools.count(1))
        spare = next(name for name in names if not os.path.lexists(name))
        try:
            ws.save(spare, model, metadata=metadata)
        except Error:
            raise error from None
        raise type(error)(f"{error}\nThe trained weights are in {spare}, which --load takes.") from error


def _superbatch_line(loop: "Loop") -> str:
    from wholestep.train._console import duration

    parts = [f"superbatch {loop.epoch}/{loop.epochs}", f"loss: {loop.results['train/loss']:.6f}"]
    if "val/loss" in loop.results:
        parts.append(f"val loss: {loop.results['val/loss']:.6f}")
    # The first step includes the compile, so neither is known until there has been a second.
    speed, left = loop.examples_per_second, loop.seconds_left
    parts.append(f"{'?' if speed is None else f'{speed:,.0f}'} positions/s")
    return "  ".join([*parts, f"{'?' if left is None else duration(left)} left"])
