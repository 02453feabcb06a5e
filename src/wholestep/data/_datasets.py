"""Labelled images by name or by path."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from wholestep._base.errors import ArgumentError, FormatError, MissingFileError
from wholestep._base.files import reading
from wholestep.data._download import Remote, fetch
from wholestep.data._folders import FILES, find_idx_files, holds_idx_files
from wholestep.data._idx import read_unpacked, view_idx
from wholestep.data._images import Images, Split, Stored, prepare
from wholestep.data._pictures import pictures
from wholestep.data._pixels import Channels

REMOTES = {
    "mnist": Remote(
        "mnist",
        ("https://ossci-datasets.s3.amazonaws.com/mnist/", "https://storage.googleapis.com/cvdf-datasets/mnist/"),
        {
            "train-images-idx3-ubyte": "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
            "train-labels-idx1-ubyte": "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
            "t10k-images-idx3-ubyte": "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
            "t10k-labels-idx1-ubyte": "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
        },
    ),
    "fashion-mnist": Remote(
        "fashion-mnist",
        ("http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",),
        {
            "train-images-idx3-ubyte": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
            "train-labels-idx1-ubyte": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
            "t10k-images-idx3-ubyte": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
            "t10k-labels-idx1-ubyte": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
        },
    ),
}

_SAMPLE = Path(__file__).with_name("_sample")
_CHOICES = "Use sample, mnist, fashion-mnist, a folder of pictures or of IDX files, or an .npz file."


def mnist() -> tuple[Split, Split]:
    """MNIST's digits as `(x_train, y_train), (x_test, y_test)`: 60,000 and 10,000 examples.

    Images are float32 of shape (N, 1, 28, 28), from 0 to 1, and labels are int32. The first call downloads them into
    the cache. Raises StorageError, which says what files to put where, if that fails.
    """
    return load("mnist")


def fashion_mnist() -> tuple[Split, Split]:
    """Zalando's Fashion-MNIST, in the same form and sizes as `mnist()`."""
    return load("fashion-mnist")


def load(
    source: str | os.PathLike[str],
    *,
    channels: Channels | None = None,
    scale: float | None = None,
    classes: int | None = None,
) -> tuple[Split, Split]:
    """Read a set of labelled images into memory.

    Args:
        source: "sample" (the part of MNIST that comes with the package), "mnist", "fashion-mnist", a folder of IDX
            files, a folder of pictures, or an .npz file with x_train, y_train, x_test and y_test. Write "./mnist" for a
            folder with such a name. `data.pictures` reads a folder of pictures batch by batch instead, and at any size.
        channels: "first" or "last", to state where the stored images have their channels. By default it is inferred.
        scale: The number to divide the pixels by. By default they are brought to about 0 to 1.
        classes: The number of classes, to state that the labels are already class numbers.

    Returns:
        `(x_train, y_train), (x_test, y_test)` as NumPy arrays. Images are float32 of shape (N, C, H, W), and labels are
        int32 from 0.

    Raises:
        MissingFileError: A file does not exist.
        StorageError: A file cannot be read or downloaded, or would not fit in memory.
        FormatError: A file is damaged, or is in another format.
        ShapeError: The arrays do not fit together, or their layout is ambiguous.

    Example:
        >>> (x_train, y_train), (x_test, y_test) = data.load("sample")
        >>> x_train.shape, y_train[:5].tolist()
        ((10000, 1, 28, 28), [5, 0, 4, 1, 9])
    """
    images = read_images(source, channels=channels, scale=scale, classes=classes)
    return images.train, images.test


def read_images(
    source: str | os.PathLike[str],
    *,
    channels: Channels | None = None,
    scale: float | None = None,
    classes: int | None = None,
) -> Images:
    """What `load` returns, as `train` and `test`, together with the `classes` and the `scale` that it found."""
    if (folder := picture_folder(source)) is None:
        return prepare(read_stored(source), channels=channels, scale=scale, classes=classes)
    if channels is not None or classes is not None:
        raise ArgumentError(
            f"channels and classes are for arrays, but {source} is a folder of pictures. Leave them out."
        )
    found = pictures(folder)
    stored = [Stored(np.asarray(part), str(source)) for part in (*found.train, *found.test)]
    images = prepare(stored, channels="first", scale=255 if scale is None else scale, classes=len(found.classes))
    return dataclasses.replace(images, classes=found.classes)


def picture_folder(source: str | os.PathLike[str]) -> Path | None:
    """The folder that `source` names, unless it is a known data set, a file, or a folder of IDX files."""
    if source in ("", "sample", *REMOTES):
        return None
    with reading(path := Path(os.path.expanduser(source))):
        return path if path.is_dir() and not holds_idx_files(path) else None


def read_stored(source: str | os.PathLike[str]) -> list[Stored]:
    """The training images and labels and the test ones, as they are stored."""
    if isinstance(source, str) and source in REMOTES:
        contents = fetch(REMOTES[source])
        return [Stored(view_idx(contents[name], name), name) for name in FILES]
    path = _SAMPLE if source == "sample" else Path(os.path.expanduser(source))
    with reading(path):
        if source == "" or not path.exists():
            raise MissingFileError(f"There is no data set, file or folder called {str(source)!r}. {_CHOICES}")
        return _read_folder(path) if path.is_dir() else _read_npz(path)


def own_files(source: str) -> Sequence[Path]:
    """The user's files that `load(source)` has read. A data set that it knows by name has none."""
    if source == "sample" or source in REMOTES:
        return []
    path = Path(os.path.expanduser(source))
    return find_idx_files(path) if path.is_dir() else [path]


def _read_folder(folder: Path) -> list[Stored]:
    return [Stored(view_idx(read_unpacked(path), str(path)), str(path)) for path in find_idx_files(folder)]


def _read_npz(path: Path) -> list[Stored]:
    from wholestep.data._npz import read_npz

    with open(path, "rb") as file:
        if file.read(2) != b"PK":
            hint = "If it is one of four IDX files, name their folder." if "idx" in path.name else _CHOICES
            raise FormatError(f"{path} is not an .npz file. {hint}")
    return read_npz(path)
