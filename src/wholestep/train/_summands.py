"""What the elements of an array have been divided by, which says what their sum is: a sum over the batch, or a mean."""

import dataclasses
from collections.abc import Callable, Collection, Mapping

from wholestep._graph.core import Alias, Node, Value
from wholestep._graph.movement import Broadcast, Reshape, Slice, Transpose
from wholestep._graph.reduction import Reduce
from wholestep._graph.scalar import Cast, Map

_MAX_DEPTH = 12  # of the linear operations that are followed back from a sum


@dataclasses.dataclass(frozen=True)
class Summands:
    makers: Mapping[Value, Node]
    from_batch: Collection[Value]
    count_of: Callable[[Value], Value | None]  # of a number that counts the data, or of an array of means over that

    def count(self, value: Value) -> Value | None:
        """The count of the data that every element has been divided by, as in `losses * mask / mask.sum()`."""
        for _ in range(_MAX_DEPTH):
            if value.shape and (count := self.count_of(value)):
                return count
            node = self.makers.get(value)
            if node is None or not value.shape:
                return None
            op, inputs = _linear_op(node), [x for x in node.inputs if x in self.from_batch]
            if op == "div" and not (divisor := self._unspread(node.inputs[1])).shape and len(inputs) == 2:
                return self.count_of(divisor)
            if op == "mul" and len(inputs) == 2:
                first, second = (self.count(x) if self._is_quotient(x) else None for x in inputs)
                return None if first and second else first or second
            if (
                op not in ("move", "neg", "mul", "div")
                or len(inputs) != 1
                or (op == "div" and node.inputs[1] in inputs)
            ):
                return None
            value = inputs[0]
        return None

    def is_undivided(
        self, value: Value, by_example: Collection[Value], sized: Callable[[], Collection[Value]], depth: int = 0
    ) -> bool:
        """Whether each element belongs to one example, and has no factor that depends on the batch as a whole."""
        node = self.makers.get(value)
        op = node and _linear_op(node)
        if node is None or op is None or depth == _MAX_DEPTH:
            return value in by_example
        if op == "move":
            return self.is_undivided(node.inputs[0], by_example, sized, depth + 1)
        if value not in by_example:
            return False
        inputs = node.inputs[op == "select" :]
        varying = (self.is_undivided(x, by_example, sized, depth + 1) for x in inputs if x in self.from_batch)
        if op not in ("mul", "div"):
            return any(varying) or all(x not in self.from_batch for x in inputs)
        return all(varying) and not any(x not in self.from_batch and x in sized() for x in inputs)

    def _is_quotient(self, value: Value) -> bool:
        node = self.makers.get(self._unspread(value))
        return node is not None and node.primitive == Map("div")

    def _unspread(self, value: Value) -> Value:
        while (node := self.makers.get(value)) and isinstance(node.primitive, Broadcast | Reshape):
            value = node.inputs[0]
        return value


def _linear_op(node: Node) -> str | None:
    """The scalar operation of a node that scales or adds its inputs, or "move" for one that passes its input on."""
    primitive = node.primitive
    if isinstance(primitive, Map):
        return primitive.op if primitive.op in ("add", "sub", "neg", "mul", "div", "select") else None
    is_sum = isinstance(primitive, Reduce) and primitive.op == "add"
    return "move" if is_sum or isinstance(primitive, Alias | Cast | Broadcast | Reshape | Slice | Transpose) else None
