"""Random numbers. They have PyTorch's distributions and follow its generators' seeds, but the bits are wholestep's."""

import math
from typing import Any

import wholestep as ws
from wholestep._array import dtypes
from wholestep.torch._rules.operands import cast, widened
from wholestep.torch._rules.registry import Operation, rule


def _unit(op: Operation, shape: tuple[int, ...] | None = None) -> ws.Array:
    """Uniform in the open interval from 0 to 1, so that its logarithm is finite and negative."""
    dtype = ws.float64 if op.result.dtype == ws.float64 else ws.float32
    return ws.random.uniform(op.key(), shape or op.result.shape, dtype) + float(ws.finfo(dtype).eps) / 2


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
    if count == 1 or not replacement:
        # Each class arrives after an exponential wait, at the rate of its weight. The first to arrive are the sample.
        speeds = weights / -ws.log(_unit(op, weights.shape))
        return speeds.argmax(axis=-1) if count == 1 else ws.top_k(speeds, count).indices
    totals = ws.cumulative_sum(weights.reshape(-1, weights.shape[-1]), axis=-1)
    return ws.vmap(ws.searchsorted)(totals, _unit(op, (len(totals), count)) * totals[:, -1:])
