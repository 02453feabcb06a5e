import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import wholestep as ws
from wholestep import optim
from wholestep.session._frame import _product_modulo


def test_steps_follow_sgd_with_a_rate_that_is_a_formula_of_the_step(device, regression):
    s = ws.Session(device=device)
    model = regression(s)
    s.rate = 0.1 * (1 - s.step / 8)
    losses, weight, bias = model.reference(np.maximum(0.1 * (1 - np.arange(10) / 8), 0))
    assert_allclose(s.refresh(steps=10), losses, rtol=1e-5)
    assert_allclose(model.w.value, weight, rtol=1e-5)
    assert_allclose(model.b.value, bias, rtol=1e-5)
    assert int(s.step.value) == 10 and float(model.loss) == pytest.approx(losses[-1], rel=1e-5)


def test_a_hundred_steps_in_one_call_equal_a_hundred_single_steps(device, regression):
    sessions = [ws.Session(device=device, optimizer=optim.adam(0.05)) for _ in range(2)]
    looped, single = map(regression, sessions)
    assert_array_equal(sessions[0].refresh(steps=100), np.concatenate([sessions[1].refresh() for _ in range(100)]))
    assert_array_equal(looped.w.value, single.w.value)
    assert_array_equal(looped.w.grad, single.w.grad)


def test_many_steps_are_one_loop_in_one_program(session, regression, compiles):
    regression(session)
    session.refresh(steps=50)
    (graph,) = compiles
    assert [node.primitive.length for node in graph.nodes if hasattr(node.primitive, "length")] == [50]


def test_the_executor_and_the_threads_change_with_the_values_kept(session, regression):
    model, outer = regression(session), ws.get_num_threads()
    session.optimizer, losses = optim.sgd(0.1), []
    for device, threads in [("interpreter", None), ("CPU", 2), ("cpu", 1), ("interpreter", 3)]:
        session.device, session.threads = device, threads
        losses += session.refresh(steps=2).tolist()
        assert session.device == device.lower() and ws.get_num_threads() == outer
    assert_allclose(losses, model.reference([0.1] * 8)[0], rtol=1e-5)
    with pytest.raises(ws.ArgumentError, match="no device 'tpu'"):
        session.device = "tpu"
    assert session.device == "interpreter"


def test_the_threads_hold_while_the_routine_runs(session):
    session.threads, seen = ws.get_num_threads() + 1, []
    session.compile_routine(lambda: seen.append(ws.get_num_threads()))()
    assert seen == [session.threads]


def test_a_session_moves_to_a_gpu_and_back(session, regression, webgpu):
    model = regression(session)
    session.optimizer, session.rate = optim.sgd(1.0), 0.1
    losses = session.refresh(steps=2).tolist()
    session.device = webgpu
    losses += session.refresh(steps=3).tolist() + session.refresh().tolist()
    assert model.w.value.device == webgpu and "w: parameter" in repr(model.w.render(grad=True, low_level=True))
    model.b.value_at[0] = model.b.value_at[0]
    session.device = "interpreter"
    losses += session.refresh().tolist()
    assert_allclose(losses, model.reference([0.1] * 7)[0], rtol=1e-4)


def test_the_default_is_sgd_at_a_hundredth(session, regression):
    model = regression(session)
    assert_allclose(session.refresh(steps=3), model.reference([0.01] * 3)[0], rtol=1e-5)


def test_another_optimiser_keeps_its_state_when_a_parameter_is_added(session):
    session.optimizer = optim.sgd(0.5, momentum=0.5)
    a = session.parameter("a", init=0.0)
    first = a * 1
    session.refresh()
    b = session.parameter("b", init=0.0)
    first + b
    session.refresh()
    assert (float(a), float(b)) == (-0.5 - 0.75, -0.5)


def test_an_optimiser_s_mask_names_parameters_by_label(session):
    session.optimizer = optim.adamw(0.5, weight_decay=1.0, mask="w")
    w, b, watched = (session.parameter(label, init=1.0) for label in ("w", "b", "w"))
    0 * (w + b) + watched.detach()
    session.refresh()
    assert (float(w), float(b), float(watched)) == (0.5, 1, 1)


@pytest.mark.parametrize("optimizer", [None, optim.adamw(0.1, weight_decay=0.5)])
def test_the_update_can_be_limited_or_left_out(session, regression, optimizer):
    model, session.optimizer = regression(session), optimizer
    assert session.parameters == (model.w, model.b)
    session.refresh(with_backprop=False)
    with pytest.raises(ws.StateError, match="no gradient yet"):
        _ = model.w.grad
    session.refresh(update_params=False)
    assert np.any(model.w.grad) and not np.any(model.b.value)
    session.refresh(update_params=["b"], steps=2)
    assert_array_equal(model.w.value, model.start)
    assert np.all(model.b.value)


