"""The safetensors files that a path stands for, and their headers: each is checked before the rest is read."""

import json
import os
import stat
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from wholestep._base.errors import ArgumentError, DTypeError, FormatError, MissingFileError
from wholestep._base.files import reading, require_memory

_MAX_HEADER_BYTES = 100_000_000  # the safetensors library's own limit
_MAX_INDEX_BYTES = 100_000_000
_LENGTH_BYTES = 8
_INDEX_SUFFIX = ".index.json"
_TORCH_MARKS = (b"PK\x03\x04", b"\x80\x02\x8a")
_LFS_MARK = b"version "


def find_shards(path: Path) -> dict[Path, list[str]]:
    """The files that hold the weights at `path`, each with the names that an index expects in it.

    `path` is a safetensors file, the JSON index of several, or a folder that holds one of those.
    """
    with reading(path):
        if path.is_dir():
            path = _only_model_in(path)
        elif not path.exists() and (index := Path(f"{path}{_INDEX_SUFFIX}")).exists():
            path = index
        return _read_index(path) if path.suffix.lower() == ".json" and not is_safetensors(path) else {path: []}


def read_safetensors(path: Path) -> bytes:
    """The bytes of a file, once its header is known to account for its size."""
    with reading(path), open(path, "rb") as file:
        head, data_bytes = _checked_header(file, path)
        require_memory(2 * data_bytes, f"Loading {path}")  # the tensors are copied out of the file's bytes
        return head + file.read(data_bytes + 1)


def read_metadata(path: Path) -> dict[str, str]:
    """The text that a file's header holds beside its tensors."""
    with reading(path), open(path, "rb") as file:
        metadata = json.loads(_checked_header(file, path)[0][_LENGTH_BYTES:]).get("__metadata__") or {}
    if not isinstance(metadata, dict) or not all(isinstance(text, str) for text in metadata.values()):
        raise FormatError(f"{path} is damaged: its metadata is not text by name. Copy or download it again.")
    return metadata


def with_metadata(content: bytes, metadata: Mapping[str, str]) -> bytes:
    """The bytes of a file with more metadata. The safetensors library would write the names in a random order."""
    if not isinstance(metadata, Mapping):
        raise DTypeError(f"save: metadata is a dict of text by name, got a {type(metadata).__name__}.")
    end = _LENGTH_BYTES + int.from_bytes(content[:_LENGTH_BYTES], "little")
    header = json.loads(content[_LENGTH_BYTES:end])
    for name, text in metadata.items():
        if not isinstance(name, str) or not isinstance(text, str):
            raise DTypeError(
                f"save: metadata holds text by name, but {name!r} has a {type(text).__name__}. "
                "Give each name and value as a str, for example with json.dumps."
            )
        if header["__metadata__"].get(name, text) != text:
            raise ArgumentError(f"save: the metadata {name!r} gives the version of the file. Use another name.")
    header["__metadata__"] = dict(sorted({**header["__metadata__"], **metadata}.items()))
    try:
        head = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    except UnicodeEncodeError:
        raise ArgumentError("save: the metadata has a lone surrogate, which UTF-8 lacks. Use json.dumps.") from None
    head += b" " * (-len(head) % _LENGTH_BYTES)  # so that the tensors stay aligned
    if len(head) > _MAX_HEADER_BYTES:
        raise ArgumentError(f"save: the header would have {len(head):,} bytes, and may have {_MAX_HEADER_BYTES:,}.")
    return b"".join([len(head).to_bytes(_LENGTH_BYTES, "little"), head, memoryview(content)[end:]])


def is_safetensors(path: Path) -> bool:
    """Whether a file begins with a safetensors header, even if the rest has been cut off. May raise OSError."""
    with open(path, "rb") as file:
        return _header(file)[1] is not None


def _header(file: BinaryIO) -> tuple[bytes, int | None]:
    """The bytes that were read, and the size of the data that they describe, or None if they are not a header."""
    head = file.read(_LENGTH_BYTES + 1)
    length = int.from_bytes(head[:_LENGTH_BYTES], "little")
    if not 0 < length <= _MAX_HEADER_BYTES or head[_LENGTH_BYTES:].strip() not in (b"{", b""):
        return head, None
    head += file.read(length - 1)
    try:
        entries = json.loads(head[_LENGTH_BYTES:])
        ends = [int(entry["data_offsets"][1]) for name, entry in entries.items() if name != "__metadata__"]
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError):
        return head, None
    return head, max([0, *ends])


def _checked_header(file: BinaryIO, path: Path) -> tuple[bytes, int]:
    head, data_bytes = _header(file)
    if data_bytes is None:
        if head.startswith(_TORCH_MARKS):
            raise FormatError(
                f"{path} is not a safetensors file. If it comes from torch.save, write it again with "
                "safetensors.torch.save_file(model.state_dict(), path)."
            )
        remedy = "If it is a Git LFS pointer, run `git lfs pull`." if head.startswith(_LFS_MARK) else "Check the path."
        raise FormatError(f"{path} is damaged, or is not a safetensors file: it has no valid header. {remedy}")
    status = os.fstat(file.fileno())
    if stat.S_ISREG(status.st_mode) and status.st_size != len(head) + data_bytes:
        raise FormatError(
            f"{path} is damaged: its header describes {len(head) + data_bytes:,} bytes, and it has {status.st_size:,}. "
            "Copy or download it again."
        )
    return head, data_bytes


def _only_model_in(folder: Path) -> Path:
    for pattern in (f"[!.]*.safetensors{_INDEX_SUFFIX}", "model.safetensors", "[!.]*.safetensors"):
        if len(found := sorted(folder.glob(pattern))) == 1:
            return found[0]
        if found:
            names = ", ".join(path.name for path in found[:10])
            raise FormatError(f"{folder} holds several weight files ({names}). Name one, or the index of the shards.")
    raise MissingFileError(f"{folder} is a folder that holds no .safetensors file. Name a weight file.")


def _read_index(index: Path) -> dict[Path, list[str]]:
    if (size := index.stat().st_size) > _MAX_INDEX_BYTES:
        raise FormatError(f"{index} has {size:,} bytes, and an index of shards may have {_MAX_INDEX_BYTES:,}.")
    try:
        content = json.loads(index.read_bytes())
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{index} is not valid JSON ({error}). Correct it, or download it again.") from None
    files = content.get("weight_map") if isinstance(content, dict) else None
    if not (files and isinstance(files, dict) and all(isinstance(file, str) for file in files.values())):
        raise FormatError(
            f'{index} is not an index of shards, whose "weight_map" gives the file of each tensor. '
            f"Name a .safetensors file, or a .safetensors{_INDEX_SUFFIX} file."
        )
    names_by_file: dict[str, list[str]] = {}
    for name, file in files.items():
        names_by_file.setdefault(file, []).append(name)
    shards: dict[Path, list[str]] = {}
    for file, names in names_by_file.items():
        if (relative := PurePosixPath(file)).is_absolute() or ".." in relative.parts:
            raise FormatError(f"{index} names the shard {file!r}, which is outside its folder. Put the shard in it.")
        if not os.path.isfile(shard := index.parent / relative):
            raise MissingFileError(f"{index} names the shard {file!r}, which is not in its folder. Download it too.")
        shards.setdefault(shard, []).extend(names)
    return shards
