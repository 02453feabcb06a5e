"""A session's nodes as traced arrays, for the length of one step or one routine."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

import wholestep as ws
from wholestep._base.errors import ShapeError, StateError
from wholestep._graph.core import DType, Origin, tape
from wholestep.session._memory import Memory, converted, require_gradient, shaped
from wholestep.session._node import VIRTUAL, Node, beneath
from wholestep.session._registry import require_live


class Frame:
    """`load` gives what a slot held beforehand. With `fetches`, inputs move on to the batch of the present step."""

    def __init__(self, memory: Memory, load: Callable[[str], Any], *, fetches: bool = False) -> None:
        self.written: dict[str, Any] = {}
        self.nudges: Mapping[Node, ws.Array] = {}  # zeros added to formulas, whose gradients are then the formulas' own
        self.known: dict[Node, ws.Array] = {}
        self.fed: set[str] = set()  # the slots of the inputs that were assigned before their `value` was read
        self._read: set[Node] = set()
        self._memory = memory
        self._load = load
        self._fetches = fetches
        self._assigned: set[Node] = set()

    def slot(self, slot: str) -> Any:
        return self.written[slot] if slot in self.written else self._load(slot)

    def value(self, node: Node) -> ws.Array:
        """In the node's `working_dtype`."""
        for needed in beneath([node], self.known):
            with attributed_to(needed.origin):
                self.known[needed] = self._leaf(needed) if needed.operation is None else self._formula(needed)
        return self.known[node]

    def read(self, node: Node, *, grad: bool) -> ws.Array:
        if not grad:
            self._read.add(node)
            return self.value(require_live(node)).astype(node.dtype, copy=False)
        self._require_kept_gradient(node)
        if node.grad_slot not in self.written:
            self._memory.stored(node, node.grad_slot)
        array: ws.Array = self.slot(node.grad_slot)
        return array

    def write(self, node: Node, given: Any, *, grad: bool) -> None:
        """What is computed from the node is computed again when it is next read."""
        array = converted(given, require_live(node).grad_dtype if grad else node.dtype, str(node))
        if grad:
            self._require_kept_gradient(node)
            self.written[node.grad_slot] = shaped(array, node)
            return
        if node.kind == "input" and node not in self._read:
            self.fed.add(node.value_slot)
        if not _is_other_batch(array, node):
            array = shaped(array, node)
            if node.storage != VIRTUAL:
                self.written[node.value_slot] = array
        stale = {node}
        for other in sorted(self.known.keys() - self._assigned, key=lambda other: other.id):
            if not stale.isdisjoint(other.operands):
                stale.add(other)
                del self.known[other]
        self.known[node] = array.astype(working_dtype(node), copy=False)
        self._assigned.add(node)

    @contextlib.contextmanager
    def exposed(self) -> Iterator[None]:
        """Let every tensor's `value` and `grad` stand for this frame's."""
        outer, self._memory.contents = self._memory.contents, self
        try:
            yield
        finally:
            self._memory.contents = outer

    def _leaf(self, node: Node) -> ws.Array:
        if node.batch and self._fetches:
            data = self._load(node.data_slot)
            start = _product_modulo(self._load(self._memory.registry.step.value_slot), node.batch, len(data))
            self.written[node.value_slot] = ws.take(data, (start + ws.arange(node.batch)) % len(data), axis=0)
        array: ws.Array = self.slot(node.value_slot)
        return array.astype(working_dtype(node), copy=False)

    def _formula(self, node: Node) -> ws.Array:
        assert node.operation is not None
        working = working_dtype(node)
        dtype = functools.reduce(_wider, (self.known[operand].dtype for operand in node.operands), working)
        arrays = [self.known[operand].astype(dtype, copy=False) for operand in node.operands]
        try:
            y = node.operation.compute(node.axes, [operand.axes for operand in node.operands], arrays)
        except ShapeError:
            if all(x.shape == operand.axes.shape for x, operand in zip(arrays, node.operands, strict=True)):
                raise
            shapes = " and ".join(f"{operand} is {x.shape}" for x, operand in zip(arrays, node.operands, strict=True))
            raise ShapeError(
                f"The batches do not fit in {node}, made at {node.place}: {shapes}. "
                "Give every input that it uses a batch of the same size."
            ) from None
        y = y.astype(working, copy=False)
        if node.varies and node.dtype != node.grad_dtype:
            y = _rounded(y, node.dtype, node.grad_dtype)
        return y + self.nudges[node] if node in self.nudges else y

    def _require_kept_gradient(self, node: Node) -> None:
        if require_live(node).grad_slot not in self._memory.slots:
            require_gradient(node)
        if node.storage == VIRTUAL:
            raise StateError(
                f"{node} is virtual, so its gradient is not kept. Call session.host({node.id}), "
                'or set its storage to "device-only", and refresh.'
            )


def working_dtype(node: Node) -> DType:
    """One that holds both the node's values and its gradients."""
    return _wider(node.dtype, node.grad_dtype) if node.varies else node.dtype


@contextlib.contextmanager
def attributed_to(origin: Origin | None, phase: str = "forward") -> Iterator[None]:
    """Have `explain` and `debug` show this line, and not the one that happened to compile the code first.

    None is for the user's own functions, whose lines speak for themselves.
    """
    outer, tape.origin = tape.origin, origin and origin._replace(phase=phase)
    try:
        yield
    finally:
        tape.origin = outer


def _wider(a: DType, b: DType) -> DType:
    """The step count, and two different half precisions, need float32."""
    return a if a == b else np.dtype(np.float64 if np.float64 in (a, b) else np.float32)


@functools.partial(ws.custom_vjp, nondiff_argnums=(1, 2))
def _rounded(x: ws.Array, dtype: DType, grad_dtype: DType) -> ws.Array:
    """x at the precision of `dtype`, with its gradient at that of `grad_dtype`. Both stay in the dtype of x."""
    return x.astype(dtype).astype(x.dtype)


_rounded.defvjp(
    lambda x, dtype, grad_dtype: (x.astype(dtype).astype(x.dtype), None),
    lambda dtype, grad_dtype, _, g: (g.astype(grad_dtype).astype(g.dtype),),
)


def _is_other_batch(array: ws.Array, node: Node) -> bool:
    """Whether an array differs from an input only in the sizes of its batch axes."""
    shape, count = node.axes.shape, node.axes.ranks[0]
    alike = array.ndim == len(shape) and array.shape[count:] == shape[count:]
    return node.kind == "input" and alike and array.shape != shape


def _product_modulo(x: ws.Array, factor: int, modulus: int) -> ws.Array:
    """`x * factor % modulus`, by long multiplication where the product would overflow."""
    x = x % modulus
    if factor * modulus < 2**31:
        return x * factor % modulus
    total = x
    for bit in f"{factor:b}"[1:]:
        total = (total + total) % modulus
        total = (total + x) % modulus if bit == "1" else total
    return total
