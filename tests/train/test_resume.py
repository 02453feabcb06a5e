import os
import signal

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
    number_state,
    numbers,
    points,
    quiet,
    shuffled,
)


def stop_at(step):
    return At(step, lambda loop: loop.stop())


def fit_48_steps(folder, *callbacks, **options):
    trainer = quiet(checkpoints=folder, callbacks=callbacks, **options)
    return trainer.fit(busy_state(), shuffled(48), epochs=4, validation=[points(4, seed=1)])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("stops", [(17, 19), (12, 13, 48)], ids=["within an epoch", "at the edges of epochs"])
def test_a_stopped_run_ends_bit_equal_to_the_unbroken_one(tmp_path, device, stops):
    unbroken, expected = fit_48_steps(None, device=device)
    for stop in stops:
        assert int(fit_48_steps(tmp_path, stop_at(stop), device=device)[0].step) == stop
    state, history = fit_48_steps(tmp_path, device=device)
    assert int(state.step) == 48
    assert (bits(state), history) == (bits(unbroken), expected)


def test_a_crash_resumes_from_the_batches_consumed_and_not_those_read_ahead(tmp_path):
    def fit(*callbacks, **options):
        trainer = quiet(echo_loss, checkpoints=tmp_path, checkpoint_every=3, callbacks=callbacks, **options)
        return trainer.fit(number_state(), Counting(), superbatches=20, batches_per_superbatch=4)

    with pytest.raises(ZeroDivisionError):
        fit(At(8, lambda loop: 1 / 0))
    _, history = fit(recorder := Recorder(), steps_per_call=2)
    assert recorder.losses == list(range(6, 80))
    assert [row["train/loss"] for row in history] == [4 * n + 1.5 for n in range(20)]


def test_a_finished_run_takes_no_step_and_more_epochs_go_on(tmp_path):
    def fit(folder, epochs):
        state, history = quiet(checkpoints=folder, callbacks=[recorder]).fit(busy_state(), shuffled(), epochs=epochs)
        return bits(state), history

    recorder = Recorder()
    assert fit(tmp_path, 1) == fit(tmp_path, 1)
    longer = fit(tmp_path, 2)
    assert recorder.calls == list(range(1, 13))
    assert longer == fit(None, 2)


@pytest.mark.parametrize("first, second", [("interpreter", "cpu"), ("cpu", "interpreter")])
def test_a_checkpoint_written_on_one_device_resumes_on_another(tmp_path, first, second):
    assert_resumes_across(tmp_path, first, second)


@pytest.mark.slow
@pytest.mark.parametrize("first, second", [("cpu", "vulkan"), ("vulkan", "cpu")])
def test_a_checkpoint_crosses_between_the_cpu_and_a_gpu(tmp_path, optional_import, first, second):
    optional_import("wgpu")
    try:
        ws.device_put(ws.zeros(1), "vulkan")
    except ws.DeviceError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))
    assert_resumes_across(tmp_path, first, second)


def assert_resumes_across(folder, first, second):
    expected, _ = fit_48_steps(None, unbroken := Recorder(), device=first)
    fit_48_steps(folder, stop_at(17), device=first)
    state, _ = fit_48_steps(folder, resumed := Recorder(), device=second)
    assert_allclose(resumed.losses, unbroken.losses[17:], rtol=1e-4)
    assert_allclose(state.model.last.weight, expected.model.last.weight, atol=1e-5)
    assert bits(state.key) == bits(expected.key)


def test_a_position_may_hold_a_numpy_generators_state(tmp_path):
    class Noise:
        def __init__(self):
            self.generator = np.random.Generator(np.random.MT19937(0))

        def __iter__(self):
            while True:
                yield self.generator.random(2, np.float32)

        def state_dict(self):
            return self.generator.bit_generator.state

        def load_state_dict(self, state):
            self.generator.bit_generator.state = state

    broken, unbroken = Recorder(), Recorder()
    for folder, steps, recorder in ((tmp_path, 3, broken), (tmp_path, 6, broken), (None, 6, unbroken)):
        quiet(echo_loss, checkpoints=folder, callbacks=[recorder]).fit(number_state(), Noise(), max_steps=steps)
    assert broken.losses == unbroken.losses


def test_a_damaged_latest_checkpoint_costs_only_its_steps(tmp_path):
    quiet(checkpoints=tmp_path).fit(busy_state(), shuffled(), epochs=2)
    (tmp_path / "step-000000012" / "trainer.json").write_text("{")
    with pytest.warns(UserWarning, match="Using step 6"):
        state, _ = quiet(checkpoints=tmp_path).fit(busy_state(), shuffled(), epochs=3)
    assert bits(state) == bits(quiet().fit(busy_state(), shuffled(), epochs=3)[0])
    assert bits(ws.Checkpoints(tmp_path).load(12, like=state).step) == bits(np.int32(12))


