"""A GPU never stores the rows that a bag sums, nor their gradient, however many pages the arrays take."""

import pytest

import wholestep as ws
from tests.gpu.cases import assert_agrees, places, whole
from tests.nn.bags import BAGS, gradients, plan_of, tangent
from tests.nn.reference import cases
from wholestep._backends.gpu.program import Limits
from wholestep._backends.gpu.schedule import schedule
from wholestep._backends.webgpu.compiler import compile_plan
from wholestep._backends.webgpu.limits import AdapterLimits

PAGE = 2**16
SMALL_PAGES = AdapterLimits(binding_bytes=PAGE, buffer_bytes=PAGE)
WIDTH = 256
ROWS_IN_A_PAGE = PAGE // (4 * WIDTH)

derivatives = pytest.mark.parametrize("derivative", [gradients, tangent])
paged = pytest.mark.parametrize(
    "table_pages, batch_pages", [(9, 1), (1, 5), (4, 4)], ids=["large table", "large batch", "both large"]
)


def operands(table_pages, batch_pages, active):
    rows, batch = table_pages * ROWS_IN_A_PAGE - 1, batch_pages * ROWS_IN_A_PAGE - 3
    return whole(rows, WIDTH), places(rows, batch, active), whole(batch, active)


def assert_holds_no_rows(program, indices):
    """All its scratch buffers together are counted, so that storing the rows a piece at a time would show too."""
    assert sum(buffer.size for buffer in program.scratch) < indices.size * WIDTH / 2


def descent(bag):
    def step(table, indices):
        factors = (indices % 3).astype(ws.float32)
        loss, grad = ws.value_and_grad(lambda table: (bag(table, indices, factors) ** 2).mean())(table)
        return table - grad, loss

    return step


@cases(BAGS)
def test_a_bag_of_rows_and_its_gradient_need_no_room_for_every_row(case):
    batch, active, width = 512, 32, 128
    plan = plan_of(descent(case), whole(769, width), places(769, batch, active), donate=0)
    for program in (schedule(plan, Limits()), compile_plan(plan, AdapterLimits(), "vulkan").program):
        assert max(buffer.size for buffer in program.scratch) <= batch * active * width / 16


def test_a_bag_of_rows_and_its_gradient_agree_with_the_interpreter(webgpu):
    assert_agrees(webgpu, descent(BAGS["padded mean"]), (whole(30, 9), places(30, 50, 7)), donate=0)


@derivatives
@cases(BAGS)
def test_the_schedules_store_no_rows(case, derivative):
    table, indices, factors = operands(4, 8, active=32)
    assert_holds_no_rows(schedule(plan_of(derivative(case), table, indices, factors), Limits()), indices)


@paged
@derivatives
@cases(BAGS)
def test_arrays_of_many_pages_need_no_stored_rows(case, derivative, table_pages, batch_pages):
    table, indices, factors = operands(table_pages, batch_pages, active=128)
    plan = plan_of(derivative(case), table, indices, factors)
    assert_holds_no_rows(compile_plan(plan, SMALL_PAGES, "vulkan").program, indices)


@pytest.mark.slow
@paged
@derivatives
@cases(BAGS)
def test_arrays_of_many_pages_agree_with_the_interpreter(case, derivative, table_pages, batch_pages, webgpu_within):
    assert_agrees(webgpu_within(SMALL_PAGES), derivative(case), operands(table_pages, batch_pages, active=11))


def test_a_step_on_a_table_of_many_pages_updates_it_in_place(webgpu_within):
    def step(table, indices, factors):
        of_table, of_factors = gradients(BAGS["padded and weighted"])(table, indices, factors)
        return table - of_table, of_factors

    assert_agrees(webgpu_within(SMALL_PAGES), step, operands(4, 4, active=7), donate=0)
