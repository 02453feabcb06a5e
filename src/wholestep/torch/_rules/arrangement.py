"""Joining, padding and reordering tensors, and the derivatives of taking their parts."""

from typing import Any

import wholestep as ws
from wholestep.torch._rules.operands import at_axis, cast, pulled_back, widened
from wholestep.torch._rules.registry import Operation, rule


@rule("cat")
def cat(op: Operation, tensors: list[ws.Array], dim: int = 0) -> Any:
    return ws.concat([cast(x, op.result.dtype) for x in tensors if x.size], axis=dim)


@rule("stack")
def stack(op: Operation, tensors: list[ws.Array], dim: int = 0) -> Any:
    return ws.stack([cast(x, op.result.dtype) for x in tensors], axis=dim)


@rule("flip")
def flip(op: Operation, x: ws.Array, dims: list[int]) -> Any:
    return ws.flip(x, axis=tuple(dims)) if x.ndim else x


@rule("roll")
def roll(op: Operation, x: ws.Array, shifts: list[int], dims: Any = ()) -> Any:
    return ws.roll(x, tuple(shifts), axis=tuple(dims)) if dims and x.ndim else ws.roll(x.reshape(-1), shifts[0])


@rule("repeat")
def repeat(op: Operation, x: ws.Array, repeats: list[int]) -> Any:
    return ws.tile(x, tuple(repeats))


@rule("tril")
def tril(op: Operation, x: ws.Array, diagonal: int = 0) -> Any:
    return ws.tril(x, k=diagonal)


@rule("triu")
def triu(op: Operation, x: ws.Array, diagonal: int = 0) -> Any:
    return ws.triu(x, k=diagonal)


@rule("slice_backward")
def slice_backward(op: Operation, grad: ws.Array, sizes: list[int], dim: int, start: int, end: int, step: int) -> Any:
    return ws.zeros(sizes, dtype=grad.dtype).at[at_axis(dim % len(sizes), slice(start, end, step))].set(grad)


@rule("select_backward")
def select_backward(op: Operation, grad: ws.Array, sizes: list[int], dim: int, index: int) -> Any:
    return ws.zeros(sizes, dtype=grad.dtype).at[at_axis(dim % len(sizes), index)].set(grad)


@rule("slice_scatter")
def slice_scatter(
    op: Operation, x: ws.Array, part: ws.Array, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Any:
    return x.at[at_axis(dim % x.ndim, slice(start, end, step))].set(cast(part, x.dtype))


@rule("select_scatter")
def select_scatter(op: Operation, x: ws.Array, part: ws.Array, dim: int, index: int) -> Any:
    return x.at[at_axis(dim % x.ndim, index)].set(cast(part, x.dtype))


def _padded(x: ws.Array, pad: list[int], mode: Any, value: Any = 0) -> ws.Array:
    """`pad` has the widths before and after each axis, starting from the last. A negative width cuts."""
    pairs = [(0, 0)] * (x.ndim - len(pad) // 2) + list(zip(pad[-2::-2], pad[::-2], strict=True))
    kept = tuple(slice(max(-before, 0), min(after, 0) or None) for before, after in pairs)
    return ws.pad(x, [(max(before, 0), max(after, 0)) for before, after in pairs], mode, constant_values=value)[kept]


@rule("constant_pad_nd")
def constant_pad(op: Operation, x: ws.Array, pad: list[int], value: Any = 0) -> Any:
    is_zero = not isinstance(value, ws.Array) and value == 0
    return _padded(x, pad, "constant", 0 if is_zero else cast(value, x.dtype)) if x.ndim else x


def _enter_padding(name: str, mode: str) -> None:
    def backward(op: Operation, grad: ws.Array, x: ws.Array, pad: list[int]) -> Any:
        return pulled_back(lambda x: _padded(x, pad, mode), grad, x)

    for rank in (1, 2, 3):
        rule(f"{name}_pad{rank}d")(lambda op, x, pad: _padded(x, pad, mode))
        rule(f"{name}_pad{rank}d_backward")(widened(backward))


_enter_padding("reflection", "reflect")
_enter_padding("replication", "edge")
