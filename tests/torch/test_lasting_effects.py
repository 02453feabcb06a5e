"""A call that fails while it is being recorded never repeats or skips what cannot be undone."""

import contextlib
import io
import json
import random
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import wholestep as ws
import wholestep.torch
from tests.torch.test_jit import batch, run, training
from tests.torch.twins import Twins

pytestmark = pytest.mark.filterwarnings("ignore:wholestep.torch.jit cannot compile")


def outcomes(step, calls):
    """What each call returns, or the class of what it raises. Each is given its number."""
    found = []
    for number in range(calls):
        try:
            found.append(step(number))
        except Exception as error:
            found.append(type(error))
    return found


def assert_as_eager(make, calls=8):
    """`make()` returns a step, and a function that gives what the step has left."""
    (eager, expected), (step, actual) = make(), make()
    assert outcomes(wholestep.torch.jit(step, device="interpreter"), calls) == outcomes(eager, calls)
    assert actual() == expected()


@pytest.mark.parametrize("bad", range(6))
def test_a_bad_batch_from_an_iterator_raises_whichever_call_takes_it(bad):
    def make():
        labels = iter([torch.tensor([9 if number == bad else number % 3]) for number in range(20)])
        return lambda _: F.nll_loss(torch.arange(3.0)[None], next(labels)).item(), lambda: len(list(labels))

    assert_as_eager(make)


@pytest.mark.parametrize("bad", range(1, 6))
@pytest.mark.parametrize("generator", [random.Random, np.random.default_rng])
def test_an_error_draws_no_second_random_number(generator, bad):
    def make():
        source = generator(0)
        return lambda number: source.random() / (number - bad), source.random

    assert_as_eager(make)


@pytest.mark.parametrize("period", [1, 2, 3, 4])
def test_a_log_file_that_takes_no_stand_in_is_written_once_and_whole(period):
    def make():
        file, weight = io.StringIO(), torch.zeros(())

        def step(number):
            loss = weight.add_(1).item()
            if number % period == 0:
                json.dump({"loss": loss, "step": number}, file)

        return step, lambda: (file.getvalue(), weight.item())

    assert_as_eager(make, 16)


def test_a_numpy_array_is_not_added_to_twice():
    def make():
        counts = np.zeros(1)
        return lambda number: (np.add(counts, 1, out=counts), json.dumps(number))[1], counts.tolist

    assert_as_eager(make)


def test_a_sparse_update_is_not_applied_twice():
    def make():
        weight = torch.zeros(3)
        return lambda number: (weight.add_(torch.ones(3).to_sparse()), json.dumps(number))[1], weight.tolist

    assert_as_eager(make)


@pytest.mark.parametrize("is_guarded", [False, True])
@pytest.mark.parametrize("raises", [False, True])
def test_an_effect_that_first_comes_in_the_recorded_call_is_not_repeated(raises, is_guarded):
    def make():
        file, weight = io.StringIO(), torch.ones((), requires_grad=True)

        def report():
            try:
                file.write("a rare message")
            finally:
                file.write("\n")

        def step(number):
            weight.square().backward()
            torch.set_grad_enabled(False)
            if number == 2:
                report() if is_guarded else file.write("a rare message")
            torch.set_grad_enabled(True)
            if number == 2 and raises:
                raise KeyError(number)

        return step, lambda: (file.getvalue(), weight.grad.item())

    assert_as_eager(make)


def test_strict_names_the_effect_and_keeps_the_error_as_its_cause():
    sizes = iter([3, 4, 3])
    step = wholestep.torch.jit(lambda x: x + torch.ones(next(sizes)), strict=True)
    step(torch.ones(3))
    with pytest.raises(ws.TraceError, match="changes sizes") as caught:
        step(torch.ones(3))
    assert "size of tensor" in str(caught.value.__cause__) and list(sizes) == [3]


def test_a_step_that_catches_an_error_of_the_recording_goes_the_way_that_it_would_in_pytorch():
    def make():
        lstm = nn.LSTM(2, 2)

        def step(x):
            try:
                (slope,) = torch.autograd.grad(lstm(x)[0].sum(), lstm.weight_ih_l0, create_graph=True)
                return slope.detach()
            except Exception:
                return torch.zeros(())

        return (step,)

    twins = Twins(make, strict=False)
    with pytest.warns(UserWarning, match="second derivative"):
        assert all(twins(torch.ones(3, 2)).shape == (8, 2) for _ in range(5))


