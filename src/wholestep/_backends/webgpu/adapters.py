"""Finding an adapter, or the reason that there is none."""

import contextlib
import os
import platform
import sys
from collections.abc import Iterator
from typing import Any

from wholestep._base.errors import DeviceError

_PREFERRED = ("DiscreteGPU", "IntegratedGPU")


def find_adapter(name: str) -> Any:
    """The best wgpu adapter for "metal" or "vulkan"."""
    if name == "metal" and sys.platform != "darwin":
        raise DeviceError("metal is not available: it needs macOS. Use the vulkan, cuda or cpu device here.")
    try:
        from wgpu.backends import wgpu_native
        from wgpu.backends.wgpu_native.extras import set_instance_extras
    except ImportError:
        raise DeviceError(
            f'{name} is not available: the wgpu package is missing. Install it with pip install "wholestep[webgpu]".'
        ) from None
    except (OSError, RuntimeError) as error:
        raise DeviceError(f"{name} is not available: wgpu cannot be loaded ({error}). Install wgpu again.") from None
    with _without_display_search():
        # Leaving out OpenGL saves time. It fails, harmlessly, if wgpu is in use already.
        with contextlib.suppress(RuntimeError):
            set_instance_extras(backends=["Primary"])
        found = wgpu_native.gpu.enumerate_adapters_sync()
    adapters = [x for x in found if x.info["backend_type"].lower() == name]
    if not adapters:
        remedy = "Use the cpu device." if name == "metal" else _vulkan_remedy()
        raise DeviceError(f"{name} is not available: wgpu finds no {name.capitalize()} adapter. {remedy}")
    return min(adapters, key=lambda x: (is_software(x), *(x.info["adapter_type"] != kind for kind in _PREFERRED)))


def is_software(adapter: Any) -> bool:
    return bool(adapter.info["adapter_type"] == "CPU")


def driver_of(adapter: Any) -> str:
    """What identifies an adapter and its software. Metal's driver has the version of macOS."""
    import wgpu

    return f"{sorted(adapter.info.items())}, wgpu {wgpu.__version__}, {platform.release()}"


def memory_of(adapter: Any) -> int | None:
    """The most that an adapter that shares the host's memory can hold. Its driver would promise more than that."""
    if adapter.info["adapter_type"] == "DiscreteGPU":
        return None
    import psutil

    return psutil.virtual_memory().total


@contextlib.contextmanager
def _without_display_search() -> Iterator[None]:
    """Mesa looks for a display to rank its adapters by, and prints errors outside a login session."""
    wanted = ("XDG_RUNTIME_DIR", "MESA_VK_DEVICE_SELECT", "DRI_PRIME", "NODEVICE_SELECT")
    if any(name in os.environ for name in wanted):
        yield
        return
    os.environ["NODEVICE_SELECT"] = "1"
    try:
        yield
    finally:
        del os.environ["NODEVICE_SELECT"]


def _vulkan_remedy() -> str:
    if sys.platform == "darwin":
        return "Use the metal device on macOS."
    return "Install the GPU's Vulkan driver (on Debian and Ubuntu, mesa-vulkan-drivers for AMD and Intel)."
