import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import wholestep as ws
from tests.data.pictures import Image, write, write_all, write_colours
from wholestep import data, nn, optim


def names(split, folder):
    return sorted(os.path.relpath(path, folder) for path in split[0].paths)


def test_a_fifth_of_each_class_is_held_out_by_the_seed(tmp_path):
    write_all(tmp_path, *(f"a/{n}.png" for n in range(20)), "b/0.png", "b/1.png", "c/only.png")
    found = data.pictures(tmp_path)
    assert (found.classes, found.train[0].shape) == (("a", "b", "c"), (18, 3, 6, 6))
    assert np.bincount(found.test[1]).tolist() == [4, 1]
    assert len({*found.train[0].paths, *found.test[0].paths}) == 23
    for pictures, labels in (found.train, found.test):
        assert [Path(path).parent.name for path in pictures.paths] == [found.classes[label] for label in labels]
        assert_array_equal(pictures[-1].transpose(1, 2, 0), Image.open(pictures.paths[-1]))
    assert data.pictures(tmp_path).test[0].paths == found.test[0].paths != data.pictures(tmp_path, seed=1).test[0].paths
    assert len(data.pictures(tmp_path, holdout=0).train[0]) == 23


def test_copies_of_a_picture_stay_on_one_side(tmp_path):
    for number in range(24):
        write(tmp_path / "ab"[number // 12] / f"{number}.png", seed=number // 3)
    found = data.pictures(tmp_path)
    train, test = ({picture.tobytes() for picture in np.asarray(split[0])} for split in (found.train, found.test))
    assert (len(train), len(test), train & test) == (6, 2, set())


@pytest.mark.parametrize(
    "others, tested, left_out",
    [
        (["val/b/1.png"], ["val/b/1.png"], []),
        (["Test/a/1.png"], ["Test/a/1.png"], []),
        (["valid/b/1.png", "test/a/1.png"], ["valid/b/1.png"], ["test"]),
        (["test/unlabelled.png"], None, ["test"]),
        ([], None, []),
    ],
)
def test_the_folders_own_split_is_used(tmp_path, others, tested, left_out):
    found = data.pictures(write_all(tmp_path, *(f"train/{c}/{n}.png" for c in "ab" for n in (1, 2)), *others))
    assert (found.classes, [Path(path).name for path in found.left_out]) == (("a", "b"), left_out)
    assert [found.classes[label] for label in found.test[1]] == [Path(path).parent.name for path in found.test[0].paths]
    if tested:
        assert (names(found.test, tmp_path), len(found.train[0])) == (tested, 4)
    else:
        assert [Path(name).parent.as_posix() for name in names(found.test, tmp_path)] == ["train/a", "train/b"]


@pytest.mark.parametrize(
    "train, test",
    [
        ("training_set", "test_set"),
        ("TrainingData", "ValidationData"),
        ("train2017", "eval"),
        ("train/train", "test/test"),
        ("seg_train/seg_train", "seg_test/seg_test"),
    ],
)
def test_splits_with_longer_names_are_not_taken_for_classes(tmp_path, train, test):
    found = data.pictures(write_all(tmp_path, *(f"{split}/{name}/1.png" for split in (train, test) for name in "ab")))
    assert (found.classes, found.left_out) == (("a", "b"), ())
    assert found.test[0].paths == tuple(str(tmp_path / test / name / "1.png") for name in "ab")


@pytest.mark.parametrize(
    "files, classes",
    [
        ("bus/1.png bus/2.png train/1.png", ("bus", "train")),
        ("unzipped/photos/a/1.png unzipped/photos/a/2.png unzipped/photos/b/1.png", ("a", "b")),
        ("a/2020/may/1.png a/2021/1.png b/1.png", ("a", "b")),
        ("test_tube/a/1.png test_tube/b/1.png train_station/c/1.png", ("test_tube", "train_station")),
        ("10/1.png 10/2.png 9/1.png", ("9", "10")),
        ("cafe\u0301/1.png caf\u00e9/2.png 猫/1.png", ("caf\u00e9", "猫")),
        ("train/cafe\u0301/1.png train/b/1.png val/caf\u00e9/1.png", ("b", "caf\u00e9")),
    ],
)
def test_classes_are_found_as_people_arrange_them(tmp_path, files, classes):
    found = data.pictures(write_all(tmp_path, *files.split()))
    assert (found.classes, len(found.train[0]) + len(found.test[0])) == (classes, 3)


@pytest.mark.parametrize(
    "files, message",
    [
        ("1.png 2.png", "no subfolders with pictures"),
        ("a/1.png a/2.png", "only the class 'a'"),
        ("a/1.png b/1.png", "none is left to test on"),
        ("train/cat.1.png val/dog.1.png", "no subfolders with pictures"),
        ("train/a/1.png train/b/1.png val/B/1.png", "has the class 'B', of which"),
        ("learn/a/1.png learn/b/1.png test/a/1.png", "has no train folder"),
        ("train/a/1.png train/b/1.png extra/1.png", "a class or the training split"),
        ("train_1/a/1.png train_1/b/1.png train_2/a/1.png train_2/b/1.png val/a/1.png", "Merge them"),
    ],
)
def test_an_unclear_layout_is_explained(tmp_path, files, message):
    with pytest.raises(ws.FormatError, match=message):
        data.pictures(write_all(tmp_path, *files.split()))


def test_clutter_is_passed_over_and_links_are_followed(tmp_path):
    folder = write_all(tmp_path / "photos", "a/1.JPG", "a/no suffix", "a/.hidden.png", ".cache/1.png", "loose.png")
    write_all(tmp_path, "elsewhere/1.png", "stranger.png")
    for name in (".DS_Store", "a/._1.JPG", "a/Thumbs.db", "a/notes.txt", "__MACOSX/a/1.JPG", "empty/readme.md"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("not a picture")
    for name, target in {
        "b": "../elsewhere",
        "a/link.png": "../../stranger.png",
        "a/up": "..",
        "a/out": "../..",
    }.items():
        (folder / name).symlink_to(target)
    os.mkfifo(folder / "a/pipe.png")
    found = data.pictures(folder, holdout=0)
    assert names(found.train, folder) == ["a/1.JPG", "a/link.png", "a/no suffix", "b/1.png"]
    assert sorted(Path(path).name for path in found.left_out) == ["empty", "loose.png", "notes.txt", "pipe.png"]


def test_every_unreadable_file_is_named_at_once(tmp_path):
    write_colours(tmp_path, 2)
    for name in ("cut.jpg", "cut.png", "cut.gif"):
        content = write(tmp_path / "red" / name, size=(64, 64)).read_bytes()
        (tmp_path / "red" / name).write_bytes(content[: len(content) * 3 // 4])
    for name, content in {"empty.png": b"", "page.jpg": b"<html>", "phone.HEIC": b"\0\0\0\x18ftypheic"}.items():
        (tmp_path / "red" / name).write_bytes(content)
    (tmp_path / "red/gone.jpg").symlink_to("nowhere")
    with pytest.raises(ws.FormatError, match="7 of 11 pictures cannot be read") as caught:
        data.pictures(tmp_path)
    lines = str(caught.value).splitlines()[1:]
    assert [line.split("red/")[1].split()[0].rstrip(":") for line in lines] == (
        ["cut.gif", "cut.jpg", "cut.png", "empty.png", "gone.jpg", "page.jpg", "phone.HEIC"]
    )
    assert "Convert it to JPEG" in lines[-1]


def test_12_bit_scans_share_one_range_and_stay_grey(tmp_path):
    for name, peak in {"a/1.png": 4080, "a/2.png": 2048, "b/1.png": 16}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.fromarray(np.array([[0, peak]], np.uint16)).save(tmp_path / name)
    found = data.pictures(tmp_path, holdout=0)
    assert (found.format.value_range, found.format.shape) == ((0, 4080), (1, 1, 2))
    assert sorted(np.asarray(found.train[0])[:, 0, 0, 1]) == [1, 128, 255]


def test_load_reads_a_folder_into_memory(tmp_path):
    found = data.pictures(write_all(tmp_path, "a/1.png", "a/2.png", "b/1.png"))
    images = data.read_images(tmp_path)
    assert images.classes == ("a", "b")
    assert_array_equal(images.train[0], found.train[0][:] / np.float32(255))


def test_batches_resume_after_a_renaming_but_not_after_a_change(tmp_path):
    def batches():
        return data.batches(data.pictures(tmp_path, 4).train, 4, shuffle=True)

    write_colours(tmp_path)
    next(loop := iter(first := batches()))
    state, rest = first.state_dict(), list(loop)
    (tmp_path / "red/0.png").rename(tmp_path / "red/renamed.png")
    (resumed := batches()).load_state_dict(state)
    for (x, y), (x_again, y_again) in zip(rest, resumed, strict=True):
        assert_array_equal(x, x_again)
        assert_array_equal(y, y_again)
    write(data.pictures(tmp_path, 4).train[0].paths[0], seed=1)
    with pytest.raises(ws.ArgumentError, match="checksum of the pictures"):
        batches().load_state_dict(state)


@pytest.mark.parametrize("cache", ["memory", "file", None])
def test_pictures_are_decoded_beside_training_and_only_once(tmp_path, monkeypatch, cache):
    if cache != "memory":
        monkeypatch.setattr("wholestep.data._decoded._MAX_BYTES_IN_MEMORY", 0)
    if cache is None:
        monkeypatch.setenv("WHOLESTEP_CACHE", str(write(tmp_path / "a file.png")))
    threads, read = [], data.PictureFormat.read
    monkeypatch.setattr(data.PictureFormat, "read", lambda *args: threads.append(threading.get_ident()) or read(*args))
    found = data.pictures(write_colours(tmp_path / "photos"), 2)
    batches = data.batches(found.train, 8, shuffle=True)
    assert not threads
    trainer = ws.Trainer(
        lambda model, x, y: nn.cross_entropy(model(x.reshape(8, -1) / 255), y), device="interpreter", steps_per_call=2
    )
    _, history = trainer.fit(ws.TrainState.create(nn.Linear(12, 2), optim.sgd(1.0)), batches, epochs=3)
    assert history[-1]["train/loss"] < 0.1
    assert len(threads) == (16 if cache else 48) and threading.get_ident() not in threads
    assert_array_equal(found.train[0][::-1], [found.format.read(path) for path in found.train[0].paths[::-1]])


@pytest.mark.parametrize("index", [2, [-3], [True, False], (0, 0), 0.0])
def test_a_bad_row_is_refused(tmp_path, index):
    with pytest.raises(ws.BoundsError):
        data.pictures(write_colours(tmp_path, 2)).train[0][index]


PEAK_MEMORY = """
import re, sys
from wholestep import data
batches = data.batches(data.pictures(sys.argv[1]).train, 32, shuffle=True)
assert sum(len(x) for epoch in range(2) for x, _ in batches) == 1.6 * int(sys.argv[2])
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_stays_flat_at_ten_times_the_pictures(tmp_path):
    def peak_megabytes(count):
        shutil.rmtree(tmp_path)
        for number in range(count):
            write(tmp_path / "ab"[number % 2] / f"{number}.bmp", size=(4 + number % 3, 4))
        return int(subprocess.check_output([sys.executable, "-c", PEAK_MEMORY, tmp_path, str(count)])) / 1024

    assert peak_megabytes(1500) < peak_megabytes(150) + 20  # The 1,200 training pictures decode to 172 MB.
