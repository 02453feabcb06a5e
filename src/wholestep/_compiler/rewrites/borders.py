"""Padding a convolution's image without a copy, for devices on which a test costs less than a pass over memory."""

import dataclasses
import math

from wholestep._compiler.primitives import Assemble, Border
from wholestep._compiler.rewrites.correlation import channels_last
from wholestep._graph.core import Primitive, Values


@dataclasses.dataclass(frozen=True)
class UnstoredBorders:
    """Replaces the border that `Operand.bordered` would store, unless an example has more than `max_bytes`."""

    max_bytes: int = 2**32 - 1  # The tests for the edge are made in 32 bits.

    def __call__(self, primitive: Primitive, inputs: Values) -> Values | None:
        if not isinstance(primitive, Assemble) or len(inputs) > 1:
            return None
        (image,), (region,) = inputs, primitive.regions
        if primitive.order != channels_last(image.ndim) or set(region.steps) != {1}:
            return None
        if math.prod(primitive.shape[1:]) * image.dtype.itemsize > self.max_bytes:
            return None
        return [Border(primitive.shape, region.starts)(image)]
