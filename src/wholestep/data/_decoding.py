"""From a picture file to pixels of one size, with Pillow. Training and prediction both go through `PictureFormat`."""

import contextlib
import dataclasses
import functools
import hashlib
import math
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from wholestep._base.errors import ArgumentError, Error, FormatError, StateError
from wholestep._base.files import reading
from wholestep.data._order import whole_number

MAX_PIXELS = 89_478_485  # Above this, Pillow takes a file for a decompression bomb.
MAX_SIDE = 2048
INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "lanczos")

# Pillow knows more formats, but some are documents or videos, and one starts another program.
_SUFFIXES = {
    "JPEG": ".jpg .jpeg .jpe .jfif .mpo",
    "PNG": ".png .apng",
    "GIF": ".gif",
    "BMP": ".bmp",
    "TIFF": ".tif .tiff",
    "WEBP": ".webp",
    "AVIF": ".avif",
    "JPEG2000": ".jp2 .j2k",
    "PPM": ".ppm .pgm .pbm .pnm .pfm",
}
# Pillow cannot decode these. They count as pictures, so that a phone's photos are never left out unnoticed.
_UNREADABLE_SUFFIXES = (".heic", ".heif", ".jxl")
_PICTURE_SUFFIXES = (*" ".join(_SUFFIXES.values()).split(), *_UNREADABLE_SUFFIXES)
_FULL_RANGES = (1, 255, 65535)
_OVERSHOOT = 1.5  # Resampling leaves floating pixels somewhat above their full range.
_ORIENTATION_TAG = 0x0112
_TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
_QUARTER_TURNS = (5, 6, 7, 8)
_MIN_CROP = 0.25
_DRAFT_MARGIN = 2  # A JPEG is decoded at a reduced scale that leaves at least this many times the pixels on each side.


