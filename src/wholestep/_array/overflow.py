"""Sums and products of integers that never wrap round unnoticed.

A sum of booleans or narrow integers gets a dtype that holds any sum of so many terms. Every other total keeps the dtype
that the array API standard gives it, so that it can be added to a loop's carry or a saved count, and is checked when it
is computed.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from wholestep._array import dtypes
from wholestep._graph import build
from wholestep._graph.build import apply
from wholestep._graph.core import DType, Value
from wholestep._graph.indexing import Check

Adder: TypeAlias = Callable[[Value, DType], Value]  # adds up an array in a dtype, and wraps round

_HALF_BITS = 32  # of a 64-bit integer


def total_dtype(dtype: DType) -> DType:
    """The standard's dtype for a sum or product of booleans or integers."""
    return dtype if dtype.itemsize >= 4 else dtypes.uint32 if dtype.kind == "u" else dtypes.int32


def exact_sum(operation: str, x: Value, terms: int, add: Adder) -> Value:
    """The sums that `add` takes, each of at most `terms` booleans or integers."""
    dtype = total_dtype(x.dtype)
    if x.dtype.itemsize < 4:
        ends = (0, 1) if x.dtype == dtypes.bool else (dtypes.iinfo(x.dtype).min, dtypes.iinfo(x.dtype).max)
        return add(x, dtype if all(dtypes.holds(dtype, terms * end) for end in ends) else dtypes.int64)
    if terms <= 1:
        return add(x, dtype)
    if dtype.itemsize == 4:
        wide = add(x, dtypes.int64)
        total = build.cast(wide, dtype)
        wrapped = apply("ne", build.cast(total, dtypes.int64), wide)
    else:
        # The upper and lower halves have room to be added apart, which gives the true upper bits of the total.
        total = add(x, dtype)
        carry = apply("shr", add(apply("and", x, (1 << _HALF_BITS) - 1), dtypes.uint64), _HALF_BITS)
        upper = apply("add", add(apply("shr", x, _HALF_BITS), dtype), build.cast(carry, dtype))
        wrapped = apply("ne", apply("shr", total, _HALF_BITS), upper)
    remedy = f"Pass dtype=ws.{_wider(dtype)}, or dtype=ws.{dtype} for a total that wraps round on overflow."
    return checked(total, wrapped, f"{operation} has a total that {dtype} cannot hold. {remedy}")


def exact_product(operation: str, x: Value, multiply: Callable[[Value], Value]) -> Value:
    """The products that `multiply` takes of booleans or integers."""
    dtype = total_dtype(x.dtype)
    if x.dtype == dtypes.bool:
        return multiply(build.cast(x, dtype))
    remedy = f"Pass dtype=ws.{_wider(dtype)}, or dtype=ws.{dtype} for a product that wraps round on overflow."
    return _estimated(operation, multiply, [build.cast(x, dtype)], remedy)


def exact_contraction(operation: str, contract: Callable[..., Value], factors: Sequence[Value]) -> Value:
    """`contract(*factors)`, a sum of products of integers that have one dtype."""
    remedy = f"Widen an operand first, with ws.asarray(x, dtype=ws.{_wider(factors[0].dtype)})."
    return _estimated(operation, contract, factors, remedy)


def _estimated(operation: str, compute: Callable[..., Value], operands: Sequence[Value], remedy: str) -> Value:
    """Check a result against its estimate in float32. Wrapping moves it by the dtype's whole range, or a multiple."""
    result = compute(*operands)
    estimate = compute(*(build.cast(x, dtypes.float32) for x in operands))
    distance = apply("abs", apply("sub", estimate, build.cast(result, dtypes.float32)))
    # An estimate of NaN is a zero factor times an overflow, so the result is 0 and right.
    wrapped = apply("lt", 2.0 ** (8 * result.dtype.itemsize - 1), distance)
    return checked(result, wrapped, f"{operation} has a result that {result.dtype} cannot hold. {remedy}")


def checked(result: Value, wrapped: Value, message: str) -> Value:
    """The result, which cannot be used without making sure that no element has wrapped round."""
    zeros = Check(0, 1, message)(build.cast(wrapped, dtypes.int32))
    return apply("add", result, build.cast(zeros, result.dtype))


def _wider(dtype: DType) -> DType:
    return dtypes.float64 if dtype.itemsize == 8 else dtypes.int64
