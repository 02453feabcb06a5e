"""The gamma distribution, and the beta and Dirichlet distributions that are made from it.

Draws have derivatives in their parameters, by implicit reparameterisation (Figurnov and others, 2018): as a parameter
changes, each draw moves so that the probability of a smaller one stays the same.
"""

import math

import numpy as np

from wholestep._array import dtypes
from wholestep._array.arguments import ShapeLike
from wholestep._array.arithmetic import sqrt
from wholestep._array.array import Array, ArrayLike
from wholestep._array.comparison import isfinite, maximum, minimum, where
from wholestep._array.conversion import convert, is_number, operand
from wholestep._array.creation import asarray, full
from wholestep._array.derived import Arrays, with_derivative
from wholestep._array.dtypes import DTypeLike
from wholestep._array.manipulation import broadcast_to, stack
from wholestep._array.special import STIRLING_FROM, digamma, digamma_remainder
from wholestep._array.transcendental import exp, expm1, log, log1p, logistic
from wholestep._base.errors import ArgumentError, ShapeError
from wholestep._graph.core import DType, StopGradient
from wholestep.random._continuous import normal
from wholestep.random._keys import (
    as_key,
    float_dtype,
    result_shape,
    split,
    unit_floats,
)
from wholestep.random._rejection import first_accepted

_SERIES_TERMS = {4: 12, 8: 20}  # by the bytes of the dtype. For x below 1, term k is at most 1 / k! of the first.
_QUADRATURE_NODES = {4: 24, 8: 48}
_NEGLIGIBLE_EXPONENT = {4: 20.0, 8: 40.0}  # The integral ends where its integrand has fallen by e to this power.


def gamma(key: ArrayLike, a: ArrayLike, shape: ShapeLike | None = None, dtype: DTypeLike = dtypes.float32) -> Array:
    """Floats from the gamma distribution with the concentration `a` and rate 1. `a` broadcasts to `shape`.

    A number `a` that is not positive and finite raises `ArgumentError`, and such an element of an array gives NaN.

    >>> round(ws.random.gamma(ws.random.key(0), 3.0, (10_000,)).mean().item())
    3
    """
    name = "random.gamma"
    wanted = float_dtype(name, dtype)
    (concentration,) = _concentrations(name, shape, wanted, a=a)
    return gamma_draws(as_key(name, key), concentration)[0].astype(wanted, copy=False)


def beta(
    key: ArrayLike, a: ArrayLike, b: ArrayLike, shape: ShapeLike | None = None, dtype: DTypeLike = dtypes.float32
) -> Array:
    """Floats from 0 to 1, from the beta distribution with mean `a / (a + b)`. The parameters are taken as by `gamma`.

    >>> round(ws.random.beta(ws.random.key(0), 1.0, 4.0, (10_000,)).mean().item(), 1)
    0.2
    """
    name = "random.beta"
    wanted = float_dtype(name, dtype)
    first, second = gamma_draws(as_key(name, key), stack(_concentrations(name, shape, wanted, a=a, b=b)))[1]
    return logistic(first - second).astype(wanted, copy=False)


def dirichlet(
    key: ArrayLike, alpha: ArrayLike, shape: ShapeLike | None = None, dtype: DTypeLike = dtypes.float32
) -> Array:
    """Shares that add up to 1 along the last axis, from the Dirichlet distribution with the concentrations `alpha`.

    The other axes of `alpha` broadcast to `shape`. A concentration that is not positive and finite gives a row of NaN.
    Raises `ShapeError` if there are no classes.

    >>> ws.random.dirichlet(ws.random.key(0), [1.0, 2.0, 3.0], (5,)).shape
    (5, 3)
    """
    name = "random.dirichlet"
    wanted, given = float_dtype(name, dtype), convert(name, alpha)
    if not given.ndim or not given.shape[-1]:
        raise ShapeError(
            f"{name} needs a concentration for each class along the last axis, got the shape {given.shape}."
        )
    sizes = (*result_shape(name, shape, given[..., 0]), given.shape[-1])
    logarithms = gamma_draws(as_key(name, key), *_concentrations(name, sizes, wanted, alpha=given))[1]
    weights = exp(logarithms - Array(StopGradient()(logarithms.max(-1, keepdims=True)._value)))
    return (weights / weights.sum(-1, keepdims=True)).astype(wanted, copy=False)


