"""The images and labels in an .npz file, under the names that people give them."""

import io
import math
import re
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wholestep._base.errors import FormatError
from wholestep._base.files import MAX_DEFLATE_RATIO, require_memory
from wholestep.data._images import Stored

# Each list is in order of preference.
_TRAINING = ("train", "training")
_HELD_OUT = ("test", "testing", "val", "valid", "validation", "dev", "eval")
_IMAGES = ("x", "images", "image", "imgs", "img", "data", "inputs", "features")
_LABELS = ("y", "labels", "label", "targets", "target")
_MAX_HEADER_BYTES = 1 << 16  # NumPy itself refuses more than 10,000
_REMEDY = "Copy or save it again."


def read_npz(path: Path) -> list[Stored]:
    """The training images and labels, then the held-out ones. Every header is checked before any array is read."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = _choose(archive.infolist(), path)
            require_memory(sum(_checked_bytes(archive, member, path) for member in members), f"Reading {path}")
            return [Stored(_read(archive, member), f"{_key(member)} in {path}") for member in members]
    except FormatError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise FormatError(f"{path} is cut short or damaged ({error}). {_REMEDY}") from None
    except (ValueError, RuntimeError) as error:  # the second is for an encrypted archive, or an unknown compression
        raise FormatError(f"Cannot read {path}: {error}. Save plain numeric arrays with numpy.savez.") from None


def _key(member: zipfile.ZipInfo) -> str:
    return member.filename.removesuffix(".npy")


def _choose(members: list[zipfile.ZipInfo], path: Path) -> list[zipfile.ZipInfo]:
    by_name = {re.sub(r"[\W_]", "", _key(member).lower()): member for member in members}

    def find(split: str, kinds: tuple[str, ...]) -> zipfile.ZipInfo | None:
        names = (name for kind in kinds for name in (kind + split, split + kind))
        return next((by_name[name] for name in names if name in by_name), None)

    chosen: list[zipfile.ZipInfo | None] = []
    for splits in (_TRAINING, _HELD_OUT):
        pairs = [(find(split, _IMAGES), find(split, _LABELS)) for split in splits]
        chosen += min(pairs, key=lambda pair: pair.count(None))
    roles = ("x_train", "y_train", "x_test", "y_test")
    if missing := [role for role, member in zip(roles, chosen, strict=True) if member is None]:
        raise FormatError(
            f"{path} lacks {', '.join(missing)}: it holds {', '.join(map(_key, members[:10])) or 'nothing'}. "
            "Save it with numpy.savez(path, x_train=..., y_train=..., x_test=..., y_test=...)."
        )
    return [member for member in chosen if member is not None]


def _checked_bytes(archive: zipfile.ZipFile, member: zipfile.ZipInfo, path: Path) -> int:
    """The size of an array, once the archive is known to be able to hold it."""
    with archive.open(member) as file:
        head = io.BytesIO(file.read(_MAX_HEADER_BYTES))
    is_first_version = np.lib.format.read_magic(head) == (1, 0)
    read_header = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
    shape, _, dtype = read_header(head)
    if dtype.hasobject:
        raise FormatError(
            f"{_key(member)} in {path} holds Python objects, which are not safe to load. Save plain numeric arrays, "
            "and labels that are text as labels.astype(str)."
        )
    claimed, held = math.prod(shape) * max(dtype.itemsize, 1), member.file_size - head.tell()
    if ratio := {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: MAX_DEFLATE_RATIO}.get(member.compress_type):
        held = min(held, path.stat().st_size * ratio)
    if not 0 <= claimed <= held:
        raise FormatError(
            f"{path} is damaged: the header of {_key(member)} claims {dtype} values of shape {shape}, which take "
            f"{claimed:,} bytes, but the file holds at most {held:,}. {_REMEDY}"
        )
    return claimed


def _read(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> NDArray[Any]:
    with archive.open(member) as file:
        return np.lib.format.read_array(file, allow_pickle=False)
