"""Leaving out the products of a convolution whose taps fall in the padding.

They are many where a filter is large beside its image: in the last layers of a network, or under a wide dilation.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from wholestep._compiler.index import Axis, Index, flatten, new_axis, volume
from wholestep._compiler.primitives import Assemble, Region, new_axes, window
from wholestep._compiler.rewrites import products
from wholestep._compiler.rewrites.correlation import (
    Correlation,
    Operand,
    Slide,
    channels_first,
    channels_last,
    convolve,
    correlations,
)
from wholestep._graph import build
from wholestep._graph.contraction import Conv
from wholestep._graph.core import Primitive, Value, Values

# A change must leave at most this share of the products, since it also makes the loops shorter.
_MAX_SHARE_LEFT = 0.8
_MIN_PRODUCTS_SAVED = 2**12
# Each piece of the result is another kernel to compile.
_MIN_PRODUCTS_SAVED_PER_PIECE = 2**21
_MAX_PIECES_PER_AXIS = 3
# Where each pixel has weights of its own, only the batch can reuse them.
_MIN_BATCH_FOR_WHOLE_IMAGES = 8
# Storing the product of two pixels, and adding it to its tap, takes as long as this many products.
_PRODUCTS_PER_STORED_PAIR = 12


def skip_zeros(primitive: Primitive, inputs: Values) -> Values | None:
    """Write a convolution as contractions that read little or no padding."""
    if not isinstance(primitive, Conv):
        return None
    if all(share_left(part.correlation) == 1 for part in correlations(primitive, *inputs)):
        return None
    return [convolve(primitive, inputs[0], inputs[1], without_zeros)]


def share_left(c: Correlation) -> float:
    """The share of the products that `without_zeros` computes."""
    return min(_share_of_pieces(c, _pieces(c)), _share_of_whole_images(c))


def without_zeros(c: Correlation) -> Value:
    pieces = _pieces(c)
    if _share_of_whole_images(c) < _share_of_pieces(c, pieces):
        return _from_pairs_of_pixels(c) if c.gives_filters else products.direct(_over_whole_images(c))
    results, regions = [], []
    for choice in itertools.product(*pieces):
        results.append(products.direct(_restricted(c, choice)))
        starts = (piece.kept.start * slide.member.size for piece, slide in zip(choice, c.slides, strict=True))
        regions.append(Region.dense(results[-1].shape, (0, 0, *starts)))
    if results[0].shape == c.shape:
        return results[0]
    return Assemble(c.shape, tuple(regions), len(regions), channels_last(len(c.shape)))(*results)


class _Piece(NamedTuple):
    """Along one spatial axis, the results `kept` meet the image only in the terms `summed`."""

    kept: range
    summed: range


def _kept_and_summed(c: Correlation, slide: Slide) -> tuple[Axis, Axis]:
    return (slide.tap, slide.pixel) if c.gives_filters else (slide.pixel, slide.tap)


def _pieces(c: Correlation) -> list[list[_Piece]]:
    """How to cut each spatial axis. A result that is in no piece is zero."""
    by_axis: list[list[_Piece]] = []
    for slide, index, size in zip(c.slides, c.image.point[2:], c.image.array.shape[2:], strict=True):
        kept, summed = _kept_and_summed(c, slide)
        options = [[_Piece(range(kept.size), range(summed.size))]]
        if index.low < 0 or index.high >= size:
            exact = _exact_pieces(kept, summed, index, size)
            if exact:
                terms = range(min(p.summed.start for p in exact), max(p.summed.stop for p in exact))
                options.append([_Piece(range(exact[0].kept.start, exact[-1].kept.stop), terms)])
            options += [exact] if 1 < len(exact) <= _MAX_PIECES_PER_AXIS else []
        best, so_far = options[0], c.products * _share_of_pieces(c, by_axis)
        for option in options[1:]:
            saved = so_far * (_products(best) - _products(option)) / _products(options[0])
            more_kernels = (len(option) - 1) * math.prod(map(len, by_axis))
            is_worthwhile = saved >= max(_MIN_PRODUCTS_SAVED, more_kernels * _MIN_PRODUCTS_SAVED_PER_PIECE)
            best = option if is_worthwhile and _products(option) <= _MAX_SHARE_LEFT * _products(best) else best
        by_axis.append(best)
    return by_axis


def _exact_pieces(kept: Axis, summed: Axis, index: Index, size: int) -> list[_Piece]:
    """The runs of results whose terms read an axis of `size` at `index` for equal ranges of `summed`."""
    a, b = index.coefficient(kept), index.coefficient(summed)
    rest = index - kept * a - summed * b
    pieces: list[_Piece] = []
    at = 0
    while at < kept.size:
        terms = range(max(0, -((at * a + rest.high) // b)), min(summed.size, (size - 1 - at * a - rest.low) // b + 1))
        # Results that read no padding are skipped all at once, since a signal may be very long.
        stop = at + 1 if len(terms) < summed.size else (size - 1 - (summed.size - 1) * b - rest.low) // a + 1
        stop = min(stop, kept.size)
        if pieces and pieces[-1].summed == terms and pieces[-1].kept.stop == at:
            pieces[-1] = _Piece(range(pieces[-1].kept.start, stop), terms)
        elif terms:
            pieces.append(_Piece(range(at, stop), terms))
        at = stop
    return pieces


def _products(pieces: Sequence[_Piece]) -> int:
    return sum(len(piece.kept) * len(piece.summed) for piece in pieces)


def _share_of_pieces(c: Correlation, by_axis: Sequence[Sequence[_Piece]]) -> float:
    return math.prod(_products(pieces) / volume(slide[:2]) for pieces, slide in zip(by_axis, c.slides, strict=False))


def _restricted(c: Correlation, pieces: Sequence[_Piece]) -> Correlation:
    slides: list[Slide] = []
    shifts: dict[Axis, Index] = {}
    for slide, piece in zip(c.slides, pieces, strict=True):
        pixels, taps = piece[::-1] if c.gives_filters else piece
        slides.append(Slide(new_axis(len(pixels)), new_axis(len(taps)), slide.member))
        shifts |= {slide.pixel: slides[-1].pixel + pixels.start, slide.tap: slides[-1].tap + taps.start}
    return dataclasses.replace(c, image=c.image.at(shifts), factor=c.factor.at(shifts), slides=tuple(slides))


def _share_of_whole_images(c: Correlation) -> float:
    """The share of the work that is left if the image's own pixels take the place of the taps, or 1."""
    if c.gives_filters:
        share = math.prod(c.image.array.shape[2:]) / volume(slide.tap for slide in c.slides)
        share += _PRODUCTS_PER_STORED_PAIR / c.batch.size
    else:
        share = _over_whole_images(c).products / c.products
    is_worthwhile = share <= _MAX_SHARE_LEFT and (1 - share) * c.products >= _MIN_PRODUCTS_SAVED
    return share if is_worthwhile and c.batch.size >= _MIN_BATCH_FOR_WHOLE_IMAGES else 1


