"""Residual networks with the tensor names of timm and torchvision, so that their weight files load as they are.

This file uses only the public API: copy it to change the network.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import wholestep as ws
from wholestep import nn

__all__ = ["ARCHITECTURES", "ResNet", "sizes_of"]

_USUAL_WIDTH = 64
_EXPANSION = 4  # A bottleneck block has this many times its stage's channels at its ends.


class _Architecture(NamedTuple):
    blocks: tuple[int, int, int, int]  # in each stage
    bottleneck: bool = False
    groups: int = 1
    widening: int = 1  # of the middle of a bottleneck block


ARCHITECTURES = {
    "resnet10": _Architecture((1, 1, 1, 1)),
    "resnet18": _Architecture((2, 2, 2, 2)),
    "resnet34": _Architecture((3, 4, 6, 3)),
    "resnet26": _Architecture((2, 2, 2, 2), True),
    "resnet50": _Architecture((3, 4, 6, 3), True),
    "resnet101": _Architecture((3, 4, 23, 3), True),
    "resnet152": _Architecture((3, 8, 36, 3), True),
    "wide_resnet50_2": _Architecture((3, 4, 6, 3), True, widening=2),
    "wide_resnet101_2": _Architecture((3, 4, 23, 3), True, widening=2),
    "resnext50_32x4d": _Architecture((3, 4, 6, 3), True, groups=32, widening=2),
    "resnext101_32x4d": _Architecture((3, 4, 23, 3), True, groups=32, widening=2),
    "resnext101_32x8d": _Architecture((3, 4, 23, 3), True, groups=32, widening=4),
}


def _conv(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> nn.Conv2d:
    init = nn.init.kaiming_normal(mode="fan_out")
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False, weight_init=init)


def _closing_norm(channels: int) -> nn.BatchNorm2d:
    """A norm that starts at zero, so that each block starts as the identity."""
    return nn.replace(nn.BatchNorm2d(channels), "weight", ws.zeros(channels))


def _shortcut(inputs: int, outputs: int, stride: int) -> nn.Module:
    if (inputs, stride) == (outputs, 1):
        return nn.Identity()
    return nn.Sequential(_conv(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs))


class _BasicBlock(nn.Module):
    """Two 3 x 3 convolutions, added to the input."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        self.conv1, self.bn1 = _conv(inputs, outputs, 3, stride), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = _conv(outputs, outputs, 3), _closing_norm(outputs)
        self.downsample = _shortcut(inputs, outputs, stride)

    def __call__(self, x: ws.Array) -> ws.Array:
        inner = nn.relu(self.bn1(self.conv1(x)))
        return nn.relu(self.bn2(self.conv2(inner)) + self.downsample(x))


class _Bottleneck(nn.Module):
    """A 3 x 3 convolution on fewer channels between two 1 x 1 convolutions, added to the input."""

    def __init__(self, inputs: int, middle: int, outputs: int, stride: int, groups: int) -> None:
        self.conv1, self.bn1 = _conv(inputs, middle, 1), nn.BatchNorm2d(middle)
        self.conv2, self.bn2 = _conv(middle, middle, 3, stride, groups), nn.BatchNorm2d(middle)
        self.conv3, self.bn3 = _conv(middle, outputs, 1), _closing_norm(outputs)
        self.downsample = _shortcut(inputs, outputs, stride)

    def __call__(self, x: ws.Array) -> ws.Array:
        inner = nn.relu(self.bn1(self.conv1(x)))
        inner = nn.relu(self.bn2(self.conv2(inner)))
        return nn.relu(self.bn3(self.conv3(inner)) + self.downsample(x))


class ResNet(nn.Module):
    """A classifier for images (N, `channels`, H, W) of any size, which gives logits (N, `classes`).

    `architecture` is one of ARCHITECTURES, or it is an ArgumentError. `width` is the channels of the first stage.

    >>> from wholestep.recipes.resnet import ResNet
    >>> ResNet("resnet10", classes=3, width=4)(ws.zeros((2, 3, 32, 32))).shape
    (2, 3)
    """

    def __init__(
        self, architecture: str = "resnet18", *, classes: int = 1000, channels: int = 3, width: int = _USUAL_WIDTH
    ) -> None:
        if architecture not in ARCHITECTURES:
            raise ws.ArgumentError(f"There is no ResNet {architecture!r}. Choose one of: {', '.join(ARCHITECTURES)}.")
        depths, bottleneck, groups, widening = ARCHITECTURES[architecture]
        self.conv1, self.bn1 = _conv(channels, width, 7, 2), nn.BatchNorm2d(width)
        stages, inputs = [], width
        for stage, depth in enumerate(depths):
            blocks: list[nn.Module] = []
            for block in range(depth):
                planes, stride = width << stage, 2 if stage and not block else 1
                if bottleneck:
                    blocks.append(_Bottleneck(inputs, planes * widening, planes * _EXPANSION, stride, groups))
                else:
                    blocks.append(_BasicBlock(inputs, planes, stride))
                inputs = planes * _EXPANSION if bottleneck else planes
            stages.append(nn.Sequential(*blocks))
        self.layer1, self.layer2, self.layer3, self.layer4 = stages
        self.fc = nn.Linear(inputs, classes)

    def features(self, x: ws.Array) -> ws.Array:
        """What the head sees: the mean of each channel of the last stage."""
        x = nn.max_pool2d(nn.relu(self.bn1(self.conv1(x))), 3, 2, 1)
        pooled: ws.Array = self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean(axis=(2, 3))
        return pooled

    def __call__(self, x: ws.Array) -> ws.Array:
        return self.fc(self.features(x))


def sizes_of(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """The `architecture`, `channels` and `width` of the ResNet that has these tensors, which `ws.load` gives.

    Raises FormatError if they are of no network in ARCHITECTURES.

    >>> from wholestep.recipes.resnet import ResNet, sizes_of
    >>> ws.save("small.safetensors", ResNet("resnet26", width=4))
    >>> sizes_of(ws.load("small.safetensors"))
    {'architecture': 'resnet26', 'channels': 3, 'width': 4}
    """
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    stem, middle = shapes.get("conv1.weight", (0, 0, 0, 0)), shapes.get("layer1.0.conv2.weight")
    if stem[2:] == (7, 7) and 0 < (width := stem[0]) <= _USUAL_WIDTH:
        depths = tuple(
            sum(name.startswith(f"layer{stage}.") and name.endswith(".conv2.weight") for name in tensors)
            for stage in (1, 2, 3, 4)
        )
        for name, (blocks, bottleneck, groups, widening) in ARCHITECTURES.items():
            expected = (blocks, bottleneck, (width * widening, width * widening / groups, 3, 3))
            if (depths, "layer1.0.conv3.weight" in tensors, middle) == expected:
                return {"architecture": name, "channels": stem[1], "width": width}
    raise ws.FormatError(f"These are not the tensors, under timm's names, of any of: {', '.join(ARCHITECTURES)}.")
