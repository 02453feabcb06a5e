"""What runs in Python before each call of a compiled program: the arithmetic on stand-ins that its trace recorded."""

import operator
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from wholestep._array.standins import SCALARS, Recorder, kind_of
from wholestep._graph.core import Host
from wholestep._transforms.placement import dense
from wholestep._transforms.reads.watch import have_same_bits, is_same

ARGUMENTS = 0  # the step whose result is the contents of the call's arrays


class Prologue:
    def __init__(self, recorder: Recorder, inputs: Sequence[int], without: Collection[int] = ()) -> None:
        """`inputs` are the steps whose results the graph takes. Those in `without` are the graph's to compute."""
        # A step that reads an argument or makes an input runs only if another step or the graph uses its result. Every
        # other step always runs, so that its type is checked: the function may have branched on that type.
        readers = (position for position, step in enumerate(recorder.steps) if ARGUMENTS in step.operands)
        optional = {*recorder.inputs.values(), *recorder.constants, *readers}
        needed = {*inputs, *recorder.pinned, *set(range(len(recorder.steps))) - optional}.difference(without)
        for position in reversed(range(len(recorder.steps))):
            if position in needed:
                needed.update(recorder.steps[position].operands)
        self._constants = {position: recorder.results[position] for position in needed & recorder.constants}
        steps = [
            (position, *recorder.steps[position], kind_of(recorder.results[position]))
            for position in sorted(needed - {ARGUMENTS} - recorder.constants)
        ]
        self._sources, self._steps = [s for s in steps if not s[2]], [s for s in steps if s[2]]
        self._readers = [function for _, function, _, _ in self._sources]
        self._pinned = [(position, value) for position, value in recorder.pinned.items() if position in needed]
        self._inputs = inputs
        # A number cannot change, so while the variables hold the same ones, the last answer is still right.
        has_only_numbers = all(_is_immutable(recorder.results[step[0]]) for step in self._sources)
        self._can_remember = has_only_numbers and ARGUMENTS not in needed
        self._last: tuple[list[Any], list[Host] | None] | None = None

    def __bool__(self) -> bool:
        return bool(self._sources or self._steps)

    def __call__(self, arguments: Sequence[Any]) -> list[Host] | None:
        """The graph's further inputs, or None if the trace does not hold for this call."""
        try:
            sources = list(map(operator.call, self._readers))
            if (last := self._last) and all(map(operator.is_, sources, last[0])):
                return last[1]
            inputs = self._run(arguments, sources)
        except Exception:  # tracing again raises it at the user's line
            return None
        if self._can_remember:
            self._last = sources, inputs
        return inputs

    def _run(self, arguments: Sequence[Any], sources: list[Any]) -> list[Host] | None:
        results: dict[int, Any] = {ARGUMENTS: arguments, **self._constants}
        for (position, _, _, kind), result in zip(self._sources, sources, strict=True):
            results[position] = result
            if type(result) is not kind and kind_of(result) != kind:
                return None
        for position, function, operands, kind in self._steps:
            results[position] = result = function(*[results[operand] for operand in operands])
            if type(result) is not kind and kind_of(result) != kind:
                return None
        for position, value in self._pinned:
            if not (have_same_bits if isinstance(value, np.ndarray) else is_same)(results[position], value):
                return None
        return [dense(results[position]) for position in self._inputs]


def _is_immutable(value: Any) -> bool:
    return all(map(_is_immutable, value)) if type(value) is tuple else isinstance(value, SCALARS) or callable(value)
