"""The LAPACK routines, on NumPy arrays that are stacks of float32 or float64 matrices, none of them empty.

None raises an error for its numbers: a matrix that has no answer gets NaN, and the rest of its stack is not affected.
SciPy supplies the routines that NumPy does not expose. It is imported on first use.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from wholestep._base.forks import new_lock
from wholestep._graph.core import DType, Host

_threads = new_lock()


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """Hold the BLAS libraries to the calling thread for the length of the block.

    Their own threads would spin on the cores that the program's threads need next, and their number changes the last
    bits of a result. The setting belongs to the whole process, so only one block runs at a time.
    """
    libraries = _blas_libraries()
    with _threads:
        counts = [(library, count) for library in libraries if (count := library.get_num_threads()) != 1]
        try:
            for library, _ in counts:
                library.set_num_threads(1)
            yield
        finally:
            for library, count in counts:
                library.set_num_threads(count)


@functools.cache
def _blas_libraries() -> list[Any]:
    import scipy.linalg  # noqa: F401  # It must be loaded before the libraries are listed.
    import threadpoolctl

    return list(threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers)


@functools.cache
def _routine(name: str, dtype: DType) -> Callable[..., Any]:
    from scipy.linalg import blas, lapack

    routine: Callable[..., Any] = getattr(blas if name == "trsm" else lapack, "sd"[dtype.itemsize == 8] + name)
    return routine


# LAPACK stores matrices by columns, so the transpose of one of ours reaches it with no copy. Each function below
# therefore states its problem for the transposes.


def cholesky(a: Host) -> list[Host]:
    """The lower triangular factors of symmetric matrices."""
    factors, potrf = np.array(a, order="C"), _routine("potrf", a.dtype)
    for matrix in _matrices(factors):
        # Not every LAPACK reports a NaN, which always reaches the last pivot.
        if potrf(matrix.T, lower=0, clean=1, overwrite_a=1)[1] or np.isnan(matrix[-1, -1]):
            matrix[...] = np.tril(np.full_like(matrix, np.nan))
    return [factors]


def lu(a: Host) -> list[Host]:
    """The packed LU factors of each transpose, and the row that was swapped with each row."""
    factors, getrf = np.array(a, order="C"), _routine("getrf", a.dtype)
    pivots = [getrf(matrix.T, overwrite_a=1)[1] for matrix in _matrices(factors)]
    return [factors, np.array(pivots, np.int32).reshape(a.shape[:-1])]


def solve_with_lu(factors: Host, pivots: Host, b: Host, transposed: bool) -> Host:
    """The solutions of `a @ x = b`, or of `a.mT @ x = b`, given what `lu` made of a."""
    columns, getrs = np.array(b.mT, order="C"), _routine("getrs", b.dtype)
    # SciPy changes the pivots while it works.
    swaps = np.array(pivots, order="C").reshape(-1, pivots.shape[-1])
    for matrix, rows, x in zip(_matrices(factors), swaps, _matrices(columns), strict=True):
        getrs(matrix.T, rows, x.T, trans=not transposed, overwrite_b=1)
    return _unless_singular(factors, columns.mT)


def solve_triangular(a: Host, b: Host, lower: bool, transposed: bool) -> Host:
    """The solutions of `a @ x = b`, or of `a.mT @ x = b`."""
    solutions, trsm = np.array(b, order="C"), _routine("trsm", b.dtype)
    for matrix, x in zip(_matrices(a), _matrices(solutions), strict=True):
        trsm(1.0, matrix.T, x.T, side=1, lower=not lower, trans_a=transposed, overwrite_b=1)
    return _unless_singular(a, solutions)


def eigh(a: Host, vectors: bool) -> list[Host]:
    return _of_finite(np.linalg.eigh if vectors else lambda a: [np.linalg.eigvalsh(a)], a)


def svd(a: Host, vectors: bool, full: bool) -> list[Host]:
    return _of_finite(lambda a: np.linalg.svd(a, full) if vectors else [np.linalg.svdvals(a)], a)


def qr(a: Host, complete: bool) -> list[Host]:
    q, r = _of_finite(lambda a: np.linalg.qr(a, "complete" if complete else "reduced"), a)
    return [q, np.triu(r)]


def cofactors(a: Host, wanted: Host) -> list[Host]:
    """The cofactors of the matrices that are `wanted`, which may be singular, and zeros for the others."""
    result = np.zeros(a.shape, a.dtype)
    if wanted.any():
        u, s, vh = svd(a[wanted], vectors=True, full=False)
        others = np.where(np.eye(s.shape[-1], dtype=bool), 1, s[:, None, :]).prod(axis=-1)
        result[wanted] = (u * others[:, None, :]) @ vh * np.sign(np.linalg.det(u @ vh))[:, None, None]
    return [result]


def _matrices(stack: Host) -> Host:
    return stack.reshape(-1, *stack.shape[-2:])


def _unless_singular(triangle: Host, solutions: Host) -> Host:
    solutions[~triangle.diagonal(0, -2, -1).all(axis=-1)] = np.nan
    return solutions


def _of_finite(factorise: Callable[[Host], Sequence[Host]], a: Host) -> list[Host]:
    """The results are NaN for a matrix with NaN or an infinity, on which an iterative routine may fail or never end."""
    is_finite = np.asarray(np.isfinite(a).all(axis=(-2, -1)))
    results = list(factorise(a if is_finite.all() else np.where(is_finite[..., None, None], a, 0)))
    for result in results:
        result[~is_finite] = np.nan
    return results
