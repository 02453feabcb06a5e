"""Running a graph on a batch of which only some examples should run it, as under `vmap` of a branch or a loop."""

from wholestep._graph import build
from wholestep._graph.batching import batch_graph
from wholestep._graph.core import Flags, Graph, StopGradient, Value, Values
from wholestep._graph.indexing import Gather


def batch_where(taken: Value, graph: Graph, operands: Values, batched: Flags) -> Values:
    """The batched outputs, which mean something only for the examples where `taken` is true. There must be one.

    The other examples are given the operands of one that is taken. So they fail no `Check` of their own, and multiply
    their zero cotangents by no NaN of their own.
    """
    (size,) = taken.shape
    stand_in = build.reduce("max", build.apply("select", taken, build.iota((size,), 0), 0), [0])
    safe = [
        choose(taken, x, build.broadcast(Gather()(StopGradient()(x), stand_in), x.shape)) if has else x
        for x, has in zip(operands, batched, strict=True)
    ]
    return build.all_batched(*batch_graph(graph, safe, size), size)


def choose(which: Value, if_true: Value, if_false: Value) -> Value:
    """Each example's part of one batched value or of the other."""
    return build.apply("select", build.spread(which, if_true.shape, [0]), if_true, if_false)
