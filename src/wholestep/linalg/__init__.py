"""Linear algebra: the array API standard's `linalg` extension for real dtypes, with `norm` and `solve_triangular`.

Every function takes a matrix or a stack of them, and works under `jit`, `vmap` and the derivatives. Integers give
float32, and half precision computes in float32.
"""

from wholestep._array.manipulation import matrix_transpose
from wholestep._array.products import matmul, tensordot, vecdot
from wholestep.linalg._factorisations import cholesky, eigh, eigvalsh, qr, svd, svdvals
from wholestep.linalg._norms import matrix_norm, norm, vector_norm
from wholestep.linalg._products import cross, diagonal, matrix_power, outer, trace
from wholestep.linalg._rank import matrix_rank, pinv
from wholestep.linalg._systems import det, inv, slogdet, solve, solve_triangular

__all__ = [
    "cholesky",
    "cross",
    "det",
    "diagonal",
    "eigh",
    "eigvalsh",
    "inv",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "matrix_transpose",
    "norm",
    "outer",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "solve_triangular",
    "svd",
    "svdvals",
    "tensordot",
    "trace",
    "vecdot",
    "vector_norm",
]
