"""Weight norm and spectral norm, in which a layer computes one of its weights from other arrays.

The layer moves to a subclass where the weight is a property. So it keeps its other fields, and their paths.
"""

import copyreg
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import wholestep as ws
from wholestep._array import record
from wholestep._base.errors import ArgumentError, StateError
from wholestep.nn import _arguments
from wholestep.nn._arguments import cast, widened
from wholestep.nn._conv import ConvTranspose1d, ConvTranspose2d, ConvTranspose3d
from wholestep.nn._distances import normalize
from wholestep.nn._editing import freeze
from wholestep.nn._module import Buffer, Module, Shapes
from wholestep.nn._scope import is_training, update_buffer

_Layer = TypeVar("_Layer", bound=Module)

# Inference before any training relies on these, as in PyTorch's `parametrizations.spectral_norm`.
_FIRST_POWER_ITERATIONS = 15


def weight_norm(layer: _Layer, name: str = "weight", axis: int | None = 0) -> _Layer:
    """A copy of a layer whose array `name` is `g * v / norm(v)`. It trains `{name}_g` and `{name}_v` in its place.

    There is a norm for each index along `axis`. With None, or as in PyTorch -1, there is one for the whole array. The
    weight starts with the value that it had.

    >>> [path for path, _ in ws.tree.leaves_with_path(nn.weight_norm(nn.Linear(3, 2)))]
    ['bias', 'weight_g', 'weight_v']
    """
    weight = _weight_of("weight_norm", layer, name)
    axis = None if axis in (None, -1) else _arguments.axis_of("weight_norm", axis, weight)
    fields = {f"{name}_g": cast(_norms(widened(weight), axis), weight.dtype), f"{name}_v": weight}
    return _moved(layer, _subclass(type(layer), _weight_norm_members, name, axis), name, fields)


def _norms(x: ws.Array, axis: int | None) -> ws.Array:
    others = tuple(other for other in range(x.ndim) if other != axis)
    return ws.linalg.vector_norm(x, axis=others, keepdims=axis is not None)


def _weight_norm_members(base: type[Module], name: str, axis: int | None) -> dict[str, Any]:
    def weight(layer: Module) -> ws.Array:
        size, direction = getattr(layer, f"{name}_g"), getattr(layer, f"{name}_v")
        norms = _norms(wide := widened(direction), axis)
        # A row of zeros, such as an embedding's padding, has no direction and stays zero.
        return cast(wide * (widened(size) / ws.where(norms == 0, 1, norms)), direction.dtype)

    return {name: property(weight), "_shapes": _shapes_with(base, name, f"{name}_v")}


def spectral_norm(
    layer: _Layer,
    name: str = "weight",
    n_power_iterations: int = 1,
    eps: float = 1e-12,
    axis: int | None = None,
    *,
    key: ws.Array | None = None,
) -> _Layer:
    """A copy of a layer whose array `name` is `{name}_orig` divided by an estimate of its largest singular value.

    The array is read as a matrix with a row for each index along `axis`, by default that of the outputs. Each call in
    training refines the singular vectors, which are the buffers `{name}_u` and `{name}_v`, so keep the model that
    `nn.apply` returns.

    >>> layer = nn.spectral_norm(nn.Linear(3, 1))
    >>> round(float(ws.square(layer.weight).sum()), 4)
    1.0
    """
    operation = "spectral_norm"
    weight = _weight_of(operation, layer, name)
    if axis is None:
        axis = 1 if isinstance(layer, ConvTranspose1d | ConvTranspose2d | ConvTranspose3d) else 0
    axis, eps = _arguments.axis_of(operation, axis, weight), _arguments.number(operation, "eps", eps)
    iterations = _arguments.count(operation, "n_power_iterations", n_power_iterations)
    matrix = _matrix(ws.stop_gradient(weight), axis)
    start = ws.random.normal(ws.random.next_key() if key is None else key, matrix.shape[:1], dtype=matrix.dtype)
    left, right = _power_iteration(matrix, start, _FIRST_POWER_ITERATIONS, eps)
    fields = {f"{name}_orig": weight, f"{name}_u": Buffer(left), f"{name}_v": Buffer(right)}
    return _moved(layer, _subclass(type(layer), _spectral_norm_members, name, axis, iterations, eps), name, fields)


