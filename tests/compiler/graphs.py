"""Making graphs for one pass to work on, and running the compiler's own primitives on NumPy to check its result."""

import numpy as np

import wholestep as ws
from wholestep._compiler.primitives import (
    Assemble,
    Contract,
    OptimizationBarrier,
    ParallelScan,
    Relayout,
    TileTransform,
    Verify,
    Window,
)
from wholestep._graph.core import all_nodes, evaluate, trace
from wholestep._graph.scalar import Map
from wholestep._graph.text import primitive_text


def graph_of(function, *arrays):
    """The graph of a function of arrays, which returns one array or a tuple of them."""

    def flat(*values):
        return [y._value for y in ws.tree.leaves(function(*map(ws.Array, values)))]

    graph, captured = trace(flat, [ws.asarray(x)._value.type for x in arrays])
    assert not captured
    return graph


def name_of(node):
    return primitive_text(node.primitive).partition("[")[0]


def names(graph):
    """The name of each node, nested ones included."""
    return [name_of(node) for node in all_nodes(graph)]


def arithmetic(graph):
    return [node.primitive.op for node in all_nodes(graph) if isinstance(node.primitive, Map)]


def run(graph, *arrays):
    data = dict(zip(graph.inputs, arrays, strict=True))
    for node in graph.nodes:
        results = _evaluate(node.primitive, [data[x] for x in node.inputs])
        assert [(y.shape, y.dtype) for y in results] == [y.type for y in node.outputs]
        data.update(zip(node.outputs, results, strict=True))
    return [data[y] for y in graph.outputs]


def assert_same_results(before, after, *arrays):
    for found, expected in zip(run(after, *arrays), run(before, *arrays), strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)


def _evaluate(primitive, inputs):
    x = inputs[0] if inputs else None
    match primitive:
        case Window(shape, offsets, matrix):
            point = np.indices(shape)
            source = tuple(at + np.tensordot(np.int64(row), point, 1) for at, row in zip(offsets, matrix, strict=True))
            assert all((index >= 0).all() for index in source)
            return [np.broadcast_to(x[source], shape)]
        case Contract(summed):
            return [np.asarray((x * inputs[1]).sum(axis=tuple(range(-summed, 0))))]
        case TileTransform(axes, matrices):
            for axis, matrix in zip(axes, matrices, strict=True):
                x = np.moveaxis(np.tensordot(np.array(matrix, x.dtype), x, (1, axis)), 0, axis)
            return [x]
        case ParallelScan(body=body, constants=constants, grid=grid):
            rows = [run(body, *inputs[:constants], *(xs[at] for xs in inputs[constants:])) for at in np.ndindex(grid)]
            return [np.reshape(ys, (*grid, *ys[0].shape)) for ys in zip(*rows, strict=True)]
        case Assemble(shape, regions, disjoint):
            whole = np.zeros(shape, x.dtype)
            for place, (region, piece) in enumerate(zip(regions, inputs, strict=True)):
                spans = zip(region.starts, region.steps, region.shape, strict=True)
                part = tuple(slice(start, start + step * size, step) for start, step, size in spans)
                whole[part] = piece if place < disjoint else whole[part] + piece
            return [whole]
        case Verify(check):
            check.evaluate(np.stack(inputs[1:]))
            return [x]
        case OptimizationBarrier() | Relayout():
            return [x]
    return evaluate(primitive, inputs)
