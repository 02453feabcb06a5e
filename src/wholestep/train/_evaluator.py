"""Scoring a state on some data."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

import wholestep as ws
from wholestep import nn
from wholestep.train._agreement import Checksum, require_same_data
from wholestep.train._batch import as_batch
from wholestep.train._feed import OutOfDataError
from wholestep.train._objective import unpack
from wholestep.train._ranks import Ranks
from wholestep.train._state import TrainState, averages_loss
from wholestep.train._totals import Totals
from wholestep.train._weighing import Descriptions, Scales


class Evaluator:
    """Runs `loss_fn` in inference mode over batches. Ranks take whole batches in turn."""

    def __init__(self, loss_fn: Callable[..., Any], device: str | None, ranks: Ranks, batch_axis: int | None) -> None:
        def evaluation_step(state: TrainState, *batch: Any) -> tuple[ws.Array, Any, str]:
            def score(batch: Any) -> tuple[ws.Array, Any, Any]:
                result, _ = nn.apply(state.model, *batch, train=False, key=state.key, method=loss_fn)
                return unpack(result, batch, state)

            with (scales := Scales(batch, batch_axis)).watching():
                loss, predictions, targets = score(batch)
                weighed = scales.weigh(loss, lambda other: score(other)[0])
                metrics = state.update_metrics(predictions, targets, loss=loss).metrics
            return weighed.report()[:, None], metrics, scales.describe(loss, weighed)

        self._step = ws.jit(evaluation_step, device=device)
        self._ranks = ranks

    def __call__(self, state: TrainState, source: Iterable[Any]) -> dict[str, Any]:
        state, totals, descriptions, checksum = state.reset_metrics(), Totals(), Descriptions(), Checksum()
        for number, item in enumerate(source):
            batch = as_batch(item, copy=False)
            if self._ranks.size > 1:
                checksum.add(batch.leaves)
            if number % self._ranks.size == self._ranks.rank and batch.length:
                terms, metrics, text = self._step(state, *batch.arguments)
                state = state.replace(metrics=metrics) if metrics else state
                description = descriptions[text]
                totals.add(description.formula, description.sizes.examples, terms.tolist())
        if self._ranks.size > 1:
            require_same_data(self._ranks, checksum.value, "to evaluate")
            state, totals = self._combined(state, totals, descriptions)
        if not totals.by_formula:
            raise OutOfDataError(
                "The data to evaluate gave no batches. Check that it is not empty, and can be looped over again."
            )
        loss = totals.loss()
        return {"loss": loss, **metric_values(state, loss)}

    def _combined(self, state: TrainState, own: Totals, descriptions: Descriptions) -> tuple[TrainState, Totals]:
        leaves, structure = ws.tree.flatten(state.metrics)
        totals, metrics = Totals(), []
        for sums, texts, arrays in self._ranks.gather(
            (own.by_formula, list(descriptions), list(map(np.array, leaves)))
        ):
            totals.merge(sums)
            metrics.append(ws.tree.unflatten(structure, list(map(ws.asarray, arrays))))
            for text in texts:
                descriptions[text]  # the ranks' batches must settle the axis of the examples together
        merged = {name: functools.reduce(_merge, (m[name] for m in metrics)) for name in state.metrics or ()}
        return state.replace(metrics=merged), totals


def metric_values(state: TrainState, loss: float | None) -> dict[str, Any]:
    """A plain `metrics.Mean` has one total, and so is given the `loss`, which may be a formula in several."""
    values = state.compute_metrics()
    if loss is not None:
        values.update({name: loss for name, metric in (state.metrics or {}).items() if averages_loss(metric)})
    return values


def _merge(first: Any, second: Any) -> Any:
    return first.merge(second)
