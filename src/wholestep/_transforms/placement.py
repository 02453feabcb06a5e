"""Moving arrays to a device."""

from typing import TypeVar

from wholestep._array.array import Array
from wholestep._backends import devices
from wholestep._backends.interface import Backend, DeviceArray, Storage
from wholestep._base import memory
from wholestep._base.settings import default_device
from wholestep._graph.core import Host, Value, tape
from wholestep._graph.lineage import inherit
from wholestep._transforms.parts import Parts

T = TypeVar("T")
DENSE = 0x101  # the bits of `ndarray.flags.num` for C-contiguous and aligned


def device_put(x: T, device: str | None = None) -> T:
    """A tree with each array on `device`, so that compiled functions need not upload it, and run there by default.

    Without `device`, an array on a GPU stays there, and others go to WHOLESTEP_DEVICE, else to the CPU. NumPy arrays
    and numbers become arrays. Under `jit` or another transform nothing moves.
    """
    backend = devices.backend(default_device() if device is None else device)
    parts = Parts(x)

    def put(array: Array) -> Value:
        value = array._value
        if tape.nodes is not None:
            return value
        stays = device is None and isinstance(value.data, DeviceArray)
        there = Value(value.shape, value.dtype, value.data if stays else moved(value, backend))
        inherit(there, value)
        return there

    placed: T = parts.rebuild(map(put, parts.arrays))
    return placed


def moved(value: Value, backend: Backend) -> Storage:
    """The contents of a value on a device. They are not copied if they are there already."""
    if isinstance(value.data, DeviceArray) and value.data.backend is backend:
        return value.data
    return backend.upload(dense(value.host()))


def dense(host: Host) -> Host:
    """The array itself if compiled code can read it as it is, and otherwise a copy that it can."""
    if host.flags.num & DENSE == DENSE and host.dtype.isnative:
        return host
    return memory.copy(host)
