import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import wholestep as ws


def test_post_processing_reads_the_step_and_assigns(device, regression):
    s = ws.Session(device=device, rate=0.1)
    model = regression(s)
    total, history = s.constant(0.0), s.constant(np.zeros(4))

    def record():
        total.value += model.loss.value
        history.value_at[s.step.value] = model.loss.value
        return {"bias": model.b, "grad": model.b.grad}

    s.post_process = record
    result = s.refresh(steps=4)
    losses, _, bias = model.reference([0.1] * 4)
    assert_allclose(history.value, losses, rtol=1e-5)
    assert_allclose(total.value, losses.sum(), rtol=1e-5)
    assert_allclose(result["bias"][-1], bias, rtol=1e-5)
    assert_allclose(-0.1 * result["grad"].sum(axis=0), bias, rtol=1e-5)


def test_what_post_processing_assigns_is_what_the_next_step_uses(session):
    w = session.parameter("w", init=0.0)
    loss, session.rate = -w, 1

    def limit():
        before = loss.value
        w.value = ws.minimum(w.value, 2.5)
        return before, loss.value

    session.post_process = limit
    before, after = session.refresh(steps=4)
    assert before.tolist() == [0, -1, -2, -2.5] and after.tolist() == [-1, -2, -2.5, -2.5]


def test_a_routine_computes_formulas_afresh_for_a_batch_of_any_size(device, regression):
    s = ws.Session(device=device)
    model = regression(s)
    s.host(model.x)
    s.refresh()

    @s.compile_routine
    def whole_loss(points, *, targets):
        model.x.value, model.y.value = points, targets
        return model.loss

    expected = np.mean((model.points @ np.asarray(model.w.value).T + np.asarray(model.b.value) - model.targets) ** 2)
    assert_allclose(whole_loss(model.points, targets=model.targets), expected, rtol=1e-5)
    assert_array_equal(model.x.value, model.points[:4])
    assert int(s.step.value) == 1


def test_a_routine_assigns_values_and_gradients_and_compiles_once(session, compiles):
    w = session.parameter("w", init=[1.0, 2.0])
    (w**2).sum()
    session.refresh(update_params=False)

    @session.compile_routine
    def descend(rate):
        w.value -= rate * w.grad
        w.grad_at[0] = 0

    descend(0.25), session.constant(5), descend(0.125)
    assert (w.value.tolist(), w.grad.tolist(), len(compiles)) == ([0.5, 0.5], [0, 4], 2)


def test_a_routine_may_override_a_virtual_formula_and_call_another(session):
    inner = session.constant(1.0) + 1
    outer = inner * 10
    read = session.compile_routine(lambda: outer.value)

    @session.compile_routine
    def probe():
        first = read()
        inner.value = 5
        return first, read()

    assert [float(x) for x in probe()] == [20, 50] and float(read()) == 20
    session.host(inner)
    probe()
    assert float(inner) == 5


def test_rebinding_a_variable_that_a_routine_names_is_noticed(session):
    c, factor = session.constant(1.0), 2
    scaled = session.compile_routine(lambda: c.value * factor)
    assert float(scaled()) == 2
    factor = 3
    assert float(scaled()) == 3


def test_a_routine_that_fails_changes_nothing(device):
    s = ws.Session(device=device)
    c = s.constant([1.0, 2.0])

    @s.compile_routine
    def poke(index):
        c.value += 1
        c.value_at[index] = 0

    with pytest.raises(IndexError):
        poke(2)
    assert c.value.tolist() == [1, 2]
    poke(0)
    assert c.value.tolist() == [0, 3]


def test_misuse_inside_a_routine_is_explained(session, regression):
    model = regression(session)
    for function, error, text in [
        (lambda: model.w * 2, ws.StateError, "cannot be built inside a routine"),
        (session.refresh, ws.StateError, "refresh cannot be called inside"),
        (lambda: model.w.grad, ws.StateError, "no gradient yet"),
        (lambda: model.error.grad, ws.StateError, "virtual, so its gradient is not kept"),
        (lambda: setattr(model.w, "value", ws.ones(3)), ws.ShapeError, r"array of shape \(2, 3\)"),
    ]:
        with pytest.raises(error, match=text):
            session.compile_routine(function)()
    assert_array_equal(model.w.value, model.start)


def test_a_routine_over_dropped_nodes_says_so(session):
    c = session.constant(1.0, label="c")
    read = session.compile_routine(lambda: c.value)
    read()
    session.drop()
    with pytest.raises(ws.StateError, match="#1 c is from a part of the session that was dropped"):
        read()


def test_batches_of_two_sizes_name_the_formula_where_they_meet(session, regression):
    model = regression(session)

    @session.compile_routine
    def loss_of(points):
        model.x.value = points
        return model.loss.value

    with pytest.raises(ws.ShapeError, match=r"#\d+ error, made at conftest.* is \(12, 2\) and #2 y is \(4, 2\)"):
        loss_of(model.points)


def test_evaluating_a_batch_of_the_inputs_own_size_leaves_its_data(session):
    x = session.input("x", [1.0, 2.0])
    double = 2 * x

    @session.compile_routine
    def doubled(points):
        x.value = points / 5
        return double

    @session.compile_routine
    def load(points):
        x.value = points

    @session.compile_routine
    def shift():
        x.value += 1
        return double

    assert doubled(ws.full(2, 25.0)).tolist() == [10, 10] and x.value.tolist() == [1, 2]
    load(ws.ones(2))
    assert shift().tolist() == [4, 4] and x.value.tolist() == [2, 2]


def test_a_routine_that_restores_an_input_leaves_its_data(session):
    x = session.input("x", [1.0, 2.0])
    double = 2 * x

    @session.compile_routine
    def doubled(points):
        kept, x.value = x.value, points
        result, x.value = double.value, kept
        return result

    assert doubled(ws.full(2, 5.0)).tolist() == [10, 10] and doubled(ws.ones(3)).tolist() == [2, 2, 2]
    assert x.value.tolist() == [1, 2]
