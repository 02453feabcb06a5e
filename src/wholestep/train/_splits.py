"""Following one axis of a batch through a graph.

Suppose that the axis is cut into shares, one for each rank. Then each value has a *layout*. It is whole on every rank
(None), or each rank has its part of one axis (`Split`), or the ranks hold terms that add up to it (`PARTIAL`). A rank
can turn a whole value into either of the others, and a split one into a term, by itself. Making one whole takes an
all-reduce. A node with no rule here takes whole inputs, which is right for any primitive.
"""

import enum
import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from wholestep._graph.attention import AttentionCall
from wholestep._graph.call import Call
from wholestep._graph.contraction import Conv, Dot
from wholestep._graph.control import Cond, Scan
from wholestep._graph.core import Alias, Graph, Node, Shape, Value
from wholestep._graph.indexing import Gather, Scatter
from wholestep._graph.kinds import Elementwise
from wholestep._graph.movement import Broadcast, Concat, Pad, Reshape, Slice, Transpose
from wholestep._graph.reduction import Argsort, Cumulate, Reduce
from wholestep._graph.scalar import Cast, Map, is_float
from wholestep.train._aligned import Aligned


class Split(NamedTuple):
    """The axis runs over [outer, examples, inner], since a reshape may have merged its neighbours into it."""

    axis: int
    inner: int = 1

    def at(self, axis: int) -> "Split":
        return Split(axis, self.inner)


class Partial(enum.Enum):
    PARTIAL = enum.auto()


PARTIAL = Partial.PARTIAL
Layout: TypeAlias = Split | Partial | None
Layouts: TypeAlias = Sequence[Layout]


class Plan(NamedTuple):
    """The layouts in which a node takes its inputs and gives its results."""

    inputs: Layouts
    outputs: Layouts


def needs_all_reduce(given: Layout, wanted: Layout) -> bool:
    return given is not None and wanted not in (given, PARTIAL)


def plan_node(node: Node, given: Layouts, examples: int, *, nested: bool) -> Plan:
    """How to run a node on inputs in these layouts. In a `nested` graph there can be no all-reduce."""
    whole = Plan([None] * len(node.inputs), [None] * len(node.outputs))
    if not any(given):
        return whole
    if _keeps_terms(node, given, nested):
        is_sum = isinstance(node.primitive, Map) and node.primitive.op in ("add", "sub")
        return Plan([PARTIAL if is_sum or layout is PARTIAL else None for layout in given], [PARTIAL])
    if node.primitive.graphs:
        return _plan_nested(node, given, examples) or whole
    splits = [layout if isinstance(layout, Split) else None for layout in given]
    return (_plan_split(node, splits, examples) if any(splits) else None) or whole


def plan_body(body: Graph, given: Layouts, examples: int) -> Layouts | None:
    """The layouts of a nested graph's results, or None if it would need an all-reduce."""
    layouts: dict[Value, Layout] = dict(zip(body.inputs, given, strict=True))
    for node in body.nodes:
        have = [layouts[x] for x in node.inputs]
        plan = plan_node(node, have, examples, nested=True)
        if any(map(needs_all_reduce, have, plan.inputs)):
            return None
        layouts.update(zip(node.outputs, plan.outputs, strict=True))
    return [layouts[y] for y in body.outputs]


def _keeps_terms(node: Node, given: Layouts, nested: bool) -> bool:
    """Whether to apply a linear node to each rank's term. Outside loops, terms are added before they meet the state."""
    primitive, terms = node.primitive, list(given).count(PARTIAL)
    if not terms or any(isinstance(layout, Split) for layout in given):
        return False
    if isinstance(primitive, Map):
        if primitive.op in ("add", "sub", "neg"):
            return nested or terms == len(given)
        return nested and primitive.op == "mul" and terms == 1
    if isinstance(primitive, Reduce):
        return nested and primitive.op == "add"
    if isinstance(primitive, Cast):
        return nested and is_float(primitive.dtype) and is_float(node.inputs[0].dtype)
    return isinstance(primitive, Reshape | Transpose) or (nested and isinstance(primitive, Slice | Pad | Broadcast))


def _plan_split(node: Node, given: Sequence[Split | None], examples: int) -> Plan | None:
    primitive, first = node.primitive, node.inputs[0]
    split = next(filter(None, given))
    alike, axis, block = Plan([split] * len(given), [split]), split.axis, examples * split.inner
    match primitive:
        case Elementwise() | Alias() | Broadcast():
            return alike
        case Concat():
            return alike if all(x.shape[axis] % block == 0 for x in node.inputs) else None
        case Slice(_, _, shape) if shape[axis] == 1:  # the rank that has that place gives the only term
            return Plan([split], [PARTIAL])
        case Slice(starts, steps, shape) | Pad(starts, steps, shape):
            in_blocks = steps[axis] == 1 and starts[axis] % block == shape[axis] % block == 0 and shape[axis] > 0
            return alike if in_blocks else None
        case Transpose(order):
            return Plan([split], [split.at(order.index(axis))])
        case Reshape(shape):
            return (moved := _reshaped(split, first.shape, shape, examples)) and Plan([split], [moved])
        case Reduce(op, axes) if axis in axes:
            return Plan([split], [PARTIAL]) if op == "add" else None
        case Reduce(_, axes):
            return Plan([split], [split.at(axis - sum(other < axis for other in axes))])
        case Cumulate():
            return alike if primitive.axis != axis else None
        case Argsort():
            return alike if axis != first.ndim - 1 else None
        case Dot():
            return _plan_dot(split, given[0] is not None, first.ndim - 2)
        case Conv(role) if axis == 0:
            if role == "weight":
                return Plan([split, split], [PARTIAL])
            return Plan([split, None], [split]) if given[0] else None
        case Aligned(pairs) if plan := _plan_aligned(node, given, pairs):
            return plan
        case Gather():
            return _plan_gather(node, given)
        case Scatter(mode):
            return _plan_scatter(node, given, mode)
    return None


