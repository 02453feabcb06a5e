"""Each layer against the layer of the same name and arguments in PyTorch."""

import numpy as np
import pytest

import wholestep as ws
from tests.nn.reference import (
    assert_close,
    assert_function_matches,
    assert_layer_matches,
    cases,
    integers,
    load_from_torch,
    normal,
)
from wholestep import nn

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")

IMAGES, SIGNALS, SEQUENCES = normal(2, 4, 9, 7), normal(3, 4, 11), normal(5, 3, 4)
VOLUMES = normal(2, 4, 4, 5, 3)

LAYERS = {
    "Linear": (lambda m: m.Linear(7, 5), IMAGES),
    "Linear-vector-no-bias": (lambda m: m.Linear(7, 5, False), normal(7)),
    "Conv1d": (lambda m: m.Conv1d(4, 6, 3, 2, 2, 2, 2), SIGNALS),
    "Conv1d-circular-unbatched": (lambda m: m.Conv1d(4, 3, 3, padding=2, padding_mode="circular"), SIGNALS[0]),
    "Conv2d": (lambda m: m.Conv2d(4, 6, (3, 2), (2, 1), (1, 2), (1, 2), 2), IMAGES),
    "Conv2d-same-even": (lambda m: m.Conv2d(4, 5, (2, 4), padding="same", bias=False), IMAGES),
    "Conv2d-depthwise-reflect": (lambda m: m.Conv2d(4, 8, 3, 1, 1, groups=4, padding_mode="reflect"), IMAGES),
    "Conv2d-replicate": (lambda m: m.Conv2d(4, 2, 3, 3, 2, padding_mode="replicate"), IMAGES),
    "Conv3d": (lambda m: m.Conv3d(4, 6, (3, 2, 1), (2, 1, 1), 1, (1, 2, 1), 2, padding_mode="replicate"), VOLUMES),
    "ConvTranspose3d": (lambda m: m.ConvTranspose3d(4, 2, (2, 3, 1), 2, (0, 1, 0), 1), VOLUMES[0]),
    "pooling-3d": (
        lambda m: m.Sequential(
            *(m.AdaptiveAvgPool3d((6, None, 7)), m.MaxPool3d(2, 1, 1), m.AvgPool3d(3, 2, 1, True, False)),
            m.AdaptiveMaxPool3d(2),
        ),
        VOLUMES[:1, :2],
    ),
    "ConvTranspose1d": (lambda m: m.ConvTranspose1d(4, 3, 3, 1, 1, 2, dilation=3), SIGNALS),
    "ConvTranspose2d": (lambda m: m.ConvTranspose2d(4, 6, (3, 4), (2, 3), (1, 2), (1, 0), 2, True, (2, 1)), IMAGES),
    "ConvTranspose2d-wide-padding": (lambda m: m.ConvTranspose2d(4, 2, 2, 2, 3), IMAGES[0]),
    "MaxPool1d": (lambda m: m.MaxPool1d(3, 2, 1, 2), SIGNALS),
    "MaxPool2d-tiles": (lambda m: m.MaxPool2d((2, 3)), IMAGES),
    "MaxPool2d-overlapping": (lambda m: m.MaxPool2d(3, 2, 1), IMAGES),
    "MaxPool2d-ceil": (lambda m: m.MaxPool2d(2, ceil_mode=True), IMAGES),
    "AvgPool1d": (lambda m: m.AvgPool1d(4, 3, 2, True), SIGNALS),
    "AvgPool2d-tiles": (lambda m: m.AvgPool2d(2), IMAGES),
    "AvgPool2d-without-padding": (lambda m: m.AvgPool2d(3, 2, 1, True, False), IMAGES),
    "AdaptiveMaxPool1d": (lambda m: m.AdaptiveMaxPool1d(4), SIGNALS),
    "AdaptiveMaxPool2d": (lambda m: m.AdaptiveMaxPool2d((3, None)), IMAGES),
    "AdaptiveAvgPool1d-upward": (lambda m: m.AdaptiveAvgPool1d(13), SIGNALS),
    "AdaptiveAvgPool2d": (lambda m: m.AdaptiveAvgPool2d((4, 3)), IMAGES),
    "AdaptiveAvgPool2d-global": (lambda m: m.AdaptiveAvgPool2d(1), IMAGES),
    "Embedding": (lambda m: m.Embedding(5, 3), integers(5, 4, 6)),
    "Embedding-padding": (lambda m: m.Embedding(5, 3, -1), integers(5, 4, 6)),
    "EmbeddingBag-sum": (lambda m: m.EmbeddingBag(5, 19, mode="sum"), integers(5, 4, 6)),
    "EmbeddingBag-mean": (lambda m: m.EmbeddingBag(5, 3), integers(5, 4, 6)),
    "EmbeddingBag-padding": (
        lambda m: m.EmbeddingBag(4, 3, padding_idx=3),
        np.array([[0, 3, 0], [3, 3, 3], [1, 2, 0]]),
    ),
    "LayerNorm": (lambda m: m.LayerNorm(7), IMAGES),
    "LayerNorm-two-axes-no-bias": (lambda m: m.LayerNorm([9, 7], 0.1, bias=False), IMAGES),
    "RMSNorm": (lambda m: m.RMSNorm(7, 0.1), IMAGES),
    "GroupNorm": (lambda m: m.GroupNorm(2, 4), IMAGES),
    "BatchNorm2d-inference": (lambda m: m.BatchNorm2d(4), IMAGES),
    "BatchNorm1d-untracked": (lambda m: m.BatchNorm1d(4, track_running_stats=False), SIGNALS),
    "GRU": (lambda m: m.GRU(4, 6), SEQUENCES),
    "GRU-unbatched-no-bias": (lambda m: m.GRU(4, 3, bias=False), SEQUENCES[:, 0]),
    "GRU-deep-state": (lambda m: m.GRU(4, 3, 2, batch_first=True), SEQUENCES, normal(2, 5, 3)),
    "LSTM-deep-bidirectional": (lambda m: m.LSTM(4, 3, 2, bidirectional=True), SEQUENCES),
    "Sequential": (
        lambda m: m.Sequential(
            m.Conv2d(4, 2, 3),
            m.Dropout(),
            m.Flatten(),
            m.Sequential(m.Identity(), m.Linear(70, 6)),
            m.Unflatten(1, (2, -1)),
        ),
        IMAGES,
    ),
    "activations": (
        lambda m: m.Sequential(
            *(m.LeakyReLU(0.3), m.ELU(0.7), m.GELU(), m.SiLU(), m.Tanh(), m.ReLU()),
            *(m.Softplus(2.0), m.LogSoftmax(0), m.Sigmoid(), m.Softmax(-1)),
        ),
        normal(5, 6) * 3,
    ),
}

