"""The rows of `ws.linalg`. Matrices that are factorised stay finite; tests/array/test_linalg.py has the others."""

import numpy as np
import scipy.linalg

from tests.operations.row import FLOAT, NUMERIC, Operand, Row, index, total

SQUARE, TALL, WIDE = (Operand(shape, -1, 1, bounded=True) for shape in ("acc", "acz", "azc"))
SIDES = Operand("c2", bounded=True)
EXACT_SUM = {"kinds": NUMERIC, "ulps": 4, "sums": True}


def row(name, operands, function, reference=None, **fields):
    fields = {"kinds": FLOAT, "ulps": 64, "sums": True} | fields
    return Row(f"linalg.{name}", operands, function, reference, **fields)


def spaced(xp, x):
    """A well-conditioned matrix, whose eigenvalues and singular values are positive and well apart."""
    rows, columns = x.shape[-2:]
    return x / 4 + xp.eye(rows, columns, dtype=x.dtype) * xp.arange(2, columns + 2, dtype=x.dtype)


def of(name, *arguments, operand=SQUARE, symmetric=False, finish=lambda result: result, label="", **options):
    """A row for a function of one such matrix."""

    def function(xp, x):
        a = spaced(xp, (x + x.mT) / 2 if symmetric else x)
        return finish(getattr(xp.linalg, name)(a, *arguments, **options))

    return row(f"{name} {label}".strip(), (operand,), function)


def triangular(x, b):
    a = spaced(np, x)
    return np.linalg.solve(np.tril(a).mT, b), scipy.linalg.solve_triangular(a.sum(0), b[:, 0], unit_diagonal=True)


def squared(parts):
    """The signs of eigenvectors and singular vectors are arbitrary."""
    return [part * part for part in parts]


def complement(parts):
    """The columns that complete a basis are arbitrary too, but the space that they span is not."""
    extra = parts[0][..., 3:]
    return [extra @ extra.mT, parts[1]]


LINALG = [
    of("cholesky", symmetric=True, upper=True),
    of("det"),
    of("slogdet"),
    of("inv"),
    of("eigh", symmetric=True, finish=squared),
    of("eigvalsh", symmetric=True),
    of("qr", operand=WIDE, finish=squared),
    of("qr", operand=TALL, mode="complete", finish=complement, label="complete"),
    of("svd", operand=WIDE, full_matrices=False, finish=squared),
    of("svd", operand=TALL, finish=complement, label="full"),
    of("svdvals", operand=TALL),
    of("pinv", operand=TALL),
    of("matrix_power", -3),
    of("matrix_norm", operand=WIDE, ord="nuc", keepdims=True),
    row("solve", (SQUARE, SIDES), lambda xp, x, b: xp.linalg.solve(spaced(xp, x), b)),
    row(
        "solve_triangular",
        (SQUARE, SIDES),
        lambda xp, x, b: (
            xp.linalg.solve_triangular(spaced(xp, x), b, "T", lower=True),
            xp.linalg.solve_triangular(spaced(xp, x).sum(0), b[:, 0], unit_diagonal=True),
        ),
        triangular,
    ),
    row("matrix_rank", (TALL,), lambda xp, x: xp.linalg.matrix_rank(x.mT[..., [0, 0, -1]]), result=index),
    row("vector_norm", ("abc",), lambda xp, x: xp.linalg.vector_norm(x, axis=(1, 2)), ulps=4),
    row("norm", ("abc",), lambda xp, x: [xp.linalg.norm(x, 3, 1), xp.linalg.norm(x, -1, (2, 1), True)], ulps=4),
    row(
        "cross",
        ("a1z", "bz"),
        lambda xp, x, y: xp.linalg.cross(*(z[..., [0, -1, 0]] for z in (x, y[:, ::-1]))),
        **EXACT_SUM,
    ),
    row("diagonal", ("abc",), lambda xp, x: xp.linalg.diagonal(x, offset=-1), kinds="biuf", ulps=0, sums=False),
    row("trace", ("abc",), lambda xp, x: xp.linalg.trace(x, offset=1), result=total, **EXACT_SUM),
    row("outer", ("a", "b"), lambda xp, x, y: xp.linalg.outer(x, y), **EXACT_SUM),
]
