"""Dropout."""

import wholestep as ws
from wholestep._array.array import ArrayLike
from wholestep.nn import _arguments
from wholestep.nn._hyperparameters import Real, as_field, as_input, is_on, real
from wholestep.nn._module import Module
from wholestep.nn._scope import is_training, next_key


def dropout(input: ArrayLike, p: Real = 0.5, *, key: ws.Array) -> ws.Array:
    """Zero each element with probability `p`, and divide the rest by `1 - p`. It does so in any mode."""
    (x, dtype), p = _arguments.working(input), real("dropout", "p", p, high=1)
    if not isinstance(p, ws.Array) and p in (0, 1):
        return ws.zeros_like(x, dtype=dtype) if p else _arguments.floating(input)
    is_kept = ws.random.bernoulli(key, as_input(1 - p), x.shape)
    divisor = ws.where(p == 1, 1, 1 - p) if isinstance(p, ws.Array) else 1 - p
    return _arguments.cast(ws.where(is_kept, x * as_input(1 / divisor), 0), dtype)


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