def gamma_draws(key: Array, a: Array) -> Arrays:
    """A draw for each concentration, and its logarithm, which stays finite where the draw underflows."""

    def tangents(inputs: Arrays, results: Arrays, dots: Arrays) -> Arrays:
        log_dot = dots[1] * log_slope(inputs[1], *results)
        return [results[0] * log_dot, log_dot]

    return with_derivative("random.gamma", _marsaglia_tsang, tangents, key, a)


def log_slope(a: Array, x: Array, log_x: Array) -> Array:
    """The derivative in the concentration of the logarithm of a draw x."""
    # Below 1, this is the power series of the distribution function, differentiated term by term.
    term, gap = 1 / a, digamma(a + 1) - log_x
    series = term * gap
    for k in range(1, _SERIES_TERMS[a.dtype.itemsize]):
        term, gap = term * minimum(x, 1) / (a + k), gap + 1 / (a + k)
        series += term * gap

    # From 1 on, it is an integral over the logarithms that lie at a distance v beyond log(x), on the side away from
    # their mean, digamma(a). The integrand is then positive, and falls at least as fast as the bound that gives `end`.
    x, fall = maximum(x, 1), _NEGLIGIBLE_EXPONENT[a.dtype.itemsize]
    from_mean = where(a < STIRLING_FROM, log(x) - digamma(a), log(x / a) - digamma_remainder(a))
    is_above, excess = from_mean > 0, x - a
    square, linear = where(is_above, x / 4, a / 2), where(is_above, excess / 2, -excess - fall / 2)
    constant = where(is_above, fall / 2, fall)
    end = (sqrt(linear * linear + 4 * square * constant) - linear) / (2 * square)
    signed_end = Array(StopGradient()(where(is_above, end, -end)._value))
    nodes, weights = np.polynomial.legendre.leggauss(_QUADRATURE_NODES[a.dtype.itemsize])
    v = signed_end[..., None] * asarray((nodes + 1) / 2, dtype=a.dtype)
    density = exp(-excess[..., None] * v - x[..., None] * (expm1(v) - v))
    integral = ((from_mean[..., None] + v) * density * asarray(weights / 2, dtype=a.dtype)).sum(-1) * signed_end
    return where(log_x < 0, series, integral)


def _marsaglia_tsang(key: Array, a: Array) -> Arrays:
    """Their method (2000) needs a >= 1. A draw for a + 1, times a uniform draw to the power 1 / a, is one for a."""
    is_small, (for_rounds, for_scale) = a < 1, split(key)
    centre = where(is_small, a + 1, a) - 1 / 3

    def propose(for_normal: Array, for_test: Array) -> tuple[Array, Array]:
        step = normal(for_normal, a.shape, a.dtype) / (3 * sqrt(centre))
        # The paper's bound, with the terms that cancel left out. Its series serves where the rest would cancel too.
        rest = log1p(step) - step * (1 - step * (1 / 2 - step / 3))
        series = step**4 * (-1 / 4 + step * (1 / 5 + step * (-1 / 6 + step * (1 / 7 - step / 8))))
        bound = centre * (3 * where(abs(step) < 0.01, series, rest))
        is_accepted = log(unit_floats("random.gamma", for_test, a.shape, a.dtype, centred=True)) < bound
        return centre * (1 + step) ** 3, is_accepted

    drawn = first_accepted(for_rounds, propose, full(a.shape, math.nan, dtype=a.dtype), (a > 0) & isfinite(a))
    log_scale = where(is_small, log(unit_floats("random.gamma", for_scale, a.shape, a.dtype, centred=True)) / a, 0)
    return [drawn * exp(log_scale), log(drawn) + log_scale]


def _concentrations(operation: str, shape: ShapeLike | None, dtype: DType, **parameters: ArrayLike) -> list[Array]:
    given = {name: operand(operation, value) for name, value in parameters.items()}
    for name, value in given.items():
        if is_number(value) and not 0 < value < math.inf:
            raise ArgumentError(f"{operation} needs `{name}` to be positive and finite, got {value}.")
    sizes = result_shape(operation, shape, *given.values())
    return [broadcast_to(asarray(value, dtype=dtypes.working(dtype)), sizes) for value in given.values()]
