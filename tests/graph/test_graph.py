import dataclasses
import sys

import numpy as np
import pytest

import wholestep as ws
from wholestep import nn, optim
from wholestep._graph.core import Derived, Graph, Node, Value
from wholestep._graph.scalar import Map
from wholestep._graph.text import graph_key, graph_text
from wholestep._graph.verify import MalformedGraph, verify

X = np.ones((2, 2), np.float32)


def graph_of(function, *args):
    graph = ws.jit(function, device="interpreter")._lower(*args).graph
    verify(graph)
    return graph


def chain(x, links):
    for _ in range(links):
        x = -x
    return x


def test_a_graph_a_hundred_thousand_nodes_deep():
    function = ws.jit(ws.value_and_grad(lambda x: chain(x, 100_001)), device="interpreter")
    assert function(np.float32(2)) == (-2, -1)


@pytest.mark.slow
def test_a_graph_a_hundred_thousand_nodes_deep_on_each_device(device):
    assert ws.jit(lambda x: chain(x, 100_001), device=device)(X).tolist() == (-X).tolist()


@pytest.mark.slow
def test_every_link_of_a_very_deep_graph_is_computed_on_the_cpu():
    def count(x, one):  # unlike negations, these cannot cancel on the way to machine code
        for _ in range(50_000):
            x = (x + one) * one
        return x

    assert ws.jit(count, device="cpu")(2 * X, X).tolist() == [[50_002] * 2] * 2


def test_no_transform_recurses_along_the_graph(device):
    def deep(x):
        return ws.scan(lambda c, _: (chain(c, sys.getrecursionlimit() // 2 * 2), None), x, length=2)[0] * x

    assert ws.jit(ws.vmap(ws.jacfwd(ws.grad(deep))), device=device)(X[0]).tolist() == [2, 2]


def test_the_work_of_tracing_and_printing_is_linear_in_the_size_of_the_model():
    def calls(blocks):
        def step(state, x):
            return state.apply_gradients(ws.grad(lambda model: model(x).sum())(state.model))

        model = nn.Sequential(*(nn.Sequential(nn.Linear(2, 2), nn.ReLU()) for _ in range(blocks)))
        state, events = ws.TrainState.create(model, optim.adam(0.1)), []
        sys.setprofile(lambda *event: events.append(None))
        try:
            graph_text(ws.jit(step, device="interpreter", donate=0)._lower(state, X).graph)
        finally:
            sys.setprofile(None)
        return len(events)

    calls(1)  # imports
    small, medium, large = calls(2), calls(4), calls(40)
    assert large - small < 1.05 * (medium - small) * 19


def test_a_graph_holds_only_what_its_outputs_need():
    assert graph_text(graph_of(lambda x, y: (ws.exp(y), -x)[1], X, X)).splitlines() == [
        "graph(v0: float32[2,2], v1: float32[2,2]):",
        "  v2: float32[2,2] = neg(v0)",
        "  return v2",
    ]


def test_a_loop_keeps_a_carry_only_if_something_needs_it():
    def function(x):
        def step(carry, row):
            wanted, feeding, idle = carry
            return (wanted + feeding, ws.sin(feeding), ws.cos(idle) + row), ws.exp(row)

        return ws.scan(step, (x[0], x[0], x[0]), x)[0][0]

    text = graph_text(graph_of(function, X))
    assert ["sin" in text, "cos" in text, "exp" in text] == [True, False, False]
    assert "carries=2" in text


@pytest.mark.parametrize("spell", [graph_text, graph_key])
def test_the_text_tells_apart_whatever_computes_differently(spell):
    def looped(op, reverse=False):
        return lambda x: ws.scan(lambda c, row: (op(c, row), c), x[0], x, reverse=reverse)

    functions = [
        *(lambda x, c=c: x * c for c in (0.0, -0.0, 1.0, 1 + 2**-23, float("nan"), float("inf"))),
        *(lambda x, axis=axis: x.sum(axis) for axis in (0, 1)),
        *(lambda x, dtype=dtype: x.astype(dtype) for dtype in (ws.float16, ws.bfloat16)),
        *(lambda x: x - x.T, lambda x: x.T - x, lambda x: (x, -x), lambda x: (-x, x)),
        *(looped(ws.add), looped(ws.subtract), looped(ws.add, reverse=True)),
        *(lambda x, f=f: ws.cond(x[0, 0] > 0, ws.sin, f, x) for f in (ws.cos, ws.exp)),
    ]
    texts = [spell(graph_of(function, X)) for function in functions]
    assert len(set(texts)) == len(functions)
    assert texts == [spell(graph_of(function, X)) for function in functions]


def test_each_node_names_the_users_line_and_what_it_is_the_derivative_of():
    def function(x):
        return ws.tree.map(ws.sqrt, [x])[0]

    graph = graph_of(ws.grad(function), np.float32(1))
    origins = {node.primitive.op: node.origin for node in graph.nodes if isinstance(node.primitive, Map)}
    line = function.__code__.co_firstlineno + 1
    assert (origins["sqrt"], origins["div"]) == ((__file__, line, "forward"), (__file__, line, "backward"))
    assert isinstance(origins["div"], Derived)
    assert origins["div"].of == Map("sqrt")


def test_the_verifier_finds_each_kind_of_fault():
    graph = graph_of(lambda x: ws.exp(-x), X)
    first, second = graph.nodes
    stray = Value((3,), X.dtype)
    faults = {
        "nothing before it defines": dataclasses.replace(graph, nodes=(second, first)),
        "defined already": dataclasses.replace(graph, nodes=(first, first, second)),
        "returns a value": dataclasses.replace(graph, nodes=(first,)),
        "cannot take": Graph(graph.inputs, (dataclasses.replace(first, primitive=Map("not")),), ()),
        "does not give": Graph(graph.inputs, (Node(first.primitive, first.inputs, (stray,), first.origin),), ()),
    }
    for message, faulty in faults.items():
        with pytest.raises(MalformedGraph, match=message):
            verify(faulty)
