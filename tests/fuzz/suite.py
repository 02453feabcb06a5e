"""The short form of the fuzzer, which fails a test at the first fault."""

import collections
import math

import pytest

from tests.fuzz.check import check, minimise, report
from tests.fuzz.generate import for_each_program


def fuzz(backend, device, counts, seed, largest_input=math.inf):
    """Check `counts[scale]` programs of each scale, and count the features that they reach.

    A program is left out if an input has more elements than `largest_input`.
    """
    reached = collections.Counter()

    def visit(program):
        if any(x.var.size > largest_input for x in program.inputs):
            return
        outcome = check(program, backend)
        if outcome.kind:
            pytest.fail(report(*minimise(program, outcome, lambda p: check(p, backend)), device), pytrace=False)
        reached.update(outcome.features)

    for scale, count in counts.items():
        for_each_program(visit, count, seed, [scale])
    return reached
