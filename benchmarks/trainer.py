"""What the trainer costs: on `cnn` against a bare loop, on `tiny` beside JAX's lax.scan, and in memory.

Run it with `python -m benchmarks.trainer` on an idle machine. It works in a temporary folder, and fails if a target is
missed. Compiling is never timed.
"""

import argparse
import concurrent.futures
import contextlib
import io
import itertools
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import psutil

import wholestep as ws
from benchmarks import catalog, figures, workloads
from wholestep import data, metrics, nn, track
from wholestep.train import Callback, Loop

WARM_UP = 40  # steps; more than the loader's queue holds, so that none is timed on a batch that was read beforehand
CALL = 1000  # steps


class Stopwatch(Callback):
    """Takes a reading, by default of the clock, every so many steps."""

    def __init__(self, every: int, read: Callable[[], float] = time.perf_counter) -> None:
        self.every, self.read = every, read
        self.readings: list[float] = []
        self.loss = 0.0

    def on_batch_end(self, loop: Loop) -> None:
        self.readings.append(self.read())
        self.loss = loop.loss

    @property
    def seconds_per_step(self) -> float:
        return (self.readings[-1] - self.readings[0]) / (self.every * (len(self.readings) - 1))


def loss_fn(model: nn.Module, x: ws.Array, y: ws.Array) -> tuple[ws.Array, ws.Array]:
    logits = model(x)
    return nn.cross_entropy(logits, y), logits


def dataset(name: str, batches: int) -> catalog.Batch:
    """That many copies of the workload's batch."""
    return tuple(np.concatenate([part] * batches) for part in catalog.MAIN[name].batch())


def shuffled(name: str, arrays: catalog.Batch) -> data.Batches:
    return data.batches(arrays, catalog.MAIN[name].batch_size, shuffle=True, drop_last=True)


def fit(state: ws.TrainState, batches: data.Batches, steps: int, watch: Stopwatch, **options: Any) -> Stopwatch:
    with contextlib.redirect_stdout(io.StringIO()):
        ws.Trainer(loss_fn, callbacks=[watch], **options).fit(state, batches, max_steps=steps)
    return watch


