"""What the table of operations leaves out: matrices with no answer, stacks, other dtypes, threads, and JAX's slopes."""

import inspect
import math

import array_api_strict as strict
import numpy as np
import pytest
import threadpoolctl
from numpy.testing import assert_allclose, assert_array_equal

import wholestep as ws
from tests.array.test_standard import assert_accepts_every_call
from wholestep import linalg, nn
from wholestep.linalg import _lapack

A = np.random.default_rng(0).normal(size=(4, 4))
POSITIVE = A @ A.T + np.eye(4)
STANDARD = sorted(set(strict.linalg.__all__) - {"eig", "eigvals"})  # those two are later than 2024, and complex
OF_A_SQUARE = "cholesky det eigh eigvalsh inv matrix_norm matrix_rank pinv qr slogdet svd svdvals".split()  # noqa: SIM905


def parts(result):
    return list(result) if isinstance(result, tuple) else [result]


@pytest.mark.parametrize("name", STANDARD)
def test_each_function_has_the_standard_signature(name):
    assert_accepts_every_call(getattr(linalg, name), inspect.unwrap(getattr(strict.linalg, name)))


def standard_calls(shape, dtype):
    """Calls of every function, with each of the standard's options, for a stack of matrices of this shape."""
    *batch, rows, columns = shape
    x = np.random.default_rng(0).normal(size=shape).astype(dtype)
    square = x @ x.mT + np.eye(rows, dtype=dtype)
    yield from ((name, (square,), {}) for name in ("det", "eigh", "eigvalsh", "inv", "slogdet"))
    yield from (("cholesky", (square,), {"upper": upper}) for upper in (False, True))
    yield from (("matrix_power", (square, n), {}) for n in (-2, 0, 1, 5))
    yield from (
        ("solve", (square, b), {}) for b in (x, np.ones(rows, dtype), np.ones((2, *[1] * len(batch), rows, 1), dtype))
    )
    yield from (("qr", (x,), {"mode": mode}) for mode in ("reduced", "complete"))
    yield from (("svd", (x,), {"full_matrices": full}) for full in (False, True))
    yield from ((name, (x,), {}) for name in ("svdvals", "matrix_transpose"))
    yield from ((name, (x,), {"offset": k}) for name in ("diagonal", "trace") for k in (-9, -1, 0, 2))
    for order in (2, 1, 0, 0.5, 3, -1, -2, math.inf, -math.inf) if x.size else (2, 1, 0):
        yield from (
            ("vector_norm", (x,), {"ord": order, "axis": axis, "keepdims": True}) for axis in (None, -1, (0, -1))
        )
    if x.size:
        yield from ((name, (x,), {"rtol": rtol}) for name in ("pinv", "matrix_rank") for rtol in (None, 0.5))
        orders = ("fro", "nuc", 1, -1, 2, -2, math.inf, -math.inf)
        yield from (("matrix_norm", (x,), {"ord": order, "keepdims": bool(batch)}) for order in orders)
    if rows == 3:
        yield "cross", (x, x[..., :1] + 1), {"axis": -2}
    yield "outer", (x.reshape(-1), np.ones(columns, dtype)), {}


@pytest.mark.parametrize("shape", [(3, 5), (2, 1, 3, 2), (1, 1), (0, 2, 2), (2, 0, 3), (3, 0)], ids=str)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_option_agrees_with_the_reference_implementation(shape, dtype):
    for name, arguments, options in standard_calls(shape, dtype):
        ours, theirs = (
            getattr(xp.linalg, name)(*(xp.asarray(x) if np.ndim(x) else x for x in arguments), **options)
            for xp in (ws, strict)
        )
        assert getattr(ours, "_fields", None) == getattr(theirs, "_fields", None)
        for found, wanted in zip(map(np.asarray, parts(ours)), map(np.from_dlpack, parts(theirs)), strict=True):
            assert (found.shape, found.dtype) == (wanted.shape, "int32" if name == "matrix_rank" else wanted.dtype), (
                name
            )
            if name in ("eigh", "svd"):  # the sign of a vector is arbitrary
                found, wanted = abs(found), abs(wanted)
            tolerance = 200 * np.finfo(dtype).eps * abs(wanted).max(initial=1)
            assert_allclose(found, wanted, 0, tolerance, err_msg=f"{name} {options}")


