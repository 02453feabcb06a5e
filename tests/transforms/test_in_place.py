"""A loop that changes a little of a large carry does work that follows what it writes, not the size of the carry."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import wholestep as ws
from tests.cpu.programs import AVX2, lowered
from tests.transforms.slopes import normal
from wholestep import nn
from wholestep._backends.cpu.schedule import cpu_plan
from wholestep._compiler.index import Parameter, volume
from wholestep._compiler.plan import Kernel, Repetition, all_steps

ROWS, COLUMNS, STEPS = 512, 6, 5
BUFFER, WEIGHTS = (normal(ROWS, COLUMNS, seed=seed).astype(np.float32) for seed in (0, 1))


def swap_rows(b, i):
    return b.at[i].set(b[i + 7]).at[i + 7].set(b[i])


def read_the_old_row_late(b, i):
    new = b.at[i].add(1.0)
    return new.at[0].add(b[i] * new[i - 1])


def cache_of_layers(b, i):
    cache = b.reshape(2, 4, 64, COLUMNS)
    for layer in range(2):
        cache = cache.at[layer, :, i].set(ws.tanh(cache[layer - 1, :, i - 1]))
    return cache.reshape(b.shape)


def layer_cut_out_and_put_back(b, i):
    cache = b.reshape(2, 256, COLUMNS)
    return cache.at[1].set(cache[1].at[i].set(cache[0, i]).at[3, 1:].add(2.0)).reshape(b.shape)


def until_sorted(b, i):
    def sink(state):
        j, b = state
        return j - 1, b.at[j].set(b[j - 1]).at[j - 1].set(b[j])

    return ws.while_loop(lambda s: (s[0] > 0) & (s[1][s[0], 0] < s[1][s[0] - 1, 0]), sink, (i, b))[1]


UPDATES = {
    "row": lambda b, i: b.at[i].set(2.0),
    "row from the one before": lambda b, i: b.at[i].set(b[i - 1] + 1),
    "added row": lambda b, i: b.at[i].add(b[i - 1] * b[i + 1]),
    "element": lambda b, i: b.at[i, 2].set(ws.maximum(b[i - 1, 2], b[i, 1])),
    "column": lambda b, i: b.reshape(COLUMNS, ROWS).at[:, i].set(i).reshape(b.shape),
    "through a transpose": lambda b, i: b.T.at[:, i].add(b.T[:, i - 1]).T,
    "flat": lambda b, i: b.reshape(-1).at[i].set(b.reshape(-1)[i + 1] * 2).reshape(b.shape),
    "fixed row": lambda b, i: b.at[3].set(b[4] * b[3] + i),
    "fixed slice": lambda b, i: b.at[9:2:-3, 1:4].add(ws.sin(b[:3, :3])),
    "part of a row": lambda b, i: b.at[i, 1:4].set(b[i - 1, :3] * 2),
    "moving slice": lambda b, i: b.at[i + ws.arange(4)].set(b[i + 2 + ws.arange(4)] * 2),
    "repeated indices": lambda b, i: b.at[ws.stack([i, i + 1, i])].set(b[:3] * 2),
    "map of the whole, read in part": lambda b, i: b.at[i].set((b * 2 + 1)[i - 1]),
    "swap": swap_rows,
    "late read": read_the_old_row_late,
    "cache": cache_of_layers,
    "layer": layer_cut_out_and_put_back,
    "cond": lambda b, i: ws.cond(i % 2 == 0, lambda b: b.at[i].set(b[i - 1] * 2), lambda b: b, b),
    "cond that closes over it": lambda b, i: ws.cond(i > 2, lambda: b, lambda: b.at[3].add(b[i])),
    "cond that reads": lambda b, i: b.at[i].set(ws.cond(i > 2, lambda: b[i - 1] ** 2, lambda: b[0])),
    "switch": lambda b, i: ws.switch(i % 3, [lambda b: b.at[i].add(1.0), lambda b: b, lambda b: swap_rows(b, i)], b),
    "nested scan": lambda b, i: ws.scan(lambda b, j: (b.at[i + j].set(b[j] * 2), None), b, ws.arange(3))[0],
    "nested scan that reads": lambda b, i: b.at[i].set(ws.fori_loop(0, 3, lambda j, x: x * b[i + j], b[0])),
    "while": until_sorted,
    "where": lambda b, i: ws.where(i % 2 == 0, b.at[i].set(b[i - 1] * 2).T.at[1:3, i + 1].add(1.0).T, b),
    "where, the other way": lambda b, i: ws.where(ws.arange(COLUMNS) < i, b, b.at[3].set(b[i]).at[i, 2].set(1.0)),
}
READS = {
    "row": lambda b, i: b[i],
    "two rows": lambda b, i: b[i] * b[i - 1],
    "fixed rows": lambda b, i: b[3] * b[4] * i,
    "column": lambda b, i: b.reshape(COLUMNS, ROWS)[:, i],
    "flat": lambda b, i: b.reshape(-1)[i],
    "layer": lambda b, i: b.reshape(2, 4, 64, COLUMNS)[1, :, i].sum(0),
    "cond": lambda b, i: ws.cond(i > 2, lambda: b[i] * b[2], lambda: ws.ones(COLUMNS)),
    "switch": lambda b, i: ws.switch(i, [lambda: b[0], lambda: b[i], lambda: -b[-i]]) + b[7],
    "nested scan": lambda b, i: ws.fori_loop(0, 3, lambda j, x: x + b[i + j] ** 2, ws.zeros(COLUMNS)),
}


def looped(update):
    return lambda b: ws.fori_loop(1, 1 + STEPS, lambda i, b: update(b, i), b)


def plan_of(function, *arguments, donate=()):
    program = lowered(function, *arguments, donate=donate)
    return cpu_plan(program.graph, program.donated, AVX2)


def most_elements_in_an_iteration(plan):
    """The most that one kernel inside a loop loads or stores through one access."""
    loops = [step for step in all_steps(plan.steps) if isinstance(step, Repetition)]
    kernels = [step for loop in loops for step in all_steps(loop.body) if isinstance(step, Kernel)]
    return max(volume(a for a in x.index.axes if not isinstance(a, Parameter)) for k in kernels for x in k.accesses)


def assert_small_and_right(function, *arguments, device):
    most = most_elements_in_an_iteration(plan_of(function, *arguments))
    assert most <= 100
    found, expected = ws.jit(function, device=device)(*arguments), function(*map(ws.asarray, arguments))
    for pair in zip(ws.tree.leaves(found), ws.tree.leaves(expected), strict=True):
        assert_allclose(*pair, rtol=1e-4, atol=1e-5)


@pytest.fixture(params=["cpu", pytest.param("webgpu", marks=pytest.mark.slow)])
def device(request):
    return request.getfixturevalue("webgpu") if request.param == "webgpu" else request.param


@pytest.mark.parametrize("name", UPDATES)
def test_an_update(name, device):
    assert_small_and_right(looped(UPDATES[name]), BUFFER, device=device)


@pytest.mark.parametrize("name", UPDATES)
def test_an_update_in_a_while_loop_with_tangents(name, device):
    def function(b, count):
        return ws.jvp(lambda b: ws.fori_loop(1, count, lambda i, b: UPDATES[name](b, i), b), (b,), (b * 2,))

    assert_small_and_right(function, BUFFER, np.int32(STEPS), device=device)


@pytest.mark.parametrize("name", UPDATES)
@pytest.mark.parametrize("own_index", [False, True])
def test_an_update_under_vmap(name, own_index, device):
    def one(b, start):
        return looped(lambda b, i: UPDATES[name](b, i + start))(b)

    function = ws.vmap(one, (0, 0 if own_index else None))
    assert_small_and_right(function, np.stack([BUFFER, WEIGHTS]), np.int32([0, 3] if own_index else 1), device=device)


@pytest.mark.parametrize("name", [name for name in UPDATES if not name.startswith(("while", "where", "map of"))])
def test_the_gradient_of_an_update(name, device):
    assert_small_and_right(ws.grad(lambda b: (looped(UPDATES[name])(b) * WEIGHTS).sum()), BUFFER, device=device)


@pytest.mark.parametrize("name", READS)
@pytest.mark.parametrize("mapped", [False, True])
def test_the_gradient_of_a_read(name, mapped, device):
    def total(b):
        return ws.fori_loop(0, STEPS, lambda i, total: total + ws.sum(ws.sin(READS[name](b, i))), 0.0)

    function, b = (ws.vmap(ws.grad(total)), np.stack([BUFFER, WEIGHTS])) if mapped else (ws.grad(total), BUFFER)
    assert_small_and_right(function, b, device=device)


def test_two_buffers_can_trade_rows(device):
    def trade(state, i):
        a, b = state
        return (a.at[i].set(b[i]), b.at[i].set(a[i])), a[i] + b[i - 1]

    assert_small_and_right(lambda a, b: ws.scan(trade, (a, b), ws.arange(STEPS)), BUFFER, WEIGHTS, device=device)


@pytest.mark.parametrize("dtype", [ws.bfloat16, ws.float16])
@pytest.mark.parametrize("name", ["added row", "fixed slice", "cond", "layer"])
def test_an_update_in_half_precision(name, dtype, device):
    assert_small_and_right(lambda b: looped(UPDATES[name])(b.astype(dtype)).astype(ws.float32), BUFFER, device=device)


def test_the_start_of_a_loop_is_copied_if_it_is_still_needed(device):
    def function(x):
        b = x * 2
        end = ws.fori_loop(1, 4, lambda i, c: c.at[i].set(b[i - 1]), b)
        return end, b.at[0].set(end[1]), b

    end, other, start = ws.jit(function, device=device)(BUFFER)
    assert_array_equal(start, BUFFER * 2)
    assert_array_equal(end, BUFFER[[0, 0, 1, 2, *range(4, ROWS)]] * 2)
    assert_array_equal(other, BUFFER * 2)


@pytest.mark.parametrize("name", ["row from the one before", "swap", "fixed slice", "cache", "late read"])
def test_a_donated_argument_is_updated_with_no_copy(name):
    plan = plan_of(UPDATES[name], BUFFER, np.int32(4), donate=0)
    assert max(volume(x.index.axes) for kernel in plan.kernels for x in kernel.accesses) <= 100


@pytest.mark.parametrize(
    "function",
    [
        lambda b, i: b.at[0].set(1.0).at[i].set(b[0]),
        lambda b, i: (b.at[0].set(1.0), ws.asarray(WEIGHTS)[i]),
        lambda b, i: ws.fori_loop(0, 3, lambda j, b: b.at[j * i].set(1.0), b),
        lambda b, i: ws.while_loop(lambda s: s[0] <= i, lambda s: (s[0] + 256, s[1].at[s[0]].add(1.0)), (0, b))[1],
        lambda b, i: ws.cond(i > 0, lambda b: b.at[0].set(1.0).at[i].set(2.0), lambda b: b, b),
    ],
)
def test_a_bad_index_leaves_a_donated_buffer_as_it_was(function, device):
    b = ws.device_put(ws.asarray(BUFFER), device)
    with pytest.raises(ws.BoundsError, match=f"Index {ROWS}"):
        ws.jit(function, donate=0, device=device)(b, np.int32(ROWS))
    assert_array_equal(b, BUFFER)


def test_a_few_additions_in_half_precision_are_rounded_once(device):
    def function(x):
        return x.at[ws.asarray([[5, 2], [5, 5]])].add(ws.asarray([[1.0, 4], [0.5, 0.5]]))

    x = ws.full(64, 256, dtype=ws.bfloat16)
    for found in (function(x), ws.jit(function, device=device)(x)):
        assert found.tolist() == [256, 256, 260, 256, 256, 258] + [256] * 58


@pytest.mark.parametrize("name", ["row from the one before", "cache", "cond", "cond that reads", "switch"])
def test_the_gradient_of_an_update_for_each_example(name, device):
    def one(b, start):
        return (looped(lambda b, i: UPDATES[name](b, i + start))(b) * WEIGHTS).sum()

    function = ws.grad(lambda *xs: ws.vmap(one)(*xs).sum())
    assert_small_and_right(function, np.stack([BUFFER, WEIGHTS]), np.int32([0, 3]), device=device)


def test_a_decoder_attends_to_its_cache_without_copying_it(device):
    def decode(keys, values, x, start):
        def token(state, position):
            keys, values, x = state
            for layer in range(2):
                keys, values = keys.at[layer, :, position].set(x * 0.5), values.at[layer, :, position].set(-x)
                scores = ws.where(ws.arange(64) <= position, ws.einsum("hd,htd->ht", x, keys[layer]), -ws.inf)
                x = ws.tanh(x + ws.einsum("ht,htd->hd", nn.softmax(scores), values[layer]))
            return (keys, values, x), x

        return ws.scan(token, (keys, values, x), start + ws.arange(STEPS))

    arguments = BUFFER.reshape(2, 2, 64, 12), WEIGHTS.reshape(2, 2, 64, 12), BUFFER[:4].reshape(2, 12), np.int32(9)
    (loop,) = (step for step in plan_of(decode, *arguments).steps if isinstance(step, Repetition))
    stores = [store for step in all_steps(loop.body) if isinstance(step, Kernel) for store in step.stores]
    assert max(volume(store.index.axes) for store in stores) <= 2 * 64
    assert_allclose(ws.jit(decode, device=device)(*arguments)[1], decode(*map(ws.asarray, arguments))[1], atol=1e-5)


def test_a_replay_buffer_is_filled_and_sampled(device):
    def collect(states, rewards, key):
        def step(carry, key):
            replay, count = carry
            batch = ws.random.randint(key, (4,), 0, ROWS)
            state = ws.tanh(replay["states"][batch].mean(0))
            new = {"states": state, "rewards": replay["rewards"][batch].sum()}
            replay = ws.tree.map(lambda column, item: column.at[count % ROWS].set(item), replay, new)
            return (replay, count + 1), replay["states"][batch].sum()

        return ws.scan(step, ({"states": states, "rewards": rewards}, ROWS - 2), ws.random.split(key, STEPS))

    assert_small_and_right(collect, BUFFER, WEIGHTS[:, 0], ws.random.key(0), device=device)


@pytest.mark.parametrize("wrap", [ws.jit, ws.remat, lambda f: ws.vmap(f, (1, None), 1)], ids=["jit", "remat", "vmap"])
def test_an_update_inside_another_transform(wrap, device):
    update = wrap(lambda b, i: ws.fori_loop(0, 2, lambda j, b: b.at[i + j].set(b[i - 1] + 1), b))
    assert_small_and_right(looped(update), BUFFER, device=device)
