"""An ONNX graph as plain Python objects, and the builder that rules add nodes with.

Every size that could depend on the batch is a constant input of a node, and never an attribute. So two programs for
different batch sizes differ only in their constants, which `batch` relies on.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from wholestep._graph.core import DType, Host, Origin, Shape

BOOL, INT64 = np.dtype(np.bool_), np.dtype(np.int64)
# Most runtimes read this version of the operator set. A rule that needs a later one says so.
BASE_OPSET = 18


@dataclasses.dataclass(eq=False)
class Tensor:
    """A value in the program, known by its identity. A constant has `data`."""

    dtype: DType
    data: Host | None = None
    name: str = ""  # of an input, an output or a weight


@dataclasses.dataclass(frozen=True)
class Node:
    op: str
    inputs: Sequence[Tensor | None]  # None for an optional input that is left out
    outputs: Sequence[Tensor]
    attributes: dict[str, Any]
    origin: Origin


class Port(NamedTuple):
    """An input or an output of a graph."""

    tensor: Tensor
    shape: Shape


@dataclasses.dataclass(frozen=True)
class Program:
    """A graph. One that is an attribute of a node may also use the tensors of the graphs around it."""

    inputs: Sequence[Port]
    nodes: list[Node]
    outputs: Sequence[Port]

    def all_nodes(self) -> Iterator[Node]:
        for node in self.nodes:
            for attribute in node.attributes.values():
                if isinstance(attribute, Program):
                    yield from attribute.all_nodes()
            yield node


# A number takes the dtype of the last tensor among a node's inputs, and a sequence is a constant of int64.
Operand: TypeAlias = Tensor | float | Sequence[int] | None


def constant(data: Any, dtype: DType = INT64) -> Tensor:
    return Tensor(dtype, np.asarray(data, dtype))


class Builder:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.origin = Origin("", 0, "forward")
        self.opset = BASE_OPSET

    def __call__(self, op: str, *operands: Operand, dtype: DType | None = None, **attributes: Any) -> Tensor:
        """Add a node with one result, whose dtype is by default that of its first input."""
        like = next((x.dtype for x in reversed(operands) if isinstance(x, Tensor)), INT64)
        inputs = [
            x if x is None or isinstance(x, Tensor) else constant(x, INT64 if isinstance(x, Sequence) else like)
            for x in operands
        ]
        assert inputs[0] is not None
        return self.several(op, inputs, [dtype or inputs[0].dtype], **attributes)[0]

    def several(
        self, op: str, inputs: Sequence[Tensor | None], dtypes: Sequence[DType], **attributes: Any
    ) -> list[Tensor]:
        outputs = [Tensor(dtype) for dtype in dtypes]
        self.nodes.append(Node(op, inputs, outputs, attributes, self.origin))
        return outputs

    def test(self, op: str, *operands: Operand) -> Tensor:
        """Add a node whose result is boolean."""
        return self(op, *operands, dtype=BOOL)

    def where(self, condition: Tensor, if_true: Tensor | float, if_false: Tensor | float) -> Tensor:
        dtype = next(x.dtype for x in (if_true, if_false) if isinstance(x, Tensor))
        return self("Where", condition, if_true, if_false, dtype=dtype)

    def cast(self, x: Tensor, dtype: DType) -> Tensor:
        return x if x.dtype == dtype else self("Cast", x, dtype=dtype, to=dtype)

    def reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        if x.data is not None:
            return Tensor(x.dtype, x.data.reshape(shape), x.name)
        return self("Reshape", x, shape, allowzero=1) if 0 in shape else self("Reshape", x, shape)

    def transpose(self, x: Tensor, order: Sequence[int]) -> Tensor:
        if x.data is not None:
            return Tensor(x.dtype, x.data.transpose(order), x.name)
        return self("Transpose", x, perm=list(order))

    def full(self, shape: Shape, number: float, dtype: DType) -> Tensor:
        return self("Expand", constant(number, dtype), shape)

    def arange(self, size: int) -> Tensor:
        return self("Range", constant(0), size, 1)

    def require(self, opset: int) -> None:
        self.opset = max(self.opset, opset)

    @contextlib.contextmanager
    def nested(self) -> Iterator[list[Node]]:
        """Collect the nodes that the block adds in a list of their own."""
        outer, origin, self.nodes = self.nodes, self.origin, []
        try:
            yield self.nodes
        finally:
            self.nodes, self.origin = outer, origin
