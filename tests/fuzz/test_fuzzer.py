import numpy as np
import pytest

import wholestep as ws
from tests.fuzz.check import check, lowered, minimise, open_backend, report
from tests.fuzz.generate import for_each_program
from tests.fuzz.reference import Reference
from tests.fuzz.suite import fuzz
from wholestep._backends.interface import Executable
from wholestep._backends.interpreter import InterpreterBackend
from wholestep._graph.contraction import Conv
from wholestep._graph.core import evaluate_graph

FEATURES = {"edge tile", "threaded", "row block", "convolution", "scatter", "scan", "donation", "grad", "update"}
FEATURES |= {"shared join"}


def test_random_graphs_agree_with_float64_and_reach_every_kind_of_kernel():
    reached = fuzz(open_backend("cpu"), "cpu", {"small": 25, "odd": 30, "large": 5}, seed=0)
    assert reached.keys() >= FEATURES, reached


@pytest.mark.slow
def test_more_random_graphs_agree_with_float64():
    reached = fuzz(open_backend("cpu"), "cpu", {"small": 200, "odd": 200, "large": 25}, seed=1)
    assert reached.keys() >= {*FEATURES, "bad index", "jvp", "second", "vmap", "mapped", "while"}, reached
    assert reached.keys() >= {"blocked attention", "bfloat16 product"}, reached


def test_a_seed_fixes_the_programs_and_they_all_differ():
    first, second = [], []
    for_each_program(lambda program: first.append(program.source), 20, 5)
    for_each_program(lambda program: second.append(program.source), 20, 5)
    assert first == second
    assert len(set(first)) == 20


def test_one_element_that_is_off_by_a_thousandth_is_caught():
    caught, rng = [], np.random.default_rng(0)

    def visit(program):
        graph, _, inputs = lowered(program)
        try:
            reference = Reference(graph, inputs)
        except ws.BoundsError:
            return
        outputs = [np.array(y) for y in evaluate_graph(graph, inputs)]
        assert reference.mismatch(outputs) is None
        if floats := [y for y in outputs if y.dtype.kind == "f" and y.size and np.isfinite(y).all()]:
            y = floats[rng.integers(len(floats))]
            y.flat[rng.integers(y.size)] += 1e-3 * max(np.abs(y).max(), 0.01)
            caught.append(reference.mismatch(outputs) is not None)

    for_each_program(visit, 30, 0, ["small"])
    assert len(caught) >= 20
    assert np.mean(caught) >= 0.9  # the rest fall where rounding alone could do as much


def judge(function, *inputs):
    graph = ws.jit(function, device="interpreter")._lower(*inputs).graph
    return lambda *answer: Reference(graph, inputs).mismatch([np.array(answer, np.float32)])


def test_either_side_of_a_kink_is_right_only_within_rounding_of_it():
    slope = ws.grad(lambda x: ws.sum(abs(x * 3 - 1)))
    mismatch = judge(slope, np.float32([1 / 3, 0.334]))
    assert mismatch(3, 3) is mismatch(-3, 3) is mismatch(0, 3) is None
    assert "at (1,) it is -3.0" in mismatch(3, -3)


def test_a_sum_that_cancels_is_allowed_the_error_of_its_terms():
    mismatch = judge(lambda x: x.sum(axis=1), np.float32([[1e8, 1, -1e8], [1, 1, -1]]))
    assert mismatch(0, 1) is mismatch(1, 1) is None
    assert mismatch(1, 1.001) is not None


def test_a_maximum_that_loses_its_gradient_is_caught():
    mismatch = judge(ws.grad(lambda x: ws.max(x * 0.3)), np.float32([1, 2]))
    assert mismatch(0, 0.3) is None
    assert mismatch(0, 0) is not None
    assert mismatch(0, np.nan) is not None


class FaultyConvolution(InterpreterBackend):
    def compile(self, graph, donated):
        sound = super().compile(graph, donated)

        class Faulty(Executable):
            def run(self, inputs):
                return [y + np.ones_like(y) for y in sound.run(inputs)]

        return Faulty() if any(isinstance(node.primitive, Conv) for node in graph.nodes) else sound


def test_a_fault_is_cut_down_to_a_program_that_runs_by_itself(capsys):
    programs = []
    for_each_program(programs.append, 60, 0, ["small"])
    long = (p for p in programs if len(p.statements) > 2 and "conv" in p.source)
    program = next(p for p in long if check(p, FaultyConvolution()).kind == "wrong value")
    small, outcome = minimise(program, check(program, FaultyConvolution()), lambda p: check(p, FaultyConvolution()))
    assert len(small.statements) == 1
    assert small.derivative == "none"
    exec(report(small, outcome, "interpreter"), {})
    assert capsys.readouterr().out.count("interpreter [Array(") == 2
