"""From a device's name to its back end. Each is imported, and opened, on first use."""

import contextlib
import os
import re
import sys

from wholestep._backends.interface import Backend
from wholestep._base.errors import ArgumentError, DeviceError
from wholestep._base.forks import new_lock
from wholestep._base.observing import unobserved
from wholestep._base.text import printable

_NAME = re.compile(r"cpu|interpreter|metal|vulkan|auto|cuda(?::([0-9]+))?")
_opened: dict[str, Backend] = {}  # by every spelling seen so far
_explained: set[str] = set()
_lock = new_lock()


def canonical_name(name: object) -> str:
    """The usual spelling, such as "cuda:0" for "CUDA". It does not check that the device is present."""
    match = _NAME.fullmatch(name.strip().lower()) if isinstance(name, str) else None
    if match is None:
        raise ArgumentError(
            f"There is no device {name!r}. Choose cpu, cuda, cuda:N, metal, vulkan, interpreter or auto."
        )
    return f"cuda:{int(match[1] or 0)}" if match[0].startswith("cuda") else match[0]


def backend(name: str) -> Backend:
    """The one back end of a device. Raises `DeviceError`, saying why, if the device is absent or fails its check."""
    try:
        return _opened[name]
    except (KeyError, TypeError):
        canonical = canonical_name(name)
    with _lock:
        if canonical not in _opened:
            _opened[canonical] = _open(canonical)
        return _opened.setdefault(name, _opened[canonical])


@unobserved
def _open(name: str) -> Backend:
    if name == "interpreter":
        from wholestep._backends.interpreter import InterpreterBackend

        return InterpreterBackend()
    if name == "cpu":
        from wholestep._backends.cpu.backend import CpuBackend

        return CpuBackend()
    if name == "auto":
        chosen, remark = choose_automatically()
        explain_choice(remark)
        return chosen
    from wholestep._backends import trial
    from wholestep._backends.cuda import backend as cuda
    from wholestep._backends.webgpu import backend as webgpu

    gpu = cuda.open_device(int(name.partition(":")[2])) if name.startswith("cuda") else webgpu.open_device(name)
    trial.verify(gpu, gpu.driver)
    return gpu


def choose_automatically(ordinal: int = 0) -> tuple[Backend, str]:
    """The CUDA GPU numbered `ordinal` if it works, else the CPU, with the reason if that passes over a GPU.

    Metal and Vulkan are never chosen, because neither has been measured to beat the CPU.
    """
    if sys.platform == "darwin":
        return backend("cpu"), (
            "Metal has not been measured to be faster, and waiting for it costs about a millisecond a step. "
            "Name the device metal to use it."
        )
    try:
        return backend(f"cuda:{ordinal}"), ""
    except DeviceError as error:
        return backend("cpu"), _why_passed_over(error)


def explain_choice(remark: str) -> None:
    """Say why `auto` has passed over a GPU, unless this process has said so already."""
    if remark and remark not in _explained:
        _explained.add(remark)
        with contextlib.suppress(OSError):
            print(f"note: the device auto takes the CPU. {printable(remark)}", file=sys.stderr)


def _why_passed_over(cuda_error: DeviceError) -> str:
    """An empty string if this machine has no GPU, or if the user has hidden its NVIDIA GPUs."""
    from wholestep._backends.cuda.backend import driver_lists_gpus
    from wholestep._backends.hardware import gpu_makers

    makers = gpu_makers()
    if "NVIDIA" in makers or driver_lists_gpus():
        return "" if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") else str(cuda_error)
    if makers:
        return (
            f"The {' and '.join(sorted(makers))} GPU needs Vulkan, which has not been measured to be faster. "
            "Name the device vulkan to use it."
        )
    return ""
