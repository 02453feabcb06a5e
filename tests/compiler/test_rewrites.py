"""Each rewrite alone: it removes what it is for, and leaves the results as they were."""

import ml_dtypes
import numpy as np
import pytest

import wholestep as ws
from tests.compiler.graphs import assert_same_results, graph_of, name_of, names, run
from tests.cpu.programs import small_integers, with_gradients
from wholestep import nn
from wholestep._compiler.rewrites import checks, halves, movement, products, sorting, trivial
from wholestep._compiler.rewriting import apply_rewrites
from wholestep._graph import build
from wholestep._graph.contraction import Dot
from wholestep._graph.verify import verify


def rewritten(rewrite, function, *arrays):
    """The graphs before and after, once it has been checked that they agree."""
    before = graph_of(function, *arrays)
    after = apply_rewrites(before, [rewrite])
    verify(after)
    assert_same_results(before, after, *arrays)
    return before, after


def assert_removes(removed, rewrite, function, *arrays):
    before, after = rewritten(rewrite, function, *arrays)
    assert removed in names(before) and removed not in names(after)
    return after


@pytest.mark.parametrize(
    "a, b, dtype, is_tiled",
    [
        ((5, 3), (3, 4), np.float32, True),
        ((2, 5, 3), (2, 3, 4), np.float64, True),
        ((5, 3), (3, 1), np.float32, False),
        ((5, 1), (1, 4), np.float32, False),
    ],
)
def test_only_a_product_that_reuses_its_operands_becomes_a_contraction(a, b, dtype, is_tiled):
    arrays = small_integers(*a, dtype=dtype), small_integers(*b, dtype=dtype)
    after = assert_removes("dot", products.as_contraction, ws.matmul, *arrays)
    assert ("contract" in names(after)) == is_tiled


@pytest.mark.parametrize("taps", [1, 2, 3])
@pytest.mark.parametrize(
    "options",
    [{}, {"padding": 2}, {"stride": 2, "padding": 1}, {"stride": 3}, {"dilation": 2, "stride": 2}, {"groups": 2}],
    ids=str,
)
def test_a_convolution_and_both_its_gradients_become_contractions(options, taps):
    x, w = small_integers(2, 4, 7, 6), small_integers(6, 4 // options.get("groups", 1), taps, taps)
    assert_removes("conv", products.as_contraction, with_gradients(lambda x, w: nn.conv2d(x, w, **options)), x, w)


@pytest.mark.parametrize("length", [2, 5, 8, 13])
def test_the_sorting_network_is_stable_and_puts_nan_last(length):
    keys = small_integers(3, length)
    keys[1, 0] = np.nan
    after = assert_removes("argsort", sorting.as_network, ws.argsort, keys)
    np.testing.assert_array_equal(run(after, keys)[0], np.argsort(keys, kind="stable"))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_halves_are_computed_in_float32_and_only_moved_as_they_are(dtype):
    def function(array):
        x = array._value
        moved = build.transpose(x, (1, 0))
        chosen = build.apply("select", build.apply("lt", x, moved), build.apply("mul", x, x), moved)
        return ws.Array(build.reduce("add", Dot()(chosen, x), [0]))

    _, after = rewritten(halves.compute_in_float32, function, (small_integers(4, 4) / 4).astype(dtype))
    on_halves = {name_of(node) for node in after.nodes if node.inputs[-1].dtype == dtype}
    assert on_halves == {"select", "transpose", "cast"}


@pytest.mark.parametrize(
    "removed, function",
    [
        ("transpose", lambda x: x.transpose(2, 0, 1)),
        ("slice", lambda x: x[1:, ::-2, 3:4]),
        ("broadcast", lambda x: ws.broadcast_to(x[:, :1], (2, 3, 7, 5))),
    ],
)
def test_views_become_windows(removed, function):
    assert_removes(removed, movement.as_window, function, np.arange(60.0).reshape(3, 4, 5))


@pytest.mark.parametrize(
    "removed, function",
    [
        ("concat", lambda x: ws.concat([x, x[:, :0], -x[:, :2]], axis=1)),
        ("pad", ws.grad(lambda x: (x[1:, ::2] ** 2).sum())),
    ],
)
def test_pads_and_concatenations_become_assemblies(removed, function):
    assert_removes(removed, movement.as_assembly, function, np.arange(15.0).reshape(3, 5))


def test_a_check_tests_the_extremes_of_its_indices():
    table, indices = np.arange(5.0), np.int32([[4, 0], [2, 1]])
    after = assert_removes("check", checks.check_extremes, lambda table, i: table[i], table, indices)
    for bad in (5, -6):
        with pytest.raises(IndexError):
            run(after, table, np.int32([[1, bad], [2, 1]]))


@pytest.mark.parametrize(
    "removed, function, shape",
    [
        ("exp", ws.exp, (0, 3)),
        ("dot", lambda x: x @ x.T, (2, 0)),
        ("reduce", lambda x: x.prod(axis=1), (2, 0)),
        ("reduce", lambda x: x.max(axis=1), (2, 1)),
        ("scan", lambda x: ws.scan(lambda c, row: (c + row, c), ws.ones(3), x), (0, 3)),
    ],
)
def test_what_follows_from_shapes_is_not_computed(removed, function, shape):
    assert_removes(removed, trivial.remove_trivial, function, small_integers(*shape))
