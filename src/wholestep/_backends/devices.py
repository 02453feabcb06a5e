"""From a device's name to its back end. Each is imported, and opened, on first use."""

import contextlib
import re
import sys

from wholestep._backends.interface import Backend
from wholestep._base.errors import ArgumentError, DeviceError
from wholestep._base.forks import new_lock

_NAME = re.compile(r"cpu|interpreter|metal|vulkan|auto|cuda(?::([0-9]+))?")
_opened: dict[str, Backend] = {}  # by every spelling seen so far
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
    """The one back end of a device. Raises `DeviceError`, saying why, if the device is absent."""
    try:
        return _opened[name]
    except (KeyError, TypeError):
        canonical = canonical_name(name)
    with _lock:
        if canonical not in _opened:
            _opened[canonical] = _open(canonical)
        return _opened.setdefault(name, _opened[canonical])


def _open(name: str) -> Backend:
    if name == "interpreter":
        from wholestep._backends.interpreter import InterpreterBackend

        return InterpreterBackend()
    if name == "cpu":
        from wholestep._backends.cpu.backend import CpuBackend

        return CpuBackend()
    if name == "auto":
        return _best()
    if name.startswith("cuda"):
        from wholestep._backends.cuda import backend as cuda

        return cuda.open_device(int(name.partition(":")[2]))
    from wholestep._backends.webgpu import backend as webgpu

    return webgpu.open_device("metal" if name == "metal" else "vulkan", allow_software=True)


def _best() -> Backend:
    """CUDA, then Metal, then the CPU. A software adapter is slower than the CPU, and is passed over."""
    with contextlib.suppress(DeviceError):
        return backend("cuda:0")
    if sys.platform == "darwin":
        from wholestep._backends.webgpu import backend as webgpu

        with contextlib.suppress(DeviceError):
            return _opened.setdefault("metal", webgpu.open_device("metal", allow_software=False))
    return backend("cpu")
