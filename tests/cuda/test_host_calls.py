"""The programs that need the host while they run: while loops, host calls, and loops that a signal stops."""

import pytest

import wholestep as ws
from tests.transforms.test_callbacks import (
    printed,
    test_a_bad_index_ends_a_while_loop_that_would_otherwise_never_end,
    test_a_callback_may_call_the_function_that_called_it,
    test_a_callback_runs_in_loops_and_branches_and_not_if_it_is_unused,
    test_a_callback_takes_and_gives_trees_of_numpy_arrays,
    test_a_print_comes_before_a_later_bad_index_and_not_after_an_earlier_one,
    test_an_exception_comes_out_as_it_is_and_leaves_donated_state,
    test_loops_print_at_each_iteration_and_branches_only_when_taken,
)
from tests.transforms.test_interrupts import LOOPS, readable, start
from tests.transforms.test_while_loop import test_each_example_has_its_own_number_of_iterations

# pytest collects the imported tests again here, where `device` is the GPU.
# ruff: noqa: F401


@pytest.fixture
def device(cuda):
    return cuda


def test_the_host_stays_close_behind_a_long_loop_so_that_a_signal_can_stop_it(double, monkeypatch):
    """The double runs kernels inside Python callbacks, where a real signal would be lost."""
    from wholestep._backends.cuda.context import Context

    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr("wholestep._backends.cuda.kernels.MAX_NODES", 8)
    state = start("cuda")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Context, "finish", interrupt)
        ws.jit(LOOPS["scan"], donate=0)(state)
    assert double.calls["cuGraphLaunch"] <= 2
    assert readable(state) is None
