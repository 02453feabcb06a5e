"""Weights of half precision, and gradients too large or too small to square."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import wholestep as ws
from tests.nn.reference import by_path, cases, normal
from tests.nn.test_precision import HALVES
from tests.optim.test_contract import OPTIMISERS
from wholestep import nn, optim


def scaling(factor):
    """A user's link, with a state like the parameters."""

    def update(grads, state, params=None):
        return ws.tree.map(lambda grad: factor * grad, grads), ws.tree.map(lambda x: x + 1, state)

    return optim.GradientTransformation(lambda params: ws.tree.map(ws.zeros_like, params), update)


EVERY = OPTIMISERS | {
    "plain sgd": optim.sgd,
    "a link after the rule": lambda rate: optim.chain(optim.adam(1.0), scaling(rate)),
    "accumulated chain": lambda rate: optim.accumulate(optim.chain(optim.clip(1), optim.lion(rate)), 2),
}


def through_a_state(optimizer, params, grads, device):
    state = ws.TrainState.create(params, optimizer)
    run = ws.jit(lambda state: ws.scan(lambda s, g: (s.apply_gradients(g), None), state, grads)[0], device=device)
    return run(state).model


def by_hand(optimizer, params, grads, device, *, with_params=True):
    @ws.jit(device=device)
    def step(params, state, grads):
        updates, state = optimizer.update(grads, state, *([params] if with_params else []))
        return optim.apply_updates(params, updates), state

    state = optimizer.init(params)
    for grad in grads["a"]["weight"]:
        params, state = step(params, state, tree(grad))
    return params


def tree(weight):
    return {"a": {"weight": weight}}


def without_params(*arguments):
    return by_hand(*arguments, with_params=False)


@HALVES
@pytest.mark.parametrize("train", [through_a_state, by_hand, without_params])
def test_small_steps_add_up(train, half, device):
    params = train(optim.adam(1e-3), tree(ws.ones(1, dtype=half)), tree(ws.ones((200, 1), dtype=half)), device)
    assert params["a"]["weight"].dtype == half and params["a"]["weight"] == ws.asarray(0.8, dtype=half)


def assert_follows_float32(train, optimizer, half):
    weights, grads = (ws.asarray(x, dtype=half) for x in (normal(8) / 2, normal(30, 8) + 1))
    ours = train(optimizer, tree(weights), tree(grads), "interpreter")["a"]["weight"]
    exact = train(optimizer, tree(weights.astype(ws.float32)), tree(grads.astype(ws.float32)), "interpreter")
    assert ours.dtype == half and (ours != weights).any()
    assert_allclose(ours.astype(ws.float32), exact["a"]["weight"], rtol=0.505 * float(ws.finfo(half).eps))


@HALVES
@pytest.mark.parametrize("train", [through_a_state, by_hand])
@cases(EVERY)
def test_a_weight_is_the_one_that_float32_would_reach_rounded_once(case, train, half):
    assert_follows_float32(train, case(3e-4), half)


@HALVES
@cases({"alone": scaling(-3e-4), "chained": optim.chain(optim.clip(1), scaling(-3e-4))})
def test_so_it_is_under_a_users_own_optimiser_in_a_train_state(case, half):
    assert_follows_float32(through_a_state, case, half)
    state = ws.TrainState.create(tree(ws.ones(1)), case, dtype=half)
    assert ws.TrainState(state.model, case, opt_state=state.opt_state).apply_gradients(state.model).step == 1


LINKS = {"clip": optim.clip(0.3), "norm": optim.clip_by_global_norm(0.3), "decay": optim.add_decayed_weights(0.3)}


@HALVES
@cases(LINKS | {"chain": optim.chain(*LINKS.values())})
def test_a_link_rounds_its_gradients_once(case, half):
    grads, params = (ws.asarray(normal(50, seed=seed), dtype=half) for seed in (0, 1))
    ours, _ = case.update(grads, case.init(params), params)
    exact, _ = case.update(grads.astype(ws.float32), case.init(params), params.astype(ws.float32))
    assert ours.dtype == half and (ours == exact.astype(half)).all()


