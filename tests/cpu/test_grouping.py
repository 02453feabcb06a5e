import numpy as np
import pytest

import wholestep as ws
from tests.cpu.programs import AVX2, assert_exact, lowered, small_integers
from wholestep._backends.cpu.schedule import cpu_plan
from wholestep._backends.cpu.steps import Group
from wholestep._compiler.plan import all_steps


def groups(function, *arguments, **options):
    program = lowered(function, *arguments, **options)
    return [step for step in all_steps(cpu_plan(program.graph, program.donated, AVX2).steps) if isinstance(step, Group)]


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_independent_kernels_share_a_join_and_each_task_runs_once(threads, monkeypatch):
    def function(arrays):
        return [x + 1 for x in arrays]

    monkeypatch.setattr("wholestep._base.settings._threads", threads)
    arrays = [small_integers(size) for size in (300_001, 5, 70_003, 11, 999)]
    assert [len(group.body) for group in groups(function, arrays, donate=0)] == [5]
    assert "shared join" in assert_exact(function, arrays, donate=0)


def test_a_kernel_never_joins_one_that_it_reads_from_or_overwrites_for():
    def function(w, x, y):
        hidden = x @ w
        return w + 1, hidden @ y, x.sum(axis=0), y * 2

    arguments = small_integers(200, 300), small_integers(50, 200), small_integers(300, 400)
    found = groups(function, *arguments, donate=0)
    assert found
    for group in found:
        for step in group.body:
            others = {buffer for other in group.body if other is not step for buffer in (*other.reads, *other.writes)}
            assert others.isdisjoint(step.writes)
    assert_exact(function, *arguments, donate=0)


def test_a_little_work_stays_on_the_calling_thread():
    assert not groups(lambda x, y: (ws.tanh(x), y * 2), np.ones(100, np.float32), np.ones(30, np.float32))
