"""Running totals under any associative operation, in a logarithmic number of array operations."""

from collections.abc import Callable
from typing import TypeVar

from wholestep import tree as trees
from wholestep._array.arguments import as_axis
from wholestep._array.array import Array
from wholestep._array.manipulation import concat, flip, stack
from wholestep._base.errors import ShapeError
from wholestep._base.options import as_bool
from wholestep._transforms.joining import require_same_structure
from wholestep._transforms.parts import Parts, name_of, require_callable

Tree = TypeVar("Tree")


def associative_scan(fn: Callable[[Tree, Tree], Tree], elems: Tree, reverse: bool = False, axis: int = 0) -> Tree:
    """Each slice of `elems` along an axis, combined with all those before it: `a, fn(a, b), fn(fn(a, b), c), ...`.

    `elems` is a tree of arrays that have one size along `axis`. `fn` must be associative. It is given many slices at
    once, with the earlier ones as its first argument, and returns a tree of the same structure and shapes; anything
    else raises `ShapeError`. With `reverse`, the last slice comes first. The work grows in proportion to the length.

    >>> ws.associative_scan(ws.maximum, ws.asarray([1, 3, 2, 5])).tolist()
    [1, 3, 3, 5]
    """
    require_callable(fn, "associative_scan")
    parts, reverse = Parts.all(elems, "associative_scan: elems"), as_bool("associative_scan", "reverse", reverse)
    axes = [as_axis("associative_scan", axis, x.shape) for x in parts.arrays]
    if len({x.shape[along] for x, along in zip(parts.arrays, axes, strict=True)}) != 1:
        raise ShapeError(
            f"associative_scan needs arrays of one size along axis {axis}, got {[x.shape for x in parts.arrays]}. "
            "Broadcast them first."
        )

    def cut(arrays: list[Array], *limits: int | None) -> list[Array]:
        return [x[(*[slice(None)] * along, slice(*limits))] for x, along in zip(arrays, axes, strict=True)]

    def combined(earlier: list[Array], later: list[Array]) -> list[Array]:
        result = Parts.all(fn(*(trees.unflatten(parts.structure, x) for x in (earlier, later))), "associative_scan: fn")
        require_same_structure(result, parts, f"associative_scan: {name_of(fn)} returns", "elems has")
        if (found := [y.shape for y in result.arrays]) != (wanted := [x.shape for x in later]):
            raise ShapeError(
                f"associative_scan: {name_of(fn)} returned the shapes {found} for slices of the shapes {wanted}. "
                f"It is given many slices at once, and must keep them apart along axis {axis}."
            )
        return result.arrays

    def scanned(arrays: list[Array]) -> list[Array]:
        """The totals at the odd places are the running totals of the pairs, and each even place follows one of them."""
        length = arrays[0].shape[axes[0]]
        if length < 2:
            return arrays
        odd = scanned(combined(cut(arrays, 0, length - 1, 2), cut(arrays, 1, None, 2)))
        count = (length - 1) // 2
        paired = cut(odd, count)
        even = combined(paired, cut(arrays, 2, None, 2)) if count else paired
        pieces = zip(cut(arrays, 1), paired, even, cut(odd, count, None), axes, strict=True)
        return [concat([first, _interleaved(a, b, along), last], axis=along) for first, a, b, last, along in pieces]

    def ordered(arrays: list[Array]) -> list[Array]:
        return [flip(x, axis=along) for x, along in zip(arrays, axes, strict=True)] if reverse else arrays

    totals: Tree = trees.unflatten(parts.structure, ordered(scanned(ordered(parts.arrays))))
    return totals


def _interleaved(a: Array, b: Array, axis: int) -> Array:
    return stack([a, b], axis=axis + 1).reshape(*a.shape[:axis], 2 * a.shape[axis], *a.shape[axis + 1 :])
