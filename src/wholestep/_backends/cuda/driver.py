"""Checked calls to the CUDA driver, and what it says about the GPUs that are present."""

import contextlib
import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cuda.bindings import driver as cu

from wholestep._backends.cuda import nvrtc
from wholestep._base.errors import DeviceError, DeviceMemoryError

_NAME_BYTES = 256
_REMEDIES = {
    "CUDA_ERROR_NO_DEVICE": "Check that nvidia-smi lists a GPU, and that CUDA_VISIBLE_DEVICES does not hide it.",
    "CUDA_ERROR_NOT_INITIALIZED": (
        "If this process was forked from one that had listed or used a GPU, through any library, start it with "
        'multiprocessing.get_context("spawn") instead.'
    ),
    "CUDA_ERROR_STUB_LIBRARY": "Take the toolkit's stubs folder out of LD_LIBRARY_PATH.",
    "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH": "Restart the machine: the driver has been updated since it started.",
    "CUDA_ERROR_OUT_OF_MEMORY": "Use a smaller batch or model, or stop other programs that use the GPU.",
}
_OTHERWISE = "The GPU may be unusable until this process is restarted."


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call the driver, and give its result: None, one value or a tuple of them. Any failure raises."""
    outcome = function(*arguments)
    if status := outcome[0]:
        unknown, text = cu.cuGetErrorString(status)
        meaning = "" if unknown else f" ({text.decode(errors='replace')})"
        kind = DeviceMemoryError if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY else DeviceError
        raise kind(f"{function.__name__} failed with {status.name}{meaning}. {_REMEDIES.get(status.name, _OTHERWISE)}")
    return outcome[1] if len(outcome) == 2 else outcome[1:] or None


@dataclasses.dataclass(frozen=True)
class Gpu:
    handle: Any
    model: str
    memory: int  # in bytes
    capability: int  # 86 for compute capability 8.6
    has_pool: bool  # whether it can allocate in stream order, which some virtual GPUs cannot


def count_gpus() -> int:
    """Start the driver. Raises `DeviceError`, with the remedy, unless it can run what NVRTC compiles."""
    try:
        supported = call(cu.cuDriverGetVersion)
    except DeviceError:
        raise
    except RuntimeError as error:  # the bindings load the driver's library at their first call
        raise DeviceError(
            "The NVIDIA driver (libcuda.so.1) was not found, or is too old. Install release 580 or later (525 for CUDA "
            "12), and start any container with --gpus all."
        ) from error
    needed, _ = nvrtc.version()
    if supported < 1000 * needed:
        remedy = "Update the driver: CUDA 12 came with release 525, and CUDA 13 with 580."
        if supported // 1000 == 12:
            remedy = f"Update the driver to release 580, or stay with CUDA 12. {nvrtc.USE_CUDA_12}"
        raise DeviceError(
            f"The NVIDIA driver supports CUDA {supported // 1000}.{supported % 1000 // 10}, and the installed compiler "
            f"needs {needed}.0 or later. {remedy}"
        )
    call(cu.cuInit, 0)
    count: int = call(cu.cuDeviceGetCount)
    return count


def software_versions() -> str:
    """The versions of the driver and of NVRTC. The driver's API gives only that of CUDA, and Linux has the release."""
    release = ""
    with contextlib.suppress(OSError):
        release = Path("/proc/driver/nvidia/version").read_text(errors="replace")
    return f"CUDA {call(cu.cuDriverGetVersion)}, NVRTC {nvrtc.version()}, {release}"


def find_gpu(ordinal: int) -> Gpu:
    if ordinal >= (count := count_gpus()):
        present = ", ".join(f"cuda:{n}" for n in range(count)) or "none"
        raise DeviceError(f"There is no such GPU. The driver lists: {present}. CUDA_VISIBLE_DEVICES can hide others.")
    handle, names = call(cu.cuDeviceGet, ordinal), cu.CUdevice_attribute
    major, minor, has_pool = (
        call(cu.cuDeviceGetAttribute, attribute, handle)
        for attribute in (
            names.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
            names.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            names.CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED,
        )
    )
    model = call(cu.cuDeviceGetName, _NAME_BYTES, handle).partition(b"\0")[0].decode(errors="replace")
    return Gpu(handle, model, call(cu.cuDeviceTotalMem, handle), 10 * major + minor, bool(has_pool))
