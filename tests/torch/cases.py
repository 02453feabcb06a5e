"""Calls that reach the rules, and the corners of rules, which PyTorch's own samples miss."""

import math

import torch
from torch import nn
from torch.nn import functional as F

aten = torch.ops.aten


def _of_symmetric_matrices(x, b):
    """The signs of eigenvectors are arbitrary. Only one triangle is read."""
    a = x @ x.mT + torch.eye(3)
    factor, (values, vectors) = torch.linalg.cholesky(a.triu(), upper=True), torch.linalg.eigh(a.tril())
    solutions = torch.cholesky_solve(b, factor, upper=True), torch.cholesky_inverse(factor.mT)
    density = torch.distributions.MultivariateNormal(b[:, 0], a, validate_args=False).log_prob(b[:, 1])
    return *solutions, density, values, vectors**2, torch.linalg.eigvalsh(a.detach()), a.logdet()


def _of_square_matrices(x, b):
    a = x + 3 * torch.eye(3)
    solutions = [torch.linalg.solve(*system) for system in ((a, b), (a.mT, b.T), (a, b[0]))]
    solutions += [
        torch.linalg.solve(a, b[None], left=False),
        torch.linalg.lu_solve(*torch.linalg.lu_factor(a.detach()), b.T.detach()),
    ]
    solutions += [torch.linalg.solve_triangular(a, b, upper=True, left=False, unitriangular=True)]
    determinants = torch.linalg.det(a), a.mT.det(), *torch.linalg.slogdet(-a), torch.slogdet(a.mT).logabsdet
    return *solutions, *determinants, torch.linalg.inv(a), a[0].trace(), torch.linalg.cross(a, x, dim=1)


def _of_tall_matrices(x):
    factors = [part**2 for part in (*torch.linalg.qr(x), *torch.linalg.svd(x, full_matrices=False))]
    inverses = torch.linalg.pinv(x), torch.linalg.pinv(x.detach(), atol=1.0)
    return *factors, *inverses, torch.linalg.matrix_norm(x, "nuc"), torch.linalg.matrix_rank(x.detach())


def _slopes_of_draws(family, like, *parameters):
    first, *others = [(like + value).requires_grad_() for value in parameters]
    return torch.autograd.grad(family(first, *others, validate_args=False).rsample().sum(), first)[0]


CASES = {}  # each gives a function and then its arguments


def tensor(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype).requires_grad_()


def case(function):
    CASES[function.__name__] = function
    return function


def of_module(module, *inputs):
    """The results of a module, with their gradients for its weights."""

    def function(*inputs):
        results = module(*inputs)
        first = results[0] if isinstance(results, tuple) else results
        return results, torch.autograd.grad(first.square().sum(), list(module.parameters()), retain_graph=True)

    return function, *inputs