def _over_whole_images(c: Correlation) -> Correlation:
    """Along each axis where every result sees the whole image, sum over the image instead of over the taps."""
    slides, taps = list(c.slides), {}
    for axis, (slide, index, size) in enumerate(zip(c.slides, c.image.point[2:], c.image.array.shape[2:], strict=True)):
        if size < slide.tap.size and index.coefficient(slide.tap) == 1:
            source = new_axis(size)
            tap = source - index + slide.tap
            if tap.low >= 0 and tap.high < slide.tap.size:
                slides[axis], taps[slide.tap] = slide._replace(tap=source), tap
    return dataclasses.replace(c, image=c.image.at(taps), factor=c.factor.at(taps), slides=tuple(slides))


def _from_pairs_of_pixels(c: Correlation) -> Value:
    """The filters' gradient. Every pixel of one image meets every pixel of the other, and each tap adds its pairs."""
    pixels, sources = [slide.pixel for slide in c.slides], new_axes(c.image.array.shape[2:])
    weights = [c.groups, c.features, c.channels]
    image = Operand(c.image.array, [*c.image.point[:2], *sources])
    pairs = products.contract(image, c.factor, [*pixels, *sources, *weights], [c.batch])
    pairs = channels_first(pairs, (volume(pixels), volume(weights), *c.image.array.shape[2:]))
    pixel, weight = (flatten(axes, [axis.size for axis in axes]) for axes in (pixels, weights))
    pairs, point = Operand(pairs, [pixel, weight, *c.image.point[2:]]).bordered()
    terms = window(pairs, [*pixels, *weights, *(slide.tap for slide in c.slides)], point)
    return build.reshape(build.reduce("add", terms, range(len(pixels))), c.shape)
