"""Generated CUDA source, built by the host's C++ compiler and run with its blocks, barriers and shared memory.

It is for tests alone: it is slow, and has the host's mathematical functions in place of NVIDIA's.
"""

import ctypes
import dataclasses
import functools
import os
import re
import subprocess
import tempfile
from pathlib import Path

COMPILER = os.environ.get("CXX", "c++")
_HERE = Path(__file__).parent
_KERNEL = re.compile(r'^extern "C" __global__ void __launch_bounds__\((\d+)\) (\w+)\((.*)\) \{$', re.MULTILINE)
_CHECKS = "-fsanitize=alignment,bounds,shift,float-cast-overflow,signed-integer-overflow"


class KernelFault(Exception):
    pass


@dataclasses.dataclass(frozen=True)
class Kernel:
    name: str
    max_threads: int
    parameters: list  # their C types
    library: ctypes.CDLL

    def run(self, addresses, grid, threads, allocations):
        """`allocations` has the address and the size of each piece of global memory that it may touch."""
        ends = [end for address, size in allocations for end in (address, address + size)]
        bounds = (ctypes.c_void_p * (2 + len(ends)))(0, 0, *ends)
        self.library.spoil_shared_memory(bounds)
        _grid().watch(bounds, len(bounds))
        arguments = (ctypes.c_void_p * len(addresses))(*addresses)
        if fault := _grid().run_grid(self.library[f"call_{self.name}"], arguments, *grid, threads):
            raise KernelFault(f"{self.name}: {fault.decode()}")


@functools.cache
def build(source, optimised=False, watched=True):
    """The kernels of a translation unit, by name. Optimising takes several times as long, and drops the checks.

    `watched` kernels, which run more slowly, have each load and store checked for races and bounds.
    """
    found = [
        (name, int(threads), [parameter.rpartition(" ")[0] for parameter in parameters.split(", ")])
        for threads, name, parameters in _KERNEL.findall(source)
    ]
    callers = [_caller(name, types) for name, _, types in found]
    _grid()
    flags = ["-O2", "-march=native"] if optimised else ["-O0", _CHECKS + ",thread" * watched]
    flags += ["-ffp-contract=off", "-nostdlib", "-lm", "-include", _HERE / "cuda_on_host.h"]
    library = load("\n".join([source, *callers]), flags)
    return {name: Kernel(name, threads, types, library) for name, threads, types in found}


def _caller(name, types):
    arguments = ", ".join(f"({kind})a[{n}]" for n, kind in enumerate(types))
    return f'extern "C" __attribute__((no_sanitize("thread"))) void call_{name}(void** a) {{ {name}({arguments}); }}'


def load(source, flags, mode=ctypes.RTLD_LOCAL):
    """C++ source as a loaded library."""
    # The loader knows a library by its path and its inode, so the files stay until the process ends.
    descriptor, path = tempfile.mkstemp(".so", dir=_folder().name)
    os.close(descriptor)
    command = [COMPILER, "-std=c++17", "-pipe", "-shared", "-fPIC", "-o", path, "-x", "c++", "-", *flags]
    done = subprocess.run(command, input=source, text=True, capture_output=True, check=False)
    assert done.returncode == 0, done.stderr[:4000]
    return ctypes.CDLL(path, mode)


@functools.cache
def _folder():
    return tempfile.TemporaryDirectory(prefix="wholestep-emulator-")


@functools.cache
def _grid():
    # A fortified longjmp refuses to change stacks.
    flags = ["-O2", "-U_FORTIFY_SOURCE", "-fcf-protection=none"]
    source = "".join((_HERE / name).read_text() for name in ("grid.cpp", "races.cpp"))
    library = load(source, flags, ctypes.RTLD_GLOBAL)
    library.run_grid.restype = ctypes.c_char_p
    return library
