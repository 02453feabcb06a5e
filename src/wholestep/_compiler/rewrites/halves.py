"""Arithmetic on float16 and bfloat16, for devices that can only store them."""

import dataclasses

import numpy as np

from wholestep._compiler.halves import is_half
from wholestep._graph import build
from wholestep._graph.contraction import Product
from wholestep._graph.core import Primitive, Values
from wholestep._graph.indexing import Scatter
from wholestep._graph.reduction import Argsort, Cumulate, Reduce
from wholestep._graph.scalar import Map

_FLOAT32 = np.dtype(np.float32)


def compute_in_float32(primitive: Primitive, inputs: Values) -> Values | None:
    """Widen the inputs of an operation on half-precision numbers, and round its result.

    A product that rounds its operands becomes a plain product of the rounded numbers.
    """
    if isinstance(primitive, Product) and (narrow := primitive.operand_dtype) is not None:
        rounded = (build.cast(build.cast(x, narrow), x.dtype) for x in inputs)
        return [dataclasses.replace(primitive, operand_dtype=None)(*rounded)]
    if not (inputs and is_half(inputs[0].dtype) and _is_arithmetic(primitive)):
        return None
    result = primitive(*(build.cast(x, _FLOAT32) if is_half(x.dtype) else x for x in inputs))
    return [build.cast(result, inputs[0].dtype) if result.dtype == _FLOAT32 else result]


def _is_arithmetic(primitive: Primitive) -> bool:
    """Whether a primitive needs the values of its inputs. The others only move their bits."""
    match primitive:
        case Map(op):
            return op != "select"
        case Scatter(mode):
            return mode == "add"
    return isinstance(primitive, Reduce | Cumulate | Argsort | Product)
