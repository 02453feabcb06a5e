"""Transformers, cells, resizing, reparametrised weights and the rarer losses, against PyTorch."""

import functools
import pickle

import numpy as np
import pytest

import wholestep as ws
from tests.nn.reference import (
    assert_close,
    assert_function_matches,
    assert_layer_matches,
    by_path,
    cases,
    normal,
)
from wholestep import nn

pytestmark = pytest.mark.filterwarnings("ignore:.*(nested_tensor|weight_norm` is deprecated|'mean' divides)")

IMAGES, SIGNALS, VOLUMES = normal(2, 4, 5, 6), normal(3, 4, 7), normal(2, 2, 3, 4, 2)
SOURCE, TARGET = normal(5, 2, 4), normal(3, 2, 4)
LATER = np.triu(np.ones((3, 3), bool), 1)
PADDING = np.arange(5) >= np.array([[5], [3]])


def utils(m):
    """Where a library keeps `weight_norm` and `spectral_norm`."""
    return getattr(m, "utils", m)


LAYERS = {
    "RNN": (lambda m: m.RNN(4, 3, 2, "relu", bidirectional=True), SOURCE, normal(4, 2, 3)),
    "RNN-unbatched": (lambda m: m.RNN(4, 3, bias=False), SOURCE[:, 0]),
    "LSTM-projected": (lambda m: m.LSTM(4, 3, 2, bidirectional=True, proj_size=2), SOURCE),
    "RNNCell": (lambda m: m.RNNCell(4, 3, False, "relu"), SOURCE[0], normal(2, 3)),
    "GRUCell": (lambda m: m.GRUCell(4, 3), SOURCE[0, 0], normal(3)),
    "LSTMCell": (lambda m: m.LSTMCell(4, 3), SOURCE[0]),
    "InstanceNorm1d-unbatched": (lambda m: m.InstanceNorm1d(4), SIGNALS[0]),
    "InstanceNorm2d-inference": (lambda m: m.InstanceNorm2d(4, track_running_stats=True), IMAGES),
    "Upsample": (lambda m: m.Sequential(m.PixelShuffle(2), m.Upsample(scale_factor=1.5), m.PixelUnshuffle(3)), IMAGES),
    "activations": (
        lambda m: m.Sequential(
            *(m.PReLU(4), m.Mish(), m.SELU(), m.Hardswish(), m.PReLU(), m.Hardtanh(-0.2, 2.0), m.GLU(1)),
            *(m.LogSigmoid(), m.Hardsigmoid(), m.ReLU6()),
        ),
        SIGNALS * 3,
    ),
    "weight_norm": (lambda m: utils(m).weight_norm(m.ConvTranspose1d(4, 2, 3)), SIGNALS),
    "weight_norm-twice": (
        lambda m: utils(m).weight_norm(utils(m).weight_norm(m.GRUCell(4, 3), "weight_ih", 1), "weight_hh", 0),
        SOURCE[0],
        normal(2, 3),
    ),
    "spectral_norm-inference": (lambda m: utils(m).spectral_norm(m.Linear(4, 3)), SOURCE),
}
TRAINING = {
    "BatchNorm3d": (lambda m: m.BatchNorm3d(2), VOLUMES),
    "InstanceNorm3d": (lambda m: m.InstanceNorm3d(2, 0.1, 0.3, True, True), VOLUMES),
    "spectral_norm": (lambda m: utils(m).spectral_norm(m.ConvTranspose2d(4, 3, 2), n_power_iterations=2), IMAGES),
}


@cases(LAYERS)
def test_a_layer_matches_pytorch(case, torch, tmp_path):
    assert_layer_matches(torch, "interpreter", tmp_path, *case)


@cases(TRAINING)
def test_a_layer_with_buffers_matches_pytorch_when_called_twice_in_training(case, torch, tmp_path):
    assert_layer_matches(torch, "interpreter", tmp_path, *case, train=True, call=lambda f, x: (f(x), f(x * x)))


def encoder(m):
    layer = m.TransformerEncoderLayer(4, 2, 6, 0.0, "gelu", 0.1, batch_first=True, norm_first=True, bias=False)
    return m.TransformerEncoder(layer, 2, m.LayerNorm(4), enable_nested_tensor=False)


TRANSFORMERS = {
    "encoder": (encoder, lambda f, x, padding: f(x, src_key_padding_mask=padding), SOURCE.swapaxes(0, 1), PADDING),
    "unbatched layer": (
        lambda m: m.TransformerEncoderLayer(4, 1, 6, 0.0, m.PReLU()),
        lambda f, x, mask: f(x, mask, is_causal=True),
        *(TARGET[:, 0], LATER),
    ),
    "decoder": (
        lambda m: m.TransformerDecoder(m.TransformerDecoderLayer(4, 2, 6, 0.0, norm_first=True), 1),
        lambda f, x, memory, mask: f(x, memory, memory_mask=mask),
        *(TARGET, SOURCE, normal(3, 5)),
    ),
    "whole": (
        lambda m: m.Transformer(4, 2, 1, 2, 6, 0.0),
        lambda f, x, y, mask, padding: f(x, y, None, mask, None, padding, None, padding),
        *(SOURCE, TARGET, LATER, PADDING),
    ),
}


