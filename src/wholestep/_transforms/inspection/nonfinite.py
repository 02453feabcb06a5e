"""Finding the operation that is to blame for a NaN or an infinity.

Sound code makes them too: a mask is filled with -inf, and `where` computes the side that it then discards. So an
infinity that the code spells out is taken as meant. Any other is a *fault*, and each element that it reaches carries
its number, until a `select` drops the element. A fault counts once it reaches a result, or an operation that mixes
elements, such as a sum. Of those that count, the earliest is reported.

A fault in the condition of a `select` goes on to its result, unless the code has tested for that fault:
`where(isfinite(x), x, 0)` deals with it, while `where(x > 0, x, 0)` only hides it.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from wholestep._base.errors import NonFiniteError
from wholestep._graph.core import Host, Node, StopGradient
from wholestep._graph.movement import Broadcast, Reshape, Slice, Transpose
from wholestep._graph.scalar import BOOL, SCALAR_OPS, Cast, Map, is_float
from wholestep._graph.text import primitive_text
from wholestep._transforms.inspection.calls import source_of

Blame: TypeAlias = Host | None  # for each element the earliest fault behind it, or None if no element has one

_BLAMELESS = np.iinfo(np.int32).max
_PHASES = {"forward": "the forward pass", "backward": "the backward pass", "update": "the update"}


class NonfiniteFinder:
    """Follows the faults of one call."""

    def __init__(self, function: str) -> None:
        self._function = function
        self._faults: list[Callable[[], str]] = []
        self._earliest = _BLAMELESS
        self._tested: set[int] = set()  # the faults that isnan, isinf or isfinite have met
        self._infinite_input: str | None = None

    def argument(self, name: str, data: Host) -> Blame:
        """An infinite argument may be a mask, or a best loss so far. It counts only if a new result is not finite."""
        if not (bad := _nonfinite(data)).any():
            return None
        if not (nan := np.isnan(data)).any():
            self._infinite_input = self._infinite_input or f"{name} already holds {_found(data, bad)}"
            return None
        return self._fault(nan, lambda: f"{self._function} was given a NaN: {name} already holds {_found(data, nan)}.")

    def after(self, node: Node, operands: Sequence[Host], blames: Sequence[Blame], result: Host, where: str) -> Blame:
        """The blame for the result of a node that has no nested graph."""
        primitive = node.primitive
        if isinstance(primitive, Broadcast | Reshape | Slice | Transpose | StopGradient):
            return None if blames[0] is None else primitive.evaluate(blames[0])
        if elementwise := isinstance(primitive, Map | Cast):
            inherited = self._inherited(primitive.op if isinstance(primitive, Map) else None, operands, blames)
        else:
            inherited = None
            self.count(blames)
        if not operands or not (bad := _nonfinite(result)).any():
            return inherited

        def in_operands(test: Callable[[Host], Host]) -> Host:
            found = [test(x) if elementwise else test(x).any() for x in operands if is_float(x.dtype)]
            return np.asarray(np.any(found, axis=0))

        made = np.where(np.isnan(result), ~in_operands(np.isnan), bad & ~in_operands(_nonfinite))
        if not made.any():
            return inherited
        shown = operands if elementwise else ()
        return _least([inherited, self._fault(made, lambda: self._report(node, shown, result, made, where))])

    def count(self, blames: Sequence[Blame]) -> None:
        """These values can no longer be discarded."""
        self._earliest = min([self._earliest, *(int(b.min(initial=_BLAMELESS)) for b in blames if b is not None)])
        if self._earliest == 0:  # otherwise an earlier one may yet come to count
            self.raise_earliest()

    def raise_earliest(self, results: Sequence[Host] = ()) -> None:
        if self._earliest != _BLAMELESS:
            note = f"\nBefore that: {self._infinite_input}." if self._infinite_input else ""
            raise NonFiniteError(self._faults[self._earliest]() + note) from None
        if self._infinite_input and any(_nonfinite(result).any() for result in results):
            raise NonFiniteError(f"{self._function} was given an infinity: {self._infinite_input}.")

    def _inherited(self, op: str | None, operands: Sequence[Host], blames: Sequence[Blame]) -> Blame:
        """The blame that an elementwise result takes from its operands."""
        if op is None or all(blame is None for blame in blames):
            return _least(blames)
        own = [np.full(x.shape, _BLAMELESS) if b is None else b for x, b in zip(operands, blames, strict=True)]
        if op == "select":
            condition, if_true, if_false = operands
            decides = (if_true != if_false) & ~np.isin(own[0], list(self._tested))
            return _least([np.where(condition, own[1], own[2]), np.where(decides, own[0], _BLAMELESS)])
        blame = np.asarray(np.min(own, axis=0))
        sound = [(x, faults == _BLAMELESS) for x, faults in zip(operands, own, strict=True)]
        if op in ("and", "or") and operands[0].dtype == BOOL:  # a sound operand may settle the result alone
            return np.where(np.any([ok & (x == (op == "or")) for x, ok in sound], axis=0), _BLAMELESS, blame)
        if SCALAR_OPS[op].compares:  # a test compares a value with itself, or with an infinity that is meant
            tests = np.any([ok & _nonfinite(x) for x, ok in sound], axis=0) | (operands[0] is operands[1])
            self._tested.update(np.unique(blame[tests]).tolist())
        return blame

    def _fault(self, elements: Host, report: Callable[[], str]) -> Blame:
        self._faults.append(report)
        return np.where(elements, len(self._faults) - 1, _BLAMELESS).astype(np.int32)

    def _report(self, node: Node, operands: Sequence[Host], result: Host, made: Host, where: str) -> str:
        origin, operation = node.origin, _name(node.primitive)
        source = getattr(origin, "of", None)
        subject = operation if source is None else f"the gradient of {_name(source)}"
        lines = [
            f"In {_PHASES[origin.phase]} of {self._function}{where}, {subject} gave {_found(result, made)}.",
            f'  File "{origin.file}", line {origin.line}',
            *([f"    {text}"] if (text := source_of(origin)) else []),
        ]
        if operands:
            at = _first(made)
            lines.append(f"There, {operation}({', '.join(_number(x[at]) for x in operands)}) = {_number(result[at])}.")
        else:
            lines.append(
                f"The operation was {primitive_text(node.primitive)}, with a result of {node.outputs[0].type}."
            )
        return "\n".join(lines)


def _nonfinite(data: Host) -> Host:
    return np.asarray(~np.isfinite(data)) if is_float(data.dtype) else np.asarray(False)


def _least(blames: Sequence[Blame]) -> Blame:
    present = [blame for blame in blames if blame is not None]
    return np.asarray(np.min(present, axis=0)) if present else None


def _first(elements: Host) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(elements.argmax(), elements.shape)))


def _found(data: Host, elements: Host) -> str:
    at = _first(elements)
    return _number(data[at]) + (f" at {list(at)} ({elements.sum():,} of {data.size:,} elements)" if at else "")


def _number(element: Host) -> str:
    return f"{float(element):.6g}".replace("nan", "NaN")


def _name(primitive: object) -> str:
    """What a user would call the operation."""
    if hasattr(primitive, "name"):
        return str(primitive.name).lstrip("_")
    op = getattr(primitive, "op", None)
    if isinstance(primitive, Map) or op is None:
        return {"dot": "matmul", "logistic": "sigmoid"}.get(name := op or type(primitive).__name__.lower(), name)
    return str({"add": "sum", "mul": "prod"}.get(op, op))
