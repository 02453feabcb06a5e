"""The end of a classifier's run: the accuracy for each class, the confusion matrix and the worst mistakes."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from rich.cells import cell_len

import wholestep as ws
from wholestep import track
from wholestep._base.text import printable
from wholestep._cli.saved import models
from wholestep._cli.train.images import drawing
from wholestep._cli.train.images.examples import Examples
from wholestep._cli.train.job import TrainingJob

_MAX_CLASSES_SHOWN = 100
_MAX_MISTAKES_SHOWN = 16


class _Results(NamedTuple):
    """One entry for each test image."""

    labels: NDArray[Any]
    predicted: NDArray[Any]
    probability: NDArray[Any]  # of the predicted class
    loss: NDArray[Any]


def report(job: TrainingJob, model: Any, examples: Examples, *, step: int) -> None:
    results, names = _classified(model, examples, job.device), [printable(str(name)) for name in examples.classes]
    totals = np.bincount(results.labels, minlength=len(names))
    right = np.bincount(results.labels[results.labels == results.predicted], minlength=len(names))
    shown = np.sort(np.argsort(right - totals, kind="stable")[:_MAX_CLASSES_SHOWN]).tolist()

    which = "each class" if len(shown) == len(names) else f"the {len(shown)} classes with the most mistakes"
    width = max(cell_len(names[label]) for label in shown)
    lines = [f"test accuracy for {which}:"]
    for label in shown:
        score = f"{right[label] / totals[label]:7.2%}  {right[label]:,} of {totals[label]:,}" if totals[label] else ""
        lines.append(f"  {names[label]}{' ' * (width - cell_len(names[label]))}  {score or 'no test images'}")
    job.print("\n".join(lines))

    if job.run is not None:
        rows = [(name, int(n), int(k), k / n if n else None) for name, n, k in zip(names, totals, right, strict=True)]
        job.run.log_table("val/classes", rows, columns=("class", "images", "right", "accuracy"), step=step)
        _log_confusions(job.run, results, names, shown, step)
        _log_mistakes(job.run, results, names, examples, step)
        job.print(f"logged the confusion matrix and the worst mistakes: see `wholestep show {job.run.id}`")


def _classified(model: Any, examples: Examples, device: str) -> _Results:
    @ws.jit(device=device)
    def classify(model: Any, x: ws.Array, labels: ws.Array) -> tuple[ws.Array, ...]:
        logits = model(examples.inputs(x))
        losses = ws.nn.cross_entropy(logits, labels, reduction="none")
        return logits.argmax(axis=1), ws.nn.softmax(logits).max(axis=1), losses

    x, labels = examples.test
    batches = [classify(model, x[rows], labels[rows]) for rows in models.equal_batches(len(labels), examples.shape)]
    return _Results(labels, *(np.concatenate(parts)[: len(labels)] for parts in zip(*batches, strict=True)))


def _log_confusions(run: track.Run, results: _Results, names: list[str], shown: list[int], step: int) -> None:
    places = np.full(len(names), len(shown))  # The classes that are not shown share a last row and column.
    places[shown] = range(len(shown))
    counts = np.zeros((len(shown) + 1,) * 2, np.int64)
    np.add.at(counts, (places[results.labels], places[results.predicted]), 1)
    caption = "A row for each true class, and a column for each predicted one."
    if any(names[label] != str(label) for label in shown):
        caption += " " + ", ".join(f"{label}: {names[label]}" for label in shown)
    run.log_image("val/confusion_matrix", drawing.matrix(counts[:-1, :-1], shown), step=step, caption=caption)


def _log_mistakes(run: track.Run, results: _Results, names: list[str], examples: Examples, step: int) -> None:
    """The worst mistakes are those that gave the true class the least probability."""
    wrong = np.flatnonzero(results.labels != results.predicted)
    worst = wrong[np.argsort(-results.loss[wrong], kind="stable")[:_MAX_MISTAKES_SHOWN]]
    rows = [
        (
            printable(examples.test_files[row]) if examples.test_files else f"test image {row}",
            names[results.labels[row]],
            names[results.predicted[row]],
            float(results.probability[row]),
        )
        for row in worst
    ]
    captions = [f"{n}: {true} taken for {taken} ({share:.0%})" for n, (_, true, taken, share) in enumerate(rows, 1)]
    sheet = drawing.contact_sheet(examples.test[0][worst])
    run.log_image("val/worst_mistakes", sheet, step=step, caption="; ".join(captions) or "There were no mistakes.")
    run.log_table("val/worst_mistakes", rows, columns=("file", "label", "predicted", "probability"), step=step)
