"""The quantised network file that engines load."""

import itertools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from wholestep._base.errors import ArgumentError, NonFiniteError, StorageError
from wholestep._base.files import atomic_write

_ALIGNMENT = 64
_PADDING = b"bullet"
_LIMITS = np.iinfo(np.int16)


def export(path: str | os.PathLike[str], tensors: Mapping[str, tuple[Any, float]]) -> None:
    """Write `{name: (values, scale)}` in order as little-endian int16, with no header, as the bullet trainer does.

    Values are taken in row-major order, scaled, and rounded half away from zero. The file is padded to a multiple of
    64 bytes, and appears whole or not at all. Raises ArgumentError naming a tensor that overflows, NonFiniteError
    naming one with a NaN or an infinity, or StorageError.
    """
    content = b"".join(_quantise(name, values, scale, path) for name, (values, scale) in tensors.items())
    content += _padding(-len(content) % _ALIGNMENT)
    try:
        with atomic_write(Path(path)) as file:
            file.write(content)
    except OSError as error:
        raise StorageError(f"Cannot export {path}: {error.strerror or error}.") from error


def is_export(path: Path, values: int) -> bool:
    """Whether a file is an export: by its padding, or if it needs none, by holding just that many `values`."""
    size = path.stat().st_size
    if size % _ALIGNMENT or not size:
        return False
    with open(path, "rb") as file:
        file.seek(size - _ALIGNMENT)
        end = file.read()
    return size == 2 * values or end.endswith(tuple(map(_padding, range(2, _ALIGNMENT, 2))))


def _padding(size: int) -> bytes:
    return bytes(itertools.islice(itertools.cycle(_PADDING), size))


def _quantise(name: str, values: Any, scale: float, path: object) -> bytes:
    values = np.atleast_1d(np.asarray(values)).astype(np.float64)
    scaled = values * scale
    if not np.isfinite(scaled).all():
        raise NonFiniteError(f"Cannot export {path}: {name} holds a NaN or an infinity. Export an earlier checkpoint.")
    rounded = np.trunc(scaled + np.copysign(0.5, scaled))
    if (outside := (rounded < _LIMITS.min) | (rounded > _LIMITS.max)).any():
        first = np.argwhere(outside)[0].tolist()
        raise ArgumentError(
            f"Cannot export {path}: {name}{first} is {values[*first]:g}, which overflows int16 when multiplied by "
            f"{scale:g} ({outside.sum():,} of {outside.size:,} values do). "
            f"Keep its values within ±{_LIMITS.max / scale:.4g}, by clamping them in training."
        )
    return np.asarray(rounded, "<i2").tobytes()
