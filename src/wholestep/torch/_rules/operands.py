"""What many rules share: PyTorch's promotion of dtypes, its reading of axes, and derivatives of forward formulas."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

import wholestep as ws
from wholestep._array import dtypes
from wholestep._graph.core import DType
from wholestep.torch._numbers import mapped
from wholestep.torch._rules.registry import Operation, Rule
from wholestep.torch._tensors import DTYPES

_TORCH_DTYPES = {ours: theirs for theirs, ours in DTYPES.items()}


def is_float(x: Any) -> bool:
    return isinstance(x, ws.Array) and dtypes.kind(x.dtype) == "f"


def is_fixed(number: Any, value: float) -> bool:
    """Whether a number has this value on every call, so that a term can be left out."""
    return not isinstance(number, ws.Array) and number == value


def cast(x: Any, dtype: DType) -> ws.Array:
    """A tensor or a number in a dtype. A float wraps round into a narrow integer, where `astype` would saturate."""
    if (is_float(x) or isinstance(x, float)) and dtype.kind in "iu" and dtype.itemsize < 4:
        x = ws.astype(x, ws.int32)
    return ws.astype(x, dtype, copy=False)


def promoted(*operands: Any) -> list[ws.Array]:
    """Two operands in their common dtype, to which a number or a tensor with no axes adds only its kind."""

    def example(x: Any) -> Any:
        if not isinstance(x, ws.Array):
            return x
        return (
            x.dtype.type(0).item()
            if x._weak
            else torch.empty((0,) * x.ndim, dtype=_TORCH_DTYPES[x.dtype], device="meta")
        )

    dtype = DTYPES[torch.result_type(*map(example, operands))]
    return [cast(x, dtype) for x in operands]


def widened(function: Rule) -> Rule:
    """Give a rule its tensors of half precision as float32. The result is rounded once."""

    def widen(x: Any) -> Any:
        return cast(x, dtypes.working(x.dtype)) if is_float(x) and not x._weak else x

    @functools.wraps(function)
    def translate(op: Operation, *args: Any, **kwargs: Any) -> Any:
        return function(op, *mapped(widen, args), **mapped(widen, kwargs))

    return translate


def arithmetic(function: Rule) -> Rule:
    """Give a rule all its tensors in the dtype in which its result is computed. For booleans that is int32."""

    @functools.wraps(function)
    def translate(op: Operation, *args: Any, **kwargs: Any) -> Any:
        dtype = ws.int32 if op.result.dtype == ws.bool else dtypes.working(op.result.dtype)
        # An in-place operation computes in the dtype of its widest operand, and then narrows the result.
        peers = [x for x in args if isinstance(x, ws.Array) and x.ndim and dtypes.kind(x.dtype) == dtype.kind]
        dtype = ws.result_type(dtype, *peers)

        def convert(x: Any) -> Any:
            if isinstance(x, ws.Array):
                return x if x._weak and dtypes.kind(x.dtype) == dtype.kind == "f" else cast(x, dtype)
            if isinstance(x, int) and dtype.kind != "f" and not dtypes.holds(dtype, x):
                return cast(x, dtype)
            return int(x) if isinstance(x, bool) else x

        return function(op, *map(convert, args), **mapped(convert, kwargs))

    return translate


def along(x: ws.Array, dim: int) -> tuple[ws.Array, int]:
    """A tensor and one of its axes, counted from the front. A scalar counts as a vector of one element."""
    x = x if x.ndim else x.reshape(1)
    return x, dim % x.ndim


def axes_of(x: ws.Array, dims: int | Sequence[int] | None) -> tuple[int, ...]:
    """The axes that a reduction removes. An empty list means all of them."""
    dims = [dims] if isinstance(dims, int) else dims
    return tuple(sorted(dim % x.ndim for dim in dims)) if dims and x.ndim else tuple(range(x.ndim))


def at_axis(axis: int, key: Any) -> tuple[Any, ...]:
    """An index that applies to one axis."""
    return (*[slice(None)] * axis, key)


def per_axis(values: int | Sequence[int], rank: int) -> tuple[int, ...]:
    """A setting such as a stride, which may be given once for all the spatial axes."""
    values = [values] if isinstance(values, int) else values
    return tuple(values) * (rank if len(values) == 1 else 1)


def pulled_back(forward: Callable[..., ws.Array], grad: ws.Array, *inputs: ws.Array) -> Any:
    """The gradients of a formula's inputs. The compiler merges or drops the repeated forward pass."""
    output, pullback = ws.vjp(forward, *inputs)
    return pullback(cast(grad, output.dtype).reshape(output.shape))