@dataclasses.dataclass(frozen=True)
class PictureFormat:
    """How a picture file becomes a uint8 array of shape (channels, height, width).

    The picture is turned upright, laid on white, and resized with its proportions kept until it covers `size / crop`.
    Its middle `size` is then cut out. `size` is (height, width), and `channels` is 1 for grey or 3 for RGB.
    `value_range` gives the values that are black and white in a file of more than 8 bits; by default that is the range
    of the file's type. Raises ArgumentError for a value that is out of range.

    >>> from PIL import Image
    >>> Image.new("RGB", (40, 30), "red").save("red.png")
    >>> ws.data.PictureFormat((8, 8)).read("red.png")[:, 0, 0].tolist()
    [255, 0, 0]
    """

    size: tuple[int, int]
    channels: int = 3
    crop: float = 1.0
    interpolation: str = "bicubic"
    value_range: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        size = tuple(whole_number(side, "Each side of a picture's size", least=1) for side in _pair(self.size, "size"))
        if max(size) > MAX_SIDE:
            raise ArgumentError(f"A picture's size is at most {MAX_SIDE:,} on each side, got {size}.")
        object.__setattr__(self, "size", size)
        if whole_number(self.channels, "A picture's channels", least=1) not in (1, 3):
            raise ArgumentError(f"A picture's channels are 1 for grey or 3 for RGB, got {self.channels!r}.")
        if not (isinstance(self.crop, int | float) and _MIN_CROP <= self.crop <= 1):
            raise ArgumentError(f"crop is the share of a side that is kept, from {_MIN_CROP} to 1, got {self.crop!r}.")
        if self.interpolation not in INTERPOLATIONS:
            raise ArgumentError(f"interpolation is one of {', '.join(INTERPOLATIONS)}, got {self.interpolation!r}.")
        if self.value_range is not None:
            low, high = bounds = _pair(self.value_range, "value_range")
            if not (all(isinstance(bound, int | float) for bound in bounds) and -1e300 < low < high < 1e300):
                raise ArgumentError(f"value_range is two finite numbers, the lower first, got {bounds!r}.")
            object.__setattr__(self, "value_range", bounds)

    @property
    def shape(self) -> tuple[int, int, int]:
        """The shape of one picture's array: (channels, height, width)."""
        return (self.channels, *self.size)

    def read(self, path: str | os.PathLike[str]) -> NDArray[np.uint8]:
        """The pixels of one file. Raises MissingFileError, StorageError or FormatError, naming the file."""
        with _opened(path) as image:
            image.draft(None, (round(_DRAFT_MARGIN * max(self.size) / self.crop),) * 2)
            return self._fitted(_as_seen(image, path, self.value_range))

    def _resized(self, pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """What `read` gives for a file that holds `pixels`, of shape (1 or 3, height, width)."""
        return self._fitted(_pillow().Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0)))

    def _fitted(self, image: Any) -> NDArray[np.uint8]:
        # The sizes are rounded as in timm's evaluation. Only the part that is kept is resampled.
        kept = self.size[::-1]
        covered = [math.floor(side / self.crop) for side in kept]
        tight = max((0, 1), key=lambda axis: covered[axis] / image.size[axis])
        scaled = [side * covered[tight] // image.size[tight] for side in image.size]
        starts = [round((whole - part) / 2) for whole, part in zip(scaled, kept, strict=True)]
        box = [(starts[axis] + end * kept[axis]) * image.size[axis] / scaled[axis] for end in (0, 1) for axis in (0, 1)]
        resized = image.resize(kept, _pillow().Image.Resampling[self.interpolation.upper()], box)
        pixels = np.asarray(resized.convert("L" if self.channels == 1 else "RGB"))
        return np.ascontiguousarray(np.atleast_3d(pixels).transpose(2, 0, 1))


class Facts(NamedTuple):
    """What checking a file has shown."""

    digest: bytes  # of its bytes
    size: tuple[int, int]  # upright, as (height, width)
    is_grey: bool
    extremes: tuple[float, float] | None  # the lowest and highest value, if the file has more than 8 bits


def is_picture(path: str) -> bool:
    """Whether a file is meant as a picture: by its suffix, or else by its first bytes."""
    if path.lower().endswith(_PICTURE_SUFFIXES):
        return True
    try:
        # The raw files of most cameras begin as TIFF files do, and Pillow would read only their thumbnails.
        with _opened(path) as image:
            return bool(image.format != "TIFF")
    except (FormatError, OSError):
        return False


def check(path: str) -> Facts:
    """Read a file to its end, a JPEG at an eighth of its size. Raises what `PictureFormat.read` would."""
    with _opened(path) as image:
        width, height = image.size
        image.draft(None, (1, 1))
        image.load()
        is_turned = _orientation(image) in _QUARTER_TURNS
        extremes = _extremes(np.asarray(image), path) if _is_deep(image) else None
        is_grey = extremes is not None or _as_seen(image, path, None).mode == "L"
        with open(path, "rb") as file:
            digest = hashlib.file_digest(file, "sha256").digest()[:8]
        return Facts(digest, (width, height) if is_turned else (height, width), is_grey, extremes)


def shared_range(low: float, high: float) -> tuple[float, float]:
    """Black and white for a set of deep pictures, such as 12-bit scans, whose values run from `low` to `high`."""
    for full in _FULL_RANGES:
        if low >= 0 and full / 2 < high <= full:
            return 0, full
    return (low, high) if low < high else (min(low, 0), max(high, 1))


@functools.cache
def _pillow() -> Any:
    try:
        import PIL.Image
    except ImportError:
        raise StateError('Reading pictures needs Pillow. Install it with: pip install "wholestep[pictures]"') from None
    PIL.Image.init()
    return PIL


@contextlib.contextmanager
def _opened(path: str | os.PathLike[str]) -> Iterator[Any]:
    """The picture, not yet decoded. Within the block, whatever a decoder raises becomes an error about the file."""
    images = _pillow().Image
    too_large = FormatError(f"{path} has more than {MAX_PIXELS:,} pixels. Shrink it, or remove it.")
    with reading(Path(path)), open(path, "rb") as file:
        try:
            with images.open(file, formats=[name for name in _SUFFIXES if name in images.OPEN]) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise too_large
                yield image
        except Error:
            raise
        except (images.DecompressionBombError, images.DecompressionBombWarning):
            raise too_large from None
        except images.UnidentifiedImageError:
            if os.fspath(path).lower().endswith(_UNREADABLE_SUFFIXES):
                raise FormatError(f"{path} is in a format that Pillow does not read. Convert it to JPEG.") from None
            raise FormatError(f"{path} is not a picture, or is damaged. Replace it, or remove it.") from None
        except Exception as error:  # Pillow's decoders raise many types, SyntaxError among them.
            raise FormatError(f"{path} is damaged ({error}). Replace it, or remove it.") from error


def _as_seen(image: Any, path: str | os.PathLike[str], value_range: tuple[float, float] | None) -> Any:
    """The first frame as a viewer shows it on a white page, in the mode L or RGB."""
    pillow = _pillow()
    image.load()
    if _is_deep(image):
        values = np.asarray(image)
        extremes = _extremes(values, path)
        low, high = value_range or _own_range(image, extremes, path)
        levels = np.rint(np.clip((values - np.float64(low)) * (255 / (high - low)), 0, 255))
        if "transparency" in image.info:
            levels[values == image.info["transparency"]] = 255
        flat = pillow.Image.fromarray(levels.astype(np.uint8))
    else:
        flat, mode = image, "L" if image.mode in ("1", "L", "LA") else "RGB"
        if image.has_transparency_data:
            flat = pillow.Image.alpha_composite(pillow.Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        flat = flat if flat.mode == mode else flat.convert(mode)
    turn = _TURNS.get(_orientation(image))
    return flat if turn is None else flat.transpose(pillow.Image.Transpose[turn])


def _orientation(image: Any) -> Any:
    """The tag alone is read. `ImageOps.exif_transpose` also writes every tag again, and fails on odd ones."""
    try:
        return image.getexif().get(_ORIENTATION_TAG)
    except (SyntaxError, ValueError, struct.error):  # A viewer shows a picture with broken tags as it is stored.
        return None


def _is_deep(image: Any) -> bool:
    return bool(image.mode.startswith(("I", "F")))


def _extremes(values: NDArray[Any], path: str | os.PathLike[str]) -> tuple[float, float]:
    low, high = float(values.min()), float(values.max())
    if not math.isfinite(high - low):
        raise FormatError(f"{path} has a pixel that is NaN or infinite. Replace those pixels, or remove the file.")
    return low, high


def _own_range(image: Any, extremes: tuple[float, float], path: str | os.PathLike[str]) -> tuple[float, float]:
    """Black and white for one deep picture. Floating and 32-bit types have no range, so the values must show it."""
    low, high = extremes
    is_16_bit = image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM")
    for full in _FULL_RANGES[-1:] if is_16_bit else _FULL_RANGES:
        if high <= _OVERSHOOT * full:
            if low >= (1 - _OVERSHOOT) * full:
                return 0, full
            break
    raise FormatError(
        f"{path} has values from {low:g} to {high:g}, so it is not clear which are black and white. "
        "Save it with 8 or 16 bits."
    )


def _pair(value: Any, name: str) -> tuple[Any, Any]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise ArgumentError(f"A picture's {name} is a pair of numbers, got {value!r}.")
    return value[0], value[1]
