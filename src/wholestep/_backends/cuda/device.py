"""One open GPU: its memory, and the ways into and out of it."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np
from cuda.bindings import driver as cu

from wholestep._backends.cuda import nvrtc
from wholestep._backends.cuda.context import Context
from wholestep._backends.cuda.driver import Gpu, call, software_versions
from wholestep._backends.cuda.memory import Block, Memory, aligned
from wholestep._backends.cuda.staging import Downloads, Staging
from wholestep._backends.gpu.counters import GpuBackend
from wholestep._backends.interface import DeviceArray, Storage
from wholestep._graph.core import DType, Host, Shape

# The host may queue this many calls before it waits for the GPU.
CALLS_AHEAD = 4
UPLOAD_SLOTS, UPLOAD_SLOT_BYTES = 8, 4 << 20
_TABLE_SLOT_BYTES = 64 << 10


class CudaArray(DeviceArray):
    backend: "Device"

    def __init__(self, backend: "Device", shape: Shape, dtype: DType, block: Block) -> None:
        self.backend, self.shape, self.dtype, self.block = backend, shape, dtype, block

    def to_host(self) -> Host:
        host = np.empty(self.shape, self.dtype)
        if host.size:
            with self.backend.context:
                self.backend.read(self.block.address, host)
            self.backend.count(downloads=1, downloaded_bytes=host.nbytes)
        return host

    def start_download(self) -> Callable[[], Host]:
        if not 0 < self.block.size <= Downloads.SLOT_BYTES:
            return self.to_host
        host = np.empty(self.shape, self.dtype)
        self.backend.count(downloads=1, downloaded_bytes=host.nbytes)
        with self.backend.context:
            return self.backend.start_reading(self.block.address, host)


class Device(GpuBackend):
    """All of a CUDA back end that does not involve programs.

    `send`, `overwrite`, `read` and `start_reading` need the context to be entered.
    """

    def __init__(self, name: str, gpu: Gpu) -> None:
        super().__init__(name)
        self.target = nvrtc.target_for(gpu.capability)
        self.driver = f"{gpu.model}, {gpu.capability}, {software_versions()}"
        self.context = context = Context(name, gpu)
        with context:
            self.memory = Memory(context, gpu)
            self.tables = Staging(context.compute, CALLS_AHEAD, _TABLE_SLOT_BYTES)
            self._uploads = Staging(context.upload, UPLOAD_SLOTS, UPLOAD_SLOT_BYTES)
            self._downloads = Downloads(context)

    def upload(self, host: Host) -> CudaArray:
        with self.context:
            block, _ = self.send([host], f"an array of shape {host.shape}")
        self.count_uploads([host])
        return CudaArray(self, host.shape, host.dtype, block)

    def copy(self, storage: Storage) -> CudaArray:
        assert isinstance(storage, CudaArray)
        source, stream = storage.block, self.context.compute
        with self.context:
            block = self.memory.allocate(source.size, stream, f"a copy of an array of shape {storage.shape}")
            if source.size:
                call(cu.cuMemcpyDtoDAsync, block.address, source.address, source.size, stream)
        return CudaArray(self, storage.shape, storage.dtype, block)

    def send(self, hosts: Sequence[Host], purpose: str) -> tuple[Block, list[int]]:
        """One block with the arrays in it, and the address of each. Later work on the compute stream may use it."""
        offsets = list(itertools.accumulate((aligned(host.nbytes) for host in hosts[:-1]), initial=0))
        block = self.memory.allocate(offsets[-1] + hosts[-1].nbytes, self.context.upload, purpose)
        try:
            self._uploads.send(block.address, hosts, offsets)
        finally:  # even after an interrupt, or the block could be freed before it is written
            self.context.await_uploads()
        return block, [block.address + offset for offset in offsets]

    def overwrite(self, address: int, host: Host) -> None:
        """Copy a C-contiguous array over memory that the work so far may be using."""
        self.context.finish()
        try:
            self._uploads.send(address, [host], [0])
        finally:
            self.context.await_uploads()

    def read(self, address: int, host: Host) -> None:
        """Fill `host`, once the work so far is done."""
        try:
            call(cu.cuMemcpyDtoHAsync, host.ctypes.data, address, host.nbytes, self.context.compute)
        finally:
            self.context.finish()

    def start_reading(self, address: int, host: Host) -> Callable[[], Host]:
        """A function that gives `host`, filled as by `read`. For a small array, only that function waits."""
        if host.nbytes <= Downloads.SLOT_BYTES:
            return self._downloads.start(address, host)
        self.read(address, host)
        return lambda: host

    def count_uploads(self, hosts: Sequence[Host]) -> None:
        sizes = [host.nbytes for host in hosts if host.size]
        self.count(uploads=len(sizes), uploaded_bytes=sum(sizes))
