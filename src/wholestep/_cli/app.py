"""The entry point. Each command module has a Typer `app`, and imports what is heavy only when a command runs."""

import contextlib
import os
import sys
import warnings
from collections.abc import Iterator
from typing import Annotated

import typer

import wholestep
from wholestep._base import launcher, system
from wholestep._base.errors import Error
from wholestep._base.text import printable_lines
from wholestep._cli import devices, explain, export, predict, runs, train, watch

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for _commands in (train, predict, export, explain, devices, runs, watch):
    app.add_typer(_commands.app)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"wholestep {wholestep.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version and exit.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Train neural networks with one compiled step, and look at the runs."""


@contextlib.contextmanager
def _plain_warnings() -> Iterator[None]:
    """Python's own form names a line of our source, which means nothing to someone who typed a command."""
    usual = warnings.formatwarning
    warnings.filterwarnings("ignore", module=r"PIL\.")  # Pillow's name no file, and a real fault is an error anyway.
    warnings.formatwarning = lambda message, *place, **line: f"warning: {printable_lines(str(message))}\n"
    try:
        yield
    finally:
        warnings.formatwarning = usual


def main() -> None:
    """Run the command line. One of our own errors is printed as its message alone."""
    system.write_utf8()
    try:
        with _plain_warnings():
            app(prog_name="wholestep")
    except Error as error:
        if not launcher.was_reported(str(error)):
            print(f"error: {printable_lines(str(error))}", file=sys.stderr)
        sys.exit(1)
    except BrokenPipeError:
        # The reader has gone, as after `| head`. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
