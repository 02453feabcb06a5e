"""Ten steps of graph networks, a U-Net, a GAN, a recommender and a physics-informed network agree with PyTorch."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.torch.twins import Twins

NODES, EDGES, ROWS = 9, 20, 4


def graph():
    return torch.randn(NODES, 4), torch.randint(NODES, (2, EDGES)), torch.randint(3, (NODES,))


class GCN(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.trained = nn.ModuleList([nn.Linear(4, 8), nn.Linear(8, 3)]), torch.arange(NODES) % 3 > 0

    def forward(self, x, edges, labels):
        source, target = torch.cat([edges, torch.arange(len(x)).repeat(2, 1)], 1)
        scale = x.new_zeros(len(x)).scatter_add_(0, target, x.new_ones(len(target))).pow_(-0.5)
        scale[scale == math.inf] = 0
        for layer in self.layers:
            messages = layer(x)[source] * (scale[source] * scale[target]).view(-1, 1)
            x = messages.new_zeros(len(x), messages.size(1)).index_add_(0, target, messages).tanh()
        return F.nll_loss(x.log_softmax(1)[self.trained], labels[self.trained])


class SparseGCN(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 8), nn.Linear(8, 3)
        self.rows = torch.rand(NODES, NODES).mul_(torch.rand(NODES, NODES) < 0.3).to_sparse_csr()

    def forward(self, x, adjacency, labels):
        hidden = torch.sparse.mm(adjacency, self.first(x)).tanh()
        return F.cross_entropy(self.rows @ self.second(hidden), labels)


ADJACENCY = (torch.arange(NODES * NODES).reshape(NODES, NODES) % 4 == 0).float().to_sparse()


class GAT(nn.Module):
    """Two heads of attention over each node's edges, and then a mean over each of three graphs."""

    def __init__(self):
        super().__init__()
        self.project, self.score, self.head = nn.Linear(4, 8), nn.Parameter(torch.randn(2, 2, 4)), nn.Linear(8, 1)

    def forward(self, x, edges, owner):
        source, target = edges
        h = self.project(x).view(-1, 2, 4)
        scores = F.leaky_relu((h * self.score[0]).sum(-1)[source] + (h * self.score[1]).sum(-1)[target], 0.2)
        index = target[:, None].expand_as(scores)
        peaks = scores.new_zeros(len(x), 2).scatter_reduce(0, index, scores.detach(), "amax", include_self=False)
        weights = (scores - peaks.index_select(0, target)).exp()
        weights = weights / (torch.zeros_like(peaks).scatter_add(0, index, weights).gather(0, index) + 1e-16)
        h = F.elu(torch.zeros_like(h).index_put_((target,), h[source] * weights[..., None], accumulate=True))
        pooled = h.new_zeros(3, 8).index_add(0, owner, h.flatten(1))
        return self.head(pooled / torch.bincount(owner, minlength=3).clamp(min=1)[:, None]).square().mean()


class UNet(nn.Module):
    def __init__(self):
        super().__init__()

        def block(inputs, outputs, norm=nn.BatchNorm2d):
            return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), norm(outputs), nn.SiLU(True))

        self.top, self.middle, self.bottom = block(1, 2), block(2, 4), block(4, 4, lambda size: nn.GroupNorm(2, size))
        self.up, self.merge, self.head = nn.ConvTranspose2d(4, 4, 2, 2), block(8, 2), nn.Conv2d(4, 2, 1)

    def forward(self, x, labels):
        middle = self.middle(F.max_pool2d(top := self.top(x), 2))
        up = F.pad(self.up(self.bottom(F.avg_pool2d(middle, 2))), [0, 1, 0, 1])
        up = F.interpolate(self.merge(torch.cat([middle, up], 1)), scale_factor=2, mode="bilinear", align_corners=True)
        logits, truth = self.head(torch.cat([top, up], 1)), F.one_hot(labels, 2).permute(0, 3, 1, 2).float()
        shares = logits.softmax(1)
        dice = (2 * (shares * truth).sum((2, 3)) + 1) / ((shares + truth).sum((2, 3)) + 1)
        return F.cross_entropy(logits, labels) + 1 - dice.mean()


class DLRM(nn.Module):
    def __init__(self):
        super().__init__()
        self.users, self.bottom = nn.Embedding(20, 4, padding_idx=0, max_norm=1.5), nn.Linear(3, 4)
        self.tags, self.history = nn.EmbeddingBag(30, 4, mode="mean"), nn.EmbeddingBag(30, 4, mode="sum")
        self.top = nn.Sequential(nn.Linear(10, 8), nn.Tanh(), nn.Linear(8, 1), nn.Sigmoid())

    def forward(self, dense, users, tags, history, offsets, weights, clicks):
        x = self.bottom(dense)
        features = torch.stack([x, self.users(users), self.tags(tags), self.history(history, offsets, weights)], 1)
        rows, columns = torch.tril_indices(4, 4, offset=-1)
        pairs = torch.bmm(features, features.transpose(1, 2))[:, rows, columns]
        return F.binary_cross_entropy(self.top(torch.cat([x, pairs], 1)).squeeze(1), clicks)


