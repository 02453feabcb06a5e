"""What compiling does for a sum of a table's rows."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import wholestep as ws
from tests.nn.bags import BAGS, gradients, plan_of, tangent
from tests.nn.reference import assert_close, cases, integers, normal
from wholestep import nn

TABLE, INDICES, FACTORS = normal(50, 64), integers(50, 2048, 32), normal(2048, 32)


@pytest.mark.parametrize("dtype", [ws.float32, ws.bfloat16], ids=str)
@pytest.mark.parametrize("width", [8, 64])
@cases(BAGS)
def test_the_rows_of_a_bag_are_never_stored(case, width, dtype):
    table, factors = ws.zeros((50, width), dtype=dtype), ws.asarray(FACTORS, dtype=dtype)
    for derivative in (gradients, tangent):
        plan = plan_of(derivative(case), table, INDICES, factors)
        assert max(buffer.size for kernel in plan.kernels for buffer in kernel.writes) <= INDICES.size * width / 8


@cases(BAGS)
def test_the_cpu_needs_no_room_for_the_rows_of_a_bag(case):
    plan = ws.explain(ws.jit(gradients(case), device="cpu"), TABLE, INDICES, FACTORS).plan
    scratch = int(re.search(r"scratch: ([\d,]+) bytes", plan)[1].replace(",", ""))
    assert scratch < TABLE[INDICES].nbytes / 8


@pytest.mark.parametrize("derivative", [gradients, tangent])
@cases(BAGS)
def test_rows_that_are_gathered_again_give_the_same_derivatives(case, derivative, device):
    table, indices, factors = TABLE[:, :5], INDICES[:41, :7], FACTORS[:41, :7]
    expected = derivative(case)(ws.asarray(table, dtype=ws.float64), indices, ws.asarray(factors, dtype=ws.float64))
    for result, wanted in zip(ws.jit(derivative(case), device=device)(table, indices, factors), expected, strict=True):
        assert_close(result, wanted)


@pytest.mark.parametrize("bags", [5, 200], ids=["fewer bags than rows", "more bags than rows"])
def test_padding_is_left_out_even_where_it_is_not_finite(bags, device):
    def sums_and_gradients(table, factors, cotangent):
        def bag(table, factors):
            return nn.embedding_bag(indices, table, mode="sum", per_sample_weights=factors, padding_idx=3)

        y, back = ws.vjp(bag, table, factors)
        return y, *back(cotangent)

    table, indices, cotangent = TABLE.copy(), INDICES[:bags].copy(), np.ones((bags, 64), np.float32)
    table[3], indices[:, 0], indices[0], cotangent[0] = np.nan, 3, 3, np.inf
    counts = (indices[..., None] == np.arange(50)).sum(axis=1) * (np.arange(50) != 3)
    for factors in (None, np.where(indices == 3, np.inf, 1).astype(np.float32)):
        y, of_table, of_factors = ws.jit(sums_and_gradients, device=device)(table, factors, cotangent)
        assert_close(y, counts @ TABLE.astype(np.float64))
        assert_array_equal(of_table, np.broadcast_to(counts.sum(axis=0)[:, None], TABLE.shape))
    assert_close(of_factors, np.where(indices == 3, 0, TABLE.sum(axis=1, dtype=np.float64)[indices]))


@pytest.mark.parametrize("bags, beforehand", [(2048, True), (1, False)])
def test_a_table_is_mapped_beforehand_only_if_it_is_read_many_times_over(bags, beforehand):
    plan = plan_of(lambda table, i: (table * 2)[i].sum(axis=1), TABLE, INDICES[:bags])
    assert any(buffer.size == TABLE.size for kernel in plan.kernels for buffer in kernel.writes) == beforehand


def test_a_large_batch_of_bags_tests_no_row_for_padding():
    plan = plan_of(lambda table, i: nn.embedding_bag(i, table, mode="sum", padding_idx=3), TABLE, INDICES)
    assert sum(kernel.flops for kernel in plan.kernels) < 1.1 * INDICES.size * TABLE.shape[1]


@pytest.fixture
def _threads_restored():
    before = ws.get_num_threads()
    yield
    ws.set_num_threads(before)


@pytest.mark.usefixtures("_threads_restored")
def test_a_bags_gradient_has_the_same_bits_at_any_thread_count():
    function, results = gradients(BAGS["padded mean"]), []
    for threads in (1, 2, 3):
        ws.set_num_threads(threads)
        results.append(np.asarray(ws.jit(function, device="cpu")(TABLE, INDICES, FACTORS)[0]))
    assert_array_equal(results[1:], [results[0]] * 2)
    assert_close(results[0], ws.jit(function, device="interpreter")(TABLE.astype("float64"), INDICES, FACTORS)[0])
