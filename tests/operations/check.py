"""Checks of one row on one device. Each compiles a single function, however many cases it covers.

`device` is a name for `jit`, or None to run at once. `slack` is extra error to allow, in units of the dtype's eps, for
a device whose arithmetic is not IEEE's.
"""

import functools
import warnings

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import wholestep as ws
from tests.operations.row import CONTENTS, SIZES, as_list

DTYPES = ("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "float32", "float64")
BATCH = 3


def check_row(row, device, *, dtypes=("float32", "int32"), contents=CONTENTS, slack=0):
    """Values, derivatives and vmap, with no dtype that some GPU lacks."""
    check_values(row, device, dtypes=dtypes, contents=contents, slack=slack)
    check_derivatives(row, device, dtype="float32")
    check_vmap(row, device, slack=slack)


def check_values(row, device, *, dtypes=DTYPES, sizes=tuple(SIZES), contents=CONTENTS, slack=0):
    """Compare with the reference for each of `dtypes` that the row takes, in each size, with each kind of contents."""
    cases = [(np.dtype(dtype), size) for dtype in dtypes if row.takes(dtype) for size in sizes]
    run = _on(device if row.traceable else None, lambda groups: [as_list(row.function(ws, *x)) for x in groups])
    if all(getattr(operand, "bounded", False) for operand in row.operands):  # the other kinds repeat the ordinary one
        contents = [content for content in contents if content in ("ordinary", "strided")] or contents
    for content in contents if cases else ():
        groups = [row.inputs(dtype, size, content) for dtype, size in cases]
        for (dtype, size), arrays, results in zip(cases, groups, run(groups), strict=True):
            # A result that is exact is computed in its own dtype, and any other in float64.
            arrays = [x.astype(np.float64 if row.ulps and _is_real(row, x, dtype) else x.dtype.name) for x in arrays]
            with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # as for the mean of nothing
                expected = row.expected(*arrays)
                scale = _scale(row, arrays, expected) if row.sums else 0
            rules = row.result if isinstance(row.result, tuple) else [row.result] * len(expected)
            for result, wanted, rule in zip(results, expected, rules, strict=True):
                with np.errstate(over="ignore"):
                    wanted = wanted.astype(bool if wanted.dtype == bool else rule(dtype))
                message = f"{row.name} of {content} {size} {dtype} on {device}"
                _assert_close(result, wanted, row.ulps + slack, scale, message)


def check_derivatives(row, device, *, dtype="float64"):
    """Compare first and second derivatives, forward and reverse, with float64 finite differences of the reference."""
    if not (row.differentiable and row.takes(dtype)):
        return
    arrays = row.inputs(dtype)
    moving = [i for i, x in enumerate(arrays) if x.dtype.kind == "f"]
    rng = np.random.default_rng(0)
    weights = [
        rng.uniform(0.5, 1.5, y.shape).astype(dtype) if y.dtype.kind == "f" else None for y in row.expected(*arrays)
    ]
    if not moving or all(weight is None for weight in weights):
        return
    v, *others = ([rng.uniform(-1, 1, arrays[i].shape).astype(dtype) for i in moving] for _ in range(4))

    def loss(compute, arrays, weights, point):
        # The square gives a linear operation a second derivative too.
        given = dict(zip(moving, point, strict=True))
        results = as_list(compute(*(given.get(i, x) for i, x in enumerate(arrays))))
        return sum((w * y * (1 + y / 8)).sum() for y, w in zip(results, weights, strict=True) if w is not None)

    def derivatives(arrays, weights, v):
        f = functools.partial(loss, functools.partial(row.function, ws), arrays, weights)
        point, gradient = [arrays[i] for i in moving], ws.grad(f)
        forward_over_reverse = ws.jvp(gradient, (point,), (v,))[1]
        reverse_over_reverse = ws.grad(lambda point: _dot(gradient(point), v))(point)
        return ws.jvp(f, (point,), (v,))[1], gradient(point), forward_over_reverse, reverse_over_reverse

    def difference(step, *directions):
        """The central difference along each of the directions in turn."""

        def at(point, directions):
            if not directions:
                return loss(row.expected, arrays, weights, point)
            ends = ([x + s * d.astype(float) for x, d in zip(point, directions[0], strict=True)] for s in (step, -step))
            return np.subtract(*(at(end, directions[1:]) for end in ends)) / (2 * step)

        return at([arrays[i].astype(np.float64) for i in moving], directions)

    found = _on(device if row.traceable else None, derivatives)(arrays, weights, v)
    slope, gradient, *curvatures = ws.tree.map(np.asarray, found)
    rounding = 100 * np.finfo(dtype).eps

    def assert_near(name, value, parts, expected, truncation):
        scale = 1 + sum(np.abs(part).sum() for part in parts)
        message = f"{name} of {row.name} on {device}"
        assert all(part.dtype == dtype for part in parts), message
        assert_allclose(value, expected, 0, (rounding + truncation) * scale, equal_nan=False, err_msg=message)

    assert_near("jvp", slope, gradient, difference(1e-6, v), 1e-8)
    for u in others:
        assert_near("grad", _dot(gradient, u), gradient, difference(1e-6, u), 1e-8)
        expected = difference(1e-4, u, v)
        for name, curvature in zip(("jvp of grad", "grad of grad"), curvatures, strict=True):
            assert_near(name, _dot(curvature, u), [*curvature, *gradient], expected, 1e-6)


def check_vmap(row, device, *, slack=0):
    """Compare with a loop: with every operand mapped along its first axis, then each alone along its last."""
    if not row.traceable:
        return
    dtype = next(dtype for dtype in ("float32", "int32", "bool") if row.takes(dtype))
    examples = [row.inputs(dtype, seed=seed) for seed in range(BATCH)]
    count = len(row.operands)
    choices = [(0,) * count, *(tuple(-1 if i == one else None for i in range(count)) for one in range(count))]

    def function(*arrays):
        return as_list(row.function(ws, *arrays))

    def mapped(groups):
        return [ws.vmap(function, axes)(*arrays) for axes, arrays in zip(choices, groups, strict=True)]

    scale = _scale(row, examples[0], row.expected(*examples[0])) if row.sums else 0
    columns = list(zip(*examples, strict=True))
    groups = [
        [x[0] if axis is None else np.stack(x, axis) for x, axis in zip(columns, axes, strict=True)] for axes in choices
    ]
    for axes, results in zip(choices, _on(device, mapped)(groups), strict=True):
        loop = [
            function(*(ws.asarray(x[0 if axis is None else n]) for x, axis in zip(columns, axes, strict=True)))
            for n in range(BATCH)
        ]
        for result, parts in zip(results, zip(*loop, strict=True), strict=True):
            # The loop has errors of its own, as large as the batch's.
            _assert_close(
                result, np.stack(parts), 2 * row.ulps + slack, scale, f"vmap {axes} of {row.name} on {device}"
            )


def _on(device, function):
    if device is not None:
        return ws.jit(function, device=device)
    return lambda *arguments: function(*ws.tree.map(ws.asarray, arguments))


def _is_real(row, array, dtype):
    """Whether the operation treats an argument as floating."""
    rule = row.result[0] if isinstance(row.result, tuple) else row.result
    return array.dtype.kind == "f" or (array.dtype.name == dtype.name and rule(dtype).kind == "f" != dtype.kind)


def _dot(a, b):
    return sum((x * y).sum() for x, y in zip(a, b, strict=True))


def _scale(row, arrays, expected):
    """How large the terms of a sum are: the greatest result, with the operands' signs or without them."""
    unsigned = row.expected(*(np.abs(x) if x.dtype.kind == "f" else x for x in arrays))
    return max(float(np.abs(y[np.isfinite(y)]).max(initial=1)) for y in (*expected, *unsigned))


def _assert_close(result, expected, ulps, scale, message):
    assert isinstance(result, ws.Array), message
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype), f"{message}: {result!r}, not {expected!r}"
    result = np.asarray(result)
    if expected.dtype.kind != "f":
        assert_array_equal(result, expected, message)
        return
    limits = np.finfo(expected.dtype)
    flushed = float(limits.smallest_normal)  # compiled code takes a subnormal number for zero
    relative = ulps * float(limits.eps)
    assert_allclose(result, expected, relative, max(relative * scale, flushed), err_msg=message)
    if not ulps:
        assert_array_equal(np.signbit(result[expected == 0]), np.signbit(expected[expected == 0]), message)
