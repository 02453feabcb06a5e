"""Random numbers from keys, with JAX's names.

A key is a uint32 Array of shape (2,). A draw depends only on its key and arguments, so it works inside a compiled step,
and the same key gives the same draw again: get new keys from `split` or `fold_in`.
"""

from wholestep._base import spelling as _spelling

__getattr__, __dir__, __all__ = _spelling.attach(__name__, __file__)
