"""Cholesky, QR, eigenvalue and singular value decompositions, with their derivatives."""

from typing import Literal, NamedTuple

from wholestep._array.array import Array, ArrayLike
from wholestep._array.comparison import where
from wholestep._array.creation import eye, tril, triu, zeros_like
from wholestep._array.derived import Arrays, with_derivative
from wholestep._array.diagonals import diagonals_of
from wholestep._array.manipulation import concat
from wholestep._base.errors import ArgumentError
from wholestep._base.options import check_bools
from wholestep.linalg._operands import floating_matrices, narrowed
from wholestep.linalg._primitives import factorise, solved


class EighResult(NamedTuple):
    eigenvalues: Array
    eigenvectors: Array


class QRResult(NamedTuple):
    Q: Array
    R: Array


class SVDResult(NamedTuple):
    U: Array
    S: Array
    Vh: Array


def cholesky(x: ArrayLike, /, *, upper: bool = False) -> Array:
    """The lower triangular L for which `L @ L.mT` is the symmetric matrix x, or its transpose with `upper`.

    As in JAX, x stands for `(x + x.mT) / 2`, and L is NaN if that is not positive definite.

    >>> ws.linalg.cholesky([[4.0, 2.0], [2.0, 10.0]]).tolist()
    [[2.0, 0.0], [1.0, 3.0]]
    """
    check_bools("linalg.cholesky", upper=upper)
    a, dtype = floating_matrices("linalg.cholesky", x, square=True)
    (factor,) = with_derivative(
        "cholesky", lambda a: factorise("cholesky", a, [a.shape[-2:]]), _cholesky_tangents, _symmetric(a)
    )
    return narrowed(factor.mT if upper else factor, dtype)


def qr(x: ArrayLike, /, *, mode: Literal["reduced", "complete"] = "reduced") -> QRResult:
    """`Q`, with orthonormal columns, and the upper triangular `R`, whose product is x.

    Q has as many columns as the shorter side of x, or is square with the mode "complete". The derivative needs the
    leading columns of x to be independent.

    >>> q, r = ws.linalg.qr([[3.0], [4.0]])
    >>> q.shape, abs(r).tolist()
    ((2, 1), [[5.0]])
    """
    if mode not in ("reduced", "complete"):
        raise ArgumentError(f'linalg.qr needs mode="reduced" or "complete", got {mode!r}.')
    a, dtype = floating_matrices("linalg.qr", x)
    rows, columns = a.shape[-2:]
    inner = rows if mode == "complete" else min(rows, columns)
    shapes = [(rows, inner), (inner, columns)]
    parts = with_derivative("qr", lambda a: factorise("qr", a, shapes, mode == "complete"), _qr_tangents, a)
    return QRResult(*(narrowed(part, dtype) for part in parts))


def eigh(x: ArrayLike, /) -> EighResult:
    """The ascending `eigenvalues` of the symmetric matrix `(x + x.mT) / 2`, and its `eigenvectors` as columns.

    The eigenvectors have a derivative only if the eigenvalues are distinct.

    >>> ws.linalg.eigh([[2.0, 1.0], [1.0, 2.0]]).eigenvalues.tolist()
    [1.0, 3.0]
    """
    a, dtype = floating_matrices("linalg.eigh", x, square=True)
    return EighResult(*(narrowed(part, dtype) for part in _eigh(_symmetric(a))))


def eigvalsh(x: ArrayLike, /) -> Array:
    """The eigenvalues that `eigh` gives, without the work of finding the eigenvectors.

    >>> ws.linalg.eigvalsh([[2.0, 1.0], [1.0, 2.0]]).tolist()
    [1.0, 3.0]
    """
    a, dtype = floating_matrices("linalg.eigvalsh", x, square=True)

    def tangents(inputs: Arrays, results: Arrays, dots: Arrays) -> Arrays:
        vectors = _eigh(*inputs)[1]
        return [(vectors * (dots[0] @ vectors)).sum(axis=-2)]

    shapes = [a.shape[-1:]]
    (values,) = with_derivative("eigvalsh", lambda a: factorise("eigh", a, shapes, False), tangents, _symmetric(a))
    return narrowed(values, dtype)


def svd(x: ArrayLike, /, *, full_matrices: bool = True) -> SVDResult:
    """`U`, the descending singular values `S`, and `Vh`. Without `full_matrices`, x is `U * S[..., None, :] @ Vh`.

    With it, U and Vh are square. They have a derivative only if the singular values are distinct, and for a matrix
    that is not square, only if none is 0.

    >>> ws.linalg.svd([[0.0, 2.0], [3.0, 0.0]]).S.tolist()
    [3.0, 2.0]
    """
    check_bools("linalg.svd", full_matrices=full_matrices)
    a, dtype = floating_matrices("linalg.svd", x)
    return SVDResult(*(narrowed(part, dtype) for part in _svd(a, bool(full_matrices))))


