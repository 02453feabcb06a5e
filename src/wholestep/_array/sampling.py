"""The arithmetic behind random draws: a counter-based hash, and the normal distribution's quantiles.

Each formula is written once on the array API. While tracing it sees Arrays, and becomes elementwise operations that
fuse with their neighbours. Otherwise `blockwise` gives it NumPy arrays small enough to stay in cache, which initialises
a large model several times faster.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from wholestep._array.array import Array
from wholestep._array.conversion import constant_value
from wholestep._array.creation import full_like
from wholestep._graph.core import tape

_BLOCK = 1 << 15
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_KEY_PARITY = 0x1BD11BDA

# The numerators and denominators of Wichura's algorithm AS 241, highest power first.
# fmt: off
_CENTRE = (
    (
        2509.0809287301227, 33430.57558358813, 67265.7709270087, 45921.95393154987,
        13731.69376550946, 1971.5909503065513, 133.14166789178438, 3.3871328727963665,
    ),
    (
        5226.495278852854, 28729.085735721943, 39307.89580009271, 21213.794301586597,
        5394.196021424751, 687.1870074920579, 42.31333070160091, 1.0,
    ),
)
_TAIL = (
    (
        0.0007745450142783414, 0.022723844989269184, 0.2417807251774506, 1.2704582524523684,
        3.6478483247632045, 5.769497221460691, 4.630337846156546, 1.4234371107496835,
    ),
    (
        1.0507500716444169e-09, 0.0005475938084995345, 0.015198666563616457, 0.14810397642748008,
        0.6897673349851, 1.6763848301838038, 2.053191626637759, 1.0,
    ),
)
_FAR_TAIL = (
    (
        2.0103343992922881e-07, 2.7115555687434876e-05, 0.0012426609473880784, 0.026532189526576124,
        0.29656057182850487, 1.7848265399172913, 5.463784911164114, 6.657904643501103,
    ),
    (
        2.0442631033899397e-15, 1.421511758316446e-07, 1.8463183175100548e-05, 0.0007868691311456133,
        0.014875361290850615, 0.1369298809227358, 0.599832206555888, 1.0,
    ),
)
# fmt: on


def blockwise(formula: Callable[..., Any], *arrays: Array) -> Array:
    """An elementwise formula on scalars and on arrays that have the shape of the last one."""
    if tape.tracing or (tape.nodes is not None and any(x.dtype.kind == "f" for x in arrays)):
        result: Array = formula(*arrays)
        return result
    shape, size = arrays[-1].shape, arrays[-1].size
    hosts = [np.asarray(x).reshape(-1) for x in arrays]
    with np.errstate(all="ignore"):
        blocks = [
            formula(*(host if host.size == 1 and size != 1 else host[start : start + _BLOCK] for host in hosts))
            for start in range(0, size or 1, _BLOCK)
        ]
    return Array(constant_value(np.concatenate(blocks).reshape(shape)))


def threefry(key0: Any, key1: Any, high: Any, low: Any) -> tuple[Any, Any]:
    """Threefry-2x32 with 20 rounds (Salmon and others, 2011): two uint32 words from a key and a 64-bit counter."""
    keys = (key0, key1, key0 ^ key1 ^ _KEY_PARITY)
    a, b = key0 + high, key1 + low
    # While tracing, a number takes three nodes each time that it meets an array. So each distance is spread only once.
    spread = functools.cache(functools.partial(full_like, b)) if isinstance(b, Array) else int
    for group in range(1, 6):
        for distance in _ROTATIONS[(group - 1) % 2]:
            a = a + b
            b = (b << spread(distance) | b >> spread(32 - distance)) ^ a
        a, b = a + keys[group % 3], b + (keys[(group + 1) % 3] + group)
    return a, b


def high_product(a: Any, b: Any) -> Any:
    """The upper word of the product of two unsigned words, with no wider dtype."""
    half = 4 * a.dtype.itemsize
    mask = (1 << half) - 1
    first = (a >> half) * (b & mask) + ((a & mask) * (b & mask) >> half)
    second = (a & mask) * (b >> half) + (first & mask)
    return (a >> half) * (b >> half) + (first >> half) + (second >> half)


def normal_quantile(p: Any, *, far: bool = True) -> Any:
    """The x at which the standard normal distribution reaches p. `far=False` promises that 1e-10 < p < 1 - 1e-10."""
    return centred_quantile(p - 0.5, p.__array_namespace__().minimum(p, 1 - p), far=far)


def centred_quantile(offset: Any, beyond: Any, *, far: bool = True) -> Any:
    """`normal_quantile` of `0.5 + offset`. `beyond` is `0.5 - abs(offset)`, which the caller knows to more digits."""
    xp = offset.__array_namespace__()
    depth = xp.sqrt(-xp.log(beyond))
    tail = _ratio(_TAIL, depth - 1.6)
    if far:
        tail = xp.where(depth <= 5, tail, _ratio(_FAR_TAIL, xp.maximum(depth - 5, 0)))
    centre = offset * _ratio(_CENTRE, xp.maximum(0.180625 - offset * offset, 0))
    return xp.where(xp.abs(offset) <= 0.425, centre, xp.copysign(tail, offset))


def normal_probability(x: Array) -> Array:
    """The standard normal distribution function, which keeps its relative accuracy in the left tail."""
    xp = x.__array_namespace__()
    switch, terms = (2.0, 24) if x.dtype.itemsize == 4 else (3.0, 56)
    depth = xp.clip(-x, switch, 40.0)
    fraction = depth  # Laplace's continued fraction
    for term in range(terms, 0, -1):
        fraction = depth + term / fraction
    tail = xp.exp(-0.5 * depth * depth) / (fraction * math.sqrt(2 * math.pi))
    result: Array = xp.where(x < -switch, tail, 0.5 + 0.5 * xp.erf(x * math.sqrt(0.5)))
    return result


def _ratio(polynomials: Sequence[Sequence[float]], x: Any) -> Any:
    totals = []
    for coefficients in polynomials:
        total = coefficients[0]
        for coefficient in coefficients[1:]:
            total = total * x + coefficient
        totals.append(total)
    return totals[0] / totals[1]
