"""Each opening of the fuzzer leads to the code that it is there for, and the results agree with float64."""

import random

import pytest

from tests.fuzz import moves, openings
from tests.fuzz.check import check, open_backend, report
from tests.fuzz.generate import opened
from wholestep._backends.cpu import running, splitting, staging
from wholestep._backends.cpu.processor import host
from wholestep._compiler import sparsity
from wholestep._compiler.rewrites import attention, pairs, recurrence, sorting

PROGRAMS = 4


def always(result):
    return True


# Each has a function to watch, and a test of its result.
REACHED = {
    openings.top_of_long_rows: (sorting, "_from_best_groups", always),
    openings.sort_of_long_rows: (sorting, "_radix_sort", always),
    openings.running_total: (running, "schedule", always),
    openings.few_rows_of_a_table: (sparsity, "_RowUpdate", always),
    openings.recurrent_layer: (recurrence, "_for_all_iterations", always),
    openings.prime_batch: (staging, "_best_cut", lambda cut: cut and cut.left),
    openings.few_rows_times_a_large_matrix: (splitting, "_streams_across_rows", bool),
    openings.product_of_pairs: (pairs, "_paired", always),
    moves.attention: (attention, "_Blocks", always),
}


@pytest.mark.slow
@pytest.mark.parametrize("opening", openings.OPENINGS, ids=lambda opening: opening.__name__)
def test_an_opening_reaches_its_rewrite_and_finds_no_fault(opening, monkeypatch):
    if opening is openings.product_of_pairs and not host().multiplies_bfloat16:
        pytest.skip("needs bfloat16 instructions; `test_targets.py` emulates them")
    module, name, counts = REACHED[opening]
    results, function = [], getattr(module, name)

    def watched(*arguments, **options):
        results.append(function(*arguments, **options))
        return results[-1]

    monkeypatch.setattr(module, name, watched)
    for rng in map(random.Random, range(PROGRAMS)):
        program = opened(rng, opening, [rng.choice(moves.MOVES)])
        outcome = check(program, open_backend("cpu"))
        assert not outcome.kind, report(program, outcome, "cpu")
    assert any(map(counts, results))
