"""Calling Python from a running program: `debug_print` and `pure_callback`."""

import contextlib
import dataclasses
import string
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import optree

from wholestep._array import dtypes
from wholestep._array.arguments import as_shape
from wholestep._array.array import Array
from wholestep._array.record import NAMESPACE
from wholestep._base.errors import ArgumentError, DTypeError, ShapeError
from wholestep._graph.core import DType, Host, Shape, Type, bind, tape
from wholestep._graph.host import Effect, PureCallback
from wholestep._graph.kinds import merge
from wholestep._transforms.parts import Parts, is_numeric, name_of, require_callable

_VMAP_METHODS = {
    None: "sequential",
    "sequential": "sequential",
    "sequential_unrolled": "sequential",
    "expand_dims": "expand_dims",
    "broadcast_all": "broadcast_all",
}


@dataclasses.dataclass(frozen=True, init=False)
class ShapeDtypeStruct:
    """The shape and dtype of an array, without contents. It describes a result of `pure_callback`."""

    shape: Shape
    dtype: DType

    def __init__(self, shape: int | Sequence[int], dtype: Any) -> None:
        object.__setattr__(self, "shape", as_shape("ShapeDtypeStruct", shape))
        object.__setattr__(self, "dtype", dtypes.as_dtype("ShapeDtypeStruct", dtype))


def debug_print(fmt: str, /, *args: Any, ordered: bool = True, **kwargs: Any) -> None:
    """Print `fmt.format(*args, **kwargs)` when the program runs, with the contents that its arrays then have.

    Lines come in the order of the program: one for each iteration of a loop and each example of a `vmap`, and none
    for a branch that is not taken. That holds whatever `ordered` is. The arguments may be any trees.

    >>> ws.jit(lambda x: ws.debug_print("mean {mean:.2f}", mean=x.mean()))(ws.arange(4.0))
    mean 1.50
    """
    if not isinstance(fmt, str):
        raise DTypeError(
            f'debug_print needs a format string first, got a {type(fmt).__name__}. Write debug_print("{{}}", x).'
        )
    parts = Parts((args, kwargs), lambda leaf: is_numeric(leaf) and type(leaf) not in (int, float))
    filled = _filler(parts)

    def line(formatter: Callable[..., str], arrays: Sequence[Host]) -> str:
        # bfloat16 takes no format such as ".3f", and widening it changes no value.
        positional, named = filled([(x.astype(np.float32) if x.dtype.name == "bfloat16" else x)[()] for x in arrays])
        return formatter(fmt, *positional, **named)

    def write(*arrays: Host) -> list[Host]:
        print(line(str.format, arrays) + "\n", end="", file=sys.stdout, flush=True)
        return []

    try:
        line(_StrictFormatter().format, [np.broadcast_to(np.zeros((), x.dtype), x.shape) for x in parts.values])
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise ArgumentError(
            f"debug_print cannot fill in {fmt!r} ({type(error).__name__}: {error}). Give each argument a field, as in "
            'debug_print("loss {:.3f}", loss), and use no f-string. Only a scalar takes a format such as ":.3f".'
        ) from None
    bind(Effect("debug_print", write, ()), parts.values)


