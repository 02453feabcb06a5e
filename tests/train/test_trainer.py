import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

import wholestep as ws
from tests.train.problems import (
    At,
    Counting,
    Recorder,
    bits,
    busy_state,
    echo_loss,
    loss_fn,
    number_state,
    numbers,
    plain_state,
    points,
    quiet,
    shuffled,
)
from wholestep import data, metrics, nn, optim
from wholestep.train import Callback, EarlyStopping, Evaluation


def own_step(state, x, y):
    key, state = state.next_rng()

    def objective(model):
        logits, model = nn.apply(model, x, train=True, key=key)
        return nn.cross_entropy(logits, y), (model, logits)

    (loss, (model, logits)), grads = ws.value_and_grad(objective, has_aux=True)(state.model)
    return state.replace(model=model).update_metrics(logits, y, loss=loss).apply_gradients(grads), loss


def test_fit_equals_a_loop_written_by_hand(device):
    step, expected, batches, losses = ws.jit(own_step, device=device, donate=0), busy_state(), shuffled(), []
    for _ in range(2):
        expected = expected.reset_metrics()
        for x, y in batches:
            expected, loss = step(expected, x, y)
            losses.append(float(loss))

    start = busy_state()
    for trainer in (quiet(loss_fn, device=device), quiet(None, step=own_step, device=device)):
        state, history = trainer.fit(start, shuffled(), epochs=2)
        assert bits(state) == bits(expected)
        assert [(row["epoch"], row["step"]) for row in history] == [(1, 6), (2, 12)]
        assert_allclose([row["train/loss"] for row in history], np.reshape(losses, (2, 6)).mean(axis=1))
        assert history[1]["train/accuracy"] == expected.compute_metrics()["accuracy"]
    assert bits(start) == bits(busy_state())


def test_a_step_that_is_already_compiled_serves_too():
    state, _ = quiet(None, step=ws.jit(own_step, donate=0)).fit(busy_state(), shuffled(), epochs=1)
    assert bits(state) == bits(quiet().fit(busy_state(), shuffled(), epochs=1)[0])


def test_uneven_batches_are_weighted_by_their_examples(device):
    batches = data.batches(np.array([10, 10, 9], np.float32), 2)
    state = number_state().replace(metrics={"mean": metrics.Mean()})
    _, (row,) = quiet(echo_loss, device=device).fit(state, batches, epochs=1, validation=numbers([10, 10], [9]))
    assert_allclose([row[key] for key in ("train/loss", "train/mean", "val/loss", "val/mean")], 9.666667, rtol=1e-7)


def test_the_mean_of_a_long_batch_is_correctly_rounded(device):
    """ln 10 is within one float32 step of printing as 2.30258."""
    state = ws.TrainState.create(nn.Linear(3, 10, weight_init=nn.init.zeros), optim.sgd(1.0))
    _, loss = quiet(device=device).step(state, *points(60_000))
    assert f"{float(loss):.5f}" == "2.30259"
    if device in ("interpreter", "cpu"):  # they add such a sum in float64, which a GPU may lack
        assert float(loss) == float(np.float32(math.log(10)))


def test_evaluation_counts_each_example_once_in_inference_mode():
    state, _ = quiet().fit(busy_state(), shuffled(), epochs=1)
    (x, y), before = points(11, seed=5), bits(state)
    scores = quiet().evaluate(state, data.batches((x, y), 4))
    logits = state.model(x)
    assert scores["loss"] == pytest.approx(float(nn.cross_entropy(logits, y)), rel=1e-6)
    assert scores["accuracy"] == pytest.approx(np.mean(np.argmax(np.asarray(logits), axis=1) == y))
    assert bits(state) == before


def test_evaluating_changes_no_bit_of_the_training():
    plain, _ = quiet().fit(busy_state(), shuffled(), epochs=2)
    evaluated, history = quiet(callbacks=[Evaluation([points(5)], name="test")]).fit(
        busy_state(), shuffled(), epochs=2, validation=[points(7)], eval_every=4
    )
    assert bits(evaluated) == bits(plain)
    assert {"val/loss", "val/accuracy", "test/loss", "test/accuracy"} <= set(history[0])


@pytest.mark.parametrize("as_list", [False, True], ids=["batches", "a list"])
def test_several_steps_in_a_call_give_the_same_bits(device, as_list):
    def fit(steps_per_call):
        source, recorder = shuffled(26), Recorder()
        trainer = quiet(device=device, steps_per_call=steps_per_call, callbacks=[recorder])
        state, history = trainer.fit(
            busy_state(), list(source) if as_list else source, epochs=2, learning_rate=lambda b, e: 0.1 / (b + e)
        )
        return (bits(state), history, recorder.losses), recorder.calls

    (single, _), (several, calls) = fit(1), fit(3)
    assert several == single
    assert calls == [3, 6, 7, 10, 13, 14]


