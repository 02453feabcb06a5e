"""Attention in blocks, against the plain formula that runs outside `jit`."""

import numpy as np
import pytest

import wholestep as ws
from tests.cpu.programs import AVX2, arena_bytes, copies, lowered
from wholestep import nn
from wholestep._backends.cpu.backend import CpuBackend
from wholestep._backends.cpu.schedule import cpu_plan
from wholestep._compiler.plan import Contraction
from wholestep._compiler.rewrites import attention
from wholestep._graph.attention import AttentionCall
from wholestep._graph.core import all_nodes

attend = nn.scaled_dot_product_attention
slow = pytest.mark.slow
LOWEST = np.finfo(np.float32).min
L, S = 150, 270  # neither is a whole number of blocks
PAST = np.tril(np.ones((L, S), bool))
PADDING = (np.arange(S) < np.array([100, S])[:, None]).reshape(2, 1, 1, S)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def operands(heads=2, key_heads=2, queries=L, keys=S):
    return normal(2, heads, queries, 12), normal(2, key_heads, keys, 12, seed=1), normal(2, key_heads, keys, 5, seed=2)


def with_gradients(**options):
    def both(q, k, v, mask=None):
        mixed, pull_back = ws.vjp(lambda *attended: attend(*attended, mask, **options), q, k, v)
        return mixed, *pull_back(ws.sin(ws.arange(mixed.size, dtype=mixed.dtype)).reshape(mixed.shape))

    return both


def compiled(function, *arguments):
    """A function that runs the program, with guard bytes, on these arguments or on others of their types."""
    program = lowered(function, *arguments)
    executable = CpuBackend(guard=True).compile(program.graph, program.donated)
    assert any(isinstance(node.primitive, AttentionCall) for node in all_nodes(program.graph))
    places = [
        next(n for n, y in enumerate(program.inputs) if np.shares_memory(x, y) or np.array_equal(x, y, True))
        for x in arguments
    ]

    def run(*given):
        inputs = list(copies(program))
        for place, x in zip(places, given, strict=False):
            inputs[place] = np.array(x)
        return executable.run(tuple(inputs))

    return run


def assert_like_plain(function, *arguments, run=None):
    expected = ws.tree.leaves(function(*map(ws.asarray, arguments)))
    for found, wanted in zip(
        (run or compiled(function, *arguments))(*arguments), map(np.asarray, expected), strict=True
    ):
        largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
        np.testing.assert_allclose(found, wanted, rtol=0, atol=40 * np.finfo(wanted.dtype).eps * largest, strict=True)


CASES = {
    "causal, in groups": ({"is_causal": True, "enable_gqa": True}, *operands(4, 2)),
    "dropout and padding": ({"dropout_p": 0.3, "dropout_key": ws.random.key(3)}, *operands(), PADDING),
    "plain": ({"scale": -0.4}, *operands(queries=128, keys=256)),
    "causal and padding": ({"is_causal": True}, *operands(), PADDING[::-1, ..., ::-1].copy()),
    "more queries than keys": ({"is_causal": True}, *operands(queries=400)),
    "a mask for each head": ({}, *operands(), normal(2, L, S)),
    "a mask for each query": ({}, *operands(), normal(L, 1) > 0),
    "shared keys, float64": ({}, *(x.astype(np.float64) for x in (normal(3, L, 4), normal(S, 4), normal(S, 1)))),
    "one head in two parts": ({"is_causal": True}, normal(2048, 4), normal(2048, 4, seed=1), normal(2048, 3)),
}


@pytest.mark.parametrize("name", [pytest.param(name, marks=[slow] * (n > 1)) for n, name in enumerate(CASES)])
def test_results_and_gradients_are_those_of_the_plain_formula(name):
    options, *arguments = CASES[name]
    assert_like_plain(with_gradients(**options), *arguments)


def spoiled(x, place, number):
    x = x.copy()
    x[place] = number
    return x


@pytest.mark.parametrize("kind", ["added", pytest.param("boolean", marks=slow), pytest.param("causal", marks=slow)])
def test_skipping_blocks_changes_no_result_for_blind_rows_or_numbers_that_are_not_finite(kind):
    q, k, v = operands()
    masks = {"added": [np.where(PAST, 0, -np.inf).astype(np.float32)], "boolean": [PAST], "causal": []}[kind]
    function = with_gradients(is_causal=kind == "causal")
    run = compiled(function, q, k, v, *masks)
    trials = [(q, k, v, *masks), (spoiled(q, (0, 0, 3, 1), np.nan), k, v, *masks)]
    for place in ((0, 1, S - 1, 0), (1, 0, 5, 0)):  # a key that no query sees, and one that most do
        trials += [(q, spoiled(k, place, np.nan), v, *masks), (q, k, spoiled(v, place, np.nan), *masks)]
    trials.append((q, spoiled(k, (0, 0, S - 1, 2), np.inf), v, *masks))
    if kind == "boolean":
        trials += [(q, k, v, spoiled(PAST, 7, False)), (q, k, v, np.zeros_like(PAST)), (q, k, v, ~PAST)]
    if kind == "added":
        lowest = np.where(PAST, 0, LOWEST)
        changes = [(7, -np.inf), (7, LOWEST), ((7, S - 1), np.nan), ((7, S - 1), np.inf), ((7, S - 1), 0)]
        trials += [(q, k, v, spoiled(lowest, *change)) for change in changes]
        # These scores are large enough to outweigh the mask.
        trials.append(
            (
                np.abs(q),
                spoiled(k, (..., S - 1, 0), 2.0**20),
                v * 0 + (np.arange(S) == S - 1)[:, None],
                lowest.clip(-1e3),
            )
        )
    for trial in trials[: -1 if kind == "added" else None]:
        assert_like_plain(function, *trial, run=run)
    if kind == "added":
        np.testing.assert_allclose(run(*trials[-1])[0], attend(*trials[-1]), atol=1e-3)