@pytest.mark.slow
@pytest.mark.parametrize("shapes", [1, 20])
def test_torch_cond_keeps_working(shapes):
    def make():
        weight = torch.ones(4, requires_grad=True)

        def step(x):
            torch.cond(x.sum() > 0, lambda y: (y * weight).sin(), lambda y: (y * weight).cos(), (x,)).sum().backward()

        return step, weight

    twins = Twins(make, strict=False)
    for number in range(20):
        twins(torch.randn(2 + number % shapes, 4))


@pytest.mark.slow
def test_a_part_under_torch_compile_is_recorded_and_stays_compiled_for_other_callers():
    runs = []

    def backend(graph, examples):
        return lambda *args: (runs.append(print(file=io.StringIO())), graph(*args))[1]

    part = torch.compile(lambda x: x.sin(), backend=backend)
    step = wholestep.torch.jit(lambda x: part(x) + 1, device="interpreter")
    for _ in range(5):
        torch.testing.assert_close(step(x := torch.randn(3)), x.sin() + 1)
    runs.clear()
    part(x)
    assert (step._economy.compiled_calls, len(runs)) == (2, 1)


def test_a_compiled_function_inside_a_step_is_no_effect():
    inner = wholestep.torch.jit(lambda x: x.sin() + 1)
    twins = Twins(lambda: (lambda x: inner(inner(x)),), strict=False)
    with warnings.catch_warnings(action="error"):
        for _ in range(5):
            twins.compiled(torch.ones(3))
    assert twins.compiled_calls == 2


@pytest.mark.parametrize(
    "context",
    [
        lambda: sdpa_kernel(SDPBackend.MATH),
        lambda: torch.backends.cudnn.flags(enabled=False),
        lambda: torch.autocast("cpu", enabled=False),
        contextlib.nullcontext,
    ],
)
def test_a_setting_that_a_context_manager_restores_is_compiled(context):
    def loss(model, x, y):
        with context():
            return F.cross_entropy(model(x), y)

    assert run(Twins(training(loss), strict=False), 5).compiled_calls == 2


def accumulator(parameter):
    return torch.autograd.graph.get_gradient_edge(parameter).node


@pytest.mark.parametrize("is_frozen_between_calls", [False, True])
@pytest.mark.parametrize("kind", ["before", "after"])
def test_a_hook_on_a_gradients_accumulator_is_noticed_as_it_comes_and_goes(kind, is_frozen_between_calls):
    def make():
        model = nn.Linear(4, 3)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def step(x, y):
            model.requires_grad_()
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            model.requires_grad_(not is_frozen_between_calls)

        return step, model

    twins, held = run(Twins(make), 4), []

    def add(model):
        node, weight = accumulator(model.weight.requires_grad_()), model.weight
        weight.requires_grad_(not is_frozen_between_calls)
        before, after = lambda given: (given[0] * 3,), lambda *_: (weight.grad.mul_(3), None)[1]
        held.append((node, node.register_prehook(before) if kind == "before" else node.register_hook(after)))

    twins.both(add)
    assert run(twins, 3).compiled_calls == 4
    for _, handle in held:
        handle.remove()
    assert run(twins, 3).compiled_calls >= 6


def test_a_hook_on_the_accumulator_of_an_argument_is_noticed():
    step = wholestep.torch.jit(lambda x: x.sum().backward(), strict=True, device="interpreter")
    for factor in [1, 1, 1, 1, 3]:
        node = accumulator(x := torch.ones(2, requires_grad=True))
        if factor == 3:
            node.register_prehook(lambda given: (given[0] * 3,))
        step(x)
        assert x.grad.tolist() == [factor, factor]


def test_a_hook_that_removes_itself_in_the_recorded_call_is_not_compiled_in():
    twins, held = run(Twins(training()), 1), []

    def add(model, *_):
        held.append(node := accumulator(next(model.parameters())))
        handle = node.register_prehook(lambda given: (handle.remove(), (given[0] * 3,))[1])

    twins.both(add)
    assert run(twins, 4).compiled_calls == 2


def test_a_parameter_may_change_its_shape_between_compiled_calls():
    weight = torch.ones(3, requires_grad=True)
    step = wholestep.torch.jit(lambda: weight.sum().backward(), strict=True, device="interpreter")
    for _ in range(4):
        step()
    weight.data, weight.grad = torch.ones(5), None
    (weight * 2).sum().backward()
    assert weight.grad.tolist() == [2] * 5


def test_hooks_elsewhere_cost_no_recording():
    twins = run(Twins(training()), 3)
    for _ in range(3):
        torch.ones(1, requires_grad=True).register_hook(abs)
        twins(*batch())
    assert (twins.compiled._economy.recordings, twins.compiled_calls) == (1, 4)
