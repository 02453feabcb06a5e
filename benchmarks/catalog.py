"""What each workload is, in no framework's terms: its sizes, optimiser, batch, first weights and arithmetic.

`workloads`, `torch_workloads` and `jax_workloads` each write these models in their own way. `flops` counts the matrix
products of one step, done directly: forward, weight gradient and, where a layer has something to pass it to, input
gradient.
"""

import dataclasses
import itertools
import math
import zlib
from collections.abc import Iterator
from typing import Literal

import numpy as np

Batch = tuple[np.ndarray, ...]  # the model's inputs, and last the targets
WEIGHT_DECAY = 0.01


@dataclasses.dataclass(frozen=True, kw_only=True)
class Workload:
    batch_size: int
    rate: float = 0.05
    optimizer: Literal["sgd", "momentum", "adamw"] | None = "sgd"  # With none, a step only computes the loss.
    loss: Literal["cross_entropy", "squared_error"] = "cross_entropy"

    @property
    def flops(self) -> int:
        return 2 * self.batch_size * self._multiplications()

    def batch(self) -> Batch:
        return self._draw(np.random.default_rng(0))

    def _multiplications(self) -> int:
        """For one example."""
        raise NotImplementedError

    def _draw(self, random: np.random.Generator) -> Batch:
        raise NotImplementedError

    def _classified(self, random: np.random.Generator, shape: tuple[int, ...], classes: int) -> Batch:
        inputs = random.random((self.batch_size, *shape), np.float32)
        return inputs, random.integers(classes, size=self.batch_size, dtype=np.int32)

    def _regressed(self, random: np.random.Generator, *shapes: tuple[int, ...]) -> Batch:
        return tuple(random.standard_normal((self.batch_size, *shape), np.float32) for shape in shapes)


@dataclasses.dataclass(frozen=True)
class CNN(Workload):
    """Two 3 x 3 convolutions of 16 and 32 channels, each pooled, then 1568-128-10, on 28 x 28 images."""

    def _multiplications(self) -> int:
        return 2 * 28 * 28 * 9 * 16 + 3 * (14 * 14 * 9 * 16 * 32 + 1568 * 128 + 128 * 10)

    def _draw(self, random: np.random.Generator) -> Batch:
        return self._classified(random, (1, 28, 28), 10)


@dataclasses.dataclass(frozen=True)
class MLP(Workload):
    """Linear layers with ReLU between them."""

    sizes: tuple[int, ...]

    def _multiplications(self) -> int:
        first, *rest = (a * b for a, b in itertools.pairwise(self.sizes))
        return 2 * first + 3 * sum(rest)

    def _draw(self, random: np.random.Generator) -> Batch:
        return self._classified(random, self.sizes[:1], self.sizes[-1])


@dataclasses.dataclass(frozen=True)
class NNUE(Workload):
    """A sparse layer that two views share, a squared clipped ReLU, one output and a sigmoid."""

    features: int = 768
    hidden: int = 256
    active: int = 32

    def _multiplications(self) -> int:
        return 2 * self.hidden * (2 * self.active + 3)

    def _draw(self, random: np.random.Generator) -> Batch:
        # One feature from each of `active` ranges, so that none repeats within a view.
        span = self.features // self.active
        views = random.integers(span, size=(2, self.batch_size, self.active), dtype=np.int32)
        views += span * np.arange(self.active, dtype=np.int32)
        return *random.permuted(views, axis=-1), random.random((self.batch_size, 1), np.float32)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Text(Workload):
    tokens: int = 65
    context: int = 64
    width: int = 128

    def _draw(self, random: np.random.Generator) -> Batch:
        text = random.integers(self.tokens, size=(self.batch_size, self.context + 1), dtype=np.int32)
        return text[:, :-1].copy(), text[:, 1:].flatten()


@dataclasses.dataclass(frozen=True)
class GPT(Text):
    """Pre-norm blocks of causal attention and a GELU layer four times as wide."""

    blocks: int
    heads: int = 4

    def _multiplications(self) -> int:
        return 3 * self.context * self.width * (self.blocks * (12 * self.width + 2 * self.context) + self.tokens)


