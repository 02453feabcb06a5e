"""Winograd's algorithm: every tiling is right, and those that are chosen are accurate."""

import numpy as np
import pytest

from tests.compiler.graphs import graph_of, run
from tests.cpu.programs import with_gradients
from wholestep import nn
from wholestep._compiler import toom_cook
from wholestep._compiler.rewrites import winograd
from wholestep._compiler.rewrites.transforms import Block
from wholestep._compiler.rewriting import apply_rewrites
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
