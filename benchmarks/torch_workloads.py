"""Every workload of the catalog in PyTorch: channels-last, with fused optimisers, fused attention and EmbeddingBag."""

import functools
import itertools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks import catalog


class CNN(nn.Module):
    def __init__(self, _: catalog.CNN) -> None:
        super().__init__()
        self.c1, self.c2 = nn.Conv2d(1, 16, 3, padding=1), nn.Conv2d(16, 32, 3, padding=1)
        self.l1, self.l2 = nn.Linear(32 * 7 * 7, 128), nn.Linear(128, 10)

    def forward(self, x: Tensor) -> Tensor:
        x = functional.max_pool2d(self.c1(x).relu_(), 2)
        x = functional.max_pool2d(self.c2(x).relu_(), 2)
        return self.l2(self.l1(x.flatten(1)).relu_())


class MLP(nn.Module):
    def __init__(self, sizes: catalog.MLP) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in itertools.pairwise(sizes.sizes))

    def forward(self, x: Tensor) -> Tensor:
        *hidden, last = self.layers
        for layer in hidden:
            x = layer(x).relu_()
        return last(x)


class NNUE(nn.Module):
    def __init__(self, sizes: catalog.NNUE) -> None:
        super().__init__()
        self.features = nn.EmbeddingBag(sizes.features, sizes.hidden, mode="sum")
        self.bias = nn.Parameter(torch.zeros(sizes.hidden))
        self.output = nn.Linear(2 * sizes.hidden, 1)

    def forward(self, mover: Tensor, opponent: Tensor) -> Tensor:
        x = torch.cat([self.features(mover) + self.bias, self.features(opponent) + self.bias], dim=1)
        return self.output(x.clamp(0, 1).square()).sigmoid()


class Block(nn.Module):
    def __init__(self, width: int, heads: int, *, causal: bool = True) -> None:
        super().__init__()
        self.heads, self.causal = heads, causal
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm1(x)).view(*x.shape[:2], 3, self.heads, -1).permute(2, 0, 3, 1, 4).unbind()
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=self.causal)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.norm2(x))))


class GPT(nn.Module):
    def __init__(self, sizes: catalog.GPT) -> None:
        super().__init__()
        self.tokens = nn.Embedding(sizes.tokens, sizes.width)
        self.positions = nn.Parameter(torch.zeros(sizes.context, sizes.width))
        self.blocks = nn.Sequential(*(Block(sizes.width, sizes.heads) for _ in range(sizes.blocks)))
        self.norm, self.head = nn.LayerNorm(sizes.width), nn.Linear(sizes.width, sizes.tokens)

    def forward(self, text: Tensor) -> Tensor:
        return self.head(self.norm(self.blocks(self.tokens(text) + self.positions))).flatten(0, 1)


class LSTM(nn.Module):
    def __init__(self, sizes: catalog.LSTM) -> None:
        super().__init__()
        self.tokens, self.head = nn.Embedding(sizes.tokens, sizes.width), nn.Linear(sizes.hidden, sizes.tokens)
        self.lstm = nn.LSTM(sizes.width, sizes.hidden, batch_first=True)

    def forward(self, text: Tensor) -> Tensor:
        return self.head(self.lstm(self.tokens(text))[0]).flatten(0, 1)


