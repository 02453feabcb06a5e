import inspect
import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose

import wholestep as ws
from wholestep import nn

SPACE = {1: (9,), 2: (7, 6), 3: (4, 5, 4)}
BLOCK = (6, 2, 8)  # a transformer's width, its heads and its hidden width
SEQUENCES = [(4, 6), (3, 6)]


def draw(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def tokens(*shape):
    return np.random.default_rng(0).integers(11, size=shape, dtype=np.int32)


def assert_agrees(exported, function, *arguments):
    expected = ws.tree.leaves(function(*ws.tree.map(ws.asarray, arguments)))
    for result, wanted in zip(exported(*arguments), expected, strict=True):
        assert_allclose(result, np.asarray(wanted), rtol=1e-4, atol=1e-5, strict=True)


def layer(name, *arguments, shapes=((4, 6),), op=None, batch=draw, **options):
    """A layer, the shapes of its inputs without the batch axis, and the ONNX operation that it must become."""
    return pytest.param(name, arguments, options, shapes, op, batch, id=name)


def spatial(kind, *arguments, **options):
    return [layer(f"{kind}{rank}d", *arguments, shapes=[(4, *SPACE[rank])], **options) for rank in SPACE]


LAYERS = [
    *spatial("Conv", 4, 6, 3, padding=1, stride=2, groups=2, op="Conv"),
    *spatial("ConvTranspose", 4, 6, 3, padding=1, stride=2, output_padding=1, op="ConvTranspose"),
    *spatial("MaxPool", 3, 2, 1, ceil_mode=True, op="MaxPool"),
    *spatial("AvgPool", 2, op="AveragePool"),
    *spatial("AdaptiveAvgPool", 1, op="GlobalAveragePool"),
    *spatial("AdaptiveMaxPool", 3),
    layer("Conv2d", 4, 4, 2, padding="same", dilation=2, padding_mode="reflect", shapes=[(4, 7, 6)], op="Conv"),
    *spatial("BatchNorm", 4, op="BatchNormalization"),
    *spatial("InstanceNorm", 4, affine=True, op="InstanceNormalization"),
    *spatial("Dropout"),
    layer("BatchNorm1d", 4, track_running_stats=False, op="InstanceNormalization"),
    layer("InstanceNorm1d", 4, track_running_stats=True, op="BatchNormalization"),
    layer("LayerNorm", 6, op="LayerNormalization"),
    layer("RMSNorm", (4, 6), op="RMSNormalization"),
    layer("GroupNorm", 2, 4, op="InstanceNormalization"),
    layer("Linear", 6, 3, op="MatMul"),
    layer("Linear", 6, 3, bias=False, shapes=[(6,)], op="Gemm"),
    layer("Embedding", 11, 5, batch=tokens, op="Gather"),
    layer("EmbeddingBag", 11, 5, shapes=[(4,)], batch=tokens, op="Gather"),
    layer("GRU", 6, 5, batch_first=True, bidirectional=True, op="Loop"),
    layer("LSTM", 6, 5, 2, batch_first=True, op="Loop"),
    layer("RNN", 6, 5, batch_first=True, op="Loop"),
    *(layer(name, 6, 5, shapes=[(6,)]) for name in ("RNNCell", "GRUCell", "LSTMCell")),
    layer("TransformerEncoderLayer", *BLOCK, batch_first=True, op="LayerNormalization"),
    layer("TransformerDecoderLayer", *BLOCK, batch_first=True, norm_first=True, shapes=SEQUENCES, op="Relu"),
    layer("TransformerEncoder", nn.TransformerEncoderLayer(*BLOCK, batch_first=True), 2, op="MatMul"),
    layer("TransformerDecoder", nn.TransformerDecoderLayer(*BLOCK, batch_first=True), 1, shapes=SEQUENCES),
    layer("Transformer", 6, 2, 1, 1, 8, activation="gelu", batch_first=True, shapes=SEQUENCES, op="Gelu"),
    layer("RotaryEmbedding", 4),
    layer("Upsample", scale_factor=2),
    layer("Upsample", (9, 4), mode="bicubic", shapes=[(4, 7, 6)]),
    layer("PixelShuffle", 2, shapes=[(8, 3, 2)]),
    layer("PixelUnshuffle", 2, shapes=[(2, 4, 6)]),
    layer("PReLU", 4),
    layer("MultiheadAttention", 6, 2, batch_first=True, shapes=[(4, 6), (3, 6), (3, 6)], op="MatMul"),
    layer("ReLU", op="Relu"),
    layer("GELU", "tanh", op="Gelu"),
    layer("Softmax", 1, op="Softmax"),
    layer("LogSoftmax", -1, op="LogSoftmax"),
    layer("Unflatten", 2, (2, 3)),
    *(layer(name) for name in ("Dropout", "ELU", "Flatten", "Identity", "LeakyReLU", "SiLU", "Sigmoid")),
    *(layer(name) for name in ("Softplus", "Tanh", "Sequential", "GLU", "Hardsigmoid", "Hardswish", "Hardtanh")),
    *(layer(name) for name in ("LogSigmoid", "Mish", "ReLU6", "SELU")),
]


def test_every_layer_is_listed():
    layers = {
        name for name in nn.__all__ if isinstance(kind := getattr(nn, name), type) and issubclass(kind, nn.Module)
    }
    assert {row.values[0] for row in LAYERS} == layers - {"Module"}


@pytest.mark.parametrize("name, arguments, options, shapes, op, batch", LAYERS)
def test_a_layer_agrees_at_any_batch_size(to_onnx, name, arguments, options, shapes, op, batch):
    seeds = itertools.count()

    def trained(leaf):
        return leaf + abs(draw(*leaf.shape, seed=next(seeds))) / 4 if leaf.dtype == np.float32 else leaf

    model = ws.tree.map(trained, getattr(nn, name)(*arguments, **options))
    exported = to_onnx(model, *(batch(1, *shape) for shape in shapes))
    assert op is None or op in exported.ops
    for size in (1, 5):
        assert_agrees(exported, model, *(batch(size, *shape) for shape in shapes))


def once_in_a_loop(function):
    return lambda x: ws.scan(lambda _, x: (None, function(x)), None, x[None])[1][0]


@pytest.mark.parametrize(
    "transform",
    [
        ws.jit,
        ws.remat,
        once_in_a_loop,
        lambda function: lambda x: ws.vmap(function)(x[:, None]),
        lambda function: lambda x: ws.vmap(ws.vmap(function))(ws.stack([x, -x])[:, :, None]),
    ],
    ids=["jit", "remat", "scan", "vmap", "vmap twice"],
)
def test_norms_and_pools_stay_whole_under_a_transform(to_onnx, transform):
    norms = nn.BatchNorm1d(4), nn.GroupNorm(2, 4), nn.LayerNorm(6), nn.RMSNorm((4, 6))
    function = transform(nn.Sequential(*norms, nn.MaxPool1d(2), nn.Softmax(1)))
    function(draw(2, 4, 6))  # A trace that is kept from this call has no whole layers.
    exported = to_onnx(function, draw(2, 4, 6))
    assert {f"{kind}Normalization" for kind in ("Batch", "Instance", "Layer", "RMS")} <= set(exported.all_ops)
    assert {"MaxPool", "Softmax"} <= set(exported.all_ops)
    assert_agrees(exported, function, draw(5, 4, 6))


def test_a_layer_norm_without_a_bias_may_be_followed_by_more(to_onnx):
    model = nn.Sequential(nn.LayerNorm(3, bias=False), lambda x: x[:, ::-1])
    assert_agrees(to_onnx(model, draw(1, 3)), model, draw(5, 3))


def test_mapped_weights_and_weights_in_lists_agree(to_onnx):
    def function(x):
        mapped = ws.vmap(lambda row: nn.layer_norm(row, 3, row))(x)
        return mapped, nn.layer_norm(x, 3, [0.5, 1.5, 2.5], [0.1, 0.2, 0.3]), nn.linear(x, [[0.5, 1.5, 2.5]], [0.5])

    assert_agrees(to_onnx(function, draw(2, 3)), function, draw(5, 3))


@pytest.mark.parametrize("reparametrized", [nn.weight_norm, nn.spectral_norm])
def test_a_reparametrized_layer_agrees(to_onnx, reparametrized):
    model = reparametrized(nn.Conv1d(2, 3, 2))
    assert_agrees(to_onnx(model, draw(1, 2, 4)), model, draw(5, 2, 4))


def test_long_causal_attention_and_rounded_products_agree(to_onnx):
    def function(x):
        rounded = ws.jit(lambda x: x @ x[0, 0].T, product_dtype=ws.bfloat16)(x)
        return rounded, nn.scaled_dot_product_attention(x, x, x, is_causal=True)

    assert_agrees(to_onnx(function, draw(1, 1, 520, 4)), function, draw(2, 1, 520, 4))


@pytest.mark.parametrize("ceil_mode, padding", list(itertools.product([False, True], [0, 1])))
def test_pooling_has_the_same_windows_at_the_edges(to_onnx, ceil_mode, padding):
    def pools(x):
        means = [nn.avg_pool2d(x, (3, 2), (2, 3), padding, ceil_mode, counts) for counts in (False, True)]
        maxima = [nn.max_pool2d(x - 9, (3, 2), (2, 3), padding, dilation, ceil_mode) for dilation in (1, 2)]
        return [*means, *maxima, nn.max_pool2d(x[0], 2), nn.adaptive_max_pool2d(x, (2, 3))]

    assert_agrees(to_onnx(pools, draw(2, 3, 8, 9)), pools, draw(4, 3, 8, 9))


def test_inputs_outputs_and_weights_have_their_python_names(to_onnx):
    class Net(nn.Module):
        def __init__(self):
            self.head = nn.Linear(3, 2)

        def __call__(self, features, extra):
            return {"logits": self.head(features) + extra["shift"], "total": features.sum()}

    model = to_onnx(Net(), draw(2, 3), {"shift": draw(2, 2)}, metadata={"classes": "cat, ü"}).model

    def shapes(values):
        return {x.name: [d.dim_param or d.dim_value for d in x.type.tensor_type.shape.dim] for x in values}

    assert shapes(model.graph.input) == {"features": ["batch", 3], "extra.shift": ["batch", 2]}
    assert shapes(model.graph.output) == {"output.logits": ["batch", 2], "output.total": []}
    assert {"head.weight", "head.bias"} <= {x.name for x in model.graph.initializer}
    assert [(x.key, x.value) for x in model.metadata_props] == [("classes", "cat, ü")]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x - x.mean(axis=0),
        lambda x: x.std(axis=0, ddof=1),
        lambda x: (x @ x.T).reshape(-1) * (1 / len(x)),
        lambda x: ws.concat([x, x[1:], ws.zeros_like(x)]) + ws.arange(3 * len(x) - 1)[:, None],
        lambda x: ws.vmap(lambda row: nn.layer_norm(row, 3))(x)[::-1],
        lambda x: ws.grad(lambda w: ws.tanh(x @ w).mean())(ws.ones((3, 2))),
        lambda x: ws.scan(lambda total, row: (total + row, total), ws.zeros(3), x, reverse=True),
    ],
)
def test_a_function_that_mixes_examples_follows_the_batch_size(to_onnx, function):
    exported = to_onnx(function, draw(4, 3))
    for size in (2, 4, 9):
        assert_agrees(exported, function, draw(size, 3))