def test_it_compiles_only_when_the_roots_or_the_options_change_or_on_request(session, regression, compiles):
    model = regression(session)

    def compiled_by(action):
        before = len(compiles)
        action()
        return len(compiles) - before

    assert compiled_by(lambda: session.refresh(run=False)) == 1 and int(session.step.value) == 0
    assert compiled_by(session.refresh) == 0
    session.rate, model.w.value = 0.3, 0
    session.parameter("unused", 3), session.constant([1, 2]), model.loss.named("cost"), session.host("x")
    assert compiled_by(session.refresh) == 0
    assert compiled_by(lambda: session.refresh(with_backprop=False)) == 1
    assert compiled_by(lambda: session.refresh(update_params=model.b)) == 1
    assert compiled_by(lambda: session.refresh(steps=2)) == 1
    assert compiled_by(session.refresh) == 0
    assert compiled_by(lambda: session.refresh(recompile=True)) == 1
    model.loss * 2
    assert compiled_by(session.refresh) == 1


def test_new_tensors_are_initialised_once_and_old_values_are_kept(session):
    calls = []

    def counted(key, shape, dtype):
        calls.append(shape)
        return ws.ones(shape, dtype=dtype)

    w = session.parameter("w", 2, init=counted)
    session.rate, first = 0.25, w.sum()
    session.refresh()
    first + session.parameter("v", 3, init=counted).sum()
    session.refresh(recompile=True)
    assert calls == [(2, 1), (3, 1)] and w.value.tolist() == [0.5, 0.5]


def test_reset_starts_every_tensor_the_step_and_the_optimiser_afresh(session, regression):
    session.optimizer = optim.adam(0.1)
    model, scale = regression(session), session.constant(1.0)
    model.loss * scale + session.parameter("drawn", 4).sum()
    first = session.refresh(steps=5), session["drawn"].value
    scale.value = -3
    assert_array_equal(session.refresh(steps=5, reset=True), first[0])
    assert_array_equal(session["drawn"].value, first[1])


@pytest.mark.parametrize(
    "options, text",
    [
        ({"with_backprop": False, "update_params": True}, "needs gradients"),
        ({"with_backprop": False, "update_params": ["w"], "reset": True}, "needs gradients"),
        ({"steps": 0}, "1 or more steps"),
        ({"steps": 2.5}, "1 or more steps"),
        ({"update_params": ["x"]}, "#1 x, which is not a parameter"),
        ({"update_params": ["spare"]}, "gets no gradient"),
    ],
)
def test_contradictory_options_are_errors_that_change_nothing(session, regression, options, text):
    regression(session), session.parameter("spare", 1)
    session.refresh()
    with pytest.raises(ws.ArgumentError, match=text):
        session.refresh(**options)
    assert int(session.step.value) == 1


def test_bad_settings_are_explained(session):
    with pytest.raises(ws.StateError, match="no roots"):
        session.refresh()
    session.constant(1) * 2
    with pytest.raises(ws.ArgumentError, match="no root has a gradient"):
        session.refresh(update_params=True)
    w = session.parameter("w", 2)
    for name, value in [
        ("rate", -1),
        ("rate", "fast"),
        ("rate", w.sum()),
        ("optimizer", optim.sgd),
        ("threads", 0),
        ("dtype", ws.int32),
        ("decimals", -1),
        ("post_process", w),
    ]:
        with pytest.raises(ws.Error):
            setattr(session, name, value)
    session.rate = session.constant([1, 2])
    with pytest.raises(ws.ShapeError, match="rate must be one number"):
        session.refresh()


def test_batches_go_round_the_data_and_follow_the_step(session):
    x = session.input("x", np.arange(5), batch=2)
    x * 1
    session.post_process = lambda: x
    assert session.refresh(steps=4).tolist() == [[0, 1], [2, 3], [4, 0], [1, 2]]
    session.step.value = 2**31 - 2
    assert session.refresh()[0, 0] == 2 * (2**31 - 2) % 5


def test_the_place_in_large_data_does_not_overflow():
    steps, batch, size = np.array([0, 1, 999_999, 2**31 - 1], np.int32), 4099, 1_000_003
    assert _product_modulo(ws.asarray(steps), batch, size).tolist() == [int(n) * batch % size for n in steps]


