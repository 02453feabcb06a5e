"""Matrix products, distances and convolutions."""

import dataclasses
import functools
from typing import Any

import wholestep as ws
from wholestep._graph.contraction import Conv, rounding_of, rounding_products
from wholestep.torch._rules.operands import arithmetic, is_fixed, per_axis, pulled_back, widened
from wholestep.torch._rules.pointwise import scaled
from wholestep.torch._rules.reductions import norm
from wholestep.torch._rules.registry import Operation, Rule, rule


def bfloat16_products(function: Rule) -> Rule:
    """Mark the products of a rule whose tensors are bfloat16, so that a processor can use its instructions for them."""

    @functools.wraps(function)
    def translate(op: Operation, first: ws.Array, *args: Any, **kwargs: Any) -> Any:
        with rounding_products(first.dtype if first.dtype == ws.bfloat16 else None):
            return function(op, first, *args, **kwargs)

    return translate


@rule("mm", "bmm", "mv", "dot", "vdot")
@bfloat16_products
@arithmetic
def product(op: Operation, a: ws.Array, b: ws.Array) -> Any:
    return a @ b


@rule("addmm", "addmv", "baddbmm", "addbmm")
@bfloat16_products
@arithmetic
def added_product(op: Operation, x: ws.Array, a: ws.Array, b: ws.Array, *, beta: Any = 1, alpha: Any = 1) -> Any:
    """With a `beta` of zero, even a NaN in x is left out."""
    y = scaled((a @ b).sum(axis=0, dtype=a.dtype) if op.name.startswith("addbmm") else a @ b, alpha)
    if isinstance(beta, ws.Array):
        return y + ws.where(beta == 0, 0, x * beta)
    return y if is_fixed(beta, 0) else y + scaled(x, beta)


@rule("_trilinear")
@arithmetic
def trilinear(op: Operation, *args: Any) -> Any:
    """Three operands, the axes that each lacks, and the axes to sum. `nn.Bilinear` and its derivatives use it."""
    operands, lacking, summed = args[:3], args[3:6], args[6]
    letters = "abcdefghijklmnopqrstuvwxyz"[: operands[0].ndim + len(lacking[0])]

    def without(axes: list[int]) -> str:
        return "".join(letter for letter in letters if letter not in [letters[axis] for axis in axes])

    return ws.einsum(f"{','.join(map(without, lacking))}->{without(summed)}", *operands)


@rule("_cdist_forward")
@widened
def cdist(op: Operation, a: ws.Array, b: ws.Array, p: float, compute_mode: Any) -> Any:
    differences = a[..., :, None, :] - b[..., None, :, :]
    return norm(differences, p, (differences.ndim - 1,)) if differences.size else 0


@rule("_cdist_backward")
@widened
def cdist_backward(op: Operation, grad: ws.Array, a: ws.Array, b: ws.Array, p: float, distances: ws.Array) -> Any:
    if not grad.size or not p:
        return 0
    differences, distances = a[..., :, None, :] - b[..., None, :, :], distances[..., None]
    if p == ws.inf:
        slopes = ws.where(ws.abs(differences) == distances, ws.sign(differences), 0)
    else:
        slopes = ws.where(differences == 0, 0, ws.sign(differences) * (ws.abs(differences) / distances) ** (p - 1))
    return (grad[..., None] * slopes).sum(axis=-2)


@dataclasses.dataclass(frozen=True)
class _Filtering:
    """The settings of a convolution of any rank."""

    stride: list[int]
    padding: list[int]
    dilation: list[int]
    transposed: bool
    output_padding: list[int]
    groups: int

    def apply(self, x: ws.Array, weight: ws.Array, shape: tuple[int, ...]) -> ws.Array:
        """`shape` is that of the result."""
        if not x.size or not weight.size:
            return ws.zeros(shape, dtype=x.dtype)
        stride, padding, dilation = (
            per_axis(sizes, x.ndim - 2) for sizes in (self.stride, self.padding, self.dilation)
        )
        role, image = ("input", shape) if self.transposed else ("output", x.shape)
        conv = Conv(role, image, weight.shape, stride, tuple((p, p) for p in padding), dilation, self.groups)
        if self.transposed and conv.output_shape != x.shape:  # the output padding has room for more windows
            x = ws.pad(x, [(0, full - size) for full, size in zip(conv.output_shape, x.shape, strict=True)])
        return ws.Array(dataclasses.replace(conv, operand_dtype=rounding_of(x.dtype))(x._value, weight._value))


@rule("convolution")
@bfloat16_products
@widened
def convolution(op: Operation, x: ws.Array, weight: ws.Array, bias: ws.Array | None, *settings: Any) -> Any:
    y = _Filtering(*settings).apply(x, weight, op.result.shape)
    return y if bias is None else y + bias.reshape(-1, *(1,) * (y.ndim - 2))


@rule("convolution_backward")
@bfloat16_products
@widened
def convolution_backward(
    op: Operation, grad: ws.Array, x: ws.Array, weight: ws.Array, bias_sizes: Any, *rest: Any
) -> Any:
    *settings, _ = rest  # the last says which results are wanted, and the others are dropped
    gradients = pulled_back(lambda x, weight: _Filtering(*settings).apply(x, weight, grad.shape), grad, x, weight)
    return *gradients, grad.sum(axis=(0, *range(2, grad.ndim)))
