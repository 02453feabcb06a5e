import numpy as np
import pytest

from tests.gpu import cases


@pytest.fixture(autouse=True)
def _same_operands(monkeypatch):
    """A test draws the same operands, whichever tests have run before it."""
    monkeypatch.setattr(cases, "_rng", np.random.default_rng(0))
