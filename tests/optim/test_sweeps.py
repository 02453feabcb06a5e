"""Changing only a number compiles nothing, and those numbers may be traced."""

import pickle

import numpy as np
import pytest

import wholestep as ws
from wholestep import data, nn, optim
from wholestep._backends.cpu.backend import CpuBackend

# Each takes a number between 0 and 1, and a whole number.
OPTIMIZERS = {
    "sgd": lambda a, n: optim.sgd(a / 10, a, nesterov=True),
    "adamw": lambda a, n: optim.adamw(a / 10, a, 1 - a / 10, a / 100, weight_decay=a, mask="w"),
    "rmsprop": lambda a, n: optim.rmsprop(a / 10, a, a / 100, centered=True, momentum=a),
    "lion": lambda a, n: optim.lion(a / 10, a, a / 2, weight_decay=a),
    "lazy_adam": lambda a, n: optim.lazy_adam(a / 10, a, 1 - a / 10, a / 100),
    "lbfgs": lambda a, n: optim.lbfgs(a / 10, 2, linesearch=False),
    "muon": lambda a, n: optim.muon(a / 10, beta=a, ns_steps=1, weight_decay=a, consistent_rms=a, adam_b1=a),
    "groups": lambda a, n: optim.partition(
        {
            "w": optim.chain(optim.adadelta(a, a, a / 10, weight_decay=a), optim.adagrad(a / 10, a, a / 100)),
            "b": optim.adam(optim.by_epoch(optim.step_decay(a, 1), n), eps_root=a),
        }
    ),
    "links": lambda a, n: optim.accumulate(
        optim.chain(
            optim.clip(a),
            optim.clip_by_global_norm(a),
            optim.add_decayed_weights(a),
            optim.scale_by_learning_rate(a),
            optim.clamp_params(-a, a),
            optim.average_params(a, start=n),
        ),
        2,
    ),
    "constant": lambda a, n: optim.sgd(optim.constant_schedule(a)),
    "linear": lambda a, n: optim.sgd(optim.linear_schedule(a, a / 3, n, n - 1)),
    "piecewise": lambda a, n: optim.sgd(optim.piecewise_constant_schedule(a, {2: a})),
    "step": lambda a, n: optim.sgd(optim.step_decay(a, n, a)),
    "exponential": lambda a, n: optim.sgd(optim.exponential_decay(a, n, 2 * a, n - 1, end_value=a * a * 2)),
    "cosine": lambda a, n: optim.sgd(optim.cosine_decay_schedule(a, n, a)),
    "onecycle": lambda a, n: optim.sgd(optim.cosine_onecycle_schedule(n + 4, a, a, 1 / a, 2 / a)),
    "warmup": lambda a, n: optim.sgd(optim.warmup_constant_schedule(a / 4, a, n)),
    "warmup_cosine": lambda a, n: optim.sgd(optim.warmup_cosine_decay_schedule(0.0, a, n, n + 3, a / 10)),
}
TRIALS = [(0.125, 1), (0.5, 2), (0.75, 3)]
WEIGHTS = {"w": np.array([[0.5, -1.0, 0.1]], np.float32), "b": np.array(0.3, np.float32)}


def descend(state):
    return state.apply_gradients(ws.tree.map(lambda w: ws.sin(w) + 0.25, state.model))


def after_six_steps(state, step=descend):
    for _ in range(6):
        state = step(state)
    return state


def assert_close(a, b):
    for x, y in zip(ws.tree.leaves(a), ws.tree.leaves(b), strict=True):
        assert x.dtype == y.dtype
        np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-6)


