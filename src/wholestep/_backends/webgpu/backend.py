"""Opening `metal` or `vulkan`. This module can be imported without wgpu."""

from typing import TYPE_CHECKING

from wholestep._backends.webgpu.adapters import find_adapter
from wholestep._backends.webgpu.limits import AdapterLimits

if TYPE_CHECKING:
    from wholestep._backends.webgpu.runtime import WebGpuBackend


def open_device(name: str, *, limits: AdapterLimits | None = None) -> "WebGpuBackend":
    """Raises `DeviceError`, saying what to install, if it is absent. `limits` may be lower than the adapter's own."""
    adapter = find_adapter(name)
    from wholestep._backends.webgpu.runtime import WebGpuBackend

    return WebGpuBackend(name, adapter, limits or AdapterLimits.of(adapter.limits))