def test_only_arrays_of_the_batch_size_get_a_free_axis(to_onnx):
    def function(weights, x, scale):
        return x @ weights["w"] * scale

    weights = {"w": draw(3, 2)}
    assert_agrees(to_onnx(function, weights, draw(4, 3), draw(2)), function, weights, draw(7, 3), draw(2))
    exported = to_onnx(function, weights, draw(2, 3), draw(2), batch_axis=(None, 0, None))
    assert_agrees(exported, function, weights, draw(7, 3), draw(2))
    lstm = nn.LSTM(3, 2)
    assert_agrees(to_onnx(lstm, draw(5, 1, 3), batch_axis=1), lstm, draw(5, 4, 3))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: sum(x[n] for n in range(len(x))),
        lambda x: x[::2],
        lambda x: x / len(x) ** 0.5,
        lambda x: x * np.arange(len(x), dtype=np.float32)[:, None],
        lambda x: x * (2.0 if len(x) == 4 else 1.0),
        lambda x: ws.tanh(x) if len(x) == 4 else x,
        lambda x: x.reshape(2, 6),
    ],
)
def test_a_batch_axis_that_cannot_be_free_is_refused_and_can_be_fixed(to_onnx, tmp_path, function):
    with pytest.raises(ws.ShapeError, match="batch_axis=None"):
        to_onnx(function, draw(4, 3))
    assert not list(tmp_path.iterdir())
    assert_agrees(to_onnx(function, draw(4, 3), batch_axis=None), function, draw(4, 3))


