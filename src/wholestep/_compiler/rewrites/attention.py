"""Attention one block of scores at a time, so that memory is linear in the length and a block stays in cache.

The forward pass has a task for each block of queries. It runs along the keys with a running peak and total for each
softmax, and rescales what it has so far whenever the peak grows. The backward pass computes each block of weights
again. Both skip the blocks whose weights are all exactly zero. `_graph/attention.py` describes the inputs.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from wholestep._compiler.primitives import Assemble, Region, parallel_scan
from wholestep._graph import build
from wholestep._graph.attention import Attention, AttentionCall, Weighting
from wholestep._graph.contraction import Dot
from wholestep._graph.control import cond, scan
from wholestep._graph.core import Primitive, Shape, Value, Values
from wholestep._graph.indexing import Scatter
from wholestep._graph.movement import Pad, Slice
from wholestep._graph.scalar import BOOL

# A block's length is a multiple of this, which fills the widest vectors.
_BLOCK_MULTIPLE = 16
# The backward pass of one head is cut into parts, each with a gradient of all the queries, until there are this many
# tasks. A part has enough keys to repay clearing and adding up that gradient, and few parts keep the memory linear.
_WANTED_BACKWARD_TASKS = 64
_MIN_KEYS_PER_PART = 1024
_MAX_PARTS = 4


@dataclasses.dataclass(frozen=True)
class InBlocks:
    """The rewrite, for blocks of at most so many queries and keys."""

    queries: int
    keys: int

    def __call__(self, primitive: Primitive, inputs: Values) -> Values | None:
        if not isinstance(primitive, AttentionCall) or not all(x.size for x in inputs):
            return None
        queries, keys, values, *rest = inputs
        cuts = _Cut.of(queries.shape[-2], self.queries), _Cut.of(keys.shape[-2], self.keys)
        blocks = _Blocks(primitive.weighting, *cuts, (queries, keys, values), rest[: primitive.operands])
        return blocks.forward() if isinstance(primitive, Attention) else blocks.backward(*rest[primitive.operands :])


class _Cut(NamedTuple):
    """An axis of `length` as `blocks` of `size`. The last block is filled up with zeros."""

    length: int
    blocks: int
    size: int

    @classmethod
    def of(cls, length: int, most: int) -> "_Cut":
        blocks = -(-length // most)
        return cls(length, blocks, -(-length // (blocks * _BLOCK_MULTIPLE)) * _BLOCK_MULTIPLE)

    @property
    def is_padded(self) -> bool:
        return self.length < self.blocks * self.size

    def split(self, x: Value, axis: int) -> Value:
        """The axis, counted from the end, as [blocks, size]. One that is broadcast becomes [1, 1]."""
        before, after = x.shape[:axis], x.shape[x.ndim + axis + 1 :]
        if x.shape[axis] != self.length:
            return build.reshape(x, (*before, 1, 1, *after))
        if self.is_padded:
            x = Pad((0,) * x.ndim, (1,) * x.ndim, (*before, self.blocks * self.size, *after))(x)
        return build.reshape(x, (*before, self.blocks, self.size, *after))

    def rows(self, x: Value) -> Value:
        """[*batch, length, n] as [*batch, blocks, size, n], with each block contiguous in memory."""
        return _stored(self.split(x, -2))

    def joined(self, x: Value) -> Value:
        """The inverse of `rows`."""
        *batch, _, _, width = x.shape
        x = build.reshape(x, (*batch, self.blocks * self.size, width))
        return Slice((0,) * x.ndim, (1,) * x.ndim, (*batch, self.length, width))(x) if self.is_padded else x


class _Blocks:
    """One call, cut into blocks. An operand is [*batch, query blocks, key blocks, queries, keys], or 1 for any."""

    def __init__(self, weighting: Weighting, rows: _Cut, columns: _Cut, attended: Values, operands: Values) -> None:
        self._weighting, self._rows, self._columns = weighting, rows, columns
        queries, keys, values = attended
        self._batch, self._dot = queries.shape[:-2], Dot(operand_dtype=weighting.operand_dtype)
        self._queries, self._values = rows.rows(queries), columns.rows(values)
        self._transposed_keys = _stored(_swapped(columns.split(keys, -2)))
        self._operands = [build.moveaxis(rows.split(columns.split(x, -1), -3), x.ndim - 1, x.ndim) for x in operands]
        # The positions of the queries and of the keys come last.
        ones = (1,) * len(self._batch)
        for cut, shape in ((rows, (rows.blocks, 1, rows.size, 1)), (columns, (1, columns.blocks, 1, columns.size))):
            self._operands.append(build.reshape(build.iota((cut.blocks * cut.size,), 0), (*ones, *shape)))

    def forward(self) -> Values:
        rows, dtype = self._rows, self._queries.dtype
        grid = (*self._batch, rows.blocks)

        def task(queries: Value, *by_key_block: Value) -> Values:
            def step(carry: Values, keys: Value, values: Value, *operands: Value) -> Values:
                mixed, peak, total = carry
                scores = self._masked(self._scores(queries, keys), operands)
                new_peak = _map("max", peak, _reduce_rows("max", scores))
                weights, shrink = (_shifted_exp(x, _peak_or_zero(new_peak)) for x in (scores, peak))
                more = self._dot(self._dropped(weights, operands), values)
                total = _map("add", _map("mul", total, shrink), _reduce_rows("add", weights))
                return [_map("add", _map("mul", mixed, shrink), more), new_peak, total]

            start = [(self._values.shape[-1], 0), (1, -math.inf), (1, 0)]
            carry = [build.full((rows.size, width), number, dtype) for width, number in start]
            mixed, peak, total = self._over_needed_blocks(step, carry, by_key_block)
            factor = _map("div", 1, total)
            if self._weighting.masks:
                factor = _map("select", _map("eq", total, 0), 0, factor)
            return [_map("mul", mixed, factor), _peak_or_zero(peak), factor]

        shared = [_repeated(x, len(self._batch), rows.blocks) for x in (self._transposed_keys, self._values)]
        by_key_block = [self._needed([]), *shared, *map(self._for_every_block, self._operands)]
        return list(map(rows.joined, parallel_scan(task, grid, [self._queries, *by_key_block])))

    def backward(self, mixed: Value, peak: Value, factor: Value, cotangent: Value) -> Values:
        rows, columns, rank = self._rows, self._columns, len(self._batch)
        # The cotangent of a score is its weight times the difference between its weight's cotangent and this mean.
        mean = _reduce_rows("add", _map("mul", cotangent, mixed))
        cotangent, mean, peak, factor = map(rows.rows, (cotangent, mean, peak, factor))

        def task(*arguments: Value) -> Values:
            by_query_block, by_key_block = arguments[:5], arguments[5:]
            places = build.iota((rows.blocks,), 0)

            def key_block(carry: Values, slices: Values) -> tuple[Values, Values]:
                transposed_keys, values, needed, *operands = slices
                keys = _stored(_swapped(transposed_keys))
                step = functools.partial(self._backward_step, transposed_keys, keys, _stored(_swapped(values)))
                start = [*carry, build.zeros(keys), build.zeros(values)]
                found = self._over_needed_blocks(step, start, [needed, places, *by_query_block, *operands])
                return found[:1], found[1:]

            to_queries, others = scan(key_block, [build.zeros(arguments[0])], by_key_block, blocks_per_part, False)
            return [*to_queries, *others]

        wanted = min(-(-_WANTED_BACKWARD_TASKS // math.prod(self._batch)), columns.length // _MIN_KEYS_PER_PART)
        parts = max(n for n in range(1, _MAX_PARTS + 1) if columns.blocks % n == 0 and n <= max(wanted, 1))
        blocks_per_part, grid = columns.blocks // parts, (*self._batch, parts)
        by_pair = [self._needed([cotangent, mean]), *map(self._for_every_block, self._operands)]
        by_key_block = [self._transposed_keys, self._values, *(build.moveaxis(x, rank, rank + 1) for x in by_pair)]
        arguments = [
            *(_repeated(x, rank, parts) for x in (self._queries, cotangent, mean, peak, factor)),
            *(build.reshape(x, (*grid, blocks_per_part, *x.shape[rank + 1 :])) for x in by_key_block),
        ]
        to_queries, *others = parallel_scan(task, grid, arguments)
        to_keys, to_values = (
            columns.joined(build.reshape(x, (*self._batch, columns.blocks, *x.shape[-2:]))) for x in others
        )
        return [rows.joined(build.reduce("add", to_queries, [rank])), to_keys, to_values]

    def _backward_step(
        self, transposed_keys: Value, keys: Value, transposed_values: Value, carry: Values, *slices: Value
    ) -> Values:
        """Add what one block of scores gives to the cotangents of all the queries, and of its own keys and values."""
        (to_queries, to_keys, to_values), (place, queries, cotangent, mean, peak, factor, *operands) = carry, slices
        # The padding, and a query that may see nothing, take no part even if a key or a value is NaN.
        sees = [_map("ne", factor, 0)] if self._weighting.masks or self._rows.is_padded else []
        scores = self._masked(self._scores(queries, transposed_keys), operands, sees)
        weights = _map("mul", _shifted_exp(scores, peak), factor)
        to_weights = self._dropped(self._dot(cotangent, transposed_values), operands)
        to_scores = _map("mul", _map("mul", weights, _map("sub", to_weights, mean)), self._weighting.scale)
        for mask in (*self._masks(operands), *sees):
            to_scores = _map("select", mask, to_scores, 0) if mask.dtype == BOOL else to_scores
        return [
            Scatter("add")(to_queries, self._dot(to_scores, keys), place),
            _map("add", to_keys, self._dot(_swapped(to_scores), queries)),
            _map("add", to_values, self._dot(_swapped(self._dropped(weights, operands)), cotangent)),
        ]

    # One block of scores.

    def _scores(self, queries: Value, transposed_keys: Value) -> Value:
        return _map("mul", self._dot(queries, transposed_keys), self._weighting.scale)

    def _masks(self, operands: Values) -> list[Value]:
        """The given masks, and then those that follow from positions."""
        masks, (query, key) = list(operands[: self._weighting.masks]), operands[-2:]
        if self._weighting.is_causal:
            masks.append(_map("le", key, query))
        if self._columns.is_padded:
            masks.append(_map("lt", key, self._columns.length))
        return masks

    def _masked(self, scores: Value, operands: Values, more: Values = ()) -> Value:
        for mask in (*self._masks(operands), *more):
            scores = _map("select", mask, scores, -math.inf) if mask.dtype == BOOL else _map("add", scores, mask)
        return scores

    def _dropped(self, weights: Value, operands: Values) -> Value:
        if self._weighting.dropout is None:
            return weights
        given = operands[self._weighting.masks : -2]
        return self._weighting.dropout(weights, *(build.broadcast(x, weights.shape) for x in given))

    # Skipping blocks.

    def _over_needed_blocks(self, step: Callable[..., Values], start: Values, arrays: Values) -> Values:
        """Apply `step(carry, *slices)` along the arrays, except the first, which says which blocks to take."""

        def iteration(carry: Values, slices: Values) -> tuple[Values, Values]:
            if not (self._weighting.masks or self._weighting.is_causal):
                return step(carry, *slices[1:]), []
            return cond(slices[0], lambda: step(carry, *slices[1:]), lambda: carry), []

        return scan(iteration, start, arrays, arrays[0].shape[0], False)[0]

    def _needed(self, others: Values) -> Value:
        """[*batch, query blocks, key blocks]: whether leaving a block out could change a result.

        A block's weights are zero if the masks put all its scores so far below a row's best that `exp` underflows,
        whatever the queries and keys add. Zero times NaN is NaN, so a head with anything that is not finite among its
        inputs or the `others` needs every block.
        """
        rank = len(self._batch)

        def longest(x: Value) -> Value:
            squares = build.reduce("add", _map("mul", x, x), [rank + 2])
            return _map("sqrt", build.reduce("max", squares, [rank, rank + 1]))

        # Two scores differ by at most twice their bound, and rounding their sums with the masks can double that.
        bound = _map("mul", longest(self._queries), longest(_swapped(self._transposed_keys)))
        underflow = 1 - math.log(np.finfo(bound.dtype).smallest_subnormal)
        limit = _map("add", _map("mul", bound, 4 * abs(self._weighting.scale)), underflow)
        for x in (self._values, *others):
            limit = _map("add", limit, _map("mul", longest(x), 0))
        is_skipped = _map("lt", build.reshape(limit, (*self._batch, 1, 1)), self._gaps())
        return build.broadcast(_map("not", is_skipped), (*self._batch, self._rows.blocks, self._columns.blocks))

    def _gaps(self) -> Value:
        """For each block, at least how far the masks put it below the best key of each of its queries."""
        rows, columns, rank, dtype = self._rows, self._columns, len(self._batch), self._queries.dtype
        if not self._weighting.masks:
            first_key = _map("mul", build.iota((1, columns.blocks), 1), columns.size)
            next_query = _map("mul", _map("add", build.iota((rows.blocks, 1), 0), 1), rows.size)
            return _map("select", _map("le", next_query, first_key), math.inf, build.full((), 0, dtype))
        bias = self._masked(build.full((), 0, dtype), self._operands)
        best_of_block = build.reduce("max", bias, [rank + 2, rank + 3])
        least_best = _reduce_rows("min", build.reduce("max", bias, [rank + 1, rank + 3]))
        return _map("select", _map("eq", best_of_block, -math.inf), math.inf, _map("sub", least_best, best_of_block))

    def _for_every_block(self, operand: Value) -> Value:
        return build.broadcast(operand, (*self._batch, self._rows.blocks, self._columns.blocks, *operand.shape[-2:]))


def _map(op: str, *operands: Value | float) -> Value:
    """A scalar operation that broadcasts."""
    shape: Shape = np.broadcast_shapes(*(x.shape for x in operands if isinstance(x, Value)))
    return build.apply(op, *(build.broadcast(x, shape) if isinstance(x, Value) else x for x in operands))


def _reduce_rows(op: str, x: Value) -> Value:
    return build.reshape(build.reduce(op, x, [x.ndim - 1]), (*x.shape[:-1], 1))


def _peak_or_zero(peak: Value) -> Value:
    """The peak is -inf while a row has seen no key, and subtracting that would give NaN."""
    return _map("select", _map("eq", peak, -math.inf), 0, peak)


def _shifted_exp(x: Value, peak: Value) -> Value:
    """`exp(x - peak)`. As in `softmax`, infinite scores share the whole weight."""
    return _map("exp", _map("select", _map("eq", x, math.inf), 0, _map("sub", x, peak)))


def _swapped(x: Value) -> Value:
    return build.moveaxis(x, x.ndim - 1, x.ndim - 2)


def _repeated(x: Value, axis: int, count: int) -> Value:
    shape: Sequence[int] = (*x.shape[:axis], count, *x.shape[axis:])
    return build.spread(x, tuple(shape), [other for other in range(len(shape)) if other != axis])


def _stored(x: Value) -> Value:
    """A row-major copy, which the loops that use it then need not pack."""
    return Assemble(x.shape, (Region.dense(x.shape),), 1, tuple(range(x.ndim)))(x)
