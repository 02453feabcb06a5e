"""The command under Wine, beside the same command on this system. `make test-windows` runs these."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import wholestep as ws
from tests.cli.train.commands import epochs_in, write_digits

pytestmark = pytest.mark.skipif("WHOLESTEP_TEST_WINE" not in os.environ, reason="make test-windows runs it")


@pytest.fixture
def train(tmp_path):
    """Runs `wholestep train cnn` on a system, in one folder that both share. Paths are relative, so both read them."""
    write_digits(tmp_path / "digits.npz", train=256, test=64, stride=1)
    wine = Path(os.environ["WHOLESTEP_TEST_WINE"]).absolute()

    def run(system, *options, threads=2):
        python = wine if system == "windows" else sys.executable
        command = [python, "-m", "wholestep", "train", "cnn", "--data", "digits.npz", "--batch-size", "32", *options]
        settings = {"WHOLESTEP_THREADS": str(threads), "WHOLESTEP_HOME": "home", "WHOLESTEP_CACHE": "cache"}
        done = subprocess.run(
            command, cwd=tmp_path, env=os.environ | settings, input="", capture_output=True, encoding="utf-8"
        )
        assert done.returncode == 0 and "warning" not in done.stderr, done.stderr
        return done.stdout

    return run


def test_two_threads_learn_as_on_this_system_and_give_the_bits_of_one(train, tmp_path):
    losses = [loss for _, loss, _ in epochs_in(train("windows", "--epochs", "4", "--save", "two.safetensors"))]
    train("windows", "--epochs", "4", "--save", "one.safetensors", threads=1)
    np.testing.assert_allclose(losses, [loss for _, loss, _ in epochs_in(train("here", "--epochs", "4"))], atol=1e-3)
    assert losses[-1] < losses[0]
    assert (tmp_path / "two.safetensors").read_bytes() == (tmp_path / "one.safetensors").read_bytes()


def test_a_checkpoint_and_its_run_resume_on_the_other_system(train, tmp_path, monkeypatch):
    for epochs, system in enumerate(["here", "windows", "here"], 1):
        output = train(
            system, "--epochs", str(epochs), "--checkpoint-dir", "checkpoints", "--save", "moved.safetensors"
        )
        assert [epoch for epoch, _, _ in epochs_in(output)] == [epochs]
    train("here", "--epochs", "3", "--no-track", "--save", "unbroken.safetensors")
    moved, unbroken = (ws.load(tmp_path / f"{name}.safetensors") for name in ("moved", "unbroken"))
    for name, weight in unbroken.items():  # the systems report other cache sizes, so sums may be grouped otherwise
        np.testing.assert_allclose(moved[name], weight, atol=1e-4)
    monkeypatch.setenv("WHOLESTEP_HOME", str(tmp_path / "home"))
    (run,) = ws.track.runs()
    assert list(run.history("train/loss").steps) == list(range(1, 3 * 256 // 32 + 1))
