"""Weight files: a tree's leaves in safetensors, keyed by dotted path.

`save` is `to_tensors` then `encode`, and `load` is `read_tensors` then `as_model`. Checkpoints use the parts.
"""

import dataclasses
import json
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

from wholestep import tree as trees
from wholestep._array.array import Array
from wholestep._array.creation import asarray
from wholestep._array.record import roles
from wholestep._array.upgrades import upgraded
from wholestep._base.errors import ArgumentError, DTypeError, FormatError, MissingFileError, ShapeError, StorageError
from wholestep._base.files import atomic_write, reading, require_memory
from wholestep._base.weight_files import find_shards, read_metadata, read_safetensors, with_metadata
from wholestep._base.weight_names import Rename, likely_rename, listed, renamed, without_wrappers

T = TypeVar("T")
Source: TypeAlias = str | os.PathLike[str] | Mapping[str, Any]

FORMAT_VERSION = 1
_VERSION_KEY = "wholestep.format"
_DTYPES = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
}
_EXACTLY_WIDER = {"float16": ("float32", "float64"), "bfloat16": ("float32", "float64"), "float32": ("float64",)}
_NUMBERS = (bool, int, float)
_MAX_MISMATCHES_LISTED = 10


@dataclasses.dataclass(frozen=True)
class LoadReport:
    """What `load_partial` did with each tensor, by dotted path. Printed, it takes a few lines.

    The model keeps its own values at the paths in `missing`, `mismatched` and `skipped`.

    >>> _, report = ws.load_partial({"weight": np.ones((1, 2), np.float32)}, like=nn.Linear(2, 1))
    >>> report.loaded, report.missing
    (('weight',), ('bias',))
    """

    loaded: tuple[str, ...]
    missing: tuple[str, ...]  # in the model, and not in the file
    unexpected: tuple[str, ...]  # in the file, and not in the model
    mismatched: tuple[str, ...]  # in both, with different shapes
    skipped: tuple[str, ...]  # in both with the same shape, and named in `skip`

    def __str__(self) -> str:
        left_out = {
            "not in the file": self.missing,
            "of another shape in the file": self.mismatched,
            "skipped": self.skipped,
            "not in the model": self.unexpected,
        }
        total = len(self.loaded) + len(self.missing) + len(self.mismatched) + len(self.skipped)
        lines = [f"  {len(names)} {reason}: {listed(names)}" for reason, names in left_out.items() if names]
        return "\n".join([f"Loaded {len(self.loaded)} of the model's {total} tensors.", *lines])


def save(path: str | os.PathLike[str], tree: Any, *, metadata: Mapping[str, str] | None = None) -> None:
    """Write the arrays of a model, or of any tree, to a safetensors file. The file appears whole or not at all.

    Args:
        path: The file to write.
        tree: The model or tree. Each array is stored under its dotted path, as in a PyTorch `state_dict`.
        metadata: Text by name, which goes into the file's header for `ws.load_metadata` and for other libraries.

    Raises:
        MissingFileError: The file's folder does not exist.
        StorageError: The file cannot be written.
        DTypeError: A leaf is neither an array nor a number, or the metadata is not text.

    Example:
        >>> ws.save("model.safetensors", nn.Linear(3, 2))
        >>> list(ws.load("model.safetensors"))
        ['bias', 'weight']
    """
    if not isinstance(path, str | os.PathLike):
        raise DTypeError(f"save takes the path first, got a {type(path).__name__}. Call save(path, tree).")
    content = encode(to_tensors(tree), metadata)
    try:
        with atomic_write(Path(path)) as file:
            file.write(content)
    except FileNotFoundError:
        raise MissingFileError(f"Cannot save {path}: there is no folder {Path(path).parent}. Create it.") from None
    except OSError as error:
        raise StorageError(f"Cannot save {path}: {error.strerror or error}.") from error


@overload
def load(path: Source, like: None = None, *, rename: Rename | None = None) -> dict[str, Array]: ...
@overload
def load(path: Source, like: T, *, rename: Rename | None = None) -> T: ...
def load(path: Source, like: Any = None, *, rename: Rename | None = None) -> Any:
    """Read safetensors weights, into a model or as a dict of arrays.

    Args:
        path: A file, the JSON index of a sharded file, a folder that holds either, or a flat dict of arrays.
        like: A model or tree with the same names and shapes, apart from the prefixes that PyTorch's wrappers add. Its
            dtypes may be wider than the file's only where that is exact, as from float16 to float32.
        rename: Changes the file's names first. It is a function from a name to a name, or a dict that replaces whole
            parts of names wherever they stand. A new part of "" removes the old one, and an old part of "" adds a
            prefix.

    Returns:
        A copy of `like` with the file's values. Without `like`, a flat dict of arrays by dotted path.

    Raises:
        ShapeError: The names or shapes differ from those of `like`. The message describes the mismatches.
        DTypeError: Only the dtypes differ.
        MissingFileError: There is no such file.
        StorageError: The file cannot be read.
        FormatError: The file is damaged.

    Example:
        >>> ws.save("model.safetensors", nn.Linear(3, 2, bias_init=nn.init.ones))
        >>> ws.load("model.safetensors", like=nn.Linear(3, 2)).bias.tolist()
        [1.0, 1.0]
        >>> list(ws.load({"bert.norm.gamma": np.ones(2)}, rename={"bert": "", "gamma": "weight"}))
        ['norm.weight']
    """
    tensors, source = _tensors_of(path)
    return as_model(renamed(tensors, rename), like, source)