@pytest.mark.parametrize(
    "fit, message",
    [
        (lambda trainer: trainer.fit(busy_state(), shuffled(batch_size=3), epochs=2), "batch_size was 4, now 3"),
        (lambda trainer: trainer.fit(number_state(), shuffled(), epochs=2), "does not fit the state"),
        (lambda trainer: trainer.fit(busy_state().replace(step=99), shuffled(), epochs=2), "at step 99"),
        (lambda trainer: trainer.fit(busy_state(), shuffled(), max_steps=9, batches_per_superbatch=3), "=None"),
    ],
)
def test_a_fit_that_contradicts_the_checkpoint_is_refused(tmp_path, fit, message):
    quiet(checkpoints=tmp_path).fit(busy_state(), shuffled(), max_steps=1)
    with pytest.raises(ws.Error, match=message):
        fit(quiet(checkpoints=tmp_path))


def test_two_trainers_of_one_process_cannot_share_a_folder(tmp_path):
    def fit(*callbacks):
        quiet(echo_loss, checkpoints=tmp_path, callbacks=callbacks).fit(number_state(), numbers(0), epochs=1)

    with pytest.raises(ws.StorageError, match="another trainer of this process"):
        fit(At(1, lambda loop: fit()))


@pytest.mark.parametrize("number, error", [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_a_signal_finishes_the_step_saves_and_exits(tmp_path, capsys, number, error):
    def rate(batch, epoch):  # called on the way into a step
        if batch == 4:
            signal.raise_signal(number)
        return 1

    before = signal.signal(number, signal.default_int_handler)  # a shell's background job starts with SIGINT ignored
    try:
        with pytest.raises(error):
            ws.Trainer(echo_loss, checkpoints=tmp_path).fit(
                number_state(), Counting(), max_steps=99, learning_rate=rate
            )
    finally:
        assert signal.signal(number, before) is signal.default_int_handler
    assert float(ws.Checkpoints(tmp_path).load(5, like=number_state()).model["w"]) == -5
    assert f"stopped by {number.name} after step 5, and saved in {tmp_path}" in capsys.readouterr().out


def test_tagging_the_result_of_a_fit_keeps_its_scores_and_its_position(tmp_path):
    def fit(folder, epochs):
        trainer = quiet(checkpoints=folder, metadata={"data": "points"})
        return trainer.fit(busy_state(), shuffled(), epochs=epochs, validation=[points(4)])

    state, history = fit(tmp_path, 1)
    checkpoints = ws.Checkpoints(tmp_path)
    checkpoints.save(state, tags="final", metrics={"test": 1})
    info = checkpoints.info("final")
    assert (info.metrics["val/loss"], info.metrics["test"]) == (history[0]["val/loss"], 1)
    assert info.metadata == {"data": "points"}
    assert bits(fit(tmp_path, 2)) == bits(fit(None, 2))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("by_hand", [2, 5], ids=["before the trainer's first", "after it"])
def test_a_callbacks_own_save_does_not_disturb_a_resume(tmp_path, by_hand):
    def fit(*callbacks):
        trainer = quiet(echo_loss, checkpoints=checkpoints, checkpoint_every=4, callbacks=callbacks)
        return trainer.fit(number_state(), numbers(*range(7)), epochs=1)

    checkpoints = ws.Checkpoints(tmp_path, keep_last=1)
    with pytest.raises(ZeroDivisionError):
        fit(At(by_hand, lambda loop: checkpoints.save(loop.state, tags="mine")), At(by_hand + 1, lambda loop: 1 / 0))
    state, history = fit(recorder := Recorder())
    assert recorder.losses == list(range(by_hand // 4 * 4, 7))
    assert (float(state.model["w"]), history) == (-7, [{"epoch": 1, "step": 7, "train/loss": 3}])
    assert float(checkpoints.load("mine", like=state).model["w"]) == -by_hand


def test_the_trainer_warns_when_it_replaces_a_callbacks_other_weights(tmp_path):
    other = At(1, lambda loop: ws.Checkpoints(tmp_path).save(number_state(1, 9.0), tags="averaged"))
    with pytest.warns(UserWarning, match="replaces other weights"):
        quiet(echo_loss, checkpoints=tmp_path, callbacks=[other]).fit(number_state(), numbers(0), epochs=1)