@pytest.mark.parametrize(
    "mask, is_causal, needed",
    [
        (None, True, [[1, 0, 0], [1, 1, 0], [1, 1, 1]]),
        (np.tril(np.ones((96, 96), bool)), False, [[1, 0, 0], [1, 1, 0], [1, 1, 1]]),
        (np.triu(np.full((96, 96), LOWEST), 1), False, [[1, 0, 0], [1, 1, 0], [1, 1, 1]]),
        (np.triu(np.full((96, 96), -1e4, np.float32), 1), False, [[1, 0, 0], [1, 1, 0], [1, 1, 1]]),
        (np.triu(np.full((96, 96), -50, np.float32), 1), False, [[1, 1, 1]] * 3),
        (np.arange(96)[None] < 40, True, [[1, 0, 0], [1, 1, 0], [1, 1, 0]]),
    ],
    ids=["causal", "boolean", "lowest", "-10000", "-50", "causal and padding"],
)
def test_the_blocks_that_a_mask_hides_are_skipped(mask, is_causal, needed, monkeypatch):
    monkeypatch.setattr(attention, "_stored", lambda x: x)  # the rest runs on NumPy
    masks = [] if mask is None else [ws.asarray(mask)._value]
    weighting, cut = attention.Weighting(0.5, is_causal, len(masks), None, None), attention._Cut.of(96, 32)
    blocks = attention._Blocks(weighting, cut, cut, [ws.asarray(normal(96, 4))._value] * 3, masks)
    assert blocks._needed([]).host().astype(int).tolist() == needed


def test_memory_is_linear_in_the_length_and_the_program_does_not_grow():
    function = with_gradients(is_causal=True, dropout_p=0.1, dropout_key=ws.random.key(0))
    short, long = (lowered(function, *[np.zeros((2, length, 16), np.float32)] * 3) for length in (4096, 16384))
    assert arena_bytes(long) < min(4.1 * arena_bytes(short), 2**25)  # the weights would take 2**31 bytes
    short, long = (cpu_plan(program.graph, {}, AVX2).kernels for program in (short, long))
    assert len(long) <= 1.1 * len(short)  # a long reduction is cut in two
    assert sum(isinstance(kernel, Contraction) for kernel in long) == 7


def test_threads_change_no_bit():
    arguments, before, results = operands(), ws.get_num_threads(), []
    function = ws.jit(with_gradients(is_causal=True), device="cpu")
    try:
        for threads in (1, 3):
            ws.set_num_threads(threads)
            results.append([np.asarray(x).tobytes() for x in function(*arguments)])
    finally:
        ws.set_num_threads(before)
    assert results[0] == results[1]


def energy(q, k, v, mask=None):
    return ws.square(attend(q, k, v, mask, is_causal=True)).sum()


def layers(q, k, v):
    return ws.scan(lambda x, _: (x + attend(x, k, k, is_causal=True), None), q, None, length=2)[0].sum()


def dropping(q, k, v, seed):
    return attend(q, k, v, dropout_p=0.5, dropout_key=ws.random.key(seed)).sum()


TRANSFORMS = {
    "second": lambda q, k, v: ws.grad(lambda *x: ws.square(ws.grad(energy)(*x)).sum(), (0, 1, 2))(q, k, v),
    "forward over reverse": lambda q, k, v: (ws.jvp(ws.grad(energy), (q, k, v), (q, k, v)), energy(q, k, v)),
    "vmap of grad": lambda q, k, v: ws.vmap(lambda q: ws.grad(energy, (0, 1))(q, k[0], v[0], PAST))(q),
    "grad of vmap": lambda q, k, v: ws.grad(lambda k: ws.vmap(energy)(q, k, v, ws.asarray(PADDING)).sum())(k),
    "vmap over keys": lambda q, k, v: ws.vmap(lambda seed: ws.grad(dropping)(q, k, v, seed))(ws.arange(2)),
    "remat": lambda q, k, v: ws.grad(ws.remat(energy), (0, 1, 2))(q, k, v),
    "scan": lambda q, k, v: (ws.grad(layers, (0, 1))(q, k, v), v),
    "a learned mask": lambda q, k, v: (ws.grad(energy, (0, 3))(q, k, v, k[0, 0, :, 0]), energy(q, k, v)),
    "a traced scale": lambda q, k, v: ws.grad(lambda scale: attend(q, k, v, scale=scale).sum())(q[0, 0, 0, 0]),
}


@slow
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_give_what_they_give_for_the_plain_formula(name):
    assert_like_plain(TRANSFORMS[name], *operands())


@slow
def test_multihead_attention_is_blocked_and_still_gives_its_weights():
    layer = nn.MultiheadAttention(8, 2, dropout=0.2, batch_first=True, key=ws.random.key(0))

    def run(x, padding):
        def loss(x):
            outputs, _ = nn.apply(layer, x, x, x, padding, is_causal=True, train=True, key=ws.random.key(1))
            return ws.square(outputs[0]).sum(), outputs[1]

        return ws.grad(loss, has_aux=True)(x)

    assert_like_plain(run, normal(2, S, 8), ~PADDING[:, 0, 0])