@dataclasses.dataclass(frozen=True)
class LSTM(Text):
    """An embedding, one LSTM layer, and a prediction of the next token."""

    hidden: int

    def _multiplications(self) -> int:
        return 3 * self.context * self.hidden * (4 * (self.width + self.hidden) + self.tokens)


@dataclasses.dataclass(frozen=True)
class ResNet(Workload):
    """Residual blocks with batch norm on 3 x 32 x 32 images. A block that widens also halves the image."""

    widths: tuple[int, ...]  # after the stem, and after each block

    def _multiplications(self) -> int:
        pixels = 32 * 32
        total = 2 * pixels * 27 * self.widths[0] + 3 * 10 * self.widths[-1]
        for before, after in itertools.pairwise(self.widths):
            pixels //= 1 if before == after else 4
            total += 3 * pixels * after * (9 * before + 9 * after + (before != after) * before)
        return total

    def _draw(self, random: np.random.Generator) -> Batch:
        return self._classified(random, (3, 32, 32), 10)


@dataclasses.dataclass(frozen=True)
class MobileNet(Workload):
    """MobileNetV2 on 3 x 32 x 32 images, with its first two strides left out as is usual at that size."""

    # The expansion, the output channels, the number of blocks, and the stride of the first block.
    stages = ((1, 16, 1, 1), (6, 24, 2, 1), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1))

    def blocks(self) -> Iterator[tuple[int, int, int, int]]:
        """The input, hidden and output channels of each block, and its stride."""
        inputs = 32
        for expansion, outputs, count, stride in self.stages:
            for index in range(count):
                yield inputs, expansion * inputs, outputs, 1 if index else stride
                inputs = outputs

    def _draw(self, random: np.random.Generator) -> Batch:
        return self._classified(random, (3, 32, 32), 10)


@dataclasses.dataclass(frozen=True)
class ViT(Workload):
    """ViT-tiny on 3 x 32 x 32 images: a class token and 64 patches, through the blocks of `GPT` without their mask."""

    blocks: int = 12
    width: int = 192
    heads: int = 3

    def _draw(self, random: np.random.Generator) -> Batch:
        return self._classified(random, (3, 32, 32), 10)


@dataclasses.dataclass(frozen=True)
class Dilated(Workload):
    """Residual blocks of two convolutions over 256 time steps, with dropout. Each block doubles the dilation."""

    blocks: int = 6
    width: int = 64
    dropout: float = 0.1

    def _draw(self, random: np.random.Generator) -> Batch:
        return self._classified(random, (8, 256), 10)


@dataclasses.dataclass(frozen=True)
class Matmul(Workload):
    """One linear layer. A trained shift of its input makes the step compute all three products."""

    inputs: int
    outputs: int

    def _multiplications(self) -> int:
        return 3 * self.inputs * self.outputs

    def _draw(self, random: np.random.Generator) -> Batch:
        return self._regressed(random, (self.inputs,), (self.outputs,))


@dataclasses.dataclass(frozen=True)
class Conv(Workload):
    """One convolution, padded by half its filter. With `shifted`, the step computes the input's gradient too."""

    inputs: int
    outputs: int
    size: int
    kernel: int
    stride: int
    groups: int

    @property
    def shifted(self) -> bool:
        return self.inputs > 3  # a layer with fewer channels is the first of its network

    @property
    def _output_size(self) -> int:
        return math.ceil(self.size / self.stride)

    def _multiplications(self) -> int:
        return (2 + self.shifted) * (self._output_size * self.kernel) ** 2 * self.inputs * self.outputs // self.groups

    def _draw(self, random: np.random.Generator) -> Batch:
        size = self._output_size
        return self._regressed(random, (self.inputs, self.size, self.size), (self.outputs, size, size))


def first_weights(name: str, shape: tuple[int, ...]) -> np.ndarray:
    """The values that every contender gives the parameter of this name, in PyTorch's layout."""
    uniform = 2 * np.random.default_rng(zlib.crc32(name.encode())).random(shape, np.float32) - 1
    if len(shape) > 1:
        return uniform / math.sqrt(math.prod(shape[1:]))
    return uniform / 10 + (1 if name.endswith("weight") else 0)