@pytest.mark.parametrize("name", OF_A_SQUARE)
@pytest.mark.parametrize("flaw", [np.nan, np.inf])
def test_a_flawed_matrix_spoils_no_other_in_its_stack(name, flaw):
    function, flawed = getattr(linalg, name), POSITIVE.copy()
    flawed[1, 2] = flawed[2, 1] = flaw
    stacked = parts(ws.vmap(function)(np.stack([flawed, POSITIVE])))
    for found, alone in zip(stacked, parts(function(POSITIVE)), strict=True):
        assert_allclose(found[1], alone, 1e-13, 1e-13)
    assert name == "matrix_rank" or flaw == np.inf or not np.isfinite(stacked[-1][0]).all()


def test_matrices_with_no_answer_give_nan(device):
    singular, indefinite = np.float32([[1, 2], [2, 4]]), np.float32([[1, 2], [2, 1]])

    @ws.jit(device=device)
    def run(singular, indefinite):
        failures = linalg.inv(singular), linalg.solve(singular, ws.ones(2)), linalg.cholesky(indefinite)[:, 0]
        triangle = linalg.solve_triangular(singular - ws.eye(2), ws.ones(2))
        return [*failures, triangle], linalg.slogdet(singular), ws.value_and_grad(linalg.det)(singular)

    failures, (sign, size), (determinant, cofactors) = run(singular, indefinite)
    assert all(np.isnan(x).all() for x in failures)
    assert (sign, size, determinant) == (0, -math.inf, 0)
    assert_allclose(cofactors, [[4, -2], [-2, 1]], atol=1e-5)


def test_results_in_range_survive_intermediates_that_are_not():
    assert_allclose(linalg.det(np.diag(np.float32([1e30, 1e30, 1e-30, -1e-30]))), -1, 1e-4)
    for scale in (1e30, 1e-30):
        assert_allclose(linalg.vector_norm(np.float32([3, 4]) * scale), 5 * scale, 1e-6)
        assert_allclose(linalg.vector_norm(np.float32([3, 4, 5]) * scale, ord=3), 6 * scale, 1e-6)


def test_norms_have_slope_0_at_0():
    for order in (0, 0.5, 1, 2, 3, -1, math.inf, -math.inf):
        assert_array_equal(ws.grad(linalg.vector_norm)(ws.zeros(3), ord=order), 0, f"{order}")
    for order in ("fro", "nuc", 1, 2, -2, math.inf):
        assert_array_equal(ws.grad(linalg.matrix_norm)(ws.zeros((2, 3)), ord=order), 0, f"{order}")
    distances = ws.grad(lambda x: linalg.norm(x[:, None] - x, axis=-1).sum())
    assert distances(ws.asarray([[0.0], [2.0]])).tolist() == [[-2], [2]]


def test_values_have_slopes_where_their_vectors_have_none():
    for total in (
        lambda a: linalg.eigh(a)[0].sum(),
        lambda a: linalg.svd(a).S.sum(),
        lambda a: -linalg.trace(linalg.pinv(a)),
    ):
        assert_allclose(ws.grad(total)(ws.eye(3)), np.eye(3), atol=1e-6)


@pytest.mark.parametrize("dtype", [ws.float16, ws.bfloat16, ws.int32], ids=str)
def test_other_dtypes_compute_in_float32(dtype):
    x = ws.asarray(np.rint(POSITIVE * 4), dtype=dtype)
    for name in set(OF_A_SQUARE) - {"det", "matrix_rank"}:
        function = getattr(linalg, name)
        for found, wide in zip(parts(function(x)), parts(function(x.astype(ws.float32))), strict=True):
            assert found.dtype == (ws.float32 if dtype == ws.int32 else dtype)
            assert found.tolist() == wide.astype(found.dtype).tolist()


