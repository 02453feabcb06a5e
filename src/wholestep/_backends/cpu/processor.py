"""The processor that code is generated for. It is part of the disk cache's key, so it imports no compiler."""

import ctypes
import dataclasses
import functools

import llvmlite.binding as llvm

from wholestep._backends.cpu.caches import Caches, host_caches
from wholestep._graph.core import DType

# On Windows llvmlite can link only with MCJIT, and that loads only objects of this format.
MCJIT_FORMAT = "-elf"

# These are from <sys/auxv.h> for Linux on arm64.
_AT_HWCAP2 = 26
_HWCAP2_BF16 = 1 << 14


@dataclasses.dataclass(frozen=True)
class Processor:
    triple: str
    cpu: str
    features: str  # as LLVM writes them: "+avx2,-avx512f"
    caches: Caches = dataclasses.field(default_factory=Caches)

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def system(self) -> str:
        """The operating system: "linux", "darwin" or "windows"."""
        return "windows" if "windows" in self.triple else "darwin" if "apple" in self.triple else "linux"

    @property
    def uses_mcjit(self) -> bool:
        return self.system == "windows" and self.triple.endswith(MCJIT_FORMAT)

    @functools.cached_property
    def vector_bytes(self) -> int:
        return 64 if self.has("avx512f") else 32 if self.has("avx") else 16

    @functools.cached_property
    def registers(self) -> int:
        """Vector registers that a tile may fill. Without fused multiply-add, the product needs one of its own."""
        if not self.is_x86 or self.has("avx512f"):
            return 32
        return 16 if self.has("fma") else 15

    @functools.cached_property
    def fuses(self) -> bool:
        """Whether it has fused multiply-add."""
        return not self.is_x86 or self.has("fma") or self.has("avx512f")

    @property
    def multiplies_bfloat16(self) -> bool:
        return self.has("avx512bf16") or self.has("bf16")

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // max(dtype.itemsize, 4)

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")


@functools.cache
def host() -> Processor:
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on every system, and then goes by the processor's name
        features = ""
    triple = llvm.get_process_triple()
    triple += MCJIT_FORMAT * ("windows" in triple)
    if triple.startswith("aarch64") and "linux" in triple and _linux_capabilities() & _HWCAP2_BF16:
        features = ",".join(filter(None, [features, "+bf16"]))  # LLVM does not look for this one
    return Processor(triple, llvm.get_host_cpu_name(), features, host_caches())


def _linux_capabilities() -> int:
    return int(ctypes.CDLL(None).getauxval(ctypes.c_ulong(_AT_HWCAP2)))
