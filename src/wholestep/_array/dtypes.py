"""The dtypes, which are NumPy's, and what can be asked about them."""

import builtins
import dataclasses
from typing import Any, TypeAlias

import numpy as np

from wholestep._base.errors import ArgumentError, DTypeError
from wholestep._graph.core import DType
from wholestep._graph.scalar import is_float

DTypeLike: TypeAlias = DType | type | str

bool: DType = np.dtype(np.bool_)
int8: DType = np.dtype(np.int8)
int16: DType = np.dtype(np.int16)
int32: DType = np.dtype(np.int32)
int64: DType = np.dtype(np.int64)
uint8: DType = np.dtype(np.uint8)
uint16: DType = np.dtype(np.uint16)
uint32: DType = np.dtype(np.uint32)
uint64: DType = np.dtype(np.uint64)
float16: DType = np.dtype(np.float16)
float32: DType = np.dtype(np.float32)
float64: DType = np.dtype(np.float64)
bfloat16: DType  # made by __getattr__, so that ml_dtypes is imported only by programs that use it

STANDARD = (bool, int8, int16, int32, int64, uint8, uint16, uint32, uint64, float32, float64)
DEFAULTS = {"b": bool, "i": int32, "f": float32}
_NATIVE = {dtype: dtype for dtype in (*STANDARD, float16)}
_PYTHON: dict[type, DType] = {builtins.bool: bool, int: int32, float: float32}
_KINDS = {
    "bool": "b",
    "signed integer": "i",
    "unsigned integer": "u",
    "integral": "iu",
    "real floating": "f",
    "complex floating": "",
    "numeric": "iuf",
}


def __getattr__(name: str) -> DType:
    if name != "bfloat16":
        raise AttributeError(name)
    import ml_dtypes

    dtype: DType = np.dtype(ml_dtypes.bfloat16)
    return dtype


def kind(dtype: DType) -> str:
    """NumPy's letter for the dtype: b, i, u or f."""
    return "f" if dtype.kind == "V" and is_float(dtype) else dtype.kind


def as_dtype(operation: str, dtype: Any) -> DType:
    """The supported dtype that `dtype` names, in native byte order. Python's int and float mean the defaults."""
    if isinstance(dtype, type) and dtype in _PYTHON:
        return _PYTHON[dtype]
    if isinstance(dtype, str) and dtype == "bfloat16":
        return __getattr__(dtype)
    try:
        found = None if dtype is None else np.dtype(dtype)
    except (TypeError, ValueError):
        found = None
    if found is not None:
        if (native := _NATIVE.get(found if found.isnative else found.newbyteorder("="))) is not None:
            return native
        if found.name == "bfloat16":
            return __getattr__(found.name)
    raise DTypeError(
        f"{operation} does not support the dtype {dtype if found is None else found.name!r}. "
        "Use bool, int8 to int64, uint8 to uint64, float16, bfloat16, float32 or float64."
    )


def working(dtype: DType) -> DType:
    """The dtype that arithmetic on `dtype` is done in: 16-bit floats are for storage, and compute as float32."""
    return float32 if dtype.itemsize == 2 and kind(dtype) == "f" else dtype


def floating(dtype: DType) -> DType:
    """The dtype of a result that must be floating."""
    return dtype if kind(dtype) == "f" else float32


def join(a: DType, b: DType) -> DType | None:
    """The dtype that two promote to, if there is one. A float beside an integer keeps its width."""
    if a == b:
        return a
    kinds = kind(a) + kind(b)
    if kinds == "ff":
        return float64 if float64 in (a, b) else float32
    if "f" in kinds:
        return a if kinds[0] == "f" else b
    joined = np.promote_types(a, b)
    return None if joined.kind == "f" else joined


def holds(dtype: DType, number: int) -> builtins.bool:
    """Whether an integer dtype has this value."""
    bits = 8 * dtype.itemsize
    return -(1 << bits - 1) <= number < 1 << bits - 1 if dtype.kind == "i" else 0 <= number < 1 << bits


def position_dtype(size: int) -> DType:
    """The dtype for positions among so many elements, and for counts of them: int32 if it holds them."""
    return int32 if holds(int32, size) else int64


@dataclasses.dataclass(frozen=True)
class FloatInfo:
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType


@dataclasses.dataclass(frozen=True)
class IntegerInfo:
    bits: int
    max: int
    min: int
    dtype: DType


def finfo(type: Any, /) -> FloatInfo:
    """The limits of a floating dtype, or of an array's: bits, eps, max, min, smallest_normal and dtype."""
    dtype = dtype_of("finfo", type)
    if kind(dtype) != "f":
        raise DTypeError(f"finfo needs a floating dtype, got {dtype}. Use iinfo for integers.")
    if dtype.kind == "f":
        info = np.finfo(dtype)
    else:
        import ml_dtypes

        info = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    return FloatInfo(info.bits, float(info.eps), float(info.max), float(info.min), float(info.smallest_normal), dtype)


def iinfo(type: Any, /) -> IntegerInfo:
    """The limits of an integer dtype, or of an array's: bits, max, min and dtype."""
    dtype = dtype_of("iinfo", type)
    if dtype.kind not in "iu":
        raise DTypeError(f"iinfo needs an integer dtype, got {dtype}. Use finfo for floats.")
    info = np.iinfo(dtype)
    return IntegerInfo(info.bits, info.max, info.min, dtype)


def isdtype(dtype: DTypeLike, kind: DTypeLike | tuple[DTypeLike, ...]) -> builtins.bool:
    """Whether `dtype` is of a kind, or of any in a tuple of them.

    A kind is a dtype, "bool", "signed integer", "unsigned integer", "integral", "real floating" or "numeric".
    """
    checked = as_dtype("isdtype", dtype)
    return any([_is_kind(checked, one) for one in (kind if isinstance(kind, tuple) else (kind,))])  # noqa: C419


def can_cast(from_: Any, to: DTypeLike, /) -> builtins.bool:
    """Whether promotion takes a dtype, or an array's, to `to` without crossing between bool, integer and float."""
    source, target = dtype_of("can_cast", from_), as_dtype("can_cast", to)
    joined = join(source, target)
    return joined is not None and joined == target and kind(source) + kind(target) in ("bb", "ii", "ui", "uu", "ff")


def dtype_of(operation: str, array_or_dtype: Any) -> DType:
    is_array = hasattr(array_or_dtype, "dtype") and not isinstance(array_or_dtype, type)
    return as_dtype(operation, array_or_dtype.dtype if is_array else array_or_dtype)


def _is_kind(dtype: DType, name: DTypeLike) -> builtins.bool:
    if not isinstance(name, str):
        return dtype == as_dtype("isdtype", name)
    if name not in _KINDS:
        raise ArgumentError(f"isdtype does not know the kind {name!r}. Use a dtype, or one of {list(_KINDS)}.")
    return kind(dtype) in _KINDS[name]
