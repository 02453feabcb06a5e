"""Finding and opening NVIDIA GPUs, or saying why that cannot be done."""

import importlib
import sys
from typing import TYPE_CHECKING

from wholestep._base.errors import DeviceError, DeviceMemoryError

if TYPE_CHECKING:
    from wholestep._backends.cuda.executable import CudaBackend


def open_device(ordinal: int) -> "CudaBackend":
    name = f"cuda:{ordinal}"
    try:
        _require_bindings()
        from wholestep._backends.cuda.driver import find_gpu
        from wholestep._backends.cuda.executable import CudaBackend

        return CudaBackend(name, find_gpu(ordinal))
    except (DeviceError, DeviceMemoryError) as error:
        raise type(error)(f"The device {name} is not available. {error}") from error


def device_count() -> int:
    """How many GPUs the driver lists: 0 without a driver or the `cuda` extra. Nothing is opened."""
    try:
        return _count()
    except DeviceError:
        return 0


def driver_lists_gpus() -> bool:
    """Whether there is a driver with a GPU, even one that is too old to use."""
    try:
        _require_bindings()
        from cuda.bindings import driver as cu

        from wholestep._backends.cuda.driver import call

        call(cu.cuInit, 0)
        return bool(call(cu.cuDeviceGetCount))
    except RuntimeError:  # a DeviceError, or the bindings' own error for a missing library
        return False


def list_devices() -> dict[str, str | DeviceError]:
    """A description of each GPU, or the reason that it cannot be used. Nothing is opened, so no memory is taken."""
    try:
        return {f"cuda:{n}": _description(n) for n in range(_count() or 1)}
    except DeviceError as error:
        return {"cuda": error}


def _count() -> int:
    _require_bindings()
    from wholestep._backends.cuda.driver import count_gpus

    return count_gpus()


def _description(ordinal: int) -> str | DeviceError:
    from wholestep._backends.cuda import driver, memory, nvrtc

    try:
        gpu = driver.find_gpu(ordinal)
        nvrtc.target_for(gpu.capability)
    except DeviceError as error:
        return error
    return f"{gpu.model}, {memory.size_text(gpu.memory)}, compute capability {gpu.capability / 10}"


def _require_bindings() -> None:
    if sys.platform == "darwin":
        raise DeviceError("There is no CUDA for macOS. Use the device cpu or metal.")
    try:
        importlib.import_module("cuda.bindings.driver")
    except ImportError as error:
        raise DeviceError('Its packages are not installed. Install them with: pip install "wholestep[cuda]"') from error
