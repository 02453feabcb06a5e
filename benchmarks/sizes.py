"""Each round size against its neighbours: products, convolutions, reductions, norms and whole training steps.

Run it with `python -m benchmarks.sizes [WORD ...]`, where the words pick sweeps by name. It fails if a neighbour costs
over 20% more for each element than its round size does.
"""

import argparse
import dataclasses
import functools
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

import wholestep as ws
from benchmarks import catalog, figures, workloads
from wholestep import nn

MOST_TIMES_ROUND = 1.2
Run = Callable[[], Any]


class Sweep(NamedTuple):
    """`prepare` takes a size. Its run does work in proportion to `work(size)`, which by default is the size."""

    round_size: int
    neighbours: Sequence[int]
    prepare: Callable[[int], Run]
    work: Callable[[int], float] = float


def called(function: Callable[..., Any], shapes: Callable[[int], Sequence[Sequence[int]]]) -> Callable[[int], Run]:
    def prepare(size: int) -> Run:
        random = np.random.default_rng(0)
        arrays = [ws.asarray(random.standard_normal(shape, np.float32)) for shape in shapes(size)]
        return functools.partial(ws.jit(function), *arrays)

    return prepare


def with_gradients(function: Callable[..., ws.Array]) -> Callable[..., Any]:
    return lambda *arrays: ws.value_and_grad(lambda arrays: ws.square(function(*arrays)).sum())(arrays)


def steps(round_size: int, neighbours: Sequence[int], sizes: Callable[[int], catalog.Workload]) -> Sweep:
    """Training steps, whose work is their arithmetic."""

    def prepare(size: int) -> Run:
        name = repr(sizes(size))
        catalog.WORKLOADS[name] = sizes(size)
        return workloads.prepare(name)

    return Sweep(round_size, neighbours, prepare, lambda size: sizes(size).flops)


def varied(name: str, field: str, *neighbours: int) -> Sweep:
    workload = catalog.WORKLOADS[name]
    return steps(getattr(workload, field), neighbours, lambda size: dataclasses.replace(workload, **{field: size}))


_CONV = with_gradients(lambda x, w: nn.conv2d(x, w, padding=1))
_LAYER_NORM = with_gradients(lambda x, w: nn.layer_norm(x, len(w), w))
_SOFTMAX = with_gradients(lambda x: nn.softmax(x, -1))
_BATCH_NORM = with_gradients(lambda x: (x - x.mean(axis=0)) / ws.sqrt(x.var(axis=0) + 1e-5) + x)
_NEAR_512 = (500, 509, 511, 513)

SWEEPS = {
    "product, rows": Sweep(512, _NEAR_512, called(ws.matmul, lambda n: [(n, 512), (512, 512)])),
    "product, terms": Sweep(512, _NEAR_512, called(ws.matmul, lambda n: [(512, n), (n, 512)])),
    "product, columns": Sweep(512, _NEAR_512, called(ws.matmul, lambda n: [(512, 512), (512, n)])),
    "product of few rows, terms": Sweep(1024, (1021, 1025), called(nn.linear, lambda n: [(4, n), (1024, n)])),
    "product, long sum": Sweep(65_536, (65_521, 65_537), called(lambda x: x.T @ x, lambda n: [(n, 64)])),
    "convolution, batch": Sweep(32, (31, 33), called(_CONV, lambda n: [(n, 32, 16, 16), (32, 32, 3, 3)])),
    "convolution, pixels": Sweep(
        32, (31, 33), called(_CONV, lambda n: [(8, 32, n, n), (32, 32, 3, 3)]), lambda n: n * n
    ),
    "convolution, inputs": Sweep(64, (61, 63, 65), called(_CONV, lambda n: [(8, n, 16, 16), (64, n, 3, 3)])),
    "convolution, outputs": Sweep(64, (61, 63, 65), called(_CONV, lambda n: [(8, 64, 16, 16), (n, 64, 3, 3)])),
    "sum of all": Sweep(2**20, (2**20 - 3, 2**20 + 7), called(ws.sum, lambda n: [(n,)])),
    "sum of rows": Sweep(512, _NEAR_512, called(lambda x: x.sum(axis=1), lambda n: [(2048, n)])),
    "sum of columns, width": Sweep(512, _NEAR_512, called(lambda x: x.sum(axis=0), lambda n: [(2048, n)])),
    "sum of columns, rows": Sweep(8192, (8191, 8209), called(lambda x: x.sum(axis=0), lambda n: [(n, 128)])),
    "layer norm, width": Sweep(256, (250, 255, 257), called(_LAYER_NORM, lambda n: [(2048, n), (n,)])),
    "layer norm, rows": Sweep(4096, (4093, 4097), called(_LAYER_NORM, lambda n: [(n, 256), (256,)])),
    "softmax, width": Sweep(256, (250, 255, 257), called(_SOFTMAX, lambda n: [(2048, n)])),
    "batch norm, channels": Sweep(128, (125, 127, 129), called(_BATCH_NORM, lambda n: [(4096, n)])),
    "linear-full, rows": varied("linear-full", "batch_size", 59_999, 60_001),
    "mlp-full, rows": varied("mlp-full", "batch_size", 59_999, 60_001),
    "mlp, batch": varied("mlp", "batch_size", 127, 129),
    "cnn, batch": varied("cnn", "batch_size", 127, 129),
    "nnue, width": varied("nnue", "hidden", 250, 257),
    "nnue, batch": varied("nnue", "batch_size", 16_381, 16_385),
    "gpt, context": varied("gpt", "context", 61, 65),
    "gpt, width": varied("gpt", "width", 124, 132),
    "lstm, width": varied("lstm", "hidden", 250, 257),
}


def fastest(runs: Sequence[Run], seconds: float, clock: Callable[[], float] = time.perf_counter) -> list[float]:
    """The seconds of each run's quickest call. The runs take turns, and each is given about `seconds` in all."""
    best, rounds = [float("inf")] * len(runs), 4
    for _ in range(rounds):
        for number, run in enumerate(runs):
            end = clock() + seconds / rounds
            while (start := clock()) < end:
                run()
                best[number] = min(best[number], clock() - start)
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--seconds", type=float, default=1.0, help="the time for each size")
    parser.add_argument("--cpu-time", action="store_true", help="count CPU time, which suits a busy machine")
    options = parser.parse_args()
    missed = False
    print(f"{'':28}{'round size':>10}{'ms':>9}   each neighbour's cost for an element, as a multiple of that size's")
    for name, sweep in SWEEPS.items():
        if options.words and not any(word in name for word in options.words):
            continue
        sizes = [sweep.round_size, *sweep.neighbours]
        clock = time.process_time if options.cpu_time else time.perf_counter
        times = fastest([sweep.prepare(size) for size in sizes], options.seconds, clock)
        first, *others = (seconds / sweep.work(size) for seconds, size in zip(times, sizes, strict=True))
        ratios = "  ".join(f"{size:,}: {cost / first:.2f}" for size, cost in zip(sizes[1:], others, strict=True))
        verdict = "met" if max(others) <= MOST_TIMES_ROUND * first else "MISSED"
        print(f"{name:28}{sweep.round_size:10,}{times[0] * 1e3:9.3f}   {ratios}  {verdict}", flush=True)
        missed |= verdict != "met"
        cells = {"Round size": sweep.round_size, "Time, ms": times[0] * 1e3}
        figures.record(name, cells | {"Neighbours and their relative cost": ratios.replace("  ", "; ")})
    sys.exit(missed)


if __name__ == "__main__":
    main()
