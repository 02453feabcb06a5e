"""The tensors that a compiled step returns or keeps behave as PyTorch's would, in memory and under autograd."""

import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import wholestep as ws
import wholestep.torch
from tests.torch.test_jit import run, smooth
from tests.torch.twins import Twins, state_of


def test_results_share_memory_as_in_pytorch():
    compiled = wholestep.torch.jit(lambda x: ((y := x * 2)[1], y, y.T), strict=True, device="interpreter")
    for _ in range(3):
        row, whole, turned = compiled(torch.ones(2, 2))
        row.zero_()
        assert whole.tolist() == turned.T.tolist() == [[2, 2], [0, 0]]
    assert compiled._economy.compiled_calls == 1


def test_a_result_keeps_its_own_gradient():
    def step(x):
        example = x.clone().requires_grad_()
        (hidden := example.sin()).retain_grad()
        hidden.square().sum().backward()
        return example, hidden

    compiled = wholestep.torch.jit(step, device="interpreter", strict=True)
    for _ in range(4):
        example, hidden = compiled(x := torch.randn(3))
        torch.testing.assert_close((example.grad, hidden.grad), (2 * x.sin() * x.cos(), 2 * x.sin()))
    assert example.requires_grad and compiled._economy.compiled_calls == 2


def test_a_returned_view_of_a_gradient_changes_the_gradient():
    weight = torch.ones(2, 3, requires_grad=True)

    def step(x):
        weight.grad = None
        (weight * x).sum().backward()
        return weight.grad.data, weight.grad[1]

    compiled = wholestep.torch.jit(step, strict=True, device="interpreter")
    for _ in range(4):
        whole, row = compiled(x := torch.randn(2, 3))
        whole.mul_(2), row.zero_()
        assert torch.equal(weight.grad, x * torch.tensor([[2], [0]]))
    assert compiled._economy.compiled_calls == 2


def test_a_kept_view_of_an_argument_follows_the_argument():
    kept, x = types.SimpleNamespace(), torch.zeros(2, 3)
    compiled = wholestep.torch.jit(lambda x: setattr(kept, "row", x[1]), strict=True, device="interpreter")
    for number in range(4):
        compiled(x)
        x.fill_(number + 1)
        assert kept.row.tolist() == [number + 1] * 3


@pytest.mark.parametrize("target", ["result", "weight"])
def test_an_attribute_that_the_step_gives_a_tensor_is_not_lost(target):
    weight = torch.ones(3)

    def step(x):
        tensor = x * weight if target == "result" else weight
        tensor.total = x.sum()
        return tensor

    compiled = wholestep.torch.jit(step, device="interpreter")
    with pytest.warns(UserWarning, match="attributes of its own|changes weight"):
        for number in range(8):
            assert vars(compiled(torch.full((3,), number))).pop("total") == 3 * number


@pytest.mark.parametrize("route", ["returned", "kept"])
def test_a_generator_is_trained_through_what_the_critics_step_made(route):
    def train(wrap):
        torch.manual_seed(0)
        generator, critic, kept = nn.Linear(4, 4), smooth(), types.SimpleNamespace()
        g, d = (torch.optim.SGD(net.parameters(), 0.1) for net in (generator, critic))

        @wrap
        def critic_step(noise):
            d.zero_grad()
            critic((fake := generator(noise)).detach()).mean().backward()
            d.step()
            return fake if route == "returned" else setattr(kept, "fake", fake)

        for _ in range(6):
            fake = critic_step(torch.randn(5, 4))
            g.zero_grad()
            critic(fake if route == "returned" else kept.fake).square().mean().backward()
            g.step()
        return state_of([generator, critic])

    with pytest.warns(UserWarning, match="could still differentiate"):
        torch.testing.assert_close(train(wholestep.torch.jit), train(lambda step: step))


@pytest.mark.parametrize("kind", ["freed", "retained", "checkpointed"])
def test_results_that_pytorch_could_not_differentiate_again_need_no_detaching(kind):
    def make():
        model = smooth()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def step(x, y):
            optimizer.zero_grad()
            logits = checkpoint(model, x, use_reentrant=False) if kind == "checkpointed" else model(x)
            (loss := F.cross_entropy(logits, y)).backward(retain_graph=kind == "retained")
            optimizer.step()
            return loss, logits, logits.abs().mean()

        return step, model

    assert run(Twins(make)).compiled_calls == 2


def test_a_recurrent_state_may_be_passed_back_and_detached_inside():
    def make():
        cell = nn.GRUCell(4, 3)

        def step(x, h):
            (h := cell(x, h.detach())).sum().backward()
            return h

        return step, cell

    twins, h = Twins(make), torch.zeros(5, 3)
    for _ in range(8):
        h = twins(torch.randn(5, 4), h)
    assert twins.compiled_calls == 4


def test_a_backward_pass_into_the_graph_of_an_argument_is_left_to_pytorch():
    weight = torch.ones(3, requires_grad=True)
    compiled = wholestep.torch.jit(lambda x: (x * weight).sum().backward(), device="interpreter")
    with pytest.warns(UserWarning, match="through an earlier call"):
        for _ in range(5):
            compiled(weight + 1)
    weight.grad = None
    compiled(weight * 3)
    assert weight.grad.tolist() == [6] * 3


def two_heads():
    model = smooth()
    return lambda x: (model[:2](x).sum(), model(x).sum()), model


@pytest.mark.parametrize("autocast", [False, True])
def test_inference_outside_no_grad_can_still_be_differentiated(autocast):
    twins, x = Twins(two_heads, rtol=1e-2, atol=1e-2), torch.randn(5, 4)
    with torch.autocast("cpu", enabled=autocast):
        results = [(twins.eager(x), twins.compiled(x)) for _ in range(3)][-1]
    for first, _ in results:
        first.backward()
    torch.testing.assert_close(state_of(twins.actual), state_of(twins.expected))
    assert twins.compiled_calls == 1 and twins.actual[0][2].weight.grad is None


@pytest.mark.parametrize("has_hook", [False, True])
def test_a_forward_pass_that_the_caller_keeps_differentiating_runs_in_pytorch(has_hook):
    twins = Twins(lambda: (model := smooth(), model), strict=False)
    if has_hook:
        twins.both(lambda model: model[0].weight.register_hook(lambda gradient: gradient * 2))
    with pytest.warns(UserWarning, match="leaves the backward pass"):
        for number in range(7):
            results = twins.eager(x := torch.randn(5, 4)), twins.compiled(x)
            if number > 4 or not has_hook:
                sum(results).sum().backward()
    torch.testing.assert_close(state_of(twins.actual), state_of(twins.expected))
    assert twins.compiled_calls == 0


def test_a_number_that_changes_before_the_first_backward_pass_is_an_error():
    weight, settings = torch.ones(3, requires_grad=True), types.SimpleNamespace()
    compiled = wholestep.torch.jit(lambda: weight * settings.scale, strict=True, device="interpreter")
    for settings.scale in (1.0, 2.0, 3.0, 4.0):
        result = compiled()
    settings.scale = 5.0
    with pytest.raises(ws.StateError, match="has changed"):
        result.sum().backward()
