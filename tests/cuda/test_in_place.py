"""Loops that update their carries in place, on the emulator."""

import pytest

from tests.transforms.test_in_place import BUFFER, UPDATES, assert_small_and_right, looped


@pytest.mark.slow
@pytest.mark.parametrize("name", ["swap", "fixed slice", "cache", "switch", "nested scan", "while"])
def test_an_update(name, cuda):
    assert_small_and_right(looped(UPDATES[name]), BUFFER, device=cuda)
