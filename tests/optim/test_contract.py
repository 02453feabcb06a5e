"""What holds for every optimiser."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import wholestep as ws
from tests.nn.reference import by_path, cases, normal
from wholestep import nn, optim

OPTIMISERS = {
    "sgd": lambda rate: optim.sgd(rate, 0.5, True),
    "adam": optim.adam,
    "lazy_adam": optim.lazy_adam,
    "adamw": lambda rate: optim.adamw(rate, weight_decay=0.1, mask="*.weight"),
    "rmsprop": lambda rate: optim.rmsprop(rate, centered=True, momentum=0.1),
    "lion": optim.lion,
    "adagrad": lambda rate: optim.adagrad(rate, 0.0),
    "adadelta": lambda rate: optim.adadelta(rate, eps=0.1),
    "muon": optim.muon,
    "partition": lambda rate: optim.partition({"*.weight": optim.adam(rate), "*": optim.sgd(rate, 0.5)}),
    "accumulate": lambda rate: optim.accumulate(optim.adam(rate), 2),
    "chain": lambda rate: optim.chain(
        *(optim.clip(1), optim.clip_by_global_norm(1), optim.add_decayed_weights(0.01)),
        *(optim.scale_by_learning_rate(rate), optim.clamp_params(-2, 2), optim.average_params(0.9)),
    ),
}
X = normal(16, 3)


def model():
    ws.random.seed(0)
    return nn.freeze(nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)), "0.weight")


def loss(model):
    return nn.mse_loss(nn.apply(model, X, train=False)[0], X[:, :2])


def descend(state):
    return state.apply_gradients(ws.grad(loss)(state.model))


@cases(OPTIMISERS)
def test_one_trace_serves_every_step_and_rate_and_moves_only_what_is_trainable(case, device):
    traces = []

    @ws.jit(donate=0, device=device)
    def step(state):
        traces.append(None)
        return descend(state)

    start, schedule = model(), optim.linear_schedule(0.05, 0.01, 10)
    state = ws.TrainState.create(start, case(schedule))
    for _ in range(20):
        state = step(state)
    assert loss(state.model) < 0.8 * loss(start)
    assert_allclose(optim.learning_rate(state.optimizer, state.opt_state), 0.01)
    reached = {path: x.copy() for path, x in by_path(state.model).items()}
    moved = {path for path, x in by_path(start).items() if (x != reached[path]).any()}
    assert moved == {"0.bias", "1.weight", "1.bias", "2.weight", "2.bias"}

    state = step(step(state.replace(opt_state=optim.with_learning_rate(state.opt_state, 0.0))))
    np.testing.assert_equal(by_path(state.model), reached)
    assert_allclose(optim.learning_rate(state.optimizer, optim.with_learning_rate(state.opt_state, None)), 0.01)
    step(ws.TrainState.create(start, case(optim.linear_schedule(0.05, 0.01, 10))))
    assert len(traces) == 1


@cases(OPTIMISERS)
def test_the_state_keeps_its_types_and_goes_through_a_file(case, tmp_path):
    before = ws.TrainState.create(model(), pickle.loads(pickle.dumps(case(0.1))), dtype=ws.float64)
    after = descend(before)
    ws.save(tmp_path / "state.safetensors", after.opt_state)
    loaded = after.replace(opt_state=ws.load(tmp_path / "state.safetensors", like=before.opt_state))
    np.testing.assert_equal(by_path(descend(loaded)), by_path(descend(after)))


@cases(OPTIMISERS)
def test_freezing_more_needs_no_new_state(case):
    state = descend(ws.TrainState.create(model(), case(0.1)))
    after = descend(descend(state.replace(model=nn.freeze(state.model, "2"))))
    assert (after.model[2].weight == state.model[2].weight).all() and (after.model[0].bias != state.model[0].bias).all()


@cases(OPTIMISERS)
def test_half_precision_parameters_move_as_single_precision_ones_do(case):
    def after_two_steps(dtype):
        state = ws.TrainState.create({"a": {"weight": ws.ones(3)}}, case(ws.asarray(0.125)), dtype=dtype)
        grads = {"a": {"weight": ws.asarray([0, 1e-4, 300], dtype=dtype)}}  # squares too small and too large for it
        return state.apply_gradients(grads).apply_gradients(grads).model["a"]["weight"]

    assert after_two_steps(ws.float16).dtype == ws.float16
    assert_allclose(after_two_steps(ws.float16), after_two_steps(ws.float32), rtol=2e-3)


def test_a_rate_may_be_an_argument_of_the_step_and_be_differentiated(device):
    def after_one_step(rate):
        sgd = optim.sgd(rate)
        return optim.apply_updates(1.0, sgd.update(2.0, sgd.init(1.0))[0])

    run = ws.jit(ws.value_and_grad(after_one_step), device=device)
    assert [run(0.25), run(0.5)] == [(0.5, -2), (0, -2)]


@pytest.mark.parametrize(
    "mask",
    ["*.weight", ["a.weight"], {"a": {"weight": True, "bias": False}}, lambda p: ws.tree.map(lambda x: x.ndim > 1, p)],
)
def test_a_mask_is_paths_a_tree_or_a_function(mask):
    params = {"a": {"weight": ws.ones((1, 1)), "bias": ws.ones(1)}}
    updates, _ = optim.add_decayed_weights(0.5, mask).update(params, (), params)
    clamped, _ = optim.clamp_params(0, 1.25, mask=mask).update(params, (), params)
    assert [x.item() for x in ws.tree.leaves((updates, clamped))] == [1, 1.5, 1, 0.25]


def test_a_users_transformation_chains_with_the_others():
    double = optim.GradientTransformation(lambda params: (), lambda grads, state, params: (grads * 2, state))
    optimizer = optim.chain(double, optim.sgd(0.25))
    assert optimizer.update(ws.ones(()), optimizer.init(ws.ones(())))[0] == -0.5
    assert isinstance(double, optim.Optimizer) and optim.learning_rate(double, ()) is None


def unfrozen_with_an_old_state():
    state = ws.TrainState.create(model(), optim.adam(0.1))
    descend(state.replace(model=nn.unfreeze(state.model)))


ONE = {"weight": ws.ones(2)}
MISTAKES = [
    (lambda: optim.sgd(-0.1), ws.ArgumentError, "not negative, got -0.1"),
    (lambda: optim.adam(float("nan")), ws.ArgumentError, "finite"),
    (lambda: optim.adam(ONE, 0.1), ws.ArgumentError, "rate first"),
    (lambda: optim.adam(model(), 0.1), ws.ArgumentError, "rate first"),
    (lambda: optim.adam(0.1, b2=1), ws.ArgumentError, "b2 to be less than 1"),
    (lambda: optim.sgd(0.1, nesterov=True), ws.ArgumentError, "needs a momentum"),
    (lambda: optim.chain(optim.sgd), ws.ArgumentError, "takes an optimiser"),
    (lambda: optim.accumulate(optim.sgd(0.1), 0), ws.ArgumentError, "at least 1"),
    (lambda: optim.clamp_params(1, -1), ws.ArgumentError, "high"),
    (lambda: optim.adamw(0.1).update(ONE, optim.adamw(0.1).init(ONE)), ws.ArgumentError, "needs the parameters"),
    (lambda: optim.adam(0.1).update(ONE, ONE), ws.ArgumentError, "state that its init did not make"),
    (lambda: optim.chain(optim.clip(1)).update(ONE, ((), ())), ws.ArgumentError, "state that its init did not make"),
    (lambda: optim.add_decayed_weights(1, "wieght").update(ONE, (), ONE), ws.NotFoundError, "nearest are weight"),
    (lambda: optim.apply_updates(ONE, {"weight": ws.ones(1)}), ws.ShapeError, r"shape \(1,\) for 'weight'"),
    (lambda: optim.adam(0.1).init({"a.weight": 1.0, "a": ONE}), ws.ArgumentError, "two have the path 'a.weight'"),
    (lambda: ws.jit(lambda x: optim.clip(x))(-1.0), ws.ArgumentError, "clip needs max_delta to be a number from 0"),
    (lambda: optim.with_learning_rate((), 0.1), ws.ArgumentError, "no learning rate"),
    (lambda: optim.averaged_params((), ONE), ws.ArgumentError, "no averages"),
    (unfrozen_with_an_old_state, ws.ShapeError, r"'0.weight'.* make the optimiser's state again"),
    (lambda: optim.join_schedules([optim.constant_schedule(1)], [3]), ws.ArgumentError, "one boundary between"),
    (lambda: optim.warmup_cosine_decay_schedule(0, 1, 10, 10), ws.ArgumentError, "includes the warm-up"),
]


@pytest.mark.parametrize("mistake, kind, message", MISTAKES, ids=[row[2] for row in MISTAKES])
def test_a_mistake_is_explained(mistake, kind, message):
    with pytest.raises(kind, match=message):
        mistake()