CASES |= {
    "lstm": lambda: of_module(
        nn.LSTM(3, 4, 2, bidirectional=True), tensor(3, 2, 3), (tensor(4, 2, 4), tensor(4, 2, 4))
    ),
    "projected_lstm": lambda: of_module(nn.LSTM(3, 4, 2, bias=False, proj_size=2, batch_first=True), tensor(2, 3, 3)),
    "gru": lambda: of_module(nn.GRU(3, 4, 2, dropout=0.5, batch_first=True).eval(), tensor(2, 3, 3)),
    "rnn": lambda: of_module(nn.RNN(3, 4), tensor(3, 3)),
    "rnn_with_relu": lambda: of_module(nn.RNN(3, 4, nonlinearity="relu", bias=False), tensor(3, 2, 3)),
    "weight_norm": lambda: of_module(nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 3, 2)), tensor(2, 2, 4)),
    "ctc_with_an_impossible_target": lambda: (
        lambda x, targets, *lengths: F.ctc_loss(x.log_softmax(2), targets, *lengths, zero_infinity=True),
        *(tensor(4, 3, 5), torch.tensor([1, 1, 2, 3, 4, 4]), torch.tensor([4, 3, 2]), torch.tensor([3, 1, 2])),
    ),
    "depthwise": lambda: of_module(
        nn.Conv2d(4, 8, 3, 2, 2, 2, groups=4).to(memory_format=torch.channels_last), tensor(2, 4, 6, 5)
    ),
    "frozen_batch_norm": lambda: of_module(nn.BatchNorm2d(3).eval(), tensor(2, 3, 2, 2)),
    "half_input_to_batch_norm": lambda: (
        lambda x, mean, variance: F.batch_norm(x, mean, variance, training=True),
        *(tensor(5, 3, dtype=torch.bfloat16), torch.zeros(3), torch.ones(3)),
    ),
    "ties_in_a_window": lambda: (
        lambda x: [F.max_pool2d(x, *sizes, return_indices=True) for sizes in ((2,), (3, 2, 1))],
        torch.randint(2, (2, 6, 6)).float().requires_grad_(),
    ),
    "infinite_scores": lambda: (
        lambda x: (x.softmax(1), x.log_softmax(1), x.logsumexp(1), aten._safe_softmax(x, 1), F.silu(x), F.mish(x)),
        torch.tensor([[0, math.inf], [-math.inf, -math.inf], [1, -math.inf], [math.nan, 0]]),
    ),
    "nan_in_an_order": lambda: (
        lambda x: (x.max(1), x.min(1), x.median(1), x.sort(descending=True, stable=True), x.cummax(1), x.argmin()),
        torch.tensor([[1, math.nan, 3, math.nan], [2, 5, 4, -math.inf]]),
    ),
    "promotion": lambda: (
        lambda small, wide, scalar: (
            *(small + 300, small == -100, small * wide, small / 2, small + scalar, small < 0.5, small.sum()),
            *(wide == scalar, wide + scalar, wide > 0.1, small.clone().lt_(wide), (-wide * 100).to(torch.uint8)),
            *((small > 1) + (small > 200), (small > 1) * 2, torch.where(small > 1, small, 0.5), small.float() ** -2),
        ),
        *(torch.tensor([0, 156, 255], dtype=torch.uint8), torch.tensor([0.1, 0.5, 2]), torch.tensor(0.1).double()),
    ),
    "sums_of_halves": lambda: (
        lambda x: (x.sum(), x.mean(), x.norm(), x.var(), x @ x),
        torch.full((3000,), 0.5, dtype=torch.bfloat16),
    ),
    "labels_that_are_all_ignored": lambda: (F.cross_entropy, tensor(2, 3), torch.tensor([-100, -100])),
    "weighted_pixel_labels": lambda: (
        lambda x, y, weight: F.cross_entropy(x, y, weight, ignore_index=1, label_smoothing=0.1),
        *(tensor(2, 3, 2, 2), torch.randint(3, (2, 2, 2)), torch.rand(3)),
    ),
    "one_hot": lambda: (lambda x: F.one_hot(x, 4), torch.tensor([[3, 0], [1, 1]])),
    "numbers_read_out": lambda: (
        lambda x: (torch.tensor([x.sum().item(), 1]), torch.as_tensor(x[0].item())),
        tensor(3),
    ),
    "inference_mode": lambda: (
        torch.inference_mode()(lambda x: (x.T.reshape(-1), torch.max(x, -x), x.var(0, False), x.double())),
        torch.randn(3, 2),
    ),
    "gammas": lambda: (
        lambda x: (x.lgamma(), x.digamma()),
        torch.tensor([1e-3, 0.3, 1.5, 7, 30, -0.5, -3.3], dtype=torch.float64, requires_grad=True),
    ),
    "symmetric_matrices": lambda: (_of_symmetric_matrices, tensor(2, 3, 3).double(), tensor(3, 2).double()),
    "square_matrices": lambda: (_of_square_matrices, tensor(2, 3, 3).double(), tensor(2, 3).double()),
    "tall_matrices": lambda: (_of_tall_matrices, tensor(2, 4, 3).double()),
    "distances": lambda: (lambda a, b: [torch.cdist(a, b, p) for p in (1, 2, 3, math.inf)], tensor(3, 2), tensor(4, 2)),
    "warping_a_volume": lambda: (
        lambda x, grid: [F.grid_sample(x, grid, mode, align_corners=True) for mode in ("bilinear", "nearest")],
        *(tensor(1, 2, 3, 2, 4), tensor(1, 2, 2, 2, 3)),
    ),
    "warping": lambda: (
        lambda x, theta: [
            F.grid_sample(x, F.affine_grid(theta, (2, 2, 3, 4), False), padding_mode=padding, align_corners=False)
            for padding in ("zeros", "border", "reflection")
        ],
        *(tensor(2, 2, 4, 5), tensor(2, 2, 3)),
    ),
}


