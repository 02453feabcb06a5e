"""The functions that take small singular values for zero."""

from wholestep._array import dtypes
from wholestep._array.array import Array, ArrayLike
from wholestep._array.comparison import where
from wholestep._array.creation import asarray
from wholestep._array.derived import Arrays, with_derivative
from wholestep.linalg._factorisations import svd, svdvals
from wholestep.linalg._operands import floating_matrices, narrowed


def matrix_rank(x: ArrayLike, /, *, rtol: ArrayLike | None = None) -> Array:
    """How many singular values of each matrix exceed `rtol` times the greatest, as int32.

    `rtol` broadcasts against the leading axes, and defaults to the longer side times the eps of float32 or float64.

    >>> ws.linalg.matrix_rank([[1.0, 2.0], [2.0, 4.0]]).item()
    1
    """
    a, _ = floating_matrices("linalg.matrix_rank", x)
    s = svdvals(a)
    return (s > _tolerance(a, rtol) * s[..., :1]).sum(axis=-1)


def pinv(x: ArrayLike, /, *, rtol: ArrayLike | None = None) -> Array:
    """The pseudo-inverse, which leaves out the singular values that `matrix_rank` does not count.

    `pinv(a) @ b` is the least-squares solution of `a @ x = b`. The derivative holds for changes that keep the rank.

    >>> ws.linalg.pinv([[2.0, 0.0]]).tolist()
    [[0.5], [0.0]]
    """
    a, dtype = floating_matrices("linalg.pinv", x)

    def inverse(a: Array, tolerance: Array) -> Arrays:
        u, s, vh = svd(a, full_matrices=False)
        return [(vh.mT * where(s <= tolerance * s[..., :1], 0, 1 / s)[..., None, :]) @ u.mT]

    def tangents(inputs: Arrays, results: Arrays, dots: Arrays) -> Arrays:
        """Golub and Pereyra's formula, which needs no gaps between singular values. It forms only the small squares."""
        is_wide = inputs[0].shape[-2] < inputs[0].shape[-1]
        a, p, a_dot = (part.mT if is_wide else part for part in (inputs[0], results[0], dots[0]))
        left, right = p @ p.mT @ a_dot.mT, a_dot.mT @ p.mT
        p_dot = left - (left @ a + p @ a_dot - right + p @ a @ right) @ p
        return [p_dot.mT if is_wide else p_dot]

    return narrowed(with_derivative("pinv", inverse, tangents, a, _tolerance(a, rtol))[0], dtype)


def _tolerance(a: Array, rtol: ArrayLike | None) -> Array:
    return asarray(max(a.shape[-2:]) * dtypes.finfo(a.dtype).eps if rtol is None else rtol, dtype=a.dtype)[..., None]
