"""Hooks on the autograd node that stores a parameter's gradient."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import wholestep.torch
from tests.torch.test_jit import batch, run, training
from tests.torch.twins import Twins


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


def test_arguments_that_require_a_gradient_may_come_from_inference_mode():
    weight = torch.ones(4, 2, requires_grad=True)
    step = wholestep.torch.jit(lambda a, b: a.sum() + b.sum(), strict=True, device="interpreter")
    with torch.inference_mode():
        assert [step(weight[:2], torch.ones(3, requires_grad=True)).item() for _ in range(4)] == [7] * 4
    assert step._economy.compiled_calls == 2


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
