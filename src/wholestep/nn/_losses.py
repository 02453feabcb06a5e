"""Losses. Each takes `reduction`: "mean", "sum", or "none" for the loss of each element.

None of them broadcasts its input against its target: shapes (N, 1) and (N,) would silently compare every pair. Each
computes in at least float32, and rounds its result to the dtype of its input.
"""

import functools
import math
from typing import Any, TypeAlias

import wholestep as ws
from wholestep._array.array import ArrayLike
from wholestep._base.errors import ArgumentError, DTypeError, ShapeError
from wholestep._base.options import check_bools
from wholestep._graph.scalar import is_float
from wholestep.nn import _arguments
from wholestep.nn._activations import class_axis, relu, softplus
from wholestep.nn._denominators import is_collecting, reduced, with_denominator
from wholestep.nn._hyperparameters import required
from wholestep.nn._labels import class_labels, class_mask, require_one_label_each

_Operand: TypeAlias = tuple[ws.Array]

# As in PyTorch, `binary_cross_entropy` stays finite at 0 and 1: these bound its logarithms and its slope's divisor.
_LEAST_LOGARITHM, _LEAST_VARIANCE = -100.0, 1e-12


def cross_entropy(
    input: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    ignore_index: int | None = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    axis: int | None = None,
) -> ws.Array:
    """The cross-entropy of logits against labels.

    Args:
        input: The logits, with the classes on `axis`.
        target: Integer labels, with the shape of the logits less that axis. Or probabilities of the logits' shape.
        weight: A factor for each class.
        ignore_index: A label that counts for nothing, such as that of padding.
        reduction: "mean", "sum" or "none". With labels, the mean divides by the total weight of those that are not
            ignored.
        label_smoothing: The share of each target that is spread evenly over all the classes.
        axis: The axis of the classes. The default is 1, as in PyTorch, so a sequence model passes -1.

    Returns:
        A scalar, or with `reduction="none"` a loss for each label.

    Raises:
        BoundsError: A label is out of range. This is checked in compiled code too.
        ShapeError: The shapes do not fit together.

    Example:
        >>> round(float(nn.cross_entropy(ws.zeros((3, 2)), ws.asarray([0, 1, 1]))), 4)
        0.6931
    """
    name, (logits, dtype), target = "cross_entropy", _arguments.working(input), ws.asarray(target)
    smoothing = _arguments.number(name, "label_smoothing", label_smoothing, high=1)
    axis = class_axis(name, axis, logits)
    if not is_float(target.dtype):
        return _label_loss(name, logits, target, weight, ignore_index, reduction, axis, dtype, smoothing)
    if target.shape != logits.shape:
        raise DTypeError(
            f"cross_entropy reads a floating target as probabilities, which need the logits' shape {logits.shape}, "
            f"got {target.shape}. If these are labels, convert them with .astype(ws.int32)."
        )
    share, shifted = _arguments.cast(target, logits.dtype), _shifted(logits, axis)
    if smoothing:
        share = share * (1 - smoothing) + smoothing / logits.shape[axis]
    if weight is not None:
        share = share * _class_weights(name, weight, logits, axis)
    surprises = ws.log(ws.exp(shifted).sum(axis=axis, keepdims=True)) - shifted
    return reduced(name, _weighted(surprises, share).sum(axis=axis), reduction, dtype, target, (axis,))


@functools.partial(ws.custom_jvp, nondiff_argnums=(1,))
def _shifted(logits: ws.Array, axis: int) -> ws.Array:
    """The logits less their greatest, which changes no probability. Neither infinity is subtracted from itself."""
    if not logits.size:
        return logits
    greatest = ws.maximum(logits.max(axis=axis, keepdims=True), float(ws.finfo(logits.dtype).min))
    return ws.where(logits == ws.inf, 0, logits - greatest)


@_shifted.defjvp
def _shifted_jvp(axis: int, primals: _Operand, tangents: _Operand) -> tuple[ws.Array, ws.Array]:
    return _shifted(primals[0], axis), tangents[0]


def nll_loss(
    input: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    ignore_index: int | None = -100,
    reduction: str = "mean",
    axis: int | None = None,
) -> ws.Array:
    """`cross_entropy` with integer labels, for input that has been through `log_softmax`."""
    log_probs, dtype = _arguments.working(input)
    axis = class_axis("nll_loss", axis, log_probs)
    return _label_loss("nll_loss", log_probs, ws.asarray(target), weight, ignore_index, reduction, axis, dtype, None)


