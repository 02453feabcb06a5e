"""Whose a module is. Code and classes that belong to no library that we know are the user's, wherever they lie."""

import functools
import os
import sys
from typing import Any

_LIBRARIES = frozenset(["wholestep", "numpy", "optree", "ml_dtypes", "lazy_loader", "llvmlite", "torch"])
_STANDARD_FOLDER = os.path.dirname(os.__file__)


def is_ours(module: Any) -> bool:
    return package_of(module) == "wholestep"


def is_users(module: Any) -> bool:
    package = package_of(module)
    return not (package in _LIBRARIES or package.startswith("namedtuple_") or is_standard(package))


def is_installed(file: str) -> bool:
    """Whether a file belongs to a package that was installed, and is not being worked on."""
    return not {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep))


def package_of(module: Any) -> str:
    """`module` is a `__name__` or a `__module__`, which need not be a string."""
    return module.partition(".")[0] if isinstance(module, str) else ""


@functools.cache
def is_standard(package: str) -> bool:
    """A script of the user's may have the name of a standard module, such as `code` or `trace`."""
    file = getattr(sys.modules.get(package), "__file__", None) or _STANDARD_FOLDER
    return package in sys.stdlib_module_names and (file.startswith(_STANDARD_FOLDER) or not file.endswith(".py"))
