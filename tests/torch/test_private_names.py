"""A new release of PyTorch may change its private names, so only one file uses them."""

import re
from pathlib import Path

import wholestep

PRIVATE = re.compile(r"(?<![\w.])torch(\.\w+)*(\.| import (\w+, )*)_[a-zA-Z]")


def test_only_one_file_reaches_into_pytorchs_private_modules():
    users = [path.name for path in Path(wholestep.__file__).parent.rglob("*.py") if PRIVATE.search(path.read_text())]
    assert users == ["_private.py"]
