"""Random numbers. They have PyTorch's distributions and follow its generators' seeds, but the bits are wholestep's."""

import functools
import math
from typing import Any

import wholestep as ws
from wholestep._array import dtypes
from wholestep.random._discrete import weighted_choices
from wholestep.random._gamma import log_slope
from wholestep.random._poisson import poisson_draws
from wholestep.torch._rules.operands import cast, widened
from wholestep.torch._rules.registry import Operation, rule

_GREATEST_RATE = 2.0**30  # Its counts fit int32.
# The continued fraction of the beta distribution takes this many rounds, and the square root of the concentration more.
_LEAST_ROUNDS = 30
_GREATEST_CONCENTRATION = 1e10


def _unit(op: Operation) -> ws.Array:
    """Uniform in the open interval from 0 to 1, so that its logarithm is finite and negative."""
    dtype = ws.float64 if op.result.dtype == ws.float64 else ws.float32
    return ws.random.uniform(op.key(), op.result.shape, dtype) + float(ws.finfo(dtype).eps) / 2


def _standard_normal(op: Operation) -> ws.Array:
    return ws.random.normal(op.key(), op.result.shape, dtypes.working(op.result.dtype))


@rule("rand", "rand_like")
def rand(op: Operation, like: Any, **options: Any) -> Any:
    return ws.random.uniform(op.key(), op.result.shape, op.result.dtype)


@rule("uniform")
def uniform(op: Operation, like: Any, low: Any = 0.0, high: Any = 1.0) -> Any:
    return ws.random.uniform(op.key(), op.result.shape, op.result.dtype, low, high)


@rule("randn", "randn_like")
def randn(op: Operation, like: Any, **options: Any) -> Any:
    return _standard_normal(op)


@rule("normal")
@widened
def normal(op: Operation, mean: Any = 0.0, std: Any = 1.0, size: Any = None, **options: Any) -> Any:
    if isinstance(std, ws.Array):
        op.require(std >= 0)
    return _standard_normal(op) * std + mean


@rule("normal_", "normal_functional")
def fill_normal(op: Operation, like: Any, mean: Any = 0.0, std: Any = 1.0) -> Any:
    return normal(op, mean, std)


@rule("log_normal")
def log_normal(op: Operation, like: Any, mean: Any = 1.0, std: Any = 2.0) -> Any:
    return ws.exp(normal(op, mean, std))


@rule("exponential")
def exponential(op: Operation, like: Any, rate: Any = 1.0) -> Any:
    return -ws.log(_unit(op)) / rate


@rule("cauchy")
def cauchy(op: Operation, like: Any, median: Any = 0.0, sigma: Any = 1.0) -> Any:
    return ws.tan((_unit(op) - 0.5) * math.pi) * sigma + median


@rule("geometric")
def geometric(op: Operation, like: Any, p: Any) -> Any:
    return ws.ceil(ws.log(_unit(op)) / ws.log1p(-p))


@rule("bernoulli")
@widened
def bernoulli(op: Operation, x: ws.Array, p: Any = None) -> Any:
    if p is None:
        p = 0.5 if op.name.startswith("bernoulli_.") else x
    if isinstance(p, ws.Array):
        op.require((p >= 0) & (p <= 1))
    return ws.random.bernoulli(op.key(), p, op.result.shape)


@rule("native_dropout")
@widened
def dropout(op: Operation, x: ws.Array, p: Any, train: bool | None) -> Any:
    if train is False:
        return x, True
    kept = ws.random.bernoulli(op.key(), 1 - p, x.shape)
    return x * kept * ws.where(p < 1, ws.divide(1, 1 - p), 0), kept


@rule("randint")
def randint(op: Operation, *args: Any, **options: Any) -> Any:
    *limits, _ = args
    return _integers(op, *[0, *limits][-2:])


@rule("randint_like")
def randint_like(op: Operation, like: Any, *limits: Any, **options: Any) -> Any:
    return _integers(op, *[0, *limits][-2:])


@rule("random")
def fill_random(op: Operation, like: Any, *limits: Any) -> Any:
    """With no upper limit, it reaches the greatest whole number below which the dtype has no gap."""
    low, high = [0, *(limits or [None])][-2:]
    if high is None and dtypes.kind(dtype := op.result.dtype) == "f":
        high = int(2 / float(ws.finfo(dtype).eps)) + 1
    elif high is None:
        high = 2 if dtype == ws.bool else ws.iinfo(dtype).max + 1
    return _integers(op, low, high)


