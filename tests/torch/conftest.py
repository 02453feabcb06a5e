import importlib.util
import os

import pytest

# These files import PyTorch at their top. Its absence leaves them out, except in CI.
collect_ignore_glob = [] if os.environ.get("CI") or importlib.util.find_spec("torch") else ["*"]


@pytest.fixture(autouse=True)
def _one_thread(torch):
    torch.manual_seed(0)
