"""Padding arrays to a few sizes, so that a compiled function sees few shapes."""

import numbers
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wholestep import tree as trees
from wholestep._base.errors import ArgumentError, DTypeError, ShapeError
from wholestep.data._order import whole_number

# A smaller size would save less time than its compile costs.
_SMALLEST_DEFAULT_BUCKET = 8


def pad_to_bucket(
    tree: Any,
    buckets: int | Iterable[int] | None = None,
    *,
    axis: int | tuple[int, ...] | Mapping[Any, Any] = 0,
    pad_value: float | Mapping[Any, float] = 0,
) -> tuple[Any, Any]:
    """Pad each array of `tree` along `axis`, to the smallest of `buckets` that holds it. Returns `(padded, masks)`.

    Both are trees like `tree`, of new NumPy arrays. A mask has the padded axes of its array, and is True where the
    entries are real. By default the buckets are the powers of two from 8. A list of numbers counts as an array. Scalars
    and strings are kept as they are, and have None for a mask.

    `axis` may be several axes. `axis` and `pad_value` may also be dicts by path, such as `{"edges": 1, "label": None}`,
    where an axis of None keeps an array as it is. The arrays that a dict leaves out have 0 for both.

    Raises ShapeError if an array is longer than the largest bucket.
    """
    name = "pad_to_bucket"
    sizes = None if buckets is None else bucket_sizes(name, buckets if isinstance(buckets, Iterable) else [buckets])
    leaves, structure = trees.flatten_with_path(tree, is_leaf=_is_list_of_numbers)
    paths = [path for path, _ in leaves]
    options = zip(leaves, _by_path("axis", axis, paths), _by_path("pad_value", pad_value, paths), strict=True)
    pairs = [_padded(f"{name}: {path or 'the array'}", leaf, sizes, *rest) for (path, leaf), *rest in options]
    return structure.unflatten([x for x, _ in pairs]), structure.unflatten([mask for _, mask in pairs])


def bucket_sizes(operation: str, buckets: Iterable[int]) -> list[int]:
    """The sizes that a user gave, checked and in rising order."""
    if sizes := sorted({whole_number(size, f"{operation}: each size in buckets", least=1) for size in buckets}):
        return sizes
    raise ArgumentError(f"{operation}: buckets is empty. Give at least one size, or leave it out.")


def fill_value(subject: str, value: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    """`value` as a scalar of `dtype`. It may be rounded to a float, but not wrapped or truncated to an integer."""
    given = np.asarray(value)
    if given.shape == () and given.dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            converted = given.astype(dtype)
        if dtype.kind not in "biu" or converted == given:
            return converted
    raise ArgumentError(f"{subject} has dtype {dtype}, which cannot hold the pad_value {value!r}. Choose another.")


def narrowed(array: NDArray[Any]) -> NDArray[Any]:
    """An array that NumPy made of Python numbers, in the dtype that `ws.asarray` would give them."""
    if array.dtype == np.float64:
        return array.astype(np.float32)
    if array.dtype == np.int64 and np.array_equal(narrow := array.astype(np.int32), array):
        return narrow
    return array


def _is_list_of_numbers(node: Any) -> bool:
    return isinstance(node, list) and all(
        isinstance(item, numbers.Number | np.bool_) or _is_list_of_numbers(item) for item in node
    )


def _by_path(name: str, option: Any, paths: Sequence[str]) -> list[Any]:
    """The value of an option for each leaf."""
    if not isinstance(option, Mapping):
        return [option] * len(paths)
    given = {str(path): value for path, value in option.items()}
    if unknown := [path for path in given if path not in paths]:
        raise ArgumentError(f"pad_to_bucket: {name} names {unknown[0]!r}, but the tree's paths are {list(paths)}.")
    return [given.get(path, 0) for path in paths]


def _padded(subject: str, leaf: Any, sizes: list[int] | None, axis: Any, value: Any) -> tuple[Any, NDArray[Any] | None]:
    if axis is None or not (isinstance(leaf, list) or getattr(leaf, "ndim", 0) > 0):
        return leaf, None
    array = _as_array(subject, leaf)
    axes = _axes(subject, axis, array.shape)
    shape = [_bucket(subject, size, sizes) if i in axes else size for i, size in enumerate(array.shape)]
    padded = np.full(shape, fill_value(subject, value, array.dtype), array.dtype)
    padded[tuple(map(slice, array.shape))] = array
    mask = np.zeros([shape[i] for i in axes], np.bool_)
    mask[tuple(slice(array.shape[i]) for i in axes)] = True
    return padded, mask


def _as_array(subject: str, leaf: Any) -> NDArray[Any]:
    try:
        array = narrowed(np.asarray(leaf)) if isinstance(leaf, list) else np.asarray(leaf)
    except ValueError:
        raise ShapeError(
            f"{subject} has rows of different lengths. Pad each row by itself, or batch them with data.batches."
        ) from None
    if array.dtype.kind in "OSU":
        raise DTypeError(f"{subject} has dtype {array.dtype}. Turn it into numbers, or give it an axis of None.")
    return array


def _axes(subject: str, axis: Any, shape: tuple[int, ...]) -> list[int]:
    try:
        axes = [operator.index(i) for i in (axis if isinstance(axis, tuple | list) else [axis])]
    except TypeError:
        raise ArgumentError(f"{subject} needs an integer, a tuple of them or None as its axis, got {axis!r}.") from None
    if not all(-len(shape) <= i < len(shape) for i in axes):
        raise ShapeError(f"{subject} has shape {shape}, which lacks axis {axis}. Give each its own, in a dict by path.")
    return sorted({i % len(shape) for i in axes})


def _bucket(subject: str, length: int, sizes: list[int] | None) -> int:
    if sizes is None:
        return 1 << (max(length, _SMALLEST_DEFAULT_BUCKET) - 1).bit_length()
    if length > sizes[-1]:
        raise ShapeError(f"{subject} has length {length}, and the largest bucket is {sizes[-1]}. Add a larger one.")
    return next(size for size in sizes if size >= length)
