"""Computing a recurrent weight's gradient as one product after the loop, instead of a small one in each iteration.

A sum over time of products over the batch is one product over both. In the loop, each iteration would load and store
the whole gradient for the sake of a few terms.
"""

import collections
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from wholestep._graph import build
from wholestep._graph.contraction import Dot
from wholestep._graph.control import Scan
from wholestep._graph.core import Graph, Node, Primitive, Value, Values, bind
from wholestep._graph.movement import Reshape, Transpose
from wholestep._graph.scalar import Map

# A product with more terms than this repays loading and storing its totals in each iteration.
_MAX_TERMS_PER_ITERATION = 256


class _Viewed(NamedTuple):
    """A value as the transposes and reshapes that make it from `root`, the first of them first."""

    root: Value
    views: Sequence[Node]


class _Gradient(NamedTuple):
    """Each iteration adds `term`, which is a view of `product`, to a carry that it uses for nothing else."""

    carry: int
    term: _Viewed
    product: Primitive
    operands: Sequence[_Viewed]


def products_after_loop(primitive: Primitive, inputs: Values) -> Values | None:
    """Stack the operands instead, unless they would take more memory than the loop's other stacked arrays do."""
    if type(primitive) is not Scan:
        return None
    scan, body = primitive, primitive.body
    stacked = dict(zip(scan.parts(body.inputs)[2], scan.parts(inputs)[2], strict=True))
    gradients = _gradients(scan)
    roots = dict.fromkeys(operand.root for gradient in gradients for operand in gradient.operands)
    held = [*stacked, *body.outputs[scan.carries :]]
    new = [root for root in roots if root not in held]
    if not gradients or _bytes(new) > _bytes(held):
        return None
    # The carries pass through unchanged, and are pruned along with the products.
    outputs = [*body.outputs, *new]
    for gradient in gradients:
        outputs[gradient.carry] = body.inputs[scan.constants + gradient.carry]
    results = list(bind(dataclasses.replace(scan, body=Graph(body.inputs, body.nodes, tuple(outputs))), inputs))
    stacked = dict(zip(outputs[scan.carries :], results[scan.carries :], strict=True)) | stacked
    for gradient in gradients:
        a, b = (_for_all_iterations(operand, stacked[operand.root]) for operand in gradient.operands)
        terms = scan.length * b.shape[1]
        a = build.reshape(build.transpose(a, (1, 0, 2)), (a.shape[1], terms))
        total = gradient.product(a, build.reshape(b, (terms, b.shape[2])))
        for view in gradient.term.views:
            total = view.primitive(total)
        results[gradient.carry] = build.apply("add", inputs[scan.constants + gradient.carry], total)
    return results[: len(body.outputs)]


def _gradients(scan: Scan) -> list[_Gradient]:
    """Only the backward pass is regrouped, and only in a dtype that rounds little."""
    body, found = scan.body, []
    producers = {value: node for node in body.nodes for value in node.outputs}
    uses = collections.Counter([*(x for node in body.nodes for x in node.inputs), *body.outputs])
    for carry, (old, new) in enumerate(zip(scan.parts(body.inputs)[1], body.outputs, strict=False)):
        addition = producers.get(new)
        if not (addition and addition.primitive == Map("add") and addition.origin.phase == "backward"):
            continue
        if addition.inputs[0] is not old or uses[old] > 1 or uses[new] > 1 or new.dtype.itemsize < 4:
            continue
        term = _viewed(addition.inputs[1], producers)
        node = producers.get(term.root)
        is_matrix = node is not None and isinstance(node.primitive, Dot) and term.root.ndim == 2
        if node and is_matrix and node.inputs[1].shape[0] <= _MAX_TERMS_PER_ITERATION:
            found.append(_Gradient(carry, term, node.primitive, [_viewed(x, producers) for x in node.inputs]))
    return found


def _viewed(value: Value, producers: Mapping[Value, Node]) -> _Viewed:
    views = []
    while (node := producers.get(value)) and isinstance(node.primitive, Transpose | Reshape):
        views.append(node)
        (value,) = node.inputs
    return _Viewed(value, views[::-1])


def _for_all_iterations(operand: _Viewed, stacked: Value) -> Value:
    for view in operand.views:
        if isinstance(view.primitive, Transpose):
            stacked = build.transpose(stacked, (0, *(axis + 1 for axis in view.primitive.order)))
        else:
            stacked = build.reshape(stacked, (stacked.shape[0], *view.outputs[0].shape))
    return stacked


def _bytes(values: Iterable[Value]) -> int:
    return sum(x.size * x.dtype.itemsize for x in values)
