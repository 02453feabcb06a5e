"""Several ranks train what one process trains, or refuse."""

import numpy as np
import pytest

import wholestep as ws
from tests.train import losses
from tests.train.losses import LOSSES, assert_trees_close, cut, mostly_slow, padded, sequences, step_of
from tests.train.problems import At, Net, Recorder, bits, loss_fn, plain_state, points
from tests.train.threads import alone, on_ranks
from wholestep import data, metrics, nn, optim
from wholestep.recipes import gpt


def assert_like_one_process(loss, make_state, batches, *, size=3, epochs=1, **options):
    """Returns the sizes of the all-reduces."""

    def fit(ranks):
        trainer = ranks.trainer(loss, callbacks=[recorder := Recorder()], **options)
        state, history = trainer.fit(make_state(), batches, epochs=epochs, validation=loss and batches)
        return (state, history, recorder.losses), ranks.totalled

    (expected, _), ((first, totalled), *others) = alone(fit), on_ranks(size, fit)
    assert_trees_close(first, expected)
    assert all(bits(outcome) == bits(first) for outcome, _ in others)
    return totalled


def parameters(model):
    return nn.count_parameters(model)


OTHERS = {
    "own sum": lambda model, x, y: ws.square(model(x)).sum(),
    "contrastive": lambda model, x, y: nn.cross_entropy(model(x) @ model(2 * x).T, ws.arange(len(x))),
    "worst example": lambda model, x, y: ws.square(model(x)).sum(axis=1).max(),
    "neighbours": lambda model, x, y: ws.square(model(x)[1:] - model(x)[:-1]).sum(),
    "two views": lambda model, x, y: ws.square(model(ws.concat([x, -x]))[len(x) :]).mean(),
    "picked": lambda model, x, y: -nn.log_softmax(model(x))[ws.arange(len(x)), y % 4].mean(),
    "branch": lambda model, x, y: ws.cond(x.sum() > 0, lambda: losses.entropy(model, x, y), lambda: model(x).mean()),
    "one example": lambda model, x, y: ws.square(model(x).T.reshape(-1)[-2]) + model(x).std(),
}


@pytest.mark.parametrize("name", mostly_slow(LOSSES | OTHERS, quick=["ignored", "class weights", "sum", "contrastive"]))
def test_any_loss_trains_as_in_one_process(name):
    """In the batch of 11, one rank's share is wholly ignored. The batch of 1 leaves two ranks no share."""
    assert_like_one_process((LOSSES | OTHERS)[name], plain_state, cut(padded(), [11, 1]), epochs=2)


def test_dropout_batch_norm_and_metrics_are_those_of_one_process(device):
    def make_state():
        scores = {"accuracy": metrics.Accuracy(), "matrix": metrics.ConfusionMatrix(4), "mean": metrics.Mean()}
        return ws.TrainState.create(Net(dropout=0.25, norm=True), optim.sgd(0.1), metrics=scores)

    assert_like_one_process(loss_fn, make_state, [padded(11)], size=2, epochs=2, device=device)


@pytest.mark.parametrize("time", [5, 7], ids=["", "as long as it is wide"])
def test_a_time_major_batch_is_cut_between_its_examples(time, device):
    def make_state():
        return ws.TrainState.create(losses.Recurrent(), optim.sgd(0.1))

    def loss(model, x, y):
        return nn.mse_loss(model(x), y)

    totalled = assert_like_one_process(loss, make_state, [sequences(time, 7)], size=2, device=device)
    assert totalled == [parameters(make_state().model) + 1]


def test_all_gradients_and_scores_travel_in_one_all_reduce_after_the_denominator():
    state = plain_state(metrics={"accuracy": metrics.Accuracy()})
    assert assert_like_one_process(loss_fn, lambda: state, [points()]) == [1, parameters(state.model) + 3]


def test_examples_that_pick_from_their_own_scores_exchange_no_scores():
    def along(model, x, y):
        return -ws.take_along_axis(nn.log_softmax(model(x)), y[:, None], axis=1).sum()

    for loss in (along, lambda model, x, y: -nn.log_softmax(model(x))[ws.arange(len(x)), y].sum()):
        assert assert_like_one_process(loss, plain_state, [points()]) == [parameters(Net()) + 2]


def test_convolutions_attention_and_embeddings_exchange_only_their_gradients():
    key = ws.random.key(0)
    layers = nn.Conv2d(1, 2, 3, padding=1, key=key), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(8, 4, key=key)
    images = np.random.default_rng(0).normal(size=(5, 1, 4, 4)).astype(np.float32), points(5)[1]
    tokens = np.random.default_rng(0).integers(0, 7, (5, 4), np.int32)
    language = gpt.GPT("abcdefg", context=4, depth=1, heads=2, width=8)
    for model, loss, batch in [(nn.Sequential(*layers), loss_fn, images), (language, gpt.loss_fn, (tokens, tokens))]:
        state = ws.TrainState.create(model, optim.sgd(0.1))
        totalled = assert_like_one_process(loss, lambda state=state: state, [batch], size=2)
        assert len(totalled) == 2
        assert parameters(model) < sum(totalled) < 1.1 * parameters(model)