def _label_loss(
    name: str,
    scores: ws.Array,
    target: ws.Array,
    weight: ArrayLike | None,
    ignore_index: int | None,
    reduction: str,
    axis: int,
    dtype: Any,
    smoothing: float | None,
) -> ws.Array:
    """The scores are logits, or with `smoothing=None` log-probabilities."""
    require_one_label_each(name, scores, axis, target)
    weight = None if weight is None else ws.asarray(weight)
    classes, key = scores.shape[axis], (target._value, ignore_index, None if weight is None else weight._value)
    labels = class_labels(name, target, classes, ignore_index)
    mask, counted = class_mask(labels, classes, axis), labels >= 0
    log_total: ws.Array | int = 0
    if smoothing is not None:
        # Subtracting this after the label's score has been picked saves the gradient a sum.
        scores = _shifted(scores, axis)
        log_total = ws.log(ws.where(counted, ws.exp(scores).sum(axis=axis), 1))
    losses, shares = log_total - ws.where(mask, scores, 0).sum(axis=axis), _arguments.cast(counted, scores.dtype)
    if weight is not None:
        weight = _class_weights(name, weight, scores, axis)
        shares = ws.where(mask, weight, 0).sum(axis=axis)
        losses = _weighted(losses, shares)
    if smoothing:
        surprises = ws.expand_dims(log_total, axis=axis) - scores
        spread = ws.where(counted, (surprises if weight is None else _weighted(surprises, weight)).sum(axis=axis), 0)
        losses = spread / classes if smoothing == 1 else losses * (1 - smoothing) + spread * (smoothing / classes)
    if reduction != "mean":
        return reduced(name, losses, reduction, dtype, target)
    total = divisor = shares.sum()
    if is_collecting():
        # To the trainer, a batch with nothing to count is a part of a larger one, to which it adds nothing.
        divisor = ws.where(total == 0, 1, total)
    return with_denominator(_arguments.cast(losses.sum() / divisor, dtype), total, key)


def _class_weights(name: str, weight: ArrayLike, scores: ws.Array, axis: int) -> ws.Array:
    weight = _arguments.shaped(name, "a weight for each class,", weight, scores.shape[axis : axis + 1], scores.dtype)
    return weight.reshape(len(weight), *(1,) * (scores.ndim - axis - 1))


def binary_cross_entropy_with_logits(
    input: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    reduction: str = "mean",
    pos_weight: ArrayLike | None = None,
) -> ws.Array:
    """The cross-entropy of `sigmoid(input)` against targets from 0 to 1.

    `weight` scales each loss and `pos_weight` its positive term. Both broadcast to the input's shape.
    """
    name = "binary_cross_entropy_with_logits"
    logits, share, dtype = _pair(name, input, target)
    positive = share if pos_weight is None else share * _factor(name, "pos_weight", pos_weight, logits)
    losses = _weighted(softplus(-logits), positive) + _weighted(softplus(logits), 1 - share)
    if weight is not None:
        losses = _weighted(losses, _factor(name, "weight", weight, logits))
    return reduced(name, losses, reduction, dtype, target)


def binary_cross_entropy(
    input: ArrayLike, target: ArrayLike, weight: ArrayLike | None = None, *, reduction: str = "mean"
) -> ws.Array:
    """The cross-entropy of probabilities against targets, both from 0 to 1. Anything else raises `BoundsError`.

    Each logarithm stops at -100. `weight` scales each loss, and broadcasts to the input's shape. For the output of a
    sigmoid, `binary_cross_entropy_with_logits` is more accurate.

    >>> round(float(nn.binary_cross_entropy([0.5], [1.0])), 4)
    0.6931
    """
    name = "binary_cross_entropy"
    x, share, dtype = _pair(name, input, target)
    message = f"{name} needs its input and target to be from 0 to 1. For logits, use {name}_with_logits."
    losses = log_loss(required(x, ~((x < 0) | (x > 1) | (share < 0) | (share > 1)).any(), message), share)
    if weight is not None:
        losses = losses * _factor(name, "weight", weight, x)
    return reduced(name, losses, reduction, dtype, target)


def log_loss(x: ws.Array, share: ws.Array) -> ws.Array:
    """The binary cross-entropy of each probability."""
    present, absent = _bounded_log(x, False), _bounded_log(x, True)
    return (share - 1) * absent - share * present  # type: ignore[no-any-return]


