"""Cotangents that remember where a choice made them zero.

The side that `select`, `max` or `min` does not choose gets a cotangent of zero. Multiplying that by the side's own
slope gives NaN if the slope is infinite or NaN, as it is in `where(x > 0, sqrt(x), 0)` at 0. So the cotangent carries
the choice as a mask, back through elementwise operations, movements and sums, and is zero wherever the mask is false.
The masks depend on the choices alone, so higher derivatives stay right. Compiling drops those that nothing uses.
"""

import dataclasses
from collections.abc import Sequence

from wholestep._graph import build, reduction
from wholestep._graph.core import Alias, Flags, Node, Value
from wholestep._graph.kinds import Elementwise
from wholestep._graph.movement import Broadcast, Concat, Pad, Reshape, SetSlice, Slice, Transpose
from wholestep._graph.scalar import Map

# The transposes of these only move elements, so they take booleans.
_MOVEMENTS = (Concat, Pad, Reshape, SetSlice, Slice, Transpose)


@dataclasses.dataclass(frozen=True, slots=True)
class Cotangent:
    """`value` equals `unmasked` where `mask` is true, and is zero elsewhere. No mask is true everywhere.

    A chain of elementwise operations works on `unmasked`, so that it pays for one selection, at its end.
    """

    value: Value
    unmasked: Value
    mask: Value | None

    @classmethod
    def of(cls, unmasked: Value, mask: Value | None = None) -> "Cotangent":
        return cls(unmasked if mask is None else build.apply("select", mask, unmasked, 0), unmasked, mask)

    def __add__(self, other: "Cotangent") -> "Cotangent":
        if self.mask is other.mask:
            return Cotangent.of(build.apply("add", self.unmasked, other.unmasked), self.mask)
        total = build.apply("add", self.value, other.value)
        return Cotangent(total, total, self.mask and other.mask and build.apply("or", self.mask, other.mask))


def pulled_back(node: Node, cotangent: Cotangent, wanted: Flags) -> list[Cotangent | None]:
    """The cotangents of the `wanted` inputs of a node that has one result."""
    primitive, inputs, (output,), mask = node.primitive, node.inputs, node.outputs, cotangent.mask
    op = primitive.op if isinstance(primitive, Map) else None
    if op == "select":
        chosen = (None, inputs[0], build.apply("not", inputs[0]) if wanted[2] else None)
        return [
            Cotangent.of(cotangent.unmasked, _both(mask, side)) if side and want else None
            for side, want in zip(chosen, wanted, strict=True)
        ]
    if op in ("max", "min"):
        terms = primitive.vjp(inputs, output, cotangent.value, wanted)
        orders = (inputs, inputs[::-1]) if op == "max" else (inputs[::-1], inputs)
        return [
            Cotangent(term, term, _both(mask, build.apply("not", build.apply("lt", *loses)))) if term else None
            for loses, term in zip(orders, terms, strict=True)
        ]
    if isinstance(primitive, Elementwise | Alias):
        terms = primitive.vjp(inputs, output, cotangent.unmasked, wanted)
        return [
            cotangent if term is cotangent.unmasked else Cotangent.of(term, mask) if term else None for term in terms
        ]
    terms = primitive.vjp(inputs, output, cotangent.value, wanted)
    masks = [None] * len(terms) if mask is None else _moved_back(node, mask, wanted)
    return [Cotangent(term, term, moved) if term else None for term, moved in zip(terms, masks, strict=True)]


def _moved_back(node: Node, mask: Value, wanted: Flags) -> Sequence[Value | None]:
    """For each input of a movement or a sum, which of its elements reach a place where the mask is true."""
    primitive, x = node.primitive, node.inputs[0]
    if isinstance(primitive, Broadcast):
        repeated = [axis for axis, size in enumerate(x.shape) if size != mask.shape[axis]]
        return [build.reshape(build.reduce("max", mask, repeated), x.shape)]
    if isinstance(primitive, _MOVEMENTS) or (isinstance(primitive, reduction.Reduce) and primitive.op == "add"):
        stand_ins = [Value(part.shape, mask.dtype) for part in node.inputs]  # a transpose reads only their types
        return primitive.vjp(stand_ins, mask, mask, wanted)
    return [None] * len(wanted)


def _both(mask: Value | None, other: Value) -> Value:
    return other if mask is None else build.apply("and", mask, other)
