import numpy as np
import pytest
from numpy.testing import assert_array_equal

import wholestep as ws
from tests.nn.reference import assert_close, assert_function_matches, normal
from wholestep import nn

# Every kink, and tails far enough out for exp to overflow.
POINTS = np.concatenate([[-200, -30, -3, -2, -1, 0, 1, 3, 6, 30, 200], normal(21) * 2], dtype=np.float32)
PLAIN = "relu relu6 hardtanh hardsigmoid hardswish leaky_relu elu selu sigmoid tanh silu gelu softplus logsigmoid mish"
CALLS = [
    *((name, {}) for name in PLAIN.split()),
    ("hardtanh", {"min_val": -2.0, "max_val": 3.0}),
    ("leaky_relu", {"negative_slope": 0.3}),
    ("elu", {"alpha": 0.5}),
    ("gelu", {"approximate": "tanh"}),
    ("softplus", {"beta": 2.0}),
]


def each_activation(library, x):
    return [getattr(library, name)(x, **options) for name, options in CALLS]


def test_activations_match_pytorch_at_kinks_and_in_the_tails(torch, device):
    @ws.jit(device=device)
    def run(x):
        return ws.jvp(lambda x: each_activation(nn, x), (x,), (ws.ones_like(x),))

    x = torch.tensor(POINTS).double().requires_grad_()
    for call, value, slope, expected in zip(CALLS, *run(POINTS), each_activation(torch.nn.functional, x), strict=True):
        np.testing.assert_allclose(value, expected.detach(), rtol=1e-5, atol=1e-6, err_msg=str(call))
        assert_close(slope, torch.autograd.grad(expected.sum(), x)[0], str(call))


def test_every_activation_keeps_nan(device):
    values = ws.jit(lambda x: each_activation(nn, x), device=device)(np.float32([np.nan, 1]))
    assert_array_equal(np.isnan(values), [[True, False]] * len(CALLS))


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "glu"])
def test_an_activation_along_an_axis_matches_pytorch(name, torch, device):
    def along_each_axis(library):
        return lambda x: [getattr(library, name)(x, axis) for axis in (0, 1, -1)]

    assert_function_matches(torch, device, along_each_axis(nn), along_each_axis(torch.nn.functional), normal(2, 6, 4))


def test_softmax_survives_huge_and_masked_scores(device):
    scores = np.float32([[1e4, 1e4, -np.inf], [-3e38, 0, 3e38]])[..., None]
    shares, logs = ws.jit(lambda x: (nn.softmax(x, 1), nn.log_softmax(x, 1)), device=device)(scores)
    assert_close(shares[..., 0], [[0.5, 0.5, 0], [0, 0, 1]])
    assert_close(logs[0, :, 0], [-np.log(2), -np.log(2), -np.inf])
    assert_close(nn.softmax([0.0, 0.0]), [0.5, 0.5])
    assert nn.softmax(np.zeros((2, 0))).shape == nn.log_softmax(np.zeros((2, 0))).shape == (2, 0)
