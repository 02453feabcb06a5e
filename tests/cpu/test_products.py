import numpy as np
import pytest

import wholestep as ws
from tests.cpu.programs import assert_exact, small_integers, with_gradients
from wholestep import nn
from wholestep._compiler.rewrites.winograd import Winograd

ODD_SIZES = [
    (2, 2, 2),
    (5, 7, 3),
    (7, 1, 17),
    (13, 31, 25),
    (61, 64, 10),
    (6, 304, 7),
    (3, 301, 7),
    (2, 129, 33),
    (127, 67, 101),
]


@pytest.mark.parametrize("m, k, n", ODD_SIZES)
def test_matmul_writes_every_edge_tile_in_each_transposition(m, k, n):
    def products(a, b, a_transposed, b_transposed):
        return a @ b, a_transposed.T @ b, a @ b_transposed.T, (a @ b).T

    assert_exact(products, small_integers(m, k), small_integers(k, n), small_integers(k, m), small_integers(n, k))


@pytest.mark.parametrize(
    "m, k, n",
    [
        pytest.param(67, 259, 512, id="panels of both operands"),
        pytest.param(9, 20011, 5, id="a prime sum in parallel chunks"),
        pytest.param(97, 4999, 70, id="chunks that take turns"),
        pytest.param(31, 700, 421, id="blocks of columns"),
        pytest.param(7, 1027, 1031, id="a large matrix that streams past few rows"),
    ],
)
def test_large_matmul_and_its_gradients(m, k, n):
    assert "threaded" in assert_exact(with_gradients(ws.matmul), small_integers(m, k), small_integers(k, n))


@pytest.mark.parametrize("dtype", [np.float64, np.int32])
def test_batched_matmul_in_other_dtypes(dtype):
    assert_exact(lambda a, b: a @ b.mT, small_integers(3, 11, 16, dtype=dtype), small_integers(3, 9, 16, dtype=dtype))


def test_a_long_epilogue_with_several_outputs_updates_in_place():
    def update(weights, moment, a, b):
        gradient = a.T @ b
        moment = ws.clip(moment * 2 + gradient, -9, 9)
        return ws.where(moment > 0, weights - moment, ws.maximum(weights, gradient) * 3 - 1), moment, gradient > 0

    state = small_integers(23, 43), small_integers(23, 43, seed=1)
    assert "edge tile" in assert_exact(update, *state, small_integers(17, 23), small_integers(17, 43), donate=(0, 1))


@pytest.mark.parametrize(
    "images, filters, options",
    [
        ((2, 1, 9, 11), (5, 1, 3, 3), {"padding": 1}),
        ((3, 3, 12, 7), (17, 3, 5, 2), {"stride": (2, 1), "padding": (2, 0)}),
        ((2, 6, 13, 13), (9, 2, 3, 3), {"stride": 3, "dilation": 2, "groups": 3, "padding": 4}),
        ((2, 19, 8, 8), (19, 1, 3, 3), {"groups": 19, "padding": 1}),
        ((2, 5, 6, 6), (1, 5, 1, 1), {"stride": 2}),
        ((5, 128, 6, 6), (72, 128, 3, 3), {"padding": 1}),  # so many channels that the pixels are packed
        ((7, 64, 20, 20), (24, 64, 3, 3), {"padding": 1}),  # and so many pixels that they take turns
    ],
)
def test_convolution_in_all_three_roles(images, filters, options, monkeypatch):
    monkeypatch.setattr(Winograd, "choose", lambda *_: None)  # Only direct sums are exact on integers.
    convolve = with_gradients(lambda x, w: nn.conv2d(x, w, **options))
    assert "convolution" in assert_exact(convolve, small_integers(*images), small_integers(*filters))


@pytest.mark.parametrize("rows, terms, columns", [(2, 16, 2), (37, 300, 65), (600, 5000, 17)])
def test_an_operand_may_be_the_same_in_every_row_or_column(rows, terms, columns):
    def function(a, b):
        wide, tall = ws.broadcast_to(b[:, :1], b.shape), ws.broadcast_to(a[:1], a.shape)
        return a @ wide, tall @ b, tall @ wide, wide.T @ a.T

    assert_exact(function, small_integers(rows, terms), small_integers(terms, columns))
