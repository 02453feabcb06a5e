"""Weight files: a tree's leaves in safetensors, keyed by dotted path.

`save` is `to_tensors` then `encode`, and `load` is `read_tensors` then `as_model`. Checkpoints use the parts.
"""

import json
import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

from wholestep import tree as trees
from wholestep._array.array import Array
from wholestep._array.creation import asarray
from wholestep._array.record import roles
from wholestep._array.upgrades import upgraded
from wholestep._base.errors import ArgumentError, DTypeError, FormatError, MissingFileError, ShapeError, StorageError
from wholestep._base.files import atomic_write, reading, require_memory
from wholestep._base.weight_files import find_shards, read_safetensors

T = TypeVar("T")

FORMAT_VERSION = 1
# The only metadata: safetensors writes several keys in a random order, and equal weights should give equal files.
_VERSION_KEY = "wholestep.format"
_DTYPES = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
}
_EXACTLY_WIDER = {"float16": ("float32", "float64"), "bfloat16": ("float32", "float64"), "float32": ("float64",)}
# torch.compile and the data-parallel wrappers keep the model that they wrap in these fields.
_WRAPPER_FIELDS = ("_orig_mod", "module")
_NUMBERS = (bool, int, float)


def save(path: str | os.PathLike[str], tree: Any) -> None:
    """Write the arrays of a model, or of any tree, to a safetensors file, each under its dotted path.

    The file appears whole or not at all. Raises StorageError if it cannot be written, and DTypeError for a leaf
    that is neither an array nor a number.
    """
    if not isinstance(path, str | os.PathLike):
        raise DTypeError(f"save takes the path first, got a {type(path).__name__}. Call save(path, tree).")
    content = encode(to_tensors(tree))
    try:
        with atomic_write(Path(path)) as file:
            file.write(content)
    except FileNotFoundError:
        raise MissingFileError(f"Cannot save {path}: there is no folder {Path(path).parent}. Create it.") from None
    except OSError as error:
        raise StorageError(f"Cannot save {path}: {error.strerror or error}.") from error


@overload
def load(path: str | os.PathLike[str], like: None = None) -> dict[str, Array]: ...
@overload
def load(path: str | os.PathLike[str], like: T) -> T: ...
def load(path: str | os.PathLike[str], like: Any = None) -> Any:
    """Read safetensors weights: as a flat dict of arrays, or as a copy of the tree `like` with the file's values.

    `path` is a file, the JSON index of a sharded one, or a folder that holds either. With `like`, names and shapes must
    agree, apart from the prefixes that PyTorch's wrappers add, and a dtype may only widen exactly, as float16 does to
    float32. Otherwise a ShapeError (a DTypeError, if only dtypes differ) lists every mismatch. Raises
    MissingFileError, StorageError, or FormatError for a damaged file.
    """
    return as_model(read_tensors(Path(path)), like, str(path))


def read_tensors(path: Path) -> dict[str, NDArray[Any]]:
    """The tensors of a file or of all its shards, sorted by name."""
    shards = find_shards(path)
    with reading(path):
        if len(shards) > 1:
            require_memory(2 * sum(shard.stat().st_size for shard in shards), f"Loading {path}")
    tensors: dict[str, NDArray[Any]] = {}
    for shard, names in shards.items():
        found = decode(read_safetensors(shard), str(shard))
        if faults := [name for name in names if name not in found] or [name for name in found if name in tensors]:
            fault = "holds {!r}, as another shard does" if faults[0] in found else "lacks {!r}, which the index expects"
            raise FormatError(f"{shard} {fault.format(faults[0])}. Take the index and all its shards from one save.")
        tensors |= found
    return dict(sorted(tensors.items()))


def as_model(tensors: Mapping[str, NDArray[Any]], like: Any, source: str) -> Any:
    """What `load` returns for these tensors. Unlike `match`, it allows what changes no weight's meaning or value."""
    if like is None:
        return {name: asarray(tensor) for name, tensor in tensors.items()}
    leaves = _named_leaves(like)[0]
    renamed = _without_wrappers(tensors, leaves)
    return match({name: _widened(tensor, leaves.get(name)) for name, tensor in renamed.items()}, like, source)


def to_tensors(tree: Any) -> dict[str, NDArray[Any]]:
    """The leaves of `tree` as NumPy arrays by dotted path. They may share memory with the leaves."""
    return {name: np.asarray(leaf) for name, leaf in _named_leaves(tree)[0].items()}


def encode(tensors: Mapping[str, NDArray[Any]]) -> bytes:
    """The bytes of a safetensors file. Equal tensors give equal bytes."""
    import safetensors.numpy

    for name, tensor in tensors.items():
        if name == "__metadata__":
            raise ArgumentError("Cannot save a leaf called __metadata__: safetensors reserves that name. Rename it.")
        if tensor.dtype.name not in _DTYPES.values():
            raise DTypeError(f"Cannot save {name!r}: its dtype is {tensor.dtype}. Use {', '.join(_DTYPES.values())}.")
    # safetensors copies an array's memory as it lies, whatever its strides.
    plain = {name: np.asarray(tensor, _dtype(tensor.dtype.name), order="C") for name, tensor in tensors.items()}
    return safetensors.numpy.save(plain, metadata={_VERSION_KEY: str(FORMAT_VERSION)})


