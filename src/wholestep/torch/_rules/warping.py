"""Sampling images and volumes at the points of a grid, as spatial transformers and optical flow do."""

import functools
import itertools
import operator
from typing import Any

import wholestep as ws
from wholestep.torch._rules.operands import cast, pulled_back, widened
from wholestep.torch._rules.registry import Operation, rule
from wholestep.torch._tensors import Unsupported

_LINEAR, _NEAREST, _CUBIC = range(3)  # PyTorch's codes for interpolation
_ZEROS, _BORDER, _REFLECTION = range(3)  # and for what lies outside the image


@rule("grid_sampler_2d", "grid_sampler_3d")
@widened
def grid_sample(op: Operation, x: ws.Array, grid: ws.Array, mode: int, padding: int, aligns_corners: bool) -> Any:
    if mode == _CUBIC:
        raise Unsupported("calls grid_sample with mode='bicubic'")
    space = x.shape[2:]
    # A point's coordinates start with the last axis.
    places = [_place(grid[..., -1 - axis], size, padding, aligns_corners) for axis, size in enumerate(space)]
    neighbours = [_neighbours(place, size, mode) for place, size in zip(places, space, strict=True)]
    examples, image, terms = ws.arange(len(x)).reshape(-1, *(1,) * len(space)), ws.moveaxis(x, 1, -1), []
    for corner in itertools.product(*neighbours):
        indices, insides, shares = zip(*corner, strict=True)
        values = ws.where(functools.reduce(operator.and_, insides)[..., None], image[(examples, *indices)], 0)
        terms.append(values * functools.reduce(operator.mul, shares)[..., None])
    return ws.moveaxis(functools.reduce(operator.add, terms), -1, 1)


@rule("grid_sampler_2d_backward", "grid_sampler_3d_backward")
@widened
def grid_sample_backward(op: Operation, grad: ws.Array, x: ws.Array, grid: ws.Array, *rest: Any) -> Any:
    *settings, _ = rest
    return pulled_back(lambda x, grid: grid_sample(op, x, grid, *settings), grad, x, grid)


def _place(coordinate: ws.Array, size: int, padding: int, aligns_corners: bool) -> ws.Array:
    """From a coordinate between -1 and 1 to a position among the elements of an axis."""
    low, span = (0, size - 1) if aligns_corners else (-0.5, size)
    place = (coordinate + 1) * (span / 2) + low
    if padding == _REFLECTION and span:
        phase = ws.abs(place - low) % (2 * span)
        place = ws.where(phase < span, phase, 2 * span - phase) + low
    # On the border itself the slope is zero, and NaN goes to the first element.
    return place if padding == _ZEROS else ws.where(place > 0, ws.where(place < size - 1, place, size - 1), 0)


def _neighbours(place: ws.Array, size: int, mode: int) -> list[tuple[ws.Array, ws.Array, ws.Array]]:
    """For each element that is read along an axis: its index, whether it exists, and its share."""
    first = ws.round(place) if mode == _NEAREST else ws.floor(place)
    shares = [ws.ones_like(place)] if mode == _NEAREST else [first + 1 - place, place - first]
    positions = [first + step for step in range(len(shares))]
    pairs = zip(positions, shares, strict=True)
    return [(ws.clip(cast(at, ws.int32), 0, size - 1), (at >= 0) & (at < size), share) for at, share in pairs]
