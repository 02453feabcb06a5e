"""Starting a contender in a process of its own, and asking it for measurements."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any, Self

CONTENDERS = ("wholestep", "torch", "torch.compile", "jax")
JIT, BACKEND = "wholestep.torch.jit", "torch.compile with wholestep"  # PyTorch's code, run by wholestep
# glibc would return freed memory to the system, and PyTorch would then fault it in again on every step.
KEEPING_MEMORY = {"MALLOC_TRIM_THRESHOLD_": "4000000000", "MALLOC_MMAP_MAX_": "0"}
# Each of these would tie a library to fewer threads or older instructions than it would choose for itself.
_HANDICAPS = ("OPENBLAS_", "OMP_", "GOMP_", "KMP_", "MKL_", "VECLIB_", "ONEDNN_", "DNNL_", "ATEN_CPU_", "XLA_FLAGS")


class Failure(Exception):
    """A contender raised an error, died, or computed another loss than PyTorch."""


class Contender:
    """A process that sleeps between requests. `cache` is the folder for its compiled code: empty for a cold start."""

    def __init__(
        self, name: str, cache: Path, *, device: str = "cpu", threads: int | None = None, keeps_memory: bool = False
    ) -> None:
        self.name = name
        environment = {key: value for key, value in os.environ.items() if not key.startswith(_HANDICAPS)}
        environment |= {
            "WHOLESTEP_THREADS": str(threads or ""),
            "WHOLESTEP_CACHE": str(cache / "wholestep"),
            "TORCHINDUCTOR_CACHE_DIR": str(cache / "torch"),
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # contenders share the GPU
        }
        environment |= KEEPING_MEMORY if keeps_memory else {}
        self._process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.worker", name, device],
            cwd=Path(__file__).parent.parent,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def ask(self, method: str, *arguments: object) -> Any:
        """Call a method of `worker.Worker`."""
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps([method, *arguments]), file=self._process.stdin, flush=True)
        if not (line := self._process.stdout.readline()):
            raise Failure(f"{self.name} ended with status {self._process.wait()}.")
        if "error" in (reply := json.loads(line)):
            raise Failure(f"{self.name} failed:\n{reply['error']}")
        return reply["value"]

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.terminate()
        self._process.communicate()