def test_calls_are_cut_at_epochs_evaluations_and_checkpoints(tmp_path):
    trainer = quiet(
        echo_loss, steps_per_call=10, checkpoints=tmp_path, checkpoint_every=25, callbacks=[r := Recorder()]
    )
    trainer.fit(
        number_state(), Counting(), batches_per_superbatch=33, max_steps=70, validation=numbers(0), eval_every=18
    )
    assert r.calls == [10, 18, 25, 33, 36, 46, 50, 54, 64, 66, 70]
    assert r.losses == list(range(70))
    assert ws.Checkpoints(tmp_path).steps() == [25, 50, 70]


def test_several_steps_are_one_call_of_one_program(monkeypatch):
    from wholestep._transforms.jit import Jitted

    monkeypatch.setattr("wholestep.train._steps._SECONDS_PER_RUN", math.inf)
    calls, call = [], Jitted.__call__
    monkeypatch.setattr(Jitted, "__call__", lambda self, *args: calls.append(self) or call(self, *args))
    quiet(echo_loss, steps_per_call=20).fit(number_state(), data.batches(np.ones(60, np.float32), 1), epochs=1)
    assert (len(calls), len(set(calls))) == (3, 1)


def test_superbatches_count_from_the_first_and_feed_the_rate():
    asked, recorder = [], Recorder()

    def rate(batch, superbatch):
        asked.append((batch, superbatch))
        return 10 * superbatch + batch

    state, history = quiet(echo_loss, callbacks=[recorder]).fit(
        number_state(), Counting(), first_superbatch=3, superbatches=4, batches_per_superbatch=2, learning_rate=rate
    )
    assert asked == [(0, 3), (1, 3), (0, 4), (1, 4)]
    assert float(state.model["w"]) == -(30 + 31 + 40 + 41)
    assert recorder.epochs == [(3, 2), (4, 4)]
    assert [row["train/loss"] for row in history] == [0.5, 2.5]
    assert float(optim.learning_rate(state.optimizer, state.opt_state)) == 1


def test_a_changing_rate_is_traced_once():
    traces = []
    trainer = quiet(lambda model, x: traces.append(1) or echo_loss(model, x))
    trainer.fit(number_state(), numbers(*range(5)), epochs=2, learning_rate=lambda batch, epoch: batch / epoch)
    assert len(traces) == 1


@pytest.mark.parametrize("rate", [None, lambda batch, epoch: 1.0], ids=["the optimiser's", "a function"])
def test_a_callback_reads_sets_and_releases_the_rate(rate):
    class Setter(Callback):
        def on_batch_end(self, loop):
            seen.append(loop.learning_rate)
            if loop.step in (2, 4):
                loop.learning_rate = loop.learning_rate / 4 if loop.step == 2 else None

    seen = []
    state, _ = quiet(echo_loss, callbacks=[Setter()]).fit(number_state(), numbers(0), epochs=5, learning_rate=rate)
    assert seen == [1, 1, 0.25, 0.25, 1]
    assert float(state.model["w"]) == -3.5


def test_callbacks_replace_the_state_and_add_results():
    class Reset(Callback):
        def on_epoch_end(self, loop):
            loop.results["w"] = float(loop.state.model["w"])
            loop.state = loop.state.replace(model={"w": ws.asarray(100.0)})

    def double(loop):
        loop.state = loop.state.replace(model={"w": 2 * loop.state.model["w"]})

    state, history = quiet(echo_loss, callbacks=[At(2, double), Reset()]).fit(
        number_state(), numbers(0, 0, 0), epochs=2
    )
    assert [row["w"] for row in history] == [-5, 97]
    assert float(state.model["w"]) == 100


class Scores(Callback):
    def __init__(self, *scores):
        self.scores = scores

    def on_epoch_end(self, loop):
        loop.results["score"] = self.scores[loop.epoch - 1]


@pytest.mark.parametrize(
    "scores, options, epochs",
    [
        ([3, 2, 2, 1, 1, 1, 0], {"mode": "min"}, 6),
        ([math.nan, 0.5, 0.4, math.nan, math.nan, 0], {"mode": "min"}, 5),
        ([1, 2, 2.05, 2.09, 9], {"mode": "max", "min_delta": 0.1}, 4),
    ],
)
def test_early_stopping_waits_for_its_patience(scores, options, epochs):
    callbacks = [Scores(*scores), EarlyStopping("score", patience=2, **options)]
    assert len(quiet(echo_loss, callbacks=callbacks).fit(number_state(), numbers(0), epochs=len(scores))[1]) == epochs


def test_early_stopping_and_the_rate_survive_a_resume(tmp_path):
    def fit(*more):
        callbacks = [Scores(1, 2, 3, 4, 5, 6), EarlyStopping("score", patience=3, mode="min"), *more]
        return quiet(echo_loss, callbacks=callbacks, checkpoints=tmp_path).fit(
            number_state(), numbers(0, 0), epochs=6, learning_rate=lambda batch, epoch: 1
        )

    fit(At(1, lambda loop: setattr(loop, "learning_rate", 0.5)), At(5, lambda loop: loop.stop()))
    for _ in range(2):
        state, history = fit()
        assert (len(history), float(state.model["w"])) == (4, -4.5)


