"""Long attention in PyTorch code reaches the CPU's blocks by every route."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.cpu.programs import arena_bytes
from tests.torch.test_backend import Compiled
from tests.torch.twins import Twins
from wholestep._compiler.rewriting import eliminate_common_subexpressions
from wholestep._graph.attention import Attention, AttentionGradient
from wholestep._graph.contraction import Product
from wholestep._graph.core import all_nodes

LENGTH = 512
TOO_RARE_TO_DROP = 1e-12


def calls(graph):
    """The numbers of distinct forward and backward passes."""
    kinds = [type(node.primitive) for node in eliminate_common_subexpressions(graph).nodes]
    return kinds.count(Attention), kinds.count(AttentionGradient)


class Grouped(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.project, self.dropout = nn.Linear(8, 16), dropout

    def forward(self, x):
        heads = self.project(x).view(len(x), LENGTH, 4, 4).transpose(1, 2)
        past = torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril()
        return F.scaled_dot_product_attention(*heads.split([2, 1, 1], dim=1), past, self.dropout, enable_gqa=True)


class Encoder(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(8, 2, 8, dropout, batch_first=True)
        self.register_buffer("future", nn.Transformer.generate_square_subsequent_mask(LENGTH))

    def forward(self, x):
        return self.layer(x, self.future)[..., :3]


def training(kind, dropout, *, autocast=False):
    model = kind(dropout)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(x):
        optimizer.zero_grad()
        with torch.autocast("cpu", enabled=autocast):
            loss = model(x).float().square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step, model


@pytest.mark.parametrize("dropout", [0.0, TOO_RARE_TO_DROP])
@pytest.mark.parametrize("kind", [Encoder, pytest.param(Grouped, marks=pytest.mark.slow)])
def test_a_step_runs_attention_once_each_way_and_agrees_with_pytorch(kind, dropout):
    twins, x = Twins(lambda: training(kind, dropout)), torch.randn(1, LENGTH, 8)
    for _ in range(3):
        twins(x)
    assert twins.compiled_calls
    assert calls(twins.compiled._traced_call(x).graph) == (1, 1)


@pytest.mark.slow
def test_the_cpu_stores_no_weights():
    twins, x = Twins(lambda: training(Encoder, TOO_RARE_TO_DROP), device="cpu"), torch.randn(4, LENGTH, 8)
    for _ in range(3):
        twins(x)
    one_byte_for_each_weight = 4 * 2 * LENGTH * LENGTH
    assert arena_bytes(twins.compiled._traced_call(x)) < one_byte_for_each_weight


@pytest.mark.slow
@pytest.mark.parametrize("kind, dropout", [(Grouped, 0.0), (Encoder, TOO_RARE_TO_DROP)])
def test_the_back_end_of_torch_compile_saves_no_weights(kind, dropout):
    model, x = kind(dropout), torch.randn(1, LENGTH, 8, requires_grad=True)
    compiled = Compiled(model, device="cpu")
    found, expected = (torch.autograd.grad(f(x).square().sum(), x) for f in (compiled, model))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
    ((signature,),) = (graph._signatures.values() for graph in compiled.graphs)
    backward = signature.program.backward.graph
    assert calls(backward) == (0, 1)
    assert all(x.size < 2 * LENGTH * LENGTH for x in backward.inputs)


@pytest.mark.parametrize("dropout", [0.0, pytest.param(TOO_RARE_TO_DROP, marks=pytest.mark.slow)])
def test_under_autocast_every_product_is_marked_as_bfloat16(dropout):
    twins = Twins(lambda: training(Encoder, dropout, autocast=True), rtol=0.02, atol=0.003)
    for _ in range(3):
        twins(x := torch.randn(1, LENGTH, 8))
    products = [node.primitive for node in all_nodes(twins.compiled._traced_call(x).graph)]
    assert {str(x.operand_dtype) for x in products if isinstance(x, Product)} == {"bfloat16"}