@cases(TRANSFORMERS)
def test_a_transformer_matches_pytorch(case, torch, tmp_path):
    make, call, *inputs = case
    assert_layer_matches(torch, "interpreter", tmp_path, make, *inputs, train=True, call=call)


def test_the_layers_of_a_transformer_have_their_own_weights_and_noise(torch):
    model = nn.Transformer(4, 2, 2, 1, 6, 0.5)
    first, second = model.encoder.layers
    assert not (first.linear1.weight == second.linear1.weight).any()
    copies, x = nn.TransformerEncoder(first, 2), ws.asarray(SOURCE)
    both = nn.apply(copies, train=True, key=ws.random.key(0), method=lambda m: [layer(x) for layer in m.layers])[0]
    assert (copies.layers[1](x) == first(x)).all() and not (both[0] == both[1]).all()
    assert_close(model.generate_square_subsequent_mask(3), torch.nn.Transformer.generate_square_subsequent_mask(3))


def test_a_cell_in_a_loop_is_its_layer():
    layer = nn.LSTM(4, 3)
    cell = ws.load({name[:-3]: x for name, x in by_path(layer).items()}, nn.build(nn.LSTMCell(None, 3), SOURCE[0]))
    state = None
    for x in SOURCE:
        state = cell(x, state)
    assert_close(state[1], layer(SOURCE)[1][1][0])


@pytest.mark.parametrize("name", ["weight_norm", "spectral_norm"])
def test_a_reparametrised_layer_loads_pytorchs_newer_files_and_can_be_pickled(name, torch):
    theirs = getattr(torch.nn.utils.parametrizations, name)(torch.nn.Conv1d(4, 3, 2)).eval()
    ours = ws.load(theirs.state_dict(), like=getattr(nn, name)(nn.Conv1d(4, 3, 2)))
    assert_close(pickle.loads(pickle.dumps(ours))(SIGNALS), theirs(torch.tensor(SIGNALS)))
    assert isinstance(ours, nn.Conv1d) and nn.replace(ours, "bias", ws.zeros(3)).weight.shape == (3, 4, 2)


def test_a_reparametrised_weight_starts_as_it_should():
    table = nn.freeze(nn.Embedding(3, 4, padding_idx=1))
    for axis in (0, None):
        assert_close(nn.weight_norm(table, axis=axis).weight, table.weight)
    assert ws.tree.leaves(ws.grad(lambda layer: layer.weight.sum())(nn.weight_norm(table))) == []
    layer = nn.spectral_norm(nn.Linear(6, 5, key=ws.random.key(0)), key=ws.random.key(1))
    assert np.linalg.norm(np.asarray(layer.weight), 2) == pytest.approx(1, abs=0.01)


def test_functional_batch_norm_updates_a_layers_buffers_or_returns_them(torch, tmp_path):
    def make(m):
        ones, batch_norm = (ws.ones, nn.batch_norm) if m is nn else (torch.ones, m.functional.batch_norm)

        class Layer(m.Module):
            def __init__(self):
                super().__init__()
                self.mean, self.var = m.Buffer(ones(4)), m.Buffer(ones(4))

            def forward(self, x):
                return batch_norm(x, self.mean, self.var, training=True, momentum=0.3)

        return Layer()

    assert_layer_matches(torch, "interpreter", tmp_path, make, SIGNALS, train=True)
    _, mean, var = nn.batch_norm(SIGNALS, ws.zeros(4), ws.ones(4), training=True, momentum=1, return_statistics=True)
    assert_close(mean, SIGNALS.mean(axis=(0, 2)))
    assert_close(var, SIGNALS.var(axis=(0, 2), ddof=1))


@pytest.mark.parametrize("rank, shape", [(1, (9, 9, 3)), (1, (81, 3)), (2, (9, 9, 2, 2)), (3, (81, 2, 2, 2))])
def test_channels_are_dropped_whole_and_each_on_its_own(rank, shape):
    layer = getattr(nn, f"Dropout{rank}d")(0.5)
    y = np.asarray(nn.apply(layer, ws.ones(shape), train=True, key=ws.random.key(0))[0]).reshape(81, -1)
    assert (y == y[:, :1]).all() and set(y[:, 0]) == {0, 2} and len({*map(tuple, y[:, 0].reshape(9, 9))}) > 5
    assert (layer(ws.ones(shape)) == 1).all()


