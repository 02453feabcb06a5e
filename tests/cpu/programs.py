"""Programs that between them use every CPU schedule, on small integers, so that float32 gives exact answers."""

import numpy as np

import wholestep as ws
from wholestep import nn
from wholestep._backends import devices
from wholestep._backends.cpu.backend import CpuBackend
from wholestep._backends.cpu.processor import Processor
from wholestep._backends.cpu.schedule import cpu_plan
from wholestep._compiler import arena

AVX2 = Processor("x86_64-unknown-linux-gnu", "haswell", "+avx,+avx2,+fma")


def small_integers(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).integers(-2, 3, shape).astype(dtype)


def lowered(function, *arguments, donate=()):
    return ws.jit(function, device="interpreter", donate=donate)._lower(*arguments)


def arena_bytes(program):
    """The scratch memory that all threads share, for a fixed processor."""
    plan = cpu_plan(program.graph, program.donated, AVX2)
    return arena.place(plan.steps, arena.scratch(plan))[1]


def copies(program):
    return tuple(np.array(x) for x in program.inputs)


def reference(program):
    return devices.backend("interpreter").compile(program.graph, program.donated).run(copies(program))


def assert_exact(function, *arguments, processor=None, donate=()):
    """Runs with guard bytes round every buffer, compares with NumPy, and returns the kinds of code that ran."""
    program = lowered(function, *arguments, donate=donate)
    executable = CpuBackend(processor, guard=True).compile(program.graph, program.donated)
    for actual, expected in zip(executable.run(copies(program)), reference(program), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)
    return executable.features


def with_gradients(function):
    """The result, and the gradients of a weighted sum of it."""

    def both(*arguments):
        result, pull_back = ws.vjp(function, *arguments)
        weights = ws.arange(result.size).reshape(result.shape) % 3 - 1
        return result, pull_back(weights.astype(result.dtype))

    return both


def tour():
    """One program with a stage, edge tiles of both forms, a scatter, a loop, a guard and every polynomial."""

    def function(images, filters, weights, table, rows, angles):
        def network(filters, weights):
            pooled = nn.max_pool2d(nn.relu(nn.conv2d(images, filters, padding=1)), 2)
            return pooled.reshape(len(images), -1) @ weights.T

        bags = with_gradients(lambda table: nn.embedding_bag(rows, table, mode="sum"))(table)
        running = ws.scan(lambda total, row: (total + row, total.max()), table[0], table)
        curves = [f(angles) for f in (ws.exp, ws.log, ws.tanh, nn.gelu, ws.sin, ws.round, lambda x: x.astype(ws.uint8))]
        return with_gradients(network)(filters, weights), bags, running, table.T + 1, curves

    rows = np.random.default_rng(0).integers(0, 19, (23, 5))
    arrays = small_integers(32, 3, 14, 14), small_integers(19, 3, 3, 3), small_integers(10, 19 * 49)
    return lowered(function, *arrays, small_integers(19, 37), rows, np.linspace(0.1, 9, 45, dtype=np.float32))


def assert_like_reference(outputs, program):
    for actual, expected in zip(outputs, reference(program), strict=True):
        is_whole = (expected == np.round(expected)).all()
        np.testing.assert_allclose(actual, expected, rtol=0 if is_whole else 2e-6, atol=0 if is_whole else 1e-7)
