"""Each mistake gets an error of the fitting kind, which gives the values and the remedy."""

import numpy as np
import pytest

import wholestep as ws
from tests.nn.reference import normal
from wholestep import nn

ROWS, IMAGES, LABELS = normal(2, 3), normal(2, 3, 4, 4), np.array([0, 1])


def update(name, value):
    return nn.apply(nn.BatchNorm1d(3), name, value, train=True, method=nn.update_buffer)


MISTAKES = [
    (lambda: nn.Linear(5, 2)(ROWS), ws.ShapeError, r"expects 5 input features, got 3 \(input shape \(2, 3\)\)"),
    (lambda: nn.Linear(3, 2)(ROWS.astype("uint8")), ws.DTypeError, "got uint8 .* scale it"),
    (lambda: nn.Linear(3, 2.0), ws.ArgumentError, "out_features to be an integer .* got 2.0"),
    (lambda: nn.Linear(3, 2, dtype=ws.int32), ws.DTypeError, "floating dtype"),
    (lambda: nn.Linear(3, 2, weight_init=nn.init.normal), ws.ArgumentError, r"Call it: init.normal\("),
    (lambda: nn.Linear(3, 2, weight_init="normal"), ws.ArgumentError, "takes an initialiser"),
    (lambda: nn.Linear(3, 2, bias_init=nn.init.lecun_normal()), ws.ShapeError, "For a bias use"),
    (lambda: nn.Linear(None, 2)(ROWS), ws.StateError, r"here it is 3\). Run `model = nn.build"),
    (lambda: nn.build([nn.Linear(None, 2)], method=len), ws.StateError, "never called 0"),
    (lambda: nn.Conv2d(4, 2, 3)(IMAGES), ws.ShapeError, "expects 4 input channels, got 3"),
    (lambda: nn.Conv2d(3, 2, 5)(IMAGES), ws.ShapeError, "larger than the padded input"),
    (lambda: nn.Conv2d(3, 2, 3)(ROWS), ws.ShapeError, "batch, channels, height, width"),
    (lambda: nn.Conv2d(3, 2, 3, groups=2), ws.ArgumentError, "3 to 2 channels into 2 equal groups"),
    (lambda: nn.Conv2d(3, 2, 3, 2, "same"), ws.ArgumentError, "only at stride 1"),
    (lambda: nn.Conv2d(3, 2, (3, 3, 3)), ws.ArgumentError, "a sequence of 2"),
    (lambda: nn.ConvTranspose2d(3, 2, 3, 2, 0, 2), ws.ArgumentError, "output_padding to be less"),
    (lambda: nn.max_pool2d(IMAGES, 5), ws.ShapeError, "does not fit"),
    (lambda: nn.avg_pool2d(IMAGES, 2, padding=2), ws.ArgumentError, "at most half a window"),
    (lambda: nn.BatchNorm2d(3)(ROWS), ws.ShapeError, "batch, channels, height, width"),
    (lambda: nn.BatchNorm2d(4)(IMAGES), ws.ShapeError, "expects 4 channels on axis 1, got 3"),
    (lambda: nn.LayerNorm(3)(IMAGES), ws.ShapeError, r"ends in \(3,\)"),
    (lambda: nn.GroupNorm(2, 3), ws.ArgumentError, "3 channels into 2"),
    (lambda: nn.Embedding(3, 2)(ROWS), ws.DTypeError, "integer indices, got float32"),
    (lambda: nn.Embedding(3, 2, 3), ws.ArgumentError, "one of its 3 rows"),
    (lambda: nn.EmbeddingBag(3, 2)(LABELS), ws.ShapeError, "In place of offsets"),
    (lambda: nn.EmbeddingBag(3, 2, mode="max"), ws.ArgumentError, "'sum', 'mean'"),
    (lambda: nn.Dropout(1.5), ws.ArgumentError, "from 0 to 1, got 1.5"),
    (lambda: nn.Sequential(nn.ReLU), ws.ArgumentError, "Make an instance"),
    (lambda: nn.Sequential([nn.ReLU()]), ws.ArgumentError, "unpack a list"),
    (lambda: nn.GRU(4, 2)(ROWS), ws.ShapeError, "expects 4 input features"),
    (lambda: nn.GRU(3, 2)(ROWS, ROWS), ws.ShapeError, r"h_0 of shape \(1, 2\)"),
    (lambda: nn.LSTM(3, 2)(ROWS, ROWS), ws.ArgumentError, "as a pair"),
    (lambda: nn.MultiheadAttention(3, 2), ws.ArgumentError, "into 2 equal heads"),
    (lambda: nn.MultiheadAttention(4, 2)(ROWS, ROWS, ROWS), ws.ShapeError, "batch_first=False"),
    (lambda: nn.scaled_dot_product_attention(ROWS, ROWS, ROWS, LABELS), ws.DTypeError, "boolean or floating mask"),
    (lambda: nn.scaled_dot_product_attention(ROWS, ROWS, ROWS, ROWS), ws.ShapeError, "cannot broadcast a mask"),
    (lambda: nn.cross_entropy(ROWS, LABELS[:, None]), ws.ShapeError, r"labels of shape \(2,\), got \(2, 1\)"),
    (lambda: nn.cross_entropy(ROWS, LABELS * 1.0), ws.DTypeError, "If these are labels"),
    (lambda: nn.cross_entropy(ROWS, LABELS, [1, 2]), ws.ShapeError, "a weight for each class"),
    (lambda: nn.cross_entropy(ROWS, LABELS, reduction="avg"), ws.ArgumentError, "'mean', 'sum', 'none'"),
    (lambda: nn.softmax(ROWS, 2), ws.ShapeError, "axis 2"),
    (lambda: nn.one_hot([3], 3), ws.BoundsError, "label 3"),
    (lambda: nn.Module()(ROWS), ws.ArgumentError, "give it a __call__"),
    (lambda: nn.apply(nn.Dropout(), ROWS, train=True), ws.ArgumentError, "needs a random key"),
    (lambda: nn.apply(nn.Dropout(), ROWS, train=1), ws.ArgumentError, "True or False"),
    (lambda: nn.apply(nn.Dropout(), train=True, method="decode"), ws.ArgumentError, "no method 'decode'"),
    (lambda: nn.apply(nn.BatchNorm1d(3).__call__, ROWS, train=True), ws.StateError, "not part of the model"),
    (lambda: nn.next_key(nn.Dropout()), ws.StateError, "only draw a key inside nn.apply"),
    (lambda: update("weight", ROWS[0]), ws.ArgumentError, "weight is not a buffer"),
    (lambda: update("running_mean", ROWS), ws.ShapeError, r"has shape \(3,\), got \(2, 3\)"),
    (lambda: nn.replace(nn.Dropout(), "p"), ws.ArgumentError, "a path and a value"),
    (lambda: ws.jit(nn.dropout)(ROWS, 1.5, key=ws.random.key(0)), ws.ArgumentError, "p to be a number from 0 to 1"),
    (lambda: ws.jit(nn.huber_loss)(ROWS, ROWS, delta=0.5), ws.TraceError, "delta while tracing.*`static`"),
    (lambda: ws.jit(nn.hardtanh)(ROWS, -0.5), ws.TraceError, "min_val while tracing.*`static`"),
    (lambda: ws.jit(nn.one_hot)(LABELS, 2), ws.TraceError, "num_classes while tracing.*`static`"),
    (lambda: nn.huber_loss(ROWS, ROWS, delta=0), ws.ArgumentError, "delta to be positive"),
    (lambda: nn.Dropout().training, AttributeError, r"Dropout has no 'training'.* nn.is_training\(\)"),
    (lambda: nn.Dropout().eval(), ws.Error, r"model\(x\) is inference"),
    (lambda: nn.Dropout().rate, AttributeError, "has no attribute 'rate'"),
]


@pytest.mark.parametrize("mistake, kind, message", MISTAKES, ids=[row[2] for row in MISTAKES])
def test_a_mistake_is_explained(mistake, kind, message):
    with pytest.raises(kind, match=message):
        mistake()
