import numpy as np
import pytest

import wholestep as ws
from tests.nn.reference import assert_close, assert_function_matches, cases, integers, normal
from wholestep import nn

LOGITS, LABELS, GRID_LOGITS = normal(7, 5) * 3, integers(5, 7), normal(2, 5, 3, 4)
PADDED, GRID = np.where(np.arange(7) % 3, LABELS, -100), integers(5, 2, 3, 4)
SHARES = np.exp(normal(7, 5, seed=1)) / np.exp(normal(7, 5, seed=1)).sum(axis=1, keepdims=True)
WEIGHT = np.float32([0.5, 1, 2, 0, 3])

# The name, the options, and the arrays.
LOSSES = {
    "labels": ("cross_entropy", {}, LOGITS, LABELS),
    "one-example": ("cross_entropy", {}, LOGITS[0], np.array(2)),
    "ignored-smoothed": ("cross_entropy", {"label_smoothing": 0.2}, LOGITS, PADDED),
    "weighted": ("cross_entropy", {"weight": WEIGHT}, LOGITS, PADDED),
    "all-options": ("cross_entropy", {"weight": WEIGHT, "ignore_index": 1, "label_smoothing": 0.1}, GRID_LOGITS, GRID),
    "soft": ("cross_entropy", {}, LOGITS, SHARES),
    "soft-all-options": ("cross_entropy", {"weight": WEIGHT, "label_smoothing": 0.1}, LOGITS, SHARES),
    "nll": ("nll_loss", {}, LOGITS, PADDED),
    "nll-weighted": ("nll_loss", {"weight": WEIGHT, "ignore_index": 0}, GRID_LOGITS, GRID),
    "binary": ("binary_cross_entropy_with_logits", {}, LOGITS * 20, SHARES),
    "binary-weighted": (
        "binary_cross_entropy_with_logits",
        {"weight": WEIGHT, "pos_weight": WEIGHT + 1},
        LOGITS,
        SHARES,
    ),
    "squared": ("mse_loss", {}, LOGITS, SHARES),
    "absolute": ("l1_loss", {}, LOGITS.round(), SHARES.round()),
    "huber": ("huber_loss", {"delta": 2.0}, LOGITS.round(), SHARES.round()),
    "margin": ("multi_margin_loss", {}, LOGITS, LABELS),
    "margin-squared": ("multi_margin_loss", {"p": 2, "margin": 0.5, "weight": WEIGHT}, LOGITS, LABELS),
}


def each_reduction(loss, **options):
    return lambda *arrays: [loss(*arrays, reduction=reduction, **options) for reduction in ("mean", "sum", "none")]


@cases(LOSSES)
def test_a_loss_matches_pytorch(case, torch, device):
    name, options, *arrays = case
    tensors = {key: torch.tensor(x).double() if isinstance(x, np.ndarray) else x for key, x in options.items()}
    theirs = each_reduction(getattr(torch.nn.functional, name), **tensors)
    assert_function_matches(torch, device, each_reduction(getattr(nn, name), **options), theirs, *arrays)


def test_hinge_is_pytorchs_margin_ranking_against_zero(torch, device):
    signs = np.where(SHARES > 0.2, 1, -1)

    def theirs(x, target, **options):
        return torch.nn.functional.margin_ranking_loss(x, torch.zeros_like(x), target, **options)

    ours = each_reduction(nn.hinge_loss, margin=0.5)
    assert_function_matches(torch, device, ours, each_reduction(theirs, margin=0.5), LOGITS, signs)


def test_the_classes_may_be_on_another_axis():
    last = np.moveaxis(GRID_LOGITS, 1, -1)
    assert_close(nn.cross_entropy(last, GRID, WEIGHT, axis=-1), nn.cross_entropy(GRID_LOGITS, GRID, WEIGHT))


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int32", "uint64", ">i4"])
def test_labels_may_have_any_integer_dtype(dtype):
    assert nn.cross_entropy(LOGITS, LABELS.astype(dtype)) == nn.cross_entropy(LOGITS, LABELS)


