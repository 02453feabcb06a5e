"""Making and copying tensors. A result takes its shape and dtype from what PyTorch returned."""

from typing import Any

import torch

import wholestep as ws
from wholestep._array import dtypes
from wholestep._array.standins import is_stand_in
from wholestep.torch._numbers import leaves
from wholestep.torch._rules.operands import cast
from wholestep.torch._rules.registry import Operation, function_rule, rule
from wholestep.torch._tensors import Unsupported


@rule("zeros", "zeros_like", "new_zeros", "zero")
@rule("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
def zeros(op: Operation, *args: Any, **options: Any) -> Any:
    return 0


@rule("ones", "ones_like", "new_ones")
def ones(op: Operation, *args: Any, **options: Any) -> Any:
    return 1


@rule("clone", "_to_copy", "scalar_tensor", "lift_fresh_copy")
def same(op: Operation, x: Any, **options: Any) -> Any:
    return cast(x, op.result.dtype)


@rule("copy", "fill", "full", "full_like")
def filled(op: Operation, target: Any, value: Any, non_blocking: bool = False, **options: Any) -> Any:
    return cast(value, op.result.dtype)


@rule("new_full")
def new_full(op: Operation, like: Any, size: Any, value: Any, **options: Any) -> Any:
    return cast(value, op.result.dtype)


def _has_changing_numbers(*args: Any, **options: Any) -> bool:
    return any(map(is_stand_in, leaves(args)))


@function_rule(torch.tensor, torch.as_tensor, when=_has_changing_numbers)
def tensor(op: Operation, data: Any, *args: Any, **options: Any) -> Any:
    return ws.asarray(data, dtype=op.result.dtype)


@rule("arange")
def arange(op: Operation, *limits: Any, **options: Any) -> Any:
    if any(isinstance(limit, ws.Array) for limit in limits):
        raise Unsupported("calls torch.arange with a limit that changes between calls")
    start, _, step = (0, *limits, 1) if len(limits) == 1 else (*limits, 1)[:3]
    if dtypes.kind(op.result.dtype) != "f":
        return ws.arange(op.result.shape[0], dtype=ws.int64) * int(step) + int(start)
    is_whole = all(isinstance(limit, int) for limit in limits)
    return ws.arange(op.result.shape[0], dtype=ws.int64 if is_whole else ws.float64) * step + start


@rule("linspace")
def linspace(op: Operation, start: Any, end: Any, steps: int, **options: Any) -> Any:
    """Each half is measured from its own end, so that both ends are exact."""
    is_float = dtypes.kind(op.result.dtype) == "f"
    dtype = dtypes.working(op.result.dtype) if is_float else ws.float64
    start, end = (cast(cast(limit, op.result.dtype), dtype) for limit in (start, end))
    places, step = ws.arange(steps, dtype=dtype), (end - start) / max(steps - 1, 1)
    return ws.where(places < max(steps // 2, 1), start + step * places, end - step * (steps - 1 - places))


@rule("eye")
def eye(op: Operation, *sizes: int, **options: Any) -> Any:
    return ws.eye(*op.result.shape, dtype=op.result.dtype)
