"""Host arrays that start on a cache line.

NumPy aligns to 16 bytes. Compiled code reads any array, but then every 64-byte load takes two lines.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

LINE = 64
# Aligning costs a microsecond, which an array of fewer bytes than this would not repay.
WORTH_ALIGNING = 16 * 2**10


def aligned_bytes(size: int) -> NDArray[np.uint8]:
    memory = np.empty(size + LINE, np.uint8)
    start = -memory.ctypes.data % LINE
    return memory[start : start + size]


def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    size = math.prod(shape) * dtype.itemsize
    if size < WORTH_ALIGNING or dtype.hasobject:
        return np.empty(shape, dtype)
    return aligned_bytes(size).view(dtype).reshape(shape)


def copy(source: NDArray[Any]) -> NDArray[Any]:
    """A C-contiguous copy in the machine's byte order."""
    dtype = source.dtype if source.dtype.isnative else source.dtype.newbyteorder("=")
    if source.nbytes < WORTH_ALIGNING:
        return np.array(source, dtype, order="C")
    result = empty(source.shape, dtype)
    result[...] = source
    return result


def is_misaligned(array: NDArray[Any]) -> bool:
    """Whether `copy` would give an array that is faster to read."""
    return array.nbytes >= WORTH_ALIGNING and array.ctypes.data % LINE != 0