def _reshaped(split: Split, old: Shape, new: Shape, examples: int) -> Split | None:
    stride = split.inner * math.prod(old[split.axis + 1 :])  # in elements, from one example to the next
    for axis, size in enumerate(new if stride and all(new) else ()):
        inner, rest = divmod(stride, math.prod(new[axis + 1 :]))
        if inner and not rest and size % (examples * inner) == 0:
            return Split(axis, inner)
    return None


def _plan_dot(split: Split, is_left: bool, rows: int) -> Plan:
    """`rows` is the axis of a matrix's rows, which its columns follow."""
    if split.axis < rows:
        return Plan([split, split], [split])
    if split.axis == rows + is_left:
        return Plan([split.at(rows + 1), split.at(rows)], [PARTIAL])
    return Plan([split, None] if is_left else [None, split], [split])


def _plan_aligned(node: Node, given: Sequence[Split | None], pairs: Sequence[tuple[int, int]]) -> Plan | None:
    """The table is split like the indices, and each rank looks in its own rows."""
    others = next(filter(None, given[1:]), None)
    for indexed, axis in pairs:
        if ((split := others) and split.axis == axis) or (not others and (split := given[0]) and split.axis == indexed):
            table, rest = split.at(indexed), split.at(axis)
            return Plan([table, *[rest] * (len(given) - 1)], [rest if isinstance(node.primitive, Gather) else table])
    return None


def _plan_gather(node: Node, given: Sequence[Split | None]) -> Plan | None:
    indexed, index_axes = len(given) - 1, node.inputs[1].ndim
    if split := next(filter(None, given[1:]), None):
        return Plan([None, *[split] * indexed], [split])
    if (split := given[0]) and split.axis >= indexed:
        return Plan([split, *[None] * indexed], [split.at(split.axis - indexed + index_axes)])
    return None


def _plan_scatter(node: Node, given: Sequence[Split | None], mode: str) -> Plan | None:
    indexed, index_axes = len(given) - 2, node.inputs[2].ndim
    split = next(filter(None, given[1:]), None)
    if split is None and (table := given[0]) and table.axis >= indexed:
        split = table.at(table.axis - indexed + index_axes)
    if split is None:
        return None
    if split.axis >= index_axes:
        table = split.at(split.axis - index_axes + indexed)
        return Plan([table, split, *[None] * indexed], [table])
    return Plan([PARTIAL, *[split] * (1 + indexed)], [PARTIAL]) if mode == "add" else None


def _plan_nested(node: Node, given: Layouts, examples: int) -> Plan | None:
    primitive = node.primitive
    given = [None if layout is PARTIAL and not isinstance(primitive, Scan) else layout for layout in given]
    if isinstance(primitive, Scan):
        return _plan_scan(primitive, given, examples)
    if isinstance(primitive, Cond):
        true, false = (plan_body(branch, given[1:], examples) for branch in primitive.graphs)
        return None if true is None or false is None else Plan([None, *given[1:]], list(map(_join, true, false)))
    if isinstance(primitive, AttentionCall):
        return _plan_attention(node, given)
    if isinstance(primitive, Call) and (outputs := plan_body(primitive.body, given, examples)) is not None:
        return Plan(given, outputs)
    return None


def _plan_attention(node: Node, given: Layouts) -> Plan | None:
    """Every input that is not broadcast along the split batch axis is split too, so that their shapes still agree."""
    split = next((layout for layout in given if isinstance(layout, Split)), None)
    if split is None or split.axis >= node.inputs[0].ndim - 2:
        return None
    return Plan([split if x.shape[split.axis] > 1 else None for x in node.inputs], [split] * len(node.outputs))


def _plan_scan(scan: Scan, given: Layouts, examples: int) -> Plan | None:
    start, end = scan.constants, scan.constants + scan.carries
    # A loop along the split axis needs all of it.
    slices = [x.at(x.axis - 1) if isinstance(x, Split) and x.axis else None for x in given[end:]]
    constants, carries = [None if x is PARTIAL else x for x in given[:start]], list(given[start:end])
    while (outputs := plan_body(scan.body, [*constants, *carries, *slices], examples)) is not None:
        if (joined := list(map(_join, carries, outputs))) == carries:
            return Plan([*constants, *carries, *stacked(slices)], [*carries, *stacked(outputs[scan.carries :])])
        carries = joined
    return None


def stacked(layouts: Layouts, axes: int = 1) -> Layouts:
    """The layouts of values with so many more axes in front."""
    return [layout.at(layout.axis + axes) if isinstance(layout, Split) else layout for layout in layouts]


def _join(first: Layout, second: Layout) -> Layout:
    """A layout to which a rank can bring values in either by itself."""
    return first or second if None in (first, second) or first == second else PARTIAL