# The mean divides each gradient by the number of outputs, so the rate grows with it, or the loss would not move.
def _matmul(rows: int, inputs: int, outputs: int) -> tuple[str, Workload]:
    workload = Matmul(inputs, outputs, batch_size=rows, rate=outputs / 100, loss="squared_error")
    return f"matmul-{rows}x{inputs}x{outputs}", workload


def _conv(
    rows: int, size: int, inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1
) -> tuple[str, Workload]:
    kind = f"{'depthwise' if groups > 1 else 'conv'}{kernel}x{kernel}{f's{stride}' if stride > 1 else ''}"
    workload = Conv(
        inputs, outputs, size, kernel, stride, groups, batch_size=rows, rate=outputs / 100, loss="squared_error"
    )
    return f"{kind}-{rows}x{inputs}x{size}x{size}-{outputs}", workload


MAIN: dict[str, Workload] = {
    "cnn": CNN(batch_size=128),
    "mlp": MLP((784, 100, 10), batch_size=128),
    "tiny": MLP((2, 16, 16, 2), batch_size=32),
    "mlp-full": MLP((784, 100, 10), batch_size=60_000),
    "linear-full": MLP((784, 10), batch_size=60_000),
    "nnue": NNUE(batch_size=16_384, rate=1e-3, optimizer="adamw", loss="squared_error"),
    "gpt": GPT(4, batch_size=12, rate=1e-3, optimizer="adamw"),
}
SWEEP: dict[str, Workload] = dict(
    [
        _matmul(33, 65, 17),
        _matmul(127, 251, 509),
        _matmul(1009, 521, 257),
        _matmul(4099, 37, 3),
        _matmul(1024, 1024, 1024),
        _matmul(2048, 2048, 2048),
        _conv(64, 28, 1, 32, 5),
        _conv(32, 64, 3, 32, 3),
        _conv(16, 96, 3, 64, 7, stride=2),
        _conv(17, 23, 13, 29, 3),
        _conv(32, 28, 64, 64, 3),
        _conv(32, 7, 256, 256, 3),
        _conv(32, 14, 128, 256, 1),
        _conv(32, 16, 32, 64, 5),
        _conv(32, 32, 32, 64, 3, stride=2),
        _conv(32, 28, 64, 64, 3, groups=64),
        _conv(32, 28, 96, 96, 5, stride=2, groups=96),
        ("resnet", ResNet((16, 16, 16, 32, 32, 64, 64), batch_size=32, rate=0.01, optimizer="momentum")),
        ("lstm", LSTM(256, batch_size=32, rate=1e-3, optimizer="adamw")),
    ]
)
# These are timed only up to their first step, since they are here for the time that they take to compile.
DEEP: dict[str, Workload] = {
    "mobilenet": MobileNet(batch_size=16, rate=0.01, optimizer="momentum"),
    "vit": ViT(batch_size=16, rate=1e-3, optimizer="adamw"),
    "dilated": Dilated(batch_size=32, rate=1e-3, optimizer="adamw"),
}
# These are written in `real_models` alone, and reach wholestep through wholestep.torch.jit.
REAL = ("resnet-cifar", "resnet-finetune", "efficientnet", "convnext", "autoencoder")
REAL += ("minilm", "gpt-long", "lstm-lm", "siren", "ppo")
WITH_DROPOUT = ("minilm",)
# The time to compile each of these is compared with that for `gpt`.
VARIANTS: dict[str, Workload] = {
    "gpt-40": dataclasses.replace(MAIN["gpt"], blocks=40),
    "gpt-length": dataclasses.replace(MAIN["gpt"], context=48),
    "gpt-batch": dataclasses.replace(MAIN["gpt"], batch_size=7),
    "gpt-head": dataclasses.replace(MAIN["gpt"], tokens=80),
    "gpt-evaluation": dataclasses.replace(MAIN["gpt"], optimizer=None),
}
WORKLOADS = MAIN | SWEEP | DEEP | VARIANTS
