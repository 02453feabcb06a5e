"""A folder of labelled pictures: checked, split, and ready for `data.batches`."""

import dataclasses
import hashlib
import numbers
import os
import warnings
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from wholestep._base.errors import ArgumentError, Error, FormatError, MissingFileError
from wholestep.data._decoded import DecodedPictures, in_threads
from wholestep.data._decoding import Facts, PictureFormat, check, shared_range
from wholestep.data._order import whole_number
from wholestep.data._picture_folders import ByClass, list_pictures

PictureSplit: TypeAlias = tuple[DecodedPictures, NDArray[np.int32]]

_DEFAULT_SIDE = 224
_DEFAULT_HOLDOUT = 0.2
_MAX_FAULTS_LISTED = 20


@dataclasses.dataclass(frozen=True, eq=False)
class Pictures:
    """What `pictures` returns. `train` and `test` are each `(pictures, labels)`, which `data.batches` takes.

    >>> from pathlib import Path
    >>> from PIL import Image
    >>> for shade in range(4):
    ...     Path("shades", str(shade % 2)).mkdir(parents=True, exist_ok=True)
    ...     Image.new("L", (8, 8), shade).save(f"shades/{shade % 2}/{shade}.png")
    >>> found = ws.data.pictures("shades")
    >>> found.train[0].shape, found.test[1].tolist()
    ((2, 1, 8, 8), [0, 1])
    """

    train: PictureSplit
    test: PictureSplit
    classes: tuple[str, ...]  # the name that each label stands for
    format: PictureFormat  # reads a new picture just as these are read
    left_out: tuple[str, ...]  # the files and folders that are not used, apart from hidden ones


def pictures(
    folder: str | os.PathLike[str],
    size: int | tuple[int, int] | None = None,
    *,
    channels: int | None = None,
    crop: float = 1.0,
    interpolation: str = "bicubic",
    holdout: float = _DEFAULT_HOLDOUT,
    seed: int = 0,
) -> Pictures:
    """The pictures in a folder that has a subfolder for each class, as uint8 (N, C, H, W) with int32 labels.

    If the folder has train/ beside val/ or test/, those are the splits. Otherwise the share `holdout` of each class is
    held out, chosen by `seed`. Every file is checked here, and decoded when a batch first needs it.

    `size` is a side or (height, width). By default it is the pictures' own if they share one of at most 224, and else
    224. `channels` is by default 1 if every picture is grey, and else 3. `PictureFormat` explains the other options.

    Raises MissingFileError, or FormatError, which lists the files that cannot be read.

    >>> from pathlib import Path
    >>> from PIL import Image
    >>> for colour in ("red", "blue"):
    ...     Path("photos", colour).mkdir(parents=True)
    ...     for width in range(20, 25):
    ...         Image.new("RGB", (width, 30), colour).save(f"photos/{colour}/{width}.png")
    >>> photos = ws.data.pictures("photos", 16)
    >>> x, y = next(iter(ws.data.batches(photos.train, 4, shuffle=True)))
    >>> photos.classes, x.shape
    (('blue', 'red'), (4, 3, 16, 16))
    """
    sides = (size, size) if isinstance(size, numbers.Integral) else size
    asked = PictureFormat(
        (_DEFAULT_SIDE, _DEFAULT_SIDE) if sides is None else sides,  # type: ignore[arg-type]
        3 if channels is None else channels,
        crop,
        interpolation,
    )
    found = survey(Path(os.path.expanduser(folder)), holdout=holdout, seed=seed)
    return found.read_as(
        dataclasses.replace(
            asked,
            size=(size is None and found.shared_size(_DEFAULT_SIDE)) or asked.size,
            channels=channels or found.channels,
            value_range=found.value_range,
        )
    )


class _File(NamedTuple):
    path: str
    label: int
    facts: Facts


