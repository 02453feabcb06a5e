"""Checksums that tell whether a fit is given the same data as the one that it resumes."""

import zlib
from typing import Any

import numpy as np

import wholestep as ws

_SAMPLED_ELEMENTS = 4096
_GOLDEN_RATIO = (1 + 5**0.5) / 2  # Its multiples spread evenly, and fall into step with no row length.


def checksum(tree: Any, max_bytes: int) -> int:
    """The CRC-32 of a tree's shapes and values. Of an array larger than `max_bytes` it takes a fixed sample."""
    total = 0
    for leaf in ws.tree.leaves(tuple(tree) if isinstance(tree, list) else tree):
        array = np.asarray(leaf)
        total = zlib.crc32(repr(array.shape).encode(), total)
        if array.nbytes > max_bytes:
            places = np.arange(_SAMPLED_ELEMENTS) * _GOLDEN_RATIO % 1 * array.size
            array = array.flat[np.sort(places.astype(np.int64))]
        if not array.dtype.hasobject:
            total = zlib.crc32(array.tobytes(), total)
    return total