def load_partial(
    path: Source, like: T, *, skip: str | Sequence[str] | None = None, rename: Rename | None = None
) -> tuple[T, LoadReport]:
    """Read part of a weight file into a copy of `like`. Returns the copy, and a report of what was left out.

    `skip` names what to leave out, of the model and of the renamed file, by dotted paths with `*` for any text.
    Everything else must then fit, as for `load`. Without `skip`, every tensor whose name and shape fit is loaded, and
    it is a ShapeError if there is none. A path that matches nothing is a NotFoundError. The other arguments and errors
    are those of `load`.

    >>> saved = dict(ws.tree.leaves_with_path({"body": nn.Linear(3, 4), "head": nn.Linear(4, 1000)}))
    >>> model, report = ws.load_partial(saved, like={"body": nn.Linear(3, 4), "head": nn.Linear(4, 2)}, skip="head")
    >>> report.mismatched
    ('head.weight', 'head.bias')
    """
    tensors, source = _tensors_of(path)
    return as_part_of_model(renamed(tensors, rename), like, source, skip)


def load_metadata(path: str | os.PathLike[str]) -> dict[str, str]:
    """The metadata of a weight file, without reading its tensors. It is empty if the file has none.

    `path` is as for `load`, and the metadata of shards is merged. Raises MissingFileError, StorageError or FormatError.

    >>> ws.save("model.safetensors", nn.Linear(2, 1), metadata={"unit": "metres"})
    >>> ws.load_metadata("model.safetensors")
    {'unit': 'metres'}
    """
    merged: dict[str, str] = {}
    for shard in find_shards(Path(path)):
        metadata = read_metadata(shard)
        _require_version(metadata.pop(_VERSION_KEY, None), str(shard))
        merged |= metadata
    return merged


def _tensors_of(path: Source) -> tuple[dict[str, NDArray[Any]], str]:
    """The tensors that the first argument of `load` stands for, and what errors call it."""
    if isinstance(path, Mapping):
        return {name: np.asarray(asarray(tensor)) for name, tensor in path.items()}, "The dict of weights"
    if not isinstance(path, str | os.PathLike):
        raise DTypeError(f"load takes the path first, got a {type(path).__name__}. Call load(path, like=model).")
    return read_tensors(Path(path)), str(path)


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
    tensors = without_wrappers(tensors, leaves)
    return match({name: _widened(tensor, leaves.get(name)) for name, tensor in tensors.items()}, like, source)


def as_part_of_model(
    tensors: Mapping[str, NDArray[Any]], like: T, source: str, skip: str | Sequence[str] | None = None
) -> tuple[T, LoadReport]:
    """What `load_partial` returns for these tensors."""
    from wholestep.nn._paths import select

    if like is None:
        raise ArgumentError("load_partial needs the model to load into, as like=. For a dict of arrays, use ws.load.")
    leaves, structure = _named_leaves(like)
    tensors = without_wrappers(tensors, leaves)
    shared = [name for name in leaves if name in tensors]
    fitting = {name for name in shared if _signature(leaves[name])[1] == _signature(tensors[name])[1]}
    if skip is not None:
        left_out = select("load_partial", list({**leaves, **tensors}), [skip] if isinstance(skip, str) else skip)
    else:  # If nothing fits, nothing is left out, so that the error describes the differences.
        left_out = {*leaves, *tensors} - fitting if fitting else set()
    wanted = {name: leaf for name, leaf in leaves.items() if name not in left_out}
    taken = {name: _widened(tensor, leaves.get(name)) for name, tensor in tensors.items() if name not in left_out}
    role_of = dict(zip(leaves, roles(like), strict=True))
    values = _fitted(taken, wanted, [role_of[name] for name in wanted], source)
    report = LoadReport(
        loaded=tuple(wanted),
        missing=tuple(name for name in leaves if name not in tensors),
        unexpected=tuple(name for name in tensors if name not in leaves),
        mismatched=tuple(name for name in shared if name not in fitting),
        skipped=tuple(name for name in shared if name in fitting and name in left_out),
    )
    return trees.unflatten(structure, list((leaves | values).values())), report


def to_tensors(tree: Any) -> dict[str, NDArray[Any]]:
    """The leaves of `tree` as NumPy arrays by dotted path. They may share memory with the leaves."""
    return {name: np.asarray(leaf) for name, leaf in _named_leaves(tree)[0].items()}


