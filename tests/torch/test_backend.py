"""`torch.compile(model, backend="wholestep")`, against the same code in eager PyTorch."""

import copy
import importlib.metadata
import tomllib
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import wholestep as ws
from tests.torch.twins import state_of
from wholestep.torch._backend.graphs import compile_graph

CLOSE = {"rtol": 1e-4, "atol": 1e-5}


class Compiled:
    """A function under torch.compile, with the graphs that the back end was given."""

    def __init__(self, function, *, device="interpreter", strict=True, **settings):
        torch.compiler.reset()
        self.graphs = []

        def backend(module, inputs):
            run = compile_graph(module, inputs, options={"device": device, "strict": strict})
            self.graphs.append(run.__self__)
            return run

        self.run = torch.compile(function, backend=backend, **settings)

    def __call__(self, *args):
        return self.run(*args)

    def total(self, count):
        return sum(getattr(graph.economy, count) for graph in self.graphs)


def agrees(function, use, *shapes, **settings):
    """`use(function, *leaves)` returns what to compare. The leaves' gradients are compared too."""
    compiled, outcomes = Compiled(function, **settings), []
    for run in (function, compiled):
        torch.manual_seed(0)
        leaves = [torch.randn(shape, requires_grad=True) for shape in shapes]
        outcomes.append((use(run, *leaves), [x.grad for x in leaves]))
    torch.testing.assert_close(outcomes[1], outcomes[0], **CLOSE)
    assert compiled.total("compiled_calls") == compiled.total("calls") > 0
    return compiled


def summed(run, *leaves):
    y = run(*leaves)
    y.square().sum().backward()
    return y


def trains_alike(model, batches, **settings):
    twin = copy.deepcopy(model)
    compiled, outcomes = Compiled(twin, **settings), []
    for run, module in ((model, model), (compiled, twin)):
        optimizer, losses = torch.optim.SGD(module.parameters(), 0.1, momentum=0.9), []
        for x in batches:
            optimizer.zero_grad()
            losses.append(run(x).square().mean())
            losses[-1].backward()
            optimizer.step()
        module.eval()
        with torch.no_grad():
            outcomes.append((losses, run(batches[0]), state_of([module, optimizer])))
    torch.testing.assert_close(outcomes[1], outcomes[0], **CLOSE)
    return compiled


def small_cnn():
    layers = [nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(16, 3))


def test_the_entry_point_names_the_back_end():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    target = project["entry-points"]["torch_dynamo_backends"]["wholestep"]
    assert importlib.metadata.EntryPoint("wholestep", target, "torch_dynamo_backends").load() is compile_graph


@pytest.mark.parametrize(("device", "layout"), [("cpu", torch.contiguous_format), ("interpreter", torch.channels_last)])
def test_a_cnn_trains_and_infers_with_its_buffers(device, layout):
    batches = [torch.randn(5, 2, 6, 6).to(memory_format=layout) for _ in range(3)]
    compiled = trains_alike(small_cnn().to(memory_format=layout), batches, device=device)
    assert (compiled.total("compiles"), compiled.total("compiled_calls")) == (2, 4)


def test_batch_sizes_may_change():
    batches = [torch.randn(size, 3) for size in (4, 5, 6, 5, 4)]
    compiled = trains_alike(nn.Sequential(nn.Linear(3, 4), nn.Tanh()), batches)
    assert compiled.total("compiled_calls") == 6


def test_sizes_that_seldom_repeat_stay_in_pytorch_and_a_steady_one_is_compiled():
    compiled = Compiled(lambda x: x.tanh() * x.shape[0], strict=False, dynamic=True)
    for size in range(2, 8):
        compiled(torch.ones(size))
    assert compiled.total("compiles") == 0
    for _ in range(20):
        torch.testing.assert_close(compiled(torch.ones(9)), torch.ones(9).tanh() * 9)
    assert compiled.total("compiles") == 1


def test_a_changing_float_is_an_input():
    def use(run, x):
        return [summed(lambda x, scale=scale: run(x, scale), x) for scale in (0.5, 0.25, 2.0, 3.0)]

    agrees(lambda x, scale: x.tanh() * scale, use, (3,))


def test_gradients_cross_a_graph_break_that_is_followed_by_a_change_in_place():
    def function(x, w):
        y = x @ w
        torch._dynamo.graph_break()
        z = y.sin()
        return y.mul_(2).sum() + z.detach()

    def relu_after(x, w):
        y = x @ w
        torch._dynamo.graph_break()
        return y.relu_() @ w

    assert len(agrees(relu_after, summed, (2, 3), (3, 3)).graphs) == 2
    agrees(function, summed, (2, 3), (3, 3))


def test_results_share_memory_as_in_pytorch():
    def function(x):
        y = x * 3
        return x[1:], y[0], y.t(), y.detach()

    def use(run, leaf):
        x = leaf * 1
        tail, row, columns, detached = run(x)
        tail.mul_(2), row.mul_(5)
        (x.square().sum() + columns.square().sum()).backward()
        return x, columns, detached

    agrees(function, use, (3, 2))


