"""Random numbers from keys, with JAX's names.

A key is a uint32 Array of shape (2,). A draw depends only on its key and arguments, so it works inside a compiled step,
and the same key gives the same draw again: get new keys from `split` or `fold_in`.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from wholestep._array import dtypes
from wholestep._array.arguments import ShapeLike, as_axis, as_count, as_shape, broadcasts_to, common_shape
from wholestep._array.array import Array, ArrayLike
from wholestep._array.comparison import clip, minimum, where
from wholestep._array.conversion import RangeError, convert, exact_int, is_number, operand
from wholestep._array.creation import arange, asarray, positions
from wholestep._array.dtypes import DTypeLike
from wholestep._array.indexing import take, take_along_axis
from wholestep._array.manipulation import broadcast_to, moveaxis, stack
from wholestep._array.sampling import blockwise, high_product, normal_probability, normal_quantile, threefry
from wholestep._array.sorting import argsort
from wholestep._array.transcendental import log
from wholestep._base.errors import ArgumentError, DTypeError, ShapeError, TraceError
from wholestep._base.options import check_bools
from wholestep._graph.core import DType, Shape, tape

__all__ = [
    "bernoulli",
    "bits",
    "categorical",
    "fold_in",
    "key",
    "next_key",
    "normal",
    "permutation",
    "randint",
    "seed",
    "split",
    "truncated_normal",
    "uniform",
]

_WORD = 1 << 32
_stream = (0, itertools.count())  # the seed, and how many keys it has given


def key(seed: int | ArrayLike) -> Array:
    """The key for an integer, which may be traced."""
    return stack(_words("random.key", seed))


def seed(seed: int) -> None:
    """Restart the stream behind `next_key`, which layers draw from when they are given no key. It starts at seed 0."""
    global _stream
    _refuse_tracing("random.seed")
    high, low = _words("random.seed", seed)
    _stream = (int(high) * _WORD + int(low), itertools.count())


def next_key() -> Array:
    """A new key from the stream that `seed` sets. Raises TraceError while tracing, where the draw would be frozen."""
    _refuse_tracing("random.next_key")
    root, count = _stream
    # No draw has a counter this high, so these keys differ from every one that is split from key(seed).
    return _derived(key(root), (1 << 63) + next(count))


def split(key: ArrayLike, num: ShapeLike = 2) -> Array:
    """`num` new keys, one to a row: `a, b = split(key)`."""
    parent = _as_key("random.split", key)
    counters = _counters("random.split", as_shape("random.split", num))
    return _hashed_pairs(parent, asarray(0, dtype=dtypes.uint32), counters)


def fold_in(key: ArrayLike, data: int | ArrayLike) -> Array:
    """A new key from a key and an integer, such as a step count. It is row `data` of a long enough `split(key, n)`."""
    return _derived(_as_key("random.fold_in", key), data)


def bits(key: ArrayLike, shape: ShapeLike = (), dtype: DTypeLike = dtypes.uint32) -> Array:
    """Random bits, as an unsigned dtype."""
    wanted = dtypes.as_dtype("random.bits", dtype)
    if wanted.kind != "u":
        raise DTypeError(f"random.bits needs an unsigned dtype, got {wanted}. Use random.randint for signed integers.")
    return _draw("random.bits", key, shape, max(wanted.itemsize, 4), lambda word: word).astype(wanted, copy=False)


def uniform(
    key: ArrayLike,
    shape: ShapeLike = (),
    dtype: DTypeLike = dtypes.float32,
    minval: ArrayLike = 0.0,
    maxval: ArrayLike = 1.0,
) -> Array:
    """Floats spread evenly over [minval, maxval). The limits broadcast to `shape`."""
    name = "random.uniform"
    wanted = _float_dtype(name, dtype)
    low, high = operand(name, minval), operand(name, maxval)
    unit = _unit(name, key, _result_shape(name, shape, low, high), wanted)
    if is_number(low) and is_number(high):
        if not low <= high or not math.isfinite(high - low):
            raise ArgumentError(f"{name} needs finite limits with minval <= maxval, got {low} and {high}.")
        if (low, high) == (0, 1):
            return unit.astype(wanted, copy=False)
    low, high = asarray(low, dtype=wanted), asarray(high, dtype=wanted)
    span = high.astype(unit.dtype) - low
    # The minimum keeps a device from fusing the product with the sum, which would round once and give other bits.
    result = (minimum(unit * span, span) + low).astype(wanted, copy=False)
    return where(result >= high, low, result)  # rounding can reach the open end


def normal(key: ArrayLike, shape: ShapeLike = (), dtype: DTypeLike = dtypes.float32) -> Array:
    """Floats from the normal distribution with mean 0 and variance 1."""
    wanted = _float_dtype("random.normal", dtype)
    working = dtypes.working(wanted)

    def formula(word: Any) -> Any:
        return normal_quantile(_fraction(word, working, centred=True), far=working == dtypes.float64)

    return _draw("random.normal", key, shape, working.itemsize, formula).astype(wanted, copy=False)


def truncated_normal(
    key: ArrayLike,
    lower: ArrayLike,
    upper: ArrayLike,
    shape: ShapeLike | None = None,
    dtype: DTypeLike = dtypes.float32,
) -> Array:
    """Floats from the standard normal distribution, given that they lie in [lower, upper]."""
    name = "random.truncated_normal"
    wanted = _float_dtype(name, dtype)
    working = dtypes.working(wanted)
    limits = operand(name, lower), operand(name, upper)
    if is_number(limits[0]) and is_number(limits[1]) and not limits[0] < limits[1]:
        raise ArgumentError(f"{name} needs lower < upper, got {lower} and {upper}.")
    sizes = _result_shape(name, shape, *limits)
    low, high = (asarray(limit, dtype=working) for limit in limits)
    # Probabilities are accurate near 0 and not near 1, so an interval on the right is drawn as its mirror image.
    mirrored = low > -high
    start, end = normal_probability(where(mirrored, -high, low)), normal_probability(where(mirrored, -low, high))
    p = start + _unit(name, key, sizes, working, centred=True) * (end - start)
    p = clip(p, dtypes.finfo(working).smallest_normal, 1 - dtypes.finfo(working).eps / 2)
    drawn = blockwise(normal_quantile, p)
    return clip(where(mirrored, -drawn, drawn), low, high).astype(wanted, copy=False)


def bernoulli(key: ArrayLike, p: ArrayLike = 0.5, shape: ShapeLike | None = None) -> Array:
    """Booleans that are true with probability p."""
    name = "random.bernoulli"
    chance = operand(name, p)
    if is_number(chance) and not 0 <= chance <= 1:
        raise ArgumentError(f"{name} needs a probability from 0 to 1, got {p}.")
    limit = _as_chance(p)
    return _unit(name, key, _result_shape(name, shape, chance), limit.dtype) < limit


def _as_chance(p: ArrayLike) -> Array:
    """Only an Array's dtype counts, so that a NumPy float64 scalar draws what a Python float does."""
    return asarray(p, dtype=dtypes.float64 if isinstance(p, Array) and p.dtype == dtypes.float64 else dtypes.float32)


