"""Winograd's algorithm: every tiling is right, and those that are chosen are accurate."""

import functools
import itertools
import math

import numpy as np
import pytest

import wholestep as ws
from tests.compiler.graphs import graph_of, names, run
from tests.cpu.programs import AVX2, lowered, with_gradients
from wholestep import nn
from wholestep._backends.cpu.backend import CpuBackend
from wholestep._backends.cpu.target import cpu_target
from wholestep._compiler import toom_cook
from wholestep._compiler.rewrites import winograd
from wholestep._compiler.rewrites.transforms import DIRECT, Block
from wholestep._compiler.rewriting import apply_rewrites
from wholestep._compiler.simplify import simplify
from wholestep._graph.verify import verify

TILES = [(a, points + 1 - a) for points in toom_cook.POINT_COUNTS for a in range(2, points)]


@pytest.mark.parametrize("outputs, terms", TILES)
def test_the_matrices_give_a_correlation(outputs, terms):
    points, random = outputs + terms - 1, np.random.default_rng(0)
    x, w = random.standard_normal(points), random.standard_normal(terms)
    products = np.dot(toom_cook.interpolation(points), x) * np.dot(
        toom_cook.evaluation(points, terms, is_scaled=True), w
    )
    np.testing.assert_allclose(products @ toom_cook.evaluation(points, outputs), np.correlate(x, w), atol=1e-12)


class Forced(winograd.Winograd):
    """It takes the tiles and the blocks that the number `lanes` picks, whatever they cost."""

    def block(self, c, cuts):
        whole = Block(c.batch.size, cuts[0].pixel_tiles, c.features.size, panel=2)
        parts = [{"images": 1, "in_stage": True}, {"images": 1, "tiles": 2}, {"features": 1}, {}]
        return whole._replace(**parts[self.lanes % len(parts)])

    def choose(self, c):
        options = winograd.choices(c)[1:]
        return options[self.lanes % len(options)] if options else None


@pytest.mark.parametrize(
    "images, filters, options",
    [
        ((2, 3, 9, 14), (4, 3, 3, 3), {"padding": 1}),
        ((1, 4, 11, 8), (6, 2, 5, 4), {"padding": (2, 0), "groups": 2}),
        ((2, 2, 12, 16), (3, 2, 4, 4), {"stride": 2, "padding": 1}),
        ((2, 2, 17, 21), (3, 2, 5, 6), {"stride": (2, 3), "padding": 2}),
        ((2, 2, 13, 15), (3, 2, 3, 3), {"dilation": (2, 3), "padding": 2}),
        ((2, 3, 41), (2, 3, 11), {"padding": 5}),
        ((1, 2, 4, 5, 6), (2, 2, 3, 3, 3), {"padding": 1}),
    ],
    ids=str,
)
def test_any_tiling_gives_all_three_roles(images, filters, options):
    random = np.random.default_rng(0)
    arrays = [random.standard_normal(shape, np.float32) for shape in (images, filters)]
    convolve = getattr(nn, f"conv{len(images) - 2}d")
    before = graph_of(with_gradients(lambda x, w: convolve(x, w, **options)), *arrays)
    for position in range(0, 40, 7):
        after = apply_rewrites(before, [Forced(position, 0)])
        verify(after)
        for found, expected in zip(run(after, *arrays), run(before, *arrays), strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-5 * np.abs(expected).max())


