"""The loss over many batches, as the host adds it up."""

import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from wholestep._graph.scalar import SCALAR_OPS
from wholestep.train._formula import evaluate


@dataclasses.dataclass
class Totals:
    """For each formula, as JSON: the examples, and then the total and the weight of each of its terms.

    A loss has one formula, unless its Python takes another path for some shapes of batch.
    """

    by_formula: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    averages_loss: bool = False  # whether the state's plain `metrics.Mean`s were given this loss

    @classmethod
    def from_bookmark(cls, saved: Mapping[str, Any]) -> "Totals":
        if "totals" in saved:
            return cls(**saved["totals"])
        # Earlier checkpoints have one mean by examples. The space keeps it apart from one with another denominator.
        examples = saved["examples"]
        return cls({' [["mean"]]': [examples, saved["loss_sum"], examples]} if examples else {})

    def add(self, formula: str, examples: int, terms: Sequence[Sequence[float]]) -> None:
        """`terms` has the values and then the weights of each term in turn, by batch. A sum has the weight 1."""
        if (sums := self.by_formula.get(formula)) is None:
            sums = self.by_formula[formula] = [0.0] * (1 + len(terms))
        sums[0] += examples
        for place in range(1, len(terms), 2):
            total, count = sums[place], sums[place + 1]
            for value, weight in zip(terms[place - 1], terms[place], strict=True):
                if weight:
                    total += value * weight
                    count += weight
            sums[place], sums[place + 1] = total, count

    def merge(self, other: Mapping[str, Sequence[float]]) -> None:
        for formula, sums in other.items():
            own = self.by_formula.get(formula, [0.0] * len(sums))
            self.by_formula[formula] = [a + b for a, b in zip(own, sums, strict=True)]

    def loss(self) -> float:
        """The loss of all the batches as one. It is NaN if they had nothing to count."""
        parts = [(_loss(formula, sums[1:]), sums[0]) for formula, sums in self.by_formula.items() if any(sums[2::2])]
        if len(parts) <= 1:
            return parts[0][0] if parts else math.nan
        return sum(loss * examples for loss, examples in parts) / sum(examples for _, examples in parts)


@np.errstate(all="ignore")
def _loss(formula: str, sums: Sequence[float]) -> float:
    code = json.loads(formula)
    kinds = [instruction[0] for instruction in code if len(instruction) == 1]
    parts = zip(kinds, sums[::2], sums[1::2], strict=True)
    terms = [np.float64(total if kind == "sum" or not weight else total / weight) for kind, total, weight in parts]
    return float(evaluate(code, terms, _apply))


def _apply(op: str, *operands: Any) -> Any:
    return operands[0] if op == "stop_gradient" else SCALAR_OPS[op].evaluate(*map(np.asarray, operands))