@pytest.mark.parametrize("dtype, grad_dtype", [("float64", None), ("float16", "float32"), ("float32", "bfloat16")])
def test_values_and_gradients_each_have_a_precision(device, dtype, grad_dtype):
    if dtype == "float64" and device not in ("interpreter", "cpu"):
        pytest.skip("WGSL has no float64 arithmetic")
    s = ws.Session(device=device, dtype=getattr(ws, dtype), grad_dtype=grad_dtype and getattr(ws, grad_dtype))
    w = s.parameter("w", init=1 / 3)
    y = w * 1e-5 * 1e-5  # float16 holds neither this nor its gradient
    s.refresh(update_params=False)
    assert w.value.dtype == y.value.dtype == y.dtype == dtype and w.grad.dtype == (grad_dtype or dtype)
    assert float(w) == float(np.dtype(dtype).type(1 / 3)) and (float(y) == 0) == (dtype == "float16")
    assert float(w.grad) == pytest.approx(1e-10, rel=2 * float(ws.finfo(w.grad.dtype).eps), abs=0)


def test_a_change_of_precision_holds_for_new_nodes(session):
    old = session.parameter("old", init=1.0)
    session.dtype = ws.float64
    new = session.parameter("new", init=1.0)
    total = old + new * 1e-12
    session.rate = 0.1
    session.refresh()
    assert (old.value.dtype, new.value.dtype, float(total)) == (ws.float32, ws.float64, 1 + 1e-12)
    assert float(new) == 1 - 0.1 * 1e-12


def test_a_fault_is_traced_to_the_line_that_made_the_formula(device):
    s = ws.Session(device=device)
    w = s.parameter("w", init=[1.0, 0.0])
    root = w.sqrt()
    root.sum()
    with pytest.raises(ws.NonFiniteError) as caught, ws.debug(nans=True):
        s.refresh(steps=3)
    assert "backward pass of refresh, at iteration 0 of a loop, the gradient of sqrt" in str(caught.value)
    assert "    root = w.sqrt()\n" in str(caught.value)
    assert w.value.tolist() == [1, 0] and int(s.step.value) == 0


@pytest.mark.parametrize("steps", [1, 2])
@pytest.mark.parametrize("culprit", ["w = session.parameter", "session.optimizer = ", "return ws.log"])
def test_a_fault_after_the_passes_is_not_blamed_on_the_line_that_compiled_it(session, culprit, steps):
    def after():
        return ws.log(-w.value)

    w = session.parameter("w", init=1.0)
    (w * (1e30 if culprit.startswith("w") else 0)).sum()
    session.rate = 1e30
    if "optimizer" in culprit:
        session.optimizer = optim.adam(0.1, eps=0)
    session.post_process = after
    ws.explain(session, steps=steps)
    with pytest.raises(ws.NonFiniteError, match=f"\n    {culprit}") as caught, ws.debug(nans=True):
        session.refresh(steps=steps)
    assert str(caught.value).startswith("In the update")


def test_a_reset_that_fails_keeps_the_values_the_step_and_the_optimiser(regression):
    sessions = [ws.Session(device="interpreter", optimizer=optim.adam(0.1)) for _ in range(2)]
    for session in sessions:
        regression(session)
        session.refresh(steps=4)
    broken, unbroken = sessions
    kept, broken.post_process = broken.post_process, lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        broken.refresh(reset=True)
    broken.post_process = kept
    assert broken.refresh(steps=3).tolist() == unbroken.refresh(steps=3).tolist()


def test_a_schedule_becomes_the_rate_through_the_step(session, regression):
    model, schedule = regression(session), optim.linear_schedule(0.1, 0, 4)
    with pytest.raises(ws.ArgumentError, match=r"session\.step\.apply"):
        session.rate = schedule
    session.rate = session.step.apply(schedule)
    np.testing.assert_allclose(session.refresh(steps=4), model.reference([0.1, 0.075, 0.05, 0.025])[0], rtol=1e-5)


def test_explain_and_profile_take_a_session(session, regression):
    regression(session)
    assert "session.w#3" in ws.explain(session).graph and "scan" in ws.explain(session, steps=4).graph
    assert "backward" not in ws.explain(session, with_backprop=False).graph
    assert "conftest.py:" in str(ws.profile(session)) and int(session.step.value) == 0
    with pytest.raises(ws.ArgumentError, match=r"may follow a session\. Got reset"):
        ws.explain(session, reset=True)