TRAINING = {
    "BatchNorm2d": (lambda m: m.BatchNorm2d(4, momentum=0.3), IMAGES * 3 + 1),
    "BatchNorm1d-cumulative": (lambda m: m.BatchNorm1d(4, momentum=None, affine=False), normal(6, 4)),
    "BatchNorm1d-sequences": (lambda m: m.BatchNorm1d(4, 0.1), SIGNALS),
}


@cases(LAYERS)
def test_a_layer_matches_pytorch(case, torch, device, tmp_path):
    assert_layer_matches(torch, device, tmp_path, *case)


@cases(TRAINING)
def test_batch_norm_matches_pytorch_when_called_twice_in_training(case, torch, device, tmp_path):
    assert_layer_matches(torch, device, tmp_path, *case, train=True, call=lambda f, x: (f(x), f(x * x)))


def test_lstm_starts_from_a_given_state(torch, device, tmp_path):
    inputs = (SEQUENCES, normal(1, 3, 6), normal(1, 3, 6, seed=1))
    assert_layer_matches(torch, device, tmp_path, lambda m: m.LSTM(4, 6), *inputs, call=lambda f, x, h, c: f(x, (h, c)))


def test_embedding_bag_weights_each_index(torch, device, tmp_path):
    assert_layer_matches(
        torch,
        device,
        tmp_path,
        lambda m: m.EmbeddingBag(5, 3, mode="sum", padding_idx=0),
        integers(5, 4, 6),
        normal(4, 6),
        call=lambda f, indices, factors: f(indices, per_sample_weights=factors),
    )


