"""The command in a process of its own, ended from outside."""

import os
import random
import signal
import subprocess
import time

import pytest

import wholestep as ws
from tests.cli.train.commands import COMMAND, epochs_in, write_digits
from wholestep import track


def start(command):
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def read_until(process, wanted):
    assert any(wanted in line for line in process.stdout), f"the command ended without printing {wanted!r}"


def newest_step(folder):
    """It goes by names alone, since under Wine an open file would keep the command from deleting an old checkpoint."""
    return max((int(path.stem.removeprefix("step-")) for path in folder.glob("step-*")), default=0)


def kill_and_restart(folder, data, kills):
    """Asserts that a run that is killed again and again saves the weights of an unbroken one."""
    cnn = [*COMMAND, "cnn", "--data", data, "--device", "cpu", "--batch-size", "16", "--eval-every", "7"]
    broken = [*cnn, "--checkpoint-dir", folder / "ckpt", "--checkpoint-every", "3"]
    checkpoints, chance, reached = ws.Checkpoints(folder / "ckpt"), random.Random(0), []
    for kill in range(kills):
        with start([*broken, "--epochs", "100000"]) as process:
            try:
                read_until(process, "run: ")
                # One kill in four comes during start-up. The rest wait for progress, however slow the machine is.
                while kill % 4 != 3 and newest_step(folder / "ckpt") == max(reached, default=0):
                    assert process.poll() is None, process.stdout.read()
                    time.sleep(0.01)
                time.sleep(chance.uniform(0, 0.1))
            finally:
                process.kill()
            assert "warning" not in process.stdout.read()
        assert process.returncode == (-signal.SIGKILL if os.name == "posix" else 1)
        reached += checkpoints.steps()[-1:]
    killed = track.get_run("latest")
    assert killed.status == "crashed"

    # Training goes on while a checkpoint is written, so the log may be more than an epoch ahead of the last one.
    furthest = max(killed.history("train/loss").steps)
    epochs = ["--epochs", str(furthest // (len(ws.data.load(data)[0][0]) // 16) + 2)]
    resumed = subprocess.check_output([*broken, *epochs, "--save", folder / "resumed"], text=True)
    unbroken = subprocess.check_output([*cnn, *epochs, "--no-track", "--save", folder / "unbroken"], text=True)
    assert f"resuming from step {reached[-1]:,}" in resumed
    assert (folder / "resumed").read_bytes() == (folder / "unbroken").read_bytes()
    assert epochs_in(resumed)[-2:] == epochs_in(unbroken)[-2:]
    (run,) = track.runs()
    assert run.status == "finished"
    assert list(run.history("train/loss").steps) == list(range(1, checkpoints.steps()[-1] + 1))


def test_sigkill_changes_no_bit(tmp_path, digits):
    kill_and_restart(tmp_path, digits, kills=2)


@pytest.mark.slow
def test_sigkill_at_20_random_moments_changes_no_bit(tmp_path):
    kill_and_restart(tmp_path, write_digits(tmp_path / "digits.npz", train=1000, test=100, stride=1), kills=20)


@pytest.mark.posix
def test_a_running_command_is_monitored_keeps_out_other_writers_and_saves_on_sigterm(tmp_path, digits, train):
    options = ["--data", digits, "--device", "interpreter", "--checkpoint-dir", "ckpt", "--checkpoint-every", "1000000"]
    with start([*COMMAND, "linear", *options, "--epochs", "1000000"]) as process:
        try:
            read_until(process, "   2 train loss")
            assert f"being written by process {process.pid}" in train("linear --checkpoint-dir ckpt").err
            assert any("system/cpu_percent" in track.get_run("latest").metrics for _ in process.stdout)
            process.terminate()
            rest = process.stdout.read()
            assert process.wait() == 128 + signal.SIGTERM
        finally:
            process.kill()
    (step,) = ws.Checkpoints(tmp_path / "ckpt").steps()
    assert f"stopped by SIGTERM after step {step:,}" in rest.splitlines()[-1]
    assert [run.status for run in track.runs()] == ["killed"]
