"""Ordinary models in PyTorch, each from its own package where one has it, with its loss and optimiser.

`python -m benchmarks.real_models NAME` prints where one step through `wholestep.torch.jit` spends its time.
"""

import dataclasses
import functools
import importlib
import itertools
import math
import sys
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks import catalog, torch_workloads

Optimizer = Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer]


@dataclasses.dataclass(frozen=True)
class Task:
    model: nn.Module
    batch: tuple[Tensor, ...]
    loss: Callable[..., Tensor]  # of the model and the batch
    optimizer: Optimizer
    max_norm: float | None = None  # of the gradients, if they are clipped


def import_timm() -> ModuleType:
    """timm imports torchvision for its data loaders. Its models do not use it, so it is installed without it."""
    parts = ("", ".ops", ".ops.misc", ".models", ".datasets", ".transforms", ".transforms.functional")
    blank = {f"torchvision{part}": mock.MagicMock() for part in parts if "timm" not in sys.modules}
    for module in blank.values():
        module.FrozenBatchNorm2d = type("FrozenBatchNorm2d", (), {})
    sys.modules.update(blank)
    try:
        return importlib.import_module("timm")
    finally:
        for name in blank:
            del sys.modules[name]


def _adam(rate: float) -> Optimizer:
    return functools.partial(torch.optim.Adam, lr=rate, fused=True)


def _adamw(rate: float) -> Optimizer:
    return functools.partial(torch.optim.AdamW, lr=rate, fused=True)


def _classification(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    return functional.cross_entropy(model(x), y)


def _regression(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    return functional.mse_loss(model(x), y)


def _pictures(count: int, pixels: int) -> Tensor:
    return torch.randn(count, 3, pixels, pixels).to(memory_format=torch.channels_last)


def _timm(name: str, count: int, pixels: int, optimizer: Optimizer) -> Task:
    model = import_timm().create_model(name, num_classes=10)
    return Task(model, (_pictures(count, pixels), torch.randint(10, (count,))), _classification, optimizer)


def resnet_cifar() -> Task:
    task = _timm("resnet18", 32, 32, functools.partial(torch.optim.SGD, lr=0.01, momentum=0.9, fused=True))
    task.model.conv1, task.model.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()
    return task


def resnet_finetune() -> Task:
    return _timm("resnet18", 8, 224, _adamw(1e-4))


def efficientnet() -> Task:
    return _timm("efficientnet_b0", 16, 96, _adamw(1e-4))


def convnext() -> Task:
    return _timm("convnext_atto", 32, 64, _adamw(1e-4))


def autoencoder() -> Task:
    widths, layers = (3, 32, 64, 128, 256), []
    for inputs, outputs in itertools.pairwise(widths):
        layers += [nn.Conv2d(inputs, outputs, 4, 2, 1), nn.ReLU(inplace=True)]
    for inputs, outputs in itertools.pairwise(reversed(widths)):
        layers += [nn.ConvTranspose2d(inputs, outputs, 4, 2, 1), nn.ReLU(inplace=True)]
    pictures = _pictures(32, 64).sigmoid()
    return Task(nn.Sequential(*layers[:-1]), (pictures, pictures.clone()), _regression, _adam(1e-3))


def minilm() -> Task:
    import transformers

    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=2).train()
    tokens = torch.randint(1000, model.config.vocab_size, (16, 64))
    mask = (torch.arange(64) < torch.randint(32, 65, (16, 1))).long()

    def loss(model: nn.Module, tokens: Tensor, mask: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(model(tokens, attention_mask=mask).logits, labels)

    return Task(model, (tokens * mask, mask, torch.randint(2, (16,))), loss, _adamw(5e-5), max_norm=1.0)


def _text(count: int, length: int, vocabulary: int) -> tuple[Tensor, Tensor]:
    text = torch.randint(vocabulary, (count, length + 1))
    return text[:, :-1].clone(), text[:, 1:].flatten().clone()


def gpt_long() -> Task:
    sizes = catalog.GPT(4, batch_size=1, context=2048, width=256)
    return Task(torch_workloads.GPT(sizes), _text(1, sizes.context, sizes.tokens), _classification, _adamw(1e-3))


def lstm_lm() -> Task:
    model = torch_workloads.LSTM(catalog.LSTM(256, batch_size=32, tokens=10_000, width=256))
    model.lstm = nn.LSTM(256, 256, num_layers=2, batch_first=True)
    return Task(model, _text(32, 64, 10_000), _classification, _adam(1e-3), max_norm=1.0)


class Siren(nn.Module):
    """Sine layers that map a pixel's position to its colour."""

    FREQUENCY = 30

    def __init__(self, widths: tuple[int, ...]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in itertools.pairwise(widths))
        for index, layer in enumerate(self.layers):
            bound = (6 / layer.in_features) ** 0.5 / self.FREQUENCY if index else 1 / layer.in_features
            nn.init.uniform_(layer.weight, -bound, bound)

    def forward(self, x: Tensor) -> Tensor:
        *hidden, last = self.layers
        for layer in hidden:
            x = torch.sin(self.FREQUENCY * layer(x))
        return last(x)


def siren() -> Task:
    positions = 2 * torch.rand(4096, 2) - 1
    colours = torch.sin(positions @ (8 * torch.randn(2, 3)))
    return Task(Siren((2, 256, 256, 256, 256, 3)), (positions, colours), _regression, _adam(1e-4))


def ppo() -> Task:
    def network(outputs: int) -> nn.Module:
        return nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))

    def loss(
        agent: nn.Module, seen: Tensor, actions: Tensor, old: Tensor, advantages: Tensor, returns: Tensor
    ) -> Tensor:
        policy = torch.distributions.Categorical(logits=agent.actor(seen), validate_args=False)
        ratio = (policy.log_prob(actions) - old).exp()
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        gain = torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()
        error = functional.mse_loss(agent.critic(seen).squeeze(1), returns)
        return 0.5 * error - gain - 0.01 * policy.entropy().mean()

    agent = nn.ModuleDict({"actor": network(4), "critic": network(1)})
    old = torch.full((64,), 0.25).log()
    batch = (torch.randn(64, 8), torch.randint(4, (64,)), old, torch.randn(64), torch.randn(64))
    return Task(agent, batch, loss, _adam(3e-4), max_norm=0.5)


