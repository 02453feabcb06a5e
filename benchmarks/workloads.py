"""Every workload of the catalog on wholestep's public API.

step, state, batch = build("cnn")
state, loss = step(state, *batch)
"""

import itertools
from collections.abc import Callable

import wholestep as ws
from benchmarks import catalog
from wholestep import nn, optim

Step = Callable[..., tuple[ws.TrainState, ws.Array]]


class CNN(nn.Module):
    def __init__(self, _: catalog.CNN) -> None:
        self.c1 = nn.Conv2d(1, 16, 3, padding="same")
        self.c2 = nn.Conv2d(16, 32, 3, padding="same")
        self.l1 = nn.Linear(32 * 7 * 7, 128)
        self.l2 = nn.Linear(128, 10)

    def __call__(self, x: ws.Array) -> ws.Array:
        x = nn.max_pool2d(nn.relu(self.c1(x)), 2)
        x = nn.max_pool2d(nn.relu(self.c2(x)), 2)
        return self.l2(nn.relu(self.l1(x.reshape(len(x), -1))))


class MLP(nn.Module):
    def __init__(self, sizes: catalog.MLP) -> None:
        self.layers = [nn.Linear(*pair) for pair in itertools.pairwise(sizes.sizes)]

    def __call__(self, x: ws.Array) -> ws.Array:
        for layer in self.layers[:-1]:
            x = nn.relu(layer(x))
        return self.layers[-1](x)


class NNUE(nn.Module):
    def __init__(self, sizes: catalog.NNUE) -> None:
        self.features = nn.EmbeddingBag(sizes.features, sizes.hidden, mode="sum")
        self.bias = ws.zeros(sizes.hidden)
        self.output = nn.Linear(2 * sizes.hidden, 1)

    def __call__(self, mover: ws.Array, opponent: ws.Array) -> ws.Array:
        x = ws.concat([self.features(mover) + self.bias, self.features(opponent) + self.bias], axis=1)
        return nn.sigmoid(self.output(ws.square(ws.clip(x, 0, 1))))


class Block(nn.Module):
    def __init__(self, width: int, heads: int, *, causal: bool = True) -> None:
        self.heads, self.causal = heads, causal
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def __call__(self, x: ws.Array) -> ws.Array:
        qkv = self.qkv(self.norm1(x)).reshape(*x.shape[:2], 3, self.heads, -1)
        q, k, v = ws.unstack(qkv.transpose(2, 0, 3, 1, 4))
        mixed = nn.scaled_dot_product_attention(q, k, v, is_causal=self.causal)
        x = x + self.out(mixed.transpose(0, 2, 1, 3).reshape(x.shape))
        return x + self.down(nn.gelu(self.up(self.norm2(x))))


class GPT(nn.Module):
    def __init__(self, sizes: catalog.GPT) -> None:
        self.tokens = nn.Embedding(sizes.tokens, sizes.width)
        self.positions = ws.zeros((sizes.context, sizes.width))
        self.blocks = nn.Sequential(*(Block(sizes.width, sizes.heads) for _ in range(sizes.blocks)))
        self.norm = nn.LayerNorm(sizes.width)
        self.head = nn.Linear(sizes.width, sizes.tokens)

    def __call__(self, text: ws.Array) -> ws.Array:
        x = self.blocks(self.tokens(text) + self.positions)
        return self.head(self.norm(x)).reshape(text.size, -1)


class LSTM(nn.Module):
    def __init__(self, sizes: catalog.LSTM) -> None:
        self.tokens = nn.Embedding(sizes.tokens, sizes.width)
        self.lstm = nn.LSTM(sizes.width, sizes.hidden, batch_first=True)
        self.head = nn.Linear(sizes.hidden, sizes.tokens)

    def __call__(self, text: ws.Array) -> ws.Array:
        x, _ = self.lstm(self.tokens(text))
        return self.head(x).reshape(text.size, -1)


