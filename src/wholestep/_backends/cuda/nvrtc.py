"""From CUDA C to something that the driver can load. None of this needs a GPU or a driver."""

import concurrent.futures
import functools
from collections.abc import Callable
from typing import Any

import cuda.bindings
from cuda.bindings import nvrtc

from wholestep._backends import cache
from wholestep._base.errors import DeviceError

# Only an explicit fma is fused. Otherwise a value could round one way in one kernel and another way in the next.
_OPTIONS = ("--std=c++17", "--fmad=false", "--minimal")
# From this release on, NVRTC keeps a cache of its own unless it is told not to.
_FIRST_CACHING_VERSION = (12, 9)
_LOG_LINES = 20
_LEAST_CAPABILITY_OF_CUDA_12 = 50
# The bindings load the newest NVRTC that is installed, so that of CUDA 13 has to go.
USE_CUDA_12 = 'Change to it with: pip uninstall nvidia-cuda-nvrtc && pip install "wholestep[cuda12]"'


@functools.cache
def version() -> tuple[int, int]:
    try:
        major, minor = _call(nvrtc.nvrtcVersion)
    except RuntimeError as error:
        extra = "cuda12" if cuda.bindings.__version__.startswith("12.") else "cuda"
        raise DeviceError(
            f'NVRTC, the compiler for CUDA, could not be loaded. Install it with: pip install "wholestep[{extra}]"'
        ) from error
    return major, minor


def target_for(capability: int) -> str:
    """What to compile for a GPU whose compute capability is, say, 86. One that NVRTC does not know gets PTX."""
    major, minor = version()
    (known,) = _call(nvrtc.nvrtcGetSupportedArchs)
    if capability < min(known):
        remedy = "Use a newer GPU, or try it as the device vulkan."
        if major > 12 and capability >= _LEAST_CAPABILITY_OF_CUDA_12:
            remedy = f"CUDA 12 supports it. {USE_CUDA_12}"
        raise DeviceError(
            f"The GPU has compute capability {capability / 10}, and CUDA {major}.{minor} needs {min(known) / 10} or "
            f"more. {remedy}"
        )
    return f"sm_{capability}" if capability in known else f"compute_{max(x for x in known if x < capability)}"


def binary(source: str, target: str) -> bytes:
    """A cubin for an "sm_" target, or PTX with its closing zero for a "compute_" one. It is cached on disk."""
    return cache.fetch(["cuda", repr(version()), target, source], lambda: _compile(source, target))


def assembly(source: str, target: str) -> str:
    """The PTX."""
    return binary(source, target.replace("sm_", "compute_")).rstrip(b"\0").decode()


def _compile(source: str, target: str) -> bytes:
    options = [option.encode() for option in (f"--gpu-architecture={target}", *_OPTIONS)]
    if version() >= _FIRST_CACHING_VERSION:
        options.append(b"--no-cache")
    (program,) = _call(nvrtc.nvrtcCreateProgram, source.encode(), b"wholestep.cu", 0, [], [])
    try:
        # NVRTC 12.4 leaves its thread in the C locale, where Python would then open text files as ASCII.
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            (status,) = thread.submit(nvrtc.nvrtcCompileProgram, program, len(options), options).result()
        if status:
            log = _read(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).rstrip(b"\0\n")
            start = "\n".join(log.decode(errors="replace").splitlines()[:_LOG_LINES])
            raise DeviceError(
                f"NVRTC could not compile the program for {target} ({status.name}). The device cpu can run it. Please "
                f"report this as a fault in wholestep, with the compiler's message:\n{start}"
            )
        if target.startswith("sm_"):
            return _read(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
        return _read(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)
    finally:
        _call(nvrtc.nvrtcDestroyProgram, program)


def _read(program: Any, get_size: Callable[..., Any], get_contents: Callable[..., Any]) -> bytes:
    contents = bytearray(*_call(get_size, program))
    _call(get_contents, program, contents)
    return bytes(contents)


def _call(function: Callable[..., Any], *arguments: Any) -> list[Any]:
    status, *results = function(*arguments)
    if status:
        raise DeviceError(f"{function.__name__} failed with {status.name}.")
    return list(results)
