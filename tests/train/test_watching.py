"""Callbacks that watch a score, and the explanation of a loss that is not finite."""

import numpy as np
import pytest

import wholestep as ws
from tests.train.problems import bits, echo_loss, numbers, quiet
from wholestep import optim, train

SCORES = [5.0, 4.0, 4.5, 3.9999, 6.0, 3.0, 3.5, 3.5, 3.5, 3.5, 3.5, 3.5, 3.5]


class Scripted(train.Callback):
    """Gives each epoch its score, and notes the weight and the rate of its step."""

    def __init__(self):
        self.rates = []

    def on_epoch_end(self, loop):
        loop.results |= {"score": SCORES[loop.epoch - 1], "w": float(loop.state.model["w"])}
        self.rates += loop._rates


def fit(callback, optimizer, epochs, folder=None, dtype=None, **options):
    trainer = quiet(echo_loss, callbacks=[script := Scripted(), callback], checkpoints=folder, device="interpreter")
    state = ws.TrainState.create({"w": ws.zeros(())}, optimizer, dtype=dtype)
    return *trainer.fit(state, numbers([1]), epochs=epochs, **options), script.rates


@pytest.mark.parametrize(
    "options",
    [
        {"patience": 1},
        {"patience": 0, "factor": 0.5, "cooldown": 2, "min_lr": 0.2},
        {"patience": 2, "threshold": 1.5, "threshold_mode": "abs"},
        {"patience": 3, "mode": "max"},
    ],
    ids=str,
)
def test_the_plateau_callback_gives_pytorchs_rates(options, torch):
    theirs = torch.optim.SGD([torch.zeros(1)], 1.0)
    scheduler, expected = torch.optim.lr_scheduler.ReduceLROnPlateau(theirs, **options), []
    for score in SCORES:
        expected.append(theirs.param_groups[0]["lr"])
        scheduler.step(score)
    assert fit(train.ReduceLROnPlateau("score", **{"mode": "min"} | options), optim.sgd(1.0), 13)[2] == pytest.approx(
        expected
    )


@pytest.mark.parametrize("by_function", [False, True])
def test_a_schedule_goes_on_after_a_cut_and_after_a_resume(by_function, tmp_path):
    def run(epochs, folder=None):
        plateau = train.ReduceLROnPlateau("score", mode="min", factor=0.5, patience=0, cooldown=1)
        options = {"learning_rate": lambda batch, epoch: 1 / epoch} if by_function else {}
        return fit(plateau, optim.sgd(lambda step: 1 / (step + 1)), epochs, folder, **options)

    unbroken, _, rates = run(8)
    assert np.multiply(rates, range(1, 9)) == pytest.approx([1, 1, 1, 0.5, 0.5, 0.25, 0.25, 0.125])
    run(3, tmp_path)
    assert bits(run(8, tmp_path)[0]) == bits(unbroken)


@pytest.mark.parametrize("dtype", [None, ws.bfloat16])
def test_early_stopping_hands_back_the_best_weights_across_a_resume(dtype, tmp_path):
    def run(epochs, **options):
        stopping = train.EarlyStopping("score", mode="min", patience=3, min_delta=0.01, **options)
        state, history, _ = fit(stopping, optim.sgd(1.0), epochs, tmp_path, dtype)
        return float(state.model["w"]), [row["w"] for row in history]

    assert run(3, restore_best_weights=True) == (-2, [-1, -2, -3])
    for _ in range(2):  # the second finds the fit over
        assert run(13, restore_best_weights=True) == (-2, [-1, -2, -3, -4, -5])
    assert run(13)[0] == -5


@ws.custom_jvp
def with_slope(w, slope):
    return w


with_slope.defjvp(lambda primals, tangents: (primals[0], tangents[0] * primals[1].mean()))


def squared_error(model, x, extra):
    """A NaN in y spoils only the gradient, and the mask's infinities are harmless."""
    return (ws.square(with_slope(model, extra["y"]) * x - 1) * ws.exp(extra["mask"])).mean()


@pytest.mark.parametrize("steps_per_call", [1, 4])
@pytest.mark.parametrize(
    "spoiled, rate, saves, message",
    [
        ("x", 0.01, False, r"at step 5,.* batch of step 5 holds NaN in its item 0, first at index \(1,\)"),
        ("y", 0.01, False, r"at step 6,.* batch of step 5 holds NaN in its item 1 \(y\)"),
        ("y", 0.01, True, r"not saved.* batch of step 5 holds NaN"),
        (None, 1e6, False, "Lower the learning rate"),
    ],
)
def test_a_nan_is_blamed_on_the_data_only_if_it_came_with_them(spoiled, rate, saves, message, steps_per_call, tmp_path):
    x, y, mask = np.ones((8, 2), np.float32), np.ones((8, 2), np.float32), np.float32([-np.inf, 0])
    if spoiled:
        {"x": x, "y": y}[spoiled][4, 1] = np.nan
    saving = {"checkpoints": tmp_path, "checkpoint_every": 5} if saves else {}
    trainer = quiet(squared_error, steps_per_call=steps_per_call, device="interpreter", **saving)
    batches = [(a, {"y": b, "mask": mask}) for a, b in zip(x, y, strict=True)]
    with pytest.raises(ws.NonFiniteError, match=message) as caught:
        trainer.fit(ws.TrainState.create(ws.zeros(()), optim.sgd(rate)), batches, epochs=1)
    assert ("learning rate" in str(caught.value)) == (spoiled is None)
