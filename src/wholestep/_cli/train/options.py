"""The options that every model's command has."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

_option = functools.partial(typer.Option, rich_help_panel="Options of every model")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    device: Annotated[str, _option(metavar="NAME", help="auto, cpu, cuda, cuda:N, metal, vulkan or interpreter.")] = (
        "auto"
    )
    bfloat16: Annotated[
        bool, _option("--bfloat16", help="Round the operands of products to bfloat16. Weights and sums stay float32.")
    ] = False
    seed: Annotated[int, _option(min=0, max=2**63 - 1, metavar="N", help="For the weights and the data's order.")] = 42
    save: Annotated[Path | None, _option(metavar="FILE", help="Write the final weights as safetensors.")] = None
    load: Annotated[
        str | None, _option(metavar="FILE", help="Start from a weight file, or from an artifact such as cnn:latest.")
    ] = None
    checkpoint_dir: Annotated[Path | None, _option(metavar="DIR", help="Save here, and resume from here.")] = None
    checkpoint_every: Annotated[
        int | None, _option(min=1, metavar="STEPS", help="How often to save, in place of the model's own interval.")
    ] = None
    track: Annotated[bool, _option(help="Record the run, for `wholestep runs` and `wholestep watch`.")] = True
    name: Annotated[str | None, _option(metavar="TEXT", help="The run's name.")] = None
    tag: Annotated[list[str] | None, _option(metavar="TEXT", help="A tag for the run. Repeatable.")] = None


def command(
    app: typer.Typer, *, checkpoints: bool = True, parallel: bool = True
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Add `function(job, own options...)` to `app` as a command that also has the shared options.

    A model with no `checkpoints` lacks those two options, and one that is not `parallel` refuses to run as MPI ranks.
    """

    def register(function: Callable[..., None]) -> Callable[..., None]:
        _, *own = inspect.signature(function).parameters.values()
        shared = inspect.signature(Options).parameters.values()
        offered = [option for option in shared if checkpoints or not option.name.startswith("checkpoint")]

        def run(**given: Any) -> None:
            from wholestep._cli.train.job import running

            options = Options(**{option.name: given.pop(option.name) for option in offered})
            with running(function.__name__, options, parallel=parallel) as job:
                function(job, **given)

        run.__signature__ = inspect.Signature([*own, *offered])  # type: ignore[attr-defined]
        run.__annotations__ = {option.name: option.annotation for option in (*own, *offered)}
        app.command(function.__name__, help=function.__doc__, rich_help_panel="Models")(run)
        return function

    return register