def log_loss_slope(x: ws.Array, share: ws.Array | int) -> ws.Array:
    return (x - share) / ws.maximum((1 - x) * x, _LEAST_VARIANCE)


@functools.partial(ws.custom_jvp, nondiff_argnums=(1,))
def _bounded_log(x: ws.Array, of_complement: bool) -> ws.Array:
    return ws.maximum(ws.log1p(-x) if of_complement else ws.log(x), _LEAST_LOGARITHM)


@_bounded_log.defjvp
def _bounded_log_jvp(of_complement: bool, primals: _Operand, tangents: _Operand) -> tuple[ws.Array, ws.Array]:
    (x,) = primals
    return _bounded_log(x, of_complement), tangents[0] * -log_loss_slope(x, 0 if of_complement else 1)


def kl_div(input: ArrayLike, target: ArrayLike, *, reduction: str = "mean", log_target: bool = False) -> ws.Array:
    """`target * (log(target) - input)`, for input of log-probabilities. A target of 0 adds nothing.

    With `log_target`, the target is a logarithm too. `reduction="batchmean"` divides the sum by the length of the first
    axis, and so gives the mean Kullback-Leibler divergence of the rows. "mean" divides by the number of elements.

    >>> round(float(nn.kl_div(ws.log(ws.asarray([[0.5, 0.5]])), [[1.0, 0.0]], reduction="batchmean")), 4)
    0.6931
    """
    check_bools("kl_div", log_target=log_target)
    _arguments.choice("kl_div", "reduction", reduction, ("mean", "batchmean", "sum", "none"))
    x, y, dtype = _pair("kl_div", input, target)
    share = ws.exp(y) if log_target else y
    log_share = y if log_target else ws.log(ws.where(share == 0, 1, share))
    losses = share * ws.where(share == 0, 0, log_share - x)
    if reduction == "batchmean":
        within = tuple(range(1, losses.ndim))
        return reduced("kl_div", losses.sum(axis=within), "mean", dtype, target, within)
    return reduced("kl_div", losses, reduction, dtype, target)