def create(name: str, *, dropout: bool = True) -> Task:
    """The task of one of `catalog.REAL`, with the same weights and batch in every process."""
    torch.manual_seed(0)
    task = globals()[name.replace("-", "_")]()
    task.model.to(memory_format=torch.channels_last)
    for module in task.model.modules():
        if isinstance(module, nn.Dropout) and not dropout:
            module.p = 0.0
    return task


def prepare(
    name: str, *, backend: str | None = None, jit: bool = False, dropout: bool = True
) -> functools.partial[float]:
    """A function that takes the task's next step and reads back its loss. See `torch_workloads.training_step`."""
    task = create(name, dropout=dropout)
    step = torch_workloads.training_step(
        functools.partial(task.loss, task.model),
        task.optimizer(task.model.parameters()),
        backend=backend,
        jit=jit,
        max_norm=task.max_norm,
    )
    return functools.partial(step, *task.batch)


def _gradient_flops(gradient: torch.Size, x: torch.Size, weight: torch.Size, *settings: Any, **_: Any) -> int:
    """Each gradient of a convolution costs as much as the convolution. PyTorch's own formula ignores the groups."""
    is_transposed, wanted = settings[4], settings[7]
    batch, _channels, *pixels = x if is_transposed else gradient
    return 2 * batch * math.prod(pixels) * math.prod(weight) * sum(wanted[:2])


def flops(name: str) -> int:
    """The multiplications and additions in the products of one step, done directly."""
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    task = create(name)
    # The counter has no formula for the CPU's fused attention and LSTM, so those are taken apart.
    with (
        sdpa_kernel(SDPBackend.MATH),
        torch.backends.mkldnn.flags(enabled=False),
        FlopCounterMode(display=False, custom_mapping={torch.ops.aten.convolution_backward: _gradient_flops}) as mode,
    ):
        task.loss(task.model, *task.batch).backward()
    return mode.get_total_flops()


if __name__ == "__main__":
    import wholestep as ws

    advance = prepare(sys.argv[1], jit=True)
    advance()
    print(ws.profile(advance.func, *advance.args))
