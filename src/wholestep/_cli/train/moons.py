"""`wholestep train moons`."""

import time
from typing import TYPE_CHECKING, Annotated, Any

import typer

from wholestep._base.errors import ArgumentError, NonFiniteError
from wholestep._cli.train.options import command

if TYPE_CHECKING:
    import wholestep as ws
    from wholestep._cli.train.job import TrainingJob
    from wholestep._graph.core import Host

app = typer.Typer()

_POINTS = 400
_STEPS_A_CALL = 10_000  # between which Ctrl-C is heard, and the run is written
_WIDEST_CHART = 100
_LOSS_ROWS, _BOUNDARY_ROWS = 12, 22


@command(app, checkpoints=False, parallel=False)
def moons(
    job: "TrainingJob",
    steps: Annotated[int, typer.Option(min=1, max=10**8, metavar="N", help="Updates in all.")] = 2000,
    batch_size: Annotated[int, typer.Option(min=1, max=_POINTS, metavar="N", help="Points in a step.")] = 10,
    lr: Annotated[
        float, typer.Option("--lr", "--learning-rate", min=0, metavar="RATE", help="The first rate. It falls to 0.")
    ] = 0.1,
) -> None:
    """A tiny network, built in a Session, that separates two half moons."""
    import numpy as np

    from wholestep.recipes import moons as recipe

    if not np.isfinite(lr):
        raise ArgumentError(f"--lr must be a finite number, got {lr}.")
    if job.product_dtype:
        raise ArgumentError("moons trains in a Session, whose products are all float32. Leave out --bfloat16.")
    points, labels = recipe.half_moons(_POINTS, seed=job.seed)
    options = {"steps": steps, "batch_size": batch_size, "seed": job.seed}
    session = recipe.classifier(points, labels, rate=lr, device=job.device, **options)
    weights = job.start(
        _weights(session),
        header=f"data: {_POINTS} points on two half moons",
        settings={"batch_size": batch_size, "lr": lr},
        length=("steps", steps),
    )
    for label, value in weights.items():
        session[label].value = value

    losses = _train(job, session, steps, _POINTS / batch_size)
    accuracy = float(np.mean(np.sign(recipe.scores(session, points)) == labels))
    _draw(session, losses, points, labels)
    job.print(f"accuracy: {accuracy:.2%}")
    if job.run is not None:
        job.run.log({"train/accuracy": accuracy}, step=steps)
    job.finish(_weights(session), f"Accuracy {accuracy:.2%} on the training points after {steps:,} steps.")


def example(name: str, device: str) -> tuple[Any, tuple[Any, ...]]:
    from wholestep.recipes import moons as recipe

    return recipe.classifier(*recipe.half_moons(_POINTS), device=device), ()


def _weights(session: "ws.Session") -> dict[str, "ws.Array"]:
    return {str(parameter.label): parameter.value for parameter in session.parameters}


def _train(job: "TrainingJob", session: "ws.Session", steps: int, steps_an_epoch: float) -> "Host":
    import numpy as np

    losses = np.empty(steps, np.float32)
    for start in range(0, steps, _STEPS_A_CALL):
        stop = min(start + _STEPS_A_CALL, steps)
        session.refresh(steps=stop - start, run=False)
        began = time.perf_counter()
        losses[start:stop] = session.refresh(steps=stop - start)
        step_ms = 1e3 * (time.perf_counter() - began) / (stop - start)
        if (bad := ~np.isfinite(losses[start:stop])).any():
            step = start + int(bad.argmax())
            raise NonFiniteError(f"The loss became {losses[step]} at step {step + 1:,}. Lower --lr.")
        if job.run is not None:
            for step in range(start + 1, stop + 1):
                recent = float(losses[max(0, step - round(steps_an_epoch)) : step].mean())
                logged = {
                    "train/loss": float(losses[step - 1]),
                    "train/loss_avg": recent,
                    "epoch": step / steps_an_epoch,
                }
                job.run.log(logged, step=step)
            job.run.log({"perf/step_ms": step_ms}, step=stop)
    return losses


def _draw(session: "ws.Session", losses: "Host", points: "Host", labels: "Host") -> None:
    import numpy as np
    from rich.console import Console

    from wholestep._cli.charts import Curve, line_chart, scatter_chart, smooth
    from wholestep.recipes import moons as recipe

    console = Console(highlight=False)
    width = min(console.width, _WIDEST_CHART)
    console.print("\nloss, smoothed", style="bold")
    curve = Curve(*smooth(np.arange(1, len(losses) + 1), losses.astype(np.float64), 0.9))
    console.print(line_chart([curve], width=width, height=_LOSS_ROWS, log=True))

    # The side that is called 1 is shaded, which shows the boundary in a terminal without colours too.
    low, high = points.min(axis=0) - 0.1, points.max(axis=0) + 0.1
    sides = np.linspace(low[0], high[0], 2 * width), np.linspace(low[1], high[1], 2 * _BOUNDARY_ROWS)
    grid = np.stack(np.meshgrid(*sides), axis=-1).reshape(-1, 2).astype(np.float32)
    layers = [
        (grid[recipe.scores(session, grid) > 0], "dark_cyan", True),
        (points[labels == 1], "cyan", False),
        (points[labels == -1], "dark_orange", False),
    ]
    clouds = [Curve(xy[:, 0], xy[:, 1], color, coarse) for xy, color, coarse in layers]
    console.print("\ndecision boundary: the side given to the upper moon is shaded", style="bold")
    console.print(scatter_chart(clouds, width=width, height=_BOUNDARY_ROWS))
