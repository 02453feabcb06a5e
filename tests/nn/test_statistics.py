"""A step that trains a layer must keep an update of its buffers."""

import numpy as np
import pytest

import wholestep as ws
from tests.nn.reference import cases, normal
from wholestep import nn, optim

X, Y = normal(8, 3) + 5, normal(8, 2)
SGD = optim.sgd(0.1)


class Centre(nn.Module):
    """A user's layer with running state and no weights."""

    def __init__(self):
        self.mean = nn.Buffer(ws.zeros(4))

    def __call__(self, x):
        if nn.is_training():
            nn.update_buffer(self, "mean", 0.9 * self.mean + 0.1 * x.mean(axis=0))
        return x - self.mean


def start(layer=None):
    ws.random.seed(0)
    return ws.TrainState.create(nn.Sequential(nn.Linear(3, 4), layer or nn.BatchNorm1d(4), nn.Linear(4, 2)), SGD)


def keeping(model, x=X):
    output, model = nn.apply(model, x, train=True)
    return nn.mse_loss(output, Y), model


def dropping(model):
    return keeping(model)[0]


def descended(model, grads):
    return optim.apply_updates(model, SGD.update(grads, SGD.init(model), model)[0])


def by_arithmetic(model, grads):
    return ws.tree.map(lambda weight, grad: weight if grad is None else weight - 0.1 * grad, model, grads)


def with_buffers_of(source, model):
    return nn.replace(model, {f"1.{name}": getattr(source[1], name) for name in model[1]._layout.buffers})


@pytest.fixture(params=["plain", "compiled"])
def run(request):
    return (lambda step: step) if request.param == "plain" else ws.jit(device="interpreter")


def in_microbatches(state):
    _, grads = ws.scan(lambda _, x: (0, ws.grad(lambda m: keeping(m, x)[0])(state.model)), 0, np.stack([X, X]))
    return state.apply_gradients(ws.tree.map(lambda grad: grad.mean(axis=0), grads))


def unless_not_finite(state):
    loss, grads = ws.value_and_grad(dropping)(state.model)
    return ws.tree.map(lambda new, old: ws.where(ws.isfinite(loss), new, old), state.apply_gradients(grads), state)


def plain_step(state):
    return state.apply_gradients(ws.grad(dropping)(state.model))


def accumulated(loop, loss):
    """The model rides in the carry of a loop that sums its gradients. The loop's model and the sum are returned."""

    def run(model):
        def body(carry):
            grads, model = ws.grad(loss, has_aux=True)(carry[0])
            return model, ws.tree.map(ws.add, carry[1], grads)

        zeros = ws.tree.map(ws.zeros_like, ws.grad(lambda model: model[0].bias.sum())(model))
        return loop(body, (model, zeros))

    return run


LOOPS = {
    "scan": lambda body, init: ws.scan(lambda carry, _: (body(carry), None), init, length=2)[0],
    "fori_loop": lambda body, init: ws.fori_loop(0, 2, lambda _, carry: body(carry), init),
    "while_loop": lambda body, init: ws.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, body(c[1])), (0, init))[1],
}


def unchanged(model):
    return dropping(model), model


def recurrent(model):
    """A loss whose passes are in a scan, and the model that the scan ends with."""
    model, losses = ws.scan(lambda model, x: keeping(model, x)[::-1], model, np.stack([X, -X]))
    return losses.mean(), model


def stacked(model):
    return ws.tree.map(lambda x: ws.stack([x, x]), model)


def over_members(models):
    losses, models = ws.scan(lambda _, model: (None, keeping(model)), None, models)[1]
    return losses.sum(), models


def recast(model, dtype=ws.float64):
    return ws.tree.map(lambda x: x.astype(dtype) if x.ndim else x, model)


def halved(model):
    return nn.replace(model, {f"1.{name}": getattr(model[1], name) / 2 for name in ("weight", "bias")})


def repeated(step, state, count=3):
    for _ in range(count):
        state = step(state)
    return state


