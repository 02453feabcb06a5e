"""Where the elements of a stored value lie in its buffer.

A map or a reduction lays its result out like its largest operand. A contraction puts its vector axis innermost. So a
convolution's channels-last order flows on through pooling and elementwise work, and no transpose is ever run.
"""

import dataclasses
from collections.abc import Sequence

from wholestep._base.memory import LINE
from wholestep._compiler.axes import by_stride
from wholestep._compiler.expr import Buffer, Expr, walk
from wholestep._compiler.halves import storage_dtype
from wholestep._compiler.index import Index, Load, combine, constant, loop_axes, row_major, volume
from wholestep._compiler.primitives import Region, Relayout, Window
from wholestep._graph.core import Graph, Shape, Type, Value
from wholestep._graph.movement import Reshape
from wholestep._graph.scalar import Cast, Map


@dataclasses.dataclass(frozen=True)
class View:
    """An array in a buffer. The element at a point lies at `offset` plus the sum of its indices times `strides`."""

    buffer: Buffer
    strides: tuple[int, ...]
    offset: Index

    @classmethod
    def allocate(cls, type_: Type, order: Sequence[int] | None = None, spaced: int | None = None) -> "View":
        """A new buffer, with the axes lying in `order`, outermost first.

        It is dense, except that a step along the axis `spaced` is an odd number of cache lines.
        """
        strides, size, line = [0] * len(type_.shape), 1, LINE // type_.dtype.itemsize
        for axis in reversed(range(len(strides)) if order is None else order):
            strides[axis] = (-(-size // line) | 1) * line if axis == spaced else size
            size = strides[axis] * type_.shape[axis]
        return cls(Buffer(storage_dtype(type_.dtype), size), tuple(strides), constant(0))

    @classmethod
    def of(cls, value: Expr, point: Sequence[Index]) -> "View | None":
        """The view whose element at `point` is `value`, if there is one."""
        if not isinstance(value, Load):
            return None
        view = cls(value.buffer, tuple(map(value.index.coefficient, point)), constant(value.index.offset))
        return view if view.address(point) is value.index else None

    def in_new_buffer(self) -> "View":
        """A view with the same layout, in a buffer of its own."""
        return View(Buffer(self.buffer.dtype, self.buffer.size), self.strides, self.offset)

    def address(self, point: Sequence[Index]) -> Index:
        return combine([*zip(point, self.strides, strict=True), (self.offset, 1)])

    def load(self, point: Sequence[Index]) -> Expr:
        return Load(self.buffer, self.address(point))

    __call__ = load  # A view serves as the reader of its array.

    def part(self, region: Region) -> "View":
        strides = tuple(stride * step for stride, step in zip(self.strides, region.steps, strict=True))
        return View(self.buffer, strides, self.address([constant(start) for start in region.starts]))

    def row(self, leading: Sequence[Index]) -> "View":
        """The part that has these indices along the first axes."""
        start = combine([*zip(leading, self.strides, strict=False), (self.offset, 1)])
        return View(self.buffer, self.strides[len(leading) :], start)


def following_order(point: Sequence[Index], value: Expr) -> list[int]:
    """The order of the axes of `point` in the largest array that `value` loads."""
    axes = loop_axes(point)
    loads = [expr for expr in walk([value]) if isinstance(expr, Load)]
    if largest := max(loads, key=lambda load: volume(load.index.axes.intersection(axes)), default=None):
        ordered = iter(by_stride(axes, largest.index))
        return [point.index(next(ordered)) if index.terms else place for place, index in enumerate(point)]
    return list(range(len(point)))


def wanted_innermost(graph: Graph) -> dict[Value, int]:
    """For values that flow element by element into an output, the axis that the output has innermost."""
    wanted = {x: _axis_with_stride(x.shape, 1) for x in graph.outputs if x.size > 1}
    for node in reversed(graph.nodes):
        if (axis := wanted.get(node.outputs[0])) is None:
            continue
        match node.primitive:
            case Map() | Cast() | Relayout():
                wanted |= {x: axis for x in node.inputs if x not in wanted}
            case Window(matrix=matrix) if sources := [source for source, row in enumerate(matrix) if row[axis]]:
                wanted.setdefault(node.inputs[0], sources[0])
            case Reshape(shape) if shape[axis] > 1:
                wanted.setdefault(node.inputs[0], _axis_with_stride(node.inputs[0].shape, row_major(shape)[axis]))
    return wanted


def _axis_with_stride(shape: Shape, stride: int) -> int:
    """The axis along which a step of `stride` elements moves in a row-major array."""
    return next(axis for axis, own in enumerate(row_major(shape)) if own <= stride)
