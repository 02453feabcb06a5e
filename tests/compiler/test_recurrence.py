import pytest

import wholestep as ws
from tests.compiler.graphs import graph_of, names
from tests.cpu.programs import AVX2, assert_exact, small_integers, with_gradients
from wholestep._backends.cpu.target import cpu_target
from wholestep._compiler.simplify import simplify
from wholestep._graph.control import Scan


def products_in_each_loop(function, *arrays):
    graph = simplify(graph_of(function, *arrays), cpu_target(AVX2))
    return [names(node.primitive.body).count("contract") for node in graph.nodes if isinstance(node.primitive, Scan)]


@pytest.mark.parametrize("reverse", [False, True])
def test_a_recurrent_weight_gets_its_gradient_after_the_loop(reverse):
    def recurrence(w, start, xs):
        def step(h, x):
            h = ws.clip(h @ w.T + x, -2.5, 2.5)
            return h, h

        return ws.scan(step, start, xs, reverse=reverse)[1]

    arrays = small_integers(5, 5), small_integers(3, 5), small_integers(4, 3, 5)
    assert products_in_each_loop(with_gradients(recurrence), *arrays) == [1, 1]
    assert_exact(with_gradients(recurrence), *arrays)


def test_operands_are_not_stacked_where_remat_has_saved_their_memory():
    def total(w, xs):
        wide = ws.remat(lambda x: ws.square(ws.tile(x, (1, 50)) @ w).sum())
        return ws.scan(lambda total, x: (total + wide(x), None), ws.zeros(()), xs)[0]

    arrays = small_integers(100, 40), small_integers(6, 3, 2)
    assert products_in_each_loop(ws.grad(total), *arrays)[-1] == 2