def passed_through_a_branch(state):
    grads = ws.grad(dropping)(state.model)
    return ws.cond(state.step >= 0, lambda s: s, lambda s: s.replace(step=0), state).apply_gradients(grads)


WRONG = {
    "output alone": plain_step,
    "returned but not used": lambda s: s.apply_gradients(ws.grad(keeping, has_aux=True)(s.model)[0]),
    "remat": lambda s: s.apply_gradients(ws.grad(ws.remat(dropping))(s.model)),
    "in a scan": lambda s: ws.scan(lambda s, _: (plain_step(s), None), s, length=2)[0],
    "microbatches": in_microbatches,
    "skipping bad steps": unless_not_finite,
    "a scan in the loss": lambda s: s.apply_gradients(ws.grad(recurrent, has_aux=True)(s.model)[0]),
    "through a branch": passed_through_a_branch,
    "cast in the loss": lambda s: s.apply_gradients(ws.grad(lambda m: dropping(recast(m)))(s.model)),
    "copied in the loss": lambda s: s.apply_gradients(ws.grad(lambda m: dropping(recast(m, ws.float32)))(s.model)),
    "cast for the gradient": lambda s: s.apply_gradients(ws.grad(dropping)(recast(s.model, ws.bfloat16))),
    "copied for the gradient": lambda s: s.apply_gradients(ws.grad(dropping)(recast(s.model, ws.float32))),
    "masked weights": lambda s: s.apply_gradients(ws.grad(lambda m: dropping(halved(m)))(s.model)),
}


@cases(WRONG)
def test_a_step_that_keeps_no_update_is_an_error(case, run):
    with pytest.raises(ws.StateError, match=r"trains BatchNorm1d at 1, but keeps no update.*state.replace\(model="):
        run(case)(start())


@cases({name: step for name, step in WRONG.items() if step is not unless_not_finite})
def test_so_is_a_loop_of_such_steps_after_a_right_one(case, run):
    with pytest.raises(ws.StateError, match="keeps no update"):
        repeated(run(case), documented(start()), 4)


@pytest.mark.parametrize("layer", [nn.BatchNorm1d(4), nn.spectral_norm(nn.Linear(4, 4))], ids=["batch", "spectral"])
@pytest.mark.parametrize("update", [descended, by_arithmetic])
def test_a_compiled_step_on_a_bare_model_is_refused_at_once(update, layer):
    with pytest.raises(ws.StateError, match="keeps no update"):
        ws.jit(lambda model: update(model, ws.grad(dropping)(model)), device="interpreter")(start(layer).model)


@cases(LOOPS)
@pytest.mark.parametrize("loss", [unchanged, keeping])
def test_so_is_one_that_sums_gradients_in_a_loop_that_carries_the_model(case, loss, run):
    def step(state):
        model, grads = accumulated(case, loss)(state.model)
        return (state.replace(model=model) if loss is unchanged else state).apply_gradients(grads)

    with pytest.raises(ws.StateError, match="keeps no update"):
        repeated(run(step), start())


@cases(LOOPS)
def test_so_is_one_that_applies_its_gradient_in_a_loop(case, run):
    def step(state):
        grads = ws.grad(dropping)(state.model)
        return case(lambda state: state.apply_gradients(grads), state)

    with pytest.raises(ws.StateError, match="keeps no update"):
        run(step)(start())


@cases(LOOPS)
def test_so_is_a_loop_of_steps_that_only_begins_with_an_update(case, run):
    with pytest.raises(ws.StateError, match="keeps no update"):
        run(lambda s: case(lambda s: plain_step(plain_step(s)), s.replace(model=keeping(s.model)[1])))(start())


ENSEMBLES = {"scan": ws.grad(over_members, has_aux=True), "vmap": ws.vmap(ws.grad(keeping, has_aux=True))}


