"""The passes that every device shares, in order."""

from collections.abc import Mapping

from wholestep._base.forks import new_lock
from wholestep._compiler.forms import forget_if_many
from wholestep._compiler.layout import View
from wholestep._compiler.lower import lower
from wholestep._compiler.order import hoist_invariants
from wholestep._compiler.plan import Plan
from wholestep._compiler.simplify import simplify
from wholestep._compiler.target import Target
from wholestep._compiler.verify import verify_plan
from wholestep._graph.core import Graph

# Expressions are interned in one table, so one thread compiles at a time.
compiling = new_lock()


def make_plan(graph: Graph, donated: Mapping[int, int], target: Target) -> Plan:
    """Simplify a graph, lower it to fused and ordered kernels, and verify the result.

    `donated` maps an output's position to that of the input that it overwrites.
    """
    with compiling:
        forget_if_many()
        graph = simplify(graph, target)
        inputs = [View.allocate(x.type) for x in graph.inputs]
        outputs = [View.allocate(y.type) for y in graph.outputs]
        # A donated input that is returned unchanged already holds its output, so no kernel writes it.
        unchanged = {out for out, source in donated.items() if graph.outputs[out] is graph.inputs[source]}
        wanted = [None if out in unchanged else view for out, view in enumerate(outputs)]
        overwritten = {outputs[out].buffer: inputs[source].buffer for out, source in donated.items()}
        replaced = {result: old for result, old in overwritten.items() if old.size}
        steps = lower(graph, inputs, wanted, target, replaced, guarded=True)
        results = tuple(overwritten.get(view.buffer, view.buffer) for view in outputs)
        plan = Plan(tuple(view.buffer for view in inputs), results, tuple(hoist_invariants(steps)))
        verify_plan(plan)
        return plan