FUNCTIONS = {
    "linear": ((SIGNALS, normal(2, 11), normal(2)), ()),
    "conv1d": ((SIGNALS, normal(6, 2, 3), normal(6)), (2, 1, 2, 2)),
    "conv2d": ((IMAGES, normal(6, 2, 3, 3), normal(6)), (2, 1, 1, 2)),
    "conv_transpose1d": ((SIGNALS, normal(4, 3, 3), normal(6)), (3, 1, 2, 2, 2)),
    "conv_transpose2d": ((IMAGES, normal(4, 1, 2, 2), normal(2)), (2, 0, 1, 2, 1)),
    "max_pool1d": ((SIGNALS,), (3, 2, 1, 2, True)),
    "max_pool2d": ((IMAGES,), (2, 1, 1, 2)),
    "avg_pool1d": ((SIGNALS,), (3, 2, 1, True, False)),
    "avg_pool2d": ((IMAGES,), (2, 3, 1, True)),
    "adaptive_max_pool1d": ((SIGNALS,), (1,)),
    "adaptive_max_pool2d": ((IMAGES,), ((5, 2),)),
    "adaptive_avg_pool1d": ((SIGNALS,), (3,)),
    "adaptive_avg_pool2d": ((IMAGES,), ((3, 7),)),
    "embedding": ((integers(5, 7), normal(5, 3)), (2,)),
    "embedding_bag": ((integers(5, 2, 7), normal(5, 3)), ()),
    "layer_norm": ((IMAGES,), ((7,),)),
    "rms_norm": ((IMAGES,), ((9, 7),)),
    "group_norm": ((IMAGES,), (4,)),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_takes_pytorchs_arguments_in_their_order(name, torch):
    arrays, options = FUNCTIONS[name]
    ours, theirs = getattr(nn, name), getattr(torch.nn.functional, name)
    assert_function_matches(
        torch, "interpreter", lambda *x: ours(*x, *options), lambda *x: theirs(*x, *options), *arrays
    )


@pytest.mark.parametrize("window", [(2,), (3, 2, 1), (2, 1)])
def test_max_pooling_breaks_ties_as_pytorch_does(window, torch, device):
    ours, theirs = nn.max_pool2d, torch.nn.functional.max_pool2d
    levels = integers(2, 2, 3, 6, 6).astype(np.float32)
    assert_function_matches(torch, device, lambda x: ours(x, *window), lambda x: theirs(x, *window), levels)


def test_pooling_agrees_on_every_small_geometry(torch):
    for size, kernel, stride, padding, ceil in np.ndindex(7, 4, 3, 3, 2):
        x, window = normal(1, 1, size + 1), (kernel + 1, stride + 1, padding)
        if 2 * padding > kernel + 1 or size + 2 * padding < kernel:
            continue
        for name, options in (("max_pool1d", {}), ("avg_pool1d", {}), ("avg_pool1d", {"count_include_pad": False})):
            expected = getattr(torch.nn.functional, name)(torch.tensor(x), *window, ceil_mode=bool(ceil), **options)
            assert_close(
                getattr(nn, name)(x, *window, ceil_mode=bool(ceil), **options), expected, f"{x.shape} {window}"
            )


SECOND_ORDER = {
    "smooth": lambda m: m.Sequential(m.LayerNorm(4), m.GELU(), m.RMSNorm(4, 0.1), m.Softplus(), m.Softmax(-1)),
    "kinked": lambda m: m.Sequential(m.BatchNorm1d(3), m.ReLU(), m.MaxPool1d(2), m.LogSoftmax(1)),
}


@cases(SECOND_ORDER)
def test_layers_with_their_own_derivative_rules_have_pytorchs_second_derivatives(case, torch, tmp_path):
    theirs = case(torch.nn)
    ours = load_from_torch(torch, theirs, case(nn), tmp_path)
    theirs.double()
    assert_function_matches(
        torch,
        "interpreter",
        ws.grad(lambda x: (nn.apply(ours, x, train=True)[0] ** 3).sum()),
        lambda x: torch.autograd.grad((theirs(x) ** 3).sum(), x, create_graph=True),
        SEQUENCES,
    )


@cases(LAYERS)
def test_a_layer_maps_over_examples_as_a_loop_does(case):
    layer, x, *rest = case[0](nn), *case[1:]
    examples = np.stack([x, np.flip(x)])
    mapped = ws.vmap(lambda example: layer(example, *rest))(examples)
    for i, example in enumerate(examples):
        ws.tree.map(lambda all, one, i=i: assert_close(all[i], one), mapped, layer(example, *rest))


def test_a_layer_casts_floating_input_to_its_weights_dtype():
    wide = [nn.Linear(7, 2, dtype=ws.float64), nn.Conv2d(4, 2, 1, dtype=ws.float64), nn.LayerNorm(7, dtype=ws.float64)]
    narrow = [nn.Linear(7, 2), nn.ConvTranspose2d(4, 2, 1), nn.BatchNorm2d(4), nn.GroupNorm(2, 4), nn.RMSNorm(7)]
    assert {layer(IMAGES).dtype for layer in wide} == {np.dtype("float64")}
    assert {layer(IMAGES.astype("float64")).dtype for layer in narrow} == {np.dtype("float32")}
    assert nn.LSTM(4, 2)(SEQUENCES.astype("float64"))[0].dtype == ws.float32
