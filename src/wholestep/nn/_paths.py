"""Patterns over dotted paths, for freezing and for the masks of optimisers."""

import difflib
import fnmatch
from collections.abc import Iterable, Sequence

from wholestep._base.errors import ArgumentError, NotFoundError


def select(operation: str, paths: Sequence[str], patterns: Iterable[str]) -> set[str]:
    """The paths that a pattern names, or that lie below one. `*` stands for any text, dots included.

    A pattern that selects nothing raises `NotFoundError`, since it is most likely misspelt.
    """
    selected: set[str] = set()
    for pattern in patterns:
        if not (found := matching(operation, paths, pattern)):
            raise not_found(operation, pattern, paths)
        selected.update(found)
    return selected


def matching(operation: str, paths: Sequence[str], pattern: str) -> list[str]:
    """`select` for one pattern, which may select nothing."""
    if not isinstance(pattern, str):
        raise ArgumentError(f"{operation} takes dotted paths such as 'blocks.0.weight', got {pattern!r}.")
    return [path for path in paths if fnmatch.fnmatchcase(path + ".", pattern + ".*")]


def not_found(operation: str, wanted: str, paths: Sequence[str]) -> NotFoundError:
    nearest = ", ".join(difflib.get_close_matches(wanted, paths, n=4, cutoff=0))
    remedy = f"The nearest are {nearest}." if paths else "The tree has no arrays."
    return NotFoundError(f"{operation} found no path that matches {wanted!r}. {remedy}")
