"""Every dense optimiser of `torch.optim` but L-BFGS, in each of its forms, leaves what it leaves in PyTorch."""

import inspect

import pytest
import torch
from torch import nn, optim

from tests.torch.twins import Twins

ADAM = {"amsgrad": True, "betas": (0.3, 0.9)}
# The options of a second parameter group. The first has the defaults.
OPTIONS = {
    optim.SGD: {"momentum": 0.9, "nesterov": True},
    optim.Adam: ADAM,
    optim.AdamW: ADAM,
    optim.Adamax: {"betas": (0.5, 0.9)},
    optim.NAdam: {"decoupled_weight_decay": True, "momentum_decay": 0.01},
    optim.RAdam: {"decoupled_weight_decay": True, "betas": (0.5, 0.9)},
    optim.Adagrad: {"lr_decay": 0.1},
    optim.Adadelta: {"rho": 0.5},
    optim.Adafactor: {"d": 1.5},
    optim.RMSprop: {"momentum": 0.5, "centered": True},
    optim.Rprop: {"etas": (0.4, 1.1)},
    optim.ASGD: {"t0": 3, "lambd": 0.01},
    optim.Muon: {"nesterov": False, "adjust_lr_fn": "match_rms_adamw"},
}


def takes(kind, option):
    return option in inspect.signature(kind).parameters


FORMS = [
    pytest.param(kind, {form: True} if form else {}, id=f"{kind.__name__}-{form or 'default'}")
    for kind in OPTIONS
    for form in (None, "foreach", "fused")
    if form is None or takes(kind, form)
]


def twins_of(kind, first, second, *, device="interpreter", dtype=torch.float32):
    def make():
        layers = [nn.Linear(*sizes, bias=kind is not optim.Muon, dtype=dtype) for sizes in ((3, 4), (4, 2))]
        model = nn.Sequential(layers[0], nn.Tanh(), layers[1])
        groups = [{"params": layers[0].parameters()}, {"params": layers[1].parameters(), **second}]
        optimizer = kind(
            groups, **{"lr": 0.02} | {name: x.clone() if torch.is_tensor(x) else x for name, x in first.items()}
        )

        def step(x):
            optimizer.zero_grad()
            loss = (model(x) - 1).square().mean()
            loss.backward()
            optimizer.step()
            return loss.detach()

        return step, model, optimizer

    # Muon works in bfloat16.
    is_coarse = kind is optim.Muon or dtype == torch.bfloat16
    return Twins(make, device=device, **({"rtol": 2e-2, "atol": 4e-3} if is_coarse else {}))


def slow_down(model, optimizer):
    for group in optimizer.param_groups:
        group["lr"] *= 0.9
        if group.get("momentum"):
            group["momentum"] *= 0.9
        if "betas" in group:
            group["betas"] = group["betas"][0] * 0.9, group["betas"][1]


def test_none_is_left_out():
    kinds = {kind for kind in vars(optim).values() if isinstance(kind, type) and issubclass(kind, optim.Optimizer)}
    assert kinds - set(OPTIONS) == {optim.Optimizer, optim.LBFGS, optim.SparseAdam}


@pytest.mark.parametrize(("kind", "form"), FORMS)
def test_it_agrees_with_pytorch_and_a_changing_rate_or_momentum_compiles_nothing(kind, form):
    shared = {name: value for name, value in (("weight_decay", 0.1), ("maximize", True)) if takes(kind, name)}
    twins = twins_of(kind, form, OPTIONS[kind] | shared)
    for _ in range(8):
        twins(torch.randn(5, 3))
        twins.both(slow_down)
    # RAdam takes another branch once its variance is reliable, and plain ASGD does once it starts to average.
    branches = kind is optim.RAdam or (kind is optim.ASGD and not form)
    assert (twins.compiles, twins.compiled_calls) == ((2, 5) if branches else (1, 6))


@pytest.mark.parametrize("form", ["foreach", "fused"])
@pytest.mark.parametrize(
    ("kind", "options", "dtype"),
    [
        (optim.SGD, {"momentum": 0.8, "dampening": 0.3}, torch.float64),
        (optim.SGD, {"lr": torch.tensor(0.1)}, torch.float32),
        (optim.Adam, {"decoupled_weight_decay": True, "weight_decay": 0.3}, torch.float64),
        (optim.AdamW, {"betas": (0.0, 0.9)}, torch.bfloat16),
        (optim.Adagrad, {"initial_accumulator_value": 0.5}, torch.float64),
    ],
)
def test_other_options_and_dtypes_agree(kind, options, dtype, form):
    twins = twins_of(kind, options | {form: True}, {}, dtype=dtype)
    for _ in range(4):
        twins(torch.randn(5, 3, dtype=dtype))
    assert twins.compiled_calls == 2


@pytest.mark.parametrize("form", [{}, {"fused": True}])
@pytest.mark.parametrize("kind", [optim.SGD, optim.AdamW])
def test_a_rate_in_a_tensor_is_read_on_each_call(kind, form):
    twins = twins_of(kind, {"lr": torch.tensor(0.1)} | form, {})
    for _ in range(5):
        twins(torch.randn(5, 3))
        twins.both(slow_down)
    assert (twins.compiles, twins.compiled_calls) == (1, 3)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "form"), FORMS)
def test_machine_code_agrees(kind, form):
    twins = twins_of(kind, form, OPTIONS[kind], device="cpu")
    for _ in range(5):
        twins(torch.randn(5, 3))
    assert twins.compiled_calls == 3
