"""Finding the axis along which a batch has its examples, from what the loss does with each axis."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

from wholestep._base.errors import ShapeError
from wholestep._graph.batching import dependents
from wholestep._graph.contraction import Conv, Dot
from wholestep._graph.control import Scan
from wholestep._graph.core import Node, Value, Values
from wholestep.train._splits import PARTIAL, Layout, Layouts, Split, needs_all_reduce, plan_node


class _Use(enum.IntEnum):
    """What a loss does with an axis, from the least like the examples' to the most."""

    STRUCTURED = 0  # a loop or a filter runs along it, or it is matched with an axis of the weights
    POOLED = 1  # it is summed away before the last layer
    SINGLE = 2  # it is the second axis and has length 1, which leaves no trace in a graph
    MIXED = 3  # its elements meet each other, as in attention or a contrastive loss
    KEPT = 4  # its elements stay apart through every layer
    SCORED = 5  # they stay apart until they are summed into one number


class Sizes(NamedTuple):
    """The leading lengths of a batch's first array. `axis` is that of the examples, or None if 0 and 1 both fit."""

    lengths: tuple[int, ...]
    axis: int | None

    @property
    def examples(self) -> int:
        return self.lengths[self.axis or 0]


def find_examples(nodes: Sequence[Node], batch: Values, stated_axis: int | None) -> Sizes:
    """`nodes` compute a loss from the arrays in `batch`."""
    shape = next((x.shape for x in batch if x.shape), (1,))
    if stated_axis is not None:
        if stated_axis >= len(shape):
            raise ShapeError(f"Trainer: batch_axis is {stated_axis}, but a batch's first array has shape {shape}.")
        return Sizes(shape[: stated_axis + 1], stated_axis)
    if len(shape) == 1 or 0 in shape:
        return Sizes(shape[:1], 0)
    first, second = (_use(nodes, batch, axis, shape[axis]) for axis in (0, 1))
    is_open = first == second or (first, second) == (_Use.SCORED, _Use.SINGLE)
    return Sizes(shape[:2], None if is_open else int(second > first))


def batch_layouts(batch: Values, axis: int, examples: int) -> Layouts:
    """Each array is cut along `axis` if that has one place for each example, and else along the first that has."""
    fitting = ([at for at in (axis, *range(x.ndim)) if x.shape[at : at + 1] == (examples,)] for x in batch)
    return [Split(axes[0]) if axes else None for axes in fitting]


def by_example(nodes: Sequence[Node], batch: Values, sizes: Sizes) -> set[Value]:
    """The values in which the examples are still apart."""
    layouts: dict[Value, Layout] = dict(zip(batch, batch_layouts(batch, sizes.axis or 0, sizes.examples), strict=True))
    for node in nodes:
        given = [layout if isinstance(layout := layouts.get(x), Split) else None for x in node.inputs]
        layouts.update(zip(node.outputs, plan_node(node, given, sizes.examples, nested=False).outputs, strict=True))
    return {value for value, layout in layouts.items() if isinstance(layout, Split)}


def _use(nodes: Sequence[Node], batch: Values, axis: int, length: int) -> _Use:
    if length == 1:
        return _Use.SINGLE if axis else _Use.SCORED
    layouts: dict[Value, Layout] = dict(zip(batch, batch_layouts(batch, axis, length), strict=True))
    from_batch = dependents(nodes, batch)
    is_mixed = is_scored = is_pooled = False
    for node in nodes:
        given = [layout if isinstance(layout := layouts.get(x), Split) else None for x in node.inputs]
        is_layer = isinstance(node.primitive, Dot | Conv)
        if not any(given):
            is_pooled |= is_layer and node.outputs[0] in from_batch
            continue
        plan = plan_node(node, given, length, nested=False)
        mixes = any(map(needs_all_reduce, given, plan.inputs))
        if mixes and isinstance(node.primitive, Scan | Conv):
            return _Use.STRUCTURED
        if is_layer and plan.outputs[0] is PARTIAL:
            if not from_batch.issuperset(node.inputs):
                return _Use.STRUCTURED
            mixes = node.outputs[0].size > 1
        is_mixed, is_pooled = is_mixed or mixes, False
        is_scored |= plan.outputs[0] is PARTIAL and node.outputs[0].size == 1
        layouts.update(zip(node.outputs, plan.outputs, strict=True))
    if is_mixed:
        return _Use.MIXED
    return _Use.POOLED if is_pooled else _Use.SCORED if is_scored else _Use.KEPT


def require_one_axis(seen: Sequence[Sizes]) -> None:
    """Raise ShapeError if the weights of these batches depend on a choice of axis that their loss leaves open."""
    seen = [sizes for sizes in seen if len(sizes.lengths) == 2]
    axes = [axis for axis in (0, 1) if all(sizes.lengths[axis] == sizes.examples for sizes in seen)]
    is_open = all(sizes.axis is None for sizes in seen) and len({sizes.lengths[1] for sizes in seen}) > 1
    if not axes or (is_open and axes == [0]):
        shapes = " and ".join(dict.fromkeys(f"[{a}, {b}, ...]" for a, b in (sizes.lengths for sizes in seen[-2:])))
        raise ShapeError(
            f"Batches of shapes {shapes} could have their examples on either of the first two axes, and each batch's "
            "loss counts by its examples. Pass Trainer(batch_axis=0) for [batch, time] or batch_axis=1 for "
            "[time, batch], or state the loss's denominator with nn.as_mean(loss, weight)."
        )