@pytest.mark.parametrize("transform, compiled", [("scan", True), ("vmap", True), ("vmap", False)])
def test_a_stack_of_models_must_keep_its_updates_too(transform, compiled):
    def step(state, keeps):
        grads, models = ENSEMBLES[transform](state.model)
        return (state.replace(model=models) if keeps else state).apply_gradients(grads)

    step = ws.jit(step, device="interpreter") if compiled else step
    state = ws.TrainState.create(stacked(start().model), SGD)
    assert step(step(state, True), True).model[1].num_batches_tracked.tolist() == [2, 2]
    with pytest.raises(ws.StateError, match="keeps no update"):
        repeated(lambda state: step(state, False), state)


@pytest.mark.parametrize("layer", [nn.BatchNorm1d(4, affine=False), Centre()], ids=lambda x: type(x).__name__)
def test_so_is_one_whose_layer_has_no_weights_of_its_own(layer, run):
    with pytest.raises(ws.StateError, match="keeps no update"):
        run(plain_step)(start(layer))


@pytest.mark.parametrize("gradients_are_compiled", [False, True])
def test_so_is_one_that_takes_its_gradients_and_applies_them_in_two_calls(gradients_are_compiled, run):
    def compiled(function):
        return ws.jit(function, device="interpreter") if gradients_are_compiled else function

    state, apply = start(), run(ws.TrainState.apply_gradients)
    grads, model = compiled(ws.grad(keeping, has_aux=True))(state.model)
    state, gradient = apply(state.replace(model=model), grads), compiled(ws.grad(dropping))
    with pytest.raises(ws.StateError, match="keeps no update"):
        repeated(lambda state: apply(state, gradient(state.model)), state, 4)


def test_the_buffers_from_a_compiled_gradient_may_be_merged_in_after_the_update(run):
    model, gradient = start().model, ws.jit(ws.grad(keeping, has_aux=True), device="interpreter")
    for _ in range(3):
        grads, passed = gradient(model)
        model = with_buffers_of(passed, run(descended)(model, grads))
    assert model[1].num_batches_tracked == 3


GRADIENTS = {
    "alone": lambda model: (ws.grad(dropping)(model), None),
    "with the model": ws.grad(keeping, has_aux=True),
    "of a cast": ws.grad(lambda model: keeping(recast(model)), has_aux=True),
    "of a scan": ws.grad(recurrent, has_aux=True),
}
UPDATES = {
    "apply_gradients": lambda state, grads: state.apply_gradients(grads),
    "apply_updates": lambda state, grads: state.replace(model=descended(state.model, grads)),
}


@cases(GRADIENTS)
@pytest.mark.parametrize("update", UPDATES.values(), ids=UPDATES)
def test_a_loop_round_a_compiled_gradient_is_stopped_though_nothing_is_traced_in_it(case, update, run):
    gradient, update = ws.jit(lambda state: case(state.model), device="interpreter"), run(update)
    update(start(), gradient(start())[0])
    state = start()
    with pytest.raises(ws.StateError, match="keeps no update"):
        repeated(lambda state: update(state, gradient(state)[0]), state)


@pytest.mark.parametrize("update", UPDATES.values(), ids=UPDATES)
def test_a_loop_that_keeps_the_model_from_a_compiled_gradient_trains(update, run):
    gradient = ws.jit(lambda state: ws.grad(keeping, has_aux=True)(state.model), device="interpreter")
    state, step = start(), run(lambda state, grads, model: update(state.replace(model=model), grads))
    for _ in range(12):
        state = step(state, *gradient(state))
    assert state.model[1].num_batches_tracked == 12


def test_a_compiled_line_search_may_try_several_steps_before_the_buffers_are_merged_in():
    gradient, trial = (ws.jit(f, device="interpreter") for f in (ws.grad(keeping, has_aux=True), descended))
    model = start().model
    for _ in range(10):
        grads, passed = gradient(model)
        for _ in range(3):
            gradient(moved := trial(model, grads))
        model = with_buffers_of(passed, moved)
    assert model[1].num_batches_tracked == 10


