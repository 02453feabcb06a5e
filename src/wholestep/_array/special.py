"""Special functions: the gamma family, the inverse error function, and logsumexp.

Each computes in the dtype of its argument, so float32 runs on devices that lack float64.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from wholestep._array import arithmetic, comparison, dtypes, reductions
from wholestep._array.arguments import Axes, as_axes
from wholestep._array.array import Array, ArrayLike
from wholestep._array.comparison import isfinite, isinf, where
from wholestep._array.conversion import common_dtype, convert, operand, value_of
from wholestep._array.derived import with_derivative
from wholestep._array.elementwise import FLOATING, elementwise
from wholestep._array.manipulation import broadcast_arrays
from wholestep._array.sampling import centred_quantile
from wholestep._array.transcendental import exp, log, log1p, sin, tan
from wholestep._graph.core import StopGradient

STIRLING_FROM = 10  # From this argument on, Stirling's series is exact to the precision of float64.
_BERNOULLI_NUMBERS = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66, 12: -691 / 2730, 14: 7 / 6}
# The terms of the Taylor series at 2, by the bytes of the dtype. Each is at most a quarter of the one before.
_TAYLOR_TERMS = {4: 15, 8: 30}


def lgamma(x: ArrayLike, /) -> Array:
    """The logarithm of the magnitude of the gamma function. It is infinite at 0 and at the negative integers.

    >>> round(float(ws.exp(ws.lgamma(5.0))))
    24
    """
    return _with_slope("lgamma", _lgamma, lambda x, y: _digamma(x), x)


def digamma(x: ArrayLike, /) -> Array:
    """The derivative of `lgamma`. It is NaN at the negative integers.

    >>> f"{ws.digamma(1.0):.4f}"
    '-0.5772'
    """
    return elementwise("digamma", FLOATING, lambda a: _digamma(Array(a))._value, x)


def erfinv(x: ArrayLike, /) -> Array:
    """The inverse of `erf`. It is infinite at -1 and 1, and NaN beyond them.

    >>> f"{ws.erfinv(ws.erf(0.5)):.4f}"
    '0.5000'
    """
    return _with_slope("erfinv", _erfinv, lambda x, y: exp(y * y) * (math.sqrt(math.pi) / 2), x)


def logsumexp(
    x: ArrayLike,
    /,
    axis: Axes = None,
    *,
    b: ArrayLike | None = None,
    keepdims: bool = False,
    where: ArrayLike | None = None,
) -> Array:
    """`log(sum(b * exp(x)))` along some axes, without overflow. Only the terms for which `where` is true count.

    A sum of no terms, or of terms that are all minus infinity, gives minus infinity, and has a gradient of 0.

    >>> ws.logsumexp(ws.asarray([[1000.0, -ws.inf], [0.0, -ws.inf]]), axis=-1).tolist()
    [1000.0, 0.0]
    """
    name, choose = "logsumexp", comparison.where
    dtype = dtypes.floating(common_dtype(name, [operand(name, part) for part in (x, b) if part is not None]))
    terms, weights = Array(value_of(name, x, dtypes.working(dtype))), None
    if b is not None:
        terms, weights = broadcast_arrays(terms, Array(value_of(name, b, terms.dtype)))
    if where is not None:
        terms = choose(convert(name, where), terms, -math.inf)
    axes = as_axes(name, axis, terms.shape)
    peak: Array | float = 0.0
    if terms.size:
        counted = terms if weights is None else choose(weights == 0, -math.inf, terms)
        peak = Array(StopGradient()(reductions.max(counted, axis=axes, keepdims=True)._value))
        peak = choose(isfinite(peak), peak, 0)
    scaled = exp(terms - peak)
    if weights is not None:
        scaled = choose((weights == 0) & ~isfinite(scaled), 0, scaled * weights)
    total = reductions.sum(scaled, axis=axes, keepdims=keepdims)
    # The choice keeps the infinite slope of log(0) out of the gradient.
    result = choose(total == 0, -math.inf, log(total))
    return (result + peak.reshape(total.shape) if isinstance(peak, Array) else result).astype(dtype, copy=False)


def stirling_remainder(x: Array) -> Array:
    """`lgamma(x) - ((x - 1/2) log(x) - x + log(2 pi) / 2)`, for x of at least `STIRLING_FROM`."""
    return _polynomial([number / (n * (n - 1)) for n, number in _BERNOULLI_NUMBERS.items()], 1 / (x * x)) / x


def digamma_remainder(x: Array) -> Array:
    """`digamma(x) - log(x)`, for x of at least `STIRLING_FROM`."""
    inverse = 1 / x
    series = _polynomial([number / n for n, number in _BERNOULLI_NUMBERS.items()], inverse * inverse)
    return (series * inverse + 0.5) * -inverse


def _with_slope(
    name: str, function: Callable[[Array], Array], slope: Callable[[Array, Array], Array], x: ArrayLike
) -> Array:
    """An elementwise function whose slope is `slope(argument, result)`."""

    def formula(a: Array) -> Array:
        return with_derivative(name, lambda x: [function(x)], lambda xs, ys, dots: [dots[0] * slope(*xs, *ys)], a)[0]

    return elementwise(name, FLOATING, lambda a: formula(Array(a))._value, x)


def _lgamma(x: Array) -> Array:
    size, whole, rest = _reduced(x)
    # gamma(x + 1) = x gamma(x) leads from 2 + rest to whole + rest.
    rising = math.prod(where(whole > step, rest + step, 1) for step in range(2, STIRLING_FROM))
    near = _polynomial(_taylor_series(x.dtype.itemsize), rest) * rest - where(whole < 2, log1p(rest), 0)
    logarithm = log(size)
    near += where(whole == 0, -logarithm, log(rising))
    far = (size - 0.5) * (logarithm - 1) + (math.log(2 * math.pi) - 1) / 2 + stirling_remainder(size)
    y = where(size < STIRLING_FROM, near, far)
    reflected = -log(abs(sin(math.pi * rest)) / math.pi) - logarithm - y
    return where(isinf(x), math.inf, where(x < 0, reflected, y))


def _digamma(x: Array) -> Array:
    size, whole, rest = _reduced(x)
    slopes = [coefficient * (n + 1) for n, coefficient in enumerate(_taylor_series(x.dtype.itemsize))]
    near = _polynomial(slopes, rest) - where(whole < 2, 1 / (1 + rest), 0) - where(whole == 0, 1 / size, 0)
    near += sum(where(whole > step, 1 / (rest + step), 0) for step in range(2, STIRLING_FROM))
    y = where(size < STIRLING_FROM, near, log(size) + digamma_remainder(size))
    reflected = y + 1 / size + math.pi / tan(math.pi * rest) + where(rest == 0, math.nan, 0.0)
    return where(x == 0, -1 / x, where(x < 0, reflected, y))


def _reduced(x: Array) -> tuple[Array, Array, Array]:
    """The magnitude of x, the whole number nearest to that, and their exact difference."""
    size = abs(x)
    whole = arithmetic.round(size)
    return size, whole, size - whole


def _erfinv(x: Array) -> Array:
    size = abs(x)
    y: Array = centred_quantile(x / 2, (1 - size) / 2) * math.sqrt(0.5)
    return where(size == 1, x * math.inf, y)


@functools.cache
def _taylor_series(itemsize: int) -> list[float]:
    """The coefficients of `lgamma(2 + t) / t`, lowest power first: 1 - gamma, then (-1)**k (zeta(k) - 1) / k."""

    def zeta_less_one(k: int, cut: int = 32) -> float:
        """The terms from `cut` on are summed by the Euler-Maclaurin formula."""
        corrections = (
            number * math.comb(k + n - 2, n - 1) / n * cut ** (1 - k - n) for n, number in _BERNOULLI_NUMBERS.items()
        )
        return math.fsum([*(n**-k for n in range(2, cut)), cut ** (1 - k) / (k - 1), cut**-k / 2, *corrections])

    return [1 - np.euler_gamma, *((-1) ** k * zeta_less_one(k) / k for k in range(2, _TAYLOR_TERMS[itemsize] + 1))]


def _polynomial(coefficients: Sequence[float], x: Array) -> Array:
    """The lowest power comes first."""
    total = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        total = total * x + coefficient
    return total
