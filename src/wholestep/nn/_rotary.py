"""Rotary position embeddings."""

import numpy as np

import wholestep as ws
from wholestep._array.array import ArrayLike
from wholestep._base.errors import ArgumentError, ShapeError
from wholestep._base.options import check_bools
from wholestep.nn import _arguments
from wholestep.nn._module import Module


def rotary_embedding(
    input: ArrayLike,
    positions: ArrayLike | None = None,
    *,
    base: float = 10000.0,
    width: int | None = None,
    interleaved: bool = False,
    axis: int = -2,
    frequencies: ArrayLike | None = None,
) -> ws.Array:
    """Queries or keys, with pair i of each one's features rotated by `position * base ** (-2 * i / width)` radians.

    The features are on the last axis and the sequence on `axis`, so the default suits `[batch, heads, length, E]`.
    `positions` is `[length]` or `[batch, length]`, and counts from 0 by default. Only the first `width` features are
    rotated. Feature i pairs with `i + width / 2`, as in Hugging Face's Llama, or with `interleaved` its neighbour, as
    in GPT-J. `frequencies`, of shape `[width / 2]`, replaces the powers of `base`.

    >>> nn.rotary_embedding(ws.asarray([[1.0, 0.0], [1.0, 0.0]]), [0, np.pi / 2])[:, 1].tolist()
    [0.0, 1.0]
    """
    name, (x, dtype) = "rotary_embedding", _arguments.working(input)
    check_bools(name, interleaved=interleaved)
    axis = _arguments.axis_of(name, axis, x)
    width = x.shape[-1] if width is None else _arguments.count(name, "width", width)
    if axis == x.ndim - 1 or width % 2 or width > x.shape[-1]:
        raise ShapeError(
            f"{name} rotates an even number of the features on the last axis, along a sequence on an earlier axis. "
            f"Got width={width} and axis={axis} for shape {x.shape}."
        )
    if frequencies is None:
        frequencies = ws.asarray(_checked_base(name, base) ** (-np.arange(0, width, 2) / width), dtype=x.dtype)
    frequencies = _arguments.shaped(name, "frequencies", frequencies, (width // 2,), x.dtype)
    angles = _aligned(name, positions, x, axis) * frequencies
    pairs, side = ((width // 2, 2), -1) if interleaved else ((2, width // 2), -2)
    first, second = ws.unstack(x[..., :width].reshape(*x.shape[:-1], *pairs), axis=side)
    cos, sin = ws.cos(angles), ws.sin(angles)
    y = ws.stack([first * cos - second * sin, second * cos + first * sin], axis=side).reshape(*x.shape[:-1], width)
    return _arguments.cast(y if width == x.shape[-1] else ws.concat([y, x[..., width:]], axis=-1), dtype)


def _checked_base(name: str, base: float) -> float:
    if not (base := _arguments.number(name, "base", base)):
        raise ArgumentError(f"{name} needs base to be positive, got {base!r}.")
    return base


def _aligned(name: str, positions: ArrayLike | None, x: ws.Array, axis: int) -> ws.Array:
    """The positions as floats that broadcast against `x`."""
    length, shape = x.shape[axis], [1] * x.ndim
    places = _arguments.cast(ws.arange(length) if positions is None else positions, x.dtype)
    if places.shape not in [(length,), *([(1, length), (len(x), length)] if axis else [])]:
        raise ShapeError(
            f"{name} needs positions of shape [length] or [batch, length], got {places.shape} for input {x.shape} "
            f"whose sequence is on axis {axis}. If it is on another, pass that as axis=."
        )
    shape[0] = len(places) if places.ndim == 2 else 1
    shape[axis] = length
    return places.reshape(*shape)


class RotaryEmbedding(Module):
    """`rotary_embedding` as a layer. It holds no arrays.

    >>> nn.RotaryEmbedding(base=500_000.0)(ws.ones((2, 4, 5, 8))).shape
    (2, 4, 5, 8)
    """

    def __init__(
        self, width: int | None = None, base: float = 10000.0, *, interleaved: bool = False, axis: int = -2
    ) -> None:
        check_bools("RotaryEmbedding", interleaved=interleaved)
        self.width = None if width is None else _arguments.count("RotaryEmbedding", "width", width)
        self.base, self.interleaved, self.axis = _checked_base("RotaryEmbedding", base), interleaved, axis

    def __call__(self, input: ArrayLike, positions: ArrayLike | None = None) -> ws.Array:
        return rotary_embedding(
            input, positions, base=self.base, width=self.width, interleaved=self.interleaved, axis=self.axis
        )
