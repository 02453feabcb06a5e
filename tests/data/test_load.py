import numpy as np
import pytest
from numpy.testing import assert_array_equal

import wholestep as ws
from tests.data.idx import ARRAYS, NAMES, assert_is_the_set, idx_bytes, write_set
from wholestep import data

KEYS = ("x_train", "y_train", "x_test", "y_test")


def npz(tmp_path, images=lambda x: x, labels=lambda y: y, **replaced):
    arrays = {key: (images if key[0] == "x" else labels)(values) for key, values in zip(KEYS, ARRAYS, strict=True)}
    np.savez(tmp_path / "set.npz", **{key: value for key, value in (arrays | replaced).items() if value is not None})
    return tmp_path / "set.npz"


def test_the_sample_has_the_first_digits_of_mnist():
    (x, y), (test_x, test_y) = data.load("sample")
    assert (x.shape, y.shape, test_x.shape, test_y.shape) == ((10000, 1, 28, 28), (10000,), (2000, 1, 28, 28), (2000,))
    assert (x.dtype, y.dtype, x.min(), x.max()) == (np.float32, np.int32, 0, 1)
    assert (y[:5].tolist(), test_y[:5].tolist()) == ([5, 0, 4, 1, 9], [7, 2, 1, 0, 4])


def test_the_sample_is_a_prefix_of_the_real_files(real_data):
    whole = data.load(real_data / "mnist")
    assert [len(x) for x, _ in whole] == [60000, 10000]
    for split, sample in zip(whole, data.load("sample"), strict=True):
        for everything, first in zip(split, sample, strict=True):
            assert_array_equal(everything[: len(first)], first)


@pytest.mark.parametrize(
    "rename, zipped",
    [
        (lambda name: name, False),
        (lambda name: f"{name}.gz", True),
        (lambda name: f"{name}.gz", False),
        (lambda name: name.replace("-idx", ".idx"), False),
        (lambda name: f"MNIST/raw/{name}", False),
        (lambda name: f"raw/{name}.gz", True),
        (lambda name: f"{name}/{name}", False),
        (lambda name: f"emnist-digits-{name.replace('t10k', 'test')}.gz", True),
    ],
)
def test_folders_load_as_people_have_them(rename, zipped, tmp_path):
    write_set(tmp_path, rename, zipped=zipped)
    (tmp_path / f"._{NAMES[0]}").write_bytes(b"left by macOS")
    assert_is_the_set(data.load(tmp_path))
    assert_is_the_set(data.load(str(tmp_path)))


def test_a_folder_named_like_a_data_set_is_reached_by_its_path(tmp_path, monkeypatch):
    write_set(tmp_path / "sample")
    monkeypatch.chdir(tmp_path)
    assert_is_the_set(data.load("./sample"))


def test_a_folder_with_two_sets_is_not_guessed_at(tmp_path):
    write_set(tmp_path / "MNIST/raw")
    write_set(tmp_path / "FashionMNIST/raw")
    with pytest.raises(ws.ArgumentError, match=r"several data sets.*FashionMNIST/raw.*MNIST/raw"):
        data.load(tmp_path)


def test_missing_files_are_listed(tmp_path):
    with pytest.raises(ws.MissingFileError, match=", ".join(NAMES)):
        data.load(tmp_path)
    write_set(tmp_path / "MNIST/raw")
    (tmp_path / "MNIST/raw" / NAMES[3]).unlink()
    with pytest.raises(ws.MissingFileError, match=rf"MNIST/raw lacks {NAMES[3]}\."):
        data.load(tmp_path)


@pytest.mark.parametrize("source", ["minst", ""])
def test_an_unknown_source_lists_the_choices(source):
    with pytest.raises(ws.MissingFileError, match=f"'{source}'. Use sample, mnist, fashion-mnist"):
        data.load(source)


def test_labels_of_another_set_name_both_files(tmp_path):
    write_set(tmp_path)
    (tmp_path / NAMES[1]).write_bytes(idx_bytes([1, 2, 3]))
    with pytest.raises(ws.ShapeError, match=rf"{NAMES[0]} has 6 images, but .*{NAMES[1]} has 3 labels"):
        data.load(tmp_path)


