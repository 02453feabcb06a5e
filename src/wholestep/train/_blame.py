"""Telling whether a NaN in training came in with the data."""

import collections

import numpy as np

import wholestep as ws
from wholestep._graph.scalar import is_float
from wholestep.train._batch import Batch

# A bad value spoils the loss of its own step, or only the gradient and so the next loss. If the step before those two
# had one in the same array, the loss is known to ignore it, as it would a mask of minus infinity.
_STEPS_KEPT = 3


class RecentBatches:
    """The batches of the latest calls, each with its steps that were run and the fit's step count before those."""

    def __init__(self) -> None:
        self.calls: collections.deque[tuple[Batch, range, int]] = collections.deque(maxlen=_STEPS_KEPT)

    def explain(self, step: int) -> str:
        """The likely cause and the remedy, for a loss or a state that is not finite at `step`, counted from 1."""
        harmless, before, now = (self._faults(step - back) for back in reversed(range(_STEPS_KEPT)))
        for number, faults in ((step - 1, before), (step, now)):
            if suspects := [text for place, text in faults.items() if place not in harmless]:
                return (
                    f"The cause is most likely the data: the batch of step {number:,} {suspects[0]}. "
                    "Remove or replace such values, as np.nan_to_num does, and check any scaling that divides by zero."
                )
        remedy = "Lower the learning rate, check the data," if step > 1 else "Check the loss and the starting weights,"
        return f"{remedy} or find the first bad value with ws.debug(nans=True)."

    def _faults(self, step: int) -> dict[tuple[str, str], str]:
        """For each array of a step's batch that has NaN or infinity, and for each of the two, a phrase that says so."""
        faults = {}
        for batch, span, done in self.calls:
            if 0 < step - done <= len(span):
                for path, leaf in ws.tree.leaves_with_path(batch.part(span[step - done - 1], 1).arguments):
                    values, (argument, _, within) = np.asarray(leaf), path.partition(".")
                    for kind, test in (("NaN", np.isnan), ("infinity", np.isinf)) if is_float(values.dtype) else ():
                        if (bad := test(values)).any():
                            first = tuple(map(int, np.unravel_index(bad.argmax(), bad.shape)))
                            where = f"item {argument}" + (within and f" ({within})")
                            faults[path, kind] = f"holds {kind} in its {where}, first at index {first}"
        return dict(sorted(faults.items(), key=lambda fault: fault[0][1] != "NaN"))