def _normed_conv(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        stride = 1 if inputs == outputs else 2
        self.first, self.second = _normed_conv(inputs, outputs, 3, stride), _normed_conv(outputs, outputs, 3)
        self.skip = nn.Identity() if inputs == outputs else _normed_conv(inputs, outputs, 1, stride)

    def __call__(self, x: ws.Array) -> ws.Array:
        return nn.relu(self.second(nn.relu(self.first(x))) + self.skip(x))


class ResNet(nn.Module):
    def __init__(self, sizes: catalog.ResNet) -> None:
        self.stem = _normed_conv(3, sizes.widths[0], 3)
        self.blocks = nn.Sequential(*(Residual(*pair) for pair in itertools.pairwise(sizes.widths)))
        self.head = nn.Linear(sizes.widths[-1], 10)

    def __call__(self, x: ws.Array) -> ws.Array:
        return self.head(self.blocks(nn.relu(self.stem(x))).mean(axis=(2, 3)))


class InvertedResidual(nn.Module):
    def __init__(self, inputs: int, hidden: int, outputs: int, stride: int) -> None:
        self.expand = _normed_conv(inputs, hidden, 1) if hidden > inputs else None
        self.depthwise = _normed_conv(hidden, hidden, 3, stride, groups=hidden)
        self.project = _normed_conv(hidden, outputs, 1)

    def __call__(self, x: ws.Array) -> ws.Array:
        y = x if self.expand is None else nn.relu6(self.expand(x))
        y = self.project(nn.relu6(self.depthwise(y)))
        return x + y if x.shape == y.shape else y


class MobileNet(nn.Module):
    def __init__(self, sizes: catalog.MobileNet) -> None:
        self.stem = _normed_conv(3, 32, 3)
        self.blocks = nn.Sequential(*(InvertedResidual(*block) for block in sizes.blocks()))
        self.last, self.head = _normed_conv(320, 1280, 1), nn.Linear(1280, 10)

    def __call__(self, x: ws.Array) -> ws.Array:
        x = self.blocks(nn.relu6(self.stem(x)))
        return self.head(nn.relu6(self.last(x)).mean(axis=(2, 3)))


class ViT(nn.Module):
    def __init__(self, sizes: catalog.ViT) -> None:
        self.patches = nn.Conv2d(3, sizes.width, 4, 4)
        self.token = ws.zeros((1, sizes.width))
        self.positions = ws.zeros((65, sizes.width))
        self.blocks = nn.Sequential(*(Block(sizes.width, sizes.heads, causal=False) for _ in range(sizes.blocks)))
        self.norm, self.head = nn.LayerNorm(sizes.width), nn.Linear(sizes.width, 10)

    def __call__(self, x: ws.Array) -> ws.Array:
        patches = self.patches(x).reshape(len(x), -1, 64).transpose(0, 2, 1)
        x = ws.concat([ws.broadcast_to(self.token, (len(x), *self.token.shape)), patches], axis=1)
        return self.head(self.norm(self.blocks(x + self.positions))[:, 0])


class DilatedBlock(nn.Module):
    def __init__(self, sizes: catalog.Dilated, dilation: int) -> None:
        self.first = nn.Conv1d(sizes.width, sizes.width, 3, padding=dilation, dilation=dilation)
        self.second = nn.Conv1d(sizes.width, sizes.width, 3, padding=dilation, dilation=dilation)
        self.dropout = nn.Dropout(sizes.dropout)

    def __call__(self, x: ws.Array) -> ws.Array:
        y = self.dropout(nn.relu(self.first(x)))
        return nn.relu(x + self.dropout(nn.relu(self.second(y))))


class Dilated(nn.Module):
    def __init__(self, sizes: catalog.Dilated) -> None:
        self.stem, self.head = nn.Conv1d(8, sizes.width, 1), nn.Linear(sizes.width, 10)
        self.blocks = nn.Sequential(*(DilatedBlock(sizes, 2**level) for level in range(sizes.blocks)))

    def __call__(self, x: ws.Array) -> ws.Array:
        return self.head(self.blocks(self.stem(x)).mean(axis=2))


class Matmul(nn.Module):
    def __init__(self, sizes: catalog.Matmul) -> None:
        self.shift = ws.zeros(sizes.inputs)
        self.layer = nn.Linear(sizes.inputs, sizes.outputs)

    def __call__(self, x: ws.Array) -> ws.Array:
        return self.layer(x + self.shift)


class Conv(nn.Module):
    def __init__(self, sizes: catalog.Conv) -> None:
        self.shift = ws.zeros(sizes.inputs) if sizes.shifted else None
        self.layer = nn.Conv2d(
            sizes.inputs, sizes.outputs, sizes.kernel, sizes.stride, sizes.kernel // 2, groups=sizes.groups
        )

    def __call__(self, x: ws.Array) -> ws.Array:
        return self.layer(x if self.shift is None else x + self.shift[:, None, None])


_MODELS = {
    model.__name__: model for model in (CNN, MLP, NNUE, GPT, LSTM, ResNet, MobileNet, ViT, Dilated, Matmul, Conv)
}
_LOSSES = {"cross_entropy": nn.cross_entropy, "squared_error": nn.mse_loss}
_OPTIMIZERS = {
    "sgd": optim.sgd,
    "momentum": lambda rate: optim.sgd(rate, momentum=0.9),
    "adamw": lambda rate: optim.adamw(rate, weight_decay=catalog.WEIGHT_DECAY),
}
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def build(name: str, device: str | None = None) -> tuple[Step, ws.TrainState, tuple[ws.Array, ...]]:
    """A workload's compiled step, its first state and its batch. The step donates the state."""
    workload = catalog.WORKLOADS[name]
    criterion = _LOSSES[workload.loss]

    def step(state: ws.TrainState, *batch: ws.Array) -> tuple[ws.TrainState, ws.Array]:
        loss, grads = ws.value_and_grad(lambda model: criterion(model(*batch[:-1]), batch[-1]))(state.model)
        return state.apply_gradients(grads), loss

    def evaluation(state: ws.TrainState, *batch: ws.Array) -> tuple[ws.TrainState, ws.Array]:
        return state, criterion(state.model(*batch[:-1]), batch[-1])

    def step_in_training_mode(state: ws.TrainState, x: ws.Array, y: ws.Array) -> tuple[ws.TrainState, ws.Array]:
        key = ws.random.fold_in(ws.random.key(0), state.step) if isinstance(workload, catalog.Dilated) else None

        def loss_fn(model: nn.Module) -> tuple[ws.Array, nn.Module]:
            output, model = nn.apply(model, x, train=True, key=key)
            return criterion(output, y), model

        (loss, model), grads = ws.value_and_grad(loss_fn, has_aux=True)(state.model)
        return state.replace(model=model).apply_gradients(grads), loss

    model = ws.tree.map_with_path(
        lambda path, leaf: leaf if path.endswith(_STATISTICS) else ws.asarray(catalog.first_weights(path, leaf.shape)),
        _MODELS[type(workload).__name__](workload),
    )
    state = ws.TrainState.create(model, _OPTIMIZERS[workload.optimizer or "sgd"](workload.rate))
    batch = tuple(map(ws.asarray, workload.batch()))
    if device is not None:
        state, batch = ws.device_put((state, batch), device)
    has_modes = isinstance(model, ResNet | MobileNet | Dilated)
    function = evaluation if workload.optimizer is None else step_in_training_mode if has_modes else step
    return ws.jit(function, device=device, donate=0), state, batch


def prepare(name: str, device: str | None = None) -> Callable[[], float]:
    """A function that takes the workload's next step and reads back its loss."""
    step, state, batch = build(name, device)

    def advance() -> float:
        nonlocal state
        state, loss = step(state, *batch)
        return loss.item()

    return advance
