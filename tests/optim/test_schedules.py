import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

import wholestep as ws
from tests.nn.reference import cases
from wholestep import optim


def wave(first, last, share):
    return last + (first - last) * (1 + math.cos(math.pi * min(share, 1))) / 2


FORMULAS = {
    "constant": (optim.constant_schedule(0.3), lambda t: 0.3),
    "linear": (optim.linear_schedule(1, 0.2, 10, 5), lambda t: np.interp(t, [5, 15], [1, 0.2])),
    "linear-no-steps": (optim.linear_schedule(1, 0.2, 0), lambda t: 1),
    "piecewise": (optim.piecewise_constant_schedule(2, {9: 3, 4: 0.5}), lambda t: 2 if t < 4 else 1 if t < 9 else 3),
    "step": (optim.step_decay(2, 7, 0.5), lambda t: 2 * 0.5 ** (t // 7)),
    "exponential": (
        optim.exponential_decay(2, 4, 0.5, 3, end_value=0.1),
        lambda t: max(0.1, 2 * 0.5 ** (max(t - 3, 0) / 4)),
    ),
    "cosine": (optim.cosine_decay_schedule(2, 20, 0.1), lambda t: wave(2, 0.2, t / 20)),
    "one-cycle": (
        optim.cosine_onecycle_schedule(20, 5, 0.25, 10, 100),
        lambda t: wave(0.5, 5, t / 5) if t < 5 else wave(5, 0.005, (t - 5) / 15),
    ),
    "warm-up": (optim.warmup_constant_schedule(0, 2, 8), lambda t: min(t / 4, 2)),
    "warm-up-cosine": (
        optim.warmup_cosine_decay_schedule(0, 2, 4, 24, 0.5),
        lambda t: t / 2 if t < 4 else wave(2, 0.5, (t - 4) / 20),
    ),
    "joined": (
        optim.join_schedules([lambda t: t + 1, optim.constant_schedule(9), lambda t: 2 * t], [3, 10]),
        lambda t: t + 1 if t < 3 else 9 if t < 10 else 2 * (t - 10),
    ),
}


def test_schedules_follow_their_formulas_when_compiled(device):
    rates = ws.jit(lambda t: {name: case[0](t) for name, case in FORMULAS.items()}, device=device)
    for step in [*range(30), 2**31 - 1]:
        for name, rate in rates(step).items():
            if step < 30 or name != "joined":
                assert_allclose(rate, FORMULAS[name][1](step), rtol=2e-6, err_msg=f"{name} at {step}")


@cases(FORMULAS)
def test_an_optimiser_takes_the_rate_of_the_updates_so_far(case):
    sgd, one = optim.sgd(case[0]), ws.ones(())
    state = sgd.init(one)
    for step in range(6):
        assert_allclose(optim.learning_rate(sgd, state), case[1](step), rtol=2e-6)
        update, state = sgd.update(one, state)
        assert_allclose(-update, case[1](step), rtol=2e-6)


@pytest.mark.parametrize(
    "schedule, name, options",
    [
        (optim.step_decay(1, 4, 0.3), "StepLR", (4, 0.3)),
        (optim.piecewise_constant_schedule(1, {3: 0.1, 8: 0.1}), "MultiStepLR", ([3, 8],)),
        (optim.exponential_decay(1, 1, 0.9), "ExponentialLR", (0.9,)),
        (optim.cosine_decay_schedule(1, 12, 0.1), "CosineAnnealingLR", (12, 0.1)),
        (optim.linear_schedule(0.25, 1, 5), "LinearLR", (0.25, 1, 5)),
    ],
)
def test_a_schedule_gives_the_rates_of_pytorchs(schedule, name, options, torch):
    optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
    scheduler = getattr(torch.optim.lr_scheduler, name)(optimizer, *options)
    for step in range(13):
        assert_allclose(schedule(step), scheduler.get_last_lr()[0], rtol=2e-6)
        optimizer.step()
        scheduler.step()


def test_a_slow_decay_stays_accurate_over_a_million_steps():
    assert_allclose(optim.exponential_decay(1, 1, 0.999999)(10**6), 0.999999 ** (10**6), rtol=1e-6)


def test_a_schedule_by_epoch_is_pytorchs_scheduler_stepped_after_each_epoch(torch):
    theirs = torch.optim.SGD([torch.zeros(1)], 1.0)
    scheduler, expected = torch.optim.lr_scheduler.StepLR(theirs, 2, 0.7), []
    for _ in range(5):
        expected += scheduler.get_last_lr() * 3
        theirs.step()
        scheduler.step()
    assert optim.by_epoch(optim.step_decay(1.0, 2, 0.7), 3)(ws.arange(15)).tolist() == pytest.approx(expected)