@pytest.fixture
def builds(monkeypatch, tmp_path):
    """The graphs that are compiled for the CPU, starting from an empty cache."""
    graphs, build = [], CpuBackend._build
    monkeypatch.setenv("WHOLESTEP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(
        CpuBackend, "_build", lambda self, graph, *rest, **kw: graphs.append(graph) or build(self, graph, *rest, **kw)
    )
    return graphs


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_trials_share_one_program_and_each_has_its_own_numbers(name, builds):
    step = ws.jit(descend, donate=0)
    for trial in TRIALS:
        compiled, plain = (ws.TrainState.create(WEIGHTS, OPTIMIZERS[name](*trial)) for _ in range(2))
        compiled, plain = after_six_steps(compiled, step), after_six_steps(plain)
        assert compiled.optimizer == plain.optimizer
        assert_close(compiled, plain)
    assert len(builds) == 1


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_vmap_sweeps_the_numbers(name):
    def start(a, n):
        return ws.TrainState.create(WEIGHTS, OPTIMIZERS[name](a, n))

    states = ws.vmap(start)(*map(np.array, zip(*TRIALS, strict=True)))  # as float64 and int64
    states = after_six_steps(states, ws.jit(ws.vmap(descend), device="interpreter", donate=0))
    run = ws.jit(lambda a, n: ws.fori_loop(0, 6, lambda _, state: descend(state), start(a, n)), device="interpreter")
    for number, trial in enumerate(TRIALS):
        expected = after_six_steps(start(*trial))
        for state in (ws.tree.map(lambda x, number=number: x[number], states), run(*trial)):
            assert_close((state.model, state.opt_state), (expected.model, expected.opt_state))


def test_float64_weights_get_the_numbers_unrounded():
    start = ws.TrainState.create(WEIGHTS, optim.adamw(0.1, 0.3, 0.7, weight_decay=0.1), dtype=ws.float64)
    np.testing.assert_allclose(ws.jit(descend)(start).model["w"], descend(start).model["w"], rtol=1e-14)


def test_a_gradient_reaches_a_traced_number():
    def final(momentum):
        return after_six_steps(ws.TrainState.create(WEIGHTS, optim.sgd(0.1, momentum), dtype=ws.float64)).model["b"]

    slope = (final(0.5001) - final(0.4999)) / 0.0002
    assert float(ws.grad(final)(np.float64(0.5))) == pytest.approx(float(slope), rel=1e-5)


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda a: optim.adam(0.1, b1=a), "b1 to be less than 1"),
        (lambda a: optim.sgd(0.1, a + 0.25), "momentum to be a number from 0 to 1"),
        (lambda a: optim.sgd(optim.warmup_cosine_decay_schedule(0, 1, (a * 8).astype(int), 6)), "decay_steps"),
    ],
)
def test_a_traced_number_out_of_range_is_an_error(make, text):
    sweep = ws.jit(ws.vmap(lambda a: descend(ws.TrainState.create(WEIGHTS, make(a))).model), device="interpreter")
    sweep(np.array([0.25, 0.5]))
    with pytest.raises(ws.BoundsError, match=text):
        sweep(np.array([0.25, 1.0]))


X, Y = np.random.default_rng(0).normal(size=(2, 8, 4)).astype(np.float32)


def network(p):
    return nn.Sequential(nn.Linear(4, 4, key=ws.random.key(0)), nn.BatchNorm1d(4, momentum=p), nn.Dropout(p))


def loss_fn(model, x, y):
    return nn.mse_loss(model(x), y)


def trial_state(p):
    return ws.TrainState.create(network(p), optim.sgd(p / 10, momentum=p))


def test_twenty_trials_compile_once_and_do_not_warn(builds, monkeypatch, recwarn):
    monkeypatch.setattr("wholestep._backends.cache.fetch", lambda key, build, **options: build())
    step = ws.Trainer(loss_fn).step
    losses = {float(step(step(trial_state(n / 25), X, Y)[0], X, Y)[1]) for n in range(1, 21)}
    assert len(losses) == 20 and len(builds) == 1 and not recwarn


