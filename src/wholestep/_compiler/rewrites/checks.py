"""Range checks, as two reductions and a test of their results."""

from wholestep._compiler.primitives import Verify
from wholestep._graph.core import Primitive, Values
from wholestep._graph.indexing import Check
from wholestep._graph.reduction import Reduce


def check_extremes(primitive: Primitive, inputs: Values) -> Values | None:
    """Write a `Check` of every element as a `Verify` of the least and the greatest."""
    if not isinstance(primitive, Check):
        return None
    (x,) = inputs
    least, greatest = (Reduce(op, tuple(range(x.ndim)))(x) for op in ("min", "max"))
    return [Verify(primitive)(x, least, greatest)]
