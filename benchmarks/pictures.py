"""What a folder of pictures costs: `wholestep train` once its pictures are cached, against the bare compiled step.

Run it with `python -m benchmarks.pictures` on an idle machine. It fails if the command is below 85% of the bare step's
speed. The bare step trains on one fixed batch of floats, with no loading, cropping, normalising, accuracy or tracking.
"""

import argparse
import contextlib
import io
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

import wholestep as ws
from benchmarks import figures
from wholestep import optim, track
from wholestep._cli.app import app
from wholestep.recipes import images, resnet

TARGET = 0.85
BATCH = 32
CLASSES = 4
UNTIMED_EPOCHS = 2  # These decode, and compile the step and the evaluation.
# The side of the pictures, the steps in an epoch, and the epochs.
MODELS = {"mlp": (32, 100, 12), "cnn": (32, 100, 7), "resnet": (64, 16, 4)}


def write_photos(folder: Path, steps: int) -> None:
    rng = np.random.default_rng(0)
    for split, count in (("train", steps * BATCH), ("val", CLASSES)):
        for number in range(count):
            (place := folder / split / f"class {number % CLASSES}").mkdir(parents=True, exist_ok=True)
            Image.fromarray(rng.integers(0, 256, (48, 64, 3), np.uint8)).save(place / f"{number}.jpg")


def command_seconds(name: str, folder: Path, side: int, steps: int, epochs: int) -> float:
    """An epoch's time for each step, from the clock times at which the run logged the last loss of each epoch."""
    with contextlib.redirect_stdout(io.StringIO()):
        options = f"--size {side} --epochs {epochs} --flip --device cpu"
        app(["train", name, "--data", str(folder), *options.split()], standalone_mode=False)
    ends = track.get_run("latest").history("train/loss").times.reshape(epochs, steps)[UNTIMED_EPOCHS - 1 :, -1]
    return float(np.mean(np.diff(ends))) / steps


def bare_seconds(name: str, side: int, steps: int, epochs: int) -> float:
    small = {"cnn": images.CNN, "mlp": images.MLP}
    model = small[name]((3, side, side), CLASSES) if name in small else resnet.ResNet(classes=CLASSES)
    state, step = ws.TrainState.create(model, optim.adamw(1e-4)), ws.Trainer(images.loss_fn, device="cpu").step
    x, y = ws.random.normal(ws.random.key(0), (BATCH, 3, side, side)), ws.arange(BATCH) % CLASSES
    times = []
    for _ in range(epochs * steps):
        state, loss = step(state, x, y)
        loss.item()
        times.append(time.perf_counter())
    return float(np.mean(np.diff(times[UNTIMED_EPOCHS * steps :])))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=3, help="turns for each side")
    options, met = parser.parse_args(), True
    with tempfile.TemporaryDirectory() as home:
        os.environ["WHOLESTEP_HOME"] = home
        for name in options.models:
            folder, (side, steps, epochs) = Path(home, name), MODELS[name]
            write_photos(folder, steps)
            turns = [
                (bare_seconds(name, side, steps, epochs), command_seconds(name, folder, side, steps, epochs))
                for _ in range(options.rounds)
            ]
            bare, command = map(statistics.median, zip(*turns, strict=True))
            met &= (is_met := bare / command >= TARGET)
            times = {"Bare step, ms": 1e3 * bare, "Command, ms": 1e3 * command}
            figures.record(f"`{name}` at {side} x {side}", times | {"Share of its speed": f"{bare / command:.0%}"})
            print(
                f"{name} at {side} x {side}: bare step {1e3 * bare:.2f} ms, command {1e3 * command:.2f} ms, "
                f"{bare / command:.0%} of its speed; target {TARGET:.0%}: {'met' if is_met else 'MISSED'}"
            )
    sys.exit(not met)


if __name__ == "__main__":
    main()