@pytest.mark.slow
def test_the_layers_for_sequences_and_channels_compile_once_too(builds):
    def outputs(layers, x):
        encoder, recurrent, norm, dropout = layers
        return dropout(norm(recurrent(encoder(x))[0]))

    run = ws.jit(lambda layers, x: nn.apply(layers, x, train=True, key=ws.random.key(0), method=outputs))
    for p in (0.25, 0.5):
        norm = nn.InstanceNorm1d(2, momentum=p, track_running_stats=True)
        run(
            [nn.TransformerEncoderLayer(2, 1, 2, p), nn.RNN(2, 2, 2, dropout=p), norm, nn.Dropout1d(p)],
            X.reshape(8, 2, 2),
        )
    assert len(builds) == 1


def test_a_new_optimiser_for_every_step_does_warn(monkeypatch):
    monkeypatch.setattr("wholestep._transforms.jit.TRIALS_BEFORE_WARNING", 10)
    step = ws.jit(descend, device="interpreter")
    with pytest.warns(UserWarning, match="traced descend 11 times"):
        for n in range(1, 12):
            step(ws.TrainState.create(WEIGHTS, optim.sgd(1 / n)))


def test_trainers_share_their_programs(builds):
    losses, counts = set(), set()
    for p in (0.1, 0.2, 0.5):
        _, history = ws.Trainer(loss_fn, progress=False).fit(trial_state(p), data.batches((X, Y), 4), epochs=1)
        losses.add(history[0]["train/loss"])
        counts.add(len(builds))
    assert len(losses) == 3 and counts == {1}


@pytest.mark.parametrize("make", [trial_state, ws.jit(trial_state, device="interpreter")])
def test_a_folder_still_refuses_other_numbers(make, tmp_path):
    def fit(p, epochs, folder=tmp_path):
        trainer = ws.Trainer(loss_fn, progress=False, checkpoints=folder, device="interpreter")
        return trainer.fit(start[p], data.batches((X, Y), 4), epochs=epochs)[0]

    start = {p: make(p) for p in (0.25, 0.5)}
    fit(0.25, 1)
    with pytest.raises(ws.Error, match=r"(?s)learning_rate.*model\.2\.p"):
        fit(0.5, 2)
    np.testing.assert_array_equal(fit(0.25, 2).model[0].weight, fit(0.25, 2, None).model[0].weight)


@pytest.mark.parametrize(
    "call",
    [
        lambda p, key: nn.dropout(X, p, key=key),
        lambda p, key: nn.apply(network(p), X, train=True, key=key)[0],
        lambda p, key: nn.apply(nn.GRU(4, 3, 2, dropout=p, key=key), X, train=True, key=key)[0][0],
        lambda p, key: nn.apply(nn.MultiheadAttention(4, 2, p, key=key), X, X, X, train=True, key=key)[0][0],
        lambda p, key: nn.scaled_dot_product_attention(X, X, X, dropout_p=p, dropout_key=key),
    ],
)
def test_a_traced_dropout_drops_what_a_plain_one_does(call):
    key, chances = ws.random.key(1), [0.0, 0.25, 1.0]
    assert_close(ws.vmap(lambda p: call(p, key))(ws.asarray(chances)), ws.stack([call(p, key) for p in chances]))


def test_only_a_traced_number_is_a_leaf_and_it_is_not_trained():
    assert nn.Dropout(0.25).p == nn.Dropout(ws.asarray(0.25)).p == 0.25 and not ws.tree.leaves(nn.Dropout(0.25))
    step = ws.Trainer(loss_fn).step

    def trained(p):
        state = ws.TrainState.create(nn.replace(network(0.1), "2.p", p), optim.adamw(0.1, p, weight_decay=0.5))
        return step(state, X, Y)[0]

    states = pickle.loads(pickle.dumps(ws.vmap(trained)(ws.asarray([0.25, 0.5]))))
    assert states.model[2].p.tolist() == states.optimizer.b1.tolist() == [0.25, 0.5]


def test_a_rate_that_is_an_input_needs_no_kernel_of_its_own():
    def kernels(rate):
        backend, *program = ws.jit(descend, donate=0)._lower(ws.TrainState.create(WEIGHTS, optim.sgd(rate)))
        return len(backend.profile(*program, 1))

    assert kernels(0.1) == kernels(lambda step: 0.1)  # a number inside a function is a literal