def cnn(rounds: int, steps: int) -> bool:
    """The trainer is as `wholestep train cnn` has it: shuffling 60,000 images, counting accuracy and printing."""
    step, first, batch = workloads.build("cnn")
    arrays, steps = dataset("cnn", 468), max(1, steps // WARM_UP) * WARM_UP
    counting = first.replace(metrics={"accuracy": metrics.Accuracy()})

    def bare(batches: Iterator[Any]) -> float:
        state = ws.TrainState.create(first.model, first.optimizer)
        for number, (x, y) in enumerate(itertools.islice(batches, WARM_UP + steps)):
            if number == WARM_UP:
                start = time.perf_counter()
            state, loss = step(state, x, y)
            loss.item()
        return (time.perf_counter() - start) / steps

    def trainer(run: track.Run | None = None) -> float:
        return fit(counting, shuffled("cnn", arrays), WARM_UP + steps, Stopwatch(WARM_UP), run=run).seconds_per_step

    def tracked() -> float:
        with track.start("benchmark") as run:
            return trainer(run)

    loops = {
        "bare loop, one fixed batch": lambda: bare(itertools.repeat(batch)),
        "bare loop, shuffling": lambda: bare(itertools.chain.from_iterable(itertools.repeat(shuffled("cnn", arrays)))),
        "trainer, shuffling": trainer,
        "trainer, shuffling and tracked": tracked,
    }
    times: dict[str, list[float]] = {name: [] for name in loops}
    for number in range(rounds):
        for name in list(loops)[:: -1 if number % 2 else 1]:  # a drift in the machine's speed favours neither end
            times[name].append(loops[name]())
    for name, seconds in times.items():
        print(f"cnn, {name:40}{1e3 * statistics.median(seconds):9.3f} ms a step")
        figures.record(f"`cnn`: {name}", {"Step, µs": 1e6 * statistics.median(seconds)})

    def cost(name: str, slower: list[float], faster: list[float], target: float) -> bool:
        low, middle, high = np.percentile(np.divide(slower, faster) - 1, [25, 50, 75])
        return verdict(
            f"cnn, {name:40}{middle:+9.1%} (quartiles {low:+.1%}, {high:+.1%})", middle < target, f"{target:.0%}"
        )

    fixed, shuffling, plain, logged = times.values()
    return all(
        [
            cost("trainer over the shuffling loop", plain, shuffling, 0.05),
            cost("trainer over the fixed batch", plain, fixed, 0.05),
            cost("tracking", logged, plain, 0.02),
        ]
    )


def tiny_in_wholestep(steps: int, steps_per_call: int) -> tuple[float, float]:
    """Seconds for a step, and the last loss."""
    _, state, _ = workloads.build("tiny")
    batches = shuffled("tiny", dataset("tiny", 10 * CALL))
    watch = fit(state, batches, steps, Stopwatch(2 * CALL), steps_per_call=steps_per_call)
    return watch.seconds_per_step, watch.loss


def tiny_in_jax(steps: int) -> tuple[float, float]:
    """The same, from the same weights and rows. Each call gathers its shuffled rows, and reads back every loss."""
    import jax

    from benchmarks import jax_workloads

    workload = catalog.MAIN["tiny"]
    params, apply = jax_workloads.mlp(workload)

    def step(params: Any, batch: catalog.Batch) -> tuple[Any, Any]:
        loss, grads = jax.value_and_grad(lambda p: jax_workloads._cross_entropy(apply(p, batch[0]), batch[1]))(params)
        return jax.tree.map(lambda p, g: p - workload.rate * g, params, grads), loss

    call = jax.jit(lambda params, batches: jax.lax.scan(step, params, batches), donate_argnums=0)
    source = data.batches(dataset("tiny", 10 * CALL), CALL * workload.batch_size, shuffle=True)
    for number, rows in enumerate(
        itertools.islice(itertools.chain.from_iterable(itertools.repeat(source)), steps // CALL)
    ):
        if number == 2:
            start = time.perf_counter()
        params, losses = call(params, tuple(part.reshape(CALL, -1, *part.shape[1:]) for part in rows))
        losses = np.asarray(losses)
    return (time.perf_counter() - start) / (steps - 2 * CALL), float(losses[-1])


def tiny(rounds: int, steps: int) -> bool:
    steps = max(2, steps // (2 * CALL)) * 2 * CALL
    with own_process() as ours, own_process() as theirs:
        calls = {
            "trainer, one step a call": lambda: ours.submit(tiny_in_wholestep, steps, 1),
            f"trainer, steps_per_call={CALL}": lambda: ours.submit(tiny_in_wholestep, steps, CALL),
            f"JAX, lax.scan over {CALL} steps": lambda: theirs.submit(tiny_in_jax, steps),
        }
        results = np.array([[call().result() for call in calls.values()] for _ in range(rounds)])
    seconds, losses = np.median(results, axis=0).T
    for name, each, loss in zip(calls, seconds, losses, strict=True):
        print(f"tiny, {name:39}{1e6 * each:9.2f} µs a step, {seconds[-1] / each:.2f} times JAX; last loss {loss:.4f}")
        figures.record(f"`tiny`: {name}", {"Step, µs": 1e6 * each})
    return True


def memory_while_training(steps: int, folder: str) -> list[float]:
    _, state, _ = workloads.build("tiny")
    watch, process = Stopwatch(steps // 10, lambda: process.memory_info().rss / 2**20), psutil.Process()
    with track.start("benchmark") as run:
        options = {"run": run, "checkpoints": ws.Checkpoints(folder, keep_last=2)}
        return fit(state, shuffled("tiny", dataset("tiny", 10 * CALL)), steps, watch, **options).readings


def memory(steps: int) -> bool:
    """One step a call, tracked and checkpointed. One number kept for each of a million steps would take 7 MB."""
    with own_process() as process, tempfile.TemporaryDirectory() as folder:
        sizes = process.submit(memory_while_training, steps, folder).result()
    print(f"memory after each tenth of {steps:,} steps, MB: {' '.join(f'{size:.1f}' for size in sizes)}")
    growth = sizes[-1] - sizes[0]
    for done, size in ((steps // 10, sizes[0]), (steps, sizes[-1])):
        figures.record(f"`tiny`: after {done:,} tracked and checkpointed steps", {"Resident memory, MiB": size})
    return verdict(f"{'memory, growth after the first tenth':45}{growth:+9.1f} MB", growth < 4, "4 MB")


def own_process() -> concurrent.futures.Executor:
    return concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def verdict(figure: str, met: bool, target: str) -> bool:
    print(f"{figure}  target under {target}: {'met' if met else 'MISSED'}", flush=True)
    return met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "-s", "--sections", nargs="+", choices=["cnn", "tiny", "memory"], default=["cnn", "tiny", "memory"]
    )
    parser.add_argument("--rounds", type=int, default=8, help="turns for each loop of cnn; tiny has 3 at most")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies every number of steps")
    options = parser.parse_args()
    sections = {
        "cnn": lambda: cnn(options.rounds, round(200 * options.scale)),
        "tiny": lambda: tiny(min(3, options.rounds), round(40_000 * options.scale)),
        "memory": lambda: memory(round(1_000_000 * options.scale)),
    }
    with tempfile.TemporaryDirectory() as home:
        os.environ["WHOLESTEP_HOME"] = home
        met = [sections[name]() for name in options.sections]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
