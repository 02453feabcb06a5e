"""Each optimiser against PyTorch's, or against its published rule in NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import wholestep as ws
from tests.nn.reference import cases, normal
from wholestep import optim

START = {"bias": normal(3).astype("float64"), "weight": normal(3, 5).astype("float64")}
GRADS = [{name: normal(*x.shape, seed=1 + i).astype("float64") for name, x in START.items()} for i in range(8)]


def trained(optimizer, device):
    @ws.jit(device=device, donate=(0, 1))
    def step(params, state, grads):
        updates, state = optimizer.update(grads, state, params)
        return optim.apply_updates(params, updates), state

    params, state = START, optimizer.init(START)
    for grads in GRADS:
        params, state = step(params, state, grads)
    return params, state


def assert_same(actual, expected):
    for name in START:
        assert_allclose(actual[name], expected[name], rtol=1e-11, atol=1e-13)


def trained_by_torch(torch, name, options, before=lambda tensors: None, every=1):
    params = {key: torch.tensor(x, requires_grad=True) for key, x in START.items()}
    groups = [{"params": [x], **options.get(key, {})} for key, x in params.items()]
    optimizer = getattr(torch.optim, name)(groups, 0.1, **{key: x for key, x in options.items() if key not in params})
    history = []
    for i, grads in enumerate(GRADS, 1):
        sum((params[key] * torch.tensor(grads[key])).sum() / every for key in params).backward()
        if i % every == 0:
            before(list(params.values()))
            optimizer.step()
            optimizer.zero_grad()
        history.append({key: x.detach().numpy().copy() for key, x in params.items()})
    return history


DECAY = {"weight_decay": 0.3, "bias": {"weight_decay": 0}}
PYTORCH = {
    "sgd": (optim.sgd(0.1), "SGD", {}),
    "momentum": (optim.sgd(0.1, 0.9), "SGD", {"momentum": 0.9}),
    "nesterov": (optim.sgd(0.1, 0.9, True), "SGD", {"momentum": 0.9, "nesterov": True}),
    "adam": (optim.adam(0.1), "Adam", {}),
    "adam-no-first-moment": (optim.adam(0.1, 0.0, 0.5, 0.01), "Adam", {"betas": (0.0, 0.5), "eps": 0.01}),
    "adam-l2": (optim.chain(optim.add_decayed_weights(0.3, "weight"), optim.adam(0.1)), "Adam", DECAY),
    "adamw": (optim.adamw(0.1), "AdamW", {"weight_decay": 1e-4}),
    "adamw-masked": (optim.adamw(0.1, weight_decay=0.3, mask="weight"), "AdamW", DECAY),
    "adagrad": (optim.adagrad(0.1, 0, 1e-10, eps_in_sqrt=False), "Adagrad", {}),
    "adadelta": (optim.adadelta(0.1, weight_decay=0.3, mask="weight"), "Adadelta", DECAY),
    "groups": (optim.partition({"bias": optim.adam(0.3), "*": optim.adam(0.1)}), "Adam", {"bias": {"lr": 0.3}}),
    "rmsprop": (optim.rmsprop(0.1, 0.99, eps_in_sqrt=False), "RMSprop", {}),
    "rmsprop-centered": (
        optim.rmsprop(0.1, 0.8, 0.01, eps_in_sqrt=False, centered=True, momentum=0.5),
        "RMSprop",
        {"alpha": 0.8, "eps": 0.01, "centered": True, "momentum": 0.5},
    ),
}


@cases(PYTORCH)
def test_an_optimiser_follows_pytorchs_in_float64(case, torch, float64_device):
    assert_same(trained(case[0], float64_device)[0], trained_by_torch(torch, *case[1:])[-1])


def test_clipping_by_value_follows_pytorch(torch, float64_device):
    expected = trained_by_torch(torch, "Adam", {}, lambda tensors: torch.nn.utils.clip_grad_value_(tensors, 0.7))
    assert_same(trained(optim.chain(optim.clip(0.7), optim.adam(0.1)), float64_device)[0], expected[-1])


def test_accumulating_is_training_on_the_mean_gradient(torch, float64_device):
    expected = trained_by_torch(torch, "AdamW", {"weight_decay": 0.3}, every=3)
    assert_same(trained(optim.accumulate(optim.adamw(0.1, weight_decay=0.3), 3), float64_device)[0], expected[-1])


@pytest.mark.parametrize("decay, start", [(None, 0), (None, 3), (0.7, 0)])
def test_averaged_weights_follow_pytorchs(decay, start, torch, float64_device):
    tools, history = torch.optim.swa_utils, trained_by_torch(torch, "SGD", {})
    models = [torch.nn.ParameterDict({key: torch.tensor(x) for key, x in params.items()}) for params in history]
    average = tools.AveragedModel(models[0], avg_fn=tools.get_ema_avg_fn(decay) if decay else tools.get_swa_avg_fn())
    for model in models[start:]:
        average.update_parameters(model)
    params, state = trained(optim.chain(optim.sgd(0.1), optim.average_params(decay, start=start)), float64_device)
    assert_same(params, history[-1])
    assert_same(optim.averaged_params(state, params), {key: x.detach() for key, x in average.module.items()})


# Each takes a parameter, its gradient and two moments, and returns the parameter and the moments.
def lion(p, g, mu, nu, norm):
    return p - 0.1 * (np.sign(0.9 * mu + 0.1 * g) + 1e-3 * p), 0.99 * mu + 0.01 * g, nu


def uncorrected_adamw(p, g, mu, nu, norm):
    mu, nu = 0.9 * mu + 0.1 * g, 0.999 * nu + 0.001 * g * g
    return p - 0.1 * (mu / (np.sqrt(nu) + 1e-8) + 0.01 * p), mu, nu


def rmsprop(p, g, mu, nu, norm):
    nu = 0.9 * nu + 0.1 * g * g
    return p - 0.1 * g / np.sqrt(nu + 0.01), mu, nu


PUBLISHED = {
    "lion": (optim.lion(0.1), lion),
    "adamw-uncorrected": (optim.adamw(0.1, weight_decay=0.01, bias_correction=False), uncorrected_adamw),
    "rmsprop": (optim.rmsprop(0.1, eps=0.01), rmsprop),
    "global-norm": (
        optim.chain(optim.clip_by_global_norm(4.2), optim.scale_by_learning_rate(0.1)),
        lambda p, g, mu, nu, norm: (p - 0.1 * (g if norm < 4.2 else g / norm * 4.2), mu, nu),
    ),
    "clamped": (
        optim.chain(optim.sgd(0.1), optim.clamp_params(-0.5, 0.3)),
        lambda p, g, mu, nu, norm: (np.clip(p - 0.1 * g, -0.5, 0.3), mu, nu),
    ),
}


@cases(PUBLISHED)
def test_an_optimiser_follows_its_published_rule(case, float64_device):
    (optimizer, rule), slots = case, {name: (x, 0, 0) for name, x in START.items()}
    for grads in GRADS:
        norm = np.sqrt(sum((g * g).sum() for g in grads.values()))
        slots = {name: rule(p, grads[name], mu, nu, norm) for name, (p, mu, nu) in slots.items()}
    assert_same(trained(optimizer, float64_device)[0], {name: slot[0] for name, slot in slots.items()})


def test_a_clamped_parameter_never_rounds_past_its_bound(device):
    clamp = optim.clamp_params(-1.98, 1.98)
    moved = ws.jit(lambda p, update: optim.apply_updates(p, clamp.update(update, (), p)[0]), device=device)
    params = normal(20_000) * np.float32(10) ** np.arange(-2, 2).repeat(5000).astype("float32")
    assert np.abs(moved(params, normal(20_000, seed=1) * 10)).max() == np.float32(1.98)


def test_clipping_a_zero_gradient_by_its_norm_gives_zero():
    assert not optim.clip_by_global_norm(1.0).update(ws.zeros(3), ())[0].any()
    assert optim.global_norm({"a": ws.asarray([3.0]), "b": [None, ws.asarray(4.0)]}) == 5


def test_adams_first_float32_step_has_the_length_of_the_rate(device):
    adam = optim.adam(0.5, b2=0.99999, eps=0)
    updates, _ = ws.jit(lambda g: adam.update(g, adam.init(g)), device=device)(np.float32([3, -1e-6]))
    assert_allclose(updates, [-0.5, 0.5], rtol=1e-6)


def optax_muon(optax, **options):
    """Optax's matrices are [in, out], so it is told that ours are the other way round."""
    axes = {"bias": None, "weight": optax.contrib.MuonDimensionNumbers(1, 0)}
    return optax.contrib.muon(0.1, muon_weight_dimension_numbers=axes, **options)


