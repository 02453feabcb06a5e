"""Primitives that only move elements, as windows and assemblies."""

import functools
import itertools

from wholestep._compiler.index import constant
from wholestep._compiler.primitives import Assemble, Region, Window, WindowScatter, new_axes
from wholestep._graph.core import Primitive, Type, Value, Values
from wholestep._graph.movement import Broadcast, Concat, Pad, SetSlice, Slice, Transpose


def as_window(primitive: Primitive, inputs: Values) -> Values | None:
    """Write a broadcast, a transpose or a slice as a `Window`, and the setting of a slice as a scatter into one."""
    if isinstance(primitive, Slice):
        return [Region(primitive.starts, primitive.steps, primitive.shape).window(*inputs)]
    if isinstance(primitive, SetSlice):
        return [WindowScatter("set", Region(primitive.starts, primitive.steps, inputs[1].shape).window)(*inputs)]
    if not isinstance(primitive, Broadcast | Transpose):
        return None
    return [_window_of(primitive, inputs[0].type)(*inputs)]


@functools.lru_cache(1024)
def _window_of(primitive: Broadcast | Transpose, source: Type) -> Window:
    x = Value(*source)
    axes = new_axes(primitive.infer(x).shape)
    match primitive:
        case Broadcast():
            point = [axis if size > 1 else constant(0) for axis, size in zip(axes, x.shape, strict=True)]
        case Transpose(order):
            point = [axes[order.index(source)] for source in range(x.ndim)]
    return Window.of(axes, point)


def as_assembly(primitive: Primitive, inputs: Values) -> Values | None:
    """Write a pad or a concatenation as an `Assemble`."""
    match primitive:
        case Pad(starts, steps, shape):
            return [Assemble(shape, (Region(starts, steps, inputs[0].shape),), 1)(*inputs)]
        case Concat():
            return [_concat(primitive, [x for x in inputs if x.size])]
    return None


def _concat(concat: Concat, parts: list[Value]) -> Value:
    if len(parts) == 1:
        return parts[0]
    starts = itertools.accumulate((x.shape[concat.axis] for x in parts), initial=0)
    regions = tuple(
        Region.dense(x.shape, [start * (axis == concat.axis) for axis in range(x.ndim)])
        for x, start in zip(parts, starts, strict=False)
    )
    return Assemble(concat.infer(*parts).shape, regions, len(regions))(*parts)
