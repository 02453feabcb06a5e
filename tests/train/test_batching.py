"""Scores, and the updates of `accumulate`, do not depend on how the data is cut into batches."""

import math
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

import wholestep as ws
from tests.train import losses
from tests.train.losses import (
    COMPOUND,
    LOSSES,
    SIMPLE,
    assert_trees_close,
    cut,
    mostly_slow,
    padded,
    sequences,
    step_of,
)
from tests.train.problems import At, Net, bits, echo_loss, number_state, numbers, quiet
from wholestep import data, metrics, nn, optim
from wholestep.train import EarlyStopping

SIZES = [3, 1, 4, 2, 2]  # the third batch is wholly ignored


def state_with(optimizer, **options):
    return ws.TrainState.create(Net(), optimizer, **options)


def one_update(loss_fn, optimizer, arrays):
    state = state_with(optimizer)
    return state.apply_gradients(ws.grad(loss_fn)(state.model, *map(ws.asarray, arrays))).model


@pytest.mark.parametrize("name", mostly_slow(LOSSES))
def test_scores_are_those_of_all_the_data_as_one_batch(name):
    loss_fn, state = LOSSES[name], state_with(optim.sgd(0.0), metrics={"mean": metrics.Mean()})
    expected = pytest.approx(float(loss_fn(state.model, *map(ws.asarray, padded()))), rel=1e-5)
    assert quiet(loss_fn).evaluate(state, data.batches(padded(), 4)) == {"loss": expected, "mean": expected}
    for trainer in (quiet(loss_fn), quiet(loss_fn, step=step_of(loss_fn), steps_per_call=2)):
        _, (row,) = trainer.fit(state, cut(padded(), SIZES), epochs=1, validation=cut(padded(), [1, 11]))
        assert [row[key] for key in ("train/loss", "train/mean", "val/loss", "val/mean")] == [expected] * 4


def test_a_mean_of_a_function_follows_its_denominator(device):
    state = state_with(optim.sgd(0.0), metrics={"plain": metrics.Mean(nn.cross_entropy)})
    trainer = quiet(lambda model, x, y: (losses.squared(model, x, y), model(x)), device=device)
    expected = float(losses.entropy(state.model, *padded()))
    assert trainer.evaluate(state, data.batches(padded(), 4))["plain"] == pytest.approx(expected, rel=1e-5)


def test_data_with_nothing_to_count_has_no_loss():
    assert math.isnan(quiet(losses.entropy).evaluate(state_with(optim.sgd(0.1)), cut(padded(), SIZES)[2:3])["loss"])


def test_an_epoch_that_is_resumed_has_the_same_loss(tmp_path):
    def fit(folder, **options):
        trainer = quiet(COMPOUND["two denominators"], checkpoints=folder)
        return trainer.fit(state_with(optim.sgd(0.1)), cut(padded(), SIZES), epochs=1, **options)[1]

    fit(tmp_path, max_steps=2)
    assert fit(tmp_path) == fit(None)


TIME_MAJOR = {
    "nn": lambda model, x, y: nn.mse_loss(model(x), y),
    "own": lambda model, x, y: ws.square(model(x) - y).mean(),
    "last": lambda model, x, y: ws.square(model(x)[-1] - y[-1]).mean(),
    "pooled": lambda model, x, y: ws.square(model.head(x.mean(axis=0) @ model.gru.weight_ih_l0[:3].T)).mean(),
}


@pytest.mark.parametrize("name", mostly_slow(TIME_MAJOR, quick=["nn", "own"]))
def test_time_major_batches_count_by_their_examples(name):
    def loss_fn(model, x, y):
        return TIME_MAJOR[name](model, x, y), model(x)

    own = metrics.Mean(lambda guess, truth: ws.abs(guess - truth).mean())
    state = ws.TrainState.create(losses.Recurrent(), optim.sgd(0.0), metrics={"own": own})
    x, y = sequences(5, 8)
    batches = cut((x, y), [5, 2, 1], axis=1)
    _, (row,) = quiet(loss_fn).fit(state, batches, epochs=1, validation=batches)
    expected = float(TIME_MAJOR[name](state.model, ws.asarray(x), y)), float(ws.abs(state.model(x) - y).mean())
    for part in ("train", "val"):
        assert (row[f"{part}/loss"], row[f"{part}/own"]) == pytest.approx(expected, rel=1e-5)


