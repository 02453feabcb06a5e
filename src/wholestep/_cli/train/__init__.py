"""`wholestep train`: a subcommand for each ready model.

A model's module has a Typer `app` of commands made by `options.command`, and an `example(name, device)`.
"""

from typing import Any

import typer

from wholestep._base import launcher
from wholestep._cli.train import gpt, images, moons, nnue

_MODULES = {"cnn": images, "mlp": images, "linear": images, "resnet": images, "gpt": gpt, "nnue": nnue, "moons": moons}
MODELS = tuple(_MODULES)

_models = typer.Typer(
    no_args_is_help=True, options_metavar="", subcommand_metavar="MODEL [OPTIONS]", help="Train a ready model."
)
for _module in dict.fromkeys(_MODULES.values()):
    _models.add_typer(_module.app)


@_models.callback()
def _join_the_other_ranks() -> None:
    # Ranks that have joined print a mistake in the options once between them.
    if launcher.size() != 1:
        from wholestep.train._ranks import world

        world()


app = typer.Typer()
app.add_typer(_models, name="train")


def example(model: str, device: str) -> tuple[Any, tuple[Any, ...]]:
    """The compiled training step of one of MODELS at its default sizes, and arguments for one call of it."""
    found: tuple[Any, tuple[Any, ...]] = _MODULES[model].example(model, device)
    return found
