import pytest

from tests.gpu.cases import CASES, IN_PLACE, assert_agrees


@pytest.mark.parametrize("name", CASES)
def test_each_schedule_agrees_with_the_interpreter(name, webgpu):
    assert_agrees(webgpu, *CASES[name])


@pytest.mark.parametrize("name", IN_PLACE)
def test_a_row_sees_the_old_value_of_what_its_kernel_updates(name, webgpu):
    assert_agrees(webgpu, *IN_PLACE[name], donate=0)