def _bernoulli_at(key0: Array, key1: Array, chance: Array, counter: Array) -> Array:
    """The elements of a `bernoulli` draw that have these row-major positions. `chance` comes from `_as_chance`."""
    found: Array = _fraction(_word(key0, key1, counter, chance.dtype.itemsize), chance.dtype, centred=False) < chance
    return found


def randint(
    key: ArrayLike, shape: ShapeLike, minval: ArrayLike, maxval: ArrayLike, dtype: DTypeLike = dtypes.int32
) -> Array:
    """Integers spread evenly over [minval, maxval). An empty range is an error, or gives minval if it is of arrays."""
    name = "random.randint"
    wanted = dtypes.as_dtype(name, dtype)
    low, high = (x.item() if isinstance(x, np.generic) else exact_int(operand(name, x)) for x in (minval, maxval))
    if any(isinstance(x, float) or (isinstance(x, Array) and x.dtype.kind not in "iu") for x in (low, high)):
        raise DTypeError(f"{name} needs integer limits, got {minval!r} and {maxval!r}. Use random.uniform for floats.")
    if wanted.kind not in "iu":
        raise DTypeError(f"{name} needs an integer dtype, got {wanted}. Use random.uniform for floats.")
    if isinstance(low, int) and isinstance(high, int) and low >= high:
        raise ArgumentError(f"{name} needs minval < maxval, got {low} and {high}.")
    if any(isinstance(x, int) and not dtypes.holds(wanted, x - past) for x, past in ((low, 0), (high, 1))):
        raise RangeError(f"{name} cannot hold the range from {minval} to {maxval} in {wanted}. Use a wider dtype.")
    sizes = _result_shape(name, shape, low, high)
    unsigned = dtypes.uint64 if wanted.itemsize == 8 else dtypes.uint32
    start, stop = (
        asarray(x % (1 << 8 * unsigned.itemsize) if isinstance(x, int) else x, dtype=unsigned) for x in (low, high)
    )
    span = stop - start  # 0 stands for the whole dtype
    # Two words make a fraction so fine that no result is measurably likelier than another.
    upper, lower = _draw(name, key, (2, *sizes), unsigned.itemsize, lambda word: word)
    middle = upper * span
    offset = high_product(upper, span) + (middle + high_product(lower, span) < middle)
    return (start + where(low < high, where(span == 0, upper, offset), 0)).astype(wanted, copy=False)


def categorical(key: ArrayLike, logits: ArrayLike, axis: int = -1, shape: ShapeLike | None = None) -> Array:
    """int32 classes, with the probabilities softmax(logits) along an axis. The other axes broadcast to `shape`."""
    name = "random.categorical"
    scores = convert(name, logits)
    scores = moveaxis(scores, as_axis(name, axis, scores.shape), -1)
    if scores.shape[-1] == 0:
        raise ShapeError(f"{name} has no class to choose along axis {axis}, which has size 0.")
    sizes = _result_shape(name, shape, scores[..., 0])
    dtype = dtypes.working(dtypes.floating(scores.dtype))
    gumbel = -log(-log(_unit(name, key, (*sizes, scores.shape[-1]), dtype, centred=True)))
    # Without the shift, large logits would round the noise away.
    scores = scores.astype(dtype, copy=False)
    return (scores - scores.max(-1, keepdims=True) + gumbel).argmax(-1)