def hard_inputs(shape, random):
    normal = functools.partial(random.standard_normal, shape)
    return {
        "normal": normal(),
        "a large mean": normal() + 1000,
        "a wide range": normal() * 10 ** random.uniform(-4, 4, shape),
        "channels of different scales": normal() * 10 ** random.uniform(-4, 4, (shape[1], *[1] * (len(shape) - 2))),
        "outliers": normal() + 1e4 * (random.random(shape) < 1e-3),
        "sparse spikes": normal() * (random.random(shape) < 1e-2),
        "isolated spikes": normal() * (random.random(shape) < 5e-4),
        "after a ReLU": np.maximum(normal(), 0),
        "a region of zeros": normal() * (np.arange(shape[-1]) < shape[-1] // 3),
    }


def three_roles(options):
    def roles(x, w, cotangent):
        convolve = getattr(nn, f"conv{x.ndim - 2}d")
        y, pull_back = ws.vjp(lambda x, w: convolve(x, w, **options), x, w)
        return y, *pull_back(cotangent)

    return roles


def compiled(function, *arrays):
    program = lowered(function, *arrays)
    return CpuBackend(guard=True).compile(program.graph, {})


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "images, filters, options",
    [
        ((2, 64, 16, 16), (64, 64, 3, 3), {"padding": 1}),
        slow((8, 64, 9, 9), (128, 64, 3, 3), {"padding": 1}),
        slow((4, 48, 16, 16), (64, 48, 5, 5), {"padding": 2}),
        slow((8, 64, 16, 16), (128, 64, 4, 4), {"padding": 1, "stride": 2}),
        slow((4, 128, 128), (128, 128, 3), {"padding": 2, "dilation": 2}),
    ],
    ids=str,
)
def test_the_error_is_within_ten_times_that_of_direct_sums(images, filters, options, monkeypatch):
    random, roles = np.random.default_rng(0), three_roles(options)
    w = random.standard_normal(filters, np.float32)
    shape = getattr(nn, f"conv{len(images) - 2}d")(np.zeros(images, np.float32), w, **options).shape
    xs, cotangents = hard_inputs(images, random), hard_inputs(shape, random)
    cases = {name: (np.float32(x), w, np.float32(cotangents[name])) for name, x in xs.items()}
    fast = compiled(roles, *cases["normal"])
    monkeypatch.setattr(winograd.Winograd, "choose", lambda *_: None)
    direct = compiled(roles, *cases["normal"])
    # Only dense inputs show which algorithm ran, since the smallest tiles are exact on isolated spikes.
    for ours, theirs in zip(fast.run(cases["normal"]), direct.run(cases["normal"]), strict=True):
        assert not np.array_equal(ours, theirs), "Winograd's algorithm was not chosen"
    for name, arrays in cases.items():
        exact = roles(*(ws.asarray(x, dtype=ws.float64) for x in arrays))
        for ours, theirs, y in zip(fast.run(arrays), direct.run(arrays), map(np.asarray, exact), strict=True):
            one_rounding = np.abs(y).max() * 2**-24
            assert np.abs(ours - y).max() <= 10 * max(np.abs(theirs - y).max(), one_rounding), name


@pytest.mark.parametrize("taps", [3, slow(2), slow(4), slow(5)])
def test_a_lone_spike_keeps_the_bound_at_every_place_of_the_roughest_tile(taps, monkeypatch):
    def roughness(cuts):
        return math.prod(toom_cook.amplification(*cut.tile) for cut in cuts if cut.tile != DIRECT)

    monkeypatch.setattr(winograd.Winograd, "choose", lambda _, c: max(winograd.choices(c), key=roughness))
    random, places = np.random.default_rng(0), list(itertools.product(range(4, 10), repeat=2))
    x, w = np.zeros((len(places), 16, 14, 14), np.float32), random.standard_normal((128, 16, taps, taps), np.float32)
    for image, place in zip(x, places, strict=True):
        image[(0, *place)] = random.uniform(1, 2)
    (found,) = compiled(lambda x, w: nn.conv2d(x, w), x, w).run((x, w))
    exact = np.asarray(nn.conv2d(*(ws.asarray(a, dtype=ws.float64) for a in (x, w))))
    ours, direct = (np.linalg.norm((y - exact).reshape(len(x), -1), axis=1) for y in (found, np.float32(exact)))
    assert 2 < (ours / direct).max() < 10


