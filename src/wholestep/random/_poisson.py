"""The Poisson distribution."""

import functools
import itertools
import math

from wholestep._array import dtypes
from wholestep._array.arguments import ShapeLike
from wholestep._array.arithmetic import floor, sqrt
from wholestep._array.array import Array, ArrayLike
from wholestep._array.comparison import isfinite, where
from wholestep._array.conversion import is_number, operand
from wholestep._array.creation import asarray, zeros
from wholestep._array.dtypes import DTypeLike
from wholestep._array.manipulation import broadcast_to
from wholestep._array.overflow import checked
from wholestep._array.special import STIRLING_FROM, lgamma, stirling_remainder
from wholestep._array.transcendental import exp, log, log1p
from wholestep._base.errors import ArgumentError, DTypeError
from wholestep._graph.core import DType, StopGradient
from wholestep.random._keys import (
    as_key,
    result_shape,
    split,
    unit_floats,
)
from wholestep.random._rejection import first_accepted

_REJECTION_FROM = 10  # the least rate for which Hörmann's method holds
_GREATEST_SMALL_COUNT = 48  # At a rate under 10, a greater count has a probability under 1e-17.
_SPREAD = 16  # No count lies more than this many standard deviations above its rate.


def poisson(key: ArrayLike, lam: ArrayLike, shape: ShapeLike | None = None, dtype: DTypeLike = dtypes.int32) -> Array:
    """Counts from the Poisson distribution with mean `lam`, which broadcasts to `shape`.

    A rate that is negative, NaN, or too great for the integer `dtype` raises `ArgumentError` if it is a number, and
    `BoundsError` if it is in an array.

    >>> round(ws.random.poisson(ws.random.key(0), 30.0, (10_000,)).mean().item())
    30
    """
    name = "random.poisson"
    wanted, given = dtypes.as_dtype(name, dtype), operand(name, lam)
    if wanted.kind not in "iu":
        raise DTypeError(f"{name} needs an integer dtype, got {wanted}. Cast the result with astype.")
    most = min(dtypes.iinfo(wanted).max, dtypes.iinfo(dtypes.int64).max)
    limit = math.floor((math.sqrt(most + _SPREAD**2 / 4) - _SPREAD / 2) ** 2)
    problem = f"{name} needs rates from 0 to {limit:,} for {wanted}"
    if is_number(given) and not 0 <= given <= limit:
        raise ArgumentError(f"{problem}, got {lam}. For a greater rate, pass a wider dtype.")
    # Only an Array's dtype counts, so that a NumPy float64 scalar draws what a Python float does.
    working = dtypes.float64 if isinstance(lam, Array) and lam.dtype == dtypes.float64 else dtypes.float32
    rate = broadcast_to(asarray(given, dtype=working), result_shape(name, shape, given))
    rate = Array(StopGradient()(rate._value))
    is_sound = (rate >= 0) & (rate <= float(limit))
    counts = poisson_draws(as_key(name, key), where(is_sound, rate, 0), wanted)
    return Array(checked(counts._value, (~is_sound)._value, f"{problem}. Check `lam`, or pass a wider dtype."))


def poisson_draws(key: Array, rate: Array, dtype: DType) -> Array:
    """A count for each rate. It is kept as the rate's whole part and an offset, since a float may not hold it."""
    for_small, for_large = split(key)
    is_large, whole = rate >= _REJECTION_FROM, floor(rate)
    small = _by_inversion(for_small, rate) - whole
    offset = first_accepted(for_large, functools.partial(_proposal, rate), small, is_large & isfinite(rate))
    wide = dtypes.int64 if dtype.itemsize == 8 or dtype == dtypes.uint32 else dtypes.int32
    return (whole.astype(wide) + offset.astype(wide)).astype(dtype, copy=False)


def _by_inversion(key: Array, rate: Array) -> Array:
    """The number of counts whose upper tail is likelier than a uniform draw. Tails add up from the least term."""
    masses = [exp(-rate)]
    for count in range(1, _GREATEST_SMALL_COUNT + 1):
        masses.append(masses[-1] * rate * (1 / count))
    chance = unit_floats("random.poisson", key, rate.shape, rate.dtype, centred=True)
    found = zeros(rate.shape, dtype=rate.dtype)
    for tail in itertools.accumulate(reversed(masses[1:])):
        found += chance < tail
    return found


def _proposal(rate: Array, for_count: Array, for_test: Array) -> tuple[Array, Array]:
    """Offsets from the rate's whole part, by transformed rejection (Hörmann, 1993), whose constants these are."""
    u, v = (unit_floats("random.poisson", key, rate.shape, rate.dtype, centred=True) for key in (for_count, for_test))
    b = 0.931 + 2.53 * sqrt(rate)
    a, whole, margin = -0.059 + 0.02483 * b, floor(rate), 0.5 - abs(u - 0.5)
    offset = floor((2 * a / margin + b) * (u - 0.5) + (rate - whole) + 0.43)
    envelope = log(v * (1.1239 + 1.1328 / (b - 3.4)) / (a / (margin * margin) + b))

    # The logarithm of the count's probability. The second form leaves out the large terms that cancel.
    count, excess = whole + offset, offset - (rate - whole)
    direct = count * log(rate) - rate - lgamma(count + 1)
    share = excess / rate
    series = excess * share * (1 / 2 - share * (1 / 6 - share / 12))
    deviance = where(abs(share) < 0.01, series, count * log1p(share) - excess)
    stable = -deviance - log(2 * math.pi * count) / 2 - stirling_remainder(count)
    return offset, (count >= 0) & (envelope <= where(count < STIRLING_FROM, direct, stable))