def test_loops_and_branches_stay(to_onnx):
    def function(x, limit):
        x = ws.fori_loop(0, 1000, lambda i, x: ws.cond(i % 3 == 0, lambda: x * 0.999, lambda: x + 0.001), x)
        return ws.while_loop(lambda pair: pair[0] < limit, lambda pair: (pair[0] + 1, pair[1] * 1.5), (0, x))

    exported = to_onnx(function, draw(2, 3), 3)
    assert exported.ops.count("Loop") == 2 and len(exported.ops) < 20
    for limit in (0, 4):
        assert_agrees(exported, function, draw(5, 3), np.int32(limit))


def test_an_index_out_of_range_fails_in_the_runtime(to_onnx):
    exported = to_onnx(nn.Embedding(11, 2), tokens(1, 3))
    for index in (11, -1):
        with pytest.raises(Exception, match="out of data bounds"):
            exported(np.array([[0, index, 1]], np.int32))


def test_a_call_into_python_is_an_error_that_names_the_line(to_onnx):
    def function(x):
        return ws.pure_callback(np.sort, x, x)

    with pytest.raises(ws.TraceError, match=f"test_onnx.py:{inspect.getsourcelines(function)[1] + 1}: .*Python"):
        to_onnx(function, draw(2, 3))


def test_a_factorisation_is_an_error_that_names_the_line(to_onnx):
    def function(x):
        return ws.linalg.inv(x)

    with pytest.raises(ws.TraceError, match=f"test_onnx.py:{inspect.getsourcelines(function)[1] + 1}: "):
        to_onnx(function, draw(2, 3, 3))


