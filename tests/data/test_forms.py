"""The same digits, stored at other scales, in other layouts and under other names."""

import gzip
import io
import struct
import tracemalloc
import zipfile

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import wholestep as ws
from tests.data.idx import idx_bytes
from wholestep import data


@pytest.fixture(scope="module")
def digits():
    (x, y), _ = data.load("sample")
    return np.rint(x[:60, 0] * 255).astype(np.uint8), y[:60].copy()


@pytest.fixture
def read(tmp_path, digits):
    def read(x=digits[0], y=digits[1], keys=("x_train", "y_train", "x_test", "y_test"), **options):
        np.savez(tmp_path / "set.npz", **dict(zip(keys, (x, y, x[:30], y[:30]), strict=True)))
        return data.read_images(tmp_path / "set.npz", **options)

    return read


@pytest.mark.parametrize(
    "store",
    [
        lambda x: x.astype(np.uint16) * 257,
        lambda x: x.astype(np.uint16) * 16,
        lambda x: x.astype(np.int32) * 10**6,
        lambda x: x * 0.999999,
        lambda x: x / 2.55,
        lambda x: x * 1e-9,
        lambda x: (x / 16).astype(np.float16),
        lambda x: x / 10 + 273.15,
    ],
    ids=["16 bits", "12 bits", "int32", "floats up to 255", "percent", "tiny", "up to 16", "kelvins"],
)
def test_any_scale_gives_the_same_pixels(read, digits, store):
    images = read(stored := store(digits[0]))
    assert_allclose(images.train[0][:, 0], digits[0] / 255, atol=1e-5)
    assert_allclose(images.test[0][:, 0], (stored[:30].astype(float) - images.offset) / images.scale, atol=1e-6)


@pytest.mark.parametrize("dtype", [np.uint8, bool, np.float32])
def test_black_and_white_images_keep_their_zeros_and_ones(read, digits, dtype):
    assert_array_equal(read((digits[0] > 127).astype(dtype)).train[0][:, 0], digits[0] > 127)


def test_a_hot_pixel_does_not_set_the_scale(read, digits):
    x = digits[0].astype(np.uint16) * 4
    x[0, 0, 0] = 65535
    assert read(x).scale == 4 * 255


@pytest.mark.parametrize("store", [lambda x: (x - x.mean()) / x.std(), lambda x: x / 127.5 - 1, lambda x: x / 300])
def test_values_that_are_already_scaled_are_kept(read, digits, store):
    assert_array_equal(read(store(digits[0])).train[0][:, 0], store(digits[0]).astype(np.float32))


def test_large_signed_values_are_scaled_unless_a_scale_is_given(read, digits):
    x = digits[0] / 4 - 30
    assert_allclose(read(x).train[0][:, 0], x / 33.75, rtol=1e-6)
    assert_array_equal(read(x, scale=1).train[0][:, 0], x)


