import sys
from typing import NamedTuple

import pytest

from tests.cli.train.commands import write_digits
from wholestep._cli.app import main


class Result(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture(scope="session")
def digits(tmp_path_factory):
    """64 training and 21 test digits of 10 x 10 pixels."""
    return write_digits(tmp_path_factory.mktemp("digits") / "digits.npz")


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Runs a command line in an empty folder. The line is split into words, and further arguments are not."""
    monkeypatch.chdir(tmp_path)

    def run(line, *more):
        monkeypatch.setattr(sys, "argv", ["wholestep", *line.split(), *map(str, more)])
        with pytest.raises(SystemExit) as exit:
            main()
        return Result(exit.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def train(command, digits):
    """Runs `wholestep train`. Unless the line says otherwise, that is on `digits` and the interpreter."""

    def run(line, *more):
        model, *options = line.split()
        return command("train", model, "--data", digits, "--device", "interpreter", *options, *more)

    return run


@pytest.fixture
def predict(command):
    """Runs `wholestep predict` on the interpreter."""
    return lambda line, *more: command(f"predict --device interpreter {line}", *more)