def test_the_best_checkpoint_follows_the_validation_score(tmp_path):
    checkpoints = ws.Checkpoints(tmp_path, keep_last=1, best_by="val/loss")
    trainer = quiet(lambda model, x: ws.abs(model["w"] - x.mean()), checkpoints=checkpoints, checkpoint_every=100)
    trainer.fit(number_state(), numbers(9), epochs=5, validation=numbers(2))
    assert (checkpoints.info("best").step, checkpoints.steps()) == (2, [2, 5])


@pytest.mark.parametrize("steps_per_call", [1, 4])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_non_finite_loss_names_its_step_and_displaces_no_checkpoint(tmp_path, steps_per_call, bad):
    checkpoints = ws.Checkpoints(tmp_path, keep_last=1)
    trainer = quiet(echo_loss, checkpoints=checkpoints, checkpoint_every=4, steps_per_call=steps_per_call)
    with pytest.raises(ws.NonFiniteError, match=f"loss is {bad} at step 7"):
        trainer.fit(number_state(), numbers(*range(6), bad, 0, 0), epochs=1)
    assert checkpoints.steps() == [4]


def test_a_state_that_is_not_finite_is_not_saved(tmp_path):
    checkpoints = ws.Checkpoints(tmp_path, keep_last=1)
    trainer = quiet(lambda model, x: ws.sqrt(model["w"]), checkpoints=checkpoints)
    with pytest.raises(ws.NonFiniteError, match=r"After step 2, .* in model.w"):
        trainer.fit(number_state(value=1.0), numbers(0), epochs=3, learning_rate=lambda batch, epoch: 2)
    assert checkpoints.steps() == [1]


@pytest.mark.parametrize("steps_per_call", [1, 6])
def test_a_bad_label_carries_the_last_good_state(device, steps_per_call):
    x, y = points()
    y[13] = 4
    good, _ = quiet(device=device).fit(plain_state(), data.batches((x, y), 4), max_steps=3)
    with pytest.raises(IndexError, match="4") as caught:
        quiet(device=device, steps_per_call=steps_per_call).fit(plain_state(), data.batches((x, y), 4), epochs=1)
    assert bits(caught.value.state) == bits(good)


def test_the_history_keeps_arrays_that_a_callback_took_from_the_state(tmp_path):
    class Watch(Recorder):
        def on_epoch_end(self, loop):
            loop.results.update(w=loop.state.model["w"], parts=[loop.state.key])

    _, history = quiet(echo_loss, checkpoints=tmp_path, callbacks=[Watch()]).fit(number_state(), numbers(0), epochs=2)
    assert [row["w"] for row in history] == [-1, -2]
    assert not np.array_equal(*(row["parts"] for row in history))


def fit_with(loss=loss_fn, state=None, trainer=None, **options):
    quiet(loss, **(trainer or {})).fit(state or plain_state(), [points()], **{"epochs": 1, **options})


@pytest.mark.parametrize(
    "mistake, message",
    [
        (lambda: ws.Trainer(), "needs a loss_fn"),
        (lambda: quiet(device="tpu"), "no device 'tpu'"),
        (lambda: quiet(checkpoint_every=5), "somewhere to save"),
        (lambda: quiet(steps_per_call=0), "steps_per_call"),
        (lambda: quiet(callbacks=[print]), "subclass of wholestep.train.Callback"),
        (lambda: quiet(callbacks=EarlyStopping()), "is a list"),
        (lambda: EarlyStopping("val/r2"), "cannot tell from the name"),
        (lambda: ws.Trainer(loss_fn, progress=1), "progress"),
        (lambda: quiet(batch_axis=True), "batch_axis"),
        (lambda: fit_with(trainer={"batch_axis": 2}), r"batch_axis is 2.*\(24, 3\)"),
        (lambda: quiet(run="mnist"), "track.start"),
        (lambda: quiet(checkpoints=True), "Checkpoints"),
        (lambda: fit_with(state=plain_state().model), "needs a TrainState"),
        (lambda: fit_with(epochs=None), "when to stop"),
        (lambda: fit_with(epochs=1.5), "whole number"),
        (lambda: fit_with(batches_per_superbatch=2), "both epochs and"),
        (lambda: fit_with(epochs=None, superbatches=2), "need a length"),
        (lambda: fit_with(eval_every=2), "something to evaluate"),
        (lambda: fit_with(learning_rate=0.1), "is a function"),
        (lambda: fit_with(learning_rate=lambda b, e: math.nan), r"learning_rate\(0, 1\)"),
        (lambda: fit_with(lambda model, x, y: model(x)), "must be a scalar"),
        (lambda: fit_with(lambda model, x, y: model(x).sum(), busy_state()), "'accuracy' needs predictions"),
        (lambda: fit_with(None, trainer={"step": lambda state, x, y: state}), r"must return \(state, loss\)"),
        (lambda: fit_with(None, trainer={"step": own_step}, validation=[points()]), "needs a loss function"),
        (lambda: fit_with(trainer={"callbacks": [EarlyStopping()]}), "pass validation="),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises(ws.Error, match=message):
        mistake()