def svdvals(x: ArrayLike, /) -> Array:
    """The singular values that `svd` gives, without the work of finding the singular vectors.

    >>> ws.linalg.svdvals([[0.0, 2.0], [3.0, 0.0]]).tolist()
    [3.0, 2.0]
    """
    a, dtype = floating_matrices("linalg.svdvals", x)

    def tangents(inputs: Arrays, results: Arrays, dots: Arrays) -> Arrays:
        u, _, vh = _svd(inputs[0], False)
        # A singular value of 0 has slope 0, as abs does.
        return [where(results[0] == 0, 0, (u * (dots[0] @ vh.mT)).sum(axis=-2))]

    shapes = [(min(a.shape[-2:]),)]
    return narrowed(
        with_derivative("svdvals", lambda a: factorise("svd", a, shapes, False, False), tangents, a)[0], dtype
    )


def _symmetric(a: Array) -> Array:
    return a * 0.5 + a.mT * 0.5


def _cholesky_tangents(inputs: Arrays, results: Arrays, dots: Arrays) -> Arrays:
    (factor,) = results
    whitened = solved("lower", factor, solved("lower", factor, dots[0]).mT)
    return [factor @ where(_on_diagonal(factor), whitened * 0.5, tril(whitened))]


def _qr_tangents(inputs: Arrays, results: Arrays, dots: Arrays) -> Arrays:
    (whole_q, whole_r), (a_dot,), rank = results, dots, min(inputs[0].shape[-2:])
    q, r = whole_q[..., :rank], whole_r[..., :rank, :]
    over_r = solved("upper", r[..., :rank], a_dot[..., :rank].mT, transposed=True).mT
    projected = q.mT @ over_r
    below = tril(projected, k=-1)
    rotation = below - below.mT  # q.mT @ q_dot, which is antisymmetric
    q_dot, r_dot = q @ (rotation - projected) + over_r, triu(q.mT @ a_dot - rotation @ r)
    return [_completed(whole_q, q_dot), concat([r_dot, zeros_like(whole_r[..., rank:, :])], axis=-2)]


def _eigh(a: Array) -> Arrays:
    def tangents(inputs: Arrays, results: Arrays, dots: Arrays) -> Arrays:
        values, vectors = results
        projected = vectors.mT @ dots[0] @ vectors
        return [diagonals_of(projected, 0), vectors @ (projected * _inverse_gaps(values))]

    return with_derivative("eigh", lambda a: factorise("eigh", a, [a.shape[-1:], a.shape[-2:]], True), tangents, a)


def _svd(a: Array, full: bool) -> Arrays:
    rows, columns = a.shape[-2:]
    rank = min(rows, columns)
    shapes = [(rows, rows if full else rank), (rank,), (columns if full else rank, columns)]

    def tangents(inputs: Arrays, results: Arrays, dots: Arrays) -> Arrays:
        whole_u, s, whole_vh = results
        u, v, a_dot = whole_u[..., :rank], whole_vh[..., :rank, :].mT, dots[0]
        projected = u.mT @ a_dot @ v
        # The symmetric part turns u and v the same way, and the antisymmetric part turns them opposite ways.
        together = (projected + projected.mT) * (0.5 * _inverse_gaps(s))
        apart = (projected - projected.mT) * where(_on_diagonal(projected), 0, 0.5 / (s[..., None, :] + s[..., None]))
        u_dot, v_dot = u @ (together + apart), v @ (together - apart)
        if rows > columns:
            u_dot += (a_dot @ v - u @ projected) / s[..., None, :]
        if columns > rows:
            v_dot += (a_dot.mT @ u - v @ projected.mT) / s[..., None, :]
        s_dot = where(s == 0, 0, diagonals_of(projected, 0))
        return [_completed(whole_u, u_dot), s_dot, _completed(whole_vh.mT, v_dot).mT]

    return with_derivative("svd", lambda a: factorise("svd", a, shapes, True, full), tangents, a)


def _completed(basis: Array, leading_dot: Array) -> Array:
    """The tangent of an orthonormal basis, given that of its leading columns.

    Any basis of the remaining space would do, so those columns turn only as far as they must to stay orthogonal.
    """
    rank = leading_dot.shape[-1]
    if rank == basis.shape[-1]:
        return leading_dot
    return concat([leading_dot, -(basis[..., :rank] @ (leading_dot.mT @ basis[..., rank:]))], axis=-1)


def _inverse_gaps(values: Array) -> Array:
    """`1 / (values[j] - values[i])` at row i and column j, and 0 on the diagonal."""
    gaps = values[..., None, :] - values[..., None]
    return where(_on_diagonal(gaps), 0, 1 / gaps)


def _on_diagonal(a: Array) -> Array:
    return eye(a.shape[-1], dtype=bool)
