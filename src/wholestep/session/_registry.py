"""The nodes of a session: making them, finding them, closing and dropping them."""

import operator
from typing import Any

import wholestep as ws
from wholestep._base.errors import ArgumentError, NotFoundError, StateError
from wholestep._graph.core import DType, caller, tape
from wholestep.session._axes import Axes
from wholestep.session._inference import check_new
from wholestep.session._node import HOSTED, Node


class Registry:
    def __init__(self, dtype: DType, grad_dtype: DType | None) -> None:
        self.dtype = dtype
        self.grad_dtype = grad_dtype  # None follows `dtype`
        self.revision = 0  # rises with every change to the nodes
        self.step = Node(id=0, kind="step", label="step", origin=caller(), dtype=ws.int32, grad_dtype=dtype)
        self.step.declared = self.step.settled = Axes((), (), ())
        self.live: dict[int, Node] = {0: self.step}
        self._made = 1  # no id is used twice, so that a stale one cannot name another node
        self._dropped_labels: set[str] = set()

    def add(self, kind: str, label: str | None, **fields: Any) -> Node:
        """A new node. If its axes clash, it raises ShapeError and nothing is added."""
        if tape.nodes is not None:
            raise StateError(
                "A session's formulas cannot be built inside a routine or a transformed function. "
                "Compute on arrays there, such as `w.value * 2`, or build the formula beforehand."
            )
        grad_dtype = self.dtype if self.grad_dtype is None else self.grad_dtype
        node = Node(
            id=self._made, kind=kind, label=label, origin=caller(), dtype=self.dtype, grad_dtype=grad_dtype, **fields
        )
        if node.operands:
            node.varies = not node.is_detached and any(operand.varies for operand in node.operands)
            check_new(node, self.live.values())
        for operand in node.operands:
            operand.consumers += 1
        self.live[node.id] = node
        self._made += 1
        self.revision += 1
        return node

    @property
    def roots(self) -> list[Node]:
        return [node for node in self.live.values() if node.is_root]

    def find(self, key: int | str) -> Node:
        if isinstance(key, str):
            return self._labelled(key)
        if isinstance(key, bool) or not hasattr(key, "__index__"):
            raise ArgumentError(f"A node is found by its id or its label, got a {type(key).__name__}.")
        if (number := operator.index(key)) in self.live:
            return self.live[number]
        if 0 <= number < self._made:
            raise NotFoundError(f"#{number} is from a part of the session that was dropped. Build it again.")
        raise NotFoundError(f"#{number} is not yet made: the ids so far run from 0 to {self._made - 1}.")

    def require_root(self, node: Node) -> Node:
        if node.is_root:
            return node
        if node.is_closed:
            reason = "is from a part of the session that was closed"
        elif user := next((other for other in self.live.values() if node in other.operands), None):
            reason = f"is a subformula of {user}"
        else:
            reason = f"is not a formula, but {'an' if node.kind == 'input' else 'a'} {node.kind}"
        raise NotFoundError(f"{node} {reason}, so it is not a root. Get it with session[{node.id}].")

    def close(self) -> None:
        for node in self.roots:
            node.chosen_storage = HOSTED
        for node in self.live.values():
            node.is_closed = node is not self.step
            if node.kind in ("parameter", "formula"):
                node.varies = node.varies and any(operand.varies for operand in node.operands)
        self.revision += 1

    def drop(self, nodes: list[Node]) -> None:
        for node in nodes:
            node.is_dropped, node.initial = True, None
            del self.live[node.id]
            for operand in node.operands:
                operand.consumers -= 1
        self._dropped_labels.update(node.label for node in nodes if node.label)
        self.revision += 1

    def _labelled(self, label: str) -> Node:
        found = [node for node in self.live.values() if node.label == label]
        if len(found) == 1:
            return found[0]
        if found:
            raise NotFoundError(
                f"Several nodes are labelled {label!r}: {', '.join(f'#{x.id}' for x in found)}. Use an id."
            )
        if label in self._dropped_labels:
            raise NotFoundError(f"{label!r} is from a part of the session that was dropped. Build it again.")
        labels = dict.fromkeys(node.label for node in self.live.values() if node.label)
        raise NotFoundError(f"A node labelled {label!r} is not yet made. The labels so far are: {', '.join(labels)}.")


def require_live(node: Node) -> Node:
    if node.is_dropped:
        raise StateError(f"{node} is from a part of the session that was dropped. Build it again.")
    return node


def as_label(label: Any) -> str:
    if not (isinstance(label, str) and label.strip()):
        raise ArgumentError(f'A label is text, such as "w1". Got {label!r}.')
    return label
