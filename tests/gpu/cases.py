"""Programs that between them reach every GPU schedule. Each is a function and its NumPy arguments.

Operands are small whole numbers wherever they are summed, so that the order of a sum changes nothing.
"""

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import wholestep as ws
from wholestep import nn

_rng = np.random.default_rng(0)


def whole(*shape, dtype=np.float32):
    return _rng.integers(-3, 4, shape).astype(dtype)


def real(*shape):
    return _rng.normal(size=shape).astype(np.float32)


def places(size, *shape):
    return _rng.integers(0, size, shape, np.int32)


def assert_agrees(device, function, arguments, **options):
    """Compare with the interpreter: exactly, unless an argument or a result has a fraction."""
    expected = ws.tree.leaves(ws.jit(function, device="interpreter")(*arguments))
    results = ws.tree.leaves(ws.jit(function, device=device, **options)(*arguments))
    for result, wanted in zip(map(np.asarray, results), map(np.asarray, expected), strict=True):
        if wanted.dtype != np.float32 or np.array_equal(wanted, np.round(wanted)):
            assert_array_equal(result, wanted, strict=True)
        else:
            assert_allclose(result, wanted, 1e-5, 2e-6 * np.abs(wanted[np.isfinite(wanted)]).max(), strict=True)


def _convolution(**options):
    def roles(x, w):
        y, back = ws.vjp(lambda x, w: nn.conv2d(x, w, **options), x, w)
        return y, back(y % 3)

    return roles


def _recurrence(h, xs, w):
    def loss(w):
        last, stacked = ws.scan(lambda h, x: (ws.tanh(h @ w + x), h.sum()), h, xs)
        return last.sum() + stacked.sum()

    return ws.value_and_grad(loss)(w)


def _two_layers(w, x):
    return ws.tanh(ws.tanh(x @ w) @ w)


def _branches(x, flags):
    def turn(x, flag):
        return ws.cond(
            flag[0], lambda x: ws.cond(flag[1], lambda x: x + 1, lambda x: x.T, x), lambda x: x @ x % 5, x
        ), x

    return ws.scan(turn, x, flags)


def _layer_norm(x, scale):
    return ws.value_and_grad(lambda x, scale: (nn.layer_norm(x, x.shape[1:], scale) ** 3).sum(), (0, 1))(x, scale)