def test_a_masked_class_and_a_padded_row_leave_the_loss_and_gradient_finite(device):
    logits = np.float32([[0, 0, -np.inf], [1e30, 0, -1e30]])
    losses = (lambda x: nn.cross_entropy(x, [0, -100]), lambda x: nn.cross_entropy(x[:1], [[1.0, 0, 0]]))
    for loss, grad in ws.jit(lambda x: [ws.value_and_grad(f)(x) for f in losses], device=device)(logits):
        assert_close(loss, np.log(2))
        assert_close(grad, [[-0.5, 0.5, 0], [0, 0, 0]])


def test_one_hot_marks_each_label_on_a_new_last_axis():
    assert_close(nn.one_hot(GRID, 5), np.eye(5)[GRID])
    assert nn.one_hot([1], 2, dtype=ws.int32).dtype == ws.int32


@cases(LOSSES)
@pytest.mark.parametrize("dtype", [ws.float16, ws.bfloat16])
def test_a_loss_of_half_precision_input_is_rounded_once(case, dtype):
    name, options, scores, target = case
    loss, half = each_reduction(getattr(nn, name), **options), ws.asarray(scores).astype(dtype)
    for ours, wide in zip(loss(half, target), loss(half.astype(ws.float32), target), strict=True):
        assert ours.dtype == dtype
        assert ours.tolist() == wide.astype(dtype).tolist()


def test_the_mean_of_squares_that_overflow_float16_does_not(device):
    errors = np.float16([300, 0, 0, 0])
    assert ws.jit(nn.mse_loss, device=device)(errors, np.zeros(4, np.float16)) == np.float16(22500)


INF, LN2 = np.inf, np.log(2)
BINARY = "binary_cross_entropy_with_logits"

# The name, the options, the input and the target; then the summed loss and its gradient.
LIMITS = {
    "binary-right": (BINARY, {}, [-INF, INF], [0.0, 1.0], 0, [0, 0]),
    "binary-wrong": (BINARY, {}, [-INF, INF], [1.0, 0.0], INF, [-1, 1]),
    "binary-no-weight": (BINARY, {"weight": [0.0, 2.0]}, [INF, 0], [0.0, 0.0], 2 * LN2, [0, 1]),
    "binary-no-positive-weight": (BINARY, {"pos_weight": 0.0}, [-INF], [1.0], 0, [0]),
    "certain-and-right": ("cross_entropy", {}, [[INF, 1, -INF]], [0], 0, [[0, 0, 0]]),
    "certain-and-wrong": ("cross_entropy", {}, [[INF, 1, -INF]], [1], INF, [[1, -1, 0]]),
    "certain-soft": ("cross_entropy", {}, [[INF, 1, -INF]], [[1.0, 0, 0]], 0, [[0, 0, 0]]),
    "ignored-row-all-masked": ("cross_entropy", {}, [[0, 0], [-INF, -INF]], [0, -100], LN2, [[-0.5, 0.5], [0, 0]]),
    "masked-label-of-no-weight": ("cross_entropy", {"weight": [1.0, 0]}, [[0, -INF]], [1], 0, [[0, 0]]),
    "smoothed-onto-a-masked-class": ("cross_entropy", {"label_smoothing": 0.5}, [[0, -INF]], [0], INF, [[0.25, -0.25]]),
    "smoothed-past-a-masked-class": (
        "cross_entropy",
        {"label_smoothing": 0.75, "weight": [1.0, 1, 0]},
        [[0, 0, -INF]],
        [0],
        0.75 * LN2,
        [[-0.125, 0.125, 0]],
    ),
    "nll-of-no-weight": ("nll_loss", {"weight": [1.0, 0]}, [[0, -INF]], [1], 0, [[0, 0]]),
    "hinge": ("hinge_loss", {}, [INF, -INF, 0], [1, -1, 1], 1, [0, 0, -1]),
    "huber": ("huber_loss", {}, [INF, -INF], [0.0, 0.0], INF, [1, -1]),
    "margin": ("multi_margin_loss", {"p": 2}, [[INF, 0], [0, -INF]], [0, 0], 0, [[0, 0], [0, 0]]),
}


@cases(LIMITS)
def test_infinite_input_gives_the_limit_of_the_loss_and_of_its_slope(case, device):
    name, options, scores, target, value, slope = case
    summed = ws.value_and_grad(lambda x: getattr(nn, name)(x, target, reduction="sum", **options))
    loss, grad = ws.jit(summed, device=device)(np.float32(scores))
    np.testing.assert_allclose(loss, value, rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(grad, slope, rtol=1e-5, atol=1e-6)
