"""A folder belongs to one experiment."""

import numpy as np
import pytest

import wholestep as ws
from tests.train.losses import entropy, step_of
from tests.train.problems import At, Net, Recorder, bits, echo_loss, number_state, numbers, points, quiet
from wholestep import data, nn, optim
from wholestep.train import Callback, _code

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def fit(folder, *, optimizer=None, seed=0, dropout=0.25, source=None, trainer=None, metadata=None, **options):
    state = ws.TrainState.create(Net(dropout), optimizer or optim.adam(0.1), seed=seed)
    trainer = quiet(checkpoints=folder, metadata=metadata or {"name": "first"}, **(trainer or {}))
    return trainer.fit(state, source or data.batches(points(8), 4), **{"epochs": 1, **options})[0]


def own_sgd(rate):
    return optim.GradientTransformation(lambda _: (), lambda g, s, _: (ws.tree.map(lambda x: -rate * x, g), s))


def cosine(peak, steps):
    return optim.adam(optim.warmup_cosine_decay_schedule(0, peak, steps // 10, steps))


def from_a_table(rate):
    return optim.sgd(lambda step: ws.full(8, rate)[step])


def clipped(norm):
    return optim.chain(optim.clip_by_global_norm(norm), optim.adam(0.1))


X, Y = points(8)
CHANGES = {
    "optimizer.learning_rate was 0.1, and is now 0.3": ({}, {"optimizer": optim.adam(0.3)}),
    "optimizer.b1 was 0.9, and is now 0.8": ({}, {"optimizer": optim.adam(0.1, 0.8)}),
    "optimizer was adam, and is now adamw": ({}, {"optimizer": optim.adamw(0.1)}),
    "optimizer.0.max_norm was 1": ({"optimizer": clipped(1)}, {"optimizer": clipped(2)}),
    "optimizer.rate was 0.1": ({"optimizer": own_sgd(0.1)}, {"optimizer": own_sgd(0.2)}),
    "was 0.1, and is now a schedule": ({}, {"optimizer": cosine(0.1, 100)}),
    "optimizer.learning_rate (was|peaked)": ({"optimizer": cosine(0.1, 100)}, {"optimizer": cosine(0.2, 100)}),
    "optimizer.learning_rate (was|peaked at) 0.5": (
        {"optimizer": from_a_table(0.5)},
        {"optimizer": from_a_table(0.25)},
    ),
    r"learning_rate\(0, 1\) was 0.1, and is now 0.2": (
        {"learning_rate": lambda batch, epoch: 0.1 / epoch},
        {"learning_rate": lambda batch, epoch: 0.2 / epoch},
    ),
    "learning_rate was the optimiser's": ({}, {"learning_rate": lambda batch, epoch: 0.1}),
    "seed has changed": ({}, {"seed": 1}),
    "model.dropout.p was 0.25, and is now 0.5": ({}, {"dropout": 0.5}),
    "data's contents have changed": ({}, {"source": data.batches((X, Y[::-1]), 4)}),
    "contents have changed": ({"source": [(X, Y)]}, {"source": [(X + 1, Y)]}),
    "shuffle was False, now True": ({}, {"source": data.batches((X, Y), 4, shuffle=True)}),
    "metadata.name was first, and is now second": ({}, {"metadata": {"name": "second"}}),
    "metadata.fold was not given": ({}, {"metadata": {"name": "first", "fold": 2}}),
}


@pytest.mark.parametrize("message", CHANGES)
def test_another_experiment_is_refused_whatever_its_length_unless_that_is_allowed(tmp_path, message):
    before, now = CHANGES[message]
    fit(tmp_path, **before)
    steps = ws.Checkpoints(tmp_path).steps()
    for epochs in (1, 2):
        with pytest.raises(ws.ArgumentError, match=message):
            fit(tmp_path, **now, epochs=epochs)
    assert ws.Checkpoints(tmp_path).steps() == steps
    assert int(fit(tmp_path, **now, epochs=2, trainer={"allow_changes": True}).step) == 2 * steps[0]
    assert int(fit(tmp_path, **now, epochs=3).step) == 3 * steps[0]


def test_every_change_is_listed_and_each_is_allowed_by_its_name(tmp_path):
    fit(tmp_path, epochs=2)
    other = {"optimizer": optim.adam(0.3), "source": data.batches(points(8, seed=1), 2), "metadata": {"name": "b"}}
    with pytest.raises(ws.ArgumentError) as caught:
        fit(tmp_path, **other)
    assert str(caught.value).splitlines()[1:-1] == [
        "  optimizer.learning_rate was 0.1, and is now 0.3",
        "  the data's contents have changed",
        "  metadata.name was first, and is now b",
        "  the data's batch_size was 4, now 2",
        "  epochs is 1, but training has already reached 2",
    ]
    assert "allow_changes=['learning_rate', 'data', 'metadata', 'epochs']" in str(caught.value)
    with pytest.raises(ws.ArgumentError, match=r":\n  metadata.name was first, and is now b\nUse"):
        fit(tmp_path, **other, epochs=3, trainer={"allow_changes": ["learning_rate", "data"]})


def test_allowed_changes_take_effect_and_new_data_is_trained_on_whole(tmp_path):
    quiet(echo_loss, checkpoints=tmp_path).fit(number_state(), data.batches(np.float32([1, 2, 3]), 1), max_steps=2)
    trainer = quiet(echo_loss, checkpoints=tmp_path, callbacks=[recorder := Recorder()], allow_changes=True)
    slower = number_state().replace(optimizer=optim.sgd(0.5))
    state, _ = trainer.fit(slower, data.batches(np.float32([7, 8, 9]), 1), epochs=1)
    assert (recorder.losses, float(state.model["w"])) == ([7, 8, 9], -2 - 3 * 0.5)


@pytest.mark.parametrize(
    "settings",
    [
        lambda epochs: {"optimizer": cosine(0.1, 20 * epochs), "metadata": {"epochs": epochs, "nan": float("nan")}},
        lambda epochs: {"optimizer": optim.adam(lambda step: 0.1 * (1 - step / (2 * epochs)) ** 2)},
        lambda epochs: {"learning_rate": lambda batch, epoch: 0.1 * (1 - (epoch - 1) / epochs)},
        lambda epochs: {"learning_rate": lambda batch, epoch: 0.1 * (1 - epoch / epochs)},
        lambda epochs: {"learning_rate": lambda batch, epoch: 0.1 * min(1, (2 * epoch + batch - 1) / epochs)},
    ],
    ids=["a warm-up and a cosine", "a polynomial", "a function", "one that falls at once", "a function with a warm-up"],
)
def test_a_longer_fit_needs_no_option_even_if_its_schedule_follows_its_length(tmp_path, settings):
    for epochs in (2, 3, 3, 7):
        assert int(fit(tmp_path, epochs=epochs, **settings(epochs)).step) == 2 * epochs


def test_a_schedule_that_is_stretched_alone_is_another_experiment(tmp_path):
    fit(tmp_path, optimizer=cosine(0.1, 100))
    with pytest.raises(ws.ArgumentError, match=r"was 0.01 at step 1, and is now 0.005"):
        fit(tmp_path, optimizer=cosine(0.1, 200))


def test_a_rate_that_a_callback_holds_resumes(tmp_path):
    class Halving(Callback):
        rate = 1.0

        def on_epoch_end(self, loop):
            self.rate /= 2

        def state_dict(self):
            return {"rate": self.rate}

        def load_state_dict(self, state):
            self.rate = state["rate"]

    for stop in (2, 4, 99):
        callbacks = [halving := Halving(), At(stop, lambda loop: loop.stop())]
        state, _ = quiet(echo_loss, checkpoints=tmp_path, callbacks=callbacks).fit(
            number_state(), numbers(0), epochs=5, learning_rate=lambda batch, epoch, own=halving: own.rate
        )
    assert float(state.model["w"]) == -1.9375


def test_a_script_of_two_stages_runs_and_runs_again(tmp_path):
    def script(stop):
        trainer = quiet(echo_loss, checkpoints=tmp_path, callbacks=[At(stop, lambda loop: loop.stop())])
        state, _ = trainer.fit(number_state(), data.batches(np.float32([1, 2]), 1), epochs=1)
        return trainer.fit(state.replace(optimizer=optim.sgd(0.5)), numbers(3, 4, 5), epochs=3)[0]

    assert int(script(4).step) == 4
    assert bits(script(99)) == bits(script(99))
    assert float(script(99).model["w"]) == -2 - 6 * 0.5


class Fixed:
    def __init__(self, *values):
        self.values = values

    def __iter__(self):
        return iter(numbers(*self.values))


@pytest.mark.parametrize("form", [lambda source: source, iter], ids=["an iterable", "an iterator"])
def test_a_finished_fit_looks_at_the_first_batch_of_a_source_that_cannot_be_described(tmp_path, form):
    trainer = quiet(echo_loss, checkpoints=tmp_path)
    for _ in range(2):
        trainer.fit(number_state(), form(Fixed(1, 2)), epochs=1)
    with pytest.raises(ws.ArgumentError, match="first batch has changed"):
        trainer.fit(number_state(), form(Fixed(3, 4)), epochs=1)


def test_a_finished_fit_does_not_take_a_sources_own_randomness_for_other_data(tmp_path):
    class Noise:
        def __iter__(self):
            yield generator.random(4, np.float32)

    generator = np.random.default_rng(0)
    for _ in range(2):
        assert int(quiet(echo_loss, checkpoints=tmp_path).fit(number_state(), Noise(), epochs=1)[0].step) == 1


def test_a_pytorch_loader_is_known_by_its_tensors_and_its_batch_size(tmp_path, torch):
    def loader(seed, size):
        rows = torch.utils.data.TensorDataset(*map(torch.from_numpy, points(8, seed)))
        return torch.utils.data.DataLoader(rows, size, shuffle=True)

    fit(tmp_path, source=loader(0, 4))
    fit(tmp_path, source=loader(0, 4), epochs=2)
    with pytest.raises(ws.ArgumentError, match="batch_size was 4, and is now 2\n  the data's contents have changed"):
        fit(tmp_path, source=loader(1, 2), epochs=3)


def fit_with(folder, loss_fn, *, form=list, epochs=1, **options):
    source = form([(X[:4], Y[:4]), (X[4:], Y[4:])])
    trainer = quiet(loss_fn, checkpoints=folder, **options)
    return trainer.fit(ws.TrainState.create(Net(), optim.sgd(0.1)), source, epochs=epochs)[0]


def penalised(weight):
    return lambda model, x, y: entropy(model, x, y) + weight * ws.square(model.first.weight).sum()


def weighted(*weights):
    return lambda *batch: entropy(*batch, weight=np.float32(weights))


OTHER_LOSSES = {
    "function": (entropy, lambda *batch: entropy(*batch, label_smoothing=0.1), "computes something else"),
    "input": (entropy, lambda model, x, y: entropy(model, ws.tanh(x), y), "computes something else"),
    "number": (penalised(0.1), penalised(0.25), "was 0.1, and is now 0.25"),
    "class weights": (weighted(1, 2, 3, 4), weighted(4, 3, 2, 1), "a constant in the loss function"),
}


@pytest.mark.parametrize("name", OTHER_LOSSES)
@pytest.mark.parametrize("form", [list, iter])
def test_another_loss_is_refused_unless_that_is_allowed(tmp_path, name, form):
    first, second, message = OTHER_LOSSES[name]
    assert bits(fit_with(tmp_path, first, form=form)) == bits(fit_with(tmp_path, lambda *all: first(*all), form=form))
    with pytest.raises(ws.ArgumentError, match=rf"(?s){message}.*allow_changes=\['loss'\]"):
        fit_with(tmp_path, second, form=form)
    assert int(fit_with(tmp_path, second, epochs=2, allow_changes="loss").step) == 4
    assert int(fit_with(tmp_path, second, epochs=2).step) == 4


def test_another_loss_in_a_step_of_ones_own_is_refused(tmp_path):
    fit_with(tmp_path, None, step=step_of(entropy))
    fit_with(tmp_path, None, step=step_of(entropy), epochs=2)
    with pytest.raises(ws.ArgumentError, match="computes something else"):
        fit_with(tmp_path, None, step=step_of(penalised(0.1)), epochs=2)


def test_a_number_that_a_callback_anneals_is_no_change(tmp_path):
    class Annealing(Callback):
        weight = 0.5

        def on_epoch_end(self, loop):
            self.weight /= 2

    def loss_fn(*batch):
        return penalised(annealing.weight)(*batch)

    annealing = Annealing()
    for epochs in (1, 2):
        assert int(fit_with(tmp_path, loss_fn, epochs=epochs, callbacks=[annealing]).step) == 2 * epochs
    with pytest.raises(ws.ArgumentError, match="computes something else"):
        fit_with(tmp_path, entropy, epochs=2, callbacks=[annealing])


def test_a_release_that_traces_the_loss_differently_resumes(tmp_path, monkeypatch):
    fit_with(tmp_path, entropy)
    usual = nn.cross_entropy
    monkeypatch.setattr(nn, "cross_entropy", lambda logits, y: usual(logits + 1, y))
    monkeypatch.setattr(_code, "_library", lambda: 0)
    assert int(fit_with(tmp_path, entropy, epochs=2).step) == 4


def test_a_number_that_the_source_anneals_is_no_change(tmp_path):
    class Curriculum:
        weight = 0.0

        def __iter__(self):
            self.weight += 0.25
            yield X, Y

    def fit(epochs):
        source = Curriculum()
        trainer = quiet(lambda *batch: penalised(source.weight)(*batch), checkpoints=tmp_path, prefetch=0)
        return int(trainer.fit(ws.TrainState.create(Net(), optim.sgd(0.1)), source, epochs=epochs)[0].step)

    assert [fit(1), fit(2)] == [1, 2]
