"""The short form of the fuzzer, which fails a test at the first fault."""

import collections

import pytest

from tests.fuzz.check import check, minimise, report
from tests.fuzz.generate import for_each_program


def fuzz(backend, device, counts, seed):
    """Check `counts[scale]` programs of each scale, and count the features that they reach."""
    reached = collections.Counter()

    def visit(program):
        outcome = check(program, backend)
        if outcome.kind:
            pytest.fail(report(*minimise(program, outcome, lambda p: check(p, backend)), device), pytrace=False)
        reached.update(outcome.features)

    for scale, count in counts.items():
        for_each_program(visit, count, seed, [scale])
    return reached
