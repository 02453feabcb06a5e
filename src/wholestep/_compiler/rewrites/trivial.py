"""Operations whose results follow from their shapes. Later rewrites and kernels need no case for an empty array."""

import math

from wholestep._compiler.primitives import Window, new_axes, window
from wholestep._graph import build
from wholestep._graph.contraction import Conv, Dot
from wholestep._graph.control import Scan
from wholestep._graph.core import Primitive, Type, Values
from wholestep._graph.indexing import Scatter
from wholestep._graph.movement import Pad, Reshape
from wholestep._graph.reduction import Reduce, identity


def remove_trivial(primitive: Primitive, inputs: Values) -> Values | None:
    """Replace what has an empty result or input, a loop of no iterations, and a reduction of one term."""
    result = primitive.infer(*inputs)
    if not isinstance(result, Type):
        if isinstance(primitive, Scan) and primitive.length == 0:
            carries = inputs[primitive.constants :][: primitive.carries]
            return [*carries, *(build.full(y.shape, 0, y.dtype) for y in result[len(carries) :])]
        return None
    if 0 in result.shape:
        # An empty result becomes a window on a constant, and that window must not be replaced again.
        if isinstance(primitive, Window):
            return None
        return [window(build.full((), 0, result.dtype), new_axes(result.shape), [])]
    has_empty_input = any(x.size == 0 for x in inputs)
    match primitive:
        case Scatter() if has_empty_input:
            return inputs[:1]
        case Dot() | Conv() | Pad() if has_empty_input:
            return [build.full(result.shape, 0, result.dtype)]
        case Reduce(op) if has_empty_input:
            return [build.full(result.shape, identity(op, result.dtype), result.dtype)]
        case Reduce(axes=axes) if math.prod(inputs[0].shape[axis] for axis in axes) == 1:
            return [build.reshape(inputs[0], result.shape)]
        case Reshape(shape) if shape == inputs[0].shape:
            return inputs
    return None
