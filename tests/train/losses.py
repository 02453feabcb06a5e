"""Losses of many forms, on data whose batches differ in what they count."""

import numpy as np
import pytest

import wholestep as ws
from tests.train.problems import points
from wholestep import nn

CLASS_WEIGHTS = np.float32([0.2, 1, 3, 0.5])


def padded(count=12):
    """Labels of which the second four are all ignored, and a few others."""
    x, y = points(count)
    y[[1, 4, 5, 6, 7, 9]] = -100
    return x, y


def cut(arrays, sizes, axis=0):
    return list(zip(*(np.split(array, np.cumsum(sizes)[:-1], axis) for array in arrays), strict=True))


def entropy(model, x, y, **options):
    return nn.cross_entropy(model(x), y, **options)


def squared(model, x, y, **options):
    return nn.mse_loss(model(x)[:, :3], x, **options)


def penalty(model):
    return 0.1 * nn.mse_loss(model.first.weight, ws.zeros_like(model.first.weight), reduction="sum")


def own_masked(model, x, y):
    return (entropy(model, x, y, reduction="none") * (y >= 0)).sum() / ws.maximum((y >= 0).sum(), 1)


def own_guarded(model, x, y):
    count = (y >= 0).astype(ws.int32).sum()
    return ws.where(count > 0, entropy(model, x, y, reduction="none").sum() / ws.where(count > 0, count, 1), 0)


def task_weighted(model, x, y):
    scales = model.last.bias[:2]
    return (ws.exp(-scales) * ws.stack([entropy(model, x, y), squared(model, x, y)]) + scales).sum()


def stated(model, x, y):
    count = (y >= 0).sum()
    return nn.as_mean(entropy(model, x, y, reduction="none").mean() * (len(x) / ws.maximum(count, 1)), count)


def in_a_loop(model, x, y):
    return ws.fori_loop(0, 2, lambda i, total: total + entropy(model, x * (i + 1), y), 0.0)


def in_a_branch(model, x, y):
    smoothed = model.last.bias[0] > 100
    return ws.cond(smoothed, lambda: squared(model, x, y), lambda: entropy(model, x, y, weight=CLASS_WEIGHTS))


SCALES = np.float32([1, 2, 3])

# Each of these has one denominator.
SIMPLE = {
    "ignored": entropy,
    "class weights": lambda *batch: entropy(*batch, weight=CLASS_WEIGHTS),
    "scaled": lambda *batch: -3 * -entropy(*batch) / 2,
    "penalised": lambda model, *batch: entropy(model, *batch) + penalty(model),
    "two heads": lambda model, x, y: entropy(model, x, y) + 0.5 * entropy(model, 2 * x, y),
    "sum": lambda *batch: entropy(*batch, reduction="sum"),
    "half a sum": lambda *batch: squared(*batch, reduction="sum") / 2,
    "sum by the batch's length": lambda model, x, y: 0.5 * squared(model, x, y, reduction="sum") / len(x),
    "sum and own sum": lambda model, x, y: entropy(model, x, y, reduction="sum") + 0.1 * ws.square(model(x)).sum(),
    "stated sum": lambda model, x, y: nn.as_sum(ws.square(model(x)).sum()),
    "own mean": lambda model, x, y: ws.square(model(x)).sum(axis=1).mean(),
    "own masked mean": own_masked,
    "own mean over an integer mask": own_guarded,
    "stated mean": stated,
    "own sum": lambda model, x, y: ws.square(model(x)).sum(),
    "half an own sum": lambda model, x, y: 0.5 * -(nn.log_softmax(model(x))[:, :3] * x).sum(),
    "own sum of means": lambda model, x, y: ws.vmap(lambda row: nn.mse_loss(model(row)[:3], row))(x).sum(),
    "own sum of shares": lambda model, x, y: (ws.square(model(x)) / len(x)).sum(),
    "own sum by a reciprocal": lambda model, x, y: ws.square(model(x)).sum() * (1 / len(x)),
    "own sum of column means": lambda model, x, y: ws.square(model(x)).mean(axis=0).sum(),
    "own normalised mask": lambda model, x, y: (model(x)[:, 0] * ((y >= 0) / ws.maximum((y >= 0).sum(), 1))).sum(),
    "in a branch": in_a_branch,
    "guarded by a branch": lambda *batch: ws.cond((batch[2] >= 0).any(), lambda: entropy(*batch), lambda: 0.0),
    "chosen": lambda model, x, y: ws.where(model.last.bias[0] > 0, entropy(model, x, y), entropy(model, -x, y)),
    "in a loop": in_a_loop,
    "scanned": lambda model, x, y: ws.scan(lambda h, s: (h * s, entropy(model, h, y)), x, SCALES)[1].mean(),
    "mapped": lambda model, x, y: ws.vmap(lambda scale: entropy(model, x * scale, y))(SCALES).mean(),
    "rematerialised": ws.remat(entropy),
}

COMPOUND = {
    "two denominators": lambda *batch: entropy(*batch, weight=CLASS_WEIGHTS) + 0.5 * squared(*batch),
    "stacked": lambda *batch: ws.stack([entropy(*batch), squared(*batch)]).mean(),
    "learned task weights": task_weighted,
    "ignored and own mean": lambda model, x, y: entropy(model, x, y) + ws.abs(model(x)).mean() + penalty(model),
    "penalised sum": lambda model, *batch: squared(model, *batch, reduction="sum") + penalty(model),
    "penalised own sum": lambda model, x, y: ws.square(model(x)).sum() + penalty(model),
    "own mean and own sum": lambda model, x, y: ws.square(model(x)).mean() + 0.1 * ws.abs(model(x)).sum(),
    "own norm": lambda model, x, y: ws.sqrt(ws.square(model(x)).sum()),
    "root": lambda *batch: ws.sqrt(squared(*batch)),
    "own root": lambda model, x, y: ws.sqrt(ws.square(model(x)).mean()),
}

LOSSES = SIMPLE | COMPOUND


def mostly_slow(names, quick=("class weights", "sum", "two denominators", "penalised sum", "own sum", "in a branch")):
    """Test cases for all the names, of which a few are in the quick suite."""
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]


def step_of(loss_fn):
    def step(state, *batch):
        loss, grads = ws.value_and_grad(loss_fn)(state.model, *batch)
        return state.update_metrics(None, batch[-1], loss=loss).apply_gradients(grads), loss

    return step


class Recurrent(nn.Module):
    def __init__(self):
        self.gru = nn.GRU(2, 3, key=ws.random.key(1))
        self.head = nn.Linear(3, 1, key=ws.random.key(2))

    def __call__(self, x):
        return self.head(self.gru(x)[0])[..., 0]


def sequences(time=5, count=7):
    """[time, batch, features] and [time, batch]."""
    x = np.random.default_rng(0).normal(size=(time, count, 2)).astype(np.float32)
    return x, x[..., 0].cumsum(axis=0)


def assert_trees_close(ours, theirs):
    ours, theirs = (dict(ws.tree.flatten_with_path(tree)[0]) for tree in (ours, theirs))
    assert ours.keys() == theirs.keys()
    for path in ours:
        np.testing.assert_allclose(ours[path], theirs[path], rtol=1e-4, atol=1e-6, err_msg=path)
