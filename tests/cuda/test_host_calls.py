"""The programs that need the host while they run: while loops, host calls, and loops that a signal stops."""

import pytest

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
from tests.transforms.test_interrupts import test_a_loop_that_checks_an_index_leaves_its_donated_state_readable
from tests.transforms.test_while_loop import test_each_example_has_its_own_number_of_iterations

# pytest collects the imported tests again here, where `device` is the GPU.
# ruff: noqa: F401


@pytest.fixture
def device(cuda):
    return cuda