SCORES, SHARES = normal(5, 6), 1 / (1 + np.exp(normal(5, 6, seed=1)))
SPARSE = np.where(SCORES > 0, SHARES, 0)
FUNCTIONS = [
    ("interpolate", (SIGNALS,), {"scale_factor": 1.7, "mode": "linear"}),
    ("interpolate", (SIGNALS,), {"scale_factor": 1.7, "mode": "linear", "recompute_scale_factor": True}),
    ("interpolate", (IMAGES,), {"size": (7, 4), "mode": "nearest-exact"}),
    ("interpolate", (IMAGES,), {"scale_factor": (0.5, 2.5)}),
    ("interpolate", (IMAGES,), {"size": 8, "mode": "bilinear", "align_corners": True}),
    ("interpolate", (IMAGES,), {"size": [3, 9], "mode": "bicubic", "align_corners": False}),
    ("interpolate", (IMAGES,), {"size": 2, "mode": "bilinear", "antialias": True}),
    ("interpolate", (IMAGES,), {"size": (2, 4), "mode": "area"}),
    ("interpolate", (VOLUMES,), {"scale_factor": 2, "mode": "trilinear"}),
    ("binary_cross_entropy", (SHARES, SHARES[::-1].copy()), {"reduction": "sum"}),
    ("smooth_l1_loss", (SCORES, SHARES), {"beta": 0.3}),
    ("smooth_l1_loss", (SCORES, SHARES), {"beta": 0.0}),
    ("kl_div", (SCORES, SHARES), {"reduction": "batchmean"}),
    ("kl_div", (SCORES, -SHARES), {"log_target": True}),
    ("gaussian_nll_loss", (SCORES, SHARES, SHARES[:, 0]), {"full": True, "eps": 0.5}),
    ("gaussian_nll_loss", (SCORES, SHARES), {"var": 0.7, "reduction": "sum"}),
    ("triplet_margin_loss", (SCORES, SHARES, SCORES[::-1] / 2), {"margin": 2.0, "p": 1, "swap": True}),
    ("triplet_margin_loss", (SIGNALS[:, :1], SIGNALS[:, 1:2], SIGNALS[::-1] / 2), {"p": 3}),
    ("normalize", (IMAGES,), {"p": np.inf}),
    ("normalize", (SCORES * np.float32([[0], [1], [1], [1], [1]]),), {"eps": 0.01}),
    ("cosine_similarity", (SIGNALS[:, :, :1], SIGNALS[:1]), {}),
    ("pairwise_distance", (SCORES, SCORES * np.float32([[1], [1], [2], [2], [2]])), {"eps": 0}),
]


@pytest.mark.parametrize("name, arrays, options", FUNCTIONS, ids=[f"{row[0]} {row[2]}" for row in FUNCTIONS])
def test_a_function_matches_pytorch(name, arrays, options, torch):
    ours, theirs = (functools.partial(getattr(f, name), **options) for f in (nn, torch.nn.functional))
    assert_function_matches(torch, "interpreter", ours, theirs, *arrays)


def test_losses_of_probabilities_match_pytorch_at_0_and_1(torch):
    ends, labels, weight = np.float32([0, 0, 1, 1]), np.float32([0, 1, 0, 1]), np.float32([1, 2, 3, 4])
    assert_function_matches(
        torch,
        "interpreter",
        lambda x, y: (nn.binary_cross_entropy(x, labels, weight), nn.kl_div(y, SPARSE)),
        lambda x, y: (
            torch.nn.functional.binary_cross_entropy(x, *(torch.tensor(a).double() for a in (labels, weight))),
            torch.nn.functional.kl_div(y, torch.tensor(SPARSE)),
        ),
        ends,
        SCORES,
    )
    assert nn.kl_div([-np.inf, 0.0], [0.0, 1.0]) == 0


CTC = {
    "padded": ([[1, 1, 2], [3, 9, -1], [0, 0, 0]], [7, 4, 5], [3, 1, 0], {}),
    "end to end": ([0, 0, 2, 1, 1, 0], [7, 7, 0], [4, 2, 0], {"blank": 3, "reduction": "sum"}),
    "impossible": ([1, 1, 1, 2, 3, 1], [4, 7, 1], [3, 1, 2], {"reduction": "none", "zero_infinity": True}),
}


@cases(CTC)
def test_ctc_loss_matches_pytorch(case, torch):
    *integers, options = case
    assert_function_matches(
        torch,
        "interpreter",
        lambda x, *rest: nn.ctc_loss(nn.log_softmax(x, 2), *rest, **options),
        lambda x, *rest: torch.nn.functional.ctc_loss(x.log_softmax(2), *rest, **options),
        normal(7, 3, 4),
        *map(np.array, integers),
    )


