"""bfloat16 products, against float64 arithmetic on operands that NumPy has rounded."""

import pickle

import numpy as np
import pytest

import wholestep as ws
from wholestep import nn, optim


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def rounded(x):
    return np.asarray(x).astype(ws.bfloat16).astype(np.float64)


def assert_close(found, expected):
    """The tolerance is that of float32 sums, a thousand times less than what rounding to bfloat16 changes."""
    assert found.dtype == ws.float32
    np.testing.assert_allclose(found, expected, rtol=0, atol=3e-6 * np.abs(expected).max())


PRODUCTS = {
    "matmul": (ws.matmul, normal(3, 7, 10), normal(3, 10, 19)),
    "convolution": (lambda x, w: nn.conv2d(x, w, padding=1, groups=2), normal(2, 4, 6, 5), normal(8, 2, 3, 3)),
    "linear": (nn.linear, normal(7, 33), normal(5, 33)),
    "einsum": (lambda a, b: ws.einsum("ijk,kj->i", a, b), normal(4, 3, 5), normal(5, 3)),
    "transposed convolution": (lambda x, w: nn.conv_transpose1d(x, w, stride=2), normal(2, 4, 6), normal(4, 3, 4)),
}


@pytest.mark.parametrize("name", [pytest.param(x, marks=[pytest.mark.slow] * (n > 1)) for n, x in enumerate(PRODUCTS)])
def test_a_product_and_its_gradients_round_their_operands_and_not_their_sums(name, device):
    product, a, b = PRODUCTS[name]
    cotangent = normal(*product(a, b).shape)

    def with_gradients(a, b, cotangent):
        result, pull_back = ws.vjp(product, a, b)
        return result, *pull_back(cotangent)

    found = ws.jit(with_gradients, device=device, product_dtype=ws.bfloat16)(a, b, cotangent)
    for one, expected in zip(found, with_gradients(*map(rounded, (a, b, cotangent))), strict=True):
        assert_close(one, expected)


def test_the_option_holds_under_other_transforms_and_only_inside_its_function():
    a, b = normal(6, 8), normal(8, 4)
    narrow = ws.jit(ws.matmul, product_dtype="bfloat16")
    assert_close(ws.grad(lambda a: narrow(a, b).sum())(a), np.ones((6, 4)) @ rounded(b).T)
    assert_close(ws.vmap(lambda row: narrow(row, b))(a), rounded(a) @ rounded(b))
    inside, outside = ws.jit(lambda a, b: (narrow(a, b), a @ b), device="interpreter")(a, b)
    assert_close(inside, rounded(a) @ rounded(b))
    assert_close(outside, a @ b)
    assert_close(pickle.loads(pickle.dumps(narrow))(a, b), inside)


def test_an_inner_function_follows_the_outer_one_unless_it_asks_for_float32():
    a, b = normal(6, 8), normal(8, 4)
    plain, exact = ws.jit(ws.matmul), ws.jit(ws.matmul, product_dtype=ws.float32)

    @ws.jit(device="interpreter", product_dtype=ws.bfloat16)
    def outer(a, b):
        return plain(a, b), exact(a, b), a.astype(ws.float64) @ b

    first, second, wide = outer(a, b)
    assert_close(first, rounded(a) @ rounded(b))
    assert_close(second, a @ b)
    np.testing.assert_allclose(wide, a.astype(np.float64) @ b, rtol=1e-12)


def test_nan_infinity_and_ties_are_rounded_as_numpy_rounds_them(device):
    x = np.float32([[np.nan], [np.inf], [-np.inf], [3.4e38], [1 + 2**-8], [1 + 3 * 2**-8]])
    found = ws.jit(ws.matmul, device=device, product_dtype=ws.bfloat16)(x, np.ones((1, 2), np.float32))
    np.testing.assert_array_equal(found[:, 0], [np.nan, np.inf, -np.inf, np.inf, 1, 1 + 2**-6])


def test_a_constant_operand_may_be_infinite(device):
    product = ws.jit(lambda x: ws.full((4, 6), np.inf) @ x, device=device, product_dtype=ws.bfloat16)
    np.testing.assert_array_equal(product(np.ones((6, 5), np.float32)), np.full((4, 5), np.inf))


@pytest.mark.slow
def test_blocked_attention_rounds_its_operands_too():
    q, k, v = normal(64, 8), normal(256, 8), normal(256, 4)
    attend = ws.jit(nn.scaled_dot_product_attention, product_dtype=ws.bfloat16)
    np.testing.assert_array_equal(attend(q, k, v), attend(*(rounded(x).astype(np.float32) for x in (q, k, v))))
    np.testing.assert_allclose(attend(q, k, v), nn.scaled_dot_product_attention(q, k, v), atol=0.01)


def test_the_trainer_keeps_float32_weights_and_evaluates_as_it_trains():
    x, weight = normal(6, 8), normal(8, 4)
    state = ws.TrainState.create({"w": ws.asarray(weight)}, optim.sgd(1.0))
    options = {"product_dtype": ws.bfloat16, "progress": False, "device": "interpreter"}
    trainer = ws.Trainer(lambda model, x: (x @ model["w"]).sum(), **options)
    np.testing.assert_allclose(trainer.evaluate(state, [(x,)])["loss"], (rounded(x) @ rounded(weight)).sum(), rtol=1e-5)
    state, _ = trainer.fit(state, [(x,)], epochs=1)
    assert_close(state.model["w"], weight - rounded(x).T @ np.ones((6, 4)))


@pytest.mark.parametrize("owner", [ws.jit, ws.Trainer])
def test_another_dtype_is_refused(owner):
    with pytest.raises(ws.ArgumentError, match=r"product_dtype is ws\.bfloat16 or ws\.float32, got float16"):
        owner(ws.matmul, product_dtype=ws.float16)
