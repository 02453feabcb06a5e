"""Which calls are compiled when shapes or values keep changing."""

import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import wholestep.torch
from tests.torch.test_jit import batch, run, training
from tests.torch.twins import Twins
from wholestep.torch import _economy


def test_a_steady_shape_is_compiled_at_once_and_varied_shapes_only_when_that_repays():
    steady, varied = (Twins(training(), strict=False) for _ in range(2))
    with warnings.catch_warnings(action="error"):
        for rows in np.random.default_rng(0).integers(2, 31, 60).tolist():
            varied(*batch(rows))
        assert (run(steady, 5).compiled_calls, varied.compiles) == (2, 0)


@pytest.fixture
def cheap_compiles(monkeypatch):
    """Small models then behave as large ones do."""
    monkeypatch.setattr(_economy, "_EAGER_SECONDS_PER_OPERATION", 2e-2)


def test_each_of_several_shapes_is_compiled_in_a_long_run(cheap_compiles):
    compiled = wholestep.torch.jit(lambda x: x.sin().sum(), device="interpreter")
    for number in range(600):
        compiled(torch.ones(1 + number % 4))
    assert compiled._economy.compiles == 4


@pytest.mark.parametrize("scheduled", [False, True])
def test_the_update_is_compiled_once_for_every_shape(cheap_compiles, scheduled):
    def make():
        model = nn.Linear(4, 3)
        optimizer = torch.optim.AdamW(model.parameters(), 0.05)
        scheduler = scheduled and torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)

        def step(x, y):
            optimizer.zero_grad()
            (loss := F.cross_entropy(model(x), y)).backward()
            optimizer.step()
            if scheduled:
                scheduler.step()
            return loss.item()

        return step, model, optimizer

    twins = Twins(make, strict=False)
    fields = vars(twins.actual[1])
    wrapper = fields.get("step")
    for rows in range(2, 42):
        twins(*batch(rows))
    updates = twins.compiled._update._economy
    assert (twins.compiles, updates.compiles) == (0, 1) and updates.compiled_calls > 15
    with pytest.raises(IndexError):
        twins.compiled(torch.ones(50, 4), torch.full((50,), 9))
    assert fields.get("step") is wrapper


def test_a_value_that_keeps_changing_a_shape_is_not_compiled_for_without_end():
    compiled = wholestep.torch.jit(lambda x, n: x[:n].sum(), device="interpreter")
    for count in range(90):
        assert compiled(torch.ones(30), torch.tensor(count // 3)) == count // 3
    assert compiled._economy.compiles <= 10


def simulated(lengths, *, actual_compile):
    """After each call of a step that costs what MiniLM's does, the time so far as a share of PyTorch's."""
    economy = _economy.Economy()
    economy.work = work = _economy.Work(1)
    work.rest, work.updates = _economy.Cost(0.05, 0.01, 3.0), {"AdamW": _economy.Cost(0.1, 0, 3.0)}
    missed, compiled, ours, theirs = dict.fromkeys(lengths, 0), set(), [], []
    for length in lengths:
        economy.calls += 1
        economy.size += length
        rest, update, compiling = work.rest.eager(1, length), 0.1, 0.0
        theirs.append(rest + update)
        if length in compiled:
            economy.compiled_calls += 1
            economy.compiled_size += length
            rest, update = rest * 0.75, update * 0.4
        else:
            missed[length] += 1
            if economy.repays(missed[length], length):
                compiled.add(length)
                economy.recordings += 1
                compiling = 6.0
            elif economy.calls_with_updates is not None:
                economy.calls_with_updates += 1
                update *= 0.4
            elif economy.updates_repay():
                economy.calls_with_updates, compiling = 0, 3.0
        ours.append(rest + update + compiling * actual_compile)
    return np.cumsum(ours) / np.cumsum(theirs)


@pytest.mark.parametrize("actual_compile", [0.5, 1, 1.5])
def test_29_lengths_never_cost_a_tenth_more_even_if_compiling_was_misjudged(actual_compile):
    shares = simulated(np.random.default_rng(0).integers(16, 45, 12_000).tolist(), actual_compile=actual_compile)
    assert shares.max() < 1.1 and shares[700] < 1 and shares[-1] < 0.85