def test_whatever_a_step_keeps_in_extra_is_that_of_the_whole_batch():
    def step(state, x, y):
        state, loss = step_of(losses.entropy)(state, x, y)
        old = state.extra
        extra = {
            "seen": old["seen"] + len(x),
            "counted": old["counted"] + (y >= 0).sum(),
            "steps": old["steps"] + 1,
            "greatest": ws.maximum(old["greatest"], x.max()),
            "latest": y[-3:],
            "any": (y == 3).any(),
        }
        return state.replace(extra=extra), loss

    extra = {"seen": 0, "counted": 0, "steps": 0, "greatest": 0.0, "latest": np.zeros(3, np.int32), "any": False}
    assert_like_one_process(None, lambda: plain_state(extra=extra), cut(padded(), [7, 5]), step=step)


def test_an_update_inside_a_branch_is_shared_too():
    def step(state, x, y):
        loss, grads = ws.value_and_grad(losses.entropy)(state.model, x, y)
        return ws.cond(loss < 10, lambda: state.apply_gradients(grads), lambda: state), loss

    assert_like_one_process(None, plain_state, [padded()], step=step)


@pytest.mark.parametrize("name", ["class weights", "two denominators"])
def test_ranks_accumulate_as_one_process_does(name):
    def make_state():
        return ws.TrainState.create(Net(), optim.accumulate(optim.sgd(0.1), 2))

    assert_like_one_process(LOSSES[name], make_state, cut(padded(), [5, 4, 3]), size=2)


def fit(ranks, loss=loss_fn, state=None, batches=None, epochs=2, **options):
    ranks.trainer(loss, **options).fit(state or plain_state(), batches or [points()], epochs=epochs)


def on_second(ranks, action):
    return [At(1, lambda loop: ranks.rank and action(loop))]


def grow(loop):
    loop.state = loop.state.replace(model=ws.tree.map(lambda x: 2 * x, loop.state.model))


def with_a_wrong_sum(ranks):
    ranks.total = lambda part, total=ranks.total: total(part) * 2
    fit(ranks, losses.squared)


DIFFERENCES = {
    "a faulty all-reduce": (with_a_wrong_sum, "shares of the first batch give a loss of .* but the whole batch"),
    "sharded": (lambda r: fit(r, batches=[[x[r.rank :: 2] for x in points()]]), "different contents.*do not shard"),
    "shuffled later": (lambda r: fit(r, batches=[points(), points(seed=r.rank)]), "different data after step 1"),
    "evaluated": (lambda r: r.trainer().evaluate(plain_state(), data.batches(points(seed=r.rank), 4)), "to evaluate"),
    "evaluated state": (
        lambda r: r.trainer().evaluate(plain_state(extra=float(r.rank)), [points()]),
        "extra differs between ranks 0 and 1",
    ),
    "rate": (
        lambda r: fit(r, state=ws.TrainState.create(Net(), optim.sgd([0.3, 0.001][r.rank]))),
        r"optimiser: .*0\.3.* on rank 0, .*0\.001.* on rank 1",
    ),
    "schedule": (
        lambda r: fit(r, state=ws.TrainState.create(Net(), optim.sgd(lambda step: 0.1 / (1 + r.rank * step)))),
        "different steps",
    ),
    "rate function": (
        lambda r: r.trainer().fit(plain_state(), [points()], epochs=1, learning_rate=lambda *_: 0.1 + r.rank),
        "different steps",
    ),
    "seed": (lambda r: fit(r, state=plain_state(seed=r.rank)), "seed"),
    "epochs": (lambda r: fit(r, epochs=1 + r.rank), "length of the fit"),
    "loss": (lambda r: fit(r, lambda *batch: losses.entropy(*batch, label_smoothing=r.rank / 10)), "different steps"),
    "class weights": (
        lambda r: fit(r, lambda *batch: losses.entropy(*batch, weight=np.roll(losses.CLASS_WEIGHTS, r.rank))),
        "different steps",
    ),
    "model": (lambda r: fit(r, state=ws.TrainState.create(Net(dropout=0.1 + r.rank / 10), optim.sgd(0.1))), "steps"),
    "size of the model": (
        lambda r: fit(r, state=ws.TrainState.create(Net(hidden=8 + r.rank), optim.sgd(0.1))),
        "shapes",
    ),
    "rate set by a callback": (
        lambda r: fit(r, callbacks=on_second(r, lambda loop: setattr(loop, "learning_rate", 0.5))),
        "different steps",
    ),
    "state set by a callback": (lambda r: fit(r, callbacks=on_second(r, grow)), "differs between ranks 0 and 1"),
}


@pytest.mark.parametrize("name", DIFFERENCES)
def test_ranks_that_are_not_one_job_are_refused(name):
    function, message = DIFFERENCES[name]
    with pytest.raises(ws.StateError, match=f"(?s){message}.*WHOLESTEP_INDEPENDENT=1"):
        on_ranks(2, function)


def test_ranks_with_other_weights_take_those_of_rank_0_and_say_so():
    def drawn(ranks):
        state = ws.TrainState.create(nn.Linear(3, 4, key=ws.random.key(ranks.rank)), optim.sgd(0.1))
        return ranks.trainer().fit(state, [points()], epochs=1)[0]

    with pytest.warns(UserWarning, match="different weights"):
        states = on_ranks(2, drawn)
    assert_trees_close(states, [alone(drawn)] * 2)