@case
def long_attention_that_pytorch_does_not_fuse():
    def function(q, k, v):
        return F.scaled_dot_product_attention(q, k, value=v, attn_mask=torch.arange(256) % 3 > 0, scale=0.3)

    return function, tensor(2, 32, 3), tensor(2, 256, 3), tensor(2, 256, 2)


@case
def attention():
    def function(q, k, v, mask):
        attend = F.scaled_dot_product_attention
        grouped = attend(q, k[:, :2], v[:, :2], is_causal=True, enable_gqa=True)
        fused = aten._scaled_dot_product_flash_attention_for_cpu(q.detach(), k.detach(), v.detach(), scale=0.3)
        return attend(q, k, v, mask), grouped, fused

    mask = torch.tensor([[True, False, True, True], [False] * 4, [True] * 4])
    return function, tensor(2, 4, 3, 5), tensor(2, 4, 4, 5), tensor(2, 4, 4, 5), mask


@case
def fused_encoder_layers():
    sizes = [(24, 8), (24,), (8, 8), (8,), (8,), (8,), (8,), (8,), (6, 8), (6,), (8, 6), (8,)]
    weights, padding = [torch.randn(size) / 3 for size in sizes], torch.arange(5) > torch.tensor([[2], [4]])
    masks = [(), (padding, 1), (padding[:, None, None].expand(2, 2, 5, 5).contiguous(), 2)]

    @torch.no_grad()
    def layers(x):
        return [
            torch._transformer_encoder_layer_fwd(x, 8, 2, *weights[:4], flag, not flag, 1e-5, *weights[4:], *mask)
            for flag in (True, False)
            for mask in masks
        ]

    return layers, torch.randn(2, 5, 8)


@case
def limited_norms():
    return lambda table, rows: F.embedding(rows, table, max_norm=1.5), tensor(6, 3), torch.tensor([[4, 1], [4, 0]])


@case
def bags():
    def function(table, factors, indices, offsets):
        ragged = [F.embedding_bag(indices, table, offsets, mode=mode, padding_idx=2) for mode in ("mean", "max")]
        weighted = F.embedding_bag(indices, table, offsets, mode="sum", per_sample_weights=factors)
        equal = F.embedding_bag(indices.view(2, 3), table, mode="sum", per_sample_weights=factors.view(2, 3))
        return ragged, weighted, equal, F.embedding_bag(indices, table.detach(), offsets, include_last_offset=True)

    return function, tensor(5, 3), tensor(6), torch.tensor([4, 2, 0, 0, 1, 2]), torch.tensor([0, 2, 2, 5, 6])


@case
def every_rank_of_resizing_and_padding():
    def function(*images):
        for rank, x in enumerate(images, 1):
            yield [F.interpolate(x, scale_factor=1.7, mode=mode) for mode in ("nearest", "nearest-exact")]
            yield [F.pad(x, (1, 2) * rank, mode) for mode in ("reflect", "replicate")]
        yield F.interpolate(images[1], scale_factor=2), F.interpolate(images[1], (2, 7), mode="bicubic", antialias=True)

    return lambda *images: list(function(*images)), tensor(1, 2, 4), tensor(1, 2, 5, 3), tensor(1, 1, 3, 3, 4)


