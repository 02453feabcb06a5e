"""The array type. Its methods are short ways to call the functions in the modules beside this one.

A *weak* array stands for a Python number: it takes the dtype of whatever it meets. A weak float has to be exact beside
float64, and yet must not bring float64 into a float32 program, which some devices could not run. So one that comes
straight from Python holds a float64 `_value` that is cast on first use, and one computed from weak operands alone is
computed twice, as a float32 `_value` and a float64 `_wide`. Tracing drops whichever goes unused. For the
operators between Python numbers alone, see `python_numbers`.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

import numpy as np

from wholestep._array import dlpack, dtypes, reading
from wholestep._array.arguments import Axes, ShapeLike
from wholestep._array.dtypes import DTypeLike
from wholestep._base.errors import ArgumentError, DonatedError, DTypeError, ShapeError, TraceError
from wholestep._base.observing import PLAIN_TYPES, unobserved_if_plain
from wholestep._base.spelling import Size, explained, missing
from wholestep._graph import build, varying
from wholestep._graph.core import DType, Host, Shape, Value, tape

API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12")
_Operator: TypeAlias = Callable[["Array", "ArrayLike"], "Array"]


def _operators(python: Callable[..., Any], find: Callable[[], Callable[..., Array]]) -> tuple[_Operator, _Operator]:
    """A binary operator and its reflection. `find` gives their function on arrays, which does not exist yet."""

    @unobserved_if_plain
    def forward(self: Array, other: ArrayLike, /) -> Any:
        return _operate(python, find(), self, other) if isinstance(other, _OPERANDS) else NotImplemented

    @unobserved_if_plain
    def reflected(self: Array, other: ArrayLike, /) -> Any:
        return _operate(python, find(), other, self) if isinstance(other, _OPERANDS) else NotImplemented

    return forward, reflected


def _operate(python: Callable[..., Any], function: Callable[..., Array], *operands: Any) -> Array:
    for x in operands:
        if type(x) is Array and x._exact is None:
            return function(*operands)
    result = python_numbers.python_operator(python, *operands)
    return function(*operands) if result is None else result


class Array:
    """An immutable array. Make one with `asarray`, `zeros` and the like, not by calling this class."""

    __slots__ = ("__weakref__", "_exact", "_value", "_weak", "_wide")
    __array_priority__ = 100  # so that NumPy's operators defer to ours

    def __init__(self, value: Value, weak: bool = False, *, wide: Value | None = None, exact: Any = None) -> None:
        if not isinstance(value, Value):
            raise DTypeError(f"Array cannot be called on a {type(value).__name__}. Make an array with ws.asarray.")
        self._value = value
        self._weak = weak
        self._wide = wide
        self._exact = exact

    @property
    def shape(self) -> Shape:
        return self._value.shape

    @property
    def dtype(self) -> DType:
        return dtypes.float32 if self._weak and self._value.dtype == dtypes.float64 else self._value.dtype

    @property
    def ndim(self) -> int:
        return len(self._value.shape)

    @property
    def size(self) -> int:
        return Size(self._value.size)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def device(self) -> str:
        """The name of the device that holds the contents: "cpu" unless they are in a GPU's memory."""
        backend = getattr(self._value.data, "backend", None)
        return "cpu" if backend is None else str(backend.name)

    @property
    def T(self) -> Array:
        """The array with its axes reversed."""
        return self.transpose()

    @property
    def mT(self) -> Array:
        """The array with its last two axes swapped."""
        return manipulation.matrix_transpose(self)

    @property
    def at(self) -> updates.At:
        """`x.at[index]` has `set`, `add`, `multiply`, `max` and `min`, which return changed copies, and `get`."""
        return updates.At(self)

    def to_device(self, device: str, /, *, stream: None = None) -> Array:
        """The same values on another device."""
        if stream is not None:
            raise ArgumentError(f"to_device has no streams, got stream={stream!r}. Leave it out.")
        return interchange.placed(self, device)

    def copy(self) -> Array:
        """The same values in memory of their own, on the same device."""
        return interchange.copied(self)

    def astype(self, dtype: DTypeLike, *, copy: bool = True) -> Array:
        return creation.astype(self, dtype, copy=copy)

    def item(self) -> Any:
        """The one element, as a Python number."""
        reading.require_constant("item()", self._value)
        return self._number("item()")

    def tolist(self) -> Any:
        """The elements, as nested lists of Python numbers."""
        reading.require_constant("tolist()", self._value)
        return self._host().tolist()

    def reshape(self, *shape: ShapeLike) -> Array:
        return manipulation.reshape(self, shape[0] if len(shape) == 1 else shape)  # type: ignore[arg-type]

    @explained
    def flatten(self) -> Array:
        return manipulation.reshape(self, (self.size,))

    ravel = flatten

    def transpose(self, *axes: Axes) -> Array:
        return manipulation.transpose(self, axes)

    def swapaxes(self, axis1: int, axis2: int) -> Array:
        return manipulation.swap_axes(self, axis1, axis2)

    @explained
    def squeeze(self, axis: Axes = None) -> Array:
        return manipulation.squeeze(self, [i for i, n in enumerate(self.shape) if n == 1] if axis is None else axis)

    @explained
    def repeat(self, repeats: ArrayLike, axis: int | None = None) -> Array:
        return repetition.repeat(self, repeats, axis=axis)

    @explained
    def take(self, indices: ArrayLike, axis: int | None = None) -> Array:
        return indexing.take(self.flatten() if axis is None else self, indices, axis=axis)

    def dot(self, other: ArrayLike, /) -> Array:
        return products.dot(self, other)

    def clip(self, min: ArrayLike | None = None, max: ArrayLike | None = None) -> Array:
        return comparison.clip(self, min, max)

    def round(self, decimals: int = 0) -> Array:
        return arithmetic.round_to(self, decimals)

    # `out` is there because np.sum(x) and its kin call these methods with out=None.
    @explained
    def sum(
        self, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False, out: None = None
    ) -> Array:
        return reductions.sum(self._source(out), axis=axis, dtype=dtype, keepdims=keepdims)

    @explained
    def prod(
        self, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False, out: None = None
    ) -> Array:
        return reductions.prod(self._source(out), axis=axis, dtype=dtype, keepdims=keepdims)

    @explained
    def mean(
        self, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False, out: None = None
    ) -> Array:
        return reductions.mean(self._source(out, dtype), axis=axis, keepdims=keepdims)

    @explained
    def var(
        self,
        axis: Axes = None,
        dtype: DTypeLike | None = None,
        *,
        ddof: float = 0,
        keepdims: bool = False,
        out: None = None,
    ) -> Array:
        return reductions.var(self._source(out, dtype), axis=axis, correction=ddof, keepdims=keepdims)

    @explained
    def std(
        self,
        axis: Axes = None,
        dtype: DTypeLike | None = None,
        *,
        ddof: float = 0,
        keepdims: bool = False,
        out: None = None,
    ) -> Array:
        return reductions.std(self._source(out, dtype), axis=axis, correction=ddof, keepdims=keepdims)

    @explained
    def max(self, axis: Axes = None, *, keepdims: bool = False, out: None = None) -> Array:
        return reductions.max(self._source(out), axis=axis, keepdims=keepdims)

    @explained
    def min(self, axis: Axes = None, *, keepdims: bool = False, out: None = None) -> Array:
        return reductions.min(self._source(out), axis=axis, keepdims=keepdims)

    @explained
    def all(self, axis: Axes = None, *, keepdims: bool = False, out: None = None) -> Array:
        return reductions.all(self._source(out), axis=axis, keepdims=keepdims)

    @explained
    def any(self, axis: Axes = None, *, keepdims: bool = False, out: None = None) -> Array:
        return reductions.any(self._source(out), axis=axis, keepdims=keepdims)

    @explained
    def argmax(self, axis: int | None = None, *, keepdims: bool = False) -> Array:
        return reductions.argmax(self, axis=axis, keepdims=keepdims)

    @explained
    def argmin(self, axis: int | None = None, *, keepdims: bool = False) -> Array:
        return reductions.argmin(self, axis=axis, keepdims=keepdims)

    @explained
    def argsort(self, axis: int = -1) -> Array:
        return sorting.argsort(self, axis=axis)

    @explained
    def cumsum(self, axis: int | None = None, dtype: DTypeLike | None = None) -> Array:
        return reductions.cumulative_sum(self.flatten() if axis is None else self, axis=axis, dtype=dtype)

    @explained
    def cumprod(self, axis: int | None = None, dtype: DTypeLike | None = None) -> Array:
        return reductions.cumulative_prod(self.flatten() if axis is None else self, axis=axis, dtype=dtype)

    if not TYPE_CHECKING:  # or a type checker would accept any misspelt member

        def __getattr__(self, name):
            if error := missing("Array", name):
                raise error
            return object.__getattribute__(self, name)

    def __getitem__(self, key: Any, /) -> Array:
        return indexing.read(self, key)

    def __setitem__(self, key: Any, value: Any, /) -> NoReturn:
        raise DTypeError("An Array cannot be changed. In place of x[index] = y, write x = x.at[index].set(y).")

    def __len__(self) -> int:
        if not self.shape:
            raise DTypeError("A scalar Array has no length and cannot be iterated. Read it with x.item().")
        return self.shape[0]

    def __iter__(self) -> Iterator[Array]:
        return (self[row] for row in range(len(self)))

    def __contains__(self, element: ArrayLike) -> bool:
        return bool(comparison.equal(self, element).any())

    def __bool__(self) -> bool:
        if self._value.data is None:
            raise TraceError(
                f"Python cannot branch on a traced {self._value.type}, whose value is not known until run time. "
                "Use ws.where or ws.cond, or list the argument that it comes from in jit's `static`."
            )
        return bool(self._number("bool()"))

    def __int__(self) -> int:
        return int(self._number("int()"))

    def __float__(self) -> float:
        reading.require_constant("float(), or a function that calls it,", self._value, formatter=sys._getframe().f_back)
        return float(self._number("float()"))

    def __complex__(self) -> complex:
        reading.require_constant("complex()", self._value)
        return complex(self._number("complex()"))

    def __index__(self) -> int:
        if self.shape or self.dtype.kind not in "iu":
            raise DTypeError(f"Only an integer scalar can stand for a Python int, got {self._value.type}.")
        return int(self)

    def __repr__(self) -> str:
        if (absent := self._absence()) is not None:
            return absent
        shape = f", shape={self.shape}" if self.size == 0 or self.size > np.get_printoptions()["threshold"] else ""
        device = "" if self.device == "cpu" else f", device={self.device!r}"
        elements = np.array2string(self._host(), separator=", ", prefix="Array(")
        return f"Array({elements}{shape}, dtype={self.dtype.name}{device})"

    def __str__(self) -> str:
        return self._absence() or str(self._host())

    def __format__(self, spec: str) -> str:
        return format(self._number(f"The format {spec!r}"), spec) if spec else str(self)

    def __reduce__(self) -> tuple[Any, ...]:
        reading.require_constant("Pickling", self._value)
        return interchange.unpickle, (np.array(self._value.host(), order="C"), self._weak)

    __copy__ = copy

    def __deepcopy__(self, memo: dict[int, Any]) -> Array:
        return self.copy()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Host:
        return interchange.to_numpy(self, dtype, copy)

    def __dlpack__(
        self,
        /,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        return interchange.to_dlpack(self, stream, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.HOST

    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType:
        if api_version is not None and api_version not in API_VERSIONS:
            raise ArgumentError(f"wholestep follows the array API versions {API_VERSIONS}, not {api_version!r}.")
        return sys.modules["wholestep"]

    def __neg__(self) -> Array:
        return _operate(operator.neg, arithmetic.negative, self)

    def __pos__(self) -> Array:
        return _operate(operator.pos, arithmetic.positive, self)

    def __abs__(self) -> Array:
        return _operate(operator.abs, arithmetic.abs, self)

    def __round__(self, ndigits: int | None = None) -> Array:
        return _operate(lambda number: round(number, ndigits), lambda x: arithmetic.python_round(x, ndigits), self)

    def __invert__(self) -> Array:
        return _operate(operator.invert, bitwise.bitwise_invert, self)

    __add__, __radd__ = _operators(operator.add, lambda: arithmetic.add)
    __sub__, __rsub__ = _operators(operator.sub, lambda: arithmetic.subtract)
    __mul__, __rmul__ = _operators(operator.mul, lambda: arithmetic.multiply)
    __truediv__, __rtruediv__ = _operators(operator.truediv, lambda: arithmetic.divide)
    __floordiv__, __rfloordiv__ = _operators(operator.floordiv, lambda: arithmetic.floor_divide)
    __mod__, __rmod__ = _operators(operator.mod, lambda: arithmetic.remainder)
    __pow__, __rpow__ = _operators(operator.pow, lambda: arithmetic.pow)
    __matmul__, __rmatmul__ = _operators(operator.matmul, lambda: products.matmul)
    __and__, __rand__ = _operators(operator.and_, lambda: bitwise.bitwise_and)
    __or__, __ror__ = _operators(operator.or_, lambda: bitwise.bitwise_or)
    __xor__, __rxor__ = _operators(operator.xor, lambda: bitwise.bitwise_xor)
    __lshift__, __rlshift__ = _operators(operator.lshift, lambda: bitwise.bitwise_left_shift)
    __rshift__, __rrshift__ = _operators(operator.rshift, lambda: bitwise.bitwise_right_shift)
    __lt__ = _operators(operator.lt, lambda: comparison.less)[0]
    __le__ = _operators(operator.le, lambda: comparison.less_equal)[0]
    __gt__ = _operators(operator.gt, lambda: comparison.greater)[0]
    __ge__ = _operators(operator.ge, lambda: comparison.greater_equal)[0]
    __eq__ = _operators(operator.eq, lambda: comparison.equal)[0]  # type: ignore[assignment]
    __ne__ = _operators(operator.ne, lambda: comparison.not_equal)[0]  # type: ignore[assignment]

    def __divmod__(self, other: ArrayLike, /) -> tuple[Array, Array]:
        return self // other, self % other

    def _as(self, dtype: DType) -> Value:
        """The contents as `dtype`, for a function to compute on."""
        value = self._wide if self._wide is not None and dtype == dtypes.float64 else self._value
        if varying.watched and tape.nodes is None:
            reading.require_own_thread(value)
        if value.dtype != dtype:
            return build.cast(value, dtype)
        if tape.nodes is not None:
            return value
        # A function may hand its operand straight back. As a Value of its own, that survives this array's donation.
        own = Value(value.shape, dtype, value.host())
        own.lineage = value.lineage
        return own

    def _host(self) -> Host:
        with np.errstate(over="ignore"):
            return self._value.host().astype(self.dtype, copy=False)

    def _number(self, reader: str) -> Any:
        if self.size != 1:
            raise ShapeError(
                f"{reader} needs an array of one element, got the shape {self.shape}. "
                "Reduce it first, as with x.any(), x.all() or x.mean(), or read it all with x.tolist()."
            )
        return self._value.host().item()

    def _absence(self) -> str | None:
        """What to print in place of contents that cannot be read."""
        data, label = self._value.data, f"{self.dtype.name}[{','.join(map(str, self.shape))}]"
        if data is None:
            return f"Array(traced {label})"
        try:
            if not hasattr(data, "backend"):
                self._value.host()
        except DonatedError:
            return f"Array(donated {label})"
        return None

    def _source(self, out: None, dtype: DTypeLike | None = None) -> Array:
        if out is not None:
            raise ArgumentError("An Array's methods cannot write to `out`. Use the array that they return.")
        return self if dtype is None else self.astype(dtype, copy=False)


Number: TypeAlias = bool | int | float
ArrayLike: TypeAlias = Array | Host | np.generic | Number | Sequence[Any]
_OPERANDS = (Array, int, float, np.ndarray, np.generic, list, tuple)
PLAIN_TYPES.update((Array, Size))


def as_array(x: Any) -> Array:
    """An Array as it is, a Python number as a weak array, and a copy of anything else with its dtype kept."""
    return x if isinstance(x, Array) else conversion.convert("asarray", x)


# These modules need the class above, and its methods need them.
from wholestep._array import (  # noqa: E402
    adapters,
    arithmetic,
    bitwise,
    comparison,
    conversion,
    creation,
    indexing,
    interchange,
    manipulation,
    products,
    python_numbers,
    reductions,
    repetition,
    sorting,
    updates,
)

adapters.install()