def _matrix(weight: ws.Array, axis: int) -> ws.Array:
    rows = ws.moveaxis(widened(weight), axis, 0)
    return rows.reshape(len(rows), math.prod(rows.shape[1:]))


def _power_iteration(matrix: ws.Array, left: ws.Array, iterations: int, eps: float) -> tuple[ws.Array, ws.Array]:
    """Better estimates of the first left and right singular vectors."""

    def unit(vector: ws.Array) -> ws.Array:
        # A matrix of zeros would give a vector of zeros, from which no later iteration could recover.
        return normalize(ws.where((vector == 0).all(), 1, vector), axis=0, eps=eps)

    for _ in range(iterations):
        right = unit(left @ matrix)
        left = unit(matrix @ right)
    return left, right


def _spectral_norm_members(base: type[Module], name: str, axis: int, iterations: int, eps: float) -> dict[str, Any]:
    def parts(layer: Module) -> list[ws.Array]:
        return [getattr(layer, f"{name}_{suffix}") for suffix in ("orig", "u", "v")]

    def weight(layer: Module) -> ws.Array:
        original, left, right = parts(layer)
        value = ws.stop_gradient(left) @ (_matrix(original, axis) @ ws.stop_gradient(right))
        return cast(widened(original) / ws.where(value == 0, 1, value), original.dtype)

    def call(layer: Module, *args: Any, **kwargs: Any) -> Any:
        if is_training():
            original, left, _ = map(ws.stop_gradient, parts(layer))
            left, right = _power_iteration(_matrix(original, axis), left, iterations, eps)
            update_buffer(layer, f"{name}_u", left)
            update_buffer(layer, f"{name}_v", right)
        return base.__call__(layer, *args, **kwargs)

    return {name: property(weight), "__call__": call, "_shapes": _shapes_with(base, name, f"{name}_orig")}


def _weight_of(operation: str, layer: Module, name: str) -> ws.Array:
    if not isinstance(layer, Module):
        raise ArgumentError(f"{operation} takes a layer, such as nn.Linear(3, 2), got {layer!r}.")
    fields = vars(layer)
    if "_create" in fields:
        raise StateError(f"{operation} needs the weights of its {type(layer).__name__}. Give the layer its input size.")
    arrays = [field for field, x in fields.items() if isinstance(x, ws.Array) and field not in layer._layout.buffers]
    if name not in arrays:
        raise ArgumentError(
            f"{operation} found no weight {name!r} in a {type(layer).__name__}, which has "
            f"{', '.join(arrays) or 'none of its own'}. Pass the layer that holds the weight, and its name."
        )
    return _arguments.floating(fields[name])


def _shapes_with(base: type[Module], old: str, new: str) -> Callable[[Module], Shapes]:
    return lambda layer: {new if field == old else field: shape for field, shape in base._shapes(layer).items()}


def _moved(layer: _Layer, kind: type, name: str, fields: Mapping[str, Any]) -> _Layer:
    """A copy of the layer as a `kind`, with `fields` in the place of its array `name`."""
    copy: _Layer = ws.tree.map(lambda leaf: leaf, layer)
    with record.reopened(copy):
        delattr(copy, name)
        for field, value in fields.items():
            setattr(copy, field, value)
        object.__setattr__(copy, "__class__", kind)
    return freeze(copy, *fields) if name in layer._layout.frozen else copy


class _Made(type(Module)):  # type: ignore[misc]
    """The type of the subclasses. They have no name to import, so one is pickled as the call that makes it."""


@functools.cache
def _subclass(base: type[Module], members: Callable[..., dict[str, Any]], *settings: Any) -> type:
    recipe = {"__module__": base.__module__, "_recipe": (base, members, *settings)}
    kind: type = _Made(base.__name__, (base,), members(base, *settings) | recipe)
    return kind


def _pickled(kind: Any) -> Any:
    return (_subclass, kind._recipe) if "_recipe" in vars(kind) else kind.__qualname__


copyreg.pickle(_Made, _pickled)
