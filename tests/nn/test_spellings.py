"""Spellings from other libraries that would run here and mean something else."""

import inspect

import numpy as np
import pytest

import wholestep as ws
from tests.nn.reference import cases, normal
from wholestep import nn, optim
from wholestep.nn import init

CUBE, LINEAR = normal(2, 2, 2), nn.Linear(3, 2)


@cases({"softmax": nn.softmax, "log_softmax": nn.log_softmax, "Softmax": nn.Softmax(), "LogSoftmax": nn.LogSoftmax()})
def test_softmax_needs_an_axis_above_two_dimensions(case):
    with pytest.raises(ws.ArgumentError, match=r"needs an axis .* \(2, 2, 2\).* axis=-1"):
        case(CUBE)
    np.testing.assert_array_equal(case(CUBE[0])[1], case(CUBE[0, 1]))


def switches(function):
    return [name for name, p in inspect.signature(function).parameters.items() if isinstance(p.default, bool)]


PUBLIC = {name: getattr(package, name) for package in (nn, optim) for name in package.__all__}
PUBLIC["MultiheadAttention.__call__"] = nn.MultiheadAttention(2, 1)
SWITCHES = [
    (name, switch)
    for name, function in PUBLIC.items()
    if callable(function) and name not in ("Optimizer", "Schedule")
    for switch in switches(function)
]


@pytest.mark.parametrize("name, switch", SWITCHES)
def test_every_switch_refuses_a_number(name, switch):
    parameters = inspect.signature(PUBLIC[name]).parameters.values()
    x = CUBE[None] if "3d" in name else CUBE
    required = [x if p.name in ("input", "query", "key", "value") else 2 for p in parameters if p.default is p.empty]
    with pytest.raises(ws.DTypeError, match=f"`{switch}` to be True or False, got 0.0001"):
        PUBLIC[name](*required, **{switch: 1e-4})


@pytest.mark.parametrize("name", sorted(set(init.__all__) - {"Initializer"}))
def test_an_initialiser_does_not_pretend_to_fill_a_weight(name):
    with pytest.raises(ws.ArgumentError, match=r"does not fill a weight.* weight_init=nn.init"):
        getattr(init, name)(LINEAR.weight, *([0] if name == "constant" else []))
    with pytest.raises(AttributeError, match=r"unlike PyTorch.* nn.replace"):
        getattr(init, f"{name}_")


def replaced(layer, **changes):
    return lambda: nn.replace(nn.Sequential(layer), {f"0.{name}": value for name, value in changes.items()})


MISTAKES = [
    (lambda: optim.sgd(0.1, 0.9, 1e-4), ws.DTypeError, "`nesterov` to be True or False"),
    (lambda: optim.sgd(0.1, True), ws.ArgumentError, "momentum to be a number"),
    (lambda: nn.LeakyReLU(True), ws.ArgumentError, "negative_slope to be a number, got True"),
    (lambda: nn.elu(CUBE, True), ws.ArgumentError, "alpha to be a number, got True"),
    (lambda: nn.Dropout(True), ws.ArgumentError, "p to be a number from 0 to 1, got True"),
    (lambda: nn.LayerNorm(4, False), ws.ArgumentError, "eps to be a number"),
    (lambda: nn.softmax(CUBE, True), ws.DTypeError, "integer for `axis`"),
    (lambda: init.normal(0.02), ws.ArgumentError, r"Write normal\(std=0.02\)"),
    (lambda: init.trunc_normal(0.02), ws.ArgumentError, r"Write trunc_normal\(std=0.02\)"),
    (lambda: init.uniform(0.02), ws.ArgumentError, r"Write uniform\(b=0.02\)"),
    (lambda: init.normal(LINEAR.weight, std=0.02), ws.ArgumentError, "does not fill a weight"),
    (replaced(LINEAR, weight=normal(5, 3)), ws.ShapeError, r"0.weight with shape \(5, 3\), .* need \(2, 3\)"),
    (replaced(LINEAR, out_features=5), ws.ShapeError, r"0.weight with shape \(2, 3\), .* need \(5, 3\)"),
    (replaced(nn.Conv2d(2, 2, 3), kernel_size=(1, 1)), ws.ShapeError, r"need \(2, 2, 1, 1\)"),
    (replaced(nn.ConvTranspose1d(2, 4, 3), weight=normal(4, 2, 3)), ws.ShapeError, r"need \(2, 4, 3\)"),
    (replaced(nn.Embedding(4, 2), weight=normal(5, 2)), ws.ShapeError, r"Embedding need \(4, 2\)"),
    (replaced(nn.BatchNorm1d(2), running_var=normal(1)), ws.ShapeError, "running_var with shape"),
    (replaced(nn.LayerNorm(2), bias=normal(1)), ws.ShapeError, "LayerNorm need"),
    (replaced(nn.GroupNorm(1, 2), num_channels=4), ws.ShapeError, "GroupNorm need"),
    (replaced(nn.GRU(2, 2), num_layers=2), ws.ShapeError, "weight_ih_l1 with no array"),
    (replaced(nn.GRU(2, 2, 2), num_layers=1), ws.ShapeError, "weight_ih_l1, for which"),
    (replaced(nn.MultiheadAttention(2, 1), in_proj_weight=normal(2, 2)), ws.ShapeError, r"need \(6, 2\)"),
    (replaced(LINEAR, weight=np.ones((2, 3))), ws.DTypeError, "got float64 for 0.weight, which is float32"),
    (replaced(LINEAR, bias=ws.asarray([1, 2])), ws.DTypeError, "got int32 for 0.bias"),
    (replaced(LINEAR, bias=[0.0, 1.0]), ws.DTypeError, "neither trained nor saved"),
    (replaced(nn.Linear(3, 2, False), bias=np.ones(2)), ws.DTypeError, "bias of float64"),
]


@pytest.mark.parametrize("mistake, kind, message", MISTAKES, ids=[row[2] for row in MISTAKES])
def test_a_spelling_that_would_mislead_is_refused(mistake, kind, message):
    with pytest.raises(kind, match=message):
        mistake()


def test_a_layer_can_be_resized_by_replacing_its_sizes_and_arrays_together():
    model = replaced(LINEAR, weight=normal(5, 3), bias=None, out_features=5)()
    assert model(normal(4, 3)).shape == (4, 5)
