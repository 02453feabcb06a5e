"""A convolution of a backward pass has exact zeros if its result is compared, and only then."""

import pytest

import wholestep as ws
from tests.compiler.graphs import graph_of
from tests.cpu.programs import lowered
from wholestep import nn, optim
from wholestep._compiler.compared import mark_compared_gradients
from wholestep._graph.contraction import Conv
from wholestep._graph.core import all_nodes

IMAGE, FILTERS = ws.ones((2, 3, 5, 5)), ws.ones((3, 3, 3, 3))


def marks(graph):
    convolutions = (node.primitive for node in all_nodes(mark_compared_gradients(graph)))
    return [conv.exact_zeros for conv in convolutions if isinstance(conv, Conv) and conv.role != "weight"]


def back(gradient, w):
    return ws.vjp(lambda x: nn.conv2d(x, w, padding=1), gradient)[1](gradient)[0]


def in_the_next_iteration(g, w):
    def body(carry, _):
        return (carry[1], back(g, w)), carry[0] > 0

    return ws.scan(body, (g, g), length=3)[1]


COMPARED = {
    "sign": lambda g, w: ws.sign(back(g, w)),
    "as a bool": lambda g, w: back(g, w).astype(ws.bool),
    "moved and scaled": lambda g, w: (2 * back(g, w)).mT[0] > 0,
    "two layers": lambda g, w: back(back(g, w), w) != 0,
    "after a remat": lambda g, w: ws.remat(back)(g, w) > 0,
    "after a branch": lambda g, w: ws.cond(g.sum() > 0, lambda: back(g, w), lambda: g) > 0,
    "in a branch": lambda g, w: ws.cond(g.sum() > 0, ws.sign, ws.negative, back(g, w)),
    "after a loop": lambda g, w: ws.fori_loop(0, 2, lambda _, g: back(g, w), g) > 0,
    "past a loop of no iterations": lambda g, w: ws.while_loop(lambda x: g.sum() < 0, lambda x: g, back(g, w)) > 0,
    "in a later iteration": in_the_next_iteration,
    "under vmap": lambda g, w: ws.vmap(lambda g: back(g, w))(ws.stack([g, g])) > 0,
}


@pytest.mark.parametrize("function", COMPARED.values(), ids=COMPARED)
def test_a_gradient_that_reaches_a_comparison_gets_exact_zeros(function):
    assert set(marks(graph_of(function, IMAGE, FILTERS))) == {True}


def test_another_result_of_the_same_loop_does_not():
    def function(g, w):
        compared, other = ws.fori_loop(0, 2, lambda _, pair: (back(pair[0], w), back(pair[1], w)), (g, g))
        return compared > 0, other

    assert marks(graph_of(function, IMAGE, FILTERS)) == [True, False]


@pytest.mark.parametrize("steps", [1, 2])
def test_only_the_forward_pass_of_a_training_step_has_them_though_its_optimiser_compares_gradients(steps):
    layers = [nn.Linear(5, 5), nn.Conv2d(3, 4, 3), nn.GroupNorm(2, 4), nn.ReLU(), nn.ConvTranspose2d(4, 2, 3)]
    optimizer = optim.chain(optim.clip_by_global_norm(1), optim.lion(0.1))

    def step(_, state):
        return state.apply_gradients(ws.grad(lambda model: nn.relu(model(IMAGE)).sum())(state.model))

    def function(state):
        return step(0, state) if steps == 1 else ws.fori_loop(0, steps, step, state)

    program = lowered(function, ws.TrainState.create(nn.Sequential(*layers), optimizer))
    assert marks(program.graph) == [True, True, False, False]
