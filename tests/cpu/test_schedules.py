import numpy as np
import pytest

import wholestep as ws
from tests.cpu.programs import AVX2, assert_exact, lowered, small_integers, with_gradients
from wholestep import nn
from wholestep._backends.cpu.schedule import cpu_plan
from wholestep._backends.cpu.steps import Stage


@pytest.mark.parametrize("rows, columns", [(8, 8), (19, 37), (3, 1000), (515, 130)])
def test_transposes_and_reductions_along_each_axis(rows, columns):
    def function(x, y):
        return x.T + y, x.sum(axis=0), x.max(axis=1), x.min(), x[::-1, ::2] * 2, x - x.sum(axis=1, keepdims=True)

    assert_exact(function, small_integers(rows, columns), small_integers(columns, rows))


def test_a_sum_of_many_terms_keeps_its_precision():
    x = np.full((3_000_017, 2), 0.1, np.float32)
    whole, columns = ws.jit(lambda x: (x.sum(), x.sum(axis=0)), device="cpu")(x)
    exact = float(x[0, 0]) * len(x)
    # One running total is 1% out here.
    np.testing.assert_allclose([whole / 2, *columns], exact, rtol=5e-5)


@pytest.mark.parametrize("rows", [257, 60_000, 1_000_003])
def test_a_sum_to_one_number_is_correctly_rounded(rows):
    x = np.full((rows, 3), np.log(10), np.float32)
    total = ws.jit(lambda x: x.max(axis=1).sum(), device="cpu")(x)
    assert float(total) == float(np.float32(rows * float(x[0, 0])))


@pytest.mark.parametrize("rows", [2048, 6000, 12_288, 40_009, 2 * 20_011])
def test_a_batch_goes_forward_and_backward_a_block_at_a_time(rows):
    def step(weights, x):
        def loss(weights):
            return (nn.relu(x @ weights[0] + weights[1]) @ weights[2]).sum()

        value, gradients = ws.value_and_grad(loss)(weights)
        return ws.tree.map(ws.subtract, weights, gradients), value, x.max()

    weights = small_integers(37, 21), small_integers(21), small_integers(21, 3)
    assert "row block" in assert_exact(step, weights, small_integers(rows, 37), donate=0)


def test_what_crosses_rows_ends_a_stage():
    def function(x, w):
        y = x @ w
        shifted = ws.roll(y, 1, axis=0) @ w
        return (shifted - shifted.max(axis=0)) @ w + y[::-1]

    assert_exact(function, small_integers(4096, 24), small_integers(24, 24))


def test_a_fill_that_is_the_same_for_every_block_reaches_every_thread():
    def function(bias, x, w):
        rows = ws.broadcast_to(bias, x.shape) * 2
        return rows @ w + x @ w

    assert "row block" in assert_exact(function, small_integers(48), small_integers(4096, 48), small_integers(48, 48))


def test_a_stage_inside_a_loop():
    def function(x, w):
        return ws.scan(lambda x, _: (ws.clip(ws.clip(x @ w, -2, 2) @ w.T, -2, 2), x.sum()), x, None, length=3)

    assert {"row block", "scan"} <= assert_exact(function, small_integers(2048, 33), small_integers(33, 33))


@pytest.mark.parametrize("rows", [9973, 144 * 69 + 1])
def test_rows_with_no_divisor_make_a_stage_and_a_remainder(rows):
    def function(x, w):
        y = nn.relu(x @ w)
        return y, (y - y.max(axis=1, keepdims=True)) @ w.T, x.T @ y, y.min()

    arguments = small_integers(rows, 48), small_integers(48, 40)
    program = lowered(function, *arguments)
    (stage,) = (step for step in cpu_plan(program.graph, {}, AVX2).steps if isinstance(step, Stage))
    assert 32 <= stage.count <= 128
    assert_exact(function, *arguments)


@pytest.mark.parametrize("bags, width", [(211, 256), (2048, 256), (2048, 250), (211, 257)])
def test_a_table_larger_than_the_cache_is_gathered_from_and_scattered_to_in_panels(bags, width):
    rows = np.random.default_rng(0).integers(0, 300, (bags, 50))
    bag = with_gradients(lambda table: nn.embedding_bag(rows, table, mode="sum", padding_idx=7))
    assert "scatter" in assert_exact(bag, small_integers(300, width))


@pytest.mark.parametrize("rows, dtype", [(6000, np.float32), (6007, np.float32), (4096, np.int32)])
def test_a_long_scatter_is_shared_by_its_updates_too(rows, dtype):
    def function(table, places, updates):
        return table.at[places].add(updates)

    places = np.random.default_rng(0).integers(0, 5, (rows, 3))
    arrays = small_integers(7, 16, dtype=dtype), places, small_integers(rows, 3, 16, dtype=dtype)
    assert {"scatter", "threaded"} <= assert_exact(function, *arrays, donate=0)


@pytest.mark.parametrize("inputs", [1024, 521])
def test_rows_that_compete_for_the_cache_or_straddle_its_lines(inputs):
    assert_exact(with_gradients(nn.linear), small_integers(131, inputs), small_integers(67, inputs))


def test_like_layers_share_their_code():
    def layers(count):
        def function(x, weights):
            for w in weights:
                x = ws.tanh(x @ w)
            return x

        source = ws.explain(ws.jit(function, device="cpu"), small_integers(9, 9), [small_integers(9, 9)] * count).source
        return source.count("define internal void @kernel")

    assert layers(12) == layers(3)


def test_subnormals_are_flushed_inside_a_step_and_not_after():
    tiny = np.full(9, 1e-30, np.float32)
    assert not np.asarray(ws.jit(lambda x: x * 1e-10, device="cpu")(tiny)).any()
    assert (tiny * np.float32(1e-10)).all()


@pytest.mark.parametrize("shape, axis", [((1001,), 0), ((2,), 0), ((7, 300), 1), ((3, 50, 2), 1), ((1030, 33), 1)])
def test_running_totals_add_in_order_in_both_directions(shape, axis):
    def function(x):
        total, pull_back = ws.vjp(lambda x: ws.cumulative_sum(x, axis=axis), x)
        return total, pull_back(x), ws.cumulative_prod(1 + x / 64, axis=axis)

    assert_exact(function, np.random.default_rng(0).standard_normal(shape, np.float32))


@pytest.mark.parametrize("columns", [129, 150, 255])
def test_the_last_strip_of_a_sum_of_columns_may_overlap_but_adds_to_a_donated_total_once(columns):
    def sums(total, x, y):
        return total + x.sum(axis=0), y.max(axis=0)

    x = small_integers(40, columns)
    assert_exact(sums, small_integers(columns), x, x[::-1].copy(), donate=0)
