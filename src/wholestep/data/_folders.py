"""Finds the four IDX files of a data set in a folder, under the names and layouts that people have."""

import re
from collections import defaultdict
from pathlib import Path

from wholestep._base.errors import ArgumentError, MissingFileError

FILES = ("train-images-idx3-ubyte", "train-labels-idx1-ubyte", "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte")

_NAME = re.compile(r"([^.].*?)??(train|t10k|test)[-_.](images|labels)[-_.]idx\d(?:[-_.][a-z]+)?(?:\.gz)?", re.I)
_ROLES = (("train", "images"), ("train", "labels"), ("test", "images"), ("test", "labels"))
# The folder itself, then one level down, then torchvision's `MNIST/raw`.
_PLACES = ("*", "*/*", "*/raw/*")


def holds_idx_files(folder: Path) -> bool:
    """Whether `find_idx_files` would find any of the four files."""
    return any(_NAME.fullmatch(path.name) and path.is_file() for place in _PLACES for path in folder.glob(place))


def find_idx_files(folder: Path) -> list[Path]:
    """The paths of training images, training labels, test images and test labels, in that order."""
    sets: dict[tuple[Path, str], dict[tuple[str, str], Path]] = defaultdict(dict)
    for place in _PLACES:
        # Sorted, a file comes before its `.gz`, and is the quicker to read.
        for path in sorted(folder.glob(place)):
            if (found := _NAME.fullmatch(path.name)) and path.is_file():
                # Some archives unpack each file into a folder of the file's own name.
                home = path.parent.parent if _NAME.fullmatch(path.parent.name) else path.parent
                role = ("train" if found[2].lower() == "train" else "test", found[3].lower())
                sets[home, found[1] or ""].setdefault(role, path)
        whole = [files for files in sets.values() if len(files) == len(_ROLES)]
        if len(whole) == 1:
            return [whole[0][role] for role in _ROLES]
        if whole:
            firsts = ", ".join(str(files[_ROLES[0]].relative_to(folder)) for files in whole)
            raise ArgumentError(f"{folder} holds several data sets ({firsts}). Name a folder that holds one.")
    (home, _), nearest = max(sets.items(), key=lambda item: len(item[1]), default=((folder, ""), {}))
    missing = ", ".join(name for name, role in zip(FILES, _ROLES, strict=True) if role not in nearest)
    raise MissingFileError(f"{home} lacks {missing}. A folder of IDX data needs all four files, gzipped or not.")
