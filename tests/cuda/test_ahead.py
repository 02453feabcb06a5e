"""Running ahead on CUDA, where the double does no work until the host waits for it."""

import pytest

from tests.gpu.test_ahead import (
    batches,
    leads,
    test_a_bad_label_gives_the_same_error_and_last_good_state,
    test_no_step_is_taken_after_a_loss_that_is_not_finite,
)
from tests.train.problems import plain_state, quiet
from wholestep.train import _fit

# pytest collects the imported tests again here, where `gpu` is CUDA.
# ruff: noqa: F401, F811

pytestmark = pytest.mark.slow


@pytest.fixture
def gpu(cuda):
    return cuda


def test_the_next_step_is_still_waiting_on_the_device_when_a_loss_has_been_read(double, leads, monkeypatch):
    from tests.cuda.double.state import Stream

    waiting, step = [], _fit.Fit._step

    def watched(*arguments):
        step(*arguments)
        waiting.append(any(stream.done < stream.queued - 5 for stream in double.existing(Stream)))

    monkeypatch.setattr(_fit.Fit, "_step", watched)
    quiet(device="cuda").fit(plain_state(), batches(6), epochs=1)
    assert waiting == [False, False, True, True, True, False]
