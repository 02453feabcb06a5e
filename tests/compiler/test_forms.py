"""Planning that is done once for each form of kernel, and used again by later layers and programs."""

import collections
import gc
import weakref

import numpy as np
import pytest

import wholestep as ws
from tests.cpu.programs import AVX2, assert_exact, lowered, small_integers, with_gradients
from tests.fuzz import check, generate
from wholestep import nn
from wholestep._backends.cpu.build import Build
from wholestep._compiler import forms
from wholestep._compiler.text import plan_text


class Forgetful(dict):
    def get(self, key):
        return None


@pytest.fixture(autouse=True)
def nothing_remembered(monkeypatch):
    monkeypatch.setattr(forms, "_forms", {})
    monkeypatch.setattr(forms, "_recipes", {})


def blocks(count, rows=8):
    def network(x, weights):
        for up, down in weights:
            x = x + nn.relu(nn.layer_norm(x, 6) @ up) @ down
        return x

    weights = [(small_integers(6, 10), small_integers(10, 6)) for _ in range(count)]
    return lowered(with_gradients(network), small_integers(rows, 6), weights)


def work_done(program):
    """How often each pass had to work on kernels while the program was planned and printed."""
    before = set(forms._recipes)
    assert Build(program.graph, program.donated, AVX2).module.source
    return collections.Counter(getattr(key[0], "__name__", "lower") for key, _ in forms._recipes.keys() - before)


def outline(graph, donated):
    """The plan, with the user's lines and the tasks of each kernel."""
    build = Build(graph, donated, AVX2)
    kernels = [(kernel.origins, len(kernel.barriers), code.tasks) for kernel, code in build.module.code.items()]
    return plan_text(build.plan), kernels


def assert_planned_as_if_afresh(graph, donated):
    reusing = outline(graph, donated)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(forms, "_recipes", Forgetful())
        assert outline(graph, donated) == reusing


def test_more_blocks_need_no_more_work_on_kernels():
    assert work_done(blocks(4)).keys() >= {"lower", "_join", "_code"}
    assert not work_done(blocks(9))


def test_layers_that_each_derive_their_own_key_share_their_kernels():
    def dropouts(count):
        model = nn.Sequential(*(layer for _ in range(count) for layer in (nn.Linear(6, 6), nn.Dropout(0.5))))
        run = lambda model, x, key: nn.apply(model, x, train=True, key=key)[0]  # noqa: E731
        return lowered(run, model, small_integers(8, 6), ws.random.key(0))

    assert work_done(dropouts(3))
    assert not work_done(dropouts(5))


def test_another_batch_size_prints_only_the_kernels_that_have_a_batch():
    def step(x, weights):
        return x @ weights, 0.5 * weights - ws.square(weights)

    first, second = (work_done(lowered(step, small_integers(rows, 6), small_integers(6, 10))) for rows in (8, 5))
    assert second["_code"] == first["_code"] - 1


def test_repeated_blocks_get_the_plan_that_they_would_get_afresh():
    program = blocks(3)
    assert_planned_as_if_afresh(program.graph, program.donated)


@pytest.mark.slow
def test_a_plan_does_not_depend_on_the_programs_that_came_before():
    def compare(program):
        graph, donated, _ = check.lowered(program)
        assert_planned_as_if_afresh(graph, donated)

    generate.for_each_program(compare, 40, 0)


def test_kernels_that_differ_only_in_a_constant_or_in_a_repeated_buffer_are_not_confused():
    a, b = small_integers(5, 7), small_integers(5, 7, seed=1)
    functions = [
        *(lambda a, b: a - b, lambda a, b: b - a, lambda a, b: a - a),
        *(lambda a, b, c=c: ws.copysign(a, ws.abs(b) * c) for c in (0.0, -0.0)),
        *(lambda a, b: a[:4] - b[1:], lambda a, b: a[1:] - b[:4], lambda a, b: a[1:] - a[:4]),
    ]
    for function in functions:
        assert_exact(function, a, b)


def test_forms_are_forgotten_at_a_limit(monkeypatch):
    monkeypatch.setattr(forms, "_MAX_FORMS", 1)
    assert work_done(blocks(1))
    many = len(forms._forms)
    assert_exact(ws.negative, small_integers(3))
    assert 0 < len(forms._forms) < many / 4


def test_no_form_keeps_a_users_array_alive():
    table = np.ones(7, np.float32)

    @ws.custom_jvp
    def scaled(x, table=table):
        return x * table

    scaled.defjvp(lambda primals, tangents, table=table: (primals[0] * table, tangents[0] * table))
    assert_exact(ws.grad(lambda x, f=scaled: (f(x) * x).sum()), small_integers(7))
    reference = weakref.ref(table)
    del table, scaled
    gc.collect()
    assert reference() is None