def test_an_axis_that_the_loss_leaves_open_is_asked_for_where_it_matters():
    wide, narrow = np.ones((2, 3), np.float32), np.full((2, 1), 5, np.float32)
    assert quiet(echo_loss).evaluate(number_state(), [wide, 5 * wide[:1]])["loss"] == pytest.approx(7 / 3)
    for call in (quiet(echo_loss).evaluate, lambda *given: quiet(echo_loss).fit(*given, epochs=1)):
        with pytest.raises(ws.ShapeError, match=r"\[2, 3, ...\] and \[2, 1, ...\].*batch_axis=1"):
            call(number_state(), [wide, narrow])
    assert [quiet(echo_loss, batch_axis=n).evaluate(number_state(), [wide, narrow])["loss"] for n in (0, 1)] == [3, 2]


@pytest.mark.parametrize("name", mostly_slow(LOSSES))
@pytest.mark.parametrize("every", [5, 7], ids=["a whole window", "a fit that ends inside one"])
def test_accumulating_gives_the_update_of_one_batch(name, every):
    inner = optim.chain(optim.clip_by_global_norm(2.0), optim.sgd(0.1, momentum=0.5))
    state, _ = quiet(LOSSES[name]).fit(state_with(optim.accumulate(inner, every)), cut(padded(), SIZES), epochs=1)
    assert_trees_close(state.model, one_update(LOSSES[name], inner, padded()))
    assert int(state.step) == 5
    assert ws.tree.structure(state) == ws.tree.structure(state_with(optim.accumulate(inner, every)))


@pytest.mark.parametrize("name", mostly_slow(SIMPLE))
def test_a_step_of_your_own_accumulates_by_its_loss(name):
    start = state_with(optim.accumulate(optim.sgd(0.1), 5))
    state, _ = quiet(None, step=step_of(SIMPLE[name])).fit(start, cut(padded(), SIZES), epochs=1)
    assert_trees_close(state.model, one_update(SIMPLE[name], optim.sgd(0.1), padded()))


def test_one_gradient_of_several_terms_is_accumulated_only_while_that_is_right():
    def fit(name, arrays):
        start = state_with(optim.accumulate(optim.sgd(0.1), 2))
        return quiet(None, step=step_of(COMPOUND[name])).fit(start, cut(arrays, [3, 9]), epochs=1)[0].model

    unpadded = losses.points(12)
    assert_trees_close(fit("stacked", unpadded), one_update(COMPOUND["stacked"], optim.sgd(0.1), unpadded))
    for name, problem in [("stacked", "at step 2, the denominators"), ("root", "curved"), ("penalised sum", "a sum")]:
        with pytest.raises(ws.StateError, match=f"{problem}.*nn.as_mean"):
            fit(name, padded())


@pytest.mark.parametrize(
    "wrap",
    [
        lambda sgd: optim.accumulate(optim.accumulate(sgd, 4), 2),
        lambda sgd: optim.chain(optim.clip(100.0), optim.accumulate(sgd, 8), optim.clamp_params(-100, 100)),
    ],
    ids=["nested", "in a chain"],
)
def test_accumulate_may_be_anywhere_in_an_optimiser(wrap):
    state, _ = quiet(losses.entropy).fit(state_with(wrap(optim.sgd(0.1))), cut(padded(), SIZES), epochs=1)
    assert_trees_close(state.model, one_update(losses.entropy, optim.sgd(0.1), padded()))


@pytest.mark.parametrize("name", ["class weights", "two denominators"])
def test_several_steps_in_a_call_accumulate_to_the_same_bits(name, device):
    def fit(steps_per_call):
        trainer = quiet(LOSSES[name], steps_per_call=steps_per_call, device=device)
        return trainer.fit(state_with(optim.accumulate(optim.adam(0.1), 4)), data.batches(padded(), 2), epochs=1)

    (single, history), (several, same_history) = fit(1), fit(3)
    assert (bits(several), same_history) == (bits(single), history)


def test_equal_batches_accumulate_to_the_bits_of_a_loop_written_by_hand():
    expected = start = state_with(optim.accumulate(optim.adam(0.1), 3))
    for batch in data.batches(padded(), 2):
        expected, _ = ws.jit(step_of(losses.squared))(expected, *batch)
    state, _ = quiet(None, step=step_of(losses.squared)).fit(start, data.batches(padded(), 2), epochs=1)
    assert bits(state) == bits(expected)


def test_the_last_window_is_applied_at_the_rate_of_the_last_step():
    start = ws.TrainState({"w": ws.asarray(0.0)}, optim.accumulate(optim.sgd(1.0), 2))
    state, _ = quiet(echo_loss).fit(start, numbers(0, 0, 0), epochs=1, learning_rate=lambda batch, _: [1, 2, 4][batch])
    assert float(state.model["w"]) == -6