CASES = {
    "map": (lambda x, y: (x * y + 1, ws.maximum(x, y).T), (whole(37, 53), whole(53))),
    "scalars": (lambda x, y: x * y - 1, (whole(), whole())),
    "packed": (
        lambda x, y: (x > y, x + y, (x * 100).astype(ws.int16).T),
        (whole(7, 9, dtype="i1"), whole(9, dtype="i1")),
    ),
    "short sums": (lambda x: (x.sum(0), x.max(1), x.min((0, 2))), (whole(3, 14, 5),)),
    "sums along rows": (lambda x: (x.sum(1), x.argmax(1), (x > 2).any(1)), (whole(21, 1003),)),
    "sums down a few columns": (lambda x: (x.sum(0), x.argmin(0)), (whole(301, 3),)),
    "sums down columns": (lambda x: (x.sum(0), x.min(0)), (whole(1003, 37),)),
    "one long sum": (lambda x: (x.sum(), x.max()), (whole(100_003),)),
    "long columns": (lambda x: x.sum((0, 2)), (whole(211, 3, 101),)),
    "softmax": (lambda x: (nn.softmax(x, 1), nn.log_softmax(x, 0)), (real(45, 301),)),
    "long softmax": (lambda x: nn.softmax(x, 1), (real(2, 20_011),)),
    "layer norm": (_layer_norm, (real(19, 70), real(70))),
    "small product": (ws.matmul, (whole(5, 3), whole(3, 7))),
    "edge tiles": (lambda a, b, c: nn.relu(a @ b + c), (whole(67, 45), whole(45, 35), whole(35))),
    "transposed product": (lambda a, b: a.T @ b.T, (whole(45, 67), whole(35, 45))),
    "vector loads": (lambda a, b: (a @ b, b.T @ a.T), (whole(68, 44), whole(44, 36))),
    "loads of pairs": (lambda a, b: a[:, 2:] @ b, (whole(10, 24), whole(22, 6))),
    "batched product": (ws.matmul, (whole(3, 18, 17), whole(3, 17, 40))),
    "wide tiles": (ws.matmul, (whole(520, 19), whole(19, 515))),
    "widest tiles": (ws.matmul, (whole(2040, 9), whole(9, 2047))),
    "split product": (lambda a, b: a @ b + 1, (whole(9, 4099), whole(4099, 20))),
    "matrix and vector": (lambda a, v: (a @ v, a[:, :2].T @ a), (whole(130, 77), whole(77))),
    "integer product": (ws.matmul, (whole(9, 40, dtype="i4"), whole(40, 11, dtype="i4"))),
    "convolution": (_convolution(padding=1), (whole(6, 5, 11, 9), whole(7, 5, 3, 3))),
    "strided convolution": (_convolution(stride=2, dilation=(1, 2)), (whole(2, 4, 9, 10), whole(6, 4, 3, 2))),
    "two padded convolutions": (
        ws.grad(lambda w, x: (nn.conv2d(nn.conv2d(x, w, padding=1), w, padding=1, stride=2) ** 2 % 7).sum()),
        (whole(8, 8, 3, 3) // 2, whole(3, 8, 7, 6) // 2),
    ),
    "padding wider than the image": (_convolution(padding=3, dilation=2), (whole(5, 4, 1, 2), whole(6, 4, 3, 3))),
    "grouped convolution": (_convolution(groups=2), (whole(2, 8, 6, 6), whole(10, 4, 2, 2))),
    "depthwise convolution": (_convolution(groups=5, padding=1), (whole(3, 5, 7, 7), whole(5, 1, 3, 3))),
    "pooling": (ws.value_and_grad(lambda x: (nn.max_pool2d(x, 2) ** 2).sum()), (whole(2, 3, 8, 6),)),
    "gather": (lambda x, i: x[i], (whole(50, 7), places(50, 4, 9))),
    "short scatter": (lambda x, i, u: (x.at[i].add(u), x.at[i].set(u)), (whole(9, 5), places(9, 30), whole(30, 5))),
    "sorted scatter": (
        lambda x, i, u: (x.at[i].add(u), x.at[i].set(u)),
        (whole(40, 3), places(40, 700), whole(700, 3)),
    ),
    "merged scatter": (lambda x, i, u: x.at[i**2 // 90].add(u), (whole(90, 2), places(90, 4501), whole(4501, 2))),
    "batched scatter": (ws.vmap(lambda x, i, u: x.at[i].add(u)), (whole(3, 11), places(11, 3, 200), whole(3, 200))),
    "running totals": (lambda x: (ws.cumulative_sum(x, axis=0), ws.cumulative_sum(x, axis=1)), (whole(5, 1001),)),
    "reversed running total": (ws.grad(lambda x: (ws.cumulative_sum(x) * (x % 2)).sum()), (whole(20_000),)),
    "sort": (lambda x: ws.argsort(x, axis=1), (whole(3, 37),)),
    "loop": (_recurrence, (real(4, 8), real(5, 4, 8), real(8, 8) / 3)),
    "branches": (_branches, (whole(6, 6), np.array([[1, 1], [0, 1], [1, 0], [0, 0]], bool))),
    "remat": (
        ws.grad(lambda w, x: ws.remat(_two_layers)(w, ws.remat(_two_layers)(w, x)).sum()),
        (real(8, 8) / 3, real(5, 8)),
    ),
    "random bits": (lambda key: ws.random.bits(key, (301,)), (np.array([1, 2], np.uint32),)),
}


def _running_softmax(top, x):
    new = ws.maximum(top, x.max(-1))
    return new, ws.exp(x - new[..., None]) * ws.exp(top - new)[..., None]


# The first argument is donated. One kernel updates it, and also spreads its old value along a row.
IN_PLACE = {
    "a team to a row": (lambda m, x: (m + x.sum(1), x * m[:, None] - x.sum(1)[:, None]), (whole(40), whole(40, 100))),
    "a thread to a row": (lambda m, x: (m + x.sum(1), x * (m + x.sum(1))[:, None]), (whole(40), whole(40, 12))),
    "a single row": (_running_softmax, (real(), real(3000))),
    "the carry of a loop": (lambda top, xs: ws.scan(_running_softmax, top, xs), (real(20), real(3, 20, 100))),
}
