"""The table's rows for the functions in `nn`. Their reference is PyTorch, and they skip without it."""

import importlib
import os

import numpy as np
import pytest

import wholestep as ws
from tests.operations.row import FLOAT, Indices, Key, Mask, Operand, Row, floating


def finite(*shapes):
    """Operands for a function whose value at an infinity depends on how its formula is arranged."""
    return tuple(Operand(shape, bounded=True) for shape in shapes)


def functional(name, operands, function=None, theirs=None, *, ulps=8):
    """A row for `function(f, *arrays)`, where f is the function of this name in `nn` or in `torch.nn.functional`."""
    function = function or (lambda f, *arrays: f(*arrays))

    def reference(*arrays):
        torch = (importlib.import_module if os.environ.get("CI") else pytest.importorskip)("torch")
        tensors = [torch.tensor(x.astype({"i": np.int64, "f": np.float64}.get(x.dtype.kind, x.dtype))) for x in arrays]
        return (theirs or function)(getattr(torch.nn.functional, name.split()[0]), *tensors).numpy()

    def ours(xp, *arrays):
        return function(getattr(ws.nn, name.split()[0]), *arrays)

    return Row(f"nn.{name}", operands, ours, reference, FLOAT, ulps=ulps, sums=True)


def given(*arguments, **options):
    return lambda f, *arrays: f(*arrays, *arguments, **options)


def at_the_limit(logits):
    """PyTorch gives NaN for a logit of infinity. These logits have the probabilities that such a row tends to."""
    is_infinite = logits == np.inf
    is_outweighed = is_infinite.any(dim=1, keepdim=True) & ~logits.isnan()
    return logits.masked_fill(is_outweighed, -np.inf).masked_fill(is_infinite, 0)


def dropping(name, shape):
    def drop(x, key):
        return getattr(ws.nn, name)(x, 0.25, key=key)

    def reference(x, key):
        return np.where(np.asarray(drop(ws.ones(x.shape), key)) > 0, x / 0.75, 0)

    return Row(f"nn.{name}", (shape, Key()), lambda xp, x, key: drop(x, key), reference, FLOAT, ulps=1)


def statistics(x):
    """A running mean and variance, in the library of `x`."""
    channels = np.arange(x.shape[1]) / 4
    return [ws.asarray(s) if isinstance(x, ws.Array) else x.new_tensor(s) for s in (channels - 1, channels + 0.5)]


