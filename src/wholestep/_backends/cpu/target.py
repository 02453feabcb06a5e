"""What the CPU tells the passes that all devices share."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from wholestep._backends.cpu.costs import FMAS_PER_CYCLE
from wholestep._backends.cpu.processor import Processor
from wholestep._compiler.expr import Expr
from wholestep._compiler.index import Axis, Load, Reduction, volume
from wholestep._compiler.rewrites import (
    Rewrite,
    attention,
    halves,
    padding,
    pairs,
    products,
    recurrence,
    sorting,
    winners,
    winograd,
)
from wholestep._compiler.target import Target

# Reading a result across its layout costs about this much more than reading along it.
_TRANSPOSE_CYCLES_PER_ELEMENT = 2
# A block of attention's scores, its gradient and their operands then stay in the L2 cache.
_QUERIES_PER_BLOCK, _KEYS_PER_BLOCK = 128, 128


@dataclasses.dataclass(frozen=True)
class CpuTarget(Target):
    lanes: int  # float32 numbers in one vector

    def innermost_axis(self, axes: Sequence[Axis], total: Reduction, wanted: Axis, changing: Sequence[Expr]) -> Axis:
        """Vectors run along the innermost axis, so choose the axis that takes the fewest cycles by a rough count."""
        operands = [operand for operand in total.body.args if isinstance(operand, Load)]
        outputs = volume(axes)

        def cycles(axis: Axis) -> float:
            vectors = [operand for operand in operands if axis in operand.axes]
            multiplies = outputs * total.count / axis.size * math.ceil(axis.size / self.lanes)
            # Loads are the limit if both operands are vectors, or if the tile is only one vector wide.
            rate = 1 if len(vectors) == 2 or axis.size <= self.lanes else FMAS_PER_CYCLE
            # An operand that is not contiguous must be packed. If it never changes, that happens outside the loop.
            packing = sum(volume(x.axes) for x in vectors if x in changing and x.index.coefficient(axis) != 1)
            transpose = 0 if axis is wanted else _TRANSPOSE_CYCLES_PER_ELEMENT * outputs
            return multiplies / rate + packing + transpose

        return min(reversed(axes), key=cycles)


def cpu_target(processor: Processor) -> CpuTarget:
    lanes = processor.lanes(np.dtype(np.float32))
    blocked_attention = attention.InBlocks(_QUERIES_PER_BLOCK, _KEYS_PER_BLOCK)
    fewer_products = winograd.Winograd(lanes, processor.caches.l2_bytes)
    rewrites: tuple[Rewrite, ...] = (
        *([pairs.in_pairs] if processor.multiplies_bfloat16 else []),
        halves.compute_in_float32,
        blocked_attention,
        recurrence.products_after_loop,
        sorting.as_selection,
        sorting.by_counting,
        winners.OnlyWinners(lanes, fewer_products.least_cost),
        fewer_products,
        padding.skip_zeros,
        products.as_contraction,
    )
    return CpuTarget(rewrites, lanes=lanes)
