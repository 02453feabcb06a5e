"""Each primitive's rules, against its own NumPy definition."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose

from wholestep._graph import derivatives
from wholestep._graph.batching import batch_function
from wholestep._graph.contraction import Conv, Dot
from wholestep._graph.core import Value, evaluate, trace
from wholestep._graph.indexing import Check, Gather, Scatter
from wholestep._graph.movement import Broadcast, Concat, Pad, Reshape, SetSlice, Slice, Transpose
from wholestep._graph.partials import PARTIALS
from wholestep._graph.reduction import Argsort, Cumulate, Reduce
from wholestep._graph.scalar import SCALAR_OPS, Bitcast, Cast, Map
from wholestep._graph.text import primitive_text
from wholestep._graph.verify import verify


def real(*shape):
    return lambda rng: rng.normal(size=shape)


def positive(*shape):
    return lambda rng: rng.uniform(0.5, 2, shape)


def index(below, *shape):
    return lambda rng: rng.integers(0, below, shape)


def scalar_case(op):
    operand = positive(5) if op in ("sqrt", "log", "log1p", "pow") else real(5)
    operands = [operand if "f" in SCALAR_OPS[op].kinds else index(9, 5)] * SCALAR_OPS[op].arity
    return Map(op), *([lambda rng: rng.random(5) < 0.5, *operands[1:]] if op == "select" else operands)


def convolution_cases(*parameters):
    output = Conv("output", *parameters)
    x, w, y = real(*output.input_shape), real(*output.weight_shape), real(*output.output_shape)
    return [(output, x, w), (Conv("input", *parameters), y, w), (Conv("weight", *parameters), x, y)]


CASES = [
    *map(scalar_case, SCALAR_OPS),
    (Cast(np.dtype(np.int32)), real(3)),
    (Bitcast(np.dtype(np.int64)), real(3)),
    (Broadcast((2, 3, 4)), real(1, 3, 1)),
    (Reshape((3, 2)), real(2, 3)),
    (Transpose((1, 2, 0)), real(2, 3, 4)),
    (Slice((1, 4), (2, -2), (2, 3)), real(5, 5)),
    (Pad((1, 4), (2, -2), (5, 5)), real(2, 3)),
    (SetSlice((1, 4), (2, -2)), real(5, 5), real(2, 3)),
    (Concat(1), real(2, 1), real(2, 0), real(2, 3)),
    *((Reduce(op, axes), real(2, 3, 4)) for op in ("add", "mul", "max", "min") for axes in [(1,), (0, 2)]),
    (Reduce("mul", (1,)), lambda rng: rng.normal(size=(3, 3)) * np.tri(3)),
    (Reduce("mul", (1,)), real(2, 0)),
    *((Cumulate(op, 1, reverse), real(2, 5)) for op in ("add", "mul") for reverse in (False, True)),
    (Cumulate("mul", 0), lambda rng: rng.normal(size=5) * [1, 0, 1, 0, 1]),
    (Argsort(), real(2, 5)),
    (Dot(), real(2, 3), real(3, 4)),
    (Dot(), real(2, 4, 3), real(2, 3, 1)),
    (Dot(), real(2, 0), real(0, 3)),
    *convolution_cases((2, 4, 6, 5), (6, 2, 3, 2), (2, 1), ((1, 0), (2, 1)), (1, 2), 2),
    *convolution_cases((1, 2, 7), (3, 2, 2), (3,), ((0, 0),), (1,), 1),
    (Gather(), real(3, 2), index(3, 2, 4)),
    (Gather(), real(3, 2, 2), index(3), index(2)),
    *((Scatter(mode), real(3, 2), real(2, 4, 2), index(3, 2, 4)) for mode in ("set", "add")),
    *((Scatter(mode), real(3, 2), real(7), index(3, 7), index(2, 7)) for mode in ("set", "add")),
    (
        Scatter("set"),
        real(9, 8),
        real(6),
        lambda rng: np.int32([1, 9, 8, 1, 1, 0]),
        lambda rng: np.int32([2, 3, 3, 2, 4, 2]),
    ),
    (Check(0, 4, "{value}"), index(4, 3)),
]
every_case = pytest.mark.parametrize("case", CASES, ids=lambda case: primitive_text(case[0])[:40])


def value(host):
    return Value(np.shape(host), np.asarray(host).dtype, np.asarray(host))


def test_every_floating_scalar_operation_has_a_derivative():
    assert PARTIALS.keys() == {name for name, op in SCALAR_OPS.items() if "f" in op.kinds and not op.compares}


@every_case
def test_derivatives_match_finite_differences_to_second_order_and_transpose_each_other(case):
    (primitive, *makers), rng = case, np.random.default_rng(0)
    point = [np.asarray(make(rng)) for make in makers]

    def first(*inputs):
        return [primitive(*inputs)]

    def second(*inputs):
        (y,), pullback = derivatives.vjp(first, inputs, floating)
        return [bar for bar in pullback([Map("sin")(y)]) if bar is not None]

    floating, result = [x.dtype.kind == "f" for x in point], primitive(*map(value, point))
    assert result.type == (result.data.shape, result.data.dtype)
    if result.dtype.kind != "f":
        assert derivatives.jvp(first, list(map(value, point)), list(map(value, point)))[1] == [None]
        return
    for function, moved in itertools.product([first, second], np.flatnonzero(floating)):
        direction, active = rng.normal(size=point[moved].shape), [i == moved for i in range(len(point))]

        def at(step, moved=moved, direction=direction):
            return [value(x + step * direction if i == moved else x) for i, x in enumerate(point)]

        outputs, dots = derivatives.jvp(function, at(0), [value(direction) if flag else None for flag in active])
        dots = [0 if dot is None else dot.data for dot in dots]
        for dot, after, before in zip(dots, function(*at(1e-6)), function(*at(-1e-6)), strict=True):
            assert_allclose(dot, (after.data - before.data) / 2e-6, rtol=1e-6, atol=1e-7)
        cotangents = [rng.normal(size=y.shape) for y in outputs]
        bar = derivatives.vjp(function, at(0), active)[1](list(map(value, cotangents)))[moved]
        forward = sum(np.sum(dot * cotangent) for dot, cotangent in zip(dots, cotangents, strict=True))
        assert_allclose(0 if bar is None else np.sum(bar.data * direction), forward, rtol=1e-10, atol=1e-12)


@every_case
def test_batching_any_of_the_inputs_matches_a_loop(case):
    (primitive, *makers), rng, size = case, np.random.default_rng(1), 3
    for batched in filter(any, itertools.product([False, True], repeat=len(makers))):
        pairs = list(zip(makers, batched, strict=True))
        columns = [[make(rng) for _ in range(size)] if has else [make(rng)] * size for make, has in pairs]
        inputs = [value(np.stack(column) if has else column[0]) for column, has in zip(columns, batched, strict=True)]

        def mapped(*values, batched=batched):
            return batch_function(lambda *one: [primitive(*one)], values, batched, size)[0]

        expected = [evaluate(primitive, list(map(np.asarray, row)))[0] for row in zip(*columns, strict=True)]
        assert_allclose(mapped(*inputs)[0].data, expected, rtol=1e-12, atol=1e-12, err_msg=str(batched))
        verify(trace(mapped, [x.type for x in inputs])[0])


def test_a_convolution_is_the_sum_that_defines_it():
    rng = np.random.default_rng(2)
    x, w = rng.normal(size=(2, 4, 9)), rng.normal(size=(6, 2, 3))
    padded, expected = np.pad(x, [(0, 0), (0, 0), (2, 1)]), np.zeros((2, 6, 3))
    for n, out, place, channel, tap in np.ndindex(2, 6, 3, 2, 3):
        expected[n, out, place] += padded[n, out // 3 * 2 + channel, place * 3 + tap * 2] * w[out, channel, tap]
    assert_allclose(Conv("output", x.shape, w.shape, (3,), ((2, 1),), (2,), 2).evaluate(x, w), expected)


def test_indices_are_clamped_and_the_last_write_wins():
    x, places = np.array([10, 20, 30]), np.array([-5, 9, 2])
    assert Gather().evaluate(x, places).tolist() == [10, 30, 30]
    assert Scatter("set").evaluate(x, np.array([1, 2, 3]), places).tolist() == [1, 20, 3]
    assert Scatter("add").evaluate(x, np.array([1, 2, 3]), places).tolist() == [11, 20, 35]


def test_operations_that_c_leaves_undefined_are_defined():
    floats = np.array([np.nan, -np.inf, 1e30, -2.9, 2.9])
    assert evaluate(Cast(np.dtype(np.int8)), [floats])[0].tolist() == [0, -128, 127, -2, 2]
    assert evaluate(Cast(np.dtype(np.uint64)), [floats])[0].tolist() == [0, 0, 2**64 - 1, 0, 2]
    a, b = np.int8([-7, 7, -128, 1]), np.int8([2, 0, -1, 8])
    results = {op: evaluate(Map(op), [a, b])[0].tolist() for op in ("div", "rem", "shl")}
    assert results == {"div": [-3, 0, -128, 0], "rem": [-1, 0, 0, 1], "shl": [-28, 7, 0, 0]}
