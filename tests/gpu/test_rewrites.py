"""Programs that some target rewrites, or that need the host. A GPU must get each right, by a rewrite or by its body."""

import numpy as np
import pytest

import wholestep as ws
from tests.gpu.cases import assert_agrees, places, real, whole
from wholestep import nn, optim


@pytest.fixture
def gpu(webgpu):
    return webgpu


def with_gradients(function):
    def both(*arrays):
        result, pull_back = ws.vjp(function, *arrays)
        return result, pull_back((ws.arange(result.size) % 5 - 2).astype(result.dtype).reshape(result.shape))

    return both


def convolution(function, image, filters, **options):
    return with_gradients(lambda x, w: function(x, w, **options)), (whole(*image), whole(*filters))


def attention(**options):
    """The sequences are long enough to be a named call, which the CPU computes in blocks."""
    attend = with_gradients(lambda *operands: nn.scaled_dot_product_attention(*operands, enable_gqa=True, **options))
    return attend, (real(1, 2, 150, 8), real(1, 1, 270, 8), real(1, 1, 270, 4))


def recurrence(w, start, xs):
    return ws.scan(lambda h, x: (ws.clip(h @ w.T + x, -2, 2),) * 2, start, xs)[1]


def sparse_steps(rule):
    def steps(table, picks):
        def descend(state, rows):
            gradient = ws.grad(lambda table: ws.square(nn.embedding(rows, table)).sum())(state.model)
            return state.apply_gradients(gradient), None

        return ws.scan(descend, ws.TrainState.create(table, rule), picks)[0].model

    return steps, (whole(2048, 12), places(40, 3, 6) * 50)


def scatters(x, i, u):
    return [getattr(x.at[i], mode)(u, mode="drop") for mode in ("set", "add", "multiply", "min", "max")]


def loops(x, n):
    def turn(i, x):
        return ws.switch(i % 3, [lambda x: x + 1, lambda x: x.at[i].set(0), lambda x: x[::-1]], x)

    doubled = ws.while_loop(lambda y: abs(y).sum() < 500, lambda y: 2 * y + 1, x)
    return ws.fori_loop(0, n, turn, x), ws.fori_loop(0, 4, turn, x), doubled


def factorisations(a, b):
    def score(a):
        definite = a @ a.T + 6 * ws.eye(5)
        parts = ws.linalg.solve(definite, b), ws.linalg.cholesky(definite), ws.linalg.eigvalsh(definite)
        return sum(part.sum() for part in parts) + ws.linalg.slogdet(definite)[1] + ws.linalg.svdvals(a).sum()

    return ws.value_and_grad(score)(a)


def special(x):
    functions = ws.lgamma, ws.digamma, lambda x: ws.erfinv(x / 8), ws.rsqrt
    return [with_gradients(function)(x) for function in functions]


PROGRAMS = {
    "Winograd's shapes": convolution(nn.conv2d, (2, 32, 12, 12), (32, 32, 3, 3), padding=1),
    "mostly padding": convolution(nn.conv2d, (8, 16, 2, 2), (16, 16, 3, 3), padding=1),
    "3-D convolution": convolution(nn.conv3d, (2, 4, 5, 6, 4), (8, 4, 3, 2, 3), padding=1, stride=(1, 2, 1)),
    "3-D transposed": convolution(nn.conv_transpose3d, (2, 4, 3, 2, 4), (4, 5, 3, 3, 2), stride=2, padding=1),
    "overlapping pooling": (with_gradients(lambda x: nn.max_pool3d(x, 3, 2, 1)), (whole(2, 3, 5, 6, 7),)),
    "long attention": attention(),
    "long causal attention": attention(is_causal=True),
    "a recurrent weight": (with_gradients(recurrence), (whole(5, 5), whole(3, 5), whole(4, 3, 5))),
    "sparse rows": sparse_steps(optim.sgd(0.25)),
    "lazy Adam": sparse_steps(optim.lazy_adam(0.1)),
    "scatter modes": (scatters, (whole(9, 5), places(14, 12), whole(12, 5))),
    "sorted scatter modes": (scatters, (whole(300, 2), places(330, 500), whole(500, 2))),
    "long sorts": (lambda x: (ws.sort(x, descending=True), ws.argsort(x), ws.median(x, axis=1)), (whole(2, 1100),)),
    "selection": (lambda x: (ws.top_k(x, 3), ws.top_k(x.T, 2), ws.top_k(x, 40)), (whole(6, 300),)),
    "loops and switches": (loops, (whole(7), np.int32(5))),
    "callback": (lambda xs: ws.scan(lambda c, x: (ws.pure_callback(np.flip, c, c + x), c), xs[0], xs), (whole(3, 5),)),
    "factorisations": (factorisations, (real(5, 5), real(5, 2))),
    "special functions": (special, (np.linspace(0.1, 7.5, 75, dtype=np.float32),)),
    "associative scan": (lambda x: ws.associative_scan(ws.maximum, x, axis=1), (whole(3, 77),)),
}
QUICK = {"3-D convolution", "loops and switches"}


@pytest.mark.parametrize("name", [pytest.param(x, marks=[pytest.mark.slow] * (x not in QUICK)) for x in PROGRAMS])
def test_it_agrees_with_the_interpreter(name, gpu):
    assert_agrees(gpu, *PROGRAMS[name])


@pytest.mark.slow
@pytest.mark.parametrize("product", [ws.matmul, lambda x, w: nn.conv2d(x, w, padding=1)], ids=["matmul", "conv2d"])
def test_bfloat16_products_round_their_operands(product, gpu):
    """Integers of nine bits are rounded, and the sums of their products are still exact."""
    a, b = (places(400, 4, 4, 3, 3) + np.float32(100) for _ in range(2))
    found = ws.jit(product, device=gpu, product_dtype=ws.bfloat16)(a.astype(np.float32), b.astype(np.float32))
    np.testing.assert_array_equal(found, product(*(x.astype(ws.bfloat16).astype(np.float32) for x in (a, b))))
    assert not np.array_equal(found, product(a, b))
