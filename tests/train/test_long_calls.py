"""A signal does not wait for the end of a long call of many steps, and loses none of the steps that were taken."""

import signal

import numpy as np
import pytest

import wholestep as ws
from tests.train.problems import Counting, bits, echo_loss, number_state, quiet
from wholestep import data
from wholestep.train import _steps

STEPS = 200
ROWS = np.arange(STEPS, dtype=np.float32)[:, None]


class Nested(Counting):
    def state_dict(self):
        return {"inner": super().state_dict()}

    def load_state_dict(self, state):
        super().load_state_dict(state["inner"])


SOURCES = {
    "data.batches": lambda: data.batches((ROWS[:, 0],), 1, shuffle=True),
    "a list": lambda: list(ROWS),
    "a flat state_dict": Counting,
    "a nested state_dict": Nested,
    "Python numbers": lambda: [(row, 1.0) for row in ROWS],
}


def loss(model, values, scale=1.0):
    return echo_loss(model, values * scale + model["w"] / 64)


@pytest.mark.parametrize("source", SOURCES)
def test_a_long_call_stops_after_the_step_and_resumes_to_the_same_bits(source, tmp_path, monkeypatch):
    def fit(signal_at=None, **options):
        def rate(batch, epoch):
            if batch == signal_at:
                signal.raise_signal(signal.SIGTERM)
            return 1 / (batch + 1)

        trainer = quiet(loss, steps_per_call=10**6, **options)
        return trainer.fit(number_state(), SOURCES[source](), max_steps=STEPS, learning_rate=rate)

    expected, history = fit()
    monkeypatch.setattr(_steps, "_SECONDS_PER_RUN", 1e-12)  # every step now counts as long
    with pytest.raises(SystemExit):
        fit(signal_at=9, checkpoints=tmp_path)
    assert ws.Checkpoints(tmp_path).load(like=number_state()).step == (65 if "nested" in source else 10)
    resumed, later_history = fit(checkpoints=tmp_path)
    assert (bits(resumed), later_history) == (bits(expected), history)


def test_a_call_that_is_run_in_parts_compiles_once_and_is_still_one_call(monkeypatch):
    monkeypatch.setattr(_steps, "_SECONDS_PER_RUN", 1e-12)
    programs, make = [], _steps._train_step
    monkeypatch.setattr(_steps, "_train_step", lambda *form: programs.append(form) or make(*form))

    class Lengths(ws.train.Callback):
        def on_batch_end(self, loop):
            lengths.append(len(loop.losses))

    lengths = []
    quiet(loss, steps_per_call=50, callbacks=[Lengths()]).fit(number_state(), list(ROWS), epochs=1)
    assert (len(programs), lengths) == (1, [50] * 4)
