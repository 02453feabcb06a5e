"""Dropout of elements, and of whole channels."""

import math
from typing import Any

import wholestep as ws
from wholestep._array.array import ArrayLike
from wholestep._base.errors import ShapeError
from wholestep._graph.core import DType, Shape
from wholestep.nn import _arguments
from wholestep.nn._hyperparameters import Real, as_field, as_input, is_on, real
from wholestep.nn._module import Module
from wholestep.nn._scope import is_training, next_key
from wholestep.random._discrete import as_chance, bernoulli_at


def dropout(input: ArrayLike, p: Real = 0.5, *, key: ws.Array) -> ws.Array:
    """Zero each element with probability `p`, and divide the rest by `1 - p`. It does so in any mode."""
    return _dropped("dropout", input, p, key, None)


def dropout1d(input: ArrayLike, p: Real = 0.5, *, key: ws.Array) -> ws.Array:
    """`dropout` of whole channels of `[N, C, L]` or `[C, L]`.

    >>> y = nn.dropout1d(ws.ones((2, 3, 4)), key=ws.random.key(0))
    >>> bool((y == y[..., :1]).all())
    True
    """
    x = ws.asarray(input)
    if x.ndim not in (2, 3):
        raise _arguments.not_spatial("dropout1d", 1, x)
    return _dropped("dropout1d", x, p, key, x.ndim - 1)


def dropout2d(input: ArrayLike, p: Real = 0.5, *, key: ws.Array) -> ws.Array:
    """`dropout` of whole channels of `[N, C, H, W]`. As in PyTorch, fewer axes are read as `[N, C, L]` or `[N, C]`.

    >>> y = nn.dropout2d(ws.ones((2, 3, 4, 4)), key=ws.random.key(0))
    >>> bool((y == y[..., :1, :1]).all())
    True
    """
    x = ws.asarray(input)
    if x.ndim not in (2, 3, 4):
        raise ShapeError(f"dropout2d takes input [batch, channels, height, width], got shape {x.shape}.")
    return _dropped("dropout2d", x, p, key, 2)


def dropout3d(input: ArrayLike, p: Real = 0.5, *, key: ws.Array) -> ws.Array:
    """`dropout` of whole channels of `[N, C, D, H, W]` or `[C, D, H, W]`.

    >>> nn.dropout3d(ws.ones((2, 3, 4, 4, 4)), key=ws.random.key(0)).shape
    (2, 3, 4, 4, 4)
    """
    x = ws.asarray(input)
    if x.ndim not in (4, 5):
        raise _arguments.not_spatial("dropout3d", 3, x)
    return _dropped("dropout3d", x, p, key, x.ndim - 3)


def _dropped(name: str, input: ArrayLike, p: Real, key: ws.Array, drawn_axes: int | None) -> ws.Array:
    """There is one draw for each index of the first `drawn_axes` axes, or with None for each element."""
    (x, dtype), p = _arguments.working(input), real(name, "p", p, high=1)
    if not isinstance(p, ws.Array) and p in (0, 1):
        return ws.zeros_like(x, dtype=dtype) if p else _arguments.floating(input)
    shape = x.shape if drawn_axes is None else (*x.shape[:drawn_axes], *(1,) * (x.ndim - drawn_axes))
    is_kept = ws.random.bernoulli(key, as_input(1 - p), shape)
    return _arguments.cast(ws.where(is_kept, x * _gain(p), 0), dtype)


def dropout_operands(shape: Shape, dtype: DType, p: Real, key: ws.Array) -> list[ws.Array]:
    """Small arrays that broadcast to `shape`. Any part of them gives `dropout_at` what it needs for that part of x."""
    p = real("dropout", "p", p, high=1)
    row_starts = ws.arange(math.prod(shape[:-1]), dtype=ws.uint32).reshape(*shape[:-1], 1) * shape[-1]
    numbers = as_chance(as_input(1 - p)), ws.asarray(_gain(p), dtype=dtype)
    return [*ws.asarray(key), *numbers, row_starts, ws.arange(shape[-1], dtype=ws.uint32)]


def dropout_at(x: ws.Array, *operands: ws.Array) -> ws.Array:
    """What `dropout` gives, as an elementwise function of x and `dropout_operands`."""
    key0, key1, chance, gain, row_start, column = operands
    return ws.where(bernoulli_at(key0, key1, chance, row_start + column), x * gain, 0)


def _gain(p: Real) -> Any:
    """The factor for the elements that are kept."""
    return as_input(1 / (ws.where(p == 1, 1, 1 - p) if isinstance(p, ws.Array) else 1 if p == 1 else 1 - p))


def key_if_dropping(layer: Module, p: Real) -> ws.Array | None:
    """A fresh key if a layer with this rate is to drop now. A rate of 0 needs no mode, so it asks for none."""
    return next_key(layer) if is_on(p) and is_training() else None


class Dropout(Module):
    """`dropout` under `nn.apply(..., train=True, key=key)`. In inference it returns its input."""

    _fractions = ("p",)
    _drop = staticmethod(dropout)
    p: Real

    def __init__(self, p: Real = 0.5) -> None:
        self.p = as_field(real(type(self).__name__, "p", p, high=1))

    def __call__(self, input: ArrayLike) -> ws.Array:
        key = key_if_dropping(self, self.p)
        return ws.asarray(input) if key is None else self._drop(input, self.p, key=key)


class Dropout1d(Dropout):
    """`dropout1d` in training. In inference it returns its input.

    >>> nn.apply(nn.Dropout1d(0.2), ws.ones((2, 3, 4)), train=True, key=ws.random.key(0))[0].shape
    (2, 3, 4)
    """

    _drop = staticmethod(dropout1d)


class Dropout2d(Dropout):
    """`dropout2d` in training. In inference it returns its input.

    >>> nn.apply(nn.Dropout2d(0.2), ws.ones((2, 3, 4, 4)), train=True, key=ws.random.key(0))[0].shape
    (2, 3, 4, 4)
    """

    _drop = staticmethod(dropout2d)


class Dropout3d(Dropout):
    """`dropout3d` in training. In inference it returns its input.

    >>> nn.apply(nn.Dropout3d(0.2), ws.ones((2, 3, 4, 4, 4)), train=True, key=ws.random.key(0))[0].shape
    (2, 3, 4, 4, 4)
    """

    _drop = staticmethod(dropout3d)