MUON = {"weight_decay": 0.1, "consistent_rms": 0.2, "nesterov": False, "adam_learning_rate": 0.01, "ns_steps": 3}
OPTAX = {
    "adam": lambda m: m.adam(0.1, eps_root=0.01, nesterov=True),
    "adamw": lambda m: m.adamw(0.1, eps_root=0.01),
    "adagrad": lambda m: m.adagrad(0.1),
    "adadelta": lambda m: m.adadelta(0.5, weight_decay=0.1),
    "partition": lambda m: m.partition({"a": m.adam(0.1), "b": m.sgd(0.2, 0.9)}, {"bias": "b", "weight": "a"}),
    "muon": lambda m: m.muon(0.1) if m is optim else optax_muon(m),
    "muon with options": lambda m: m.muon(0.1, **MUON) if m is optim else optax_muon(m, **MUON),
}


@pytest.mark.slow
@cases(OPTAX)
def test_an_optimiser_follows_optaxs_in_float64(case, optional_import):
    jax, optax = optional_import("jax"), optional_import("optax")
    with jax.enable_x64():
        theirs, params = case(optax), START
        state, update = theirs.init(params), jax.jit(theirs.update)
        for grads in GRADS:
            updates, state = update(grads, state, params)
            params = {name: x + np.asarray(updates[name]) for name, x in params.items()}
    assert_same(trained(case(optim), "interpreter")[0], params)


def test_muon_steps_along_a_nearly_orthogonal_matrix_and_leaves_the_rest_to_adam():
    grads = {"filters": normal(8, 2, 2), "table": normal(4, 3), "zeros": np.zeros((2, 2), np.float32)}
    optimizer = optim.muon(1.0, matrices=["filters", "zeros"])
    updates = optimizer.update(grads, optimizer.init(grads))[0]
    left, _, right = np.linalg.svd(grads["filters"].reshape(8, 4), full_matrices=False)
    turned = left.T @ -np.asarray(updates["filters"]).reshape(8, 4) @ right.T / 2**0.5
    assert_allclose(turned, np.eye(4) * 0.92, atol=0.25)
    assert_allclose(turned, np.diag(np.diag(turned)), atol=1e-4)
    assert np.ptp(np.abs(updates["table"])) < 1e-4 and not updates["zeros"].any()


def test_eps_root_makes_an_update_differentiable_at_a_gradient_of_zero():
    optimizer = optim.adam(1.0, eps=0, eps_root=0.25)
    assert float(ws.grad(lambda g: optimizer.update(g, optimizer.init(0.0))[0])(0.0)) == pytest.approx(-2)
