"""One contender's process. It reads a JSON request a line, answers each with a line, and sleeps in between."""

import functools
import json
import os
import resource
import statistics
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks import catalog
from benchmarks.contenders import BACKEND, JIT

_CHUNK_SECONDS = 0.01


def _prepare_in_pytorch(workload: str, device: str, **options: Any) -> Callable[[], float]:
    from benchmarks import real_models, torch_workloads

    if workload in catalog.REAL:
        return real_models.prepare(workload, **options)
    return torch_workloads.prepare(workload, device, **options)


class Worker:
    def __init__(self, contender: str, device: str) -> None:
        prepare: Callable[..., Callable[[], float]]
        if contender == "wholestep":
            from benchmarks.workloads import prepare
        elif contender == "jax":
            from benchmarks.jax_workloads import prepare
        else:
            import torch  # noqa: F401 (so that `load` does not time the import)

            backend = {"torch.compile": "inductor", BACKEND: "wholestep"}.get(contender)
            prepare = functools.partial(_prepare_in_pytorch, backend=backend, jit=contender == JIT)
        self._prepare, self._device = prepare, device
        self._advance: Callable[[], float]

    def load(self, workload: str) -> dict[str, float]:
        """Start a workload and take its first step, which compiles it."""
        self._advance = self._prepare(workload, self._device)
        start = time.perf_counter()
        return {"loss": self._advance(), "seconds": time.perf_counter() - start}

    def compile(self, workload: str) -> float:
        """Seconds for wholestep to trace and compile a step. A first run would add the time to touch new memory."""
        from benchmarks import workloads

        step, state, batch = workloads.build(workload, self._device)
        start = time.perf_counter()
        step._precompile(state, *batch)  # type: ignore[attr-defined]
        return time.perf_counter() - start

    def losses(self, steps: int) -> list[float]:
        return [self._advance() for _ in range(steps)]

    def losses_without_dropout(self, workload: str, steps: int) -> list[float]:
        advance = self._prepare(workload, self._device, dropout=False)
        return [advance() for _ in range(steps)]

    def flops(self, workload: str) -> int:
        from benchmarks import real_models

        return real_models.flops(workload)

    def time(self, seconds: float) -> float:
        """Seconds for a step: the median over chunks of steps, each long enough to hold its share of collections."""
        self._chunk(seconds / 5)  # brings the caches and threads back from their sleep
        end, chunks = time.perf_counter() + seconds, []
        while len(chunks) < 2 or time.perf_counter() < end:
            chunks.append(self._chunk(_CHUNK_SECONDS))
        return statistics.median(chunks)

    def _chunk(self, seconds: float) -> float:
        advance, clock, steps = self._advance, time.perf_counter, 0
        start = now = clock()
        while now - start < seconds:
            advance()
            now, steps = clock(), steps + 1
        return (now - start) / steps

    def peak_memory(self) -> int:
        """The most bytes that this process has had resident."""
        if sys.platform == "darwin":
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        # On Linux, getrusage would start from the parent's figure.
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])

    def epochs(self, count: int, steps: int) -> list[float]:
        """The median seconds for a step in each epoch of `cnn`, as it learns real digits."""
        from benchmarks import workloads
        from wholestep import data

        step, state, _ = workloads.build("cnn", self._device)
        batches, times = data.batches(data.load("sample")[0], 128, shuffle=True, drop_last=True, seed=0), []
        while len(times) < count * steps:
            for x, y in batches:
                start = time.perf_counter()
                state, loss = step(state, x, y)
                loss.item()
                times.append(time.perf_counter() - start)
        return [statistics.median(times[epoch * steps : (epoch + 1) * steps]) for epoch in range(count)]


def main() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a library prints must not pass for a reply
    worker = Worker(*sys.argv[1:])
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        try:
            reply = {"value": getattr(worker, method)(*arguments)}
        except Exception:
            reply = {"error": traceback.format_exc()}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
