"""Convolutions leave out the products of their padding, and give the same results."""

import math

import pytest

from tests.compiler.graphs import assert_same_results, graph_of
from tests.cpu.programs import assert_exact, small_integers, with_gradients
from wholestep import nn
from wholestep._compiler.primitives import Contract
from wholestep._compiler.rewrites import padding, products
from wholestep._compiler.rewriting import apply_rewrites
from wholestep._graph.verify import verify


def products_in(graph):
    return sum(math.prod(node.inputs[0].shape) for node in graph.nodes if isinstance(node.primitive, Contract))


@pytest.mark.parametrize(
    "images, filters, options, per_role",
    [
        pytest.param((64, 5, 1, 1), (6, 5, 3, 3), {"padding": 1}, 1, id="only the middle tap"),
        pytest.param((64, 5, 2, 2), (6, 5, 3, 3), {"padding": 1}, 4 * 4, id="each pixel sees all"),
        pytest.param((64, 6, 4, 4), (6, 1, 7, 7), {"padding": 3, "groups": 6}, 16 * 16, id="depthwise"),
        pytest.param((2, 5, 16, 16), (6, 5, 3, 3), {"padding": 12, "dilation": 12}, 24 * 24, id="dilation"),
        pytest.param((2, 5, 9, 9), (6, 5, 3, 3), {"padding": 12, "dilation": 12}, 9 * 9, id="dilation past the image"),
    ],
)
def test_only_products_of_real_pixels_are_left(images, filters, options, per_role, monkeypatch):
    monkeypatch.setattr(padding, "_MIN_PRODUCTS_SAVED_PER_PIECE", 1)
    arrays = small_integers(*images), small_integers(*filters)
    before = graph_of(with_gradients(lambda x, w: nn.conv2d(x, w, **options)), *arrays)
    after = apply_rewrites(before, [padding.skip_zeros])
    verify(after)
    assert_same_results(before, after, *arrays)
    assert products_in(after) == 3 * per_role * images[0] * filters[0] * filters[1]


@pytest.mark.parametrize("stride", [1, 2, 3])
@pytest.mark.parametrize(
    "size, taps, pad, dilation", [(2, 4, 3, 1), (3, 6, 2, 1), (4, 2, 5, 3), (7, 3, 6, 5), (1, 2, 4, 7)]
)
def test_any_geometry_gives_the_same_results(size, taps, pad, dilation, stride, monkeypatch):
    monkeypatch.setattr(padding, "_MIN_PRODUCTS_SAVED_PER_PIECE", 1)
    monkeypatch.setattr(padding, "_MIN_PRODUCTS_SAVED", 1)
    arrays = small_integers(32, 2, size, size + 1), small_integers(3, 2, taps, taps)
    before = graph_of(with_gradients(lambda x, w: nn.conv2d(x, w, None, stride, pad, dilation)), *arrays)
    assert_same_results(before, apply_rewrites(before, [padding.skip_zeros]), *arrays)


def test_the_input_gradient_of_a_strided_convolution_has_no_surplus_border():
    arrays = small_integers(2, 5, 4, 4), small_integers(5, 3, 4, 4)
    before = graph_of(lambda x, w: nn.conv_transpose2d(x, w, stride=2, padding=1), *arrays)
    after = apply_rewrites(before, [products.as_contraction])
    assert_same_results(before, after, *arrays)
    assert products_in(after) == 2 * 5 * 3 * (8 * 8) * (2 * 2)


def test_a_small_image_compiles():
    convolve = with_gradients(lambda x, w: nn.conv2d(x, w, padding=2, groups=9))
    assert_exact(convolve, small_integers(32, 9, 3, 2), small_integers(9, 1, 5, 5))
