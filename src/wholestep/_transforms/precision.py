"""The option `product_dtype` of `jit` and the trainer."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from wholestep._array.dtypes import as_dtype
from wholestep._base.errors import ArgumentError
from wholestep._graph.contraction import rounding_products
from wholestep._graph.core import DType

P = ParamSpec("P")
R = TypeVar("R")


def as_product_dtype(operation: str, dtype: Any) -> DType | None:
    if dtype is None:
        return None
    if (found := as_dtype(f"{operation}: product_dtype", dtype)).name not in ("bfloat16", "float32"):
        raise ArgumentError(f"{operation}: product_dtype is ws.bfloat16 or ws.float32, got {found.name}.")
    return found


def with_product_dtype(function: Callable[P, R], dtype: DType | None) -> Callable[P, R]:
    """The function, with the operands of its float32 products rounded to `dtype`."""

    @functools.wraps(function, updated=())
    def rounding(*args: P.args, **kwargs: P.kwargs) -> R:
        with rounding_products(dtype):
            return function(*args, **kwargs)

    return function if dtype is None else rounding
