"""Many checks for the price of one compile."""

import collections
import functools
import itertools
import types
from unittest import mock

import numpy as np

from wholestep._backends import devices
from wholestep._backends.interpreter import InterpreterBackend
from wholestep._graph.core import Graph, evaluate_graph


def check_together(checks, device):
    """Run functions that call `jit` for the interpreter, with all their graphs as one program on the device.

    Each check runs twice: on the interpreter to learn what it calls, and then on the device's results.
    """
    calls, turns = collections.defaultdict(list), []  # the inputs of each graph, and the order of the calls

    def record(graph, inputs):
        turns.append((graph, len(calls[graph])))
        calls[graph].append(inputs)
        return [np.array(y) for y in evaluate_graph(graph, inputs)]

    with _interpreting_with(record):
        for check in checks:
            check()
    assert turns
    whole = Graph(
        *(tuple(x for graph in calls for x in getattr(graph, part)) for part in ("inputs", "nodes", "outputs"))
    )
    executable, results = devices.backend(device).compile(whole, {}), {}
    for turn in range(max(map(len, calls.values()))):
        outputs = iter(executable.run(tuple(x for given in calls.values() for x in given[turn % len(given)])))
        results |= {(graph, turn): list(itertools.islice(outputs, len(graph.outputs))) for graph in calls}

    answers = (list(map(np.asarray, results[turn])) for turn in turns)
    with _interpreting_with(lambda *_: next(answers)):
        for check in checks:
            check()
    assert next(answers, None) is None


def _interpreting_with(run):
    def compile_graph(_, graph, donated):
        return types.SimpleNamespace(pauses_while_overwriting=False, run=functools.partial(run, graph))

    return mock.patch.object(InterpreterBackend, "compile", compile_graph)
