"""Finds the layout and the scale of stored images."""

import math
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from wholestep._base.errors import FormatError, ShapeError

Channels: TypeAlias = Literal["first", "last"]

_MAX_USUAL_CHANNELS = 4
_MIN_COLOUR_SIDE = 8  # Shorter rows of 3 x side x side values are more likely to be a table's features.
_SAMPLED_VALUES = 1 << 20
_SMOOTHER = 0.8  # the share of the other layout's roughness below which a layout is clearly the right one
_FULL_RANGES = (1, 255, 65535)
_PEAK_QUANTILE = 0.999  # so that a few hot pixels do not set the scale
_MAX_STANDARD_RMS = 2  # Standardised values have a root mean square of about 1.
_MAX_SCALE_RATIO = 8  # between the training and the test images


def as_nchw(values: NDArray[Any], source: str, channels: Channels | None) -> NDArray[Any]:
    """A view of the images with the axes (N, C, H, W)."""
    match values.shape:
        case (count, width):
            if (side := math.isqrt(width)) ** 2 == width:
                return values.reshape(count, 1, side, side)
            if 3 * (side := math.isqrt(width // 3)) ** 2 != width or (side < _MIN_COLOUR_SIDE and channels is None):
                return values.reshape(count, 1, 1, width)
            if channels == "last":
                return values.reshape(count, side, side, 3).transpose(0, 3, 1, 2)
            return values.reshape(count, 3, side, side)
        case (_, _, _):
            return values[:, None]
        case (_, _, _, _):
            return values.transpose(0, 3, 1, 2) if channels == "last" else values
    raise ShapeError(
        f"{source} has shape {values.shape}, but images are (N, H, W), (N, C, H, W), (N, H, W, C) or "
        "(N, features). Check that images and labels are not swapped."
    )


def find_channels(values: NDArray[Any], source: str) -> Channels | None:
    """Where the channels are, or None if there is only one. Raises ShapeError if the shape could mean either."""
    if values.ndim == 2 and as_nchw(values, source, None).shape[1] == 3:
        # Neighbouring pixels are alike only in the right layout. Noise has no layout, and is read as CIFAR-10 is.
        first, last = (_roughness(as_nchw(_some_images(values), source, place)) for place in ("first", "last"))
        return "last" if last < _SMOOTHER * first else "first"
    if values.ndim != 4:
        return None
    _, first, middle, last = values.shape
    if last <= _MAX_USUAL_CHANNELS and last < first:
        return "last"
    if first == 1 or middle == last != first or (first <= _MAX_USUAL_CHANNELS and first not in (middle, last)):
        return "first"
    raise ShapeError(
        f"{source} has shape {values.shape}, which may be {first} channels of {middle} x {last}, or {last} channels "
        f'of {first} x {middle}. Say which with --channels first or --channels last, or in Python with channels="last".'
    )


def find_scale(images: list[NDArray[Any]], sources: list[str]) -> tuple[float, float]:
    """The offset to subtract and the divisor that bring the training images to about 0 to 1, or -1 to 1."""
    train, test = images
    low, high = float(train.min()), float(train.max())
    top, sample = max(-low, high), _some_images(train)
    peak, test_peak = _peak(sample), _peak(_some_images(test))
    if peak and test_peak and max(peak / test_peak, test_peak / peak) > _MAX_SCALE_RATIO:
        raise FormatError(
            f"{sources[0]} holds {train.dtype} values up to about {peak:.3g}, and {sources[1]} holds {test.dtype} up "
            f"to about {test_peak:.3g}. Scale both alike, or if they are, give the divisor as --scale or scale=."
        )
    peak = peak or top
    if top == 0 or (low < 0 and peak > 0.5 and np.sqrt(np.mean(np.square(sample))) <= _MAX_STANDARD_RMS):
        return 0, 1
    for full in _FULL_RANGES:
        if full / 2 < top <= full and peak > full / _MAX_SCALE_RATIO:
            return 0, full
    if high > low and (
        low > high / 2 or high < low / 2
    ):  # The values lie far from zero, as temperatures in kelvins do.
        return low, high - low
    return 0, peak


def _some_images(values: NDArray[Any]) -> NDArray[np.float64]:
    count = max(1, _SAMPLED_VALUES // values[0].size)
    return values[:: -(-len(values) // count)].astype(np.float64)


def _peak(sample: NDArray[np.float64]) -> float:
    sizes = np.abs(sample[sample != 0])
    return float(np.quantile(sizes, _PEAK_QUANTILE, method="higher")) if sizes.size else 0.0


def _roughness(images: NDArray[np.float64]) -> float:
    return float(sum(np.abs(np.diff(images, axis=axis)).mean() for axis in (2, 3)))
