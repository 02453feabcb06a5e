"""Every GPU schedule, and random programs."""

import collections
from functools import partial

import pytest

from tests.fuzz.check import check, minimise, report
from tests.fuzz.generate import for_each_program
from tests.gpu.cases import CASES, IN_PLACE, assert_agrees
from wholestep._backends import devices

QUICK = {
    "sums along rows",
    "edge tiles",
    "vector loads",
    "split product",
    "convolution",
    "sorted scatter",
    "running totals",
    "branches",
    "remat",
}


@pytest.mark.parametrize("name", [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in CASES])
def test_each_schedule_agrees_with_the_interpreter(name, cuda):
    assert_agrees(cuda, *CASES[name])


@pytest.mark.parametrize("name", [pytest.param(x, marks=[pytest.mark.slow] * (n > 0)) for n, x in enumerate(IN_PLACE)])
def test_a_row_sees_the_old_value_of_what_its_kernel_updates(name, cuda):
    assert_agrees(cuda, *IN_PLACE[name], donate=0)


def fuzz(device, counts, seed):
    """Check programs, and count what they reached."""
    run, reached = partial(check, backend=devices.backend(device)), collections.Counter()

    def visit(program):
        outcome = run(program)
        if outcome.kind:
            pytest.fail(report(*minimise(program, outcome, run), device), pytrace=False)
        assert "refused" not in outcome.features, program.source
        reached.update(outcome.features)

    for scale, count in counts.items():
        for_each_program(visit, count, seed, [scale])
    return reached


def test_random_programs_agree_with_float64(cuda):
    assert fuzz(cuda, {"small": 6, "odd": 4}, seed=0).keys() >= {"donation", "grad"}


@pytest.mark.slow
def test_more_random_programs_agree_with_float64(cuda):
    assert fuzz(cuda, {"small": 20, "odd": 20, "large": 2}, seed=1).keys() >= {"donation", "grad", "update"}
