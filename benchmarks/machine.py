"""What the benchmark runs on, and how much arithmetic it can do."""

import contextlib
import ctypes
import importlib.metadata
import platform
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
import psutil

import wholestep
from wholestep._base.cores import usable_cores

_ITERATIONS = 30_000_000


def describe(device: str) -> dict[str, Any]:
    versions = {"python": platform.python_version(), "wholestep": wholestep.__version__}
    for package in ("llvmlite", "torch", "jax"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return {
        "device": device,
        "processor": f"{_brand()} ({llvm.get_host_cpu_name()})",
        "cores": usable_cores(),
        "memory_gb": round(psutil.virtual_memory().total / 2**30),
        "system": f"{platform.system()} {platform.machine()}",
        "versions": versions,
    }


def _brand() -> str:
    if sys.platform == "darwin":
        return subprocess.check_output(["sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())


def peak_flops() -> float:
    """Float32 operations a second on all cores at once: the best of several runs of nothing but multiply-adds."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features()
    lanes = 16 if features.get("avx512f") else 8 if features.get("avx") else 4
    chains = 24 if platform.machine() in ("arm64", "aarch64") else 12  # enough to hide the latency, and no spills
    target = llvm.Target.from_default_triple().create_target_machine(llvm.get_host_cpu_name(), features.flatten())
    with llvm.create_mcjit_compiler(llvm.parse_assembly(_loop(lanes, chains)), target) as engine:
        engine.finalize_object()
        spin = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(engine.get_function_address("spin"))
        threads, times = usable_cores(), []
        with ThreadPoolExecutor(threads) as pool:
            for _ in range(10):
                values = [(ctypes.c_float * (lanes * chains))(*[0.25] * lanes * chains) for _ in range(threads)]
                start = time.perf_counter()
                list(pool.map(spin, values, [_ITERATIONS] * threads))
                times.append(time.perf_counter() - start)
    return 2 * lanes * chains * _ITERATIONS * threads / min(times)


def _loop(lanes: int, chains: int) -> str:
    """LLVM text for independent chains of x = x * c + c, where c is the first vector at the pointer."""
    vector, fma, each = f"<{lanes} x float>", f"@llvm.fmuladd.v{lanes}f32", range(chains)
    return "\n".join(
        [
            f"declare {vector} {fma}({vector}, {vector}, {vector})",
            'define void @spin(ptr %values, i64 %count) "min-legal-vector-width"="512" {',
            "entry:",
            *(f"%at{i} = getelementptr {vector}, ptr %values, i64 {i}" for i in each),
            *(f"%first{i} = load {vector}, ptr %at{i}, align 4" for i in each),
            "br label %loop",
            "loop:",
            "%n = phi i64 [%count, %entry], [%left, %loop]",
            *(f"%x{i} = phi {vector} [%first{i}, %entry], [%y{i}, %loop]" for i in each),
            *(f"%y{i} = call {vector} {fma}({vector} %x{i}, {vector} %first0, {vector} %first0)" for i in each),
            "%left = sub i64 %n, 1",
            "%more = icmp sgt i64 %left, 0",
            "br i1 %more, label %loop, label %exit",
            "exit:",
            *(f"store {vector} %y{i}, ptr %at{i}, align 4" for i in each),
            "ret void",
            "}",
        ]
    )
