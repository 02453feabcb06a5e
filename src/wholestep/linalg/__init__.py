"""Linear algebra: the array API standard's `linalg` extension for real dtypes, with `norm` and `solve_triangular`.

Every function takes a matrix or a stack of them, and works under `jit`, `vmap` and the derivatives. Integers give
float32, and half precision computes in float32.
"""

from wholestep._base import spelling as _spelling

__getattr__, __dir__, __all__ = _spelling.attach(__name__, __file__)