@pytest.mark.parametrize(
    "forms",
    [
        {},
        {"images": lambda x: x[:, None]},
        {"images": lambda x: x[..., None]},
        {"images": lambda x: x / 255},
        {"images": lambda x: x.astype(np.float32)},
        {"images": lambda x: np.asfortranarray(x.astype(">i8"))},
        {"labels": lambda y: y[:, None]},
        {"labels": lambda y: y.astype(float)},
        {"labels": lambda y: np.eye(3)[y]},
    ],
)
def test_npz_files_load_as_people_save_them(forms, tmp_path):
    assert_is_the_set(data.load(npz(tmp_path, **forms)))


def test_channels_last_colour_images_become_nchw(tmp_path):
    (x, _), _ = data.load(npz(tmp_path, lambda x: np.stack([x, x // 2, x // 3], axis=-1)))
    assert x.shape == (6, 3, 5, 7) and x.flags.c_contiguous
    assert_array_equal(np.rint(x[:, 2] * 255), ARRAYS[0] // 3)


@pytest.mark.parametrize("width, shape", [(25, (1, 5, 5)), (35, (1, 1, 35))])
def test_flat_rows_become_square_images_where_they_can(width, shape, tmp_path):
    (x, _), _ = data.load(npz(tmp_path, lambda x: x.reshape(len(x), -1)[:, :width]))
    assert x.shape[1:] == shape


@pytest.mark.parametrize(
    "replaced, error, message",
    [
        ({"y_test": None}, ws.FormatError, "lacks y_test: it holds x_train, y_train, x_test"),
        ({"x_test": ARRAYS[2][:, :4]}, ws.ShapeError, r"\(6, 5, 7\).*\(2, 4, 7\)"),
        ({"x_test": ARRAYS[2][:0], "y_test": ARRAYS[3][:0]}, ws.ShapeError, "x_test in .* is empty"),
        ({"x_test": ARRAYS[3], "y_test": ARRAYS[2]}, ws.ShapeError, "swapped"),
        ({"x_test": ARRAYS[2] / 255}, ws.FormatError, "Scale both alike"),
        ({"x_test": ARRAYS[2] * [[[1]], [[np.nan]]]}, ws.FormatError, "x_test in .* NaN or an infinity in row 1"),
        ({"x_train": ARRAYS[0] * 1.0, "x_test": ARRAYS[2] / 255}, ws.FormatError, "Scale both alike"),
        ({"y_test": [1, -1]}, ws.FormatError, "label -1 in row 1"),
        ({"y_train": [0, 1, 2, -1, 1, 0]}, ws.FormatError, "label -1 in row 3. If it marks images without a label"),
        ({"y_train": list("aabbab"), "y_test": ["a", "B"]}, ws.FormatError, "label 'B' in row 1"),
        ({"x_test": ARRAYS[0], "y_test": ARRAYS[1] + 1}, ws.FormatError, "label 3 in row 2.*no such class"),
        ({"x_test": ARRAYS[2] // 128}, ws.FormatError, "Scale both alike"),
        ({"y_test": [0.5, 1]}, ws.FormatError, "label 0.5 in row 0"),
        ({"y_test": ["cat", "dog"]}, ws.FormatError, "as numbers"),
        ({"y_test": np.array([{}, {}])}, ws.FormatError, "plain numeric arrays"),
    ],
)
def test_a_faulty_npz_names_the_array(replaced, error, message, tmp_path):
    with pytest.raises(error, match=message):
        data.load(npz(tmp_path, **replaced))


def test_a_cut_npz_and_a_lone_idx_file_are_told_apart(tmp_path):
    path = npz(tmp_path)
    path.write_bytes(path.read_bytes()[:300])
    with pytest.raises(ws.FormatError, match=r"set\.npz is cut short"):
        data.load(path)
    write_set(tmp_path)
    with pytest.raises(ws.FormatError, match="name their folder"):
        data.load(tmp_path / NAMES[0])