def test_a_custom_function_that_returns_a_view_keeps_its_backward_pass():
    class Reversal(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x.view_as(x)

        @staticmethod
        def backward(context, gradient):
            return -2 * gradient

    agrees(lambda x: Reversal.apply(x), summed, (3,))


def test_a_hook_changes_the_gradient_of_an_intermediate_and_of_a_returned_view():
    def hooked(y):
        y.register_hook(lambda gradient: gradient * 3)
        return y

    agrees(lambda x: hooked(x * 2).sin(), summed, (3,))
    x = torch.ones(3, requires_grad=True)
    with pytest.warns(UserWarning, match="view that has a hook"):
        Compiled(lambda x: hooked(x.view(-1))[1:], strict=False)(x).sum().backward()
    assert x.grad.tolist() == [0, 3, 3]


def test_a_graph_with_a_branch_runs_in_pytorch():
    compiled = Compiled(lambda x: torch.cond(x.sum() > 0, lambda x: x + 1, lambda x: x * 2, (x,)), strict=False)
    with pytest.warns(UserWarning, match="calls cond"):
        assert [compiled(torch.tensor([x])).item() for x in (3.0, -3.0)] == [4, -6]


def test_an_unused_result_gives_no_gradient_and_no_nan():
    def function(x, w):
        return x.tanh(), (x * 0).sqrt() * w

    agrees(function, lambda run, x, w: summed(lambda x: run(x, w)[0], x), (3,), (3,))


def test_inputs_may_have_gaps_and_be_expanded():
    def use(run, x, y):
        return summed(run, x[1:, ::2], y.expand(2, 3))

    agrees(lambda x, y: (x * y).t(), use, (3, 6), (3,))


def test_a_changed_input_that_overlaps_another_is_left_to_pytorch():
    def function(a, b):
        return a.add_(1) * b

    compiled, x, y = Compiled(function), torch.arange(4.0), torch.arange(4.0)
    compiled(torch.ones(3), torch.ones(3))
    torch.testing.assert_close((compiled(x[:3], x[1:]), x), (function(y[:3], y[1:]), y))


def test_dropout_follows_the_seed_and_its_gradient_has_the_same_mask():
    compiled, x = Compiled(lambda x: F.dropout(x, 0.25)), torch.ones(4000, requires_grad=True)
    torch.manual_seed(1)
    first, second = compiled(x), compiled(x)
    torch.manual_seed(1)
    assert torch.equal(compiled(x), first) and not torch.equal(first, second)
    assert (first == 0).float().mean().item() == pytest.approx(0.25, abs=0.03)
    first.sum().backward()
    torch.testing.assert_close(x.grad, first.detach())


def test_a_gradient_penalty_is_differentiated():
    def use(run, x, w):
        (slope,) = torch.autograd.grad(run(x, w, x * 2).sum(), x, create_graph=True)
        slope.square().sum().backward()

    agrees(lambda x, w, y: (x @ w).tanh() * y, use, (2, 3), (3, 3))


@pytest.mark.parametrize("inside", [False, True])
def test_checkpointing_works_around_a_graph_and_inside_it(inside):
    def layer(x, w):
        return (x @ w).tanh()

    def saving(function):
        return lambda x, w: checkpoint(function, x, w, use_reentrant=False, early_stop=False)

    if inside:
        agrees(saving(layer), summed, (2, 3), (3, 3))
    else:
        agrees(layer, lambda run, x, w: summed(saving(run), x, w), (2, 3), (3, 3))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_dropout_mask_while_sizes_change(reentrant):
    compiled = Compiled(lambda x: F.dropout(x, 0.5), strict=False, dynamic=True)
    for size in (20, 20, 30, 20):
        x = torch.ones(size, requires_grad=True)
        y = checkpoint(compiled, x, use_reentrant=reentrant)
        y.sum().backward()
        torch.testing.assert_close(x.grad, y.detach())


@pytest.mark.parametrize("dynamic", [False, True], ids=["compiled", "left to PyTorch"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_inside_a_graph_repeats_the_dropout_mask(reentrant, dynamic):
    def function(x):
        return checkpoint(lambda x: F.dropout(x) * x, x, use_reentrant=reentrant)

    compiled = Compiled(function, strict=not dynamic, dynamic=dynamic, fullgraph=True)
    (y := compiled(x := torch.ones(100, requires_grad=True))).sum().backward()
    assert torch.equal(x.grad, 2 * y) and compiled.total("compiled_calls") == (not dynamic)


def test_autograd_notices_a_changed_input_and_a_second_backward_pass():
    compiled, x = Compiled(lambda x: x.sin().exp()), torch.ones(3, requires_grad=True)
    y = compiled(x).sum()
    y.backward()
    with pytest.raises(RuntimeError, match="second time"):
        y.backward()
    y = compiled(x).sum()
    x.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


def test_a_label_out_of_range_raises_pytorchs_error_and_the_next_call_is_compiled():
    compiled, x = Compiled(lambda x, y: F.cross_entropy(x, y)), torch.randn(2, 3, requires_grad=True)
    for _ in range(2):
        with pytest.raises(IndexError, match="out of bounds"):
            compiled(x, torch.tensor([0, 7]))
        torch.testing.assert_close(compiled(x, torch.tensor([0, 1])), F.cross_entropy(x, torch.tensor([0, 1])))
    assert compiled.total("compiled_calls") == 2


def test_what_cannot_be_translated_runs_in_pytorch_with_one_warning():
    def function(x):
        return torch.fft.rfft(x).abs()

    compiled, x = Compiled(function, strict=False), torch.randn(4)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for size in (4, 4, 3, 2):
            torch.testing.assert_close(compiled(x[:size]), function(x[:size]))
    (warning,) = [w for w in caught if "wholestep" in str(w.message)]
    assert (warning.filename, warning.lineno) == (__file__, function.__code__.co_firstlineno + 1)
    with pytest.raises(ws.TraceError, match="complex64"):
        Compiled(function)(x)


@pytest.mark.slow
def test_a_transformer_trains():
    model = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    trains_alike(model, [torch.randn(size, 5, 8) for size in (3, 3, 2)], device="cpu")