def encode(tensors: Mapping[str, NDArray[Any]], metadata: Mapping[str, str] | None = None) -> bytes:
    """The bytes of a safetensors file. Equal tensors and metadata give equal bytes."""
    import safetensors.numpy

    for name, tensor in tensors.items():
        if name == "__metadata__":
            raise ArgumentError("Cannot save a leaf called __metadata__: safetensors reserves that name. Rename it.")
        if tensor.dtype.name not in _DTYPES.values():
            raise DTypeError(f"Cannot save {name!r}: its dtype is {tensor.dtype}. Use {', '.join(_DTYPES.values())}.")
    # safetensors copies an array's memory as it lies, whatever its strides.
    plain = {name: np.asarray(tensor, _dtype(tensor.dtype.name), order="C") for name, tensor in tensors.items()}
    content = safetensors.numpy.save(plain, metadata={_VERSION_KEY: str(FORMAT_VERSION)})
    return content if metadata is None else with_metadata(content, metadata)


def decode(content: bytes, source: str) -> dict[str, NDArray[Any]]:
    """The tensors in the bytes of a safetensors file, sorted by name. `source` names the file in errors."""
    import safetensors

    try:
        entries = dict(safetensors.deserialize(content))  # type: ignore[no-untyped-call, unused-ignore]
    except safetensors.SafetensorError as error:
        raise FormatError(f"{source} is damaged, or is not a safetensors file ({error}).") from None
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    _require_version((header.get("__metadata__") or {}).get(_VERSION_KEY), source)
    tensors = {}
    for name, entry in sorted(entries.items()):
        if entry["dtype"] not in _DTYPES:
            raise FormatError(f"{source} stores {name!r} as {entry['dtype']}. Convert it to {', '.join(_DTYPES)}.")
        tensors[name] = np.frombuffer(entry["data"], _dtype(_DTYPES[entry["dtype"]])).reshape(entry["shape"])
    return tensors


def _require_version(version: str | None, source: str) -> None:
    if version not in (None, str(FORMAT_VERSION)):
        raise FormatError(
            f"{source} has format version {version}, and this release reads {FORMAT_VERSION}. Upgrade wholestep."
        )


def match(tensors: Mapping[str, NDArray[Any]], like: T, source: str) -> T:
    """The tree `like` with each leaf replaced by the tensor of its name, or an error that describes the mismatches."""
    leaves, structure = _named_leaves(like)
    loaded: T = trees.unflatten(structure, list(_fitted(tensors, leaves, roles(like), source).values()))
    return loaded


def _fitted(
    tensors: Mapping[str, NDArray[Any]], leaves: Mapping[str, Any], leaf_roles: list[str], source: str
) -> dict[str, Any]:
    """The new value of each leaf."""
    tensors, leaves = upgraded(tensors, leaves, leaf_roles)
    signatures = {name: (_signature(leaves.get(name)), _signature(tensors.get(name))) for name in {**leaves, **tensors}}
    if mismatches := {name: (expected, found) for name, (expected, found) in signatures.items() if expected != found}:
        raise _misfit(mismatches, source)
    return {
        name: tensors[name].item() if type(leaf) in _NUMBERS else asarray(tensors[name])
        for name, leaf in leaves.items()
    }


def _misfit(mismatches: Mapping[str, tuple[tuple[str, ...], tuple[str, ...]]], source: str) -> Exception:
    """The error for the signatures that the model expects and the file has. Its remedy is its last line."""
    details = {
        name: f"{name}: expected {' '.join(expected)}, the file has {' '.join(found)}"
        for name, (expected, found) in mismatches.items()
    }
    absent = dict.fromkeys(name for name, (_, found) in mismatches.items() if found == _signature(None))
    extra = dict.fromkeys(name for name, (expected, _) in mismatches.items() if expected == _signature(None))
    lines = list(details.values())
    if len(lines) > _MAX_MISMATCHES_LISTED:
        different = [name for name in mismatches if name not in absent and name not in extra]
        kinds = {"not in the file": absent, "not in the model": extra, "of another shape or dtype": different}
        lines = [f"{len(names)} {kind}: {listed(names)}" for kind, names in kinds.items() if names]
        lines += [f"For example, {details[name]}" for name in different[:1]]
    only_dtypes = all(expected[1:] == found[1:] for expected, found in mismatches.values())
    if only_dtypes:
        remedy = "Build the model with the file's dtypes, or load the file without `like`."
    elif rename := likely_rename(absent, extra):
        remedy = f"The names differ by a prefix: pass rename={rename!r}. To leave tensors out, use ws.load_partial."
    else:
        remedy = "Build the model as it was saved, pass rename=, or leave tensors out with ws.load_partial(skip=...)."
    message = "\n".join([f"{source} does not fit the model:", *(f"  {line}" for line in lines), remedy])
    return DTypeError(message) if only_dtypes else ShapeError(message)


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
