import itertools

import numpy as np
import pytest

from wholestep._compiler.chunking import cut_into_chunks
from wholestep._compiler.index import new_axis


@pytest.mark.parametrize("wanted", [2, 3, 7, 64, 5000])
@pytest.mark.parametrize("shape", [(1024,), (1009,), (2, 509), (3, 5, 67), (97, 11)])
def test_chunks_cover_each_term_once_and_are_about_as_many_as_wanted(shape, wanted):
    visits, count = np.zeros(shape, int), 0
    for chunks in cut_into_chunks(tuple(map(new_axis, shape)), wanted):
        for *outer, chunk in itertools.product(*map(range, chunks.shape)):
            start = chunks.start + chunk * chunks.length
            assert start + chunks.length <= chunks.axis.size
            visits[(*outer, slice(start, start + chunks.length))] += 1
            count += 1
    assert (visits == 1).all()
    assert count > 1 and min(wanted, visits.size) / 2 <= count <= 2 * wanted


def test_a_length_that_leaves_no_remainder_is_preferred():
    (chunks,) = cut_into_chunks((new_axis(1000),), 7)
    assert chunks.length * chunks.number == 1000
