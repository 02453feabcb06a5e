"""Following the part of an array that a value stands for, back through the views that made the value."""

from typing import NamedTuple

from wholestep._compiler.index import constant
from wholestep._compiler.primitives import Region, Window, WindowScatter, new_axes
from wholestep._graph.core import Node, Shape
from wholestep._graph.indexing import Scatter
from wholestep._graph.movement import Reshape


class Place(NamedTuple):
    """Where the elements of a part lie in an array: behind `window`, once the array is reshaped to `shape`."""

    shape: Shape
    window: Window

    @classmethod
    def whole(cls, shape: Shape) -> "Place":
        return cls(shape, Region.dense(shape).window)

    def within(self, inner: Window) -> "Place":
        """The place of a window on the part."""
        axes = new_axes(inner.shape)
        return Place(self.shape, Window.of(axes, self.window.source(inner.source(axes))))

    def scattered_by(self, scatter: Scatter) -> "Place":
        """The place of what a scatter into the part indexes."""
        return self.within(scatter.window) if isinstance(scatter, WindowScatter) else self

    def before(self, view: Node) -> "Place | None":
        """The place of the input of `view`, if that node made the part by rearranging all of its input."""
        if not isinstance(view.primitive, Window | Reshape) or view.inputs[0].size != view.outputs[0].size:
            return None
        source = view.inputs[0].shape
        if isinstance(view.primitive, Reshape) and self == Place.whole(self.shape):
            return Place.whole(source)
        inverse = _inverse(view.primitive, source)
        return self.within(inverse) if inverse else None


def _inverse(view: Window | Reshape, source: Shape) -> Window | None:
    """The window that undoes a view which only permutes or reverses axes, or adds or drops those of size 1."""
    axes = new_axes(source)
    point = [constant(0)] * len(view.shape)
    old, new = ([axis for axis, size in enumerate(shape) if size > 1] for shape in (source, view.shape))
    if isinstance(view, Reshape):
        moves = [(a, b, 1, 0) for a, b in zip(old, new, strict=False)]
    else:
        moves = [(a, b, view.matrix[a][b], view.offsets[a]) for a in old for b in new if view.matrix[a][b]]
    is_one_to_one = [a for a, *_ in moves] == old and sorted(b for _, b, *_ in moves) == new
    if not is_one_to_one or any(source[a] != view.shape[b] for a, b, *_ in moves):
        return None
    for a, b, direction, start in moves:
        point[b] = (axes[a] - start) * direction
    return Window.of(axes, point)