def _integers(op: Operation, low: Any, high: Any) -> ws.Array:
    if isinstance(high, ws.Array):
        op.require(low < (high := cast(high, ws.int64)))
    is_small = all(isinstance(limit, int) and dtypes.holds(ws.int32, limit) for limit in (low, high))
    return ws.random.randint(op.key(), op.result.shape, low, high, ws.int32 if is_small else ws.int64)


@rule("randperm")
def randperm(op: Operation, count: int, **options: Any) -> Any:
    return ws.random.permutation(op.key(), count)


@rule("multinomial")
@widened
def multinomial(op: Operation, weights: ws.Array, count: int, replacement: bool = False) -> Any:
    op.require(((weights >= 0) & (weights < math.inf)).all(axis=-1) & (weights > 0).any(axis=-1))
    rows = weights.reshape(-1, weights.shape[-1])
    draw = functools.partial(weighted_choices, count=count, replace=replacement)
    return ws.vmap(draw)(ws.random.split(op.key(), len(rows)), rows)


@rule("poisson")
@widened
def poisson(op: Operation, rate: ws.Array) -> Any:
    op.require(is_sound := (rate >= 0) & (rate < _GREATEST_RATE))
    return poisson_draws(op.key(), ws.where(is_sound, rate, 0), ws.int32)


@rule("_standard_gamma")
@widened
def standard_gamma(op: Operation, concentration: ws.Array) -> Any:
    op.require((concentration > 0) & (concentration < math.inf))
    drawn = ws.random.gamma(op.key(), concentration, dtype=concentration.dtype)
    return ws.maximum(drawn, ws.finfo(op.result.dtype).smallest_normal)


@rule("_standard_gamma_grad")
@widened
def standard_gamma_slope(op: Operation, concentration: ws.Array, x: ws.Array) -> Any:
    return x * log_slope(concentration, x, ws.log(x))


@rule("_sample_dirichlet")
@widened
def dirichlet(op: Operation, concentration: ws.Array) -> Any:
    op.require((concentration > 0) & (concentration < math.inf))
    limits, shares = ws.finfo(op.result.dtype), ws.random.dirichlet(op.key(), concentration, dtype=concentration.dtype)
    return ws.clip(shares, limits.smallest_normal, 1 - limits.eps / 2)


@rule("_dirichlet_grad")
def dirichlet_slope(op: Operation, x: ws.Array, a: ws.Array, total: ws.Array) -> Any:
    """The slope in a of a draw x from Beta(a, total - a), at a fixed quantile, over 1 - x.

    The distribution function is a product of powers and a continued fraction, which converges fast below the mean.
    Above it, the mirror image serves.
    """
    x, a, total = (cast(part, ws.float64) for part in (x, a, total))
    is_mirrored = x > (a + 1) / (total + 2)
    p, z = ws.where(is_mirrored, total - a, a), ws.where(is_mirrored, 1 - x, x)
    op.require((p > 0) & (total < _GREATEST_CONCENTRATION))
    rounds = _LEAST_ROUNDS + ws.astype(ws.sqrt(ws.minimum(total.max(), _GREATEST_CONCENTRATION)), ws.int32)

    def fraction(p: ws.Array, total: ws.Array) -> ws.Array:
        def two_more_terms(i: ws.Array, tail: ws.Array) -> ws.Array:
            m = cast(rounds - 1 - i, ws.float64)
            even = (m + 1) * (total - p - m - 1) * z / ((p + 2 * m + 1) * (p + 2 * m + 2))
            return 1 - (p + m) * (total + m) * z / ((p + 2 * m) * (p + 2 * m + 1)) / (1 + even / tail)

        return 1 / ws.fori_loop(0, rounds, two_more_terms, ws.ones_like(z))

    value, slope = ws.jvp(fraction, (p, total), (cast(~is_mirrored, ws.float64), ws.ones_like(total)))
    of_powers = ws.log(x) - ws.digamma(ws.where(is_mirrored, a, a + 1)) + ws.digamma(total)
    return ws.where(is_mirrored, x, -x) / p * (value * of_powers + slope)