@dataclasses.dataclass(frozen=True)
class Survey:
    """The checked files of a folder. What it says of their form comes from the training pictures alone."""

    train: list[_File]
    test: list[_File]
    classes: tuple[str, ...]
    left_out: tuple[str, ...]
    test_folder: str | None  # None if the test pictures were held out
    checksum: bytes  # of the pictures that the training split is taken from, whatever their names

    @property
    def channels(self) -> int:
        return 1 if all(file.facts.is_grey for file in self.train) else 3

    @property
    def value_range(self) -> tuple[float, float] | None:
        """One range for a set of deep pictures, so that a dark one stays dark and 12 bits in 16 are not all black."""
        extremes = [file.facts.extremes for file in self.train if file.facts.extremes]
        if len(extremes) < len(self.train):
            return None
        return shared_range(min(low for low, _ in extremes), max(high for _, high in extremes))

    def shared_size(self, largest_side: int) -> tuple[int, int] | None:
        """The size that all the pictures have, if there is one and it is small enough to keep."""
        size, *others = {file.facts.size for file in self.train}
        return None if others or max(size) > largest_side else size

    def read_as(self, form: PictureFormat) -> Pictures:
        if form.value_range is None:  # Each deep picture must then show a range of its own.
            deep = [file.path for file in (*self.train, *self.test) if file.facts.extremes]
            for _ in in_threads(form.read, deep):
                pass
        return Pictures(self._split(self.train, form), self._split(self.test, form), self.classes, form, self.left_out)

    def _split(self, files: Sequence[_File], form: PictureFormat) -> PictureSplit:
        paths, labels = tuple(file.path for file in files), np.array([file.label for file in files], np.int32)
        contents = hashlib.sha256(ascii((self.classes, dataclasses.astuple(form), labels.tolist())).encode())
        contents.update(b"".join(file.facts.digest for file in files))
        start = os.getcwd()  # The program may change its working folder before a picture is first read.
        decoded = DecodedPictures(
            paths, form.shape, lambda row: form.read(os.path.join(start, paths[row])), contents.hexdigest()[:16]
        )
        return decoded, labels


def survey(folder: Path, *, holdout: float = _DEFAULT_HOLDOUT, seed: int) -> Survey:
    """List, check and split the pictures of a folder."""
    seed = whole_number(seed, "pictures: seed", least=0)
    if not (isinstance(holdout, numbers.Real) and 0 <= holdout < 1):
        raise ArgumentError(f"pictures: holdout is the share of each class to test on, below 1, got {holdout!r}.")
    if not folder.is_dir():
        raise MissingFileError(f"There is no folder {folder}. Name one that has a subfolder for each class.")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.")  # A picture that is too large gets an error.
        listing = list_pictures(folder)
        classes = tuple(listing.train)
        train, test = _checked([listing.train, listing.test], classes)
    # In the order of their contents, the files may be renamed between a run and its resumption.
    train = [sorted(files, key=lambda file: file.facts.digest) for files in train]
    contents = ascii([classes, [[file.facts.digest for file in files] for files in train]])
    if not listing.test:
        train, test = zip(*(_held_out(files, holdout, seed) for files in train), strict=True)
    checksum = hashlib.sha256(contents.encode()).digest()
    found = Survey(
        list(chain(*train)), list(chain(*test)), classes, tuple(listing.left_out), listing.test_folder, checksum
    )
    if holdout and not found.test:
        raise FormatError(f"Each class in {folder} has one picture, so none is left to test on. Add more pictures.")
    return found


def _checked(splits: Sequence[ByClass], classes: Sequence[str]) -> list[Sequence[list[_File]]]:
    """The files of each class of each split, or one error that lists those that cannot be read."""

    def facts_or_fault(path: str) -> Facts | str:
        try:
            return check(path)
        except (FormatError, OSError) as error:
            return str(error)

    paths = [path for split in splits for files in split.values() for path in files]
    results = dict(zip(paths, in_threads(facts_or_fault, paths), strict=True))
    facts = {path: result for path, result in results.items() if not isinstance(result, str)}
    if faults := [result for result in results.values() if isinstance(result, str)]:
        raise unreadable(faults, len(paths))
    return [
        [[_File(path, label, facts[path]) for path in split.get(name, ())] for label, name in enumerate(classes)]
        for split in splits
    ]


def unreadable(faults: Sequence[str], pictures: int) -> Error:
    """One error for the files that cannot be read, out of so many `pictures`."""
    more = [f"... and {len(faults) - _MAX_FAULTS_LISTED:,} more."] * (len(faults) > _MAX_FAULTS_LISTED)
    heading = [f"{len(faults):,} of {pictures:,} pictures cannot be read:"] * (len(faults) > 1)
    return FormatError("\n  ".join([*heading, *faults[:_MAX_FAULTS_LISTED], *more]))


def _held_out(files: list[_File], share: float, seed: int) -> tuple[list[_File], list[_File]]:
    """One class's training and test files. Each gets at least one, and training gets the only one.

    The choice follows from the files' contents, so that copies of one picture stay on one side.
    """
    count = min(max(round(share * len(files)), 1), len(files) - 1) if share else 0
    drawn = sorted(files, key=lambda file: hashlib.sha256(b"%d %b" % (seed, file.facts.digest)).digest())
    cuts = [cut for cut in range(1, len(drawn)) if drawn[cut - 1].facts.digest != drawn[cut].facts.digest]
    cut = count and min(cuts, key=lambda cut: abs(cut - count), default=count)
    return drawn[cut:], drawn[:cut]