def gaussian_nll_loss(
    input: ArrayLike,
    target: ArrayLike,
    var: ArrayLike,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> ws.Array:
    """`(log(var) + (input - target) ** 2 / var) / 2`, and with `full` the constant `log(2 * pi) / 2` too.

    `var` is a number, broadcasts to the input's shape with as many axes, or lacks only the input's last axis. One below
    `eps` counts as `eps` and keeps its gradient, and a negative one raises `BoundsError`.

    >>> float(nn.gaussian_nll_loss([0.0], [2.0], 1.0))
    2.0
    """
    name = "gaussian_nll_loss"
    check_bools(name, full=full)
    x, y, dtype = _pair(name, input, target)
    variance = _arguments.cast(var, x.dtype)
    if variance.shape == x.shape[:-1] != x.shape:
        variance = variance[..., None]
    elif variance.ndim not in (0, x.ndim):
        raise ShapeError(
            f"{name} needs var to have the input's shape {x.shape} or {x.shape[:-1]}, got {variance.shape}."
        )
    variance, eps = _factor(name, "var", variance, x), _arguments.factor(name, "eps", eps)
    message = f"{name} got a negative var. Make it positive, as with nn.softplus or ws.exp."
    variance = required(variance, ~(variance < 0).any(), message)
    variance = ws.where(variance < eps, variance - ws.stop_gradient(variance) + eps, variance)
    losses = 0.5 * (ws.log(variance) + ws.square(x - y) / variance)
    return reduced(name, losses + 0.5 * math.log(2 * math.pi) if full else losses, reduction, dtype, target)


def mse_loss(input: ArrayLike, target: ArrayLike, *, reduction: str = "mean") -> ws.Array:
    """The squared error."""
    x, y, dtype = _pair("mse_loss", input, target)
    return reduced("mse_loss", ws.square(x - y), reduction, dtype, target)


def l1_loss(input: ArrayLike, target: ArrayLike, *, reduction: str = "mean") -> ws.Array:
    """The absolute error."""
    x, y, dtype = _pair("l1_loss", input, target)
    return reduced("l1_loss", ws.abs(x - y), reduction, dtype, target)


def huber_loss(input: ArrayLike, target: ArrayLike, *, reduction: str = "mean", delta: float = 1.0) -> ws.Array:
    """Half the squared error up to `delta`, and a straight line beyond."""
    if not (delta := _arguments.number("huber_loss", "delta", delta)):
        raise ArgumentError(f"huber_loss needs delta to be positive, got {delta!r}.")
    x, y, dtype = _pair("huber_loss", input, target)
    return reduced("huber_loss", _huber(x - y, delta), reduction, dtype, target)


def smooth_l1_loss(input: ArrayLike, target: ArrayLike, *, reduction: str = "mean", beta: float = 1.0) -> ws.Array:
    """`huber_loss` with `delta=beta`, divided by `beta`, so that its line has a slope of 1. With 0, `l1_loss`.

    >>> nn.smooth_l1_loss([0.5, 3.0], [0.0, 0.0], reduction="none").tolist()
    [0.125, 2.5]
    """
    beta = _arguments.number("smooth_l1_loss", "beta", beta)
    x, y, dtype = _pair("smooth_l1_loss", input, target)
    return reduced("smooth_l1_loss", _huber(x - y, beta) / beta if beta else ws.abs(x - y), reduction, dtype, target)


@functools.partial(ws.custom_jvp, nondiff_argnums=(1,))
def _huber(error: ws.Array, delta: float) -> ws.Array:
    size = ws.abs(error)
    inner = ws.minimum(size, delta)
    return inner * (size - 0.5 * inner)


@_huber.defjvp
def _huber_jvp(delta: float, primals: _Operand, tangents: _Operand) -> tuple[ws.Array, ws.Array]:
    return _huber(primals[0], delta), tangents[0] * ws.clip(primals[0], -delta, delta)


def hinge_loss(input: ArrayLike, target: ArrayLike, *, margin: float = 1.0, reduction: str = "mean") -> ws.Array:
    """`max(0, margin - input * target)`, for targets of -1 and 1."""
    x, y, dtype = _pair("hinge_loss", input, target)
    return reduced("hinge_loss", relu(_arguments.weak(margin) - x * y), reduction, dtype, target)


def multi_margin_loss(
    input: ArrayLike,
    target: ArrayLike,
    p: int = 1,
    margin: float = 1.0,
    weight: ArrayLike | None = None,
    *,
    reduction: str = "mean",
    axis: int | None = None,
) -> ws.Array:
    """The hinge loss for several classes: `max(0, margin - x[label] + x[i]) ** p` over the other i, by the classes."""
    name, (scores, dtype), target = "multi_margin_loss", _arguments.working(input), ws.asarray(target)
    _arguments.choice(name, "p", p, (1, 2))
    axis = class_axis(name, axis, scores)
    require_one_label_each(name, scores, axis, target)
    classes, margin = scores.shape[axis], _arguments.weak(margin)
    mask = class_mask(class_labels(name, target, classes), classes, axis)
    excess = ws.where(mask, 0, relu(margin - ws.where(mask, scores, 0).sum(axis=axis, keepdims=True) + scores))
    losses = (excess if p == 1 else ws.square(excess)).sum(axis=axis) / classes
    if weight is not None:
        losses = _weighted(losses, ws.where(mask, _class_weights(name, weight, scores, axis), 0).sum(axis=axis))
    return reduced(name, losses, reduction, dtype, target)


def _weighted(losses: ws.Array, weight: ws.Array) -> ws.Array:
    """The product, in which an infinite loss of no weight adds nothing, rather than NaN."""
    return weight * ws.where((weight == 0) & (losses == ws.inf), 0, losses)


def _pair(name: str, input: ArrayLike, target: ArrayLike) -> tuple[ws.Array, ws.Array, Any]:
    (x, dtype), target = _arguments.working(input), ws.asarray(target)
    if x.shape != target.shape:
        raise ShapeError(
            f"{name} needs its input and target to have one shape, got {x.shape} and {target.shape}. "
            "Broadcasting them would compare the wrong pairs: reshape one, as in input.reshape(target.shape)."
        )
    return x, _arguments.cast(target, x.dtype), dtype


def _factor(name: str, argument: str, value: ArrayLike, x: ws.Array) -> ws.Array:
    factor = _arguments.cast(value, x.dtype)
    if factor.ndim > x.ndim or any(a not in (1, b) for a, b in zip(factor.shape[::-1], x.shape[::-1], strict=False)):
        raise ShapeError(f"{name} cannot broadcast {argument} of shape {factor.shape} to the input's {x.shape}.")
    return factor