def test_ctc_loss_ignores_its_padding_and_takes_one_example():
    x = normal(6, 4)
    padded = np.concatenate([x, np.full((2, 4), np.nan, np.float32)])
    loss, grad = ws.value_and_grad(lambda x: nn.ctc_loss(x, [1, 2], 6, 2, reduction="none"))(padded)
    assert loss == nn.ctc_loss(x[:, None], [[1, 2]], [6], [2], reduction="sum") and not grad[6:].any()
    assert_close(grad[:6].sum(axis=1), -np.ones(6))  # each time is at exactly one place of an alignment
    assert nn.ctc_loss(x, [1, 1, 1, 1], 6, 4) == np.inf


@pytest.mark.slow
@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_embedding_matches_pytorchs_onnx_operator(interleaved, torch):
    x, positions = normal(2, 3, 5, 6), np.arange(10).reshape(2, 5) * 3
    angles = torch.arange(30.0).double()[:, None] * 100.0 ** -torch.tensor([0, 0.5]).double()
    expected = torch.onnx.ops.rotary_embedding(
        *(torch.tensor(x).double(), angles.cos(), angles.sin(), torch.tensor(positions)),
        interleaved=interleaved,
        rotary_embedding_dim=4,
    )
    assert_close(nn.RotaryEmbedding(4, 100, interleaved=interleaved)(x, positions), expected)
    turned = nn.rotary_embedding(
        x.swapaxes(1, 2), positions, width=4, interleaved=interleaved, axis=1, frequencies=[1, 0.1]
    )
    assert_close(turned.swapaxes(1, 2), expected)


MISTAKES = [
    (lambda: nn.binary_cross_entropy(SCORES, SHARES), ws.BoundsError, "For logits"),
    (lambda: nn.gaussian_nll_loss(SCORES, SHARES, SCORES), ws.BoundsError, "negative var"),
    (lambda: nn.gaussian_nll_loss(SCORES, SHARES, SHARES[0]), ws.ShapeError, r"\(5, 6\) or \(5,\)"),
    (lambda: nn.triplet_margin_loss(SCORES, SCORES, SCORES[0]), ws.ShapeError, "same number of axes"),
    (lambda: nn.ctc_loss(SOURCE, [[1, 0]] * 2, [5, 5], [2, 2]), ws.BoundsError, "blank, 0, within a target"),
    (lambda: nn.ctc_loss(SOURCE, [[1, 4]] * 2, [5, 5], [2, 2]), ws.BoundsError, "the label 4"),
    (lambda: nn.ctc_loss(SOURCE, [[1, 2]] * 2, [5, 6], [2, 2]), ws.BoundsError, "6 among its input_lengths"),
    (lambda: nn.ctc_loss(SOURCE, [1, 2, 3], [5, 5], [2, 2]), ws.BoundsError, "add up to 3"),
    (lambda: nn.ctc_loss(SOURCE, [[1]] * 5, [2] * 5, [1] * 5), ws.ShapeError, "Time comes first"),
    (lambda: nn.batch_norm(SIGNALS, ws.zeros(4), ws.ones(4), training=True), ws.ArgumentError, "return_statistics"),
    (lambda: nn.batch_norm(SIGNALS, None, None), ws.ArgumentError, "needs both"),
    (lambda: nn.InstanceNorm2d(4)(IMAGES[..., :1, :1]), ws.ShapeError, "at least 2 values"),
    (lambda: nn.interpolate(IMAGES), ws.ArgumentError, "either size or scale_factor"),
    (lambda: nn.interpolate(SIGNALS, 3, mode="bilinear"), ws.ShapeError, "2 spatial axes"),
    (lambda: nn.interpolate(IMAGES, scale_factor=0.1), ws.ShapeError, "cannot scale"),
    (lambda: nn.Upsample(3, align_corners=True), ws.ArgumentError, "only for linear"),
    (lambda: nn.GRUCell(4, 3)(SOURCE), ws.ShapeError, "use nn.GRU"),
    (lambda: nn.PReLU(3)(SIGNALS), ws.ShapeError, "one for each channel"),
    (lambda: nn.rotary_embedding(IMAGES, np.arange(4)), ws.ShapeError, "pass that as axis="),
    (lambda: nn.weight_norm(nn.Linear(None, 2)), ws.StateError, "input size"),
    (lambda: nn.weight_norm(nn.GRU(2, 2)), ws.ArgumentError, "has weight_ih_l0"),
    (lambda: nn.TransformerEncoderLayer(4, 2, activation="swish"), ws.ArgumentError, "'relu', 'gelu'"),
]


@pytest.mark.parametrize("mistake, kind, message", MISTAKES, ids=[row[2] for row in MISTAKES])
def test_a_mistake_is_named(mistake, kind, message):
    with pytest.raises(kind, match=message):
        mistake()