ENDINGS = {
    "max_steps": ([], {"max_steps": 5}),
    "epochs": ([], {"epochs": 1}),
    "stop": ([At(5, lambda loop: loop.stop())], {}),
    "signal": ([At(5, lambda loop: signal.raise_signal(signal.SIGTERM))], {}),
}


@pytest.mark.parametrize("name", ["class weights", "two denominators"])
@pytest.mark.parametrize("ending", mostly_slow(ENDINGS, quick=["max_steps"]))
@pytest.mark.parametrize("goes_on_from", ["a new state", "the state that it reached"])
def test_a_fit_that_ends_inside_a_window_applies_it_and_resumes_to_the_same_bits(tmp_path, name, ending, goes_on_from):
    def fit(trainer, state=None, **options):
        state = state or state_with(optim.accumulate(optim.adam(0.1), 3))
        return trainer.fit(state, cut(padded(), SIZES), **{"epochs": 2, **options})

    callbacks, options = ENDINGS[ending]
    first = quiet(LOSSES[name], checkpoints=tmp_path, callbacks=callbacks)
    if ending == "signal":
        with pytest.raises(SystemExit):
            fit(first)
    else:
        fit(first, **options)
    by_hand = state_with(optim.adam(0.1))
    for batch in cut(padded(), [8, 4]):
        by_hand = by_hand.apply_gradients(ws.grad(LOSSES[name])(by_hand.model, *batch))
    assert_trees_close(first.state.model, by_hand.model)

    again, _ = fit(quiet(LOSSES[name], checkpoints=tmp_path), max_steps=5)
    assert bits(again) == bits(first.state)
    state, history = fit(quiet(LOSSES[name], checkpoints=tmp_path), None if "new" in goes_on_from else first.state)
    unbroken, whole_history = fit(quiet(LOSSES[name]))
    assert (bits(state), history) == (bits(unbroken), whole_history)


def test_early_stopping_applies_the_open_window():
    start = ws.TrainState({"w": ws.asarray(0.0)}, optim.accumulate(optim.sgd(1.0), 100))
    trainer = quiet(echo_loss, callbacks=[EarlyStopping("train/loss", patience=1)])
    state, history = trainer.fit(start, numbers(0), epochs=9)
    assert (len(history), float(state.model["w"])) == (2, -1)


def test_a_version_1_checkpoint_from_inside_a_window_resumes(tmp_path):
    """The fixture is from step 4. The expected numbers are those of that version's unbroken fit."""
    shutil.copytree(Path(__file__).with_name("format_v1_in_window"), tmp_path, dirs_exist_ok=True)
    start = ws.TrainState.create({"w": ws.asarray([0.5, -1.0])}, optim.accumulate(optim.adam(0.1), 3))
    assert int(ws.Checkpoints(tmp_path).load(like=start).opt_state["held"]) == 1
    batches = data.batches(np.arange(24, dtype=np.float32).reshape(12, 2) / 12, 2)
    trainer = quiet(lambda model, x: nn.mse_loss(x * model["w"], x), checkpoints=tmp_path)
    state, history = trainer.fit(start, batches, epochs=1)
    assert state.model["w"].tolist() == [0.6836574077606201, -0.816502034664154]
    assert history == [{"epoch": 1, "step": 6, "train/loss": pytest.approx(2.534195449203253, rel=1e-7)}]
    assert bits(ws.Checkpoints(tmp_path).load(like=start)) == bits(state)


@pytest.mark.parametrize("dtype", [ws.float16, ws.bfloat16])
def test_the_gradients_and_averages_of_half_precision_weights_are_kept_in_float32(dtype):
    """In half precision, a total of 2,048 would lose each 1, and an average of 1 would lose each small change."""
    optimizer = optim.chain(optim.accumulate(optim.sgd(1 / 1024), 4), optim.average_params(0.999))
    start = ws.TrainState.create({"w": ws.asarray(1.0)}, optimizer, dtype=dtype)
    trainer = quiet(lambda model, x: (model["w"] * x).mean())
    state, _ = trainer.fit(start, numbers(2048, 1, 1, -2048), epochs=1)
    average = state.opt_state[1]["averaged_params"]["w"]
    assert (average.dtype, state.opt_state[0]["total"]["w"].dtype) == (ws.float32, ws.float32)
    assert float(average) == pytest.approx(1 - 0.001 * 0.5 / 1024, abs=6e-8)


def test_a_statement_about_a_loss_needs_single_numbers():
    with pytest.raises(ws.ShapeError, match=r"as_mean needs the weight as one number, got shape \(3,\)"):
        nn.as_mean(1.0, ws.ones(3))
