"""The shape of the benchmark's plans, which shows a lost fusion or a lost vector without any timing.

The processor is fixed, so that the figures are the same on every machine. Lower them when the compiler improves.
"""

import functools
import re

import numpy as np
import pytest

import wholestep as ws
from benchmarks import workloads
from tests.cpu.programs import AVX2, assert_exact, lowered, small_integers
from wholestep import nn
from wholestep._backends.cpu.build import Build
from wholestep._backends.cpu.steps import Local, Stage
from wholestep._base import memory
from wholestep._compiler import arena
from wholestep._compiler.plan import Kernel
from wholestep._compiler.text import loops_text


@functools.cache
def built(name):
    step, state, batch = workloads.build(name)
    program = step._lower(state, *batch)
    return Build(program.graph, program.donated, AVX2)


@pytest.mark.parametrize(
    "name, kernels, arena_bytes",
    [
        ("tiny", 23, 7_552),
        ("mlp", 21, 402_688),
        ("cnn", 58, 11_278_656),
        ("nnue", 34, 39_322_880),
        pytest.param("linear-full", 17, 2_099_136, marks=pytest.mark.slow),
        pytest.param("gpt", 245, 39_135_744, marks=pytest.mark.slow),
    ],
)
def test_kernel_counts_and_arena_sizes_do_not_grow(name, kernels, arena_bytes):
    build = built(name)
    _, size = arena.place(build.plan.steps, [b for b in build.module.scratch if not isinstance(b, Local)])
    assert len(build.plan.kernels) <= kernels
    assert size <= arena_bytes


def test_nearly_all_of_the_cnn_is_cut_for_64_threads():
    build, shared, rest = built("cnn"), 0, 0
    for step in build.plan.steps:
        if isinstance(step, Stage):
            tasks, flops = step.chunks, step.count * sum(kernel.flops for kernel in step.body)
        else:
            tasks, flops = (build.module.scheduled[step].tasks, step.flops) if isinstance(step, Kernel) else (1, 0)
        shared, rest = (shared + flops, rest) if tasks >= 64 else (shared, rest + flops)
    assert rest < shared / 200


def test_the_sums_of_a_row_run_on_vectors_inside_a_stage():
    x, w = np.zeros((768, 128), np.float32), np.zeros((128, 128), np.float32)
    program = lowered(lambda x, w: nn.softmax(nn.layer_norm(x, 128) @ w, -1), x, w)
    build = Build(program.graph, program.donated, AVX2)
    (stage,) = (step for step in build.plan.steps if isinstance(step, Stage))
    loops = "\n".join(loops_text(build.module.scheduled[kernel].statements) for kernel in stage.body)
    assert len(re.findall(r"(add|max)_lanes", loops)) == 4  # the mean, the variance, the greatest and the total


def loops_of(function, *arrays, processor=AVX2):
    build = Build(lowered(function, *arrays).graph, {}, processor)
    return {kernel: loops_text(code.statements) for kernel, code in build.module.scheduled.items()}


def test_a_stage_does_not_cut_the_vectors_of_column_sums():
    def function(x):
        mean = x.mean(axis=(0, 1))
        return mean, (x * x).sum(axis=(0, 1)) - mean

    images = np.zeros((8, 3001, 65), np.float32)
    assert all(kernel.axes[-1].size == 65 for kernel in loops_of(lambda x: function(x[:, 1:]), images))


def test_a_vector_that_many_rows_read_across_its_layout_is_copied_once():
    arrays = small_integers(49, 32), small_integers(128, 1568)
    *_, product = loops_of(flattened_product := lambda x, w: w @ x.T.reshape(-1), *arrays)
    assert {load.index.stride(*load.index.axes - set(product.axes)) for load in product.loads} == {1}
    assert_exact(flattened_product, *arrays)


@pytest.mark.parametrize("terms", [1024, 1025])
def test_a_product_of_few_rows_reads_each_row_of_its_matrix_whole(terms):
    program = lowered(nn.linear, np.zeros((4, terms), np.float32), np.zeros((1024, terms), np.float32))
    (kernel,) = Build(program.graph, program.donated, AVX2).plan.kernels
    assert kernel.total.count == terms


def test_a_large_transposing_copy_is_not_merged_into_the_pooling_before_it():
    def function(x, w):
        return x.max(axis=2).transpose(0, 2, 1).reshape(len(x), -1) @ w

    kernels = loops_of(function, small_integers(8, 49, 4, 32), small_integers(1568, 16))
    (pooling,) = (kernel for kernel in kernels if "max" in kernels[kernel])
    assert [store.index.stride(pooling.axes[-1]) for store in pooling.stores] == [1]


def test_large_arrays_start_on_a_cache_line():
    step = ws.jit(lambda x: (x + 1, x * 2), device="cpu", donate=0)
    for size in range(5000, 5024, 4):
        made = ws.asarray(np.ones(size, np.float32))
        arrays = [made, *step(ws.arange(size, dtype=ws.float32))]
        assert [np.asarray(x).ctypes.data % memory.LINE for x in arrays] == [0, 0, 0]
