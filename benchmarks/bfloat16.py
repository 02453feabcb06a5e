"""bfloat16 products: whether `gpt` reaches the same loss with them, and how they compare with PyTorch's autocast.

Run it with `python -m benchmarks.bfloat16 TEXT`, for a text such as Tiny Shakespeare. It fails if the losses differ.
"""

import argparse
import functools
import sys
import time
from collections.abc import Callable

import torch

import wholestep as ws
from benchmarks import figures, torch_workloads, workloads
from wholestep.recipes import gpt

MOST_DIFFERENCE_IN_NATS = 0.01
TIMED_STEPS = 6


def validation_loss(text: str, steps: int, product_dtype: object) -> float:
    """Train the recipe's model. The validation loss is always computed in float32."""
    ws.random.seed(0)
    model = gpt.GPT(text)
    train, validation = gpt.batches(model.encode(text))
    state = ws.TrainState.create(model, gpt.optimizer(steps=steps))
    state, _ = ws.Trainer(gpt.loss_fn, product_dtype=product_dtype, progress=False).fit(state, train, max_steps=steps)
    return float(ws.Trainer(gpt.loss_fn).evaluate(state, validation)["loss"])


def native(product_dtype: object) -> Callable[[], float]:
    plain, state, batch = workloads.build("gpt")
    step = ws.jit(plain, donate=0, product_dtype=product_dtype)

    def advance() -> float:
        nonlocal state
        state, loss = step(state, *batch)
        return float(loss)

    return advance


def under_autocast(*, jit: bool) -> Callable[[], float]:
    """Autocast has no effect on the optimiser, and a backward pass takes its dtypes from the forward pass."""
    return torch.autocast("cpu", cache_enabled=False)(torch_workloads.prepare("gpt", jit=jit))


CONTENDERS = {
    "wholestep, float32": functools.partial(native, None),
    "wholestep, bfloat16 products": functools.partial(native, ws.bfloat16),
    "PyTorch, float32": functools.partial(torch_workloads.prepare, "gpt"),
    "PyTorch, autocast": functools.partial(under_autocast, jit=False),
    "wholestep.torch.jit, autocast": functools.partial(under_autocast, jit=True),
}


def compare_steps() -> list[float]:
    """Print each contender's fastest step and last loss on the `gpt` workload, and return those losses."""
    losses = []
    for name, prepare in CONTENDERS.items():
        advance, times = prepare(), []
        for _ in range(TIMED_STEPS):
            start, loss = time.perf_counter(), advance()
            times.append(time.perf_counter() - start)
        losses.append(loss)
        figures.record(name, {"Step, ms": min(times) * 1e3, f"Loss at step {TIMED_STEPS}": f"{loss:.4f}"})
        print(f"{name:<32}{min(times) * 1e3:8.1f} ms   loss at step {TIMED_STEPS}: {loss:.4f}", flush=True)
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", help="The text to train on. Without one, only single steps are compared.")
    parser.add_argument("--steps", type=int, default=2000)
    arguments = parser.parse_args()
    groups = [compare_steps()]
    if arguments.text:
        text = gpt.read_text(arguments.text)
        groups.append([validation_loss(text, arguments.steps, dtype) for dtype in (None, ws.bfloat16)])
        for name, loss in zip(CONTENDERS, groups[1], strict=False):
            figures.record(name, {f"Validation loss after {arguments.steps:,} steps": f"{loss:.4f}"})
        print(
            "validation loss after {:,} steps: {:.4f} in float32, {:.4f} in bfloat16".format(
                arguments.steps, *groups[1]
            )
        )
    if not all(max(losses) - min(losses) <= MOST_DIFFERENCE_IN_NATS for losses in groups):
        sys.exit(f"The losses differ by more than {MOST_DIFFERENCE_IN_NATS}.")


if __name__ == "__main__":
    main()
