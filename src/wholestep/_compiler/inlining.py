"""The expression for one element of a value, with every node inlined down to the values that are stored."""

import functools
import math
from collections.abc import Callable, Generator, Hashable, Sequence
from typing import Any

import numpy as np

from wholestep._compiler.expr import Const, Expr, bitcast, const, op
from wholestep._compiler.halves import convert, storage_dtype
from wholestep._compiler.index import Axis, Index, clamp, constant, flatten, position, unflatten
from wholestep._compiler.primitives import Border, OptimizationBarrier, Verify, Window
from wholestep._graph import indexing
from wholestep._graph.core import Graph, Node, Origin, Shape, Value
from wholestep._graph.movement import Reshape
from wholestep._graph.scalar import Bitcast, Cast, Iota, Literal, Map

Point = tuple[Index, ...]
Reader = Callable[[Point], Expr]
_INT32, _UINT32 = np.dtype(np.int32), np.dtype(np.uint32)
_both = functools.partial(op, "and")


class Inliner:
    """Reads the values of one graph. `readers` has those that are not inlined: the inputs, and what has been stored.

    `origins` and `barriers` collect what the reads pass through, for the kernel that is being built.
    """

    def __init__(self, graph: Graph, inputs: Sequence[Reader]) -> None:
        self.readers = dict(zip(graph.inputs, inputs, strict=True))
        self.producers = {value: node for node in graph.nodes for value in node.outputs}
        self.origins: list[Origin] = []
        self.barriers: set[object] = set()

    def read(self, value: Value, point: Point) -> Expr:
        """The expression for one element. Chains may be very long, so the walk keeps its own stack of generators."""
        known: dict[tuple[Value, Point], Expr] = {}
        stack = [((value, point), self._element(value, point))]
        answer: Any = None
        while stack:
            request, frame = stack[-1]
            try:
                needed = frame.send(answer)
            except StopIteration as done:
                answer = known[request] = done.value
                stack.pop()
            else:
                if (answer := known.get(needed)) is None:
                    stack.append((needed, self._element(*needed)))
        return known[value, point]

    def inlined_into(self, root: Node) -> tuple[list[Hashable], list[Hashable], list[Value]]:
        """The structure of a node with all that is inlined into it, their barriers, and the values that they have.

        The structure lists each primitive, followed by the positions of its inputs among those values.
        """
        structure: list[Hashable] = []
        barriers: list[Hashable] = []
        numbers = {y: n for n, y in enumerate(root.outputs)}
        nodes = [root]
        for node in nodes:
            primitive, inputs = node.primitive, node.inputs
            if isinstance(primitive, Verify | OptimizationBarrier):  # Either passes its first input on.
                barriers += [primitive.call] if isinstance(primitive, OptimizationBarrier) else []
                structure.append(type(primitive).__name__)
                inputs = inputs[:1]
            else:
                structure.append(primitive)
            for x in inputs:
                if x not in numbers:
                    numbers[x] = len(numbers)
                    if x not in self.readers:
                        nodes.append(self.producers[x])
                structure.append(numbers[x])
        return structure, barriers, list(numbers)

    def _element(self, value: Value, point: Point) -> Generator[tuple[Value, Point], Expr, Expr]:
        if reader := self.readers.get(value):
            return reader(point)
        node = self.producers[value]
        match node.primitive:
            case Literal(bits, dtype):
                return Const(Literal(bits, storage_dtype(dtype)))
            case Iota(dtype=dtype):
                whole = dtype if dtype.kind in "iu" else _INT32
                return convert(position(point[0], whole), whole, dtype)
            case Window() as view:
                return (yield node.inputs[0], view.source(point))
            case Border(starts=starts):
                nearest, tests = _inside([i - at for i, at in zip(point, starts, strict=True)], node.inputs[0].shape)
                element = yield node.inputs[0], nearest
                zero = const(0, element.dtype)
                return op("select", functools.reduce(_both, tests), element, zero) if tests else element
            case Reshape(shape):
                return (yield node.inputs[0], _reshaped(point, shape, node.inputs[0].shape))
            case Verify():
                return (yield node.inputs[0], point)
            case OptimizationBarrier(call):
                self.barriers.add(call)
                return (yield node.inputs[0], point)
            case indexing.Gather():
                self.origins.append(node.origin)
                table, *indices = node.inputs
                places = []
                for index, size in zip(indices, table.shape, strict=False):
                    places.append(clamp((yield index, point[: index.ndim]), size))
                return (yield table, (*places, *point[indices[0].ndim :]))
        self.origins.append(node.origin)
        operands = []
        for x in node.inputs:
            operands.append((yield x, point))
        match node.primitive:
            case Map(name):
                return op(name, *operands)
            case Cast(dtype):
                return convert(operands[0], node.inputs[0].dtype, dtype)
            case Bitcast(dtype):
                return bitcast(operands[0], storage_dtype(dtype))
        raise NotImplementedError(f"no lowering for {node.primitive}")


def _inside(point: Sequence[Index], shape: Shape) -> tuple[Point, list[Expr]]:
    """A point of `shape`, which is the given one if all the tests hold. A negative index wraps round, and so fails."""
    places, tests = [], []
    for index, size in zip(point, shape, strict=True):
        if index.low < 0 or index.high >= size:
            tests.append(op("lt", position(index, _UINT32), size))
            index = clamp(position(index, _UINT32), size)
        places.append(index)
    return tuple(places), tests


def _reshaped(point: Point, shape: Shape, source: Shape) -> Point:
    """The point of `source` that has the same row-major position as `point` has in `shape`."""
    # Most reshapes only add or drop axes of size 1, as a broadcast does. Those need no division.
    kept = [(index, size) for index, size in zip(point, shape, strict=True) if size != 1]
    is_plain = all(isinstance(index, Axis) and index.size == size for index, size in kept)
    if is_plain and [size for _, size in kept] == [size for size in source if size != 1]:
        indices = iter(kept)
        return tuple([constant(0) if size == 1 else next(indices)[0] for size in source])
    return unflatten(_bounded(flatten(point, shape), math.prod(shape)), source)


def _bounded(flat: Index, size: int) -> Index:
    """An index that is known to lie in 0 to `size - 1`, with bounds that say so if its own have grown too loose.

    They widen by a factor with each reshape of a transpose, and the offsets that a division takes from them overflow.
    """
    if flat.high - flat.low < max(size, 2**31):
        return flat
    return clamp(position(flat, _INT32 if size < 2**31 else flat.dtype), size)
