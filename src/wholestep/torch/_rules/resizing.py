"""Resizing images."""

from collections.abc import Sequence
from typing import Any

import wholestep as ws
from wholestep.nn._resizing import resized
from wholestep.torch._rules.operands import is_float, pulled_back, widened
from wholestep.torch._rules.registry import Operation, rule
from wholestep.torch._tensors import Unsupported

_NAMES = [
    *(f"{kind}{rank}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for rank in (1, 2, 3)),
    *(f"upsample_{kind}" for kind in ("linear1d", "bilinear2d", "trilinear3d", "bicubic2d")),
    *(f"_upsample_{kind}2d_aa" for kind in ("bilinear", "bicubic")),
]


def _forward(op: Operation, x: ws.Array, size: Any, *settings: Any) -> Any:
    if not is_float(x) and "nearest" not in op.name:
        raise Unsupported("interpolates integers. Convert them to floats")
    return _resized(op.name, x, op.result.shape, settings)


def _backward(op: Operation, grad: ws.Array, size: Any, input_size: Any, *settings: Any) -> Any:
    zeros = ws.zeros(op.result.shape, dtype=grad.dtype)
    return pulled_back(lambda x: _resized(op.name, x, grad.shape, settings), grad, zeros)


# The "vec" overloads take scale factors in place of a size, and PyTorch turns them into these.
rule(*(f"{name}.default" for name in _NAMES))(widened(_forward))
rule(*(f"{name}_backward" for name in _NAMES))(widened(_backward))


def _resized(name: str, x: ws.Array, shape: tuple[int, ...], settings: Sequence[Any]) -> ws.Array:
    aligns_corners, *factors = (False, *settings) if "nearest" in name else settings
    for old, new, factor in zip(x.shape[2:], shape[2:], factors, strict=False):
        if isinstance(factor, ws.Array):
            raise Unsupported("resizes by a factor that changes between calls")
        if factor and factor != new / old and (new == old or (new == 2 * old and "nearest" in name)):
            # Some of PyTorch's kernels then ignore the factor, and others do not.
            raise Unsupported(f"resizes by {factor} from {old} to {new} elements. Pass recompute_scale_factor=True")
    mode = next(mode for mode in ("nearest_exact", "nearest", "bicubic", "linear") if mode in name)
    return resized(x, shape[2:], mode.replace("_", "-"), factors, aligns_corners, "_aa" in name)