def test_a_compiled_gradient_in_inference_may_follow_one_that_was_only_inspected():
    inspected = ws.jit(ws.grad(dropping), device="interpreter")
    in_inference = ws.jit(ws.grad(lambda model: nn.apply(model, X, train=False)[0].sum()), device="interpreter")
    state = start()
    for _ in range(3):
        inspected(state.model)
        state = state.apply_gradients(in_inference(state.model))
    assert state.step == 3


def test_a_frozen_layer_whose_gradient_was_inspected_does_not_keep_the_state_unpacked():
    state, step = start(), ws.jit(plain_step, device="interpreter")
    ws.grad(dropping)(state.model)
    state = ws.TrainState.create(nn.freeze(state.model, "1"), SGD).replace(model=nn.freeze(state.model, "1"))
    for _ in range(10):
        state = step(state)
    assert state._flat.packed is not None


def test_master_weights_may_leave_the_statistics_to_the_cast_that_runs():
    master = start()
    working = recast(master.model)
    for _ in range(10):
        grads, passed = ws.grad(keeping, has_aux=True)(working)
        master = master.apply_gradients(grads)
        working = with_buffers_of(passed, recast(master.model))
    assert working[1].num_batches_tracked == 10


def held_but_not_used(model):
    grads, _held = ws.grad(keeping, has_aux=True)(model)
    return descended(model, grads)


def held_from_a_cast(model):
    grads, _held = ws.grad(keeping, has_aux=True)(recast(model))
    return descended(model, grads)


@cases(
    {
        "arithmetic": lambda model: by_arithmetic(model, ws.grad(dropping)(model)),
        "arithmetic after a loop": lambda model: by_arithmetic(*accumulated(LOOPS["scan"], unchanged)(model)),
        "arithmetic after a scan in the loss": lambda m: by_arithmetic(m, ws.grad(recurrent, has_aux=True)(m)[0]),
        "arithmetic on a cast": lambda model: by_arithmetic(model, recast(ws.grad(dropping)(recast(model)), "float32")),
    }
)
def test_a_compiled_step_may_not_drop_the_update_beside_its_own_arithmetic(case):
    with pytest.raises(ws.StateError, match="keeps no update"):
        ws.jit(case, device="interpreter")(start().model)


@cases(
    {
        "apply_updates": lambda model: descended(model, ws.grad(dropping)(model)),
        "cast for the update": lambda model: descended(recast(model), ws.grad(dropping)(model)),
        "held": held_but_not_used,
        "held from a cast": held_from_a_cast,
    }
)
@pytest.mark.parametrize("layers", [1, 2])
def test_a_loop_that_could_still_keep_an_update_is_stopped_when_it_has_not(case, layers, run):
    model = start(nn.Sequential(*(nn.BatchNorm1d(4) for _ in range(layers)))).model
    with pytest.raises(ws.StateError, match="keeps no update"):
        repeated(run(case), model)


@cases(
    {
        "plain": ws.grad(dropping),
        "compiled": ws.jit(ws.grad(dropping), device="interpreter"),
        "held": lambda model: ws.grad(keeping, has_aux=True)(model)[0],
        "of a cast": lambda model: recast(ws.grad(dropping)(recast(model)), "float32"),
    }
)
@pytest.mark.parametrize("is_calibrated", [False, True])
def test_a_loop_that_trains_with_its_own_arithmetic_is_stopped_at_its_ninth_gradient(case, is_calibrated):
    model = keeping(start().model)[1] if is_calibrated else start().model
    model = repeated(lambda model: by_arithmetic(model, case(model)), model, 8)
    with pytest.raises(ws.StateError, match="keeps no update"):
        case(model)


