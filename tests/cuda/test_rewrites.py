"""The programs that some target rewrites, and the transforms that the other devices are held to."""

import pytest

from tests.array.test_linalg import test_matrices_with_no_answer_give_nan
from tests.gpu.test_rewrites import test_bfloat16_products_round_their_operands, test_it_agrees_with_the_interpreter
from tests.transforms.test_remat import test_dropout_keeps_its_mask_and_batch_norm_updates_once
from tests.transforms.test_switch import test_a_branch_that_is_not_taken_checks_no_index_and_leaks_no_nan
from tests.transforms.test_while_loop import test_a_finished_example_checks_no_index_and_leaks_no_nan

# pytest collects the imported tests again here, where `gpu` and `device` are CUDA.
# ruff: noqa: F401

pytestmark = pytest.mark.slow


@pytest.fixture
def gpu(cuda):
    return cuda


@pytest.fixture
def device(cuda):
    return cuda