def decode(content: bytes, source: str) -> dict[str, NDArray[Any]]:
    """The tensors in the bytes of a safetensors file, sorted by name. `source` names the file in errors."""
    import safetensors

    try:
        entries = dict(safetensors.deserialize(content))  # type: ignore[no-untyped-call, unused-ignore]
    except safetensors.SafetensorError as error:
        raise FormatError(f"{source} is damaged, or is not a safetensors file ({error}).") from None
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    if (version := (header.get("__metadata__") or {}).get(_VERSION_KEY)) not in (None, str(FORMAT_VERSION)):
        raise FormatError(
            f"{source} has format version {version}, and this release reads {FORMAT_VERSION}. Upgrade wholestep."
        )
    tensors = {}
    for name, entry in sorted(entries.items()):
        if entry["dtype"] not in _DTYPES:
            raise FormatError(f"{source} stores {name!r} as {entry['dtype']}. Convert it to {', '.join(_DTYPES)}.")
        tensors[name] = np.frombuffer(entry["data"], _dtype(_DTYPES[entry["dtype"]])).reshape(entry["shape"])
    return tensors


def match(tensors: Mapping[str, NDArray[Any]], like: T, source: str) -> T:
    """The tree `like` with each leaf replaced by the tensor of its name, or an error that lists every mismatch."""
    leaves, structure = _named_leaves(like)
    tensors, leaves = upgraded(tensors, leaves, roles(like))
    problems, only_dtypes = [], True
    for name in [*leaves, *(name for name in tensors if name not in leaves)]:
        expected, found = _signature(leaves.get(name)), _signature(tensors.get(name))
        if expected != found:
            problems.append(f"  {name}: expected {' '.join(expected)}, the file has {' '.join(found)}")
            only_dtypes &= expected[1:] == found[1:]
    if problems:
        remedy = "Build the model with the file's dtypes" if only_dtypes else "Build the model as it was saved"
        raise (DTypeError if only_dtypes else ShapeError)(
            "\n".join([f"{source} does not fit the model:", *problems, f"{remedy}, or load the file without `like`."])
        )
    values = [
        tensors[name].item() if type(leaf) in _NUMBERS else asarray(tensors[name]) for name, leaf in leaves.items()
    ]
    loaded: T = trees.unflatten(structure, values)
    return loaded


def _without_wrappers(tensors: Mapping[str, NDArray[Any]], leaves: Mapping[str, Any]) -> dict[str, NDArray[Any]]:
    """The tensors under the model's names, where the parts that a wrapper adds are all that sets them apart."""
    for field in _WRAPPER_FIELDS:  # The model may itself have a field of that name.
        if tensors.keys() == {f"{field}.{name}" for name in leaves}:
            return {name: tensors[f"{field}.{name}"] for name in leaves}

    def bare(name: str) -> str:
        return ".".join(part for part in name.split(".") if part not in _WRAPPER_FIELDS)

    absent, extra = [name for name in leaves if name not in tensors], [name for name in tensors if name not in leaves]
    uses = Counter(map(bare, [*absent, *extra]))
    targets = {bare(name): name for name in absent if uses[bare(name)] == 2}
    new_names = {name: target for name in extra if len(target := targets.get(bare(name), name)) < len(name)}
    return {new_names.get(name, name): tensor for name, tensor in tensors.items()}


def _widened(tensor: NDArray[Any], leaf: Any) -> NDArray[Any]:
    wanted = _signature(leaf)[0]
    return tensor.astype(wanted) if wanted in _EXACTLY_WIDER.get(tensor.dtype.name, ()) else tensor


def _named_leaves(tree: Any) -> tuple[dict[str, Any], Any]:
    pairs, structure = trees.flatten_with_path(tree)
    for name, leaf in pairs:
        if not isinstance(leaf, _NUMBERS) and not (hasattr(leaf, "shape") and hasattr(leaf, "dtype")):
            what = f"the leaf {name!r}" if name else "the tree"
            raise DTypeError(f"A weight file holds arrays and numbers, but {what} is a {type(leaf).__name__}.")
    leaves = dict(pairs)
    if len(leaves) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise ArgumentError(f"Two leaves have the path {name!r}, so a weight file cannot hold both. Rename one.")
    return leaves, structure


def _signature(leaf: Any) -> tuple[str, ...]:
    """A leaf's dtype and shape as text, found without reading its values: it may be donated, or on a GPU."""
    if leaf is None:
        return ("no such tensor",)
    if isinstance(leaf, _NUMBERS):
        leaf = np.asarray(leaf)
    return np.dtype(leaf.dtype).name, str(tuple(leaf.shape))


def _dtype(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        import ml_dtypes

        half: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
        return half
    return np.dtype(name)
