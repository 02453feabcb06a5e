"""bfloat16 over DLPack. NumPy makes and reads the capsules but lacks that dtype, so to NumPy its bits are uint16."""

import ctypes
from typing import Any

import numpy as np

from wholestep._array import dtypes
from wholestep._graph.core import Host

HOST = (1, 0)  # kDLCPU, device 0. An array on a GPU is exported as a host copy.

_UNSIGNED, _BFLOAT = 1, 4  # kDLUInt and kDLBfloat
# Where `dtype.code` lies, in bytes, by the capsule's name. `dtype.bits` follows it. In a DLTensor it comes after a
# pointer and three int32s, and a versioned tensor has four 8-byte fields in front.
_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def exported(host: Host, max_version: tuple[int, int] | None) -> Any:
    """A capsule that shares the array's memory."""
    if host.dtype.name != "bfloat16":
        return host.__dlpack__(max_version=max_version)
    capsule = host.view(np.uint16).__dlpack__(max_version=max_version)
    _relabel(capsule, _UNSIGNED, _BFLOAT)
    return capsule


def imported(x: Any) -> Host:
    """Another library's array on the host. It may share that array's memory."""
    source: Any = _Source(x)
    host = np.from_dlpack(source, device=None if tuple(x.__dlpack_device__()) == HOST else "cpu")
    return host.view(dtypes.bfloat16) if source.is_bfloat16 else host


class _Source:
    def __init__(self, array: Any) -> None:
        self._array, self.is_bfloat16 = array, False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._array.__dlpack__(**options)
        self.is_bfloat16 = _relabel(capsule, _BFLOAT, _UNSIGNED)
        return capsule


def _relabel(capsule: Any, old: int, new: int) -> bool:
    """Change the type code of a 16-bit tensor, if it is `old`."""
    name = _capsule_name(capsule)
    dtype = (ctypes.c_uint8 * 2).from_address(_capsule_pointer(capsule, name) + _CODE_OFFSETS[name])
    if matches := tuple(dtype) == (old, 16):
        dtype[0] = new
    return matches