@pytest.mark.parametrize("steps_per_call", [1, 2])
@cases({"step": {"step": lambda s, x: (plain_step(s), x.sum())}, "loss_fn": {"loss_fn": lambda m, x: dropping(m)}})
def test_the_trainer_refuses_such_a_step(case, steps_per_call):
    with pytest.raises(ws.StateError, match="keeps no update"):
        ws.Trainer(**case, steps_per_call=steps_per_call, device="interpreter").fit(start(), [(X,)] * 2, max_steps=2)


def documented(state):
    grads, model = ws.grad(keeping, has_aux=True)(state.model)
    return state.replace(model=model).apply_gradients(grads)


def one_pass_of_two(state):
    grads, model = ws.grad(lambda m: (dropping(m) + (kept := keeping(m, -X))[0], kept[1]), has_aux=True)(state.model)
    return state.replace(model=model).apply_gradients(grads)


def updated_beforehand(state):
    return plain_step(state.replace(model=keeping(state.model)[1]))


def merged_afterwards(state):
    grads, model = ws.grad(keeping, has_aux=True)(state.model)
    return state.replace(model=with_buffers_of(model, descended(state.model, grads)))


def sharpness_aware(state):
    grads, model = ws.grad(keeping, has_aux=True)(state.model)
    nearby = optim.apply_updates(state.model, ws.tree.map(lambda grad: 0.05 * grad, grads))
    return state.replace(model=model).apply_gradients(ws.grad(dropping)(nearby))


def meta_learning(state):
    def after_a_step(model):
        return keeping(descended(model, ws.grad(dropping)(model)))

    grads, adapted = ws.grad(after_a_step, has_aux=True)(state.model)
    return state.replace(model=with_buffers_of(adapted, state.model)).apply_gradients(grads)


def averaged_over_microbatches(state):
    _, found = ws.scan(lambda _, x: (0, ws.grad(keeping, has_aux=True)(state.model, x)), 0, np.stack([X, -X]))
    grads, model = ws.tree.map(lambda x: x.mean(axis=0).astype(x.dtype), found)
    return state.replace(model=with_buffers_of(model, state.model)).apply_gradients(grads)


def kept_with_arithmetic(state):
    grads, model = ws.grad(keeping, has_aux=True)(state.model)
    return state.replace(model=by_arithmetic(model, grads))


RIGHT = [documented, one_pass_of_two, updated_beforehand, merged_afterwards, sharpness_aware, meta_learning]


@cases({step.__name__: step for step in (*RIGHT, averaged_over_microbatches, kept_with_arithmetic)})
def test_a_step_that_keeps_some_update_trains(case, run):
    step, state = run(case), start()
    for _ in range(10):
        state = step(state)
    assert state.model[1].num_batches_tracked == 10 and (state.model[1].weight != 1).all()


def kept_from_the_sum(loop, state):
    model, grads = accumulated(loop, keeping)(state.model)
    return state.replace(model=model).apply_gradients(grads)


def merged_after_the_sum(loop, state):
    model, grads = accumulated(loop, keeping)(state.model)
    return state.replace(model=with_buffers_of(model, descended(state.model, grads)))


def only_the_one_before_last(loop, state):
    before, _ = loop(lambda pair: (pair[1], documented(documented(pair[1]))), (state, state))
    return before


def after_a_trial_that_is_thrown_away(loop, state):
    trial = loop(merged_afterwards, state)
    return loop(documented, state.replace(step=trial.step))


IN_LOOPS = {
    "whole steps": lambda loop, state: loop(documented, state),
    "arithmetic": lambda loop, state: loop(kept_with_arithmetic, state),
    "one pass of two": lambda loop, state: loop(one_pass_of_two, state),
    "in a branch": lambda loop, state: loop(lambda s: ws.cond(s.step >= 0, documented, lambda s: s, s), state),
    "kept from the sum": kept_from_the_sum,
    "merged after the sum": merged_after_the_sum,
    "the one before last": only_the_one_before_last,
    "after a trial": after_a_trial_that_is_thrown_away,
}


