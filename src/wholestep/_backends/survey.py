"""Which devices this machine has."""

import platform
from typing import TYPE_CHECKING, NamedTuple, cast

from wholestep._backends import devices
from wholestep._backends.cuda.backend import list_devices
from wholestep._base.errors import DeviceError, DeviceMemoryError
from wholestep._base.settings import get_num_threads

if TYPE_CHECKING:
    from wholestep._backends.webgpu.runtime import WebGpuBackend


class Entry(NamedTuple):
    name: str
    available: bool
    details: str  # what it is, or else why it cannot be used and what to do about that


def survey() -> list[Entry]:
    threads = get_num_threads()
    cuda = [Entry(name, isinstance(found, str), str(found)) for name, found in list_devices().items()]
    if cuda[0].available:  # `auto` opens and checks this one. The others stay closed, so that no memory is taken
        cuda[0] = _checked(cuda[0].name, cuda[0].details)
    return [
        Entry("cpu", True, f"{platform.machine()}, {threads} thread{'s' * (threads > 1)}"),
        *cuda,
        *map(_checked, ("metal", "vulkan")),
        Entry("interpreter", True, "NumPy, one operation at a time"),
        _auto(),
    ]


def _checked(name: str, description: str | None = None) -> Entry:
    try:
        backend = devices.backend(name)
    except (DeviceError, DeviceMemoryError) as error:
        return Entry(name, False, str(error))
    return Entry(name, True, description or cast("WebGpuBackend", backend).description)


def _auto() -> Entry:
    try:
        backend, remark = devices.choose_automatically()
    except DeviceMemoryError as error:
        return Entry("auto", False, str(error))
    return Entry("auto", True, f"takes {backend.name}" + f". {remark}" * bool(remark))
