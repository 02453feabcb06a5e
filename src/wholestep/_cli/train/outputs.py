"""Checking, before any training, that the files which a command is to write can be written and destroy nothing."""

import os
import stat
import tempfile
from collections.abc import Callable
from pathlib import Path

from wholestep._base.errors import ArgumentError, StorageError
from wholestep._base.settings import home_dir
from wholestep.train import _folder, _lock


def require_writable(path: Path, option: str) -> None:
    """Find out now, and not after the training, that a file cannot be written."""
    target = Path(os.path.realpath(path))
    try:
        if target.exists() and not target.is_file():
            raise ArgumentError(f"{option} needs the name of a file, but {path} is not one. Add a file name.")
        with tempfile.TemporaryFile(dir=target.parent):
            return
    except FileNotFoundError:
        raise StorageError(f"Cannot write {option} {path}: there is no folder {target.parent}. Create it.") from None
    except OSError as error:
        raise StorageError(f"Cannot write {option} {path}: {error.strerror}. Choose another place.") from None


def require_replaceable(path: Path, option: str, kind: str, is_of_kind: Callable[[Path], bool]) -> None:
    """An output may replace only an earlier one of its `kind`, and not one that a checkpoint or the tracker owns."""
    target = Path(os.path.realpath(path))
    try:
        if _folder.holds(target) or target.name == _lock.LOCK_FILE:
            lost = "a file of a checkpoint"
        elif not target.exists() or not target.stat().st_size:
            return
        elif not is_of_kind(target):
            lost = f"a file that is not {kind}"
        elif target.is_relative_to(os.path.realpath(home_dir())) and not target.stat().st_mode & stat.S_IWUSR:
            lost = "an artifact in the tracker's store"  # which keeps them read-only
        else:
            return
    except OSError as error:
        raise StorageError(f"Cannot check what {option} {path} would replace: {error.strerror}.") from None
    raise ArgumentError(f"{option} {path} would replace {lost}. Choose another name.")