@case
def shifts():
    def function(x):
        y = x << 2
        y >>= 1
        y <<= x
        return y, y >> x

    return function, torch.tensor([0, 3, 9])


@case
def assignment_by_index():
    def function(x, values, rows, mask):
        y = x * 1
        y[rows] = values
        y[mask] = values[0].detach()
        y[:, rows] += 1
        aten._index_put_impl_(y, [rows], values, True)
        return y, aten._unsafe_index_put(x, [rows], values, True)

    return function, tensor(3, 3), tensor(2, 3), torch.tensor([-1, 0]), torch.tensor([False, True, False])


@case
def shapes_that_fixed_tensors_decide():
    mask, counts = torch.tensor([True, False, True]), torch.tensor([2, 0, 1])

    def function(x, sizes):
        repeated = x.repeat_interleave(counts, 0), x.repeat_interleave(sizes, 0, output_size=4)
        return x[mask], x[:, mask], x.masked_select(mask), mask.nonzero(), repeated

    return function, tensor(3, 3), torch.tensor([1, 0, 3])


@case
def fresh_memory():
    def function(x):
        blank = torch.empty(2), torch.empty_like(x), torch.empty_strided((2, 2), (1, 2)), x.new_empty(2)
        blank += torch.empty_permuted((2, 3), (1, 0)), x.new_empty_strided((2,), (1,))
        torch._assert_async(aten._is_all_true(x == x) & aten._is_any_true(x == x))
        return [y.fill_(2) for y in blank], aten.lift_fresh_copy(x)

    return function, torch.randn(3)


@case
def gradient_clipping():
    def function(a, b):
        for foreach, order in ((True, 2), (False, math.inf)):
            a.grad, b.grad = a.detach() * 3, b.detach() * 2
            total = nn.utils.clip_grad_norm_([a, b], 0.5, order, foreach=foreach)
            nn.utils.clip_grad_value_([a, b], 0.1, foreach=foreach)
            yield total, a.grad, b.grad

    return lambda a, b: list(function(a, b)), tensor(3), tensor(2, 2)


@case
def fused_optimisers_with_scaled_gradients():
    def function(scale, overflowed, *tensors):
        p, g, m, v, peak, count = ([x] for x in tensors)
        for found_inf in (overflowed * 0, overflowed):
            shared = {"lr": 0.1, "weight_decay": 0.2, "maximize": True, "grad_scale": scale, "found_inf": found_inf}
            torch._fused_sgd_(p, g, m, momentum=0.5, dampening=0.1, nesterov=False, is_first_step=False, **shared)
            torch._fused_adagrad_(p, g, v, count, lr_decay=0.1, eps=1e-3, **shared)
            for adam in (torch._fused_adam_, torch._fused_adamw_):
                adam(p, g, m, v, peak, count, beta1=0.5, beta2=0.9, eps=1e-3, amsgrad=True, **shared)

    return function, torch.tensor(2.0), torch.tensor(1.0), *torch.rand(5, 4), torch.tensor(3.0)


