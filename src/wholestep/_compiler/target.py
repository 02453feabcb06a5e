"""What a kind of device tells the passes that all devices share."""

import dataclasses
from collections.abc import Sequence

from wholestep._compiler.costs import SLOW_OPERATIONS
from wholestep._compiler.expr import Expr
from wholestep._compiler.index import Axis, Reduction
from wholestep._compiler.rewrites import Rewrite


@dataclasses.dataclass(frozen=True)
class Target:
    """The choices of one kind of device. Each back end makes its own, and passes it to `make_plan`.

    `rewrites` are offered each node in order, before a `Call` is replaced by its body. Together they must remove every
    `Dot`, `Conv` and `Argsort`, and all arithmetic in half precision that the device cannot do. A rewrite that depends
    on the hardware, say on the size of a cache, is given that figure when the back end makes the target.

    `slow_operations` names the scalar operations whose results are better stored than computed twice.
    """

    rewrites: tuple[Rewrite, ...]
    slow_operations: frozenset[str] = dataclasses.field(default=frozenset(SLOW_OPERATIONS), kw_only=True)

    def innermost_axis(self, axes: Sequence[Axis], total: Reduction, wanted: Axis, changing: Sequence[Expr]) -> Axis:
        """Which of the `axes` of a contraction's result lies innermost in memory.

        `total` is the sum for one element. `wanted` is the axis that would spare the result's users a transpose.
        `changing` lists the operands that differ between the iterations of an enclosing loop, which outside a loop
        is all of them.
        """
        return wanted
