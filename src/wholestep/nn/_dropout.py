"""Dropout."""

import wholestep as ws
from wholestep._array.array import ArrayLike
from wholestep.nn import _arguments
from wholestep.nn._module import Module
from wholestep.nn._scope import is_training, next_key


def dropout(input: ArrayLike, p: float = 0.5, *, key: ws.Array) -> ws.Array:
    """Zero each element with probability `p`, and divide the rest by `1 - p`. It does so in any mode."""
    (x, dtype), p = _arguments.working(input), _arguments.number("dropout", "p", p, high=1)
    if p in (0, 1):
        return ws.zeros_like(x, dtype=dtype) if p else _arguments.floating(input)
    return _arguments.cast(ws.where(ws.random.bernoulli(key, 1 - p, x.shape), x * (1 / (1 - p)), 0), dtype)


def key_if_dropping(layer: Module, p: float) -> ws.Array | None:
    """A fresh key if a layer with this rate is to drop now. A rate of 0 needs no mode, so it asks for none."""
    return next_key(layer) if p > 0 and is_training() else None


class Dropout(Module):
    """`dropout` under `nn.apply(..., train=True, key=key)`. In inference it returns its input."""

    def __init__(self, p: float = 0.5) -> None:
        self.p = _arguments.number("Dropout", "p", p, high=1)

    def __call__(self, input: ArrayLike) -> ws.Array:
        key = key_if_dropping(self, self.p)
        return ws.asarray(input) if key is None else dropout(input, self.p, key=key)
