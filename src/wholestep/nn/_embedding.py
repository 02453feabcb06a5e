"""Tables of vectors, looked up by index. An index out of range raises `IndexError`; a negative one does not wrap."""

import math
from typing import Any

import numpy as np

import wholestep as ws
from wholestep._array import dtypes
from wholestep._array.array import ArrayLike
from wholestep._base.errors import ArgumentError, ShapeError
from wholestep._graph.indexing import Gather
from wholestep._graph.scalar import is_float
from wholestep.nn import _arguments, init
from wholestep.nn._labels import checked
from wholestep.nn._module import Module, Shapes
from wholestep.nn._parameters import Source


def embedding(input: ArrayLike, weight: ArrayLike, padding_idx: int | None = None) -> ws.Array:
    """The row of `weight` for each index, along a new last axis. The row `padding_idx` gets no gradient."""
    table, indices, padding = _operands("embedding", input, weight, padding_idx)
    rows = _arguments.cast(_rows(table, indices), table.dtype)
    return rows if padding is None else ws.where((indices == padding)[..., None], ws.stop_gradient(rows), rows)


def embedding_bag(
    input: ArrayLike,
    weight: ArrayLike,
    *,
    mode: str = "mean",
    per_sample_weights: ArrayLike | None = None,
    padding_idx: int | None = None,
) -> ws.Array:
    """The "sum" or "mean" of the rows of `weight` for each bag of indices: `[..., active]` gives `[..., width]`.

    Indices equal to `padding_idx` are left out, which is how bags differ in size; an empty bag gives zeros. With
    "sum", `per_sample_weights` has a factor for each index. Compiled, neither the rows nor their gradient is stored.
    """
    name, indices = "embedding_bag", ws.asarray(input)
    _arguments.choice(name, "mode", mode, ("sum", "mean"))
    if indices.ndim < 2:
        raise ShapeError(
            f"embedding_bag takes a row of indices for each bag, got shape {indices.shape}. "
            "In place of offsets, fill the rows to one length with padding_idx."
        )
    table, indices, padding = _operands(name, indices, weight, padding_idx)
    if padding is None:
        rows = _rows(table, indices)
    elif len(table) <= math.prod(indices.shape[:-1]):  # a copy, no larger than the sums, spares a test of each row
        rows = _rows(ws.where(ws.arange(len(table))[:, None] == padding, 0, table), indices)
    else:
        rows = ws.where((indices == padding)[..., None], 0, _rows(table, indices))
    if per_sample_weights is not None:
        if mode != "sum":
            raise ArgumentError(f"embedding_bag takes per_sample_weights only with mode='sum', got {mode!r}.")
        factors = _arguments.shaped(name, "per_sample_weights", per_sample_weights, indices.shape, rows.dtype)
        rows = rows * (factors if padding is None else ws.where(indices == padding, 0, factors))[..., None]
    total = rows.sum(axis=-2)
    if mode == "mean" and padding is None:
        total = total / max(indices.shape[-1], 1)
    elif mode == "mean":
        total = total / ws.maximum(_arguments.cast(indices != padding, rows.dtype).sum(axis=-1, keepdims=True), 1)
    return _arguments.cast(total, table.dtype) if is_float(table.dtype) else total


def _operands(
    name: str, input: ArrayLike, weight: ArrayLike, padding_idx: int | None
) -> tuple[ws.Array, ws.Array, int | None]:
    """The table, the checked indices, and the padding's index if there can be any."""
    table, indices = ws.asarray(weight), _arguments.integers(name, "indices", input)
    if table.ndim != 2 or not len(table):
        raise ShapeError(f"{name} takes a table [rows, width] with at least one row, got shape {table.shape}.")
    message = (
        f"{name} got the index {{value}}, but the table has {len(table)} rows, so an index must be from 0 to "
        f"{len(table) - 1}. Check the indices, and num_embeddings."
    )
    indices, padding = checked(indices, len(table), message), _padding_row(name, padding_idx, len(table))
    return table, indices, None if padding is None or padding > np.iinfo(indices.dtype).max else padding


def _rows(table: ws.Array, indices: ws.Array) -> ws.Array:
    """The rows, in float32 for a table of half precision, so that its gradient adds up in float32."""
    return ws.Array(Gather()(table._as(dtypes.working(table.dtype)), indices._value))


def _padding_row(name: str, padding_idx: int | None, rows: int) -> int | None:
    if padding_idx is None:
        return None
    if _arguments.count(name, "padding_idx", padding_idx, least=-rows) >= rows:
        raise ArgumentError(f"{name} needs padding_idx to be one of its {rows} rows, got {padding_idx}. Add a row.")
    return int(padding_idx) % rows


class _Table(Module):
    def _set_table(
        self, rows: int, width: int, padding_idx: int | None, weight_init: init.Initializer | None, source: Source
    ) -> None:
        self.num_embeddings = _arguments.count(source.layer, "num_embeddings", rows)
        self.embedding_dim = _arguments.count(source.layer, "embedding_dim", width)
        self.padding_idx = _padding_row(source.layer, padding_idx, rows)
        weight = source.make(0, weight_init or init.normal(), (self.num_embeddings, self.embedding_dim))
        self.weight = weight if self.padding_idx is None else weight.at[self.padding_idx].set(0)

    def _shapes(self) -> Shapes:
        return {"weight": (self.num_embeddings, self.embedding_dim)}


class Embedding(_Table):
    """`embedding` with its own table, standard normal by default. The row `padding_idx` starts as zeros."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        weight_init: init.Initializer | None = None,
        dtype: Any = None,
        key: ws.Array | None = None,
    ) -> None:
        self._set_table(num_embeddings, embedding_dim, padding_idx, weight_init, Source("Embedding", key, dtype))

    def __call__(self, input: ArrayLike) -> ws.Array:
        return embedding(input, self.weight, self.padding_idx)


class EmbeddingBag(_Table):
    """`embedding_bag` with its own table, standard normal by default. The row `padding_idx` starts as zeros."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        mode: str = "mean",
        padding_idx: int | None = None,
        weight_init: init.Initializer | None = None,
        dtype: Any = None,
        key: ws.Array | None = None,
    ) -> None:
        _arguments.choice("EmbeddingBag", "mode", mode, ("sum", "mean"))
        self.mode = mode
        self._set_table(num_embeddings, embedding_dim, padding_idx, weight_init, Source("EmbeddingBag", key, dtype))

    def __call__(self, input: ArrayLike, *, per_sample_weights: ArrayLike | None = None) -> ws.Array:
        return embedding_bag(
            input, self.weight, mode=self.mode, per_sample_weights=per_sample_weights, padding_idx=self.padding_idx
        )
