"""The pictures of a classifier's report, as RGB arrays.

They are labelled with numbers, and their captions give the names. So they need no imaging library, and no font for the
script of the names.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Each digit is 5 rows of 3 dots, and each octal digit here is one row.
_DIGITS = (0o75557, 0o26227, 0o71747, 0o71717, 0o55711, 0o74717, 0o74757, 0o71111, 0o75757, 0o75717)
_DOT_PIXELS = 2
_DIGIT_PIXELS = 4 * _DOT_PIXELS  # across, with the space after it
_MARGIN_PIXELS = 8
_LABEL_PIXELS = 18
_MIN_TILE_PIXELS = 112
_WHITE, _BLACK = np.array([255, 255, 255]), np.array([0, 0, 0])
_RIGHT, _WRONG = np.array([20, 90, 160]), np.array([200, 40, 30])


def matrix(counts: NDArray[Any], labels: Sequence[int]) -> NDArray[np.uint8]:
    """A table of counts, each shaded by its share of its row: blue on the diagonal, and red elsewhere."""
    side = max(2, len(str(max(counts.max(), *labels)))) * _DIGIT_PIXELS + _MARGIN_PIXELS
    cells = np.full((len(labels) + 1, side, len(labels) + 1, side, 3), 255, np.uint8)
    for place, label in enumerate(labels, 1):
        _write(cells[0, :, place], label, _BLACK)
        _write(cells[place, :, 0], label, _BLACK)
    cells[0, -1], cells[:, :, 0, -1] = _BLACK, _BLACK
    for row, column in np.argwhere(counts):
        shade = math.sqrt(counts[row, column] / counts[row].sum())  # so that rare mistakes show too
        cell = cells[row + 1, :, column + 1]
        cell[:] = _WHITE + shade * ((_RIGHT if row == column else _WRONG) - _WHITE)
        _write(cell, counts[row, column], _WHITE if shade > 0.6 else _BLACK)
    return cells.reshape(len(cells) * side, -1, 3)


def contact_sheet(images: NDArray[Any]) -> NDArray[np.uint8]:
    """Images (N, C, H, W) in a grid, numbered from 1. Floating ones are stretched to span black to white."""
    if not len(images):
        return np.full((_MIN_TILE_PIXELS, _MIN_TILE_PIXELS, 3), 255, np.uint8)
    if images.dtype != np.uint8:
        images = 255 * (images - images.min()) / (np.ptp(images) or 1)
    tiles = (images if images.shape[1] == 3 else images.mean(axis=1, keepdims=True)).transpose(0, 2, 3, 1)
    zoom = math.ceil(_MIN_TILE_PIXELS / max(tiles.shape[1:3]))
    tiles = tiles.repeat(zoom, axis=1).repeat(zoom, axis=2)
    count, height, width, _ = tiles.shape
    columns = math.ceil(math.sqrt(count))
    shape = (-(-count // columns), _LABEL_PIXELS + height, columns, max(width, _MIN_TILE_PIXELS) + _MARGIN_PIXELS, 3)
    cells = np.full(shape, 255, np.uint8)
    for place, tile in enumerate(tiles):
        cell = cells[place // columns, :, place % columns]
        _write(cell[:_LABEL_PIXELS, : 3 * _DIGIT_PIXELS], place + 1, _BLACK)
        cell[_LABEL_PIXELS:, :width] = tile
    return cells.reshape(shape[0] * shape[1], -1, 3)


def _write(area: NDArray[np.uint8], number: int, colour: NDArray[Any]) -> None:
    """Draw a number in the middle of `area`."""
    glyphs = [(_DIGITS[int(digit)] >> np.arange(14, -1, -1) & 1).reshape(5, 3) for digit in str(number)]
    dots = np.hstack([np.pad(glyph, ((0, 0), (0, 1))) for glyph in glyphs])[:, :-1]
    ink = dots.repeat(_DOT_PIXELS, axis=0).repeat(_DOT_PIXELS, axis=1).astype(bool)
    top, left = ((room - used) // 2 for room, used in zip(area.shape, ink.shape, strict=False))
    area[top : top + ink.shape[0], left : left + ink.shape[1]][ink] = colour
