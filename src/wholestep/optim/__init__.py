"""Optimisers and schedules, as in Optax: `init` and `update` pairs that chain."""

from wholestep._base import spelling as _spelling

__getattr__, __dir__, __all__ = _spelling.attach(__name__, __file__)
