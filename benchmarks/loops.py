"""Loops that change a little of a large carry on each iteration, in wholestep and in JAX.

Run it with `python -m benchmarks.loops`. It fails if the results differ, or if a loop takes more than twice JAX's time.
Each call makes one copy of the buffer in both libraries, because the buffer is not donated.
"""

import argparse
import functools
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

import wholestep as ws
from benchmarks import figures

ITERATIONS = 500
MOST_TIMES_JAX = 2.0


class Library(NamedTuple):
    transforms: Any
    control: Any
    arrays: Any


LIBRARIES = (Library(ws, ws, ws), Library(jax, jax.lax, jax.numpy))


def looped(lib: Library, update: Callable[[Any, Any], Any], buffer: Any, count: int = ITERATIONS) -> Any:
    return lib.control.scan(lambda b, i: (update(b, i), None), buffer, lib.arrays.arange(count))[0]


def row_from_the_one_before(lib: Library, buffer: Any) -> Any:
    return looped(lib, lambda b, i: b.at[i].set(b[i - 1] + 1), buffer)


def row_under_vmap(lib: Library, buffers: Any) -> Any:
    return lib.transforms.vmap(lambda buffer: looped(lib, lambda b, i: b.at[i].set(i * 0.5), buffer))(buffers)


def row_in_cond(lib: Library, buffer: Any) -> Any:
    return looped(lib, lambda b, i: lib.control.cond(i % 2 == 0, lambda b: b.at[i].set(1.0), lambda b: b, b), buffer)


def row_in_nested_scan(lib: Library, buffer: Any) -> Any:
    return looped(lib, lambda b, i: looped(lib, lambda b, j: b.at[2 * i + j].set(i * 0.5), b, 2), buffer)


def column(lib: Library, buffer: Any) -> Any:
    return looped(lib, lambda b, i: b.at[:, i].set(i * 0.5), buffer)


def fixed_row(lib: Library, buffer: Any) -> Any:
    return looped(lib, lambda b, i: b.at[3].set(i * 0.5), buffer)


def gradient_of_a_read(lib: Library, buffer: Any) -> Any:
    return lib.transforms.grad(lambda b: looped(lib, lambda total, i: total + (b[i] ** 2).sum(), 0.0))(buffer)


def gradient_of_a_write(lib: Library, buffer: Any) -> Any:
    return lib.transforms.grad(lambda b: looped(lib, lambda b, i: b.at[i].set(b[i - 1] * b[i]), b)[:9].sum())(buffer)


def row_in_while_loop(lib: Library, buffer: Any) -> Any:
    def step(state: tuple[Any, Any]) -> tuple[Any, Any]:
        i, b = state
        return i + 1, b.at[i].add(b[i - 1] * 0.5)

    return lib.control.while_loop(lambda state: state[0] < ITERATIONS, step, (0, buffer))[1]


def key_value_cache(lib: Library, cache: Any) -> Any:
    def step(cache: Any, i: Any) -> Any:
        for layer in range(len(cache)):
            cache = cache.at[layer, :, i].set(cache[layer - 1, :, i - 1] * 0.5 + 1)
        return cache

    return looped(lib, step, cache)


CASES = {
    "b.at[i].set(b[i - 1] + 1)": (row_from_the_one_before, (200_000, 8)),
    "b.at[i].set(v) under vmap": (row_under_vmap, (4, 50_000, 8)),
    "b.at[i].set(v) inside cond": (row_in_cond, (50_000, 8)),
    "b.at[i].set(v) in a nested scan": (row_in_nested_scan, (50_000, 8)),
    "b.at[:, i].set(v)": (column, (8, 50_000)),
    "b.at[3].set(v)": (fixed_row, (50_000, 8)),
    "the gradient of b[i]": (gradient_of_a_read, (50_000, 8)),
    "the gradient of b.at[i].set": (gradient_of_a_write, (50_000, 8)),
    "b.at[i].add in while_loop": (row_in_while_loop, (50_000, 8)),
    "cache.at[layer, :, i].set(v)": (key_value_cache, (4, 4, 1024, 32)),
}


def fastest(function: Callable[[Any], Any], buffer: Any, clock: Callable[[], float], repeats: int) -> float:
    """Seconds for the quickest call. Reading the result as a NumPy array waits for it, and copies nothing."""
    times = []
    for _ in range(repeats):
        start = clock()
        np.asarray(function(buffer))
        times.append(clock() - start)
    return min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=30)
    parser.add_argument("--cpu-time", action="store_true", help="count CPU time, which suits a busy machine")
    options = parser.parse_args()
    clock = time.process_time if options.cpu_time else time.perf_counter
    print(f"{f'ms for {ITERATIONS} iterations':34}{'buffer':>18}{'wholestep':>11}{'JAX':>8}{'ratio':>7}")
    missed = False
    for name, (case, shape) in CASES.items():
        start = np.random.default_rng(0).uniform(0.5, 1, shape).astype(np.float32)
        runs = [(lib.transforms.jit(functools.partial(case, lib)), lib.arrays.asarray(start)) for lib in LIBRARIES]
        ours, theirs = (np.asarray(function(buffer)) for function, buffer in runs)
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-6, err_msg=name)
        own_time, jax_time = (fastest(function, buffer, clock, options.repeats) for function, buffer in runs)
        ratio, size = own_time / jax_time, " x ".join(map(str, shape))
        verdict = "met" if ratio <= MOST_TIMES_JAX else "MISSED"
        print(f"{name:34}{size:>18}{own_time * 1e3:11.3f}{jax_time * 1e3:8.3f}{ratio:7.2f}  {verdict}", flush=True)
        missed |= ratio > MOST_TIMES_JAX
        figures.record(name, {"Buffer": size, "wholestep, ms": own_time * 1e3, "JAX, ms": jax_time * 1e3})
    sys.exit(missed)


if __name__ == "__main__":
    main()
