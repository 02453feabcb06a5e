"""The bilinear primitives. They stay whole because no scheduler can get them back from multiply-and-sum."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from wholestep._graph import build
from wholestep._graph.core import DType, Flags, Host, Shape, Type, Value, Values, tape
from wholestep._graph.kinds import Bilinear

_OPERANDS = {"output": ("input", "weight"), "input": ("output", "weight"), "weight": ("input", "output")}


@contextlib.contextmanager
def rounding_products(dtype: DType | None) -> Iterator[None]:
    """Have the float32 products that the block makes round their operands to `dtype`. None keeps the outer choice."""
    outer = tape.product_dtype
    tape.product_dtype = outer if dtype is None else dtype
    try:
        yield
    finally:
        tape.product_dtype = outer


def rounding_of(dtype: DType) -> DType | None:
    """The `operand_dtype` of a new product of arrays of this dtype."""
    return tape.product_dtype if dtype == np.float32 and tape.product_dtype != np.float32 else None


@dataclasses.dataclass(frozen=True)
class Product(Bilinear):
    """Sums of products. With an `operand_dtype`, both operands are first rounded to it, but the sums are not.

    The derivatives treat that rounding as exact, and are products that round in the same way.
    """

    operand_dtype: DType | None = dataclasses.field(default=None, kw_only=True)

    def evaluate(self, *operands: Host) -> Host:
        narrow = self.operand_dtype
        return self._multiply(*(x if narrow is None else x.astype(narrow).astype(x.dtype) for x in operands))

    def _multiply(self, a: Host, b: Host) -> Host:
        raise NotImplementedError


class Dot(Product):
    """[*batch, m, k] times [*batch, k, n], with the same batch shape and numeric dtype on both sides."""

    def infer(self, a: Value, b: Value) -> Type:
        assert a.ndim >= 2 and b.type == ((*a.shape[:-2], a.shape[-1], b.shape[-1]), a.dtype), (a.type, b.type)
        return Type((*a.shape[:-1], b.shape[-1]), a.dtype)

    def _multiply(self, a: Host, b: Host) -> Host:
        return np.asarray(np.matmul(a, b), a.dtype)

    def transpose(self, cotangent: Value, position: int, inputs: Values) -> Value:
        other = build.moveaxis(inputs[1 - position], cotangent.ndim - 1, cotangent.ndim - 2)
        return self(cotangent, other) if position == 0 else self(other, cotangent)

    def batch(self, inputs: Values, batched: Flags, size: int) -> Value:
        a, b = inputs
        if all(batched):
            return self(a, b)
        # Against one shared matrix, the examples are more rows or more columns of a single product.
        if batched[0]:
            return _unfold(self(_fold(a, b.ndim - 2), b), size, b.ndim - 2)
        return _unfold(self(a, _fold(b, a.ndim - 1)), size, a.ndim - 1)


@dataclasses.dataclass(frozen=True)
class Conv(Product):
    """A cross-correlation ties three arrays together. `role` names the one that is computed from the other two:

    "output" from (input, weight), "input" from (output, weight) and "weight" from (input, output). The last two are
    the gradients of the first. Inputs and outputs are [batch, channels, *space], and weights are
    [out channels, in channels / groups, *filter].

    With `exact_zeros`, an image that is computed must be exactly 0 wherever the filter meets only zeros. Reverse
    derivatives do not ask for that, since it can take time and their results are seldom compared with anything.
    """

    role: str
    input_shape: Shape
    weight_shape: Shape
    stride: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]  # zeros before and after each spatial axis, never negative
    dilation: tuple[int, ...]
    groups: int
    exact_zeros: bool = dataclasses.field(default=True, kw_only=True)

    @property
    def padded_space(self) -> Shape:
        return tuple(size + sum(pads) for size, pads in zip(self.input_shape[2:], self.padding, strict=True))

    @property
    def output_shape(self) -> Shape:
        axes = zip(self.padded_space, self.weight_shape[2:], self.stride, self.dilation, strict=True)
        space = ((size - (taps - 1) * dilation - 1) // stride + 1 for size, taps, stride, dilation in axes)
        return (self.input_shape[0], self.weight_shape[0], *space)

    def infer(self, a: Value, b: Value) -> Type:
        x, w, y = self.input_shape, self.weight_shape, self.output_shape
        first, second, result = {"output": (x, w, y), "input": (y, w, x), "weight": (x, y, w)}[self.role]
        assert (a.type, b.type) == ((first, a.dtype), (second, a.dtype)), (self, a.type, b.type)
        assert x[1] == w[1] * self.groups and w[0] % self.groups == 0 and min(y[2:]) > 0, self
        return Type(result, a.dtype)

    def _multiply(self, a: Host, b: Host) -> Host:
        batch, groups, (outs, ins) = self.input_shape[0], self.groups, self.weight_shape[:2]
        pixels = math.prod(self.output_shape[2:])
        x_matrix = (batch, groups, ins, pixels)
        w_matrix = (groups, outs // groups, ins)
        y_matrix = (batch, groups, outs // groups, pixels)
        if self.role == "input":
            x = np.zeros((*self.input_shape[:2], *self.padded_space), a.dtype)
            for tap, seen in self._taps():
                x[seen] += (b[tap].reshape(w_matrix).mT @ a.reshape(y_matrix)).reshape(x[seen].shape)
            spans = zip(self.padding, self.input_shape[2:], strict=True)
            return x[(slice(None), slice(None), *(slice(before, before + size) for (before, _), size in spans))]
        x = np.pad(a, ((0, 0), (0, 0), *self.padding))
        if self.role == "weight":
            w = np.zeros(self.weight_shape, a.dtype)
            for tap, seen in self._taps():
                w[tap] = (b.reshape(y_matrix) @ x[seen].reshape(x_matrix).mT).sum(axis=0).reshape(outs, ins)
            return w
        y = np.zeros(y_matrix, a.dtype)
        for tap, seen in self._taps():
            y += b[tap].reshape(w_matrix) @ x[seen].reshape(x_matrix)
        return y.reshape(self.output_shape)

    def transpose(self, cotangent: Value, position: int, inputs: Values) -> Value:
        known = {**dict(zip(_OPERANDS[self.role], inputs, strict=True)), self.role: cotangent}
        role = _OPERANDS[self.role][position]
        return dataclasses.replace(self, role=role, exact_zeros=False)(*(known[name] for name in _OPERANDS[role]))

    def batch(self, inputs: Values, batched: Flags, size: int) -> Value:
        # The examples join an axis that the batched arrays have and the shared one lacks; failing that, the groups.
        operands = dict(zip(_OPERANDS[self.role], inputs, strict=True))
        shared = None if all(batched) else _OPERANDS[self.role][list(batched).index(False)]
        folds = {  # array: (axis, groups)
            "weight": {"input": (0, 1), "output": (0, 1)},
            "input": {"weight": (0, self.groups), "output": (1, self.groups)},
            "output": {"input": (1, self.groups), "weight": (1, 1)},
            None: {"input": (1, 1), "weight": (0, 1), "output": (1, 1)},
        }[shared]
        shapes = {"input": list(self.input_shape), "weight": list(self.weight_shape)}
        for name in shapes.keys() & folds.keys():
            shapes[name][folds[name][0]] *= size
        wider = dataclasses.replace(
            self,
            input_shape=tuple(shapes["input"]),
            weight_shape=tuple(shapes["weight"]),
            groups=self.groups if shared else self.groups * size,
        )
        result = wider(*(_fold(x, *folds[name]) if name in folds else x for name, x in operands.items()))
        return _unfold(result, size, *folds[self.role])

    def _taps(self) -> Iterator[tuple[tuple[slice | int, ...], tuple[slice, ...]]]:
        """For each place in the filter, its index in the weight and the part of the padded input that it sees."""
        both = (slice(None), slice(None))
        for tap in np.ndindex(self.weight_shape[2:]):
            axes = zip(tap, self.dilation, self.stride, self.output_shape[2:], strict=True)
            yield (*both, *tap), (*both, *(slice(k * d, k * d + (n - 1) * s + 1, s) for k, d, s, n in axes))


def _fold(x: Value, axis: int, groups: int = 1) -> Value:
    """[size, ..., groups * n, ...] as [..., groups * size * n, ...]. `axis` does not count the batch axis."""
    size, before, length, after = x.shape[0], x.shape[1 : axis + 1], x.shape[axis + 1], x.shape[axis + 2 :]
    split = build.reshape(x, (size, *before, groups, length // groups, *after))
    return build.reshape(build.moveaxis(split, 0, axis + 1), (*before, size * length, *after))


def _unfold(x: Value, size: int, axis: int, groups: int = 1) -> Value:
    """The inverse of `_fold`."""
    before, length, after = x.shape[:axis], x.shape[axis] // size, x.shape[axis + 1 :]
    split = build.reshape(x, (*before, groups, size, length // groups, *after))
    return build.reshape(build.moveaxis(split, axis + 1, 0), (size, *before, length, *after))