def test_half_precision_is_computed_in_float32_and_rounded(to_onnx):
    model = nn.cast(nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.Tanh()), ws.bfloat16)

    def function(x):
        return model(x.astype(ws.bfloat16)).astype(ws.float32)

    assert_agrees(to_onnx(function, draw(1, 3)), function, draw(6, 3))


def test_weights_that_are_too_large_for_one_file_go_beside_it(to_onnx, tmp_path, monkeypatch):
    monkeypatch.setattr("wholestep.export._onnx.writing.MAX_INLINE_BYTES", 10_000)
    model = nn.Sequential(nn.Linear(40, 50), nn.Linear(50, 40))
    assert_agrees(to_onnx(model, draw(1, 2, 40)), model, draw(3, 2, 40))
    assert (tmp_path / "model.onnx").stat().st_size < 4000 < 16_000 == (tmp_path / "model.onnx.data").stat().st_size


def test_bad_arguments_are_named(to_onnx, tmp_path):
    with pytest.raises(ws.ArgumentError, match="each of the 1 examples"):
        to_onnx(ws.tanh, draw(2), batch_axis=(0, 0))
    with pytest.raises(ws.DTypeError, match="strings"):
        to_onnx(ws.tanh, draw(2), metadata={"classes": 3})
    with pytest.raises(ws.ArgumentError, match="returns no array"):
        to_onnx(lambda x: None, draw(2))
    with pytest.raises(ws.StorageError, match="Cannot write"):
        ws.export.onnx(tmp_path, ws.tanh, draw(2))