@cases(IN_LOOPS)
@pytest.mark.parametrize("loop", LOOPS.values(), ids=LOOPS)
def test_a_loop_that_keeps_some_update_trains(case, loop, run):
    step = run(lambda state: case(loop, state))
    assert step(step(start())).model[1].num_batches_tracked == 4


def test_a_trial_in_a_loop_may_be_returned_as_a_number_beside_the_untouched_state(run):
    def look_ahead(state):
        return state, LOOPS["scan"](merged_afterwards, state).model[2].bias.sum()

    assert run(look_ahead)(start())[0].model[1].num_batches_tracked == 0


def test_a_loop_may_take_gradients_at_nearby_weights_beside_the_untouched_state(run):
    def sharpness(state):
        def ascend(shift):
            return ws.grad(dropping)(nn.replace(state.model, {"1.bias": state.model[1].bias + shift}))[1].bias

        return state, LOOPS["scan"](ascend, ws.zeros(4))

    assert run(sharpness)(start())[1].any()


def test_an_update_may_be_kept_from_a_scan_in_the_loss_or_from_a_cast(run):
    def step(state):
        grads, model = ws.grad(recurrent, has_aux=True)(recast(state.model))
        return state.replace(model=with_buffers_of(recast(model, ws.float32), state.model)).apply_gradients(grads)

    step, state = run(step), start()
    for _ in range(10):
        state = step(state)
    assert state.model[1].num_batches_tracked == 20


def test_a_gan_may_drop_the_passes_of_the_network_that_it_is_not_training(run):
    def critic_step(critic, generator):
        def loss(model):
            fake, _ = nn.apply(generator.model, X, train=True)
            on_real, kept = nn.apply(model, Y, train=True)
            return (nn.apply(model, fake, train=True)[0] - on_real).mean(), kept

        grads, model = ws.grad(loss, has_aux=True)(critic.model)
        return critic.replace(model=model).apply_gradients(grads), generator

    def generator_step(critic, generator):
        def loss(model):
            fake, kept = nn.apply(model, X, train=True)
            return -nn.apply(critic.model, fake, train=True)[0].mean(), kept

        grads, model = ws.grad(loss, has_aux=True)(generator.model)
        return critic, generator.replace(model=model).apply_gradients(grads)

    pair = ws.TrainState.create(nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)), SGD), start()
    for step in (critic_step, generator_step, lambda *pair: critic_step(*generator_step(*pair))) * 2:
        pair = run(step)(*pair)
    assert [state.model[1].num_batches_tracked for state in pair] == [4, 4]


def test_a_layer_that_is_not_trained_needs_no_update(run):
    def with_a_teacher(state, teacher):
        def loss(model):
            return nn.mse_loss(nn.apply(model, X, train=False)[0], nn.apply(teacher, X, train=True)[0] + 1)

        state = state.apply_gradients(ws.grad(loss)(state.model))
        return state, ws.tree.map(lambda a, b: a if a.shape == () or a is b else (a + b) / 2, teacher, state.model)

    frozen, student, teacher = ws.TrainState.create(nn.freeze(start().model, "1"), SGD), start(), start().model
    for _ in range(10):
        frozen, (student, teacher) = run(plain_step)(frozen), run(with_a_teacher)(student, teacher)
    assert frozen.step == student.step == 10 and not frozen.model[1].running_mean.any()


def test_gradients_may_be_taken_and_inspected(run):
    state = start()
    for _ in range(10):
        grads, model = run(lambda model: (ws.grad(dropping)(model), model))(state.model)
    assert grads[1].weight.any() and model[1].num_batches_tracked == 0
    in_inference = ws.grad(lambda model: nn.apply(model, X, train=False)[0].sum())
    assert run(lambda state: state.apply_gradients(in_inference(state.model)))(state).step == 1


def test_a_compiled_step_may_update_the_buffers_after_the_weights():
    step = ws.jit(lambda state: keeping(plain_step(state).model)[1], device="interpreter")
    assert step(start())[1].num_batches_tracked == 1