def transcribed(x):
    """The arguments of `ctc_loss` for scores `[time, 2, classes]`. Only an empty target fits one step of one class."""
    targets = [[1, 1], [2, 1]]
    lengths = (len(x), len(x) - len(x) // 4), (2, 1) if len(x) > 1 else (0, 0)
    if isinstance(x, ws.Array):
        return ws.nn.log_softmax(x, 2), targets, *lengths
    return x.log_softmax(2), x.new_tensor(targets).long(), *lengths


WIDE, LABELS = Operand("ab", -8, 8), Indices("a", "b", signed=False)
SHARES = Operand("ab", 0.05, 0.95, True)
EACH = given(reduction="none")

NETWORKS = [
    *(
        functional(name, (WIDE,), ulps=4)
        for name in ("relu", "relu6", "hardtanh", "hardsigmoid", "leaky_relu", "elu", "selu", "sigmoid", "tanh")
    ),
    *(functional(name, (WIDE,), ulps=4) for name in ("softplus", "logsigmoid")),
    *(functional(name, (Operand("ab", -8, 8, True),), ulps=4) for name in ("hardswish", "silu", "gelu", "mish")),
    functional("gelu tanh", finite("ab"), given(approximate="tanh"), ulps=4),
    functional("glu", ("a2b",), given(1)),
    *(functional(name, (WIDE,), given(1)) for name in ("softmax", "log_softmax")),
    functional("linear", ("acd", "bd", "b")),
    functional("conv1d", ("acb", "dc2", "d"), given(stride=2, padding=2, dilation=2)),
    functional("conv2d", finite("acdb", "bc22", "b"), given(padding=1)),
    functional("conv2d grouped", finite("a2bd", "212c", "2"), given(stride=(2, 3), padding=(1, 2), groups=2)),
    functional("conv3d", finite("a2cdc", "c2212", "c"), given(padding=1, stride=(1, 2, 1))),
    functional("conv_transpose3d", finite("a2c2c", "2c212", "c"), given(stride=(2, 1, 2))),
    functional("conv_transpose1d", finite("acb", "cd2", "d"), given(stride=3, output_padding=1)),
    functional("conv_transpose2d", finite("acdc", "cb22", "b"), given(stride=2, dilation=(1, 2))),
    *(
        functional(f"{kind}_pool{rank}d", (shape,), given(3, 2, 1))
        for kind in ("max", "avg")
        for rank, shape in ((1, "acb"), (2, "acdb"))
    ),
    *(functional(f"{kind}_pool3d", ("a12c2",), given((2, 1, 2), 1, (1, 0, 1))) for kind in ("max", "avg")),
    *(
        functional(f"adaptive_{kind}_pool{rank}d", (shape,), given(3))
        for kind in ("max", "avg")
        for rank, shape in ((1, "acb"), (2, "acdb"), (3, "a1cdc"))
    ),
    functional("layer_norm", finite("ab2", "b2", "b2"), lambda f, x, *rest: f(x, x.shape[1:], *rest)),
    functional("rms_norm", finite("ab", "b"), lambda f, x, weight: f(x, x.shape[1:], weight, 1e-5)),
    functional("group_norm", finite("a2b2", "2", "2"), lambda f, x, *rest: f(x, 2, *rest)),
    functional("batch_norm", finite("2cb", "c", "c"), lambda f, x, *rest: f(x, None, None, *rest, training=True)),
    functional("batch_norm inference", (*finite("acb"),), lambda f, x: f(x, *statistics(x))),
    functional("instance_norm", finite("2c2b", "c", "c"), lambda f, x, *rest: f(x, None, None, *rest)),
    functional("prelu", ("acb", Operand("c", bounded=True))),
    functional("interpolate", ("a2cd",), given(scale_factor=(2, 3))),
    functional("interpolate bilinear", finite("a2cd"), given((8, 4), mode="bilinear"), ulps=16),
    functional("pixel_shuffle", ("a22cd",), lambda f, x: f(x.reshape(len(x), 4, *x.shape[3:]), 2)),
    functional("pixel_unshuffle", ("2c22",), given(2)),
    functional("normalize", finite("ab")),
    functional("cosine_similarity", finite("ab", "1b")),
    functional("pairwise_distance", finite("ab", "ab")),
    functional("triplet_margin_loss", finite("ac", "ac", "ac"), EACH, ulps=16),
    functional("binary_cross_entropy", (SHARES, SHARES), EACH),
    functional("kl_div", (*finite("ab"), SHARES), EACH),
    functional("gaussian_nll_loss", (*finite("ab", "ab"), Operand("ab", 0.5, 2, True)), EACH),
    functional("ctc_loss", (*finite("d2c"),), lambda f, x: f(*transcribed(x), blank=0, reduction="none"), ulps=16),
    Row(
        "nn.rotary_embedding",
        finite("acd2"),
        lambda xp, x: ws.nn.rotary_embedding(x),
        lambda x: (x @ [1, 1j] * np.exp(1j * np.arange(x.shape[2])))[..., None].view(float),
        FLOAT,
        ulps=4,
        sums=True,
    ),
    functional("embedding", (Indices("ad", "c", signed=False), "cb")),
    functional("embedding_bag", (Indices("ad", "c", signed=False), "cb")),
    functional("scaled_dot_product_attention", finite("a2cd", "a2bd", "a2bc")),
    functional("scaled_dot_product_attention causal", finite("a2cd", "a2cd", "a2cb"), given(is_causal=True)),
    functional("cross_entropy", (WIDE, LABELS), theirs=lambda f, x, labels: f(at_the_limit(x), labels)),
    functional(
        "cross_entropy soft", (*finite("ab"), Operand("ab", 0, 1, True)), given(reduction="none", label_smoothing=0.1)
    ),
    functional("nll_loss", ("ab", LABELS), EACH),
    functional("multi_margin_loss", (*finite("ab"), LABELS), EACH),
    functional("binary_cross_entropy_with_logits", (Operand("ab", -8, 8, True), Operand("ab", 0, 1, True)), EACH),
    *(functional(name, ("ab", "ab"), EACH) for name in ("mse_loss", "l1_loss", "huber_loss", "smooth_l1_loss")),
    Row(
        "nn.hinge_loss",
        ("ab", Mask("ab")),
        lambda xp, x, positive: ws.nn.hinge_loss(x, ws.where(positive, 1.0, -1.0), reduction="none"),
        lambda x, positive: np.maximum(1 - np.where(positive, x, -x), 0),
        FLOAT,
        ulps=1,
    ),
    Row("nn.one_hot", (LABELS,), lambda xp, y: ws.nn.one_hot(y, 19), lambda y: np.eye(19, dtype=int)[y], "i", floating),
    *(
        dropping(name, shape)
        for name, shape in (("dropout", "ab"), ("dropout1d", "acb"), ("dropout2d", "acd2"), ("dropout3d", "ac2d2"))
    ),
]
