"""The table of scalar operations, and the primitives that work on each element alone."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from wholestep._graph import build
from wholestep._graph.core import DType, Flags, Host, Primitive, Tangents, Type, Value, Values
from wholestep._graph.erf import erf
from wholestep._graph.kinds import Elementwise, Linear
from wholestep._graph.partials import PARTIALS

BOOL = np.dtype(np.bool_)


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or dtype.type.__name__ == "bfloat16"


@dataclasses.dataclass(frozen=True)
class ScalarOp:
    arity: int
    kinds: str  # the operands' dtypes, as NumPy's kind letters
    evaluate: Callable[..., Any]
    compares: bool = False


def _divide(x: Host, y: Host) -> Any:
    return np.divide(x, y) if is_float(x.dtype) else np.floor_divide(x - np.fmod(x, y), y)


def _power(x: Host, y: Host) -> Any:
    # NumPy takes a square root when an exponent of 0.5 is broadcast. That gives -0 at -0 and NaN at minus infinity,
    # where a power gives 0 and infinity.
    if (is_half := y == 0.5).any():
        x = np.where(is_half & ((x == 0) | np.isinf(x)), np.abs(x), x)
    return np.power(x, y)


def _logistic(x: Host) -> Any:
    small = np.exp(-np.abs(x))
    return np.where(x < 0, small, np.ones_like(x)) / (1 + small)


SCALAR_OPS = {
    "neg": ScalarOp(1, "fiu", np.negative),
    "abs": ScalarOp(1, "fi", np.abs),
    "floor": ScalarOp(1, "f", np.floor),
    "round": ScalarOp(1, "f", np.rint),  # halves go to even
    "sqrt": ScalarOp(1, "f", np.sqrt),
    "exp": ScalarOp(1, "f", np.exp),
    "expm1": ScalarOp(1, "f", np.expm1),
    "log": ScalarOp(1, "f", np.log),
    "log1p": ScalarOp(1, "f", np.log1p),
    "tanh": ScalarOp(1, "f", np.tanh),
    "logistic": ScalarOp(1, "f", _logistic),
    "erf": ScalarOp(1, "f", erf),
    "sin": ScalarOp(1, "f", np.sin),
    "cos": ScalarOp(1, "f", np.cos),
    "add": ScalarOp(2, "fiu", np.add),  # integers wrap round
    "sub": ScalarOp(2, "fiu", np.subtract),
    "mul": ScalarOp(2, "fiu", np.multiply),
    "div": ScalarOp(2, "fiu", _divide),  # integers round toward zero, and a zero divisor gives 0
    "rem": ScalarOp(2, "fiu", np.fmod),  # has the dividend's sign; an integer zero divisor gives 0
    "pow": ScalarOp(2, "f", _power),
    "atan2": ScalarOp(2, "f", np.arctan2),
    "copysign": ScalarOp(2, "f", np.copysign),
    "max": ScalarOp(2, "fiub", np.maximum),  # NaN if either is
    "min": ScalarOp(2, "fiub", np.minimum),
    "eq": ScalarOp(2, "fiub", np.equal, compares=True),
    "ne": ScalarOp(2, "fiub", np.not_equal, compares=True),
    "lt": ScalarOp(2, "fiub", np.less, compares=True),
    "le": ScalarOp(2, "fiub", np.less_equal, compares=True),
    "not": ScalarOp(1, "iub", np.invert),
    "and": ScalarOp(2, "iub", np.bitwise_and),
    "or": ScalarOp(2, "iub", np.bitwise_or),
    "xor": ScalarOp(2, "iub", np.bitwise_xor),
    "shl": ScalarOp(2, "iu", np.left_shift),  # a count outside the width shifts every bit out
    "shr": ScalarOp(2, "iu", np.right_shift),  # keeps the sign of a signed dtype
    "select": ScalarOp(3, "fiub", np.where),  # the first operand is the boolean condition
}


@dataclasses.dataclass(frozen=True)
class Map(Elementwise):
    """One scalar operation on arrays of one shape and dtype. Nothing broadcasts or promotes at this level."""

    op: str

    def infer(self, *inputs: Value) -> Type:
        op, last = SCALAR_OPS[self.op], inputs[-1]
        shape, dtype = last.shape, last.dtype
        assert len(inputs) == op.arity, (self, len(inputs))
        expected = BOOL if self.op == "select" else dtype
        for x in inputs:
            assert x.shape == shape and x.dtype == expected, (self, [x.type for x in inputs])
            expected = dtype
        assert ("f" if is_float(dtype) else dtype.kind) in op.kinds, (self, dtype)
        return Type(shape, BOOL if op.compares else dtype)

    def evaluate(self, *inputs: Host) -> Any:
        op = SCALAR_OPS[self.op]
        return np.asarray(op.evaluate(*inputs), BOOL if op.compares else inputs[-1].dtype)

    def jvp(self, inputs: Values, output: Value, tangents: Tangents) -> Value | None:
        if self.op == "select":
            return self(inputs[0], build.or_zeros(tangents[1], output), build.or_zeros(tangents[2], output))
        pairs = zip(PARTIALS[self.op], tangents, strict=True)
        return build.total(partial(t, output, *inputs) for partial, t in pairs if partial and t is not None)

    def vjp(self, inputs: Values, output: Value, cotangent: Value, wanted: Flags) -> Tangents:
        # The Jacobian is diagonal, and so it is its own transpose.
        pairs = zip(PARTIALS[self.op], wanted, strict=True)
        return [partial(cotangent, output, *inputs) if partial and want else None for partial, want in pairs]


@dataclasses.dataclass(frozen=True)
class Cast(Elementwise, Linear):
    """Convert to another dtype. From float to integer it rounds toward zero, saturates, and takes NaN to 0."""

    keeps_lineage: ClassVar[bool] = True
    dtype: DType

    def infer(self, x: Value) -> Type:
        return Type(x.shape, self.dtype)

    def evaluate(self, x: Host) -> Host:
        if self.dtype.type.__name__ == "bfloat16" and x.dtype.itemsize >= 4 and x.dtype != np.float32:
            return _rounded_to_odd(x).astype(self.dtype)
        if not (is_float(x.dtype) and self.dtype.kind in "iu"):
            return x.astype(self.dtype)
        limits, wide = np.iinfo(self.dtype), x.astype(np.float64)
        inside = np.where(np.isnan(wide) | (wide >= limits.max), 0, np.maximum(wide, limits.min)).astype(self.dtype)
        return np.where(wide >= limits.max, self.dtype.type(limits.max), inside)

    def transpose(self, cotangent: Value, position: int, inputs: Values) -> Value:
        return build.cast(cotangent, inputs[0].dtype)


def _rounded_to_odd(x: Host) -> Host:
    """`x` as float32, with the last bit set unless it is exact. Rounding that again gives what one rounding would.

    Before release 0.7, ml_dtypes reaches bfloat16 through the nearest float32, which may be a tie where `x` is none.
    """
    nearest = x.astype(np.float32)
    back = Cast(x.dtype).evaluate(nearest)
    is_beyond = np.where(x < 0, back < x, back > x)
    return np.asarray((nearest.view(np.uint32) - is_beyond) | (back != x), np.uint32).view(np.float32)


@dataclasses.dataclass(frozen=True)
class Bitcast(Elementwise):
    """The same bits as another dtype of the same width."""

    differentiable: ClassVar[bool] = False
    dtype: DType

    def infer(self, x: Value) -> Type:
        assert x.dtype.itemsize == self.dtype.itemsize and BOOL not in (x.dtype, self.dtype), (self, x.dtype)
        return Type(x.shape, self.dtype)

    def evaluate(self, x: Host) -> Host:
        return x.view(self.dtype)


@dataclasses.dataclass(frozen=True)
class Literal(Primitive):
    """A scalar constant. It is held as bytes, so that NaN equals itself and -0.0 differs from 0.0."""

    bits: bytes
    dtype: DType

    @classmethod
    @np.errstate(over="ignore")
    def of(cls, number: Any, dtype: DType) -> "Literal":
        return cls(np.asarray(number, dtype).tobytes(), dtype)

    @property
    def number(self) -> Any:
        return self.evaluate().item()

    def infer(self) -> Type:
        return Type((), self.dtype)

    def evaluate(self) -> Host:
        return np.frombuffer(self.bits, self.dtype).reshape(())


@dataclasses.dataclass(frozen=True)
class Iota(Primitive):
    """The vector 0, 1, ..., size - 1."""

    size: int
    dtype: DType

    def infer(self) -> Type:
        return Type((self.size,), self.dtype)

    def evaluate(self) -> Host:
        return np.arange(self.size).astype(self.dtype, copy=False)
