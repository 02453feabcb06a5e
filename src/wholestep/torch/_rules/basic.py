"""Making tensors, arithmetic and products."""

from typing import Any

import torch

import wholestep as ws
from wholestep.torch._rules.registry import Operation, function_rule, rule


def _as_result(op: Operation, x: Any) -> ws.Array:
    return ws.asarray(x, dtype=op.result.dtype)


@rule(
    "zeros", "zeros_like", "zero", "empty", "empty_like", "empty_strided", "new_zeros", "new_empty", "new_empty_strided"
)
def zeros(op: Operation, *args: Any, **options: Any) -> Any:
    return 0


@rule("ones", "ones_like", "new_ones")
def ones(op: Operation, *args: Any, **options: Any) -> Any:
    return 1


@rule("clone", "_to_copy", "scalar_tensor")
def same(op: Operation, x: Any, **options: Any) -> Any:
    return x


@function_rule(torch.tensor, torch.as_tensor)
def tensor(op: Operation, data: Any, **options: Any) -> Any:
    return _as_result(op, data)


@rule("copy", "fill", "full", "full_like")
def second(op: Operation, x: Any, value: Any, *args: Any, **options: Any) -> Any:
    return value


@rule("add")
def add(op: Operation, x: Any, y: Any, alpha: Any = 1) -> Any:
    return x + y if isinstance(alpha, int | float) and alpha == 1 else x + _as_result(op, y) * alpha


@rule("sub")
def sub(op: Operation, x: Any, y: Any, alpha: Any = 1) -> Any:
    return x - y if isinstance(alpha, int | float) and alpha == 1 else x - _as_result(op, y) * alpha


@rule("mul")
def mul(op: Operation, x: Any, y: Any) -> Any:
    return x * y


@rule("div.Tensor", "div.Scalar", "div.ScalarList", "div.List")
def div(op: Operation, x: Any, y: Any) -> Any:
    return x / y


@rule("pow")
def power(op: Operation, x: Any, y: Any) -> Any:
    return x**y


@rule("sqrt")
def sqrt(op: Operation, x: Any) -> Any:
    return ws.sqrt(x)


@rule("relu")
def relu(op: Operation, x: Any) -> Any:
    return ws.maximum(x, 0)


@rule("threshold_backward")
def threshold_backward(op: Operation, grad: Any, x: Any, threshold: Any) -> Any:
    return ws.where(x <= threshold, 0, grad)


@rule("lerp")
def lerp(op: Operation, start: Any, end: Any, weight: Any) -> Any:
    return start + (end - start) * weight


@rule("addcmul")
def addcmul(op: Operation, x: Any, a: Any, b: Any, value: Any = 1) -> Any:
    return x + value * a * b


@rule("addcdiv")
def addcdiv(op: Operation, x: Any, a: Any, b: Any, value: Any = 1) -> Any:
    return x + value * a / b


@rule("mm", "bmm")
def mm(op: Operation, a: Any, b: Any) -> Any:
    return a @ b


@rule("addmm")
def addmm(op: Operation, bias: Any, a: Any, b: Any, *, beta: Any = 1, alpha: Any = 1) -> Any:
    return (a @ b) * alpha + bias * beta


@rule("sum")
def total(op: Operation, x: Any, axes: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    return ws.sum(x, axis=tuple(axes) if axes and x.ndim else None, keepdims=keepdim, dtype=op.result.dtype)


@rule("mean")
def mean(op: Operation, x: Any, axes: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    return ws.mean(_as_result(op, x), axis=tuple(axes) if axes and x.ndim else None, keepdims=keepdim)