def test_a_weight_that_is_changed_from_outside_stays_changed():
    state = ws.TrainState.create({"w": ws.asarray([1, 1, -np.inf])}, optim.sgd(1e-3), dtype=ws.bfloat16)
    state = state.apply_gradients({"w": ws.ones(3, dtype=ws.bfloat16)})
    state = state.replace(model={"w": state.model["w"].at[0].set(0)})
    assert state.apply_gradients({"w": ws.zeros(3, dtype=ws.bfloat16)}).model["w"].tolist() == [0, 1, -np.inf]


def test_a_state_made_before_the_cast_is_refused():
    state = ws.TrainState.create({"w": ws.ones(1)}, optim.adam(1e-3))
    with pytest.raises(ws.ShapeError, match=r"casting .* make the optimiser's state again"):
        state.replace(model=nn.cast(state.model, ws.bfloat16)).apply_gradients(state.model)


@cases(EVERY)
def test_float32_weights_have_no_master_copies(case):
    assert not any("master" in path for path in by_path(case(0.1).init(tree(ws.ones(1)))))


# Each folder holds one step of `old_state`, from a gradient of 1 everywhere, as release 0.1 saved it.
OLD = {
    "adam": optim.adam(1e-3),
    "chain": optim.accumulate(optim.chain(optim.adam(1e-3), scaling(1.0)), 1),
    "own": scaling(-1e-3),
}


def old_state(optimizer):
    return ws.TrainState.create(nn.BatchNorm1d(2), optimizer, dtype=ws.bfloat16)


@pytest.mark.parametrize("name", OLD)
def test_a_version_1_checkpoint_of_half_precision_resumes(name, tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "fixtures" / "half-checkpoints-v1" / name, tmp_path / name)
    state = ws.Checkpoints(folder).load(like=old_state(OLD[name]))
    assert state.step == 1 and state.model.running_mean.dtype == ws.float32
    assert state.model.running_mean.tolist() == [1000, 1000] and state.model.bias[0] == ws.asarray(
        -1e-3, dtype=ws.bfloat16
    )
    grads = ws.grad(lambda model: (model.weight + model.bias).sum())(state.model)
    state, _ = ws.jit(lambda state: ws.scan(lambda s, _: (s.apply_gradients(grads), None), state, length=200))(state)
    assert (state.model.weight == ws.asarray(0.8, dtype=ws.bfloat16)).all()


@pytest.mark.parametrize("scale", [1e19, 8e37, 1e-25, 1e-37])
def test_the_global_norm_and_its_slope_neither_overflow_nor_underflow(scale, device):
    norm, slopes = ws.jit(ws.value_and_grad(optim.global_norm), device=device)(
        list(np.float32([[2.4], [3.2]]) * np.float32(scale))
    )
    assert_allclose([float(norm) / scale, *np.ravel(slopes)], [4, 0.6, 0.8], rtol=1e-6)


@pytest.mark.parametrize("scale, limit", [(1e19, 1), (8e37, 1), (8e37, 1e-6), (1e-25, 1e-30), (1, 1)])
def test_clipping_keeps_the_direction_of_any_gradient(scale, limit, device):
    grads = list(np.float32([[3], [4]]) * np.float32(scale))
    clipped, _ = ws.jit(optim.clip_by_global_norm(limit).update, device=device)(grads, ())
    assert_allclose(np.ravel(clipped), [0.6 * limit, 0.8 * limit], rtol=1e-6)


def test_the_global_norm_works_in_float64_and_at_zero():
    assert_allclose([optim.global_norm(np.float64([3, 4]) * x) / x for x in (1e200, 1e-200)], 5, rtol=1e-14)
    assert_array_equal(ws.grad(optim.global_norm)(ws.zeros(2)), [0, 0])


def test_clipping_reads_the_gradients_for_their_norm_once():
    plan = str(ws.explain(ws.jit(optim.clip_by_global_norm(1).update, device="cpu"), normal(1000), ()))
    assert sum(line.startswith("reduce") for line in plan.splitlines()) == 1
