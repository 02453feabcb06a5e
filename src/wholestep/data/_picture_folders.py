"""Finds the classes, the splits and the picture files in a folder, as people arrange them."""

import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

from wholestep._base.errors import FormatError, MissingFileError
from wholestep._base.files import reading
from wholestep.data._decoding import is_picture
from wholestep.data._folders import FILES

ByClass: TypeAlias = dict[str, list[str]]

_TRAINING_NAMES = ("train", "training")
_TEST_NAMES = ("val", "valid", "validation", "eval", "dev", "test", "testing")  # in order of preference
_WORD = re.compile("[A-Z]?[a-z]+|[A-Z]+")
_SYSTEM_NAMES = frozenset({"__macosx", "@eadir", "$recycle.bin", "thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r"})
_LAYOUT = "Make a subfolder for each class, as in photos/cat/1.jpg and photos/dog/2.jpg."


class Listing(NamedTuple):
    train: ByClass
    test: ByClass  # empty if the folder has no split of its own
    left_out: list[str]  # files, and folders without pictures
    test_folder: str | None


class _Folder(NamedTuple):
    path: str
    pictures: list[str]
    folders: list["_Folder"]  # those that have a picture somewhere below them

    @property
    def name(self) -> str:
        return _composed(os.path.basename(self.path))

    def all_pictures(self) -> Iterator[str]:
        yield from self.pictures
        for folder in self.folders:
            yield from folder.all_pictures()


def list_pictures(path: Path) -> Listing:
    """The picture files by split and class, in an order that is the same on every file system."""
    left_out: list[str] = []
    root = _walk(str(path), _above(path), left_out)
    if not root.pictures and not root.folders:
        raise MissingFileError(f"{path} holds no pictures. {_LAYOUT} A set like MNIST needs {', '.join(FILES)}.")
    # An archive often unpacks into one more folder. A lone train/ is entered in the same way.
    while len(root.folders) == 1 and root.folders[0].folders and not root.folders[0].pictures:
        left_out += root.pictures
        root = root.folders[0]
    train, test = _splits(root)
    if train is not root:
        left_out += [folder.path + os.sep for folder in root.folders if folder is not train and folder is not test]
        left_out += root.pictures
        train, test = _unwrapped(train), test and _unwrapped(test)
    left_out += [*train.pictures, *(test.pictures if test else ())]
    listing = Listing(_by_class(train), _by_class(test) if test else {}, left_out, test.path if test else None)
    if len(listing.train) < 2:
        found = f"only the class {next(iter(listing.train))!r}" if listing.train else "no subfolders with pictures"
        raise FormatError(f"{train.path} has {found}, and a classifier needs two classes or more. {_LAYOUT}")
    if test and (unknown := [name for name in listing.test if name not in listing.train]):
        raise FormatError(
            f"{test.path} has the class {unknown[0]!r}, of which {train.path} has no pictures. "
            "Name the classes alike in both."
        )
    return listing


def pictures_below(path: str) -> list[str]:
    """The picture files in a folder and its subfolders."""
    return list(_walk(path, _above(path), []).all_pictures())


def _above(path: str | Path) -> frozenset[str]:
    return frozenset(map(str, Path(os.path.realpath(path)).parents))


def _splits(root: _Folder) -> tuple[_Folder, _Folder | None]:
    """The folders that hold the training classes and the test classes. A class may itself be called "train"."""
    trains, tests = _called(root, _TRAINING_NAMES), _called(root, _TEST_NAMES)
    if tests and len(trains) > 1:
        raise FormatError(
            f"Both {trains[0].path} and {trains[1].path} look like the training split. Merge them, or move one away."
        )
    if (train := next(iter(trains), None)) is None:
        if nested := [folder for folder in tests if _unwrapped(folder).folders]:
            raise FormatError(
                f"{nested[0].path} looks like a split, but {root.path} has no train folder. Call the folder of "
                "training classes train, or if this is a class, rename it."
            )
        return root, None
    if tests or len(root.folders) == 1:
        # Test pictures that are in no class, as in a competition, cannot be scored.
        return train, next((folder for folder in tests if _unwrapped(folder).folders), None)
    if len(train.folders) > 1 and not train.pictures:
        raise FormatError(
            f"{train.path} may be a class or the training split. If it is the split, name that folder itself. "
            "If it is a class, rename it."
        )
    return root, None


def _called(root: _Folder, names: Sequence[str]) -> list[_Folder]:
    """The subfolders with one of these names, or else with such a word in their name, as training_set has.

    "train station" is a class, so a longer name counts only if another subfolder has classes that it has too.
    """
    if exact := [folder for name in names for folder in root.folders if folder.name.lower() == name]:
        return exact

    def shares_classes(folder: _Folder) -> bool:
        classes = {inner.name for inner in _unwrapped(folder).folders}
        others = (_unwrapped(other) for other in root.folders if other is not folder)
        return len(classes) > 1 and any(inner.name in classes for other in others for inner in other.folders)

    words = [(folder, {word.lower() for word in _WORD.findall(folder.name)}) for folder in root.folders]
    return [folder for name in names for folder, own in words if name in own and shares_classes(folder)]


def _unwrapped(split: _Folder) -> _Folder:
    """A split that came in an archive of its own is often inside a second folder of its name, as in train/train/."""
    is_wrapper = not split.pictures and [inner.name for inner in split.folders] == [split.name]
    return split.folders[0] if is_wrapper else split


def _by_class(split: _Folder) -> ByClass:
    classes: ByClass = {}
    for folder in split.folders:
        classes.setdefault(folder.name, []).extend(folder.all_pictures())
    if all(name.isascii() and name.isdigit() for name in classes):  # so that "10" comes after "9"
        return dict(sorted(classes.items(), key=lambda item: int(item[0])))
    return classes


def _walk(path: str, above: frozenset[str], left_out: list[str]) -> _Folder:
    """Links are followed, except to a folder that is `above` this one."""
    folder, above = _Folder(path, [], []), above | {os.path.realpath(path)}
    with reading(Path(path)), os.scandir(path) as scan:
        entries = [entry for entry in scan if entry.name[0] != "." and entry.name.lower() not in _SYSTEM_NAMES]
    for entry in sorted(entries, key=lambda entry: (_composed(entry.name), entry.name)):
        if os.path.isdir(entry):
            if os.path.realpath(entry) in above:
                continue
            known = len(left_out)
            if (inner := _walk(entry.path, above, left_out)).pictures or inner.folders:
                folder.folders.append(inner)
            else:
                left_out[known:] = [entry.path + os.sep]
        # A broken link counts as a picture if it is named like one, and is reported when the pictures are checked.
        elif (os.path.isfile(entry) or not os.path.exists(entry)) and is_picture(entry.path):
            folder.pictures.append(entry.path)
        else:
            left_out.append(entry.path)
    return folder


def _composed(name: str) -> str:
    """macOS may store an accent apart from its letter, where other systems join them."""
    return unicodedata.normalize("NFC", name)
