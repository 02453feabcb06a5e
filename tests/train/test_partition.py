"""The ranks' parts of a graph compute what the graph does, whichever axis is cut and whatever is done to it."""

import random

import numpy as np
import pytest

import wholestep as ws
from tests.train.losses import mostly_slow
from tests.train.threads import on_ranks
from wholestep._graph.core import evaluate_graph, trace
from wholestep.train._partition import Share
from wholestep.train._splits import Split


def along(x, rng):
    return rng.randrange(x.ndim)


def merged(x, rng):
    axis = along(x, rng)
    return x.reshape(*x.shape[:axis], -1, *x.shape[axis + 2 :])


def halved(x, rng):
    axis = along(x, rng)
    return (
        x.reshape(*x.shape[:axis], *rng.choice([(2, -1), (-1, 2)]), *x.shape[axis + 1 :])
        if x.shape[axis] % 2 == 0
        else x
    )


def sliced(x, rng):
    size = x.shape[axis := along(x, rng)]
    part = rng.choice([slice(size // 2, None), slice(None, None, -1), slice(-1, None), slice(None, None, 2)])
    return x[(*[slice(None)] * axis, part)]


def picked(x, rng):
    indices = ws.astype(x > 0, ws.int32) * (x.shape[axis := along(x, rng)] - 1)
    return ws.take_along_axis(x, indices, axis=axis) + ws.take(x, ws.arange(x.shape[axis])[::-1], axis=axis)


def scanned(x, rng):
    weight, summed = ws.sin(x).mean(), rng.random() < 0.3

    def body(carry, row):
        state, total = carry
        state = ws.tanh(state * weight + row)
        return (state + state.mean() if summed else state, total + state.sum()), state

    (_, total), states = ws.scan(body, (ws.zeros(x.shape[1:]), ws.zeros(())), x)
    return states + total / x.size


MOVES = [
    merged,
    halved,
    sliced,
    picked,
    scanned,
    lambda x, rng: x.transpose(rng.sample(range(x.ndim), x.ndim)) if x.ndim > 2 else x.T,
    lambda x, rng: ws.concat([x, ws.cos(x)], axis=along(x, rng)),
    lambda x, rng: ws.stack([x, -x], axis=along(x, rng)),
    lambda x, rng: x - x.mean(axis=along(x, rng), keepdims=True) / 2,
    lambda x, rng: x + x.max(axis=along(x, rng), keepdims=True),
    lambda x, rng: x.sum(axis=along(x, rng), keepdims=True) / 4,
    lambda x, rng: ws.cumulative_sum(x, axis=along(x, rng)) / 4,
    lambda x, rng: ws.sort(x, axis=along(x, rng)),
    lambda x, rng: ws.tanh(x @ x.mT / 8) if x.ndim > 1 and x.shape[-2] < 30 else x,
    lambda x, rng: x @ ws.sin(ws.arange(x.shape[-1] * 2.0)).reshape(-1, 2) if x.ndim > 1 else x,
    lambda x, rng: x * ws.asarray([0.5, -1.0])[ws.astype(x > 0, ws.int32)],
    lambda x, rng: x.at[0].set(x[-1] / 2),
    lambda x, rng: ws.cond(x.sum() > 0, ws.sin, lambda x: ws.ones_like(x), x),
    lambda x, rng: ws.remat(lambda x: ws.sin(x) - x.mean())(x),
]


@pytest.mark.parametrize("seed", mostly_slow(range(100), quick=range(20)))
def test_a_random_program_and_its_gradient(seed):
    rng = random.Random(seed)
    data = np.random.default_rng(seed).normal(size=rng.sample([3, 4, 5], 3))
    axis, size = rng.randrange(3), rng.choice([2, 3])

    def function(x):
        for move in rng.choices(MOVES, k=4):
            x = move(x, rng)
        return ws.sin(x).sum(), x

    def flat(x):
        (loss, result), gradient = ws.value_and_grad(function, has_aux=True)(ws.Array(x))
        return [y._value for y in (loss, result, gradient)]

    def part(ranks):
        share, layouts = Share(data.shape[axis], ranks.rank, size, ranks.total), [*[None] * len(constants), Split(axis)]
        own, _ = trace(lambda *xs: share.run(graph, xs, layouts), [x.type for x in graph.inputs])
        return evaluate_graph(own, inputs)

    data = data.astype(np.float32)
    graph, constants = trace(flat, [ws.asarray(data)._value.type])
    inputs = [*(x.host() for x in constants), data]
    for results in on_ranks(size, part):
        for result, expected in zip(results, evaluate_graph(graph, inputs), strict=True):
            np.testing.assert_allclose(result, expected, rtol=1e-3, atol=1e-4)
