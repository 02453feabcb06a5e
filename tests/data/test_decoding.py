import struct
import sys
import zlib

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import wholestep as ws
from tests.data.pictures import Image, write
from wholestep.data import PictureFormat, _decoding

RGB = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
GREY = RGB[..., 0]


@pytest.fixture
def seen(tmp_path):
    """Saves a Pillow image, and reads it at 4 x 6 as (H, W, 3)."""

    def save_and_read(image, name, **options):
        image.save(tmp_path / name, **options)
        return PictureFormat((4, 6)).read(tmp_path / name).transpose(1, 2, 0)

    return save_and_read


@pytest.mark.parametrize(
    "name, mode", [("a.png", "RGB"), ("a.bmp", "RGB"), ("a.ppm", "RGB"), ("a.png", "RGBA"), ("a.tif", "CMYK")]
)
def test_colour_modes_and_formats_give_the_same_pixels(seen, name, mode):
    assert_array_equal(seen(Image.fromarray(RGB).convert(mode), name), RGB)


def test_a_palette_and_a_cmyk_jpeg_keep_their_colours(seen):
    assert_array_equal(seen(Image.fromarray(RGB).quantize(), "a.png"), RGB)
    assert_allclose(seen(Image.new("RGB", (6, 4), (200, 30, 90)).convert("CMYK"), "a.jpg")[0, 0], (200, 30, 90), atol=3)


@pytest.mark.parametrize(
    "name, values",
    [
        ("a.png", GREY),
        ("a.png", GREY.astype(np.uint16) * 257),
        ("a.pgm", GREY.astype(np.uint16) * 257),
        ("a.tif", (GREY.astype(np.uint16) * 257).astype(">u2")),
        ("a.tif", GREY.astype(np.int32) * 257),
        ("a.tif", GREY.astype(np.float32) / 255),
        ("a.tif", GREY.astype(np.float32)),
    ],
)
def test_every_depth_of_grey_gives_the_same_pixels(seen, name, values):
    assert_array_equal(seen(Image.fromarray(values), name), np.dstack([GREY] * 3))


def test_a_dark_16_bit_picture_stays_dark(seen):
    assert seen(Image.fromarray(np.full((4, 6), 257, np.uint16)), "a.png").max() == 1


@pytest.mark.parametrize("value, message", [(np.nan, "NaN or infinite"), (-900, "values from -900 to 1")])
def test_floating_pixels_without_a_clear_range_are_refused(seen, value, message):
    with pytest.raises(ws.FormatError, match=message):
        seen(Image.fromarray(np.array([[value, 1]], np.float32)), "a.tif")


def test_what_is_transparent_is_white_whatever_colour_it_hides(seen):
    ink = np.dstack([np.zeros_like(RGB), GREY])
    for mode in ("RGBA", "LA"):
        assert_array_equal(seen(Image.fromarray(ink).convert(mode), "a.png")[..., 0], 255 - GREY)
    assert seen(Image.new("P", (6, 4), 0), "a.gif", transparency=0).min() == 255


def test_an_animation_gives_its_first_frame(seen):
    first, second = (Image.new("RGB", (6, 4), colour) for colour in ("red", "blue"))
    assert seen(first, "a.gif", save_all=True, append_images=[second])[0, 0].tolist() == [255, 0, 0]


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_picture_is_turned_as_its_exif_says(seen, tmp_path, name, orientation):
    turned = [RGB, RGB[:, ::-1], RGB[::-1, ::-1], RGB[::-1], RGB.swapaxes(0, 1), np.rot90(RGB)]
    stored = [*turned, RGB.swapaxes(0, 1)[::-1, ::-1], np.rot90(RGB, -1)][orientation - 1]
    (exif := Image.Exif())[0x0112] = orientation
    assert_array_equal(seen(Image.fromarray(stored), name, exif=exif, lossless=True), RGB)
    assert _decoding.check(str(tmp_path / name)).size == (4, 6)


def test_a_large_rotated_jpeg_is_upright_and_close_to_its_full_decoding(tmp_path):
    upright = np.dstack([np.add.outer(np.arange(160), np.arange(96))] * 3).astype(np.uint8)
    (exif := Image.Exif())[0x0112] = 6
    Image.fromarray(np.rot90(upright)).save(tmp_path / "a.jpg", exif=exif)
    expected = Image.fromarray(upright).resize((6, 10), Image.Resampling.BICUBIC)
    assert_allclose(PictureFormat((10, 6)).read(tmp_path / "a.jpg").transpose(1, 2, 0), expected, atol=3)


def test_broken_exif_costs_only_the_rotation(seen):
    assert_array_equal(seen(Image.fromarray(RGB), "a.png", exif=b"Exif\0\0nonsense"), RGB)


@pytest.mark.parametrize("size, resized, corner", [((50, 81), (21, 34), (0, 7)), ((90, 40), (47, 21), (14, 0))])
def test_the_shorter_side_is_resized_and_the_middle_is_kept(tmp_path, size, resized, corner):
    path, (top, left) = write(tmp_path / "a.png", size=size), corner
    whole = np.asarray(Image.open(path).resize(resized[::-1], Image.Resampling.BICUBIC))
    got = PictureFormat((20, 20), crop=0.95).read(path).transpose(1, 2, 0)
    assert_allclose(got.astype(int), whole[top : top + 20, left : left + 20], atol=1)


def test_a_picture_of_one_row_fills_the_frame(tmp_path):
    Image.new("L", (100_000, 1), 7).save(tmp_path / "a.png")
    assert_array_equal(PictureFormat((224, 224), 1).read(tmp_path / "a.png"), np.full((1, 224, 224), 7))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [10_000, 100_000])
def test_an_absurd_size_is_refused_from_the_header(tmp_path, side):
    content = write(tmp_path / "a.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    (tmp_path / "a.png").write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    with pytest.raises(ws.FormatError, match=r"a\.png has more than 89,478,485 pixels"):
        PictureFormat((4, 4)).read(tmp_path / "a.png")


@pytest.mark.parametrize(
    "options",
    [{"size": 5}, {"size": (0, 1)}, {"size": (1, 9999)}, {"channels": 2}, {"crop": 0}, {"value_range": (1, 1)}],
)
def test_a_bad_format_is_refused(options):
    with pytest.raises(ws.ArgumentError, match=next(iter(options))):
        PictureFormat(**{"size": (4, 4), **options})


def test_without_pillow_the_error_names_the_extra(monkeypatch):
    _decoding._pillow.cache_clear()
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    with pytest.raises(ws.StateError, match=r"wholestep\[pictures\]"):
        PictureFormat((4, 4)).read("a.png")
