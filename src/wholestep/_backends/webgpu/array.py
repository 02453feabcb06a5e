"""An array in a wgpu device's memory."""

from collections.abc import Callable

import numpy as np

from wholestep._backends.gpu.counters import GpuBackend
from wholestep._backends.interface import DeviceArray
from wholestep._backends.webgpu.device import Device, Memory
from wholestep._graph.core import DType, Host, Shape


class WebGpuArray(DeviceArray):
    """It has the same bytes as on the host. One object never changes: a donated array's memory passes to a new one."""

    backend: GpuBackend

    def __init__(self, backend: GpuBackend, device: Device, shape: Shape, dtype: DType, memory: Memory) -> None:
        self.backend, self.shape, self.dtype, self.memory = backend, shape, dtype, memory
        self._device = device

    def to_host(self) -> Host:
        host = np.empty(self.shape, self.dtype)
        if host.size:
            with self._device.using():
                self._device.read(self.memory, host)
            self.backend.count(downloads=1, downloaded_bytes=host.nbytes)
        return host

    def start_download(self) -> Callable[[], Host]:
        if len(self.memory.pages) != 1:
            return self.to_host
        host = np.empty(self.shape, self.dtype)
        with self._device.using():
            encoder = self._device.encoder()
            contents = self._device.start_reading(encoder, self.memory, host, (0, 0))
            self._device.submit([encoder])
        self.backend.count(downloads=1, downloaded_bytes=host.nbytes)
        return contents
