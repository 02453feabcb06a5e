"""Half precision: every layer computes in float32 and rounds once, and buffers stay in float32."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import wholestep as ws
from tests.nn.reference import by_path, cases, integers, normal
from tests.nn.test_activations import CALLS
from wholestep import nn

HALVES = pytest.mark.parametrize("half", [ws.float16, ws.bfloat16], ids=["float16", "bfloat16"])
ROWS, SEQUENCES, IMAGES, KEY = normal(6, 4), normal(5, 4, 4), normal(2, 4, 5, 5), ws.random.key(0)
VOLUMES = normal(1, 4, 3, 3, 3)
INDICES = integers(3, 20, 9)


class Attend(nn.MultiheadAttention):
    def __call__(self, x):
        return (
            super().__call__(x, x[..., : self.kdim], x, is_causal=True) if self.kdim < 4 else super().__call__(x, x, x)
        )


def applied(function, *arguments, **options):
    return lambda: nn.Sequential(lambda x: function(x, *arguments, **options))


LAYERS = {
    "Linear": (lambda: nn.Linear(4, 3), ROWS),
    "Conv1d": (lambda: nn.Conv1d(4, 3, 2), SEQUENCES),
    "Conv2d": (lambda: nn.Conv2d(4, 2, 3, padding=1, padding_mode="reflect"), IMAGES),
    "ConvTranspose1d": (lambda: nn.ConvTranspose1d(4, 3, 2), SEQUENCES),
    "ConvTranspose2d": (lambda: nn.ConvTranspose2d(4, 2, 2, 2), IMAGES),
    **{
        name: (lambda name=name: getattr(nn, name)(3, *([] if "Adaptive" in name else [1, 1])), x)
        for kind in ("Max", "Avg", "AdaptiveMax", "AdaptiveAvg")
        for name, x in ((f"{kind}Pool1d", SEQUENCES), (f"{kind}Pool2d", IMAGES), (f"{kind}Pool3d", VOLUMES))
    },
    "BatchNorm1d": (lambda: nn.BatchNorm1d(4, momentum=None), ROWS),
    "BatchNorm2d": (lambda: nn.BatchNorm2d(4), IMAGES),
    "BatchNorm2d without weights": (lambda: nn.BatchNorm2d(4, affine=False), IMAGES),
    "Conv3d": (lambda: nn.Conv3d(4, 2, 2), VOLUMES),
    "ConvTranspose3d": (lambda: nn.ConvTranspose3d(4, 2, 2), VOLUMES),
    "BatchNorm3d": (lambda: nn.BatchNorm3d(4), VOLUMES),
    **{
        f"{kind}{rank}d": (lambda name=f"{kind}{rank}d", options=options: getattr(nn, name)(*options), x)
        for kind, options in (("InstanceNorm", (4, 1e-5, 0.1, True, True)), ("Dropout", (0.3,)))
        for rank, x in enumerate((SEQUENCES, IMAGES, VOLUMES), 1)
    },
    "Upsample": (lambda: nn.Upsample(7, mode="bilinear"), IMAGES),
    "PixelShuffle": (lambda: nn.PixelShuffle(2), IMAGES),
    "PixelUnshuffle": (lambda: nn.PixelUnshuffle(5), IMAGES),
    "RNN": (lambda: nn.RNN(4, 3), SEQUENCES),
    **{name: (lambda name=name: getattr(nn, name)(4, 3), ROWS) for name in ("RNNCell", "GRUCell", "LSTMCell")},
    **{
        name: (getattr(nn, name), ROWS * 3)
        for name in "ReLU6 SELU Mish LogSigmoid Hardtanh Hardsigmoid Hardswish GLU PReLU RotaryEmbedding".split()  # noqa: SIM905
    },
    "LayerNorm": (lambda: nn.LayerNorm(4), ROWS),
    "RMSNorm": (lambda: nn.RMSNorm(4), ROWS / 16),
    "GroupNorm": (lambda: nn.GroupNorm(2, 4), IMAGES),
    "Dropout": (lambda: nn.Dropout(0.3), ROWS),
    "Embedding": (lambda: nn.Embedding(3, 4), INDICES),
    "EmbeddingBag": (lambda: nn.EmbeddingBag(3, 4, padding_idx=0), INDICES),
    "MultiheadAttention": (lambda: Attend(4, 2, dropout=0.3), SEQUENCES),
    "MultiheadAttention with other keys": (lambda: Attend(4, 2, kdim=3), SEQUENCES),
    "GRU": (lambda: nn.GRU(4, 3, 2, dropout=0.3), SEQUENCES),
    "LSTM": (lambda: nn.LSTM(4, 3, bidirectional=True), SEQUENCES),
    **{
        name: (getattr(nn, name), ROWS * 3)
        for name in "ReLU LeakyReLU ELU GELU SiLU Sigmoid Tanh Softplus Softmax LogSoftmax Identity Flatten".split()  # noqa: SIM905
    },
    "Unflatten": (lambda: nn.Unflatten(1, (2, 2)), ROWS),
    "Sequential": (applied(nn.glu), ROWS),
    "attention": (
        applied(lambda x: nn.scaled_dot_product_attention(*ws.unstack(x[:3]), is_causal=True)),
        SEQUENCES * 3,
    ),
    **{f"{name} {options}": (applied(getattr(nn, name), **options), ROWS * 3) for name, options in CALLS},
}


def test_every_layer_is_covered():
    classes = {name for name in nn.__all__ if isinstance(getattr(nn, name), type)}
    made_of_layers = {name for name in classes if name.startswith("Transformer")}  # each of their parts rounds
    assert classes - LAYERS.keys() - made_of_layers == {"Buffer", "Module"}


def outputs_and_gradients(model, x, half):
    def run(model, x):
        trained, updated = nn.apply(model, x, train=True, key=KEY)
        outputs = ws.tree.leaves(trained)
        slopes = [ws.asarray(normal(*y.shape, seed=1), dtype=half).astype(ws.float32) for y in outputs]
        return sum((y.astype(ws.float32) * slope).sum() for y, slope in zip(outputs, slopes, strict=True)), (
            outputs,
            updated,
        )

    grads, (outputs, updated) = ws.grad(run, argnums=(0, 1), has_aux=True)(model, x)
    return outputs, ws.tree.leaves(nn.apply(updated, x, train=False)[0]), ws.tree.leaves(grads[0]), grads[1], updated


def in_both_precisions(case, half, run):
    make, x = case
    ws.random.seed(0)
    model = nn.cast(ws.tree.map(lambda w: w + abs(normal(*w.shape)) / 4 if w.dtype == ws.float32 else w, make()), half)
    x = ws.asarray(x, dtype=half if x.dtype == np.float32 else None)
    wide = x.astype(ws.float32) if x.dtype == half else x
    return run(model, x, half), run(nn.cast(model, ws.float32), wide, half)


def assert_rounded_once(ours, exact, half):
    for found, expected in zip(ws.tree.leaves(ours), ws.tree.leaves(exact), strict=True):
        assert found.dtype == half
        assert_array_equal(found.astype(ws.float32), expected.astype(half).astype(ws.float32))


@HALVES
@cases(LAYERS)
def test_a_layer_gives_its_float32_results_and_gradients_rounded_once(case, half):
    (*ours, input_grad, updated), (*exact, exact_input_grad, exact_updated) = in_both_precisions(
        case, half, outputs_and_gradients
    )
    assert_rounded_once(ours, exact, half)
    if not (isinstance(updated, Attend) and updated.kdim < 4):  # which uses its input three times
        assert_rounded_once(input_grad, exact_input_grad, half)
    for path in ("running_mean", "running_var") if hasattr(updated, "running_mean") else ():
        assert_array_equal(by_path(updated)[path], by_path(exact_updated)[path], strict=True)


@HALVES
@cases(
    {name: LAYERS[name] for name in ("Linear", "Conv2d", "BatchNorm2d", "EmbeddingBag", "MultiheadAttention", "LSTM")}
)
def test_so_it_does_when_compiled(case, half, device):
    ours, exact = in_both_precisions(case, half, ws.jit(outputs_and_gradients, static=2, device=device))
    for found, expected in zip(ws.tree.leaves(ours[:-1]), ws.tree.leaves(exact[:-1]), strict=True):
        tolerance = 0.51 * float(ws.finfo(half).eps)
        assert_allclose(found.astype(ws.float32), expected, rtol=tolerance, atol=1e-5 * float(abs(expected).max()))


def test_rms_norm_has_the_epsilon_of_float32(device):
    x = ws.full(4, 0.0625, dtype=ws.bfloat16)
    assert ws.jit(lambda x: nn.rms_norm(x, 4), device=device)(x).tolist() == [1] * 4


def test_attention_scores_do_not_overflow(device):
    q, values = ws.full((2, 64), 40, dtype=ws.float16), np.float16([[1, 2], [3, 6]])
    mixed = ws.jit(nn.scaled_dot_product_attention, device=device)(q, q, values)
    assert_array_equal(np.asarray(mixed), np.float16([[2, 4], [2, 4]]), strict=True)


def test_float32_input_is_not_rounded_on_its_way_in():
    assert nn.LayerNorm(2, dtype=ws.float16)(np.float32([100000, 100002])).tolist() == [-1, 1]


def counted():
    return nn.replace(nn.BatchNorm1d(2), "running_mean", ws.full(2, 1001.0))


def through_a_file(model, like, folder):
    ws.save(folder / "model.safetensors", model)
    return ws.load(folder / "model.safetensors", like=like)


CASTS = {
    "nn.cast": lambda half, folder: nn.cast(counted(), half),
    "create": lambda half, folder: ws.TrainState.create(counted(), ws.optim.sgd(0.1), dtype=half).model,
    "load": lambda half, folder: through_a_file(nn.cast(counted(), half), nn.BatchNorm1d(2, dtype=half), folder),
    "build": lambda half, folder: nn.replace(
        nn.build(nn.BatchNorm1d(None, dtype=half), ROWS[:, :2]), "running_mean", ws.full(2, 1001.0)
    ),
}


@HALVES
@cases(CASTS)
def test_a_buffer_stays_float32_when_a_model_is_cast(case, half, tmp_path):
    model = case(half, tmp_path)
    assert model.weight.dtype == half and model.running_mean.dtype == model.running_var.dtype == ws.float32
    assert model.running_mean.tolist() == [1001, 1001] and model.num_batches_tracked.dtype == ws.int64


@HALVES
def test_a_buffer_that_was_made_half_becomes_float32_again(half, tmp_path):
    model = ws.tree.map(lambda x: x.astype(half) if x.dtype == ws.float32 else x, nn.BatchNorm1d(4))
    restored = (
        ws.TrainState(model, ws.optim.sgd(0.1)).model,
        nn.apply(model, ROWS, train=True)[1],
        through_a_file(model, nn.BatchNorm1d(4, dtype=half), tmp_path),
        through_a_file(model, model, tmp_path),
        through_a_file(nn.BatchNorm1d(4, dtype=half), model, tmp_path),
    )
    assert {(layer.weight.dtype, layer.running_var.dtype) for layer in restored} == {(half, ws.float32)}


def test_buffers_follow_a_model_to_float64():
    assert nn.cast(counted(), ws.float64).running_mean.dtype == ws.float64
