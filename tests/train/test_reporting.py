import re
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import wholestep as ws
from tests.train.problems import At, Counting, busy_state, echo_loss, number_state, numbers, points, quiet, shuffled
from wholestep import optim, track
from wholestep.train import Progress, _fit
from wholestep.train._console import duration


def test_a_pipe_gets_plain_lines(capsys):
    ws.Trainer(echo_loss).fit(
        number_state(), numbers(1, 2, 6), epochs=2, validation=numbers(7), eval_every=2, log_every=4
    )
    pace = r"  [\d,]+ examples/s"
    expected = [
        r"step 2  val loss: 7.00000",
        rf"epoch 1/2  step 3  train loss: 3.00000  val loss: 7.00000{pace}  \S+ left",
        rf"step 4  loss: 2.50000{pace}  \S+ left",
        r"step 4  val loss: 7.00000",
        rf"epoch 2/2  step 6  train loss: 3.00000  val loss: 7.00000{pace}",
        r"6 steps in [\dms. ]+",
    ]
    for pattern, line in zip(expected, capsys.readouterr().out.splitlines(), strict=True):
        assert re.fullmatch(pattern, line)


def test_a_terminal_also_gets_the_compile_time_and_a_bar(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setenv("NO_COLOR", "1")
    progress = Progress(unit="rows", line=lambda loop: f"done {loop.epoch}")
    ws.Trainer(echo_loss, progress=progress).fit(number_state(), numbers(1, 2), epochs=2)
    out = capsys.readouterr().out
    assert re.search(r"epoch 1/2  ━{10} {10}  loss 1.0000", out)
    assert re.search(r"epoch 1/2  ━{20}  loss 2.0000  [\d,]+ rows/s  \S+ left", out)
    left_on_screen = [line.rpartition("\r\x1b[2K")[2] for line in out.split("\n")]
    assert left_on_screen[0].startswith("compiled and took the first step in")
    assert left_on_screen[1:3] == ["done 1", "done 2"]


@pytest.mark.parametrize("steps_per_call", [1, 5])
def test_a_step_in_the_rate_is_announced_and_a_smooth_schedule_is_not(capsys, steps_per_call):
    def rate_lines(schedule):
        state = ws.TrainState(number_state().model, optim.sgd(schedule))
        ws.Trainer(echo_loss, steps_per_call=steps_per_call).fit(state, Counting(), max_steps=15)
        return [line for line in capsys.readouterr().out.splitlines() if "rate" in line]

    assert rate_lines(lambda step: ws.where((step >= 5) & (step < 9), 0.1, 1.0)) == [
        "learning rate down from 1 to 0.1 at step 6",
        "learning rate up from 0.1 to 1 at step 10",
    ]
    assert rate_lines(lambda step: 1 / (1 + step)) == []


def test_the_speed_leaves_out_compiling_and_callbacks(monkeypatch):
    class Clock:
        """The loss advances it without reading it, since a change to what a step reads makes it compile again."""

        def perf_counter(self):
            return sum(elapsed)

        def advance(self, seconds):
            record(seconds)
            return 1

    elapsed = []
    record = elapsed.append
    monkeypatch.setattr(_fit, "time", clock := Clock())
    speeds = []
    callbacks = [At(2, lambda loop: clock.advance(50)), At(4, lambda loop: speeds.append(loop.examples_per_second))]
    trainer = quiet(lambda model, x: clock.advance(100) * echo_loss(model, x), callbacks=callbacks)
    trainer.fit(number_state(), numbers(*[[0] * 8] * 4), epochs=1, learning_rate=lambda batch, epoch: clock.advance(2))
    assert speeds == [4]


def test_durations_have_two_units():
    assert [duration(s) for s in (3.24, 59.96, 247, 7500)] == ["3.2s", "1m 00s", "4m 07s", "2h 05m"]


@pytest.mark.parametrize("steps_per_call", [1, 3])
def test_a_run_gets_every_loss_each_epoch_the_scores_and_the_speed(steps_per_call):
    with track.start("test", monitor=False) as run:
        trainer = quiet(run=run, steps_per_call=steps_per_call)
        _, history = trainer.fit(busy_state(), shuffled(), epochs=2, validation=[points()], eval_every=9)
    record = track.get_run(run.id)
    losses = record.history("train/loss")
    assert_array_equal(losses.steps, range(1, 13))
    assert_array_equal(record.history("train/loss_avg").values, [row["train/loss"] for row in history])
    assert losses.values[6:].mean() == pytest.approx(history[1]["train/loss"])
    assert_array_equal(record.history("epoch").values, [1, 2])
    assert_array_equal(record.history("val/accuracy").steps, [6, 9, 12])
    assert record.summary["perf/step_ms"] * record.summary["perf/examples_per_sec"] == pytest.approx(4000)
    assert record.summary["train/learning_rate"] == pytest.approx(0.05 / 12)


@pytest.mark.parametrize("steps_per_call", [1, 3])
def test_an_interval_prints_the_loss_of_its_batches_taken_as_one(capsys, steps_per_call):
    batches = [np.float32(rows) for rows in ([1, 1, 1], [5], [3], [7])]
    trainer = ws.Trainer(lambda model, x: (x + 0 * model["w"]).mean(), steps_per_call=steps_per_call)
    trainer.fit(number_state(), batches, epochs=1, log_every=2)
    assert re.findall(r"(?m)^step \d  loss: (\S+)", capsys.readouterr().out) == ["2.00000", "5.00000"]
