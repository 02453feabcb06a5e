"""Layers, activations and losses. Names, argument order and weight layouts are those of `torch.nn`."""

from wholestep._base import spelling as _spelling

__getattr__, __dir__, __all__ = _spelling.attach(__name__, __file__)
