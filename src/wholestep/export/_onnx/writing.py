"""Writing a program as an ONNX file. This is the only module that imports the `onnx` package."""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

import wholestep
from wholestep._base.files import atomic_write
from wholestep.export._function import distinct
from wholestep.export._onnx.program import Node, Port, Program, Tensor

# An ONNX file holds less than 2 GiB. Above this size its weights go in a second file.
MAX_INLINE_BYTES = 2**31 - 2**27
# Constants up to this size are shared by their contents, and always stay in the graph's own file.
_SMALL_BYTES = 1024

Dimensions = Sequence[int | str | None]


class _Writer:
    def __init__(self, program: Program) -> None:
        self._names = {port.tensor: port.tensor.name for port in (*program.inputs, *program.outputs)}
        self._taken = set(self._names.values())
        self._serials = itertools.count()
        self._shared: dict[Hashable, str] = {}
        self.constants: dict[str, np.ndarray] = {}

    def graph(self, program: Program, shapes: Mapping[Tensor, Dimensions]) -> onnx.GraphProto:
        def declare(port: Port) -> onnx.ValueInfoProto:
            shape = shapes.get(port.tensor, [None] * len(port.shape))
            return helper.make_tensor_value_info(self._name(port.tensor), _element_type(port.tensor.dtype), shape)

        inputs = list(map(declare, program.inputs))
        nodes = list(map(self._node, _live(program)))
        return helper.make_graph(nodes, f"graph_{next(self._serials)}", inputs, list(map(declare, program.outputs)))

    def _node(self, node: Node) -> onnx.NodeProto:
        inputs = ["" if x is None else self._name(x) for x in node.inputs]
        while inputs[-1:] == [""]:  # onnxruntime's optimiser crashes on a layer norm whose last input has no name
            inputs.pop()
        outputs = [self._name(y, node.op) for y in node.outputs]
        return helper.make_node(node.op, inputs, outputs, **{k: self._attribute(x) for k, x in node.attributes.items()})

    def _attribute(self, value: Any) -> Any:
        if isinstance(value, Program):
            return self.graph(value, {})
        return _element_type(value) if isinstance(value, np.dtype) else value

    def _name(self, tensor: Tensor, prefix: str = "value") -> str:
        if tensor not in self._names:
            if (data := tensor.data) is None:
                self._names[tensor] = self._fresh(f"{prefix}_{next(self._serials)}")
                return self._names[tensor]
            contents = data.tobytes() if data.nbytes <= _SMALL_BYTES else (data.ctypes.data, data.strides)
            key = tensor.name, data.dtype, data.shape, contents
            if key not in self._shared:
                self._shared[key] = self._fresh(tensor.name or f"constant_{next(self._serials)}")
                self.constants[self._shared[key]] = data
            self._names[tensor] = self._shared[key]
        return self._names[tensor]

    def _fresh(self, name: str) -> str:
        if name in self._taken:
            (name,) = distinct([name], taken=self._taken)
        self._taken.add(name)
        return name


def write(
    path: Path, program: Program, shapes: Mapping[Tensor, Dimensions], opset: int, metadata: Mapping[str, str]
) -> None:
    """`shapes` gives the dimensions of the program's inputs and outputs, with a name or None for those that vary."""
    writer, opsets = _Writer(program), [helper.make_opsetid("", opset)]
    model = helper.make_model(
        writer.graph(program, shapes),
        opset_imports=opsets,
        ir_version=helper.find_min_ir_version_for(opsets),
        producer_name="wholestep",
        producer_version=wholestep.__version__,
    )
    helper.set_model_props(model, dict(metadata))
    constants = writer.constants
    is_too_large = sum(data.nbytes for data in constants.values()) > MAX_INLINE_BYTES
    outside = {name: data for name, data in constants.items() if is_too_large and data.nbytes > _SMALL_BYTES}
    model.graph.initializer.extend(
        numpy_helper.from_array(x, name) for name, x in constants.items() if name not in outside
    )
    with atomic_write(path) as file:
        if outside:
            model.graph.initializer.extend(_write_outside(path.with_name(f"{path.name}.data"), outside))
        file.write(model.SerializeToString())


def _write_outside(path: Path, weights: Mapping[str, np.ndarray]) -> list[onnx.TensorProto]:
    references = []
    with atomic_write(path) as file:
        for name, data in weights.items():
            reference = onnx.TensorProto(name=name, dims=data.shape, data_type=_element_type(data.dtype))
            reference.data_location = onnx.TensorProto.EXTERNAL
            for key, value in (("location", path.name), ("offset", file.tell()), ("length", data.nbytes)):
                reference.external_data.add(key=key, value=str(value))
            file.write(data.tobytes())
            references.append(reference)
    return references


def _live(program: Program) -> list[Node]:
    """The nodes that the outputs need."""
    needed: set[Tensor | None] = {port.tensor for port in program.outputs}
    live = []
    for node in reversed(program.nodes):
        if not needed.isdisjoint(node.outputs):
            live.append(node)
            needed.update(x for inner in Program([], [node], []).all_nodes() for x in inner.inputs)
    return live[::-1]


def _element_type(dtype: np.dtype) -> int:
    return int(helper.np_dtype_to_tensor_dtype(dtype))