# Each takes a vector of zeros.
DISTRIBUTIONS = {
    "rand": lambda x: torch.rand(len(x)) + torch.rand_like(x),
    "uniform": lambda x: x.clone().uniform_(-2, 3),
    "randn": lambda x: torch.randn(len(x)) + torch.randn_like(x),
    "normal": lambda x: torch.normal(x + 1, x + 2) + torch.normal(1.0, 2.0, x.shape),
    "normal_in_place": lambda x: x.clone().normal_(1, 3) + aten.normal_functional(x, -2),
    "log_normal": lambda x: x.clone().log_normal_(),
    "exponential": lambda x: x.clone().exponential_(2),
    "cauchy": lambda x: x.clone().cauchy_(1, 2),
    "geometric": lambda x: x.clone().geometric_(0.3),
    "bernoulli": lambda x: torch.bernoulli(x + 0.2) + 2 * x.clone().bernoulli_() + 4 * x.clone().bernoulli_(x + 0.9),
    "dropout": lambda x: F.dropout(x + 1, 0.2) + torch.native_dropout(x + 2, 0.7, True)[0],
    "randint": lambda x: torch.randint(-3, 4, x.shape) + torch.randint_like(x, 3),
    "random": lambda x: torch.cat([x.to(torch.int8).random_(), x.long().random_(50), x.long().random_(-9, 9)]),
    "randperm": lambda x: torch.randperm(len(x)) - torch.arange(len(x)),
    "multinomial": lambda x: torch.multinomial(torch.arange(4.0), len(x), replacement=True),
    "multinomial_without_replacement": lambda x: torch.multinomial(x[:, None] + torch.arange(4.0) ** 2, 2)[:, 1],
    "poisson": lambda x: torch.poisson(x + torch.tensor([2.0, 40.0]).repeat(len(x) // 2)),
    "gamma": lambda x: torch.distributions.Gamma(x + 0.7, 2.0).sample(),
    "gamma_slope": lambda x: _slopes_of_draws(torch.distributions.Gamma, x, 1.5, 2),
    "dirichlet": lambda x: torch.distributions.Dirichlet(x[:, None] + torch.tensor([0.5, 1, 3])).sample()[:, 0],
    "beta_slope": lambda x: _slopes_of_draws(torch.distributions.Beta, x, 2.5, 0.8),
    "categorical": lambda x: torch.distributions.Categorical(logits=x[:, None] + torch.arange(3.0)).sample(),
}

_TABLE = torch.arange(6.0).reshape(3, 2)
# A function, data that it takes, and data that PyTorch rejects.
ERRORS = {
    "index": (lambda i: _TABLE[i], [-3], [3]),
    "index_put": (lambda i: _TABLE.index_put((i,), _TABLE[0]), [-3], [-4]),
    "index_select": (lambda i: _TABLE.index_select(0, i), [2], [-1]),
    "index_add": (lambda i: _TABLE.index_add(0, i, _TABLE[:1]), [2], [-1]),
    "gather": (lambda i: _TABLE.gather(1, i), [[1]], [[-1]]),
    "scatter": (lambda i: _TABLE.scatter(1, i, 1.0), [[1]], [[2]]),
    "embedding": (lambda i: F.embedding(i, _TABLE), [2], [2**32]),
    "embedding_bag": (lambda i: F.embedding_bag(i, _TABLE), [[2]], [[3]]),
    "label": (lambda i: F.cross_entropy(_TABLE, i), [0, 1, -100], [0, 1, -1]),
    "bincount": (lambda i: torch.bincount(i, minlength=3), [2], [-1]),
    "one_hot": (lambda i: F.one_hot(i, 3), [2], [3]),
    "division": (lambda i: 7 // i, [2], [0]),
    "probability": (lambda p: F.binary_cross_entropy(p, torch.ones(1)), [0.5], [1.5]),
    "ctc_length": (lambda n: F.ctc_loss(_TABLE[:, None], torch.tensor([[1]]), n, torch.tensor([1])), [3], [4]),
    "multinomial": (lambda p: torch.multinomial(p, 1), [0.5, 1], [0.5, math.nan]),
    "cholesky": (torch.linalg.cholesky, [[1.0, 0], [0, 1]], [[1.0, 2], [2, 1]]),
    "inverse": (torch.linalg.inv, [[1.0, 0], [0, 1]], [[1.0, 2], [2, 4]]),
    "assertion": (lambda x: torch._assert_async(x > 0), 1, 0),
}