def pure_callback(
    callback: Callable[..., Any], result_shape_dtypes: Any, /, *args: Any, vmap_method: str | None = None, **kwargs: Any
) -> Any:
    """Call `callback(*args, **kwargs)` on NumPy arrays when the program runs, and use its results in the program.

    `result_shape_dtypes` is a tree like the result, whose leaves have a `shape` and a `dtype`: arrays, or
    `ws.ShapeDtypeStruct`s. A result that does not match is an error. The callback must only compute its results, since
    it is not called if they are unused, and `remat` calls it again. It has no derivative, unless `custom_jvp` or
    `custom_vjp` gives it one.

    Under `vmap` it is called for each example in order. With `vmap_method="broadcast_all"` it is called once, with
    the batch as a new first axis of every array. `"expand_dims"` gives unbatched arrays a first axis of size 1 instead.

    >>> inverse = ws.jit(lambda a: ws.pure_callback(np.linalg.inv, ws.ShapeDtypeStruct(a.shape, a.dtype), a))
    >>> inverse(2 * ws.eye(2)).tolist()
    [[0.5, 0.0], [0.0, 0.5]]
    """
    require_callable(callback, "pure_callback")
    if not isinstance(vmap_method, str | None) or vmap_method not in _VMAP_METHODS:
        raise ArgumentError(
            f'pure_callback: vmap_method is "sequential", "expand_dims" or "broadcast_all", got {vmap_method!r}.'
        )
    name, parts = name_of(callback), Parts((args, kwargs))
    templates, structure = optree.tree_flatten(result_shape_dtypes, namespace=NAMESPACE)
    types, filled = tuple(map(_type_of, templates)), _filler(parts)

    def call(*arrays: Host) -> list[Host]:
        positional, named = filled([np.array(x, order="C") for x in arrays])  # the callback may keep or write them
        with _outside_transforms():
            returned = callback(*positional, **named)
        return [_as_result(name, *pair) for pair in zip(_leaves_like(structure, name, returned), types, strict=True)]

    primitive = PureCallback(name, call, types, _VMAP_METHODS[vmap_method])
    return structure.unflatten(map(Array, bind(primitive, [x._as(x.dtype) for x in parts.arrays])))


class _StrictFormatter(string.Formatter):
    """An argument that has no field usually means an f-string, which Python fills in while tracing."""

    def check_unused_args(self, used_args: Any, args: Sequence[Any], kwargs: Any) -> None:
        # A field such as "{.shape}" or "{[0]}" is listed under "".
        if unused := [key for key in (*range(len(args)), *kwargs) if key not in used_args and "" not in used_args]:
            raise ValueError(f"argument {unused[0]!r} is not used")


def _filler(parts: Parts) -> Callable[[Sequence[Any]], Any]:
    """A function that makes the tree with other leaves for its arrays. It keeps none of those arrays alive."""
    structure, flags = parts.structure, parts.flags
    others = merge([None] * len(parts.arrays), flags, parts.leaves)
    return lambda leaves: structure.unflatten(merge(leaves, flags, others))


def _type_of(template: Any) -> Type:
    if not (hasattr(template, "shape") and hasattr(template, "dtype")) or isinstance(template, type):
        raise DTypeError(
            f"pure_callback: result_shape_dtypes holds {template!r}, which has no shape and dtype. "
            "Describe each result with ws.ShapeDtypeStruct(shape, dtype), or with an array like it."
        )
    return Type(as_shape("pure_callback", tuple(template.shape)), dtypes.as_dtype("pure_callback", template.dtype))


def _leaves_like(structure: optree.PyTreeSpec, name: str, returned: Any) -> list[Any]:
    # NumPy returns several results as a named tuple, which a plain tuple or a list may describe.
    if structure.type in (tuple, list) and isinstance(returned, tuple | list):
        returned = structure.type(returned)
    try:
        return structure.flatten_up_to(returned)
    except ValueError:
        found = optree.tree_structure(returned, namespace=NAMESPACE)
        raise ShapeError(
            f"pure_callback: {name} returned the structure {found}, but result_shape_dtypes has {structure}. "
            "Make them the same."
        ) from None


def _as_result(name: str, leaf: Any, wanted: Type) -> Host:
    """A copy of one result. A Python number takes the wanted dtype, if that is of its own kind or a higher one."""
    if type(leaf) in (bool, int, float):
        kinds = {"b": (bool,), "i": (bool, int), "u": (bool, int)}.get(wanted.dtype.kind, (bool, int, float))
        with contextlib.suppress(OverflowError):
            return np.array(leaf, wanted.dtype if type(leaf) in kinds else None)
        return np.array(leaf)
    if not hasattr(leaf, "__array__"):
        raise DTypeError(f"pure_callback: {name} returned a {type(leaf).__name__} for {wanted}. Return a NumPy array.")
    array = np.asarray(leaf)
    return array.astype(array.dtype.newbyteorder("="), order="C")


@contextlib.contextmanager
def _outside_transforms() -> Iterator[None]:
    """Outside `jit`, a callback runs while `grad` is recording. What it does with wholestep is not part of that."""
    outer = dict(vars(tape))
    vars(tape).update(nodes=None, transforms=(), origin=None)
    try:
        yield
    finally:
        vars(tape).update(outer)
