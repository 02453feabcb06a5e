"""Behind max pooling, the gradients of a convolution have products only for the pixels that won."""

import math

import numpy as np
import pytest

import wholestep as ws
from tests.compiler.graphs import graph_of
from tests.cpu.programs import AVX2, assert_exact, lowered, small_integers, with_gradients
from wholestep import nn
from wholestep._backends.cpu.schedule import cpu_plan
from wholestep._compiler.plan import Contraction, Scatter
from wholestep._compiler.pooled import PooledConv, mark_pooled_gradients
from wholestep._compiler.rewrites import winners


def marked_roles(network):
    graph = graph_of(with_gradients(network), small_integers(2, 3, 9, 9), small_integers(4, 3, 3, 3))
    primitives = (node.primitive for node in mark_pooled_gradients(graph).nodes)
    return sorted(primitive.conv.role for primitive in primitives if isinstance(primitive, PooledConv))


@pytest.mark.parametrize("activation", [lambda y: y, nn.relu, nn.leaky_relu, ws.tanh])
def test_the_zeros_are_followed_through_an_activation(activation):
    assert marked_roles(lambda x, w: nn.max_pool2d(activation(nn.conv2d(x, w)), 2)) == ["input", "weight"]


@pytest.mark.parametrize(
    "after",
    [
        pytest.param(lambda y: nn.avg_pool2d(y, 2), id="average"),
        pytest.param(lambda y: nn.max_pool2d(y, 3, 2), id="overlapping windows"),
        pytest.param(lambda y: nn.max_pool2d(y - y.mean(), 2), id="a norm between"),
        pytest.param(lambda y: nn.max_pool2d(y, 2) + y[..., :3, :3], id="a second use"),
        pytest.param(lambda y: nn.max_pool2d(y[..., 1:, 1:], 2), id="shifted windows"),
        pytest.param(lambda y: nn.max_pool2d(y.mT, 2), id="transposed"),
    ],
)
def test_a_gradient_that_may_be_dense_is_not_marked(after):
    assert marked_roles(lambda x, w: after(nn.conv2d(x, w))) == []


@pytest.mark.parametrize(
    "images, filters, options, window",
    [
        ((3, 5, 9, 11), (4, 5, 3, 3), {"padding": 1}, 2),
        ((2, 19, 40), (3, 19, 4), {"stride": 2}, 19),
        pytest.param(
            (1, 17, 14, 150), (5, 17, 2, 3), {"stride": (1, 2), "dilation": (2, 1)}, (3, 2), marks=pytest.mark.slow
        ),
        pytest.param((2, 3, 4, 5, 6), (2, 3, 3, 3, 3), {"padding": 1}, 2, marks=pytest.mark.slow),
        pytest.param((64, 16, 14, 14), (7, 16, 3, 3), {"padding": 1}, 2, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_both_gradients_are_exact_with_ties(images, filters, options, window, monkeypatch):
    monkeypatch.setattr(winners.OnlyWinners, "repays", lambda *_: True)
    convolve, pool = (getattr(nn, f"{name}{len(images) - 2}d") for name in ("conv", "max_pool"))
    network = with_gradients(lambda x, w: pool(nn.relu(convolve(x, w, **options)), window))
    assert "scatter" in assert_exact(network, small_integers(*images), small_integers(*filters))


def test_a_wide_window_leaves_only_the_winners_products():
    (batch, channels, length), features, taps = (16, 64, 100), 32, 3
    network = with_gradients(lambda x, w: nn.max_pool1d(nn.relu(nn.conv1d(x, w, padding=1)), length))
    program = lowered(network, np.zeros((batch, channels, length), "f"), np.zeros((features, channels, taps), "f"))
    kernels = cpu_plan(program.graph, {}, AVX2).kernels
    (weights,) = (k for k in kernels if isinstance(k, Contraction) and k.looks_up)
    (images,) = (k for k in kernels if isinstance(k, Scatter))
    for axes in (weights.axes + weights.total.over, images.axes + images.stores[0].inner):
        assert math.prod(axis.size for axis in axes) == batch * features * taps * channels
