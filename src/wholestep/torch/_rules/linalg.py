"""Factorisations, systems of equations and determinants.

A matrix for which PyTorch would report a failure leaves the call to PyTorch, so every `info` is 0. PyTorch reads one
triangle of a symmetric matrix.
"""

from typing import Any

import torch

import wholestep as ws
from wholestep.linalg._primitives import lu_factors, solved
from wholestep.torch._rules.operands import arithmetic, cast
from wholestep.torch._rules.registry import Operation, function_rule, rule
from wholestep.torch._tensors import Unsupported


def _from_triangle(a: ws.Array, upper: bool) -> ws.Array:
    lower = a.mT if upper else a
    return ws.tril(lower) + ws.tril(lower, k=-1).mT


def _sound(op: Operation, x: ws.Array) -> ws.Array:
    op.require(ws.isfinite(x))
    return x


@rule("_linalg_check_errors")
def check_errors(op: Operation, info: ws.Array, name: str, *, is_matrix: bool) -> None:
    op.require(info == 0)


@rule("linalg_cholesky_ex")
def cholesky(op: Operation, a: ws.Array, *, upper: bool = False, check_errors: bool = False) -> Any:
    return _sound(op, ws.linalg.cholesky(_from_triangle(a, upper), upper=upper)), 0


@rule("cholesky_solve")
def cholesky_solve(op: Operation, b: ws.Array, factor: ws.Array, upper: bool = False) -> Any:
    halfway = ws.linalg.solve_triangular(factor, b, int(upper), lower=not upper)
    return _sound(op, ws.linalg.solve_triangular(factor, halfway, int(not upper), lower=not upper))


@rule("cholesky_inverse")
def cholesky_inverse(op: Operation, factor: ws.Array, upper: bool = False) -> Any:
    return cholesky_solve(op, ws.eye(factor.shape[-1], dtype=factor.dtype), factor, upper)


@rule("linalg_solve_triangular")
def solve_triangular(
    op: Operation, a: ws.Array, b: ws.Array, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Any:
    x = ws.linalg.solve_triangular(a, b if left else b.mT, int(not left), lower=not upper, unit_diagonal=unitriangular)
    return _sound(op, x if left else x.mT)


@rule("linalg_lu_factor_ex")
def lu_factor(op: Operation, a: ws.Array, *, pivot: bool = True, check_errors: bool = False) -> Any:
    """`lu_factors` factorises the transpose, and numbers the rows from 0."""
    if a.shape[-1] != a.shape[-2] or not a.size:
        raise Unsupported("takes the LU factors of a matrix that is empty or not square")
    packed, swaps = map(ws.Array, lu_factors(a.mT))
    op.require(ws.linalg.diagonal(packed) != 0)
    return packed.mT, swaps + 1, 0


@rule("linalg_lu_solve")
def lu_solve(
    op: Operation, lu: ws.Array, pivots: ws.Array, b: ws.Array, *, left: bool = True, adjoint: bool = False
) -> Any:
    size, b = lu.shape[-1], b if left else b.mT
    op.require((pivots >= 1) & (pivots <= size))
    batch = torch.broadcast_shapes(lu.shape[:-2], b.shape[:-2])
    packed, b = (ws.broadcast_to(x, (*batch, *x.shape[-2:])) for x in (lu.mT, b))
    swaps = ws.broadcast_to(ws.clip(pivots, 1, size) - 1, (*batch, size))  # LAPACK would follow any pivot
    x = solved("general", packed, b, transposed=left != adjoint, factors=[packed._value, swaps._value])
    return _sound(op, x if left else x.mT)


@rule("_linalg_solve_ex")
def solve(op: Operation, a: ws.Array, b: ws.Array, *, left: bool = True, check_errors: bool = False) -> Any:
    lu, pivots, info = lu_factor(op, a)
    is_vector = b.ndim == 1 or b.shape == a.shape[:-1]
    return lu_solve(op, lu, pivots, b[..., None] if is_vector else b, left=left), lu, pivots, info


@rule("linalg_inv_ex")
def inverse(op: Operation, a: ws.Array, *, check_errors: bool = False) -> Any:
    return _sound(op, ws.linalg.inv(a)), 0


def _of_one_tensor(*args: Any, **kwargs: Any) -> bool:
    return len(args) == 1 and not kwargs


# The determinants are kept whole, since the factors that PyTorch saves for their derivatives depend on the strides.
@function_rule(torch.det, torch.Tensor.det, torch.linalg.det, when=_of_one_tensor)
def determinant(op: Operation, a: ws.Array) -> Any:
    return ws.linalg.det(a)


@function_rule(torch.slogdet, torch.Tensor.slogdet, torch.linalg.slogdet, when=_of_one_tensor)
def signed_log_determinant(op: Operation, a: ws.Array) -> Any:
    return tuple(ws.linalg.slogdet(a))


@function_rule(torch.logdet, torch.Tensor.logdet, when=_of_one_tensor)
def log_determinant(op: Operation, a: ws.Array) -> Any:
    sign, size = ws.linalg.slogdet(a)
    return ws.where(sign < 0, ws.nan, size)


@rule("linalg_qr")
def qr(op: Operation, a: ws.Array, mode: str = "reduced") -> Any:
    return ws.linalg.qr(_sound(op, a), mode="complete" if mode == "complete" else "reduced")


@rule("_linalg_eigh")
def eigh(op: Operation, a: ws.Array, UPLO: str = "L", compute_v: bool = True) -> Any:
    a = _sound(op, _from_triangle(a, UPLO.upper() == "U"))
    return ws.linalg.eigh(a) if compute_v else (ws.linalg.eigvalsh(a), 0)


@rule("_linalg_svd")
def svd(op: Operation, a: ws.Array, full_matrices: bool = False, compute_uv: bool = True, *, driver: Any = None) -> Any:
    a = _sound(op, a)
    return ws.linalg.svd(a, full_matrices=full_matrices) if compute_uv else (0, ws.linalg.svdvals(a), 0)


@rule("linalg_pinv.atol_rtol_tensor")
def pinv(op: Operation, a: ws.Array, *, atol: Any = None, rtol: Any = None, hermitian: bool = False) -> Any:
    a = _sound(op, _from_triangle(a, False) if hermitian else a)
    floor = cast(0 if atol is None else atol, a.dtype)
    share = ws.where(floor > 0, 0, max(a.shape[-2:]) * ws.finfo(a.dtype).eps) if rtol is None else cast(rtol, a.dtype)
    greatest = ws.linalg.matrix_norm(a, ord=2)
    return ws.linalg.pinv(a, rtol=ws.where(greatest > 0, ws.maximum(share, floor / greatest), 0))


@rule("linalg_cross")
@arithmetic
def cross(op: Operation, a: ws.Array, b: ws.Array, *, dim: int = -1) -> Any:
    return ws.linalg.cross(a, b, axis=dim)


@rule("trace")
def trace(op: Operation, a: ws.Array) -> Any:
    return ws.linalg.trace(a, dtype=op.result.dtype)
