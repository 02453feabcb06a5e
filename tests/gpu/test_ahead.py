"""The trainer queues each call behind the one before, and nothing that a user can see changes."""

import os
import signal

import numpy as np
import pytest

import wholestep as ws
from tests.train.problems import (
    At,
    Recorder,
    bits,
    busy_state,
    echo_loss,
    number_state,
    numbers,
    plain_state,
    points,
    quiet,
)
from wholestep import data
from wholestep._backends.gpu.driving import Driver
from wholestep.train import _fit, _prefetch


@pytest.fixture
def gpu(webgpu):
    return webgpu


@pytest.fixture
def leads(gpu, monkeypatch):
    """After each call that the trainer has read, how many later ones were already queued."""
    found, step, peek = [], _fit.Fit._step, _prefetch.Loader.peek

    def watched(fit, *arguments):
        step(fit, *arguments)
        found.append(int(fit.steps.queued is not None))

    def patient_peek(loader):
        loader._thread.join()  # These sources fit in the queue.
        return peek(loader)

    monkeypatch.setattr(_fit.Fit, "_step", watched)
    monkeypatch.setattr(_prefetch.Loader, "peek", patient_peek)
    return found


def batches(count, bad_step=None):
    x, y = points(4 * count)
    if bad_step:
        y[4 * bad_step - 2] = 4
    return data.batches((x, y), 4)


def in_step(gpu, **options):
    """A trainer whose callback makes it wait for every call."""
    return quiet(device=gpu, callbacks=[Recorder()], **options)


@pytest.mark.slow
def test_it_runs_ahead_to_the_same_bits_and_history(gpu, leads):
    def fit(trainer):
        return trainer.fit(busy_state(), batches(7), epochs=2, learning_rate=lambda batch, epoch: 0.1 / (batch + epoch))

    (expected, history), (state, found) = fit(in_step(gpu)), fit(quiet(device=gpu))
    assert leads[:14] == [0] * 14
    assert leads[-6:] == [1, 1, 1, 1, 1, 0]
    assert bits(state) == bits(expected) and found == history


def test_no_step_waits_for_the_device_before_the_next_is_submitted(gpu, leads, monkeypatch):
    events, start_reading = [], Driver._start_reading

    def watched(*arguments):
        events.append("submit")
        check = start_reading(*arguments)
        return lambda: events.append("wait") or check()

    monkeypatch.setattr(Driver, "_start_reading", watched)
    quiet(device=gpu).fit(plain_state(), batches(6), epochs=1)
    assert events[-8:] == ["submit", *["submit", "wait"] * 3, "wait"]


@pytest.mark.parametrize("steps_per_call, bad_step", [(1, 5), pytest.param(2, 8, marks=pytest.mark.slow)])
def test_a_bad_label_gives_the_same_error_and_last_good_state(gpu, leads, steps_per_call, bad_step):
    errors = []
    for trainer in (in_step(gpu, steps_per_call=steps_per_call), quiet(device=gpu, steps_per_call=steps_per_call)):
        with pytest.raises(ws.BoundsError) as caught:
            trainer.fit(plain_state(), batches(12, bad_step), epochs=1)
        errors.append((str(caught.value), caught.value.__notes__, bits(caught.value.state), bits(trainer.state)))
        assert int(trainer.state.step) == bad_step - 1
    assert 1 in leads
    assert errors[0] == errors[1]


def test_no_step_is_taken_after_a_loss_that_is_not_finite(gpu, leads):
    trainer = quiet(echo_loss, device=gpu)
    with pytest.raises(ws.NonFiniteError, match="inf at step 5"):
        trainer.fit(number_state(), numbers(1, 2, 3, 4, np.inf, 6, 7), epochs=1)
    assert leads[-1] == 1
    assert (int(trainer.state.step), float(trainer.state.model["w"])) == (5, -5)


@pytest.mark.parametrize(
    "losses, error", [([1] * 7, ZeroDivisionError), ([1, 1, 1, 1, np.nan, 1, 1], ws.NonFiniteError)]
)
def test_an_error_in_queueing_a_call_comes_after_those_of_the_call_before(gpu, leads, losses, error):
    trainer = quiet(echo_loss, device=gpu)
    with pytest.raises(error):
        trainer.fit(number_state(), numbers(*losses), epochs=1, learning_rate=lambda batch, epoch: 1 / (5 - batch))
    assert int(trainer.state.step) == 5


def test_callbacks_and_checkpoints_get_the_state_of_their_own_step(gpu, leads, tmp_path):
    seen, checkpoints = [], ws.Checkpoints(tmp_path, keep_last=3)
    look = At(5, lambda loop: seen.append(float(loop.state.model["w"])))
    trainer = quiet(echo_loss, device=gpu, callbacks=[look], checkpoints=checkpoints, checkpoint_every=7)
    trainer.fit(number_state(), numbers(*range(9)), epochs=1)
    assert leads[3:] == [1, 0, 1, 0, 1, 0]
    assert seen == [-5]
    assert float(checkpoints.load(7, like=number_state()).model["w"]) == -7


def test_ctrl_c_saves_the_step_that_was_queued_and_the_fit_resumes_from_it(gpu, leads, tmp_path, request):
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores SIGINT
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, earlier))

    def rate(batch, epoch):
        if batch == 5 and not tmp_path.joinpath("sent").exists():
            tmp_path.joinpath("sent").touch()
            os.kill(os.getpid(), signal.SIGINT)
        return 1

    trainer = quiet(echo_loss, device=gpu, checkpoints=tmp_path / "checkpoints")
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(number_state(), numbers(*range(9)), epochs=1, learning_rate=rate)
    assert leads[-2:] == [1, 0] and int(trainer.state.step) == 6
    state, (row,) = trainer.fit(number_state(), numbers(*range(9)), epochs=1, learning_rate=rate)
    assert (float(state.model["w"]), row["train/loss"]) == (-9, 4)


def test_a_step_that_prints_is_not_queued_behind_one_that_may_fail(gpu, leads, capsys):
    def loss(model, values):
        ws.debug_print("{}", values[0])
        return echo_loss(model, values)

    with pytest.raises(ws.NonFiniteError):
        quiet(loss, device=gpu).fit(number_state(), numbers(1, 2, 3, 4, np.nan, 6), epochs=1)
    assert capsys.readouterr().out.split()[-1] == "nan"
