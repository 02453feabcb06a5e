"""What runs in Python before each call of a compiled program: the arithmetic on stand-ins that its trace recorded."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from wholestep._array.standins import Recorder, kind_of
from wholestep._graph.core import Host
from wholestep._transforms.placement import dense
from wholestep._transforms.reads.watch import have_same_bits, is_same

ARGUMENTS = 0  # the step whose result is the contents of the call's arrays


class Prologue:
    def __init__(self, recorder: Recorder, inputs: Sequence[int]) -> None:
        """`inputs` are the steps whose results the graph takes."""
        # Reading an argument and making an input are of use only to other steps and to the graph. The rest are also
        # there to be checked, since the function may have looked at their types.
        optional = {*recorder.inputs.values(), *(i for i, s in enumerate(recorder.steps) if ARGUMENTS in s.operands)}
        needed = {*inputs, *recorder.pinned, *set(range(len(recorder.steps))) - optional}
        for position in reversed(range(len(recorder.steps))):
            if position in needed:
                needed.update(recorder.steps[position].operands)
        self._steps = [
            (position, *recorder.steps[position], kind_of(recorder.results[position]))
            for position in sorted(needed - {ARGUMENTS})
        ]
        self._pinned, self._inputs = list(recorder.pinned.items()), inputs

    def __bool__(self) -> bool:
        return bool(self._steps)

    def __call__(self, arguments: Sequence[Any]) -> list[Host] | None:
        """The graph's further inputs, or None if the trace does not hold for this call."""
        results: dict[int, Any] = {ARGUMENTS: arguments}
        try:
            for position, function, operands, kind in self._steps:
                results[position] = result = function(*[results[operand] for operand in operands])
                if type(result) is not kind and kind_of(result) != kind:
                    return None
        except Exception:  # tracing again raises it at the user's line
            return None
        for position, value in self._pinned:
            if not (have_same_bits if isinstance(value, np.ndarray) else is_same)(results[position], value):
                return None
        return [dense(results[position]) for position in self._inputs]
