"""Adapters for the libraries that cannot take an Array through the array API standard alone."""

import functools
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from wholestep._array import dtypes
from wholestep._array.array import Array
from wholestep._base.imports import after_import


def install() -> None:
    """Adapt each library when the program has imported it."""
    after_import("einops._backends", _add_einops_backend)
    after_import("array_api_extra", _copy_in_array_api_extra)


@functools.cache  # The cache keeps the class alive, since einops finds it only among the subclasses of its base.
def _einops_backend(base: Any) -> type:
    xp = sys.modules["wholestep"]

    class Backend(base):  # type: ignore[misc]
        framework_name = "wholestep"

        def is_appropriate_type(self, tensor: Any) -> bool:
            return isinstance(tensor, Array)

        def is_float_type(self, x: Array) -> bool:
            return dtypes.kind(x.dtype) == "f"

        def to_numpy(self, x: Array) -> Any:
            return np.asarray(x)

        def stack_on_zeroth_dimension(self, tensors: Sequence[Array]) -> Any:
            return xp.stack(tensors)

        def concat(self, tensors: Sequence[Array], axis: int) -> Any:
            return xp.concat(tensors, axis=axis)

        def add_axis(self, x: Array, new_position: int) -> Any:
            return xp.expand_dims(x, new_position)

        def tile(self, x: Array, repeats: Sequence[int]) -> Any:
            return xp.tile(x, repeats)

        def einsum(self, pattern: str, *operands: Array) -> Any:
            return xp.einsum(pattern, *operands)

    return Backend


def _add_einops_backend(backends: ModuleType) -> None:
    if hasattr(backends, "AbstractBackend"):
        _einops_backend(backends.AbstractBackend)


def _copy_in_array_api_extra(extra: ModuleType) -> None:
    """Its `at`, on which its other functions are built, assigns to any array but JAX's. Ours get a changed copy."""
    if (assigning := getattr(getattr(extra, "at", None), "_op", None)) is None:
        return

    @functools.wraps(assigning)
    def update(self: Any, kind: Any, in_place: Any, combine: Callable[..., Any], y: Any, /, **options: Any) -> Any:
        x, index = self._x, self._idx
        if not isinstance(x, Array) or options.get("copy") is False:
            return assigning(self, kind, in_place, combine, y, **options)
        method = getattr(x.at[index], kind.value, None)
        return method(y) if method else x.at[index].set(combine(x[index], y).astype(x.dtype))

    extra.at._op = update