def test_no_nan_or_infinity_is_lost_or_reaches_another_image():
    random, roles = np.random.default_rng(0), three_roles({"padding": 1})
    shapes = (2, 64, 16, 16), (64, 64, 3, 3), (2, 64, 16, 16)
    clean = [random.standard_normal(shape, np.float32) for shape in shapes]
    executable = compiled(roles, *clean)
    for operand, special in itertools.product(range(3), [np.nan, np.inf, -np.inf]):
        arrays = [x.copy() for x in clean]
        arrays[operand][(1, *(random.integers(n) for n in shapes[operand][1:]))] = special
        with np.errstate(invalid="ignore"):
            expected = list(map(np.asarray, roles(*map(ws.asarray, arrays))))
        for found, y in zip(executable.run(tuple(arrays)), expected, strict=True):
            assert np.isnan(found[np.isnan(y)]).all() and not np.isfinite(found[np.isinf(y)]).any()
            assert np.isfinite(found[np.isfinite(y).all(axis=(1, 2, 3))]).all()


@pytest.mark.parametrize("groups", [1, 2])
def test_a_blank_background_gives_exact_zeros_and_so_no_slope_to_a_relu(groups):
    random = np.random.default_rng(0)
    x = (random.standard_normal((8, 32 * groups, 16, 16)) * (random.random((8, 1, 16, 16)) < 0.05)).astype(np.float32)
    x[::2, 32:] = 0
    w, bias = random.standard_normal((32 * groups, 32, 3, 3)).astype(np.float32), np.zeros(32 * groups, np.float32)

    def function(x, w, bias):
        convolved = lambda bias: nn.conv2d(x, w, bias, padding=1, groups=groups)  # noqa: E731
        return convolved(bias), ws.grad(lambda bias: nn.relu(convolved(bias)).sum())(bias)

    compiled = ws.jit(function, device="cpu")
    for found, expected in zip(compiled(x, w, bias), function(x, w, bias), strict=True):
        np.testing.assert_array_equal(np.asarray(found) == 0, np.asarray(expected) == 0)
        np.testing.assert_allclose(found, expected, atol=1e-3)


def blank_with_specks(random, shape):
    specks = random.random((shape[0], 1, *shape[2:])) < 0.05
    return (random.standard_normal(shape) * specks).astype(np.float32)


def assert_same_zeros(function, *arrays):
    assert "tiletransform" in names(simplify(lowered(function, *arrays).graph, cpu_target(AVX2)))
    for found, expected in zip(ws.jit(function, device="cpu")(*arrays), function(*arrays), strict=True):
        np.testing.assert_array_equal(np.asarray(found) == 0, np.asarray(expected) == 0)
        np.testing.assert_allclose(found, expected, atol=1e-3)


@pytest.mark.parametrize(
    "images, filters, options",
    [
        ((8, 32, 16, 16), (32, 32, 3, 3), {"padding": 1}),
        ((8, 64, 8, 8), (64, 32, 4, 4), {"padding": 1, "stride": 2}),
        slow((8, 64, 16, 16), (64, 32, 3, 3), {"groups": 2}),
        slow((8, 64, 16, 16), (64, 64, 5, 5), {"padding": 2, "stride": 2, "output_padding": 1}),
        slow((4, 128, 128), (128, 128, 3), {"padding": 2, "dilation": 2}),
    ],
    ids=str,
)
def test_a_transposed_convolution_gives_exact_zeros_on_a_blank_background(images, filters, options):
    random, convolve = np.random.default_rng(0), getattr(nn, f"conv_transpose{len(images) - 2}d")
    x, w = blank_with_specks(random, images), random.standard_normal(filters, np.float32)
    x[::2, images[1] // 2 :] = 0

    def function(x, w, bias):
        return convolve(x, w, bias, **options), ws.grad(lambda b: nn.relu(convolve(x, w, b, **options)).sum())(bias)

    assert_same_zeros(function, x, w, np.zeros(filters[1] * options.get("groups", 1), np.float32))


def pulled_back(gradient, w):
    return ws.vjp(lambda x: nn.conv2d(x, w, padding=1), ws.zeros_like(gradient))[1](gradient)[0]


def test_the_sign_of_an_images_gradient_is_zero_where_the_loss_does_not_see_the_image():
    random = np.random.default_rng(0)
    gradient, w = blank_with_specks(random, (8, 32, 16, 16)), random.standard_normal((32, 32, 3, 3), np.float32)
    assert_same_zeros(lambda gradient, w: [ws.sign(pulled_back(gradient, w))], gradient, w)
