"""Cutting a forward and a backward pass apart. The *residuals* are what the first saves for the second."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from wholestep._compiler.rewriting import eliminate_common_subexpressions
from wholestep._graph import build
from wholestep._graph.contraction import Conv
from wholestep._graph.core import Graph, Node, Value, Values, live_nodes, replay, trace
from wholestep._graph.kinds import pick
from wholestep._graph.pruning import prune
from wholestep._graph.residuals import REPEATED
from wholestep.torch._tensors import Unsupported


class Halves(NamedTuple):
    forward: Graph  # from the inputs to the forward outputs, and then the residuals
    backward: Graph  # from the kept inputs, the residuals and the cotangents to the gradients
    kept: list[int]  # the inputs that the backward half reads too


def cut_in_two(joint: Graph, cotangents: int, gradients: int, overwritten: Collection[int]) -> Halves:
    """The last inputs of `joint` are the cotangents, and its last outputs the gradients.

    The backward half computes again whatever the forward half has no need of. If it reads an input that will have been
    `overwritten`, a copy of that is a residual.
    """
    joint = eliminate_common_subexpressions(joint)
    count, results = len(joint.inputs) - cotangents, len(joint.outputs) - gradients
    inputs, seeds = joint.inputs[:count], joint.inputs[count:]
    first = live_nodes(joint.nodes, joint.outputs[:results])
    if any(not set(seeds).isdisjoint(node.inputs) for node in first):
        raise Unsupported("tests the values of a gradient in its backward pass")
    done = {node for node in first if not isinstance(node.primitive, REPEATED)}
    second = live_nodes([node for node in joint.nodes if node not in done], joint.outputs[results:])
    used = {*(x for node in second for x in node.inputs), *joint.outputs[results:]}
    kept = [at for at, x in enumerate(inputs) if x in used and at not in overwritten]
    saved = [*(inputs[at] for at in overwritten), *(x for node in first if node in done for x in node.outputs)]
    residuals = [x for x in saved if x in used]
    forward = Graph(inputs, tuple(first), (*joint.outputs[:results], *residuals))
    backward = Graph((*(inputs[at] for at in kept), *residuals, *seeds), tuple(second), joint.outputs[results:])
    orders = _memory_orders(joint.nodes, residuals)

    def saving(*values: Value) -> Values:
        outputs = replay(forward, values)
        return [*outputs[:results], *map(build.transpose, outputs[results:], orders)]

    def restoring(*values: Value) -> Values:
        stop = len(kept) + len(orders)
        inverses = [np.argsort(order).tolist() for order in orders]
        restored = map(build.transpose, values[len(kept) : stop], inverses)
        return replay(backward, [*values[: len(kept)], *restored, *values[stop:]])

    forward = trace(saving, [x.type for x in inputs])[0]
    taken = [*backward.inputs[: len(kept)], *forward.outputs[results:], *seeds]
    return Halves(prune(forward), prune(trace(restoring, [x.type for x in taken])[0]), kept)


def _memory_orders(nodes: Collection[Node], residuals: Values) -> list[list[int]]:
    """The order of each residual's axes in memory. Convolutions read and write their images with the channels last."""
    convolutions = [node.primitive for node in nodes if isinstance(node.primitive, Conv)]
    images = {shape for conv in convolutions for shape in (conv.input_shape, conv.output_shape)}
    return [[0, *range(2, x.ndim), 1] if x.shape in images else [*range(x.ndim)] for x in residuals]


def only_from(backward: Graph, present: Sequence[bool]) -> tuple[Graph, list[bool]]:
    """The backward half when only some cotangents are `present`, and the gradients that it still gives.

    PyTorch skips whatever only the absent ones feed. Running that on zeros could give NaN, or a gradient for None.
    """
    count = len(backward.inputs) - len(present)
    seeds = backward.inputs[count:]
    fed, live = set(seeds), set(pick(seeds, present))
    for node in backward.nodes:
        for values in (fed, live):
            if not values.isdisjoint(node.inputs):
                values.update(node.outputs)
    zeros = list(fed - live)
    found = [x in live or x not in fed for x in backward.outputs]
    inputs = (*backward.inputs[:count], *pick(seeds, present))
    nodes = tuple(node for node in backward.nodes if node.outputs[0] in live or node.outputs[0] not in fed)
    rest = Graph((*inputs, *zeros), nodes, tuple(pick(backward.outputs, found)))
    graph, _ = trace(lambda *values: replay(rest, [*values, *map(build.zeros, zeros)]), [x.type for x in inputs])
    return prune(graph), found
