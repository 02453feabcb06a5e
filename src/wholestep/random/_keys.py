"""Keys, and the random words and fractions that every distribution is made from."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from wholestep._array import dtypes
from wholestep._array.arguments import ShapeLike, as_shape, broadcasts_to, common_shape
from wholestep._array.array import Array, ArrayLike
from wholestep._array.comparison import where
from wholestep._array.conversion import convert
from wholestep._array.creation import arange, asarray
from wholestep._array.dtypes import DTypeLike
from wholestep._array.manipulation import broadcast_to, stack
from wholestep._array.sampling import blockwise, threefry
from wholestep._base.errors import DTypeError, ShapeError, TraceError
from wholestep._graph.core import DType, Shape, tape

WORD = 1 << 32
_stream = (0, itertools.count())  # the seed, and how many keys it has given


def key(seed: int | ArrayLike) -> Array:
    """The key for an integer, which may be traced."""
    return stack(_words("random.key", seed))


def seed(seed: int) -> None:
    """Restart the stream behind `next_key`, which layers draw from when they are given no key. It starts at seed 0."""
    global _stream
    _refuse_tracing("random.seed")
    high, low = _words("random.seed", seed)
    _stream = (int(high) * WORD + int(low), itertools.count())


def next_key() -> Array:
    """A new key from the stream that `seed` sets. Raises TraceError while tracing, where the draw would be frozen."""
    _refuse_tracing("random.next_key")
    root, count = _stream
    # No draw has a counter this high, so these keys differ from every one that is split from key(seed).
    return _derived(key(root), (1 << 63) + next(count))


def split(key: ArrayLike, num: ShapeLike = 2) -> Array:
    """`num` new keys, one to a row: `a, b = split(key)`."""
    parent = as_key("random.split", key)
    counters = _counters("random.split", as_shape("random.split", num))
    return _hashed_pairs(parent, asarray(0, dtype=dtypes.uint32), counters)


def fold_in(key: ArrayLike, data: int | ArrayLike) -> Array:
    """A new key from a key and an integer, such as a step count. It is row `data` of a long enough `split(key, n)`."""
    return _derived(as_key("random.fold_in", key), data)


def bits(key: ArrayLike, shape: ShapeLike = (), dtype: DTypeLike = dtypes.uint32) -> Array:
    """Random bits, as an unsigned dtype."""
    wanted = dtypes.as_dtype("random.bits", dtype)
    if wanted.kind != "u":
        raise DTypeError(f"random.bits needs an unsigned dtype, got {wanted}. Use random.randint for signed integers.")
    return draw("random.bits", key, shape, max(wanted.itemsize, 4), lambda word: word).astype(wanted, copy=False)


def _refuse_tracing(operation: str) -> None:
    if tape.tracing:
        raise TraceError(
            f"{operation} cannot use the global stream while tracing: the draw would be frozen, and every call would "
            "repeat it. Pass a key in as an argument (layers take key=), or make the layer outside the traced function."
        )


def as_key(operation: str, key: Any) -> Array:
    found = convert(operation, key) if isinstance(key, Array | np.ndarray) else None
    if found is None or found.dtype != dtypes.uint32:
        got = repr(key) if found is None else found._value.type
        raise DTypeError(
            f"{operation} needs a key as its first argument, got {got}. Make one with ws.random.key(seed)."
        )
    if found.shape != (2,):
        raise ShapeError(f"{operation} needs one key, of shape (2,), got {found.shape}. Pick one row, or use ws.vmap.")
    return found


def _words(operation: str, number: Any) -> list[Array]:
    """The upper and lower uint32 words of an integer, in two's complement."""
    value = None if number is None or isinstance(number, str) else convert(operation, number)
    if value is None or value.ndim or value.dtype.kind not in "iu":
        raise DTypeError(f"{operation} needs one integer, got {number!r}.")
    if value.dtype.itemsize < 8:
        high = where(value < 0, asarray(WORD - 1, dtype=dtypes.uint32), 0)
        return [high, value.astype(dtypes.uint32)]
    if isinstance(number, int):  # split here, so that no 64-bit dtype enters a program
        return [asarray(word, dtype=dtypes.uint32) for word in divmod(number % WORD**2, WORD)]
    return [word.astype(dtypes.uint32) for word in (value >> 32, value)]


def _derived(parent: Array, data: Any) -> Array:
    high, low = _words("random.fold_in", data)
    if type(data) is int:
        # As an array the number stays out of the code, so the layers that each derive a key all share one kernel.
        low = asarray(np.array(data % WORD, np.uint32))
    return _hashed_pairs(parent, high, low)


def _hashed_pairs(parent: Array, high: Array, low: Array) -> Array:
    """The key for each counter, along a new last axis."""
    second = broadcast_to(arange(2) == 1, (*low.shape, 2))

    def formula(key0: Any, key1: Any, high: Any, second: Any, low: Any) -> Any:
        a, b = threefry(key0, key1, high, low)
        return low.__array_namespace__().where(second, b, a)

    return blockwise(formula, *parent, high, second, broadcast_to(low[..., None], second.shape))


def _counters(operation: str, shape: Shape) -> Array:
    if math.prod(shape) >= WORD:
        raise ShapeError(f"{operation} makes under 2**32 elements from one key, got the shape {shape}. Split the key.")
    return arange(math.prod(shape), dtype=dtypes.uint32).reshape(shape)


def draw(operation: str, key: ArrayLike, shape: ShapeLike, width: int, finish: Callable[[Any], Any]) -> Array:
    """`finish` of one random unsigned word, of `width` bytes, for each element."""

    def formula(key0: Any, key1: Any, counter: Any) -> Any:
        return finish(random_word(key0, key1, counter, width))

    return blockwise(formula, *as_key(operation, key), _counters(operation, as_shape(operation, shape)))


def random_word(key0: Any, key1: Any, counter: Any, width: int) -> Any:
    a, b = threefry(key0, key1, 0, counter)
    return a ^ b if width == 4 else a.astype(dtypes.uint64) << 32 | b


def fraction(word: Any, dtype: DType, *, centred: bool) -> Any:
    """The leading bits as a multiple of the dtype's eps in [0, 1), or half a step higher. No operation rounds."""
    eps = dtypes.finfo(dtype).eps
    steps = (word >> 8 * word.dtype.itemsize + int(math.log2(eps))).astype(f"i{word.dtype.itemsize}")
    steps = steps.astype(dtypes.working(dtype))
    return (steps + 0.5 if centred else steps) * eps


def unit_floats(operation: str, key: ArrayLike, shape: Shape, dtype: DType, *, centred: bool = False) -> Array:
    width = dtypes.working(dtype).itemsize
    return draw(operation, key, shape, width, lambda word: fraction(word, dtype, centred=centred))


def float_dtype(operation: str, dtype: DTypeLike) -> DType:
    if dtypes.kind(found := dtypes.as_dtype(operation, dtype)) != "f":
        raise DTypeError(f"{operation} needs a floating dtype, got {found}. Use random.randint for integers.")
    return found


def result_shape(operation: str, shape: ShapeLike | None, *parameters: Any) -> Shape:
    common = common_shape(operation, *(getattr(parameter, "shape", ()) for parameter in parameters))
    sizes = common if shape is None else as_shape(operation, shape)
    if not broadcasts_to(common, sizes):
        raise ShapeError(f"{operation} cannot broadcast parameters of shape {common} to shape={sizes}. Change `shape`.")
    return sizes