def _normed_conv(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = 1 if inputs == outputs else 2
        self.first, self.second = _normed_conv(inputs, outputs, 3, stride), _normed_conv(outputs, outputs, 3)
        self.skip = nn.Identity() if inputs == outputs else _normed_conv(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return self.second(self.first(x).relu_()).add_(self.skip(x)).relu_()


class ResNet(nn.Module):
    def __init__(self, sizes: catalog.ResNet) -> None:
        super().__init__()
        self.stem, self.head = _normed_conv(3, sizes.widths[0], 3), nn.Linear(sizes.widths[-1], 10)
        self.blocks = nn.Sequential(*(Residual(*pair) for pair in itertools.pairwise(sizes.widths)))

    def forward(self, x: Tensor) -> Tensor:
        return self.head(functional.adaptive_avg_pool2d(self.blocks(self.stem(x).relu_()), 1).flatten(1))


class InvertedResidual(nn.Module):
    def __init__(self, inputs: int, hidden: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.expand = _normed_conv(inputs, hidden, 1) if hidden > inputs else None
        self.depthwise = _normed_conv(hidden, hidden, 3, stride, groups=hidden)
        self.project = _normed_conv(hidden, outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        y = x if self.expand is None else functional.relu6(self.expand(x))
        y = self.project(functional.relu6(self.depthwise(y)))
        return x + y if x.shape == y.shape else y


class MobileNet(nn.Module):
    def __init__(self, sizes: catalog.MobileNet) -> None:
        super().__init__()
        self.stem = _normed_conv(3, 32, 3)
        self.blocks = nn.Sequential(*(InvertedResidual(*block) for block in sizes.blocks()))
        self.last, self.head = _normed_conv(320, 1280, 1), nn.Linear(1280, 10)

    def forward(self, x: Tensor) -> Tensor:
        x = self.blocks(functional.relu6(self.stem(x)))
        return self.head(functional.relu6(self.last(x)).mean(dim=(2, 3)))


class ViT(nn.Module):
    def __init__(self, sizes: catalog.ViT) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, sizes.width, 4, 4)
        self.token = nn.Parameter(torch.zeros(1, sizes.width))
        self.positions = nn.Parameter(torch.zeros(65, sizes.width))
        self.blocks = nn.Sequential(*(Block(sizes.width, sizes.heads, causal=False) for _ in range(sizes.blocks)))
        self.norm, self.head = nn.LayerNorm(sizes.width), nn.Linear(sizes.width, 10)

    def forward(self, x: Tensor) -> Tensor:
        patches = self.patches(x).flatten(2).transpose(1, 2)
        x = torch.cat([self.token.expand(len(x), -1, -1), patches], dim=1)
        return self.head(self.norm(self.blocks(x + self.positions))[:, 0])


class DilatedBlock(nn.Module):
    def __init__(self, sizes: catalog.Dilated, dilation: int) -> None:
        super().__init__()
        self.first = nn.Conv1d(sizes.width, sizes.width, 3, padding=dilation, dilation=dilation)
        self.second = nn.Conv1d(sizes.width, sizes.width, 3, padding=dilation, dilation=dilation)
        self.dropout = nn.Dropout(sizes.dropout)

    def forward(self, x: Tensor) -> Tensor:
        y = self.dropout(functional.relu(self.first(x)))
        return functional.relu(x + self.dropout(functional.relu(self.second(y))))


class Dilated(nn.Module):
    def __init__(self, sizes: catalog.Dilated) -> None:
        super().__init__()
        self.stem, self.head = nn.Conv1d(8, sizes.width, 1), nn.Linear(sizes.width, 10)
        self.blocks = nn.Sequential(*(DilatedBlock(sizes, 2**level) for level in range(sizes.blocks)))

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.blocks(self.stem(x)).mean(dim=2))


class Matmul(nn.Module):
    def __init__(self, sizes: catalog.Matmul) -> None:
        super().__init__()
        self.shift, self.layer = nn.Parameter(torch.zeros(sizes.inputs)), nn.Linear(sizes.inputs, sizes.outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x + self.shift)


class Conv(nn.Module):
    def __init__(self, sizes: catalog.Conv) -> None:
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(sizes.inputs)) if sizes.shifted else None
        self.layer = nn.Conv2d(
            sizes.inputs, sizes.outputs, sizes.kernel, sizes.stride, sizes.kernel // 2, groups=sizes.groups
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x if self.shift is None else x + self.shift[:, None, None])


_MODELS = {
    model.__name__: model for model in (CNN, MLP, NNUE, GPT, LSTM, ResNet, MobileNet, ViT, Dilated, Matmul, Conv)
}
_LOSSES = {"cross_entropy": functional.cross_entropy, "squared_error": functional.mse_loss}
_OPTIMIZERS = {
    "sgd": lambda params, rate: torch.optim.SGD(params, rate, fused=True),
    "momentum": lambda params, rate: torch.optim.SGD(params, rate, momentum=0.9, fused=True),
    "adamw": lambda params, rate: torch.optim.AdamW(params, rate, weight_decay=catalog.WEIGHT_DECAY, fused=True),
}


def prepare(name: str, device: str = "cpu", *, backend: str | None = None, jit: bool = False) -> Callable[[], float]:
    """A function that takes the workload's next step and reads back its loss. See `training_step`."""
    # Every contender works in full float32.
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    workload = catalog.WORKLOADS[name]
    model, criterion = _MODELS[type(workload).__name__](workload), _LOSSES[workload.loss]
    for path, parameter in model.named_parameters():
        parameter.data = torch.tensor(catalog.first_weights(path, tuple(parameter.shape)))
    model.to(device, memory_format=torch.channels_last)
    optimizer = _OPTIMIZERS[workload.optimizer](model.parameters(), workload.rate)
    batch = [_tensor(array, device) for array in workload.batch()]

    def loss_fn(*batch: Tensor) -> Tensor:
        return criterion(model(*batch[:-1]), batch[-1])

    return functools.partial(training_step(loss_fn, optimizer, device, backend=backend, jit=jit), *batch)


def training_step(
    loss_fn: Callable[..., Tensor],
    optimizer: torch.optim.Optimizer,
    device: str = "cpu",
    *,
    backend: str | None = None,
    jit: bool = False,
    max_norm: float | None = None,
) -> Callable[..., float]:
    """A function that takes one step on a batch and reads back its loss.

    With a `backend`, the model and loss go through torch.compile, which on a GPU also records CUDA graphs. With `jit`,
    the whole step goes through wholestep.torch.jit.
    """
    if backend:
        torch.compiler.reset()  # or the workloads of one process would count as recompilations of one function
        mode = None if device == "cpu" else "reduce-overhead"
        options = {"strict": True} if backend == "wholestep" else None  # an error, and never PyTorch's time for ours
        # There is no `fullgraph=True`, since Dynamo leaves a recurrent layer to PyTorch, between two graphs.
        loss_fn = torch.compile(loss_fn, dynamic=False, mode=mode, backend=backend, options=options)
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]

    def step(*batch: Tensor) -> float:
        optimizer.zero_grad()
        loss = loss_fn(*batch)
        loss.backward()
        if max_norm is not None:
            nn.utils.clip_grad_norm_(parameters, max_norm, foreach=True)
        optimizer.step()
        return loss.item()

    if jit:
        import wholestep.torch

        return wholestep.torch.jit(step, strict=True)
    return step


def _tensor(array: np.ndarray, device: str) -> Tensor:
    tensor = torch.tensor(array, dtype=torch.int64 if array.dtype.kind == "i" else None, device=device)
    return tensor.to(memory_format=torch.channels_last) if array.ndim == 4 else tensor
