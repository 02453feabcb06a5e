"""Random programs that begin with a convolution which the CPU computes in a way of its own."""

import random
from unittest import mock

import pytest

from tests.fuzz import moves
from tests.fuzz.check import check, open_backend, report
from tests.fuzz.generate import build
from wholestep._compiler.rewrites import padding, winners, winograd


@pytest.mark.slow
@pytest.mark.parametrize(
    "move, module, names",
    [
        (moves.wide_convolution, winograd, ["transformed"]),
        (moves.padded_convolution, padding, ["without_zeros"]),
        (moves.pooled_convolution, winners, ["_filters_gradient", "_images_gradient"]),
    ],
    ids=["winograd", "padding", "winners"],
)
def test_the_fuzzer_reaches_the_rewrite_and_finds_no_fault(move, module, names, monkeypatch):
    spies = {name: mock.Mock(wraps=getattr(module, name)) for name in names}
    for name, spy in spies.items():
        monkeypatch.setattr(module, name, spy)
    for seed in range(8):
        program = build(random.Random(seed), "odd", [move, moves.activation])
        outcome = check(program, open_backend("cpu"))
        assert not outcome.kind, report(program, outcome, "cpu")
    assert [name for name, spy in spies.items() if not spy.called] == []
