"""Random booleans, integers, orders and choices."""

import math

import numpy as np

from wholestep._array import dtypes
from wholestep._array.arguments import ShapeLike, as_axis, as_count, as_shape
from wholestep._array.array import Array, ArrayLike
from wholestep._array.comparison import clip, isfinite, where
from wholestep._array.conversion import RangeError, convert, exact_int, is_number, operand
from wholestep._array.creation import arange, asarray, positions, zeros
from wholestep._array.dtypes import DTypeLike
from wholestep._array.indexing import take, take_along_axis
from wholestep._array.manipulation import broadcast_to, moveaxis
from wholestep._array.overflow import checked
from wholestep._array.reductions import cumulative_sum
from wholestep._array.sampling import high_product
from wholestep._array.sorting import argsort, searchsorted, top_k
from wholestep._array.transcendental import log
from wholestep._base.errors import ArgumentError, DTypeError, ShapeError
from wholestep._base.options import check_bools
from wholestep.random._continuous import gumbel_noise
from wholestep.random._keys import (
    WORD,
    as_key,
    bits,
    draw,
    fraction,
    random_word,
    result_shape,
    split,
    unit_floats,
)


def bernoulli(key: ArrayLike, p: ArrayLike = 0.5, shape: ShapeLike | None = None) -> Array:
    """Booleans that are true with probability p."""
    name = "random.bernoulli"
    chance = operand(name, p)
    if is_number(chance) and not 0 <= chance <= 1:
        raise ArgumentError(f"{name} needs a probability from 0 to 1, got {p}.")
    limit = as_chance(p)
    return unit_floats(name, key, result_shape(name, shape, chance), limit.dtype) < limit


def as_chance(p: ArrayLike) -> Array:
    """Only an Array's dtype counts, so that a NumPy float64 scalar draws what a Python float does."""
    return asarray(p, dtype=dtypes.float64 if isinstance(p, Array) and p.dtype == dtypes.float64 else dtypes.float32)


def bernoulli_at(key0: Array, key1: Array, chance: Array, counter: Array) -> Array:
    """The elements of a `bernoulli` draw that have these row-major positions. `chance` comes from `as_chance`."""
    found: Array = (
        fraction(random_word(key0, key1, counter, chance.dtype.itemsize), chance.dtype, centred=False) < chance
    )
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
    sizes = result_shape(name, shape, low, high)
    unsigned = dtypes.uint64 if wanted.itemsize == 8 else dtypes.uint32
    start, stop = (
        asarray(x % (1 << 8 * unsigned.itemsize) if isinstance(x, int) else x, dtype=unsigned) for x in (low, high)
    )
    span = stop - start  # 0 stands for the whole dtype
    # Two words make a fraction so fine that no result is measurably likelier than another.
    upper, lower = draw(name, key, (2, *sizes), unsigned.itemsize, lambda word: word)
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
    sizes = result_shape(name, shape, scores[..., 0])
    dtype = dtypes.working(dtypes.floating(scores.dtype))
    gumbel = gumbel_noise(name, key, (*sizes, scores.shape[-1]), dtype)
    # Without the shift, large logits would round the noise away.
    scores = scores.astype(dtype, copy=False)
    return (scores - scores.max(-1, keepdims=True) + gumbel).argmax(-1)


def permutation(key: ArrayLike, x: int | ArrayLike, axis: int = 0, independent: bool = False) -> Array:
    """x shuffled along an axis, or `arange(x)` if x is an integer. With `independent`, each row has its own order."""
    name = "random.permutation"
    check_bools(name, independent=independent)
    parent, items = as_key(name, key), operand(name, x)
    if not isinstance(items, Array) or items.ndim == 0:
        items = arange(as_count(name, "x", items))
    axis = as_axis(name, axis, items.shape)
    count = items.shape[axis]
    shape, along = (items.shape, axis) if independent else ((count,), 0)
    order = Array(positions(shape, along))
    # Each round sorts by 32 random bits. A long vector has ties, which further rounds break.
    for _ in range(math.ceil(3 * math.log(max(count, 1)) / math.log(WORD - 1))):
        parent, child = split(parent)
        order = take_along_axis(order, argsort(bits(child, shape), axis=along), axis=along)
    return (take_along_axis if independent else take)(items, order, axis=axis)


def choice(
    key: ArrayLike,
    a: int | ArrayLike,
    shape: ShapeLike = (),
    replace: bool = True,
    p: ArrayLike | None = None,
    axis: int = 0,
) -> Array:
    """Slices of `a` along an axis, or elements of `arange(a)` if it is an integer. `shape` takes the axis's place.

    `p` has a weight for each slice, and need not add up to 1. Without `replace`, none is drawn twice. Raises
    `ShapeError` if there are too few slices, and `BoundsError` if a weight is negative or not finite, or too few are
    positive.

    >>> sorted(ws.random.choice(ws.random.key(0), 4, (2,), replace=False, p=[0.5, 0.0, 0.0, 0.5]).tolist())
    [0, 3]
    """
    name = "random.choice"
    check_bools(name, replace=replace)
    parent, items, sizes = as_key(name, key), operand(name, a), as_shape(name, shape)
    if isinstance(items, Array) and items.ndim:
        count = items.shape[as_axis(name, axis, items.shape)]
    else:
        count = as_count(name, "a", items)
    needed = min(math.prod(sizes), 1) if replace else math.prod(sizes)
    if needed > count:
        remedy = "Draw fewer, or pass replace=True." if count else "Give it at least one."
        raise ShapeError(f"{name} cannot draw the shape {sizes} from {count} items. {remedy}")
    weights = None if p is None else convert(name, p)
    if weights is not None and weights.shape != (count,):
        raise ShapeError(f"{name} needs p to have one weight for each of {count} items, got the shape {weights.shape}.")
    if not needed:
        chosen = zeros(sizes, dtype=dtypes.int32)
    elif weights is not None:
        weights = weights.astype(dtypes.working(dtypes.floating(weights.dtype)))
        chosen = weighted_choices(parent, weights, math.prod(sizes), replace=replace)
        is_sound = ((weights >= 0) & isfinite(weights)).all() & ((weights > 0).sum() >= needed)
        message = f"{name} needs finite weights that are not negative, with at least {needed} above 0. Check p."
        chosen = Array(checked(chosen._value, broadcast_to(~is_sound, chosen.shape)._value, message)).reshape(sizes)
    elif replace:
        chosen = randint(parent, sizes, 0, count, dtypes.position_dtype(count))
    else:
        chosen = permutation(parent, count)[:needed].reshape(sizes)
    return take(items, chosen, axis=axis) if isinstance(items, Array) and items.ndim else chosen


def weighted_choices(key: ArrayLike, weights: Array, count: int, *, replace: bool) -> Array:
    """So many positions in a vector of float32 or float64 weights. None has a weight of 0."""
    if count == 1 or not replace:
        # Each position arrives after an exponential wait, at the rate of its weight. The first to arrive are chosen.
        speeds = log(weights) + gumbel_noise("random.choice", key, weights.shape, weights.dtype)
        return speeds.argmax()[None] if count == 1 else top_k(speeds, count).indices
    totals = cumulative_sum(weights / weights.max())
    found = searchsorted(totals, unit_floats("random.choice", key, (count,), weights.dtype, centred=True) * totals[-1])
    # A running total that is added up in blocks may step by a rounding error at a weight of 0.
    positives = cumulative_sum(weights > 0)
    return searchsorted(positives, clip(positives[clip(found, 0, len(weights) - 1)], 1, None))