def layers(x, count):
    return np.stack([x // (1 + layer) for layer in range(count)], axis=1)


@pytest.mark.parametrize("count, rows", [(13, 28), (40, 28), (28, 28), (13, 20)])
def test_channels_that_could_be_first_or_last_are_asked_about(read, digits, count, rows):
    x = layers(digits[0][:, :rows], count)
    with pytest.raises(ws.ShapeError, match=rf"{rows} channels of 28 x {count}, or {count} channels of {rows} x 28"):
        read(x.transpose(0, 2, 3, 1))
    for images in (read(x.transpose(0, 2, 3, 1), channels="last"), read(x, channels="first")):
        assert_array_equal(np.rint(images.train[0] * 255), x)


def test_many_channels_before_a_square_image_need_no_option(read, digits):
    assert read(layers(digits[0], 13)).train[0].shape == (60, 13, 28, 28)


@pytest.mark.parametrize("channels, axes", [("first", (0, 1, 2, 3)), ("last", (0, 2, 3, 1))])
@pytest.mark.parametrize(
    "colour", [lambda x: layers(x, 3), lambda x: np.stack([x] * 3, axis=1)], ids=["tinted", "grey"]
)
def test_flat_colour_rows_are_read_in_their_own_layout(read, digits, colour, channels, axes):
    x = colour(np.pad(digits[0], [(0, 0), (2, 2), (2, 2)]))
    images = read(x.transpose(axes).reshape(60, 3 * 32 * 32))
    assert images.channels == channels
    assert_array_equal(np.rint(images.train[0] * 255), x)


WORDS = np.array(["a", "b", "c", "d", "e", "f", "g", "h", "i", "é"])


@pytest.mark.parametrize(
    "names",
    [
        np.arange(1, 11),
        np.arange(1.0, 11),
        np.arange(10) * 10**9,
        WORDS,
        np.arange(1, 11).astype("U"),
        np.arange(-9, 1),
    ],
    ids=["1 to 10", "floats", "ids", "words", "numerals", "negative"],
)
def test_labels_become_class_numbers_in_their_own_order(read, digits, names):
    images = read(y=names[digits[1]])
    assert_array_equal(images.train[1], digits[1], strict=True)
    assert_array_equal(images.test[1], digits[1][:30], strict=True)
    assert_array_equal(np.array(images.classes).astype(names.dtype), names)


def test_signs_and_encoded_text_are_labels(read, digits):
    odd = digits[1] % 2
    for y, classes in ((2 * odd - 1, (-1, 1)), (np.array([b"even ", b"odd"])[odd, None], ("even", "odd"))):
        assert (read(y=y).classes, read(y=y).train[1].tolist()) == (classes, odd.tolist())


def test_class_numbers_stay_if_a_class_is_absent_or_their_count_is_given(read, digits):
    y = np.where(digits[1] == 3, 0, digits[1])
    assert (read(y=y).train[1].tolist(), len(read(y=y).classes)) == (y.tolist(), 10)
    assert read(y=y + 1, classes=11).train[1].tolist() == (y + 1).tolist()
    with pytest.raises(ws.FormatError, match=r"label 10 in row 4\. With 10 classes"):
        read(y=y + 1, classes=10)


@pytest.mark.parametrize(
    "keys",
    [
        "train_images train_labels test_images test_labels",
        "x_train y_train x_val y_val",
        "trainX trainY validX validY",
        "X_TRAIN labels-train val_data val_targets",
    ],
)
def test_arrays_are_found_under_their_usual_names(read, digits, keys):
    images = read(keys=keys.split())
    assert (images.train[1].tolist(), images.test[0].shape) == (digits[1].tolist(), (30, 1, 28, 28))


def test_test_images_are_preferred_to_validation_images(tmp_path, digits):
    sizes = {"train": 60, "val": 20, "test": 30}
    kinds = dict(zip(("images", "labels"), digits, strict=True))
    np.savez(tmp_path / "set.npz", **{f"{s}_{kind}": x[:n] for s, n in sizes.items() for kind, x in kinds.items()})
    assert len(data.load(tmp_path / "set.npz")[1][0]) == 30


@pytest.mark.parametrize("options", [{"channels": 3}, {"scale": 0}, {"scale": float("nan")}, {"classes": 2.5}])
def test_a_bad_option_is_named(read, options):
    with pytest.raises(ws.ArgumentError, match=next(iter(options))):
        read(**options)


def refused_in_little_memory(function, path, error, message):
    tracemalloc.start()
    try:
        with pytest.raises(error, match=message):
            function(path)
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2])
def test_an_npz_header_that_claims_too_much_is_refused(tmp_path, compression):
    np.lib.format.write_array_header_1_0(
        header := io.BytesIO(), {"descr": "|u1", "fortran_order": False, "shape": (10**9, 28, 28)}
    )
    with zipfile.ZipFile(tmp_path / "set.npz", "w", compression) as archive:
        for key in ("x_train", "y_train", "x_test", "y_test"):
            archive.writestr(f"{key}.npy", header.getvalue() + bytes(100))
    refused_in_little_memory(data.load, tmp_path / "set.npz", ws.FormatError, "x_train claims .* 784,000,000,000 bytes")


def test_an_idx_file_is_read_no_further_than_its_header_says(tmp_path):
    path, zeros = tmp_path / "labels.gz", gzip.compress(bytes(1 << 22))
    path.write_bytes(gzip.compress(idx_bytes([1, 2, 3])) + zeros * 256)
    refused_in_little_memory(data.read_idx, path, ws.FormatError, "too long.*expected 11 bytes")
    path.write_bytes(gzip.compress(struct.pack(">HBB2I", 0, 8, 2, 10**6, 10**6)) + zeros * 256)
    refused_in_little_memory(data.read_idx, path, ws.FormatError, "cut short")
    path.write_bytes(zeros * 256)
    refused_in_little_memory(data.read_idx, path, ws.FormatError, "not an IDX file")


@pytest.mark.parametrize(
    "head, error, message",
    [
        (b"plain text", ws.FormatError, "not a safetensors file"),
        (b"", ws.FormatError, "not a safetensors file"),
        (b"\2\0\0\0\0\0\0\0{}", ws.FormatError, "header describes 10 bytes"),
    ],
)
def test_a_huge_file_that_is_not_weights_is_refused(tmp_path, head, error, message):
    with open(tmp_path / "huge", "wb") as file:
        file.write(head)
        file.truncate(20 * 10**9)  # sparse
    refused_in_little_memory(ws.load, tmp_path / "huge", error, message)
    refused_in_little_memory(data.read_idx, tmp_path / "huge", ws.FormatError, "not an IDX file")
    (tmp_path / "huge").unlink()


def test_a_sound_file_that_is_larger_than_memory_is_refused(tmp_path):
    with open(tmp_path / "huge", "wb") as file:
        file.write(struct.pack(">HBB2I", 0, 8, 2, 1 << 21, 1 << 22))
        file.truncate(12 + (1 << 43))  # sparse
    refused_in_little_memory(data.read_idx, tmp_path / "huge", ws.StorageError, "needs 8,192.0 GiB of memory")
    (tmp_path / "huge").unlink()