def clicks():
    bags = torch.randint(30, (11,)), F.pad(torch.randint(12, (ROWS - 1,)).sort().values, (1, 0)), torch.rand(11)
    return (
        torch.randn(ROWS, 3),
        torch.randint(20, (ROWS,)),
        torch.randint(30, (ROWS, 3)),
        *bags,
        torch.rand(ROWS).round(),
    )


class Burgers(nn.Module):
    """A physics-informed network for u_t + u u_x = viscosity u_xx, which learns the viscosity too."""

    def __init__(self):
        super().__init__()
        self.u = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 1))
        self.viscosity = nn.Parameter(torch.tensor(-2.0))

    def forward(self, x, t):
        x, t = x.clone().requires_grad_(True), t.clone().requires_grad_(True)
        u = self.u(torch.cat([x, t], 1))
        u_x, u_t = torch.autograd.grad(u, (x, t), torch.ones_like(u), create_graph=True)
        (u_xx,) = torch.autograd.grad(u_x.sum(), x, create_graph=True)
        start = self.u(torch.hstack([x, torch.zeros_like(t)])) + torch.sin(math.pi * x)
        return (u_t + u * u_x - self.viscosity.exp() * u_xx).pow(2).mean() + start.pow(2).mean()


def supervised(make_model):
    def make():
        model = make_model()
        optimizer = torch.optim.Adam(model.parameters(), 0.01, eps=1e-4)

        def step(*batch):
            optimizer.zero_grad()
            (loss := model(*batch)).backward()
            optimizer.step()
            return loss.item()

        return step, model, optimizer

    return make


def gan():
    """A convolutional GAN, with spectral normalisation and a gradient penalty. Its noise comes with the batch."""
    layers = [nn.ConvTranspose2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.SiLU(), nn.ConvTranspose2d(4, 1, 4, 2, 1)]
    generator, first = nn.Sequential(*layers, nn.Tanh()), nn.utils.spectral_norm(nn.Conv2d(1, 4, 4, 2, 1, bias=False))
    critic = nn.Sequential(first, nn.InstanceNorm2d(4, affine=True), nn.LeakyReLU(0.2), nn.Conv2d(4, 1, 3))
    g, d = (torch.optim.Adam(net.parameters(), 2e-3, (0.5, 0.999), 1e-4) for net in (generator, critic))

    def step(noise, real, shares):
        fake = generator(noise)
        critic.zero_grad()
        mixed = torch.lerp(real, fake.detach(), shares).requires_grad_()
        (slopes,) = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)
        loss = (critic(fake.detach()) - critic(real)).mean() + (slopes.flatten(1).norm(2, dim=1) - 1).square().mean()
        loss.backward()
        d.step()
        generator.zero_grad()
        verdicts = critic(fake).view(-1)
        (fooling := F.binary_cross_entropy_with_logits(verdicts, torch.full((len(real),), 1.0))).backward()
        g.step()
        return float(loss), float(fooling)

    return step, generator, critic, g, d


APPLICATIONS = {
    "gcn": (supervised(GCN), graph),
    "sparse gcn": (supervised(SparseGCN), lambda: (graph()[0], ADJACENCY, graph()[2])),
    "gat": (supervised(GAT), graph),
    "u-net": (supervised(UNet), lambda: (torch.randn(2, 1, 10, 10), torch.randint(2, (2, 10, 10)))),
    "gan": (gan, lambda: (torch.randn(ROWS, 3, 1, 1), torch.randn(ROWS, 1, 6, 6), torch.rand(ROWS, 1, 1, 1))),
    "recommender": (supervised(DLRM), clicks),
    "physics-informed": (supervised(Burgers), lambda: (torch.randn(ROWS, 1), torch.rand(ROWS, 1))),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support", "ignore:Converting a tensor with requires_grad")
@pytest.mark.parametrize("name", APPLICATIONS)
def test_ten_steps_agree_with_eager(name):
    make, make_batch = APPLICATIONS[name]
    twins = Twins(make, device="cpu", rtol=1e-3, atol=1e-4)
    for _ in range(10):
        twins(*make_batch())
    assert (twins.compiles, twins.compiled_calls) == (1, 8)


def test_a_transposed_convolution_gives_a_relu_no_slope_on_a_blank_background():
    def make():
        layer = nn.ConvTranspose2d(32, 32, 3, padding=1)
        nn.init.zeros_(layer.bias)
        return (lambda x: torch.autograd.grad(layer(x).relu().mean(), layer.bias)[0]), layer

    twins = Twins(make, device="cpu", rtol=1e-3, atol=0)
    for _ in range(3):
        twins(torch.randn(8, 32, 16, 16) * (torch.rand(8, 1, 16, 16) < 0.05))
    assert twins.compiled_calls


def test_a_sparse_matrix_that_is_changed_in_place_is_noticed():
    matrix, x = torch.eye(3).to_sparse(), torch.randn(3, 2)
    twins = Twins(lambda: (lambda x: matrix @ x,))
    for change in (lambda: None, lambda: matrix.values().mul_(2), lambda: matrix.add_(torch.ones(3, 3).to_sparse())):
        change()
        for _ in range(3):
            twins(x)
    assert twins.compiled_calls == 6
