"""The reference device: each primitive runs on NumPy, one after another."""

import dataclasses
import math
import time
from collections.abc import Mapping

import numpy as np

from wholestep._backends.interface import Backend, Executable, KernelProfile, Progress, Storage, record_progress
from wholestep._graph.contraction import Conv, Dot
from wholestep._graph.core import Graph, Node, evaluate, evaluate_graph
from wholestep._graph.reduction import Cumulate, Reduce
from wholestep._graph.scalar import Map
from wholestep._graph.text import primitive_text


@dataclasses.dataclass(frozen=True)
class _Interpreted(Executable):
    graph: Graph
    donated: Mapping[int, int]

    def run(self, inputs: tuple[Storage, ...]) -> list[Storage]:
        try:
            hosts = [np.asarray(storage) for storage in inputs]
            # A result may be a view of an input, so all are copied before any input is written.
            outputs: list[Storage] = [np.array(result, order="C") for result in evaluate_graph(self.graph, hosts)]
        except BaseException as error:
            record_progress(error, Progress.UNTOUCHED)
            raise
        for output, source in self.donated.items():
            hosts[source][...] = outputs[output]
            outputs[output] = hosts[source]
        return outputs


class InterpreterBackend(Backend):
    name = "interpreter"

    def compile(self, graph: Graph, donated: Mapping[int, int]) -> Executable:
        return _Interpreted(graph, donated)

    def profile(
        self, graph: Graph, donated: Mapping[int, int], inputs: tuple[Storage, ...], repeats: int
    ) -> list[KernelProfile]:
        data = dict(zip(graph.inputs, map(np.asarray, inputs), strict=True))
        profiles = []
        for node in graph.nodes:
            operands, best = [data[x] for x in node.inputs], math.inf
            for _ in range(max(repeats, 1)):
                start = time.perf_counter()
                results = evaluate(node.primitive, operands)
                best = min(best, time.perf_counter() - start)
            data.update(zip(node.outputs, results, strict=True))
            moved = sum(x.size * x.dtype.itemsize for x in (*node.inputs, *node.outputs))
            profiles.append(KernelProfile(primitive_text(node.primitive), best, _flops(node), moved, (node.origin,)))
        return profiles


def _flops(node: Node) -> int:
    match node.primitive:
        case Dot():
            return 2 * node.outputs[0].size * node.inputs[0].shape[-1]
        case Conv() as conv:
            return 2 * math.prod(conv.output_shape) * math.prod(conv.weight_shape[1:])
        case Map() | Reduce() | Cumulate():
            return node.inputs[0].size
    return 0
