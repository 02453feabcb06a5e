"""Right programs that look much like a step that drops its statistics. None of them may raise."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest

import wholestep as ws
from tests.nn.reference import cases
from tests.nn.test_statistics import (
    X,
    by_arithmetic,
    descended,
    documented,
    dropping,
    halved,
    keeping,
    kept_with_arithmetic,
    merged_afterwards,
    repeated,
    sharpness_aware,
    start,
    with_buffers_of,
)
from wholestep import nn, optim

compiled = ws.jit(device="interpreter")


def plain(function):
    return function


class Program(NamedTuple):
    """The parts of a step, and what to wrap further parts and the whole step in."""

    kept: Callable  # the gradients and the updated model
    dropped: Callable  # the gradients alone
    part: Callable
    whole: Callable


@pytest.fixture(params=["plain", "compiled in parts", "compiled whole"])
def program(request):
    part, whole = (compiled if request.param == name else plain for name in ("compiled in parts", "compiled whole"))
    return Program(part(ws.grad(keeping, has_aux=True)), part(ws.grad(dropping)), part, whole)


def moved(model, direction, distance):
    return optim.apply_updates(model, ws.tree.map(lambda x: distance * x, direction))


def second_gradient_near_the_update(program, state):
    grads, model = program.kept(state.model)
    return state.replace(model=model).apply_gradients(program.kept(by_arithmetic(model, grads))[0])


def second_gradient_near_the_start(program, state):
    grads, model = program.kept(state.model)
    return state.replace(model=model).apply_gradients(program.kept(moved(state.model, grads, 0.05))[0])


def second_update_kept(program, state):
    grads, nearby = program.kept(moved(state.model, program.dropped(state.model), 0.05))
    return state.replace(model=with_buffers_of(nearby, state.model)).apply_gradients(grads)


def there_and_back(program, state):
    ascent, model = program.kept(state.model)
    grads = program.dropped(nearby := moved(state.model, ascent, 0.05))
    return state.replace(model=with_buffers_of(model, descended(moved(nearby, ascent, -0.05), grads)))


def second_half_by_itself(program, state):
    grads, model = program.kept(state.model)
    finish = program.part(
        lambda state, grads: state.apply_gradients(ws.grad(dropping)(moved(state.model, grads, 0.05)))
    )
    return finish(state.replace(model=model), grads)


def two_batches(program, state):
    first, model = program.kept(state.model)
    return state.replace(model=model).apply_gradients(ws.tree.map(ws.add, first, program.kept(model, -X)[0]))


def adversarial(program, state):
    _, model = program.kept(state.model)
    attack = program.part(ws.grad(lambda x, model: keeping(model, x)[0]))(ws.asarray(X), model)
    return state.replace(model=model).apply_gradients(program.kept(model, X + 0.1 * ws.sign(attack))[0])


def statistics_first(program, state):
    state = state.replace(model=program.part(keeping)(state.model)[1])
    return state.apply_gradients(program.dropped(state.model))


def inspected_in_plain_python(program, state):
    grads, model = program.kept(state.model)
    ws.grad(dropping)(model)
    return state.replace(model=model).apply_gradients(grads)


def merged_into_the_next_state(program, state):
    grads, model = program.kept(state.model)
    state = state.apply_gradients(grads)
    return state.replace(model=with_buffers_of(model, state.model))


def two_steps_with_one_update(program, state):
    grads, model = program.kept(state.model)
    state = state.replace(model=model).apply_gradients(grads)
    return state.apply_gradients(program.dropped(state.model))


def line_search(program, state):
    grads, model = program.kept(state.model)
    for distance in (-0.8, -0.4, -0.2, -0.1):
        program.dropped(trial := moved(state.model, grads, distance))
    return state.replace(model=with_buffers_of(model, trial))


STEPS = [
    second_gradient_near_the_update,
    second_gradient_near_the_start,
    second_update_kept,
    there_and_back,
    second_half_by_itself,
    two_batches,
    adversarial,
    statistics_first,
    inspected_in_plain_python,
    merged_into_the_next_state,
    two_steps_with_one_update,
    line_search,
]


@cases({step.__name__: step for step in STEPS})
def test_a_step_with_several_passes_trains_from_one_start_again_and_again(case, program):
    step, state = program.whole(lambda state: case(program, state)), start()
    assert [repeated(step, state, count).model[1].num_batches_tracked for count in (4, 1, 1, 1)] == [4, 1, 1, 1]


@pytest.mark.parametrize("copy", [ws.device_put, lambda model: nn.cast(model, ws.float64)], ids=["put", "cast"])
def test_a_sweep_may_start_from_copies_and_merge_the_buffers_last(copy, program):
    @program.whole
    def step(model):
        grads, passed = program.kept(model)
        return with_buffers_of(passed, descended(model, grads))

    model = start().model
    assert [repeated(step, copy(model), 2)[1].num_batches_tracked for _ in range(4)] == [2] * 4


@pytest.mark.parametrize("is_apply_compiled", [False, True])
def test_lbfgs_may_drop_the_passes_of_its_line_search(is_apply_compiled):
    def apply(state, grads, value):
        return state.apply_gradients(grads, value=value, value_fn=dropping)

    gradient, apply = (
        compiled(ws.value_and_grad(keeping, has_aux=True)),
        compiled(apply) if is_apply_compiled else apply,
    )
    state = ws.TrainState.create(start().model, optim.lbfgs())
    for _ in range(4):
        (value, model), grads = gradient(state.model)
        state = apply(state.replace(model=model), grads, value)
    assert state.model[1].num_batches_tracked == 4


def test_gradients_may_be_taken_all_over_the_loss_landscape(program):
    model = start().model
    across, along = program.dropped(model), program.dropped(halved(model))
    rows = [moved(model, across, distance) for distance in (-0.2, -0.1, 0.1, 0.2)]
    slopes = [program.dropped(moved(row, along, distance)) for row in rows for distance in (-0.1, 0.1, 0.2)]
    assert all(slope[1].weight.any() for slope in slopes)


def test_a_gradient_at_nearby_weights_may_be_returned_beside_the_untouched_model(program):
    model, grads = program.whole(lambda model: (model, program.dropped(halved(model))))(start().model)
    assert grads[1].weight.any() and model[1].num_batches_tracked == 0


def test_many_tasks_may_adapt_from_one_model_without_their_statistics(program):
    state = start()
    for task in range(10):
        inner = program.kept(state.model, X * (task + 1))[0]
        grads, adapted = program.kept(by_arithmetic(state.model, inner))
    assert state.replace(model=with_buffers_of(adapted, state.model)).apply_gradients(grads).step == 1


def test_the_statistics_may_be_reset_before_each_step(program):
    first = start()

    def step(state):
        grads, model = program.kept(with_buffers_of(first.model, state.model))
        return state.replace(model=model).apply_gradients(grads)

    assert repeated(program.whole(step), first, 10).model[1].num_batches_tracked == 1


def fine_tuning(program):
    """The function that gives the change of a model over two right steps."""

    @program.whole
    def step(model):
        grads, model = program.kept(model)
        return descended(model, grads)

    def change(model):
        tuned = repeated(step, model, 2)
        return ws.tree.map(ws.subtract, tuned, model)

    return change


def test_a_task_vector_may_be_added_to_the_model_that_it_was_tuned_from(program):
    model = start().model
    change = fine_tuning(program)(model)
    for share in (0.25, 0.5, 0.75, 1.0):
        np.testing.assert_allclose(moved(model, change, share)[1].bias, share * change[1].bias, rtol=1e-6)


def test_a_server_may_step_by_the_change_of_a_client_that_has_the_statistics(program):
    change = fine_tuning(program)
    serve = program.whole(lambda state: state.apply_gradients(ws.tree.map(ws.negative, change(state.model))))
    assert repeated(serve, start(), 4).step == 4


@cases(
    {
        "where": lambda is_good, step, old: ws.tree.map(lambda *pair: ws.where(is_good, *pair), step(old), old),
        "cond": lambda is_good, step, old: ws.cond(is_good, step, plain, old),
    }
)
@pytest.mark.parametrize("step", [documented, merged_afterwards, kept_with_arithmetic])
def test_a_step_that_may_be_skipped_may_also_return_a_copy_with_the_old_buffers(case, step):
    @compiled
    def averaging(state):
        return case(state.step >= 0, step, state), halved(state.model)

    state, average = averaging(averaging(start())[0])
    assert (state.model[1].num_batches_tracked, average[1].num_batches_tracked) == (2, 1)


@pytest.mark.parametrize("step", [documented, merged_afterwards, kept_with_arithmetic, sharpness_aware])
def test_a_whole_compiled_step_leaves_its_state_packed(step):
    step, states = compiled(step), [start()]
    for _ in range(3):
        states.append(step(states[-1]))
    assert all(state._flat.packed is not None for state in states[1:])
