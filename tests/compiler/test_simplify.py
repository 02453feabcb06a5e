import dataclasses

import numpy as np
import pytest

import wholestep as ws
from tests.compiler.graphs import arithmetic, assert_same_results, graph_of, names
from tests.cpu.programs import small_integers
from wholestep._backends.gpu.target import GPU_TARGET
from wholestep._compiler.simplify import simplify
from wholestep._graph import build
from wholestep._graph.call import Call, apply_call
from wholestep._graph.verify import verify

X = small_integers(4, 6)


def simplified(function, *arrays, target=GPU_TARGET):
    graph = simplify(graph_of(function, *arrays), target)
    verify(graph)
    return graph


def test_equal_nodes_are_computed_once_inside_loops_too():
    def function(x):
        return ws.exp(x) * ws.exp(x), ws.scan(lambda c, row: (ws.sin(c) + ws.sin(c), None), x[0], x)[0]

    assert sorted(arithmetic(simplified(function, X))) == ["add", "exp", "mul", "sin"]


def test_zeros_of_two_signs_are_not_taken_for_equal():
    assert arithmetic(simplified(lambda x: (x * 0.0, x * -0.0), X)) == ["mul", "mul"]


def test_what_only_the_transforms_need_is_removed():
    function = ws.custom_jvp(lambda x: ws.remat(ws.exp)(ws.stop_gradient(x)))
    assert names(simplified(function, X)) == ["exp"]


def test_an_unused_result_of_a_loop_inside_a_call_is_not_computed():
    def both(x):
        return ws.scan(lambda c, row: (c + row, ws.exp(c)), x[0], x)

    assert arithmetic(simplified(lambda x: ws.remat(both)(x)[0], X)) == ["add"]


def test_the_gradients_of_many_slices_are_added_into_one_array():
    function = ws.grad(lambda x: sum((x[i : i + 2] * x[i : i + 2]).sum() for i in range(3)) + x[:, ::2].sum())
    graph = simplified(function, X)
    assert names(graph).count("assemble") == 1
    assert_same_results(graph_of(function, X), graph, X)


@dataclasses.dataclass(frozen=True)
class Doubling(Call):
    """An operation that a target may know. Its body adds."""


def double(x, kind=Doubling, **options):
    def make(body, captured):
        return kind("double", body, **options)

    return ws.Array(apply_call(lambda x: [build.apply("add", x, x)], [x._value], make)[0])


def multiply_by_two(primitive, inputs):
    return [build.apply("mul", inputs[0], 2)] if isinstance(primitive, Doubling) else None


MULTIPLYING = dataclasses.replace(GPU_TARGET, rewrites=(multiply_by_two, *GPU_TARGET.rewrites))


@pytest.mark.parametrize(
    "function",
    [double, ws.remat(double), lambda x: ws.scan(lambda c, _: (double(c), None), x, length=3)[0]],
    ids=["alone", "in a call", "in a loop"],
)
def test_a_target_may_replace_a_call_and_any_other_target_gets_its_body(function):
    assert arithmetic(simplified(function, X)) == ["add"]
    graph = simplified(function, X, target=MULTIPLYING)
    assert arithmetic(graph) == ["mul"]
    assert "broadcast" not in names(graph)  # what the rewrite made has been rewritten in turn


def test_a_name_alone_does_not_make_a_call_an_operation():
    assert arithmetic(simplified(lambda x: double(x, Call), X, target=MULTIPLYING)) == ["add"]


@pytest.mark.parametrize("barrier, additions", [(False, 1), (True, 3)])
def test_a_barrier_keeps_a_call_apart_from_all_equal_work(barrier, additions):
    graph = simplified(lambda x: (x + x, double(x, barrier=barrier), double(x, barrier=barrier)), X)
    assert arithmetic(graph) == ["add"] * additions


def test_a_call_is_differentiated_and_batched_through_its_body(device):
    def function(x):
        slopes = ws.vmap(ws.grad(lambda row: (double(row) * row).sum()))(x)
        return slopes, ws.jvp(double, (x,), (x + 1,))[1], ws.grad(lambda x: ws.vmap(double)(x).sum())(x)

    np.testing.assert_array_equal(ws.jit(function, device=device)(X), [4 * X, 2 * X + 2, np.full_like(X, 2)])
