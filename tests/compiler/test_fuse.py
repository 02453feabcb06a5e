"""Fusion, on kernels that are written by hand."""

import dataclasses

import numpy as np

from wholestep._compiler.expr import Buffer, op
from wholestep._compiler.fuse import fuse
from wholestep._compiler.index import Load, Reduction, new_axis
from wholestep._compiler.plan import Contraction, MapReduce, Store

N = 32


def buffers(count, size=N * N):
    return [Buffer(np.dtype(np.float32), size) for _ in range(count)]


def mapping(result, *sources, transposed=False):
    """result = exp(the sum of the sources). A source of N elements has one for each row."""
    i, j = new_axis(N), new_axis(N)
    total, *others = (Load(x, i if x.size == N else j * N + i if transposed else i * N + j) for x in sources)
    for other in others:
        total = op("add", total, other)
    return MapReduce((i, j), (Store(result, i * N + j, op("exp", total)),), ())


def summing(result, source):
    i, j = new_axis(N), new_axis(N)
    total = Reduction("add", Load(source, i * N + j), (j,))
    return MapReduce((i,), (Store(result, i, total),), ())


def product(result, a, b):
    i, j, k = new_axis(N), new_axis(N), new_axis(N)
    total = Reduction("add", op("mul", Load(a, i * N + k), Load(b, k * N + j)), (k,))
    return Contraction((i, j), (Store(result, i * N + j, total),), (), total)


def written(steps):
    return [set(step.writes) for step in steps]


def test_a_value_that_only_the_next_kernel_needs_stays_in_a_register():
    x, y, z = buffers(3)
    (kernel,) = fuse([mapping(y, x), mapping(z, y)], {z})
    (store,) = kernel.stores
    assert store.buffer is z and store.value is op("exp", op("exp", Load(x, store.index)))


def test_a_value_that_is_kept_is_also_stored():
    x, y, z = buffers(3)
    assert written(fuse([mapping(y, x), mapping(z, y)], {y, z})) == [{y, z}]


def test_a_kernel_that_nothing_needs_is_dropped():
    x, y, z = buffers(3)
    assert written(fuse([product(y, x, x), mapping(z, x)], {z})) == [{z}]


def test_a_map_becomes_the_epilogue_of_a_contraction():
    x, y, z = buffers(3)
    (kernel,) = fuse([product(y, x, x), mapping(z, y)], {z})
    assert isinstance(kernel, Contraction) and kernel.stores[0].value is op("exp", kernel.total)


def test_neither_a_contraction_nor_a_reduction_joins_what_it_sums():
    (x, y, z), (total,) = buffers(3), buffers(1, N)
    assert written(fuse([mapping(y, x), product(z, y, x), summing(total, z)], {total})) == [{y}, {z}, {total}]


def test_a_map_over_rows_joins_the_reduction_of_those_rows():
    (x, y), (totals,) = buffers(2), buffers(1, N)
    (kernel,) = fuse([summing(totals, x), mapping(y, x, totals)], {y})
    assert len(kernel.axes) == 1 and len(kernel.stores[0].inner) == 1 and kernel.writes == (y,)


def test_neighbours_that_read_one_array_share_the_loop():
    x, y, z = buffers(3)
    assert written(fuse([mapping(y, x), mapping(z, x)], {y, z})) == [{y, z}]


def test_a_kernel_that_needs_other_points_of_a_result_stays_apart():
    x, y, z = buffers(3)
    reader = mapping(z, y)
    i, j = reader.axes
    both = Store(z, i * N + j, op("add", Load(y, i * N + j), Load(y, j * N + i)))
    assert written(fuse([mapping(y, x), dataclasses.replace(reader, stores=(both,))], {z})) == [{y}, {z}]


def test_kernels_stay_apart_if_a_third_must_run_between_them():
    x, y, z, w = buffers(4)
    steps = fuse([mapping(y, x), product(z, y, x), mapping(w, y, z)], {w})
    assert written(steps) == [{y}, {w}] and isinstance(steps[1], Contraction)


def test_a_kernel_does_not_overwrite_what_its_partner_reads():
    x, y = buffers(2)
    assert written(fuse([mapping(y, x, transposed=True), mapping(x, y)], {x})) == [{y}, {x}]


def test_a_barrier_stops_a_merge_only_if_that_would_pass_an_earlier_step():
    x, y, z, w = buffers(4)
    first, between, last = mapping(y, x), product(z, x, x), mapping(w, y)
    barred = dataclasses.replace(last, barriers=frozenset([object()]))
    assert written(fuse([first, between, last], {z, w})) == [{w}, {z}]
    assert written(fuse([first, between, barred], {z, w})) == [{y}, {z}, {w}]
    assert written(fuse([between, first, barred], {z, w})) == [{z}, {w}]