def test_no_bit_depends_on_the_threads_of_lapack_and_their_number_is_restored():
    x = ws.asarray(np.random.default_rng(0).normal(size=(300, 300)), dtype=ws.float32)
    linalg.inv(ws.eye(2))  # loads the libraries
    results = []
    for count in (1, 2):
        with threadpoolctl.threadpool_limits(count, "blas"):
            before = threadpoolctl.threadpool_info()
            results.append(np.asarray(linalg.inv(x)))
            assert threadpoolctl.threadpool_info() == before
    assert_array_equal(*results)


def test_one_matrix_is_factorised_once_for_all_its_uses_and_derivatives(monkeypatch):
    calls, lu = [], _lapack.lu
    monkeypatch.setattr(_lapack, "lu", lambda a: calls.append(a.shape) or lu(a))
    slope = ws.jit(ws.grad(lambda a: linalg.solve(a, A[0]).sum() + linalg.slogdet(a)[1]), device="cpu")(A)
    inverse = np.linalg.inv(A)
    assert_allclose(slope, inverse.T - np.outer(inverse.sum(0), inverse @ A[0]))
    assert calls == [(4, 4)]


def test_orthogonal_weights_can_be_drawn_under_jit_and_vmap():
    keys, initialise = ws.random.split(ws.random.key(0), 3), nn.init.orthogonal(2.0)
    weights = ws.jit(ws.vmap(lambda key: initialise(key, (2, 5), ws.float32)))(keys)
    assert_allclose(weights @ weights.mT, np.broadcast_to(4 * np.eye(2), (3, 2, 2)), atol=1e-5)
    assert_allclose(weights[1], initialise(keys[1], (2, 5)), atol=1e-5)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: linalg.inv(ws.ones((2, 3))), r"square matrix.*\(2, 3\)"),
        (lambda: linalg.svd(ws.ones(3)), "needs a matrix"),
        (lambda: linalg.solve(ws.ones((5, 3, 3)), ws.ones((5, 3))), r"b\[\.\.\., None\]"),
        (lambda: linalg.solve_triangular(A, A, True), "lower= by name"),
        (lambda: linalg.qr(A, mode="r"), '"reduced" or "complete"'),
        (lambda: linalg.matrix_norm(A, ord=3), '"fro"'),
        (lambda: linalg.norm(ws.ones((2, 2, 2)), 1), "one axis or two"),
        (lambda: linalg.cross(A, A), "size 3"),
        (lambda: linalg.outer(A, A), "needs vectors"),
    ],
)
def test_bad_arguments_are_explained(call, message):
    with pytest.raises(ws.Error, match=message):
        call()


@pytest.mark.slow
def test_gradients_in_matrices_that_are_not_symmetric_equal_jaxs(optional_import):
    jax = optional_import("jax")

    def loss(xp, triangular, a):
        spread = a @ a.T + a / 8 + xp.eye(4)
        results = [xp.linalg.cholesky(spread), xp.linalg.eigh(spread)[1] ** 2, xp.linalg.pinv(a[:2]), xp.linalg.det(a)]
        results += [
            triangular(spread, a, trans=1, lower=True),
            xp.linalg.qr(a[:, :3])[0] ** 2,
            xp.linalg.solve(a, spread),
        ]
        return sum(xp.sin(x + xp.arange(x.size).reshape(x.shape)).sum() for x in results)

    ours = ws.jit(ws.grad(lambda a: loss(ws, linalg.solve_triangular, a)))(np.float32(A))
    theirs = jax.jit(jax.grad(lambda a: loss(jax.numpy, jax.scipy.linalg.solve_triangular, a)))(np.float32(A))
    assert_allclose(ours, theirs, 0, 1e-4 * abs(theirs).max())
