"""Casting a model, which leaves its buffers in float32."""

from typing import Any, TypeVar

import wholestep as ws
from wholestep._array import dtypes, record
from wholestep._graph.scalar import is_float
from wholestep.nn._parameters import float_dtype

_Model = TypeVar("_Model")


def cast(model: _Model, dtype: Any) -> _Model:
    """A copy of a model whose floating weights, frozen ones included, have this dtype.

    Buffers follow it to float32 or float64, and never to half precision, in which running statistics stop moving.
    """
    return _with_dtypes(model, float_dtype("nn.cast", dtype))


def with_wide_buffers(model: _Model) -> _Model:
    """The model with any buffers of half precision, such as `ws.tree.map` can make, in float32."""
    return _with_dtypes(model, None)


def _with_dtypes(model: _Model, dtype: Any) -> _Model:
    def converted(leaf: Any, role: str) -> Any:
        if not (hasattr(leaf, "dtype") and is_float(leaf.dtype)):
            return leaf
        wanted = leaf.dtype if dtype is None else dtype
        wanted = dtypes.working(wanted) if role == "buffer" else wanted
        return leaf if leaf.dtype == wanted else ws.astype(leaf, wanted)

    leaves, structure = ws.tree.flatten(model)
    return ws.tree.unflatten(structure, map(converted, leaves, record.roles(model)))  # type: ignore[no-any-return]
