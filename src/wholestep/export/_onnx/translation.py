"""From a graph to an ONNX program, for one batch size."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from wholestep._base.errors import TraceError
from wholestep._graph.call import Call
from wholestep._graph.contraction import Product
from wholestep._graph.control import Cond, Scan
from wholestep._graph.core import Alias, Graph, Node, Shape, Value
from wholestep._graph.host import HostCall
from wholestep._graph.movement import Broadcast, Reshape, Transpose
from wholestep._graph.scalar import Bitcast, Cast, Literal, Map
from wholestep._graph.while_loop import While
from wholestep.export._function import line_of
from wholestep.export._onnx import arrays, layers, scalars
from wholestep.export._onnx.program import BOOL, INT64, Builder, Port, Program, Tensor, constant
from wholestep.nn._whole import Layer


class Compact(NamedTuple):
    """A value whose broadcast has been put off, since ONNX's scalar operations broadcast by themselves.

    `shape` is the tensor's own. It has the value's rank, with size 1 along each axis that the value repeats.
    """

    tensor: Tensor
    shape: Shape


class Translator:
    def __init__(self) -> None:
        self.add = Builder()

    def program(self, graph: Graph, inputs: Sequence[Tensor]) -> Program:
        """`inputs` has a tensor for each of the graph's. Those that are not constants become the program's inputs."""
        outputs = self._ports(graph, [Compact(x, value.shape) for x, value in zip(inputs, graph.inputs, strict=True)])
        ports = [Port(x, value.shape) for x, value in zip(inputs, graph.inputs, strict=True) if x.data is None]
        return Program(ports, self.add.nodes, outputs)

    def _ports(self, graph: Graph, inputs: Sequence[Compact]) -> list[Port]:
        """The graph's outputs, each from a node of its own as ONNX requires."""
        results = self._whole(self._inline(graph, inputs), graph.outputs)
        return [Port(self.add("Identity", x), value.shape) for x, value in zip(results, graph.outputs, strict=True)]

    def _inline(self, graph: Graph, inputs: Sequence[Compact]) -> list[Compact]:
        known = dict(zip(graph.inputs, inputs, strict=True))
        for node in graph.nodes:
            self.add.origin = node.origin
            known.update(zip(node.outputs, self._node(node, [known[x] for x in node.inputs]), strict=True))
        return [known[value] for value in graph.outputs]

    def _whole(self, parts: Sequence[Compact], values: Sequence[Value]) -> list[Tensor]:
        pairs = zip(parts, values, strict=True)
        return [x.tensor if x.shape == v.shape else self.add("Expand", x.tensor, v.shape) for x, v in pairs]

    def _node(self, node: Node, inputs: list[Compact]) -> Sequence[Compact]:
        add, tensors = self.add, [x.tensor for x in inputs]
        match primitive := node.primitive:
            case Literal():
                return [Compact(Tensor(primitive.dtype, primitive.evaluate()), ())]
            case Alias() | Broadcast():
                return inputs
            case Map():
                shape = np.broadcast_shapes(*(x.shape for x in inputs))
                return [Compact(scalars.apply(add, primitive.op, *tensors), shape)]
            case Cast():
                return [Compact(scalars.convert(add, tensors[0], primitive.dtype), inputs[0].shape)]
            case Bitcast():
                add.require(26)
                return [Compact(add("BitCast", *tensors, dtype=primitive.dtype, to=primitive.dtype), inputs[0].shape)]
            case Transpose():
                shape = tuple(inputs[0].shape[axis] for axis in primitive.order)
                return [Compact(add.transpose(tensors[0], primitive.order), shape)]
            case Layer() if result := layers.translate(add, node, primitive, lambda: self._whole(inputs, node.inputs)):
                return [Compact(result, node.outputs[0].shape)]
            case Call():
                return self._inline(primitive.body, inputs)
        results = self._on_whole_arrays(node, self._whole(inputs, node.inputs))
        return [Compact(x, value.shape) for x, value in zip(results, node.outputs, strict=True)]

    def _on_whole_arrays(self, node: Node, inputs: list[Tensor]) -> list[Tensor]:
        match primitive := node.primitive:
            case Reshape():
                return [self.add.reshape(inputs[0], primitive.shape)]
            case Cond():
                return self._cond(node, primitive, inputs)
            case Scan():
                return self._scan(node, primitive, inputs)
            case While():
                return self._while(node, primitive, inputs)
        if isinstance(primitive, Product) and (narrow := primitive.operand_dtype) is not None:
            inputs = [self.add.cast(self.add.cast(x, narrow), x.dtype) for x in inputs]
        if rule := arrays.RULES.get(type(primitive)):
            return [rule(self.add, node, primitive, *inputs)]
        name = getattr(primitive, "name", type(primitive).__name__)
        cause = f"{name} calls back into Python" if isinstance(primitive, HostCall) else f"ONNX has nothing like {name}"
        raise TraceError(
            f"export.onnx cannot export the operation at {line_of(node.origin)}: {cause}. "
            "Move it out of the function, and pass its result in as an argument."
        )

    def _subgraph(self, graph: Graph, inputs: Sequence[Tensor]) -> list[Port]:
        return self._ports(graph, [Compact(x, value.shape) for x, value in zip(inputs, graph.inputs, strict=True)])

    def _cond(self, node: Node, cond: Cond, inputs: list[Tensor]) -> list[Tensor]:
        branches = {}
        for name, graph in (("then_branch", cond.if_true), ("else_branch", cond.if_false)):
            with self.add.nested() as nodes:
                branches[name] = Program([], nodes, self._subgraph(graph, inputs[1:]))
        return self.add.several("If", inputs[:1], [y.dtype for y in node.outputs], **branches)

    def _scan(self, node: Node, scan: Scan, inputs: list[Tensor]) -> list[Tensor]:
        add, (constants, carries, xs) = self.add, scan.parts(inputs)
        if scan.length == 0:
            return [*carries, *(add.full(y.shape, 0, y.dtype) for y in node.outputs[scan.carries :])]
        ports = [Port(Tensor(INT64), ()), Port(Tensor(BOOL), ()), *_new_ports(node.outputs[: scan.carries])]
        iteration, running, *carried = (port.tensor for port in ports)
        with add.nested() as nodes:
            position = add("Sub", scan.length - 1, iteration) if scan.reverse else iteration
            outputs = self._subgraph(scan.body, [*constants, *carried, *(add("Gather", x, position) for x in xs)])
            body = Program(ports, nodes, [Port(add("Identity", running), ()), *outputs])
        start = [constant(scan.length), constant(True, BOOL), *carries]
        results = add.several("Loop", start, [y.dtype for y in node.outputs], body=body)
        ys = results[scan.carries :]
        return [*results[: scan.carries], *(arrays.reversed_along(add, y, 0) if scan.reverse else y for y in ys)]

    def _while(self, node: Node, loop: While, inputs: list[Tensor]) -> list[Tensor]:
        add, (constants, carries, _) = self.add, loop.parts(inputs)
        ports = [Port(Tensor(INT64), ()), Port(Tensor(BOOL), ()), *_new_ports(node.outputs)]
        with add.nested() as nodes:
            outputs = self._subgraph(loop.body, [*constants, *(port.tensor for port in ports[2:])])
            body = Program(ports, nodes, [Port(add("Identity", outputs[0].tensor), ()), *outputs])
        return add.several("Loop", [None, carries[0], *carries], [y.dtype for y in node.outputs], body=body)


def _new_ports(values: Sequence[Value]) -> list[Port]:
    return [Port(Tensor(value.dtype), value.shape) for value in values]
