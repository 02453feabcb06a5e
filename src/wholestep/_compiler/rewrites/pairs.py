"""bfloat16 products for processors whose instructions multiply two pairs of numbers in each 32-bit lane.

Each operand is packed along a summed axis, two numbers to a word, and the words pass for float32. A product of them is
then half as long, and tiles and panels need to know nothing more. Only the multiplication itself differs.
"""

import dataclasses

import numpy as np

from wholestep._compiler.primitives import Contract
from wholestep._compiler.rewrites.products import as_contraction
from wholestep._graph import build
from wholestep._graph.contraction import Conv, Dot, Product
from wholestep._graph.core import DType, Primitive, Shape, Value, Values, bind, replay, trace
from wholestep._graph.movement import slice_along
from wholestep._graph.scalar import Bitcast, Map

_U16, _U32, _F32 = map(np.dtype, (np.uint16, np.uint32, np.float32))
_MULTIPLY = Map("mul")


def in_pairs(primitive: Primitive, inputs: Values) -> Values | None:
    """It declines a sum of odd length, and a product that is too thin for a register tile."""
    if not isinstance(primitive, Product) or (narrow := primitive.operand_dtype) is None or inputs[0].dtype != _F32:
        return None
    halved, summed = _halved(dataclasses.replace(primitive, operand_dtype=None), inputs[0].ndim)
    if any(x.shape[axis] % (2 * groups) for x, (axis, groups) in zip(inputs, summed, strict=True)):
        return None

    def product(*operands: Value) -> Values:
        words = [_packed(x, narrow, *place) for x, place in zip(operands, summed, strict=True)]
        return as_contraction(halved, words) or ()

    graph, _ = trace(product, [x.type for x in inputs])
    if any(isinstance(node.primitive, Product) or node.primitive == _MULTIPLY for node in graph.nodes):
        return None
    return replay(graph, inputs, _paired)


def _halved(product: Product, rank: int) -> tuple[Product, list[tuple[int, int]]]:
    """The product of the packed operands, and for each operand the summed axis and the groups that lie along it."""
    if isinstance(product, Dot):
        return product, [(rank - 1, 1), (rank - 2, 1)]
    assert isinstance(product, Conv)
    x, w, groups = product.input_shape, product.weight_shape, product.groups
    if product.role == "output":
        return dataclasses.replace(product, input_shape=_half(x, 1), weight_shape=_half(w, 1)), [(1, groups), (1, 1)]
    if product.role == "input":
        return dataclasses.replace(product, weight_shape=_half(w, 0)), [(1, groups), (0, groups)]
    return dataclasses.replace(product, input_shape=_half(x, 0)), [(0, 1), (0, 1)]


def _packed(x: Value, narrow: DType, axis: int, groups: int) -> Value:
    """The first half of each group is paired with the second, so that packing reads whole vectors."""
    halves = build.reshape(x, (*x.shape[:axis], groups, 2, x.shape[axis] // (2 * groups), *x.shape[axis + 1 :]))
    parts = (build.reshape(slice_along(halves, axis + 1, n, 1), _half(x.shape, axis)) for n in (0, 1))
    low, high = (build.cast(Bitcast(_U16)(build.cast(part, narrow)), _U32) for part in parts)
    return Bitcast(_F32)(build.apply("or", low, build.apply("shl", high, 16)))


def _half(shape: Shape, axis: int) -> Shape:
    return (*shape[:axis], shape[axis] // 2, *shape[axis + 1 :])


def _paired(primitive: Primitive, inputs: Values) -> Values:
    return bind(dataclasses.replace(primitive, paired=True) if isinstance(primitive, Contract) else primitive, inputs)
