"""A compiled step writes a gradient over the last one only when nothing else can see that."""

import gc
import weakref

import pytest
import torch

import wholestep.torch


@pytest.fixture(params=["cpu", "interpreter"])
def trained(request):
    weight = torch.ones(2, 3, requires_grad=True)

    @wholestep.torch.jit(strict=True, device=request.param)
    def step(x):
        weight.grad = None
        (weight * x).sum().backward()

    for _ in range(3):
        step(torch.ones(2, 3))
    return weight, step


def test_a_gradient_that_only_its_parameter_holds_is_written_over(trained):
    weight, step = trained
    last = weakref.ref(weight.grad)
    step(torch.full((2, 3), 5.0))
    assert weight.grad is last() and weight.grad.tolist() == [[5] * 3] * 2


def test_a_gradient_that_is_held_in_any_way_keeps_its_values(trained):
    weight, step = trained

    def as_another_gradient(gradient):
        other = torch.ones(2, 3)
        other.grad = gradient
        return lambda: other.grad

    holders = [
        lambda gradient: lambda: gradient,
        lambda gradient: gradient[0].clone,
        lambda gradient: gradient.detach().clone,
        lambda gradient: lambda array=gradient.numpy(): torch.from_numpy(array),  # noqa: B008
        lambda gradient: lambda storage=gradient.untyped_storage(): torch.empty(0).set_(storage),  # noqa: B008
        as_another_gradient,
    ]
    for number, hold in enumerate(holders, 1):
        read = hold(weight.grad)
        step(torch.full((2, 3), number + 1.0))
        assert read().unique().tolist() == [number] and weight.grad.unique().tolist() == [number + 1]


def test_a_gradient_that_was_replaced_or_reshaped_is_made_anew(trained):
    weight, step = trained
    x = torch.arange(6.0).reshape(2, 3)
    changes = [
        lambda: setattr(weight, "grad", torch.zeros(2, 3)),
        lambda: setattr(weight.grad, "data", torch.zeros(2, 3)),
        lambda: weight.grad.as_strided_((2, 3), (1, 2)),
    ]
    for number, change in enumerate(changes, 2):
        change()
        step(x * number)
        assert torch.equal(weight.grad, x * number)


def test_dropping_a_gradient_frees_its_memory(trained):
    weight, step = trained
    (signature,) = step._signatures.values()
    memory = weakref.ref(signature.steps[0].gradients.stored.hosts[0])
    gc.disable()
    try:
        weight.grad = None
        assert memory() is None
    finally:
        gc.enable()


def test_a_returned_view_of_an_argument_shares_its_memory():
    step = wholestep.torch.jit(lambda x: (x[1], x * 2), strict=True, device="interpreter")
    for _ in range(3):
        whole = torch.arange(9.0).reshape(3, 3)
        step(whole[1:])[0].zero_()
        assert whole.sum(1).tolist() == [3, 12, 0]
    assert step._economy.compiled_calls == 1
