"""Dropout."""

import math
from typing import Any

import wholestep as ws
from wholestep._array.array import ArrayLike
from wholestep._graph.core import DType, Shape
from wholestep.nn import _arguments
from wholestep.nn._hyperparameters import Real, as_field, as_input, is_on, real
from wholestep.nn._module import Module
from wholestep.nn._scope import is_training, next_key
from wholestep.random import _as_chance, _bernoulli_at


def dropout(input: ArrayLike, p: Real = 0.5, *, key: ws.Array) -> ws.Array:
    """Zero each element with probability `p`, and divide the rest by `1 - p`. It does so in any mode."""
    (x, dtype), p = _arguments.working(input), real("dropout", "p", p, high=1)
    if not isinstance(p, ws.Array) and p in (0, 1):
        return ws.zeros_like(x, dtype=dtype) if p else _arguments.floating(input)
    is_kept = ws.random.bernoulli(key, as_input(1 - p), x.shape)
    return _arguments.cast(ws.where(is_kept, x * _gain(p), 0), dtype)


def dropout_operands(shape: Shape, dtype: DType, p: Real, key: ws.Array) -> list[ws.Array]:
    """Small arrays that broadcast to `shape`. Any part of them gives `dropout_at` what it needs for that part of x."""
    p = real("dropout", "p", p, high=1)
    row_starts = ws.arange(math.prod(shape[:-1]), dtype=ws.uint32).reshape(*shape[:-1], 1) * shape[-1]
    numbers = _as_chance(as_input(1 - p)), ws.asarray(_gain(p), dtype=dtype)
    return [*ws.asarray(key), *numbers, row_starts, ws.arange(shape[-1], dtype=ws.uint32)]


def dropout_at(x: ws.Array, *operands: ws.Array) -> ws.Array:
    """What `dropout` gives, as an elementwise function of x and `dropout_operands`."""
    key0, key1, chance, gain, row_start, column = operands
    return ws.where(_bernoulli_at(key0, key1, chance, row_start + column), x * gain, 0)


def _gain(p: Real) -> Any:
    """The factor for the elements that are kept."""
    return as_input(1 / (ws.where(p == 1, 1, 1 - p) if isinstance(p, ws.Array) else 1 if p == 1 else 1 - p))


def key_if_dropping(layer: Module, p: Real) -> ws.Array | None:
    """A fresh key if a layer with this rate is to drop now. A rate of 0 needs no mode, so it asks for none."""
    return next_key(layer) if is_on(p) and is_training() else None


class Dropout(Module):
    """`dropout` under `nn.apply(..., train=True, key=key)`. In inference it returns its input."""

    _fractions = ("p",)
    p: Real

    def __init__(self, p: Real = 0.5) -> None:
        self.p = as_field(real("Dropout", "p", p, high=1))

    def __call__(self, input: ArrayLike) -> ws.Array:
        key = key_if_dropping(self, self.p)
        return ws.asarray(input) if key is None else dropout(input, self.p, key=key)
