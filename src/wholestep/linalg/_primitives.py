"""The host calls through which a program reaches LAPACK. All inputs and results have the same leading axes."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

from wholestep._array import dtypes
from wholestep._array.array import Array
from wholestep._array.creation import eye, tril, triu, zeros
from wholestep._array.manipulation import broadcast_to
from wholestep._array.products import matmul
from wholestep._graph import build
from wholestep._graph.core import Flags, Host, Shape, Tangents, Type, Value, Values, bind
from wholestep._graph.host import HostCall
from wholestep.linalg import _lapack


@dataclasses.dataclass(frozen=True)
class Factorisation(HostCall):
    """A routine of `_lapack`, by name. The functions that apply it supply its derivative."""

    differentiable: ClassVar[bool] = False
    mergeable: ClassVar[bool] = True
    routine: str
    options: tuple[bool, ...]
    results: tuple[Type, ...]  # for one matrix

    def infer(self, a: Value, *others: Value) -> list[Type]:
        return [Type((*a.shape[:-2], *shape), dtype) for shape, dtype in self.results]

    def evaluate(self, *inputs: Host) -> Any:
        with _lapack.one_thread():
            return getattr(_lapack, self.routine)(*inputs, *self.options)

    def batch(self, inputs: Values, batched: Flags, size: int) -> Values:
        return bind(self, build.all_batched(inputs, batched, size))


def factorise(routine: str, a: Array, shapes: Sequence[Shape], *options: bool) -> list[Array]:
    """The results of a routine, which have these shapes for one matrix. If a is empty, they are identities."""
    if a.size:
        call = Factorisation(routine, options, tuple(Type(shape, a.dtype) for shape in shapes))
        return [Array(y) for y in bind(call, [a._value])]
    units = [eye(*shape, dtype=a.dtype) if len(shape) == 2 else zeros(shape, dtype=a.dtype) for shape in shapes]
    return [broadcast_to(unit, a.shape[:-2] + unit.shape) for unit in units]


def lu_factors(a: Array) -> Values:
    """What `Solve` needs beside a. Equal calls are merged, so `solve` and `slogdet` of one matrix share them."""
    return bind(Factorisation("lu", (), (Type(a.shape[-2:], a.dtype), Type(a.shape[-1:], dtypes.int32))), [a._value])


@dataclasses.dataclass(frozen=True)
class Solve(HostCall):
    """The x of `a @ x = b`, or of `a.mT @ x = b`. Its inputs are a, the `lu_factors` of a "general" a, and b.

    Of a "lower" or "upper" matrix, only that triangle is read. Each derivative solves with the same factors again.
    """

    mergeable: ClassVar[bool] = True
    form: str
    transposed: bool = False

    def infer(self, *inputs: Value) -> Type:
        return inputs[-1].type

    def evaluate(self, a: Host, *others: Host) -> Host:
        with _lapack.one_thread():
            if self.form == "general":
                return _lapack.solve_with_lu(others[0], others[1], others[2], self.transposed)
            return _lapack.solve_triangular(a, others[0], self.form == "lower", self.transposed)

    def jvp(self, inputs: Values, output: Value, tangents: Tangents) -> Value | None:
        change = None
        if tangents[0] is not None:
            a_dot = self._read_part(Array(tangents[0]))
            change = (-matmul(a_dot.mT if self.transposed else a_dot, Array(output)))._value
        total = build.total([tangents[-1], change])
        return total and self(*inputs[:-1], total)

    def vjp(self, inputs: Values, output: Value, cotangent: Value, wanted: Flags) -> Tangents:
        of_b, of_a = Solve(self.form, not self.transposed)(*inputs[:-1], cotangent), None
        if wanted[0]:
            left, right = map(Array, (output, of_b) if self.transposed else (of_b, output))
            of_a = self._read_part(matmul(-left, right.mT))._value
        return [of_a, *[None] * (len(inputs) - 2), of_b if wanted[-1] else None]

    def batch(self, inputs: Values, batched: Flags, size: int) -> Value:
        if any(batched[:-1]):
            return self(*build.all_batched(inputs, batched, size))
        # The examples share a matrix, so their right-hand sides become more columns of one system.
        b = build.moveaxis(inputs[-1], 0, inputs[-1].ndim - 1)
        x = self(*inputs[:-1], build.reshape(b, (*b.shape[:-2], b.shape[-2] * size)))
        return build.moveaxis(build.reshape(x, b.shape), b.ndim - 1, 0)

    def _read_part(self, x: Array) -> Array:
        return x if self.form == "general" else tril(x) if self.form == "lower" else triu(x)


def solved(form: str, a: Array, b: Array, *, transposed: bool = False, factors: Values | None = None) -> Array:
    """`Solve`, for arrays of one floating dtype whose leading axes are equal."""
    if not b.size:
        return b
    if factors is None:
        factors = lu_factors(a) if form == "general" else []
    return Array(Solve(form, transposed)(a._value, *factors, b._value))