def permutation(key: ArrayLike, x: int | ArrayLike, axis: int = 0, independent: bool = False) -> Array:
    """x shuffled along an axis, or `arange(x)` if x is an integer. With `independent`, each row has its own order."""
    name = "random.permutation"
    check_bools(name, independent=independent)
    parent, items = _as_key(name, key), operand(name, x)
    if not isinstance(items, Array) or items.ndim == 0:
        items = arange(as_count(name, "x", items))
    axis = as_axis(name, axis, items.shape)
    count = items.shape[axis]
    shape, along = (items.shape, axis) if independent else ((count,), 0)
    order = Array(positions(shape, along))
    # Each round sorts by 32 random bits. A long vector has ties, which further rounds break.
    for _ in range(math.ceil(3 * math.log(max(count, 1)) / math.log(_WORD - 1))):
        parent, child = split(parent)
        order = take_along_axis(order, argsort(bits(child, shape), axis=along), axis=along)
    return (take_along_axis if independent else take)(items, order, axis=axis)


def _refuse_tracing(operation: str) -> None:
    if tape.tracing:
        raise TraceError(
            f"{operation} cannot use the global stream while tracing: the draw would be frozen, and every call would "
            "repeat it. Pass a key in as an argument (layers take key=), or make the layer outside the traced function."
        )


def _as_key(operation: str, key: Any) -> Array:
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
        high = where(value < 0, asarray(_WORD - 1, dtype=dtypes.uint32), 0)
        return [high, value.astype(dtypes.uint32)]
    if isinstance(number, int):  # split here, so that no 64-bit dtype enters a program
        return [asarray(word, dtype=dtypes.uint32) for word in divmod(number % _WORD**2, _WORD)]
    return [word.astype(dtypes.uint32) for word in (value >> 32, value)]


def _derived(parent: Array, data: Any) -> Array:
    return _hashed_pairs(parent, *_words("random.fold_in", data))


def _hashed_pairs(parent: Array, high: Array, low: Array) -> Array:
    """The key for each counter, along a new last axis."""
    second = broadcast_to(arange(2) == 1, (*low.shape, 2))

    def formula(key0: Any, key1: Any, high: Any, second: Any, low: Any) -> Any:
        a, b = threefry(key0, key1, high, low)
        return low.__array_namespace__().where(second, b, a)

    return blockwise(formula, *parent, high, second, broadcast_to(low[..., None], second.shape))


def _counters(operation: str, shape: Shape) -> Array:
    if math.prod(shape) >= _WORD:
        raise ShapeError(f"{operation} makes under 2**32 elements from one key, got the shape {shape}. Split the key.")
    return arange(math.prod(shape), dtype=dtypes.uint32).reshape(shape)


def _draw(operation: str, key: ArrayLike, shape: ShapeLike, width: int, finish: Callable[[Any], Any]) -> Array:
    """`finish` of one random unsigned word, of `width` bytes, for each element."""

    def formula(key0: Any, key1: Any, counter: Any) -> Any:
        return finish(_word(key0, key1, counter, width))

    return blockwise(formula, *_as_key(operation, key), _counters(operation, as_shape(operation, shape)))


def _word(key0: Any, key1: Any, counter: Any, width: int) -> Any:
    a, b = threefry(key0, key1, 0, counter)
    return a ^ b if width == 4 else a.astype(dtypes.uint64) << 32 | b


def _fraction(word: Any, dtype: DType, *, centred: bool) -> Any:
    """The leading bits as a multiple of the dtype's eps in [0, 1), or half a step higher. No operation rounds."""
    eps = dtypes.finfo(dtype).eps
    steps = (word >> 8 * word.dtype.itemsize + int(math.log2(eps))).astype(f"i{word.dtype.itemsize}")
    steps = steps.astype(dtypes.working(dtype))
    return (steps + 0.5 if centred else steps) * eps


def _unit(operation: str, key: ArrayLike, shape: Shape, dtype: DType, *, centred: bool = False) -> Array:
    width = dtypes.working(dtype).itemsize
    return _draw(operation, key, shape, width, lambda word: _fraction(word, dtype, centred=centred))


def _float_dtype(operation: str, dtype: DTypeLike) -> DType:
    if dtypes.kind(found := dtypes.as_dtype(operation, dtype)) != "f":
        raise DTypeError(f"{operation} needs a floating dtype, got {found}. Use random.randint for integers.")
    return found


def _result_shape(operation: str, shape: ShapeLike | None, *parameters: Any) -> Shape:
    common = common_shape(operation, *(getattr(parameter, "shape", ()) for parameter in parameters))
    sizes = common if shape is None else as_shape(operation, shape)
    if not broadcasts_to(common, sizes):
        raise ShapeError(f"{operation} cannot broadcast parameters of shape {common} to shape={sizes}. Change `shape`.")
    return sizes
